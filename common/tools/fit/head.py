"""The linear head, from features, labels and text vectors alone."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.ridge import sharpness, solve, spectrum
from ...system.errors import UserError
from .labelled import Examples, fit_labelled, one_hot

Array = Tensor | np.ndarray
TEXT_SCALE = 100.0  # of cosines, as in CLIP
ROUNDS = 10  # of clustering
WHITENING = 0.02  # directions with more than this share of the variance are damped
CLUSTERED = 0.7  # the most of the final head that comes from clustering
UNEVEN = 0.5  # at this `evenness` or less, clustering gets no share
EVEN = 0.9  # at this or more, it gets all of CLUSTERED
MOST_LOST = 0.03  # of the accuracy that the head from before clustering expects


class Head(NamedTuple):
    """Called on features [N, width], it gives logits [N, classes]."""

    weight: Tensor  # for L2-normalised features
    bias: Tensor
    text_weight: float = 0.0  # the fitted weight of the text's cosines, on the scale of one-hot labels
    clustered: float = 0.0  # the share of it that unlabelled images gave

    def __call__(self, features: Array) -> Tensor:
        rows = F.normalize(as_tensor("features", features).to(self.weight), dim=-1)
        if not rows.isfinite().all():
            raise UserError("`features` must be finite, and some are NaN or infinite")
        return F.linear(rows, self.weight, self.bias)


def ridge_head(features: Tensor, targets: Tensor, text: Tensor | None, **options: list[float]) -> Head:
    """Ridge regression on soft `targets`."""
    found = solve(features, targets, text, **options)  # type: ignore[arg-type]
    factor = sharpness(found.held_out, targets[found.rows])
    return Head(factor * found.weight.float(), factor * found.bias.float(), found.prior_weight)


def standardised(scores: Tensor) -> Tensor:
    return scores / scores.std(1, correction=0).square().mean().sqrt().clamp(min=1e-12)


def soft_labels(features: Tensor, known: Tensor, scores: Tensor) -> Tensor:
    """Soft k-means on whitened features, held to the first `scores`. The first rows have the `known` labels."""
    points = F.normalize(features - features.mean(0))
    values, directions = spectrum(points)
    points = F.normalize(points @ (directions / (values / len(points) + WHITENING).sqrt()).float())
    scores = standardised(scores)
    clusters = scores
    for _ in range(ROUNDS):
        targets = (scores + clusters).softmax(1)
        targets[: len(known)] = known
        clusters = standardised(points @ F.normalize(targets.T @ points).T)
    return targets


def evenness(labels: Tensor, classes: int) -> float:
    """1 where all classes are equally common, and 0 where there is only one."""
    shares = labels.bincount() / len(labels)
    effective_classes = 1 / shares.square().sum().item()
    return (effective_classes - 1) / (classes - 1)


def affordable_share(logits: Tensor, others: Tensor, most: float) -> float:
    """How far `logits` may move towards `others`, up to `most`, for an expected cost of MOST_LOST or less."""
    belief = (logits + logits.softmax(1).mean(0).log()).softmax(1)  # which allows for how common each class seems

    def expected_accuracy(share: float) -> float:
        return belief.gather(1, logits.lerp(others, share).argmax(1, keepdim=True)).mean().item()

    least = expected_accuracy(0) - MOST_LOST
    return next(share for share in torch.linspace(most, 0, 8).tolist() if expected_accuracy(share) >= least)


def with_unlabelled(head: Head, examples: Examples, pile: Tensor) -> Head:
    """`head`, mixed with a second head that is fitted to clusters of the unlabelled `pile`.

    k-means looks for a cluster for every class, and so cuts a common class up among the rare ones. It is therefore
    trusted only as far as `head` finds the classes of the pile to be equally common.
    """
    found = evenness(head(pile).argmax(1), examples.classes)
    share = CLUSTERED * min(1.0, (found - UNEVEN) / (EVEN - UNEVEN))
    if share <= 0:
        return head
    every = torch.cat([examples.features, pile])
    scores = F.linear(every, head.weight)
    is_labelled = len(examples.labels.unique()) > 1
    scores += head.bias if is_labelled else -scores.mean(0)  # text favours some classes on every image
    targets = soft_labels(every, one_hot(examples.labels, examples.classes), scores)
    second = ridge_head(every, targets, examples.text, penalties=[1.0])
    share = affordable_share(head(pile), second(pile), share)
    return Head(head.weight.lerp(second.weight, share), head.bias.lerp(second.bias, share), head.text_weight, share)


def as_tensor(name: str, values: Array) -> Tensor:
    try:
        return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError):
        raise UserError(f"`{name}` must be a tensor or an array of numbers") from None


def checked_rows(name: str, rows: Array, width: int) -> Tensor:
    rows = as_tensor(name, rows).detach().to("cpu", torch.float32)
    if rows.ndim != 2 or rows.shape[1] != width or not rows.isfinite().all():
        raise UserError(f"`{name}` must be finite, with rows of {width} numbers: it has the shape {tuple(rows.shape)}")
    return rows


def checked_labels(labels: Array, count: int, text: Tensor | None) -> tuple[Tensor, int]:
    """The labels as int64, and the number of classes."""
    given = as_tensor("labels", labels).cpu()
    whole = given.long()
    classes = len(text) if text is not None else len(whole.unique())
    if given.shape != (count,) or not (whole.double() == given.double()).all() or (whole < 0).any():
        raise UserError("`labels` must hold a whole number, 0 or more, for each row of `features`")
    if text is not None and (whole >= classes).any():
        raise UserError(f"`labels` must be from 0 to {classes - 1}, since `text` has {classes} rows")
    if classes < 2 or (whole >= classes).any():
        raise UserError("a classifier needs two or more classes, each with labelled features or a row of `text`")
    return whole, classes


def blind_directions(ignore: Array | None, width: int) -> Tensor:
    """Orthonormal columns that span the rows of `ignore`."""
    if ignore is None or not len(ignore):
        return torch.zeros(width, 0)
    values, directions = spectrum(checked_rows("ignore", ignore, width))
    return directions[:, values > 1e-6 * values.max()].float()


def unit_rows_without(name: str, rows: Array, blind: Tensor) -> Tensor:
    """Normalised, and then without the `blind` directions."""
    rows = F.normalize(checked_rows(name, rows, len(blind)))
    return rows.addmm_(rows @ blind, blind.T, alpha=-1)


def examples_of(
    features: Array,
    labels: Array,
    text: Array | None = None,
    *,
    ignore: Array | None = None,
    text_scale: float = TEXT_SCALE,
    units: Array | None = None,
) -> tuple[Examples, Tensor]:
    """`fit_head`'s arguments, checked and prepared, and the directions that they are blind to."""
    features = as_tensor("features", features)
    blind = blind_directions(ignore, features.shape[-1] if features.ndim else 0)
    features = unit_rows_without("features", features, blind)
    text = None if text is None else F.normalize(unit_rows_without("text", text, blind))
    labels, classes = checked_labels(labels, len(features), text)
    if units is not None:
        units = torch.from_numpy(np.unique(units.cpu() if isinstance(units, Tensor) else units, return_inverse=True)[1])
        if units.shape != labels.shape:
            raise UserError("`units` must hold a name or a number for each row of `features`")
    return Examples(features, labels, classes, units, text, text_scale), blind


@torch.autocast("cpu", enabled=False)
def fit_head(
    features: Array,
    labels: Array,
    text: Array | None = None,
    *,
    unlabelled: Array | None = None,
    ignore: Array | None = None,
    text_scale: float = TEXT_SCALE,
    units: Array | None = None,
) -> Head:
    """A classifier from `features` [N, width] and their `labels` [N], on the CPU. N may be 0 if there is `text`.

    `text` [classes, width] has a vector for each class in the features' space, and `unlabelled` has more features,
    which are used if there are at least as many as classes. The head is blind to the directions in the rows of
    `ignore`. Rows that share one of the `units` [N], such as a patient, count as one example. With labels of fewer than
    two classes, logits are cosines times `text_scale`.
    """
    examples, blind = examples_of(features, labels, text, ignore=ignore, text_scale=text_scale, units=units)
    if len(examples.labels.unique()) > 1 or examples.text is None:
        fit = fit_labelled(examples)
        head = Head(*fit.logits, fit.regression.prior_weight + fit.alpha / fit.gamma)
    else:
        head = Head(text_scale * examples.text, torch.zeros(examples.classes))

    if unlabelled is not None and len(unlabelled) >= examples.classes:
        head = with_unlabelled(head, examples, unit_rows_without("unlabelled", unlabelled, blind))
    return head._replace(weight=head.weight - head.weight @ blind @ blind.T)
