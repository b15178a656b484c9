"""ExLG's text side: one vector a sentence."""

from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from ..errors import UserError, note
from ..lms import LMS, resolve_lm
from .encoders import CLIP_TYPES, SIGLIP_TYPES, load_encoder, loading
from .hub import cached_tensors, permute, read_config


def embed_descriptions(
    sentences: Sequence[str], model: str = LMS["minilm"], *, permuted: bool = False, device: torch.device | str = "cpu"
) -> Tensor:
    """Float32 sentence embeddings [K, E] on the CPU, computed once on `device` and cached.

    `model` is a short name, a hub id or a folder. `permuted` shuffles its weights first (LM-Rand).
    """
    if isinstance(sentences, str) or len(sentences) == 0:
        raise UserError("embed_descriptions takes a list of one or more sentences")
    model, texts = resolve_lm(model), list(sentences)

    def compute() -> dict[str, Tensor]:
        embed = _embed_tower if has_text_tower(model) else _embed
        note(f"embedding {len(texts)} descriptions with {model}")
        return {"text": embed(texts, model, permuted, device).cpu()}

    return cached_tensors("sentences", model, (texts, permuted), compute)["text"]


def has_text_tower(model: str) -> bool:
    return read_config(model).get("model_type") in CLIP_TYPES + SIGLIP_TYPES


def _embed(texts: list[str], model: str, permuted: bool, device: torch.device | str) -> Tensor:
    load_encoder(model)  # Refuses missing weights, which sentence-transformers would fill with random ones.
    with loading(model) as path:
        from sentence_transformers import SentenceTransformer

        encoder = SentenceTransformer(path, device="cpu", model_kwargs={"dtype": torch.float32})
    encoder.tokenizer.pad_token = encoder.tokenizer.pad_token or encoder.tokenizer.eos_token
    if permuted:
        permute(dict(encoder.named_parameters()))
    return encoder.encode(texts, convert_to_tensor=True, show_progress_bar=False, device=str(device))


def _embed_tower(texts: list[str], model: str, permuted: bool, device: torch.device | str) -> Tensor:
    """The vector that CLIP or SigLIP matches with an image's, without building the image tower."""
    tokenizer, encoder = load_encoder(model)
    if permuted:
        permute(dict(encoder.named_parameters()))
    options = {"padding": True, "truncation": True, "max_length": encoder.config.max_position_embeddings}
    output = "text_embeds"
    if encoder.config.model_type in SIGLIP_TYPES:  # trained on lower case, and read at the last padded position
        texts, options["padding"], output = [text.lower() for text in texts], "max_length", "pooler_output"
    starts = tqdm(range(0, len(texts), 32), "text", delay=2, leave=False, disable=None)
    batches = (tokenizer(texts[i : i + 32], return_tensors="pt", **options) for i in starts)
    encoder.to(device)
    return torch.cat([encoder(batch["input_ids"].to(device))[output] for batch in batches])
