"""What `fit` is measured against, each written from its paper. Features and text vectors have unit length."""

import warnings
from collections.abc import Callable
from itertools import product

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor


def logistic(known: Tensor, labels: Tensor, text: Tensor, tested: Tensor, c: float) -> Tensor:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that one image a class is few
        return torch.from_numpy(LogisticRegression(C=c, max_iter=1000).fit(known, labels).predict_log_proba(tested))


def tip_adapter(known: Tensor, labels: Tensor, text: Tensor, tested: Tensor, alpha: float, beta: float) -> Tensor:
    """Zhang et al. (2022), without fine-tuning: each labelled image votes for its class by its similarity."""
    votes = torch.exp(-beta * (1 - tested @ known.T)) @ F.one_hot(labels).float()
    return 100 * tested @ text.T + alpha * votes


def gda(known: Tensor, labels: Tensor, text: Tensor, tested: Tensor, alpha: float) -> Tensor:
    """Wang et al. (2024): Gaussians with one shrunk covariance. One image a class leaves only the total covariance."""
    count, width = known.shape
    members = F.one_hot(labels).float()
    means = members.T @ known / members.sum(0)[:, None]
    covariance = (known - means[labels] if count > len(means) else known).T.cov()
    weight = width * torch.linalg.solve((count - 1) * covariance + covariance.trace() * torch.eye(width), means.T)
    return 100 * tested @ text.T + alpha * (tested @ weight - (means * weight.T).sum(1) / 2)


def proker(known: Tensor, labels: Tensor, text: Tensor, tested: Tensor, beta: float, penalty: float) -> Tensor:
    """Bendou et al. (2025): kernel ridge regression on the labels less the text's cosines, which are added back."""

    def kernel(rows: Tensor) -> Tensor:
        return torch.exp(-beta * (1 - rows @ known.T))

    residuals = F.one_hot(labels).float() - known @ text.T
    weights = torch.linalg.solve(kernel(known) / penalty + torch.eye(len(known)), residuals)
    return tested @ text.T + kernel(tested) @ weights


def transclip(
    known: Tensor, labels: Tensor, text: Tensor, query: Tensor, trust: float, temper: float, support: float
) -> Tensor:
    """Zanella et al. (2024): soft labels for all of `query`, from a Gaussian mixture that is held near the text.

    `trust` weighs the text, `temper` the Gaussians, and `support` the labelled images. Neighbours share their labels.
    """
    members = F.one_hot(labels, len(text)).float() if len(labels) else torch.zeros(0, len(text))
    every = torch.cat([known, query])
    by_text = (100 * query @ text.T).log_softmax(1)
    weights, neighbours = (query @ query.T).fill_diagonal_(-1).topk(3)
    weights = weights.clamp(min=0)[:, :, None] / 3

    z = by_text.exp()
    surest = by_text.topk(8, dim=0).indices.T
    means = F.normalize(members.T @ known if len(labels) else query[surest].mean(1))
    variance = torch.full_like(query[0], 1 / query.shape[1])
    for _ in range(10):
        log_density = (query / variance) @ means.T - (means.square() / variance).sum(1) / 2
        for _ in range(5):
            z = (trust * by_text + temper * log_density + (weights * z[neighbours]).sum(1)).softmax(1)
        shares = torch.cat([support * members / max(1, len(labels)), z / len(query)])
        mass = shares.sum(0)[:, None].clamp(min=1e-12)
        means = shares.T @ every / mass
        variance = (shares.sum(1) @ every.square() - (mass * means.square()).sum(0)) / mass.sum() + 1e-8
    return z


def grid(**values: tuple[float, ...]) -> list[dict[str, float]]:
    return [dict(zip(values, setting)) for setting in product(*values.values())]


# Each peer, and the settings among which the design datasets choose one for each number of shots.
PEERS: dict[str, tuple[Callable[..., Tensor], list[dict[str, float]]]] = {
    "logistic regression": (logistic, grid(c=(0.01, 0.1, 1, 10, 100, 1e3, 1e4))),
    "Tip-Adapter": (tip_adapter, grid(alpha=(0.3, 1, 3, 10, 30, 100, 300, 1e3, 3e3), beta=(0.3, 1, 3, 10, 20, 40, 80))),
    "GDA": (gda, grid(alpha=(1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3))),
    "ProKeR": (proker, grid(beta=(0.03, 0.1, 0.3, 1, 3, 10), penalty=(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3))),
}
TRANSCLIP = grid(
    trust=(0.06, 0.12, 0.25, 0.5, 1, 2, 4),
    temper=(0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2),
    support=(0.002, 0.02, 0.2, 1, 5),
)
