"""Which records are runs of a command: those with all the settings that its script makes of its flags."""

import io
from contextlib import redirect_stderr
from dataclasses import MISSING
from pathlib import Path
from typing import Any, NamedTuple

from ..data import Dataset
from ..hub.names import resolve_lm
from ..methods import REGISTRY, borrowable
from ..report.groups import Group
from ..runs.keys import changed_settings, experiment_of, input_hashes, settings_config
from ..settings import Settings, fields_of, replaced


class Wanted(NamedTuple):
    """What the record of a command must say."""

    values: dict[str, Any]
    moved: set[str]  # the settings that its flags move, and that its run reads
    at_old_value: set[str]  # those of them that a key leaves out, such as --lambda-u 0
    left_to_script: set[str]  # settings with no value, which the script works out from the data, such as `tasks`


def wanted_of(script: str, args: Settings, data: Dataset) -> Wanted:
    """If `data` is only an outline, the text and the files that a run read cannot be compared."""
    declared = fields_of(type(args))
    values = {name: getattr(args, name) for name in declared | args.other_flags}
    moved = set(changed_settings(args))
    if args.method in REGISTRY:
        with redirect_stderr(io.StringIO()):
            config = settings_config(replaced(args, device="cpu"), data)
        moved -= {name for name in borrowable() if name not in config}
        values |= config | input_hashes(config, data)
    if not data.classes:
        values.pop("text_hash", None)
    at_old = {name for name, setting in declared.items() if values[name] == setting.metadata.get("old", MISSING)}
    values |= {"dataset": data.name, "experiment": experiment_of(script)}
    shared = {*fields_of(Settings), *borrowable()} - {"epochs"}
    left_to_script = {name for name, value in values.items() if not value} - shared - moved
    return Wanted(values, moved, moved & at_old, left_to_script)


def is_same(name: str, stored: Any, value: Any) -> bool:
    if name in ("lm", "concept_lm"):
        return resolve_lm(stored) == resolve_lm(value)
    if isinstance(stored, dict) or name == "outliers":  # test sets, which a record has under their folders' names
        return {Path(path).name for path in value or []} <= {Path(path).name for path in stored}
    return stored == (list(value) if isinstance(value, tuple) else value)


def is_run_of(group: Group, wanted: Wanted) -> bool:
    """Whether all the group's settings are those that are wanted."""
    stored = group.settings
    if "trained_by" in stored or not set(group.changed) <= wanted.values.keys():
        return False
    for name, value in wanted.values.items():
        is_moved = name in wanted.moved
        was_moved = name in group.changed
        if name in stored:
            is_left_to_script = name in wanted.left_to_script and not was_moved
            if not (is_left_to_script or is_same(name, stored[name], value)):
                return False
        elif is_moved != was_moved and name not in wanted.at_old_value:
            return False
    return True
