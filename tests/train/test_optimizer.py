"""The learning rates, against PyTorch's own schedulers."""

import json

import pytest
import torch
from torch.optim import lr_scheduler

from common.train.optimizer import SCHEDULES, make_optimizer, set_rate


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        ("cosine", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 270)),
        ("step", lambda optimizer: lr_scheduler.StepLR(optimizer, 60, 0.1)),
    ],
)
def test_schedules(name, scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = scheduler(optimizer)
    for step in range(270):
        assert SCHEDULES[name](step, 270) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_the_inverse_schedule_is_an_eighth_at_step_50_000():
    assert SCHEDULES["inverse"](50_000, 50_000) == pytest.approx((1 + 15) ** -0.75) == 1 / 8


def test_a_run_follows_its_schedule(experiment):
    run = experiment("iid --epochs 3 --limit 20 --image-size 8 --lr 0.2")
    rates = [json.loads(line)["lr"] for line in (run.folder / "log.jsonl").read_text().splitlines()]
    assert rates == pytest.approx([0.2, 0.15, 0.05])


def test_a_pretrained_models_head_learns_ten_times_as_fast(make_learner):
    learner, _ = make_learner("--pretrained --image-size 32 --method borlan")
    optimizer = make_optimizer(learner.args, learner)
    set_rate(optimizer, 0.5)
    rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    faster = {name for name, parameter in learner.named_parameters() if rates[parameter] == 5}
    assert faster == {"model.head.weight", "model.head.bias"} and set(rates.values()) == {0.5, 5}
