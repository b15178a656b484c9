"""Where a run computes, and in what format. Weights, losses, scores and attacks are float32 under every one."""

import atexit
import ctypes
import functools
import os
import platform
import re
import shutil
from pathlib import Path

import torch
import torch.distributed as dist

from .errors import IN_COMMAND, UserError, note

DEVICES = r"(cpu|cuda)(:(0|[1-9][0-9]?))?"
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA = "0x10de"
DISPLAY_CLASS = "0x03"


def choose_device(name: str | None) -> torch.device:
    """The device that `--device` names. Under `torchrun`, this rank's, with the process group joined."""
    if name and not re.fullmatch(DEVICES, name):
        raise UserError(f"--device {name} is not supported: use cpu, cuda or cuda:N")
    if not name and not torch.cuda.is_available():
        _note_unused_gpu()
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0)))
        if device.index >= (count := torch.cuda.device_count()) or not torch.cuda.is_available():
            cause = _why_gpu_is_unused() or f"PyTorch sees {count} GPUs"
            raise UserError(f"--device {device}: {cause}; use --device cpu")
        torch.cuda.set_device(device)
        if IN_COMMAND.get():  # a library leaves this to its caller
            torch.backends.cudnn.allow_tf32 = False  # evaluation and attacks need all of float32
    elif platform.libc_ver()[0] == "glibc":
        # Keep freed activations in the heap. Otherwise each step returns them to the system and faults them in again.
        trim_threshold = -1
        mmap_threshold = -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return device


@functools.cache
def _note_unused_gpu() -> None:
    if not _gpus_are_hidden() and (cause := _why_gpu_is_unused()):
        note(f"running on the CPU: {cause}")


def _gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _why_gpu_is_unused() -> str | None:
    """The cause and its remedy, if this machine has an NVIDIA card and torch sees none."""
    has_driver = shutil.which("nvidia-smi") is not None
    if torch.cuda.is_available() or not (has_driver or _has_nvidia_card()):
        return None
    if torch.version.cuda is None:
        cause = (
            f"torch {torch.__version__} has no CUDA (install a CUDA build of torch and torchvision from pytorch.org)"
        )
    elif not has_driver:
        cause = "its driver was not found (install NVIDIA's driver, or start the container with --gpus all)"
    elif _gpus_are_hidden():
        cause = "CUDA_VISIBLE_DEVICES hides it (unset that)"
    else:
        cause = (
            f"torch cannot reach it (nvidia-smi must list it, with a CUDA version of {torch.version.cuda} or later: "
            "if that is older, update the driver, or install a torch for that CUDA from pytorch.org)"
        )
    return f"this machine has an NVIDIA GPU, but {cause}"


def _has_nvidia_card() -> bool:
    """Linux lists the cards whether or not they have a driver."""
    for vendor in PCI_DEVICES.glob("*/vendor"):
        if vendor.read_text().strip() == NVIDIA and vendor.with_name("class").read_text().startswith(DISPLAY_CLASS):
            return True
    return False


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    """The format that `--precision` names. `auto` is the fastest that the device has instructions for."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    cpu = torch.cpu.get_capabilities()
    # Without AMX, an Intel core has bfloat16 instructions that are slower than its float32 ones.
    is_faster = cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "Intel" not in str(cpu.get("cpu_name")))
    return torch.bfloat16 if is_faster else torch.float32


def precision_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
