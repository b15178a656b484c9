"""`gather=True` under DistributedDataParallel on two processes, against float64 on one."""

import copy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from loss_cases import UPSTREAM, assert_matches, exact_alignment, exact_gaussian, exact_mixed_gaussian, make_batch
from torch import nn

from common.losses import AlignmentLoss, LanguageLoss, build

ROWS = 21


class Heads(nn.Module):
    """From an input to its features, its embedding and its own text vector."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(36, 12 + 20 + 8)

    def forward(self, x):
        return self.linear(x).split([12, 20, 8], 1)


def step(model, inputs, losses):
    model.zero_grad()
    values = losses(*model(inputs))
    (UPSTREAM[0] * values[0] + UPSTREAM[1] * values[1]).backward()
    return [*(value.detach() for value in values), *(weight.grad for weight in model.parameters())]


def compare(own):
    torch.manual_seed(0)
    batch, heads = make_batch(ROWS), Heads()
    soft, wide = batch.mixed(), copy.deepcopy(heads).double()
    batch = replace(batch, labels=batch.labels.masked_fill(torch.arange(ROWS) % 5 == 0, -100))
    x, y, rows, every = batch.features, batch.labels, batch.text_rows, torch.arange(ROWS)
    model = nn.parallel.DistributedDataParallel(heads)
    both, alone = LanguageLoss(batch.text, batch.mean, batch.var, gather=True), AlignmentLoss(gather=True)
    pairs = [
        (
            lambda f, e, _: both(f, e, y[own], rows[own]),
            lambda f, e, _: (exact_alignment(f, rows, batch.text), exact_gaussian(e, y, batch.mean, batch.var)),
        ),
        (
            lambda f, e, _: both(f, e, soft.labels[own], soft.text_rows[own]),
            lambda f, e, _: (
                exact_alignment(f, every, soft.text_rows.double() @ batch.text.double()),
                exact_mixed_gaussian(e, soft.labels, batch.mean, batch.var),
            ),
        ),
        (
            lambda f, _, text: (alone(f, text=text), alone(f, text=x[own])),  # text that is trained, and frozen text
            lambda f, _, text: (exact_alignment(f, every, text), exact_alignment(f, every, x)),
        ),
    ]
    for shared, whole in pairs:
        assert_matches(step(model, x[own], shared), step(wide, x.double(), whole))


def test_two_processes_give_the_losses_and_gradients_of_one(tmp_path):
    build.cpu_library()
    code = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import test_gather; test_gather.main()"
    commands = [[sys.executable, "-c", code, str(rank), str(tmp_path / "store")] for rank in range(2)]
    ranks = [subprocess.Popen(command, cwd=build.PACKAGE.parent) for command in commands]
    try:
        assert [process.wait(timeout=200) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


def main():
    rank = int(sys.argv[1])
    dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 2), rank=rank, world_size=2)
    for first in 10, 4, 0:  # the first rank's share of the rows
        compare(slice(first, None) if rank else slice(first))
    dist.destroy_process_group()
