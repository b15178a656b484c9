"""Batches, the learner, and the trainer that takes each step."""

from .batches import Feed, cycled, shuffled, steps_in_epoch
from .features import feed_for
from .learner import Learner
from .start import fill_caches, new_learner, open_training_run
from .trainer import open_trainer

__all__ = [
    "Feed",
    "Learner",
    "cycled",
    "feed_for",
    "fill_caches",
    "new_learner",
    "open_trainer",
    "open_training_run",
    "shuffled",
    "steps_in_epoch",
]
