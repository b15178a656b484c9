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

from common.data import Dataset, Images, Reading, load, name_key
from common.data.augment import augment
from common.data.splits import at_most, class_size, held_out, listed, rank_in_class
from common.errors import UserError, run_command
from common.evaluate import accuracy, outputs_of
from common.losses import IGNORE
from common.methods import REGISTRY, Outputs, method_settings
from common.model import load_model
from common.ranks import rank
from common.recipes import flag_parser, replaced, resolve
from common.records import Metrics
from common.report import print_table
from common.runs import Run, show, weights_hash
from common.settings import Settings, flag, non_negative, positive, positive_int, share, unit, whole
from common.train import Learner, cycled, feed_for, fill_caches, fit, train_once


class Adaptation(Settings):
    """domains and labels"""

    source: str | None = flag(help="the labelled domain (default: the first), or `all` for one run each")
    target: str | None = flag(help="adapt to this domain: its images are the unlabelled set")
    label_ratio: float | None = flag(type=share, help="semi-supervised, with this share of each class labelled")
    labels_per_class: int | None = flag(type=positive_int, help="semi-supervised, with so many labels a class")
    labelled_list: Path | None = flag(type=Path, metavar="FILE", help="semi-supervised: an image's path a line")
    unlabelled_list: Path | None = flag(type=Path, metavar="FILE", help="default: the other training images")
    steps: int = flag(type=whole(1, 10_000_000), help="how long to train, in place of --epochs")
    lambda_u: float = flag(type=non_negative, default=1.0, help="the weight of the unlabelled images' loss")
    pseudo_ce: bool = flag(action="store_true", help="cross-entropy on confident pseudo-labels, for any method")
    pseudo_threshold: float = flag(type=unit, default=0.95, metavar="P", help="for --pseudo-ce (default: 0.95)")
    teacher: str | None = flag(metavar="BACKBONE", help="distil from this backbone, trained on the same labels")
    temperature: float = flag(type=positive, default=4.0, help="of distillation")
    lambda_kd: float = flag(type=non_negative, default=1.0, help="the weight of distillation")
    views: int  # of each image in a step
    ten_crop: bool
    evaluations: int


parse = flag_parser(__doc__, Adaptation).parse_args

# Section 2.2 and the released code. Where they are silent on generalisation, the Transfer Learning Library's recipe.
SHARED = {"backbone": "resnet50", "pretrained": True, "image_size": 224, "nesterov": True, "head_lr_scale": 10}
SHARED |= {"epochs": 0, "evaluations": 10, "lambda_align": 15.0}
SHARED["rates"] = {"baseline": 1e-3, "exlg": 1e-3, "imlg": 1e-4}
DOMAINS = SHARED | {"steps": 2500, "batch_size": 64, "schedule": "inverse", "augment": "resized-crop", "lambda_s": 0.3}
DOMAINS |= {"views": 1, "ten_crop": False}
SEMI = SHARED | {"steps": 27000, "batch_size": 24, "schedule": "step", "augment": "strong", "weight_decay": 1e-4}
SEMI |= {"views": 2, "ten_crop": True}
CHANGES: dict[str, dict[str, Any]] = {
    "domainnet": {"steps": 50000},
    "cub": {"rates": {"baseline": 3e-4, "exlg": 3e-4, "imlg": 1e-4}},
    "cifar100": {"backbone": "efficientnet_b2", "batch_size": 20, "augment": "fixmatch", "ten_crop": False},
}
SMALL = {"backbone": "resnet18", "image_size": 96, "steps": 100, "batch_size": 16, "limit": 1000, "schedule": "cosine"}
SMALL |= {"evaluations": 2, "ten_crop": False, "rates": {"baseline": 0.003, "exlg": 0.003, "imlg": 3e-4}}
DIGITS = {"backbone": "resnet18-quarter", "pretrained": False, "image_size": 16, "steps": 150, "head_lr_scale": 1}
DIGITS |= {"batch_size": 24, "rates": {"baseline": 0.05, "exlg": 0.05, "imlg": 1e-3}}


class Problem(NamedTuple):
    labelled: Images
    unlabelled: Images  # may be empty; its labels are all IGNORE
    tests: dict[str, Images]
    settings: dict[str, Any]


def hidden(images: Images, limit: int) -> Images:
    """The images without their labels, which not even the choice of a sample may use."""
    images = at_most(replace(images, labels=torch.zeros_like(images.labels), groups=None), limit)
    return replace(images, labels=torch.full_like(images.labels, IGNORE))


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
    tests = {name: test[name] for name in ([target] if target else test) if name != source}
    if args.val_fraction:
        tests = {source: validation}
    if empty := [name for name, images in [(source, labelled), *tests.items()] if not len(images)]:
        raise UserError(f"domain {empty[0]!r} has no images in a split that this run needs: give it train and test")
    unlabelled = train[target] if target else labelled.take(torch.arange(0))
    return Problem(labelled, hidden(unlabelled, args.limit), tests, {"source": source, "target": target})


def semi_supervised_problem(args: Adaptation, data: Dataset) -> Problem:
    train, test = held_out(args, data.train, data.test)
    ratio, number = args.label_ratio, args.labels_per_class
    if not (ratio or number or args.labelled_list):
        ratio, number = (None, 4) if data.name == "cifar100" else (0.15, None)
    quota = (ratio * class_size(train.labels) - 1e-9).ceil() if ratio else number or 0
    known = listed(args.labelled_list, train) if args.labelled_list else rank_in_class(train.labels, args.seed) < quota
    rest = listed(args.unlabelled_list, train) if args.unlabelled_list else ~known | (data.name == "cifar100")
    settings = {"label_ratio": ratio, "labels_per_class": number}
    return Problem(train.take(known), hidden(train.take(rest), args.limit), {"test": test}, settings)


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    student, teacher = ((logits.float() / temperature).log_softmax(1) for logits in (student, teacher))
    return temperature**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def learn(run: Run[Adaptation], learner: Learner, problem: Problem, lengths: list[int], tutor: Path | None) -> Metrics:
    args, model = run.args, learner.model
    teacher = tutor and load_model(tutor, run.device).requires_grad_(False)
    labelled = feed_for(model, problem.labelled, run.precision)
    unlabelled = feed_for(model, problem.unlabelled, run.precision) if len(problem.unlabelled) else None
    tests = {name: feed_for(model, images) for name, images in problem.tests.items()}
    # Each unlabelled image's guess, and then the guess again if it is confident, or else IGNORE.
    pseudo = torch.zeros(len(problem.unlabelled), 2, dtype=torch.long, device=run.device)
    if unlabelled:
        unlabelled.labels = pseudo
    scores, best = torch.zeros(len(tests), dtype=torch.float64), torch.zeros((), dtype=torch.float64)

    def batches(epoch: int, start: int) -> Iterator[tuple]:
        streams = [labelled.batches(cycled(len(labelled), args.batch_size, lengths[epoch], args.seed, epoch)[start:])]
        if unlabelled:
            if start == 0:
                logits = outputs_of(model, unlabelled)
                guess, unsure = logits.argmax(1), logits.softmax(1).amax(1) < args.pseudo_threshold
                pseudo.copy_(torch.stack([guess, guess.masked_fill(unsure, IGNORE)], 1))
            order = cycled(len(unlabelled), args.batch_size, lengths[epoch], args.seed, epoch, 1)
            streams.append(unlabelled.batches(order[start:]))
        for pairs in zip(*streams):
            copies = torch.cat([images for images, _ in pairs for _ in range(args.views)])
            views = augment(copies, args.augment, args.image_size, run.device_generator)
            yield views, views[: args.views * args.batch_size], *(labels for _, labels in pairs)

    def objective(outputs: Outputs, labelled_views: Tensor, labels: Tensor, guesses: Tensor | None = None) -> Tensor:
        """Each term is summed over the views."""
        size, terms = len(labels), []
        taught = teacher(labelled_views) if teacher else None
        for start in range(0, args.views * size, size):
            view = outputs.rows(start, start + size)
            terms.append(learner.loss(view, labels))
            if taught is not None:
                terms.append(args.lambda_kd * distillation(view.logits, taught[start : start + size], args.temperature))
            if guesses is not None:
                view = outputs.rows(args.views * size + start, args.views * size + start + size)
                if learner.method.learns_unlabelled:
                    terms.append(args.lambda_u * learner.method.unlabelled_loss(view, guesses[:, 0]))
                if args.pseudo_ce:
                    sure = guesses[:, 1 if args.pseudo_threshold else 0]
                    each = F.cross_entropy(view.logits.float(), sure, ignore_index=IGNORE, reduction="none")
                    terms.append(args.lambda_u * each.mean())
        return torch.stack(terms).sum()

    def after_epoch(epoch: int) -> dict[str, float]:
        if (epoch + 1) * args.evaluations // len(lengths) == epoch * args.evaluations // len(lengths):
            return {}
        scores.copy_(scores.new_tensor([accuracy(model, feed, args.ten_crop) for feed in tests.values()]))
        best.clamp_(min=scores.mean())
        return {"accuracy": scores.mean().item()}

    state = {"pseudo": pseudo[:, 0], "scores": scores, "best": best}
    if args.pseudo_ce and args.pseudo_threshold:
        state["confident"] = pseudo[:, 1]
    fit(run, learner, lengths, batches, objective, state, after_epoch, replayable=True)
    best_name = "best_validation_accuracy" if args.val_fraction else "best_test_accuracy"
    return {"accuracy": scores.mean().item(), "targets": dict(zip(tests, scores.tolist())), best_name: best.item()}


def solved(flags: Namespace, data: Dataset, source: str | None) -> Run:
    """The finished run from `source`, or the semi-supervised one if there is none."""
    paper = (DOMAINS if source else SEMI) | CHANGES.get(data.name, {})
    if flags.freeze or flags.augment == "none":  # all views of an image would be the same
        paper |= {"views": 1, "ten_crop": False}
    args = resolve(flags, paper, SMALL | (DIGITS if flags.dataset == "digits" else {}), Adaptation)
    problem = domain_problem(args, data, source) if source else semi_supervised_problem(args, data)
    tests = {name: at_most(images, args.limit) for name, images in problem.tests.items()}
    problem = problem._replace(labelled=at_most(problem.labelled, args.limit), tests=tests)

    # An epoch is a pass over the unlabelled images, or else over the labelled ones, and then at least 50 steps.
    one_pass = max(1, len(problem.unlabelled or problem.labelled) // args.batch_size)
    steps = flags.steps or (args.epochs * one_pass if args.epochs else args.steps)
    if not (args.lambda_u and (args.pseudo_ce or REGISTRY[args.method].learns_unlabelled)):
        problem = problem._replace(unlabelled=problem.unlabelled.take(torch.arange(0)))
    length = one_pass if problem.unlabelled else max(50, one_pass)
    lengths = [min(length, steps - done) for done in range(0, steps, length)]

    images = [problem.labelled, problem.unlabelled], list(tests.values())
    protocol = problem.settings | {key: getattr(args, key) for key in ("views", "ten_crop", "evaluations", "teacher")}
    protocol |= {"epochs": len(lengths), "steps": steps, "labelled_images": len(problem.labelled)}
    if problem.unlabelled:
        protocol |= {"lambda_u": args.lambda_u, "pseudo_ce": args.pseudo_ce}
        if args.pseudo_ce and args.pseudo_threshold:
            protocol["pseudo_threshold"] = args.pseudo_threshold
    teacher = None
    if args.teacher:
        if args.freeze:
            raise UserError("--teacher needs to see the images, so it cannot go with --freeze: leave one out")
        method_settings(args, data)  # bad descriptions are refused before the teacher trains
        if args.prepare:  # the program will end with the teacher's
            fill_caches(args, data, *images)
        plain = replaced(flags, method="baseline", backbone=args.teacher, teacher=None, pseudo_ce=False)
        teacher = solved(replaced(plain, overwrite=False), data, source).folder
        protocol.update(teacher_hash=weights_hash(teacher), temperature=args.temperature, lambda_kd=args.lambda_kd)
    tags = source or f"{len(problem.labelled)}labels", args.target, args.teacher and "distilled"
    work = partial(learn, problem=problem, lengths=lengths, tutor=teacher)
    return train_once(args, "da", data, images, protocol, work, *tags)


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
    data = load(flags.dataset, flags.data, flags.skip_unreadable, Reading.of(flags))
    runs = [show(solved(flags, data, source)) for source in sources(flags, data)]
    if len(runs) > 1 and rank() == 0:
        print_matrix(runs, list(data.domains))
    return runs[-1]


if __name__ == "__main__":
    run_command(main)
