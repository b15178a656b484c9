"""The optimiser, and the schedules of its learning rate."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..settings import Settings
from ..system.devices import choose_precision
from .learner import Learner

# The learning rate's factor at a step, of so many.
SCHEDULES: dict[str, Callable[[int, int], float]] = {
    "constant": lambda step, steps: 1.0,
    "cosine": lambda step, steps: (1 + math.cos(math.pi * step / steps)) / 2,
    "step": lambda step, steps: 0.1 ** (9 * step // (2 * steps)),  # a tenth as large after every 6,000 of 27,000
    "inverse": lambda step, steps: (1 + 0.0003 * step) ** -0.75,
}


def parameter_groups(args: Settings, learner: Learner) -> list[dict[str, Any]]:
    """The backbone and the method's own layers, and then the head. `scale` multiplies a group's learning rate."""
    base = []
    head = []
    for name, parameter in learner.named_parameters():
        if not parameter.requires_grad:
            continue
        if name.startswith(("model.backbone.", "method.")):
            base.append(parameter)
        else:
            head.append(parameter)
    return [{"params": base, "scale": 1}, {"params": head, "scale": args.head_lr_scale}]


def make_optimizer(args: Settings, learner: Learner) -> torch.optim.Optimizer:
    device = learner.model.device
    groups = parameter_groups(args, learner)
    capturable = args.cuda_graph or args.compile
    if capturable:  # a graph would hold on to a Python float
        for group in groups:
            group["lr"] = torch.zeros((), device=device)

    if args.optimizer == "adamw":
        return torch.optim.AdamW(
            groups, args.lr, args.betas, args.adamw_eps, args.weight_decay, capturable=capturable, fused=True
        )

    # Only the fused update reads its rate, and whether float16 overflowed, on the device.
    fused = capturable or choose_precision(args.precision, device) == torch.float16
    optimizer = torch.optim.SGD(
        groups,
        args.lr,
        momentum=args.momentum,
        nesterov=args.nesterov,
        weight_decay=args.weight_decay,
        fused=fused,
        foreach=not fused,
    )
    if fused and args.momentum:  # if its first step overflows, it leaves these uninitialised
        for group in groups:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate * group["scale"])
        else:
            group["lr"] = rate * group["scale"]
