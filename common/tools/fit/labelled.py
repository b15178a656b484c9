"""The head that labelled features and text give, and what it would say of each image had it not seen it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.ridge import MOST_HELD_OUT, Solution, fixed_sample, left_out_residuals, solve, units_in_class
from .scales import best_scales, try_text

HALF_KNOWN = 2.0  # with this many examples, regression gives a class half the score that it would with many
UNKNOWN_SCORE = 0.3  # an image of a class with no examples scores about this in the best of the others


class Examples(NamedTuple):
    features: Tensor  # normalised, as is the text
    labels: Tensor
    classes: int
    units: Tensor | None
    text: Tensor | None
    text_scale: float


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class Labelled(NamedTuple):
    """logits = alpha * cosines + gamma * (stretch * regression's scores + filling)."""

    logits: Linear
    regression: Solution
    stretch: Tensor  # [classes]
    alpha: float
    gamma: float


def one_hot(labels: Tensor, classes: int) -> Tensor:
    return torch.zeros(len(labels), classes).scatter_(1, labels[:, None], 1)


def text_as_scores(features: Tensor, labels: Tensor, text: Tensor) -> Linear:
    """The text's centred cosines, at the scale that fits the one-hot labels best in least squares."""
    shown = labels.unique()
    rows = text - text[shown].mean(0)
    centre = features.mean(0)
    own = ((features - centre) * rows[labels]).sum()
    every = ((features - centre) @ rows[shown].T).square().sum()
    rows = rows * (own / every.clamp(min=1e-12)).clamp(min=0)
    return Linear(rows, -rows @ centre)


def fit_labelled(examples: Examples) -> Labelled:
    """The head for labelled examples, of which there must be two or more classes."""
    features, labels, classes, units, text, text_scale = examples
    counts = units_in_class(labels, units, classes)
    prior = None if text is None else torch.where(counts[:, None] > 0, text, text[counts > 0].mean(0))
    found = solve(features, one_hot(labels, classes), prior, units=units)
    sample = fixed_sample(len(labels))

    # Regression scores a class by how many examples it has. So a rare class's scores are stretched, and the text fills
    # in for what it lacks. Both fade as examples are added, and neither does anything where the classes are alike.
    known = counts / (counts + HALF_KNOWN)
    relative = known / known.max()
    stretch = torch.where(counts > 0, 1 / relative, 0)
    filling = Linear(torch.zeros(classes, features.shape[1]), UNKNOWN_SCORE * (known.max() - known))
    if text is not None:
        weight, bias = text_as_scores(features[sample], labels[sample], text)
        filling = Linear((1 - relative[:, None]) * weight, (1 - relative) * bias + filling.bias)

    words = torch.zeros_like(filling.weight) if text is None else text
    tested = None if text is None else try_text(features[sample] @ text.T, labels[sample], text_scale)
    held_out = features[found.rows]
    scores = stretch * found.held_out.float() + filling(held_out)
    alpha, gamma = best_scales(tested, held_out @ words.T, scores, labels[found.rows])

    weight = alpha * words + gamma * (stretch[:, None] * found.weight.float() + filling.weight)
    bias = gamma * (stretch * found.bias.float() + filling.bias)
    return Labelled(Linear(weight, bias), found, stretch, alpha, gamma)


def in_whole_units(count: int, units: Tensor | None) -> list[Tensor]:
    """The rows, in parts of about MOST_HELD_OUT."""
    if units is None:
        return list(torch.arange(count).split(MOST_HELD_OUT))
    _, unit, sizes = units.unique(return_inverse=True, return_counts=True)
    part = (sizes.cumsum(0) // MOST_HELD_OUT)[unit]
    return [(part == number).nonzero()[:, 0] for number in part.unique()]


def left_out_logits(examples: Examples) -> Iterator[tuple[Tensor, Tensor]]:
    """Rows, and their logits from a fit to the other units. A class's only unit is judged by the text alone."""
    features, labels, classes, units, text, _ = examples
    fit = fit_labelled(examples)
    found = fit.regression
    is_alone = units_in_class(labels, units)[labels] == 1
    for rows in in_whole_units(len(labels), units):
        x = features[rows]
        residuals = one_hot(labels[rows], classes) - F.linear(x, found.weight.float(), found.bias.float())
        whitened = (x - found.centre) @ found.whitening.float()
        left_out = left_out_residuals(residuals, whitened, len(labels), None if units is None else units[rows])
        logits = fit.logits(x) - fit.gamma * fit.stretch * (left_out - residuals)
        logits[is_alone[rows]] = 0 if text is None else fit.alpha * x[is_alone[rows]] @ text.T
        yield rows, logits
