"""What tells one run from another.

There is one rule: a run's key holds every setting that it reads, and a hash of its images. `setting`, in settings.py,
is how a declaration opts out.
"""

from collections.abc import Iterable
from dataclasses import MISSING, Field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..data import Dataset, Images
from ..data.resizing import SQUASH
from ..flags.parser import flag_name
from ..hub.files import local_hash
from ..methods import REGISTRY, borrowable, borrowed_settings, own_flags
from ..model.backbones import frozen_resizing, weights_key
from ..settings import S, Settings, fields_of, replaced
from ..system.errors import UserError, note
from ..system.files import digest, file_hash, slug

CONTROLS = ("text_control", "lm_rand")
MODELS = ("lm", "concept_lm", "backbone")


class Key(NamedTuple):
    """What a record says of its run, but for the outcome."""

    config: dict[str, Any]  # its hash ends the folder's name
    changed: list[str]  # the settings that flags moved
    inputs: dict[str, Any]  # hashes of files that can change under one name: a run made from other ones is not reused
    env: dict[str, Any]


def keyed_values(args: Settings, declared: dict[str, Field]) -> dict[str, Any]:
    """These settings, less those that opt out, and those at the value that means the old behaviour."""
    values = {}
    for name, setting in declared.items():
        value = getattr(args, name)
        if setting.metadata.get("keyed", True) and value != setting.metadata.get("old", MISSING):
            values[name] = str(value) if isinstance(value, Path) else value
    return values


def settings_config(args: Settings, data: Dataset) -> dict[str, Any]:
    """The settings of the script, and those that its method reads."""
    of_methods = borrowable()
    of_script = {name: setting for name, setting in fields_of(type(args)).items() if name not in of_methods}
    added_to_parser = {name: value for name, value in args.other_flags.items() if name not in of_methods}
    config = keyed_values(args, of_script) | added_to_parser | {"dataset": data.name}
    if args.freeze and frozen_resizing(args.backbone) != SQUASH:
        config["resizing"] = list(frozen_resizing(args.backbone))

    method = REGISTRY[args.method](args, data)
    config |= keyed_values(args, own_flags(type(method))) | borrowed_settings(method) | method.recorded()
    return {name: str(value) if isinstance(value, Path) else value for name, value in config.items()}


def say_unread(args: Settings, names: Iterable[str], reader: str = "") -> None:
    """Warn of those of these flags that were given. A control is refused: the run would look like a test of it."""
    given = [name for name in dict.fromkeys(names) if name in args.usual]
    reader = reader or f"this {args.method} run"
    for name in given:
        if name in CONTROLS:
            raise UserError(f"{flag_name(name)} is a control, and {reader} does not read it: leave it out")
    if given:
        note(f"{reader} does not read {', '.join(map(flag_name, given))}")


def without_flags(args: S, unread: list[str]) -> S:
    """The settings as if these flags had not been given."""
    say_unread(args, unread)
    undone = {name: value for name, value in args.usual.items() if name in unread}
    return replaced(args, **undone, usual={name: value for name, value in args.usual.items() if name not in undone})


def changed_settings(args: Settings) -> list[str]:
    """The settings that flags moved and that affect the result, except the four in every folder's name."""
    shared = fields_of(Settings)
    unkeyed = [name for name, setting in shared.items() if not setting.metadata.get("keyed", True)]
    left_out = ["dataset", "method", "preset", "seed", *unkeyed]
    return sorted(name for name in args.usual if name not in left_out)


def refuse_weightless_control(config: dict[str, Any]) -> None:
    """Refuse a control if every loss that reads the text has the weight 0. Those are all lambdas but `lambda_x`."""
    weights = {name: value for name, value in config.items() if name.startswith("lambda_") and name != "lambda_x"}
    controls = [name for name in CONTROLS if config.get(name)]
    if controls and set(weights.values()) == {0}:
        raise UserError(f"{flag_name(controls[0])} changes nothing at {flag_name(min(weights))} 0: leave one out")


def training_key(
    args: S, data: Dataset, train: list[Images], test: list[Images], found: dict[str, Any], unread: list[str]
) -> tuple[S, Key]:
    """The settings that the run will see, and its key. `open_training_run` explains the arguments."""
    config = settings_config(args, data)
    own = own_flags(REGISTRY[args.method])
    unread = unread + [name for name in borrowable() if name not in config and name not in own]
    args = without_flags(args, unread)

    config = {name: value for name, value in config.items() if name not in unread}
    refuse_weightless_control(config)
    config |= images_config(data, train, test) | {"full_dataset": data.complete and not args.limit} | found
    inputs = input_hashes(config, data) | file_hashes(args)
    return args, Key(config, changed_settings(args), inputs, data_env(data, test))


def closed_form_key(settings: dict[str, Any], changed: list[str], data: Dataset, train: list[Images]) -> Key:
    """The key of a run of `fit`. It holds the images' units, since `fit` weighs its examples by them."""
    config = {"dataset": data.name, **images_config(data, train, [data.test]), **settings, "full_dataset": False}
    units = [images.units.tolist() for images in [*train, data.test] if images.units is not None]
    if units:
        config["units_hash"] = digest(units)
    return Key(config, changed, input_hashes(config, data), data_env(data, [data.test]))


def images_config(data: Dataset, train: list[Images], test: list[Images]) -> dict[str, Any]:
    """The part of a key that says which images the run learns from, and which it is scored on."""
    return {
        "train_images": sum(map(len, train)),
        "test_images": sum(map(len, test)),
        "data_hash": digest(data.classes, [images.fingerprint for images in train + test]),
    }


def data_env(data: Dataset, test: list[Images]) -> dict[str, Any]:
    """What a report needs to know of the images. `guess` is the accuracy of always naming the largest class."""
    shares = [images.labels.bincount(minlength=len(data.classes)) / len(images) for images in test if len(images)]
    return {
        "data_source": data.source,
        "classes": len(data.classes),
        "guess": round(100 * torch.stack(shares).double().mean(0).max().item(), 4) if shares else None,
        "as_read": data.as_read,
        "dataset_hash": digest(data.classes, data.train.fingerprint, data.test.fingerprint),
        "scored_hash": digest([images.fingerprint for images in test]),
    }


def input_hashes(config: dict[str, Any], data: Dataset) -> dict[str, str]:
    """Hashes of the names of the dataset's groups and domains, and of each model that is a folder."""
    hashes = {"names_hash": digest(data.groups, list(data.domains))}
    for name in ("lm", "concept_lm"):
        if name in config and Path(config[name]).is_dir():
            hashes[f"{name}_hash"] = local_hash(config[name])
    weights = weights_key(config["backbone"])
    if weights != config["backbone"]:
        hashes["backbone_hash"] = weights
    return hashes


def file_hashes(args: Settings) -> dict[str, str]:
    """A hash of each file that a flag of the script or of the method names."""
    values = {name: getattr(args, name) for name in args.usual if name not in fields_of(Settings)}
    files = {name: value for name, value in values.items() if isinstance(value, Path) and value.is_file()}
    return {f"{name}_hash": file_hash(file) for name, file in files.items()}


def experiment_of(script: str) -> str:
    """`iid` for exp_iid.py."""
    return slug(Path(script).stem.removeprefix("exp_"))


def folder_name(config: dict[str, Any], tags: list[Any]) -> str:
    """Such as celeba-exlg-shuffled-small-seed0-1f0c9a2e."""
    words = [config["dataset"], config["method"], config.get("text_control"), *tags, config["preset"]]
    readable = "-".join(slug(word) for word in words if word)
    return f"{readable}-seed{config['seed']}-{digest(config)[:8]}"


def require_unchanged(then: dict[str, Any], now: dict[str, Any], folder: Path) -> None:
    """`then` and `now` are a key's `inputs`."""
    described = {"names": "the names of the dataset's groups or domains", "adain": "AdaIN's weights under --data"}
    for key, value in then.items():
        if value != now.get(key):
            name = key.removesuffix("_hash")
            what = described.get(name, f"the {flag_name(name)} {'folder' if name in MODELS else 'file'}")
            raise UserError(f"{what} changed after {folder} was made: --overwrite runs it again, or give another --out")
