"""The flags that every experiment takes. One that is left unset gets its value from the script's recipe."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .augment import AUGMENTATIONS
from .data import NAMES
from .lms import LMS
from .methods import METHODS
from .precision import PRECISIONS


def number(kind: type, wanted: str, valid: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and valid(value)):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return parse


count = number(int, "a whole number, 0 or more", lambda value: value >= 0)
positive_int = number(int, "a whole number, 1 or more", lambda value: value >= 1)
two_or_more = number(int, "a whole number, 2 or more", lambda value: value >= 2)
positive = number(float, "a number above 0", lambda value: value > 0)
non_negative = number(float, "a number, 0 or more", lambda value: value >= 0)
unit = number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
share = number(float, "a fraction above 0 and at most 1, such as 0.1", lambda value: 0 < value <= 1)
part = number(float, "a fraction above 0 and below 1, such as 0.1", lambda value: 0 < value < 1)


def make_parser(doc: str | None, **options: Any) -> argparse.ArgumentParser:
    # No abbreviations: a flag added later would change what one means.
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options
    )
    add = parser.add_argument_group("run").add_argument
    add("--method", choices=METHODS, default="baseline", help="default: baseline")
    add("--preset", choices=["paper", "small"], help="the published recipe (default), or minutes on two cores")
    add("--seed", type=count, default=0)
    add("--out", type=Path, default=Path("runs"), metavar="DIR", help="holds a folder for each run (default: runs)")
    add("--overwrite", action="store_true", help="start again, even if this run is finished")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--precision", choices=PRECISIONS, default="auto", help="of training (default: 16 bits where they are native)")
    add("--loss-backend", choices=["auto", "fused", "torch"], default="auto", help="how the text losses are computed")
    add("--compile", action="store_true", help="train with torch.compile; on a GPU, each step is one CUDA graph")
    add("--tensorboard", action="store_true", help="also log to TensorBoard, in the run's folder")

    add = parser.add_argument_group("data").add_argument
    add("--dataset", default="digits", metavar="NAME_OR_FOLDER", help=f"{', '.join(NAMES)}, a folder or a CSV file")
    add("--data", type=Path, default=Path("data"), metavar="DIR", help="holds the named datasets (default: data)")
    add("--val-fraction", type=part, metavar="F", help="hold out this share of training data, and score on it alone")
    add("--limit", type=count, metavar="N", help="use at most N training and N test images; 0 means all")
    add("--skip-unreadable", action="store_true", help="leave out images that cannot be decoded")
    add("--image-size", type=number(int, "a size of 8 pixels or more", lambda value: value >= 8), metavar="PIXELS")
    add("--augment", choices=AUGMENTATIONS)

    add = parser.add_argument_group("training", "A flag that is left out takes the preset's value.").add_argument
    on_or_off = argparse.BooleanOptionalAction
    add("--backbone", help="resnet18, resnet50, resnet18-quarter, vit-tiny, vit-small or a timm name")
    add("--pretrained", action=on_or_off, help="start from the backbone's ImageNet weights")
    add("--freeze", action=on_or_off, default=False, help="compute pretrained features once, and train an adapter")
    add("--epochs", type=positive_int)
    add("--batch-size", type=two_or_more)
    add("--optimizer", choices=["sgd", "adamw"], help="adamw comes with ImLG's learning rate")
    add("--lr", type=positive)
    add("--weight-decay", type=non_negative)

    add = parser.add_argument_group("language").add_argument
    add("--lm", default="minilm", help=f"for ExLG, ImLG and bridge: a hub id, a folder, or one of {', '.join(LMS)}")
    add("--descriptions", default="detailed", help="for ExLG and bridge: detailed, simple, random, a JSON or CSV file")
    add("--alignment", choices=["gram", "cosine"], default="gram", help="the form of ExLG's loss")
    add("--lambda-align", type=non_negative, metavar="WEIGHT", help="of ExLG's loss")
    add("--concept-lm", help="for BorLan: as --lm (default: bert-large; minilm with --preset small)")
    add("--pooling", choices=["name", "cls", "eos"], default="name", help="which tokens give BorLan's text vectors")
    add("--lambda-x", type=non_negative, default=1.0, metavar="WEIGHT", help="of BorLan's cross-entropy")
    add("--lambda-s", type=non_negative, metavar="WEIGHT", help="of BorLan's Gaussian text loss")
    add("--lambda-bridge", type=non_negative, default=0.2, metavar="WEIGHT", help="of bridge's logits")

    add = parser.add_argument_group("controls").add_argument
    add("--text-control", choices=["shuffled", "orthogonal", "random"], help="class vectors that carry no meaning")
    add("--lm-rand", action="store_true", help="shuffle the entries of each weight tensor of --lm")
    add("--imlg", choices=["block", "one-token", "no-block"], default="block", help="what ImLG puts after the backbone")
    return parser
