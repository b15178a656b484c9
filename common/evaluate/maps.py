"""Where a model looks: Grad-CAM, and the activations after each block."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import Images
from ..data.augment import eval_views
from ..model import Classifier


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


def as_map(model: Classifier, values: Tensor) -> Tensor:
    """A value a token, [N, T], as image-sized maps whose peak is 1."""
    values = values[:, model.backbone.prefix :]
    maps = values.unflatten(1, (1, math.isqrt(values.shape[1]), -1))
    maps = F.interpolate(maps, model.image_size, mode="bilinear")[:, 0]
    return maps / maps.amax((1, 2), keepdim=True).clamp(min=1e-12)


def grad_cam(model: Classifier, images: Tensor) -> tuple[Tensor, Tensor]:
    """The maps for the predicted classes, and those classes."""
    backbone = model.backbone
    # A ViT reads only its class token, so the last block's patches have no gradient: take the block before.
    layer = list(backbone.stages().values())[-2] if backbone.prefix else backbone
    with watching({"layer": layer}) as seen, torch.enable_grad():
        best, predicted = model(images.clone().requires_grad_()).max(1)
        (gradient,) = torch.autograd.grad(best.sum(), seen["layer"])
    weights = gradient[:, backbone.prefix :].mean(1, keepdim=True)
    return as_map(model, (seen["layer"].detach() * weights).sum(2).relu()), predicted


@torch.no_grad()
def activation_maps(model: Classifier, images: Tensor) -> dict[str, Tensor]:
    """How far each position's features lie from the image's mean, after each block of the backbone and of ImLG."""
    modules = model.backbone.stages()
    if model.spec["imlg"] in ("block", "no-block") and not model.spec["freeze"]:
        modules |= dict(zip(["linear in", "LM block", "linear out"], model.neck.children()))
    with watching(modules) as seen:
        model(images)
    tokens = {name: model.backbone.as_tokens(output) for name, output in seen.items()}
    return {name: as_map(model, (rows - rows.mean(1, keepdim=True)).norm(dim=2)) for name, rows in tokens.items()}


def overlay(images: Tensor, maps: Tensor) -> Tensor:
    from matplotlib import colormaps

    colours = torch.from_numpy(colormaps["turbo"](maps.cpu().numpy())[..., :3]).permute(0, 3, 1, 2)
    return (images.cpu() + colours) / 2


def examples(model: Classifier, images: Images, seed: int, count: int = 8) -> tuple[Tensor, Images]:
    """Pictures for a sheet, spread over the groups. The seed alone picks them, so all methods show the same ones."""
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
    if images.groups is not None:
        groups = images.groups.unique()
        order = torch.cat([order[images.groups[order] == group][: max(1, count // len(groups))] for group in groups])
    chosen = images.take(order[:count])
    pixels = chosen.read(range(len(chosen)), model.spec["stored_size"])
    return eval_views(pixels, model.image_size)[0].to(model.device), chosen
