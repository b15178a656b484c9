"""The first paper's figures, with every method that has been run on one plot."""

from collections.abc import Callable
from pathlib import Path
from statistics import mean

import numpy as np

from .. import plots
from ..owned import own_file
from .groups import Group, Settings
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
    measures = "plasticity", "stability", "tradeoff"
    plots.bars(path, {label: {key: points(g, "")[key] for key in measures} for label, g in series.items()}, title)


def stacked(name: str) -> Callable[[Path, Series, str], None]:
    """The picture `name` of each group's first seed: wide ones above each other, and tall ones side by side."""

    def draw(path: Path, series: Series, title: str) -> None:
        from matplotlib.image import imread

        pictures = [imread(group.folders[min(group.folders)] / name) for group in series.values()]
        height, width = np.max([picture.shape[:2] for picture in pictures], axis=0) / 130
        rows, columns = (1, len(pictures)) if height > width else (len(pictures), 1)
        with plots.figure(path, columns * width, 0.5 + rows * (height + 0.3), title) as drawing:
            grid = drawing.subplots(rows, columns, squeeze=False).flat
            for axes, picture, (label, group) in zip(grid, pictures, series.items()):
                axes.imshow(picture)
                axes.set_title(label.replace(f"n={len(group.folders)}", f"seed {min(group.folders)}"), loc="left")
                axes.set(anchor="N")
                axes.set_axis_off()

    return draw


SEQ_CIFAR: Settings = {"experiment": "cl", "dataset": "cifar10", "strategy": "er", "buffer": 200, "tasks": 5}
FIGURES: dict[str, tuple[str, Settings, Callable[[Path, Series, str], None]]] = {
    "figure3": ("Grad-CAM on Skewed-CelebA", {"experiment": "shortcut", "dataset": "celeba"}, stacked("gradcam.png")),
    "figure4": (
        "Stylised TinyImageNet",
        {"experiment": "texture", "dataset": "tinyimagenet"},
        strengths("stylized/", "alpha (0 is the image itself)"),
    ),
    "figure5": ("PGD on CIFAR-10", {"experiment": "pgd", "dataset": "cifar10"}, strengths("robust/", "eps (/255)")),
    "figure6": ("Accuracy by task on Seq-CIFAR10, buffer 200", SEQ_CIFAR, task_matrices),
    "figure7": ("Plasticity and stability on Seq-CIFAR10, buffer 200", SEQ_CIFAR, trade_off),
    "figure8": (
        "Activations after each block of ViT-Tiny",
        {"experiment": "iid", "dataset": "cifar10", "backbone": "vit-tiny"},
        stacked("activations.png"),
    ),
}


def draw_figure(groups: list[Group], name: str, folder: Path) -> Path | None:
    """The PNG, which has a PDF beside it, or None if the figure has no runs."""
    title, wanted, draw = FIGURES[name]
    series, marks = {}, dict[str, int]()
    for method in sorted({group.settings["method"] for group in groups}):
        for group, remark, comparable in matches(groups, wanted | {"method": method}):
            remark = remark if comparable else f"not comparable with the paper: {remark}"
            remarks = [text for text in (remark, *group.warnings(group.records)) if text]
            mark = "".join(f" [{marks.setdefault(text, len(marks) + 1)}]" for text in remarks)
            series[f"{method}, n={len(group.metrics)}{mark}"] = group
    if not series:
        return None
    path = folder / "figures" / f"{name}.png"
    title = "\n".join([title, *(f"[{number}] {remark}" for remark, number in marks.items())])
    for suffix in ".pdf", ".png":
        with own_file(path.with_suffix(suffix)) as drawn:
            draw(drawn, series, title)
    return drawn
