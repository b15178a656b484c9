"""The JSON that benchmarks and annotation tools write, as records like {"path": "a.jpg", "label": "cat"}."""

from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from ...system.errors import UserError
from ..table import Table, parse_json, read_json_table, read_text, table_of

Records = list[dict[str, Any]]


def from_coop(content: dict[str, Any]) -> Records:
    """{"train": [["dog/1.jpg", 0, "dog"], ...], "val": ..., "test": ...}"""
    return [{"path": path, "label": name, "split": split} for split in content for path, _, name in content[split]]


def from_coco(content: dict[str, Any]) -> Records:
    names = {category["id"]: category["name"] for category in content["categories"]}
    labels = defaultdict(set)
    for annotation in content["annotations"]:
        labels[annotation["image_id"]].add(names[annotation["category_id"]])
    return [{"path": image["file_name"], "label": sorted(labels[image["id"]])} for image in content["images"]]


def from_fiftyone(content: dict[str, Any]) -> Records:
    """{"classes": ["cat", ...], "labels": {"IMAGE ID": 0}}. A label may also be a name, or an object that has one."""
    names = {str(number): name for number, name in enumerate(content.get("classes") or [])}
    records = []
    for image, value in content["labels"].items():
        values = value if isinstance(value, list) else [value]
        labels = [value["label"] if isinstance(value, dict) else value for value in values]
        records.append({"path": image, "label": [names.get(label, label) for label in labels if label is not None]})
    return records


def from_label_studio(tasks: list[Any]) -> Records:
    """The choices of each task's annotations. Annotators who disagree give it several labels."""
    records = []
    for task in tasks:
        annotations = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
        results = [result for annotation in annotations for result in annotation["result"]]
        choices = {choice for result in results for choice in result["value"].get("choices", [])}
        address = task["data"].get("image") or next(iter(task["data"].values()))
        records.append({"path": address, "label": sorted(choices)})
    return records


def local_path(address: str) -> str:
    """The file that Label Studio's address of a local file names. Any other path stays as it is."""
    if "/data/local-files/?d=" not in address:
        return address
    return parse_qs(urlsplit(address).query).get("d", [address])[0]


def known_records(content: Any) -> Records | None:
    if isinstance(content, list):
        is_tasks = content and all(
            isinstance(task, dict) and {"data", "annotations"} <= task.keys() for task in content
        )
        return from_label_studio(content) if is_tasks else None
    if not isinstance(content, dict):
        return None
    if {"images", "annotations", "categories"} <= content.keys():
        return from_coco(content)
    if isinstance(content.get("labels"), dict):
        return from_fiftyone(content)
    if "train" in content and content.keys() <= {"train", "val", "test"} and isinstance(content["train"], list):
        return from_coop(content) if all(isinstance(row, list) for row in content["train"]) else None
    return None


def read_json_labels(file: Path) -> Table:
    if file.suffix.lower() == ".jsonl":
        return read_json_table(file)
    try:
        records = known_records(parse_json(file, read_text(file)))
    except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
        raise UserError(
            f"{file} looks like the export of COCO, CoOp, FiftyOne or Label Studio, but an entry does not fit "
            f"({error!r}): export it again, or write a CSV file with the columns path and label"
        ) from None
    return read_json_table(file) if records is None else table_of(file, list(enumerate(records, 1)), "entry")
