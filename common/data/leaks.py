"""Nothing is scored that a model has learned: not an image, a copy of it, or another image of its unit.

Every split that the project makes goes through `without_leak`. Whatever a stored model is scored on, beyond its own
test split, goes through `unlearned`. A benchmark's or a user's own split stays as it is given.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..system.errors import UserError, note
from .images import Images
from .looks import are_copies, copy_pairs, linked_groups, looks_of
from .units import share_of


def families(images: Images) -> Tensor:
    """A number for each image. Copies of one picture share it, as do the images of one unit."""
    unit = np.arange(len(images)) if images.units is None else np.unique(images.units, return_inverse=True)[1]
    units_with_a_copy = unit[copy_pairs(looks_of(images))]
    return torch.from_numpy(linked_groups(units_with_a_copy, len(images))[unit]).long()


def without_leak(chosen: Tensor, strata: Tensor, images: Images, fraction: float) -> Tensor:
    """The mask `chosen`, changed so that it parts no family: each goes where its first image is.

    If that changes the mask's size much, or leaves a stratum on one side only, a new mask is drawn instead. It has
    about `fraction` of each stratum, in whole families.
    """
    family = families(images)
    _, first, place = np.unique(family, return_index=True, return_inverse=True)
    mended = chosen[first[place]]
    pairs = [(chosen, mended), (~chosen, ~mended)]
    has_all_strata = all(torch.isin(strata[before], strata[after]).all() for before, after in pairs)
    if has_all_strata and abs(mended.sum() - chosen.sum()) <= 1 + chosen.sum() / 10:
        return mended
    return share_of(strata, family, fraction)


def split_off(images: Images, fraction: float, strata: Tensor | None = None) -> Tensor:
    """A mask over a fixed `fraction` of each stratum, by default of each class."""
    strata = images.labels if strata is None else strata
    return without_leak(share_of(strata, images.units, fraction), strata, images, fraction)


class Learned(NamedTuple):
    """What a model was trained on."""

    hashes: np.ndarray
    images: list[Images]  # as many as can still be read. Copies and units are known only for these


def unit_names(images: Images) -> list[str]:
    return [] if images.units is None else [images.unit_names[unit] for unit in images.units.tolist()]


def is_learned(images: Images, learned: Learned) -> Tensor:
    found = np.isin(images.hashes, learned.hashes)
    for known in learned.images:
        found |= are_copies(images, known)
        if images.units is not None:
            found |= np.isin(unit_names(images), unit_names(known))
    mask = torch.from_numpy(found)
    return mask if images.units is None else torch.isin(images.units, images.units[mask])


def unlearned(images: Images, learned: Learned, name: str, remedy: str = "give other images") -> Images:
    """The images that may be scored. A message calls them `name`."""
    seen = is_learned(images, learned)
    if seen.any() and seen.all():
        raise UserError(f"the model was trained on every image of {name}, or on its copy or its unit: {remedy}")
    if seen.any():
        count = f"{int(seen.sum()):,} of {len(images):,} images"
        note(f"left out: {count}, which the model was trained on, or copies or units of them, in {name}")
    return images.take(~seen)
