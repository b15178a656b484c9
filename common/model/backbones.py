"""Image encoders with one interface: pixels in [0,1] to tokens [N, T, width], and tokens to pooled features."""

import json
import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data.resizing import SQUASH, Resizing, resize
from ..hub.files import local_hash, read_config, weight_files
from ..system.errors import UserError, did_you_mean
from ..system.files import cached, digest, read_json, tensor_digest
from ..text.towers import OPEN_CLIP_CONFIG, has_two_towers, is_open_clip
from . import preprocessing
from .hub_net import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    HubNet,
    build_model,
    classifier_rows,
    library_features,
    stored_model,
    vision_config,
)
from .parts import without_colour
from .preprocessing import Preprocessing
from .whole_nets import TwoTowerNet, build_open_clip_net

CACHE_FORMAT = 1  # raise it with any change to how a backbone's input is found
MOST_PIXELS = 2048  # along an image's side
# name: (block, blocks a stage, stem width). From scratch they have the paper's 3x3 stride-1 stem and no max-pool.
RESNETS = {
    "resnet18": ("BasicBlock", (2, 2, 2, 2), 64),
    "resnet18-quarter": ("BasicBlock", (2, 2, 2, 2), 16),
    "resnet50": ("Bottleneck", (3, 4, 6, 3), 64),
}
VITS = {"vit-tiny": "vit_tiny_patch16_224", "vit-small": "vit_small_patch16_224"}
CONFIGS = ("config.json", OPEN_CLIP_CONFIG)  # a model's folder has one
WEIGHTS = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.tv_in1k", **VITS}


class SeveralBranches(Exception):
    """The network gives a list of token sets, as CoaT and CrossViT do."""


class Backbone(nn.Module):
    """`net` has timm's `forward_features` and `forward_head`. `stages` names its blocks, in order."""

    architecture: dict[str, Any] | None = None  # of one from the hub or a folder: what rebuilds it without either
    bgr = False  # whether `net` takes blue first
    pixels: str | None = None  # what it is shown in place of the colours

    def __init__(self, net: Any, image_size: int, stages: list[str], mean: tuple, std: tuple) -> None:
        super().__init__()
        self.net = net
        self.stage_names = stages
        self.mean = nn.Buffer(torch.tensor(mean).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(std).view(3, 1, 1))
        self.prefix = getattr(net, "num_prefix_tokens", 0)  # a ViT's class token
        self.channels_first = getattr(net, "output_fmt", "NCHW") == "NCHW"
        with torch.no_grad():
            output = net.eval().forward_features(torch.zeros(1, 3, image_size, image_size))
            if not isinstance(output, Tensor):
                raise SeveralBranches
            self.grid = output.ndim == 4
            tokens = self.as_tokens(output)
            _, self.length, self.width = tokens.shape
            self.pooled_width = self.pool(tokens).shape[1]
        net.train()

    def as_tokens(self, output: Tensor) -> Tensor:
        if output.ndim == 3:
            return output
        return (output.permute(0, 2, 3, 1) if self.channels_first else output).flatten(1, 2)

    def forward(self, images: Tensor) -> Tensor:
        if self.pixels:
            images = without_colour(images, self.pixels)
        if self.bgr:
            images = images.flip(1)
        images = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        return self.as_tokens(self.net.forward_features(images))

    def pool(self, tokens: Tensor) -> Tensor:
        if self.grid:
            tokens = tokens.unflatten(1, (math.isqrt(self.length), -1))
            tokens = tokens.permute(0, 3, 1, 2) if self.channels_first else tokens
        return self.net.forward_head(tokens, pre_logits=True)

    def fingerprint(self) -> str:
        """Tells these weights from any others, by a sample of each tensor."""
        samples = [tensor.flatten()[:: 1 + tensor.numel() // 1000].float() for tensor in self.state_dict().values()]
        weights = digest(tensor_digest(torch.cat(samples)), self.bgr, self.prefix)
        return digest(weights, self.pixels) if self.pixels else weights

    def stages(self) -> dict[str, nn.Module]:
        modules = dict(self.net.named_modules())
        return {name: modules[name] for name in self.stage_names if name in modules}


class SmallImageResNet(nn.Sequential):
    def __init__(self, block_name: str, depths: tuple[int, ...], stem: int) -> None:
        from torchvision.models import resnet

        super().__init__()
        block = getattr(resnet, block_name)
        width = stem
        self.stem = nn.Sequential(resnet.conv3x3(3, stem), nn.BatchNorm2d(stem), nn.ReLU(inplace=True))
        for stage, depth in enumerate(depths):
            planes = stem * 2**stage
            stride = 2 if stage else 1
            out = planes * block.expansion
            shortcut = None
            if out != width:
                shortcut = nn.Sequential(resnet.conv1x1(width, out, stride), nn.BatchNorm2d(out))
            blocks = [block(width, planes, stride, shortcut)]
            blocks += [block(out, planes) for _ in range(depth - 1)]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
            width = out

    def forward_features(self, images: Tensor) -> Tensor:
        return self(images)

    def forward_head(self, maps: Tensor, pre_logits: bool) -> Tensor:
        return maps.mean((2, 3))


def pretrained_name(name: str) -> str:
    if name == "resnet18-quarter":
        raise UserError("--backbone resnet18-quarter has no pretrained weights: use resnet18 or a timm name")
    return WEIGHTS.get(name, name)


def source_of(name: str) -> str | None:
    """The hub id or folder that `--backbone` names, or None for one of timm's or this project's names."""
    source = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")
    if name in RESNETS or name in VITS:
        return None
    if source != name or "/" in name or any(Path(name, file).is_file() for file in CONFIGS):
        return str(Path(source).expanduser()) if source.startswith("~") else source
    return None


def is_timm(source: str) -> bool:
    if is_open_clip(source):
        return False
    return "model_type" not in read_config(source) and "architecture" in read_config(source)


def weights_key(name: str) -> str:
    """Tells one backbone's pretrained weights from another's, even where a folder's files were replaced."""
    source = source_of(name)
    return local_hash(source) if source and Path(source).is_dir() else name


def require_known(name: str) -> None:
    import timm

    if not timm.is_model(name):
        choices = f"{', '.join([*RESNETS, *VITS])}, a timm name, a hub id or a model's folder"
        guess = did_you_mean(name, [*RESNETS, *VITS, *timm.list_models()])
        raise UserError(f"--backbone {name} is unknown: use {choices}{guess}")


def timm_config(name: str) -> dict[str, Any]:
    import timm

    if source := source_of(name):
        return read_config(source).get("pretrained_cfg", read_config(source))
    require_known(name)
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UserError(f"--backbone {name} is unknown: {error}") from None
    return config.to_dict() if config else {}


def own_input(name: str) -> Preprocessing:
    """The input that the backbone's weights were trained on. Finding it takes seconds of imports, so it is cached."""
    key = digest(CACHE_FORMAT, weights_key(name), *map(version, ("timm", "transformers")))
    path = cached(f"inputs/{key}.json", lambda path: path.write_text(json.dumps(find_input(name))))
    size, mean, std, resizing, bgr = read_json(path)
    return Preprocessing(size, tuple(mean), tuple(std), Resizing(*resizing), bgr)


def find_input(name: str) -> Preprocessing:
    source = source_of(name)
    if source and is_open_clip(source):
        return preprocessing.of_open_clip(name, read_config(source, OPEN_CLIP_CONFIG))
    if source and not is_timm(source):
        vision_config(source)  # a model that cannot be read is named before its processor is
        return preprocessing.of_transformers(source)
    return preprocessing.of_timm(name, timm_config(pretrained_name(name)))


def own_size(name: str) -> int:
    return own_input(name).size


def frozen_resizing(name: str) -> Resizing:
    """Under --freeze, a backbone from the hub or a folder brings its own. One of timm's names takes the recipe's."""
    return own_input(name).resizing if source_of(name) else SQUASH


def timm_model(name: str, pretrained: bool, **options: Any) -> Any:
    import timm

    source = source_of(name)
    if not source:
        require_known(name)
    place = f"local-dir:{weight_files(source)[0].parent}" if source else name
    try:
        return timm.create_model(place, pretrained=pretrained, **options)
    except Exception as error:  # timm and the hub's client share no error type
        cause = str(error).strip().partition("\n")[0]
        remedy = "check the name and the network, or run `langguide prepare` where there is one"
        raise UserError(f"--backbone {name} could not be loaded ({cause}): {remedy}") from None


def pretrained_classifier(name: str) -> Tensor | None:
    """The weights of the linear layer that follows the backbone's pooled features, if it has one."""
    source = source_of(name)
    if source and is_open_clip(source):
        return None
    if source and not is_timm(source):
        return classifier_rows(source)
    head = timm_model(name, pretrained=True).get_classifier()
    return head.weight.detach() if isinstance(head, nn.Linear) else None


def as_backbone(name: str, net: Any, image_size: int, mean: tuple, std: tuple) -> Backbone:
    info = getattr(net, "feature_info", [])
    try:
        return Backbone(net, image_size, [stage["module"] for stage in getattr(info, "info", info)], mean, std)
    except SeveralBranches:
        raise preprocessing.refusal(name, "it gives several sets of tokens for an image") from None
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"--backbone {name} cannot take {image_size} px ({error}): change --image-size") from None


def hub_net(config: dict[str, Any], model: Any, prefix: int | None = None) -> nn.Module:
    if has_two_towers(config["model_type"]):
        return TwoTowerNet(model)
    net = HubNet(model)
    net.num_prefix_tokens = prefix or net.num_prefix_tokens
    return net


def rebuild_backbone(
    name: str, image_size: int, architecture: dict[str, Any], stored: dict[str, Tensor] | None
) -> Backbone:
    """A backbone from the hub or a folder, ready for its stored weights and normalisation.

    One of transformers is built with its `stored` weights, which saves drawing random ones.
    """
    if "transformers" in architecture:
        config = architecture["transformers"]
        model = stored_model(config, stored) if stored else build_model(config, None)
        net = hub_net(config, model, architecture.get("prefix"))
    elif "open_clip" in architecture:
        net = build_open_clip_net(architecture["open_clip"], None)
    else:
        import timm

        options = {key: value for key, value in architecture["options"].items() if not key.startswith("pretrained")}
        net = timm.models.model_entrypoint(architecture["timm"])(pretrained=False, **options)
    backbone = as_backbone(name, net, image_size, IMAGENET_MEAN, IMAGENET_STD)
    backbone.bgr = bool(architecture.get("bgr"))
    return backbone


@torch.no_grad()
def pooling_prefix(name: str, source: str, model: Any) -> int | None:
    """Refuses a model unless we pool it as transformers does. Returns 1 where that takes a first token of its own."""
    size = getattr(model.config, "image_size", None)
    if not isinstance(size, int):
        size = own_size(name)
    pixels = torch.tensor(resize(preprocessing.sample_photo(), size))[None] / 127.5 - 1
    expected = library_features(source, model, pixels)
    net = HubNet(model)
    tokens = net.forward_features(pixels)

    def is_expected(features: Tensor) -> bool:
        alike = [theirs for theirs in expected if theirs.shape == features.shape]
        return any((features - theirs).norm() <= 1e-3 * theirs.norm() for theirs in alike)

    if not expected or is_expected(net.forward_head(tokens, pre_logits=True)):
        return None
    if tokens.ndim == 3 and is_expected(tokens[:, 0]):
        return 1
    raise preprocessing.refusal(name, f"a {model.config.model_type} pools its features in a way of its own")


def transformers_backbone(name: str, source: str, image_size: int, pretrained: bool) -> Backbone:
    config = vision_config(source)
    model = build_model(config, source if pretrained else None)
    wanted = own_input(name)
    prefix = None
    if pretrained and not has_two_towers(config["model_type"]):
        try:
            prefix = pooling_prefix(name, source, model)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise preprocessing.refusal(name, f"it does not run on one image ({error})") from None

    backbone = as_backbone(name, hub_net(config, model, prefix), image_size, wanted.mean, wanted.std)
    backbone.bgr = wanted.bgr
    backbone.architecture = {"transformers": config}
    if prefix:
        backbone.architecture["prefix"] = prefix
    if wanted.bgr:
        backbone.architecture["bgr"] = True
    return backbone


def open_clip_backbone(name: str, source: str, image_size: int, pretrained: bool) -> Backbone:
    config = read_config(source, OPEN_CLIP_CONFIG)["model_cfg"]
    wanted = own_input(name)
    net = build_open_clip_net(config, source if pretrained else None)
    backbone = as_backbone(name, net, image_size, wanted.mean, wanted.std)
    backbone.architecture = {"open_clip": config}
    return backbone


def build_backbone(name: str, image_size: int, pretrained: bool) -> Backbone:
    if name in RESNETS:
        stages = [f"layer{stage}" for stage in (1, 2, 3, 4)]
        return Backbone(SmallImageResNet(*RESNETS[name]), image_size, stages, IMAGENET_MEAN, IMAGENET_STD)
    source = source_of(name)
    if source and is_open_clip(source):
        return open_clip_backbone(name, source, image_size, pretrained)
    if source and not is_timm(source):
        return transformers_backbone(name, source, image_size, pretrained)

    options: dict[str, Any] = {"num_classes": 0}
    if name in VITS:
        name = VITS[name]
        options["patch_size"] = min(16, max(2, image_size // 8))  # 4 at 32 px, 16 at 224
    if timm_config(name).get("fixed_input_size"):
        options["img_size"] = image_size
    net = timm_model(name, pretrained, **options)
    backbone = as_backbone(name, net, image_size, net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
    if source:
        config = read_config(source)
        backbone.architecture = {"timm": config["architecture"], "options": config.get("model_args", {}) | options}
    return backbone
