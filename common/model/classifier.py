"""The classifier that a run keeps."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import Images
from ..data.augment import eval_views, to_unit
from ..data.resizing import Resizing
from ..system.errors import UserError
from .backbones import build_backbone, rebuild_backbone
from .inference import Pictures, batches_of
from .parts import Bridge, Familiarity, adapter, neck

NONE_OF_THESE = "none of these"
NO_PARTS = {"bridge": False, "imlg": None, "block_width": None, "block": None}


def as_floats(images: Tensor) -> Tensor:
    if not isinstance(images, Tensor) or (images.ndim != 2 and (images.ndim != 4 or images.shape[1] != 3)):
        raise UserError("a model takes a tensor [N, 3, height, width]: for files and PIL images, call `model.predict`")
    if not images.is_floating_point() and images.dtype != torch.uint8:
        raise UserError(f"a model takes pixels as floats in [0,1] or as uint8, and not as {images.dtype}")
    return to_unit(images)


class Classifier(nn.Module):
    """Pixels in [0,1] or as uint8, [N, 3, image_size, image_size], to logits over `classes`.

    `spec` is model.json, and fixes the architecture. `block` is ImLG's frozen language-model block. `hub_weights` are
    the stored ones of a backbone from transformers.
    """

    def __init__(
        self,
        spec: dict[str, Any],
        block: nn.Module | None = None,
        pretrained: bool = False,
        hub_weights: dict[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        spec = NO_PARTS | spec
        self.spec = spec
        self.folder: Path | None = None  # that it was loaded from
        self.classes = spec["classes"]
        self.image_size = spec["image_size"]
        if "architecture" in spec:
            self.backbone = rebuild_backbone(spec["backbone"], self.image_size, spec["architecture"], hub_weights)
        else:
            self.backbone = build_backbone(spec["backbone"], self.image_size, pretrained)
            if self.backbone.architecture:
                spec["architecture"] = self.backbone.architecture
        self.backbone.pixels = spec.get("pixels")
        width = self.backbone.pooled_width
        self.head = nn.Linear(width, len(self.classes))
        self.bridge = Bridge(len(self.classes), width) if spec["bridge"] else None
        self.familiar = Familiarity(spec["landmarks"], width) if spec.get("landmarks") else None
        if spec["freeze"]:
            self.backbone.requires_grad_(False).eval()
        if spec["freeze"] and not spec.get("linear"):
            self.adapter = adapter(width)

        self.neck: nn.Module = nn.Identity()
        if spec["imlg"] and spec["freeze"]:  # the pooled features are the one token
            self.neck = neck(width, block, spec["block_width"], width)
        elif spec["imlg"] == "one-token":  # all the tokens, laid end to end
            self.neck = neck(self.backbone.width * self.backbone.length, block, spec["block_width"], width)
        elif spec["imlg"]:
            self.neck = neck(self.backbone.width, block, spec["block_width"], self.backbone.width)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.resizing = Resizing(**spec.get("resizing", {}))
        self.weights_key = self.backbone.fingerprint()  # of the backbone before any training

    def as_input(self, images: Images) -> Images:
        """The same images, to be resized as this model expects."""
        return replace(images, resizing=self.resizing)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def train(self, mode: bool = True) -> "Classifier":
        super().train(mode)
        self.backbone.train(mode and not self.spec["freeze"])
        return self

    def features(self, images: Tensor) -> Tensor:
        """What the head sees. A frozen backbone's pooled features, [N, D], may stand in for the images."""
        images = as_floats(images)
        if self.spec["freeze"]:
            pooled = images if images.ndim == 2 else self.backbone.pool(self.backbone(images))
            if self.spec.get("linear"):
                return F.normalize(pooled.to(self.head.weight.dtype))
            return self.as_one_token(pooled + self.adapter(pooled))
        tokens = self.backbone(images)
        if self.spec["imlg"] == "one-token":
            return self.as_one_token(tokens.flatten(1))
        return self.backbone.pool(self.neck(tokens))

    def as_one_token(self, vectors: Tensor) -> Tensor:
        """[N, D] through the neck, which takes sequences."""
        return self.neck(vectors[:, None])[:, 0]

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.features(images))

    def logits(self, features: Tensor) -> Tensor:
        if self.bridge:
            return self.head(features) + self.bridge(features)
        return self.head(features)

    @torch.no_grad()
    def outputs_for(self, images: Pictures, function: Callable[[Tensor], Tensor], width: int) -> Tensor:
        """`function` of each image's features, in eval mode, as [images, width] on the CPU."""
        was_training = self.training
        self.eval()
        rows = [torch.empty(0, width)]
        for batch in batches_of(images, self.spec["stored_size"], self.resizing):
            features = self.features(eval_views(batch.to(self.device), self.image_size)[0])
            rows.append(function(features).float().cpu())
        self.train(was_training)
        return torch.cat(rows)

    def embed(self, images: Pictures) -> np.ndarray:
        """The features that the head sees, [images, width]. An image is a path, a PIL image or a uint8 array."""
        return self.outputs_for(images, nn.Identity(), self.head.in_features).numpy()

    def predict_proba(self, images: Pictures) -> np.ndarray:
        """Probabilities [images, classes]. The columns are `self.classes`."""
        return self.outputs_for(images, self.logits, len(self.classes)).softmax(1).numpy()

    def familiarity(self, images: Pictures) -> np.ndarray:
        """For a model from `fit`: how much each image is like those of its classes. Higher is more familiar."""
        familiar = self.familiar_part()
        return familiar(torch.from_numpy(self.embed(images)).to(self.device)).cpu().numpy()

    def predict(self, images: Pictures, abstain: bool = False) -> list[str]:
        """A class name for each image. With `abstain`, an unfamiliar one gets "none of these"."""
        features = torch.from_numpy(self.embed(images)).to(self.device)
        with torch.no_grad():
            names = [self.classes[label] for label in self.logits(features).argmax(1).tolist()]
        if not abstain:
            return names
        return [NONE_OF_THESE if odd else name for name, odd in zip(names, self.unfamiliar(features).tolist())]

    def familiar_part(self) -> Familiarity:
        if self.familiar is None:
            raise UserError("only a model from `fit` knows what is familiar: make this one again with `langguide fit`")
        return self.familiar

    def unfamiliar(self, features: Tensor) -> Tensor:
        familiar = self.familiar_part()
        if familiar.threshold.isnan():
            remedy = "fit it again with labelled or --unlabelled images of two or more classes"
            raise UserError(f"this model has seen too few images to know when to abstain: {remedy}")
        return familiar(features) < familiar.threshold
