"""Seeded splits that keep each unit, such as a patient or a video, on one side."""

from collections import Counter, defaultdict

import torch
from torch import Tensor

from .images import stratified


def share_of(strata: Tensor, units: Tensor | None, fraction: float) -> Tensor:
    """A mask over about `fraction` of each stratum, in whole units.

    Each stratum gives at least one unit if it can, and never all its images.
    """
    if units is None:
        return stratified(strata, fraction, seed=0)
    contents: dict[int, Counter[int]] = defaultdict(Counter)
    for unit, stratum in zip(units.tolist(), strata.tolist()):
        contents[unit][stratum] += 1
    size = Counter(strata.tolist())
    taken = Counter[int]()  # images, by stratum
    chosen = set()

    def take(unit: int) -> None:
        if unit not in chosen and all(taken[s] + n < size[s] for s, n in contents[unit].items()):
            taken.update(contents[unit])
            chosen.add(unit)

    def error(stratum: int, more: int) -> float:
        return abs((taken[stratum] + more) / size[stratum] - fraction)

    order = units.unique()[torch.randperm(len(contents), generator=torch.Generator().manual_seed(0))].tolist()
    for unit in order:  # each unit that brings the shares nearer to `fraction`
        if sum(error(s, n) - error(s, 0) for s, n in contents[unit].items()) < 0:
            take(unit)
    for unit in sorted(order, key=lambda unit: contents[unit].total()):  # and the smallest for a stratum that has none
        if not all(taken[stratum] for stratum in contents[unit]):
            take(unit)
    return torch.isin(units, torch.tensor(list(chosen), dtype=units.dtype))
