"""Faster float32 training of ResNet-18 on a CPU with AVX-512. Only the rounding differs from PyTorch's own kernels."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

LAST = torch.channels_last
TILES = 96  # transformed at a time


@cache
def library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-mprefer-vector-width=512", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["g++", *flags, *Path(__file__).parent.glob("*.cpp"), "-o", f"{folder}/avx512.so"], check=True)
        return ctypes.CDLL(f"{folder}/avx512.so")


def call(name: str, *values: Tensor | int | None) -> None:
    words = [ctypes.c_long(value.data_ptr() if isinstance(value, Tensor) else value or 0) for value in values]
    getattr(library(), name)(*words)


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        x, weight = x.contiguous(memory_format=LAST), weight.contiguous(memory_format=LAST)
        count, channels, height, width = x.shape
        y = torch.empty(count, len(weight), height // stride, width // stride, memory_format=LAST)
        ctx.sizes = (count, height, width, channels, len(weight), stride, TILES)
        ctx.save_for_backward(x, weight)
        by_output = weight.permute(0, 2, 3, 1).flatten(1).T.contiguous().view(3, 3, channels, -1)
        call("conv_forward", x, by_output.permute(2, 0, 1, 3).contiguous(), y, *ctx.sizes)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        dx, dw = torch.empty_like(x), torch.empty_like(weight)
        call("conv_backward", x, weight, dy.contiguous(memory_format=LAST), dx, dw, *ctx.sizes)
        return dx, dw, None


class NormAddRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, skip: Tensor | None, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        x = x.contiguous(memory_format=LAST)
        skip = None if skip is None else skip.contiguous(memory_format=LAST)
        ctx.sizes = rows, channels = x.numel() // x.shape[1], x.shape[1]
        sums, centre = torch.empty(2, channels, dtype=torch.float64), x[0].mean((1, 2))
        call("moments", x, centre, sums, *ctx.sizes)
        mean, variance = (centre + sums[0] / rows).float(), (sums[1] / rows - (sums[0] / rows) ** 2).float()
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * rows / (rows - 1), norm.momentum)
        norm.num_batches_tracked += 1
        inverse = (variance + norm.eps).rsqrt()
        scale = weight * inverse
        shift = bias - mean * scale
        y = torch.empty_like(x)
        call("normalise", x, skip, scale, shift, y, *ctx.sizes)
        ctx.save_for_backward(x, None if skip is None else y, scale, shift, mean, inverse)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:  # type: ignore[override]
        x, y, scale, shift, mean, inverse = ctx.saved_tensors
        rows, channels = ctx.sizes
        dy, dx = dy.contiguous(memory_format=LAST), torch.empty_like(x)
        dskip = None if y is None else torch.empty_like(x)
        sums = torch.empty(2, channels, dtype=torch.float64)
        call("gradient_sums", x, y, dy, scale, shift, mean, dskip, sums, *ctx.sizes)
        dbias, dweight = sums[0].float(), sums[1].float() * inverse
        slope = -scale * inverse * dweight / rows
        call("gradient", x, dy, scale, shift, slope, -scale * dbias / rows - slope * mean, dskip, dx, *ctx.sizes)
        return dx, dskip, dweight, dbias, None


def convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    stride, (count, channels, height, width) = conv.stride[0], x.shape
    side = 4 * stride
    if channels % 32 or height % side or width % side:
        return conv(x)
    # The tiles must come in sixteens, so blank images fill the batch.
    missing = next(more for more in range(16) if (count + more) * (height // side) * (width // side) % 16 == 0)
    if missing:
        return Convolution.apply(torch.cat([x, x.new_zeros(missing, *x.shape[1:])]), conv.weight, stride)[:count]
    return Convolution.apply(x, conv.weight, stride)


def norm_add_relu(norm: nn.BatchNorm2d, x: Tensor, skip: Tensor | None = None) -> Tensor:
    return NormAddRelu.apply(x, skip, norm.weight, norm.bias, norm)


def basic_block(block: Any, x: Tensor) -> Tensor:
    skip = x
    if block.downsample is not None:
        conv, norm = block.downsample
        skip = norm((x.permute(0, 2, 3, 1)[:, ::2, ::2].contiguous() @ conv.weight.flatten(1).T).permute(0, 3, 1, 2))
    middle = norm_add_relu(block.bn1, convolve(block.conv1, x))
    return norm_add_relu(block.bn2, convolve(block.conv2, middle), skip)


def resnet18(net: Any, images: Tensor) -> Tensor:
    """What `net(images)` gives in training, for a SmallImageResNet of basic blocks."""
    x = norm_add_relu(net.stem[1], net.stem[0](images))
    for stage in list(net)[1:]:
        for block in stage:
            x = basic_block(block, x)
    return x
