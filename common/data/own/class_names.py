"""--class-names: a file from each label to the name of its class."""

import re
from pathlib import Path
from typing import Any

from ...system.errors import UserError, note
from ..dataset import Row
from ..names import alike, number_key, some
from ..table import name_key, parse_json, read_csv, read_text


def renamed(rows: list[Row], file: Path) -> list[Row]:
    labels = list(dict.fromkeys(row.label for row in rows))
    pairs = _pairs(file, set(map(number_key, labels)))
    exact: dict[str, str] = {}
    for label, name in pairs:
        if exact.setdefault(name_key(label), name) != name:
            raise UserError(f"{file} gives the label {label!r} two names: keep one")
    by_number = {number_key(label): name for label, name in pairs}
    names = {label: exact.get(name_key(label)) or by_number.get(number_key(label), "") for label in labels}
    if unnamed := [repr(label) for label, name in names.items() if not name]:
        raise UserError(
            f"--class-names {file} has no name for the labels {some(unnamed)}. Its labels are {some(exact)}: "
            "give each label of the data, and then its name"
        )
    if joined := alike({number_key(label): label for label in labels}.values(), lambda label: name_key(names[label])):
        note(f"{file} gives these labels one name, which makes them one class: {some(joined)}")
    if unseen := [name for name in exact.values() if name not in names.values()]:
        note(f"{file} names classes that have no image, and so are not learned: {some(unseen)}")
    return [row._replace(label=names[row.label]) for row in rows]


def _pairs(file: Path, labels: set[str]) -> list[tuple[str, str]]:
    if file.suffix.lower() == ".json":
        return _json_pairs(file, labels)
    lines = [line.strip() for line in read_text(file).strip().split("\n")]
    firsts = [re.split(r"[,;\s]", line)[0].strip('"') for line in lines]
    if all(map(str.isdigit, labels)) and 2 * sum(map(str.isdigit, firsts)) < len(lines):
        return _numbered(file, lines, labels)
    spaced = [line.split(" ", 1) for line in lines]
    is_spaced = all(len(words) == 2 and words[0] == first for words, first in zip(spaced, firsts))
    if is_spaced and labels <= set(map(number_key, firsts)):  # as in `n01440764 tench`
        return [(label, name.strip()) for label, name in spaced]
    return _csv_pairs(file, labels)


def _numbered(file: Path, names: list[str], labels: set[str]) -> list[tuple[str, str]]:
    """Names in the order of labels that count from 0, or from 1 where the last label shows that."""
    if "0" in labels:
        first = 0
    elif str(len(names)) in labels:
        first = 1
    else:
        raise UserError(
            f"--class-names {file} is a list, and the labels do not show whether it counts from 0 or from 1: "
            "give each label, a comma, and then its name"
        )
    if first == 0 and name_key(names[0]) in ("name", "names", "class", "classes", "label", "labels", "class name"):
        names = names[1:]  # a header
    return [(str(number), name.strip()) for number, name in enumerate(names, first)]


def _json_pairs(file: Path, labels: set[str]) -> list[tuple[str, str]]:
    content = parse_json(file, read_text(file))
    if isinstance(content, list) and content and all(isinstance(name, str) for name in content):
        return _numbered(file, content, labels)
    values: list[Any] = list(content.values()) if isinstance(content, dict) else [None]
    if all(isinstance(name, str) for name in values):
        pairs = [(label, name.strip()) for label, name in content.items()]
    elif all(isinstance(value, list) and list(map(type, value)) == [str, str] for value in values):
        # Keras's index, {"0": ["n01440764", "tench"]}. The labels may be the numbers or the ids.
        by_id = any(number_key(wnid) in labels for wnid, _ in values)
        return [(wnid if by_id else number, name.strip()) for number, (wnid, name) in content.items()]
    else:
        raise UserError(f'--class-names {file} must hold a list of names, or one JSON object such as {{"0": "cat"}}')
    is_reversed = labels.isdisjoint(map(number_key, content)) and all(map(str.isdigit, values))  # {"cat": 0}
    return [(label, name) for name, label in pairs] if is_reversed else pairs


def _csv_pairs(file: Path, labels: set[str]) -> list[tuple[str, str]]:
    table = read_csv(file, lambda cells: sum(map(bool, cells)) == 2)
    first, *rest = [table.header, *(cells for _, cells in table.lines)]
    if sum(map(bool, first)) != 2 or any(any(cells[2:]) or "\n" in cells[1] for cells in [first, *rest]):
        raise UserError(f"--class-names {file} must have two columns, a label and then its name, each on one line")
    has_header = number_key(first[0]) not in labels and not first[0].isdigit()
    return [(cells[0], cells[1]) for cells in (rest if has_header else [first, *rest])]
