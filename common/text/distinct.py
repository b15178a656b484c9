"""Texts that differ, but that a language model gives one vector."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.names import some
from ..system.errors import note

CAUSES = "It may lack their script, or ignore their punctuation"


def equal_rows(vectors: Tensor) -> list[list[int]]:
    """Each set of rows that are the same but for rounding. They are neighbours when sorted along any direction."""
    rows = F.normalize(vectors.double().cpu())
    direction = torch.randn(rows.shape[1], dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    order = (rows @ direction).argsort()
    differs = rows[order].diff(dim=0).norm(dim=1) > 1e-5
    runs = order.tensor_split(differs.nonzero()[:, 0] + 1)
    return sorted(sorted(run.tolist()) for run in runs if len(run) > 1)


def warn_of_equal_vectors(vectors: Tensor, names: Sequence[str], model: str) -> None:
    """`names` says whose each row is. Rows of one name may be equal."""
    sets = [dict.fromkeys(names[row] for row in rows) for rows in equal_rows(vectors)]
    clashes = [" = ".join(repr(name[:60]) for name in list(same)[:5]) for same in sets if len(same) > 1]
    if clashes:
        note(
            f"{model} gives these one text vector, so the text cannot tell them apart: {some(clashes)}. {CAUSES}: "
            "name them in plain English with --class-names, or give --descriptions"
        )
