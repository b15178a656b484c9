"""Where a model looks: Grad-CAM, and the activations after each block."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import Dataset, Images
from ..data.augment import eval_views
from ..model import Classifier
from ..system.errors import UserError


@contextmanager
def watching(modules: dict[str, nn.Module]) -> Iterator[dict[str, Tensor]]:
    """The latest output of each module, by name."""
    seen: dict[str, Tensor] = {}
    hooks = [
        module.register_forward_hook(lambda _, inputs, output, name=name: seen.update({name: output}))  # type: ignore[misc]
        for name, module in modules.items()
    ]
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()


def as_grid(model: Classifier, output: Any) -> Tensor | None:
    """A layer's output as [N, side, side, channels], or None if its positions cannot be placed in the image."""
    backbone = model.backbone
    if not isinstance(output, Tensor) or hasattr(backbone.net, "unroll"):  # Hiera keeps its tokens in another order
        return None
    if output.ndim == 4:
        _, first, middle, last = output.shape
        channels_first = backbone.channels_first if first == middle == last else middle == last
        output = output.permute(0, 2, 3, 1) if channels_first else output
    elif output.ndim == 3 and (side := math.isqrt(output.shape[1])) ** 2 + backbone.prefix == output.shape[1]:
        output = output[:, backbone.prefix :].unflatten(1, (side, side))
    return output if output.ndim == 4 and output.shape[1] == output.shape[2] > 1 else None


def as_map(model: Classifier, values: Tensor) -> Tensor | None:
    """A value a position, [N, side, side], as image-sized maps from 0 to 1. None if they would show nothing.

    Each starts at its own lowest value. Deep in a network even that is near half of the peak, which would fill the map.
    """
    if not (values.amax((1, 2)) > values.amin((1, 2))).any():
        return None
    maps = F.interpolate(values[:, None], model.image_size, mode="bilinear")[:, 0]
    maps = maps - maps.amin((1, 2), keepdim=True)
    return maps / maps.amax((1, 2), keepdim=True).clamp(min=1e-30)


def no_map(model: Classifier) -> UserError:
    return UserError(f"{model.spec['backbone']} at {model.image_size} px has no grid of features to draw")


def grad_cam(model: Classifier, images: Tensor) -> tuple[Tensor, Tensor]:
    """The maps for the predicted classes, and those classes, from the last layer that gives any.

    For a ViT that is the block before the last: it reads only its class token, so the last patches have no gradient.
    """
    layers = model.backbone.stages() | {"": model.backbone}
    with watching(layers) as seen, torch.enable_grad():
        best, predicted = model(images.clone().requires_grad_()).max(1)
        for output in (seen[name] for name in reversed(layers) if as_grid(model, seen.get(name)) is not None):
            (gradient,) = torch.autograd.grad(best.sum(), output, retain_graph=True, materialize_grads=True)
            values, gradients = (cast(Tensor, as_grid(model, x.detach())) for x in (output, gradient))
            cam = (values * gradients.mean((1, 2), keepdim=True)).sum(3)
            # Where no position counts for the class, show those that count least against it.
            floor = torch.where(cam.amax((1, 2), keepdim=True) > 0, 0, cam.amin((1, 2), keepdim=True))
            if (maps := as_map(model, (cam - floor).relu())) is not None:
                return maps, predicted
    raise no_map(model)


@torch.no_grad()
def activation_maps(model: Classifier, images: Tensor) -> dict[str, Tensor]:
    """How far each position's features lie from the image's mean, after each block of the backbone and of ImLG."""
    modules = model.backbone.stages() or {"backbone": model.backbone}
    modules |= dict(zip(["linear in", "LM block", "linear out"], model.neck.children()))
    with watching(modules) as seen:
        model(images)
    grids = {name: grid for name, output in seen.items() if (grid := as_grid(model, output)) is not None}
    maps = {name: as_map(model, (grid - grid.mean((1, 2), keepdim=True)).norm(dim=3)) for name, grid in grids.items()}
    if not (found := {name: values for name, values in maps.items() if values is not None}):
        raise no_map(model)
    return found


def overlay(images: Tensor, maps: Tensor) -> Tensor:
    from matplotlib import colormaps

    colours = torch.from_numpy(colormaps["inferno"](maps.cpu().numpy())[..., :3]).permute(0, 3, 1, 2)
    return (images.cpu() + colours) / 2


def examples(model: Classifier, images: Images, seed: int, count: int = 8) -> tuple[Tensor, Images]:
    """Pictures for a sheet, spread over the groups. The seed alone picks them, so all methods show the same ones."""
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
    if images.groups is not None:
        groups = images.groups.unique()
        order = torch.cat([order[images.groups[order] == group][: max(1, count // len(groups))] for group in groups])
    chosen = model.as_input(images).take(order[:count])
    pixels = chosen.read(range(len(chosen)), model.spec["stored_size"])
    return eval_views(pixels, model.image_size)[0].to(model.device), chosen


def captions_of(images: Images, data: Dataset) -> list[str]:
    """Each image's group, or else its class."""
    if images.groups is None:
        return [data.classes[label] for label in images.labels]
    return [data.groups[group] for group in images.groups]
