"""Classification and sample efficiency: Tables 1, 4, 8, 9 and 11 to 13, and Figure 8.

    python exp_iid.py --method exlg --dataset cifar10 --fraction 0.1

Trains on the first --fraction of each class. The last model is scored on the whole test set.
exp_ood.py, exp_texture.py, exp_pgd.py and `langguide compare` train with this file, so a change here reaches them.
"""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from common.data import Dataset, Images, dataset_from
from common.data.augment import augment
from common.data.leaks import split_off
from common.data.splits import at_most, class_size, held_out, rank_in_class, split_by
from common.flags.parser import experiment_parser
from common.flags.recipes import Recipe, settings_from
from common.model import Classifier
from common.records import Metrics
from common.report.plots import printed, sheet
from common.runs import Run, finish, show
from common.runs.inputs import save_predictions
from common.scoring import outputs_of, scores_of, validation
from common.scoring.maps import activation_maps, examples, overlay
from common.settings import Settings, flag, narrowed, part, replaced, share
from common.system.errors import UserError, note, run_command
from common.train import Learner, feed_for, new_learner, open_trainer, open_training_run, shuffled, steps_in_epoch


class Classification(Settings):
    """sample efficiency"""

    fraction: float = flag(type=share, default=1.0, help="train on this fixed share of each class")
    tune_fraction: float | None = flag(type=part, old=None, metavar="F", help="hold out and score F of what is left")


parse = experiment_parser(__doc__, Classification).parse_args
C = TypeVar("C", bound=Classification)

# Table 6 and section A.3 of "Language Guided Representation Learning".
PAPER: Recipe = {
    "backbone": "resnet18",
    "pretrained": False,
    "limit": 0,  # every image
    "augment": "crop-flip",
    "epochs": 100,
    "batch_size": 128,
    "optimizer": "sgd",  # ImLG takes AdamW
    "momentum": 0.9,
    "nesterov": False,
    "weight_decay": 5e-4,
    "schedule": "cosine",
    "head_lr_scale": 1,
    "concept_lm": "bert-large",  # BorLan's, from its own paper
    "lambda_s": 1.0,
}
CIFAR: Recipe = {
    "image_size": 32,
    "rates": {"baseline": 0.1, "exlg": 0.1, "imlg": 0.003},
    "lambda_align": 15.0,
}
TINY: Recipe = {
    "image_size": 64,
    "rates": {"baseline": 0.03, "exlg": 0.03, "imlg": 0.003},
    "lambda_align": 100.0,
}
IMAGENET: Recipe = {
    **TINY,  # the paper gives it no rates
    "image_size": 224,
    "augment": "none",
}
RECIPES = {"digits": CIFAR, "cifar10": CIFAR, "cifar100": CIFAR, "imagenet100": IMAGENET}  # all others take TINY

# What --preset small changes.
SMALL: Recipe = {
    "backbone": "resnet18-quarter",
    "image_size": 32,
    "limit": 5000,
    "epochs": 4,
    "batch_size": 64,
    "concept_lm": "minilm",
}
SMALL_DIGITS: Recipe = {
    **SMALL,
    "image_size": 16,
    "augment": "crop",  # a mirrored digit is not that digit
}


def paper_recipe(data: Dataset) -> Recipe:
    return PAPER | RECIPES.get(data.name, TINY)


def small_recipe(flags: Namespace) -> Recipe:
    return SMALL_DIGITS if flags.dataset == "digits" else SMALL


def settings_for(flags: Namespace, data: Dataset, kind: type[C]) -> C:
    return settings_from(flags, kind, paper=paper_recipe(data), small=small_recipe(flags))


def first_of_each_class(data: Dataset, images: Images, fraction: float) -> Images:
    """The first images in the official order. Other orders put similar images together, so they are shuffled."""
    rank = rank_in_class(images.labels, seed=None if data.official_order else 0)
    quota = (fraction * class_size(images.labels) + 1e-9).floor()
    kept = images.take(rank < quota)
    emptied = set(images.labels.tolist()) - set(kept.labels.tolist())
    if emptied:
        name = data.classes[min(emptied)]
        raise UserError(f"--fraction {fraction:g} leaves {len(emptied)} classes empty, such as {name!r}: raise it")
    return kept


def selected(args: Classification, data: Dataset) -> Dataset:
    """The dataset, cut to the images that --val-fraction, --fraction, --limit and --tune-fraction select."""
    train, test = held_out(args, data.train, data.test)
    train = at_most(first_of_each_class(data, train, args.fraction), args.limit)
    if args.tune_fraction:
        train, test = split_by(train, split_off(train, args.tune_fraction), "--tune-fraction")
    return replace(data, train=train, test=at_most(test, args.limit))


def setup(flags: Namespace, kind: type[C]) -> tuple[C, Dataset]:
    data = dataset_from(flags)
    args = settings_for(flags, data, kind)
    return args, selected(args, data)


def learn(run: Run, learner: Learner, train: Images, test: Images) -> None:
    args = run.args
    feed = feed_for(learner.model, train, run.precision)
    validate = validation(run, learner.model, [test])
    lengths = [steps_in_epoch(len(feed), args.batch_size)] * args.epochs

    def batches(epoch: int, done: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        order = shuffled(len(feed), args.batch_size, args.seed, epoch, short_last=args.short_last_batch)
        for images, labels in feed.batches(order[done:]):
            yield augment(images, args.augment, args.image_size, run.device_generator), labels

    with open_trainer(run, learner, objective=learner.loss, lengths=lengths, validate=validate) as trainer:
        for epoch, done in trainer.epochs():
            for images, labels in batches(epoch, done):
                trainer.step(images, labels)
            trainer.end_epoch()
        trainer.refit_statistics(batches(args.epochs))


def score(run: Run, model: Classifier, data: Dataset) -> Metrics:
    predicted = outputs_of(model, feed_for(model, data.test)).argmax(1)
    save_predictions(run.folder, predicted)
    return scores_of(predicted, data.test, data)


def draw_activations(path: Path, run: Run, model: Classifier, data: Dataset) -> None:
    images, chosen = examples(model, data.test, run.args.seed, 4)
    rows = {"image": images.cpu()}
    for layer, maps in activation_maps(model, images).items():
        rows[layer] = overlay(images, maps)
    captions = [data.classes[label] for label in chosen.labels]
    sheet(path, rows, captions, f"{printed(run.args.method)}, {run.args.backbone}")


def train_or_reuse(args: Classification, data: Dataset, needs_model: bool = False) -> Run[Classification]:
    """The finished run with these settings, trained now if it is missing, or lacks a model that is needed."""
    tags = [f"{100 * args.fraction:g}pct"] if args.fraction < 1 else []
    with open_training_run(args, __file__, data, train=[data.train], test=[data.test], tags=tags) as run:
        if not run.is_finished:
            learner = new_learner(run, data, labelled=data.train)
            learn(run, learner, data.train, data.test)
            if not args.freeze:  # a frozen backbone's are the same in every run
                run.figures["activations.png"] = partial(draw_activations, run=run, model=learner.model, data=data)
            finish(run, score(run, learner.model, data))

    is_quick = args.freeze and args.keep_model
    if (needs_model or is_quick) and not (run.folder / "model.json").exists():
        note("that run kept no model: training it again")
        return train_or_reuse(replaced(args, overwrite=True), data)
    return run


def model_folder(args: Classification, data: Dataset) -> Path:
    """The model for another script to test. Its --overwrite repeats the test, and never the training."""
    training = replaced(narrowed(args, Classification), overwrite=False, keep_model=True)
    return train_or_reuse(training, data, needs_model=True).folder


def main(argv: list[str] | None = None) -> Run:
    args, data = setup(parse(argv), Classification)
    return show(train_or_reuse(args, data))


if __name__ == "__main__":
    run_command(main)
