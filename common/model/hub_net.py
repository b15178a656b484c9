"""Vision models of the transformers library, behind the two calls that timm's models have."""

import inspect
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..hub.files import read_config
from ..system.errors import UserError
from ..system.files import writing
from ..text.encoders import loading, quiet
from ..text.towers import has_two_towers

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# Entries of a configuration that make transformers fetch or run something else.
UNSAFE = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config", "backbone")


class StoredByHubNames(nn.Module):
    """Stores a `model` of transformers under the hub's names for its weights, which no new version changes."""

    model: Any

    def to_stored(self) -> dict[str, Tensor]:
        with tempfile.TemporaryDirectory() as scratch, quiet():
            try:
                with writing(Path(scratch)):
                    self.model.save_pretrained(scratch)
            except SafetensorError as error:
                raise UserError(f"cannot write the model in {scratch} ({error}): make room, or set TMPDIR") from None
            files = Path(scratch).glob("*.safetensors")
            return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


class HubNet(StoredByHubNames):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        getattr(model, "vision_model", model).use_head = False  # or SigLIP would pool twice
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        names = [name.rpartition(".")[2] for name, _ in model.named_parameters()]
        self.num_prefix_tokens = sum(name in ("cls_token", "class_embedding", "distillation_token") for name in names)
        self.num_prefix_tokens += getattr(model.config, "num_register_tokens", 0)
        lists = ((name, part) for name, part in self.named_modules() if isinstance(part, nn.ModuleList))
        name, blocks = next(lists, ("", ()))
        self.feature_info = [{"module": f"{name}.{index}"} for index in range(len(blocks))]

    def forward_features(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images, **self.options).last_hidden_state

    def forward_head(self, tokens: Tensor, pre_logits: bool) -> Tensor:
        """What the model's own classifier, or its text tower, is matched with."""
        model = self.model
        tower = getattr(model, "vision_model", model)
        if tokens.ndim == 4:
            return getattr(model, "layernorm", nn.Identity())(tokens.mean((2, 3)))  # ConvNeXt has one
        if hasattr(model, "visual_projection"):  # CLIP
            return model.visual_projection(tower.post_layernorm(tokens[:, 0]))
        if hasattr(tower, "head"):  # SigLIP. In any other memory order, its frozen weights are copied for each token
            return tower.head(tokens.transpose(0, 1).contiguous().transpose(0, 1))
        if getattr(model.config, "use_mean_pooling", False):  # BEiT
            return model.pooler(tokens)
        return tokens[:, 0] if self.num_prefix_tokens else tokens.mean(1)


def network(config: Any) -> tuple[Any, dict[str, Any]]:
    """The class that gives a configuration's image features, and its options."""
    import transformers

    if config.model_type == "clip_vision_model":
        return transformers.CLIPVisionModelWithProjection, {}
    kind: Any = transformers.MODEL_MAPPING.get(type(config), None)
    if has_two_towers(config.model_type):
        return kind, {}
    if kind is None or kind.main_input_name != "pixel_values":
        raise ValueError(f"{config.model_type} is not a vision model")
    # A ViT's pooler is a layer that its classifier never trained.
    untrained = "add_pooling_layer" in inspect.signature(kind).parameters and hasattr(config, "pooler_act")
    return kind, {"add_pooling_layer": False} if untrained else {}


def safe_config(entries: dict[str, Any]) -> Any:
    import transformers

    def safe(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if not key.startswith(("_", *UNSAFE))}

    entries = json.loads(json.dumps(entries), object_hook=safe)
    if entries["model_type"].startswith("timm"):
        raise ValueError("it wraps a timm model, which has a name of its own")
    return transformers.AutoConfig.for_model(**entries)


def load_pretrained(config: Any, path: str | None, **source: Any) -> Any:
    kind, options = network(config)
    options |= {"config": config, "dtype": torch.float32, "output_loading_info": True}
    model, report = kind.from_pretrained(path, **options, **source)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"its weights lack {missing[0]}")
    return model


def vision_config(name: str) -> dict[str, Any]:
    """The configuration of the model's image tower, defaults included; of both towers where it cannot stand alone."""
    with loading(name):
        whole = safe_config(read_config(name))
    stands_alone = whole.model_type in ("clip", "siglip") or not has_two_towers(whole.model_type)
    entries = (getattr(whole, "vision_config", whole) if stands_alone else whole).to_dict()
    if whole.model_type == "clip":  # the image half of a two-tower configuration may hold a stale default
        entries["projection_dim"] = whole.projection_dim
    if "mask_ratio" in entries:  # MAE hides patches even at test time
        entries["mask_ratio"] = 0.0
    return {key: value for key, value in entries.items() if not key.startswith(("_", "id2label", "label2id"))}


def build_model(config: dict[str, Any], weights_of: str | None) -> Any:
    if weights_of is None:
        settings = safe_config(config)
        kind, options = network(settings)
        return kind(settings, **options)
    with loading(weights_of) as path:
        return load_pretrained(safe_config(config), path)


def stored_model(config: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    """From what `StoredByHubNames.to_stored` gave. The model gets copies, which no later write to a file can reach."""
    copies = {name: tensor.clone() for name, tensor in weights.items()}
    with quiet():
        return load_pretrained(safe_config(config), None, state_dict=copies)


@torch.no_grad()
def library_features(name: str, model: Any, pixels: Tensor) -> list[Tensor]:
    """What transformers itself calls an image's features: its pooled output, or else its classifiers' inputs."""
    import transformers

    output = model.eval()(pixel_values=pixels)
    for field in ("image_embeds", "pooler_output"):
        if output.get(field) is not None:
            return [output[field].flatten(1)]
    if "ForImageClassification" not in str(read_config(name).get("architectures")):
        return []

    with loading(name) as path:
        config = safe_config(read_config(name))
        whole = transformers.AutoModelForImageClassification.from_pretrained(path, config=config, dtype=torch.float32)
    inputs: list[Tensor] = []
    for place, layer in whole.named_modules():
        if isinstance(layer, nn.Linear) and "classifier" in place:
            layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    whole.eval()(pixel_values=pixels)
    return inputs


def classifier_rows(name: str) -> Tensor | None:
    """The weights of the model's last layer, if that is a classifier of ImageNet's classes in their usual order."""
    import transformers

    if not str(read_config(name).get("id2label", {}).get("0")).startswith(("tench", "organism")):
        return None
    with loading(name) as path:
        config = safe_config(read_config(name))
        model = transformers.AutoModelForImageClassification.from_pretrained(path, config=config, dtype=torch.float32)
    weight = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1].weight.detach()
    return weight[:, : config.hidden_size] if config.model_type.startswith("dinov2") else weight  # the class token's
