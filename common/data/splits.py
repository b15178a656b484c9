"""Choosing images: by rank within a class, under `--limit`, for validation, from a list, and by shared class."""

import re
import unicodedata
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError, note
from .dataset import Dataset
from .images import Images, stratified
from .table import name_key, read_text


def rank_in_class(labels: Tensor, seed: int | None = None) -> Tensor:
    """Each image's place within its class, from 0: in the dataset's order, or in a random one given a seed."""
    order = torch.arange(len(labels))
    if seed is not None:
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    order = order[labels[order].argsort(stable=True)]
    sizes = labels.bincount()
    rank = torch.empty_like(order)
    rank[order] = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels[order]]
    return rank


def class_size(labels: Tensor) -> Tensor:
    """The size of each image's class."""
    return labels.bincount()[labels].double()


def at_most(images: Images, limit: int) -> Images:
    """A fixed sample of `limit` images that keeps the classes' shares; everything if `limit` is 0."""
    if not limit or len(images) <= limit:
        return images
    note(f"using {limit:,} of {len(images):,} images: --limit 0 uses them all")
    place = rank_in_class(images.labels, seed=0) / class_size(images.labels)
    return images.take(place.argsort(stable=True)[:limit].sort().values)


def held_out(args: Any, train: Images, test: Images) -> tuple[Images, Images]:
    """What to train and score on. With `--val-fraction`, a fixed part of `train` takes the place of `test`."""
    if not args.val_fraction:
        return train, test
    chosen = stratified(train.labels, args.val_fraction, 0)
    if not chosen.any():
        raise UserError("--val-fraction needs a class with two or more training images: add images, or leave it out")
    return train.take(~chosen), train.take(chosen)


def endings(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`, whichever slash and Unicode normal form `path` is written in."""
    parts = PureWindowsPath(unicodedata.normalize("NFC", path)).parts
    return ["/".join(parts[start:]) for start in range(len(parts))]


def listed(path: Path, images: Images) -> Tensor:
    """Which images a list names. A line is a path, perhaps under another root, and perhaps followed by a label."""
    row_of: dict[str, int | None] = {}
    for row, name in enumerate(images.names):
        for ending in endings(name):
            row_of[ending] = None if ending in row_of else row  # None where two images end alike
    chosen, unknown = torch.zeros(len(images), dtype=torch.bool), []
    for line in filter(None, map(str.strip, read_text(path).splitlines())):
        found = next((row_of[ending] for ending in endings(re.sub(r"\s+\d+$", "", line)) if ending in row_of), None)
        if found is None:
            unknown.append(line)
        else:
            chosen[found] = True
    remedy = f"a line should be like {images.names[0]!r}"
    if unknown:
        raise UserError(f"{path}: {len(unknown)} lines name no single training image, such as {unknown[0]!r}; {remedy}")
    if not chosen.any():
        raise UserError(f"{path} is empty: {remedy}")
    return chosen


def shared_classes(other: Dataset, data: Dataset, source: str) -> Images:
    """The test images of `other` whose classes `data` has too, under the labels of `data`."""
    if other.wnids and data.wnids:
        theirs, ours = other.wnids, data.wnids
    else:
        theirs, ours = ([name_key(name) for name in classes] for classes in (other.classes, data.classes))
    label_of = {key: label for label, key in enumerate(ours)}
    labels = torch.tensor([label_of.get(key, -1) for key in theirs])[other.test.labels]
    if (labels < 0).all():
        raise UserError(
            f"{source} shares no class with {data.name}: its folders are named like {theirs[0]!r}, "
            f"and must be named like {ours[0]!r}"
        )
    kept = labels >= 0
    return replace(other.test.take(kept), labels=labels[kept])
