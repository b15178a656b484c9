"""Continual learning: Table 3 and Figures 6 and 7.

    python exp_cl.py --method exlg --dataset cifar10 --buffer 200

Tasks are runs of classes, or the domains of a dataset that has them. `sgd` trains on each task with no memory, and
`joint` on all at once: the lower and upper bounds. `er` replays from a reservoir buffer, and `derpp` is DER++
(Buzzega et al., 2020), which also replays stored logits. --epochs counts for each task.
"""

import math
from argparse import Namespace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from common.data import Dataset, Images, concat, dataset_from
from common.data.augment import augment
from common.data.splits import at_most, held_out, held_out_of_domains
from common.flags.parser import experiment_parser
from common.flags.recipes import Recipe, settings_from
from common.methods import REGISTRY, Method, Outputs
from common.methods.exlg import ExLG
from common.model import Classifier
from common.records import Metrics
from common.report.plots import bars, heat_maps, printed
from common.runs import Run, finish, show
from common.scoring import outputs_of, percent, restricted, validation
from common.settings import Settings, flag, non_negative, positive_int, whole
from common.system.devices import autocast
from common.system.errors import UserError, run_command
from common.train import Feed, Learner, feed_for, new_learner, open_trainer, open_training_run, shuffled, steps_in_epoch


class Continual(Settings):
    """tasks and replay"""

    strategy: str = flag(choices=["sgd", "joint", "er", "derpp"], default="er")
    buffer: int = flag(type=whole(0, 1_000_000), metavar="N", help="images kept for replay (default: 200)")
    tasks: int | None = flag(type=positive_int, help="runs of classes (default: 5; 10 from 100 classes)")
    by_domain: bool = flag(action="store_true", help="a task for each domain: the default, but for digits")
    align_replay: bool = flag(action="store_true", help="give replayed images ExLG's loss too")
    second_pass: bool = flag(action="store_true", old=False, help="first pass new images alone, as ExLG's code does")
    der_alpha: float = flag(type=non_negative, default=0.1, help="the weight of DER++'s stored logits")
    der_beta: float = flag(type=non_negative, default=0.5, help="the weight of DER++'s stored labels")


parse = experiment_parser(__doc__, Continual).parse_args

# Table 7 of "Language Guided Representation Learning".
PAPER: Recipe = {
    "backbone": "resnet18",
    "pretrained": False,
    "limit": 0,  # every image
    "augment": "crop-flip",
    "epochs": 50,  # for each task
    "buffer": 200,
    "batch_size": 32,  # of new images; as many again are replayed
    "optimizer": "sgd",  # ImLG takes AdamW
    "momentum": 0.0,
    "nesterov": False,
    "weight_decay": 0.0,
    "with_adamw": {"weight_decay": 5e-4},
    "schedule": "constant",
    "head_lr_scale": 1,
    "concept_lm": "bert-large",  # BorLan's, from its own paper
    "lambda_s": 1.0,
}
CIFAR: Recipe = {
    "image_size": 32,
    "rates": {"baseline": 0.1, "exlg": 0.05, "imlg": 1e-3},
    "lambda_align": 50.0,
}
TINY: Recipe = {
    "image_size": 64,
    "rates": {"baseline": 0.1, "exlg": 0.05, "imlg": 1e-4},
    "lambda_align": 100.0,
}
DN4IL: Recipe = {
    "image_size": 64,
    "rates": {"baseline": 0.1, "exlg": 0.03, "imlg": 1e-4},
    "lambda_align": 100.0,
}
RECIPES = {"digits": CIFAR, "cifar10": CIFAR, "cifar100": CIFAR, "tinyimagenet": TINY}  # all others take DN4IL
# By buffer size: the released code's settings for plain replay on Seq-TinyImageNet, which Table 7 leaves out.
TINY_REPLAY: dict[int, Recipe] = {
    200: {"epochs": 100},
    500: {"epochs": 100, "rates": TINY["rates"] | {"baseline": 0.03}},
}

# What --preset small changes.
SMALL: Recipe = {
    "backbone": "resnet18-quarter",
    "image_size": 32,
    "limit": 5000,
    "epochs": 3,
    "concept_lm": "minilm",
}
SMALL_DIGITS: Recipe = {
    "image_size": 16,
    "augment": "crop",  # a mirrored digit is not that digit
}
# In so few steps, `joint` is a bound only if it sees as many images as replay does, and its rate decays.
SMALL_JOINT: Recipe = {
    "epochs": 6,
    "schedule": "cosine",
}

MOST_BUFFER_BYTES = 8 << 30


def settings_for(flags: Namespace, data: Dataset) -> Continual:
    paper = PAPER | RECIPES.get(data.name, DN4IL)
    if data.name == "tinyimagenet" and flags.strategy == "er" and flags.method == "baseline":
        paper |= TINY_REPLAY.get(PAPER["buffer"] if flags.buffer is None else flags.buffer, {})
    if flags.strategy in ("sgd", "joint"):
        paper["buffer"] = 0
    small = SMALL | (SMALL_DIGITS if flags.dataset == "digits" else {})
    if flags.strategy == "joint":
        small |= SMALL_JOINT
    return settings_from(flags, Continual, paper=paper, small=small)


class Task(NamedTuple):
    name: str
    train: Images
    test: Images


def domain_tasks(args: Continual, data: Dataset) -> list[Task]:
    limit = math.ceil(args.limit / len(data.domains))
    tasks = []
    for name, (train, test) in zip(data.domains, held_out_of_domains(args, list(data.domains.values()))):
        tasks.append(Task(name, at_most(train, limit), at_most(test, limit)))
    return tasks


def class_tasks(args: Continual, data: Dataset) -> list[Task]:
    classes = len(data.classes)
    number = args.tasks or (10 if classes >= 100 else min(5, classes))
    if number > classes:
        raise UserError(f"--tasks {number} is more than the {classes} classes of {data.name}: use fewer")
    train, test = held_out(args, data.train, data.test)
    train = at_most(train, args.limit)
    test = at_most(test, args.limit)
    tasks = []
    for index, labels in enumerate(torch.arange(classes).tensor_split(number), start=1):
        own_train = train.take(torch.isin(train.labels, labels))
        own_test = test.take(torch.isin(test.labels, labels))
        tasks.append(Task(f"task {index}", own_train, own_test))
    return tasks


def make_tasks(args: Continual, data: Dataset, by_domain: bool) -> list[Task]:
    """Labels stay those of the whole dataset."""
    tasks = domain_tasks(args, data) if by_domain else class_tasks(args, data)
    for task in tasks:
        if len(task.train) < 2 or not len(task.test):
            counts = f"{len(task.train)} training and {len(task.test)} test images"
            raise UserError(f"{task.name} has only {counts}: use fewer --tasks, or more images")
    return tasks


class ReplayBuffer:
    """A reservoir of images before augmentation, with their labels and logits.

    Every image offered so far has the same chance of being in it. All its state is in tensors, and no shape depends
    on a random draw, so that it can be checkpointed, and `add` can run inside a CUDA graph.
    """

    def __init__(self, size: int, example: Tensor, classes: int, generator: Generator) -> None:
        self.size = size
        self.generator = generator
        self.images = example.new_zeros(size, *example.shape)
        self.labels = example.new_zeros(size, dtype=torch.long)
        self.logits = example.new_zeros(size, classes, dtype=torch.float32)
        self.offered = example.new_zeros((), dtype=torch.long)

    def state(self) -> dict[str, Tensor]:
        return {"images": self.images, "labels": self.labels, "logits": self.logits, "offered": self.offered}

    def add(self, images: Tensor, labels: Tensor, logits: Tensor) -> None:
        """As if the images came one by one: number n draws a slot from 0 to n, and is kept if that slot exists."""
        count = len(labels)
        rows = torch.arange(count, device=labels.device)
        numbers = self.offered + rows
        uniform = torch.rand(count, dtype=torch.float64, generator=self.generator, device=labels.device)
        drawn = (uniform * (numbers + 1)).long()
        slots = torch.where(numbers < self.size, numbers, drawn)  # the first images fill the buffer in order
        self.offered += count
        if self.size == 0:
            return

        # Every image writes to a slot. It writes the last image that drew this slot, or else what is there already.
        targets = slots.clamp(max=self.size - 1)
        drew_target = slots[None, :] == targets[:, None]  # [writer, image]
        last = torch.where(drew_target, rows, -1).amax(1)
        is_drawn = last >= 0
        for stored, new in [(self.images, images), (self.labels, labels), (self.logits, logits)]:
            old_then_new = torch.cat([stored[targets], new])
            stored[targets] = old_then_new[torch.where(is_drawn, count + last, rows)]

    def get(self, count: int, offered: int) -> tuple[Tensor, Tensor, Tensor]:
        """Up to `count` different images, with labels and logits. Reading `self.offered` would wait for the GPU."""
        filled = min(offered, self.size)
        slots = torch.randperm(filled, generator=self.generator, device=self.generator.device)[:count]
        return self.images[slots], self.labels[slots], self.logits[slots]


def replay_loss(
    outputs: Outputs,
    new_images: Tensor,
    labels: Tensor,
    stored_logits: Tensor,
    *,
    args: Continual,
    learner: Learner,
    buffer: ReplayBuffer,
) -> Tensor:
    """The loss of one step. It also offers the new images to the buffer, with the logits that they get now.

    The batch is the new images, then those replayed for their `labels`, then those replayed for their `stored_logits`.
    """
    new = len(new_images)
    labelled = len(labels)
    aligned = None if args.align_replay else new
    if len(stored_logits):  # DER++
        logits = outputs.logits.float()
        loss = learner.classification_loss(logits[:new], labels[:new])
        loss = learner.with_text(loss, outputs.rows(0, labelled), labels, aligned)
        on_labels = learner.cross_entropy(logits[new:labelled], labels[new:])
        loss = loss + learner.tally.add("replayed_labels", args.der_beta * on_labels)
        on_logits = F.mse_loss(logits[labelled:], stored_logits)
        loss = loss + learner.tally.add("replayed_logits", args.der_alpha * on_logits)
    else:
        loss = learner.loss(outputs.rows(0, labelled), labels, aligned)
    buffer.add(new_images, labels[:new], outputs.logits[:new].detach())
    return loss


@torch.no_grad()
def update_statistics(run: Run, model: Classifier, images: Tensor) -> None:
    """A forward pass in training mode. All that it changes is BatchNorm's running statistics."""
    with autocast(run.device, run.precision):
        model(images)


def task_accuracies(model: Classifier, tests: list[Feed]) -> Tensor:
    """Each task's accuracy among all classes (row 0), and among the task's own classes (row 1)."""
    accuracies = torch.zeros(2, len(tests), dtype=torch.float64)
    for task, feed in enumerate(tests):
        logits = outputs_of(model, feed)
        labels = feed.images.labels
        accuracies[0, task] = percent(logits.argmax(1) == labels)
        accuracies[1, task] = percent(restricted(logits, labels.unique()).argmax(1) == labels)
    return accuracies


def learn(run: Run[Continual], learner: Learner, stream: list[Images], tests: list[Feed], size: int) -> Tensor:
    """Train on each part of `stream` in turn. Returns accuracies [task unknown or known, after task, on task]."""
    args = run.args
    model = learner.model
    feeds = [feed_for(model, images, run.precision) for images in stream]
    lengths = []
    for feed in feeds:
        lengths += [steps_in_epoch(len(feed), args.batch_size)] * args.epochs

    examples, _ = next(feeds[0].batches([torch.arange(2)]))
    buffer = ReplayBuffer(size, examples[0], len(model.classes), run.device_generator)
    scores = torch.zeros(2, len(stream), len(tests), dtype=torch.float64)
    state = buffer.state() | {"scores": scores}
    validate = validation(run, model, [feed.images for feed in tests])
    objective = partial(replay_loss, args=args, learner=learner, buffer=buffer)

    with open_trainer(run, learner, objective=objective, lengths=lengths, state=state) as trainer:
        for epoch, done in trainer.epochs():
            task = epoch // args.epochs
            order = shuffled(len(feeds[task]), args.batch_size, args.seed, epoch, short_last=args.short_last_batch)
            offered = int(buffer.offered)
            for new_images, new_labels in feeds[task].batches(order[done:]):
                old_images, old_labels, _ = buffer.get(args.batch_size, offered)
                images = torch.cat([new_images, old_images])
                labels = torch.cat([new_labels, old_labels])
                stored_logits = buffer.logits[:0]
                if args.strategy == "derpp":  # a second draw, for the logits
                    more_images, _, stored_logits = buffer.get(args.batch_size, offered)
                    images = torch.cat([images, more_images])
                images = augment(images, args.augment, args.image_size, run.device_generator)
                if args.second_pass:
                    update_statistics(run, model, images[: len(new_images)])
                trainer.step(images, new_images, labels, stored_logits)
                offered += len(new_images)

            measures = validate() if validate else {}  # with BatchNorm's statistics as they are, like the test
            if (epoch + 1) % args.epochs == 0:  # the task's last epoch
                scores[:, task] = task_accuracies(model, tests)
                measures["accuracy"] = scores[0, task].mean().item()
            trainer.end_epoch(**measures)
    return scores


def summary(matrix: Tensor) -> Metrics:
    """Section A.2. Row t of `matrix` holds each task's accuracy after task t."""
    metrics = {"accuracy": matrix[-1].mean().item(), "matrix": matrix.tolist()}
    if len(matrix) == 1:
        return metrics
    earlier_tasks_at_end = matrix[-1, :-1]
    earlier_tasks_at_best = matrix.tril()[:-1, :-1].amax(0)
    plasticity = matrix.diagonal().mean().item()
    stability = earlier_tasks_at_end.mean().item()
    return metrics | {
        "plasticity": plasticity,
        "stability": stability,
        "tradeoff": 2 * plasticity * stability / (plasticity + stability) if stability else 0.0,
        "forgetting": (earlier_tasks_at_best - earlier_tasks_at_end).mean().item(),
    }


def add_figures(run: Run, tasks: list[Task], metrics: Metrics, title: str) -> None:
    method = printed(run.args.method)
    matrix = torch.tensor(metrics["matrix"])
    names = [task.name for task in tasks]
    after = ["after all"]
    if len(matrix) > 1:
        not_yet_learned = torch.ones_like(matrix).triu(1).bool()
        matrix[not_yet_learned] = torch.nan
        after = [f"after {name}" for name in names]
        measures = {key: metrics[key] for key in ("plasticity", "stability", "tradeoff")}
        run.figures["tradeoff.png"] = partial(bars, series={method: measures}, title=title)
    run.figures["tasks.png"] = partial(heat_maps, panels={method: (matrix, after, names)}, top=100, title=title)


def splits_by_domain(args: Continual, data: Dataset) -> bool:
    if args.by_domain and (args.tasks or not data.domains):
        raise UserError("--by-domain needs a dataset with domains, and cannot go with --tasks: leave one out")
    return args.by_domain or (len(data.domains) > 1 and not args.tasks and args.dataset != "digits")


def buffer_size(args: Continual, data: Dataset) -> int:
    size = args.buffer if args.strategy in ("er", "derpp") else 0
    image_bytes = 0 if args.freeze else 3 * args.image_size**2
    logit_bytes = 4 * len(data.classes)
    if size * (image_bytes + logit_bytes) > MOST_BUFFER_BYTES:
        raise UserError(f"--buffer {size} at {args.image_size} px is over the limit of 8 GiB: keep fewer images")
    return size


def unread_settings(args: Continual, size: int) -> list[str]:
    unread = []
    if args.strategy in ("sgd", "joint"):
        unread.append("buffer")
    if args.strategy != "derpp":
        unread += ["der_alpha", "der_beta"]
    method = REGISTRY[args.method]
    has_own_loss = method.loss is not Method.loss
    may_align = issubclass(method, ExLG) or (has_own_loss and args.align_replay)
    if not (size and may_align):
        unread.append("align_replay")
    return unread


def main(argv: list[str] | None = None) -> Run:
    flags = parse(argv)
    data = dataset_from(flags)
    args = settings_for(flags, data)
    by_domain = splits_by_domain(args, data)
    tasks = make_tasks(args, data, by_domain)
    train = [task.train for task in tasks]
    test = [task.test for task in tasks]
    size = buffer_size(args, data)

    found = {"buffer": size, "tasks": [task.name for task in tasks], "by_domain": by_domain}
    unread = unread_settings(args, size)
    tag = f"{args.strategy}{size or ''}"
    with open_training_run(args, __file__, data, train=train, test=test, found=found, unread=unread, tags=[tag]) as run:
        if not run.is_finished:
            learner = new_learner(run, data, labelled=train[0])
            stream = [concat(train)] if args.strategy == "joint" else train
            test_feeds = [feed_for(learner.model, images) for images in test]
            matrix, with_task_known = learn(run, learner, stream, test_feeds, size)
            metrics = summary(matrix)
            if not by_domain:
                metrics["task_incremental"] = with_task_known[-1].mean().item()
            add_figures(run, tasks, metrics, title=f"{tag} on {data.name}")
            finish(run, metrics)
    return show(run)


if __name__ == "__main__":
    run_command(main)
