"""Building the op, and what happens when it cannot be built or trusted."""

import os
import shutil
import signal
import subprocess
import sys
import time
import warnings

import pytest
import torch
from loss_cases import assert_matches, make_batch

from common import losses
from common.losses import build
from common.system.errors import UserError

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the stand-in compilers are shell scripts")

BUILD = [sys.executable, "-c", "from common.losses import build; print(build.cpu_library())"]


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """An empty cache, and no memory of earlier attempts."""
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    forget()
    yield tmp_path
    forget()


def forget():
    losses._obstacle.cache_clear()
    losses._warn_once.cache_clear()


@pytest.fixture
def compiler(cold, monkeypatch):
    """A stand-in that logs its calls, waits while the file `hold` exists, fails if `fail` does, and
    otherwise makes an empty output."""
    script = cold / "a $folder" / "cxx"
    script.parent.mkdir()
    script.write_text(
        f'#!/bin/sh\necho "$@" >> {cold}/calls\nwhile [ -e {cold}/hold ]; do /bin/sleep 0.05; done\n'
        f"[ -e {cold}/fail ] && exit 1\n"
        'for last; do :; done\n: > "$last"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", f"'{script}'")
    return cold / "calls"


def start_build():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(BUILD, cwd=build.PACKAGE.parent, text=True, start_new_session=True, **pipes)


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None
        time.sleep(0.05)


def assert_falls_back(cause):
    batch = make_batch()
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        modules = [batch.module("auto") for _ in range(2)]
    assert len(caught) == 1 and "\n" not in str(caught[0].message)
    assert [module.backend for module in modules] == ["torch", "torch"]
    assert_matches(batch.run(modules[0]), batch.expected())
    with pytest.raises(UserError, match=cause):
        batch.module("fused")


def test_no_compiler(cold, monkeypatch):
    monkeypatch.setenv("PATH", str(cold))
    assert_falls_back(r"no C\+\+ compiler")


def test_a_failed_build_leaves_a_log_and_no_library(cold, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    assert_falls_back(r"the build failed: see \S+\.log")
    assert "FAILED" in next(cold.glob("cache/ops/*.log")).read_text()
    assert not list(cold.glob("cache/ops/*.so"))


@pytest.mark.parametrize("remedy", ["delete the log", "change the compiler", "wait a day"])
def test_a_failed_build_is_not_tried_again_until(remedy, compiler, cold):
    (cold / "fail").touch()
    with pytest.raises(build.BuildError, match="delete that file to try again"):
        build.cpu_library()
    (cold / "fail").unlink()
    compiler.unlink()
    with pytest.raises(build.BuildError, match="the build failed"):
        build.cpu_library()
    assert not compiler.exists()
    (log,) = cold.glob("cache/ops/*.log")
    if remedy == "delete the log":
        log.unlink()
    else:
        os.utime(log if remedy == "wait a day" else build.find_compiler()[0], (0, time.time() - 25 * 3600))
    assert build.cpu_library().exists()


def test_a_cache_that_cannot_be_written(cold):
    (cold / "cache").touch()  # permissions would not stop root
    assert_falls_back("LANGGUIDE_CACHE")


def test_a_library_that_does_not_load_counts_as_a_failed_build(compiler, cold):
    for _ in range(2):
        assert_falls_back(r"the build failed: see \S+\.log")
        forget()
    assert "does not load" in next(cold.glob("cache/ops/*.log")).read_text()
    assert compiler.read_text().count("-shared") == 1 and not list(cold.glob("cache/ops/*.so"))


def test_a_cached_library_that_does_not_load_is_built_again(compiler, monkeypatch):
    library = build.cpu_library()
    compiler.unlink()

    def load_library(path):
        if not compiler.exists():
            raise OSError("GLIBCXX_3.4.99 not found")

    monkeypatch.setattr(torch.ops, "load_library", load_library)
    build.load("cpu")
    assert library.exists() and compiler.read_text().count("-shared") == 1


def test_a_device_with_no_kernels(cold):
    module = losses.AlignmentLoss(torch.eye(3), backend="torch")
    module.requested = "auto"
    with pytest.warns(RuntimeWarning, match="no kernels for meta"):
        assert module.to("meta").backend == "torch"


def test_an_op_that_fails_its_self_check_is_not_used(monkeypatch):
    build.load("cpu")
    right = torch.ops.langguide.losses.default
    try:
        forget()
        monkeypatch.setattr(torch.ops.langguide.losses, "default", lambda *given: [1.1 * x for x in right(*given)])
        assert_falls_back(r"differ from PyTorch's by \d+% in a self-check")
    finally:
        forget()


def test_the_self_check_covers_bfloat16(monkeypatch):
    build.load("cpu")
    right = torch.ops.langguide.losses.default

    def wrong_in_bfloat16(features, *others):
        factor = 1.1 if features.dtype == torch.bfloat16 else 1
        return [factor * loss for loss in right(features, *others)]

    try:
        forget()
        monkeypatch.setattr(torch.ops.langguide.losses, "default", wrong_in_bfloat16)
        assert_falls_back("in a self-check")
    finally:
        forget()


def test_the_self_check_runs_in_any_mode_and_draws_no_global_random_numbers():
    forget()
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), warnings.catch_warnings(action="error"):
        assert losses.AlignmentLoss(torch.eye(3)).backend == "fused"
    assert torch.equal(torch.get_rng_state(), state)


def test_import_and_the_torch_backend_build_nothing(compiler):
    code = "import torch; from common.losses import AlignmentLoss; AlignmentLoss(torch.eye(2), backend='torch')"
    subprocess.run([sys.executable, "-c", code], cwd=build.PACKAGE.parent, check=True)
    assert not compiler.exists()


def test_it_builds_once_and_says_so_with_no_ninja_on_path(compiler, monkeypatch, capsys):
    pytest.importorskip("ninja")
    monkeypatch.setenv("PATH", "/nowhere")
    assert build.cpu_library() == build.cpu_library()
    assert capsys.readouterr().err.count("building the fused losses") == 1
    assert "openmp" not in compiler.read_text()  # Apple's compiler has none


def test_the_instruction_set_torch_and_the_sources_are_in_the_cache_key(compiler, cold, monkeypatch):
    libraries = []
    for capability in ("DEFAULT", "AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda found=capability: found)
        libraries.append(build.cpu_library())
    monkeypatch.setattr(torch, "__version__", "9.9")
    libraries.append(build.cpu_library())
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, cold / "csrc"))
    assert build.cpu_library() == libraries[-1]
    (cold / "csrc" / "cpu.h").write_text("// changed")
    assert len({*libraries, build.cpu_library()}) == 5
    assert "native" not in compiler.read_text()


def test_only_a_cpu_with_bfloat16_instructions_gets_a_library_with_them(compiler, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False})
    without = build.cpu_library()
    assert "-mavx512bf16" not in compiler.read_text() and "bfloat16_gaussian" not in compiler.read_text()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert build.cpu_library() != without
    assert "-mavx512bf16" in compiler.read_text() and "bfloat16_gaussian" in compiler.read_text()


@pytest.fixture
def nvcc(compiler, cold, monkeypatch):
    """The stand-in compiler as nvcc."""
    monkeypatch.setattr(build, "find_nvcc", lambda: build.find_compiler()[0])
    return compiler


def loaded_on(capabilities, monkeypatch):
    """The CUDA library that a node with these GPUs loads."""
    loaded = []
    monkeypatch.setattr(torch.ops, "load_library", loaded.append)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: divmod(capabilities[index], 10))
    build.load("cuda")
    return loaded[0]


def test_a_library_prepared_for_several_gpus_serves_a_node_with_any_of_them(nvcc, monkeypatch):
    prepared = build.cuda_library([90, 120, 80])
    assert all(f"code=sm_{n} " in nvcc.read_text() for n in (80, 90, 120))
    build.cpu_library()
    monkeypatch.setenv("CXX", "false")
    for node in [80], [90, 90], [120], [90, 80], [80, 90, 120]:
        assert loaded_on(node, monkeypatch) == str(prepared)


def test_a_library_is_not_used_for_a_gpu_or_a_torch_that_it_was_not_built_for(nvcc, monkeypatch):
    libraries = {str(build.cuda_library([n])) for n in (80, 90)}
    for node in [86], [80, 90]:
        nvcc.unlink()
        libraries.add(loaded_on(node, monkeypatch))
        assert all(f"code=sm_{n} " in nvcc.read_text() for n in node)
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert len({*libraries, loaded_on([80], monkeypatch)}) == 5


def test_the_packaged_nvcc_is_preferred_if_it_is_for_torchs_cuda(cold, monkeypatch):
    packaged, system = cold / "nvidia/cu13/bin/nvcc", cold / "cuda/bin/nvcc"
    for program in packaged, system:
        program.parent.mkdir(parents=True)
        program.touch(0o755)
    monkeypatch.syspath_prepend(cold)
    monkeypatch.setenv("CUDA_HOME", str(cold / "cuda"))
    for version, program in ("13.0", packaged), ("12.8", system):
        monkeypatch.setattr(torch.version, "cuda", version)
        assert build.find_nvcc() == str(program)


@pytest.mark.parametrize(
    ("version", "remedy"),
    [("13.0", r'pip install "cuda-toolkit\[nvcc,cccl\]==13.0'), ("12.8", "CUDA 12's toolkit"), (None, "without CUDA")],
)
def test_with_no_nvcc_a_gpu_waits_for_no_build(version, remedy, compiler, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **options: None if "nvcc" in name else which(name, **options))
    monkeypatch.setattr(torch.version, "cuda", version)
    with pytest.raises(build.BuildError, match=remedy):
        loaded_on([90], monkeypatch)
    assert not compiler.exists()


def test_after_a_killed_build_one_of_two_ranks_builds(compiler, cold):
    (cold / "hold").touch()
    killed = start_build()
    wait_for(compiler, killed)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    compiler.unlink()

    ranks = [start_build(), start_build()]
    wait_for(compiler, ranks[0])
    time.sleep(1)  # for the other rank to reach the lock
    (cold / "hold").unlink()
    paths, notes = zip(*(rank.communicate(timeout=120) for rank in ranks))
    assert paths[0] == paths[1] and os.path.exists(paths[0].strip())
    assert "".join(notes).count("building") == compiler.read_text().count("-shared") == 1
