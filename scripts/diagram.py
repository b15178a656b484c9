"""Draws the README's diagram of the three methods: `python -m scripts.diagram`."""

from pathlib import Path
from typing import Any

from common.report.plots import figure

ROOT = Path(__file__).resolve().parents[1]
TRAINED = "#cfe2f7"
FROZEN = "#fde3c0"
PLAIN = "#eeeeee"
Box = tuple[str, float, float, str]  # its text, x, y and colour
Diagram = tuple[list[Box], list[tuple[int, int]]]  # the boxes, and the arrows as pairs of their places in that list


def with_text_loss(text: str, loss: str) -> Diagram:
    boxes: list[Box] = [
        ("images", 0, 1, PLAIN),
        ("image\nencoder", 1, 1, TRAINED),
        ("classifier", 3, 1, TRAINED),
        (text, 0, 0, PLAIN),
        ("language\nmodel", 1, 0, FROZEN),
        (loss, 2, 0, PLAIN),
    ]
    return boxes, [(0, 1), (1, 2), (3, 4), (4, 5), (1, 5)]


METHODS: dict[str, Diagram] = {
    "ExLG": with_text_loss("class\ndescriptions", "loss: match the\nsimilarities"),
    "ImLG": (
        [
            ("images", 0, 0.5, PLAIN),
            ("image\nencoder", 1, 0.5, TRAINED),
            ("one block of a\nlanguage model", 2, 0.5, FROZEN),
            ("classifier", 3, 0.5, TRAINED),
        ],
        [(0, 1), (1, 2), (2, 3)],
    ),
    "BorLan": with_text_loss("class name\nin 80 prompts", "loss: move to the\nclass's Gaussian"),
}


def draw_method(axes: Any, name: str) -> None:
    boxes, arrows = METHODS[name]
    drawn = []
    for text, x, y, colour in boxes:
        frame = {"boxstyle": "round,pad=0.4", "facecolor": colour, "edgecolor": "0.6"}
        drawn.append(axes.text(x, y, text, ha="center", va="center", fontsize=9, bbox=frame))
    for start, end in arrows:
        ends = {"patchA": drawn[start].get_bbox_patch(), "patchB": drawn[end].get_bbox_patch()}
        arrow = {"arrowstyle": "-|>", "color": "0.3", "shrinkA": 3, "shrinkB": 3, **ends}
        axes.annotate("", boxes[end][1:3], boxes[start][1:3], arrowprops=arrow, zorder=4)
    axes.text(-0.85, 0.5, name, fontsize=12, fontweight="bold", va="center")
    axes.set(xlim=(-0.9, 3.4), ylim=(-0.5, 1.5))
    axes.axis("off")


def main() -> None:
    with figure(ROOT / "docs/methods.png", 7.5, 3.5, "Blue is trained, and orange is frozen") as drawing:
        for axes, name in zip(drawing.subplots(3, 1, height_ratios=[2, 1, 2]), METHODS):
            draw_method(axes, name)


if __name__ == "__main__":
    main()
