"""Scoring a model, always in float32 and eval mode. Accuracies are percentages."""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn

from ..data import Dataset, Images
from ..data.augment import eval_views
from ..data.splits import sample_of
from ..model import Classifier
from ..runs import Run
from ..system.errors import Diverged
from ..system.files import read_json
from ..train import Feed, feed_for

# What one batch's activations may take.
CPU_BYTES = 256 << 20
GPU_BYTES = 2 << 30
LOGGED_IMAGES = 1000  # held-out ones, scored after each epoch. All of them could take as long as the epoch


@torch.no_grad()
def batch_size(model: Classifier, backward: bool = False) -> int:
    """How many images `model`, in eval mode, can take at once.

    A forward pass holds a few layers' outputs at a time, and one that will be differentiated holds them all.
    """
    sizes: list[int] = []

    def count(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and not any(layer.children()):
            sizes.append(output.nbytes)

    with nn.modules.module.register_module_forward_hook(count):
        model(torch.zeros(1, 3, model.image_size, model.image_size, device=model.device))
    needed = sum(sizes) if backward else 4 * max(sizes)
    return max(1, (CPU_BYTES if model.device.type == "cpu" else GPU_BYTES) // needed)


@torch.no_grad()
def outputs_of(
    model: Classifier, feed: Feed, function: Callable[[Tensor], Tensor] | None = None, ten_crop: bool = False
) -> Tensor:
    """The logits of every image, or `function` of it, on the CPU; with `ten_crop`, the mean over ten views."""
    was_training = model.training
    results = []
    model.eval()
    for batch, _ in feed.in_order(batch_size(model)):
        views = eval_views(batch, model.image_size, ten_crop)
        results.append(torch.stack([(function or model)(view) for view in views]).mean(0))
    model.train(was_training)
    outputs = torch.cat(results).cpu()
    if not outputs.isfinite().all():
        raise Diverged("the model's outputs are not finite, so it has no accuracy: train it again with a lower --lr")
    return outputs


def percent(hits: Tensor) -> float:
    return 100 * hits.double().mean().item()


def accuracy(model: Classifier, feed: Feed, ten_crop: bool = False) -> float:
    return percent(outputs_of(model, feed, ten_crop=ten_crop).argmax(1) == feed.images.labels)


def validation(run: Run, model: Classifier, tests: list[Images]) -> Callable[[], dict[str, float]] | None:
    """A function that scores a sample of `tests` for each epoch's log. None, unless they are held out for tuning."""
    config = run.config
    if not (config.get("val_fraction") or config.get("tune_fraction") or config.get("test_part") == "tune"):
        return None
    each = math.ceil(LOGGED_IMAGES / len(tests))
    feeds = [feed_for(model, images.take(sample_of(images.labels, each))) for images in tests]
    return lambda: {"val_accuracy": mean(accuracy(model, feed) for feed in feeds)}


def group_members(images: Images, classes: list[str], groups: list[str]) -> dict[str, Tensor]:
    """A mask over each group. One that holds several classes, as a background does, is divided by class."""
    if images.groups is None:
        return {}
    members = {}
    for group in images.groups.unique().tolist():
        inside = images.groups == group
        labels = images.labels[inside].unique().tolist()
        for label in labels:
            name = groups[group] if len(labels) == 1 else f"{classes[label]}, {groups[group]}"
            members[name] = inside & (images.labels == label)
    return members


def scores_of(predicted: Tensor, images: Images, data: Dataset) -> dict[str, Any]:
    """`accuracy`, and where the images have groups, that of each and of the worst."""
    hits = predicted == images.labels
    metrics: dict[str, Any] = {"accuracy": percent(hits)}
    if members := group_members(images, data.classes, data.groups):
        metrics["groups"] = {name: percent(hits[inside]) for name, inside in members.items()}
        metrics["worst_group"] = min(metrics["groups"].values())
    if data.name == "cifar100" and not hits.all():
        metrics["near_misses"] = near_misses(predicted[~hits], images.labels[~hits], data.classes)
    return metrics


def near_misses(predicted: Tensor, labels: Tensor, classes: list[str]) -> float:
    """The share of these mistakes that stay inside the true class's superclass, on CIFAR-100."""
    table = read_json(Path(__file__).with_name("superclasses.json"))["superclasses"]
    place_of = {name: place for place, names in enumerate(table.values()) for name in names.split()}
    superclass = torch.tensor([place_of.get(name, -1 - label) for label, name in enumerate(classes)])
    return percent(superclass[predicted] == superclass[labels])


def restricted(logits: Tensor, classes: Tensor) -> Tensor:
    """`logits` with every other class ruled out."""
    masked = torch.full_like(logits, -torch.inf)
    masked[:, classes] = logits[:, classes]
    return masked


def cka(first: Tensor, second: Tensor) -> float:
    """Linear centred kernel alignment of two descriptions of the same examples, [n, d1] and [n, d2]."""
    x, y = (rows.double() - rows.double().mean(0) for rows in (first, second))
    return ((x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm())).item()
