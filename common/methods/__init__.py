"""The methods. Each is one module, and works in every experiment."""

from pkgutil import resolve_name
from typing import Any

from ..data import Dataset
from ..settings import Settings
from .base import Method, Outputs

__all__ = ["REGISTRY", "Method", "Outputs", "method_settings"]

CLASSES = {
    "baseline": "base.Method",
    "exlg": "exlg.ExLG",
    "imlg": "imlg.ImLG",
    "borlan": "borlan.BorLan",
    "exlg+borlan": "exlg_borlan.ExLGBorLan",
    "bridge": "bridge.Bridged",
}
REGISTRY: dict[str, type[Method]] = {name: resolve_name(f"{__name__}.{place}") for name, place in CLASSES.items()}


def method_settings(args: Settings, data: Dataset) -> dict[str, Any]:
    return REGISTRY[args.method](args, data).recorded()
