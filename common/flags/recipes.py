"""From a script's recipe and the flags to the settings of a run, which nothing changes afterwards.

The settings are laid down in layers, and each overrides those before it:
the paper's recipe, the small preset, what a pretrained backbone needs, the method, the optimiser, the flags.
"""

from argparse import Namespace
from typing import Any, NamedTuple

from ..methods import REGISTRY, method_flags
from ..model.backbones import WEIGHTS, own_size, pretrained_name, source_of
from ..records import read_record
from ..settings import S, Settings, Testing, default_of, fields_of
from ..system.errors import UserError, note, printable

Recipe = dict[str, Any]

# AdamW's other settings, from the authors' released code.
ADAMW: Recipe = {
    "betas": (0.9, 0.98),
    "adamw_eps": 1e-6,
}

# The project's own choices, for a pretrained backbone under a recipe that was made for training from scratch.
PRETRAINED: Recipe = {
    "pretrained": True,
    "image_size": 224,
    "rates": {"baseline": 0.01, "exlg": 0.01, "imlg": 1e-4},
    "head_lr_scale": 10,
}
SMALL_PRETRAINED: Recipe = {
    "backbone": "resnet18",
    "image_size": 96,
    "batch_size": 32,
    "limit": 2000,
}
FROZEN: Recipe = {
    "augment": "none",
    "rates": {"baseline": 0.03, "exlg": 0.03, "imlg": 1e-3},
    "head_lr_scale": 1,
}
SMALL_FROZEN: Recipe = {
    "image_size": 128,
}


class Choice(NamedTuple):
    value: Any
    source: str  # the layer that it came from


Choices = dict[str, Choice]


def override(choices: Choices, recipe: Recipe, source: str) -> None:
    for name, value in recipe.items():
        choices[name] = Choice(value, source)


def values_of(choices: Choices) -> Recipe:
    return {name: choice.value for name, choice in choices.items()}


def given(flags: Namespace) -> Recipe:
    """The flags that have a value. One that is left out, and has no default of its own, is None."""
    return {name: value for name, value in vars(flags).items() if value is not None}


def preset_of(flags: Namespace) -> str:
    return flags.preset or ("small" if flags.dataset == "digits" else "paper")


def refuse_conflicts(flags: Namespace) -> None:
    if flags.freeze and (flags.pretrained is False or flags.augment not in (None, "none")):
        raise UserError("--freeze computes pretrained features once, so it cannot go with --no-pretrained or --augment")
    if REGISTRY[flags.method].needs_pretrained and flags.pretrained is False:
        raise UserError(f"--method {flags.method} is built on a pretrained backbone: leave out --no-pretrained")


def adapt_to_backbone(choices: Choices, flags: Namespace) -> None:
    """What pretrained weights change. A backbone from the hub or a folder comes with them, and with its image size."""
    is_small = preset_of(flags) == "small"
    brings_weights = bool(flags.backbone and source_of(flags.backbone)) and flags.pretrained is not False
    asked_for = flags.pretrained or flags.freeze or brings_weights
    needed = REGISTRY[flags.method].needs_pretrained

    if (asked_for or needed) and not choices["pretrained"].value:
        if not asked_for:
            note(f"{flags.method} starts from ImageNet weights: compare it with --method baseline --pretrained")
        override(choices, PRETRAINED, "preset, when pretrained")
        if is_small:
            override(choices, SMALL_PRETRAINED, "preset, when pretrained")
    if flags.freeze:
        override(choices, FROZEN, "preset, when frozen")
        if is_small:
            override(choices, SMALL_FROZEN, "preset, when frozen")
    if brings_weights:
        override(choices, {"image_size": own_size(flags.backbone)}, "backbone")


def choose_rate(choices: Choices, flags: Namespace) -> None:
    """A recipe's `rates` has a learning rate for each of baseline, exlg and imlg, as the paper's tables do.

    AdamW always takes imlg's, so `--optimizer adamw` is the baseline under ImLG's optimiser. It also takes whatever
    the recipe has under `with_adamw`.
    """
    so_far = values_of(choices) | given(flags)
    if so_far["backbone"].startswith("vit") and not so_far["pretrained"]:
        override(choices, {"optimizer": "adamw"}, "paper, for a ViT")

    is_adamw = (flags.optimizer or choices["optimizer"].value) == "adamw"
    row = "imlg" if is_adamw else REGISTRY[flags.method].rate
    rates = choices["rates"]
    override(choices, {"lr": rates.value[row]}, rates.source)
    if is_adamw and "with_adamw" in choices:
        override(choices, choices["with_adamw"].value, choices["with_adamw"].source)


def usual_choices(flags: Namespace, kind: type[Settings], paper: Recipe, small: Recipe) -> Choices:
    """What each setting is unless its own flag is given."""
    choices: Choices = {}
    override(choices, {name: default_of(declared) for name, declared in method_flags().items()}, "method")
    override(choices, {name: default_of(declared) for name, declared in fields_of(kind).items()}, "default")
    override(choices, {"method": "baseline", "preset": preset_of(flags)}, "default")
    if issubclass(kind, Testing) and flags.model and (flags.model / "result.json").exists():
        override(choices, {"seed": read_record(flags.model / "result.json")["config"]["seed"]}, "model")
    override(choices, ADAMW | paper, "paper")
    if preset_of(flags) == "small":
        override(choices, small, "preset")
    adapt_to_backbone(choices, flags)
    override(choices, REGISTRY[flags.method].recipe(values_of(choices) | given(flags)), "method")
    choose_rate(choices, flags)
    return choices


class ShowSettings(SystemExit):
    """Ends a script that was given --show-settings. `langguide verify` catches it, and so learns the settings."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings


def print_settings(args: Settings, choices: Choices) -> None:
    """A line for each setting of the script and of the chosen method."""
    for name in fields_of(type(args)) | fields_of(REGISTRY[args.method].settings):
        if name not in ("usual", "other_flags"):
            source = "flag" if name in args.usual else choices[name].source
            print(printable(f"{name:<18} {getattr(args, name)!s:<24} {source}"))


def settings_from(flags: Namespace, kind: type[S], *, paper: Recipe, small: Recipe) -> S:
    """The settings of a run. `small` is what --preset small changes in `paper`. --show-settings ends the program."""
    refuse_conflicts(flags)
    choices = usual_choices(flags, kind, paper, small)
    usual = values_of(choices)
    values = vars(flags) | usual | given(flags)
    if values["pretrained"]:
        values["backbone"] = pretrained_name(values["backbone"])
        usual["backbone"] = WEIGHTS.get(usual["backbone"], usual["backbone"])

    names = [name for name in vars(flags) | method_flags() if name != "show_settings"]
    values["usual"] = {name: usual.get(name) for name in names if values[name] != usual.get(name)}
    values["other_flags"] = {name: values[name] for name in names if name not in fields_of(kind)}
    args = kind(**{name: values[name] for name in fields_of(kind)})
    if getattr(flags, "show_settings", False):
        print_settings(args, choices)
        raise ShowSettings(args)
    return args
