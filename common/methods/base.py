"""The baseline: a backbone, a linear head and cross-entropy. Every other method overrides what it changes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..data import Dataset, Images
from ..hub.names import resolve_lm
from ..model import Classifier
from ..settings import Settings
from ..system.devices import choose_device
from ..system.files import digest
from ..text import describe
from .tally import Tally


class Outputs(NamedTuple):
    logits: Tensor
    features: Tensor
    embeddings: Tensor  # what the method's `forward` made of the features

    def rows(self, start: int, stop: int) -> "Outputs":
        return Outputs(*(tensor[start:stop] for tensor in self))


class Method(nn.Module):
    """Its own layers and tables are trained and checkpointed, and are not part of the saved model."""

    settings: type[Settings] = Settings  # a subclass of that holds the method's flags
    rate = "baseline"  # its row of a recipe's rates
    needs_pretrained = False
    learns_unlabelled = False  # whether it has an `unlabelled_loss`
    # For `langguide verify`:
    control: str | None = None  # the flags that take its language out. By default, shuffled text
    weight: str | None = None  # the setting that is tuned beside the rate. By default, its first that is a float
    grid: ClassVar[dict[str, list] | None] = None  # the values to try of each setting, in place of rates by weights

    def __init__(self, args: Settings, data: Dataset) -> None:
        super().__init__()
        self.args = args
        self.data = data
        self.device = choose_device(args.device)
        self.generator = torch.Generator(self.device).manual_seed(args.seed + 1)  # for its draws; checkpointed
        self.tally = Tally()  # `self.tally.add(name, term)` puts a term of its loss in the log

    @staticmethod
    def recipe(settings: dict[str, Any]) -> dict[str, Any]:
        """What it changes in a script's recipe, given the settings so far."""
        return {}

    def borrowed(self) -> dict[str, Any]:
        """The settings that it reads of the language's, and of other methods'. A subclass need not say."""
        return {}

    def recorded(self) -> dict[str, Any]:
        """What its run's key holds beyond the settings: a hash of a file, say."""
        return {}

    def build(self, spec: dict[str, Any]) -> Classifier:
        """Load its text and make its layers. Returns the model, whose `spec` it may add to."""
        return Classifier(spec, pretrained=self.args.pretrained)

    def preview(self, features_of: Callable[[Images], Tensor], labelled: Images) -> dict[str, Any]:
        """Called before training, with the labelled images that it starts on. What it returns joins the run's `env`."""
        return {}

    def forward(self, features: Tensor) -> Tensor:
        """Called once a training step, on the whole batch."""
        return features

    def loss(self, classification: Tensor, outputs: Outputs, labels: Tensor, aligned: int | None) -> Tensor:
        """The whole loss of labelled images. A loss between images may use only the first `aligned`."""
        return classification

    def unlabelled_loss(self, outputs: Outputs, guesses: Tensor) -> Tensor:
        raise NotImplementedError


def sentences(args: Settings, data: Dataset) -> list[list[str]]:
    """For each class, its descriptions."""
    return describe(data.name, data.classes, data.wnids, args.descriptions)


def description_settings(args: Settings, data: Dataset) -> dict[str, Any]:
    return {
        "lm": resolve_lm(args.lm),
        "lm_rand": args.lm_rand,
        "descriptions": Path(args.descriptions).name,
        "text_hash": digest(sentences(args, data)),
    }
