"""Adversarial robustness: Figure 5.

    python exp_pgd.py --method imlg --dataset cifar10

Attacks the model of exp_iid.py with L-infinity PGD in pixel space, in float32. Gradients that are masked look like
robustness: if --restarts, more --steps or --transfer bring the accuracy down further, the plain attack was too weak.
"""

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from tqdm import tqdm

from common import iid
from common.augment import eval_views
from common.batches import Feed
from common.errors import run_command
from common.evaluate import batch_size, percent
from common.flags import count, make_parser, non_negative, positive, positive_int
from common.model import Classifier, load_model
from common.plots import curves
from common.recipes import replaced
from common.runs import Run, show, weights_hash
from common.splits import at_most


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__)
    iid.add_model_flags(parser)
    parser.add_argument("--eps", type=non_negative, nargs="+", default=[0.25, 0.5, 1, 2, 4, 8], help="in 255ths")
    parser.add_argument("--steps", type=positive_int, default=10, help="of the attack (default: 10)")
    parser.add_argument("--step-size", type=positive, default=0.003, help="on pixels in [0,1]")
    parser.add_argument("--restarts", type=positive_int, default=1, help="random starts; an image must survive all")
    parser.add_argument("--transfer", action="store_true", help="also attack with the baseline's adversarial images")
    parser.add_argument("--attack-images", type=count, metavar="N", help="0 means all (default; small: 500)")
    return parser.parse_args(argv)


def pgd(
    model: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int, step_size: float, generator: Generator
) -> Tensor:
    """Climb the cross-entropy by signed steps from a random start, within `eps` of `images` and within [0,1]."""
    low, high = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
    noise = torch.empty(images.shape).uniform_(-eps, eps, generator=generator).to(images.device)
    attacked = (images + noise).clamp(low, high)
    for _ in range(steps):
        attacked.requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(attacked), labels, reduction="sum"), attacked)
        attacked = (attacked.detach() + step_size * gradient.sign()).clamp(low, high)
    return attacked


def survivors(run: Run, model: Classifier, source: Classifier, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Which images `model` gets right, both clean and after every attack on `source`."""
    args = run.args
    right = model(images).argmax(1) == labels
    for _ in range(args.restarts if eps else 0):
        if not len(rows := right.nonzero()[:, 0]):
            break
        attacked = pgd(source, images[rows], labels[rows], eps / 255, args.steps, args.step_size, run.generator)
        right[rows] = model(attacked).argmax(1) == labels[rows]
    return right


def robust_accuracy(run: Run, model: Classifier, source: Classifier, feed: Feed, eps: float) -> float:
    run.generator.manual_seed(run.args.seed)  # a strength's result does not depend on the others
    batches = feed.in_order(batch_size(source, backward=True) if eps else batch_size(model))
    views = ((eval_views(batch, model.image_size)[0], labels) for batch, labels in batches)
    return percent(torch.cat([survivors(run, model, source, images, labels, eps) for images, labels in views]))


def main(argv: list[str] | None = None) -> Run:
    flags = parse(argv)
    args, data = iid.setup(flags)
    limit = args.attack_images if args.attack_images is not None else 500 if args.preset == "small" else 0
    test = at_most(data.test, limit)
    settings = {key: getattr(args, key) for key in ("steps", "step_size", "restarts")}
    settings |= {"eps": [float(eps) for eps in args.eps], "test_images": len(test), "full_dataset": not limit}
    if args.transfer:  # a baseline is attacked by the baseline of the next seed
        seed = flags.seed + (flags.method == "baseline")
        baseline = iid.reused(*iid.setup(replaced(flags, method="baseline", seed=seed)))
        settings |= {"transfer_from": baseline.name, "transfer_hash": weights_hash(baseline)}

    def work(run: Run, model: Classifier) -> dict[str, Any]:
        feed = Feed(test, model.spec["stored_size"], run.device)
        sources = {"robust": model}
        if args.transfer:
            sources["transfer"] = load_model(baseline, run.device).requires_grad_(False)
        results = {}
        for name, source in sources.items():
            strengths = tqdm(args.eps, name, leave=False, disable=None)
            results[name] = {f"{eps:g}": robust_accuracy(run, model, source, feed, eps) for eps in strengths}
        clean = robust_accuracy(run, model, model, feed, 0)
        lines = {label: {"0": clean, **points} for label, points in zip(["white box", "transfer"], results.values())}
        title = f"PGD-{args.steps}: {model.spec['method']} on {data.name}"
        curves(run.folder / "robust.png", lines, "eps (/255)", title)
        return {"accuracy": clean, **results}

    run = iid.evaluated(args, data, "pgd", settings, work)
    show(run)
    return run


if __name__ == "__main__":
    run_command(main)
