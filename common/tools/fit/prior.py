"""Words as vectors in a backbone's feature space: through its own text tower, or through its ImageNet head."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data import Dataset
from ...data.names import some, squashed
from ...hub.names import resolve_lm
from ...methods.bridge import bridge_rows, imagenet_rows
from ...model.backbones import source_of
from ...system.errors import UserError
from ...text import describe, embed_descriptions
from ...text.class_text import from_wordnet, meaningless_names, warn_of_names
from ...text.concepts import readable_names
from ...text.distinct import equal_rows, warn_of_equal_vectors
from ...text.encoders import load_encoder
from ...text.towers import has_text_tower
from .head import TEXT_SCALE

BRIDGE_SCALE = 15.0  # its rows lie far closer to the features than a text tower's do
REMEDY = "Add images of them, name them in plain English, or give --descriptions"


class TextEncoder(NamedTuple):
    vectors: Callable[[list[str], list[list[str]]], Tensor]  # a row for each name, given its descriptions or none
    scale: float
    uses_lm: bool = False  # or only the backbone's own text tower


def spoken(names: list[str]) -> list[str]:
    """`AnnualCrop` and `annual_crop` as `annual crop`, and `crane (n02012849)` as `crane`."""
    plain = [re.sub(r" \(n\d{8}\)$", "", name) for name in readable_names(names)]
    return [re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower() for name in plain]


def sentences_for(data: Dataset, descriptions: str | None) -> list[list[str]]:
    """Each class's descriptions, or none: those that are asked for, or else WordNet's for a class that has an id."""
    if descriptions:
        found = describe(data.name, data.classes, data.wnids, descriptions)
        return [[] if own == [name] else own for name, own in zip(data.classes, found)]
    warn_of_names(data.classes)
    return from_wordnet(data.classes, data.wnids) if data.wnids else [[] for _ in data.classes]


def language_of(backbone: str, lm: str, device: torch.device, lm_rand: bool = False) -> TextEncoder | None:
    """None if the backbone has no way to read text. `lm_rand` shuffles the weights of whichever model reads it."""
    source = source_of(backbone)

    def mean_of(groups: list[list[str]]) -> Tensor:
        texts = [text for group in groups for text in group]
        one_owner = [""] * len(texts)  # sentences may be alike. It is the classes' vectors that must differ
        rows = embed_descriptions(texts, str(source), permuted=lm_rand, device=device, classes=one_owner)
        return torch.stack([part.mean(0) for part in F.normalize(rows).split(list(map(len, groups)))])

    def through_tower(names: list[str], sentences: list[list[str]]) -> Tensor:
        words = spoken(names)
        described = [label for label, own in enumerate(sentences) if own]
        if all(sentences) and meaningless_names(names):
            vectors = mean_of(sentences)
        else:
            vectors = mean_of([[f"a photo of a {word}."] for word in words])
            if described:
                vectors[described] += mean_of([[f"{words[i]}: {text}" for text in sentences[i]] for i in described])
        if not lm_rand:
            warn_of_equal_vectors(vectors, names, str(source))
        return vectors

    def through_bridge(names: list[str], sentences: list[list[str]]) -> Tensor:
        groups = [own or [name] for name, own in zip(spoken(names), sentences)]
        return bridge_rows(spoken(names), groups, backbone, lm, lm_rand, device)

    if source and has_text_tower(source):
        return TextEncoder(through_tower, TEXT_SCALE)
    return TextEncoder(through_bridge, BRIDGE_SCALE, uses_lm=True) if len(imagenet_rows(backbone)) else None


def require_told_apart(text: Tensor, classes: list[str], bare: list[str]) -> None:
    """A class that has no images needs a text vector of its own."""
    same = [[classes[row] for row in rows] for rows in equal_rows(text)]
    if clashes := [" = ".join(map(repr, names[:5])) for names in same if not set(bare).isdisjoint(names)]:
        raise UserError(f"neither text nor images tell these classes apart: {some(clashes)}. {REMEDY}")


def require_meaning(names: list[str], language: TextEncoder, lm: str) -> None:
    """Refuse names that mean nothing to the model. `names` are the classes with neither images nor descriptions."""
    unread = [name for name in names if re.fullmatch(r"(class|label|category)[-+#]?\d+", squashed(name))]
    if language.uses_lm and not all(map(str.isascii, names)):
        tokenizer, _ = load_encoder(resolve_lm(lm))
        unread += [name for name in names if tokenizer.unk_token in tokenizer.tokenize(name)]
    if unread:
        raise UserError(f"these classes have no images, and names that the model cannot read: {some(unread)}. {REMEDY}")


def directions_between(phrases: list[str], language: TextEncoder) -> Tensor:
    rows = F.normalize(language.vectors(phrases, [[] for _ in phrases]))
    return rows[1:] - rows[0]
