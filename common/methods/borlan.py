"""BorLan: a projection of the features is classified against a Gaussian of each class name's text vectors.

With h the projection at length 1, tau = 1 / 0.07, and mean_k and var_k the Gaussian of class k (the paper's Eq. 15):

    score_k = tau h . mean_k + tau^2 / 2 h^2 . var_k
    Gaussian text loss = cross-entropy(score, y) + tau^2 / 2 h^2 . var_y
    loss = lambda_x * cross-entropy + lambda_s * Gaussian text loss
"""

from typing import Any

from torch import Tensor, nn

from ..hub.names import resolve_lm
from ..losses import GaussianTextLoss
from ..model import Classifier
from ..settings import Settings, flag, non_negative
from ..system.errors import UserError
from ..text.class_text import warn_of_names
from ..text.concepts import POOLINGS, concept_gaussians
from ..text.controls import derangement, meaningless_vectors
from .base import Method, Outputs


class BorLanSettings(Settings):
    """borlan"""

    concept_lm: str = flag(help="in place of --lm (default: bert-large; minilm with --preset small)")
    pooling: str = flag(choices=POOLINGS, default="name", help="which tokens give the text vectors")
    lambda_x: float = flag(type=non_negative, default=1.0, metavar="WEIGHT", help="of the cross-entropy")
    lambda_s: float = flag(type=non_negative, metavar="WEIGHT", help="of the Gaussian text loss")


class BorLan(Method):
    args: BorLanSettings
    settings = BorLanSettings
    learns_unlabelled = True
    weight = "lambda_s"

    def borrowed(self) -> dict[str, Any]:
        if self.args.lm_rand:
            raise UserError("--lm-rand shuffles --lm, and BorLan reads --concept-lm: use --text-control shuffled")
        return {"text_control": self.args.text_control}

    def recorded(self) -> dict[str, Any]:
        if self.args.text_control in (None, "shuffled"):
            warn_of_names(self.data.classes)
        return {"concept_lm": resolve_lm(self.args.concept_lm)}

    def gaussians(self) -> tuple[Tensor, Tensor]:
        args = self.args
        mean, var = concept_gaussians(self.data.classes, args.concept_lm, pooling=args.pooling, device=self.device)
        if args.text_control == "shuffled":
            order = derangement(len(mean), args.seed)
            return mean[order], var[order]
        if args.text_control:  # the real ones' length and variance, in directions that mean nothing
            directions = meaningless_vectors(args.text_control, len(mean), mean.shape[1], args.seed)
            return directions * mean.norm(dim=1).mean(), var.mean().expand_as(var)
        return mean, var

    def build(self, spec: dict[str, Any]) -> Classifier:
        model = super().build(spec)
        mean, var = self.gaussians()
        width = mean.shape[1]
        self.projector = nn.Sequential(
            nn.Linear(model.head.in_features, width),
            nn.ReLU(),
            nn.BatchNorm1d(width),
            nn.Linear(width, width),
        )
        self.gaussian = GaussianTextLoss(mean, var, backend=self.args.loss_backend)
        return model

    def forward(self, features: Tensor) -> Tensor:
        return self.projector(features)

    def loss(self, classification: Tensor, outputs: Outputs, labels: Tensor, aligned: int | None) -> Tensor:
        gaussian = self.tally.add("gaussian", self.args.lambda_s * self.gaussian(outputs.embeddings, labels))
        return self.args.lambda_x * classification + gaussian

    def unlabelled_loss(self, outputs: Outputs, guesses: Tensor) -> Tensor:
        return self.gaussian(outputs.embeddings, guesses)
