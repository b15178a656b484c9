"""From flags and a script's recipe to the settings of a run, which nothing changes afterwards."""

from argparse import ArgumentParser, Namespace
from collections.abc import Container, Iterable
from dataclasses import fields
from inspect import get_annotations
from pathlib import Path
from typing import Any, TypeVar

from .cli import Parser
from .data import Dataset, Images
from .errors import UserError, note
from .files import digest
from .methods import REGISTRY, method_settings
from .model.backbones import own_size, pretrained_name, source_of, weights_key
from .settings import S, Section, Settings, add_settings
from .text.hub import local_hash

Recipe = dict[str, Any]
T = TypeVar("T")

# "Language Guided Representation Learning", appendix A. Scripts add what varies: image size, rates and lambda.
PAPER: Recipe = {"backbone": "resnet18", "pretrained": False, "augment": "crop-flip", "limit": 0, "epochs": 100}
PAPER |= {"batch_size": 128, "optimizer": "sgd", "momentum": 0.9, "nesterov": False, "weight_decay": 5e-4}
PAPER |= {"schedule": "cosine", "head_lr_scale": 1, "concept_lm": "bert-large", "lambda_s": 1.0}
SMALL: Recipe = {"backbone": "resnet18-quarter", "image_size": 32, "limit": 5000, "concept_lm": "minilm"}
DIGITS: Recipe = {"image_size": 16, "augment": "crop"}  # a mirrored digit is not that digit
# Fine-tuning under a recipe that was made for training from scratch.
PRETRAINED: Recipe = {"image_size": 224, "rates": {"baseline": 0.01, "exlg": 0.01, "imlg": 1e-4}, "head_lr_scale": 10}
SMALL_PRETRAINED: Recipe = {"backbone": "resnet18", "image_size": 96, "batch_size": 32, "limit": 2000}
FROZEN: Recipe = {"rates": {"baseline": 0.03, "exlg": 0.03, "imlg": 1e-3}, "head_lr_scale": 1, "augment": "none"}
ADAMW: Recipe = {"betas": (0.9, 0.98), "eps": 1e-6}  # the released code's

USUAL = "dataset", "preset", "data", "seed", "out"  # the flags that --help leads with
TRAINING_KEYS = (
    *("method", "preset", "seed", "backbone", "pretrained", "freeze", "image_size", "augment", "limit", "val_fraction"),
    *("epochs", "batch_size", "optimizer", "lr", "head_lr_scale", "momentum", "nesterov", "weight_decay", "schedule"),
)


def with_methods(kind: type[Settings]) -> Any:
    """A script's settings, joined by those of every method. Later methods come first, as they may extend earlier."""
    sections = [kind, *(method.settings for method in reversed(REGISTRY.values()))]
    return type(kind.__name__, tuple(section for section in dict.fromkeys(sections) if section is not Settings), {})


def add_flags(parser: ArgumentParser, kind: Any, without: Container[str] = ()) -> None:
    """The flags that this class itself declares, under its docstring."""
    group = parser.add_argument_group(kind.__doc__)
    for setting in fields(kind):
        if setting.metadata and setting.name in get_annotations(kind) and setting.name not in without:
            group.add_argument(f"--{setting.name.replace('_', '-')}", **setting.metadata["flag"])


def flag_parser(doc: str | None, kind: type[Settings], without: Iterable[str] = (), **options: Any) -> ArgumentParser:
    # No abbreviations: a flag added later would change what one means.
    parser = Parser(doc, allow_abbrev=False, **options)
    parser.add_argument("--method", choices=REGISTRY, default="baseline", help="default: baseline")
    add_settings(parser, *USUAL)
    for section in dict.fromkeys([*kind.__mro__, *with_methods(kind).__mro__]):
        if Section in section.__mro__[1:]:
            add_flags(parser, section, [*USUAL, *without])
    return parser


def replaced(flags: T, **changes: Any) -> T:
    return type(flags)(**vars(flags) | changes)


def resolve(flags: Namespace, paper: Recipe, small: Recipe, kind: type[S] = Namespace) -> S:  # type: ignore[assignment]
    """The settings, as a `kind`. Each step below overrides those before it, and a flag overrides them all.

    A recipe's `rates` has a learning rate for each of baseline, exlg and imlg, as the paper's tables do. AdamW always
    takes imlg's, so `--optimizer adamw` is the baseline under ImLG's optimiser. It also takes the recipe's `adamw`.
    """
    method, given = REGISTRY[flags.method], {key: value for key, value in vars(flags).items() if value is not None}
    if flags.freeze and (flags.pretrained is False or flags.augment not in (None, "none")):
        raise UserError("--freeze computes pretrained features once, so it cannot go with --no-pretrained or --augment")
    if method.needs_pretrained and flags.pretrained is False:
        raise UserError(f"--method {flags.method} is built on a pretrained backbone: leave out --no-pretrained")

    # The preset.
    preset = flags.preset or ("small" if flags.dataset == "digits" else "paper")
    recipe = PAPER | paper
    if preset == "small":
        recipe |= SMALL | (DIGITS if flags.dataset == "digits" else {}) | small
    # Pretrained weights. A backbone from the hub or a folder comes with them, and with its own image size.
    brought = bool(flags.backbone and source_of(flags.backbone)) and flags.pretrained is not False
    if (flags.pretrained or flags.freeze or brought or method.needs_pretrained) and not recipe["pretrained"]:
        if not (flags.pretrained or flags.freeze or brought):
            note(f"{flags.method} starts from ImageNet weights: compare it with --method baseline --pretrained")
        recipe |= PRETRAINED | (SMALL_PRETRAINED if preset == "small" else {}) | {"pretrained": True}
    if flags.freeze:
        recipe |= FROZEN | ({"image_size": 128} if preset == "small" else {})
    if brought:
        recipe["image_size"] = own_size(flags.backbone)
    backbone, pretrained = ((recipe | given)[key] for key in ("backbone", "pretrained"))
    # The method, and then the optimiser.
    recipe |= method.recipe(recipe | given)
    if backbone.startswith("vit") and not pretrained:
        recipe["optimizer"] = "adamw"
    if given.get("optimizer", recipe["optimizer"]) == "adamw":
        recipe |= {"lr": recipe["rates"]["imlg"]} | recipe.get("adamw", {})
    else:
        recipe["lr"] = recipe["rates"][method.rate]

    changed = sorted(key for key in recipe if given.get(key, recipe[key]) != recipe[key])
    values = vars(flags) | recipe | given | {"preset": preset, "changed": changed}
    values["backbone"] = pretrained_name(backbone) if pretrained else backbone
    if not issubclass(kind, Settings):
        return kind(**values)
    joined = with_methods(kind)
    return joined(**{setting.name: values[setting.name] for setting in fields(joined)})


def run_config(args: Settings, data: Dataset, train: list[Images], test: list[Images]) -> dict[str, Any]:
    """Everything that decides what a training run computes, and so its folder."""
    settings = {key: getattr(args, key) for key in TRAINING_KEYS} | method_settings(args, data)
    if args.optimizer == "adamw":
        settings["adamw"] = [*ADAMW["betas"], ADAMW["eps"]]
    for key in ("lm", "concept_lm"):
        if key in settings and Path(settings[key]).is_dir():
            settings[f"{key}_hash"] = local_hash(settings[key])
    if (key := weights_key(args.backbone)) != args.backbone:
        settings["backbone_hash"] = key
    unread = {setting.name for setting in fields(with_methods(Settings))} - settings.keys()  # by this method
    return {
        "dataset": data.name,
        **settings,
        "changed": [key for key in args.changed if key not in unread],
        "train_images": sum(map(len, train)),
        "test_images": sum(map(len, test)),
        "full_dataset": data.complete and not args.limit,
        "dataset_hash": digest(data.classes, data.train.fingerprint, data.test.fingerprint),
        "names_hash": digest(data.groups, list(data.domains)),
        "data_hash": digest(data.classes, [images.fingerprint for images in train + test]),
    }
