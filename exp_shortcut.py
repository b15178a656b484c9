"""Shortcut learning: Table 2 and Figure 3.

    python exp_shortcut.py --method imlg --dataset celeba

A dataset with groups (celeba, or a CSV with a `group` column) is scored group by group. Skewed-CelebA trains on blond
women and non-blond men only. Any other dataset gets a tint for each class in training, and none in the test.
"""

from pathlib import Path

import torch
from torch import Tensor

from common.data import Dataset, Images, Reading, load
from common.data.splits import at_most, held_out, part_of
from common.errors import UserError, run_command
from common.evaluate import scores
from common.evaluate.maps import examples, grad_cam, overlay
from common.model import Classifier
from common.plots import sheet
from common.recipes import flag_parser, resolve
from common.records import Metrics
from common.runs import Run, show
from common.settings import Settings, flag, non_negative
from common.train import Learner, feed_for, fit_supervised, train_once


class Shortcut(Settings):
    """the shortcut"""

    tint: float = flag(type=non_negative, help="what a tint's channels sum to (default: 1/3; digits: 0.1)")
    test_part: str = flag(choices=["all", "tune", "rest"], default="all", help="tune is a fixed fifth of each group")


parse = flag_parser(__doc__, Shortcut).parse_args

# Table 6 and section A.3, then what `small` changes. ImLG's 1e-4 is too low for so short a run.
TINTED = {"image_size": 32, "rates": {"baseline": 0.1, "exlg": 0.1, "imlg": 0.003}, "lambda_align": 15.0, "tint": 1 / 3}
GROUPED = TINTED | {"image_size": 96, "augment": "none", "rates": {"baseline": 0.1, "exlg": 0.03, "imlg": 1e-4}}
SMALL_TINTED = {"epochs": 4, "batch_size": 64}
SMALL_GROUPED = {"epochs": 15, "limit": 2500, "rates": {"baseline": 0.03, "exlg": 0.03, "imlg": 1e-3}}
DIGITS = {"tint": 0.1}  # on a black ground, the full tint is all that a model learns

# Red, green and blue weights of CIFAR-10's classes.
TINTS = [(2, 1, 0), (1, 2, 0), (1, 1, 0), (0, 2, 1), (0, 1, 2), (0, 1, 1), (1, 0, 2), (2, 0, 1), (1, 0, 1), (1, 1, 1)]


def class_tints(classes: int, strength: float) -> Tensor:
    """A colour for each class, whose channels sum to `strength`. Classes past the tenth get fixed random ones."""
    extra = torch.rand(max(0, classes - len(TINTS)), 3, generator=torch.Generator().manual_seed(0))
    weights = torch.cat([torch.tensor(TINTS[:classes]), extra])
    return weights / weights.sum(1, keepdim=True) * strength


def tint(images: Tensor, colours: Tensor) -> Tensor:
    return (images + colours[:, :, None, None]).clamp(0, 1)


def draw_grad_cam(path: Path, run: Run, model: Classifier, data: Dataset, test: Images) -> None:
    images, chosen = examples(model, test, run.args.seed)
    maps, predicted = grad_cam(model, images)
    names, truth = (data.classes, chosen.labels) if chosen.groups is None else (data.groups, chosen.groups)
    captions = [f"{names[true]}\npredicted {data.classes[label]}" for true, label in zip(truth, predicted)]
    rows = {"image": images.cpu(), run.args.method: overlay(images, maps)}
    sheet(path, rows, captions, f"Grad-CAM: {run.args.method} on {data.name}")


def main(argv: list[str] | None = None) -> Run:
    flags = parse(argv)
    data = load(flags.dataset, flags.data, flags.skip_unreadable, Reading.of(flags))
    tinted = not data.groups
    paper, small = (TINTED, SMALL_TINTED) if tinted else (GROUPED, SMALL_GROUPED)
    args = resolve(flags, paper | (DIGITS if flags.dataset == "digits" else {}), small, Shortcut)
    if tinted and args.freeze:
        raise UserError("--freeze computes features once, before any tint: use --pretrained, or a dataset with groups")
    train, test = held_out(args, data.train, data.test)
    train, test = at_most(train, args.limit), at_most(part_of(test, args.test_part), args.limit)

    def work(run: Run, learner: Learner) -> Metrics:
        model, colours = learner.model, class_tints(len(data.classes), args.tint).to(run.device)
        feed = feed_for(model, train, run.precision)
        fit_supervised(run, learner, feed, lambda images, labels: tint(images, colours[labels]) if tinted else images)
        run.figures["gradcam.png"] = lambda path: draw_grad_cam(path, run, model, data, test)
        return scores(model, feed_for(model, test), data.groups)

    protocol = {"tinted": tinted, "test_part": args.test_part} | ({"tint": args.tint} if tinted else {})
    return show(train_once(args, "shortcut", data, ([train], [test]), protocol, work, tinted and "tinted"))


if __name__ == "__main__":
    run_command(main)
