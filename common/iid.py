"""Plain classification: the model that exp_iid.py reports, and that the OOD, texture and PGD experiments test."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from .data import Dataset, Images, Reading, load
from .data.splits import at_most, class_size, held_out, rank_in_class
from .errors import UserError, note
from .evaluate import outputs_of, scores_of
from .evaluate.maps import activation_maps, examples, overlay
from .model import Classifier, load_model
from .plots import sheet
from .recipes import replaced, resolve
from .records import Metrics, read_record
from .runs import Run, run_once, weights_hash
from .runs.inputs import save_predictions
from .settings import Settings, flag, share
from .train import Learner, feed_for, fit_supervised, train_once

# exp_iid.py's recipe, for those that reuse its model and may not import a script. A test holds the two equal.
CIFAR = {"image_size": 32, "rates": {"baseline": 0.1, "exlg": 0.1, "imlg": 0.003}, "lambda_align": 15.0}
TINY = {"image_size": 64, "rates": {"baseline": 0.03, "exlg": 0.03, "imlg": 0.003}, "lambda_align": 100.0}
RECIPES = dict.fromkeys(["digits", "cifar10", "cifar100"], CIFAR)
RECIPES["imagenet100"] = TINY | {"image_size": 224, "augment": "none"}
SMALL = {"epochs": 4, "batch_size": 64}


class Classification(Settings):
    """sample efficiency"""

    fraction: float = flag(type=share, default=1.0, help="train on this fixed share of each class")


class Test(Classification):
    """the model under test"""

    model: Path | None = flag(type=Path, metavar="RUN", help="test this run's model, whatever its settings")


C = TypeVar("C", bound=Classification)
T = TypeVar("T", bound=Test)


def first_of_each_class(data: Dataset, images: Images, fraction: float) -> Images:
    """The first in the official order. Names and domains sort like with like, so any other order is shuffled first."""
    rank = rank_in_class(images.labels, seed=None if data.official_order else 0)
    kept = rank < (fraction * class_size(images.labels) + 1e-9).floor()
    if emptied := set(images.labels.tolist()) - set(images.labels[kept].tolist()):
        name = data.classes[min(emptied)]
        raise UserError(f"--fraction {fraction:g} leaves {len(emptied)} classes empty, such as {name!r}: raise it")
    return images.take(kept)


def selected(args: Classification, data: Dataset) -> Dataset:
    """The dataset, cut to the images that --val-fraction, --fraction and --limit select."""
    train, test = held_out(args, data.train, data.test)
    train = first_of_each_class(data, train, args.fraction)
    return replace(data, train=at_most(train, args.limit), test=at_most(test, args.limit))


def with_recipe(flags: Namespace, data: Dataset, kind: type[C] = Namespace) -> C:  # type: ignore[assignment]
    return resolve(flags, RECIPES.get(data.name, TINY), SMALL, kind)


def setup(flags: Namespace, kind: type[C] = Namespace) -> tuple[C, Dataset]:  # type: ignore[assignment]
    data = load(flags.dataset, flags.data, flags.skip_unreadable, Reading.of(flags))
    args = with_recipe(flags, data, kind)
    return args, selected(args, data)


def draw_activations(path: Path, run: Run, model: Classifier, data: Dataset) -> None:
    images, chosen = examples(model, data.test, run.args.seed, 4)
    rows = {name: overlay(images, maps) for name, maps in activation_maps(model, images).items()}
    captions, title = [data.classes[label] for label in chosen.labels], f"{run.args.method}, {run.args.backbone}"
    sheet(path, {"image": images.cpu(), **rows}, captions, title)


def trained(args: C, data: Dataset, keeps_model: bool = True) -> Run[C]:
    """The finished run with these settings, trained now if it is missing, or lacks a model that it should keep."""

    def work(run: Run, learner: Learner) -> Metrics:
        run.keeps_model = keeps_model
        fit_supervised(run, learner, feed_for(learner.model, data.train, run.precision))
        if not args.freeze:  # a frozen backbone's are the same in every run
            run.figures["activations.png"] = lambda path: draw_activations(path, run, learner.model, data)
        predicted = outputs_of(learner.model, feed_for(learner.model, data.test)).argmax(1)
        save_predictions(run.folder, predicted)
        return scores_of(predicted, data.test, data.groups)

    tag = args.fraction < 1 and f"{100 * args.fraction:g}pct"
    run = train_once(args, "iid", data, ([data.train], [data.test]), {"fraction": args.fraction}, work, tag)
    if keeps_model and args.freeze and not (run.folder / "model.json").exists():
        note("that run kept no model: training it again")
        return trained(replaced(args, overwrite=True), data)
    return run


def reused(args: Classification, data: Dataset) -> Path:
    """The folder of the model to test. --overwrite repeats the test, and never the training."""
    return trained(replaced(args, overwrite=False), data).folder


def evaluated(
    args: T, data: Dataset, experiment: str, settings: dict[str, Any], work: Callable[[Run[T], Classifier], Metrics]
) -> Run[T]:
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

    def test(run: Run) -> Metrics:
        run.env |= {"data_source": data.source, "classes": len(data.classes)}
        run.env |= {key: training["env"].get(key) for key in ("loss_backend", "precision")}
        return work(run, model.to(run.device).requires_grad_(False))

    config = training["config"] | {"model": folder.resolve().name, "model_hash": weights_hash(folder)}
    config |= {"test_images": len(data.test), "test_hash": data.test.fingerprint, "val_fraction": args.val_fraction}
    full = config["full_dataset"] and data.complete and not args.limit and settings.get("full_dataset", True)
    return run_once(args, experiment, config | settings | {"full_dataset": full}, test)
