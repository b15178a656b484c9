"""The two text losses in plain PyTorch: first their formulas, then the path taken when the fused op is not.

That path adds ignored rows, probabilities, any scale of input, and a form that is linear in N. It works in float32
(float64 for float64 inputs) and never reads a value back from the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -100  # a row with this label takes no part in the loss


def alignment_formula(features: Tensor, text: Tensor, normalize: str = "gram") -> Tensor:
    """Images [N, D] should be as alike as their text vectors [N, E]."""

    def similarities(x: Tensor) -> Tensor:
        if normalize == "gram":
            return F.normalize(x @ x.T)
        return F.normalize(x) @ F.normalize(x).T

    return F.mse_loss(similarities(features), similarities(text))


def gaussian_formula(embeddings: Tensor, labels: Tensor, mean: Tensor, var: Tensor, tau: float) -> Tensor:
    """Embeddings [N, E] should lie near their own class's mean [K, E], and far from the others."""
    z = tau * F.normalize(embeddings)
    logits = z @ mean.T + z.square() @ var.T / 2
    own = (z * mean[labels]).sum(1)
    return (logits.logsumexp(1) - own).mean()


def alignment_loss(features: Tensor, labels: Tensor, text: Tensor, normalize: str = "gram") -> Tensor:
    """The mean squared difference between the batch's image similarities and its text similarities."""
    kept = labels != IGNORE
    # An exported graph must serve every batch size, so it cannot choose by size.
    linear = not torch.compiler.is_exporting() and _prefers_linear(features.shape[0], features.shape[1], len(text))
    with torch.autocast(features.device.type, enabled=False):
        total = (_linear_total if linear else _quadratic_total)(features, labels * kept, kept, text, normalize)
        return total / kept.sum().clamp(min=1).square()


def gaussian_loss(embeddings: Tensor, labels: Tensor, mean: Tensor, var: Tensor, tau: float = 1 / 0.07) -> Tensor:
    """An upper bound on the cross-entropy against text vectors drawn from each class's Gaussian."""
    mixed = labels.dim() == 2  # probabilities, which mix the classes' losses
    kept = labels.new_ones(labels.shape[0], dtype=torch.bool) if mixed else labels != IGNORE
    with torch.autocast(embeddings.device.type, enabled=False):
        h = tau * _unit_rows(_levelled(embeddings, kept)[0])
        linear = h @ mean.to(h.dtype).T
        total = (linear + h.square() @ var.to(h.dtype).T / 2).logsumexp(1, keepdim=True)
        if mixed:
            losses = (labels * (total - linear)).sum(1)
        else:
            losses = (total - linear.gather(1, (labels * kept)[:, None]))[:, 0]
        return (losses * kept).sum() / kept.sum().clamp(min=1)


def _prefers_linear(rows: int, width: int, classes: int) -> bool:
    """Fitted to the crossovers in csrc/README.md."""
    return rows > width + width // 8 + min(rows, classes) // 2 + 64


def _quadratic_total(features: Tensor, labels: Tensor, kept: Tensor, text: Tensor, normalize: str) -> Tensor:
    """The sum of squared differences, from the two N x N matrices."""
    h, v = _factors(features, kept, normalize)
    u, w = _factors(text.index_select(0, labels).to(h.dtype), kept, normalize)
    images = h @ v.T
    texts = u @ w.T
    if normalize == "gram":
        images = _unit_rows(images)
        texts = _unit_rows(texts)
    return (images - texts).square().sum()


def _linear_total(features: Tensor, labels: Tensor, kept: Tensor, text: Tensor, normalize: str) -> Tensor:
    """The same sum with no N x N matrix, from three sums along each row of G = h v' and T = u w'."""
    if len(text) > len(labels):
        text = text.index_select(0, labels)
        labels = torch.arange(len(labels), device=labels.device)
    h, v = _factors(features, kept, normalize)
    counts = h.new_zeros(len(text)).index_add(0, labels, kept.to(h.dtype))
    class_sums = h.new_zeros(len(text), h.shape[1]).index_add(0, labels, v)
    u, w = _factors(text.to(h.dtype), counts > 0, normalize)
    gg = (h @ (v.T @ v) * h).sum(1)
    tt = (torch.linalg.multi_dot([u, w.T, counts[:, None] * w]) * u).sum(1).index_select(0, labels) * kept
    gt = (torch.linalg.multi_dot([u, w.T, class_sums]).index_select(0, labels) * h).sum(1)
    # The terms nearly cancel close to convergence, so each row's are subtracted before the rows are summed.
    if normalize == "cosine":
        return ((gg - gt) + (tt - gt)).sum()
    return ((gg > 0).to(h.dtype) + (tt > 0) - 2 * gt / _length(gg) / _length(tt)).sum()


def _factors(x: Tensor, kept: Tensor, normalize: str) -> tuple[Tensor, Tensor]:
    """Two matrices whose product a b' holds the similarities. For `gram`, each row of it is off by a factor."""
    rows, sizes = _levelled(x, kept)
    if normalize == "cosine":
        rows = _unit_rows(rows)
        return rows, rows
    largest = F.pad(sizes, (0, 0, 0, 1), value=torch.finfo(sizes.dtype).tiny).amax()  # also of an empty batch
    return rows, rows * (sizes / largest)


def _levelled(x: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Each row over its largest magnitude, so that its squares stay within range, and those magnitudes [N, 1].

    Ignored rows become zeros. They get no gradient, and nor do all-zero rows, which have no direction.
    """
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    sizes = x.detach().abs().amax(1, keepdim=True)
    dropped = ~kept[:, None] | (sizes < torch.finfo(x.dtype).tiny)
    return torch.where(dropped, 0, x) / torch.where(dropped, 1, sizes), torch.where(dropped, 0, sizes)


def _unit_rows(x: Tensor) -> Tensor:
    """Each row over its length. A row of zeros stays zero."""
    return x / _length(x.square().sum(1, keepdim=True))


def _length(squares: Tensor) -> Tensor:
    return torch.where(squares <= 0, 1, squares).sqrt()
