"""Choosing images: by rank within a class, under `--limit`, for validation, from a list, and by shared class."""

import re
import unicodedata
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from ..system.errors import UserError, note
from .dataset import Dataset, Domain
from .images import Images, concat, stratified
from .leaks import split_off, without_leak
from .names import CONTAINER, some, split_named
from .table import name_key, read_text


def rank_in_class(labels: Tensor, seed: int | None = None) -> Tensor:
    """Each image's place within its class, from 0: in the dataset's order, or in a random one given a seed."""
    order = torch.arange(len(labels))
    if seed is not None:
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    order = order[labels[order].argsort(stable=True)]
    sizes = labels.bincount()
    class_start = sizes.cumsum(0) - sizes  # in `order`
    rank = torch.empty_like(order)
    rank[order] = torch.arange(len(labels)) - class_start[labels[order]]
    return rank


def class_size(labels: Tensor) -> Tensor:
    """The size of each image's class."""
    return labels.bincount()[labels].double()


def sample_of(labels: Tensor, limit: int) -> Tensor:
    """The indices of a fixed sample of `limit` images that keeps the classes' shares; all of them if `limit` is 0."""
    if not limit or len(labels) <= limit:
        return torch.arange(len(labels))
    place = rank_in_class(labels, seed=0) / class_size(labels)
    return place.argsort(stable=True)[:limit].sort().values


def at_most(images: Images, limit: int, strata: Tensor | None = None) -> Images:
    """What `--limit` keeps: an equal share of each stratum, by default of each class."""
    if not 0 < limit < len(images):
        return images
    note(f"using {limit:,} of {len(images):,} images: --limit 0 uses them all")
    return images.take(sample_of(images.labels if strata is None else strata, limit))


def with_fewer_classes(data: Dataset, count: int) -> Dataset:
    """A fixed random set of the classes, in their order. It is part of the set for any larger `count`."""
    if count > len(data.classes):
        raise UserError(f"--keep-classes {count} is more than the {len(data.classes)} of {data.name}: keep fewer")
    shuffled = torch.randperm(len(data.classes), generator=torch.Generator().manual_seed(0))
    kept = shuffled[:count].sort().values

    def cut(images: Images) -> Images:
        images = images.take(torch.isin(images.labels, kept))
        return replace(images, labels=torch.searchsorted(kept, images.labels))

    domains = {}
    for name, domain in data.domains.items():
        domains[name] = replace(domain, train=cut(domain.train), test=cut(domain.test), whole=cut(domain.whole))
    return replace(
        data,
        classes=[data.classes[label] for label in kept],
        wnids=data.wnids and [data.wnids[label] for label in kept],
        train=cut(data.train),
        test=cut(data.test),
        domains=domains,
        complete=False,
    )


def held_out(args: Any, train: Images, test: Images) -> tuple[Images, Images]:
    """What to train and score on. With `--val-fraction`, a fixed part of `train` takes the place of `test`."""
    if not args.val_fraction:
        return train, test
    return split_by(train, split_off(train, args.val_fraction))


def held_out_of_domains(args: Any, domains: list[Domain]) -> list[tuple[Images, Images]]:
    """`held_out` of each domain. A unit or a picture is held out of all of them, or of none."""
    if not args.val_fraction:
        return [(domain.train, domain.test) for domain in domains]
    trains = [domain.train for domain in domains]
    every = concat(trains)
    if every.units is not None:
        chosen = split_off(every, args.val_fraction)
    else:
        drawn = torch.cat([stratified(train.labels, args.val_fraction, seed=0) for train in trains])
        places = torch.cat([torch.full([len(train)], place) for place, train in enumerate(trains)])
        chosen = without_leak(drawn, every.labels * len(trains) + places, every, args.val_fraction)
    masks = chosen.split([len(train) for train in trains])
    return [split_by(train, mask) for train, mask in zip(trains, masks)]


def split_by(train: Images, is_held_out: Tensor, flag: str = "--val-fraction") -> tuple[Images, Images]:
    if not is_held_out.any():
        what = "images that differ" if train.units is None else "units"
        raise UserError(f"{flag} needs a class with two or more training {what}: add images, or leave it out")
    return train.take(~is_held_out), train.take(is_held_out)


def part_of(test: Images, part: str) -> Images:
    """What `--test-part` selects: `tune` is a fixed fifth of each group."""
    if part == "all":
        return test
    fifth = split_off(test, 0.2, test.groups)
    return test.take(fifth if part == "tune" else ~fifth)


def endings(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`, whichever slash and Unicode normal form `path` is written in."""
    parts = PureWindowsPath(unicodedata.normalize("NFC", path)).parts
    return ["/".join(parts[start:]) for start in range(len(parts))]


def listed(path: Path, images: Images) -> Tensor:
    """Which images a list names. A line is a path, perhaps under another root, and perhaps followed by a label."""
    names = images.names
    row_of: dict[str, int | None] = {}
    for row, name in enumerate(names):
        for ending in endings(name):
            row_of[ending] = None if ending in row_of else row  # None where two images end alike
    parents = {name.rpartition("/")[0] for name in names}
    folders = {name_key(part) for parent in parents for part in parent.split("/")}
    chosen = torch.zeros(len(images), dtype=torch.bool)
    unknown = []
    doubtful = []
    for line in filter(None, map(str.strip, read_text(path).splitlines())):
        own = endings(re.sub(r"\s+\d+$", "", line))
        shared = next((ending for ending in own if ending in row_of), "")
        found = row_of.get(shared)
        if found is not None:
            theirs, ours = (_folder_above(shared, name) for name in (own[0], names[found]))
            if theirs and ours and theirs != ours:
                if theirs in folders or split_named(theirs) in ("val", "test"):
                    found = None  # the line names another class's file, or another domain's or split's
                elif "/" not in shared:
                    doubtful.append(f"{line!r} for {names[found]!r}")
        if found is None:
            unknown.append(line)
        else:
            chosen[found] = True
    if doubtful:
        note(f"{path}: only the file name fits, and not its folder, in {some(doubtful, 3)}. Check their classes")
    remedy = f"a line should be like {names[0]!r}"
    if unknown:
        raise UserError(f"{path}: {len(unknown)} lines name no single training image, such as {unknown[0]!r}; {remedy}")
    if not chosen.any():
        raise UserError(f"{path} is empty: {remedy}")
    return chosen


def _folder_above(ending: str, path: str) -> str:
    """The key of the nearest folder before `ending` in `path` that says more than `images` does, or ""."""
    parts = map(name_key, reversed(path.split("/")[: -1 - ending.count("/")]))
    return next((part for part in parts if not re.fullmatch(CONTAINER, part)), "")


def known_labels(other: Dataset, data: Dataset) -> Tensor:
    """For each test image of `other`, the label of its class in `data`, by WordNet id or name; or else -1."""
    if other.wnids and data.wnids:
        theirs = other.wnids
        ours = data.wnids
    else:
        theirs, ours = ([name_key(name) for name in classes] for classes in (other.classes, data.classes))
    label_of = {key: label for label, key in enumerate(ours)}
    return torch.tensor([label_of.get(key, -1) for key in theirs])[other.test.labels]


def shared_classes(other: Dataset, data: Dataset, source: str) -> Images:
    """The test images of `other` whose classes `data` has too, under the labels of `data`."""
    labels = known_labels(other, data)
    if (labels < 0).all():
        raise UserError(
            f"{source} shares no class with {data.name}: its folders are named like "
            f"{(other.wnids or other.classes)[0]!r}, and must be named like {(data.wnids or data.classes)[0]!r}"
        )
    if dropped := [other.classes[label] for label in other.test.labels[labels < 0].unique()]:
        count = int((labels < 0).sum())
        note(f"left out of {source}: {count:,} images of classes that the model lacks: {some(dropped, 200)}")
    kept = labels >= 0
    return replace(other.test.take(kept), labels=labels[kept])
