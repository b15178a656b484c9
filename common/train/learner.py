"""A classifier with its method: from images to outputs, and from outputs to the loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import Dataset
from ..data.augment import stored_size
from ..data.resizing import SQUASH
from ..losses import AlignmentLoss, GaussianTextLoss, LanguageLoss
from ..methods import REGISTRY, Outputs
from ..model.backbones import frozen_resizing
from ..settings import Settings
from ..system.ranks import gather, shard


class Learner(nn.Module):
    def __init__(self, args: Settings, data: Dataset) -> None:
        super().__init__()
        spec = {
            "method": args.method,
            "backbone": args.backbone,
            "image_size": args.image_size,
            "freeze": args.freeze,
            "classes": data.classes,
            "stored_size": stored_size(args.augment, args.image_size),
        }
        resizing = frozen_resizing(args.backbone) if args.freeze else SQUASH
        if resizing != SQUASH:
            spec["resizing"] = resizing._asdict()
        if args.pixels:
            spec["pixels"] = args.pixels
        method = REGISTRY[args.method](args, data)
        torch.manual_seed(args.seed)  # every method starts from the same backbone and head
        self.args = args
        self.model = method.build(spec)
        self.method = method
        self.tally = method.tally

    def forward(self, images: Tensor) -> Outputs:
        own_features = self.model.features(shard(images))  # with one process, its shard is the whole batch
        features = gather(own_features, len(images))
        return Outputs(logits=self.model.head(features), features=features, embeddings=self.method(features))

    def loss(self, outputs: Outputs, labels: Tensor, aligned: int | None = None) -> Tensor:
        """The whole loss on a labelled batch."""
        return self.with_text(self.classification_loss(outputs.logits, labels), outputs, labels, aligned)

    def classification_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy, which is logged with the accuracy."""
        self.tally.count(logits, labels)
        return self.tally.add("cross_entropy", self.cross_entropy(logits, labels))

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), labels, label_smoothing=self.args.label_smoothing)

    def with_text(self, loss: Tensor, outputs: Outputs, labels: Tensor, aligned: int | None = None) -> Tensor:
        """A classification `loss`, joined by the method's own."""
        return self.method.loss(loss, outputs, labels, aligned)

    @property
    def loss_backend(self) -> str | None:
        """How its text losses are computed, if it has any."""
        for part in self.modules():
            if isinstance(part, AlignmentLoss | GaussianTextLoss | LanguageLoss):
                return part.backend
        return None
