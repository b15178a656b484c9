"""Plain classification: the model that exp_iid.py reports, and that the OOD, texture and PGD experiments test."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from .batches import feed_for
from .data import Dataset, Images, load
from .errors import UserError
from .evaluate import scores
from .flags import share
from .maps import activation_maps, examples, overlay
from .methods import Learner
from .model import Classifier, load_model
from .plots import sheet
from .recipes import replaced, resolve, run_config
from .records import read_record
from .runs import Run, run_once, weights_hash
from .splits import at_most, class_size, held_out, rank_in_class
from .train import fit_supervised

# Table 6 and section A.3. ImageNet100 and users' folders take TinyImageNet's rates.
CIFAR = {"image_size": 32, "rates": {"baseline": 0.1, "exlg": 0.1, "imlg": 0.003}, "lambda_align": 15.0}
TINY = {"image_size": 64, "rates": {"baseline": 0.03, "exlg": 0.03, "imlg": 0.003}, "lambda_align": 100.0}
RECIPES = {
    "digits": CIFAR,
    "cifar10": CIFAR,
    "cifar100": CIFAR,
    "imagenet100": TINY | {"image_size": 224, "augment": "none"},
}
SMALL = {"epochs": 4, "batch_size": 64}


def add_training_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--fraction", type=share, default=1.0, help="train on this fixed share of each class")


def add_model_flags(parser: ArgumentParser) -> None:
    add_training_flags(parser)
    parser.add_argument("--model", type=Path, metavar="RUN", help="test this run's model, whatever its settings")


def first_of_each_class(data: Dataset, images: Images, fraction: float) -> Images:
    """The first in the official order. Names and domains sort like with like, so any other order is shuffled first."""
    rank = rank_in_class(images.labels, seed=None if data.official_order else 0)
    kept = rank < (fraction * class_size(images.labels) + 1e-9).floor()
    if emptied := set(images.labels.tolist()) - set(images.labels[kept].tolist()):
        name = data.classes[min(emptied)]
        raise UserError(f"--fraction {fraction:g} leaves {len(emptied)} classes empty, such as {name!r}: raise it")
    return images.take(kept)


def with_recipe(flags: Namespace, data: Dataset) -> Namespace:
    return resolve(flags, RECIPES.get(data.name, TINY), SMALL)


def setup(flags: Namespace) -> tuple[Namespace, Dataset]:
    """The resolved settings, and the dataset cut to the images that they select."""
    data = load(flags.dataset, flags.data, flags.skip_unreadable)
    args = with_recipe(flags, data)
    train, test = held_out(args, data.train, data.test)
    train = first_of_each_class(data, train, args.fraction)
    return args, replace(data, train=at_most(train, args.limit), test=at_most(test, args.limit))


def draw_activations(run: Run, model: Classifier, data: Dataset) -> None:
    images, chosen = examples(model, data.test, run.args.seed, 4)
    rows = {name: overlay(images, maps) for name, maps in activation_maps(model, images).items()}
    captions, title = [data.classes[label] for label in chosen.labels], f"{run.args.method}, {run.args.backbone}"
    sheet(run.folder / "activations.png", {"image": images.cpu(), **rows}, captions, title)


def trained(args: Namespace, data: Dataset) -> Run:
    """The finished run with these settings, trained now if it is missing."""

    def work(run: Run) -> dict[str, Any]:
        run.env["data_source"] = data.source
        learner = Learner(args, data).to(run.device)
        model = learner.model
        fit_supervised(run, learner, feed_for(model, data.train, run.precision))
        if not args.freeze:  # a frozen backbone's are the same in every run
            draw_activations(run, model, data)
        return scores(model, feed_for(model, data.test), data.groups)

    config = run_config(args, data, [data.train], [data.test]) | {"fraction": args.fraction}
    return run_once(args, "iid", config, work, args.fraction < 1 and f"{100 * args.fraction:g}pct")


def reused(args: Namespace, data: Dataset) -> Path:
    """The folder of the model to test. --overwrite repeats the test, and never the training."""
    return trained(replaced(args, overwrite=False), data).folder


def evaluated(
    args: Namespace,
    data: Dataset,
    experiment: str,
    settings: dict[str, Any],
    work: Callable[[Run, Classifier], dict[str, Any]],
) -> Run:
    """The run in which `work(run, model)` tests the trained model. `settings` are those of the test."""
    folder = args.model or reused(args, data)
    model = load_model(folder)
    if model.classes != data.classes:
        theirs, ours = (", ".join(classes[:3]) for classes in (model.classes, data.classes))
        raise UserError(
            f"--model {folder} was trained on other classes ({theirs}, ...) than {data.name} has ({ours}, ...): "
            "give the --dataset that it was trained on"
        )
    training = read_record(folder / "result.json")

    def test(run: Run) -> dict[str, Any]:
        run.env["data_source"] = data.source
        run.env |= {key: training["env"].get(key) for key in ("loss_backend", "precision")}
        return work(run, model.to(run.device).requires_grad_(False))

    config = training["config"] | {"model": folder.resolve().name, "model_hash": weights_hash(folder)}
    config |= {"test_images": len(data.test), "test_hash": data.test.fingerprint, "val_fraction": args.val_fraction}
    full = config["full_dataset"] and data.complete and not args.limit and settings.get("full_dataset", True)
    return run_once(args, experiment, config | settings | {"full_dataset": full}, test)
