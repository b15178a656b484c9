"""Remakes every table and figure of the docs from the records in results/: `python -m scripts.pages`.

A page keeps its own words. What lies between `<!-- NAME: start -->` and `<!-- NAME: end -->` is replaced.
"""

import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.claims.cost import cost_of, jobs_in, two_digits
from common.claims.plan import Plan, plan_of
from common.claims.reporting import (
    HEADER,
    arm_rows,
    comparisons,
    dataset_of,
    plans_of,
    remarks_on,
    verdict_rows,
)
from common.claims.spec import BUILT_IN, Claim, built_in, claim_of, read_file
from common.claims.verdict import control_outcome, difference
from common.report import cells
from common.report.formats import escaped, table_text
from common.report.groups import Scores, read_groups, spread
from common.report.stats import coverage, paired
from common.system.errors import run_command
from common.system.files import atomic

from .verdict_figure import draw_verdicts

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["docs/results.md", "results/README.md"]
COST_ROW = r"(?<=\| )`(\w+\.sh)`( \|[^|\n]*){4}(?= \|)"  # the script, and its four numbers
OTHER_METRICS = {"worst_group": 2, "near_misses": 2, "cka": 3}  # with their digits


def markdown(header: list[str], rows: list[list[Any]], left: int) -> str:
    return table_text(header, rows, "markdown", left)


def verify_command(claim: Claim) -> str:
    """What makes the claim's records. The scaled Cars runs need a label file, which a script writes."""
    program = "scripts/claim.sh" if claim.name == "cars" and claim.scale != "paper" else "langguide verify"
    return f"{program} {claim.name} --scale {claim.scale}"


def verdict_table(plans: list[Plan]) -> str:
    rows = [[*row, f"`{verify_command(plan.claim)}`"] for plan in plans for row in verdict_rows(plan)]
    table = markdown([*HEADER, "command"], rows, 3).replace("\\`", "`")  # the commands are set as code
    return f"{table}\n\n{coverage(comparisons(plans))}"


def arm_table(plan: Plan) -> str:
    """Every arm, with the other metrics that its runs have."""
    header, rows = arm_rows(plan)
    groups = {name: outcome.group for name, outcome in plan.outcomes.items() if outcome.group}
    for metric, digits in OTHER_METRICS.items():
        columns = [groups[row[0]].scores(metric) for row in rows]
        if any(columns):
            header.append(metric.replace("_", " "))
            for row, scores in zip(rows, columns):
                row.append(spread(scores, digits) if scores else "")
    return markdown(header, rows, 2)


def difference_table(plan: Plan, metric: str) -> str:
    """Each method against the baseline, each rival, and its control."""
    others = [outcome for outcome in plan.outcomes.values() if outcome.arm.role in ("baseline", "rival")]
    rows = []
    for name, outcome in plan.outcomes.items():
        if outcome.arm.role == "method":
            references = [*others, control_outcome(plan, name)]
            rows.append([name, *(difference(outcome, other, metric) or "" for other in references)])
    header = [metric.replace("_", " "), *(f"against {other.arm.name}" for other in others), "against its control"]
    return markdown(header, rows, 1) if any(any(row[1:]) for row in rows) else ""


def section(plan: Plan) -> str:
    claim = plan.claim
    groups = [outcome.group for outcome in plan.outcomes.values() if outcome.group]
    images = f"{groups[0].settings['train_images']:,} training and {groups[0].settings['test_images']:,} test images"
    facts = "; ".join(filter(None, [claim.about, images, cells.hardware_of(groups)]))
    parts = [
        f"## {claim.title}, scale `{claim.scale}`",
        f"`{verify_command(claim)}`: {escaped(facts, 'markdown')}.",
        arm_table(plan),
        difference_table(plan, claim.metric),
        difference_table(plan, "near_misses"),
        " ".join(escaped(text, "markdown") for text in remarks_on(plan)),
    ]
    return "\n\n".join(filter(None, parts))


def self_test() -> str:
    """On five new seeds of one claim: a gain that is known to be real, and the baseline against itself."""
    name = "study-cifar100-1"
    claim = replace(claim_of(name, built_in()[name], methods=["bridge"]), seeds=range(10))
    outcomes = plan_of(claim, read_groups(ROOT / "results"), dataset_of(claim, read=False)).outcomes

    def new_seeds(arm: str) -> Scores:
        return {seed - 5: score for seed, score in outcomes[arm].scores.items() if seed >= 5}

    rows = [
        ["bridge, against its shuffled text", paired(new_seeds("bridge"), new_seeds("bridge, shuffled text"))],
        ["the baseline, against its own seeds 0 to 4", paired(new_seeds("baseline"), outcomes["baseline"].scores)],
    ]
    return markdown(["seeds 5 to 9 of", "gain"], rows, 1)


def continual_shares(papers: list[Plan]) -> str:
    """What each part of ExLG's continual step adds, from an arm with it and one without."""
    plan = next(plan for plan in papers if plan.claim.name == "continual" and plan.claim.scale == "cpu")
    parts = [
        ("the second pass", "second pass", "baseline"),
        ("the loss, with no meaning", "exlg, shuffled text", "baseline"),
        ("the text", "exlg", "exlg, shuffled text"),
        ("the loss and its text, on top of the pass", "exlg, second pass", "second pass"),
    ]
    rows = []
    for part, arm, other in parts:
        rows.append([part, arm, other, difference(plan.outcomes[arm], plan.outcomes[other], "accuracy")])
    return markdown(["part", "arm", "against", "gain"], rows, 3)


def cost_cells(row: re.Match) -> str:
    three_seeds = os.environ | {"SEEDS": "0 1 2"}
    lines = subprocess.check_output([ROOT / "scripts" / row[1], "--list"], env=three_seeds, text=True).splitlines()
    cost = cost_of(jobs_in(lines))
    numbers = [two_digits(number) if number else "-" for number in (cost.petaflops, cost.gigabytes, cost.hours())]
    return " | ".join([f"`{row[1]}`", str(len(lines)), *numbers])


def filled(path: Path, blocks: dict[str, str]) -> str:
    def block(found: re.Match) -> str:
        return f"<!-- {found[1]}: start -->\n\n{blocks[found[1]]}\n\n<!-- {found[1]}: end -->"

    return re.sub(r"<!-- (\w+): start -->.*?<!-- \1: end -->", block, path.read_text(encoding="utf-8"), flags=re.S)


def all_plans() -> tuple[list[Plan], list[Plan]]:
    """Of the papers' claims, and of our own."""
    groups = read_groups(ROOT / "results")
    first, second, ours = (plans_of(read_file(path), groups) for path in BUILT_IN)
    return first + second, ours


def result_pages(papers: list[Plan], ours: list[Plan]) -> dict[Path, str]:
    ledger = cells.ledger(read_groups(ROOT / "results"))
    with_runs = [plan for plan in papers + ours if any(outcome.scores for outcome in plan.outcomes.values())]
    blocks = {
        "papers": verdict_table(papers),
        "ours": verdict_table(ours),
        "cells": markdown(cells.HEADER, ledger, len(cells.HEADER)),
        "continual": continual_shares(papers),
        "self_test": self_test(),
        "arms": "\n\n".join(map(section, with_runs)),
    }
    return {path: filled(path, blocks) for path in (ROOT / name for name in PAGES)}


def main() -> None:
    papers, ours = all_plans()
    draw_verdicts(papers, ROOT / "docs/verdicts.png")
    draw_verdicts(ours, ROOT / "docs/ours.png")
    pages = result_pages(papers, ours)
    tables = ROOT / "docs/tables.md"
    pages[tables] = re.sub(COST_ROW, cost_cells, tables.read_text(encoding="utf-8"))
    for path, text in pages.items():
        with atomic(path) as partial:
            partial.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    run_command(main)
