"""Adversarial robustness: Figure 5.

    python exp_pgd.py --method imlg --dataset cifar10

Attacks the model of exp_iid.py with L-infinity PGD in pixel space, in float32. Gradients that are masked look like
robustness: if --restarts, more --steps or --transfer bring the accuracy down further, the plain attack was too weak.
"""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from tqdm import tqdm

from common import iid
from common.data.augment import eval_views
from common.data.splits import at_most
from common.errors import run_command
from common.evaluate import batch_size, percent
from common.model import Classifier, load_model
from common.plots import curves
from common.recipes import flag_parser, replaced
from common.records import Metrics
from common.runs import Run, show, weights_hash
from common.settings import count, flag, non_negative, positive, positive_int
from common.train import Feed
from common.train.progress import warn_of_hours


class Attack(iid.Test):
    """the attack"""

    eps: list[float] = flag(type=non_negative, nargs="+", default=[0.25, 0.5, 1, 2, 4, 8], help="in 255ths")
    steps: int = flag(type=positive_int, default=10, help="default: 10")
    step_size: float = flag(type=positive, default=0.003, help="on pixels in [0,1]")
    restarts: int = flag(type=positive_int, default=1, help="random starts; an image must survive all")
    transfer: bool = flag(action="store_true", help="also attack with the baseline's adversarial images")
    attack_images: int | None = flag(type=count, metavar="N", help="0 means all (default; small: 500)")


parse = flag_parser(__doc__, Attack).parse_args


def pgd(
    model: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int, step_size: float, generator: Generator
) -> Tensor:
    """Climb the cross-entropy by signed steps from a random start, within `eps` of `images` and within [0,1]."""
    low, high = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
    noise = images.new_empty(images.shape).uniform_(-eps, eps, generator=generator)
    attacked = (images + noise).clamp(low, high)
    for _ in range(steps):
        attacked.requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(attacked), labels, reduction="sum"), attacked)
        attacked = (attacked.detach() + step_size * gradient.sign()).clamp(low, high)
    return attacked


def robust_accuracy(run: Run[Attack], model: Classifier, source: Classifier, feed: Feed, eps: float) -> float:
    """The share of images that `model` gets right, both clean and after every attack on `source`."""
    args, hits = run.args, []
    generator = run.device_generator.manual_seed(args.seed)  # a strength's result does not depend on the others
    for batch, labels in feed.in_order(min(batch_size(model), batch_size(source, backward=eps > 0))):
        images = eval_views(batch, model.image_size)[0]
        right = model(images).argmax(1) == labels
        for _ in range(args.restarts if eps else 0):
            if len(rows := right.nonzero()[:, 0]):
                attacked = pgd(source, images[rows], labels[rows], eps / 255, args.steps, args.step_size, generator)
                right[rows] = model(attacked).argmax(1) == labels[rows]
        hits.append(right)
    return percent(torch.cat(hits))


def main(argv: list[str] | None = None) -> Run:
    flags = parse(argv)
    args, data = iid.setup(flags, Attack)
    limit = args.attack_images if args.attack_images is not None else 500 if args.preset == "small" else 0
    test = at_most(data.test, limit)
    settings = {key: getattr(args, key) for key in ("steps", "step_size", "restarts")}
    settings |= {"eps": [float(eps) for eps in args.eps], "test_images": len(test), "full_dataset": not limit}
    if args.transfer and not args.prepare:  # a baseline is attacked by the baseline of the next seed
        seed = flags.seed + (flags.method == "baseline")
        baseline = iid.reused(*iid.setup(replaced(flags, method="baseline", seed=seed), Attack))
        settings |= {"transfer_from": baseline.name, "transfer_hash": weights_hash(baseline)}

    def work(run: Run, model: Classifier) -> Metrics:
        feed = Feed(test, model.spec["stored_size"], run.device)
        sources = {"robust": model}
        if args.transfer:
            sources["transfer"] = load_model(baseline, run.device).requires_grad_(False)
        results, attacks = {}, len(test) * len(sources) * len(args.eps) * args.restarts
        warn_of_hours(model, 2 * args.steps * attacks, other="fewer --attack-images")
        for name, source in sources.items():
            strengths = tqdm(args.eps, name, leave=False, disable=None)
            results[name] = {f"{eps:g}": robust_accuracy(run, model, source, feed, eps) for eps in strengths}
        clean = robust_accuracy(run, model, model, feed, 0)
        lines = {label: {"0": clean, **points} for label, points in zip(["white box", "transfer"], results.values())}
        title = f"PGD-{args.steps}: {model.spec['method']} on {data.name}"
        run.figures["robust.png"] = lambda path: curves(path, lines, "eps (/255)", title)
        return {"accuracy": clean, **results}

    return show(iid.evaluated(args, data, "pgd", settings, work))


if __name__ == "__main__":
    run_command(main)
