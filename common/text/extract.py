"""Fill an `LMBlock` from a checkpoint, reading only the tensors it needs."""

import json
import pickle
import re
import zipfile
from collections.abc import Callable
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..hub.files import cached_tensors, permute, quantised, read_config, weight_files
from ..hub.names import resolve_lm
from ..system.errors import UserError, note
from .block import ACTIVATIONS, LMBlock, build_block

FAMILIES = {
    "bert": "bert",
    "roberta": "bert",
    "xlm-roberta": "bert",
    "clip": "clip",
    "clip_text_model": "clip",
    "llama": "llama",
}

# Our name for each part of a layer: its name in BERT, in CLIP and in Llama checkpoints.
LAYER_PARTS = {
    "query": ("attention.self.query", "self_attn.q_proj", "self_attn.q_proj"),
    "key": ("attention.self.key", "self_attn.k_proj", "self_attn.k_proj"),
    "value": ("attention.self.value", "self_attn.v_proj", "self_attn.v_proj"),
    "out": ("attention.output.dense", "self_attn.out_proj", "self_attn.o_proj"),
    "attention_norm": ("attention.output.LayerNorm", "layer_norm1", "input_layernorm"),
    "gate": (None, None, "mlp.gate_proj"),
    "up": ("intermediate.dense", "mlp.fc1", "mlp.up_proj"),
    "down": ("output.dense", "mlp.fc2", "mlp.down_proj"),
    "mlp_norm": ("output.LayerNorm", "layer_norm2", "post_attention_layernorm"),
}
TOKEN_TYPES = "embeddings.token_type_embeddings.weight"

# A CLIP config may leave out whatever equals these.
CLIP_DEFAULTS = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_hidden_layers": 12,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
}


def load_block(model: str, *, permuted: bool = False, whole: bool = False) -> LMBlock:
    """The frozen last block of `model` (a short name, a hub id or a folder), extracted once and cached.

    `permuted` shuffles the weights (LM-Rand). `whole` takes every layer, for the released code's one-token variant.
    """
    model = resolve_lm(model)
    weights = cached_tensors("block", model, (permuted, whole), lambda: extract(model, permuted, whole))
    block = build_block(json.loads(bytes(weights.pop("spec").tolist())))
    if any(weight.element_size() < 2 or not weight.is_floating_point() for weight in weights.values()):
        raise quantised(model)  # the cache keeps the checkpoint's number format
    block.load_state_dict(weights)
    return block


def make_spec(config: dict[str, Any], family: str, whole: bool) -> dict[str, Any]:
    width = config["hidden_size"]
    heads = config["num_attention_heads"]
    attention_dropout = config.get("attention_probs_dropout_prob", config.get("attention_dropout", 0.0))
    return {
        "family": family,
        "whole": whole,
        "depth": config["num_hidden_layers"] if whole else 1,
        "width": width,
        "hidden": config["intermediate_size"],
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_width": config.get("head_dim") or width // heads,
        "activation": config["hidden_act"],
        "eps": config.get("rms_norm_eps", config.get("layer_norm_eps", 1e-12)),
        "dropout": config.get("hidden_dropout_prob", 0.0) if whole else 0.0,
        "attention_dropout": attention_dropout if whole else 0.0,
    }


def source_name(name: str, family: str, first_layer: int) -> str:
    """The checkpoint's name for one of our parameters."""
    column = ("bert", "clip", "llama").index(family)
    match name.split("."):
        case ["layers", index, part, kind]:
            layers = ("encoder.layer", "encoder.layers", "layers")[column]
            return f"{layers}.{first_layer + int(index)}.{LAYER_PARTS[part][column]}.{kind}"
        case ["input_norm", kind]:
            return f"embeddings.LayerNorm.{kind}"
        case ["final_norm", kind]:
            return f"final_layer_norm.{kind}" if family == "clip" else f"norm.{kind}"
    return "embeddings.position_embedding.weight" if family == "clip" else "embeddings.position_embeddings.weight"


def extract(model: str, permuted: bool, whole: bool) -> dict[str, Tensor]:
    """The block's state dict in the checkpoint's precision, with its spec as JSON bytes under `spec`."""
    config = read_config(model)
    kind = config.get("model_type", "unknown")
    family = FAMILIES.get(kind)
    if family == "clip":
        config = CLIP_DEFAULTS | config.get("text_config", config) | (config.get("text_config_dict") or {})
    relative = config.get("position_embedding_type", "absolute") != "absolute"
    biased_llama = config.get("attention_bias") or config.get("mlp_bias")
    if family is None or relative or biased_llama or config.get("hidden_act") not in ACTIVATIONS:
        raise UserError(
            f"ImLG cannot take a block from {model} (model type {kind}): "
            "pass --lm a standard BERT, RoBERTa, CLIP or Llama model"
        )
    note(f"extracting ImLG's block from {model}")
    spec = make_spec(config, family, whole)
    first_layer = config["num_hidden_layers"] - spec["depth"]
    names = {name: source_name(name, family, first_layer) for name in build_block(spec).state_dict()}
    if whole and family == "bert":
        names["token_types"] = TOKEN_TYPES
    source = read_tensors(model, set(names.values()))
    weights = {ours: source[theirs] for ours, theirs in names.items()}
    if permuted:
        permute(weights)
    if "position" in weights:  # One token needs one row. RoBERTa counts positions from after its padding id.
        weights["position"] = weights["position"][config["pad_token_id"] + 1 if "roberta" in kind else 0].float()
    if "token_types" in weights:
        weights["position"] += weights.pop("token_types")[0]
    return weights | {"spec": torch.tensor(list(json.dumps(spec).encode()), dtype=torch.uint8)}


def bare_name(key: str) -> str:
    """A tensor's name without the prefix that a task head adds, and with early BERT's norm names brought up to date."""
    key = re.sub(r"^(bert|roberta|text_model|model)\.", "", key)
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def read_tensors(model: str, names: set[str]) -> dict[str, Tensor]:
    """The tensors with these bare names. Files are memory-mapped, so the rest is never read."""
    tensors: dict[str, Tensor] = {}
    for path in weight_files(model, lambda key: bare_name(key) in names):
        try:
            get: Callable[[str], Tensor]
            if path.suffix == ".safetensors":
                file = safe_open(path, "pt")
                keys = file.keys()
                get = file.get_tensor
            else:  # Checkpoints from before torch 1.6 are not zip files, and cannot be mapped.
                state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                keys = list(state)
                get = state.__getitem__
            tensors |= {bare_name(key): get(key).contiguous().clone() for key in keys if bare_name(key) in names}
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise UserError(f"{path} is damaged or holds more than tensors: download {model} again") from error
    if missing := sorted(names - tensors.keys()):
        raise UserError(f"the weights of {model} lack {missing[0]}: pass a complete checkpoint")
    return tensors
