"""Builds csrc/ with ninja on first use, and loads it as `torch.ops.langguide`.

There are two libraries: the op with its CPU kernels, and the CUDA kernels that register on top of it.
"""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch

from ..errors import UserError, note
from ..files import cache_dir, cached, digest

PACKAGE = Path(__file__).resolve().parents[1]
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
TORCH = Path(torch.__file__).parent
VECTOR_FLAGS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mfma", "-mprefer-vector-width=512"]}
BFLOAT16_FLAGS = ["-mavx512bw", "-mavx512vl", "-mavx512bf16"]
# GCC's early scheduling, which is on for ARM, would spill the matrix product's sums from their registers.
KERNEL_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-schedule-insns"]
BINDING_FLAGS = ["-O1", "-DAT_PER_OPERATOR_HEADERS", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]


class BuildError(UserError, RuntimeError):
    """The fused op cannot be used here. The message is the cause, in one line."""


def load(device_type: str) -> None:
    """Make the op available on "cpu" or "cuda", building it if the cache lacks it."""
    if device_type not in ("cpu", "cuda"):
        raise BuildError(f"it has no kernels for {device_type} devices")
    try:
        torch.ops.load_library(str(cpu_library()))
        if device_type == "cuda":
            visible = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
            torch.ops.load_library(str(cuda_library(10 * major + minor for major, minor in visible)))
    except OSError as error:
        raise BuildError(f"{error.__cause__ or error} (LANGGUIDE_CACHE chooses another cache folder)") from error


def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 numbers itself. Those with AMX have AVX512-BF16 too."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def cpu_flags() -> list[str]:
    """For the widest vector instructions that torch finds on this CPU."""
    flags = KERNEL_FLAGS + VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    return flags + BFLOAT16_FLAGS if has_bfloat16() else flags


def cpu_library() -> Path:
    flags = cpu_flags()
    files = _files("op.cpp", "cpu_*.cpp", flags)
    if has_bfloat16():
        files[SOURCES / "op.cpp"].append("-DLANGGUIDE_BFLOAT16")
        files |= _files("op_bfloat16.cpp", "bfloat16_*.cpp", flags)
    return _library("cpu", f"cpu-{_key(flags)}", files, ["c10", "torch_cpu"])


def cuda_library(architectures: Iterable[int]) -> Path:
    """A library for these compute capabilities (90 is 9.0). Building it needs no GPU.

    Its name lists them, so one that was built for several kinds of GPU is found by a node with any of them.
    """
    wanted, prefix = set(map(str, architectures)), f"cuda-{_key()}-sm"
    built = (set(path.stem.split("_")[1:]) for path in sorted(cache_dir().glob(f"ops/{prefix}_*.so")))
    held = sorted(next((found for found in built if found >= wanted), wanted), key=int)
    flags = ["-O3", "-lineinfo"] + [f"-gencode=arch=compute_{n},code=sm_{n}" for n in held]
    stem = "_".join([prefix, *held])
    return _library("cuda", stem, _files("op_cuda.cpp", "cuda_*.cu", flags), ["c10", "c10_cuda", "torch_cpu"])


def find_compiler() -> list[str]:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    for command in map(shlex.split, names):
        if shutil.which(command[0]):
            return command
    raise BuildError(f"no C++ compiler was found (tried {', '.join(names)}; CXX names another)")


def find_nvcc() -> str:
    """nvcc compiles and links every CUDA file, since it knows where its toolkit is even behind a wrapper script."""
    home = os.environ.get("CUDA_HOME")
    nvcc = (
        (home and shutil.which(f"{home}/bin/nvcc")) or shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    if not nvcc:
        raise BuildError("nvcc was not found (install the CUDA toolkit, or set CUDA_HOME)")
    return nvcc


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


def _library(kind: str, stem: str, files: dict[Path, list[str]], libraries: list[str]) -> Path:
    name = f"ops/{stem}.so"

    def write(library: Path) -> None:
        if kind == "cuda":
            compiler = [find_nvcc(), "-std=c++20", "-Xcompiler=-fPIC", "-cudart=shared"]
        else:
            compiler = [*find_compiler(), "-std=c++20", "-fPIC"]
        link = ["-shared", f"-L{TORCH / 'lib'}", *(f"-l{needed}" for needed in libraries)]
        ninja = _find_ninja()
        note(f"building the fused losses for {kind}: once only, about half a minute")
        # A folder of its own, so that nothing left by a killed build is ever picked up.
        with tempfile.TemporaryDirectory(prefix="langguide-build-") as folder:
            Path(folder, "build.ninja").write_text(_ninja_file(compiler, files, link), encoding="utf-8")
            done = subprocess.run([ninja, "-v"], cwd=folder, capture_output=True, text=True, errors="replace")
            if done.returncode:
                log = (cache_dir() / name).with_suffix(".log")
                log.write_text(done.stdout + done.stderr, encoding="utf-8")
                raise BuildError(f"the build failed: see {log}")
            shutil.copy(Path(folder, "library.so"), library)

    return cached(name, write)


def _ninja_file(compiler: list[str], files: dict[Path, list[str]], link: list[str]) -> str:
    def target(out: str, inputs: list[str], arguments: list[str]) -> str:
        command = shlex.join([*compiler, *arguments, "-o", out]).replace("$", "$$")
        return f"build {out}: run {' '.join(inputs)}\n  line = {command}\n"

    objects = [f"{path.stem}.o" for path in files]
    steps = [target(out, [], [*flags, "-c", str(path)]) for out, (path, flags) in zip(objects, files.items())]
    return "".join(["rule run\n  command = $line\n", *steps, target("library.so", objects, objects + link)])
