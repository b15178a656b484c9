"""The methods. Each is defined here once, and works in every experiment."""

from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .augment import stored_size
from .bridge import bridge_rows
from .controls import derangement, meaningless_vectors
from .data import Dataset
from .distributed import choose_device, gather, shard
from .errors import UserError
from .files import digest
from .lms import resolve_lm
from .losses import AlignmentLoss, GaussianTextLoss, LanguageLoss
from .model import Classifier
from .reference import IGNORE
from .text import concept_gaussians, describe, embed_descriptions, load_block

# What each method adds to a backbone, a linear head and cross-entropy.
METHODS = {
    "baseline": (),
    "exlg": ("alignment",),
    "imlg": ("block",),
    "borlan": ("gaussian",),
    "exlg+borlan": ("alignment", "gaussian"),
    "bridge": ("bridge",),
}


def method_settings(args: Namespace, data: Dataset) -> dict[str, Any]:
    """The settings that this method reads. Others stay out of its record, and so out of its run's key."""
    parts = METHODS[args.method]
    settings: dict[str, Any] = {}
    if "alignment" in parts:
        settings |= {"alignment": args.alignment, "lambda_align": args.lambda_align}
    if "bridge" in parts:
        settings["lambda_bridge"] = args.lambda_bridge
    if "bridge" in parts or ("alignment" in parts and args.text_control in (None, "shuffled")):
        settings |= {"lm": resolve_lm(args.lm), "lm_rand": args.lm_rand}
        settings |= {"descriptions": Path(args.descriptions).name, "text_hash": digest(sentences(args, data))}
    if "block" in parts:
        settings |= {"imlg": args.imlg, "lm": resolve_lm(args.lm), "lm_rand": args.lm_rand}
    if "gaussian" in parts:
        settings |= {"concept_lm": resolve_lm(args.concept_lm), "pooling": args.pooling}
        settings |= {"lambda_x": args.lambda_x, "lambda_s": args.lambda_s}
    if set(parts) - {"block"}:
        settings["text_control"] = args.text_control
    elif args.text_control and parts:
        raise UserError("ImLG reads no text, so --text-control does nothing: use --imlg no-block or --lm-rand")
    return settings


def sentences(args: Namespace, data: Dataset) -> list[list[str]]:
    return describe(data.name, data.classes, data.wnids, args.descriptions)


def description_vectors(args: Namespace, data: Dataset) -> tuple[Tensor, Tensor]:
    """A row for each description, class after class, and how many rows each class has."""
    classes = len(data.classes)
    if args.text_control in ("orthogonal", "random"):
        return meaningless_vectors(args.text_control, classes, max(384, classes), args.seed), torch.ones(classes).long()
    groups = sentences(args, data)
    counts = torch.tensor([len(group) for group in groups])
    lines = [sentence for group in groups for sentence in group]
    text = embed_descriptions(lines, args.lm, permuted=args.lm_rand, device=choose_device(args.device))
    if args.text_control == "shuffled":
        order, by_class = derangement(classes, args.seed), text.split(counts.tolist())
        return torch.cat([by_class[index] for index in order]), counts[order]
    return text, counts


def class_gaussians(args: Namespace, data: Dataset) -> tuple[Tensor, Tensor]:
    mean, var = concept_gaussians(
        data.classes, args.concept_lm, pooling=args.pooling, device=choose_device(args.device)
    )
    if args.text_control == "shuffled":
        order = derangement(len(mean), args.seed)
        return mean[order], var[order]
    if args.text_control:
        directions = meaningless_vectors(args.text_control, len(mean), mean.shape[1], args.seed)
        return directions * mean.norm(dim=1).mean(), var.mean().expand_as(var).clone()
    return mean, var


def bridge_weight(args: Namespace, data: Dataset) -> Tensor:
    rows = bridge_rows(
        data.classes, sentences(args, data), args.backbone, args.lm, args.lm_rand, choose_device(args.device)
    )
    if args.text_control == "shuffled":
        rows = rows[derangement(len(rows), args.seed)]
    elif args.text_control:
        rows = meaningless_vectors(args.text_control, len(rows), rows.shape[1], args.seed) * rows[0].norm()
    return args.lambda_bridge * rows


class Outputs(NamedTuple):
    logits: Tensor
    features: Tensor
    embeddings: Tensor  # BorLan's projection; the features again for the other methods

    def rows(self, start: int, stop: int) -> "Outputs":
        return Outputs(*(tensor[start:stop] for tensor in self))


class Learner(nn.Module):
    """A classifier, with what its method needs in training only: the projector, the text and the loss."""

    first_row: Tensor
    row_count: Tensor

    def __init__(self, args: Namespace, data: Dataset) -> None:
        super().__init__()
        self.args, self.parts = args, METHODS[args.method]
        block = None
        if "block" in self.parts:
            block = load_block(args.lm, permuted=args.lm_rand, whole=args.imlg == "one-token")
        kept = None if args.imlg == "no-block" else block
        spec = {
            "method": args.method,
            "classes": data.classes,
            "backbone": args.backbone,
            "image_size": args.image_size,
            "stored_size": stored_size(args.augment, args.image_size),
            "freeze": args.freeze,
            "bridge": "bridge" in self.parts,
            "imlg": block and args.imlg,
            "block_width": block and block.width,
            "block": kept and kept.spec,
        }
        torch.manual_seed(args.seed)  # every method starts from the same backbone and head
        self.model = Classifier(spec, kept, args.pretrained)
        self.generator = torch.Generator(choose_device(args.device)).manual_seed(args.seed + 1)  # draws descriptions
        if self.model.bridge:
            self.model.bridge.weight.copy_(bridge_weight(args, data))

        self.projector: nn.Module = nn.Identity()
        self.text_loss: Any = None
        if "alignment" in self.parts:
            text, counts = description_vectors(args, data)
            self.several = bool(counts.max() > 1)
            self.register_buffer("first_row", counts.cumsum(0) - counts, persistent=False)
            self.register_buffer("row_count", counts, persistent=False)
        if "gaussian" in self.parts:
            mean, var = class_gaussians(args, data)
            inputs, width = self.model.head.in_features, mean.shape[1]
            layers = nn.Linear(inputs, width), nn.ReLU(), nn.BatchNorm1d(width), nn.Linear(width, width)
            self.projector = nn.Sequential(*layers)
        if "alignment" in self.parts and "gaussian" in self.parts:
            self.text_loss = LanguageLoss(text, mean, var, args.loss_backend, normalize=args.alignment)
        elif "alignment" in self.parts:
            self.text_loss = AlignmentLoss(text, args.alignment, args.loss_backend)
        elif "gaussian" in self.parts:
            self.text_loss = GaussianTextLoss(mean, var, backend=args.loss_backend)

    def forward(self, images: Tensor) -> Outputs:
        features = gather(self.model.features(shard(images)), len(images))
        if self.model.bridge:
            self.model.bridge.observe(features)
        return Outputs(self.model.head(features), features, self.projector(features))

    def text_rows(self, labels: Tensor, aligned: int | None) -> Tensor:
        """One description for each of the first `aligned` images, drawn anew each step where a class has several."""
        rows = labels
        if self.several:
            draws = torch.randint(1 << 30, labels.shape, generator=self.generator, device=self.generator.device)
            rows = self.first_row[labels] + draws.to(labels.device) % self.row_count[labels]
        return rows if aligned is None else F.pad(rows[:aligned], (0, len(rows) - aligned), value=IGNORE)

    def text_losses(self, outputs: Outputs, labels: Tensor, aligned: int | None = None) -> tuple[Any, Any]:
        """The alignment and Gaussian losses, unweighted; 0 for one that the method lacks."""
        if "alignment" in self.parts and "gaussian" in self.parts:
            return self.text_loss(outputs.features, outputs.embeddings, labels, self.text_rows(labels, aligned))
        if "alignment" in self.parts:
            return self.text_loss(outputs.features, self.text_rows(labels, aligned)), 0
        return 0, self.text_loss(outputs.embeddings, labels) if "gaussian" in self.parts else 0

    def with_text(self, loss: Tensor, outputs: Outputs, labels: Tensor, aligned: int | None = None) -> Tensor:
        """A classification `loss`, weighted and joined by the method's text losses."""
        alignment, gaussian = self.text_losses(outputs, labels, aligned)
        if "gaussian" in self.parts:
            loss = self.args.lambda_x * loss + self.args.lambda_s * gaussian
        if "alignment" in self.parts:
            loss = loss + self.args.lambda_align * alignment
        if self.model.bridge:
            loss = loss + self.model.bridge.loss(outputs.logits, outputs.features)
        return loss

    def loss(self, outputs: Outputs, labels: Tensor, aligned: int | None = None) -> Tensor:
        """The method's whole loss on a labelled batch."""
        return self.with_text(F.cross_entropy(outputs.logits.float(), labels), outputs, labels, aligned)
