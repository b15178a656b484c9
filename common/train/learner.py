"""A classifier with its method, and the run that trains them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import Dataset, Images
from ..data.augment import stored_size
from ..devices import choose_device, choose_precision
from ..methods import REGISTRY, Outputs
from ..ranks import gather, shard
from ..recipes import run_config
from ..runs import Run, run_once
from ..runs.inputs import save_inputs
from ..settings import S, Settings
from .features import features_of, feed_for


class Learner(nn.Module):
    def __init__(self, args: Settings, data: Dataset) -> None:
        super().__init__()
        spec = {key: getattr(args, key) for key in ("method", "backbone", "image_size", "freeze")}
        spec |= {"classes": data.classes, "stored_size": stored_size(args.augment, args.image_size)}
        method = REGISTRY[args.method](args, data)
        torch.manual_seed(args.seed)  # every method starts from the same backbone and head
        self.args, self.model, self.method = args, method.build(spec), method

    def forward(self, images: Tensor) -> Outputs:
        features = gather(self.model.features(shard(images)), len(images))
        return Outputs(self.model.head(features), features, self.method(features))

    def with_text(self, loss: Tensor, outputs: Outputs, labels: Tensor, aligned: int | None = None) -> Tensor:
        """A classification `loss`, joined by the method's own."""
        return self.method.loss(loss, outputs, labels, aligned)

    def loss(self, outputs: Outputs, labels: Tensor, aligned: int | None = None) -> Tensor:
        """The whole loss on a labelled batch."""
        return self.with_text(F.cross_entropy(outputs.logits.float(), labels), outputs, labels, aligned)


def fill_caches(args: Settings, data: Dataset, train: list[Images], test: list[Images]) -> None:
    device = choose_device(args.device)
    model = Learner(args, data).to(device).model
    for images in filter(len, train):
        feed_for(model, images, choose_precision(args.precision, device))
    for images in test:
        feed_for(model, images)


def train_once(
    args: S,
    experiment: str,
    data: Dataset,
    images: tuple[list[Images], list[Images]],
    protocol: dict[str, Any],
    work: Callable[[Run[S], Learner], dict[str, Any]],
    *tags: Any,
) -> Run[S]:
    """The finished run with these settings, training and test `images`, and the script's own `protocol`.

    If there is none, `work(run, learner)` gives its metrics.
    """
    if args.prepare:
        fill_caches(args, data, *images)

    def start(run: Run[S]) -> dict[str, Any]:
        run.env |= {"data_source": data.source, "classes": len(data.classes)}
        save_inputs(run.folder, args, images[0])
        learner = Learner(args, data).to(run.device)
        run.env |= learner.method.preview(partial(features_of, learner.model, precision=run.precision), images[0][0])
        return work(run, learner)

    return run_once(args, experiment, run_config(args, data, *images) | protocol, start, *tags)
