"""What images of the known classes look like: a landmark for each class, and how well such an image matches one."""

import math

import torch
from torch import Tensor

from ...model.ridge import fixed_sample
from .head import TEXT_SCALE
from .labelled import Examples

TEXT_WEIGHT = 2.5  # of a text tower's vector, beside the mean of the class's images
TURNED_AWAY = 0.05  # the share of the known classes' images that the threshold may cost


def threshold_for(values: Tensor) -> float:
    """A new value falls below this with a probability of about TURNED_AWAY. NaN if there are too few to tell."""
    from scipy.stats import t

    count = len(values)
    if rank := math.floor(TURNED_AWAY * (count + 1)):  # a conformal bound
        return values.kthvalue(rank).values.item()
    if count < 3:
        return math.nan
    normal_bound = values.mean() + t.ppf(TURNED_AWAY, count - 1) * values.std() * math.sqrt(1 + 1 / count)
    return min(values.min().item(), normal_bound.item())


def landmarks_of(examples: Examples) -> tuple[Tensor, float]:
    """[classes, width], and the threshold. An image's familiarity is its largest product with a landmark.

    A landmark is its class's text plus the mean of its images. The threshold comes from the images themselves, each
    scored without its own unit.
    """
    features, labels, classes, units, text, text_scale = examples
    words = torch.zeros(classes, features.shape[1]) if text is None else TEXT_WEIGHT * text_scale / TEXT_SCALE * text
    if len(labels.unique()) < 2:
        return words, math.nan
    sums = torch.zeros_like(words).index_add_(0, labels, features)
    counts = labels.bincount(minlength=classes)

    rows = fixed_sample(len(labels))
    sample = features[rows]
    pairs = torch.arange(len(labels)) if units is None else units * classes + labels
    _, unit, unit_sizes = pairs.unique(return_inverse=True, return_counts=True)
    unit_sums = features.new_zeros(len(unit_sizes), features.shape[1]).index_add_(0, unit, features)[unit[rows]]
    others = counts[labels[rows]] - unit_sizes[unit[rows]]
    with_own_class = (sample * (sums[labels[rows]] - unit_sums)).sum(1) / others.clamp(min=1)
    means = sums / counts[:, None].clamp(min=1)

    with_any_other = (sample * (features.sum(0) - sample)).sum(1) / (len(labels) - 1)
    with_images = sample @ means.T
    with_images[range(len(rows)), labels[rows]] = torch.where(others > 0, with_own_class, with_any_other)
    threshold = threshold_for((sample @ words.T + with_images)[:, counts > 0].amax(1))
    if (counts == 0).any():
        # Such a class takes the mean of all images. Its length is the one that would keep the known classes' images,
        # had each class in turn been left with only its text.
        outside = len(labels) - counts[labels[rows]]
        with_other_classes = (sample * (features.sum(0) - sums[labels[rows]])).sum(1) / outside
        lacking = threshold - (sample * words[labels[rows]]).sum(1)
        length = -threshold_for(-lacking / with_other_classes.clamp(min=1e-3))
        means[counts == 0] = max(0.0, length) * features.mean(0)
    return words + means, threshold
