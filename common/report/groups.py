"""Finished runs, in groups that differ by seed alone. Nothing outside a group is a repeat of it."""

import glob
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

from ..errors import UserError, note
from ..files import digest
from ..lms import LMS
from ..records import Record, read_record
from .chance import chance_warning

Settings = dict[str, Any]
Scores = dict[int, float]  # by seed

BY_SEED = ("seed", "data_hash", "model", "model_hash", "teacher_hash", "transfer_from", "transfer_hash")
CHANCE_MARK = "†"  # on a mean that holds a run at chance level
SHORT_NAMES = {hub_id: name for name, hub_id in LMS.items()}


class Group(NamedTuple):
    settings: Settings  # the config, with `experiment` and without BY_SEED
    changed: list[str]  # the settings that flags moved from the preset
    metrics: dict[int, dict[str, float]]  # by seed, then by a path such as "groups/blond men"
    folders: dict[int, Path]
    envs: dict[int, dict[str, Any]]
    at_chance: dict[int, str]  # a warning for each seed that did no better than guessing

    def scores(self, metric: str) -> Scores:
        return {seed: values[metric] for seed, values in self.metrics.items() if metric in values}


def flattened(value: Any, *path: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flattened(inner, *path, str(key))
    elif isinstance(value, int | float) and abs(value) < 1e15:
        yield "/".join(path), float(value)
    else:
        raise ValueError(f"its metric {'/'.join(path)} is {value!r}")


def group_of(record: Record, path: Path) -> Group:
    """The group of this run alone."""
    config = {"changed": [], "preset": "unknown", "tasks": []} | record["config"]
    try:
        for key, kind in {"dataset": str, "method": str, "seed": int, "changed": list, "tasks": list}.items():
            if not isinstance(config.get(key), kind):
                raise ValueError(f"its setting {key} is {config.get(key)!r}")
        untested = config.get("test_images") == 0  # `fit` can work without images
        metrics = {} if untested else dict(flattened({"accuracy": None} | record["metrics"]))
        if "accuracy" not in metrics and not untested:
            raise ValueError("its metric accuracy is not one number")
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error})") from None
    settings = {key: value for key, value in config.items() if key not in (*BY_SEED, "changed", "names_hash")}
    settings |= {key: SHORT_NAMES.get(str(config[key]), config[key]) for key in ("lm", "concept_lm") if key in config}
    settings |= {"experiment": record["experiment"], "tasks": len(config["tasks"])}
    if "label_ratio" in config and not (config["label_ratio"] or config.get("labels_per_class")):
        settings["data_hash"] = config.get("data_hash")  # a file chose the labelled images, and not the seed
    seed, changed = config["seed"], list(map(str, config["changed"]))
    warning = metrics and chance_warning(record, path.parent)
    at_chance = {seed: warning} if warning else {}
    return Group(settings, changed, {seed: metrics}, {seed: path.parent}, {seed: record["env"]}, at_chance)


def read_groups(folder: Path) -> list[Group]:
    """Every result.json under `folder`. A bad one is named and skipped, and a seed counts once."""
    groups: dict[str, Group] = {}
    for name in sorted(glob.glob("**/result.json", root_dir=folder, recursive=True)):
        try:
            run = group_of(read_record(folder / name), folder / name)
        except (UserError, OSError) as error:
            note(f"skipped: {error}")
            continue
        group, (seed,) = groups.setdefault(digest(run.settings), run), run.folders
        if group is not run and seed in group.folders:
            twins = group.folders[seed], run.folders[seed]
            older, newer = sorted(twins, key=lambda twin: (twin / "result.json").stat().st_mtime)
            note(f"skipped: {older} has the settings and seed of the newer {newer}")
            if newer == group.folders[seed]:
                continue
            group.at_chance.pop(seed, None)
        group.metrics.update(run.metrics)
        group.folders.update(run.folders)
        group.envs.update(run.envs)
        group.at_chance.update(run.at_chance)
    return list(groups.values())


def described(settings: Settings, keys: list[str]) -> list[str]:
    """Such as ["epochs 3", "lm_rand"]."""
    return [key if settings.get(key) is True else f"{key} {settings.get(key)}" for key in dict.fromkeys(keys)]


def told_apart(groups: list[Group], labels: list[list[str]]) -> list[str]:
    """Each group's label, with as many more settings as it takes to make it unlike the others."""
    texts = []
    for group, label in zip(groups, labels):
        peers = [peer.settings for peer, other in zip(groups, labels) if other == label]
        keys = dict.fromkeys(key for peer in peers for key in peer)
        extra = []
        for key in sorted(keys, key=lambda key: key.endswith(("_hash", "_images"))):  # those follow from the others
            alike = [peer for peer in peers if peer.get(key) == group.settings.get(key)]
            if len(alike) < len(peers):
                extra.append(key)
            peers = alike
        texts.append(", ".join(label + described(group.settings, extra)))
    return texts


def mean_and_sd(scores: Scores) -> tuple[float, float | None]:
    """The sample standard deviation needs two seeds."""
    return mean(scores.values()), stdev(scores.values()) if len(scores) > 1 else None


def spread(scores: Scores) -> str:
    return " ± ".join(f"{value:.2f}" for value in mean_and_sd(scores) if value is not None)
