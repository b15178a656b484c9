"""Confidence intervals of accuracies and their differences, over seeds and over the choice of test images."""

from typing import Any

import numpy as np

from ..report.stats import Difference


def _interval(values: np.ndarray, units: Any, imagined: list[int], level: float) -> tuple[float, float, float]:
    """The mean of `values` [seeds, images] and its interval, in percent, for other seeds and other test images.

    The `imagined` values are added, so that it has a width even if all real ones agree.
    Images of one unit count as one draw.
    """
    from scipy.stats import t

    seeds, images = values.shape
    units = np.arange(images) if units is None else np.unique(units, return_inverse=True)[1]
    sizes = np.bincount(units)
    totals = np.concatenate([np.bincount(units, values.mean(0)), np.multiply(imagined, sizes.mean())])
    sizes = np.concatenate([sizes, np.full(len(imagined), sizes.mean())])
    centre = totals.sum() / sizes.sum()
    of_images = np.square(totals - centre * sizes).sum() / sizes.sum() ** 2
    of_seeds = values.mean(1).var(ddof=1) / seeds if seeds > 1 else 0.0
    # Each variance has the t of its own degrees of freedom (Banerjee, 1961), which holds even with two seeds.
    t_images, t_seeds = t.ppf((1 + level) / 2, [len(sizes) - 1, max(1, seeds - 1)])
    margin = (t_images**2 * of_images + t_seeds**2 * of_seeds) ** 0.5
    low, high = np.clip([centre - margin, centre + margin], min(imagined), max(imagined))
    return 100 * values.mean(), 100 * min(low, values.mean()), 100 * max(high, values.mean())


def accuracy_interval(hits: Any, units: Any = None) -> tuple[float, float, float]:
    """Of `hits`, [images] or [seeds, images], at 95%. With one seed it is that of Agresti and Coull (1998)."""
    return _interval(np.atleast_2d(np.asarray(hits, float)), units, [0, 0, 1, 1], 0.95)


def gain(hits: Any, reference: Any, units: Any = None, comparisons: int = 1) -> Difference:
    """Paired by seed and by image. All of so many `comparisons` hold together at 95% (Bonferroni).

    With one seed it is the interval of Bonett and Price (2012).
    """
    differences = np.atleast_2d(np.asarray(hits, float) - np.asarray(reference, float))
    return Difference(*_interval(differences, units, [-1, 1], 1 - 0.05 / comparisons))


def with_interval(hits: Any, units: Any = None) -> str:
    return "{:.2f} [{:.2f}, {:.2f}]".format(*accuracy_interval(hits, units))
