"""Builds csrc/ with ninja on first use, and loads it as `torch.ops.langguide`.

There are two libraries: the op with its CPU kernels, and the CUDA kernels that register on top of it.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from ..system.errors import UserError, note
from ..system.files import cache_dir, cached, digest, stamps

PACKAGE = Path(__file__).resolve().parents[1]
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
TORCH = Path(torch.__file__).parent
VECTOR_FLAGS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mfma", "-mprefer-vector-width=512"]}
BFLOAT16_FLAGS = ["-mavx512bw", "-mavx512vl", "-mavx512bf16"]
# GCC's early scheduling, which is on for ARM, would spill the matrix product's sums from their registers.
KERNEL_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-schedule-insns"]
BINDING_FLAGS = ["-O1", "-DAT_PER_OPERATOR_HEADERS", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
RETRY_SECONDS = 24 * 3600  # a failed build is left alone for so long, unless the compiler or the sources change


class BuildError(UserError, RuntimeError):
    """The fused op cannot be used here. The message is the cause, in one line."""


class Library(NamedTuple):
    kind: str  # "cpu" or "cuda"
    name: str  # in the cache
    files: dict[Path, list[str]]  # each source file's flags


def load(device_type: str) -> None:
    """Make the op available on "cpu" or "cuda", building it if the cache lacks it."""
    if device_type not in ("cpu", "cuda"):
        raise BuildError(f"it has no kernels for {device_type} devices")
    try:
        if device_type == "cuda":  # first, so that nothing is built for a GPU that cannot have its kernels
            visible = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
            _load(_for_cuda(10 * major + minor for major, minor in visible))
        _load(_for_cpu())
    except OSError as error:
        raise BuildError(f"{error.__cause__ or error} (LANGGUIDE_CACHE chooses another cache folder)") from error


def cpu_library() -> Path:
    return _build_or_reuse(_for_cpu())


def cuda_library(architectures: Iterable[int]) -> Path:
    """A library for these compute capabilities (90 is 9.0). Building it needs no GPU."""
    return _build_or_reuse(_for_cuda(architectures))


def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 numbers itself. Those with AMX have AVX512-BF16 too."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def cpu_flags() -> list[str]:
    """For the widest vector instructions that torch finds on this CPU."""
    flags = KERNEL_FLAGS + VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    return flags + BFLOAT16_FLAGS if has_bfloat16() else flags


def _for_cpu() -> Library:
    flags = cpu_flags()
    files = _files("op.cpp", "cpu_*.cpp", flags)
    if has_bfloat16():
        files[SOURCES / "op.cpp"].append("-DLANGGUIDE_BFLOAT16")
        files |= _files("op_bfloat16.cpp", "bfloat16_*.cpp", flags)
    return Library("cpu", f"ops/cpu-{_key(flags)}.so", files)


def _for_cuda(architectures: Iterable[int]) -> Library:
    """The file's name lists its architectures, so that a library built for several serves a node with any of them."""
    wanted = set(map(str, architectures))
    prefix = f"ops/cuda-{_key()}-sm"
    built = (set(path.stem.split("_")[1:]) for path in sorted(cache_dir().glob(f"{prefix}_*.so")))
    held = sorted(next((found for found in built if found >= wanted), wanted), key=int)
    flags = ["-O3", "-lineinfo"] + [f"-gencode=arch=compute_{n},code=sm_{n}" for n in held]
    return Library("cuda", f"{prefix}_{'_'.join(held)}.so", _files("op_cuda.cpp", "cuda_*.cu", flags))


def find_compiler() -> list[str]:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    for command in map(shlex.split, names):
        if shutil.which(command[0]):
            return command
    raise BuildError(f"no C++ compiler was found (tried {', '.join(names)}; CXX names another)")


def find_nvcc() -> str:
    """The one from NVIDIA's package, if it is for torch's CUDA, and else the system's.

    nvcc compiles and links every CUDA file, since it knows where its toolkit is even behind a wrapper script.
    """
    if torch.version.cuda is None:
        raise BuildError(f"torch {torch.__version__} was built without CUDA (pytorch.org has the builds with it)")
    major = torch.version.cuda.partition(".")[0]
    packaged = [f"{folder}/nvidia/cu{major}/bin/nvcc" for folder in sys.path if folder]
    chosen = [f"{os.environ['CUDA_HOME']}/bin/nvcc"] if os.environ.get("CUDA_HOME") else []
    for name in [*packaged, *chosen, "nvcc", "/usr/local/cuda/bin/nvcc"]:
        if nvcc := shutil.which(name):
            return nvcc
    if int(major) < 13:  # NVIDIA's packages for these have no nvcc
        raise BuildError(f"nvcc was not found (install a torch for CUDA 13, or CUDA {major}'s toolkit in CUDA_HOME)")
    raise BuildError(f'nvcc was not found (pip install "cuda-toolkit[nvcc,cccl]=={torch.version.cuda}.*")')


def _find_ninja() -> str:
    try:
        from ninja import BIN_DIR  # finds the package's copy in a venv that was never activated
    except ImportError:
        BIN_DIR = ""
    ninja = shutil.which("ninja", path=BIN_DIR) or shutil.which("ninja")
    if not ninja:
        raise BuildError("ninja was not found (pip install ninja)")
    return ninja


def _key(*more: object) -> str:
    sources = sorted(path for path in SOURCES.iterdir() if path.suffix in (".h", ".cpp", ".cu"))
    texts = [path.read_text(encoding="utf-8") for path in [*sources, Path(__file__)]]
    return digest(texts, torch.__version__, platform.system(), platform.machine(), platform.libc_ver(), *more)


def _files(binding: str, kernels: str, flags: list[str]) -> dict[Path, list[str]]:
    """Each source file's flags. Only the binding sees torch's headers."""
    files = {SOURCES / binding: [*BINDING_FLAGS, f"-I{TORCH / 'include'}"]}
    return files | dict.fromkeys(sorted(SOURCES.glob(kernels)), flags)


def _commands(kind: str) -> tuple[list[str], list[str]]:
    """The compiler, and the arguments with which it links."""
    link = ["-shared", f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    if kind == "cpu":
        return [*find_compiler(), "-std=c++20", "-fPIC"], link
    nvcc = find_nvcc()
    find_compiler()  # nvcc needs one too
    # The library carries its own CUDA runtime, so that it loads beside any torch. NVIDIA's package has that in lib/.
    runtime = ["-cudart=static", f"-L{Path(nvcc).parents[1] / 'lib'}"]
    return [nvcc, "-std=c++20", "-Xcompiler=-fPIC"], [*link, "-lc10_cuda", *runtime]


def _failure_log(library: Library) -> Path:
    """Where a failure with this compiler is kept, so that later processes need not repeat it."""
    compiler, _ = _commands(library.kind)
    programs = [Path(shutil.which(command[0]) or command[0]) for command in (compiler, find_compiler())]
    return (cache_dir() / library.name).with_suffix(f".{digest(compiler, stamps(programs))}.log")


def _failure(log: Path) -> BuildError:
    return BuildError(f"the build failed: see {log}, and delete that file to try again")


def _build_or_reuse(library: Library) -> Path:
    def write(path: Path) -> None:
        log = _failure_log(library)
        if log.exists() and time.time() - log.stat().st_mtime < RETRY_SECONDS:
            raise _failure(log)
        compiler, link = _commands(library.kind)
        ninja = _find_ninja()
        note(f"building the fused losses for {library.kind}: once only, about half a minute")
        # A folder of its own, so that nothing left by a killed build is ever picked up.
        with tempfile.TemporaryDirectory(prefix="langguide-build-") as folder:
            Path(folder, "build.ninja").write_text(_ninja_file(compiler, library.files, link), encoding="utf-8")
            done = subprocess.run([ninja, "-v"], cwd=folder, capture_output=True, text=True, errors="replace")
            if done.returncode:
                log.write_text(done.stdout + done.stderr, encoding="utf-8")
                raise _failure(log)
            shutil.copy(Path(folder, "library.so"), path)

    return cached(library.name, write)


def _load(library: Library) -> None:
    """A library that does not load is deleted. If it came from the cache, it is built once more."""
    was_cached = (cache_dir() / library.name).exists()
    path = _build_or_reuse(library)
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        path.unlink(missing_ok=True)
        if was_cached:
            return _load(library)
        log = _failure_log(library)
        log.write_text(f"The library was built, but does not load: {error.__cause__ or error}\n", encoding="utf-8")
        raise _failure(log) from error


def _ninja_file(compiler: list[str], files: dict[Path, list[str]], link: list[str]) -> str:
    def target(out: str, inputs: list[str], arguments: list[str]) -> str:
        command = shlex.join([*compiler, *arguments, "-o", out]).replace("$", "$$")
        return f"build {out}: run {' '.join(inputs)}\n  line = {command}\n"

    objects = [f"{path.stem}.o" for path in files]
    steps = [target(out, [], [*flags, "-c", str(path)]) for out, (path, flags) in zip(objects, files.items())]
    return "".join(["rule run\n  command = $line\n", *steps, target("library.so", objects, objects + link)])
