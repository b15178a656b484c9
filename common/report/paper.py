"""Which runs belong in a cell of the papers, and whether they can be compared with its number.

In published.json, a cell's runs have the settings of its table, panel, row and column together. `metric` defaults to
accuracy, a list of sources stands for their mean, null for a number that is lost, and "-" for no cell. A panel's
`deviations` are the published ones, null where there is none or it is unreadable.
"""

import json
from pathlib import Path
from typing import NamedTuple

from ..system.errors import UserError
from .groups import Config, Group, described, told_apart

TABLES = json.loads(Path(__file__).with_name("published.json").read_text(encoding="utf-8"))

# Moving one of these makes another experiment, such as a control, which fills only a cell that asks for it.
OTHER_EXPERIMENT = {
    *("val_fraction", "tune_fraction", "test_part", "fraction", "freeze", "optimizer", "pixels", "trained_by"),
    *("text_control", "lm_rand", "imlg", "descriptions", "alignment", "align_replay"),
    *("teacher", "target", "pseudo_ce"),
}
# These keep to the paper's protocol: they add to what a test reports, name its files, or follow the authors' code.
HARMLESS = {"eps", "transfer", "alphas", "styles", "stylizer", "ood", "outliers", "test_seed", "short_last_batch"}
PGD_STEP = 0.003  # the paper's
# Models that have cells of their own.
CLAIMED = {"backbone": ["resnet50", "vit-tiny", "vit-small", "convnext_small.fb_in1k"]}
CLAIMED["backbone"] += ["convnext_base.fb_in1k", "swin_base_patch4_window7_224.ms_in22k"]
CLAIMED["lm"] = ["llama", "clip", "distilroberta", "codebert"]


class Match(NamedTuple):
    group: Group
    remark: str  # how the group departs from the paper, and from the cell's other groups
    comparable: bool


def published_number(table: str, row: str, column: str) -> float:
    """Of the table's first panel."""
    try:
        place = list(TABLES[table]["columns"]).index(column)
        return float(TABLES[table]["panels"][0]["rows"][row][1][place])
    except (KeyError, TypeError, ValueError):
        raise UserError(f"no number is published for {row!r} and {column!r} in {table!r}: give the number") from None


def departures(group: Group) -> list[str]:
    """The settings that are not the paper's."""
    names = [name for name in group.changed if name not in HARMLESS and name != "step_size"]
    if group.settings.get("step_size", PGD_STEP) != PGD_STEP:
        names.append("step_size")
    return names + ["trained_by"] * ("trained_by" in group.settings)


def belongs(group: Group, wanted: Config) -> bool:
    settings = group.settings
    special = [key for key in departures(group) if key in OTHER_EXPERIMENT or settings.get(key) in CLAIMED.get(key, [])]
    return set(special) <= set(wanted) and all(settings.get(key) == value for key, value in wanted.items())


def objections(group: Group, wanted: Config) -> list[str]:
    """Why the group cannot be compared with the paper. Empty if it can."""
    settings = group.settings
    reasons = [] if settings.get("full_dataset") else ["not the full dataset"]
    if settings["preset"] != "paper":
        reasons = [f"preset {settings['preset']}"]
    if settings.get("stylizer", "adain") != "adain":
        reasons += described(settings, ["stylizer"])
    if group.env("outdated"):
        reasons.append("outdated")
    return reasons + described(settings, [key for key in departures(group) if key not in wanted])


def matches(groups: list[Group], wanted: Config) -> list[Match]:
    """The groups that belong in a cell, nearest to the paper first."""

    def distance(group: Group) -> tuple:
        reasons = objections(group, wanted)
        return group.settings["preset"] != "paper", len(reasons), reasons

    found = sorted((group for group in groups if belongs(group, wanted)), key=distance)
    reasons = [objections(group, wanted) for group in found]
    return [Match(group, remark, not why) for group, remark, why in zip(found, told_apart(found, reasons), reasons)]
