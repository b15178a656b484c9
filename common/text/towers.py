"""The text towers of models that match images with text: CLIP, SigLIP, their like in transformers, and open_clip's."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..hub.files import SMALL_FILES, cached_tensors, folder, permute, read_config
from ..system.errors import UserError
from .encoders import CLIP_TYPES, SIGLIP_TYPES, load_encoder, loading
from .pieces import Tokens, embed_in_pieces

OPEN_CLIP_CONFIG = "open_clip_config.json"
OPEN_CLIP_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")


class Tower(NamedTuple):
    network: torch.nn.Module
    tokens: Tokens
    vectors: Callable[[list[str]], Tensor]


def is_open_clip(model: str) -> bool:
    """One that is published for transformers or timm too is read through those."""
    root = folder(model, [OPEN_CLIP_CONFIG, "config.json"])
    if not (root / OPEN_CLIP_CONFIG).exists():
        return False
    return not ((root / "config.json").exists() and read_config(model).keys() & {"model_type", "architecture"})


def has_two_towers(model_type: Any) -> bool:
    """Whether transformers' model of this type turns both images and sentences into vectors."""
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        return False
    kind = transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[model_type], None)
    return hasattr(kind, "get_image_features") and hasattr(kind, "get_text_features")


def has_text_tower(model: str) -> bool:
    """Cached, since the answer may take requests to the hub and an import of transformers."""

    def compute() -> dict[str, Tensor]:
        if is_open_clip(model):
            return {"answer": torch.tensor(True)}
        kind = read_config(model).get("model_type")
        return {"answer": torch.tensor(kind in CLIP_TYPES + SIGLIP_TYPES or has_two_towers(kind))}

    return bool(cached_tensors("tower", model, version("transformers"), compute)["answer"])


def load_open_clip(model: str) -> tuple[Any, str]:
    """The whole model, and open_clip's name for its folder."""
    import open_clip

    if "trust_remote_code" in str(read_config(model, OPEN_CLIP_CONFIG)):
        raise UserError(f"{model} needs code of its own, which is never run: use another model")
    if not any((folder(model, [file]) / file).exists() for file in OPEN_CLIP_WEIGHTS):
        raise UserError(f"{model} has neither {' nor '.join(OPEN_CLIP_WEIGHTS)}: put its weights there")
    name = f"local-dir:{folder(model, SMALL_FILES)}"
    try:
        return open_clip.create_model(name, weights_only=True).eval(), name
    except Exception as error:  # open_clip, timm and transformers share no error type
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"open_clip cannot load {model} ({cause}): check its files, or use another model") from None


def open_clip_tower(model: str, device: torch.device | str) -> Tower:
    import open_clip

    network, name = load_open_clip(model)
    tokenizer = open_clip.get_tokenizer(name)

    def vectors(texts: list[str]) -> Tensor:
        return network.encode_text(tokenizer(texts).to(device))

    return Tower(network, lambda text: tokenizer([text])[0].tolist(), vectors)


def clip_or_siglip_tower(model: str, device: torch.device | str) -> Tower:
    """Without building the image tower."""
    tokenizer, encoder = load_encoder(model)
    options = {"truncation": True, "max_length": encoder.config.max_position_embeddings, "return_tensors": "pt"}
    is_siglip = encoder.config.model_type in SIGLIP_TYPES  # trained on lower case, and read at the last padded position

    def ids(texts: list[str]) -> Tensor:
        if is_siglip:
            return tokenizer([text.lower() for text in texts], padding="max_length", **options)["input_ids"]
        return tokenizer(texts, padding=True, **options)["input_ids"]

    def vectors(texts: list[str]) -> Tensor:
        output = encoder(ids(texts).to(device))
        return output.pooler_output if is_siglip else output.text_embeds

    return Tower(encoder, lambda text: ids([text])[0].tolist(), vectors)


def other_tower(model: str, device: torch.device | str) -> Tower:
    with loading(model) as path:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        network = transformers.AutoModel.from_pretrained(path, dtype=torch.float32, trust_remote_code=False)
    longest = min(tokenizer.model_max_length, getattr(network.config.get_text_config(), "max_position_embeddings", 512))

    def vectors(texts: list[str]) -> Tensor:
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt").to(device)
        found = network.get_text_features(input_ids=tokens["input_ids"], attention_mask=tokens["attention_mask"])
        return found.pooler_output

    return Tower(network, lambda text: tokenizer.encode(text, truncation=True, max_length=longest), vectors)


def embed_with_tower(texts: list[str], model: str, permuted: bool, device: torch.device | str) -> Tensor:
    """The vectors that the model matches with those of images."""
    if is_open_clip(model):
        tower = open_clip_tower(model, device)
    elif read_config(model)["model_type"] in CLIP_TYPES + SIGLIP_TYPES:
        tower = clip_or_siglip_tower(model, device)
    else:
        tower = other_tower(model, device)
    if permuted:
        permute(dict(tower.network.named_parameters()))
    tower.network.to(device)

    def in_batches(pieces: list[str]) -> Tensor:
        starts = tqdm(range(0, len(pieces), 32), "text", delay=2, leave=False, disable=None)
        return torch.cat([tower.vectors(pieces[start : start + 32]) for start in starts])

    return embed_in_pieces(texts, tower.tokens, in_batches)
