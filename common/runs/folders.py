"""Run folders: one for each set of settings, locked while in use, and skipped once finished."""

import hashlib
import re
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic

import torch
from filelock import FileLock, Timeout

from ..devices import choose_device, choose_precision
from ..errors import UserError, note
from ..files import digest, write_json
from ..ranks import barrier, rank
from ..records import FORMAT, Record, metric_lines, read_record
from ..settings import S
from .environment import check_source, environment

UNKEYED = ("changed", "dataset_hash", "adamw")  # recorded, but no flag sets them apart from the rest


@dataclass
class Run(Generic[S]):
    args: S
    folder: Path
    device: torch.device
    generator: torch.Generator  # on the CPU; checkpoints hold its state
    env: dict[str, Any] = field(default_factory=dict)
    record: Record = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.pt"

    @property
    def precision(self) -> torch.dtype:
        return choose_precision(self.args.precision, self.device)

    @cached_property
    def device_generator(self) -> torch.Generator:
        """What a training step draws from. It is checkpointed too, and is the same on every rank."""
        return self.generator if self.device.type == "cpu" else torch.Generator(self.device).manual_seed(self.args.seed)


def slug(word: Any) -> str:
    return re.sub(r"[^\w+.]+", "_", str(word))[:32].lstrip(".")


def folder_name(config: dict[str, Any], tags: list[Any]) -> str:
    """Such as celeba-exlg-shuffled-small-seed0-1f0c9a2e."""
    words = [config["dataset"], config["method"], config.get("text_control"), *tags, config["preset"]]
    readable = "-".join(slug(word) for word in words if word)
    key = digest({name: value for name, value in config.items() if name not in UNKEYED})
    return f"{readable}-seed{config['seed']}-{key[:8]}"


def run_once(
    args: S, experiment: str, config: dict[str, Any], work: Callable[[Run[S]], dict[str, Any]], *tags: Any
) -> Run[S]:
    """The finished run with this `config`. If there is none, `work(run)` gives its metrics.

    An earlier result stays in place until a new one is whole, even with --overwrite. --prepare ends the program here.
    """
    if args.prepare:
        sys.exit()
    device = choose_device(args.device)
    folder = args.out / experiment / folder_name(config, list(tags))
    folder.mkdir(parents=True, exist_ok=True)
    result = folder / "result.json"
    with wait_for(folder) if rank() == 0 else nullcontext():
        run = Run(args, folder, device, torch.Generator().manual_seed(args.seed))
        if args.overwrite and rank() == 0:
            run.checkpoint.unlink(missing_ok=True)
        barrier()
        if result.exists() and not args.overwrite and not run.checkpoint.exists():
            try:
                run.record = read_record(result)
            except UserError as error:
                raise UserError(f"{error}; --overwrite runs it again") from None
            note(f"already finished: {folder}")
            check_source(run.record["env"].get("source_hash"), "keeping", folder)
            return run
        metrics = work(run)
        env = {"loss_backend": None, **environment(device), **run.env}
        env["seconds"] = round(time.monotonic() - run.started, 1)
        run.record = {"format": FORMAT, "experiment": experiment, "config": config, "metrics": metrics, "env": env}
        if rank() == 0:
            write_json(result, run.record)
            run.checkpoint.unlink(missing_ok=True)
        barrier()
    return run


def wait_for(folder: Path) -> Any:
    lock = FileLock(folder / ".lock")
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        note(f"waiting for another job that is working in {folder}")
        return lock.acquire()


def weights_hash(folder: Path) -> str:
    """Ties a run to the model that it used, which --overwrite may later replace."""
    with (folder / "model.safetensors").open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def show(run: Run[S]) -> Run[S]:
    """Print a run's metrics, then its folder."""
    if rank() == 0:
        config = run.record["config"]
        scored = "held-out training images" if config.get("val_fraction") else "test images"
        print(f"{config['method']} on {config['dataset']}, seed {config['seed']}, {config['test_images']:,} {scored}")
        print(*metric_lines(run.record["metrics"]), run.folder, sep="\n", flush=True)
    return run
