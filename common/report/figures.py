"""The first paper's figures, with every method that has been run on one plot."""

from collections.abc import Callable
from pathlib import Path
from statistics import mean

import numpy as np

from ..system.owned import own_file
from . import plots
from .groups import Config, Group
from .paper import matches

Series = dict[str, Group]  # by label


def points(group: Group, prefix: str) -> dict[str, float]:
    """The mean over seeds of each metric whose path starts with `prefix`."""
    names = [name for name in group.metric_names if name.startswith(prefix)]
    return {name.removeprefix(prefix): mean(group.scores(name).values()) for name in names}


def strengths(prefix: str, xlabel: str) -> Callable[[Path, Series, str], None]:
    def draw(path: Path, series: Series, title: str) -> None:
        lines = {label: {"0": points(g, "")["accuracy"], **points(g, prefix)} for label, g in series.items()}
        ticks = sorted({x for line in lines.values() for x in line}, key=lambda x: (len(x.partition(".")[0]), x))
        plots.curves(
            path, {name: {x: line.get(x, np.nan) for x in ticks} for name, line in lines.items()}, xlabel, title
        )

    return draw


def task_matrices(path: Path, series: Series, title: str) -> None:
    panels = {}
    for label, group in series.items():
        names = [f"task {task + 1}" for task in range(group.settings["tasks"])]
        matrix = np.reshape(list(points(group, "matrix/").values()), (-1, len(names)))
        panels[label] = np.where(np.tri(*matrix.shape), matrix, np.nan), [f"after {name}" for name in names], names
    plots.heat_maps(path, panels, 100, title)


def trade_off(path: Path, series: Series, title: str) -> None:
    names = {"plasticity": "plasticity", "stability": "stability", "trade-off": "tradeoff"}
    bars = {label: {name: points(group, "")[key] for name, key in names.items()} for label, group in series.items()}
    plots.bars(path, bars, title)


def grad_cams(path: Path, series: Series, title: str) -> None:
    from .maps import draw_grad_cams  # needs torch

    draw_grad_cams(path, series, title)


def activations(path: Path, series: Series, title: str) -> None:
    from .maps import draw_activations  # needs torch

    draw_activations(path, series, title)


SEQ_CIFAR: Config = {"experiment": "cl", "dataset": "cifar10", "strategy": "er", "buffer": 200, "tasks": 5}
FIGURES: dict[str, tuple[str, Config, Callable[[Path, Series, str], None]]] = {
    "figure3": ("Grad-CAM on Skewed-CelebA", {"experiment": "shortcut", "dataset": "celeba"}, grad_cams),
    "figure4": (
        "Stylised TinyImageNet",
        {"experiment": "texture", "dataset": "tinyimagenet"},
        strengths("stylized/", "style strength alpha (0 is the image itself)"),
    ),
    "figure5": (
        "PGD on CIFAR-10",
        {"experiment": "pgd", "dataset": "cifar10"},
        strengths("robust/", "attack radius eps (in 255ths of the pixel range)"),
    ),
    "figure6": ("Accuracy by task on Seq-CIFAR10, buffer 200", SEQ_CIFAR, task_matrices),
    "figure7": ("Plasticity and stability on Seq-CIFAR10, buffer 200", SEQ_CIFAR, trade_off),
    "figure8": (
        "Activations after each block of ViT-Tiny",
        {"experiment": "iid", "dataset": "cifar10", "backbone": "vit-tiny"},
        activations,
    ),
}


def draw_figure(groups: list[Group], name: str, folder: Path) -> Path | None:
    """The PNG, or None if the figure has no runs. The PDF beside it is for a paper, and has no title or notes."""
    title, wanted, draw = FIGURES[name]
    methods = sorted({group.settings["method"] for group in groups})
    series = {}
    notes: dict[str, list[str]] = {}  # the labels that each applies to
    for method in methods:
        found = matches(groups, wanted | {"method": method})
        for group, remark, comparable in found:
            label = plots.printed(method) + (f", {remark}" if len(found) > 1 and remark else "")
            series[label] = group
            facts = f"{len(group.metrics)} seeds" if len(group.metrics) > 1 else "1 seed"
            if not comparable:
                facts += f"; not comparable with the paper: {remark}"
            for text in facts, *group.warnings(group.records):
                notes.setdefault(text, []).append(label)
    if not series:
        return None
    lines = [f"{', '.join(labels)}: {text}" for text, labels in notes.items()]
    with own_file(folder / "figures" / f"{name}.pdf") as path:
        draw(path, series, "")
    with own_file(folder / "figures" / f"{name}.png") as path:
        draw(path, series, "\n".join([title, *lines]))
    return path
