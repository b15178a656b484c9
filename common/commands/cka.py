"""Feature similarity between domains, and between each domain and the class descriptions: Figure 1.

    langguide cka --dataset pacs

CKA compares two descriptions of the same examples. Here an example is a class and a place in it: the third dog in one
domain is paired with the third dog in each other domain, and with the description of a dog.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..data import Dataset, Images, Reading, load
from ..data.augment import eval_views
from ..data.splits import rank_in_class
from ..flags.parser import add_settings
from ..model import load_model
from ..model.backbones import build_backbone, pretrained_name
from ..report.plots import heat_maps
from ..scoring import cka
from ..settings import positive_int
from ..system.cli import Parser
from ..system.devices import choose_device
from ..system.errors import UserError
from ..system.files import slug, write_json
from ..system.owned import own_file
from ..text import describe, embed_descriptions
from ..train.batches import Feed


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    parser.add_argument("--dataset", default="digits", metavar="NAME_OR_FOLDER", help="one that has domains")
    parser.add_argument("--model", type=Path, metavar="RUN", help="use this run's features")
    parser.add_argument("--backbone", default="resnet18", help="or this pretrained backbone's (default: resnet18)")
    parser.add_argument("--preset", choices=["paper", "small"], default="paper", help="224 px, or 96 px")
    parser.add_argument("--per-class", type=positive_int, default=20, metavar="N", help="images a class and domain")
    add_settings(parser, "data", *Reading._fields, "image_size", "lm", "descriptions", "out", "device")
    return parser.parse_args(argv)


def paired_images(data: Dataset, per_class: int) -> dict[str, Images]:
    """From each domain, images with the same labels in the same order."""
    wholes = {name: domain.whole for name, domain in data.domains.items()}
    counts = torch.stack([images.labels.bincount(minlength=len(data.classes)) for images in wholes.values()])
    quota = counts.amin(0).clamp(max=per_class)
    if quota.count_nonzero() < 2:
        raise UserError(f"the domains of {data.name} share fewer than two classes: give them the same class folders")
    chosen = {
        name: images.take(rank_in_class(images.labels, 0) < quota[images.labels]) for name, images in wholes.items()
    }
    return {name: images.take(images.labels.argsort(stable=True)) for name, images in chosen.items()}


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    data = load(args.dataset, args.data, reading=Reading.of(args))
    device = choose_device(args.device)
    if len(data.domains) < 2:
        raise UserError(f"{data.name} has no domains to compare: give a domain/class/image folder, such as pacs")
    encode: Callable[[Tensor], Tensor]
    if args.model:
        model = load_model(args.model, device)
        encode = model.features
        size = model.image_size
        stored = model.spec["stored_size"]
        name = args.model.name
    else:
        name = pretrained_name(args.backbone)
        size = stored = args.image_size or (224 if args.preset == "paper" else 96)
        backbone = build_backbone(name, size, pretrained=True).to(device).eval()
        encode = lambda images: backbone.pool(backbone(images))  # noqa: E731

    domains = paired_images(data, args.per_class)
    if args.model:
        domains = {domain: model.as_input(images) for domain, images in domains.items()}
    features = [
        torch.cat([encode(eval_views(batch, size)[0]).cpu() for batch, _ in Feed(images, stored, device).in_order()])
        for images in domains.values()
    ]
    sentences = [group[0] for group in describe(data.name, data.classes, data.wnids, args.descriptions)]
    text = embed_descriptions(sentences, args.lm, device=device)[next(iter(domains.values())).labels]
    between = [[cka(first, second) for second in features] for first in features]
    with_text = [cka(rows, text) for rows in features]

    names = list(domains)
    stem = args.out / "figures" / f"cka-{slug(data.name)}"
    panels = {"images": (between, names, names), "text": ([[value] for value in with_text], names, [""])}
    with own_file(Path(f"{stem}.json")) as path:
        write_json(path, {"format": 1, "model": name, "domains": names, "images": between, "text": with_text})
    with own_file(Path(f"{stem}.png")) as path:
        heat_maps(path, panels, 1, f"Linear CKA of {name} on {data.name}, {len(text)} images a domain", "CKA")
    print(path)
