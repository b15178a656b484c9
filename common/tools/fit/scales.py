"""How far to trust the text, and how far the regression: logits = alpha * cosines with the text + gamma * its scores.

Both numbers maximise the likelihood of labelled images, under priors that decide where there are few. The text has not
seen those images, so each is a fair test of it. The regression has, so it is tested on its leave-one-out scores.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ALPHA = 0.7  # the prior's alpha, as a share of scale * skill
GAMMA = 5.2  # the prior's gamma over log(classes), for text with a skill of 1, or for no text
LEAST_GAMMA = 0.5  # as a share of that, for text with no skill
SCALE_SPREAD = 0.5  # standard deviations of the priors: of log(scale),
ALPHA_SPREAD = 0.25  # of alpha / scale,
GAMMA_SPREAD = 0.7  # and of log(gamma)


class TextTest(NamedTuple):
    scale: float  # of the cosines, if the text were all that there is
    skill: float  # the mean probability of the right class at that scale: 0 for chance, and 1 for certainty


def total_loss(logits: Tensor, labels: Tensor) -> float:
    return F.cross_entropy(logits, labels, reduction="sum").item()


def try_text(cosines: Tensor, labels: Tensor, usual_scale: float) -> TextTest:
    def cost(log_ratio: Tensor) -> float:
        return total_loss(usual_scale * log_ratio.exp() * cosines, labels) + (log_ratio.item() / SCALE_SPREAD) ** 2 / 2

    scale = usual_scale * min(torch.linspace(-5, 1.5, 40), key=cost).exp().item()
    right = (scale * cosines).softmax(1)[range(len(labels)), labels].mean().item()
    chance = 1 / cosines.shape[1]
    return TextTest(scale, max(0.0, (right - chance) / (1 - chance)))


def best_scales(text: TextTest | None, cosines: Tensor, scores: Tensor, labels: Tensor) -> tuple[float, float]:
    """alpha and gamma, from held-out images, of which there may be none."""
    scale, skill = text or (0.0, 1.0)
    usual_share = ALPHA * skill
    usual_gamma = GAMMA * math.log(scores.shape[1]) * (LEAST_GAMMA + (1 - LEAST_GAMMA) * skill)

    def cost(share: float, steps: float) -> float:
        gamma = usual_gamma * 2**steps
        prior = ((share - usual_share) / ALPHA_SPREAD) ** 2 + (math.log(2) * steps / GAMMA_SPREAD) ** 2
        return total_loss(share * scale * cosines + gamma * scores, labels) + prior / 2

    shares = [usual_share, *(step / 10 for step in range(13))]
    share = usual_share  # alpha / scale
    steps = 0.0  # log2(gamma / usual_gamma)
    for _ in range(3):  # one number at a time
        steps = min((step / 4 for step in range(-16, 13)), key=lambda steps: cost(share, steps))
        share = min(shares, key=lambda share: cost(share, steps))
    return share * scale, usual_gamma * 2**steps
