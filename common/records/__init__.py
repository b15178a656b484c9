"""result.json: reading it, showing its metrics, and what to say beside them. This needs no torch."""

from pathlib import Path
from typing import Any

from ..system.errors import UserError
from ..system.files import read_json
from .format_1 import from_format_1

FORMAT = 2
UNFINISHED = "unfinished.json"  # a record with no metrics, until the run has its result.json
SHORT_RUN = 500  # steps. Up to this many, BatchNorm's statistics are fitted again before a model is scored
CELEBA_GROUPS = {"non-blond men": 7535, "blond women": 2480, "blond men": 180, "non-blond women": 9767}  # official

Record = dict[str, Any]
Metrics = dict[str, Any]


def read_record(path: Path) -> Record:
    """The record in today's format."""
    try:
        record = read_json(path)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error})") from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise UserError(f"{path} is not a langguide record")
    if record["format"] > FORMAT:
        raise UserError(f"{path} has format {record['format']}, newer than this version reads: upgrade langguide")

    shape: dict[str, type] = {"experiment": str, "config": dict, "metrics": dict, "env": dict}
    if record["format"] == FORMAT:
        shape |= {"changed": list, "inputs": dict}
    if not all(isinstance(record.get(key), kind) for key, kind in shape.items()):
        raise UserError(f"{path} is not a langguide record")
    if record["format"] == FORMAT:
        return record
    try:
        metrics = with_weighted_accuracy(record["metrics"], record["config"])
        return from_format_1(record, path.parent) | {"metrics": metrics}
    except (ArithmeticError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error})") from None


def with_weighted_accuracy(metrics: Metrics, config: dict[str, Any]) -> Metrics:
    """On CelebA, add the accuracy with the groups weighted as in the official test set. On a sample, it is the one
    to compare with the paper's."""
    groups = metrics.get("groups", {})
    if config.get("dataset") != "celeba" or groups.keys() != CELEBA_GROUPS.keys():
        return metrics
    right = sum(groups[name] * size for name, size in CELEBA_GROUPS.items())
    return metrics | {"weighted_accuracy": right / sum(CELEBA_GROUPS.values())}


def chance_warning(record: Record, folder: Path) -> str | None:
    """For an accuracy no more than two standard errors above that of always naming the largest class."""
    accuracy = record["metrics"].get("accuracy")
    guess = record["env"].get("guess")
    images = record["config"].get("test_images")
    if not isinstance(accuracy, int | float) or not isinstance(guess, int | float) or not 0 < guess < 100:
        return None
    error = (guess * (100 - guess) / images) ** 0.5 if isinstance(images, int) and images > 0 else 0
    if accuracy > guess + 2 * error + 1e-9:
        return None
    return f"{folder.name} is at chance level: it scores {accuracy:.2f}, and guessing {guess:.2f}"


def warnings_of(record: Record, folder: Path) -> list[str]:
    """Why the run's number should not be taken as it stands."""
    warnings = []
    if "diverged" in record:
        warnings.append(f"{folder.name} diverged, and counts as guessing: {record['diverged']}")
    if at_chance := chance_warning(record, folder):
        warnings.append(at_chance)
    if outdated := record["env"].get("outdated"):
        warnings.append(f"{folder.name} is outdated: {outdated}")
    return warnings


def metric_lines(metrics: dict[str, Any], indent: str = "  ") -> list[str]:
    lines = []
    for name, value in metrics.items():
        if isinstance(value, dict):
            lines += [f"{indent}{name}", *metric_lines(value, indent + "  ")]
        elif isinstance(value, list):
            lines += [f"{indent}{name}", *(indent + "".join(f"{cell:8.2f}" for cell in row) for row in value)]
        else:
            lines.append(f"{indent + name:<28} {value:{'6.2f' if isinstance(value, float) else '6'}}")
    return lines
