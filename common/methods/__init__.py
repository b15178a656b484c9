"""The methods. Each is one module, and works in every experiment."""

from typing import Any

from ..data import Dataset
from ..settings import Settings
from .base import Method, Outputs
from .borlan import BorLan
from .bridge import Bridged, bridge_classifier
from .exlg import ExLG
from .exlg_borlan import ExLGBorLan
from .imlg import ImLG, imlg_block

__all__ = ["REGISTRY", "BorLan", "Bridged", "ExLG", "ImLG", "Method", "Outputs", "bridge_classifier", "imlg_block"]

REGISTRY: dict[str, type[Method]] = {
    "baseline": Method,
    "exlg": ExLG,
    "imlg": ImLG,
    "borlan": BorLan,
    "exlg+borlan": ExLGBorLan,
    "bridge": Bridged,
}


def method_settings(args: Settings, data: Dataset) -> dict[str, Any]:
    return REGISTRY[args.method](args, data).recorded()
