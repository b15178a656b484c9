"""A frozen backbone's features. Each image's are computed once, and then found in the cache by its content."""

from functools import partial
from pathlib import Path

import numpy as np
import PIL
import torch
from torch import Tensor
from tqdm import tqdm

from ..data import Images
from ..data.augment import to_unit
from ..model import Classifier
from ..system.devices import autocast, precision_name
from ..system.errors import UserError, note
from ..system.files import cache_dir, digest, is_intact, write_entry
from .batches import Feed, streamed
from .progress import warn_of_hours

SHARD = 512  # images in a cache file, and so the most that an interruption loses


@torch.no_grad()
def features_of(model: Classifier, images: Images, precision: torch.dtype = torch.float32) -> Tensor:
    """The pooled features of `model`'s pretrained backbone, [N, width], in float32 on the CPU."""
    backbone = model.eval().backbone
    size = model.image_size
    device = model.device
    key = digest(model.weights_key, size, model.resizing, PIL.__version__)
    folder = cache_dir() / "features" / f"{key}-{precision_name(precision)}"
    hashes, first, place = np.unique(images.hashes, return_index=True, return_inverse=True)
    features = np.empty((len(hashes), backbone.pooled_width), np.float32)
    missing = np.ones(len(hashes), bool)
    for path in filter(is_intact, sorted(folder.glob("[!.]*.npz"))):
        with np.load(path) as shard:
            _, ours, theirs = np.intersect1d(hashes, shard["hashes"], return_indices=True, assume_unique=True)
            if missing[ours].any():
                features[ours] = shard["features"][theirs]
                missing[ours] = False

    todo = np.flatnonzero(missing)
    if len(todo):
        note(f"computing {model.spec['backbone']} features of {len(todo):,} images, once")
        warn_of_hours(model, len(todo), precision, "a smaller --backbone")
        order = torch.from_numpy(first[todo]).split(8 if device.type == "cpu" and size > 128 else 32)
        saved = done = 0
        with tqdm(desc="features", total=len(todo), unit=" images", leave=False, disable=None) as bar:
            for batch in streamed(model.as_input(images), size, order, device):
                with autocast(device, precision):
                    pooled = backbone.pool(backbone(to_unit(batch)))
                if not pooled.isfinite().all():
                    remedy = "check its weights, or try --precision float32"
                    raise UserError(f"--backbone {model.spec['backbone']} gives features that are not finite: {remedy}")
                features[todo[done : done + len(batch)]] = pooled.float().cpu().numpy()
                done += len(batch)
                bar.update(len(batch))
                if done - saved >= SHARD or done == len(todo):
                    rows = todo[saved:done]
                    saved = done
                    name = digest(hashes[rows].tolist())
                    write_entry(folder / f"{name}.npz", partial(write_shard, hashes[rows], features[rows]))
    return torch.from_numpy(features[place])


def write_shard(hashes: np.ndarray, features: np.ndarray, path: Path) -> None:
    np.savez(path, hashes=hashes, features=features)


def feed_for(model: Classifier, images: Images, precision: torch.dtype = torch.float32) -> Feed:
    """What `model` trains and is scored on: pixels, or a frozen backbone's features, computed once at `precision`."""
    rows = features_of(model, images, precision).to(model.device) if model.spec["freeze"] else None
    return Feed(model.as_input(images), model.spec["stored_size"], model.device, rows)
