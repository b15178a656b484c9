"""Which images `fit` learns from, with labels and without, and which it is scored on."""

import os
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ...data import Dataset, Images, Reading, concat, load, load_unlabelled, name_key, unlabelled_files
from ...data.images import no_images
from ...data.looks import are_copies
from ...data.splits import at_most, held_out, rank_in_class
from ...system.errors import note
from .settings import Fitting


def with_classes(data: Dataset, names: list[str]) -> Dataset:
    """`data` with those of the names that it lacks, as classes with no images. A WordNet id is a name too."""
    known = set(map(name_key, data.classes + (data.wnids or [])))
    added = [name for key, name in {name_key(name): name for name in names}.items() if key not in known]
    return replace(data, classes=data.classes + added, wnids=data.wnids and data.wnids + added)


def whole_dataset(args: Fitting) -> Dataset:
    if not args.dataset:
        return Dataset([], no_images(), no_images(), "--classes", name="classes")
    return load(args.dataset, args.data, args.skip_unreadable, Reading.of(args), trainable=False)


def as_asked(whole: Dataset, args: Fitting) -> Dataset:
    """After --val-fraction, --no-test, --limit and --classes."""
    train, test = held_out(args, whole.train, whole.test)
    if args.no_test:
        train = concat([train, test])
        test = test.take(torch.arange(0))
    limit = args.limit or 0
    return with_classes(replace(whole, train=at_most(train, limit), test=at_most(test, limit)), args.classes)


def drawn_shots(images: Images, args: Fitting) -> torch.Tensor:
    """A mask over the images that --shots keeps."""
    if args.shots is None or not len(images):
        return torch.ones(len(images), dtype=torch.bool)
    return rank_in_class(images.labels, args.seed) < args.shots


class Pile(NamedTuple):
    images: Images  # that may be learned from without labels
    whole: Dataset  # as it was read, for label-next.csv


def pile_for(args: Fitting, whole: Dataset, data: Dataset) -> Pile | None:
    """The images of a label file's empty rows and of --unlabelled, less all that are kept from training.

    Those are the test and validation images, even if none is scored, and the other images of their units.
    """
    units = [] if data.test.units is None else data.test.units.tolist()
    scored = {name_key(data.test.unit_names[unit]) for unit in units}  # --val-fraction may hold out more
    free = [row.path for row in whole.unlabelled if row.split == "train" and name_key(row.unit) not in scored]
    parts = [unlabelled_files(free, args.skip_unreadable)] if free else []
    if args.unlabelled:
        parts.append(load_unlabelled(args.unlabelled, args.skip_unreadable))
    if not parts:
        return None
    images = untested(concat(parts), whole.test)
    kept_out = {row.path for row in [*whole.unlabelled, *whole.unused]} - set(free)
    if on_disk := sorted(filter(os.path.isfile, kept_out)):
        images = untested(images, unlabelled_files(on_disk, skip_unreadable=True))
    return Pile(images, whole)


def untested(unlabelled: Images, test: Images) -> Images:
    is_tested = torch.from_numpy(are_copies(unlabelled, test))
    if is_tested.any():
        note(f"left out of --unlabelled: {int(is_tested.sum()):,} test images, which would flatter the score")
    return unlabelled.take(~is_tested)


def others_only(unlabelled: Images, train: Images, test: Images) -> Images:
    """Unlabelled images that are neither labelled nor tested, once each."""
    images = untested(unlabelled, test)
    is_first = np.zeros(len(images), bool)
    is_first[np.unique(images.hashes, return_index=True)[1]] = True
    return images.take(torch.from_numpy(is_first & ~np.isin(images.hashes, train.hashes)))
