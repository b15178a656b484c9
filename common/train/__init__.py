"""Batches, the learner, and the trainer that takes each step."""

from .batches import Feed, cycled, shuffled, steps_in_epoch
from .features import feed_for
from .learner import Learner
from .start import fill_caches, new_learner, training_run
from .trainer import training

__all__ = [
    "Feed",
    "Learner",
    "cycled",
    "feed_for",
    "fill_caches",
    "new_learner",
    "shuffled",
    "steps_in_epoch",
    "training",
    "training_run",
]
