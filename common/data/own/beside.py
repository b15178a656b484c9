"""Label files that lie beside class folders, and whether they say something else."""

import re
from collections import Counter
from pathlib import Path

from ...system.errors import UserError, note
from ..dataset import Row
from ..names import number_key, split_in, squashed
from ..table import Table, name_key, read_text
from .columns import USUAL, gives_splits, read_label_table, split_of
from .tree import Tree

TABLES = (".csv", ".tsv", ".json", ".jsonl", ".txt")
SHEETS = (".xlsx", ".xls", ".ods", ".mat", ".parquet")  # not read, so only their names can be judged
LABEL_WORDS = {*" ".join(USUAL["label"]).split(), "classes", "finding", "disease", "grade", "type", "truth", "gt"}
MOST_FILES = 50  # a dataset may have a file of notes for each image


def label_files(tree: Tree) -> list[Path]:
    """The files that may hold labels, shallowest first."""
    stems = {path.rpartition("/")[2].rpartition(".")[0] for path in tree.images} if tree.others else set()
    paths = [Path(path) for path in tree.others if path.lower().endswith(TABLES + SHEETS)]
    paths = [path for path in paths if path.stem not in stems and not path.name.startswith(".")]
    files = (tree.folder / path for path in sorted(paths, key=lambda path: len(path.parts))[:MOST_FILES])
    return [file for file in files if file.is_file()]


def warn_of_label_files(tree: Tree, rows: list[Row]) -> None:
    by_path = {row.path: row for row in rows}
    for file in label_files(tree):
        if problem := _problem(file, tree, by_path):
            note(f"{file} {problem}. The folders are followed: to follow a label file, give it as the dataset")


def _problem(file: Path, tree: Tree, by_path: dict[str, Row]) -> str:
    has_splits = bool(next(iter(by_path.values())).split)
    if not has_splits and re.search("split|partition", file.stem.lower()):
        return "seems to give a split that the folders lack"
    if file.suffix.lower() in SHEETS:
        return "may hold labels, but is not read" if re.search("label|anno|meta|truth", file.stem.lower()) else ""
    try:
        table = _read(file)
    except UserError as error:
        content = file.read_bytes().replace(b"\0", b"")
        stems = (Path(path).stem.encode(errors="replace") for path in list(by_path)[:: 1 + len(by_path) // 20])
        names_images = file.suffix.lower() in (".csv", ".tsv") or any(len(s) > 3 and s in content for s in stems)
        return f"may hold labels, but cannot be read ({error})" if names_images else ""
    except OSError as error:
        return f"may hold labels, but cannot be read ({error.strerror})"
    columns = [[cells[i] for _, cells in table.lines] for i in range(len(table.header))]
    here = file.parent.relative_to(tree.folder).as_posix()

    def row_of(cell: str) -> Row | None:
        cell = cell.replace("\\", "/")
        found = by_path.get(f"{here}/{cell}") or by_path.get(cell)
        matches = [] if found or not cell else tree.matches(cell)
        return found or (by_path.get(matches[0]) if len(matches) == 1 else None)

    def fit(place: int) -> tuple[int, int]:
        """How many images a sample of the column names, and how many not by a number, which may match by chance."""
        named = {row: cell for cell in columns[place][:: 1 + len(table.lines) // 200] if (row := row_of(cell))}
        return len(named), sum(not cell.isdigit() for cell in named.values())

    place = max(range(len(columns)), key=fit)
    listed = {i: row for i, cell in enumerate(columns[place]) if (row := row_of(cell))} if fit(place)[0] > 1 else {}
    if not listed:
        return ""
    rows = list(listed.values())
    others = [(name, [cells[i] for i in listed]) for name, cells in zip(table.header, columns)]
    del others[place]
    if not has_splits and split_in(file.stem) and len(rows) < len(by_path):
        return "gives a split that the folders lack"
    return _disagreement(rows, others)


def _read(file: Path) -> Table:
    if file.suffix.lower() != ".txt":
        return read_label_table(file, {})
    matches = (
        re.fullmatch(r"(.*?)(?:(?<=\.\w{3})\s+(\S+)|\s+(\d+))?", line.strip()) for line in read_text(file).split("\n")
    )
    lines = [(n, [match[1], match[2] or match[3] or ""]) for n, match in enumerate(matches, 1) if match and match[1]]
    return Table(file, ["path", "label"], lines)


def _disagreement(rows: list[Row], columns: list[tuple[str, list[str]]]) -> str:
    """How these columns, with a cell for each of `rows`, differ from the folders."""
    classes = {name_key(row.label) for row in rows}
    problems = []
    splits = ""
    for name, cells in columns:
        if gives_splits(name, cells):
            splits = splits or split_conflict(rows, list(map(split_of, cells)))
        elif any(cells):
            named = Counter(name_key(cell) in classes and not cell.isdigit() for cell in cells)
            if named[True] > named[False] or LABEL_WORDS & {squashed(name), *name_key(name).split()} or name in cells:
                problems.append(label_conflict(rows, cells))
    labels = problems[0] if problems and all(problems) else ""  # one column that agrees explains the folders
    return ", and ".join(filter(None, [labels, splits]))


def split_conflict(rows: list[Row], splits: list[str]) -> str:
    if not rows[0].split:
        return "gives a split that the folders lack" if len(set(splits)) > 1 else ""
    return next((f"puts {row.path} in {split}" for row, split in zip(rows, splits) if split not in ("", row.split)), "")


def label_conflict(rows: list[Row], labels: list[str]) -> str:
    """Labels agree with the folders if they divide the images alike, and none is the name of another folder."""
    examples = {(row.label, label): row.path for row, label in reversed(list(zip(rows, labels))) if label}
    classes = {number_key(folder) for folder, _ in examples}
    label_of: dict[str, str] = {}
    folder_of: dict[str, str] = {}
    for (folder, label), path in sorted(examples.items(), key=lambda item: item[0][0] != item[0][1]):
        ours = number_key(folder)
        theirs = number_key(label)
        crossed = label_of.setdefault(ours, theirs) != theirs or folder_of.setdefault(theirs, ours) != ours
        if crossed or (theirs in classes and theirs != ours):
            return f"contradicts the folders: it labels {path} {label!r}"
    return ""
