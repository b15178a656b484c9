"""The text losses as modules. Each runs the fused op in csrc/ where it can, and its definition in reference.py if not.

The text is frozen. A row labelled -100 is ignored. docs/losses.md has the formulas and the edge cases.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from . import build, reference
from .reference import IGNORE

__all__ = ["BACKENDS", "FORMS", "IGNORE", "AlignmentLoss", "GaussianTextLoss", "LanguageLoss"]

BACKENDS = ("auto", "fused", "torch")
FORMS = ("gram", "cosine")
TAU = 1 / 0.07


class _TextLosses(nn.Module):
    """Holds the tables, and chooses the backend each time they land on a device: never in `forward`.

    Both backends read the tables themselves at each call, so any change to one takes effect.
    """

    backend: str  # "fused" or "torch", for the device that the module is on
    text: Tensor | None
    mean: Tensor | None
    var: Tensor | None

    def __init__(
        self, text: Tensor | None, mean: Tensor | None, var: Tensor | None, backend: str, normalize: str, tau: float
    ) -> None:
        super().__init__()
        if backend not in BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
        if normalize not in FORMS:
            raise ValueError(f"normalize must be one of {', '.join(FORMS)}, not {normalize!r}")
        if not 0 < tau < math.inf:
            raise ValueError(f"tau must be positive and finite, not {tau}")
        self.requested, self.normalize, self.tau = backend, normalize, float(tau)
        for name, table in {"text": text, "mean": mean, "var": var}.items():
            self.register_buffer(name, None if table is None else _frozen(name, table), persistent=False)
        if mean is not None and var is not None and mean.shape != var.shape:
            raise ValueError(f"mean has shape {list(mean.shape)} but var has {list(var.shape)}")
        self._prepare()

    def _prepare(self) -> None:
        self.backend = _choose_backend(self.requested, next(self.buffers()).device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to()` and its kin to another device, but stay float32: half precision would lose the variances."""
        table = next(self.buffers())
        device = fn(table.new_empty(0)).device
        if device != table.device:
            super()._apply(lambda tensor: tensor.to(device))
            self._prepare()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prepare()  # this process may not have loaded the op

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        """Load the tables that a state dict holds. None is missed, since `state_dict()` leaves them out."""
        offered = {name for name, _ in self.named_buffers(remove_duplicate=False) if prefix + name in state_dict}
        self._non_persistent_buffers_set -= offered
        try:
            super()._load_from_state_dict(state_dict, prefix, *arguments, **options)
        finally:
            self._non_persistent_buffers_set |= offered

    def _losses(self, features: Any, text_rows: Any, embeddings: Any, labels: Any) -> tuple[Any, Any]:
        """The alignment and Gaussian losses. Pass None as the input and labels of one that is not wanted."""
        tables: dict[str, Any] = self._buffers  # as attributes they would cost a tenth of a small call
        text, mean, var, suited = tables["text"], tables["mean"], tables["var"], True
        if features is not None:
            text_rows = _checked("features", features, text_rows, text)
            suited &= features.dtype != torch.float64 and _is_frozen(text)
        if embeddings is not None:
            labels = _checked("embeddings", embeddings, labels, mean)
            suited &= embeddings.dtype != torch.float64 and _is_frozen(mean) and _is_frozen(var)
            if embeddings.shape[1] != mean.shape[1]:
                raise ValueError(f"the embeddings have width {embeddings.shape[1]} but the text has {mean.shape[1]}")
        if self.backend == "fused" and (suited or self.requested == "fused") and not _is_transformed():
            cosine = self.normalize == "cosine"
            op = torch.ops.langguide.losses.default
            return op(features, text_rows, text, cosine, embeddings, labels, mean, var, self.tau)
        alignment = gaussian = None
        if features is not None:
            alignment = reference.alignment_loss(features, _in_range(text_rows, text), text, self.normalize)
        if embeddings is not None:
            gaussian = reference.gaussian_loss(embeddings, _in_range(labels, mean), mean, var, self.tau)
        return alignment, gaussian


class AlignmentLoss(_TextLosses):
    """ExLG's loss: the features [N, D] should be as alike as the rows of `text` [K, E] that their labels pick."""

    def __init__(self, text: Tensor, normalize: str = "gram", backend: str = "auto") -> None:
        super().__init__(text, None, None, backend, normalize, TAU)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return self._losses(features, labels, None, None)[0]


class GaussianTextLoss(_TextLosses):
    """BorLan's loss: classify the L2-normalised embeddings [N, E] against a Gaussian (`mean`, `var`) for each class."""

    def __init__(self, mean: Tensor, var: Tensor, tau: float = TAU, backend: str = "auto") -> None:
        super().__init__(None, mean, var, backend, "gram", tau)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return self._losses(None, None, embeddings, labels)[1]


class LanguageLoss(_TextLosses):
    """Both losses in one call. `text_rows` picks rows of `text` in place of `labels`, and has its own ignored rows."""

    def __init__(
        self,
        text: Tensor,
        mean: Tensor,
        var: Tensor,
        backend: str = "auto",
        *,
        normalize: str = "gram",
        tau: float = TAU,
    ) -> None:
        super().__init__(text, mean, var, backend, normalize, tau)

    def forward(
        self, features: Tensor, embeddings: Tensor, labels: Tensor, text_rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._losses(features, labels if text_rows is None else text_rows, embeddings, labels)


def _frozen(name: str, table: Tensor) -> Tensor:
    if table.requires_grad:
        raise ValueError(f"{name} requires grad, but these losses keep the text frozen: pass {name}.detach()")
    if table.dim() != 2 or table.numel() == 0:
        raise ValueError(f"{name} must have shape [rows, width], not {list(table.shape)}")
    return table.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _is_frozen(table: Tensor) -> bool:
    """Whether a table is still as `_frozen` made it. A caller may have put another in its place."""
    return table.dtype == torch.float32 and not table.requires_grad


def _is_transformed() -> bool:
    """Whether the call is being exported, which must not need our library, or transformed in a way the op cannot be."""
    return (
        torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _checked(name: str, inputs: Tensor, labels: Tensor, table: Tensor) -> Tensor:
    """The labels as int64, after the checks that need no values."""
    if inputs.dim() != 2 or inputs.shape[1] == 0 or labels.shape != inputs.shape[:1]:
        raise ValueError(
            f"expected {name} [N, width] and labels [N], not {list(inputs.shape)} and {list(labels.shape)}"
        )
    if not inputs.is_floating_point() or labels.is_floating_point():
        raise TypeError(f"expected floating-point {name} and integer labels, not {inputs.dtype} and {labels.dtype}")
    if not inputs.device == labels.device == table.device:
        raise ValueError(f"{name} are on {inputs.device}, labels on {labels.device} and the loss on {table.device}")
    return labels if labels.dtype == torch.int64 else labels.long()


def _in_range(labels: Tensor, table: Tensor) -> Tensor:
    """Name a bad label, as the op does, where reading it stalls no GPU and breaks no graph."""
    if labels.is_cpu and not torch.compiler.is_compiling() and not _is_transformed():
        bad = labels[(labels != IGNORE) & ((labels < 0) | (labels >= len(table)))]
        if len(bad):
            raise IndexError(f"label {int(bad[0])} is out of range for {len(table)} text rows")
    return labels


def _choose_backend(requested: str, device: torch.device) -> str:
    if requested == "torch":
        return "torch"
    obstacle = _obstacle(device)
    if obstacle is None:
        return "fused"
    if requested == "fused":
        raise build.BuildError(f"the fused losses are not available: {obstacle}")
    _warn_once(f"the fused losses are not available, so plain PyTorch computes them: {obstacle}")
    return "torch"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    """Why the op cannot be used on this device, or None once it is loaded and has passed its check."""
    try:
        build.load(device.type)
        with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
            return _disagreement(device)
    except RuntimeError as error:  # a failed build, or a kernel that this device cannot launch
        return str(error).partition("\n")[0]


def _disagreement(device: torch.device) -> str | None:
    """Hold the op against the definitions on small batches that between them take every path through the kernels."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    for rows, width, classes, form, dtype in [
        (19, 70, 21, "gram", torch.float32),
        (260, 20, 400, "gram", torch.float32),
        (260, 130, 5, "cosine", torch.float32),
        (51, 300, 171, "gram", torch.bfloat16),
    ]:
        tables = draw(classes, 9), draw(classes, 33) / 8, draw(classes, 33).square() / 99
        plain, fused = (LanguageLoss(*tables, "torch", normalize=form) for _ in range(2))
        fused.to(device).backend = "fused"
        batch = draw(rows, width).to(dtype), draw(rows, 33).to(dtype), torch.arange(rows) % classes
        results = []
        for module, place in (fused, device), (plain, "cpu"):
            features, embeddings, labels = (x.to(place, copy=True) for x in batch)
            alignment, gaussian = module(features.requires_grad_(), embeddings.requires_grad_(), labels)
            gradients = torch.autograd.grad(2 * alignment + 3 * gaussian, (features, embeddings))
            results.append([x.detach().float().cpu() for x in (alignment, gaussian, *gradients)])
        for ours, theirs in zip(*results):
            error = float((ours - theirs).norm() / theirs.norm())
            if not error < 0.02:  # room for TF32 and bfloat16
                return f"on {device} they differ from PyTorch's by {error:.0%} in a self-check"
    return None
