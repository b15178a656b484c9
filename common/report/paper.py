"""Which runs belong in a cell of the papers, and whether they can be compared with its number.

In published.json, a cell's runs have the settings of its table, panel, row and column together. `metric` defaults to
accuracy, a list of sources stands for their mean, null for a number that is lost, and "-" for no cell. A panel's
`deviations` are the published ones, null where there is none or it is unreadable.
"""

import json
from pathlib import Path
from typing import NamedTuple

from .groups import Group, Settings, described, told_apart

TABLES = json.loads(Path(__file__).with_name("published.json").read_text(encoding="utf-8"))

# Any other value makes another experiment, such as a control, which fills only a cell that asks for it.
PLAIN: Settings = {"val_fraction": None, "test_part": "all", "fraction": 1.0, "freeze": False, "text_control": None}
PLAIN |= {"imlg": "block", "lm_rand": False, "descriptions": "detailed", "alignment": "gram", "align_replay": False}
PLAIN |= {"teacher": None, "target": None, "pseudo_ce": False}
# Models that have cells of their own.
CLAIMED = {"backbone": ["resnet50", "vit-tiny", "vit-small", "convnext_small.fb_in1k"]}
CLAIMED["backbone"] += ["convnext_base.fb_in1k", "swin_base_patch4_window7_224.ms_in22k"]
CLAIMED["lm"] = ["llama", "clip", "distilroberta", "codebert"]
# The defaults of flags that no preset sets, and that a record's `changed` therefore omits.
DEFAULTS: Settings = {"lm": "minilm", "pooling": "name", "lambda_x": 1, "lambda_u": 1, "temperature": 4, "lambda_kd": 1}
PGD: Settings = {"steps": 10, "step_size": 0.003, "restarts": 1}


class Match(NamedTuple):
    group: Group
    remark: str  # how the group departs from the paper, and from the cell's other groups
    comparable: bool


def unusual(settings: Settings, usual: Settings) -> list[str]:
    return [key for key, value in usual.items() if settings.get(key, value) != value]


def departures(group: Group) -> list[str]:
    """The settings that are not the preset's."""
    experiment = group.settings["experiment"]
    usual = DEFAULTS | (PGD if experiment == "pgd" else {}) | ({} if experiment == "da" else {"pretrained": False})
    return group.changed + unusual(group.settings, usual)


def belongs(group: Group, wanted: Settings) -> bool:
    settings = group.settings
    special = unusual(settings, PLAIN) + [key for key in departures(group) if settings.get(key) in CLAIMED.get(key, [])]
    fits = all(settings.get(key) == value for key, value in wanted.items())
    return fits and set(special) <= set(wanted) and "optimizer" not in group.changed


def objections(group: Group, wanted: Settings) -> list[str]:
    """Why the group cannot be compared with the paper. Empty if it can."""
    settings = group.settings
    reasons = [] if settings.get("full_dataset") else ["not the full dataset"]
    if settings["preset"] != "paper":
        reasons = [f"preset {settings['preset']}"]
    if settings.get("stylizer", "adain") != "adain":
        reasons += described(settings, ["stylizer"])
    return reasons + described(settings, [key for key in departures(group) if key not in wanted])


def matches(groups: list[Group], wanted: Settings) -> list[Match]:
    """The groups that belong in a cell, nearest to the paper first."""
    found = [group for group in groups if belongs(group, wanted)]
    found.sort(key=lambda g: (g.settings["preset"] != "paper", len(why := objections(g, wanted)), why))
    reasons = [objections(group, wanted) for group in found]
    return [Match(group, remark, not why) for group, remark, why in zip(found, told_apart(found, reasons), reasons)]
