"""label-next.csv: the unlabelled images in the order in which to label them, and then the rest of the dataset."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data import Dataset, Images
from ...data.dataset import Row
from ...data.looks import are_copies
from ...data.names import as_listed
from ...data.rows import rows_of
from ...report.formats import write_table
from ...system.owned import own_file

MOST_COMPARED = 4096  # a random sample stands for a larger set
MOST_RANKED = 300
UNKNOWN = "unknown"  # the domain and group of a new image


def labelling_order(labelled: Tensor, unlabelled: Tensor, ranked: int = MOST_RANKED) -> Tensor:
    """Every row of `unlabelled`. Each of the first is the most typical of what the labels before it leave out.

    This is greedy facility location: it raises the sum of every image's similarity to its nearest labelled one.
    """
    draw = torch.Generator().manual_seed(0)
    order = torch.randperm(len(unlabelled), generator=draw)
    sample = F.normalize(unlabelled[order[:MOST_COMPARED]])
    centre = sample.mean(0)
    sample = F.normalize(sample - centre)
    similarity = sample @ sample.T
    nearest = torch.zeros(len(sample))
    for part in labelled.split(MOST_COMPARED) if len(labelled) else []:
        nearest = nearest.maximum((F.normalize(F.normalize(part) - centre) @ sample.T).amax(0))

    chosen: list[int] = []
    for _ in range(min(ranked, len(sample))):
        gains = (similarity - nearest).clamp_(min=0).sum(1)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        nearest = nearest.maximum(similarity[chosen[-1]])
    is_left = torch.ones(len(order), dtype=torch.bool)
    is_left[chosen] = False
    return torch.cat([order[chosen], order[is_left]])


def next_rows(in_order: Images, guesses: list[str], whole: Dataset) -> list[tuple[Row, str]]:
    """Each row of the next dataset, and the label that is suggested for it."""
    labelled = list(rows_of(whole))
    listed = {row.path: row for row in whole.unlabelled}
    has_units = any(row.unit for row in labelled)
    has_label = are_copies(in_order, whole.train)  # but --shots or --limit left it out
    offered = []
    for path, guess, is_known in zip(in_order.paths, guesses, has_label):
        if not is_known:  # with units, a new image's split is that of the unit that the user gives it
            offered.append((listed.pop(path, Row(path, "", "" if has_units else "train")), guess))
    return offered + [(row, "") for row in [*labelled, *listed.values()]]


def write_label_next(folder: Path, in_order: Images, guesses: list[str], whole: Dataset) -> None:
    """The file alone is the next dataset: all of `whole` follows the images to label, with all that is known of it."""
    rows = next_rows(in_order, guesses, whole)
    extras = [name for name in ("domain", "group", "unit") if any(getattr(row, name) for row, _ in rows)]
    lines = []
    for row, guess in rows:
        filled = row._replace(domain=row.domain or UNKNOWN, group=row.group or UNKNOWN)
        lines.append([as_listed(row.path), row.label, row.split, *(getattr(filled, name) for name in extras), guess])
    with own_file(folder / "label-next.csv") as file:
        write_table(file, ["path", "label", "split", *extras, "suggested"], lines)
