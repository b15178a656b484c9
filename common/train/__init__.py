"""Batches, the learner, and the one loop that trains it."""

from .batches import Feed, cycled, shuffled
from .features import feed_for
from .learner import Learner, fill_caches, train_once
from .loop import fit, fit_supervised

__all__ = ["Feed", "Learner", "cycled", "feed_for", "fill_caches", "fit", "fit_supervised", "shuffled", "train_once"]
