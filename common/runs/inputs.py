"""What a run folder says of its images. It stays out of result.json, which is shared and holds no paths."""

import io
import os
from argparse import Namespace
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import NAMES, Dataset, Images, Reading, read
from ..data.benchmarks.download import no_downloads
from ..data.leaks import Learned
from ..system.errors import UserError
from ..system.files import read_json, write_json
from ..system.ranks import rank

FORMAT = 1


def anchored(path: Path | str | None) -> str | None:
    return os.path.abspath(os.path.expanduser(path)) if path else None


def read_stored(path: Path) -> dict[str, Any]:
    stored = read_json(path, 256)
    if stored["format"] > FORMAT:
        raise UserError(f"{path} is in a newer format than this version reads: upgrade langguide")
    return stored


def save_inputs(folder: Path, args: Any, train: list[Images], as_read: str = "") -> None:
    """data.json: the flags that read the dataset again from anywhere, and hashes of it and of the training images."""
    columns, folder_of_images, class_names = Reading.of(args)
    flags: dict[str, Any] = {"columns": columns, "skip_unreadable": args.skip_unreadable}
    flags |= {"data": anchored(args.data), "images": anchored(folder_of_images), "class_names": anchored(class_names)}
    flags["dataset"] = args.dataset if args.dataset in NAMES else anchored(args.dataset)
    hashes = b"".join(images.hashes.astype(">u8").tobytes() for images in train).hex()
    if rank() == 0:
        write_json(folder / "data.json", {"format": FORMAT, "flags": flags, "trained_on": hashes, "as_read": as_read})


def read_inputs(folder: Path) -> tuple[dict[str, Any], np.ndarray]:
    """The flags and the hashes. A run of the first release has neither."""
    if not (path := folder / "data.json").exists():
        return {}, np.empty(0, np.uint64)
    try:
        stored = read_stored(path)
        flags = dict(stored["flags"])
        flags |= {name: flags[name] and Path(flags[name]) for name in ("data", "images", "class_names")}
        flags |= {"columns": [(str(role), str(name)) for role, name in flags["columns"] or []]}
        flags["dataset"] = flags["dataset"] and str(flags["dataset"])
        return flags, np.frombuffer(bytes.fromhex(stored["trained_on"]), ">u8").astype(np.uint64)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}): delete it, and give the dataset") from None


def dataset_of_run(folder: Path, name: str) -> Dataset:
    """Read as the run read it. One of the first release gives only its `name`."""
    flags = read_inputs(folder)[0] or {"dataset": name, "data": Path("data"), "skip_unreadable": False}
    reading = Reading.of(Namespace(**flags))
    return read(flags["dataset"], flags["data"], flags["skip_unreadable"], reading, trainable=False)


def learned_by(folder: Path, config: dict[str, Any], data: Dataset) -> Learned:
    """The images that a run trained on. They are looked for in `data`, and then in the run's own dataset."""
    flags, hashes = read_inputs(folder)
    if not flags:  # the first release did not list them
        is_own = config.get("dataset") == data.name
        return Learned(data.train.hashes, [data.train]) if is_own else Learned(hashes, [])

    parts = parts_of(data)
    is_here = np.isin(hashes, np.concatenate([part.hashes for part in parts]))
    if not is_here.all() and flags["dataset"]:
        with suppress(UserError), redirect_stderr(io.StringIO()), no_downloads("it has moved"):
            parts += parts_of(dataset_of_run(folder, flags["dataset"]))
    return Learned(hashes, [part.take(torch.from_numpy(np.isin(part.hashes, hashes))) for part in parts])


def parts_of(data: Dataset) -> list[Images]:
    return [domain.whole for domain in data.domains.values()] or [data.train, data.test]


def dataset_as_read(folder: Path) -> str:
    """The `Dataset.as_read` of the run's data. A run of the first two releases has none."""
    return str(read_stored(folder / "data.json").get("as_read", "")) if (folder / "data.json").exists() else ""


def save_predictions(folder: Path, predicted: Tensor) -> None:
    """predictions.json: the label given to each test image, in their order."""
    if rank() == 0:
        write_json(folder / "predictions.json", {"format": FORMAT, "labels": predicted.tolist()})


def read_predictions(folder: Path, count: int) -> Tensor | None:
    if not (path := folder / "predictions.json").exists():
        return None
    try:
        return torch.tensor(read_stored(path)["labels"], dtype=torch.int64).view(count)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}): --overwrite runs it again") from None
