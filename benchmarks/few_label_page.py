"""`python -m benchmarks.few_label_page` fills the tables of docs/fit.md, and the longer ones, from the records."""

import json
import re
from pathlib import Path
from statistics import mean
from typing import Any

from common.report.formats import shown_as, table_text

from .few_label_data import DESIGN, NEW, RISK_DESIGN, SOURCES
from .few_label_peers import PEERS

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "results/benchmarks/few-labels.json"
RISKS = ROOT / "results/benchmarks/few-label-risks.json"
PAGES = (ROOT / "docs/fit.md", ROOT / "results/benchmarks/few-labels.md")
MEANS = {"new datasets": list(NEW), "design datasets": list(DESIGN)}
EACH = {name: [name] for name in [*NEW, *DESIGN]}
RISK_MEANS = {"new datasets": list(NEW), "five design datasets": RISK_DESIGN}
EACH_RISK = {name: [name] for name in [*NEW, *RISK_DESIGN]}
PILES = ["even", "long tail", "half absent", "nine tenths", "one class"]
Table = tuple[list[str], list[list[str]]]
Rows = dict[str, list[str]]  # the title of a row, and the datasets that it is the mean of


def score(record: dict[str, Any], names: list[str], shots: int | None, arm: str) -> float:
    """The mean over datasets and draws. With no `shots`, of one of the trials of `fit`'s advice."""
    datasets = [record["datasets"][name] for name in names]
    return mean(mean((own["advice"] if shots is None else own["shots"][str(shots)])[arm]) for own in datasets)


def accuracy_table(record: dict[str, Any], rows: Rows) -> Table:
    arms = ["text alone", *PEERS, "no text", "fit"]
    lines = []
    for title, names in rows.items():
        for shots in 1, 4, 16:
            cells = [f"{score(record, names, shots, arm):.1f}" for arm in arms]
            ranked = [shown_as(cell, cell == max(cells, key=float)) for cell in cells]
            lines.append([title, str(shots), *ranked, f"{score(record, names, shots, 'calibration error'):.1f}"])
    return ["", "Shots", *arms[:-2], "fit, no text", "fit", "its calibration error"], lines


def unlabelled_table(record: dict[str, Any], risks: dict[str, Any], rows: Rows) -> Table:
    lines = []
    for title, names in rows.items():
        for shots in 0, 1, 4:
            plain = score(risks, names, shots, "fit")
            gains = [score(record, names, shots, "TransCLIP") - score(record, names, shots, "fit")]
            gains += [score(risks, names, shots, pile) for pile in PILES]
            lines.append([title, str(shots), f"{plain:.1f}", *(f"{gain:+.1f}" for gain in gains)])
    return ["", "Shots", "fit", "TransCLIP, even", *PILES], lines


def worst_pile_table(risks: dict[str, Any]) -> Table:
    lines = []
    for title, ending in ("test images mixed as the pile", ""), ("even test images", ", even test"):
        arms = ["even", *(pile + ending for pile in PILES[1:])]
        worst = [min(score(risks, [name], shots, arm) for name in EACH_RISK for shots in (0, 1, 4)) for arm in arms]
        lines.append([title, *(f"{gain:+.1f}" for gain in worst)])
    return ["The worst gain, on", *PILES], lines


def unrelated_table(risks: dict[str, Any], rows: Rows) -> Table:
    arms = [f"unrelated, {shots}" for shots in (1, 4, 16)]
    lines = []
    for title, names in rows.items():
        worst = min(min(risks["datasets"][name]["advice"][arm]) for name in names for arm in arms)
        lines.append(
            [title, *(f"{change:+.1f}" for change in [*(score(risks, names, None, arm) for arm in arms), worst])]
        )
    return ["", "1 shot", "4 shots", "16 shots", "worst draw"], lines


def advice_table(record: dict[str, Any], rows: Rows, arms: list[str]) -> Table:
    lines = [[title, *(f"{score(record, names, None, arm):.1f}" for arm in arms)] for title, names in rows.items()]
    return ["", *arms], lines


def control_table(record: dict[str, Any], rows: Rows) -> Table:
    lines = []
    for title, names in rows.items():
        changes = [score(record, names, n, "shuffled") - score(record, names, n, "no text") for n in (1, 4, 16)]
        lines.append([title, *(f"{change:+.1f}" for change in changes)])
    return ["", "1 shot", "4 shots", "16 shots"], lines


def backbone_table(record: dict[str, Any]) -> Table:
    lines = []
    for backbone, datasets in record["backbones"].items():
        means = [mean(scores[str(shots)] for scores in datasets.values()) for shots in (0, 1, 4, 16)]
        lines.append([backbone, *(f"{value:.1f}" for value in means)])
    return ["Backbone", "0 shots", "1", "4", "16"], lines


def tables(record: dict[str, Any], risks: dict[str, Any]) -> dict[str, list[str]]:
    assert set(record["datasets"]) == set(SOURCES)
    labels = ["wrong labels found", "wrong labels doubted", "right labels doubted"]
    unknown = ["AUROC, other datasets", "AUROC, held back", "own kept", "others refused"]
    recall = ["recall, 0", "recall, 1", "recall, 4"]
    faces = [[arm, f"{x['accuracy']:.1f}", f"{x['worst_group']:.1f}"] for arm, x in record["celeba"].items()]
    found = {"backbones": backbone_table(record), "celeba": (["Skewed-CelebA", "Accuracy", "Worst group"], faces)}
    for prefix, rows in ("mean", MEANS), ("each", EACH):
        found[f"{prefix}_accuracy"] = accuracy_table(record, rows)
        found[f"{prefix}_control"] = control_table(record, rows)
        found[f"{prefix}_recall"] = advice_table(record, rows, recall)
        found[f"{prefix}_unknown"] = advice_table(record, rows, unknown)
    for prefix, rows in ("mean", RISK_MEANS), ("each", EACH_RISK):
        found[f"{prefix}_unlabelled"] = unlabelled_table(record, risks, rows)
        found[f"{prefix}_unrelated"] = unrelated_table(risks, rows)
        found[f"{prefix}_labels"] = advice_table(risks, rows, labels)
        found[f"{prefix}_next"] = advice_table(risks, rows, ["labelled at random", "labelled in order"])
        found[f"{prefix}_text_only"] = advice_table(risks, rows, ["text-only kept", "others refused"])
    found["worst_pile"] = worst_pile_table(risks)
    return {name: table_text(header, rows, "markdown").splitlines() for name, (header, rows) in found.items()}


def page(path: Path) -> str:
    found = tables(json.loads(RECORD.read_text()), json.loads(RISKS.read_text()))
    marked_table = r"(<!-- table: (\w+) -->\n)(\n(\|.*\n)+)?"
    return re.sub(marked_table, lambda x: "\n".join([x[1], *found[x[2]], ""]), path.read_text(encoding="utf-8"))


def main() -> None:
    for path in PAGES:
        path.write_text(page(path), encoding="utf-8")


if __name__ == "__main__":
    main()
