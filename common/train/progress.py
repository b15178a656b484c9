"""What a training run tells its user: the bar, the per-epoch log, and a warning before hours of work."""

import json
import sys
import time
from typing import Any

import torch
from tqdm import tqdm

from ..model import Classifier
from ..runs import Run
from ..system.devices import autocast
from ..system.errors import UserError, note
from ..system.files import atomic, writing
from ..system.ranks import rank


def warn_of_hours(model: Classifier, passes: float, precision: torch.dtype = torch.float32, other: str = "") -> None:
    """Says so if that many forward passes of an image would take a CPU an hour. A backward pass counts as two."""
    if model.device.type != "cpu" or passes < 1000:
        return
    images = torch.zeros(4, 3, model.image_size, model.image_size)
    with torch.no_grad(), autocast(model.device, precision):
        model.eval()(images)
        started = time.monotonic()
        model(images)
    hours = (time.monotonic() - started) / len(images) * passes / 3600
    if hours >= 1:
        note(f"this will take roughly {hours:,.1f} hours on this CPU: use a GPU{other and f', or {other}'}")


def warn_if_slow(run: Run, model: Classifier, steps: int) -> None:
    other = "--preset small for a few minutes" if run.args.preset == "paper" else "--freeze"
    warn_of_hours(model, 0 if run.args.freeze else 3 * run.args.batch_size * steps, run.precision, other)


class Progress:
    """A bar on a terminal, and a line an epoch elsewhere. Each epoch also goes to log.jsonl and to TensorBoard."""

    def __init__(self, run: Run, log: list[dict[str, Any]], done: int, steps: int, epochs: int) -> None:
        self.done = done
        self.steps = steps
        self.epochs = epochs
        self.started = time.monotonic()
        hidden = rank() != 0 or not sys.stderr.isatty()
        self.bar = tqdm(desc=run.args.method, total=steps, initial=done, unit="step", disable=hidden, leave=False)
        self.board: Any = None
        if run.args.tensorboard and rank() == 0:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                raise UserError("--tensorboard needs `pip install tensorboard`") from None
            self.board = SummaryWriter(str(run.folder / "tensorboard"), purge_step=done + 1)
        self.path = run.folder / "log.jsonl"
        if rank() == 0:  # back to the checkpoint's lines, so that a resumed run repeats none
            with atomic(self.path) as partial:
                partial.write_text("".join(json.dumps(entry) + "\n" for entry in log))

    def end_epoch(self, entry: dict[str, Any]) -> None:
        if rank() != 0:
            return
        with writing(self.path), self.path.open("a") as file:
            print(json.dumps(entry), file=file)
        if self.board:
            for name in entry.keys() - {"epoch", "step"}:
                self.board.add_scalar(name, entry[name], entry["step"])
        accuracies = [f"{name} {value:.1f}" for name, value in entry.items() if name.endswith("accuracy")]
        summary = "  ".join([f"loss {entry['loss']:.4f}", *accuracies])
        self.bar.set_postfix_str(summary, refresh=False)
        if self.bar.disable:
            seconds_a_step = (time.monotonic() - self.started) / max(1, entry["step"] - self.done)
            left = seconds_a_step * (self.steps - entry["step"])
            note(f"epoch {entry['epoch']}/{self.epochs}  {summary}  {tqdm.format_interval(left)} left")

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()
