"""ExLG's text side: one vector a sentence."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..hub.files import cached_tensors, permute
from ..hub.names import LMS, resolve_lm
from ..system.errors import UserError, note
from .distinct import warn_of_equal_vectors
from .encoders import load_encoder, loading
from .pieces import embed_in_pieces
from .towers import embed_with_tower, has_text_tower

MOST_TOKENS = 1 << 20  # for a model with no limit, such as T5


def embed_descriptions(
    sentences: Sequence[str],
    model: str = LMS["minilm"],
    *,
    permuted: bool = False,
    device: torch.device | str = "cpu",
    classes: Sequence[str] | None = None,
) -> Tensor:
    """Float32 sentence embeddings [K, E] on the CPU, computed once on `device` and cached.

    `model` is a short name, a hub id or a folder. `permuted` shuffles its weights first (LM-Rand).
    It warns if different sentences get one vector, and names their `classes` if it is given one for each.
    """
    if isinstance(sentences, str) or len(sentences) == 0:
        raise UserError("embed_descriptions takes a list of one or more sentences")
    model = resolve_lm(model)
    texts = list(sentences)

    def compute() -> dict[str, Tensor]:
        embed = embed_with_tower if has_text_tower(model) else _embed
        note(f"embedding {len(texts)} descriptions with {model}")
        return {"text": embed(texts, model, permuted, device).cpu()}

    vectors = cached_tensors("sentences", model, (texts, permuted), compute)["text"]
    if not permuted and len(set(texts)) > 1:
        warn_of_equal_vectors(vectors, classes or texts, model)
    return vectors


def _embed(texts: list[str], model: str, permuted: bool, device: torch.device | str) -> Tensor:
    load_encoder(model)  # Refuses missing weights, which sentence-transformers would fill with random ones.
    with loading(model) as path:
        from sentence_transformers import SentenceTransformer

        encoder = SentenceTransformer(path, device="cpu", model_kwargs={"dtype": torch.float32})
    encoder.tokenizer.pad_token = encoder.tokenizer.pad_token or encoder.tokenizer.eos_token
    if permuted:
        permute(dict(encoder.named_parameters()))
    longest = min(encoder.max_seq_length or MOST_TOKENS, MOST_TOKENS)

    def embed(pieces: list[str]) -> Tensor:
        return encoder.encode(pieces, convert_to_tensor=True, show_progress_bar=False, device=str(device))

    return embed_in_pieces(texts, partial(encoder.tokenizer.encode, truncation=True, max_length=longest), embed)
