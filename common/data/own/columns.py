"""Which column of a label file holds what."""

import argparse
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from ...system.errors import UserError, note
from ..names import number_key, some, split_named, squashed
from ..table import Table, name_key, read_csv
from .json_labels import read_json_labels

# The usual names of each column, squashed. One from an earlier line wins; two from the same line are refused.
USUAL = {
    "path": [
        "path",
        "paths filepath filepaths imagepath imgpath relativepath relpath",
        "filename filenames file fname imagefile imagefilename imgfile imgfilename imagename imgname",
        "image images img",
        "imageid imgid",
        "id",
    ],
    "label": [
        "label",
        "labels labelname class classname classlabel category categoryname target y dx diagnosis breed species",
        "labelid classid classindex classidx categoryid choice",
    ],
    "split": ["split", "subset set dataset partition phase stage usage fold"],
    "domain": ["domain"],
    "group": ["group"],
    "unit": ["unit"],
}
LIKELY_UNITS = {f"{word}{id}" for word in ("patient", "lesion", "subject", "video", "slide") for id in ("", "id")}
NUMBERED_SPLITS = {"0": "train", "1": "val", "2": "test"}


class Reading(NamedTuple):
    """--columns, --images and --class-names."""

    columns: tuple[tuple[str, str], ...] = ()
    images: Path | None = None
    class_names: Path | None = None

    @classmethod
    def of(cls, flags: Any) -> "Reading":
        return cls(tuple(flags.columns or ()), flags.images, flags.class_names)


def role_and_column(text: str) -> tuple[str, str]:
    """One word of --columns."""
    role, equals, column = text.partition("=")
    if not equals or role not in USUAL:
        raise argparse.ArgumentTypeError(f"{text!r} is not ROLE=COLUMN, where the roles are {', '.join(USUAL)}")
    return role, column


def split_of(cell: str) -> str:
    return NUMBERED_SPLITS.get(number_key(cell)) or split_named(cell)


def gives_splits(name: str, cells: list[str]) -> bool:
    """Numbers are splits only under a name that says so."""
    read = split_of if squashed(name) in ("split", "partition") else split_named
    return all(map(read, set(cells)))


def candidates(role: str, header: list[str]) -> list[str]:
    """The columns with the most usual name for `role`."""
    tiers = ([name for name in header if squashed(name) in tier.split()] for tier in USUAL[role])
    return next(filter(None, tiers), [])


def read_label_table(file: Path, given: dict[str, str]) -> Table:
    def rank(cells: list[str]) -> int:
        keys = set(map(name_key, cells))
        named = [name_key(given.get(role, role)) in keys for role in ("path", "label")]
        usual = [bool(candidates(role, cells)) for role in ("path", "label")]
        return all(named) + all(map(max, named, usual))

    return read_json_labels(file) if file.suffix.lower() in (".json", ".jsonl") else read_csv(file, rank)


def choose_columns(table: Table, given: dict[str, str]) -> dict[str, str]:
    """Each role's column, or "" for none."""
    keys = set(map(name_key, table.header))
    columns = ", ".join(map(repr, filter(None, table.header)))
    for role, name in given.items():
        if name and name_key(name) not in keys:
            raise UserError(f"--columns {role}={name}: {table.path} has no such column. It has {columns}")
    free = [name for name in table.header if name_key(name) not in map(name_key, given.values())]
    found = {role: [given[role]] if role in given else candidates(role, free) for role in USUAL}
    if "split" not in given:
        found["split"] = [n for n in found["split"] if name_key(n) == "split" or gives_splits(n, table.column(n))]
    unclear = [role for role, names in found.items() if len(set(map(name_key, names))) > 1]
    if unclear := [role for role in ("path", "label") if not any(found[role])] + unclear:
        flag = " ".join(f"{role}=COLUMN" for role in unclear)
        raise UserError(
            f"{table.path}: cannot tell which column is the {' or the '.join(unclear)}. Its header row has {columns}. "
            f"Add --columns {flag}"
        )
    chosen = {role: names[0] if names else "" for role, names in found.items()}
    # In a file with our own `path` and `label`, only `split` decides the split unasked: stored runs are keyed by it.
    if not given and keys >= {"path", "label"} and name_key(chosen["split"]) not in ("", "split"):
        _suggest(table, "split", chosen["split"])
        chosen["split"] = ""
    if not (chosen["unit"] or chosen["split"] or "unit" in given):
        for name in free:
            if squashed(name) in LIKELY_UNITS and len(set(table.column(name))) < len(table.lines):
                _suggest(table, "unit", name)
    return chosen


def _suggest(table: Table, role: str, name: str) -> None:
    values = some(dict.fromkeys(table.column(name)), 3)
    note(
        f"{table.path}: the split into train and test ignores the column {name!r} ({values}). "
        f"Add --columns {shlex.quote(f'{role}={name}')} to heed it, or --columns {role}= to go without"
    )
