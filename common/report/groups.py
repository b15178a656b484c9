"""Finished runs, in groups. The runs of a group differ only in their seed."""

import glob
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

from ..hub.names import LMS
from ..records import UNFINISHED, Record, chance_warning, read_record, warnings_of
from ..system.errors import UserError, note
from ..system.files import digest

Config = dict[str, Any]  # settings by name, as a record stores them
Scores = dict[int, float]  # by seed

BY_SEED = ("seed", "data_hash", "model", "model_hash", "teacher_hash", "transfer_from", "transfer_hash")
MARK = "†"  # on a mean that holds a run with a warning
SHORT_NAMES = {hub_id: name for name, hub_id in LMS.items()}


class Group(NamedTuple):
    settings: Config  # the config, with `experiment`, the hashes of its inputs, and without BY_SEED
    changed: list[str]  # the settings that flags moved
    metrics: dict[int, dict[str, float]]  # by seed, then by a path such as "groups/blond men"
    folders: dict[int, Path]
    records: dict[int, Record]

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for metrics in self.metrics.values() for name in metrics))

    @property
    def diverged(self) -> list[int]:
        return [seed for seed, record in self.records.items() if "diverged" in record]

    @property
    def at_chance(self) -> list[int]:
        return [seed for seed, record in self.records.items() if chance_warning(record, self.folders[seed])]

    def only(self, seeds: Container[int]) -> "Group":
        parts: list[dict[int, Any]] = [self.metrics, self.folders, self.records]
        kept = [{seed: value for seed, value in part.items() if seed in seeds} for part in parts]
        return Group(self.settings, self.changed, *kept)

    def scores(self, metric: str) -> Scores:
        """A run that diverged has the accuracy of a guess, whatever the metric."""
        scores = {seed: values[metric] for seed, values in self.metrics.items() if metric in values}
        if scores or len(self.diverged) == len(self.records):
            scores |= {seed: self.metrics[seed]["accuracy"] for seed in self.diverged}
        return dict(sorted(scores.items()))

    def warnings(self, seeds: Iterable[int]) -> list[str]:
        return [text for seed in seeds for text in warnings_of(self.records[seed], self.folders[seed])]

    def env(self, name: str) -> set[Any]:
        """The values that the runs have for this entry of `env`."""
        return {str(record["env"][name]) for record in self.records.values() if record["env"].get(name)}


def flattened(value: Any, *path: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flattened(inner, *path, str(key))
    elif isinstance(value, int | float) and abs(value) < 1e15:
        yield "/".join(path), float(value)
    else:
        raise ValueError(f"its metric {'/'.join(path)} is {value!r}")


def metrics_of(record: Record) -> dict[str, float]:
    if "diverged" in record:
        return dict(flattened({"accuracy": record["env"].get("guess")}))
    if "unfinished" in record or record["config"].get("test_images") == 0:  # `fit` can work without images
        return {}
    metrics = dict(flattened({"accuracy": None} | record["metrics"]))
    if "accuracy" not in metrics:
        raise ValueError("its metric accuracy is not one number")
    return metrics


def group_of(record: Record, path: Path) -> Group:
    """The group of this run alone."""
    config = {"preset": "unknown"} | record["config"]
    try:
        for key, kind in {"dataset": str, "method": str, "seed": int}.items():
            if not isinstance(config.get(key), kind):
                raise ValueError(f"its setting {key} is {config.get(key)!r}")
        metrics = metrics_of(record)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error})") from None

    settings = {key: value for key, value in (config | record["inputs"]).items() if key not in BY_SEED}
    settings.pop("names_hash", None)  # the first release has none
    settings |= {key: SHORT_NAMES.get(str(config[key]), config[key]) for key in ("lm", "concept_lm") if key in config}
    settings["experiment"] = record["experiment"]
    if isinstance(config.get("tasks"), list):
        settings["tasks"] = len(config["tasks"])
    if record["env"].get("trained_by", "iid") != "iid":
        settings["trained_by"] = record["env"]["trained_by"]
    if "label_ratio" in config and not any(map(config.get, ("label_ratio", "labels_per_class", "source"))):
        settings["data_hash"] = config.get("data_hash")  # a file chose the labelled images, and not the seed
    seed = config["seed"]
    return Group(settings, list(map(str, record["changed"])), {seed: metrics}, {seed: path.parent}, {seed: record})


def read_runs(folder: Path, since: float, file: str) -> Iterator[Group]:
    """Every record of this `file` name under `folder`. A bad one is named and skipped."""
    for name in sorted(glob.glob(f"**/{file}", root_dir=folder, recursive=True)):
        try:
            if (folder / name).stat().st_mtime >= since:
                yield group_of(read_record(folder / name), folder / name)
        except (UserError, OSError) as error:
            note(f"skipped: {error}")


def add_images_hash(runs: list[Group]) -> None:
    """Add to each run's settings a hash of its dataset and test images, which no seed may change.

    A record of format 1 has only a hash of the images that it selected. If a newer record selected the same
    images, it gets that one's hash.
    """
    selections = [digest(run.settings, sorted(run.env("dataset_hash"))) for run in runs]
    marks = [run.env("scored_hash") and digest(*run.env("as_read"), *run.env("scored_hash")) for run in runs]
    known = {selection: mark for selection, mark in zip(selections, marks) if mark}
    for run, selection, mark in zip(runs, selections, marks):
        run.settings["images_hash"] = mark or known.get(selection) or min(run.env("dataset_hash"), default=None)


def last_written(folder: Path) -> float:
    return max(path.stat().st_mtime for path in (folder / "result.json", folder / UNFINISHED) if path.exists())


def read_groups(*folders: Path, since: float = 0, unfinished: bool = False) -> list[Group]:
    """The runs under these folders that ended after the time `since`. A seed counts once."""
    files = ["result.json", UNFINISHED] if unfinished else ["result.json"]
    runs = [run for folder in folders for file in files for run in read_runs(folder, since, file)]
    add_images_hash(runs)
    groups: dict[str, Group] = {}
    for run in runs:
        group = groups.setdefault(digest(run.settings), run)
        (seed,) = run.folders
        if group is not run and seed in group.folders:
            twins = group.folders[seed], run.folders[seed]
            older, newer = sorted(twins, key=last_written)
            note(f"skipped: {older} has the settings and seed of the newer {newer}")
            if newer == group.folders[seed]:
                continue
        group.metrics.update(run.metrics)
        group.folders.update(run.folders)
        group.records.update(run.records)
    return list(groups.values())


def source_remark(groups: Iterable[Group]) -> list[str]:
    """A line for a table whose runs were not all made by the same code."""
    sources = {source for group in groups for source in group.env("source_hash")}
    return [f"These runs were made by {len(sources)} versions of the source."] if len(sources) > 1 else []


def described(settings: Config, keys: list[str]) -> list[str]:
    """Such as ["epochs 3", "lm_rand"]."""
    return [key if settings.get(key, True) is True else f"{key} {shown(settings[key])}" for key in dict.fromkeys(keys)]


def shown(value: Any) -> str:
    if value is None:
        return "not given"
    if isinstance(value, dict | list):
        return " ".join(map(shown, value))
    return f"{value:.4g}" if isinstance(value, float) and len(str(value)) > 8 else str(value)


def told_apart(groups: list[Group], labels: list[list[str]]) -> list[str]:
    """Each group's label, with as many more settings as it takes to make it unlike the others."""
    texts = []
    for group, label in zip(groups, labels):
        peers = [peer.settings for peer, other in zip(groups, labels) if other == label]
        keys = dict.fromkeys(key for peer in peers for key in peer)
        extra = []
        for key in sorted(keys, key=lambda key: key.endswith(("_hash", "_images"))):  # those follow from the others
            alike = [peer for peer in peers if peer.get(key) == group.settings.get(key)]
            if len(alike) < len(peers) and key in group.settings:
                extra.append(key)
            peers = alike
        texts.append(", ".join(label + described(group.settings, extra)))
    return texts


def mean_and_sd(scores: Scores) -> tuple[float, float | None]:
    """The sample standard deviation needs two seeds."""
    return mean(scores.values()), stdev(scores.values()) if len(scores) > 1 else None


def spread(scores: Scores, digits: int = 2) -> str:
    return " ± ".join(f"{value:.{digits}f}" for value in mean_and_sd(scores) if value is not None)
