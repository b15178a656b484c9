"""The numbers of a review. The page and the CSV files show these same tables. Shares are percentages."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...data import Images
from ...scoring import group_members, percent
from ..intervals import accuracy_interval

BINS = 10
MISTAKES = 24


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]


class Review(NamedTuple):
    tables: dict[str, Table]  # by file name
    counts: Tensor  # [true class, predicted class]
    mistakes: list[int]  # the rows of the images that the table of that name lists


def accuracy_cells(hits: Tensor, units: Tensor | None, chosen: Tensor) -> list[Any]:
    """The number of `chosen` images, their accuracy, and the ends of its 95% interval."""
    if not chosen.any():
        return [0, "", "", ""]
    return [int(chosen.sum()), *accuracy_interval(hits[chosen], None if units is None else units[chosen])]


def calibration(hits: Tensor, confidence: Tensor) -> Table:
    """Equal bins of the top class's probability."""
    place = (confidence * BINS).long().clamp(max=BINS - 1)
    rows = []
    for index in place.unique().tolist():
        inside = place == index
        edges = [100 * index // BINS, 100 * (index + 1) // BINS]
        rows.append([*edges, int(inside.sum()), percent(confidence[inside]), percent(hits[inside])])
    return Table(["from", "to", "images", "confidence", "accuracy"], rows)


def calibration_error(bins: Table) -> float:
    """The mean gap between confidence and accuracy, over the images in `calibration`'s bins."""
    gaps = sum(size * abs(said - right) for *_, size, said, right in bins.rows)
    return gaps / sum(size for *_, size, _, _ in bins.rows)


def coverage(hits: Tensor, confidence: Tensor) -> Table:
    """The accuracy if only the most confident share of the images is answered, and the least confidence in it."""
    order = confidence.argsort(descending=True, stable=True)
    counts = dict.fromkeys(math.ceil(len(order) * step / BINS) for step in range(BINS, 0, -1))
    rows = []
    for count in counts:
        least = confidence[order[count - 1]]
        rows.append([100 * count / len(order), count, percent(least), percent(hits[order[:count]])])
    return Table(["coverage", "images", "least confidence", "accuracy"], rows)


def review(logits: Tensor, images: Images, classes: list[str], groups: list[str]) -> Review:
    chances = logits.double().softmax(1)
    labels = images.labels
    units = images.units
    confidence, predicted = chances.max(1)
    hits = predicted == labels
    counts = (labels * len(classes) + predicted).bincount(minlength=len(classes) ** 2).view(len(classes), -1)
    scored = ["images", "accuracy", "low", "high"]

    by_class: list[list[Any]] = []
    for label, name in enumerate(classes):
        precision = percent(hits[predicted == label]) if counts[:, label].any() else ""
        by_class.append([name, *accuracy_cells(hits, units, labels == label), precision])
    pairs = sorted(
        ((true, said, int(counts[true, said])) for true, said in counts.nonzero().tolist()), key=lambda p: -p[2]
    )
    wrong = (~hits).nonzero()[:, 0]
    worst = wrong[confidence[wrong].argsort(descending=True, stable=True)][:MISTAKES].tolist()
    names = images.take(torch.tensor(worst, dtype=torch.int64)).names
    mistakes = [
        [name, classes[labels[i]], classes[predicted[i]], percent(confidence[i])] for name, i in zip(names, worst)
    ]
    bins = calibration(hits, confidence)

    count, accuracy, low, high = accuracy_cells(hits, units, torch.ones_like(hits))
    present = [row[2] for row in by_class if row[1]]
    summary = {"images": count, "accuracy": accuracy, "low": low, "high": high}
    summary["mean class accuracy"] = sum(present) / len(present)
    summary["calibration error"] = calibration_error(bins)
    tables = {
        "classes": Table(["class", *scored, "precision"], by_class),
        "confusion": Table(["class", "predicted", "images"], [[classes[a], classes[b], n] for a, b, n in pairs]),
        "mistakes": Table(["image", "class", "predicted", "confidence"], mistakes),
        "calibration": bins,
        "coverage": coverage(hits, confidence),
    }
    if members := group_members(images, classes, groups):
        rows = [[name, *accuracy_cells(hits, units, inside)] for name, inside in members.items()]
        tables["groups"] = Table(["group", *scored], rows)
        summary["worst group"] = min(row[2] for row in rows)
    tables["summary"] = Table(list(summary), [list(summary.values())])
    return Review(tables, counts, worst)


def shown(cell: Any) -> str:
    return f"{cell:.2f}" if isinstance(cell, float) else str(cell)
