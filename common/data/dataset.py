"""What a loader returns, and the one way from a list of files to it."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..system.errors import UserError, note
from .images import Images, concat, stratified
from .leaks import split_off, without_leak
from .looks import check_and_look, warn_of_blanks, warn_of_copies
from .names import check_names, some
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
    layout: str = ""  # how a user's folder or file was read
    official_split: bool = True  # False where `test` is the seeded share
    tested_on: str = "test"  # or "val", where the data has no test split
    unused: list["Row"] = field(default_factory=list)  # a validation split beside a test split, by absolute path
    left_out: dict[str, list[str]] = field(default_factory=dict)  # why: which files
    unlabelled: list["Row"] = field(default_factory=list)  # rows with an empty label, by absolute path
    as_read: str = ""  # a hash of all of it, from before any image was selected


class Row(NamedTuple):
    """One image file. The last five fields are given for every row of a dataset or for none."""

    path: str  # from the dataset's folder
    label: str  # the class name
    split: str = ""  # "train", "val" or "test"
    domain: str = ""
    group: str = ""
    name: str = ""  # for Images.names, where that is not the path
    unit: str = ""


@dataclass(frozen=True)
class Listing:
    """What a user's folder or file says, before any image is opened."""

    folder: Path
    rows: list[Row]
    layout: str
    left_out: dict[str, list[str]]  # why: which files, from `folder`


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
    given = rows
    check_names(folder, "class", [row.label for row in rows])
    check_names(folder, "group", [row.group for row in rows])
    check_names(folder, "domain", [row.domain for row in rows])
    rows, unused, tested_on = _choose_test(rows)
    paths = [os.path.join(folder, row.path) for row in rows]
    hashes, looks = check_and_look(folder, paths, skip_unreadable)
    kept = np.flatnonzero(hashes)
    unreadable = [paths[i] for i in np.flatnonzero(hashes == 0)]
    rows = [rows[i] for i in kept]
    paths = [paths[i] for i in kept]
    if not rows:
        raise UserError(f"{folder} holds no readable images: check --dataset and --data")
    classes, labels = _number(folder, [row.label for row in rows], classes)
    present = {name_key(classes[label]) for label in labels.unique().tolist()}
    if lost := [name for name in _distinct(row.label for row in given) if name_key(name) not in present]:
        note(f"{folder}: these classes have no readable training image, and are not learned: {some(lost)}")
    groups, group_ids = _number(folder, [row.group for row in rows], groups) if rows[0].group else ([], None)
    unit_names, units = _number(folder, [row.unit for row in rows], ()) if rows[0].unit else ([], None)
    items = np.array(list(map(os.fsencode, paths)))
    keys = np.array([os.fsencode(r.name or r.path) for r in rows])
    images = Images(labels, group_ids, items, keys, hashes[kept], units, unit_names=unit_names, looks=looks)

    spellings = [row.domain or "all" for row in rows]
    domain_names, domain_ids = _number(folder, spellings, _distinct(spellings))
    official = bool(rows[0].split)
    is_test = torch.tensor([row.split == "test" for row in rows]) if official else _seeded_split(images, domain_ids)
    parts = []
    for i, name in enumerate(domain_names):
        inside = domain_ids == i
        whole = images.take(inside)
        parts.append(Domain(whole.take(~is_test[inside]), whole.take(is_test[inside]), whole, official))
        if rows[0].domain and (absent := sorted(set(range(len(classes))) - set(labels[inside].tolist()))):
            note(f"domain {name!r} has no images of: {', '.join(classes[label] for label in absent)}")
    train = concat([part.train for part in parts])
    test = concat([part.test for part in parts])
    if units is not None and (both := (is_test & torch.isin(units, units[~is_test])).nonzero()[:, 0].tolist()):
        note(f"{folder}: these units are in both train and {tested_on}: {some(_distinct(rows[i].unit for i in both))}")
    warn_of_blanks(paths, looks)
    warn_of_copies(paths, looks, is_test.numpy())

    wnids = classes if all(re.fullmatch(r"n\d{8}", name) for name in classes) else None
    domains = dict(zip(domain_names, parts)) if rows[0].domain else {}
    return Dataset(
        classes=_wordnet_names(wnids, lemmas) if wnids else classes,
        train=train,
        test=test,
        source=source,
        wnids=wnids,
        groups=groups,
        domains=domains,
        official_order=source not in ("folder", "CSV file") and not domains,
        official_split=official,
        tested_on=tested_on,
        unused=[row._replace(path=os.path.join(folder, row.path)) for row in unused],
        left_out={"missing or unreadable": unreadable} if unreadable else {},
    )


def from_listing(listing: Listing, source: str, skip_unreadable: bool) -> Dataset:
    """`assemble`, saying what the listing left out."""
    left_out = {why: [str(listing.folder / path) for path in paths] for why, paths in listing.left_out.items() if paths}
    for why, paths in left_out.items():
        note(f"left out: {len(paths):,} of the images, {why}: {some(paths, 3)}")
    data = assemble(listing.folder, listing.rows, source, skip_unreadable)
    return replace(data, layout=listing.layout, left_out=left_out | data.left_out)


def require_trainable(dataset: Dataset, where: Path) -> None:
    """Refuse a dataset with no test images, with one class, or with a class that is tested but never trained."""
    if not len(dataset.test):
        what = "different images" if dataset.train.units is None else "units"
        raise UserError(f"{where} leaves no test images: give a test split, or two or more {what} of a class")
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


def _choose_test(rows: list[Row]) -> tuple[list[Row], list[Row], str]:
    """Test on `test`, failing that on `val`, failing that on a seeded split. Returns the rows to use, and the rest."""
    splits = {row.split for row in rows}
    if "test" in splits:
        return [row for row in rows if row.split != "val"], [row for row in rows if row.split == "val"], "test"
    if "val" in splits:
        return [row._replace(split="test") if row.split == "val" else row for row in rows], [], "val"
    return [row._replace(split="") for row in rows] if "train" in splits else rows, [], "test"


def _seeded_split(images: Images, domains: Tensor) -> Tensor:
    """Which images to test on: a share of each class and group in each domain. A unit may span domains."""
    strata = images.labels if images.groups is None else images.labels * (images.groups.max() + 1) + images.groups
    in_domains = strata * (domains.max() + 1) + domains
    if images.units is not None:
        return split_off(images, TEST_FRACTION, in_domains)
    is_test = torch.zeros(len(images), dtype=torch.bool)
    for domain in domains.unique():
        is_test[domains == domain] = stratified(strata[domains == domain], TEST_FRACTION, seed=0)
    return without_leak(is_test, in_domains, images, TEST_FRACTION)


def _wordnet_names(wnids: list[str], lemmas: Mapping[str, str] | None) -> list[str]:
    """Each id's first lemma, followed by the id where two classes share it."""
    if lemmas is None:
        from timm.data import ImageNetInfo

        lemmas = ImageNetInfo("imagenet-21k-goog").label_descriptions(as_dict=True)  # type: ignore[assignment]
    assert lemmas is not None
    names = [lemmas.get(wnid, wnid).split(",")[0].strip() for wnid in wnids]
    uses = Counter(map(name_key, names))
    return [name if uses[name_key(name)] == 1 else f"{name} ({wnid})" for name, wnid in zip(names, wnids)]
