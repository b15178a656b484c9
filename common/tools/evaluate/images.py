"""Which images a finished run is reviewed on."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ...data import NAMES, Dataset, Images, Reading, concat, load, name_key
from ...data.names import some
from ...data.own.columns import read_label_table
from ...data.splits import at_most, held_out, part_of
from ...records import Record
from ...runs.inputs import anchored
from ...system.errors import UserError, note
from ...system.files import digest


def dataset_for(args: Namespace, stored: dict[str, Any], config: dict[str, Any]) -> tuple[Dataset, bool]:
    """The dataset to review on, and whether it is the run's own. `stored` has the flags that the run read that with."""
    name = args.dataset or (stored["dataset"] if stored else config.get("dataset")) or ""
    if not args.dataset and not (name in NAMES or (name and Path(name).exists())):
        lost = f"its dataset is no longer at {name}" if name else "it names no dataset"
        raise UserError(f"give a DATASET to evaluate {args.run} on: {lost}")

    is_own = bool(stored) and stored["dataset"] in (name, anchored(name))
    kept = stored if is_own else {"data": stored.get("data")}
    flags = Namespace(**{flag: value or kept.get(flag) for flag, value in vars(args).items()})
    columns = stored.get("columns", [])
    if is_own or has_columns(Path(name).expanduser(), columns):
        flags.columns = list((dict(columns) | dict(args.columns or [])).items())
    data = load(name, flags.data or Path("data"), bool(flags.skip_unreadable), Reading.of(flags), trainable=False)
    return data, is_own if stored else config.get("dataset") == data.name


def has_columns(file: Path, columns: list[tuple[str, str]]) -> bool:
    """Whether this is a label file with all the columns that the run's was read by."""
    if not columns or not file.is_file():
        return False
    header = set(map(name_key, read_label_table(file, dict(columns)).header))
    return all(name_key(column) in header for _, column in columns if column)


def has_changed(data: Dataset, as_read: str, record: Record, classes: int) -> bool:
    """A run of an earlier release has no `as_read`. Its record has a hash, which `fit` took after choosing images."""
    if as_read:
        return as_read != data.as_read
    config = record["config"]
    stored_hash = record["env"].get("dataset_hash")
    is_whole = config.get("test_images") and not config.get("limit") and not config.get("val_fraction")
    if not stored_hash or (config["method"] == "fit" and not (is_whole and classes == len(data.classes))):
        return False
    return stored_hash != digest(data.classes, data.train.fingerprint, data.test.fingerprint)


def own_images(data: Dataset, config: dict[str, Any]) -> Images:
    """The run's test images, or those that it held out. After training on one domain, those of the others."""
    split = SimpleNamespace(val_fraction=config.get("val_fraction"))
    if source := data.domains.get(config.get("source", "")):
        if split.val_fraction:
            parts = [held_out(split, source.train if source.official_split else source.whole, source.test)[1]]
        else:
            others = [data.domains[config["target"]]] if config.get("target") else list(data.domains.values())
            parts = [part.test if part.official_split else part.whole for part in others if part is not source]
    else:
        parts = [part_of(held_out(split, data.train, data.test)[1], config.get("test_part", "all"))]
    return concat([at_most(part, config.get("limit") or 0) for part in parts])


def new_images(data: Dataset) -> Images:
    """Another dataset's test split, or all of it if it has none."""
    return data.test if data.official_split else concat([data.train, data.test])


def relabelled(images: Images, data: Dataset, classes: list[str]) -> Images:
    """The images of the classes that the model knows, under its labels."""
    label_of = {name_key(name): label for label, name in enumerate(classes)}
    labels = torch.tensor([label_of.get(name_key(name), -1) for name in data.classes])[images.labels]
    if unknown := [data.classes[label] for label in images.labels[labels < 0].unique()]:
        if (labels < 0).all():
            remedy = f"name them as it does ({some(classes)}), or give --class-names"
            raise UserError(f"the model knows none of the classes of {data.name} ({some(unknown)}): {remedy}")
        note(f"left out: {int((labels < 0).sum()):,} images of classes that the model lacks: {some(unknown)}")
    return replace(images.take(labels >= 0), labels=labels[labels >= 0])
