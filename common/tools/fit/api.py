"""`langguide fit` as a Python function."""

import os
from argparse import ArgumentTypeError
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from ...data.own.columns import role_and_column
from ...model import Classifier, load_model
from ...settings import Settings, count, fields_of
from ...system.devices import PRECISIONS
from ...system.errors import UserError
from .run import run_fit
from .settings import BACKBONE, Fitting

Place = str | os.PathLike


def as_flag(name: str, value: Any) -> Any:
    """`value`, checked and converted as the flag of that name would be."""
    special = {"shots": count, "columns": role_and_column}
    parse = special.get(name) or fields_of(Settings)[name].metadata["flag"]["type"]
    try:
        return None if value is None else parse(str(value))
    except ArgumentTypeError as error:
        raise UserError(f"`{name}`: {error}") from None


def as_names(name: str, values: Any) -> list[str]:
    names = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [None]
    if not all(isinstance(value, str) for value in names):
        raise UserError(f'`{name}` must be a list of strings, such as ["snow", "grass"]')
    return list(map(str, names))


def as_word(place: Place) -> str:
    """A path drops its leading `./`, which is what tells the folder ./digits from the benchmark."""
    word = os.fspath(place)
    return word if isinstance(place, str) or os.path.dirname(word) or word.startswith("~") else f"./{word}"


def fit_classifier(
    dataset: Place | None = None,
    *,
    classes: Iterable[str] = (),
    shots: int | None = None,
    descriptions: Place | None = None,
    unlabelled: Place | None = None,
    ignore: Iterable[str] | Iterable[Iterable[str]] = (),
    no_text: bool = False,
    no_test: bool = False,
    backbone: Place = BACKBONE,
    text_control: Literal["shuffled"] | None = None,
    data: Place = "data",
    columns: Mapping[str, str] | None = None,
    images: Place | None = None,
    class_names: Place | None = None,
    skip_unreadable: bool = False,
    val_fraction: float | None = None,
    limit: int | None = None,
    seed: int = 0,
    out: Place = "runs",
    overwrite: bool = False,
    device: str | None = None,
    precision: str = "auto",
    image_size: int | None = None,
    lm: Place = "minilm",
) -> Classifier:
    """A classifier from a `dataset` of labelled images, from the names of `classes`, or from both.

    The keywords are the flags of `langguide fit`. `ignore` is a list of phrases, or several such lists, and `columns`
    is such as {"unit": "patient"}. The model's `folder`, under `out`, has its files and its scores in result.json.
    """
    if precision not in PRECISIONS:
        raise UserError(f"`precision` must be one of {', '.join(PRECISIONS)}")
    if text_control not in (None, "shuffled"):
        raise UserError('`text_control` must be "shuffled" or None')
    places = {"dataset": dataset, "descriptions": descriptions, "unlabelled": unlabelled, "backbone": backbone}
    for name, place in places.items():
        if not isinstance(place, Place | None):
            raise UserError(f"`{name}` must be a path or a name, and not a {type(place).__name__}")
    ignored: list[Any] = [ignore] if isinstance(ignore, str) else list(ignore)
    if len(ignored) > 1 and isinstance(ignored[0], str):
        ignored = [ignored]

    args = Fitting(
        dataset=as_word(dataset) if dataset else None,
        classes=as_names("classes", classes),
        shots=as_flag("shots", shots),
        descriptions=as_word(descriptions) if descriptions else None,
        unlabelled=Path(unlabelled) if unlabelled else None,
        ignore=[as_names("ignore", phrases) for phrases in ignored],
        text=not no_text,
        no_test=no_test,
        backbone=as_word(backbone),
        text_control=text_control,
        data=Path(data),
        columns=[as_flag("columns", f"{role}={column}") for role, column in (columns or {}).items()],
        images=as_flag("images", images),
        class_names=as_flag("class_names", class_names),
        skip_unreadable=skip_unreadable,
        val_fraction=as_flag("val_fraction", val_fraction),
        limit=as_flag("limit", limit),
        seed=as_flag("seed", seed),
        out=Path(out).expanduser(),
        overwrite=overwrite,
        device=device and str(device),
        precision=precision,
        image_size=as_flag("image_size", image_size),
        lm=as_word(lm),
    )
    run = run_fit(args)
    return load_model(run.folder, run.device)
