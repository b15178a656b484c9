"""Training speed in images a second: each method's loop, a conventional loop, and the bare backbone as the floor.

    python benchmarks/bench_train.py [--device cuda] [--compile]

A CPU runs the `small` recipe and a GPU the `paper` one, both for CIFAR-10, on random images. Contenders take turns,
an epoch each. The project's epochs are those of `fit`, with augmentation, logging and the checkpoint. A shared CPU's
speed drifts by more than the loop costs, so there each step is paired with a step of the floor.
"""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.batches import Feed
from common.distributed import choose_device
from common.flags import make_parser

from common import iid, reference
from common.data import Dataset
from common.data.images import from_pixels
from common.errors import UserError, note, run_command
from common.files import write_json
from common.lms import resolve_lm
from common.methods import METHODS, Learner, sentences
from common.recipes import resolve
from common.runs import ROOT, Run, environment
from common.train import fit_supervised, make_optimizer, training_precision

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
Work = Callable[[], object]
Epoch = Callable[[Work], None]  # calls its argument before each step


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--compile", action="store_true", help="for the project's loop; the floor stays eager")
    parser.add_argument("--quick", action="store_true", help="fewer rounds, methods and images, and no scaling test")
    parser.add_argument("--out", type=Path, default=ROOT / "results/benchmarks")
    return parser.parse_args()


def random_dataset(count: int) -> Dataset:
    rng = np.random.default_rng(0)
    images = from_pixels(rng.integers(256, size=(count, 3, 32, 32), dtype=np.uint8), rng.integers(10, size=count))
    return Dataset(CLASSES, images, images, "random", name="cifar10")


def settings(device: torch.device, *flags: str) -> argparse.Namespace:
    preset = "paper" if device.type == "cuda" else "small"
    argv = ["--dataset", "cifar10", "--preset", preset, "--epochs", "1", "--lr", "0.001", *flags]
    return resolve(make_parser(None).parse_args(argv), iid.CIFAR, iid.SMALL)


def project(args: argparse.Namespace, data: Dataset, device: torch.device, folder: Path) -> Epoch:
    learner, feed = Learner(args, data).to(device), Feed(data.train, 32, device)

    def epoch(before_step: Work) -> None:
        def unaltered(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            before_step()
            return images

        run = Run(args, folder, device, torch.Generator())
        with contextlib.redirect_stderr(io.StringIO()):
            fit_supervised(run, learner, feed, unaltered)
        run.checkpoint.unlink()

    return epoch


def floor(args: argparse.Namespace, data: Dataset, device: torch.device) -> Work:
    """Forward, backward and the update on one fixed batch, at the project's precision and memory format."""
    learner = Learner(args, data).to(device)
    optimizer, dtype = make_optimizer(args, learner), training_precision(device)
    images = torch.rand(args.batch_size, 3, 32, 32, device=device).contiguous(memory_format=torch.channels_last)
    labels = data.train.labels[: args.batch_size].to(device)

    def step() -> None:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(learner.model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class PerImage(torch.utils.data.Dataset):
    def __init__(self, data: Dataset) -> None:
        self.pixels, self.labels = data.train.items.transpose(0, 2, 3, 1).copy(), data.train.labels.tolist()
        steps = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()
        self.transform = transforms.Compose([*steps, transforms.Normalize([0.5] * 3, [0.25] * 3)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def conventional(args: argparse.Namespace, data: Dataset, device: torch.device) -> Epoch:
    """ExLG with a DataLoader, PIL transforms, float32, and the language model run on every batch's sentences."""
    from sentence_transformers import SentenceTransformer

    lm, texts = SentenceTransformer(resolve_lm(args.lm), device=str(device)), sentences(args, data)
    model: Any = Learner(args, data).model.to(device, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=5e-4)
    workers = min(8, torch.get_num_threads())
    loader = torch.utils.data.DataLoader(PerImage(data), args.batch_size, shuffle=True, num_workers=workers)

    def epoch(before_step: Work) -> None:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):  # PyTorch's default
            for images, labels in loader:
                before_step()
                text = lm.encode([texts[label][0] for label in labels], batch_size=len(labels), convert_to_tensor=True)
                features = model.backbone.net(images.to(device)).mean((2, 3))
                alignment = reference.alignment_loss(
                    features, torch.arange(len(text), device=device), text.clone(), "gram"
                )
                loss = F.cross_entropy(model.head(features), labels.to(device)) + args.lambda_align * alignment
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                loss.item()

    return epoch


def timed(work: Work, device: torch.device) -> float:
    started = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def beside_floor(epoch: Epoch, floor_step: Work, steps: int, device: torch.device) -> tuple[float, float]:
    """The seconds of an epoch, and of as many steps of the floor."""
    if device.type == "cuda":  # timing single steps would drain the GPU's queue
        return timed(partial(epoch, lambda: None), device), timed(lambda: [floor_step() for _ in range(steps)], device)
    spent: list[float] = []
    both = timed(partial(epoch, lambda: spent.append(timed(floor_step, device))), device)
    return both - sum(spent), sum(spent)


def interleaved(measures: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list]:
    """Each measure's result in each round, after one round of warm-up."""
    results: dict[str, list] = {name: [] for name in measures}
    for turn in range(rounds + 1):
        note(f"round {turn} of {rounds}")
        for name, measure in measures.items():
            results[name].append(measure())
    return {name: values[1:] for name, values in results.items()}


def python(*arguments: str) -> Work:
    return partial(subprocess.run, [sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def speed_lines(seconds: dict[str, list[tuple[float, float]]], count: int) -> list[str]:
    shares = {name: [of_floor / own for own, of_floor in pairs] for name, pairs in seconds.items()}
    lines = ["| Loop | Images a second | Of the floor's speed: median (range) |", "|---|---|---|"]
    for name, share in shares.items():
        speed = count / median(own for own, _ in seconds[name])
        lines.append(f"| {name} | {speed:,.0f} | {median(share):.1%} ({min(share):.1%} to {max(share):.1%}) |")
    lines.append("")
    if {"exlg", "conventional exlg"} <= shares.keys():
        ratio = median(shares["exlg"]) / median(shares["conventional exlg"])
        lines.append(f"- `exlg` is {ratio:.2f} times as fast as the conventional loop.")
    return lines


def main() -> None:
    options = parse()
    device = choose_device(options.device)
    count = 1280 if device.type == "cpu" else 12_800 if options.quick else 49_920
    rounds = 2 if options.quick else 5
    data, extra = random_dataset(count), ["--compile"] * options.compile
    methods = ["baseline", "exlg"] if options.quick else [name for name in METHODS if "bridge" not in METHODS[name]]
    with tempfile.TemporaryDirectory() as scratch:
        folder, epochs = Path(scratch), {}
        for method in methods:
            try:
                epochs[method] = project(settings(device, "--method", method, *extra), data, device, folder)
            except UserError as error:
                note(f"{method} is left out: {error}")
        try:
            epochs["conventional exlg"] = conventional(settings(device), data, device)
        except OSError as error:
            note(f"the conventional loop is left out, because it needs the language model itself: {error}")
        rest = floor(settings(device), data, device), count // settings(device).batch_size, device
        seconds = interleaved({name: partial(beside_floor, epoch, *rest) for name, epoch in epochs.items()}, rounds)
        lines = speed_lines(seconds, count)

        if not options.quick:
            tenth = replace(data, train=data.train.take(torch.arange(count // 10)))
            others: dict[str, Work] = {
                "tenth": partial(project(settings(device, *extra), tenth, device, folder), lambda: None),
                "whole": partial(epochs["baseline"], lambda: None),
                "--help": python(str(ROOT / "exp_iid.py"), "--help"),
                "import": python("-c", "import torch, torchvision"),
            }
            seconds |= interleaved({name: partial(timed, work, device) for name, work in others.items()}, 3)
            tenth_s, whole_s, help_s, import_s = (median(seconds[name]) for name in others)
            lines.append(f"- Ten times the images take {whole_s / tenth_s:.1f} times as long.")
            lines.append(f"- `--help` takes {help_s:.1f} s, and importing torch and torchvision {import_s:.1f} s.")

    env, args = environment(device), settings(device)
    command = " ".join(["python benchmarks/bench_train.py", *extra, *["--quick"] * options.quick])
    lines.append(
        f"- `{command}` on {env['hardware']}, {env['threads']} threads, "
        f"torch {env['torch']}: {args.backbone}, batch {args.batch_size}, {rounds} rounds of {count:,} images."
    )
    name = f"train-{device.type}" + "-compiled" * options.compile
    write_json(options.out / f"{name}.json", {"format": 1, "env": env, "images": count, "seconds": seconds})
    (options.out / f"{name}.md").write_text("\n".join(lines) + "\n")
    print(*lines, sep="\n")


if __name__ == "__main__":
    run_command(main)
