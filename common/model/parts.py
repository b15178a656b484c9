"""The layers that a stored model may have beside its backbone and head. Their names are part of its format."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PIXELS = ("grey", "edges")


def without_colour(images: Tensor, pixels: str) -> Tensor:
    """The images' brightness, or the length of its Sobel gradient (as in Jain et al., 2022), in all three channels."""
    red, green, blue = images.split(1, dim=1)
    shown = 0.299 * red + 0.587 * green + 0.114 * blue
    if pixels == "edges":
        padded = F.pad(shown, (1, 1, 1, 1), mode="replicate")
        across = padded[..., 2:] - padded[..., :-2]
        down = padded[..., 2:, :] - padded[..., :-2, :]
        across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
        down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
        shown = (across**2 + down**2 + 1e-8).sqrt()  # at exactly zero an attack would get no finite gradient
    return shown.expand_as(images)


def neck(inputs: int, block: nn.Module | None, width: int, outputs: int) -> nn.Module:
    """ImLG's frozen block between its two trained layers."""
    into = nn.Linear(inputs, width)
    out_of = nn.Linear(width, outputs)
    return nn.Sequential(OrderedDict(into=into, block=block or nn.Identity(), out_of=out_of))


def adapter(width: int) -> nn.Module:
    """What is trained on a frozen backbone. Its output is added to the features, and starts at zero."""
    last = nn.Linear(width, width)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), last)


class Bridge(nn.Module):
    """Fixed logits of the features' departure from their mean in training."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.zeros(classes, width))
        self.centre = nn.Buffer(torch.zeros(width))
        self.steps = nn.Buffer(torch.zeros(()))

    @torch.no_grad()
    def observe(self, features: Tensor) -> None:
        """Keep a running mean over about the last hundred batches."""
        self.steps.add_(1)
        share = self.steps.reciprocal().clamp(min=0.01)
        self.centre.lerp_(features.float().mean(0), share)

    def loss(self, logits: Tensor, features: Tensor) -> Tensor:
        """Cross-entropy with these logits' softmax, at a tenth of the weight of true labels."""
        soft_labels = self(features.detach()).float().softmax(1)
        return 0.1 * F.cross_entropy(logits.float(), soft_labels)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features - self.centre, self.weight)


class Familiarity(nn.Module):
    """How well features match the nearest of some fixed landmarks, one for each class."""

    def __init__(self, landmarks: int, width: int) -> None:
        super().__init__()
        self.landmarks = nn.Buffer(torch.zeros(landmarks, width))
        self.threshold = nn.Buffer(torch.tensor(torch.nan))  # below it an image is unfamiliar; NaN if none is known

    def forward(self, features: Tensor) -> Tensor:
        return (features @ self.landmarks.T).amax(1)
