"""The few kinds of figure that the experiments draw. Labels are literal text, never mathtext."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np

from .files import atomic


@contextmanager
def figure(path: Path, width: float, height: float, title: str = "") -> Iterator[Any]:
    """A matplotlib figure, in inches, that is written to `path` on leaving."""
    import matplotlib
    from matplotlib.figure import Figure

    style = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    style["pdf.fonttype"] = 42  # TrueType: publishers refuse the default, Type 3
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", r"Glyph ([12]?\d|3[01]|127) ")  # it would print the control character
        drawing = Figure((width, height), layout="constrained")
        if title:
            drawing.suptitle("\n".join(fill(line, int(11 * width)) for line in title.splitlines()))
        yield drawing
        with atomic(path) as partial:
            drawing.savefig(partial, dpi=130)


def sheet(path: Path, rows: Mapping[str, Any], columns: Sequence[str], title: str = "") -> None:
    """A grid of pictures. Each row is [n, 3, height, width] in [0,1], and `columns` has n captions."""
    with figure(path, max(4, 0.8 + 1.1 * len(columns)), 0.7 + 1.1 * len(rows), title) as drawing:
        grid = drawing.subplots(len(rows), len(columns), squeeze=False)
        for line, (name, pictures) in zip(grid, rows.items()):
            for axes, picture in zip(line, np.asarray(pictures)):
                axes.imshow(picture.transpose(1, 2, 0).clip(0, 1))
                axes.set(xticks=[], yticks=[], frame_on=False)
            line[0].set_ylabel(name, fontsize=8)
        for axes, caption in zip(grid[0], columns):
            axes.set_title(caption, fontsize=7)


def curves(path: Path, lines: Mapping[str, Mapping[str, float]], xlabel: str, title: str = "") -> None:
    """Accuracy against settings, which are evenly spaced in the order given."""
    with figure(path, 5.5, 3.6, title) as drawing:
        axes = drawing.subplots()
        drawn = [axes.plot(list(points), list(points.values()), marker="o")[0] for points in lines.values()]
        axes.set(xlabel=xlabel, ylabel="accuracy (%)", ylim=(0, None))
        axes.legend(drawn, list(lines), frameon=False)


def bars(path: Path, series: Mapping[str, Mapping[str, float]], title: str = "") -> None:
    """A cluster of bars for each measure, with a bar for each series."""
    with figure(path, 5.5, 3.6, title) as drawing:
        axes, width = drawing.subplots(), 0.8 / len(series)
        drawn = []
        for place, values in enumerate(series.values()):
            drawn.append(axes.bar(np.arange(len(values)) + (place + 0.5) * width - 0.4, list(values.values()), width))
            axes.bar_label(drawn[-1], fmt="%.1f", fontsize=7)
            axes.set_xticks(range(len(values)), list(values))
        axes.set(ylabel="%", ylim=(0, 105))
        drawing.legend(drawn, list(series), frameon=False, loc="outside lower center", ncols=3)


def heat_maps(
    path: Path, panels: Mapping[str, tuple[Any, Sequence[str], Sequence[str]]], top: float, title: str = ""
) -> None:
    """Side by side, for each name: values from 0 to `top`, row labels and column labels. NaN is left blank."""
    widths = [1.3 + 0.5 * len(columns) for _, _, columns in panels.values()]
    height = 1.6 + 0.42 * max(len(rows) for _, rows, _ in panels.values())
    with figure(path, max(4.5, sum(widths)), height, title) as drawing:
        grid = drawing.subplots(1, len(panels), squeeze=False, width_ratios=[width - 1.3 for width in widths])
        for axes, (name, (values, rows, columns)) in zip(grid[0], panels.items()):
            values = np.asarray(values, float)
            axes.imshow(values, cmap="Blues", vmin=0, vmax=top, aspect="auto")
            for row, column in np.argwhere(~np.isnan(values)):
                value = values[row, column]
                style = {"ha": "center", "va": "center", "color": "white" if value > 0.6 * top else "black"}
                axes.text(column, row, f"{value:.{2 if top <= 1 else 1}f}", fontsize=8, **style)
            axes.set_xticks(range(len(columns)), columns, rotation=35, ha="right")
            axes.set_yticks(range(len(rows)), rows)
            axes.set_title(name)
