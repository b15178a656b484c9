"""Class vectors that keep a method's mechanics and remove the meaning of its text."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..system.errors import UserError

CONTROLS = ("shuffled", "orthogonal", "random")


def derangement(count: int, seed: int) -> Tensor:
    """A random order of the classes in which none keeps its place."""
    cycle = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    order = torch.empty_like(cycle)
    order[cycle] = cycle.roll(1)
    return order


def meaningless_vectors(kind: str, count: int, width: int, seed: int) -> Tensor:
    """Unit rows: `random`, or exactly `orthogonal`."""
    vectors = torch.randn(count, width, generator=torch.Generator().manual_seed(seed))
    if kind == "random":
        return F.normalize(vectors)
    if count > width:
        raise UserError(f"{count} classes cannot be orthogonal in {width} dimensions: use --text-control random")
    return torch.linalg.qr(vectors.T).Q.T.contiguous()
