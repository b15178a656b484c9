"""A text that is longer than a model reads at once is read in pieces, so that its end is not lost."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..system.errors import note

Tokens = Callable[[str], list[int]]  # of a text, cut at the model's limit


def pieces_of(text: str, tokens: Tokens) -> list[str]:
    """`text`, halved until each piece fits. A piece is too long if one more word does not change its tokens."""
    if len(text) < 2 or tokens(text) != tokens(f"{text} a"):
        return [text]
    middle = text.rfind(" ", 1, len(text) // 2 + 1)
    if middle < 0:
        middle = len(text) // 2
    return pieces_of(text[:middle], tokens) + pieces_of(text[middle:].lstrip(), tokens)


def embed_in_pieces(texts: list[str], tokens: Tokens, embed: Callable[[list[str]], Tensor]) -> Tensor:
    """A vector for each text. A long one gets the mean of its pieces' vectors, at their mean length."""
    groups = [pieces_of(text, tokens) for text in texts]
    if long := [text for text, group in zip(texts, groups) if len(group) > 1]:
        note(f"{len(long):,} texts are too long for the model, and are read in pieces, such as {long[0][:60]!r}")
    vectors = embed([piece for group in groups for piece in group])
    rows = []
    for part in vectors.split(list(map(len, groups))):
        rows.append(part[0] if len(part) == 1 else F.normalize(part.mean(0), dim=0) * part.norm(dim=1).mean())
    return torch.stack(rows)
