"""A fit's accuracy: on test images, and by cross-validation where the labelled images are few."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...data import Dataset, Images
from ...data.leaks import families
from ...data.splits import rank_in_class
from ...records import Metrics
from ...scoring import scores_of
from ..intervals import accuracy_interval

FOLDS = 10


def scored(predicted: Tensor, data: Dataset) -> Metrics:
    _, low, high = accuracy_interval(predicted == data.test.labels, data.test.units)
    return scores_of(predicted, data.test, data) | {"interval": {"low": low, "high": high}}


def folds_of(images: Images) -> Tensor:
    """Each image's fold. A unit, or the copies of one picture, stay together, and each class is spread evenly."""
    family = families(images)
    label_of = torch.zeros(int(family.max()) + 1, dtype=torch.int64)
    label_of.scatter_reduce_(0, family, images.labels, "amax")

    shuffled = rank_in_class(label_of, seed=0).argsort()
    by_class = shuffled[label_of[shuffled].argsort(stable=True)]
    fold_of = torch.empty_like(label_of)
    fold_of[by_class] = torch.arange(len(by_class)) % FOLDS
    return fold_of[family]


def cross_validated(images: Images, predict: Callable[[Tensor], Tensor]) -> Metrics:
    """`predict` takes a mask over `images`, fits to the others, and gives a label to each image under the mask."""
    folds = folds_of(images)
    predicted = torch.empty_like(images.labels)
    for fold in folds.unique():
        predicted[folds == fold] = predict(folds == fold)
    accuracy, low, high = accuracy_interval(predicted == images.labels, images.units)
    return {"accuracy": accuracy, "interval": {"low": low, "high": high}}
