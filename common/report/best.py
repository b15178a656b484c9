"""Which means compete, and which of them is best."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

from ..system.files import digest
from .groups import Config

Place = TypeVar("Place")

LOWER_IS_BETTER = ("forgetting",)
PROBLEM = ("strategy", "buffer", "source", "label_ratio", "labels_per_class")
# Runs compete only if they agree in all of these: the problem, its images, the test, the network and its budget.
CONTEST = (
    *("experiment", "dataset", "preset", *PROBLEM, "target", "tasks", "by_domain", "tinted", "tint"),
    *("images_hash", "data_hash", "fraction", "tune_fraction", "shots", "limit"),
    *("val_fraction", "test_part", "test_images", "test_hash"),
    *("ood", "step_size", "restarts", "stylizer", "stylized", "styles_hash"),
    *("backbone", "pretrained", "freeze", "image_size", "epochs", "steps"),
)


def contest(settings: Config) -> str:
    return digest([settings.get(key) for key in CONTEST])


def winners(entries: Mapping[Place, tuple[Hashable, float]], metric: str = "accuracy") -> set[Place]:
    """The places with the best value of their contest. Each entry is a contest and a value.

    Values that are equal to two decimals all win. A contest with one entry has no winner.
    """
    choose = min if metric in LOWER_IS_BETTER else max
    fields: dict[Hashable, list[float]] = {}
    for key, value in entries.values():
        fields.setdefault(key, []).append(round(value, 2))
    best = {key: choose(values) for key, values in fields.items() if len(values) > 1}
    return {place for place, (key, value) in entries.items() if round(value, 2) == best.get(key)}
