"""Shortcut learning: Table 2 and Figure 3.

    python exp_shortcut.py --method imlg --dataset celeba

A dataset with groups (celeba, or a CSV with a `group` column) is scored group by group. Skewed-CelebA trains on blond
women and non-blond men only. Any other dataset gets a tint for each class in training, and none in the test.
"""

import argparse
from typing import Any

import torch
from torch import Tensor

from common.batches import feed_for
from common.data import Dataset, Images, load, stratified
from common.errors import UserError, run_command
from common.evaluate import scores
from common.flags import make_parser, non_negative
from common.maps import examples, grad_cam, overlay
from common.methods import Learner
from common.model import Classifier
from common.plots import sheet
from common.recipes import resolve, run_config
from common.runs import Run, run_once, show
from common.splits import at_most, held_out
from common.train import fit_supervised


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--tint", type=non_negative, help="what a tint's channels sum to (default: 1/3; digits: 0.1)")
    parser.add_argument(
        "--test-part",
        choices=["all", "tune", "rest"],
        default="all",
        help="score on a fixed fifth of each test group, for tuning where training lacks a group, or on the rest",
    )
    return parser.parse_args(argv)


# Table 6 and section A.3, then what `small` changes. ImLG's 1e-4 is too low for so short a run.
GROUPED = (
    {"image_size": 96, "augment": "none", "rates": {"baseline": 0.1, "exlg": 0.03, "imlg": 1e-4}, "lambda_align": 15.0},
    {"epochs": 15, "limit": 2500, "rates": {"baseline": 0.03, "exlg": 0.03, "imlg": 1e-3}},
)
TINTED = (
    {"image_size": 32, "rates": {"baseline": 0.1, "exlg": 0.1, "imlg": 0.003}, "lambda_align": 15.0},
    {"epochs": 4, "batch_size": 64},
)

# Red, green and blue weights of CIFAR-10's classes.
TINTS = [(2, 1, 0), (1, 2, 0), (1, 1, 0), (0, 2, 1), (0, 1, 2), (0, 1, 1), (1, 0, 2), (2, 0, 1), (1, 0, 1), (1, 1, 1)]


def class_tints(classes: int, strength: float) -> Tensor:
    """A colour for each class, whose channels sum to `strength`. Classes past the tenth get fixed random ones."""
    extra = torch.rand(max(0, classes - len(TINTS)), 3, generator=torch.Generator().manual_seed(0))
    weights = torch.cat([torch.tensor(TINTS[:classes]), extra])
    return weights / weights.sum(1, keepdim=True) * strength


def tint(images: Tensor, colours: Tensor) -> Tensor:
    return (images + colours[:, :, None, None]).clamp(0, 1)


def part_of(test: Images, part: str) -> Images:
    if part == "all":
        return test
    fifth = stratified(test.labels if test.groups is None else test.groups, 0.2, 0)
    return test.take(fifth if part == "tune" else ~fifth)


def draw_grad_cam(run: Run, model: Classifier, data: Dataset, test: Images) -> None:
    images, chosen = examples(model, test, run.args.seed)
    maps, predicted = grad_cam(model, images)
    names, truth = (data.classes, chosen.labels) if chosen.groups is None else (data.groups, chosen.groups)
    captions = [f"{names[true]}\npredicted {data.classes[label]}" for true, label in zip(truth, predicted)]
    rows = {"image": images.cpu(), run.args.method: overlay(images, maps)}
    sheet(run.folder / "gradcam.png", rows, captions, f"Grad-CAM: {run.args.method} on {data.name}")


def main(argv: list[str] | None = None) -> Run:
    flags = parse(argv)
    data = load(flags.dataset, flags.data, flags.skip_unreadable)
    tinted = not data.groups
    args = resolve(flags, *(TINTED if tinted else GROUPED))
    if args.tint is None:
        args.tint = 0.1 if args.dataset == "digits" else 1 / 3  # on a black ground, the full tint is all a model learns
    if tinted and args.freeze:
        raise UserError("--freeze computes features once, before any tint: use --pretrained, or a dataset with groups")
    train, test = held_out(args, data.train, data.test)
    train, test = at_most(train, args.limit), at_most(part_of(test, args.test_part), args.limit)

    def work(run: Run) -> dict[str, Any]:
        run.env["data_source"] = data.source
        learner = Learner(args, data).to(run.device)
        model, colours = learner.model, class_tints(len(data.classes), args.tint).to(run.device)
        feed = feed_for(model, train, run.precision)
        fit_supervised(run, learner, feed, lambda images, labels: tint(images, colours[labels]) if tinted else images)
        draw_grad_cam(run, model, data, test)
        return scores(model, feed_for(model, test), data.groups)

    config: dict[str, Any] = run_config(args, data, [train], [test]) | {"tinted": tinted, "test_part": args.test_part}
    if tinted:
        config["tint"] = args.tint
        config["changed"] += ["tint"] * (flags.tint is not None)
    run = run_once(args, "shortcut", config, work, tinted and "tinted")
    show(run)
    return run


if __name__ == "__main__":
    run_command(main)
