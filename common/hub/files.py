"""A pretrained model's files, from a local folder or the hub, and the cache of what is computed from them."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from ..system.errors import UserError, note
from ..system.files import cached, digest, file_hash, read_json, save_tensors, stamps
from .names import LMS

CACHE_FORMAT = 1  # Raise it with any change to what is computed from a model.
MODULE_FILES = "[0-9]_*/*"  # The pooling and dense layers of a sentence-transformers model.
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", MODULE_FILES]  # All that a model needs but its main weights.
QUANTISED = r'"(quantization|quantization_config|compression_config)":\s*\{\s*"'  # in a config.json
UNREACHABLE = (
    "the model hub is unreachable or refused the request. "
    "Check the name, the connection and HF_HUB_OFFLINE, or pass a local folder that holds the model"
)


def folder(model: str, patterns: list[str]) -> Path:
    """`model` itself if it is a folder; else its hub snapshot, with the files that match `patterns` downloaded."""
    if Path(model).is_dir():
        return Path(model)
    import huggingface_hub as hub

    try:
        missing = missing_files(model, patterns)
        if (size := sum(missing.values())) > 1e7:
            note(f"downloading {size / 1e6:,.0f} MB of {model}, once")
        return Path(hub.snapshot_download(model, allow_patterns=list(missing), local_files_only=not missing))
    except hub.errors.GatedRepoError as error:
        raise UserError(
            f"the model {model} is gated: accept its licence on its Hugging Face page, then run `hf auth login`"
        ) from error
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError) as error:
        others = "" if "/" in model else f", nor a short name ({', '.join(LMS)})"
        remedy = "for a private model, run `hf auth login`"
        raise UserError(f"the model '{model}' is not a folder or a public hub id{others}; {remedy}") from error
    except Exception as error:
        if getattr(error, "errno", None):  # A full or read-only disk speaks for itself.
            raise
        raise UserError(f"cannot download the model {model}: {UNREACHABLE}") from error


def missing_files(model: str, patterns: list[str]) -> dict[str, int]:
    """The size of each file on the hub that matches a pattern, and is not downloaded yet."""
    import huggingface_hub as hub

    info = hub_info(model)
    missing = {}
    for file in info.siblings if info else []:
        name = file.rfilename
        is_wanted = any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)
        if is_wanted and not hub.try_to_load_from_cache(model, name, revision=info.sha):
            missing[name] = file.size or 0
    return missing


@cache
def hub_info(model: str) -> Any:
    """None if the hub does not answer. It is asked once, so that earlier downloads then serve without delay."""
    import huggingface_hub as hub

    try:
        return hub.model_info(model, timeout=10, files_metadata=True)
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError):
        raise
    except Exception:  # Network errors have no common type across the hub's HTTP clients.
        return None


def read_config(model: str, file: str = "config.json") -> dict[str, Any]:
    path = folder(model, [file]) / file
    try:
        config = dict(read_json(path))
    except (OSError, TypeError, ValueError) as error:
        require_transformer(model)
        raise UserError(f"{model} has no readable {file}: pass a model saved by `save_pretrained`") from error
    if file == "config.json" and config.get("model_type") in (None, "model2vec") and "architecture" not in config:
        require_transformer(model)
    return config


def require_transformer(model: str) -> None:
    """A sentence-transformers model may begin with something else, such as a table of static word vectors."""
    path = folder(model, ["modules.json"]) / "modules.json"
    with suppress(OSError, LookupError, TypeError, ValueError):  # then it is no such model
        first = read_json(path)[0]
        kind = str(first["type"]).rpartition(".")[2]
        if kind != "Transformer":
            raise UserError(f"{model} is built on a {kind}, which is not supported: use a transformer, such as minilm")


def quantised(model: str) -> UserError:
    return UserError(f"{model} is quantised, which is not supported: use the model that it was made from")


def require_unquantised(model: str, files: list[Path]) -> list[Path]:
    """Quantised weights mean nothing without their scales, and each format keeps those in a way of its own."""
    config = files[0].with_name("config.json") if files else None
    if config and config.is_file() and re.search(QUANTISED, config.read_text(errors="replace")):
        raise quantised(model)
    for file in (file for file in files if file.suffix == ".safetensors"):
        with suppress(OSError, SafetensorError), safe_open(file, "pt") as tensors:  # its reader names a damaged file
            names = [name for name in tensors.keys() if name.endswith("weight")]  # noqa: SIM118
            if any(tensors.get_slice(name).get_dtype() not in ("F16", "BF16", "F32", "F64") for name in names):
                raise quantised(model)
    return files


def weight_files(model: str, wanted: Callable[[str], object] = bool) -> list[Path]:
    """Download the weights; of a sharded checkpoint, only the shards that hold a tensor whose name is `wanted`."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        root = folder(model, [name, f"{name}.index.json"])
        if (root / name).exists():
            return require_unquantised(model, [root / name])
        if (index := root / f"{name}.index.json").exists():
            shards = sorted({file for key, file in json.loads(index.read_text())["weight_map"].items() if wanted(key)})
            return require_unquantised(model, [folder(model, [shard]) / shard for shard in shards])
    remedy = "pass a model with PyTorch weights" if Path(model).is_dir() else f"it has none, or {UNREACHABLE}"
    raise UserError(f"found neither model.safetensors nor pytorch_model.bin for {model}: {remedy}")


def local_files(model: str) -> list[Path]:
    """Empty for a model on the hub."""
    return sorted(path for pattern in ("*", MODULE_FILES) for path in Path(model).glob(pattern) if path.is_file())


def local_hash(model: str) -> str:
    """A hash of the content of a model's folder, which is read again only when a file has changed."""
    files = local_files(model)

    def write(path: Path) -> None:
        path.write_text(digest([(file.name, file_hash(file)) for file in files]))

    return cached(f"text/hash-{digest(stamps(files))}.txt", write).read_text()


def cached_tensors(kind: str, model: str, settings: Any, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """`compute()`, once for each model and settings. A cold cache leaves torch's random state as a warm one does."""

    def write(path: Path) -> None:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            save_tensors(path, compute())

    key = digest(CACHE_FORMAT, stamps(local_files(model)) or model, settings)
    path = cached(f"text/{kind}-{key}.safetensors", write)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"the cache file {path} is damaged: delete it and run again") from error


def permute(weights: dict[str, Tensor]) -> None:
    """LM-Rand: shuffle the entries of each tensor within that tensor, in place, the same way every time."""
    generator = torch.Generator().manual_seed(0)
    for _, weight in sorted(weights.items()):
        weight.copy_(weight.flatten()[torch.randperm(weight.numel(), generator=generator)].view(weight.shape))
