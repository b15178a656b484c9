"""Shortcut learning: Table 2 and Figure 3.

    python exp_shortcut.py --method imlg --dataset celeba

A dataset with groups (celeba, or a CSV with a `group` column) is scored group by group. Skewed-CelebA trains on blond
women and non-blond men only. Any other dataset gets a tint for each class in training, and none in the test.
`accuracy_with_tint` is on the same test images with their tints.
"""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from common.data import Dataset, Images, dataset_from
from common.data.augment import augment, eval_views
from common.data.splits import at_most, held_out, part_of
from common.flags.parser import experiment_parser
from common.flags.recipes import Recipe, settings_from
from common.model import Classifier
from common.records import Metrics
from common.report.plots import printed, sheet
from common.runs import Run, finish, show
from common.scoring import batch_size, outputs_of, percent, scores_of, validation
from common.scoring.maps import captions_of, examples, grad_cam, overlay
from common.settings import Settings, flag, non_negative
from common.system.errors import UserError, run_command
from common.train import Learner, feed_for, new_learner, open_trainer, open_training_run, shuffled, steps_in_epoch


class Shortcut(Settings):
    """the shortcut"""

    tint: float = flag(type=non_negative, help="what a tint's channels sum to (default: 1/3; digits: 0.1)")
    test_part: str = flag(choices=["all", "tune", "rest"], default="all", help="tune is a fixed fifth of each group")
    tinted: bool  # where the data has no groups


parse = experiment_parser(__doc__, Shortcut).parse_args

# Table 6 and section A.3 of "Language Guided Representation Learning".
PAPER: Recipe = {
    "backbone": "resnet18",
    "pretrained": False,
    "limit": 0,  # every image
    "epochs": 100,
    "batch_size": 128,
    "optimizer": "sgd",  # ImLG takes AdamW
    "momentum": 0.9,
    "nesterov": False,
    "weight_decay": 5e-4,
    "schedule": "cosine",
    "head_lr_scale": 1,
    "lambda_align": 15.0,
    "tint": 1 / 3,
    "concept_lm": "bert-large",  # BorLan's, from its own paper
    "lambda_s": 1.0,
}
GROUPED: Recipe = {  # Skewed-CelebA
    "tinted": False,
    "image_size": 96,
    "augment": "none",
    "rates": {"baseline": 0.1, "exlg": 0.03, "imlg": 1e-4},
}
TINTED: Recipe = {  # Tinted-CIFAR10
    "tinted": True,
    "image_size": 32,
    "augment": "crop-flip",
    "rates": {"baseline": 0.1, "exlg": 0.1, "imlg": 0.003},
}
DIGITS: Recipe = {
    **TINTED,
    "tint": 0.1,  # on a black ground, the full tint is all that a model learns
}

# What --preset small changes.
SMALL: Recipe = {
    "backbone": "resnet18-quarter",
    "image_size": 32,
    "concept_lm": "minilm",
}
SMALL_GROUPED: Recipe = {
    "limit": 2500,
    "epochs": 15,
    "rates": {"baseline": 0.03, "exlg": 0.03, "imlg": 1e-3},  # ImLG's 1e-4 is too low for so short a run
}
SMALL_TINTED: Recipe = {
    "limit": 5000,
    "epochs": 4,
    "batch_size": 64,
}
SMALL_DIGITS: Recipe = {
    **SMALL_TINTED,
    "image_size": 16,
    "augment": "crop",  # a mirrored digit is not that digit
}

# Red, green and blue weights of CIFAR-10's classes.
TINTS = [(2, 1, 0), (1, 2, 0), (1, 1, 0), (0, 2, 1), (0, 1, 2), (0, 1, 1), (1, 0, 2), (2, 0, 1), (1, 0, 1), (1, 1, 1)]


def settings_for(flags: Namespace, data: Dataset) -> Shortcut:
    if data.groups:
        return settings_from(flags, Shortcut, paper=PAPER | GROUPED, small=SMALL | SMALL_GROUPED)
    if flags.dataset == "digits":
        return settings_from(flags, Shortcut, paper=PAPER | DIGITS, small=SMALL | SMALL_DIGITS)
    return settings_from(flags, Shortcut, paper=PAPER | TINTED, small=SMALL | SMALL_TINTED)


def selected(args: Shortcut, data: Dataset) -> tuple[Images, Images]:
    """The training and test images that --val-fraction, --test-part and --limit select."""
    train, test = held_out(args, data.train, data.test)
    return at_most(train, args.limit), at_most(part_of(test, args.test_part), args.limit)


def class_tints(classes: int, strength: float) -> Tensor:
    """A colour for each class, whose channels sum to `strength`. Classes past the tenth get fixed random ones."""
    extra = torch.rand(max(0, classes - len(TINTS)), 3, generator=torch.Generator().manual_seed(0))
    weights = torch.cat([torch.tensor(TINTS[:classes]), extra])
    return weights / weights.sum(1, keepdim=True) * strength


def tint(images: Tensor, colours: Tensor) -> Tensor:
    return (images + colours[:, :, None, None]).clamp(0, 1)


def learn(run: Run[Shortcut], learner: Learner, train: Images, test: Images) -> None:
    args = run.args
    colours = class_tints(len(learner.model.classes), args.tint).to(run.device)
    feed = feed_for(learner.model, train, run.precision)
    validate = validation(run, learner.model, [test])
    lengths = [steps_in_epoch(len(feed), args.batch_size)] * args.epochs

    def batches(epoch: int, done: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        order = shuffled(len(feed), args.batch_size, args.seed, epoch, short_last=args.short_last_batch)
        for images, labels in feed.batches(order[done:]):
            images = augment(images, args.augment, args.image_size, run.device_generator)
            if args.tinted:
                images = tint(images, colours[labels])
            yield images, labels

    with open_trainer(run, learner, objective=learner.loss, lengths=lengths, validate=validate) as trainer:
        for epoch, done in trainer.epochs():
            for images, labels in batches(epoch, done):
                trainer.step(images, labels)
            trainer.end_epoch()
        trainer.refit_statistics(batches(args.epochs))


def score(run: Run[Shortcut], model: Classifier, data: Dataset, test: Images) -> Metrics:
    """The papers' accuracy is on plain images. Beside it, that on tinted ones shows what the shortcut costs."""
    feed = feed_for(model, test)
    metrics = scores_of(outputs_of(model, feed).argmax(1), test, data)
    if run.args.tinted:
        colours = class_tints(len(data.classes), run.args.tint).to(run.device)
        hits = []
        for images, labels in feed.in_order(batch_size(model)):
            with torch.no_grad():
                logits = model(tint(eval_views(images, model.image_size)[0], colours[labels]))
            hits.append(logits.argmax(1) == labels)
        metrics["accuracy_with_tint"] = percent(torch.cat(hits))
    return metrics


def draw_grad_cam(path: Path, run: Run, model: Classifier, data: Dataset, test: Images) -> None:
    images, chosen = examples(model, test, run.args.seed)
    maps, predicted = grad_cam(model, images)
    name = printed(run.args.method)
    rows = {"input": images.cpu(), name: overlay(images, maps)}
    answers = {name: [f"says {data.classes[label]}" for label in predicted]}
    sheet(path, rows, captions_of(chosen, data), f"Grad-CAM on {data.name}", answers)


def main(argv: list[str] | None = None) -> Run:
    flags = parse(argv)
    data = dataset_from(flags)
    args = settings_for(flags, data)
    if args.tinted and args.freeze:
        raise UserError("--freeze computes features once, before any tint: use --pretrained, or a dataset with groups")

    train, test = selected(args, data)
    unread = [] if args.tinted else ["tint"]
    tags = ["tinted"] if args.tinted else []
    with open_training_run(args, __file__, data, train=[train], test=[test], unread=unread, tags=tags) as run:
        if not run.is_finished:
            learner = new_learner(run, data, labelled=train)
            learn(run, learner, train, test)
            model = learner.model
            run.figures["gradcam.png"] = partial(draw_grad_cam, run=run, model=model, data=data, test=test)
            finish(run, score(run, model, data, test))
    return show(run)


if __name__ == "__main__":
    run_command(main)
