"""The checks on what the losses are given. Only the last reads any values."""

import torch
from torch import Tensor

from .reference import IGNORE


def frozen_table(name: str, table: Tensor) -> Tensor:
    """A module's own copy of a table."""
    if table.requires_grad:
        raise ValueError(f"{name} requires grad, but these losses keep their tables frozen: pass {name}.detach()")
    if table.dim() != 2 or table.numel() == 0:
        raise ValueError(f"{name} must have shape [rows, width], not {list(table.shape)}")
    return table.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def checked_labels(name: str, inputs: Tensor, labels: Tensor, table: Tensor) -> Tensor:
    """The labels as int64 classes [N], or as probabilities [N, classes]."""
    _check_pair(name, inputs, "labels", labels, table)
    if table.numel() == 0:
        raise ValueError("this loss was made with no text for labels to pick from: call it with text=")
    if labels.dim() == 2 and labels.is_floating_point():
        if labels.shape != (inputs.shape[0], table.shape[0]):
            raise ValueError(
                f"expected probabilities {[len(inputs), len(table)]}, with a column for each text row, "
                f"not {list(labels.shape)}. An image's own text vector goes in text="
            )
        return _widened(labels, inputs)
    if labels.shape != inputs.shape[:1]:
        raise ValueError(
            f"expected {name} [N, width] and labels [N], not {list(inputs.shape)} and {list(labels.shape)}. "
            "Probabilities [N, classes] must be floating-point"
        )
    if labels.is_floating_point():
        raise TypeError(f"expected integer labels [N] or probabilities [N, classes], not {labels.dtype} labels [N]")
    return labels if labels.dtype == torch.int64 else labels.long()


def checked_text(features: Tensor, text: Tensor, table: Tensor) -> Tensor:
    """A batch's own text vectors, one for each row."""
    _check_pair("features", features, "text", text, table)
    if text.dim() != 2 or text.shape[0] != features.shape[0] or text.shape[1] == 0:
        raise ValueError(f"expected text [{len(features)}, width], a row for each image, not {list(text.shape)}")
    return _widened(text, features)


def _check_pair(name: str, inputs: Tensor, other_name: str, other: Tensor, table: Tensor) -> None:
    if inputs.dim() != 2 or inputs.shape[1] == 0:
        raise ValueError(f"expected {name} [N, width], not {list(inputs.shape)}")
    if not inputs.is_floating_point():
        raise TypeError(f"expected floating-point {name}, not {inputs.dtype}")
    if not inputs.device == other.device == table.device:
        raise ValueError(
            f"{name} are on {inputs.device}, {other_name} on {other.device} and the loss on {table.device}: "
            "move them all to one device with .to()"
        )


def _widened(x: Tensor, inputs: Tensor) -> Tensor:
    """`x` in the format that the loss of `inputs` is summed in."""
    return x.to(torch.promote_types(inputs.dtype, torch.float32))


def check_range(labels: Tensor, table: Tensor) -> None:
    """Name a class that has no row in the table, as the op does."""
    bad = labels[(labels != IGNORE) & ((labels < 0) | (labels >= len(table)))]
    if len(bad):
        raise IndexError(f"label {int(bad[0])} is out of range for {len(table)} text rows")
