"""The methods. Each is one module, and works in every experiment."""

from dataclasses import Field
from pkgutil import resolve_name
from typing import Any

from ..settings import Language, Settings, fields_of
from .base import Method, Outputs, description_settings

__all__ = ["REGISTRY", "Method", "Outputs", "borrowable", "borrowed_settings", "method_flags", "own_flags"]

CLASSES = {
    "baseline": "base.Method",
    "exlg": "exlg.ExLG",
    "imlg": "imlg.ImLG",
    "borlan": "borlan.BorLan",
    "exlg+borlan": "exlg_borlan.ExLGBorLan",
    "bridge": "bridge.Bridged",
}
REGISTRY: dict[str, type[Method]] = {name: resolve_name(f"{__name__}.{place}") for name, place in CLASSES.items()}


def own_flags(method: type[Method]) -> dict[str, Field]:
    """The settings that a method declares, beyond those that all share."""
    shared = fields_of(Settings)
    return {name: setting for name, setting in fields_of(method.settings).items() if name not in shared}


def method_flags() -> dict[str, Field]:
    """The settings that any method declares."""
    declared: dict[str, Field] = {}
    for method in REGISTRY.values():
        declared |= own_flags(method)
    return declared


def borrowable() -> list[str]:
    """The settings that only a method can read: the language's, and each method's own."""
    return [*fields_of(Language), *method_flags()]


def borrowed_settings(method: Method) -> dict[str, Any]:
    """What the key holds of the settings that `method` reads beyond its own flags.

    A class says which they are in `borrowed`. One that does not may read any, so it gets all that flags have moved.
    """
    if "borrowed" in vars(type(method)):
        return method.borrowed()
    args = method.args
    own = own_flags(type(method))
    moved = {name: getattr(args, name) for name in borrowable() if name in args.usual and name not in own}
    if "descriptions" in moved:  # a file counts by what it says
        described = description_settings(args, method.data)
        moved["descriptions"] = described["descriptions"]
        moved["text_hash"] = described["text_hash"]
    return moved | method.borrowed()
