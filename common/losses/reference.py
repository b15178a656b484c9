"""The two text losses in plain PyTorch: their definition, and the path taken when the fused op is not.

Both work in float32 (float64 for float64 inputs) and never read a value back from the device.
"""

import torch
from torch import Tensor

IGNORE = -100  # a row with this label takes no part in the loss


def alignment_loss(features: Tensor, labels: Tensor, text: Tensor, normalize: str = "gram") -> Tensor:
    """The mean squared difference between the batch's image similarities and its text similarities."""
    kept = labels != IGNORE
    with torch.autocast(features.device.type, enabled=False):
        images = _keep_rows(features, kept)
        texts = _keep_rows(text.index_select(0, labels * kept).to(images.dtype), kept)
        difference = _similarities(images, normalize) - _similarities(texts, normalize)
        return difference.square().sum() / kept.sum().clamp(min=1).square()


def gaussian_loss(embeddings: Tensor, labels: Tensor, mean: Tensor, var: Tensor, tau: float = 1 / 0.07) -> Tensor:
    """An upper bound on the cross-entropy against text vectors drawn from each class's Gaussian."""
    kept = labels != IGNORE
    with torch.autocast(embeddings.device.type, enabled=False):
        h = tau * unit_rows(_keep_rows(embeddings, kept))
        linear = h @ mean.to(h.dtype).T
        logits = linear + h.square() @ var.to(h.dtype).T / 2
        losses = logits.logsumexp(1) - linear.gather(1, (labels * kept)[:, None])[:, 0]
        return (losses * kept).sum() / kept.sum().clamp(min=1)


def unit_rows(x: Tensor) -> Tensor:
    """Each row over its length. A row of zeros stays zero."""
    squares = x.square().sum(1, keepdim=True)
    return x / torch.where(squares == 0, 1, squares).sqrt()


def _similarities(x: Tensor, normalize: str) -> Tensor:
    if normalize == "gram":
        return unit_rows(x @ x.T)
    x = unit_rows(x)
    return x @ x.T


def _keep_rows(x: Tensor, kept: Tensor) -> Tensor:
    """Zero the ignored rows. They get no gradient, and nor do all-zero rows, which have no direction."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.where((kept & (x.square().sum(1) != 0))[:, None], x, 0)
