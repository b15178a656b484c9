"""Whole language models, loaded through transformers from a local folder."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError

from ..hub.files import SMALL_FILES, folder, read_config, weight_files
from ..system.errors import UserError

CLIP_TYPES = ("clip", "clip_text_model")
SIGLIP_TYPES = ("siglip", "siglip_text_model")


@contextmanager
def quiet() -> Iterator[None]:
    """Or transformers would list every tensor of an unused head, decoder or tower."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def loading(model: str) -> Iterator[str]:
    """Download `model` and yield its folder. Inside, transformers is quiet and a failure becomes a short message."""
    read_config(model)
    weight_files(model)
    path = folder(model, SMALL_FILES)
    try:
        with quiet():
            yield str(path)
    except (OSError, KeyError, ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"cannot load the model {model} ({reason}): check its files, or pass another") from error


def load_encoder(model: str) -> tuple[Any, Any]:
    """The tokenizer and the float32 network that reads text: T5's encoder, a text tower, else the bare model."""
    with loading(model) as path:
        import transformers

        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # What transformers makes up if files are missing.
            raise UserError(f"{model} holds no tokenizer: save one there with `tokenizer.save_pretrained`")
        network: Any = transformers.AutoModel
        if config.model_type in ("t5", "mt5"):
            network = transformers.AutoModelForTextEncoding
        elif config.model_type in CLIP_TYPES:
            network = transformers.CLIPTextModelWithProjection
            width = config.projection_dim
            config = config.get_text_config()
            config.projection_dim = width  # The text half of a two-tower config may hold a stale default.
        elif config.model_type in SIGLIP_TYPES:
            network = transformers.SiglipTextModel
            config = config.get_text_config()
        encoder, report = network.from_pretrained(
            path, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise UserError(f"the weights of {model} lack {missing[0]}: pass a complete checkpoint")
    return tokenizer, encoder.get_encoder() if encoder.config.is_encoder_decoder else encoder
