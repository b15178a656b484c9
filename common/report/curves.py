"""What runs logged as they trained, finished or not: the mean and the range over the seeds."""

import glob
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..system.errors import UserError
from ..system.files import read_bounded, slug
from ..system.owned import own_file
from . import plots
from .groups import read_groups
from .summary import Row, sections

NOT_DRAWN = ("epoch", "step", "seconds", "lr")
COLUMNS = 3
Log = list[dict[str, float]]  # an entry for each epoch


def read_log(folder: Path) -> Log:
    """A line that is still being written is passed over."""
    entries = []
    with suppress(FileNotFoundError), (folder / "log.jsonl").open("rb") as file:
        for line in read_bounded(file, file.name, 256).splitlines():
            with suppress(ValueError, AttributeError):
                entries.append({name: x for name, x in json.loads(line).items() if isinstance(x, int | float)})
    return [entry for entry in entries if "epoch" in entry]


def band(logs: list[Log], name: str) -> tuple[list[float], ...]:
    """The epochs, and at each the mean, least and greatest value among the seeds that have reached it."""
    by_epoch: dict[float, list[float]] = {}
    for log in logs:
        for entry in log:
            if name in entry:
                by_epoch.setdefault(entry["epoch"], []).append(entry[name])
    epochs = sorted(by_epoch)
    return epochs, *([float(summary(by_epoch[epoch])) for epoch in epochs] for summary in (np.mean, min, max))


def quantities(series: dict[str, list[Log]]) -> list[str]:
    """The loss and its terms, and then the accuracies."""
    names = dict.fromkeys(name for logs in series.values() for log in logs for entry in log for name in entry)
    return sorted((name for name in names if name not in NOT_DRAWN), key=lambda name: name.endswith("accuracy"))


def draw_panel(axes: Any, name: str, series: dict[str, list[Log]]) -> None:
    lowest = np.inf
    highest = -np.inf
    for (label, logs), style in zip(series.items(), plots.line_styles(series)):
        epochs, middle, low, high = band(logs, name)
        axes.plot(epochs, middle, **style, markersize=3, markevery=max(1, len(epochs) // 12), label=label)
        axes.fill_between(epochs, low, high, color=style["color"], alpha=0.2, linewidth=0)
        lowest = min([lowest, *low])
        highest = max([highest, *high])
    words = name.replace("_", " ").replace("val ", "held-out ").replace("train ", "training ")
    axes.set_xlabel("epoch")
    axes.locator_params(axis="x", integer=True)
    if name.endswith("accuracy"):
        axes.set(ylabel=f"{words} (%)", ylim=(0, 102))
    else:
        axes.set_ylabel(words)
        if 0 < 20 * lowest < highest:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")


def draw(path: Path, series: dict[str, list[Log]], title: str) -> None:
    names = quantities(series)
    rows = -(-len(names) // COLUMNS)
    with plots.figure(path, 3.3 * COLUMNS, 0.4 + 2.4 * rows + 0.2 * len(series), title) as drawing:
        panels = [drawing.add_subplot(rows, COLUMNS, place + 1) for place in range(len(names))]
        for axes, name in zip(panels, names):
            draw_panel(axes, name, series)
        drawing.legend(panels[0].lines, list(series), frameon=False, loc="outside lower center")


def series_of(rows: list[Row]) -> dict[str, list[Log]]:
    series = {}
    for row in rows:
        logs = [log for log in map(read_log, row.group.folders.values()) if log]
        parts = [plots.printed(row.method), row.special, "1 seed" if len(logs) == 1 else f"{len(logs)} seeds"]
        if row.group.diverged:
            parts.append(f"{len(row.group.diverged)} diverged")
        if logs:
            series[", ".join(filter(None, parts))] = logs
    return series


def draw_curves(folders: list[Path], out: Path) -> list[Path]:
    """A PNG and a PDF for each experiment, dataset and preset. Returns the PNGs."""
    groups = read_groups(*folders, unfinished=True)
    figures = {", ".join(filter(None, key)): series_of(rows) for key, rows in sections(groups).items()}
    described = {folder for group in groups for folder in group.folders.values()}
    for folder in folders:  # an unfinished run of an earlier release says nothing of itself
        for name in sorted(glob.glob("**/log.jsonl", root_dir=folder, recursive=True)):
            run = (folder / name).parent
            if run not in described and (log := read_log(run)):
                figures.setdefault("other runs", {})[run.name] = [log]

    paths = []
    for title, series in figures.items():
        if series:
            stem = "-".join(map(slug, ["curves", *title.split(", ")]))
            with own_file(out / "figures" / f"{stem}.pdf") as path:
                draw(path, series, title="")
            with own_file(out / "figures" / f"{stem}.png") as path:
                draw(path, series, title)
            paths.append(path)
    if not paths:
        raise UserError(f"no run in {', '.join(map(str, folders))} has logged an epoch: start one, or give its --out")
    return paths
