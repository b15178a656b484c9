"""Datasets whose classes are WordNet ids: TinyImageNet, ImageNet100, and the test sets ImageNet-R, -A and -O."""

import re
from dataclasses import replace
from pathlib import Path

from ...system.errors import UserError
from ..dataset import Dataset, Row, assemble
from ..decode import scan
from ..own.folders import class_listing, from_folders, load_folder
from ..own.tree import Tree
from ..table import read_list
from .classes import check_classes
from .copies import OR_DOWNLOAD, folders_named, locate, require_no_dead_link
from .download import from_archive, obtain

TINY = ("http://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de")
TEST_SETS_URL = "https://people.eecs.berkeley.edu/~hendrycks/"
TEST_SETS = {  # name: (MD5, images)
    "imagenet-r": ("a61312130a589d0ca1a8fca1f2bd3337", 30_000),
    "imagenet-a": ("c3e55429088dc681f30d81f4726b6595", 7_500),
    "imagenet-o": ("86bd7a50c1c4074fb18fc5f219d6d50b", 2_000),
}


def tinyimagenet(root: Path, skip_unreadable: bool) -> Dataset:
    folder = obtain(root, ("tiny-imagenet-200", "tiny-imagenet"), "wnids.txt", *TINY)
    wnids = [wnid for (wnid,) in read_list(folder / "wnids.txt", r"(n\d{8})", "n02124075")]
    lemmas = dict(read_list(folder / "words.txt", r"(n\d{8})\s*(.*)", "n02124075 Egyptian cat"))
    for needed in ("val", *(f"train/{wnid}" for wnid in wnids)):
        if not (folder / needed).is_dir():
            require_no_dead_link(folder / needed)
            raise UserError(f"expected the folder {folder / needed}: put it there. {OR_DOWNLOAD}")
    rows = [Row(f"train/{wnid}/{path}", wnid, "train") for wnid in wnids for path in scan(folder / "train" / wnid)]
    rows += [row._replace(path=f"val/{row.path}") for row in _val_rows(folder / "val")]
    return assemble(folder, rows, "official files", skip_unreadable, wnids, lemmas=lemmas)


def _val_rows(folder: Path) -> list[Row]:
    """TinyImageNet's `val`, as shipped or sorted into class folders, in the same order either way."""
    rows = {}
    loose = {}
    tree = Tree(folder)
    for link in tree.dead_links:
        require_no_dead_link(folder / link)
    for path in tree.images:
        name = path.rpartition("/")[2]
        if wnid := re.search(r"(n\d{8})/", path):
            rows[name, wnid[1]] = Row(path, wnid[1], "test")
        else:
            loose[name] = path
    if loose or not rows:
        for name, label in read_list(folder / "val_annotations.txt", r"(\S+)\s+(n\d{8}).*", "val_0.JPEG n03444034"):
            rows.setdefault((name, label), Row(loose.get(name, f"images/{name}"), label, "test"))
    return [rows[key] for key in sorted(rows)]


def imagenet100(root: Path, skip_unreadable: bool) -> Dataset:
    """Several class lists go by this name, so the folder decides."""
    folder = locate(root, ("imagenet100",), "train*/n[0-9]*")
    if not folder:
        require_no_dead_link(root / "imagenet100")
        raise UserError(
            f"expected {root / 'imagenet100'} with train/<WordNet id>/ and val/<WordNet id>/. ImageNet needs an "
            "account: copy 100 of its classes there, or unpack Kaggle's ImageNet100 there, or correct --data"
        )
    return load_folder(folder, skip_unreadable)


def test_set(name: str, root: Path, skip_unreadable: bool) -> Dataset:
    """ImageNet-R, -A or -O. Only the folder's name tells them apart."""
    found = [folder for folder in folders_named(root, [name]) if any(scan(folder))]
    folder = found[0] if found else from_archive(root, [name], "n*", f"{TEST_SETS_URL}{name}.tar", TEST_SETS[name][0])
    listing = class_listing(folder)
    if "split" in listing.layout:  # a copy that was split in place is put back in the official order
        listing = replace(listing, rows=sorted(listing.rows, key=lambda row: (row.label, Path(row.path).name)))
    data = from_folders(listing, "official files", skip_unreadable)
    check_classes(name, data, root)
    return data


def test_folder(folder: Path, skip_unreadable: bool) -> Dataset:
    if (folder / "val_annotations.txt").exists():
        return assemble(folder, _val_rows(folder), "folder", skip_unreadable)
    return from_folders(class_listing(folder), "folder", skip_unreadable)
