"""Classify images with a trained run.

    langguide predict runs/iid/RUN photo.jpg more-photos/ --top 3

A model from `fit` also gives a familiarity, which is low for an image of none of its classes.
An unreadable image is named and left out, and the exit status is then 1.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import trange

from ..data import find_images, read_image
from ..data.augment import eval_views
from ..flags.parser import add_settings
from ..model import Classifier, load_model
from ..model.classifier import NONE_OF_THESE
from ..records import read_record
from ..report.formats import print_table
from ..report.plots import sheet
from ..scoring.maps import grad_cam, overlay
from ..settings import positive_int
from ..system.cli import Parser
from ..system.devices import PRECISIONS, autocast, choose_device, choose_precision, precision_name
from ..system.errors import UserError, note
from ..system.files import slug
from ..system.owned import own_file
from ..train.progress import warn_of_hours


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder that a training run printed")
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGES", help="files, or folders to search")
    parser.add_argument("--top", type=positive_int, default=3, help="classes to show for each image (default: 3)")
    parser.add_argument("--format", choices=["text", "csv"], default="text")
    parser.add_argument("--grad-cam", type=Path, metavar="DIR", help="write a Grad-CAM picture of each image here")
    parser.add_argument("--abstain", action="store_true", help=f'for `fit`: say "{NONE_OF_THESE}" to an unfamiliar one')
    parser.add_argument("--precision", choices=PRECISIONS, default="auto", help="default: that of `fit`, or float32")
    add_settings(parser, "device")
    return parser.parse_args(argv)


def precision_for(name: str, model: Classifier, run: Path) -> torch.dtype:
    """`auto` is float32, unless `fit` computed this model's features in the format that is fastest here."""
    asked = choose_precision(name, model.device)
    if name != "auto":
        return asked
    if model.spec["method"] != "fit" or not (run / "result.json").is_file():
        return torch.float32
    return asked if read_record(run / "result.json")["env"].get("precision") == precision_name(asked) else torch.float32


def answers_for(model: Classifier, features: Tensor, top: int, abstain: bool) -> list[list[Any]]:
    """For each image, its `top` classes with their probabilities, and its familiarity if the model knows that."""
    chances, labels = model.logits(features).softmax(1).topk(top)
    rows: list[list[Any]] = []
    for row_labels, row_chances in zip(labels.tolist(), chances.tolist()):
        rows.append([])
        for label, chance in zip(row_labels, row_chances):
            rows[-1] += [model.classes[label], round(chance, 4)]
    if abstain:
        for row in model.unfamiliar(features).nonzero()[:, 0].tolist():
            rows[row] = [NONE_OF_THESE] + [""] * (2 * top - 1)
    if model.familiar:
        for row, familiarity in zip(rows, model.familiar(features).tolist()):
            row.append(round(familiarity, 4))
    return rows


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    model = load_model(args.run, choose_device(args.device)).requires_grad_(False)
    paths = find_images(args.images)
    top = min(args.top, len(model.classes))
    rows: list[list[Any]] = []
    precision = precision_for(args.precision, model, args.run.expanduser())
    warn_of_hours(model, len(paths), precision)
    for start in trange(0, len(paths), 32, delay=2, leave=False, disable=None):
        pixels = {}
        for path in paths[start : start + 32]:
            try:
                pixels[path] = read_image(path, model.spec["stored_size"], model.resizing)
            except UserError as error:
                note(str(error))
        if not pixels:
            continue
        images = eval_views(torch.stack(list(pixels.values())).to(model.device), model.image_size)[0]
        with autocast(model.device, precision):
            features = model.features(images)
        answers = answers_for(model, features.float(), top, args.abstain)
        try:
            maps = overlay(images, grad_cam(model, images)[0]) if args.grad_cam else images
        except UserError as error:
            note(f"--grad-cam is skipped: {error}")
            maps = images
            args.grad_cam = None
        for path, image, heat, answer in zip(pixels, images.cpu(), maps, answers):
            rows.append([str(path), *answer])
            if args.grad_cam:
                number = str(len(rows)).zfill(len(str(len(paths))))
                with own_file(args.grad_cam / f"{number}-{slug(path.stem)}.png") as picture:
                    sheet(picture, {"": torch.stack([image, heat])}, [path.name, answer[0]])

    header = ["path", *(f"{word}_{place + 1}" for place in range(top) for word in ("class", "probability"))]
    if model.familiar:
        header.append("familiarity")
    print_table(header, rows, args.format, left=len(header))
    if unreadable := len(paths) - len(rows):
        raise UserError(f"{unreadable} of {len(paths)} images could not be read, and are left out of the table above")
