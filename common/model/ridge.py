"""Ridge regression towards a prior classifier, whose weight and whose regularisation come from the data.

X holds the features, centred and scaled, and Y the one-hot labels, centred. The prior has weights W0, so its logits
are P = X W0'. Ridge regression fits Y - aP, and aP is added back:

    W' = a W0' + (X'X + penalty I)^-1 X' (Y - aP)                                    (1)

The one number a comes from generalised least squares under the ridge's own kernel, K = XX' + penalty I. So a useless
prior gets a weight near zero. One eigendecomposition, X'X = V diag(s) V', serves every penalty.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# For features whose mean squared distance from their centre is 1. The first is the default: another is chosen only if
# its lower held-out error outweighs a cost that grows with its distance from the first.
PENALTIES = [0.5 * 2.0**step for step in (0, -1, 1, -2, 2, -3, 3, -4, 4)]
SHARPNESS = 15.0  # from regression's scale to that of logits, until held-out images say otherwise
MOST_HELD_OUT = 2048


class Solution(NamedTuple):
    weight: Tensor  # [classes, width]
    bias: Tensor
    prior_weight: float
    penalty: float
    rows: Tensor  # some of the images, and for each the scores of a fit to all the others
    held_out: Tensor
    centre: Tensor  # of the features
    whitening: Tensor  # (features - centre) @ whitening = X V diag(s + penalty)^-1/2


def spectrum(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of `rows.T @ rows`, in float64."""
    if len(rows) < rows.shape[1]:
        _, singular, directions = torch.linalg.svd(rows.double(), full_matrices=False)
        return singular.square(), directions.T
    values, directions = torch.linalg.eigh((rows.T @ rows).double())
    return values.clamp(min=0), directions


def prior_weight(s: Tensor, B: Tensor, Q: Tensor, yy: Tensor, penalty: float, freedom: int) -> float:
    """The a of equation (1). B = V'X'Y, Q = V'W0', and yy is the sum of Y's squares.

    With <A, C> = trace(A' K^-1 C), the estimate is <P, Y> / <P, P>. It is then shrunk by t^2 / (1 + t^2), where t is
    the estimate divided by its standard error.
    """
    inverse = 1 / (s + penalty)
    py = (Q * B * inverse).sum()  # <P, Y>
    pp = (Q.square() * s * inverse).sum()  # <P, P>
    if not (py > 0 and pp > 0):
        return 0.0
    residual = (yy - (B.square() * inverse).sum()) / penalty - py**2 / pp  # <Y, Y> - <P, Y>^2 / <P, P>
    noise = residual.clamp(min=0) / max(1, freedom)
    one_over_t_squared = noise * pp / py**2
    return (py / pp / (1 + one_over_t_squared)).item()


def units_in_class(labels: Tensor, units: Tensor | None, classes: int = 0) -> Tensor:
    """How many independent examples each class has. With no units, every image is one."""
    if units is not None and len(labels):
        labels = torch.stack([labels, units]).unique(dim=1)[0]
    return labels.bincount(minlength=classes)


def fixed_sample(count: int) -> Tensor:
    """Up to MOST_HELD_OUT of `count` rows, the same ones each time."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:MOST_HELD_OUT]


def rows_to_hold_out(labels: Tensor, units: Tensor | None = None) -> Tensor:
    """A fixed sample of the images, in whole units. A class's only unit cannot be predicted without it."""
    rows = (units_in_class(labels, units)[labels] > 1).nonzero()[:, 0]
    if units is None:
        return rows[fixed_sample(len(rows))]
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    names, sizes = units.unique(return_counts=True)
    shuffled = torch.tensor(list(dict.fromkeys(units[rows[order]].tolist())), dtype=units.dtype)
    sizes = sizes[torch.searchsorted(names, shuffled)]
    return torch.isin(units, shuffled[sizes.cumsum(0) - sizes < MOST_HELD_OUT]).nonzero()[:, 0]


def left_out_residuals(residuals: Tensor, whitened: Tensor, count: int, units: Tensor | None) -> Tensor:
    """The residuals of some of the `count` images, had each one, or each one's whole unit, been left out of the fit.

    Let Z be `whitened` with a column of 1 / sqrt(count). The residuals r of a unit become (I - ZZ')^-1 r. For the
    singular values d and left vectors U of Z, that is r + U diag(d^2 / (1 - d^2)) U'r. For one image, r / (1 - |z|^2).
    """
    Z = F.pad(whitened, (0, 1), value=count**-0.5)
    if units is None:
        return residuals / (1 - Z.square().sum(1, keepdim=True))
    left_out = residuals.clone()
    for rows in units.argsort().split(units.unique(return_counts=True)[1].tolist()):
        U, d, _ = torch.linalg.svd(Z[rows], full_matrices=False)
        growth = d.square() / (1 - d.square()).clamp(min=1e-6)
        left_out[rows] += (U * growth) @ (U.T @ residuals[rows])
    return left_out


def misfit(scores: Tensor, targets: Tensor) -> float:
    """n log(1 - r^2), where r is the correlation of centred `scores` and `targets`. Their scale does not matter."""
    r = F.cosine_similarity(scores.flatten(), targets.flatten(), 0).clamp(0, 1 - 1e-9).item()
    return len(scores) * math.log1p(-(r**2))


def solve(
    features: Tensor,
    targets: Tensor,
    prior: Tensor | None,
    penalties: list[float] = PENALTIES,
    units: Tensor | None = None,
) -> Solution:
    """`targets` are [images, classes] and `prior` is [classes, width]. Leave-one-out chooses among `penalties`.

    Images that share one of the `units`, such as a patient, are left out together.
    """
    count, classes = targets.shape
    centre = features.mean(0)
    shares = targets.mean(0).double()  # Y = targets - shares
    X = features - centre
    scale = max(X.norm().item() / count**0.5, 1e-6)
    X.div_(scale)

    s, V = spectrum(X)
    s = s[:, None]
    W0 = V.new_zeros(classes, len(centre)) if prior is None else (prior - prior.mean(0)).double()
    B = V.T @ ((X.T @ targets).double() - X.sum(0).double().outer(shares))  # V'X'Y
    Q = V.T @ W0.T
    yy = targets.norm().item() ** 2 - count * shares.square().sum()

    labels = targets.argmax(1)
    rows = rows_to_hold_out(labels, units)
    sample = X[rows].double()
    truth = targets[rows].double()
    coordinates = sample @ V
    sample_units = None if units is None else units[rows]
    has_company = units_in_class(labels, units)[labels[rows]] > 1  # a unit may also hold a class's only images

    best = None
    least_cost = math.inf
    for penalty in penalties:
        inverse = 1 / (s + penalty)
        a = prior_weight(s, B, Q, yy, penalty, freedom=(count - 1) * (classes - 1) - 1)
        W = (a * W0.T + V @ ((B - a * s * Q) * inverse)).T  # equation (1)

        residuals = truth - shares - sample @ W.T
        held_out = truth - left_out_residuals(residuals, coordinates * inverse.sqrt().T, count, sample_units)
        held_out = held_out[has_company]
        cost = misfit(held_out - shares, truth[has_company] - shares) + math.log(penalty / penalties[0]) ** 2

        if best is None or cost < least_cost:
            weight = W / scale  # for the features as they were given
            bias = shares - weight @ centre.double()
            whitening = V * inverse.sqrt().T / scale
            best = Solution(weight, bias, a / scale, penalty, rows[has_company], held_out, centre, whitening)
            least_cost = cost
    assert best is not None
    return best


def sharpness(scores: Tensor, targets: Tensor) -> float:
    """The factor that turns held-out `scores` into the logits that predict `targets` best."""
    scores = scores.float()
    targets = targets.float()

    def cost(factor: float) -> float:
        total_loss = F.cross_entropy(factor * scores, targets, reduction="sum")
        return (total_loss + math.log(factor / SHARPNESS) ** 2).item()

    return min((SHARPNESS * 2 ** (step / 4) for step in range(-16, 17)), key=cost)
