"""The few kinds of figure that the experiments draw. Labels are literal text, never mathtext."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np

from ..system.files import atomic

NAMES = {"baseline": "Baseline", "exlg": "ExLG", "imlg": "ImLG", "borlan": "BorLan", "exlg+borlan": "ExLG+BorLan"}
# Okabe and Ito's colours, which readers with any kind of colour blindness can tell apart.
COLOURS = {
    "Baseline": "#555555",
    "ExLG": "#0072b2",
    "ImLG": "#e69f00",
    "BorLan": "#009e73",
    "ExLG+BorLan": "#56b4e9",
    "bridge": "#cc79a7",
}
OTHER_COLOURS = ["#d55e00", "#000000", "#f0e442"]
DASHES = ["-", "--", ":", "-."]
MARKERS = "os^DvPX"


def printed(method: str) -> str:
    """As the papers print it."""
    return NAMES.get(method, method)


def line_styles(labels: Iterable[str]) -> list[dict[str, Any]]:
    """A label starts with a method's printed name, which gives its colour. That method's lines differ in shape."""
    methods = [label.partition(",")[0] for label in labels]
    others = dict(zip(dict.fromkeys(name for name in methods if name not in COLOURS), cycle(OTHER_COLOURS)))
    styles = []
    for place, method in enumerate(methods):
        repeat = methods[:place].count(method)
        shape = {"linestyle": DASHES[repeat % len(DASHES)], "marker": MARKERS[place % len(MARKERS)]}
        styles.append({"color": (COLOURS | others)[method], **shape})
    return styles


@contextmanager
def figure(path: Path, width: float, height: float, title: str = "") -> Iterator[Any]:
    """A matplotlib figure, in inches, that is written to `path` on leaving. A title's later lines go below it."""
    import matplotlib
    from matplotlib.figure import Figure

    style = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    style["pdf.fonttype"] = 42  # TrueType: publishers refuse the default, Type 3
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", r"Glyph ([12]?\d|3[01]|127) ")  # it would print the control character
        drawing = Figure((width, height), layout="constrained")
        heading, *notes = title.splitlines() or [""]
        if heading:
            drawing.suptitle(fill(heading, int(11 * width)))
        if notes:
            drawing.text(0, -0.02, "\n".join(fill(line, int(17 * width)) for line in notes), fontsize=7, va="top")
        yield drawing
        with atomic(path) as partial:
            drawing.savefig(partial, dpi=130, bbox_inches="tight" if notes else None)


def sheet(
    path: Path,
    rows: Mapping[str, Any],
    columns: Sequence[str],
    title: str = "",
    under: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Each row is n pictures, [n, 3, height, width] in [0,1]. Captions go above the `columns`, and `under` a row."""
    with figure(
        path, max(4, 0.8 + 1.1 * len(columns)), 0.7 + 1.1 * len(rows) + 0.15 * len(under or {}), title
    ) as drawing:
        grid = drawing.subplots(len(rows), len(columns), squeeze=False)
        for line, (name, pictures) in zip(grid, rows.items()):
            for axes, picture in zip(line, np.asarray(pictures)):
                axes.imshow(picture.transpose(1, 2, 0).clip(0, 1))
                axes.set(xticks=[], yticks=[], frame_on=False)
            for axes, caption in zip(line, (under or {}).get(name, [])):
                axes.set_xlabel(caption, fontsize=7, labelpad=2)
            line[0].set_ylabel(name, fontsize=8)
        for axes, caption in zip(grid[0], columns):
            axes.set_title(caption, fontsize=7)


def curves(path: Path, lines: Mapping[str, Mapping[str, float]], xlabel: str, title: str = "") -> None:
    """Accuracy against settings, which are evenly spaced in the order given."""
    with figure(path, 6.2, 3.4, title) as drawing:
        axes = drawing.subplots()
        drawn = []
        for points, style in zip(lines.values(), line_styles(lines)):
            drawn += axes.plot(list(points), list(points.values()), **style)
        axes.set(xlabel=xlabel, ylabel="accuracy (%)", ylim=(0, None))
        drawing.legend(drawn, list(lines), frameon=False, loc="outside right center")


def bars(path: Path, series: Mapping[str, Mapping[str, float]], title: str = "") -> None:
    """A cluster of bars for each measure, with a bar for each series."""
    with figure(path, 6.2, 3.4, title) as drawing:
        axes = drawing.subplots()
        width = 0.8 / len(series)
        drawn = []
        for place, (values, style) in enumerate(zip(series.values(), line_styles(series))):
            places = np.arange(len(values)) + (place + 0.5) * width - 0.4
            hatch = None if style["linestyle"] == "-" else "/" * (place + 1)
            drawn.append(axes.bar(places, list(values.values()), width, color=style["color"], hatch=hatch))
            axes.bar_label(drawn[-1], fmt="%.1f", fontsize=7)
            axes.set_xticks(range(len(values)), list(values))
        axes.set(ylabel="accuracy (%)", ylim=(0, 105))
        drawing.legend(drawn, list(series), frameon=False, loc="outside right center")


def heat_maps(
    path: Path,
    panels: Mapping[str, tuple[Any, Sequence[str], Sequence[str]]],
    top: float,
    title: str = "",
    quantity: str = "accuracy (%)",
) -> None:
    """Side by side, for each name: values from 0 to `top`, row labels and column labels. NaN is left blank."""
    widths = [1.3 + 0.5 * len(columns) for _, _, columns in panels.values()]
    height = 1.6 + 0.42 * max(len(rows) for _, rows, _ in panels.values())
    with figure(path, 0.7 + max(4.5, sum(widths)), height, title) as drawing:
        grid = drawing.subplots(1, len(panels), squeeze=False, width_ratios=[width - 1.3 for width in widths])
        for axes, (name, (values, rows, columns)) in zip(grid[0], panels.items()):
            values = np.asarray(values, float)
            image = axes.imshow(values, cmap="Blues", vmin=0, vmax=top, aspect="auto")
            for row, column in np.argwhere(~np.isnan(values)):
                value = values[row, column]
                style = {"ha": "center", "va": "center", "color": "white" if value > 0.6 * top else "black"}
                axes.text(column, row, f"{value:.{2 if top <= 1 else 1}f}", fontsize=8, **style)
            axes.set_xticks(range(len(columns)), columns, rotation=35, ha="right")
            axes.set_yticks(range(len(rows)), rows)
            axes.set_title(name)
        drawing.colorbar(image, ax=grid[0, -1], label=quantity, fraction=0.08)
