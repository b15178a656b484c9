"""Text files: CSV and JSON tables, the datasets' own lists, and how names are matched."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..system.errors import UserError, note
from ..system.files import read_bounded

DELIMITERS = ",;\t"
Lines = list[tuple[int, list[str]]]  # each row's line number and cells


class Table(NamedTuple):
    path: Path
    header: list[str]
    lines: Lines  # every row is as long as the header
    counted_in: str = "line"

    def column(self, name: str, filled: bool = False) -> list[str]:
        """The cells under `name`, which are all "" if there is no such column."""
        places = [i for i, cell in enumerate(self.header) if name and name_key(cell) == name_key(name)]
        if len(places) > 1:
            raise UserError(f"{self.path} has {len(places)} columns named {name!r}: keep one")
        cells = [row[places[0]] if places else "" for _, row in self.lines]
        if filled and "" in cells:
            raise UserError(f"{self.at(cells.index(''))}: the {name!r} cell is empty. Fill it in or delete the row")
        return cells

    def at(self, row: int) -> str:
        return f"{self.path}, {self.counted_in} {self.lines[row][0]}"


def name_key(name: str) -> str:
    """What names are matched by: letter case, underscores, extra spaces and Unicode normal form do not count."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            text = io.TextIOWrapper(io.BytesIO(read_bounded(file, path, 256)), "utf-8-sig").read()
    except FileNotFoundError:
        raise UserError(f"expected the file {path}, which does not exist: put it there or correct the path") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text[:100]:  # UTF-16 with no mark decodes, but to nonsense
        raise UserError(f'{path} is not UTF-8 text: save it as UTF-8 (in a spreadsheet, "CSV UTF-8")')
    return text


def read_list(path: Path, pattern: str, example: str) -> list[Any]:
    """The groups of the regular expression `pattern` on each line of one of a dataset's own label files."""
    text = read_text(path)
    if text.lstrip().startswith("<"):
        raise UserError(
            f"{path} is a web page, not a label file. A quota or error page was saved in its place: "
            "download the file again in a browser"
        )
    rows = []
    parse = re.compile(pattern).fullmatch
    for number, line in enumerate(text.split("\n"), 1):
        if match := parse(line.strip()):
            rows.append(match.groups())
        elif line.strip():
            raise UserError(f"{path}, line {number}: expected a line like {example!r}, found {line[:80]!r}")
    if not rows:
        raise UserError(f"{path} is empty: download it again")
    return rows


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[dict[str, str]]:
    """The named columns of a CSV file, stripped. An optional column that is absent reads as "".

    The header is the first row with every required column, whether commas, semicolons or tabs divide it.
    """

    def rank(cells: list[str]) -> int:
        keys = set(map(name_key, cells))
        return set(map(name_key, required)) <= keys

    table = read_csv(path, rank)
    if not rank(table.header):
        raise UserError(f"{path} needs a header row with the columns {', '.join(required)}, and every quote closed")
    columns = {name: table.column(name, name in required) for name in (*required, *optional)}
    return [dict(zip(columns, cells)) for cells in zip(*columns.values())]


def read_csv(path: Path, rank: Callable[[list[str]], int]) -> Table:
    """The header is the best by `rank` of the first rows, under any delimiter; failing that, the widest."""
    text = read_text(path) + "\n\n"  # so the last row is empty, unless an open quote swallows it
    options = []
    for delimiter in DELIMITERS:
        with suppress(csv.Error):  # a cell too long to be one: the wrong delimiter, or an open quote
            for i, cells in enumerate(islice(_reader(text, delimiter), 100)):
                cells = [cell.strip() for cell in cells]
                score = rank(cells)
                options.append((score, 0 if score else sum(map(bool, cells)), delimiter, i))
    _, _, delimiter, start = max(options, key=lambda option: option[:2], default=(0, 0, ",", 0))
    lines = _lines(path, text, delimiter)[start:]
    header = lines[0][1]
    rows = []
    keys = list(map(name_key, header))
    for number, cells in lines[1:]:
        if not any(cells) or (name_key(cells[0]) == keys[0] and list(map(name_key, cells)) == keys):
            continue
        if any(cells[len(header) :]):
            raise UserError(f"{path}, line {number}: more cells than columns. Quote any text that holds the separator")
        rows.append((number, (cells + [""] * len(header))[: len(header)]))
    if not rows:
        raise UserError(f"{path} has no rows under its header")
    _warn_of_swallowed_rows(path, rows, delimiter, spaced=f"{delimiter} " in text.split("\n")[lines[0][0] - 1])
    return Table(path, header, rows)


def _reader(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)


def _lines(path: Path, text: str, delimiter: str) -> Lines:
    reader = _reader(text, delimiter)
    lines = []
    start = 1
    try:
        for cells in reader:
            lines.append((start, [cell.strip() for cell in cells]))
            start = reader.line_num + 1
    except csv.Error:
        lines.append((start, ["too long to be a cell"]))
    if lines[-1][1]:
        raise UserError(f"{path}, line {lines[-1][0]}: a quote is never closed. Close or remove it")
    return lines


def _warn_of_swallowed_rows(path: Path, rows: Lines, delimiter: str, spaced: bool) -> None:
    """A cell may run over several lines, but not ones that read as rows. In prose, a space follows a comma."""
    firsts = {cells[0] for _, cells in rows if cells[0]}
    divider = re.compile(delimiter if spaced else f"{delimiter}(?! )")
    for number, cells in rows:
        for place, cell in enumerate(cells):
            if "\n" in cell and any(
                len(divider.findall(line)) >= max(place, 1) or line.partition(delimiter)[0] in firsts
                for line in cell.split("\n")[bool(place) :]
            ):
                last = number + cell.count("\n")
                note(f"{path}, line {number}: a quote swallows the rows down to line {last}. Close or remove it")


def parse_json(where: object, text: str) -> Any:
    """Numbers stay as they are written, and no key may be given two values."""

    def pairs(items: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(items)
        if twice := [key for key, value in items if result[key] != value]:
            raise UserError(f"{where} gives {twice[0]!r} two values: keep one")
        return result

    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=pairs)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not valid JSON ({error}): correct it, or end a file of rows in .jsonl") from None


def read_json_table(path: Path) -> Table:
    """A list of objects, perhaps under one key; an object from path to label; or, in `.jsonl`, an object a line."""
    text = read_text(path)
    by_line = path.suffix.lower() == ".jsonl"
    if by_line:
        lines = enumerate(text.split("\n"), 1)
        records = [(n, parse_json(f"{path}, line {n}", line)) for n, line in lines if line.strip()]
    else:
        content = parse_json(path, text)
        if isinstance(content, dict):
            lists = [value for value in content.values() if isinstance(value, list)]
            if len(lists) == 1:
                content = lists[0]
            elif all(isinstance(value, str) for value in content.values()):
                content = [{"path": key, "label": value} for key, value in content.items()]
        records = list(enumerate(content, 1)) if isinstance(content, list) else []
    return table_of(path, records, "line" if by_line else "entry")


def table_of(path: Path, records: list[tuple[int, Any]], counted_in: str) -> Table:
    """From numbered JSON objects."""
    if not records or not all(isinstance(record, dict) for _, record in records):
        raise UserError(f'{path} must hold one list of objects, each like {{"path": "a.jpg", "label": "cat"}}')
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(number, [_cell(record.get(key)) for key in header]) for number, record in records]
    return Table(path, header, rows, counted_in)


def _cell(value: Any) -> str:
    """Several values take a line each, as no name may."""
    if isinstance(value, list | dict):
        return "\n".join(map(_cell, value if isinstance(value, list) else [*value, *value.values()]))
    return "" if value is None else str(value).strip()
