"""`python -m benchmarks.few_label_page` fills the tables of docs/fit.md from the few-label benchmark's record."""

import json
import re
from pathlib import Path
from statistics import mean
from typing import Any

from common.report.formats import shown_as, table_lines

from .few_label_data import DESIGN, SOURCES
from .few_label_peers import PEERS

ROOT = Path(__file__).parents[1]
RECORD, PAGE = ROOT / "results/benchmarks/few-labels.json", ROOT / "docs/fit.md"
MEANS = {"all seven": list(SOURCES), "the three held out": [name for name in SOURCES if name not in DESIGN]}


def tables(record: dict[str, Any]) -> dict[str, list[str]]:
    def score(names: list[str], shots: str, arm: str) -> float | None:
        arms = [record["datasets"][name]["accuracy"][shots] for name in names]
        return mean(mean(draws[arm]) for draws in arms) if arm in arms[0] else None

    def ranked(names: list[str], shots: str) -> list[str]:
        cells = ["" if (x := score(names, shots, arm)) is None else f"{x:.1f}" for arm in compared]
        return [shown_as(cell, cell == max(filter(None, cells), key=float)) for cell in cells]

    def change(names: list[str], shots: str, arm: str, other: str) -> str:
        return f"{(score(names, shots, arm) or 0) - (score(names, shots, other) or 0):+.1f}"

    compared, each = ["zero-shot", *PEERS, "fit"], {name: [name] for name in SOURCES}
    means = [[title, shots, *ranked(names, shots)] for title, names in MEANS.items() for shots in ("0", "1", "4", "16")]
    datasets = [[name, shots, *ranked([name], shots)] for name in SOURCES for shots in ("1", "4", "16")]
    changes = {f"text, {shots}": (shots, "fit", "no text") for shots in ("1", "4", "16")}
    changes["shuffled text, 4"] = "4", "shuffled", "no text"
    changes |= {f"unlabelled, {shots}": (shots, "unlabelled", "fit") for shots in ("0", "1", "4")}
    changes |= {f"unbalanced, {shots}": (shots, "unbalanced, unlabelled", "unbalanced, fit") for shots in ("0", "1")}
    gains = [[title, *(change(names, *x) for x in changes.values())] for title, names in (each | MEANS).items()]
    faces = [[arm, f"{x['accuracy']:.1f}", f"{x['worst_group']:.1f}"] for arm, x in record["celeba"].items()]
    found = {
        "means": (["Mean of", "Shots", *compared], means),
        "datasets": (["Dataset", "Shots", *compared], datasets),
        "gains": (["Points from", *changes], gains),
        "celeba": (["Skewed-CelebA", "Accuracy", "Worst group"], faces),
    }
    return {name: table_lines(header, rows, "markdown", 1) for name, (header, rows) in found.items()}


def page() -> str:
    found = tables(json.loads(RECORD.read_text()))
    marked_table = r"(<!-- table: (\w+) -->\n)(\n(\|.*\n)+)?"
    return re.sub(marked_table, lambda x: "\n".join([x[1], *found[x[2]], ""]), PAGE.read_text(encoding="utf-8"))


def main() -> None:
    PAGE.write_text(page(), encoding="utf-8")


if __name__ == "__main__":
    main()
