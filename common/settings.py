"""The settings that every experiment has, and their flags. Each class is a section of --help."""

import argparse
import math
from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, dataclass_transform

from .data import NAMES
from .data.augment import AUGMENTATIONS
from .data.own.columns import role_and_column
from .hub.names import LMS
from .losses import BACKENDS
from .model.backbones import MOST_PIXELS
from .model.parts import PIXELS
from .system.devices import PRECISIONS
from .text.controls import CONTROLS


def number(kind: type, wanted: str, valid: Callable[[float], bool]) -> Callable[[str], float]:
    """An argparse `type` for an int or a float that must be `valid`. `wanted` says so in words."""
    largest = 1 << 62 if kind is int else math.inf

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if abs(value) < largest and valid(value):  # false for NaN
            return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


def whole(least: int, most: int) -> Callable[[str], float]:
    return number(int, f"a whole number from {least} to {most:,}", lambda value: least <= value <= most)


count = number(int, "a whole number, 0 or more", lambda value: value >= 0)
positive_int = number(int, "a whole number, 1 or more", lambda value: value >= 1)
positive = number(float, "a number above 0", lambda value: value > 0)
non_negative = number(float, "a number, 0 or more", lambda value: value >= 0)
unit = number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
share = number(float, "a fraction above 0 and at most 1, such as 0.1", lambda value: 0 < value <= 1)
part = number(float, "a fraction above 0 and below 1, such as 0.1", lambda value: 0 < value < 1)
on_or_off = argparse.BooleanOptionalAction


def setting(*, keyed: bool = True, old: Any = MISSING, **more: Any) -> Any:
    """A setting. It is in its run's key, as is one that is declared by its name and type alone.

    `keyed=False` is for one that cannot change a result, or that only chooses images, which the key hashes.
    A setting that is added later may give as `old` the value that means what runs did before it. At that value it
    stays out of the key, so stored runs are still found.
    """
    return field(metadata={"keyed": keyed, "old": old, **more})


def flag(*, keyed: bool = True, old: Any = MISSING, **options: Any) -> Any:
    """A `setting` with a flag of its name, and `add_argument`'s options. With no default, a recipe gives its value."""
    return setting(keyed=keyed, old=old, flag=options)


def unkeyed(**options: Any) -> Any:
    return flag(keyed=False, **options)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Section:
    """Every subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class Running(Section):
    """run"""

    preset: str = flag(choices=["paper", "small"], help="the published recipe (default), or minutes on two cores")
    seed: int = flag(type=count, default=0)
    out: Path = unkeyed(type=Path, default=Path("runs"), metavar="DIR", help="holds a folder a run (default: runs)")
    overwrite: bool = unkeyed(action="store_true", help="start again, even if this run is finished")
    prepare: bool = unkeyed(action="store_true", help="only fetch and cache what the run needs")
    device: str | None = unkeyed(help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    precision: str = unkeyed(choices=PRECISIONS, default="auto", help="of training (default: 16 bits where native)")
    loss_backend: str = unkeyed(choices=BACKENDS, default="auto", help="how the text losses are computed")
    cuda_graph: bool = unkeyed(action="store_true", help="on a GPU, replay each step as one CUDA graph")
    compile: bool = unkeyed(action="store_true", help="train with torch.compile, and --cuda-graph")
    keep_model: bool = unkeyed(action=on_or_off, default=True, help="in the run's folder")
    tensorboard: bool = unkeyed(action="store_true", help="also log to TensorBoard, in the run's folder")


class Data(Section):
    """data"""

    dataset: str = flag(default="digits", metavar="NAME_OR_FOLDER", help=f"{', '.join(NAMES)}, a folder or a table")
    data: Path = unkeyed(type=Path, default=Path("data"), metavar="DIR", help="holds named datasets (default: data)")
    columns: list[tuple[str, str]] | None = unkeyed(
        type=role_and_column,
        nargs="+",
        action="extend",
        metavar="ROLE=COLUMN",
        help="a label file's columns for path, label, split, group, domain and unit, where their names do not say",
    )
    images: Path | None = unkeyed(type=Path, metavar="DIR", help="holds a label file's images, at any depth")
    class_names: Path | None = unkeyed(
        type=Path, metavar="FILE", help="the name of each label: JSON, CSV, or a name a line"
    )
    val_fraction: float | None = flag(type=part, metavar="F", help="hold out this share of training data, and score it")
    limit: int = flag(type=count, metavar="N", help="use at most N training and N test images; 0 means all")
    keep_classes: int | None = flag(type=whole(2, 100_000), old=None, metavar="N", help="use a fixed N of the classes")
    skip_unreadable: bool = unkeyed(action="store_true", help="leave out images that cannot be decoded")
    image_size: int = flag(type=whole(8, MOST_PIXELS), metavar="PIXELS")
    augment: str = flag(choices=AUGMENTATIONS)
    pixels: str | None = flag(choices=PIXELS, old=None, help="what the model sees, in place of the colours")


class Training(Section):
    """training (a flag that is left out takes the preset's value)"""

    backbone: str = flag(
        help="resnet18, resnet50, resnet18-quarter, vit-tiny, vit-small, a timm name, hub id or folder"
    )
    pretrained: bool = flag(action=on_or_off, help="start from the backbone's published weights")
    freeze: bool = flag(action=on_or_off, default=False, help="compute pretrained features once, and train an adapter")
    epochs: int = flag(type=whole(1, 100_000))
    batch_size: int = flag(type=whole(2, 65_536))
    short_last_batch: bool = flag(action="store_true", old=False, help="never fill an epoch's last batch")
    optimizer: str = flag(choices=["sgd", "adamw"], help="adamw comes with ImLG's learning rate")
    lr: float = flag(type=positive)
    weight_decay: float = flag(type=non_negative)
    label_smoothing: float = flag(type=unit, default=0.0, old=0, metavar="SHARE", help="of the cross-entropy")
    betas: tuple[float, float] = setting(old=(0.9, 0.98))  # AdamW's
    adamw_eps: float = setting(old=1e-6)
    momentum: float
    nesterov: bool
    schedule: str
    head_lr_scale: float  # the rate of the layers between the backbone and the logits, as a multiple of `lr`


class Language(Section):
    """language"""

    lm: str = flag(default="minilm", help=f"a hub id, a folder, or one of {', '.join(LMS)}")
    descriptions: str = flag(default="detailed", help="of the classes: detailed, simple, random, a JSON or CSV file")
    text_control: str | None = flag(choices=CONTROLS, help="a control: class vectors that carry no meaning")
    lm_rand: bool = flag(action="store_true", help="a control: shuffle the entries of each weight tensor of --lm")


class Settings(Running, Data, Training, Language):
    """A script or a method adds its own in a subclass."""

    method: str
    # For each setting that a flag has moved, the value that it would have had.
    usual: dict[str, Any] = field(default_factory=dict, hash=False, repr=False, metadata={"keyed": False})
    # A script's class cannot know the methods' flags, so they are kept by name. `args.lambda_align` finds one here.
    other_flags: dict[str, Any] = field(default_factory=dict, hash=False, metadata={"keyed": False})

    if not TYPE_CHECKING:  # so that a type checker still reports a mistyped name

        def __getattr__(self, name: str) -> Any:
            other_flags = vars(self).get("other_flags", {})
            if name not in other_flags:
                raise AttributeError(f"there is no setting {name!r}")
            return other_flags[name]


class Testing(Settings):
    """the model under test"""

    model: Path | None = unkeyed(type=Path, metavar="RUN", help="test this run's model, whatever its settings")


S = TypeVar("S", bound=Settings)
T = TypeVar("T")


def fields_of(section: type[Section]) -> dict[str, Field]:
    """Each setting by name, inherited ones too. One that has a flag holds its options in `metadata["flag"]`."""
    return {setting.name: setting for setting in fields(section)}  # type: ignore[arg-type]


def default_of(declared: Field) -> Any:
    """What argparse gives a setting whose flag is left out."""
    options = declared.metadata.get("flag", {})
    return False if options.get("action") == "store_true" else options.get("default")


def replaced(flags: T, **changes: Any) -> T:
    """A copy of settings, or of parsed flags, with some values changed."""
    values = vars(flags) | changes
    if other_flags := values.get("other_flags"):
        values["other_flags"] = {name: values.pop(name, value) for name, value in other_flags.items()}
    return type(flags)(**values)


def narrowed(args: Settings, kind: type[S]) -> S:
    """The part of a script's settings that `kind`, a class that they extend, has too."""
    values = {name: getattr(args, name) for name in fields_of(kind)}
    dropped = fields_of(type(args)).keys() - values.keys()
    values["usual"] = {name: value for name, value in args.usual.items() if name not in dropped}
    return kind(**values)
