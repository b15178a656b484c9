"""Whatever has been run: a table for each experiment, dataset and preset, with a row for each recipe."""

import re
from collections.abc import Iterator
from statistics import mean
from typing import Any

from .best import PROBLEM, contest, winners
from .formats import print_line, print_table, shown_as
from .groups import CHANCE_MARK, Group, described, mean_and_sd, spread, told_apart
from .paper import PLAIN, departures, unusual

HEADLINES = re.compile(
    r"accuracy|worst_group|forgetting|(text|labels)_alone/accuracy|(robust|stylized)/.*|ood/.*/accuracy"
)
CSV_HEADER = ["experiment", "dataset", "preset", "method", "settings", "metric", "mean", "sd", "n", "at_chance"]


def sections(groups: list[Group]) -> dict[tuple[str, ...], list[tuple[str, str, Group]]]:
    """By experiment, dataset and preset: each group, after its method and what is special about it."""
    members: dict[tuple[str, ...], list[Group]] = {}
    for group in groups:
        key = tuple(str(group.settings[name] or "") for name in ("experiment", "dataset", "preset"))
        members.setdefault(key, []).append(group)
    rows = {}
    for key, section in sorted(members.items()):
        labels = []
        for group in section:
            problem = [name for name in PROBLEM if group.settings.get(name)]
            special = described(group.settings, problem + unusual(group.settings, PLAIN) + departures(group))
            labels.append([group.settings["method"], *special])
        parts = (label.partition(", ") for label in told_apart(section, labels))
        named = [(method, special, group) for (method, _, special), group in zip(parts, section)]
        rows[key] = sorted(named, key=lambda row: (row[0] != "baseline", row[:2]))
    return rows


def metric_names(group: Group) -> list[str]:
    return list(dict.fromkeys(name for metrics in group.metrics.values() for name in metrics))


def csv_rows(groups: list[Group]) -> Iterator[list[Any]]:
    """A row for each recipe and metric."""
    for key, rows in sections(groups).items():
        for method, special, group in rows:
            for name in metric_names(group):
                value, sd = mean_and_sd(scores := group.scores(name))
                ours = round(value, 4), sd and round(sd, 4), len(scores), len(group.at_chance.keys() & scores)
                yield [*key, method, special, name, *ours]


def column_of(groups: list[Group], metric: str) -> list[str]:
    scores = {place: found for place, group in enumerate(groups) if (found := group.scores(metric))}
    best = winners({place: (contest(groups[place].settings), mean(scores[place].values())) for place in scores}, metric)
    cells = []
    for place, group in enumerate(groups):
        if place not in scores:
            cells.append("")
        elif group.at_chance.keys() & scores[place]:
            cells.append(f"{CHANCE_MARK} {spread(scores[place])}")
        else:
            cells.append(shown_as(spread(scores[place]), place in best))
    return cells


def print_summary(groups: list[Group], form: str) -> None:
    for (experiment, dataset, preset), rows in sections(groups).items():
        metrics = dict.fromkeys(name for *_, group in rows for name in metric_names(group) if HEADLINES.fullmatch(name))
        labels = ["method", "settings"] if any(special for _, special, _ in rows) else ["method"]
        titles = [re.sub("[/_]", " ", name.removeprefix("ood/").removesuffix("/accuracy")) for name in metrics]
        members = [group for *_, group in rows]
        lines = zip(rows, *(column_of(members, name) for name in metrics))
        body = [[*label[: len(labels)], *cells, len(group.metrics)] for (*label, group), *cells in lines]
        title = f"{experiment} on {dataset}"
        if experiment != "fit":
            comparable = preset == "paper" and all(group.settings.get("full_dataset") for group in members)
            title += f", preset {preset}{'' if comparable else ' (not comparable with the papers)'}"
        print_line(title, form)
        print_table([*labels, *titles, "n"], body, form, left=len(labels))
        warnings = [text for group in members for text in group.at_chance.values()]
        for text in warnings:
            print_line(f"{CHANCE_MARK} {text}", form)
        if warnings and form == "text":
            print()
    if any(len(group.metrics) > 1 for group in groups):
        print_line("In %: the mean ± the sample standard deviation of n seeds.", form)
