"""The arms with no training loop: ridge regression and `fit`, on the images and frozen features of a script.

python -m common.claims.solvers da --dataset cifar100 --freeze --penalty 1
python -m common.claims.solvers da --dataset cifar100 --freeze --fit
"""

from dataclasses import replace
from statistics import mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Dataset, Images, concat, dataset_from
from ..flags.recipes import ShowSettings
from ..model.backbones import frozen_resizing
from ..records import Metrics
from ..runs import Run, finish, open_run, show
from ..runs.keys import Key, changed_settings, data_env, images_config, input_hashes, settings_config
from ..scoring import scores_of
from ..settings import positive
from ..system.cli import Parser
from ..system.errors import UserError, run_command
from ..text import describe
from ..text.controls import derangement
from ..tools.fit import fit_head
from ..tools.fit.prior import language_of
from ..tools.fit.run import frozen_model
from ..train.features import features_of
from .scripts import SOLVER, load_script, settings_of


def images_of(script: str, args: Any, data: Dataset) -> tuple[list[Images], list[Images]]:
    """The labelled images that the script trains on, and the sets whose accuracies it averages."""
    module = load_script(script)
    if script == "cl":
        tasks = module.make_tasks(args, data, module.splits_by_domain(args, data))
        return [task.train for task in tasks], [task.test for task in tasks]
    if script == "da":
        if args.source:
            problem = module.domain_problem(args, data, args.source)
        else:
            problem = module.semi_supervised_problem(args, data)
        problem, _ = module.plan_epochs(args, problem)
        return [problem.labelled], list(problem.tests.values())
    if script == "shortcut":
        train, test = module.selected(args, data)
        return [train], [test]
    data = module.selected(args, data)
    return [data.train], [data.test]


def predictions(run: Run, data: Dataset, train: Images, test: Images) -> Tensor:
    from sklearn.linear_model import RidgeClassifier

    args = run.args
    model = frozen_model(args.backbone, args.image_size, data.classes, frozen_resizing(args.backbone)).to(run.device)
    known = F.normalize(features_of(model, train))
    features = F.normalize(features_of(model, test))
    if args.method == "ridge":
        return torch.from_numpy(RidgeClassifier(args.penalty).fit(known, train.labels).predict(features))

    language = language_of(args.backbone, args.lm, model.device)
    if not language:
        raise UserError(f"--fit needs a --backbone with a text tower or an ImageNet head, unlike {args.backbone}")
    text = language.vectors(data.classes, describe(data.name, data.classes, data.wnids, args.descriptions))
    if args.text_control:
        text = text[derangement(len(text), args.seed)]
    return fit_head(known, train.labels, text, text_scale=language.scale)(features).argmax(1)


def score(predicted: Tensor, tests: list[Images], data: Dataset) -> Metrics:
    parts = predicted.split([len(images) for images in tests])
    scores = [scores_of(part, images, data) for part, images in zip(parts, tests)]
    return scores[0] | {"accuracy": mean(each["accuracy"] for each in scores)}


def config_of(args: Any, data: Dataset) -> dict[str, Any]:
    config = settings_config(replace(args, method="baseline"), data) | {"method": args.method, "full_dataset": False}
    if args.method == "fit":
        config |= {"lm": args.lm, "descriptions": args.descriptions, "text_control": args.text_control}
    return config


def main(argv: list[str] | None = None) -> Run:
    parser = Parser(__doc__, allow_abbrev=False)
    parser.add_argument("script", choices=["iid", "shortcut", "cl", "da"], help="whose flags follow")
    parser.add_argument("--penalty", type=positive, default=1.0, help="of ridge regression")
    parser.add_argument("--fit", action="store_true", help="as `langguide fit` does, in place of ridge regression")
    parser.add_argument("--show-settings", action="store_true")
    own, flags = parser.parse_known_args(argv)
    args: Any = settings_of(own.script, *flags)
    if not args.freeze or args.pixels or args.lm_rand or args.text_control not in (None, "shuffled"):
        raise UserError("a solver needs --freeze, takes no --pixels, and its one control is --text-control shuffled")
    if own.fit:
        args = replace(args, method="fit")
    else:
        args = replace(args, method="ridge", other_flags=args.other_flags | {"penalty": own.penalty})
    if own.show_settings:
        raise ShowSettings(args)

    data = dataset_from(args)
    trains, tests = images_of(own.script, replace(args, method="baseline"), data)
    config = config_of(args, data) | images_config(data, trains, tests)
    key = Key(config, changed_settings(args), input_hashes(config, data), data_env(data, tests))
    with open_run(args, SOLVER, key, [own.script]) as run:
        if not run.is_finished:
            finish(run, score(predictions(run, data, concat(trains), concat(tests)), tests, data))
    return show(run)


if __name__ == "__main__":
    run_command(main)
