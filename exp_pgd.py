"""Adversarial robustness: Figure 5.

    python exp_pgd.py --method imlg --dataset cifar10

Attacks the model of exp_iid.py, which has the recipe, with L-infinity PGD in pixel space, in float32.
Masked gradients look like robustness. If --restarts, more --steps or --transfer bring the accuracy down further, the
plain attack was too weak.
"""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from tqdm import tqdm

import exp_iid
from common.data import Images
from common.data.augment import eval_views
from common.data.splits import at_most
from common.flags.parser import as_baseline, experiment_parser
from common.model import Classifier, load_model
from common.records import Metrics
from common.report.plots import curves, printed
from common.runs import Run, Tested, finish, load_tested, open_testing_run, show, weights_hash
from common.scoring import batch_size, percent
from common.settings import Testing, count, flag, non_negative, positive, positive_int, replaced, unkeyed
from common.system.errors import run_command
from common.train import Feed
from common.train.progress import warn_of_hours


class Attack(Testing, exp_iid.Classification):
    """the attack"""

    eps: list[float] = flag(type=non_negative, nargs="+", default=[0.25, 0.5, 1.0, 2.0, 4.0, 8.0], help="in 255ths")
    steps: int = flag(type=positive_int, default=10, help="default: 10")
    step_size: float | None = flag(type=positive, help="on pixels in [0,1] (default: 2.5 eps / steps)")
    restarts: int = flag(type=positive_int, default=1, help="random starts; an image must survive all")
    transfer: bool = unkeyed(action="store_true", help="also attack with the baseline's adversarial images")
    attack_images: int | None = unkeyed(type=count, metavar="N", help="0 means all (default; small: 500)")


parse = experiment_parser(__doc__, Attack).parse_args

SMALL_ATTACK_IMAGES = 500


def pgd(
    model: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int, step_size: float, generator: Generator
) -> Tensor:
    """Climb the cross-entropy by signed steps from a random start, within `eps` of `images` and within [0,1]."""
    low = (images - eps).clamp(min=0)
    high = (images + eps).clamp(max=1)
    noise = images.new_empty(images.shape).uniform_(-eps, eps, generator=generator)
    attacked = (images + noise).clamp(low, high)
    for _ in range(steps):
        attacked.requires_grad_()
        loss = F.cross_entropy(model(attacked), labels, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, attacked)
        attacked = (attacked.detach() + step_size * gradient.sign()).clamp(low, high)
    return attacked


def robust_accuracy(run: Run[Attack], model: Classifier, source: Classifier, feed: Feed, eps: float) -> float:
    """The share of images that `model` gets right, both clean and after every attack on `source`."""
    args = run.args
    generator = run.device_generator.manual_seed(args.seed)  # a strength's result does not depend on the others
    restarts = args.restarts if eps else 0
    step_size = args.step_size or 2.5 * eps / 255 / args.steps  # crosses the ball from any start (Madry et al., 2018)
    at_once = min(batch_size(model), batch_size(source, backward=eps > 0))
    hits = []
    for batch, labels in feed.in_order(at_once):
        images = eval_views(batch, model.image_size)[0]
        right = model(images).argmax(1) == labels
        for _ in range(restarts):
            rows = right.nonzero()[:, 0]  # only these are still worth attacking
            if len(rows):
                attacked = pgd(source, images[rows], labels[rows], eps / 255, args.steps, step_size, generator)
                right[rows] = model(attacked).argmax(1) == labels[rows]
        hits.append(right)
    return percent(torch.cat(hits))


def attack(run: Run[Attack], model: Classifier, test: Images, baseline: Path | None) -> Metrics:
    """Accuracy at each strength: `robust` under attacks on the model itself, and `transfer` on the `baseline`."""
    args = run.args
    feed = Feed(model.as_input(test), model.spec["stored_size"], run.device)
    sources = {"robust": model}
    if baseline:
        sources["transfer"] = load_model(baseline, run.device).requires_grad_(False)
    attacks = len(test) * len(sources) * len(args.eps) * args.restarts
    warn_of_hours(model, 2 * args.steps * attacks, other="fewer --attack-images")

    metrics: Metrics = {"accuracy": robust_accuracy(run, model, model, feed, eps=0)}
    for name, source in sources.items():
        strengths = tqdm(args.eps, name, leave=False, disable=None)
        metrics[name] = {f"{eps:g}": robust_accuracy(run, model, source, feed, eps) for eps in strengths}
    return metrics


def draw_curves(path: Path, metrics: Metrics, method: str, title: str) -> None:
    clean = {"0": metrics["accuracy"]}
    lines = {f"{method}, white box": clean | metrics["robust"]}
    if "transfer" in metrics:
        lines[f"{method}, transfer"] = clean | metrics["transfer"]
    curves(path, lines, "attack radius eps (in 255ths of the pixel range)", title)


def baseline_folder(flags: Namespace, tested: Tested) -> Path:
    """The model whose adversarial images --transfer uses. A baseline is attacked by the baseline of the next seed."""
    config = tested.record["config"]
    seed = config["seed"] + 1 if config["method"] == "baseline" else config["seed"]
    args, data = exp_iid.setup(as_baseline(replaced(flags, seed=seed), Attack), Attack)
    return exp_iid.model_folder(args, data)


def main(argv: list[str] | None = None) -> Run:
    flags = parse(argv)
    args, data = exp_iid.setup(flags, Attack)
    tested = load_tested(args.model or exp_iid.model_folder(args, data), args, data, trains_another=args.transfer)
    model = tested.model
    limit = args.attack_images
    if limit is None:
        limit = SMALL_ATTACK_IMAGES if args.preset == "small" else 0
    test = at_most(tested.test, limit)

    found: dict[str, Any] = {"test_images": len(test), "full_dataset": not limit}
    baseline = None
    if args.transfer and not args.prepare:
        baseline = baseline_folder(flags, tested)
        found["transfer_from"] = baseline.name
        found["transfer_hash"] = weights_hash(baseline)

    with open_testing_run(args, __file__, data, tested, found=found) as run:
        if not run.is_finished:
            metrics = attack(run, model.to(run.device), test, baseline)
            title = f"PGD-{args.steps} on {data.name}"
            method = printed(model.spec["method"])
            run.figures["robust.png"] = partial(draw_curves, metrics=metrics, method=method, title=title)
            finish(run, metrics)
    return show(run)


if __name__ == "__main__":
    run_command(main)
