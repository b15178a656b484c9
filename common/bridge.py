"""`--method bridge`: a classifier for new classes, made from text and a pretrained backbone's own ImageNet head.

That head has a row of weights for each ImageNet class, and WordNet says what each class is. A new class gets the mean
of the rows whose definitions read like its description. These fixed logits teach the trained head, as soft labels.
They are added to its own only when the model predicts, so that fitting a few images cannot cancel them.
"""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backbones import timm_model
from .errors import UserError
from .files import cached, digest
from .text import embed_descriptions

TEMPERATURE = 0.07  # of the softmax over text cosines
TEACHING = 0.1  # the weight of the soft labels, beside 1 for the true ones


def imagenet_head(backbone: str) -> tuple[Tensor, list[str]]:
    """The weights of the pretrained classifier, and the name and definition of each row's class."""
    from safetensors.torch import load_file, save_file
    from timm.data import ImageNetInfo, infer_imagenet_subset

    def write(path: Path) -> None:
        with torch.random.fork_rng([]):
            head = timm_model(backbone, pretrained=True).get_classifier()
        if not isinstance(head, nn.Linear) or not infer_imagenet_subset({"num_classes": head.out_features}):
            raise UserError(f"--method bridge needs an ImageNet classifier, which {backbone} lacks: try resnet18")
        save_file({"weight": head.weight.detach()}, path)

    weight = load_file(cached(f"heads/{digest(backbone)}.safetensors", write))["weight"]
    info = ImageNetInfo(str(infer_imagenet_subset({"num_classes": len(weight)})))
    return weight, [info.index_to_description(index, detailed=True) for index in range(len(weight))]


def mixed_rows(text: Tensor, known_text: Tensor, known_rows: Tensor) -> Tensor:
    """For each row of `text`, a mean of `known_rows` that favours similar text, at a typical row's length."""
    centre, rows = known_text.mean(0), known_rows - known_rows.mean(0)
    cosines = F.normalize(text - centre) @ F.normalize(known_text - centre).T
    return F.normalize((cosines / TEMPERATURE).softmax(1) @ rows) * rows.norm(dim=1).mean()


def bridge_rows(
    classes: list[str],
    sentences: list[list[str]],
    backbone: str,
    lm: str,
    permuted: bool,
    device: torch.device | str = "cpu",
) -> Tensor:
    """Classifier weights [classes, features]. Each sentence is read as "name: sentence", as the definitions are."""
    rows, definitions = imagenet_head(backbone)
    named = [f"{name.replace('_', ' ')}: {sentence}" for name, group in zip(classes, sentences) for sentence in group]
    embed = partial(embed_descriptions, model=lm, permuted=permuted, device=device)
    by_class = embed(named).split([len(group) for group in sentences])
    text = torch.stack([vectors.mean(0) for vectors in by_class])
    return mixed_rows(text, embed(definitions), rows)


class Bridge(nn.Module):
    """Fixed logits of the features' departure from their mean in training."""

    weight: Tensor
    centre: Tensor
    steps: Tensor

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(classes, width))
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("steps", torch.zeros(()))

    @torch.no_grad()
    def observe(self, features: Tensor) -> None:
        """Keep a running mean over about the last hundred batches."""
        self.steps += 1
        self.centre.lerp_(features.float().mean(0), self.steps.reciprocal().clamp(min=0.01))

    def loss(self, logits: Tensor, features: Tensor) -> Tensor:
        return TEACHING * F.cross_entropy(logits.float(), self(features.detach()).float().softmax(1))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features - self.centre, self.weight)
