"""The text losses as modules. Each runs the fused op in csrc/ where it can, and its definition in reference.py if not.

Labels are classes [N], where -100 ignores a row, or probabilities [N, classes]. docs/losses.md has the formulas.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from ..system.ranks import gather_all
from . import build, reference
from .inputs import check_range, checked_labels, checked_text, frozen_table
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

    def __init__(self, tables: dict[str, Tensor], backend: str, normalize: str, tau: float, gather: bool) -> None:
        super().__init__()
        if backend not in BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
        if normalize not in FORMS:
            raise ValueError(f"normalize must be one of {', '.join(FORMS)}, not {normalize!r}")
        if not 0 < tau < math.inf:
            raise ValueError(f"tau must be positive and finite, not {tau}")
        self.requested = backend
        self.normalize = normalize
        self.tau = float(tau)
        self.gather = gather
        for name in ("text", "mean", "var"):
            self.register_buffer(name, tables.get(name), persistent=False)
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
        """Load any tables that a state dict holds. They are optional, since `state_dict()` leaves them out."""
        offered = {name for name, _ in self.named_buffers(remove_duplicate=False) if prefix + name in state_dict}
        self._non_persistent_buffers_set -= offered
        try:
            super()._load_from_state_dict(state_dict, prefix, *arguments, **options)
        finally:
            self._non_persistent_buffers_set |= offered

    def _losses(self, features: Any, text_rows: Any, own_text: Any, embeddings: Any, labels: Any) -> tuple[Any, Any]:
        """The alignment loss of the first three arguments, and the Gaussian loss of the last two. None skips one."""
        tables: dict[str, Any] = self._buffers  # as attributes they would cost a tenth of a small call
        text = tables["text"]
        mean = tables["mean"]
        var = tables["var"]
        if features is not None:
            text_rows, own_text = _rows_or_own_text(features, text_rows, own_text, text)
        if embeddings is not None:
            labels = checked_labels("embeddings", embeddings, labels, mean)
            if embeddings.shape[1] != mean.shape[1]:
                raise ValueError(f"the embeddings have width {embeddings.shape[1]} but the text has {mean.shape[1]}")
        if self.gather:
            features, text_rows, own_text, embeddings, labels = gather_all(
                features, text_rows, own_text, embeddings, labels
            )
        if own_text is not None:
            text = own_text
            text_rows = torch.arange(own_text.shape[0], device=own_text.device)

        suited = _suits_op(features, text_rows, text) and _suits_op(embeddings, labels, mean, var)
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
    """ExLG's loss: the features [N, D] should be as alike as the rows of `text` [K, E] that their labels pick.

    In place of labels, a call may give its own `text` [N, E]. With `gather`, it is the loss of all processes' batches.
    """

    def __init__(
        self, text: Tensor | None = None, normalize: str = "gram", backend: str = "auto", *, gather: bool = False
    ) -> None:
        super().__init__(_text_table(text), backend, normalize, TAU, gather)

    def forward(self, features: Tensor, labels: Tensor | None = None, *, text: Tensor | None = None) -> Tensor:
        return self._losses(features, labels, text, None, None)[0]


class GaussianTextLoss(_TextLosses):
    """BorLan's loss: classify the L2-normalised embeddings [N, E] against a Gaussian (`mean`, `var`) for each class."""

    def __init__(self, mean: Tensor, var: Tensor, tau: float = TAU, backend: str = "auto") -> None:
        super().__init__(_gaussian_tables(mean, var), backend, "gram", tau, gather=False)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return self._losses(None, None, None, embeddings, labels)[1]


class LanguageLoss(_TextLosses):
    """Both losses in one call. Given `text_rows` or `text`, the alignment loss takes that in place of `labels`."""

    def __init__(
        self,
        text: Tensor | None,
        mean: Tensor,
        var: Tensor,
        backend: str = "auto",
        *,
        normalize: str = "gram",
        tau: float = TAU,
        gather: bool = False,
    ) -> None:
        super().__init__(_text_table(text, mean.device) | _gaussian_tables(mean, var), backend, normalize, tau, gather)

    def forward(
        self,
        features: Tensor,
        embeddings: Tensor,
        labels: Tensor,
        text_rows: Tensor | None = None,
        *,
        text: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if text_rows is None and text is None:
            text_rows = labels
        return self._losses(features, text_rows, text, embeddings, labels)


def _text_table(text: Tensor | None, device: torch.device | None = None) -> dict[str, Tensor]:
    """With no text the table is empty, and serves only to follow the module from device to device."""
    return {"text": torch.empty(0, 0, device=device) if text is None else frozen_table("text", text)}


def _gaussian_tables(mean: Tensor, var: Tensor) -> dict[str, Tensor]:
    if mean.shape != var.shape:
        raise ValueError(f"mean has shape {list(mean.shape)} but var has {list(var.shape)}")
    return {"mean": frozen_table("mean", mean), "var": frozen_table("var", var)}


def _rows_or_own_text(features: Tensor, labels: Any, text: Any, table: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """What the features are aligned with: rows of the table, or else a text vector each. Probabilities mix the rows."""
    if (labels is None) == (text is None):
        raise ValueError("the alignment loss takes either labels, which pick rows of its own text, or text=")
    if text is not None:
        return None, checked_text(features, text, table)
    labels = checked_labels("features", features, labels, table)
    if labels.dim() == 1:
        return labels, None
    with torch.autocast(features.device.type, enabled=False):
        return None, labels @ table.to(labels.dtype)


def _suits_op(inputs: Tensor | None, labels: Tensor, *tables: Tensor) -> bool:
    """The op sums in float32, and gives a gradient to the inputs alone."""
    if inputs is None:
        return True
    if inputs.dtype == torch.float64 or labels.requires_grad:
        return False
    return all(table.dtype == torch.float32 and not table.requires_grad for table in tables)


def _is_transformed() -> bool:
    """Whether the call is being exported, which must not need our library, or transformed in a way the op cannot be."""
    return (
        torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _in_range(labels: Tensor, table: Tensor) -> Tensor:
    """The labels, checked where reading them stalls no GPU and breaks no graph."""
    if labels.dim() == 1 and labels.is_cpu and not torch.compiler.is_compiling() and not _is_transformed():
        check_range(labels, table)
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
    """Hold the op against the formulas on small batches that between them take every path through the kernels."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    for rows, width, classes, form, dtype in [
        (2, 8, 3, "cosine", torch.float32),
        (19, 72, 21, "gram", torch.float32),
        (260, 20, 400, "gram", torch.float32),  # linear in N, with many classes
        (260, 21, 5, "gram", torch.float32),  # and with few
        (260, 170, 5, "cosine", torch.float32),
        (51, 300, 171, "gram", torch.bfloat16),
    ]:
        text = draw(classes, 12)
        mean = draw(classes, 36) / 8
        var = draw(classes, 36).square() / 99
        inputs = [draw(rows, columns).to(dtype).requires_grad_() for columns in (width, 36)]
        labels = torch.arange(rows) % classes
        module = LanguageLoss(text, mean, var, "torch", normalize=form).to(device)
        module.backend = "fused"
        fused = module(*(x.to(device) for x in (*inputs, labels)))
        plain = (
            reference.alignment_formula(inputs[0].double(), text[labels].double(), form),
            reference.gaussian_formula(inputs[1].double(), labels, mean.double(), var.double(), TAU),
        )
        for ours, theirs in zip(_with_gradients(fused, inputs), _with_gradients(plain, inputs)):
            error = float((ours - theirs).norm() / theirs.norm())
            if not error < 0.02:  # room for TF32 and bfloat16
                return f"on {device} they differ from PyTorch's by {error:.0%} in a self-check"
    return None


def _with_gradients(losses: tuple[Tensor, Tensor], inputs: list[Tensor]) -> list[Tensor]:
    gradients = torch.autograd.grad(2 * losses[0] + 3 * losses[1], inputs)
    return [x.detach().float().cpu() for x in (*losses, *gradients)]
