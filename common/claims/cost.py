"""What runs cost, as an estimate: from each script's own settings and the official datasets' sizes.

PyTorch counts the operations of a backbone's forward pass. A backward pass takes twice as many. The text losses, the
heads, the one pass of the language model and a short run's last pass for BatchNorm are left out, as they are small.

`python -m common.claims.cost` reads a list of commands on standard input, as `--list` prints it.
"""

import os
import re
import shlex
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ..data import Reading, read
from ..data.benchmarks import outline
from ..methods import REGISTRY
from ..model.backbones import build_backbone
from ..settings import Testing, narrowed
from ..system.errors import UserError, run_command
from .plan import Job
from .scripts import SOLVER, load_script, settings_of
from .sizes import ARCHIVE_OF, BLOCK_WIDTHS, GIGABYTES, SHIFTED_IMAGES, SIZES, Size

TFLOPS = 20  # sustained: an assumption for one recent GPU
Work = dict[str, float]  # the operations of each run that a command needs, under a name that equal runs share


class Passes(NamedTuple):
    """The operations for one image."""

    testing: float
    training: float


class Cost(NamedTuple):
    petaflops: float  # 10^15 operations
    gigabytes: float  # of datasets

    def hours(self, tflops: float = TFLOPS) -> float:
        return self.petaflops * 1000 / tflops / 3600


@torch.no_grad()
def forward_operations(network: nn.Module, image_size: int) -> float:
    """For one image. Attention takes its plain path, since the counter does not know a CPU's fused kernel."""
    with FlopCounterMode(display=False) as counter, nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        network.requires_grad_(False)(torch.zeros(1, 3, image_size, image_size))
    return counter.get_total_flops()


@cache
def backbone_pass(name: str, image_size: int) -> tuple[float, int, int]:
    """A forward pass's operations, and the number and width of its tokens."""
    backbone = build_backbone(name, image_size, pretrained=False).eval()
    return forward_operations(backbone, image_size), backbone.length, backbone.width


def passes(args: Any) -> Passes:
    forward, tokens, width = backbone_pass(args.backbone, args.image_size)
    if args.method != "imlg":
        return Passes(testing=forward, training=3 * forward)
    block_width = BLOCK_WIDTHS.get(args.lm, BLOCK_WIDTHS["minilm"])
    projections = 2 * tokens * 2 * width * block_width
    block = 2 * tokens * 12 * block_width**2  # frozen, so its backward pass takes no more than its forward pass
    return Passes(testing=forward + projections + block, training=3 * (forward + projections) + 2 * block)


@cache
def size_of(dataset: str, root: Path, skip_unreadable: bool, reading: Reading) -> tuple[Size, int]:
    """The dataset's size, and its number of domains."""
    if dataset in SIZES:
        return SIZES[dataset], len(outline(dataset).domains)
    data = read(dataset, root, skip_unreadable, reading)
    return Size(len(data.train), len(data.test), len(data.classes)), len(data.domains)


def limited(images: float, args: Any) -> float:
    return min(images, args.limit or images)


def classification(args: Any, size: Size) -> float:
    image = passes(args)
    train = limited(getattr(args, "fraction", 1) * size.train, args)
    tests = 2 if getattr(args, "tinted", False) else 1
    return args.epochs * train * image.training + tests * limited(size.test, args) * image.testing


def test_alone(args: Any, size: Size) -> float:
    """The operations of exp_ood.py, exp_pgd.py or exp_texture.py, without training the model."""
    forward = passes(args).testing
    images = limited(size.test, args)
    if hasattr(args, "outliers"):
        return (images + limited(SHIFTED_IMAGES, args)) * forward
    if hasattr(args, "restarts"):  # at most: an image that is already wrong is not attacked
        attacks = min(images, args.attack_images or images) * len(args.eps) * args.restarts
        return attacks * (2 * args.steps + 1) * forward
    texture = load_script("texture")
    encoder = forward_operations(nn.Sequential(*texture.vgg_layers(3, texture.ENCODER)), args.image_size)
    is_adain = args.stylizer == "adain" or (not args.stylizer and args.preset == "paper")
    stylizer = 3 * encoder if is_adain else 0  # it encodes the image and the style, and decodes
    return images * len(args.alphas) * (stylizer + forward)


def continual(args: Any, size: Size) -> float:
    batches_a_step = {"sgd": 1, "joint": 1, "er": 2, "derpp": 3}[args.strategy]
    image = passes(args)
    step = batches_a_step * image.training + args.second_pass * image.testing
    tests = 1 if args.strategy == "joint" else args.tasks or 5
    return args.epochs * limited(size.train, args) * step + tests * limited(size.test, args) * image.testing


def adaptation(args: Any, size: Size, domains: int, teacher: Any = None) -> float:
    image = passes(args)
    one_pass = limited(size.train / domains if args.source else size.train, args)
    images = args.steps * args.batch_size if args.steps else args.epochs * one_pass
    operations = images * args.views * image.training
    has_unlabelled = (args.target or not args.source) and (args.pseudo_ce or REGISTRY[args.method].learns_unlabelled)
    if has_unlabelled and args.lambda_u:  # as many again, and a guess for each
        operations += images * (args.views * image.training + image.testing)
    if teacher:
        operations += images * args.views * passes(teacher).testing
    tested = size.test * (1 - 1 / domains) if args.source else size.test
    return operations + args.evaluations * limited(tested, args) * (10 if args.ten_crop else 1) * image.testing


def work_of(job: Job) -> Work:
    """A frozen backbone's features, a teacher, and the model under a test are shared with other commands."""
    args: Any = settings_of(job.script, *job.flags)
    size, domains = size_of(args.dataset, args.data, args.skip_unreadable, Reading.of(args))
    if args.keep_classes:
        share = args.keep_classes / size.classes
        size = Size(round(share * size.train), round(share * size.test), args.keep_classes)
    own = repr((job.seed, args))
    if args.freeze or job.script == SOLVER:
        images = limited(size.train, args) + limited(size.test, args)
        return {repr((args.dataset, args.backbone, args.image_size)): images * passes(args).testing}
    if hasattr(args, "strategy"):
        return {own: continual(args, size)}
    if hasattr(args, "views"):
        runs = domains if "all" in job.flags else 1  # --source all
        if not args.teacher:
            return {own: runs * adaptation(args, size, domains)}
        teacher = settings_of(job.script, *job.flags, "--method", "baseline", "--backbone", args.teacher)
        of_teacher = {repr((job.seed, teacher)): runs * adaptation(teacher, size, domains)}
        return of_teacher | {own: runs * adaptation(args, size, domains, teacher)}
    if isinstance(args, Testing):
        training = narrowed(args, load_script("iid").Classification)
        return {repr((job.seed, training)): classification(args, size), own: test_alone(args, size)}
    return {own: classification(args, size)}


def cost_of(jobs: list[Job]) -> Cost:
    work: Work = {}
    archives = set()
    for job in jobs:
        work |= work_of(job)
        dataset = settings_of(job.script, *job.flags).dataset
        archives.add(ARCHIVE_OF.get(dataset, dataset))
        if job.script == "ood":
            archives.add("imagenet-r, -a and -o")
    return Cost(sum(work.values()) / 1e15, sum(GIGABYTES.get(name, 0) for name in archives))


def two_digits(number: float) -> str:
    """Rounded to two significant digits."""
    return f"{float(f'{number:.2g}'):,.10g}"


def estimate(jobs: list[Job]) -> str:
    rate = os.environ.get("TFLOPS") or str(TFLOPS)
    if not re.fullmatch(r"\d*\.?\d+", rate) or not float(rate):
        raise UserError(f"TFLOPS={rate} must be a number above 0, such as {TFLOPS}")
    cost = cost_of(jobs)
    hours = cost.hours(float(rate))
    return (
        f"an estimate for these {len(jobs):,} commands: {two_digits(cost.petaflops)} PFLOP, "
        f"{two_digits(cost.gigabytes)} GB of datasets, and {two_digits(hours)} hours at {rate} TFLOP/s"
    )


def jobs_in(lines: list[str]) -> list[Job]:
    """A command that trains nothing, such as a figure of text, is passed over."""
    jobs = []
    for _, script, *flags in map(shlex.split, filter(str.strip, lines)):
        if found := re.fullmatch(r"exp_(\w+)\.py", Path(script).name):
            jobs.append(Job(found[1], flags, seed=0))  # the flags hold the seed
    return jobs


if __name__ == "__main__":
    run_command(lambda: print(estimate(jobs_in(sys.stdin.read().splitlines()))))
