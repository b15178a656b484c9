"""From label files to rows: the user's own, Hugging Face's metadata and Roboflow's one-hot table."""

import os
import re
from collections import Counter
from itertools import product
from pathlib import Path, PureWindowsPath

from ...system.errors import UserError, note
from ..dataset import Listing, Row
from ..decode import is_image
from ..names import number_key, some
from ..table import Table, name_key
from .columns import Reading, candidates, choose_columns, read_label_table, split_of
from .json_labels import local_path
from .tree import ODD_ENDING, Tree, advice_for, odd_images

ONE_HOT = "_classes.csv"
UPLOAD = r"upload/\d+/[0-9a-f]{8}-([^/]+)$"  # Label Studio's name for an uploaded file ends in the user's


def file_listing(file: Path, reading: Reading) -> Listing:
    """The rows of one label file, with paths from --images or else from the file's own folder."""
    if advice := advice_for(file.name):
        raise UserError(f"{file} {advice}")
    folder = Path(os.path.abspath(reading.images.expanduser())) if reading.images else file.parent
    if not folder.is_dir():
        raise UserError(f"--images {reading.images} is not a folder: give the one that holds the images")
    tree = Tree(folder)
    rows, layout = file_rows(file, dict(reading.columns), tree, anywhere=bool(reading.images))
    files = tree.entries if reading.images else _neighbours(folder, [row.path for row in rows])
    return Listing(folder, rows, layout, unlisted(folder, files, rows, file.name))


def file_rows(file: Path, given: dict[str, str], tree: Tree, anywhere: bool = False) -> tuple[list[Row], str]:
    """The rows, and the columns that they came from."""
    table = read_label_table(file, given)
    if file.name == ONE_HOT and "label" not in given:
        table = _from_one_hot(table)
    columns = choose_columns(table, given)
    cells = {role: table.column(name, filled=role == "path") for role, name in columns.items()}
    if not any(cells["label"]):
        raise UserError(f"{file} gives no image a label: fill in the column {columns['label']!r}")
    if any(cells["split"]) and any(cells["unit"]):
        cells["split"] = _by_unit(cells["split"], cells["unit"])
    for role, values in cells.items():
        blank = [path for path, label, value in zip(cells["path"], cells["label"], values) if label and not value]
        if any(values) and blank:
            raise UserError(
                f"{file}: {blank[0]} has no {role}. Fill in every row, or add --columns {role}= to ignore it"
            )
        if long := [i for i, value in enumerate(values) if "\n" in value]:
            raise UserError(
                f"{table.at(long[0])}: the {role} has several lines or values. Close its quote, or keep one"
            )
    for role in "label", "domain", "group":  # the apostrophe that keeps a spreadsheet from running a name
        cells[role] = [re.sub("^'(?=[-=+@])", "", value) for value in cells[role]]
    paths = _on_disk(file, tree, list(map(local_path, cells["path"])), anywhere)
    path, uses = Counter(paths).most_common(1)[0]
    if uses > 1:
        raise UserError(f"{file} lists {path} {uses} times: keep one row for each image")
    fields = zip(paths, cells["label"], _splits(table, cells["split"]), cells["domain"], cells["group"], cells["unit"])
    rows = [Row(path, label, split, domain, group, unit=unit) for path, label, split, domain, group, unit in fields]
    return rows, f"{file.name} ({' '.join(f'{role}={name}' for role, name in columns.items() if name)})"


def _by_unit(splits: list[str], units: list[str]) -> list[str]:
    """A row with no split goes with its unit, and a new unit is for training."""
    split_of_unit = {name_key(unit): split for unit, split in zip(units, splits) if unit and split}
    return [split or split_of_unit.get(name_key(unit), "train") for unit, split in zip(units, splits)]


def _splits(table: Table, cells: list[str]) -> list[str]:
    meanings = {cell: split_of(cell) for cell in dict.fromkeys(cells)}
    if unknown := [cell for cell, split in meanings.items() if cell and not split]:
        raise UserError(
            f"{table.at(cells.index(unknown[0]))} has the split {unknown[0]!r}. Write train, val or test, or 0, 1 or 2"
        )
    numbers = Counter(map(number_key, cells))
    if numbers["1"] > numbers["0"] and not numbers["2"]:
        note(f"{table.path}: split 0 is read as train and 1 as val, though 1 has more images. If not, write the words")
    return [meanings[cell] for cell in cells]


def _from_one_hot(table: Table) -> Table:
    """A row with no class, or with Roboflow's `Unlabeled`, is dropped, and its image reported as not listed."""
    if not candidates("path", table.header[:1]):
        raise UserError(f"{table.path} must start with the column filename, and have a column for each class")
    lines = []
    for i, (number, (path, *cells)) in enumerate(table.lines):
        marks = {name: number_key(cell) for name, cell in zip(table.header[1:], cells) if name}
        labels = [name for name, mark in marks.items() if mark == "1" and name_key(name) != "unlabeled"]
        if len(labels) > 1 or set(marks.values()) - {"0", "1"}:
            raise UserError(f"{table.at(i)}: {path} needs a 1 under one class, and a 0 under the others. Correct it")
        lines += [(number, [path, label]) for label in labels]
    if not lines:
        raise UserError(f"{table.path} gives no image a class: label them, or rename the file")
    return Table(table.path, ["filename", "class"], lines)


def _on_disk(file: Path, tree: Tree, listed: list[str], anywhere: bool) -> list[str]:
    """The listed paths as this disk spells them. One that fits no file stays as it is, to be reported as missing."""
    paths = [PureWindowsPath(text).as_posix() if re.search(r"\\|//|\./", text) else text for text in listed]
    found = [[path] if os.path.isfile(os.path.join(tree.folder, path)) else [] for path in paths]
    if not anywhere and not any(found) and (moved := _moved_with(file, paths)):
        return moved
    if not anywhere:  # among paths that exist, one that does not is missing: a file of its name will not do
        for i, path in enumerate(paths):
            if not found[i]:
                foreign = PureWindowsPath(path).anchor
                found[i] = [m for m in tree.matches(path, whole=True) if foreign or m.count("/") == path.count("/")]
    if anywhere or not any(found):
        exact = any("/" in path for path in paths)  # bare ids say nothing of where they lie
        is_copy = all(found)  # the originals are all still there, and --images names a copy of them
        found = [
            direct if direct and exact and not (is_copy and os.path.isabs(path)) else tree.matches(path) or direct
            for path, direct in zip(paths, found)
        ]
    for i, path in enumerate(paths):
        if not found[i] and (upload := re.search(UPLOAD, path)):
            found[i] = tree.matches(upload[1])
    if not any(found):
        raise UserError(
            f"{file}: all {len(paths):,} listed images are missing from {tree.folder}, such as {listed[0]!r}. "
            "Give their folder with --images DIR, or their column with --columns path=COLUMN"
        )
    if not anywhere and any(os.path.isabs(path) and not matches for path, matches in zip(paths, found)):
        note(f"{file}: if its images have moved, give their folder with --images DIR")
    for text, matches in zip(listed, found):
        if len(matches) > 1:
            raise UserError(
                f"{file}: {text!r} matches {len(matches)} files in {tree.folder}: {some(matches, 3)}. "
                "Write more of its path, or give a narrower --images"
            )
    return [matches[0] if matches else path for path, matches in zip(paths, found)]


def _moved_with(file: Path, paths: list[str]) -> list[str]:
    """Where absolute `paths` lie now, if a folder above both them and `file` has moved. Otherwise nothing."""
    if not all(map(os.path.isabs, paths)):
        return []
    shared = Path(os.path.commonpath(paths)).parts
    for start, home in product(range(1, len(shared) + 1), file.parents):
        before = os.path.join(*shared[:start], "")
        if all(os.path.isfile(home / path.removeprefix(before)) for path in paths):
            return [str(home / path.removeprefix(before)) for path in paths]
    return []


def _neighbours(folder: Path, paths: list[str]) -> list[str]:
    """The files that lie with the listed ones. The label file's own folder may hold much else, so is not searched."""
    parents = {os.path.dirname(path) for path in paths}
    tops = {parent.partition("/")[0] for parent in parents if parent and not os.path.isabs(parent)} - {".."}
    files = [f"{top}/{path}" for top in sorted(tops) if (folder / top).is_dir() for path in Tree(folder / top).entries]
    for parent in sorted(parents):
        if parent.partition("/")[0] not in tops and (folder / parent).is_dir():
            files += [os.path.join(parent, name) for name in sorted(os.listdir(folder / parent))]
    return files


def unlisted(folder: Path, files: list[str], rows: list[Row], source: str) -> dict[str, list[str]]:
    """The images among `files` that have no row, by cause."""
    listed = {os.path.join(folder, row.path) for row in rows}
    rest = [path for path in files if os.path.join(folder, path) not in listed]
    odd = odd_images(folder, [path for path in rest if not is_image(path)])
    return {f"given no label in {source}": list(filter(is_image, rest)), ODD_ENDING: odd}
