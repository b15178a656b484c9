"""Ridge regression towards a prior classifier, whose weight and whose regularisation come from the data.

With P the prior's logits and Y the one-hot labels, ridge regression fits Y - aP, and aP is added back. The one number
a is estimated by generalised least squares under the ridge's own kernel, so a useless prior gets a weight near zero.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# For features whose mean squared distance from their centre is 1. The data must earn a step away from the first.
PENALTIES = [0.5 * 2.0**step for step in (0, -1, 1, -2, 2, -3, 3, -4, 4)]
SHARPNESS = 15.0  # from regression's scale to that of logits, until held-out images say otherwise
MOST_HELD_OUT = 2048


class Solution(NamedTuple):
    weight: Tensor  # [classes, width]
    bias: Tensor
    prior_weight: float
    penalty: float
    rows: Tensor  # some of the images, and for each the scores of a fit to all the others
    held_out: Tensor


def spectrum(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of `rows.T @ rows`, in float64."""
    if len(rows) < rows.shape[1]:
        _, singular, directions = torch.linalg.svd(rows.double(), full_matrices=False)
        return singular.square(), directions.T
    values, directions = torch.linalg.eigh((rows.T @ rows).double())
    return values.clamp(min=0), directions


def solve(features: Tensor, targets: Tensor, prior: Tensor | None, penalties: list[float] = PENALTIES) -> Solution:
    """`targets` are [images, classes] and `prior` is [classes, width]. Leave-one-out chooses among `penalties`."""
    (count, classes), centre, shares = targets.shape, features.mean(0), targets.mean(0).double()
    inputs = features - centre
    scale = max(inputs.norm().item() / count**0.5, 1e-6)
    values, directions = spectrum(inputs.div_(scale))
    evidence = directions.T @ ((inputs.T @ targets).double() - inputs.sum(0).double().outer(shares))
    prior = directions.new_zeros(classes, len(centre)) if prior is None else (prior - prior.mean(0)).double()
    expected = directions.T @ prior.T
    spread = targets.norm().item() ** 2 - count * shares.square().sum()

    # A class's only image cannot be predicted without it.
    labels = targets.argmax(1)
    rows = (labels.bincount()[labels] > 1).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:MOST_HELD_OUT]]
    sample, truth = inputs[rows].double(), targets[rows].double()
    coordinates = sample @ directions

    def attempt(penalty: float) -> tuple[float, Solution]:
        inverse = 1 / (values[:, None] + penalty)
        agreement, size = (expected * evidence * inverse).sum(), (expected.square() * values[:, None] * inverse).sum()
        weight = 0.0
        if agreement > 0 and size > 0:
            unexplained = (spread - (evidence.square() * inverse).sum()) / penalty - agreement**2 / size
            noise = unexplained.clamp(min=0) / max(1, (count - 1) * (classes - 1) - 1)
            weight = (agreement / size / (1 + noise * size / agreement**2)).item()  # shrunk by t^2 / (1 + t^2)
        matrix = weight * prior.T + directions @ ((evidence - weight * values[:, None] * expected) * inverse)
        leverage = 1 / count + coordinates.square() @ inverse
        held_out = truth - (truth - shares - sample @ matrix) / (1 - leverage)
        fit = F.cosine_similarity((held_out - shares).flatten(), (truth - shares).flatten(), 0).clamp(0, 1 - 1e-9)
        cost = len(rows) * math.log1p(-(fit.item() ** 2)) + math.log(penalty / penalties[0]) ** 2
        matrix = matrix.T / scale
        return cost, Solution(matrix, shares - matrix @ centre.double(), weight / scale, penalty, rows, held_out)

    return min(map(attempt, penalties), key=lambda pair: pair[0])[1]


def sharpness(scores: Tensor, targets: Tensor) -> float:
    """The factor that turns held-out `scores` into the logits that predict `targets` best."""
    factors = (SHARPNESS * 2 ** (step / 4) for step in range(-16, 17))
    scores, targets = scores.float(), targets.float()
    return min(
        factors, key=lambda x: F.cross_entropy(x * scores, targets, reduction="sum") + math.log(x / SHARPNESS) ** 2
    )
