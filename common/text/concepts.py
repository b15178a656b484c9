"""BorLan's text side: a diagonal Gaussian for each class name, over CLIP's 80 prompts."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from ..hub.files import cached_tensors
from ..hub.names import LMS, resolve_lm
from ..system.errors import UserError, note
from .distinct import warn_of_equal_vectors
from .encoders import CLIP_TYPES, load_encoder

POOLINGS = ("name", "cls", "eos")
BATCH_TOKENS = 2048


def concept_gaussians(
    class_names: Sequence[str],
    model: str = LMS["bert-large"],
    *,
    pooling: str = "name",
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean and per-dimension variance, [K, E] each, of every class's prompt embeddings. Computed once and cached.

    `model` is a short name, a hub id or a folder. `pooling` picks the hidden states that stand for a prompt: the mean
    over the name's own tokens, the first token (`cls`) or the end token (`eos`). The model runs on `device`,
    by default a GPU if there is one, and the results are on the CPU.
    """
    model = resolve_lm(model)
    names = readable_names(class_names)

    def compute() -> dict[str, Tensor]:
        var, mean = torch.var_mean(prompt_embeddings(names, model, pooling, device), dim=1)
        return {"mean": mean, "var": var}

    gaussians = cached_tensors("gaussians", model, (names, pooling), compute)
    warn_of_equal_vectors(gaussians["mean"], class_names, model)
    return gaussians["mean"], gaussians["var"]


def readable_names(class_names: Sequence[str]) -> list[str]:
    """Names as they read in a sentence: `001.Black_footed_Albatross` becomes `Black footed Albatross`."""
    if isinstance(class_names, str) or len(class_names) == 0:
        raise UserError("concept_gaussians takes a list of one or more class names")
    names = [re.sub(r"^\d{3}\.(?=[A-Za-z])", "", unicodedata.normalize("NFC", name)) for name in class_names]
    names = [" ".join(name.replace("_", " ").split()) for name in names]
    if "" in names:
        raise UserError(f"class {names.index('')} has an empty name: name it in words that describe it")
    return names


def prompts() -> list[tuple[str, str]]:
    """The text before and after the name in each prompt, with "This is " in front where it makes a sentence."""
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    halves = [template("{}").split("{}") for template in OPENAI_IMAGENET_TEMPLATES]
    return [(f"This is {before}" if before.startswith(("a", "the")) else before, after) for before, after in halves]


def tokenize(names: list[str], tokenizer: Any, pooling: str) -> list[tuple[list[int], list[bool]]]:
    """For each name and prompt: the token ids, and which of the tokens are pooled."""
    if unknown := [name for name in names if tokenizer.unk_token in tokenizer.tokenize(name)]:
        note(f"the language model cannot read all of {', '.join(unknown)}: rename them, or try a multilingual model")
    parts = [(before, name, after) for name in names for before, after in prompts()]
    encoded = tokenizer(["".join(part) for part in parts], return_offsets_mapping=True)
    rows = []
    for (before, name, _), ids, offsets in zip(parts, encoded["input_ids"], encoded["offset_mapping"]):
        if pooling == "name":
            pooled = [start < len(before) + len(name) and end > len(before) for start, end in offsets]
        elif pooling == "cls":
            pooled = [True] + [False] * (len(ids) - 1)
        else:
            if ids[-1] not in (tokenizer.sep_token_id, tokenizer.eos_token_id):  # GPT-2 and Llama add none.
                ids = [*ids, tokenizer.eos_token_id]
            pooled = [False] * (len(ids) - 1) + [True]
        if not any(pooled) or len(ids) > min(tokenizer.model_max_length, 512):
            raise UserError(f"the class name {name[:60]!r} has no tokens or too many: rename it in a few plain words")
        rows.append((ids, pooled))
    return rows


def prompt_embeddings(names: list[str], model: str, pooling: str, device: torch.device | str | None = None) -> Tensor:
    """Unit vectors [K, 80, E]: each name in each prompt."""
    if pooling not in POOLINGS:
        raise UserError(f"unknown pooling '{pooling}': choose from {', '.join(POOLINGS)}")
    tokenizer, encoder = load_encoder(model)
    if pooling == "cls" and tokenizer.cls_token is None:
        raise UserError(f"{model} has no [cls] token: use the pooling 'name' or 'eos'")
    rows = tokenize(names, tokenizer, pooling)
    note(f"embedding {len(names)} class names in {len(rows) // len(names)} prompts with {model}")

    batches = []  # Prompts of one length go together, so no work is spent on padding.
    for length, group in groupby(sorted(range(len(rows)), key=lambda i: len(rows[i][0])), lambda i: len(rows[i][0])):
        batches += torch.tensor(list(group)).split(max(1, BATCH_TOKENS // length))

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    encoder.to(device)
    vectors = []
    for batch in tqdm(batches, desc="prompts", unit="batch", leave=False, disable=None):
        ids, pooled = (torch.tensor(column, device=device) for column in zip(*(rows[i] for i in batch.tolist())))
        hidden = encoder(input_ids=ids).last_hidden_state
        vector = (hidden * pooled[..., None]).sum(1) / pooled.sum(1, keepdim=True)
        if pooling == "eos" and encoder.config.model_type in CLIP_TYPES:
            vector = encoder.text_projection(vector)  # CLIP's ordinary sentence vector.
        vectors.append(F.normalize(vector, dim=1).cpu())
    return torch.cat(vectors)[torch.cat(batches).argsort()].unflatten(0, (len(names), -1))
