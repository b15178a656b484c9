"""A table as terminal text, Markdown, LaTeX or CSV. Whatever a cell holds stays text."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from ..system.errors import note, printable
from ..system.files import atomic

FORMATS = ("text", "markdown", "latex", "csv")
STYLES = {"text": "simple", "markdown": "pipe", "latex": "latex_raw"}
LATEX = {char: "\\" + char for char in "&%$#_{}"} | {char: f"{{{char}}}" for char in "[]*"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "†": r"\dag{}"}
BOLD = {"latex": r"\textbf{%s}", "markdown": "**%s**"}


class Best(str):
    """A cell that is set in bold, where the format has it."""


def shown_as(text: str, best: bool) -> str:
    return Best(text) if best else text


def csv_cell(value: Any) -> Any:
    """`value`, behind an apostrophe if a spreadsheet would run it as a formula. Pass numbers as numbers."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def escaped(value: Any, form: str) -> str:
    text = "".join(char if char.isprintable() else " " for char in str(value))
    if form == "latex":
        return re.sub("-(?=-)", "-{}", "".join(LATEX.get(char, char) for char in text))
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", text) if form == "markdown" else text


def print_line(text: str, form: str = "text") -> None:
    """A title or a note. CSV has no place for one."""
    if form != "csv":
        print(escaped(text, form), end="\n" if form == "text" else "\n\n")


def print_warning(text: str, form: str) -> None:
    """A line that even a reader of CSV must get."""
    if form == "csv":
        note(text)
    print_line(text, form)


def typeset(cell: Any, form: str) -> str:
    text = escaped(cell, form)
    return BOLD[form] % text if isinstance(cell, Best) and form in BOLD else text


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]], form: str = "text", left: int = 1) -> None:
    """Print in one of FORMATS. The first `left` columns are flush left, and the rest flush right."""
    if form == "csv":
        shown = (lambda cell: printable(str(cell))) if sys.stdout.isatty() else str  # a file gets the names as they are
        lines = [[cell and shown(cell) for cell in map(csv_cell, row)] for row in [header, *rows]]
        csv.writer(sys.stdout, lineterminator="\n").writerows(lines)
    else:
        print(table_text(header, rows, form, left), end="\n\n")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with atomic(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(csv_cell, row) for row in [header, *rows])


def table_text(header: Sequence[str], rows: Sequence[Sequence[Any]], form: str, left: int = 1) -> str:
    head, *body = [[typeset(cell, form) for cell in row] for row in [header, *rows]]
    sides = ["left"] * left + ["right"] * (len(header) - left)
    text = tabulate(body, head, STYLES[form], colalign=sides if body else None, disable_numparse=True)
    if form == "latex":  # tabulate's own booktabs style would escape the bold type
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
            text = text.replace("\n\\hline\n", f"\n{rule}\n", 1)
    return text
