"""Few labels and new domains: Algorithm 1 and Tables 10 to 13 of the BorLan supplement.

    python exp_da.py --method borlan --dataset officehome --source all     single-source generalisation
    python exp_da.py --method borlan --dataset cub --label-ratio 0.15      semi-supervised
    python exp_da.py --method borlan --dataset pacs --source photo --target sketch     unsupervised adaptation

Unlabelled images get the classifier's own argmax, renewed each pass, which feeds only the Gaussian text loss.
`accuracy` is the last model's. `best_test_accuracy`, which the authors report, picks a model by its test score.
"""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.data import NAMES, Dataset, Images, concat, dataset_from, name_key
from common.data.augment import augment
from common.data.leaks import Learned, is_learned, unlearned
from common.data.splits import at_most, class_size, held_out, listed, rank_in_class
from common.flags.parser import as_baseline, experiment_parser
from common.flags.recipes import Recipe, settings_from
from common.losses import IGNORE
from common.methods import REGISTRY, Outputs
from common.model import Classifier, load_model
from common.records import Metrics
from common.report import print_table
from common.runs import Run, finish, show, weights_hash
from common.runs.keys import settings_config
from common.scoring import accuracy, outputs_of, percent, validation
from common.settings import (
    Settings,
    flag,
    non_negative,
    positive,
    positive_int,
    replaced,
    setting,
    share,
    unit,
    unkeyed,
    whole,
)
from common.system.errors import UserError, note, run_command
from common.system.ranks import rank
from common.train import Learner, cycled, feed_for, fill_caches, new_learner, open_trainer, open_training_run


class Adaptation(Settings):
    """domains and labels"""

    source: str | None = flag(help="the labelled domain (default: the first), or `all` for one run each")
    target: str | None = flag(help="adapt to this domain: its images are the unlabelled set")
    scored: list[str] | None = flag(nargs="+", old=None, metavar="DOMAIN", help="default: all but the source")
    label_ratio: float | None = flag(type=share, help="semi-supervised, with this share of each class labelled")
    labels_per_class: int | None = flag(type=positive_int, help="semi-supervised, with so many labels a class")
    labelled_list: Path | None = unkeyed(type=Path, metavar="FILE", help="semi-supervised: an image's path a line")
    unlabelled_list: Path | None = unkeyed(type=Path, metavar="FILE", help="default: the other training images")
    steps: int | None = flag(type=whole(1, 10_000_000), help="how long to train, in place of --epochs")
    lambda_u: float = flag(type=non_negative, default=1.0, old=0, help="the weight of the unlabelled images' loss")
    pseudo_ce: bool = flag(action="store_true", help="cross-entropy on confident pseudo-labels, for any method")
    pseudo_threshold: float = flag(type=unit, default=0.95, old=0, metavar="P", help="for --pseudo-ce (default: 0.95)")
    teacher: str | None = flag(metavar="BACKBONE", help="distil from this backbone, trained on the same labels")
    temperature: float = flag(type=positive, default=4.0, help="of distillation")
    lambda_kd: float = flag(type=non_negative, default=1.0, help="the weight of distillation")
    views: int  # of each image in a step
    ten_crop: bool  # whether a test image is scored by the mean of ten crops
    evaluations: int  # how often the test images are scored in training
    usual_labels: Any = setting(keyed=False)  # semi-supervised, where no flag chooses the labels
    unlabelled_images: str | None = setting(keyed=False)  # semi-supervised: the "rest" of the training images, or "all"


parse = experiment_parser(__doc__, Adaptation).parse_args

# Section 2.2 of the supplement to "Borrowing Knowledge From Pre-trained Language Model", and its released code.
PAPER: Recipe = {
    "backbone": "resnet50",
    "pretrained": True,
    "image_size": 224,
    "limit": 0,  # every image
    "epochs": 0,  # the length is given in steps
    "optimizer": "sgd",  # ImLG takes AdamW
    "rates": {"baseline": 1e-3, "exlg": 1e-3, "imlg": 1e-4},
    "head_lr_scale": 10,
    "momentum": 0.9,
    "nesterov": True,
    "evaluations": 10,
    "concept_lm": "bert-large",
    "lambda_align": 15.0,  # ExLG's, from its own paper
}
DOMAINS: Recipe = {  # where both are silent, the Transfer Learning Library's recipe
    "steps": 2500,
    "batch_size": 64,
    "schedule": "inverse",
    "weight_decay": 5e-4,
    "augment": "resized-crop",
    "views": 1,
    "ten_crop": False,
    "lambda_s": 0.3,
    "usual_labels": None,
    "unlabelled_images": None,
}
SEMI: Recipe = {
    "steps": 27000,
    "batch_size": 24,
    "schedule": "step",
    "weight_decay": 1e-4,
    "augment": "resized-fixmatch",
    "views": 2,
    "ten_crop": True,
    "lambda_s": 1.0,
    "usual_labels": {"label_ratio": 0.15, "labels_per_class": None},
    "unlabelled_images": "rest",
}
CHANGES: dict[str, Recipe] = {
    "domainnet": {
        "steps": 50000,
    },
    "cub": {
        "rates": {"baseline": 3e-4, "exlg": 3e-4, "imlg": 1e-4},
    },
    "cifar100": {  # FixMatch's protocol
        "backbone": "efficientnet_b2",
        "batch_size": 20,
        "augment": "fixmatch",
        "ten_crop": False,
        "usual_labels": {"label_ratio": None, "labels_per_class": 4},
        "unlabelled_images": "all",
    },
}
NO_AUGMENTATION: Recipe = {  # all views of an image would be the same
    "views": 1,
    "ten_crop": False,
}

# What --preset small changes.
SMALL: Recipe = {
    "backbone": "resnet18",
    "image_size": 96,
    "limit": 1000,
    "steps": 100,
    "batch_size": 16,
    "rates": {"baseline": 0.003, "exlg": 0.003, "imlg": 3e-4},
    "schedule": "cosine",
    "evaluations": 2,
    "ten_crop": False,
    "concept_lm": "minilm",
}
SMALL_DIGITS: Recipe = {
    **SMALL,
    "backbone": "resnet18-quarter",
    "pretrained": False,
    "image_size": 16,
    "augment": "crop",  # a mirrored digit is not that digit
    "steps": 150,
    "batch_size": 24,
    "rates": {"baseline": 0.05, "exlg": 0.05, "imlg": 1e-3},
    "head_lr_scale": 1,
}

OF_THE_STUDENT = ("teacher", "temperature", "lambda_kd", "lambda_u", "pseudo_ce", "pseudo_threshold")
LEAST_EPOCH_STEPS = 50  # where only labelled images are read


def settings_for(flags: Namespace, data: Dataset, source: str | None) -> Adaptation:
    paper = PAPER | (DOMAINS if source else SEMI) | CHANGES.get(data.name, {})
    if flags.freeze or flags.augment == "none":
        paper |= NO_AUGMENTATION
    small = SMALL_DIGITS if flags.dataset == "digits" else SMALL
    if flags.epochs and not flags.steps:  # the number of images then decides the steps
        paper["steps"] = None
        small = small | {"steps": None}
    return settings_from(replaced(flags, source=source), Adaptation, paper=paper, small=small)


class Problem(NamedTuple):
    labelled: Images
    unlabelled: Images  # may be empty. Its labels serve only to log how often the guesses are right
    tests: dict[str, Images]
    settings: dict[str, Any]


def without_labels(images: Images) -> Images:
    return replace(images, labels=torch.full_like(images.labels, IGNORE), groups=None)


def blind_sample(images: Images, limit: int) -> Images:
    """At most `limit` of the images, chosen without a look at their labels."""
    return at_most(images, limit, strata=torch.zeros_like(images.labels))


def domain_named(data: Dataset, name: str, flag: str) -> str:
    for domain in data.domains:
        if name_key(domain).replace(" ", "") == name_key(name).replace(" ", ""):
            return domain
    raise UserError(f"{flag} {name} is not a domain of {data.name}, which has: {', '.join(data.domains) or 'none'}")


def sources(flags: Namespace, data: Dataset) -> list[str | None]:
    """The labelled domain of each run. A semi-supervised run has none."""
    ways = sum(map(bool, (flags.label_ratio, flags.labels_per_class, flags.labelled_list)))
    if ways > 1:
        raise UserError("--label-ratio, --labels-per-class and --labelled-list each choose the labels: give one")
    few_labels = ways or flags.unlabelled_list
    if few_labels and (flags.source or flags.target):
        raise UserError("--source and --target use a whole domain's labels: leave them out for a semi-supervised run")
    if len(data.domains) < 2 and (flags.source or flags.target):
        raise UserError(f"{data.name} has no domains: give a domain/class/image folder, or --label-ratio")
    if few_labels or len(data.domains) < 2:
        return [None]
    if flags.source == "all":
        target = flags.target and domain_named(data, flags.target, "--target")
        return [name for name in data.domains if name != target]
    return [domain_named(data, flags.source or next(iter(data.domains)), "--source")]


def domain_problem(args: Adaptation, data: Dataset, source: str) -> Problem:
    """Whole domains, unless they have official splits. With --val-fraction, no target is scored."""
    train = {name: domain.train if domain.official_split else domain.whole for name, domain in data.domains.items()}
    test = {name: domain.test if domain.official_split else domain.whole for name, domain in data.domains.items()}
    target = args.target and domain_named(data, args.target, "--target")
    if target == source:
        raise UserError(f"--target {target} is the source too: choose two different domains")

    labelled, validation = held_out(args, train[source], test[source])
    if args.val_fraction:
        tests = {source: validation}
    elif target:
        tests = {target: test[target]}
    else:
        scored = [domain_named(data, name, "--scored") for name in args.scored or data.domains]
        tests = {name: images for name, images in test.items() if name in scored and name != source}
    if not tests:
        raise UserError(f"--scored names only {source}, which is the source: add another domain")
    for name, images in [(source, labelled), *tests.items()]:
        if not len(images):
            raise UserError(f"domain {name!r} has no images in a split that this run needs: give it train and test")

    unlabelled = train[target] if target else labelled.take(torch.arange(0))
    learned = [labelled, unlabelled] if args.val_fraction else [labelled]
    tests = {name: without_learned(args, images, learned, name) for name, images in tests.items()}
    return Problem(labelled, blind_sample(unlabelled, args.limit), tests, {"source": source, "target": target})


def without_learned(args: Adaptation, test: Images, trains: list[Images], name: str) -> Images:
    """`test` without the pictures and units that are also trained on. A benchmark's domain only gets a warning."""
    learned = Learned(concat(trains).hashes, trains)
    if args.dataset not in NAMES or args.val_fraction:
        return unlearned(test, learned, f"domain {name!r}", "choose another --source")
    if count := int(is_learned(test, learned).sum()):
        note(f"{count:,} images of domain {name!r} show the same picture as a training image")
    return test


def semi_supervised_problem(args: Adaptation, data: Dataset) -> Problem:
    train, test = held_out(args, data.train, data.test)
    labels: dict[str, Any] = {"label_ratio": args.label_ratio, "labels_per_class": args.labels_per_class}
    if not (args.label_ratio or args.labels_per_class or args.labelled_list):
        labels = args.usual_labels

    if args.labelled_list:
        is_labelled = listed(args.labelled_list, train)
    elif labels["label_ratio"]:
        quota = (labels["label_ratio"] * class_size(train.labels) - 1e-9).ceil()
        is_labelled = rank_in_class(train.labels, args.seed) < quota
    else:
        is_labelled = rank_in_class(train.labels, args.seed) < labels["labels_per_class"]

    if args.unlabelled_list:
        unlabelled = train.take(listed(args.unlabelled_list, train))
    elif args.unlabelled_images == "all":
        unlabelled = train
    else:
        unlabelled = train.take(~is_labelled)
    return Problem(train.take(is_labelled), blind_sample(unlabelled, args.limit), {"test": test}, labels)


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T^2 KL(softmax(teacher / T) || softmax(student / T)), of Hinton et al. (2015)."""
    student = (student.float() / temperature).log_softmax(1)
    teacher = (teacher.float() / temperature).log_softmax(1)
    return temperature**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def resized(images: Tensor, size: int) -> Tensor:
    """A teacher sees the student's views at its own size."""
    return images if images.shape[-1] == size else F.interpolate(images, size, mode="bilinear", antialias=True)


def pseudo_labels(logits: Tensor, threshold: float) -> Tensor:
    """Two columns: each image's guess, and the guess again if it is confident, or else IGNORE."""
    guess = logits.argmax(1)
    unsure = logits.softmax(1).amax(1) < threshold
    return torch.stack([guess, guess.masked_fill(unsure, IGNORE)], dim=1)


def step_loss(
    outputs: Outputs,
    labelled_views: Tensor,
    labels: Tensor,
    guesses: Tensor | None = None,
    *,
    args: Adaptation,
    learner: Learner,
    teacher: Classifier | None,
) -> Tensor:
    """Algorithm 1, summed over the views. The batch is each view of the labelled images, then of the unlabelled."""
    size = len(labels)
    teacher_logits = teacher(resized(labelled_views, teacher.image_size)).split(size) if teacher else None
    named = learner.tally.add
    terms = []
    for view in range(args.views):
        labelled = outputs.rows(view * size, (view + 1) * size)
        terms.append(learner.loss(labelled, labels))
        if teacher_logits:
            divergence = distillation(labelled.logits, teacher_logits[view], args.temperature)
            terms.append(named("distillation", args.lambda_kd * divergence))
        if guesses is None:
            continue

        first = (args.views + view) * size
        unlabelled = outputs.rows(first, first + size)
        guess, confident_guess = guesses.unbind(1)
        if learner.method.learns_unlabelled:
            terms.append(named("unlabelled", args.lambda_u * learner.method.unlabelled_loss(unlabelled, guess)))
        if args.pseudo_ce:  # an unsure image counts as zero in the mean
            targets = confident_guess if args.pseudo_threshold else guess
            each = F.cross_entropy(unlabelled.logits.float(), targets, ignore_index=IGNORE, reduction="none")
            terms.append(named("pseudo_labels", args.lambda_u * each.mean()))
    return torch.stack(terms).sum()


def is_scored(epoch: int, epochs: int, evaluations: int) -> bool:
    """True for so many evenly spaced epochs, of which the last is one."""
    return (epoch + 1) * evaluations // epochs > epoch * evaluations // epochs


def learn(
    run: Run[Adaptation], learner: Learner, problem: Problem, lengths: list[int], teacher_folder: Path | None
) -> Metrics:
    args = run.args
    model = learner.model
    teacher = load_model(teacher_folder, run.device).requires_grad_(False) if teacher_folder else None
    labelled = feed_for(model, problem.labelled, run.precision)
    pseudo = torch.zeros(len(problem.unlabelled), 2, dtype=torch.long, device=run.device)
    unlabelled = None
    if len(problem.unlabelled):
        unlabelled = feed_for(model, without_labels(problem.unlabelled), run.precision)
        unlabelled.labels = pseudo
    tests = {name: feed_for(model, images) for name, images in problem.tests.items()}

    scores = torch.zeros(len(tests), dtype=torch.float64)
    best = torch.zeros((), dtype=torch.float64)
    state = {"pseudo": pseudo[:, 0], "scores": scores, "best": best}
    if args.pseudo_ce and args.pseudo_threshold:
        state["confident"] = pseudo[:, 1]
    validate = validation(run, model, list(problem.tests.values()))
    objective = partial(step_loss, args=args, learner=learner, teacher=teacher)

    def batches(epoch: int, done: int = 0) -> Iterator[tuple[Tensor, ...]]:
        order = cycled(len(labelled), args.batch_size, lengths[epoch], args.seed, epoch)
        streams = [labelled.batches(order[done:])]
        if unlabelled:
            order = cycled(len(unlabelled), args.batch_size, lengths[epoch], args.seed, epoch, 1)
            streams.append(unlabelled.batches(order[done:]))
        for parts in zip(*streams):
            copies = []
            targets = []  # the labels, and then any guesses
            for images, labels in parts:
                copies += [images] * args.views
                targets.append(labels)
            views = augment(torch.cat(copies), args.augment, args.image_size, run.device_generator)
            labelled_views = views[: args.views * args.batch_size]
            yield views, labelled_views, *targets

    with open_trainer(run, learner, objective=objective, lengths=lengths, state=state, validate=validate) as trainer:
        for epoch, done in trainer.epochs():
            if unlabelled and done == 0:  # otherwise the checkpoint had this epoch's
                pseudo.copy_(pseudo_labels(outputs_of(model, unlabelled), args.pseudo_threshold))
            measures = {}
            if unlabelled:
                measures["pseudo_label_accuracy"] = percent(pseudo[:, 0].cpu() == problem.unlabelled.labels)

            for batch in batches(epoch, done):
                trainer.step(*batch)

            if is_scored(epoch, len(lengths), args.evaluations):
                trainer.refit_statistics(batches(0))
                for index, feed in enumerate(tests.values()):
                    scores[index] = accuracy(model, feed, args.ten_crop)
                best.clamp_(min=scores.mean())
                measures["accuracy"] = scores.mean().item()
            trainer.end_epoch(**measures)

    best_name = "best_validation_accuracy" if args.val_fraction else "best_test_accuracy"
    return {"accuracy": scores.mean().item(), "targets": dict(zip(tests, scores.tolist())), best_name: best.item()}


def unread_settings(args: Adaptation, problem: Problem) -> list[str]:
    unread = [name for name in ("source", "target", "label_ratio", "labels_per_class") if name not in problem.settings]
    unread.append("short_last_batch")  # its batches are always full
    if not args.source or args.target or args.val_fraction:
        unread.append("scored")
    if args.steps:
        unread.append("epochs")
    if not problem.unlabelled:
        unread += ["pseudo_ce", "unlabelled_list"]
    if not problem.unlabelled and args.lambda_u:
        unread.append("lambda_u")
    if not (problem.unlabelled and args.pseudo_ce):
        unread.append("pseudo_threshold")
    if not args.teacher:
        unread += ["temperature", "lambda_kd"]
    return unread


def plan_epochs(args: Adaptation, problem: Problem) -> tuple[Problem, list[int]]:
    """The images that the run uses, and the steps of each epoch.

    An epoch is a pass over the unlabelled images, or else over the labelled ones. A method that cannot use the
    unlabelled images takes as many steps as one that can.
    """
    tests = {name: at_most(images, args.limit) for name, images in problem.tests.items()}
    problem = problem._replace(labelled=at_most(problem.labelled, args.limit), tests=tests)
    one_pass = max(1, len(problem.unlabelled or problem.labelled) // args.batch_size)
    steps = args.steps or args.epochs * one_pass

    has_unlabelled_loss = args.pseudo_ce or REGISTRY[args.method].learns_unlabelled
    if not (has_unlabelled_loss and args.lambda_u):
        problem = problem._replace(unlabelled=problem.unlabelled.take(torch.arange(0)))
    length = one_pass if problem.unlabelled else max(LEAST_EPOCH_STEPS, one_pass)
    return problem, [min(length, steps - done) for done in range(0, steps, length)]


def train_or_reuse(flags: Namespace, data: Dataset, source: str | None) -> Run:
    """The finished run from `source`, or the semi-supervised one if there is none."""
    args = settings_for(flags, data, source)
    problem = domain_problem(args, data, source) if source else semi_supervised_problem(args, data)
    problem, lengths = plan_epochs(args, problem)
    train = [problem.labelled, without_labels(problem.unlabelled)]
    test = list(problem.tests.values())
    found = problem.settings | {"epochs": len(lengths), "steps": sum(lengths), "labelled_images": len(problem.labelled)}
    unread = unread_settings(args, problem)
    tags = [source or f"{len(problem.labelled)}labels", args.target]

    teacher_folder = None
    if args.teacher:
        if args.freeze:
            raise UserError("--teacher needs to see the images, so it cannot go with --freeze: leave one out")
        settings_config(args, data)  # bad descriptions are refused before the teacher trains
        if args.prepare:  # the program will end with the teacher's
            fill_caches(args, data, train, test)
        plain = replaced(flags, backbone=args.teacher, overwrite=False, keep_model=True)
        plain = as_baseline(plain, Adaptation, *OF_THE_STUDENT)
        teacher_folder = train_or_reuse(plain, data, source).folder
        found["teacher_hash"] = weights_hash(teacher_folder)
        tags.append("distilled")

    if args.target and problem.unlabelled and not args.val_fraction and not data.official_split:
        note(f"this run learns from the images that it is scored on, without their labels: {args.target} has no split")
    with open_training_run(args, __file__, data, train=train, test=test, found=found, unread=unread, tags=tags) as run:
        if not run.is_finished:
            learner = new_learner(run, data, labelled=problem.labelled)
            finish(run, learn(run, learner, problem, lengths, teacher_folder))
    return run


def print_matrix(runs: list[Run], domains: list[str]) -> None:
    rows = []
    for run in runs:
        metrics = run.record["metrics"]
        cells = [f"{metrics['targets'][name]:.2f}" if name in metrics["targets"] else "-" for name in domains]
        rows.append([run.record["config"]["source"], *cells, f"{metrics['accuracy']:.2f}"])
    print_table(["source", *domains, "mean"], rows)
    print(f"mean over sources: {mean(run.record['metrics']['accuracy'] for run in runs):.2f}")


def main(argv: list[str] | None = None) -> Run:
    flags = parse(argv)
    data = dataset_from(flags)
    runs = [show(train_or_reuse(flags, data, source)) for source in sources(flags, data)]
    if len(runs) > 1 and rank() == 0:
        print_matrix(runs, list(data.domains))
    return runs[-1]


if __name__ == "__main__":
    run_command(main)
