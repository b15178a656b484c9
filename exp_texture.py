"""Texture bias: Figure 4.

    python exp_texture.py --method exlg --dataset tinyimagenet --styles my-paintings

Tests the model of exp_iid.py, which has the recipe, on images redrawn in a random style, more so as alpha grows.
`adain` is the paper's stylizer (Huang and Belongie, 2017). `fourier` needs no weights, and is the default of `small`.
"""

import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import exp_iid
from common.data import Dataset, Images, find_images, load_test_folder, read_image
from common.data.augment import eval_views
from common.data.benchmarks.download import download_file
from common.data.leaks import unlearned
from common.data.splits import at_most, shared_classes
from common.flags.parser import experiment_parser
from common.model import Classifier, load_model
from common.records import Metrics
from common.report.plots import curves, printed, sheet
from common.runs import Run, Tested, finish, load_tested, open_testing_run, show
from common.scoring import accuracy, batch_size, percent
from common.scoring.maps import examples
from common.settings import Testing, flag, unit, unkeyed
from common.system.errors import UserError, note, run_command
from common.system.files import checksum, file_hash, tensor_digest
from common.train import Feed, feed_for

Stylizer = Callable[[Tensor, Tensor, float], Tensor]  # content, style, alpha


class Texture(Testing, exp_iid.Classification):
    """styles"""

    alphas: list[float] = flag(type=unit, nargs="+", default=[0.2, 0.5, 0.7], help="strengths, from 0 to 1")
    stylizer: str | None = flag(choices=["adain", "fourier"], help="adain's weights are kept in DATA/adain")
    styles: Path | None = unkeyed(type=Path, metavar="DIR", help="style images (fourier can do without)")
    stylized: list[str] | None = flag(nargs="+", old=None, metavar="DIR", help="class folders, stylised already")


parse = experiment_parser(__doc__, Texture).parse_args

ADAIN_URL = "https://github.com/naoto0804/pytorch-AdaIN/releases/download/v0.0.0/"
ADAIN_SHA256 = {"vgg_normalised.pth": "804ca2835ecf7539", "decoder.pth": "379ca41d59f3a37e"}  # the first 16 digits
# The width of each 3x3 convolution. The published files number the layers of a flat Sequential.
ENCODER = [64, 64, "pool", 128, 128, "pool", 256, 256, 256, 256, "pool", 512]
DECODER = [256, "up", 256, 256, 256, 128, "up", 128, 64, "up", 64, 3]


def vgg_layers(width: int, plan: list) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for step in plan:
        if step == "pool":
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        elif step == "up":
            layers.append(nn.Upsample(scale_factor=2))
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
        note(f"using {path}, whose SHA-256 is not the published file's: rename it to download that one")
    return network


def moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of each channel of each image."""
    variance, mean = torch.var_mean(features, (2, 3), keepdim=True)
    return mean, (variance + 1e-5).sqrt()


def with_adain(content: Tensor, style: Tensor, alpha: float, encoder: nn.Module, decoder: nn.Module) -> Tensor:
    """Give the content's VGG features the style's moments, and decode them."""
    features = encoder.to(content.device)(content)
    mean, deviation = moments(features)
    style_mean, style_deviation = moments(encoder(style))
    target = (features - mean) / deviation * style_deviation + style_mean
    decoded = decoder.to(content.device)(features.lerp(target, alpha))
    height, width = content.shape[2:]
    return decoded[..., :height, :width].clamp(0, 1)


def adain(folder: Path) -> Stylizer:
    encoder = with_weights(nn.Sequential(nn.Conv2d(3, 3, 1), *vgg_layers(3, ENCODER)), folder / "vgg_normalised.pth")
    decoder = with_weights(nn.Sequential(*vgg_layers(512, DECODER)[:-1]), folder / "decoder.pth")
    return partial(with_adain, encoder=encoder, decoder=decoder)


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
        content = eval_views(batch, model.image_size)[0]
        style = draw_styles(styles, len(batch), run, model)
        for alpha, found in hits.items():
            found.append(model(stylize(content, style, alpha)).argmax(1) == labels)
    return {f"{alpha:g}": percent(torch.cat(found)) for alpha, found in hits.items()}


@torch.no_grad()
def stylized_samples(
    run: Run[Texture], model: Classifier, test: Images, styles: Tensor, stylize: Stylizer
) -> dict[str, Tensor]:
    content, _ = examples(model, test, run.args.seed)
    style = draw_styles(styles, len(content), run, model)
    rows = {"image": content.cpu(), "style": style.cpu()}
    for alpha in run.args.alphas:
        rows[f"alpha {alpha:g}"] = stylize(content, style, alpha).cpu()
    return rows


def finish_with_figures(run: Run, tested: Tested, stylized: Metrics, rows: dict[str, Tensor]) -> None:
    model = tested.model
    clean = accuracy(model, feed_for(model, tested.test))
    title = f"{run.config['dataset']}, {run.config['stylizer']} stylizer"
    no_captions = [""] * min(len(row) for row in rows.values())
    line = {printed(model.spec["method"]): {"clean": clean, **stylized}}
    run.figures["samples.png"] = partial(sheet, rows=rows, columns=no_captions, title=title)
    run.figures["stylized.png"] = partial(curves, lines=line, xlabel="style strength alpha", title=title)
    finish(run, {"accuracy": clean, "stylized": stylized})


def run_with_stylizer(args: Texture, data: Dataset) -> Run:
    name = args.stylizer or ("adain" if args.preset == "paper" else "fourier")
    if name == "adain" and not args.styles:
        raise UserError("AdaIN needs --styles DIR, a folder of paintings; --stylizer fourier can do without")
    size = load_model(args.model).image_size if args.model else args.image_size
    styles = style_images(args.styles, size)
    stylize = adain(args.data / "adain") if name == "adain" else fourier
    found = {"stylizer": name, "style_images": len(styles), "styles_hash": tensor_digest(styles)}
    inputs = {}
    if name == "adain":
        inputs["adain_hash"] = [file_hash(args.data / "adain" / file) for file in ADAIN_SHA256]

    tested = load_tested(args.model or exp_iid.model_folder(args, data), args, data)
    with open_testing_run(args, __file__, data, tested, found=found, inputs=inputs) as run:
        if not run.is_finished:
            model = tested.model.to(run.device)
            feed = Feed(model.as_input(tested.test), model.spec["stored_size"], run.device)
            stylized = stylized_accuracy(run, model, feed, styles, stylize)
            rows = stylized_samples(run, model, tested.test, styles, stylize)
            finish_with_figures(run, tested, stylized, rows)
    return run


def run_on_ready_made(args: Texture, data: Dataset, paths: list[str]) -> Run:
    others = {path: load_test_folder(path, args.data, args.skip_unreadable) for path in paths}
    names_differ = len({other.name for other in others.values()}) == len(others)
    shared = {path: shared_classes(other, data, path) for path, other in others.items()}

    tested = load_tested(args.model or exp_iid.model_folder(args, data), args, data)
    sets = {}
    for path, images in shared.items():
        name = others[path].name if names_differ else path
        sets[name] = at_most(unlearned(images, tested.learned, path), args.limit)
    found = {"stylizer": "ready-made", "stylized": {name: images.fingerprint for name, images in sets.items()}}
    unread = ["alphas", "stylizer", "styles", "seed"]
    with open_testing_run(args, __file__, data, tested, found=found, unread=unread) as run:
        if not run.is_finished:
            model = tested.model.to(run.device)
            stylized = {name: accuracy(model, feed_for(model, images)) for name, images in sets.items()}
            rows = {name: examples(model, images, args.seed)[0].cpu() for name, images in sets.items()}
            finish_with_figures(run, tested, stylized, rows)
    return run


def main(argv: list[str] | None = None) -> Run:
    args, data = exp_iid.setup(parse(argv), Texture)
    if args.stylized:
        return show(run_on_ready_made(args, data, args.stylized))
    return show(run_with_stylizer(args, data))


if __name__ == "__main__":
    run_command(main)
