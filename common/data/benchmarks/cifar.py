"""CIFAR-10 and CIFAR-100, from the official pickles or binary files, or from PNG class folders."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...system.errors import UserError
from ..dataset import Dataset
from ..images import Images, concat, from_pixels
from ..own.folders import load_folder
from ..table import read_list
from .copies import REPLACE, locate
from .download import from_archive

URL = "https://www.cs.toronto.edu/~kriz/"
PIXELS = 3 * 32 * 32
# All that a pickled array refers to. Two of the functions have no public name, so an array is asked for them.
ARRAY_PARTS = {
    "ndarray": np.ndarray,
    "dtype": np.dtype,
    "encode": str.encode,  # protocol 2 writes bytes as text
    "_reconstruct": np.empty(0).__reduce_ex__(2)[0],
    "_frombuffer": np.empty(0).__reduce_ex__(5)[0],
}


class Release(NamedTuple):
    folders: tuple[str, ...]  # the first is the Python release's, and the second the binary release's
    md5: str  # of the Python release's archive
    batches: tuple[str, ...]  # the last is the test set
    meta: str  # the pickle of the class names
    label: str  # what the pickles call a label
    names_file: str  # the binary release's class names
    label_bytes: int  # before each image of the binary release. The last is the class
    class_folder: str  # one that tells a copy in class folders from the other CIFAR's


CIFAR10 = Release(
    folders=("cifar-10-batches-py", "cifar-10-batches-bin", "cifar10", "cifar-10-dataset", "cifar-10-python"),
    md5="c58f30108f718f92721af3b95e74349a",
    batches=(*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"),
    meta="batches.meta",
    label="label",
    names_file="batches.meta.txt",
    label_bytes=1,
    class_folder="automobile",
)
CIFAR100 = Release(
    folders=("cifar-100-python", "cifar-100-binary", "cifar100", "cifar-100-dataset"),
    md5="eb9058c3a382ffc7106e4002c42a8d85",
    batches=("train", "test"),
    meta="meta",
    label="fine_label",
    names_file="fine_label_names.txt",
    label_bytes=2,
    class_folder="aquarium_fish",
)


def cifar10(root: Path, skip_unreadable: bool) -> Dataset:
    return _cifar(CIFAR10, "cifar-10-python.tar.gz", root, skip_unreadable)


def cifar100(root: Path, skip_unreadable: bool) -> Dataset:
    return _cifar(CIFAR100, "cifar-100-python.tar.gz", root, skip_unreadable)


def _cifar(release: Release, archive: str, root: Path, skip_unreadable: bool) -> Dataset:
    folder = locate(root, release.folders, release.meta)
    if folder and (folder / release.meta).is_file():
        return _from_pickles(folder, release)
    if folder := locate(root, release.folders, f"train/{release.class_folder}"):
        return load_folder(folder, skip_unreadable)
    if folder := locate(root, release.folders, release.names_file):
        return _from_binary(folder, release)
    return _from_pickles(from_archive(root, release.folders, release.meta, URL + archive, release.md5), release)


class _ArraysOnly(pickle.Unpickler):
    """Builds plain values and NumPy arrays, and refuses everything else."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return ARRAY_PARTS[name]


def _from_pickles(folder: Path, release: Release) -> Dataset:
    def fields(name: str, *keys: str) -> list[Any]:
        try:
            with (folder / name).open("rb") as file:
                content = _ArraysOnly(file, encoding="latin1").load()
            content = {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
            return [content[key] for key in keys]
        except Exception as error:  # a damaged pickle can raise anything
            raise UserError(f"expected a CIFAR file at {folder / name} ({error}). {REPLACE}") from None

    (names,) = fields(release.meta, f"{release.label}_names")
    classes = [name.decode() if isinstance(name, bytes) else name for name in names]
    batches = []
    for name in release.batches:
        data, labels = fields(name, "data", f"{release.label}s")
        batches.append(_batch(folder / name, data, labels, classes))
    return _dataset(classes, batches)


def _from_binary(folder: Path, release: Release) -> Dataset:
    classes = [name for (name,) in read_list(folder / release.names_file, "(.+)", "apple")]
    width = release.label_bytes + PIXELS
    batches = []
    for file in (folder / f"{name}.bin" for name in release.batches):
        size = file.stat().st_size if file.is_file() else 0
        if not size or size % width:
            raise UserError(f"expected a CIFAR file at {file}, with {width:,} bytes an image. {REPLACE}")
        rows = np.fromfile(file, np.uint8).reshape(-1, width)
        batches.append(_batch(file, rows[:, -PIXELS:], rows[:, release.label_bytes - 1].tolist(), classes))
    return _dataset(classes, batches)


def _batch(file: Path, data: Any, labels: list[int], classes: list[str]) -> Images:
    if np.shape(data) != (len(labels), PIXELS) or not set(labels) <= set(range(len(classes))):
        raise UserError(f"{file}: its images and labels disagree. {REPLACE}")
    return from_pixels(np.asarray(data, np.uint8).reshape(-1, 3, 32, 32), labels)


def _dataset(classes: list[str], batches: list[Images]) -> Dataset:
    train = concat(batches[:-1])
    return Dataset(classes, replace(train, keys=np.arange(len(train)).astype(bytes)), batches[-1], "official files")
