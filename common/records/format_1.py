"""The migration of result.json from format 1. It also marks the results that CHANGELOG.md corrects."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..hub.names import LMS
from ..system.errors import UserError
from ..system.files import read_json

Record = dict[str, Any]
SHORT_RUN = 500  # steps. Longer runs were scored with fitting statistics

INPUTS = ("lm_hash", "concept_lm_hash", "backbone_hash", "names_hash", "adain_hash")
# `changed` listed only what a recipe sets. These flags had defaults of their own.
DEFAULTS: dict[str, Any] = {
    "val_fraction": None,
    "freeze": False,
    "fraction": 1.0,
    "test_part": "all",
    "lm": LMS["minilm"],
    "lm_rand": False,
    "descriptions": "detailed",
    "text_control": None,
    "alignment": "gram",
    "imlg": "block",
    "pooling": "name",
    "lambda_x": 1,
    "lambda_bridge": None,
    "align_replay": False,
    "der_alpha": 0.1,
    "der_beta": 0.5,
    "target": None,
    "lambda_u": 1,
    "pseudo_ce": False,
    "pseudo_threshold": 0.95,
    "teacher": None,
    "temperature": 4,
    "lambda_kd": 1,
}
PGD_DEFAULTS = {"steps": 10, "step_size": None, "restarts": 1}
CLASSES = {"digits": 10, "cifar10": 10, "cifar100": 100, "tinyimagenet": 200, "imagenet100": 100, "celeba": 2}
CLASSES |= {"pacs": 7, "officehome": 65, "domainnet": 345, "dn4il": 100, "cub": 200, "cars": 196, "aircraft": 100}
# A setting that only this script's runs have.
SIGNS = {"tinted": "shortcut", "strategy": "cl", "views": "da", "solver": "fit"}


def from_format_1(record: Record, folder: Path) -> Record:
    """Its `config` held more than the key. The rest moves out."""
    config = dict(record["config"])
    env = dict(record["env"])
    inputs = {name: config.pop(name) for name in INPUTS if name in config}
    if "dataset_hash" in config:
        env["dataset_hash"] = config.pop("dataset_hash")
    if classes := class_count(record, folder):
        env["guess"] = 100 / classes
    with suppress(OSError, UserError, ValueError, KeyError):
        env["as_read"] = read_json(folder / "data.json", 256)["as_read"]
    if "model" in config:
        env["trained_by"] = next((script for sign, script in SIGNS.items() if sign in config), "iid")
    if reason := correction(record):
        env["outdated"] = f"{reason}. The command that trained it, with --overwrite, runs it again"
    config.pop("adamw", None)

    defaults = DEFAULTS | (PGD_DEFAULTS if record["experiment"] == "pgd" else {})
    if record["experiment"] != "da":
        defaults["pretrained"] = False
    moved = [name for name, default in defaults.items() if config.get(name, default) != default]
    has_unlabelled = "label_ratio" in config or config.get("target")
    if has_unlabelled and "borlan" in config["method"] and "lambda_u" not in config:  # it was 0
        moved.append("lambda_u")
    changed = list(dict.fromkeys(config.pop("changed", []) + moved))
    return record | {"config": config, "changed": changed, "inputs": inputs, "env": env}


def class_count(record: Record, folder: Path) -> int | None:
    """From the record. One that lacks it may have a model beside it, or a dataset whose count is known."""
    if isinstance(count := record["env"].get("classes"), int):
        return count
    with suppress(OSError, UserError, ValueError, KeyError, TypeError):
        return len(read_json(folder / "model.json")["classes"])
    return CLASSES.get(record["config"].get("dataset"))


def steps_of(config: dict[str, Any]) -> float:
    if "views" in config:
        return config.get("steps", math.inf)
    if not config.keys() >= {"epochs", "train_images", "batch_size"}:
        return math.inf
    return config["epochs"] * math.ceil(config["train_images"] / config["batch_size"])


def had_short_batch(config: dict[str, Any]) -> bool:
    """Whether an epoch may have ended on a batch that is now filled."""
    if "views" in config or not config.keys() >= {"epochs", "train_images", "batch_size"}:
        return False
    count = config["train_images"]
    batch_size = config["batch_size"]
    if config.get("strategy") not in (None, "joint"):
        if config["dataset"] not in ("cifar10", "cifar100", "tinyimagenet"):
            return True  # the sizes of its tasks are unknown
        count //= len(config["tasks"])
    return count > batch_size and 2 <= count % batch_size < batch_size / 2


def correction(record: Record) -> str | None:
    """Why today's code would give another number for the same settings."""
    config = record["config"]
    has_batch_norm = not config.get("freeze") and "vit" not in config.get("backbone", "")
    if has_batch_norm and "strategy" not in config and steps_of(config) <= SHORT_RUN:
        return "it was scored before BatchNorm's statistics fitted its weights"
    if config.get("optimizer") == "adamw" and "adamw" not in config:
        return "AdamW had PyTorch's betas, and not the authors'"
    if "worst_group" in record["metrics"] and config.get("dataset") != "celeba":
        return "its worst group was not divided by class"
    if had_short_batch(config):
        return "its epochs may have ended on a batch of a few images"
    return None
