"""ExLG: the images of a batch should be as alike as their classes' descriptions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..losses import FORMS, IGNORE, AlignmentLoss
from ..model import Classifier
from ..settings import Settings, flag, non_negative
from ..text import embed_descriptions
from ..text.controls import derangement, meaningless_vectors
from .base import Method, Outputs, description_settings, sentences


class ExLGSettings(Settings):
    """exlg"""

    alignment: str = flag(choices=FORMS, default="gram", help="the form of the alignment loss")
    lambda_align: float = flag(type=non_negative, metavar="WEIGHT", help="of the alignment loss")


class ExLG(Method):
    args: ExLGSettings
    settings, rate = ExLGSettings, "exlg"

    @staticmethod
    def recipe(settings: dict[str, Any]) -> dict[str, Any]:
        scale = 4 / settings["batch_size"]  # the cosine form is about N mean(cos^2) times larger
        return {"lambda_align": settings["lambda_align"] * scale} if settings["alignment"] == "cosine" else {}

    def recorded(self) -> dict[str, Any]:
        args = self.args
        text = description_settings(args, self.data) if args.text_control in (None, "shuffled") else {}
        own = {"alignment": args.alignment, "lambda_align": args.lambda_align, "text_control": args.text_control}
        return super().recorded() | own | text

    def text(self) -> list[Tensor]:
        """For each class, a row for each of its descriptions."""
        args, classes = self.args, len(self.data.classes)
        if args.text_control in ("orthogonal", "random"):
            return list(meaningless_vectors(args.text_control, classes, max(384, classes), args.seed)[:, None])
        groups = sentences(args, self.data)
        lines = [sentence for group in groups for sentence in group]
        rows = embed_descriptions(lines, args.lm, permuted=args.lm_rand, device=self.device)
        by_class = rows.split([len(group) for group in groups])
        return [by_class[label] for label in (derangement(classes, args.seed) if args.text_control else range(classes))]

    def build(self, spec: dict[str, Any]) -> Classifier:
        text = self.text()
        counts = torch.tensor([len(rows) for rows in text])
        self.several = bool(counts.max() > 1)
        self.first_row, self.row_count = (nn.Buffer(x, persistent=False) for x in (counts.cumsum(0) - counts, counts))
        self.alignment = AlignmentLoss(torch.cat(text), self.args.alignment, self.args.loss_backend)
        return super().build(spec)

    def text_rows(self, labels: Tensor, aligned: int | None) -> Tensor:
        """One description for each of the first `aligned` images, drawn anew each step where a class has several."""
        rows = labels
        if self.several:
            draws = torch.randint(1 << 30, labels.shape, generator=self.generator, device=self.device)
            rows = self.first_row[labels] + draws % self.row_count[labels]
        return rows if aligned is None else F.pad(rows[:aligned], (0, len(rows) - aligned), value=IGNORE)

    def loss(self, classification: Tensor, outputs: Outputs, labels: Tensor, aligned: int | None) -> Tensor:
        alignment = self.alignment(outputs.features, self.text_rows(labels, aligned))
        return classification + self.args.lambda_align * alignment
