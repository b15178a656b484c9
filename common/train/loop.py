"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import torch
from torch import Tensor

from ..data.augment import augment
from ..devices import precision_name
from ..errors import Diverged, stop_signals
from ..losses import AlignmentLoss, GaussianTextLoss, LanguageLoss
from ..model import save_model
from ..ranks import rank
from ..runs import Run
from ..settings import Settings
from .batches import Feed, shuffled
from .checkpoints import load_checkpoint, paced, save_checkpoint
from .learner import Learner
from .progress import Progress, warn_if_slow
from .step import make_optimizer, make_step, set_rate

# The learning rate's factor at a step, of so many.
SCHEDULES: dict[str, Callable[[int, int], float]] = {
    "constant": lambda step, steps: 1.0,
    "cosine": lambda step, steps: (1 + math.cos(math.pi * step / steps)) / 2,
    "step": lambda step, steps: 0.1 ** (9 * step // (2 * steps)),  # every 6,000 of 27,000
    "inverse": lambda step, steps: (1 + 0.0003 * step) ** -0.75,
}


def require_finite(value: Tensor, step: int, args: Settings) -> float:
    number = value.item()
    if not math.isfinite(number):
        raise Diverged(f"the loss is not finite by step {step}: try an --lr below {args.lr:g}, or a smaller lambda")
    return number


def fit(
    run: Run,
    learner: Learner,
    lengths: list[int],
    batches: Callable[[int, int], Iterable[tuple]],
    objective: Callable[..., Tensor],
    state: dict[str, Tensor] | None = None,
    after_epoch: Callable[[int], dict[str, float]] = lambda epoch: {},
    replayable: bool = False,
) -> None:
    """Train for `lengths[epoch]` steps an epoch, from the run's checkpoint if it has one, and save the model.

    `batches(epoch, start)` yields `(images, *rest)` from step `start` of that epoch on, and the loss is
    `objective(learner(images), *rest)`. The tensors in `state` are checkpointed, and restored in place.
    What `after_epoch` returns is logged. `replayable` promises that `rest` are tensors and that `objective` keeps
    no state on the host, which lets --compile replay it in a CUDA graph. A scheduler's signal saves a checkpoint,
    and ends the program.
    """
    args, steps, state = run.args, sum(lengths), state or {}
    optimizer = make_optimizer(args, learner)
    scaler = torch.amp.GradScaler(run.device.type, enabled=run.precision == torch.float16)
    saved = load_checkpoint(run, learner, optimizer, scaler, state)
    step, log = saved["step"], saved["log"]
    total = torch.tensor(saved["epoch_loss"], device=run.device)  # read once an epoch: no step waits for the GPU
    take_step = make_step(run, learner, objective, optimizer, scaler, total, replayable)
    losses = (part for part in learner.modules() if isinstance(part, AlignmentLoss | GaussianTextLoss | LanguageLoss))
    run.env.update(loss_backend=next((loss.backend for loss in losses), None), precision=precision_name(run.precision))
    warn_if_slow(run, learner.model, steps - step)

    def save() -> None:
        loss = require_finite(total, step, args)
        save_checkpoint(run, learner, optimizer, scaler, state, {"step": step, "epoch_loss": loss, "log": log})

    def rate_at(step: int) -> float:
        return args.lr * SCHEDULES[args.schedule](step, steps)

    save_if_due = paced(save)
    with stop_signals() as stopping, closing(Progress(run, log, step, steps, len(lengths))) as progress:
        for epoch in range(len(log), len(lengths)):
            learner.train()
            for batch in batches(epoch, step - sum(lengths[:epoch])):
                set_rate(optimizer, rate_at(step))
                take_step(*batch)
                step += 1
                progress.bar.update()
                if stopping and rank() == 0:
                    return save()
            mean = require_finite(total, step, args) / lengths[epoch]
            entry = {"epoch": epoch + 1, "step": step, "loss": mean, "lr": rate_at(step - 1)}
            log.append(entry | after_epoch(epoch) | {"seconds": round(time.monotonic() - run.started, 1)})
            total.zero_()
            progress.end_epoch(log[-1])
            if stopping and rank() == 0:
                return save()
            save_if_due()
    require_finite(sum((parameter.sum() for parameter in learner.parameters()), total), step, args)
    learner.eval()
    if rank() == 0 and run.keeps_model:
        save_model(learner.model, run.folder)


def fit_supervised(
    run: Run, learner: Learner, feed: Feed, alter: Callable[[Tensor, Tensor], Tensor] = lambda images, labels: images
) -> None:
    """`--epochs` passes over one labelled set. `alter(images, labels)` follows the augmentation."""
    args = run.args

    def batches(epoch: int, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        for images, labels in feed.batches(shuffled(len(feed), args.batch_size, args.seed, epoch)[start:]):
            yield alter(augment(images, args.augment, args.image_size, run.device_generator), labels), labels

    lengths = [len(shuffled(len(feed), args.batch_size, 0))] * args.epochs
    fit(run, learner, lengths, batches, learner.loss, replayable=True)
