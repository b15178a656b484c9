"""ExLG: the images of a batch should be as alike as their classes' descriptions.

With F the batch's features and T the text vector of each image's class, and each row of FF' and TT' scaled to length 1:

    loss = cross-entropy + lambda_align * mean((FF' - TT')^2)
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..losses import FORMS, IGNORE, AlignmentLoss
from ..model import Classifier
from ..settings import Settings, flag, non_negative
from ..system.errors import UserError
from ..text import embed_descriptions
from ..text.controls import derangement, meaningless_vectors
from .base import Method, Outputs, description_settings, sentences


class ExLGSettings(Settings):
    """exlg"""

    alignment: str = flag(choices=FORMS, default="gram", help="the form of the alignment loss")
    lambda_align: float = flag(type=non_negative, metavar="WEIGHT", help="of the alignment loss")


class ExLG(Method):
    args: ExLGSettings
    settings = ExLGSettings
    rate = "exlg"
    weight = "lambda_align"

    @staticmethod
    def recipe(settings: dict[str, Any]) -> dict[str, Any]:
        if settings["alignment"] != "cosine":
            return {}
        scale = 4 / settings["batch_size"]  # the cosine form is about N mean(cos^2) times larger
        return {"lambda_align": settings["lambda_align"] * scale}

    def borrowed(self) -> dict[str, Any]:
        control = self.args.text_control
        if control in ("orthogonal", "random"):  # these read no text
            return {"text_control": control}
        if control and len(self.data.classes) == 2:
            raise UserError("ExLG cannot tell two classes' texts from their swap: use --text-control orthogonal")
        if (control or self.args.lm_rand) and self.args.descriptions == "random":
            raise UserError(
                "--descriptions random has one text for all classes: leave out --text-control and --lm-rand"
            )
        return {"text_control": control} | description_settings(self.args, self.data)

    def text(self) -> list[Tensor]:
        """For each class, a row for each of its descriptions."""
        args = self.args
        classes = len(self.data.classes)
        if args.text_control in ("orthogonal", "random"):
            vectors = meaningless_vectors(args.text_control, classes, max(384, classes), args.seed)
            return list(vectors.split(1))

        groups = sentences(args, self.data)
        lines = [sentence for group in groups for sentence in group]
        owners = [name for name, group in zip(self.data.classes, groups) for _ in group]
        rows = embed_descriptions(lines, args.lm, permuted=args.lm_rand, device=self.device, classes=owners)
        by_class = list(rows.split([len(group) for group in groups]))
        if args.text_control == "shuffled":
            return [by_class[label] for label in derangement(classes, args.seed)]
        return by_class

    def build(self, spec: dict[str, Any]) -> Classifier:
        text = self.text()
        counts = torch.tensor([len(rows) for rows in text])
        self.several = bool(counts.max() > 1)
        self.row_count = nn.Buffer(counts, persistent=False)
        self.first_row = nn.Buffer(counts.cumsum(0) - counts, persistent=False)
        self.alignment = AlignmentLoss(torch.cat(text), self.args.alignment, self.args.loss_backend)
        return super().build(spec)

    def text_rows(self, labels: Tensor, aligned: int | None) -> Tensor:
        """One description for each of the first `aligned` images, drawn anew each step where a class has several."""
        rows = labels
        if self.several:
            draws = torch.randint(1 << 30, labels.shape, generator=self.generator, device=self.device)
            rows = self.first_row[labels] + draws % self.row_count[labels]
        if aligned is None:
            return rows
        return F.pad(rows[:aligned], (0, len(rows) - aligned), value=IGNORE)

    def loss(self, classification: Tensor, outputs: Outputs, labels: Tensor, aligned: int | None) -> Tensor:
        alignment = self.alignment(outputs.features, self.text_rows(labels, aligned))
        return classification + self.tally.add("alignment", self.args.lambda_align * alignment)
