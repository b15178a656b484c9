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
    (count, width), members = known.shape, F.one_hot(labels).float()
    means = members.T @ known / members.sum(0)[:, None]
    covariance = (known - means[labels] if count > len(means) else known).T.cov()
    weight = width * torch.linalg.solve((count - 1) * covariance + covariance.trace() * torch.eye(width), means.T)
    return 100 * tested @ text.T + alpha * (tested @ weight - (means * weight.T).sum(1) / 2)


# Each peer, and the settings among which the design datasets choose one.
PEERS: dict[str, tuple[Callable[..., Tensor], list[dict[str, float]]]] = {
    "logistic regression": (logistic, [{"c": c} for c in (1, 10, 100, 1e3, 1e4, 1e5)]),
    "Tip-Adapter": (
        tip_adapter,
        [{"alpha": alpha, "beta": beta} for alpha, beta in product((1, 3, 10, 30, 100, 300), (1, 3, 5.5, 10, 20, 40))],
    ),
    "GDA": (gda, [{"alpha": alpha} for alpha in (0.003, 0.01, 0.03, 0.1, 0.3, 1)]),
}
