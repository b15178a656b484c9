"""ImLG: the backbone's tokens pass through a frozen block of a language model, between two trained linear layers.

features = mean over tokens of out_of(block(into(tokens)))
loss = cross-entropy
"""

from typing import Any

from torch import nn

from ..hub.names import resolve_lm
from ..model import Classifier
from ..model.parts import neck
from ..settings import Settings, flag
from ..system.errors import UserError
from ..text import load_block
from .base import Method


class ImLGSettings(Settings):
    """imlg"""

    imlg: str = flag(choices=["block", "one-token", "no-block"], default="block", help="what follows the backbone")


class ImLG(Method):
    args: ImLGSettings
    settings = ImLGSettings
    control = "--lm-rand"

    @staticmethod
    def recipe(settings: dict[str, Any]) -> dict[str, Any]:
        return {"optimizer": "adamw"}

    def borrowed(self) -> dict[str, Any]:
        if self.args.text_control:
            raise UserError("ImLG reads no text, so --text-control does nothing: use --imlg no-block or --lm-rand")
        if self.args.lm_rand and self.args.imlg == "no-block":
            raise UserError("--imlg no-block has no language model for --lm-rand to shuffle: leave one out")
        return {"lm": resolve_lm(self.args.lm), "lm_rand": self.args.lm_rand}

    def build(self, spec: dict[str, Any]) -> Classifier:
        args = self.args
        block = load_block(args.lm, permuted=args.lm_rand, whole=args.imlg == "one-token")
        spec = spec | {"imlg": args.imlg, "block_width": block.width}
        if args.imlg == "no-block":  # a control: the two linear layers alone
            return Classifier(spec, pretrained=args.pretrained)
        return Classifier(spec | {"block": block.spec}, block, args.pretrained)


def imlg_block(width: int, model: str = "minilm") -> nn.Module:
    """For your own model: tokens [N, T, width] to the same shape, through the last block of `model`."""
    block = load_block(model)
    return neck(width, block, block.width, width)
