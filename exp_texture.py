"""Texture bias: Figure 4.

    python exp_texture.py --method exlg --dataset tinyimagenet --styles my-paintings

Tests the model of exp_iid.py on test images that are redrawn in a random style, more strongly as alpha grows.
`adain` is the paper's stylizer (Huang and Belongie, 2017). `fourier` needs no weights, and is the default of `small`.
"""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import iid
from common.data import find_images, load_test_folder, read_image
from common.data.augment import eval_views
from common.data.download import download_file
from common.data.splits import at_most, shared_classes
from common.errors import UserError, note, run_command
from common.evaluate import accuracy, batch_size, percent
from common.evaluate.maps import examples
from common.files import checksum, file_hash, tensor_digest
from common.model import Classifier
from common.plots import curves, sheet
from common.recipes import flag_parser
from common.records import Metrics
from common.runs import Run, show
from common.settings import flag, unit
from common.train import Feed, feed_for

Stylizer = Callable[[Tensor, Tensor, float], Tensor]  # content, style, alpha


class Texture(iid.Test):
    """styles"""

    alphas: list[float] = flag(type=unit, nargs="+", default=[0.2, 0.5, 0.7], help="strengths, from 0 to 1")
    stylizer: str | None = flag(choices=["adain", "fourier"], help="adain's weights are kept in DATA/adain")
    styles: Path | None = flag(type=Path, metavar="DIR", help="style images (fourier can do without)")
    stylized: list[str] | None = flag(nargs="+", metavar="DIR", help="class folders that are stylised already")


parse = flag_parser(__doc__, Texture).parse_args

ADAIN_URL = "https://github.com/naoto0804/pytorch-AdaIN/releases/download/v0.0.0/"
ADAIN_SHA256 = {"vgg_normalised.pth": "804ca2835ecf7539", "decoder.pth": "379ca41d59f3a37e"}  # the first 16 digits
# The width of each 3x3 convolution. The published files number the layers of a flat Sequential.
ENCODER = [64, 64, "pool", 128, 128, "pool", 256, 256, 256, 256, "pool", 512]
DECODER = [256, "up", 256, 256, 256, 128, "up", 128, 64, "up", 64, 3]


def vgg_layers(width: int, plan: list) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for step in plan:
        if isinstance(step, str):
            layers.append(nn.MaxPool2d(2, ceil_mode=True) if step == "pool" else nn.Upsample(scale_factor=2))
        else:
            layers += [nn.ReflectionPad2d(1), nn.Conv2d(width, step, 3), nn.ReLU()]
            width = step
    return layers


def with_weights(network: nn.Module, path: Path) -> nn.Module:
    remedy = f"save {ADAIN_URL}{path.name} there, or use --stylizer fourier"
    if not path.exists():
        try:
            download_file(path, ADAIN_URL + path.name, ADAIN_SHA256[path.name])
        except UserError as error:
            raise UserError(f"{error}, or use --stylizer fourier") from None
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
        network.load_state_dict({name: weights[name] for name in network.state_dict()})  # the encoder's file has more
    except (pickle.UnpicklingError, RuntimeError, KeyError, IndexError, EOFError):
        raise UserError(f"{path} does not hold AdaIN's weights: {remedy}") from None
    if not checksum(path, "sha256").startswith(ADAIN_SHA256[path.name]):  # the user's own, such as a retrained decoder
        note(f"using {path}, whose SHA-256 is not the published file's: remove it to download that one")
    return network


def adain(folder: Path) -> Stylizer:
    """Give the content's VGG features the style's mean and deviation in each channel, and decode them."""
    encoder = with_weights(nn.Sequential(nn.Conv2d(3, 3, 1), *vgg_layers(3, ENCODER)), folder / "vgg_normalised.pth")
    decoder = with_weights(nn.Sequential(*vgg_layers(512, DECODER)[:-1]), folder / "decoder.pth")

    def moments(features: Tensor) -> tuple[Tensor, Tensor]:
        variance, mean = torch.var_mean(features, (2, 3), keepdim=True)
        return mean, (variance + 1e-5).sqrt()

    def stylize(content: Tensor, style: Tensor, alpha: float) -> Tensor:
        features = encoder.to(content.device)(content)
        (mean, deviation), (style_mean, style_deviation) = moments(features), moments(encoder(style))
        target = (features - mean) / deviation * style_deviation + style_mean
        decoded = decoder.to(content.device)(features.lerp(target, alpha))
        return decoded[..., : content.shape[2], : content.shape[3]].clamp(0, 1)

    return stylize


def fourier(content: Tensor, style: Tensor, alpha: float) -> Tensor:
    """Keep the content's phase, which holds shape, and move its amplitudes towards the style's."""
    spectrum = torch.fft.rfft2(content)
    amplitude = spectrum.abs().lerp(torch.fft.rfft2(style).abs(), alpha)
    return torch.fft.irfft2(torch.polar(amplitude, spectrum.angle()), content.shape[2:]).clamp(0, 1)


def style_images(folder: Path | None, size: int) -> Tensor:
    """uint8 styles: the folder's images, or tiles of scikit-learn's two sample photographs."""
    if folder is None:
        from sklearn.datasets import load_sample_images

        photos = torch.stack([torch.tensor(photo).permute(2, 0, 1) for photo in load_sample_images().images])
        tiles = photos.unfold(2, 128, 128).unfold(3, 128, 128).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
        return F.interpolate(tiles, size, mode="bilinear", antialias=True)
    return torch.stack([read_image(path, size) for path in find_images([folder])])


def draw_styles(styles: Tensor, count: int, run: Run, model: Classifier) -> Tensor:
    chosen = styles[torch.randint(len(styles), (count,), generator=run.generator)].to(run.device) / 255
    return F.interpolate(chosen, model.image_size, mode="bilinear", antialias=True)


@torch.no_grad()
def stylized_accuracy(run: Run[Texture], model: Classifier, feed: Feed, styles: Tensor, stylize: Stylizer) -> Metrics:
    """An image keeps its style across alphas, and across methods at one seed."""
    hits: dict[float, list[Tensor]] = {alpha: [] for alpha in run.args.alphas}
    for batch, labels in feed.in_order(batch_size(model)):
        content, style = eval_views(batch, model.image_size)[0], draw_styles(styles, len(batch), run, model)
        for alpha, found in hits.items():
            found.append(model(stylize(content, style, alpha)).argmax(1) == labels)
    return {f"{alpha:g}": percent(torch.cat(found)) for alpha, found in hits.items()}


def main(argv: list[str] | None = None) -> Run:
    args, data = iid.setup(parse(argv), Texture)
    name = "ready-made" if args.stylized else args.stylizer or ("adain" if args.preset == "paper" else "fourier")
    if args.stylized:
        folders = {path: load_test_folder(path, args.data, args.skip_unreadable) for path in args.stylized}
        ready = {path: at_most(shared_classes(other, data, path), args.limit) for path, other in folders.items()}
        if len({other.name for other in folders.values()}) == len(folders):
            ready = {folders[path].name: images for path, images in ready.items()}
        settings: dict[str, Any] = {"stylized": {key: images.fingerprint for key, images in ready.items()}}
    else:
        if name == "adain" and not args.styles:
            raise UserError("AdaIN needs --styles DIR, a folder of paintings; --stylizer fourier can do without")
        styles = style_images(args.styles, args.image_size)
        stylize = adain(args.data / "adain") if name == "adain" else fourier
        settings = {"alphas": args.alphas, "style_images": len(styles), "styles_hash": tensor_digest(styles)}
        if name == "adain":
            settings["adain_hash"] = [file_hash(args.data / "adain" / file) for file in ADAIN_SHA256]

    @torch.no_grad()
    def work(run: Run, model: Classifier) -> Metrics:
        if args.stylized:
            stylized = {key: accuracy(model, feed_for(model, images)) for key, images in ready.items()}
            rows = {key: examples(model, images, args.seed)[0].cpu() for key, images in ready.items()}
        else:
            feed = Feed(data.test, model.spec["stored_size"], run.device)
            stylized = stylized_accuracy(run, model, feed, styles, stylize)
            content = examples(model, data.test, args.seed)[0]
            style = draw_styles(styles, len(content), run, model)
            rows = {f"alpha {alpha:g}": stylize(content, style, alpha).cpu() for alpha in args.alphas}
            rows = {"image": content.cpu(), "style": style.cpu(), **rows}
        clean, title = accuracy(model, feed_for(model, data.test)), f"{data.name}, {name} stylizer"
        line = {model.spec["method"]: {"clean": clean, **stylized}}
        run.figures["samples.png"] = lambda path: sheet(path, rows, [""] * min(map(len, rows.values())), title)
        run.figures["stylized.png"] = lambda path: curves(path, line, "alpha", title)
        return {"accuracy": clean, "stylized": stylized}

    return show(iid.evaluated(args, data, "texture", {"stylizer": name, **settings}, work))


if __name__ == "__main__":
    run_command(main)
