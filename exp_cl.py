"""Continual learning: Table 3 and Figures 6 and 7.

    python exp_cl.py --method exlg --dataset cifar10 --buffer 200

Tasks are runs of classes, or the domains of a dataset that has them. `sgd` trains on each task with no memory, and
`joint` on all at once: the lower and upper bounds. `er` replays from a reservoir buffer, and `derpp` is DER++
(Buzzega et al., 2020), which also replays stored logits. --epochs counts for each task.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from common.data import Dataset, Images, Reading, concat, load
from common.data.augment import augment
from common.data.splits import at_most, held_out
from common.errors import UserError, run_command
from common.evaluate import outputs_of, percent, restricted
from common.methods import REGISTRY, Outputs
from common.methods.exlg import ExLG
from common.plots import bars, heat_maps
from common.recipes import Recipe, flag_parser, resolve
from common.records import Metrics
from common.runs import Run, show
from common.settings import Settings, flag, non_negative, positive_int, whole
from common.train import Feed, Learner, feed_for, fit, shuffled, train_once


class Continual(Settings):
    """tasks and replay"""

    strategy: str = flag(choices=["sgd", "joint", "er", "derpp"], default="er")
    buffer: int = flag(type=whole(0, 1_000_000), default=200, metavar="N", help="images kept for replay (default: 200)")
    tasks: int | None = flag(type=positive_int, help="runs of classes (default: 5; 10 from 100 classes)")
    by_domain: bool = flag(action="store_true", help="a task for each domain: the default, but for digits")
    align_replay: bool = flag(action="store_true", help="give replayed images ExLG's loss too")
    der_alpha: float = flag(type=non_negative, default=0.1, help="the weight of DER++'s stored logits")
    der_beta: float = flag(type=non_negative, default=0.5, help="the weight of DER++'s stored labels")


parse = flag_parser(__doc__, Continual).parse_args

# Table 7. Other datasets take DN4IL's row.
SHARED = {"epochs": 50, "batch_size": 32, "momentum": 0.0, "weight_decay": 0.0, "schedule": "constant"}
SHARED["adamw"] = {"weight_decay": 5e-4}
CIFAR = {"image_size": 32, "rates": {"baseline": 0.1, "exlg": 0.05, "imlg": 1e-3}, "lambda_align": 50.0}
TINY_RATES = {"baseline": 0.1, "exlg": 0.05, "imlg": 1e-4}
TINY = {"image_size": 64, "rates": TINY_RATES, "lambda_align": 100.0}
DN4IL = {"image_size": 64, "rates": {"baseline": 0.1, "exlg": 0.03, "imlg": 1e-4}, "lambda_align": 100.0}
RECIPES = {"digits": CIFAR, "cifar10": CIFAR, "cifar100": CIFAR, "tinyimagenet": TINY}
# By buffer: the released code's settings for plain replay on Seq-TinyImageNet, which Table 7 leaves out.
TINY_REPLAY: dict[int, Recipe] = {200: {"epochs": 100}, 500: {"epochs": 100, "rates": TINY_RATES | {"baseline": 0.03}}}
SMALL = {"epochs": 3}
# At the paper's lambda, ExLG falls far below plain replay in so small a run (docs/experiments.md). Not so on digits.
SMALL_LAMBDA = {"lambda_align": 10.0}
# In so few steps, `joint` is a bound only if it sees as many images as replay does, and its rate decays.
SMALL_JOINT = {"epochs": 6, "schedule": "cosine"}


class Task(NamedTuple):
    name: str
    train: Images
    test: Images


def make_tasks(args: Continual, data: Dataset, by_domain: bool) -> list[Task]:
    """Labels stay those of the whole dataset."""
    if by_domain:
        limit = -(-args.limit // len(data.domains))
        splits = {name: held_out(args, domain.train, domain.test, data.train) for name, domain in data.domains.items()}
        tasks = [Task(name, at_most(train, limit), at_most(test, limit)) for name, (train, test) in splits.items()]
    else:
        classes = len(data.classes)
        number = args.tasks or (10 if classes >= 100 else min(5, classes))
        if number > classes:
            raise UserError(f"--tasks {number} is more than the {classes} classes of {data.name}: use fewer")
        both = [at_most(images, args.limit) for images in held_out(args, data.train, data.test)]
        tasks = [
            Task(f"task {index + 1}", *(images.take(torch.isin(images.labels, labels)) for images in both))
            for index, labels in enumerate(torch.arange(classes).tensor_split(number))
        ]
    for task in tasks:
        if len(task.train) < 2 or not len(task.test):
            counts = f"{len(task.train)} training and {len(task.test)} test images"
            raise UserError(f"{task.name} has only {counts}: use fewer --tasks, or more images")
    return tasks


def empty_buffer(size: int, row: Tensor, classes: int) -> dict[str, Tensor]:
    """Un-augmented images with their labels and logits, on the device of `row`, and how many have been offered."""
    return {
        "images": row.new_zeros(size, *row.shape),
        "labels": row.new_zeros(size, dtype=torch.long),
        "logits": row.new_zeros(size, classes, dtype=torch.float32),
        "offered": row.new_zeros((), dtype=torch.long),
    }


def remember(buffer: dict[str, Tensor], generator: Generator, **batch: Tensor) -> None:
    """Reservoir sampling of a whole batch: every image offered so far has the same chance of being in the buffer."""
    size, rows = len(buffer["labels"]), torch.arange(len(batch["labels"]), device=generator.device)
    place = buffer["offered"] + rows
    drawn = (torch.rand(len(rows), dtype=torch.float64, generator=generator, device=rows.device) * (place + 1)).long()
    slot = torch.where(place < size, place, drawn)  # past the end, the image is not kept
    buffer["offered"] += len(rows)
    if not size:
        return
    # Each image writes to a slot, so that no shape depends on a draw. It writes the last image to draw that slot, as
    # if they came one by one, or else what is there.
    target = slot.clamp(max=size - 1)
    winner = torch.where(slot == target[:, None], len(rows) + rows, rows[:, None]).amax(1)
    for name, values in batch.items():
        buffer[name][target] = torch.cat([buffer[name][target], values])[winner]


def recall(filled: int, number: int, generator: Generator) -> Tensor:
    """Up to `number` different slots, of the first `filled`."""
    return torch.randperm(filled, generator=generator, device=generator.device)[:number]


def learn(run: Run[Continual], learner: Learner, stream: list[Images], tests: list[Feed], size: int) -> Tensor:
    """Train on each part of `stream` in turn. Returns accuracies [task unknown or known, after task, on task]."""
    args, model, generator = run.args, learner.model, run.device_generator
    feeds = [feed_for(model, images, run.precision) for images in stream]
    row = next(feeds[0].batches([torch.arange(2)]))[0][0]
    buffer = empty_buffer(size, row, len(model.classes))
    scores = torch.zeros(2, len(stream), len(tests), dtype=torch.float64)
    replays = 2 if args.strategy == "derpp" else 1  # DER++ draws once for labels and once for logits

    def batches(epoch: int, start: int) -> Iterator[tuple]:
        feed, offered = feeds[epoch // args.epochs], int(buffer["offered"])
        for new, labels in feed.batches(shuffled(len(feed), args.batch_size, args.seed, epoch)[start:]):
            draws = [recall(min(offered, size), args.batch_size, generator) for _ in range(replays)]
            images = torch.cat([new, buffer["images"][torch.cat(draws)]])
            yield augment(images, args.augment, args.image_size, generator), new, labels, *draws
            offered += len(new)

    def objective(outputs: Outputs, new: Tensor, labels: Tensor, *draws: Tensor) -> Tensor:
        fresh, labelled = len(new), len(new) + len(draws[0])
        all_labels = torch.cat([labels, buffer["labels"][draws[0]]])
        shown, aligned = outputs.rows(0, labelled), None if args.align_replay else fresh
        if args.strategy == "derpp" and len(draws[0]):
            logits = outputs.logits.float()
            loss = learner.with_text(F.cross_entropy(logits[:fresh], labels), shown, all_labels, aligned)
            loss = loss + args.der_beta * F.cross_entropy(logits[fresh:labelled], all_labels[fresh:])
            loss = loss + args.der_alpha * F.mse_loss(logits[labelled:], buffer["logits"][draws[1]])
        else:
            loss = learner.loss(shown, all_labels, aligned)
        remember(buffer, generator, images=new, labels=labels, logits=outputs.logits[:fresh].detach())
        return loss

    def after_epoch(epoch: int) -> dict[str, float]:
        if (epoch + 1) % args.epochs:
            return {}
        for task, feed in enumerate(tests):
            logits, labels = outputs_of(model, feed), feed.images.labels
            for kind, allowed in enumerate([logits, restricted(logits, labels.unique())]):
                scores[kind, epoch // args.epochs, task] = percent(allowed.argmax(1) == labels)
        return {"accuracy": scores[0, epoch // args.epochs].mean().item()}

    lengths = [len(shuffled(len(feed), args.batch_size, 0)) for feed in feeds for _ in range(args.epochs)]
    fit(run, learner, lengths, batches, objective, buffer | {"scores": scores}, after_epoch, replayable=True)
    return scores


def summary(matrix: Tensor) -> Metrics:
    """Section A.2. Row t of `matrix` holds each task's accuracy after task t."""
    metrics = {"accuracy": matrix[-1].mean().item(), "matrix": matrix.tolist()}
    if len(matrix) > 1:
        plasticity, stability = matrix.diagonal().mean().item(), matrix[-1, :-1].mean().item()
        tradeoff = 2 * plasticity * stability / (plasticity + stability) if stability else 0.0
        forgetting = (matrix.tril()[:-1, :-1].amax(0) - matrix[-1, :-1]).mean().item()  # the fall from a task's best
        metrics |= {"plasticity": plasticity, "stability": stability, "tradeoff": tradeoff, "forgetting": forgetting}
    return metrics


def add_figures(run: Run, tasks: list[Task], metrics: Metrics, title: str) -> None:
    matrix, names = torch.tensor(metrics["matrix"]), [task.name for task in tasks]
    after = ["after all"]
    if len(matrix) > 1:
        matrix[~torch.ones_like(matrix).tril().bool()] = torch.nan
        after = [f"after {name}" for name in names]
        measures = {key: metrics[key] for key in ("plasticity", "stability", "tradeoff")}
        run.figures["tradeoff.png"] = lambda path: bars(path, {run.args.method: measures}, title)
    run.figures["tasks.png"] = lambda path: heat_maps(path, {run.args.method: (matrix, after, names)}, 100, title)


def main(argv: list[str] | None = None) -> Run:
    flags = parse(argv)
    data = load(flags.dataset, flags.data, flags.skip_unreadable, Reading.of(flags))
    recipe = SHARED | RECIPES.get(data.name, DN4IL)
    if (data.name, flags.strategy, flags.method) == ("tinyimagenet", "er", "baseline"):
        recipe |= TINY_REPLAY.get(flags.buffer, {})
    small = SMALL_JOINT if flags.strategy == "joint" else SMALL
    args = resolve(flags, recipe, small if flags.dataset == "digits" else small | SMALL_LAMBDA, Continual)
    if args.by_domain and (args.tasks or not data.domains):
        raise UserError("--by-domain needs a dataset with domains, and cannot go with --tasks: leave one out")
    by_domain = args.by_domain or (len(data.domains) > 1 and not args.tasks and args.dataset != "digits")
    tasks = make_tasks(args, data, by_domain)
    trains, tests = [task.train for task in tasks], [task.test for task in tasks]
    size = args.buffer if args.strategy in ("er", "derpp") else 0
    if size * ((0 if args.freeze else 3 * args.image_size**2) + 4 * len(data.classes)) > 8 << 30:
        raise UserError(f"--buffer {size} at {args.image_size} px is over the limit of 8 GiB: keep fewer images")
    tag = f"{args.strategy}{size or ''}"

    def work(run: Run, learner: Learner) -> Metrics:
        stream = [concat(trains)] if args.strategy == "joint" else trains
        matrix, with_task_known = learn(run, learner, stream, [feed_for(learner.model, test) for test in tests], size)
        metrics = summary(matrix)
        if not by_domain:
            metrics["task_incremental"] = with_task_known[-1].mean().item()
        add_figures(run, tasks, metrics, f"{tag} on {data.name}")
        return metrics

    protocol = {"strategy": args.strategy, "buffer": size, "tasks": [t.name for t in tasks], "by_domain": by_domain}
    if size and issubclass(REGISTRY[args.method], ExLG):
        protocol["align_replay"] = args.align_replay
    if args.strategy == "derpp":
        protocol |= {"der_alpha": args.der_alpha, "der_beta": args.der_beta}
    return show(train_once(args, "cl", data, (trains, tests), protocol, work, tag))


if __name__ == "__main__":
    run_command(main)
