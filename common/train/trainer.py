"""The training step, and the checkpoints and log around it. Each script writes its own loop:

with open_trainer(run, learner, objective=learner.loss, lengths=[steps] * epochs) as trainer:
    for epoch, done in trainer.epochs():
        for images, labels in batches_of(epoch)[done:]:
            trainer.step(images, labels)
        trainer.end_epoch()
    trainer.refit_statistics(batches_of(epochs))
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from ..model import save_model
from ..records import SHORT_RUN
from ..runs import Run
from ..settings import Settings
from ..system.devices import autocast, precision_name
from ..system.errors import Diverged, exit_on_signal, stop_signals
from ..system.ranks import rank, world_size
from .checkpoints import load_checkpoint, now_and_then, save_checkpoint
from .graphs import as_cuda_graph, has_graphs
from .learner import Learner
from .optimizer import SCHEDULES, make_optimizer, set_rate
from .progress import Progress, warn_if_slow

Objective = Callable[..., Tensor]  # from the learner's outputs and the rest of a batch to the loss
Validate = Callable[[], dict[str, float]]
STATISTICS_BATCHES = 20
RECENT_BATCHES = 4  # enough for a curve


def across_ranks(learner: Learner, device: torch.device) -> nn.Module:
    if device.type != "cuda":
        return nn.parallel.DistributedDataParallel(learner)
    from timm.layers import convert_sync_batchnorm  # torch's would drop the activation of timm's norm layers

    convert_sync_batchnorm(learner.model.backbone)
    return nn.parallel.DistributedDataParallel(learner, [device])


def make_step(
    run: Run,
    learner: Learner,
    objective: Objective,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    total: Tensor,
) -> Callable[..., None]:
    """`step(images, *rest)` trains on one batch, and adds its loss to `total`. It never waits for the GPU."""
    precision = run.precision
    graphs = (run.args.cuda_graph or run.args.compile) and has_graphs(run.device)
    one_graph = graphs and world_size() == 1
    network: Any = across_ranks(learner, run.device) if world_size() > 1 else learner
    if run.args.compile:
        network = torch.compile(network, mode="reduce-overhead" if graphs and not one_graph else None)

    def step(images: Tensor, *rest: Any) -> None:
        with autocast(run.device, precision):
            outputs = network(images)
            loss = objective(outputs, *rest)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        total.add_(loss.detach())

    if one_graph:
        return as_cuda_graph(step, [run.device_generator, learner.method.generator])
    return step


def require_finite(value: Tensor, step: int, args: Settings) -> float:
    number = value.item()
    if not math.isfinite(number):
        raise Diverged(f"the loss is not finite by step {step}: try an --lr below {args.lr:g}, or a smaller lambda")
    return number


class Trainer:
    """A run's optimiser and progress, taken from its checkpoint if it has one. `open_trainer` makes it."""

    def __init__(
        self,
        run: Run,
        learner: Learner,
        objective: Objective,
        lengths: list[int],
        state: dict[str, Tensor],
        validate: Validate | None,
    ) -> None:
        self.run = run
        self.learner = learner
        self.lengths = lengths
        self.state = state
        self.signals: list[int] = []  # from a scheduler, which asks the run to stop
        self.all_steps = sum(lengths)
        self.is_short = self.all_steps <= SHORT_RUN and not run.args.freeze
        self.validate = validate
        self.recent: deque[Tensor] = deque(maxlen=RECENT_BATCHES if validate and self.is_short else 0)
        self.optimizer = make_optimizer(run.args, learner)
        self.scaler = torch.amp.GradScaler(run.device.type, enabled=run.precision == torch.float16)

        saved = load_checkpoint(run, learner, self.optimizer, self.scaler, state)
        self.steps_done = saved["step"]
        self.log = saved["log"]  # an entry for each finished epoch
        self.epoch_loss = torch.tensor(saved["epoch_loss"], device=run.device)  # a sum, read once an epoch
        learner.tally.restore(saved.get("tally", {}), run.device)
        self.take_step = make_step(run, learner, objective, self.optimizer, self.scaler, self.epoch_loss)
        self.save_if_due = now_and_then(self.save)

        warn_if_slow(run, learner.model, self.all_steps - self.steps_done)
        self.progress = Progress(run, self.log, self.steps_done, self.all_steps, len(lengths))

    def epochs(self) -> Iterator[tuple[int, int]]:
        """Each epoch that is left, and how many of its steps are done: none, unless the run was stopped in it."""
        for epoch in range(len(self.log), len(self.lengths)):
            self.learner.train()
            yield epoch, self.steps_done - sum(self.lengths[:epoch])

    def rate_at(self, step: int) -> float:
        schedule = SCHEDULES[self.run.args.schedule]
        return self.run.args.lr * schedule(step, self.all_steps)

    def step(self, images: Tensor, *rest: Any) -> None:
        """One update, on the loss `objective(learner(images), *rest)`."""
        set_rate(self.optimizer, self.rate_at(self.steps_done))
        self.take_step(images, *rest)
        self.recent.append(images)
        self.steps_done += 1
        self.progress.bar.update()
        self.stop_if_asked()

    def refit_statistics(self, batches: Iterable[Any]) -> None:
        """Call this before scoring, with batches as `step` gets them. It changes only a short run.

        BatchNorm's running statistics trail the weights. In a short run they are still those of its first steps.
        """
        if self.is_short:
            with autocast(self.run.device, self.run.precision):
                update_bn(islice(batches, STATISTICS_BATCHES), self.learner.model)

    def validation_scores(self) -> dict[str, float]:
        """For the log. A short run is scored with BatchNorm refitted to its latest batches, which is then undone."""
        if not self.validate:
            return {}
        if not self.recent:
            return self.validate()
        buffers = list(self.learner.model.buffers())
        kept = [buffer.clone() for buffer in buffers]
        with torch.random.fork_rng([self.run.device] if self.run.device.type == "cuda" else []):  # for dropout
            self.refit_statistics(self.recent)
        scores = self.validate()
        for buffer, before in zip(buffers, kept):
            buffer.copy_(before)
        return scores

    def epoch_loss_so_far(self) -> float:
        return require_finite(self.epoch_loss, self.steps_done, self.run.args)

    def end_epoch(self, **measures: float) -> None:
        """Log the epoch, with any `measures` of the script's own, and save a checkpoint if one is due."""
        epoch = len(self.log)
        loss = self.epoch_loss_so_far() / self.lengths[epoch]
        means = self.learner.tally.take_means(self.lengths[epoch])
        unnamed = loss - sum(mean for name, mean in means.items() if name != "train_accuracy")
        if abs(unnamed) > 1e-3 * abs(loss):  # of a method that names no term, or one that weights the cross-entropy
            means["other_terms"] = unnamed
        entry = {
            "epoch": epoch + 1,
            "step": self.steps_done,
            "loss": loss,
            **means,
            "lr": self.rate_at(self.steps_done - 1),
            **measures,
            **self.validation_scores(),
            "seconds": round(time.monotonic() - self.run.started, 1),
        }
        self.log.append(entry)
        self.epoch_loss.zero_()
        self.progress.end_epoch(entry)
        self.stop_if_asked()
        self.save_if_due()

    def save(self) -> None:
        progress = {"step": self.steps_done, "epoch_loss": self.epoch_loss_so_far(), "log": self.log}
        progress["tally"] = self.learner.tally.read()
        save_checkpoint(self.run, self.learner, self.optimizer, self.scaler, self.state, progress)

    def stop_if_asked(self) -> None:
        if self.signals and rank() == 0:
            self.save()
            exit_on_signal(self.signals[0])


@contextmanager
def open_trainer(
    run: Run,
    learner: Learner,
    *,
    objective: Objective,
    lengths: list[int],
    state: dict[str, Tensor] | None = None,
    validate: Validate | None = None,
) -> Iterator[Trainer]:
    """A trainer for `lengths[epoch]` steps an epoch. The model is saved when the block ends.

    The tensors in `state` are checkpointed, and restored in place. A step's arguments must be tensors, and
    `objective` must keep no state on the host, so that the step can be replayed as a CUDA graph.
    What `validate` returns is logged after each epoch. A scheduler's signal saves a checkpoint, and ends the program.
    """
    run.env["loss_backend"] = learner.loss_backend
    run.env["precision"] = precision_name(run.precision)
    trainer = Trainer(run, learner, objective, lengths, state or {}, validate)
    with stop_signals() as signals, closing(trainer.progress):
        trainer.signals = signals
        yield trainer

    all_weights = torch.stack([parameter.sum() for parameter in learner.parameters()]).sum()
    require_finite(all_weights, trainer.steps_done, run.args)  # the last update comes after the last loss
    learner.eval()
    if rank() == 0 and run.args.keep_model:
        save_model(learner.model, run.folder)
