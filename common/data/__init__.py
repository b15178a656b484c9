"""Datasets: the named benchmarks, and users' folders and label files. docs/data.md describes the layouts."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..system.errors import UserError, did_you_mean, note
from ..system.files import digest
from . import own
from .benchmarks import BENCHMARKS, imagenet, load_benchmark, outline
from .benchmarks.copies import require_no_dead_link
from .benchmarks.download import no_downloads
from .dataset import Dataset, require_trainable
from .decode import find_images, read_image, scan
from .images import Images, concat
from .looks import check_and_look
from .names import some
from .own.columns import Reading
from .splits import with_fewer_classes
from .table import name_key, read_table, read_text

__all__ = [
    "NAMES",
    "Dataset",
    "Images",
    "Reading",
    "concat",
    "dataset_from",
    "find_images",
    "load",
    "load_test_folder",
    "load_unlabelled",
    "name_key",
    "read",
    "read_image",
    "read_table",
    "read_text",
    "summary",
    "unlabelled_files",
]

NAMES = tuple(BENCHMARKS)


def dataset_from(flags: Any) -> Dataset:
    """The dataset that a script's flags name. --show-settings downloads nothing, so it gets a benchmark's outline."""
    if getattr(flags, "show_settings", False) and flags.dataset in BENCHMARKS:
        return outline(flags.dataset)
    data = load(flags.dataset, flags.data, flags.skip_unreadable, Reading.of(flags))
    return with_fewer_classes(data, flags.keep_classes) if flags.keep_classes else data


def load(
    dataset: str, root: Path, skip_unreadable: bool = False, reading: Reading | None = None, trainable: bool = True
) -> Dataset:
    """A benchmark in NAMES, kept under `root`, or a folder or label file. Every image has been checked on return.

    Unless it must be `trainable`, it may have one class, no test images, or a class with no training images.
    """
    data = read(dataset, root, skip_unreadable, reading or Reading(), trainable)
    note(summary(data))
    return data


def read(dataset: str, root: Path, skip_unreadable: bool, reading: Reading, trainable: bool = True) -> Dataset:
    """`load`, without its line of summary."""
    path = Path(os.path.abspath(os.path.expanduser(dataset)))
    if dataset in BENCHMARKS or (path / "val/val_annotations.txt").exists():
        if reading != Reading():
            also = f", or write ./{dataset} for the folder" if dataset in BENCHMARKS and path.is_dir() else ""
            raise UserError(f"{dataset} has its own labels: leave out --columns, --images and --class-names{also}")
        if dataset in BENCHMARKS:
            path = root.expanduser()
            data = named_benchmark(dataset, path, skip_unreadable)
        else:
            data = replace(imagenet.tinyimagenet(path, skip_unreadable), name=path.name)
    elif dataset and (path.is_dir() or path.is_file()):
        data = replace(own.load_own(path, skip_unreadable, reading), name=path.name if path.is_dir() else path.stem)
    else:
        require_no_dead_link(path)
        kinds = f"a folder, a label file or one of: {', '.join(NAMES)}"
        raise UserError(f"--dataset {dataset!r} is not {kinds}{did_you_mean(dataset, NAMES)}")
    if trainable:
        require_trainable(data, path)
    return replace(data, as_read=digest(data.classes, data.groups, data.train.fingerprint, data.test.fingerprint))


def named_benchmark(name: str, root: Path, skip_unreadable: bool) -> Dataset:
    """The user may have meant a folder of theirs with the same name. Then they are told, and nothing is downloaded."""
    here = Path(name).resolve()
    if not (here.is_dir() and any(scan(here))):
        return load_benchmark(name, root, skip_unreadable)
    both = f"{name} names a benchmark, and also the folder ./{name}. Write ./{name} for the folder"
    with no_downloads(f"{both}. To download the benchmark, run this from another folder"):
        data = load_benchmark(name, root, skip_unreadable)
    if name == "digits" or root.resolve() not in (here, here.parent):
        note(f"{both}: this is the benchmark")
    return data


def summary(data: Dataset) -> str:
    """One line on how the data was read."""
    facts = [f"{len(data.classes):,} classes ({some(data.classes, 3)})"]
    if data.domains:
        facts.append(f"{len(data.domains):,} domains ({some(data.domains, 6)})")
    if data.groups:
        facts.append(f"{len(data.groups):,} groups")
    facts.append(f"{len(data.train):,} training and {len(data.test):,} test images")
    if data.tested_on == "val":
        facts.append("testing on the validation split")
    if data.unused:
        facts.append(f"{len(data.unused):,} validation images not used")
    return f"{data.name} is read as {data.layout or data.source}: {', '.join(facts)}"


def load_test_folder(name_or_folder: str, root: Path, skip_unreadable: bool = False) -> Dataset:
    """ImageNet-R, -A or -O, or any class folder, with every image in `test`."""
    if name_or_folder in imagenet.TEST_SETS:
        data = imagenet.test_set(name_or_folder, root.expanduser(), skip_unreadable)
        return replace(data, name=name_or_folder, complete=len(data.test) == imagenet.TEST_SETS[name_or_folder][1])
    path = Path(os.path.abspath(os.path.expanduser(name_or_folder)))
    if not name_or_folder or not path.is_dir():
        raise UserError(f"{name_or_folder!r} is not a folder or one of: {', '.join(imagenet.TEST_SETS)}")
    return replace(imagenet.test_folder(path, skip_unreadable), name=path.name)


def load_unlabelled(folder: Path, skip_unreadable: bool = False) -> Images:
    """The images at any depth in `folder`, all under the label 0."""
    folder = folder.expanduser().resolve()
    return unlabelled_files(list(map(str, find_images([folder]))), skip_unreadable)


def unlabelled_files(paths: list[str], skip_unreadable: bool = False) -> Images:
    """The images at these absolute paths, of which there is at least one, all under the label 0."""
    hashes, _ = check_and_look(Path(os.path.commonpath(paths)), paths, skip_unreadable)
    items = np.array(list(map(os.fsencode, paths)))
    images = Images(torch.zeros(len(paths), dtype=torch.int64), None, items, items, hashes)
    return images.take(torch.from_numpy(hashes != 0))
