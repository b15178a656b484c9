"""Where a run computes, and in what format. Weights, losses, scores and attacks are float32 under every one."""

import atexit
import ctypes
import os
import platform
import re

import torch
import torch.distributed as dist

from .errors import UserError

DEVICES = r"(cpu|cuda)(:(0|[1-9][0-9]?))?"
PRECISIONS = ("auto", "float32", "bfloat16", "float16")


def choose_device(name: str | None) -> torch.device:
    """The device that `--device` names. Under `torchrun`, this rank's, with the process group joined."""
    if name and not re.fullmatch(DEVICES, name):
        raise UserError(f"--device {name} is not supported: use cpu, cuda or cuda:N")
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0)))
        if device.index >= torch.cuda.device_count():
            raise UserError(f"--device {device}: PyTorch sees {torch.cuda.device_count()} GPUs; use --device cpu")
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # evaluation and attacks need all of float32
    elif platform.libc_ver()[0] == "glibc":
        # Keep freed activations in the heap. Otherwise each step returns them to the system and faults them in again.
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return device


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    """The format that `--precision` names. `auto` is the fastest that the device has instructions for."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    cpu = torch.cpu.get_capabilities()
    return torch.bfloat16 if cpu.get("avx512_bf16") or cpu.get("amx_bf16") else torch.float32


def precision_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
