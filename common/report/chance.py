"""Whether a run did no better than guessing."""

from contextlib import suppress
from pathlib import Path

from ..errors import UserError
from ..files import read_json
from ..records import Record

CLASSES = {"digits": 10, "cifar10": 10, "cifar100": 100, "tinyimagenet": 200, "imagenet100": 100, "celeba": 2}
CLASSES |= {"pacs": 7, "officehome": 65, "domainnet": 345, "dn4il": 100, "cub": 200, "cars": 196, "aircraft": 100}


def class_count(record: Record, folder: Path) -> int | None:
    """From the record. One that lacks it may have a model beside it, or a dataset whose count is known."""
    if isinstance(count := record["env"].get("classes"), int):
        return count
    with suppress(OSError, UserError, ValueError, KeyError, TypeError):
        return len(read_json(folder / "model.json")["classes"])
    return CLASSES.get(record["config"]["dataset"])


def chance_warning(record: Record, folder: Path) -> str | None:
    """For an accuracy no more than two standard errors above that of a uniform guess."""
    classes, images = class_count(record, folder), record["config"].get("test_images")
    if not classes or classes < 2:
        return None
    accuracy, guess = record["metrics"]["accuracy"], 1 / classes
    error = (guess * (1 - guess) / images) ** 0.5 if isinstance(images, int) and images > 0 else 0
    if accuracy > 100 * (guess + 2 * error) + 1e-9:
        return None
    return f"{folder.name} is at chance level: it scores {accuracy:.2f}, and guessing {100 * guess:.2f}"
