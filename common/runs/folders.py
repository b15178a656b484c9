"""Run folders: one for each set of settings, locked while in use, and skipped once finished."""

import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic

import torch
from filelock import FileLock, Timeout

from ..records import (
    FORMAT,
    UNFINISHED,
    Metrics,
    Record,
    metric_lines,
    read_record,
    warnings_of,
    with_weighted_accuracy,
)
from ..settings import S
from ..system.devices import choose_device, choose_precision
from ..system.errors import Diverged, UserError, note, printable
from ..system.files import file_hash, write_json
from ..system.owned import free_name, is_ours
from ..system.ranks import barrier, rank
from .environment import check_source, environment, source_hash
from .keys import Key, experiment_of, folder_name, require_unchanged

NO_KEY = Key(config={}, changed=[], inputs={}, env={})
STAGE = ".new"  # inside a finished run's folder: the run that will replace it
MADE_FROM_A_RUN = (
    "model.json",
    "model.safetensors",
    "backbone-*.safetensors",
    "predictions.json",
    "model.onnx",
    "model.onnx.*.data",
    "evaluation-*/index.html",
    *(
        f"evaluation-*/{table}.csv"
        for table in ("summary", "classes", "groups", "confusion", "mistakes", "calibration", "coverage")
    ),
)


@dataclass
class Run(Generic[S]):
    args: S
    folder: Path
    device: torch.device
    generator: torch.Generator  # on the CPU; checkpoints hold its state
    env: dict[str, Any] = field(default_factory=dict)
    record: Record = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)
    key: Key = NO_KEY
    figures: dict[str, Callable[[Path], object]] = field(default_factory=dict)  # by file name; drawn after the result
    experiment: str = ""
    source: str = ""  # a hash of the code

    @property
    def config(self) -> dict[str, Any]:
        return self.key.config

    @property
    def is_finished(self) -> bool:
        return bool(self.record)

    @property
    def final_folder(self) -> Path:
        return self.folder.parent if self.folder.name == STAGE else self.folder

    @property
    def checkpoint(self) -> Path:
        return self.final_folder / "checkpoint.pt"

    @property
    def precision(self) -> torch.dtype:
        return choose_precision(self.args.precision, self.device)

    @cached_property
    def device_generator(self) -> torch.Generator:
        """What a training step draws from. It is checkpointed too, and is the same on every rank."""
        return self.generator if self.device.type == "cpu" else torch.Generator(self.device).manual_seed(self.args.seed)


def remove_earlier_run(folder: Path, figures: Iterable[str]) -> None:
    """Delete a run's result, and then its model and all that was made from that. The user's own files stay."""
    for name in ("result.json", "checkpoint.pt", *figures):
        (folder / name).unlink(missing_ok=True)
    for pattern in MADE_FROM_A_RUN:
        for path in folder.glob(pattern):
            path.unlink()
    for path in [*folder.glob("*.csv"), *folder.glob("evaluation-*/*")]:
        if is_ours(path):
            path.unlink()
    for path in folder.glob("evaluation-*/"):
        if not any(path.iterdir()):
            path.rmdir()


def publish_staged(folder: Path, figures: Iterable[str] = ()) -> None:
    """Move a staged run into place, if it is whole.

    result.json is moved last, so that it never lies beside another run's model. If the process is killed midway, the
    next call finishes the move.
    """
    if not (folder / STAGE / "result.json").exists():
        return
    cleared = folder / STAGE / ".cleared"  # from then on, the files in place are the new run's
    if not cleared.exists():
        remove_earlier_run(folder, figures)
        cleared.touch()
    for path in sorted((folder / STAGE).glob("[!.]*"), key=lambda path: path.name == "result.json"):
        shutil.rmtree(folder / path.name, ignore_errors=True)  # TensorBoard's is a folder
        path.replace(free_name(folder / path.name) if path.suffix == ".csv" else folder / path.name)
    shutil.rmtree(folder / STAGE)


def draw_figures(run: Run) -> None:
    for name, draw in run.figures.items():
        try:
            draw(run.folder / name)
        except Exception as error:  # a backbone may be built in any way, and the run itself is whole
            note(f"{name} is skipped: {error}")


@contextmanager
def open_run(args: S, script: str, key: Key, tags: Iterable[Any] = ()) -> Iterator[Run[S]]:
    """The run with this `key`, locked. Unless it `is_finished`, do its work and call `finish`.

    exp_iid.py's runs are in OUT/iid, and so a copy of a script has runs of its own.
    An earlier run stays in place until a new one is whole, even with --overwrite. --prepare ends the program here.
    """
    if args.prepare:
        sys.exit()
    experiment = experiment_of(script)
    folder = args.out / experiment / folder_name(key.config, list(tags))
    generator = torch.Generator().manual_seed(args.seed)
    run = Run(args, folder, choose_device(args.device), generator, env=dict(key.env), key=key, experiment=experiment)
    run.source = source_hash(script)
    folder.mkdir(parents=True, exist_ok=True)
    with wait_for(folder) if rank() == 0 else nullcontext():
        if rank() == 0:
            publish_staged(folder)
            forget_divergence(folder)
        barrier()
        if (folder / "result.json").exists():
            if args.overwrite or run.checkpoint.exists():  # a checkpoint here is from an --overwrite that was stopped
                run.folder = folder / STAGE
                run.folder.mkdir(exist_ok=True)
                if rank() == 0:
                    (run.folder / ".cleared").unlink(missing_ok=True)
            else:
                reuse(run)
        run.started = time.monotonic()
        if rank() == 0 and not (folder / "result.json").exists():
            write_json(folder / UNFINISHED, record_of(run, {}) | {"unfinished": True})
        try:
            yield run
        except Diverged as error:  # that is a result too, or a report would flatter the method
            if rank() == 0 and not (folder / "result.json").exists():
                write_json(folder / "result.json", record_of(run, {}) | {"diverged": str(error)})
                (folder / UNFINISHED).unlink(missing_ok=True)
            raise


def forget_divergence(folder: Path) -> None:
    """A run that diverged is tried again: it may have another --precision now."""
    with suppress(UserError, OSError):
        if "diverged" in read_record(folder / "result.json"):
            (folder / "result.json").unlink()


def record_of(run: Run, metrics: Metrics) -> Record:
    env = {"loss_backend": None, **environment(run.device), "source_hash": run.source, **run.env}
    env["seconds"] = round(time.monotonic() - run.started, 1)
    return {
        "format": FORMAT,
        "experiment": run.experiment,
        "config": run.key.config,
        "changed": run.key.changed,
        "inputs": run.key.inputs,
        "metrics": with_weighted_accuracy(metrics, run.key.config),
        "env": env,
    }


def finish(run: Run, metrics: Metrics) -> None:
    """Write result.json, and then draw the run's figures."""
    run.record = record_of(run, metrics)
    result = run.folder / "result.json"
    run.folder = run.final_folder
    if rank() == 0:
        write_json(result, run.record)
        publish_staged(run.folder, run.figures)
        run.checkpoint.unlink(missing_ok=True)
        (run.folder / UNFINISHED).unlink(missing_ok=True)
        draw_figures(run)
    barrier()


def reuse(run: Run[S]) -> Run[S]:
    try:
        run.record = read_record(run.folder / "result.json")
    except UserError as error:
        raise UserError(f"{error}; --overwrite runs it again") from None
    require_unchanged(run.record["inputs"], run.key.inputs, run.folder)
    note(f"already finished: {run.folder}")
    check_source(run.record["env"].get("source_hash"), run.source, "keeping", run.folder)
    return run


def wait_for(folder: Path) -> Any:
    lock = FileLock(folder / ".lock")
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        note(f"waiting for another job that is working in {folder}")
        return lock.acquire()


def weights_hash(folder: Path) -> str:
    """For the key of a run that uses this model, which --overwrite may later replace."""
    return file_hash(folder / "model.safetensors")


def show(run: Run[S]) -> Run[S]:
    """Print a run's metrics, its figures, and last its folder."""
    if rank() == 0:
        for warning in warnings_of(run.record, run.folder):
            note(warning)
        config = run.record["config"]
        is_held_out = config.get("val_fraction") or config.get("tune_fraction")
        scored = "held-out training images" if is_held_out else "test images"
        title = f"{config['method']} on {config['dataset']}, seed {config['seed']}, {config['test_images']:,} {scored}"
        figures = [f"figure: {path}" for path in sorted(run.folder.glob("*.png"))]
        lines = [title, *metric_lines(run.record["metrics"]), *figures]
        print(printable("\n".join(lines)), run.folder, sep="\n", flush=True)
    return run
