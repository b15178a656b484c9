"""Image classifiers guided by a frozen language model. Names load on first use, so the losses need only torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .system.errors import UserError as UserError

__version__ = "0.3.0"

if TYPE_CHECKING:
    from .losses import AlignmentLoss, GaussianTextLoss, LanguageLoss
    from .methods.bridge import bridge_classifier
    from .methods.imlg import imlg_block
    from .model import load_model
    from .text import concept_gaussians, embed_descriptions
    from .tools.fit import fit_head
    from .tools.fit.api import fit_classifier
else:
    _HOMES = ".losses", ".text", ".model", ".methods.bridge", ".methods.imlg", ".tools.fit", ".tools.fit.api"

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        homes = (import_module(home, __name__) for home in _HOMES)
        return next(getattr(home, name) for home in homes if hasattr(home, name))


__all__ = [
    "AlignmentLoss",
    "GaussianTextLoss",
    "LanguageLoss",
    "bridge_classifier",
    "concept_gaussians",
    "embed_descriptions",
    "fit_classifier",
    "fit_head",
    "imlg_block",
    "load_model",
]
