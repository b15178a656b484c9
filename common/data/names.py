"""What the names of classes, folders and splits say."""

import re
from collections.abc import Callable, Iterable
from functools import cache

from ..system.errors import UserError, note
from .table import name_key

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")
# These have other meanings too, so they name a folder's split only where the words above leave it with none.
RARE_SPLITS = {"trn": "train", "trainval": "train", "tst": "test", "holdout": "test", "heldout": "test"}
RARE_SPLITS |= dict.fromkeys(("eval", "evaluation", "dev", "validate", "crossval"), "val")
CONTAINER = "(?:images?|imgs?|jpegimages|jpe?g|png|pictures|pics|photos|files|data|dataset|sets?|split|folder)"
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # control characters, and bytes that are not UTF-8


def squashed(name: str) -> str:
    """Without letter case, spaces or punctuation. The signs that tell C from C++, or B+ from B-, stay."""
    return re.sub(r"(?<=\w)-(?=\w)|[^\w+#-]", "", name_key(name).replace(" - ", " "))


def as_listed(name: str) -> str:
    """A path or name as `inspect --format csv` writes it."""
    return UNPRINTABLE.sub("\ufffd", name)


@cache
def split_named(name: str) -> str:
    """The split that all of a name such as `Train`, `testset` or `eval_images2` stands for, or ""."""
    words = SPLITS | RARE_SPLITS
    match = re.fullmatch(f"{CONTAINER}?({'|'.join(words)}){CONTAINER}*", re.sub(r"[\W\d_]", "", name.lower()))
    return words[match[1]] if match else ""


@cache
def split_in(name: str) -> str:
    """The split that a word of a name such as `seg_train`, `ChestTest` or `val.X` stands for, or ""."""
    words = re.findall("[a-z]+", f"{name} {re.sub('(?<=[a-z])(?=[A-Z])', ' ', name)}".lower())
    matches = (re.fullmatch(f"{CONTAINER}?({'|'.join(SPLITS)}){CONTAINER}*", word) for word in words)
    return next((SPLITS[match[1]] for match in matches if match), "")


def number_key(name: str) -> str:
    """`name_key`, under which 1, 01 and 1.0 are one name too."""
    match = re.fullmatch(r"\+?(-?)0*(\d+)(?:[.,](\d*?)0*)?", name.strip())
    return f"{match[1]}{match[2]}.{match[3] or ''}".rstrip(".") if match else name_key(name)


def alike(names: Iterable[str], key: Callable[[str], str]) -> list[str]:
    """Each set of different names that share a key, as text for a message."""
    sets: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        sets.setdefault(key(name), []).append(name)
    return [" and ".join(map(repr, same)) for same in sets.values() if len(same) > 1]


def some(items: Iterable[str], most: int = 5) -> str:
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def check_names(where: object, kind: str, values: Iterable[str]) -> None:
    """Say which spellings of a class, domain or group are joined, and which are kept apart though they look alike."""
    names = list(dict.fromkeys(values))
    if broken := [name for name in names if re.search("[\ud800-\udfff]", name)]:
        raise UserError(f"{where}: the name of the {kind} {broken[0]!a} is not UTF-8. Rename its folder")
    if joined := alike(names, name_key):
        note(f"{where}: these are read as one {kind}: {some(joined)}. Spell them alike, or else further apart")

    def loosely(name: str) -> str:
        return squashed(name) if re.search(r"[^\W\d_]", name) else number_key(name)

    if apart := alike({name_key(name): name for name in names}.values(), loosely):
        note(f"{where}: each of these is a {kind} of its own: {some(apart)}. If they are one, spell them alike")
    if blank := [name for name in names if name_key(name) in ("nan", "null", "n/a", "#n/a", "<na>", "?")]:
        note(f"{where}: {blank[0]!r} is read as a {kind}. If it marks a missing value, fill it in or skip the images")
