"""The estimates of what a command costs, against the operations that PyTorch counts while it runs."""

import sys

import pytest
from test_scripts import listed, script
from tiny_backbones import write_backbone
from torch.utils.flop_counter import FlopCounterMode

from common.claims import cost
from common.claims.sizes import SIZES
from common.data.benchmarks import BENCHMARKS


def cost_of(lines):
    return cost.cost_of(cost.jobs_in(lines))


@pytest.mark.parametrize(
    "command",
    [
        "iid --epochs 2 --limit 300",
        "shortcut --method imlg --epochs 2 --limit 300",
        "cl --strategy derpp --epochs 2 --limit 320 --tasks 2 --batch-size 16",
        "da --method borlan --label-ratio 0.1 --steps 8 --limit 96",
        "da --label-ratio 1 --epochs 6 --limit 240",
    ],
)
def test_an_estimate_is_within_a_tenth_of_the_count(experiment, monkeypatch, command):
    monkeypatch.setattr("common.train.trainer.SHORT_RUN", 0)
    command += " --device cpu --image-size 8"
    with pytest.raises(SystemExit):  # the language model runs once, and is not counted
        experiment(f"{command} --prepare")
    with FlopCounterMode(display=False) as counter:
        experiment(command)
    name, _, flags = command.partition(" ")
    assert 1e15 * cost_of([f"python exp_{name}.py {flags}"]).petaflops == pytest.approx(counter.get_total_flops(), 0.1)


def test_a_model_that_two_commands_need_is_trained_once():
    train, test = (f"python exp_{name}.py --dataset tinyimagenet" for name in ("iid", "ood"))
    assert cost_of([train]).petaflops < cost_of([test]).petaflops == cost_of([train, test]).petaflops


def test_the_sizes_are_those_that_the_loaders_call_complete():
    for name, size in SIZES.items():
        assert BENCHMARKS[name][1] == (size.train if name in ("officehome", "pacs") else size.train + size.test)


def test_a_script_lists_its_commands_and_says_their_cost():
    done = script("figure8", "--cost", PYTHON=sys.executable, TFLOPS="2.5")
    assert done.stdout.splitlines() == listed("figure8", PYTHON=sys.executable)
    assert "6 commands" in done.stderr and "0.17 GB" in done.stderr and "hours at 2.5 TFLOP/s" in done.stderr


def test_a_transformers_backbone_has_a_cost(tmp_path):
    write_backbone("vit", tmp_path)
    short, long = (cost_of([f"python exp_iid.py --backbone {tmp_path} --epochs {n}"]).petaflops for n in (10, 20))
    assert long / short == pytest.approx(2, 0.01)
