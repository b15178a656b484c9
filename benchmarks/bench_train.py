"""Training speed in images a second: each method's loop, a conventional loop, and the bare backbone as the floor.

    python benchmarks/bench_train.py [--device cuda] [--full-width] [--precision float32] [--cuda-graph] [--compile]

A GPU runs the `paper` recipe, as does a CPU with --full-width. Otherwise a CPU runs the `small` one. Both are
CIFAR-10's, on random images. The project's epochs are those of exp_iid.py's loop after its first, with augmentation,
logging and checkpoints. A shared CPU's speed drifts by more than the loop costs, so there each step is paired with a
step of the floor. The record is saved after each loop.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import exp_iid
from common.data import Dataset
from common.data.augment import augment
from common.data.images import from_pixels
from common.flags.parser import flag_name
from common.hub.names import resolve_lm
from common.losses.reference import alignment_loss
from common.methods.base import sentences
from common.runs import Run
from common.runs.environment import ROOT, environment
from common.settings import Settings, replaced
from common.system.cli import Parser
from common.system.devices import PRECISIONS, autocast, choose_device, choose_precision, precision_name
from common.system.errors import note, run_command
from common.system.files import write_json
from common.train import Learner
from common.train.optimizer import make_optimizer

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
Work = Callable[[], object]
Loop = Callable[[Work], None]  # trains, and calls its argument before each step


def parse() -> argparse.Namespace:
    parser = Parser(__doc__)
    parser.add_argument("--device")
    parser.add_argument("--full-width", action="store_true", help="the paper's ResNet-18 and batch on a CPU too")
    parser.add_argument("--precision", choices=PRECISIONS, default="auto", help="of the project's loop and the floor")
    parser.add_argument("--cuda-graph", action="store_true", help="for the project's loop; the floor stays eager")
    parser.add_argument("--compile", action="store_true", help="for the project's loop; the floor stays eager")
    parser.add_argument("--quick", action="store_true", help="fewer epochs, methods and images")
    parser.add_argument("--out", type=Path, default=ROOT / "results/benchmarks")
    return parser.parse_args()


def project(args: Settings, data: Dataset, device: torch.device, before_step: Work) -> None:
    """exp_iid.py's own loop. Augmentation is the first thing in its step."""

    def timed_augment(*arguments: Any) -> torch.Tensor:
        before_step()
        return augment(*arguments)

    learner = Learner(args, data).to(device)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(io.StringIO()),
        mock.patch.object(exp_iid, "augment", timed_augment),
    ):
        exp_iid.learn(Run(args, Path(folder), device, torch.Generator()), learner, data.train, data.test)


def floor(args: Settings, data: Dataset, device: torch.device) -> Work:
    """Forward, backward and the update on one fixed batch, at the project's precision and memory format."""
    learner = Learner(args, data).to(device)
    optimizer = make_optimizer(replaced(args, compile=False, cuda_graph=False), learner)
    precision = choose_precision(args.precision, device)
    images = torch.rand(args.batch_size, 3, 32, 32, device=device).contiguous(memory_format=torch.channels_last)
    labels = data.train.labels[: args.batch_size].to(device)

    def step() -> None:
        with autocast(device, precision):
            loss = F.cross_entropy(learner.model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class PerImage(torch.utils.data.Dataset):
    def __init__(self, data: Dataset) -> None:
        self.pixels = data.train.items.transpose(0, 2, 3, 1).copy()
        self.labels = data.train.labels.tolist()
        steps = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()
        self.transform = transforms.Compose([*steps, transforms.Normalize([0.5] * 3, [0.25] * 3)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def conventional(args: Any, data: Dataset, device: torch.device, before_step: Work) -> None:
    """ExLG with a DataLoader, PIL transforms, float32, and the language model run on every batch's sentences."""
    from sentence_transformers import SentenceTransformer

    lm = SentenceTransformer(resolve_lm(args.lm), device=str(device))
    texts = sentences(args, data)
    model: Any = Learner(args, data).model.to(device, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=5e-4)
    workers = min(8, torch.get_num_threads())
    # The workers are kept: after a fork each page of memory faults once, which would swamp an epoch this short.
    loader = torch.utils.data.DataLoader(
        PerImage(data), args.batch_size, shuffle=True, num_workers=workers, persistent_workers=True
    )
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):  # PyTorch's default
        for images, labels in (batch for _ in range(args.epochs) for batch in loader):
            before_step()
            text = lm.encode([texts[label][0] for label in labels], batch_size=len(labels), convert_to_tensor=True)
            features = model.backbone.net(images.to(device)).mean((2, 3))
            alignment = alignment_loss(features, torch.arange(len(text), device=device), text.clone(), "gram")
            loss = F.cross_entropy(model.head(features), labels.to(device)) + args.lambda_align * alignment
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()


class Enough(Exception):
    """Ends a loop whose epochs have been timed."""


def beside_floor(loop: Loop, floor_step: Work, steps: int, epochs: int, device: torch.device) -> list[list[float]]:
    """For each epoch after the first: its seconds, and those of as many steps of the floor."""
    every = steps if device.type == "cuda" else 1  # timing single steps would drain a GPU's queue
    seconds: list[list[float]] = []
    taken = 0
    resumed = 0.0

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def before_step() -> None:
        nonlocal taken, resumed
        if taken % every == 0:
            paused = now()
            if seconds:
                seconds[-1][0] += paused - resumed
            if taken == (1 + epochs) * steps:
                raise Enough
            if taken % steps == 0:
                seconds.append([0, 0])
            for _ in range(every):
                floor_step()
            resumed = now()
            seconds[-1][1] += resumed - paused
        taken += 1

    with contextlib.suppress(Enough):
        loop(before_step)
    return seconds[1:]


def speed_lines(seconds: dict[str, list[list[float]]], count: int) -> list[str]:
    shares = {name: [of_floor / own for own, of_floor in pairs] for name, pairs in seconds.items()}
    lines = ["| Loop | Images a second | Of the floor's speed: median (range) |", "|---|---|---|"]
    for name, share in shares.items():
        speed = count / median(own for own, _ in seconds[name])
        lines.append(f"| {name} | {speed:,.0f} | {median(share):.1%} ({min(share):.1%} to {max(share):.1%}) |")
    lines.append("")
    if "conventional exlg" in shares:
        ratio = median(shares["exlg"]) / median(shares["conventional exlg"])
        lines.append(f"- `exlg` is {ratio:.2f} times as fast as the conventional loop.")
    return lines


def main() -> None:
    options = parse()
    device = choose_device(options.device)
    rng = np.random.default_rng(0)
    count = 640 if device.type == "cpu" else 12_800 if options.quick else 49_920
    images = from_pixels(rng.integers(256, size=(count, 3, 32, 32), dtype=np.uint8), rng.integers(10, size=count))
    data = Dataset(CLASSES, images, images, "random", name="cifar10")
    epochs = 2 if options.quick else 5
    switches = [flag_name(name) for name in ("full_width", "cuda_graph", "compile", "quick") if getattr(options, name)]
    if options.precision != "auto":
        switches.append(f"--precision {options.precision}")
    preset = "paper" if device.type == "cuda" or options.full_width else "small"

    def settings(method: str) -> Settings:
        flags = exp_iid.parse(["--method", method, "--dataset", "cifar10", "--lr", "0.001"])
        flags = replaced(flags, preset=preset, epochs=epochs + 2)
        flags = replaced(flags, device=options.device, precision=options.precision)
        flags = replaced(flags, cuda_graph=options.cuda_graph, compile=options.compile)
        return exp_iid.settings_for(replaced(flags, concept_lm="minilm"), data, exp_iid.Classification)

    methods = ["baseline", "exlg"] if options.quick else ["baseline", "exlg", "imlg", "borlan", "exlg+borlan"]
    args = settings("baseline")
    precision = precision_name(choose_precision(options.precision, device))
    loops = {method: partial(project, settings(method), data, device) for method in methods}
    variant = "-compiled" if options.compile else "-graph" if options.cuda_graph else ""
    if not variant:
        loops["conventional exlg"] = partial(conventional, args, data, device)
    env = environment(device) | {"precision": precision}
    floor_step = floor(args, data, device)
    seconds = {}
    width = f"-full-width-{precision}" if options.full_width else ""
    stem = options.out / f"train-{device.type}{width}{variant}"
    about = (
        f"- `{' '.join(['python benchmarks/bench_train.py', *switches])}` on {env['hardware']}, {env['threads']} "
        f"threads, torch {env['torch']}, {precision}: {args.backbone}, batch {args.batch_size}, {epochs} epochs of "
        f"{count:,} images."
    )
    for name, loop in loops.items():
        note(f"timing {name}")
        try:
            seconds[name] = beside_floor(loop, floor_step, count // args.batch_size, epochs, device)
        except OSError as error:  # offline, the conventional loop may lack its language model
            note(f"{name} is left out: {error}")
        write_json(stem.with_suffix(".json"), {"format": 1, "env": env, "images": count, "seconds": seconds})
        stem.with_suffix(".md").write_text("\n".join([*speed_lines(seconds, count), about, ""]))
    print(stem.with_suffix(".md").read_text(), end="")


if __name__ == "__main__":
    run_command(main)
