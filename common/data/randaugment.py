"""RandAugment (Cubuk et al., 2020) on whole uint8 batches, with no shape that depends on a draw."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

Amounts = dict[str, Tensor]  # for each operation that has a strength, a value an image: [N, 1, 1, 1]


def warp(images: Tensor, *matrix: Tensor | float) -> Tensor:
    """Each pixel from where its image's 2 x 3 `matrix` points, in coordinates from -1 to 1. Outside is black."""
    zeros = images.new_zeros(len(images), 1, 1, 1)
    theta = torch.cat([zeros + entry for entry in matrix], 1).view(-1, 2, 3)
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, "nearest", align_corners=False)


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    cos = degrees.deg2rad().cos()
    sin = degrees.deg2rad().sin()
    return warp(images, cos, -sin, 0, sin, cos, 0)


def grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def blurred(images: Tensor) -> Tensor:
    """A 3 x 3 mean that counts the centre five times. The border stays as it is."""
    result = images.clone()
    result[..., 1:-1, 1:-1] = (9 * F.avg_pool2d(images, 3, 1) + 4 * images[..., 1:-1, 1:-1]) / 13
    return result


def autocontrast(images: Tensor) -> Tensor:
    low = images.amin((2, 3), keepdim=True)
    high = images.amax((2, 3), keepdim=True)
    return torch.where(high > low, (images - low) * 255 / (high - low), images)


def equalize(images: Tensor) -> Tensor:
    from torchvision.transforms.v2 import functional

    return functional.equalize(images.byte()).float()


# Each takes floats from 0 to 255, and its amount.
OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "identity": lambda x, _: x,
    "shear x": lambda x, slope: warp(x, 1, slope, slope, 0, 1, 0),
    "shear y": lambda x, slope: warp(x, 1, 0, 0, slope, 1, slope),
    "translate x": lambda x, pixels: warp(x, 1, 0, -2 * pixels / x.shape[3], 0, 1, 0),
    "translate y": lambda x, pixels: warp(x, 1, 0, 0, 0, 1, -2 * pixels / x.shape[2]),
    "rotate": rotate,
    "brightness": lambda x, factor: x * factor,
    "saturation": lambda x, factor: grey(x).lerp(x, factor),
    "contrast": lambda x, factor: grey(x).mean((2, 3), keepdim=True).lerp(x, factor),
    "sharpness": lambda x, factor: blurred(x).lerp(x, factor),
    "posterize": lambda x, bits: x - x % 2 ** (8 - bits),
    "solarize": lambda x, threshold: torch.where(x >= threshold, 255 - x, x),
    "autocontrast": lambda x, _: autocontrast(x),
    "equalize": lambda x, _: equalize(x),
}
COLOUR = ("brightness", "saturation", "contrast", "sharpness")


def standard_amounts(level: Tensor, sign: Tensor, size: int) -> Amounts:
    """torchvision's scale. `level` runs from 0 to 1."""
    amounts = {"translate": sign * (level * size * 150 / 331).floor(), "shear": sign * 0.3 * level}
    amounts |= {"rotate": sign * 30 * level, "posterize": 8 - (4 * level).round(), "solarize": 255 * (1 - level)}
    return amounts | dict.fromkeys(COLOUR, 1 + sign * 0.9 * level)


def fixmatch_amounts(level: Tensor, sign: Tensor, size: int) -> Amounts:
    """FixMatch's scale (Sohn et al., 2020), on which colour only ever fades."""
    amounts = {"translate": sign * (0.3 * level * size).floor(), "shear": sign * 0.3 * level}
    amounts |= {"rotate": sign * 30 * level, "posterize": 4 + (4 * level).floor()}
    return amounts | {"solarize": 256 - (256 * level).floor()} | dict.fromkeys(COLOUR, 0.05 + 0.9 * level)


def one_operation(batch: Tensor, fixmatch: bool, generator: Generator) -> Tensor:
    """Apply one random operation to each image.

    The shuffled batch is cut into equal groups, one for each operation, so that no tensor's shape depends on the draw.
    Repeated images fill up the groups, and are dropped at the end.
    """
    count = len(batch)
    size = batch.shape[-1]
    group = math.ceil(count / len(OPERATIONS))
    order = torch.randperm(group * len(OPERATIONS), generator=generator, device=generator.device).to(batch.device)
    draws = torch.rand(3, len(order), 1, 1, 1, generator=generator, device=generator.device).to(batch.device)
    sign = torch.where(draws[0] < 0.5, -1.0, 1.0)
    if fixmatch:
        amounts = fixmatch_amounts((9 * draws[1] + 1).floor() / 10, sign, size)
    else:
        amounts = standard_amounts(torch.full_like(sign, 9 / 30), sign, size)

    shuffled = batch[order % count]
    results = []
    for place, (name, operation) in enumerate(OPERATIONS.items()):
        rows = slice(place * group, (place + 1) * group)
        amount = amounts.get(name.split()[0], sign)[rows]
        results.append(operation(shuffled[rows].float(), amount).clamp(0, 255).byte())
    changed = torch.cat(results)
    if fixmatch:  # it skips half of its operations
        changed = torch.where(draws[2] < 0.5, changed, shuffled)
    return changed[order.argsort()[:count]]


def rand_augment(batch: Tensor, generator: Generator, fixmatch: bool = False) -> Tensor:
    """Two operations an image: at magnitude 9 of 30, or as FixMatch draws them at its magnitude 10."""
    return one_operation(one_operation(batch, fixmatch, generator), fixmatch, generator)
