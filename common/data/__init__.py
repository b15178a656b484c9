"""Datasets: the named benchmarks, and users' folders and CSV files. docs/data.md describes the layouts."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..errors import UserError
from . import celeba, cifar, digits, domains, finegrained, folders, imagenet
from .dataset import Dataset, Domain, require_trainable
from .decode import find_images, read_image
from .images import Images, concat, stratified
from .table import name_key, read_table, read_text

__all__ = ["NAMES", "Dataset", "Domain", "Images", "concat", "find_images", "load", "load_test_folder", "name_key"]
__all__ += ["read_image", "read_table", "read_text", "stratified"]

# name: (loader(root, skip_unreadable), the official number of training and test images together)
BENCHMARKS: dict[str, tuple[Callable[[Path, bool], Dataset], int]] = {
    "digits": (digits.digits, 1_797),
    "cifar10": (cifar.cifar10, 60_000),
    "cifar100": (cifar.cifar100, 60_000),
    "tinyimagenet": (imagenet.tinyimagenet, 110_000),
    "imagenet100": (imagenet.imagenet100, 135_000),
    "celeba": (celeba.celeba, 21_962),
    "pacs": (domains.pacs, 9_991),
    "officehome": (domains.officehome, 15_588),
    "domainnet": (domains.domainnet, 586_575),
    "dn4il": (domains.dn4il, 86_544),
    "cub": (finegrained.cub, 11_788),
    "cars": (finegrained.cars, 16_185),
    "aircraft": (finegrained.aircraft, 10_000),
}
NAMES = tuple(BENCHMARKS)


def load(dataset: str, root: Path, skip_unreadable: bool = False) -> Dataset:
    """A benchmark in NAMES, kept under `root`, or a folder or CSV file. Every image has been checked on return."""
    path = Path(os.path.abspath(os.path.expanduser(dataset)))
    if dataset in BENCHMARKS:
        loader, size = BENCHMARKS[dataset]
        path = root.expanduser()
        data = loader(path, skip_unreadable)
        data = replace(data, name=dataset, complete=len(data.train) + len(data.test) == size)
    elif dataset and path.is_dir():
        loader = imagenet.tinyimagenet if (path / "val/val_annotations.txt").exists() else folders.load_folder
        data = replace(loader(path, skip_unreadable), name=path.name)
    elif path.is_file():
        data = replace(folders.load_csv(path, skip_unreadable), name=path.stem)
    else:
        raise UserError(f"--dataset {dataset!r} is not a folder, a CSV file or one of: {', '.join(NAMES)}")
    require_trainable(data, path)
    return data


def load_test_folder(name_or_folder: str, root: Path, skip_unreadable: bool = False) -> Dataset:
    """ImageNet-R, -A or -O, or any class folder, with every image in `test`."""
    if name_or_folder in imagenet.TEST_SETS:
        data = imagenet.test_set(name_or_folder, root.expanduser(), skip_unreadable)
        return replace(data, name=name_or_folder, complete=len(data.test) == imagenet.TEST_SETS[name_or_folder][1])
    path = Path(os.path.abspath(os.path.expanduser(name_or_folder)))
    if not name_or_folder or not path.is_dir():
        raise UserError(f"{name_or_folder!r} is not a folder or one of: {', '.join(imagenet.TEST_SETS)}")
    return replace(imagenet.test_folder(path, skip_unreadable), name=path.name)
