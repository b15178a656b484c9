"""One training step: forward, backward and the update, none of which waits for the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import autocast, choose_precision
from ..ranks import world_size
from ..recipes import ADAMW
from ..runs import Run
from ..settings import Settings
from .graphs import replayed
from .learner import Learner


def make_optimizer(args: Settings, learner: Learner) -> torch.optim.Optimizer:
    device = learner.model.device
    trained = [(name, parameter) for name, parameter in learner.named_parameters() if parameter.requires_grad]
    base = [parameter for name, parameter in trained if name.startswith(("model.backbone.", "method."))]
    head = [parameter for name, parameter in trained if not name.startswith(("model.backbone.", "method."))]
    groups = [{"params": base, "scale": 1}, {"params": head, "scale": args.head_lr_scale}]
    if args.compile:  # a graph would hold on to a Python float
        groups = [group | {"lr": torch.zeros((), device=device)} for group in groups]
    if args.optimizer == "adamw":
        options: dict[str, Any] = ADAMW | {"weight_decay": args.weight_decay, "capturable": args.compile}
        return torch.optim.AdamW(groups, args.lr, **options, fused=True)

    # Only the fused update reads its rate, and whether float16 overflowed, on the device.
    fused = args.compile or choose_precision(args.precision, device) == torch.float16
    options = {"momentum": args.momentum, "nesterov": args.nesterov, "weight_decay": args.weight_decay}
    optimizer = torch.optim.SGD(groups, args.lr, **options, fused=fused, foreach=not fused)
    if fused and args.momentum:  # if its first step overflows, it leaves these uninitialised
        for parameter in base + head:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate * group["scale"])
        else:
            group["lr"] = rate * group["scale"]


def across_ranks(learner: Learner, device: torch.device) -> nn.Module:
    if device.type != "cuda":
        return nn.parallel.DistributedDataParallel(learner)
    from timm.layers import convert_sync_batchnorm  # torch's would drop the activation of timm's norm layers

    convert_sync_batchnorm(learner.model.backbone)
    return nn.parallel.DistributedDataParallel(learner, [device])


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def make_step(
    run: Run,
    learner: Learner,
    objective: Callable[..., Tensor],
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    total: Tensor,
    replayable: bool,
) -> Callable[..., None]:
    """`step(images, *rest)` trains on one batch, and adds its loss to `total`."""
    precision, graphs = run.precision, run.args.compile and has_graphs(run.device)
    one_graph = graphs and replayable and world_size() == 1
    network: Any = across_ranks(learner, run.device) if world_size() > 1 else learner
    if run.args.compile:
        network = torch.compile(network, mode="reduce-overhead" if graphs and not one_graph else None)

    def step(images: Tensor, *rest: Any) -> None:
        with autocast(run.device, precision):
            loss = objective(network(images), *rest)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        total.add_(loss.detach())

    return replayed(step, [run.device_generator, learner.method.generator]) if one_graph else step
