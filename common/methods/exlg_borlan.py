"""ExLG and BorLan together, with both text losses from one fused call.

loss = lambda_x * cross-entropy + lambda_s * Gaussian text loss + lambda_align * alignment
"""

from typing import Any

from torch import Tensor

from ..losses import LanguageLoss
from ..model import Classifier
from .base import Outputs
from .borlan import BorLan, BorLanSettings
from .exlg import ExLG, ExLGSettings


class BothSettings(ExLGSettings, BorLanSettings):
    """exlg+borlan"""


class ExLGBorLan(ExLG, BorLan):
    args: BothSettings
    settings = BothSettings

    def borrowed(self) -> dict[str, Any]:
        return BorLan.borrowed(self) | ExLG.borrowed(self)

    def build(self, spec: dict[str, Any]) -> Classifier:
        model = super().build(spec)
        tables: tuple[Any, Any, Any] = (self.alignment.text, self.gaussian.mean, self.gaussian.var)
        self.both = LanguageLoss(*tables, self.args.loss_backend, normalize=self.args.alignment)
        return model

    def loss(self, classification: Tensor, outputs: Outputs, labels: Tensor, aligned: int | None) -> Tensor:
        alignment, gaussian = self.both(outputs.features, outputs.embeddings, labels, self.text_rows(labels, aligned))
        gaussian = self.tally.add("gaussian", self.args.lambda_s * gaussian)
        alignment = self.tally.add("alignment", self.args.lambda_align * alignment)
        return self.args.lambda_x * classification + gaussian + alignment
