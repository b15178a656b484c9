"""Augmentation of whole uint8 batches on their device, with a separate draw for each image."""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from .randaugment import rand_augment

AUGMENTATIONS = ("none", "crop", "crop-flip", "resized-crop", "strong", "fixmatch", "resized-fixmatch")
RESIZED = ("resized-crop", "strong", "resized-fixmatch")  # these start with a random resized crop


def stored_size(kind: str, size: int) -> int:
    """The size to load images at: 256 for a 224 crop where `kind` crops from a larger image."""
    return round(size * 256 / 224) if kind in RESIZED else size


def to_unit(batch: Tensor) -> Tensor:
    """uint8 pixels as floats in [0,1]. A frozen backbone's features pass through."""
    return batch / 255 if batch.dtype == torch.uint8 else batch


def augment(batch: Tensor, kind: str, size: int, generator: Generator) -> Tensor:
    """Augmented pixels in [0,1]. With `generator` on the batch's device, the host takes no part."""
    if kind in ("crop", "crop-flip"):
        batch = shift(batch, min(4, size // 8), generator)
    if kind == "fixmatch":
        batch = shift(batch, size // 8, generator, "reflect")
    if kind in RESIZED:
        batch = resized_crop(batch, size, generator)
    if kind not in ("none", "crop"):
        mirrored = torch.rand(len(batch), 1, 1, 1, generator=generator, device=generator.device) < 0.5
        batch = torch.where(mirrored.to(batch.device), batch.flip(3), batch)
    if kind == "strong":
        batch = rand_augment(batch, generator)
    if kind == "fixmatch":
        batch = cutout(rand_augment(batch, generator, fixmatch=True), generator)
    if kind == "resized-fixmatch":  # BorLan keeps FixMatch's 16 px square on its 224 px images
        batch = cutout(rand_augment(batch, generator, fixmatch=True), generator, share=16 / 224)
    return to_unit(batch)


def shift(batch: Tensor, pad: int, generator: Generator, padding: str = "constant") -> Tensor:
    """Pad, by default with black, then crop back to size at a random place."""
    count, _, height, width = batch.shape
    top, left = torch.randint(2 * pad + 1, (2, count), generator=generator, device=generator.device).to(batch.device)
    windows = F.pad(batch, [pad] * 4, padding).unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(count, device=batch.device), :, top, left]


def resized_crop(batch: Tensor, size: int, generator: Generator) -> Tensor:
    """A box with 8 to 100% of the area and sides within 3:4, scaled to `size`."""

    def uniform(low: float, high: float, columns: int) -> Tensor:
        draws = torch.empty(len(batch), columns, device=generator.device)
        return draws.uniform_(low, high, generator=generator).to(batch.device)

    area = uniform(0.08, 1, 10)
    ratio = uniform(-math.log(4 / 3), math.log(4 / 3), 10).exp()
    tries = torch.stack([area * ratio, area / ratio], 2).sqrt()
    first_that_fits = (tries <= 1).all(2).byte().argmax(1)
    sides = tries.take_along_dim(first_that_fits[:, None, None], 1)[:, 0].clamp(max=1)
    centre = (1 - sides) * uniform(-1, 1, 2)
    theta = torch.cat([sides.diag_embed(), centre[:, :, None]], 2)
    grid = F.affine_grid(theta, [len(batch), 3, size, size], align_corners=False)
    return F.grid_sample(batch.float(), grid, padding_mode="border", align_corners=False).round().byte()


def cutout(batch: Tensor, generator: Generator, share: float = 0.5) -> Tensor:
    """A grey square with that share of the side, at a random point. As in FixMatch, only the far edges cut it short."""
    size = batch.shape[-1]
    side = int(size * share)
    centre = torch.randint(size, (2, len(batch), 1), generator=generator, device=generator.device).to(batch.device)
    offset = torch.arange(size, device=batch.device) - (centre - side // 2).clamp(min=0)
    rows, columns = (offset >= 0) & (offset < side)
    return batch.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 127)


def eval_views(batch: Tensor, size: int, ten_crop: bool = False) -> list[Tensor]:
    """The centre crop in [0,1]; with `ten_crop`, the corners too, and the mirror image of each."""
    batch = to_unit(batch)
    if batch.ndim == 2:
        return [batch]
    spare = batch.shape[-1] - size
    corners = [(0, 0), (0, spare), (spare, 0), (spare, spare)] if ten_crop else []
    views = [batch[..., top : top + size, left : left + size] for top, left in [(spare // 2, spare // 2), *corners]]
    return views + [view.flip(3) for view in views] if ten_crop else views
