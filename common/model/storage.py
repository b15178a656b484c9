"""A model's files: model.json and model.safetensors, and for `fit` a third with the backbone's weights."""

import filecmp
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data.resizing import FILTERS, Resizing
from ..system.errors import UserError
from ..system.files import atomic, read_json, save_tensors, size_and_crc, write_json
from ..text import build_block
from .backbones import MOST_PIXELS
from .classifier import Classifier
from .hub_net import StoredByHubNames
from .parts import PIXELS

FORMAT = 4
HUB_WEIGHTS = "backbone.net.model."
BACKBONE_FILE = r"backbone-\w+\.safetensors"
DAMAGE = ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError


def share_with(path: Path, folders: Iterable[Path]) -> None:
    """Make `path` a hard link to an equal file in one of these folders. Each stays whole if it is moved or copied."""
    for other in (folder / path.name for folder in folders):
        if other != path and other.is_file() and filecmp.cmp(path, other, shallow=False):
            link = path.with_name(f".{os.getpid()}.link")
            with suppress(OSError):  # a disk with no hard links keeps the copy
                link.hardlink_to(other)
                link.replace(path)
            return


def name_by_content(path: Path) -> str:
    return f"backbone-crc_{size_and_crc(path).split()[1].decode()}.safetensors"


def save_backbone(weights: dict[str, Tensor], folder: Path, neighbours: Iterable[Path]) -> Path:
    """Write a backbone's weights, and share the file with any neighbour that has the same.

    A change to it would then reach every such run. So it is read-only, and its name holds its checksum.
    """
    unnamed = folder / "backbone-new.safetensors"
    with atomic(unnamed) as partial:
        save_tensors(partial, weights)
    path = unnamed.replace(folder / name_by_content(unnamed))
    if os.name == "posix":  # Windows cannot replace a read-only file, so each run keeps its own
        path.chmod(path.stat().st_mode & 0o444)
        share_with(path, neighbours)
    return path


def save_model(model: Classifier, folder: Path, neighbours: Iterable[Path] | None = None) -> None:
    """With `neighbours`, the folders of other runs, the backbone gets a file of its own, which equal ones share."""
    weights = model.state_dict()
    net = model.backbone.net
    if isinstance(net, StoredByHubNames):
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith(HUB_WEIGHTS)}
        weights |= {HUB_WEIGHTS + name: tensor for name, tensor in net.to_stored().items()}

    spec = {name: value for name, value in model.spec.items() if name != "backbone_file"}
    if neighbours is not None:
        of_backbone = {name: weights.pop(name) for name in list(weights) if name.startswith("backbone.")}
        spec["backbone_file"] = save_backbone(of_backbone, folder, neighbours).name
    with atomic(folder / "model.safetensors") as partial:
        save_tensors(partial, weights)
    write_json(folder / "model.json", {"format": FORMAT, **spec})


def build_classifier(spec: dict[str, Any], weights: dict[str, Tensor]) -> Classifier:
    is_from_transformers = "transformers" in spec.get("architecture", {})
    names = [name for name in weights if is_from_transformers and name.startswith(HUB_WEIGHTS)]
    hub_weights = {name.removeprefix(HUB_WEIGHTS): weights.pop(name) for name in names}
    model = Classifier(spec, spec["block"] and build_block(spec["block"]), hub_weights=hub_weights)
    if hub_weights:
        weights |= {name: tensor for name, tensor in model.state_dict().items() if name.startswith(HUB_WEIGHTS)}
    model.load_state_dict(weights)
    model.weights_key = model.backbone.fingerprint()
    return model


def checked_spec(path: Path) -> dict[str, Any]:
    spec = read_json(path)
    if spec.pop("format") > FORMAT:
        raise UserError(f"{path} is in a newer format than this version reads: upgrade langguide")
    size = spec["image_size"]
    stored = spec["stored_size"]
    classes = spec["classes"]
    if not (type(size) is type(stored) is int and 1 <= size <= MOST_PIXELS and size <= stored <= 2 * size):
        raise ValueError(f"its image size must be a whole number up to {MOST_PIXELS}")
    if not (isinstance(classes, list) and all(isinstance(name, str) for name in classes)):
        raise ValueError("its classes must be a list of names")
    resizing = Resizing(**spec.get("resizing", {}))
    if resizing.filter not in FILTERS or not 0.25 <= resizing.share <= 1:
        raise ValueError("its resizing must have a known filter, and a share from 0.25 to 1")
    if spec.get("pixels") not in (None, *PIXELS):
        raise ValueError(f"its pixels must be one of {', '.join(PIXELS)}")
    if "backbone_file" in spec and not re.fullmatch(BACKBONE_FILE, spec["backbone_file"]):
        raise ValueError("its backbone's file must lie beside it")
    return spec


def stored_files(folder: Path, spec: dict[str, Any]) -> list[Path]:
    files = [folder / name for name in ("model.safetensors", spec.get("backbone_file")) if name]
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is missing: copy the run's whole folder")
        if file.name.startswith("backbone-crc_") and file.name != name_by_content(file):
            raise ValueError(f"{file.name} has changed, here or in a run that shares it")
    return files


def load_model(run: str | Path, device: str | torch.device = "cpu") -> Classifier:
    """The model in a run's folder, in eval mode. It needs no network and no language model."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    folder = Path(run).expanduser()
    if not (folder / "model.json").is_file():
        if (folder / "predictions.json").is_file():
            raise UserError(f"{folder} kept no model: `langguide iid` or `fit` with its settings makes it again")
        raise UserError(f"{folder} has no model.json: give the folder that a finished training run printed")
    room = 50_000_000  # weights that may be built beyond the files' size, since some layers are built and dropped

    def count(layer: nn.Module, name: str, weight: Tensor) -> None:
        nonlocal room
        room -= max(10_000, weight.numel())
        if room < 0:  # before the weight is filled, which takes the memory
            raise ValueError("model.json describes a larger model than model.safetensors holds")

    try:
        spec = checked_spec(folder / "model.json")
        files = stored_files(folder, spec)
        room += sum(file.stat().st_size for file in files)
        if spec.get("landmarks", 0) > room // 1000:
            raise ValueError("model.json describes a larger model than model.safetensors holds")
        with torch.random.fork_rng([]), nn.modules.module.register_module_parameter_registration_hook(count):
            model = build_classifier(spec, {name: tensor for file in files for name, tensor in load_file(file).items()})
    except (*DAMAGE, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"the model in {folder} is damaged ({cause}): train it again with --overwrite") from None
    model.folder = folder
    return model.to(device).eval()
