"""Pictures of BorLan's text space: t-SNE (supplement Figures 5 and 7) and class similarity (Figure 6).

    langguide text-figures tsne --dataset cifar10 --concept-lm gpt2-large --pooling eos

Prints the path of the PNG file.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..data import Reading, load, name_key
from ..flags.parser import add_settings
from ..hub.files import cached_tensors
from ..hub.names import resolve_lm
from ..report.plots import figure
from ..system.cli import Parser
from ..system.devices import choose_device
from ..system.errors import UserError
from ..system.files import digest
from ..system.owned import own_file
from ..text.class_text import nearest, warn_of_names
from ..text.concepts import POOLINGS, concept_gaussians, prompt_embeddings, readable_names

LEGEND_CLASSES = 20  # Beyond this, colours repeat and t-SNE names each class at its median point.


def similarity(mean: Tensor) -> Tensor:
    """Cosines between class means, with the whole matrix rescaled to [0, 1]."""
    unit = F.normalize(mean, dim=1)
    cosine = unit @ unit.T
    return (cosine - cosine.min()) / (cosine.max() - cosine.min())


def draw_similarity(axes: Any, names: list[str], model: str, pooling: str, device: Any) -> None:
    mean, _ = concept_gaussians(names, model, pooling=pooling, device=device)
    image = axes.imshow(similarity(mean).numpy(), cmap="viridis", vmin=0, vmax=1)
    size = min(9, 250 / len(names))
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=size)
    axes.set_yticks(range(len(names)), names, fontsize=size)
    axes.figure.colorbar(image, ax=axes, shrink=0.7, label="cosine of class means, rescaled")


def draw_tsne(axes: Any, names: list[str], model: str, pooling: str, device: Any) -> None:
    from matplotlib import colormaps
    from sklearn.manifold import TSNE

    vectors = cached_tensors(
        "prompts", model, (names, pooling), lambda: {"vectors": prompt_embeddings(names, model, pooling, device)}
    )["vectors"]
    points = TSNE(random_state=0).fit_transform(vectors.flatten(0, 1).numpy()).reshape(len(names), -1, 2)
    for k, (name, cloud) in enumerate(zip(names, points)):
        axes.scatter(*cloud.T, s=8, color=colormaps["tab20"](2 * k % 20 + k // 10 % 2), label=name)
        if len(names) > LEGEND_CLASSES:
            axes.annotate(name, np.median(cloud, axis=0), fontsize=6, ha="center")
    if len(names) <= LEGEND_CLASSES:
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=4, frameon=False, fontsize=8, markerscale=2)
    axes.set(xticks=[], yticks=[])


def choose_classes(
    dataset: str | None, root: Path, chosen: list[str] | None, reading: Reading | None = None
) -> list[str]:
    if chosen and dataset is None:
        return chosen
    classes = load(dataset or "digits", root, reading=reading).classes
    known = {name_key(name): name for name in classes}
    for name in chosen or []:
        if name_key(name) not in known:
            raise UserError(f"--classes: '{name}' is not a class of {dataset}{nearest(name, classes)}")
    return [known[name_key(name)] for name in chosen] if chosen else list(classes)


def main(argv: list[str] | None = None) -> None:
    draw = {"tsne": draw_tsne, "similarity": draw_similarity}
    parser = Parser(__doc__)
    parser.add_argument("figure", choices=draw)
    parser.add_argument("--dataset", help="name or folder that gives the classes (default: digits, or --classes alone)")
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="draw only these classes, in this order")
    parser.add_argument("--concept-lm", nargs="+", default=["bert-large"], metavar="LM", help="one panel for each")
    parser.add_argument("--pooling", choices=POOLINGS, default="name", help="the tokens that stand for a prompt")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the PNG file goes in its figures/")
    add_settings(parser, "data", *Reading._fields, "device")
    args = parser.parse_args(argv)
    names = readable_names(choose_classes(args.dataset, args.data, args.classes, Reading.of(args)))
    warn_of_names(names)
    if len(set(names)) < 2:
        raise UserError("a figure needs at least two different classes: name more with --classes")

    lms = [Path(lm).name for lm in args.concept_lm]
    source = Path(args.dataset or ("classes" if args.classes else "digits")).name
    stem = re.sub(r"[^\w.-]", "_", "-".join([args.figure, source, *lms, args.pooling]))[:150]
    path = args.out / "figures" / f"{stem}-{digest(names, args.concept_lm)[:6]}.png"
    with own_file(path) as path, figure(path, 6 * len(lms), 5.6) as drawing:
        for axes, lm, title in zip(drawing.subplots(ncols=len(lms), squeeze=False)[0], args.concept_lm, lms):
            draw[args.figure](axes, names, resolve_lm(lm), args.pooling, choose_device(args.device))
            axes.set_title(f"{title}, {args.pooling} pooling")
    print(path)
