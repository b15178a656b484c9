"""A list of labelled images that decodes on demand."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import PIL
import torch
from PIL import Image
from torch import Tensor

from ..system.files import cached, digest, save_array
from .decode import content_hash, in_parallel, read_image
from .resizing import SQUASH, Resizing, resize


@dataclass(frozen=True, eq=False)
class Images:
    """Every field is one flat array, so forked DataLoader workers share it without copying."""

    labels: Tensor  # int64 [N]
    groups: Tensor | None  # int64 [N]
    items: np.ndarray  # absolute paths as bytes [N], or the pixels of an array dataset, uint8 [N, 3, H, W]
    keys: np.ndarray  # `names` as bytes [N]
    hashes: np.ndarray  # of each image's content, uint64 [N]
    units: Tensor | None = None  # int64 [N]: the patient or video, whose images no split may part
    resizing: Resizing = SQUASH  # how `read` makes each a square
    unit_names: Sequence[str] = ()  # indexed by `units`
    looks: np.ndarray | None = None  # [N], if they are at hand: see looks.py

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def names(self) -> list[str]:
        """Each image's path inside its dataset, or its row number where it has none."""
        return [os.fsdecode(key) for key in self.keys]

    @property
    def paths(self) -> list[str]:
        """Each image's absolute path, or its row number where it has none."""
        return [os.fsdecode(item) for item in self.items] if self.items.ndim == 1 else self.names

    @property
    def fingerprint(self) -> str:
        """A hash of the images, labels and groups in their order, wherever the files lie."""
        arrays = [self.hashes, self.labels.numpy()] + ([] if self.groups is None else [self.groups.numpy()])
        return digest([hashlib.sha256(array.tobytes()).hexdigest() for array in arrays])

    def take(self, index: Tensor) -> "Images":
        """The images at an int64 index, or under a boolean mask."""
        rows = index.numpy()
        groups = None if self.groups is None else self.groups[index]
        units = None if self.units is None else self.units[index]
        return replace(
            self,
            labels=self.labels[index],
            groups=groups,
            items=self.items[rows],
            keys=self.keys[rows],
            hashes=self.hashes[rows],
            units=units,
            looks=None if self.looks is None else self.looks[rows],
        )

    def read(self, index: Sequence[int], size: int) -> Tensor:
        """Decode just these images, as squares: uint8 [n, 3, size, size]."""
        items = self.items[np.asarray(index, np.int64)]
        if items.shape[2:] == (size, size) and self.resizing.share == 1:
            return torch.from_numpy(items)
        pixels = np.empty((len(items), 3, size, size), np.uint8)
        for i, item in enumerate(items):
            if items.ndim == 1:
                pixels[i] = read_image(os.fsdecode(item), size, self.resizing).numpy()
            else:
                pixels[i] = resize(Image.fromarray(item.transpose(1, 2, 0)), size, self.resizing)
        return torch.from_numpy(pixels)

    def pixels(self, size: int) -> Tensor:
        """`read` of every image. Files are decoded once and then come from the cache."""
        shape = (len(self), 3, size, size)

        def fill(pixels: np.ndarray) -> np.ndarray:
            def work(chunk: range) -> None:
                pixels[chunk] = self.read(chunk, size).numpy()

            in_parallel(work, len(self), "decoding")
            return pixels

        def write(path: Path) -> None:
            save_array(path, fill(np.empty(shape, np.uint8)))

        if self.items.shape[2:] == (size, size) and self.resizing.share == 1:
            return torch.from_numpy(self.items.copy())
        if self.items.ndim > 1:
            return torch.from_numpy(fill(np.empty(shape, np.uint8)))
        key = digest(hashlib.sha256(self.hashes.tobytes()).hexdigest(), PIL.__version__, self.resizing)
        return torch.from_numpy(np.load(cached(f"pixels/{key}-{size}.npy", write)))


def from_pixels(pixels: np.ndarray, labels: Sequence[int] | np.ndarray) -> Images:
    """Images from uint8 [N, 3, H, W]."""
    hashes = np.array([content_hash(image.tobytes()) for image in pixels], np.uint64)
    keys = np.arange(len(pixels)).astype(bytes)
    return Images(torch.tensor(labels, dtype=torch.int64), None, np.ascontiguousarray(pixels), keys, hashes)


def no_images() -> Images:
    return from_pixels(np.empty((0, 3, 1, 1), np.uint8), [])


def concat(parts: Sequence[Images]) -> Images:
    """Parts of one dataset, end to end."""
    groups = [part.groups for part in parts if part.groups is not None]
    units = [part.units for part in parts if part.units is not None]
    looks = [part.looks for part in parts if part.looks is not None]
    return Images(
        torch.cat([part.labels for part in parts]),
        torch.cat(groups) if len(groups) == len(parts) else None,
        np.concatenate([part.items for part in parts]),
        np.concatenate([part.keys for part in parts]),
        np.concatenate([part.hashes for part in parts]),
        torch.cat(units) if len(units) == len(parts) else None,
        parts[0].resizing,
        parts[0].unit_names,
        np.concatenate(looks) if len(looks) == len(parts) else None,
    )


def stratified(labels: Tensor, fraction: float, seed: int) -> Tensor:
    """A mask over a seeded `fraction` of each class: at least one image, but never the whole class."""
    generator = torch.Generator().manual_seed(seed)
    mask = torch.zeros(len(labels), dtype=torch.bool)
    for rows in labels.argsort(stable=True).split(labels.unique(return_counts=True)[1].tolist()):
        count = min(max(round(fraction * len(rows)), 1), len(rows) - 1)
        mask[rows[torch.randperm(len(rows), generator=generator)[:count]]] = True
    return mask
