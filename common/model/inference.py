"""From what a user has in hand, files or PIL images or arrays, to the batches that a model takes."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..data import read_image
from ..data.decode import as_rgb
from ..data.resizing import Resizing, resize
from ..system.errors import UserError

Picture = str | os.PathLike | Image.Image | np.ndarray  # an array is uint8 RGB, [height, width, 3]
Pictures = Picture | Iterable[Picture]
BATCH = 16


def listed(pictures: Pictures) -> list[Picture]:
    is_one_array = isinstance(pictures, np.ndarray) and pictures.ndim in (2, 3)
    if isinstance(pictures, str | os.PathLike | Image.Image) or is_one_array:
        return [pictures]  # type: ignore[list-item]
    return list(pictures)  # type: ignore[arg-type]


def pixels_of(picture: Picture, size: int, resizing: Resizing) -> Tensor:
    """uint8 [3, size, size]."""
    if isinstance(picture, str | os.PathLike):
        return read_image(Path(picture).expanduser(), size, resizing)
    if isinstance(picture, np.ndarray) and picture.dtype == np.uint8 and picture.shape[2:] in ((), (3,), (4,)):
        picture = Image.fromarray(picture)
    if not isinstance(picture, Image.Image):
        kinds = "a path, a PIL image or a uint8 array [height, width, 3]"
        raise UserError(f"an image must be {kinds}, and this is a {type(picture).__name__} of another form")
    try:
        return torch.from_numpy(resize(as_rgb(picture), size, resizing).copy())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read a PIL image: {error}") from None


def batches_of(pictures: Pictures, size: int, resizing: Resizing) -> Iterator[Tensor]:
    every = listed(pictures)
    for start in range(0, len(every), BATCH):
        yield torch.stack([pixels_of(picture, size, resizing) for picture in every[start : start + BATCH]])
