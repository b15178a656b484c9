"""Users' own data: which source gives the rows of a folder or a file."""

from dataclasses import replace
from pathlib import Path, PurePosixPath

from ...system.errors import UserError, note
from ..dataset import Dataset, Listing, Row
from ..names import some, split_in, split_named
from ..rows import rows_of
from ..table import name_key
from . import beside
from .class_names import renamed
from .columns import Reading, candidates, read_label_table
from .folders import NoClasses, folder_listing, from_folders, warn_of_folders
from .label_files import ONE_HOT, file_listing, file_rows, unlisted
from .tags import warn_of_tags
from .tree import Tree

METADATA = ("metadata.csv", "metadata.jsonl", ONE_HOT)
NO_LABEL = "whose label is empty (only `fit` learns from them)"


def load_own(path: Path, skip_unreadable: bool, reading: Reading) -> Dataset:
    listing = _from_folder(Tree(path), reading) if path.is_dir() else file_listing(path, reading)
    unlabelled = [row for row in listing.rows if not row.label]
    listing = replace(listing, rows=[row for row in listing.rows if row.label])
    if unlabelled:
        listing.left_out[NO_LABEL] = [row.path for row in unlabelled]
    if reading.class_names:
        listing = replace(listing, rows=renamed(listing.rows, reading.class_names.expanduser()))
    if not {row.split for row in listing.rows} & {"val", "test"}:
        listing = replace(listing, layout=f"{listing.layout}, with a seeded split")
    warn_of_tags(path, (row.label for row in listing.rows))
    data = from_folders(listing, "folder" if path.is_dir() else "CSV file", skip_unreadable)
    return replace(data, unlabelled=_placed(unlabelled, listing.folder, data) if unlabelled else [])


def _placed(unlabelled: list[Row], folder: Path, data: Dataset) -> list[Row]:
    """Each row by its absolute path, and in its split. That is `train` unless it or its unit is kept out."""
    kept_out = [row for row in [*unlabelled, *rows_of(data)] if row.unit and row.split not in ("", "train")]
    split_of = {name_key(row.unit): row.split for row in kept_out}
    folder = folder.resolve()
    return [
        row._replace(path=str(folder / row.path), split=split_of.get(name_key(row.unit), row.split or "train"))
        for row in unlabelled
    ]


def _from_folder(tree: Tree, reading: Reading) -> Listing:
    """The class folders, unless metadata files give labels that those lack."""
    files = [path for path in tree.others if PurePosixPath(path).name in METADATA]
    given = dict(reading.columns)
    if reading.images or (given and not files):
        raise UserError(f"--columns and --images go with a label file: give it in place of {tree.folder}{_hint(tree)}")
    if given:
        return _from_metadata(tree, files, given)
    try:
        folders = folder_listing(tree)
    except UserError as error:
        if files:
            return _from_metadata(tree, files, given)
        raise UserError(f"{error}{_hint(tree) if isinstance(error, NoClasses) else ''}") from None
    classes = {name_key(row.label) for row in folders.rows}
    if files and (len(classes) == 1 or all(_labels_images(tree.folder / path) for path in files)):
        metadata = _from_metadata(tree, files, given)
        if problem := _conflict(folders.rows, metadata.rows):
            if classes & {name_key(row.label) for row in metadata.rows}:
                note(f"{tree.folder / files[0]} {problem}. It is followed: rename it to follow the folders")
            return metadata
    warn_of_folders(tree, folders.rows)
    beside.warn_of_label_files(tree, folders.rows)
    return folders


def _hint(tree: Tree) -> str:
    files = [str(file) for file in beside.label_files(tree) if file.suffix.lower() != ".txt"]
    return f". It holds {some(files, 3)}" if files else ""


def _labels_images(file: Path) -> bool:
    """Whether this is Roboflow's file, or Hugging Face's with labels. Other files go by the name `metadata` too."""
    try:
        header = read_label_table(file, {}).header
    except UserError:
        return False  # it is reported with the other files beside the folders
    return file.name == ONE_HOT or (
        "file_name" in header and list(map(name_key, candidates("label", header))) == ["label"]
    )


def _conflict(folders: list[Row], metadata: list[Row]) -> str:
    """How the metadata disagrees with the class folders, as the middle of a message; "" if it does not."""
    theirs = {row.path: row for row in metadata}
    rows = [row for row in folders if row.path in theirs]
    if len(rows) < len(theirs) and len({row.label for row in rows}) < 2:
        return "labels images outside the class folders"
    labels = [theirs[row.path].label for row in rows]
    splits = [theirs[row.path].split for row in rows]
    return beside.label_conflict(rows, labels) or beside.split_conflict(rows, splits)


def _from_metadata(tree: Tree, files: list[str], given: dict[str, str]) -> Listing:
    """Each file labels the images in its own folder. With no column for the split, the folders give it."""
    rows = []
    layout = ""
    for path in files:
        home = PurePosixPath(path).parent
        found, layout = file_rows(tree.folder / path, given, Tree(tree.folder / home))
        for row in found:
            splits = [row.split, *(split_in(name) or split_named(name) for name in home.parts)]
            splits += [split_named(name) for name in row.path.split("/")[:-1] if name != row.label]
            rows.append(row._replace(path=str(home / row.path), split=next(filter(None, splits), "")))
    if len({row.path for row in rows}) < len(rows):
        raise UserError(f"{tree.folder}: {some(files)} label some images twice. Keep one of these files")
    labelled = [row for row in rows if row.label]
    for field in "split", "domain", "group", "unit":
        if 0 < len(bare := [row.path for row in labelled if not getattr(row, field)]) < len(labelled):
            raise UserError(f"{tree.folder}: {bare[0]} has no {field}, though others do. Give it one in {some(files)}")
    name = PurePosixPath(files[0]).name
    return Listing(tree.folder, rows, layout, unlisted(tree.folder, tree.entries, rows, name))
