"""The text side: class descriptions, their embeddings, BorLan's Gaussians and ImLG's frozen block."""

from .block import build_block
from .class_text import describe
from .concepts import concept_gaussians
from .extract import load_block
from .sentences import embed_descriptions

__all__ = ["build_block", "concept_gaussians", "describe", "embed_descriptions", "load_block"]
