"""Whatever has been run: a table for each experiment, dataset and preset, with a row for each recipe."""

import re
from collections.abc import Iterator
from statistics import mean
from typing import Any, NamedTuple

from ..system.errors import UserError
from .best import PROBLEM, contest, winners
from .formats import print_line, print_table, print_warning, shown_as
from .groups import MARK, Group, described, mean_and_sd, source_remark, spread, told_apart
from .stats import Difference, coverage, csv_cells, paired

HEADLINES = re.compile(
    r"(weighted_)?accuracy|worst_group|forgetting|(text|labels)_alone/accuracy|(robust|stylized)/.*"
    r"|ood/.*/(accuracy|auroc)"
)
CSV_HEADER = ["experiment", "dataset", "preset", "method", "settings", "metric", "mean", "sd", "n", "at_chance"]
CSV_HEADER += ["diverged"]
CSV_AGAINST = ["against", "gain", "low", "high", "seeds"]


class Row(NamedTuple):
    method: str
    special: str  # the settings that define it
    group: Group


def defining_settings(group: Group) -> list[str]:
    names = [name for name in (*PROBLEM, "trained_by") if group.settings.get(name)]
    if group.settings.get("tinted"):
        names.append("tint")
    return names + group.changed


def sections(groups: list[Group]) -> dict[tuple[str, ...], list[Row]]:
    """By experiment, dataset and preset."""
    members: dict[tuple[str, ...], list[Group]] = {}
    for group in groups:
        key = tuple(str(group.settings[name] or "") for name in ("experiment", "dataset", "preset"))
        members.setdefault(key, []).append(group)
    found = {}
    for key, section in sorted(members.items()):
        labels = [[each.settings["method"], *described(each.settings, defining_settings(each))] for each in section]
        rows = []
        for label, group in zip(told_apart(section, labels), section):
            method, _, special = label.partition(", ")
            rows.append(Row(method, special, group))
        found[key] = sorted(rows, key=lambda row: (row.method != "baseline", row.method, row.special))
    return found


def distance(first: Group, second: Group) -> int:
    """In how many of the settings that flags moved they differ."""
    return sum(first.settings.get(name) != second.settings.get(name) for name in {*first.changed, *second.changed})


def reference_of(row: Row, rows: list[Row], method: str) -> Row | None:
    """The row of `method` that is most like `row`, among those with its problem, images and budget.

    A row of `method` itself is held against one with fewer flags.
    """
    candidates = []
    for other in rows:
        is_plainer = row.method != method or set(other.group.changed) < set(row.group.changed)
        if other.method == method and is_plainer and contest(other.group.settings) == contest(row.group.settings):
            candidates.append(other)
    return min(candidates, key=lambda other: distance(row.group, other.group), default=None)


def gain_of(row: Row, reference: Row | None, metric: str) -> Difference | None:
    return paired(row.group.scores(metric), reference.group.scores(metric)) if reference else None


def label_of(row: Row | None) -> str:
    return ", ".join(filter(None, [row.method, row.special])) if row else ""


def csv_rows(groups: list[Group], against: str | None) -> Iterator[list[Any]]:
    """A row for each recipe and metric."""
    for key, rows in sections(groups).items():
        for row in rows:
            group = row.group
            reference = reference_of(row, rows, against) if against else None
            for name in group.metric_names:
                scores = group.scores(name)
                value, sd = mean_and_sd(scores)
                cells = [*key, row.method, row.special, name, round(value, 4), sd and round(sd, 4), len(scores)]
                cells += [len(group.at_chance), len(group.diverged)]
                if against:
                    cells += [label_of(reference), *csv_cells(gain_of(row, reference, name))]
                yield cells


def column_of(groups: list[Group], metric: str) -> list[str]:
    scores = {place: found for place, group in enumerate(groups) if (found := group.scores(metric))}
    best = winners({place: (contest(groups[place].settings), mean(scores[place].values())) for place in scores}, metric)
    cells = []
    for place, group in enumerate(groups):
        if place not in scores:
            cells.append("")
        elif group.warnings(scores[place]):
            cells.append(f"{MARK} {spread(scores[place])}")
        else:
            cells.append(shown_as(spread(scores[place]), place in best))
    return cells


def column_title(metric: str) -> str:
    return re.sub("[/_]", " ", metric.removeprefix("ood/").removesuffix("/accuracy"))


def print_gains(rows: list[Row], metrics: list[str], against: str, form: str) -> None:
    body = []
    comparisons = 0
    for row in rows:
        reference = reference_of(row, rows, against)
        gains = [gain_of(row, reference, metric) for metric in metrics]
        if found := [gain for gain in gains if gain]:
            body.append([label_of(row), label_of(reference), *(gain or "" for gain in gains), found[0].seeds])
            comparisons += len(found)
        elif row.method != against:
            print_line(f"{label_of(row)} has no {against} run with its seed, images, network and length.", form)
    if body:
        print_table(["gain of", "against", *map(column_title, metrics), "seeds"], body, form, left=2)
        print_line(coverage(comparisons), form)


def remarks_on(groups: list[Group]) -> list[str]:
    return [f"{MARK} {text}" for group in groups for text in group.warnings(group.records)] + source_remark(groups)


def print_section(key: tuple[str, ...], rows: list[Row], form: str, against: str | None) -> None:
    experiment, dataset, preset = key
    groups = [row.group for row in rows]
    title = f"{experiment} on {dataset}"
    if experiment != "fit":
        comparable = preset == "paper" and all(group.settings.get("full_dataset") for group in groups)
        title += f", preset {preset}{'' if comparable else ' (not comparable with the papers)'}"

    names = dict.fromkeys(name for group in groups for name in group.metric_names)
    metrics = [name for name in names if HEADLINES.fullmatch(name)]
    labels = ["method", "settings"] if any(row.special for row in rows) else ["method"]
    columns = [column_of(groups, metric) for metric in metrics]
    body = [[*row[: len(labels)], *cells, len(row.group.metrics)] for row, *cells in zip(rows, *columns)]
    print_line(title, form)
    print_table([*labels, *map(column_title, metrics), "n"], body, form, left=len(labels))
    if against:
        print_gains(rows, metrics, against, form)
    remarks = remarks_on(groups)
    for text in remarks:
        print_line(text, form)
    if (remarks or against) and form == "text":
        print()


def print_summary(groups: list[Group], form: str, against: str | None = None) -> None:
    """With `against`, a method's name, each row's difference from that method follows."""
    methods = sorted({group.settings["method"] for group in groups})
    if against and against not in methods:
        raise UserError(f"--against {against} is not the method of any run: choose from {', '.join(methods)}")
    if form == "csv":
        print_table(CSV_HEADER + (CSV_AGAINST if against else []), list(csv_rows(groups, against)), form)
        for text in remarks_on(groups):
            print_warning(text, form)
        return
    for key, rows in sections(groups).items():
        print_section(key, rows, form, against)
    if any(len(group.metrics) > 1 for group in groups):
        print_line("In %: the mean ± the sample standard deviation of n seeds.", form)
