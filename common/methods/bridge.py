"""`--method bridge`: a classifier for new classes, made from text and a pretrained backbone's own ImageNet head.

That head has a row of weights for each ImageNet class, and WordNet says what each class is. A new class gets the mean
of the rows whose definitions read like its description. These fixed logits teach the trained head, as soft labels.
They are added to its own only when the model predicts, so that fitting a few images cannot cancel them. Their weight
is fitted on the labelled images, and is near zero where the text is useless.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Images
from ..data.splits import rank_in_class
from ..model import Classifier
from ..model.backbones import pretrained_classifier, pretrained_name, weights_key
from ..model.parts import Bridge
from ..model.ridge import sharpness, solve
from ..settings import Settings, flag, non_negative
from ..system.errors import UserError
from ..system.files import cached, digest, save_tensors
from ..text import embed_descriptions
from ..text.controls import derangement, meaningless_vectors
from .base import Method, Outputs, description_settings, sentences

TEMPERATURE = 0.07  # of the softmax over text cosines
FIXED_WEIGHT = 0.2  # where no labelled image has been seen
MOST_WEIGHT = 0.5  # the limit of the fitted weight
WEIGHED_ON = 2000  # the most images that it is fitted on


def imagenet_rows(backbone: str) -> Tensor:
    """The weights of the backbone's ImageNet classifier: empty if it has none."""
    from safetensors.torch import load_file

    def write(path: Path) -> None:
        from timm.data import infer_imagenet_subset

        with torch.random.fork_rng([]):
            weight = pretrained_classifier(backbone)
        usable = weight is not None and infer_imagenet_subset({"num_classes": len(weight)})
        save_tensors(path, {"weight": weight if usable else torch.empty(0, 0)})

    return load_file(cached(f"heads/{digest(weights_key(backbone))}.safetensors", write))["weight"]


def imagenet_head(backbone: str) -> tuple[Tensor, list[str]]:
    """The weights of the pretrained classifier, and the name and definition of each row's class."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    weight = imagenet_rows(backbone)
    if not len(weight):
        raise UserError(f"--method bridge needs an ImageNet classifier, which {backbone} lacks: try resnet18")
    info = ImageNetInfo(str(infer_imagenet_subset({"num_classes": len(weight)})))
    return weight, [info.index_to_description(index, detailed=True) for index in range(len(weight))]


def mixed_rows(text: Tensor, known_text: Tensor, known_rows: Tensor) -> Tensor:
    """For each row of `text`, a mean of `known_rows` that favours similar text, at a typical row's length."""
    centre = known_text.mean(0)
    rows = known_rows - known_rows.mean(0)
    cosines = F.normalize(text - centre) @ F.normalize(known_text - centre).T
    mixtures = (cosines / TEMPERATURE).softmax(1) @ rows
    return F.normalize(mixtures) * rows.norm(dim=1).mean()


def bridge_rows(
    classes: list[str], sentences: list[list[str]], backbone: str, lm: str, permuted: bool, device: Any = "cpu"
) -> Tensor:
    """Classifier weights [classes, features]. Each sentence is read as "name: sentence", as the definitions are."""
    rows, definitions = imagenet_head(backbone)
    named = [f"{name.replace('_', ' ')}: {sentence}" for name, group in zip(classes, sentences) for sentence in group]
    embed = partial(embed_descriptions, model=lm, permuted=permuted, device=device)
    owners = [name for name, group in zip(classes, sentences) for _ in group]
    by_class = embed(named, classes=owners).split([len(group) for group in sentences])
    text = torch.stack([vectors.mean(0) for vectors in by_class])
    return mixed_rows(text, embed(definitions), rows)


def fitted_weight(features: Tensor, labels: Tensor, rows: Tensor) -> float:
    """Half the weight that ridge regression gives `rows` as its prior: a trained head learns the rest by itself."""
    shown, labels = labels.unique(return_inverse=True)
    if len(shown) < 2:
        return 0.0
    targets = F.one_hot(labels).float()
    found = solve(features, targets, rows[shown])
    return min(MOST_WEIGHT, found.prior_weight * sharpness(found.held_out, targets[found.rows]) / 2)


def bridge_classifier(
    classes: list[str],
    descriptions: list[str],
    backbone: str = "resnet18",
    model: str = "minilm",
    weight: float = FIXED_WEIGHT,
) -> Bridge:
    """For your own model: fixed logits of the pretrained `backbone`'s pooled features, from a description a class."""
    if len(classes) != len(descriptions):
        raise UserError(f"{len(classes)} classes have {len(descriptions)} descriptions: give one for each")
    rows = bridge_rows(classes, [[text] for text in descriptions], pretrained_name(backbone), model, False)
    bridge = Bridge(*rows.shape)
    bridge.weight.copy_(weight * rows)
    return bridge


class BridgeSettings(Settings):
    """bridge"""

    lambda_bridge: float | None = flag(type=non_negative, metavar="WEIGHT", help="of its logits (default: fitted)")


class Bridged(Method):
    args: BridgeSettings
    settings = BridgeSettings
    needs_pretrained = True

    def borrowed(self) -> dict[str, Any]:
        return {"text_control": self.args.text_control} | description_settings(self.args, self.data)

    def build(self, spec: dict[str, Any]) -> Classifier:
        args = self.args
        data = self.data
        model = super().build(spec | {"bridge": True})
        rows = bridge_rows(data.classes, sentences(args, data), args.backbone, args.lm, args.lm_rand, self.device)
        if args.text_control == "shuffled":
            rows = rows[derangement(len(rows), args.seed)]
        elif args.text_control:
            rows = meaningless_vectors(args.text_control, len(rows), rows.shape[1], args.seed) * rows[0].norm()
        self.rows = rows
        self.bridge = cast(Bridge, model.bridge)
        weight = FIXED_WEIGHT if args.lambda_bridge is None else args.lambda_bridge
        self.bridge.weight.copy_(weight * rows)
        return model

    def preview(self, features_of: Callable[[Images], Tensor], labelled: Images) -> dict[str, Any]:
        if self.args.lambda_bridge is not None:
            return {}
        classes_in_turn = rank_in_class(labelled.labels, seed=0).argsort(stable=True)
        sample = labelled.take(classes_in_turn[:WEIGHED_ON])
        weight = fitted_weight(features_of(sample), sample.labels, self.rows)
        self.bridge.weight.copy_(weight * self.rows)
        return {"text_weight": weight}

    def forward(self, features: Tensor) -> Tensor:
        self.bridge.observe(features)
        return features

    def loss(self, classification: Tensor, outputs: Outputs, labels: Tensor, aligned: int | None) -> Tensor:
        return classification + self.tally.add("soft_labels", self.bridge.loss(outputs.logits, outputs.features))
