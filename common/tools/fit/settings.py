"""What `fit` can be told, by flags or by keywords, and which requests make no sense."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...data.resizing import Resizing
from ...system.errors import UserError, note, printable

BACKBONE = "google/siglip2-base-patch16-224"


@dataclass(frozen=True)
class Fitting:
    """The flags of `langguide fit`. Those up to `limit` say how its dataset is read and cut."""

    dataset: str | None = None
    data: Path = Path("data")
    columns: list[tuple[str, str]] | None = None
    images: Path | None = None
    class_names: Path | None = None
    skip_unreadable: bool = False
    val_fraction: float | None = None
    limit: int | None = None
    shots: int | None = None
    text: bool = True
    descriptions: str | None = None
    ignore: list[list[str]] = field(default_factory=list)
    text_control: str | None = None
    lm: str = "minilm"
    backbone: str = BACKBONE
    image_size: int | None = None
    seed: int = 0
    out: Path = Path("runs")
    overwrite: bool = False
    device: str | None = None
    precision: str = "auto"
    prepare: bool = False
    classes: list[str] = field(default_factory=list)
    unlabelled: Path | None = None
    no_test: bool = False
    lm_rand: bool = False
    resizing: Resizing | None = None  # by default the backbone's own

    @classmethod
    def of(cls, flags: Any, **changes: Any) -> "Fitting":
        given = {name: value for name, value in vars(flags).items() if name in cls.__annotations__}
        return cls(**{name: value for name, value in (given | changes).items() if value is not None})


def require_consistent(args: Fitting) -> None:
    if not args.dataset and not args.classes:
        raise UserError("give a DATASET of labelled images, or --classes with two or more names")
    if any(len(set(phrases)) < 2 or not all(map(str.strip, phrases)) for phrases in args.ignore):
        raise UserError('--ignore removes what differs between phrases: give two or more, as in "snow" "grass"')
    if not all(name.strip(" _") and name == printable(name) for name in args.classes):
        raise UserError("--classes has a name that is empty or is not text: name each class in words")
    if not args.text and (args.descriptions or args.text_control):
        note("--no-text reads no text, so --descriptions and --text-control are not used")
    if args.no_test and args.val_fraction:
        raise UserError("--no-test learns from every image, so it cannot go with --val-fraction: leave one out")
