"""What a loader returns, and the one way from a list of files to it."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError, note
from .decode import check
from .images import Images, concat, stratified
from .table import name_key

TEST_FRACTION = 0.2  # of data that comes with no split


@dataclass(frozen=True)
class Domain:
    train: Images
    test: Images
    whole: Images  # both
    official_split: bool  # False where the split is the seeded one; single-source runs then use `whole`


@dataclass(frozen=True)
class Dataset:
    classes: list[str]  # indexed by label
    train: Images
    test: Images
    source: str  # which copy of the data was read
    wnids: list[str] | None = None  # the classes' WordNet ids
    groups: list[str] = field(default_factory=list)  # indexed by Images.groups
    domains: dict[str, Domain] = field(default_factory=dict)
    name: str = ""
    complete: bool = False  # a named benchmark with its official number of images
    official_order: bool = True  # False where `train` is sorted by file name or by domain, or is a user's list


class Row(NamedTuple):
    """One image file. The last four fields are given for every row of a dataset or for none."""

    path: str  # from the dataset's folder
    label: str  # the class name
    split: str = ""  # "train" or "test"
    domain: str = ""
    group: str = ""
    name: str = ""  # for Images.names, where that is not the path


def assemble(
    folder: Path,
    rows: list[Row],
    source: str,
    skip_unreadable: bool,
    classes: Sequence[str] = (),
    groups: Sequence[str] = (),
    lemmas: Mapping[str, str] | None = None,
) -> Dataset:
    """Check the files, number the classes and groups (sorted, unless their order is given) and split."""
    folder = folder.resolve()
    paths = [os.path.join(folder, row.path) for row in rows]
    hashes = check(folder, paths, skip_unreadable)
    kept = np.flatnonzero(hashes)
    rows = [rows[i] for i in kept]
    if not rows:
        raise UserError(f"{folder} holds no readable images: check --dataset and --data")
    classes, labels = _number(folder, [row.label for row in rows], classes)
    groups, group_ids = _number(folder, [row.group for row in rows], groups) if rows[0].group else ([], None)
    items = np.array([os.fsencode(paths[i]) for i in kept])
    images = Images(labels, group_ids, items, np.array([os.fsencode(r.name or r.path) for r in rows]), hashes[kept])
    is_test = torch.tensor([row.split == "test" for row in rows]) if rows[0].split else None

    domains = {}
    if rows[0].domain:
        spellings = [row.domain for row in rows]
        names, domain_ids = _number(folder, spellings, _distinct(spellings))
        for i, name in enumerate(names):
            inside = domain_ids == i
            domains[name] = _split(images.take(inside), None if is_test is None else is_test[inside])
            if absent := sorted(set(range(len(classes))) - set(labels[inside].tolist())):
                note(f"domain {name!r} has no images of: {', '.join(classes[label] for label in absent)}")
    parts = list(domains.values()) or [_split(images, is_test)]
    train, test = concat([part.train for part in parts]), concat([part.test for part in parts])
    if not len(test):
        raise UserError(f"{folder} leaves no test images: give a test split, or two or more images of a class")

    wnids = classes if all(re.fullmatch(r"n\d{8}", name) for name in classes) else None
    names = _wordnet_names(wnids, lemmas) if wnids else classes
    official_order = source not in ("folder", "CSV file") and not domains
    return Dataset(names, train, test, source, wnids, groups, domains, official_order=official_order)


def require_trainable(dataset: Dataset, where: Path) -> None:
    """Refuse a dataset with one class, or with a class that is tested but never trained."""
    if len(dataset.classes) < 2:
        raise UserError(f"{where} has only the class {dataset.classes[0]!r}: a classifier needs two or more")
    trained = set(dataset.train.labels.tolist())
    if untrained := sorted(set(dataset.test.labels.tolist()) - trained):
        name = dataset.classes[untrained[0]]
        nearest = difflib.get_close_matches(name, [dataset.classes[label] for label in trained], 1, 0)
        raise UserError(
            f"{where}: {len(untrained)} of the test classes have no training images, such as {name!r}"
            + (f" (the nearest training class is {nearest[0]!r})" if nearest else "")
            + ". Add the images, or correct the name"
        )


def _distinct(names: Iterable[str]) -> list[str]:
    """The first spelling of each name, in order."""
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(names):
        spellings.setdefault(name_key(name), name)
    return list(spellings.values())


def _number(folder: Path, values: list[str], order: Sequence[str]) -> tuple[list[str], Tensor]:
    """The names in order, and each value's index among them."""
    names = list(order) or sorted(_distinct(values), key=name_key)
    index = {name_key(name): i for i, name in enumerate(names)}
    if "" in index:
        raise UserError(f"{folder} has the empty name {names[index['']]!r}: give it a real one")
    ids = {value: index.get(name_key(value)) for value in dict.fromkeys(values)}
    if unknown := [value for value, i in ids.items() if i is None]:
        raise UserError(f"{folder} has images of {unknown[0]!r}, which its list of classes lacks: download it again")
    return names, torch.tensor([ids[value] for value in values])


def _split(whole: Images, is_test: Tensor | None) -> Domain:
    official = is_test is not None
    if is_test is None:
        strata = whole.labels if whole.groups is None else whole.labels * (whole.groups.max() + 1) + whole.groups
        is_test = stratified(strata, TEST_FRACTION, seed=0)
    return Domain(whole.take(~is_test), whole.take(is_test), whole, official)


def _wordnet_names(wnids: list[str], lemmas: Mapping[str, str] | None) -> list[str]:
    """Each id's first lemma, followed by the id where two classes share it."""
    if lemmas is None:
        from timm.data import ImageNetInfo

        lemmas = ImageNetInfo("imagenet-21k-goog").label_descriptions(as_dict=True)  # type: ignore[assignment]
    assert lemmas is not None
    names = [lemmas.get(wnid, wnid).split(",")[0].strip() for wnid in wnids]
    uses = Counter(map(name_key, names))
    return [name if uses[name_key(name)] == 1 else f"{name} ({wnid})" for name, wnid in zip(names, wnids)]
