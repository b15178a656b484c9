"""The input that a pretrained backbone was trained on, as its own library makes it."""

from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ..data.resizing import FILTERS, Resizing, resize
from ..hub.files import folder, read_config
from ..system.errors import UserError
from ..text.encoders import quiet

MOST_LEVELS = 3  # of 255: how far our pixels may lie from the library's, in the mean


class Preprocessing(NamedTuple):
    size: int
    mean: tuple
    std: tuple
    resizing: Resizing
    bgr: bool = False  # whether the model takes blue first


def sample_photo() -> Image.Image:
    """A real photograph that is not square, which comes with scikit-learn."""
    from sklearn.datasets import load_sample_image

    return Image.fromarray(load_sample_image("flower.jpg"))


def refusal(name: str, reason: str) -> UserError:
    return UserError(f"--backbone {name} is not supported, since {reason}: use another, such as a SigLIP or DINOv2")


def checked_resizing(name: str, resizing: Resizing) -> Resizing:
    if resizing.filter not in FILTERS or not 0.25 <= resizing.share <= 1:
        raise refusal(name, "it pads its images, or resizes them with an unusual filter")
    return resizing


def of_timm(name: str, config: dict[str, Any]) -> Preprocessing:
    """From a model's `pretrained_cfg`. What that leaves out has timm's default."""
    size = config.get("input_size", [224])[-1]
    mode = config.get("crop_mode") or "center"
    outer = int(size / (config.get("crop_pct") or 0.875))
    resizing = Resizing(config.get("interpolation", "bicubic"), mode == "center", size / outer, rounds_to_even=True)
    if mode == "border":
        raise refusal(name, "it pads its images")
    return Preprocessing(size, config.get("mean", ()), config.get("std", ()), checked_resizing(name, resizing))


def of_open_clip(name: str, config: dict[str, Any]) -> Preprocessing:
    """From open_clip_config.json."""
    from open_clip.transform import PreprocessCfg, merge_preprocess_dict

    entries = merge_preprocess_dict(PreprocessCfg(), config.get("preprocess_cfg", {}))
    size = config["model_cfg"]["vision_cfg"].get("image_size", 224)
    if not isinstance(size, int) or entries["resize_mode"] == "longest":
        raise refusal(name, "it pads its images, or they are not square")
    resizing = Resizing(entries["interpolation"], entries["resize_mode"] == "shortest", rounds_to_even=True)
    return Preprocessing(size, tuple(entries["mean"]), tuple(entries["std"]), checked_resizing(name, resizing))


def image_processor(name: str) -> Any:
    import transformers

    root = folder(name, ["config.json", "*processor_config.json"])
    files = [file for file in ("preprocessor_config.json", "processor_config.json") if (root / file).exists()]
    if not files:
        remedy = "save its image processor there with `save_pretrained`"
        raise UserError(f"--backbone {name} has no preprocessor_config.json to give its normalisation: {remedy}")
    entries = read_config(name, files[0])
    entries = entries.get("image_processor", entries)
    if entries.keys() & {"image_processor_type", "feature_extractor_type", "crop_size", "crop_pct"}:
        return transformers.AutoImageProcessor.from_pretrained(root, trust_remote_code=False)
    return transformers.ViTImageProcessor(**entries)  # a file that names no processor is taken at its word


def resizing_of(processor: Any, size: int) -> Resizing:
    """From the processor's settings. `size` is that of what it returns."""
    name = Image.Resampling(processor.resample).name if isinstance(processor.resample, int) else processor.resample.name
    shorter = processor.size.get("shortest_edge")
    outer = shorter or processor.size["height"]
    keeps_shape = bool(shorter)
    if getattr(processor, "crop_pct", None) and outer == size:  # ConvNeXt's rule
        keeps_shape = size < 384
        outer = int(size / processor.crop_pct) if keeps_shape else size
    return Resizing(name.lower(), keeps_shape, size / outer)


def of_transformers(name: str) -> Preprocessing:
    """The normalisation is measured, by giving the processor flat colours. All is then checked on a photograph."""

    def processed(image: Image.Image) -> Tensor:
        return processor(images=image, return_tensors="pt")["pixel_values"][0].double()

    photo = sample_photo()
    try:
        with quiet():
            processor = image_processor(name)
            theirs = processed(photo)
            _, size, _ = theirs.shape
            black, white, red = (
                processed(Image.new("RGB", photo.size, colour))[:, 0, 0] for colour in ("black", "white", "red")
            )
            resizing = checked_resizing(name, resizing_of(processor, size))
    except (AttributeError, ImportError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise refusal(name, f"its image processor is of an unusual kind ({str(error).splitlines()[0]})") from None

    std = 1 / (white - black)
    mean = -black * std
    bgr = bool(red[0] == black[0])
    ours = torch.tensor(resize(photo, size, resizing)).double()
    levels = 255 * (theirs * std[:, None, None] + mean[:, None, None])
    if levels.shape != ours.shape or not (levels - (ours.flip(0) if bgr else ours)).abs().mean() <= MOST_LEVELS:
        raise refusal(name, "its image processor does more than resize, crop and normalise")
    mean, std = (values.round(decimals=6) for values in (mean, std))
    return Preprocessing(size, tuple(mean.tolist()), tuple(std.tolist()), resizing, bgr)
