"""From flags and a script's recipe to the settings of a run."""

from argparse import Namespace
from typing import Any

from .backbones import pretrained_name
from .data import Dataset, Images
from .errors import UserError, note
from .files import digest
from .methods import METHODS, method_settings

Recipe = dict[str, Any]

# "Language Guided Representation Learning", appendix A. Scripts add what varies: image size, rates and lambda.
PAPER: Recipe = {
    "backbone": "resnet18",
    "pretrained": False,
    "epochs": 100,
    "batch_size": 128,
    "momentum": 0.9,
    "nesterov": False,
    "weight_decay": 5e-4,
    "schedule": "cosine",
    "head_lr_scale": 1,
    "augment": "crop-flip",
    "limit": 0,
    "concept_lm": "bert-large",
    "lambda_s": 1.0,
}
SMALL: Recipe = {"backbone": "resnet18-quarter", "image_size": 32, "limit": 5000, "concept_lm": "minilm"}
DIGITS: Recipe = {"image_size": 16, "augment": "crop"}  # a mirrored digit is not that digit
# Fine-tuning under a recipe that was made for training from scratch.
PRETRAINED: Recipe = {"image_size": 224, "rates": {"baseline": 0.01, "exlg": 0.01, "imlg": 1e-4}, "head_lr_scale": 10}
SMALL_PRETRAINED: Recipe = {"backbone": "resnet18", "image_size": 96, "batch_size": 32, "limit": 2000}
FROZEN: Recipe = {"rates": {"baseline": 0.03, "exlg": 0.03, "imlg": 1e-3}, "head_lr_scale": 1, "augment": "none"}
ADAMW: Recipe = {"betas": (0.9, 0.98), "eps": 1e-6}  # the released code's

TRAINING_KEYS = (
    *("method", "preset", "seed", "backbone", "pretrained", "freeze", "image_size", "augment", "limit", "val_fraction"),
    *("epochs", "batch_size", "optimizer", "lr", "head_lr_scale", "momentum", "nesterov", "weight_decay", "schedule"),
)


def replaced(flags: Namespace, **changes: Any) -> Namespace:
    return Namespace(**vars(flags) | changes)


def resolve(flags: Namespace, paper: Recipe, small: Recipe) -> Namespace:
    """A copy of `flags` with every unset value filled in: from `small` under that preset, else from `paper`.

    A recipe's `rates` has a learning rate for each of baseline, exlg and imlg, as the paper's tables do. AdamW always
    takes imlg's, so `--optimizer adamw` is the baseline under ImLG's optimiser.
    """
    parts = METHODS[flags.method]
    preset = flags.preset or ("small" if flags.dataset == "digits" else "paper")
    recipe = PAPER | paper | {"preset": preset}
    if preset == "small":
        recipe |= SMALL | (DIGITS if flags.dataset == "digits" else {}) | small

    if flags.freeze and (flags.pretrained is False or flags.augment not in (None, "none")):
        raise UserError("--freeze computes pretrained features once, so it cannot go with --no-pretrained or --augment")
    if "bridge" in parts and flags.pretrained is False:
        raise UserError("--method bridge is built from a pretrained backbone's classifier: leave out --no-pretrained")
    if "bridge" in parts and not (flags.pretrained or flags.freeze or recipe["pretrained"]):
        note("bridge starts from ImageNet weights: compare it with --method baseline --pretrained")
    if (flags.pretrained or flags.freeze or "bridge" in parts) and not recipe["pretrained"]:
        recipe |= PRETRAINED | (SMALL_PRETRAINED if preset == "small" else {}) | {"pretrained": True}
    if flags.freeze:
        recipe |= FROZEN | ({"image_size": 128} if preset == "small" else {})

    args = Namespace(**(vars(flags) | recipe | {key: value for key, value in vars(flags).items() if value is not None}))
    if args.pretrained:
        args.backbone = pretrained_name(args.backbone)
    fresh_vit = args.backbone.startswith("vit") and not args.pretrained
    recipe["optimizer"] = "adamw" if "block" in parts or fresh_vit else "sgd"
    args.optimizer = flags.optimizer or recipe["optimizer"]
    recipe["lr"] = args.rates["imlg" if args.optimizer == "adamw" else "exlg" if "alignment" in parts else "baseline"]
    args.lr = flags.lr or recipe["lr"]
    if args.alignment == "cosine" and flags.lambda_align is None:
        args.lambda_align *= 4 / args.batch_size  # that loss is about N mean(cos^2) times larger
    args.changed = sorted(key for key in recipe if key != "preset" and vars(flags).get(key) not in (None, recipe[key]))
    return args


def run_config(args: Namespace, data: Dataset, train: list[Images], test: list[Images]) -> dict[str, Any]:
    """Everything that decides what a training run computes, and so its folder. `changed` names the flags that
    departed from the preset."""
    settings = {key: getattr(args, key) for key in TRAINING_KEYS} | method_settings(args, data)
    if args.optimizer == "adamw":
        settings["adamw"] = [*ADAMW["betas"], ADAMW["eps"]]
    return {
        "dataset": data.name,
        **settings,
        "changed": [key for key in args.changed if key in settings or key == "steps"],
        "train_images": sum(map(len, train)),
        "test_images": sum(map(len, test)),
        "full_dataset": data.complete and not args.limit,
        "dataset_hash": digest(data.classes, data.train.fingerprint, data.test.fingerprint),
        "data_hash": digest(data.classes, [images.fingerprint for images in train + test]),
    }
