"""doubtful.csv: the training labels, from the one that the other images contradict most."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data import Dataset, Images, concat, read_table
from ...data.names import as_listed
from ...data.splits import endings
from ...records import read_record
from ...report.formats import csv_cell, write_table
from ...runs.inputs import read_inputs
from ...system.errors import UserError
from ...system.owned import own_file
from .labelled import Examples, left_out_logits

HEADER = ["path", "label", "suggested", "score"]
LOOKS_WRONG = math.log(10)  # another class is ten times as probable
MOST_SHOWN = 24


class Doubts(NamedTuple):
    total: int  # of the labels that look wrong
    images: Images  # the first of them
    rows: list[list[Any]]


def doubts_of(examples: Examples) -> tuple[Tensor, Tensor]:
    """For each image, the likeliest class, and the log of the best other class's odds against the label.

    A model that is often wrong, and has many classes to be wrong with, gives long odds against right labels too. So
    the odds are divided by 1 + (classes - 2) * its rate of errors.
    """
    suggested = torch.empty_like(examples.labels)
    scores = torch.empty(len(suggested))
    for rows, logits in left_out_logits(examples):
        labels = examples.labels[rows, None]
        rival = logits.scatter(1, labels, -torch.inf).max(1)
        scores[rows] = rival.values - logits.gather(1, labels)[:, 0]
        suggested[rows] = torch.where(scores[rows] > 0, rival.indices, labels[:, 0])
    error_rate = (scores >= 0).float().mean().item()
    return suggested, scores - math.log1p((examples.classes - 2) * error_rate)


def paths_of(images: Images) -> list[str]:
    """As a CSV file can hold them."""
    return list(map(as_listed, images.paths))


def write_doubtful(folder: Path, examples: Examples, train: Images, classes: list[str]) -> int:
    """Returns how many labels look wrong."""
    suggested, scores = doubts_of(examples)
    rows: list[list[Any]] = []
    for path, label, other, score in zip(paths_of(train), train.labels.tolist(), suggested.tolist(), scores.tolist()):
        rows.append([path, classes[label], classes[other], round(score, 3)])
    rows.sort(key=lambda row: -row[3])
    with own_file(folder / "doubtful.csv") as file:
        write_table(file, HEADER, rows)
    return sum(row[3] > LOOKS_WRONG for row in rows)


def places_of(paths: list[str], images: Images) -> dict[str, int]:
    """Which image each path means. The dataset may have moved, so it is the one that shares its longest ending."""
    with_ending = defaultdict(list)
    for index, path in enumerate(paths_of(images)):
        for ending in endings(path):
            with_ending[ending].append(index)
    places = {}
    for path in paths:
        found = next((with_ending[ending] for ending in endings(path) if ending in with_ending), [])
        if len(found) == 1:
            places[path] = found[0]
    return places


def doubtful_images(run: Path, data: Dataset) -> Doubts | None:
    """What a run's doubtful.csv says looks wrong, among the run's images that `data` has. None if it has no list."""
    file = run / "doubtful.csv"
    if not file.is_file() or read_record(run / "result.json")["experiment"] != "fit":
        return None
    try:
        wrong = [row for row in read_table(file, HEADER) if float(row["score"]) > LOOKS_WRONG]
    except ValueError as error:
        raise UserError(f"{file} has a score that is no number ({error}): correct it") from None

    images = concat([data.train, data.test])
    images = images.take(torch.from_numpy(np.isin(images.hashes, read_inputs(run)[1])))
    place = places_of([row["path"] for row in wrong], images)
    first = [row for row in wrong if row["path"] in place][:MOST_SHOWN]
    shown = images.take(torch.tensor([place[row["path"]] for row in first], dtype=torch.int64))
    as_named = {csv_cell(name): name for name in data.classes}
    rows = []
    for name, row in zip(shown.names, first):
        label, suggested = (as_named.get(row[column], row[column]) for column in ("label", "suggested"))
        rows.append([name, label, suggested, float(row["score"])])
    return Doubts(len(wrong), shown, rows)
