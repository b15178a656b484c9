"""examples/minimal.py, which shares no model, loop or optimiser with the scripts, against exp_iid.py."""

import ast
import json
import runpy
import sys
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import common
from common.train.trainer import Trainer

EXAMPLE = Path(__file__).parents[1] / "examples/minimal.py"


@pytest.fixture
def minimal(monkeypatch):
    monkeypatch.setitem(sys.modules, "langguide", common)  # this checkout, whatever is installed
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.mark.parametrize("method", ["baseline", "exlg", "imlg", "borlan"])
def test_from_the_same_weights_and_batches_its_losses_are_the_scripts(
    minimal, experiment, monkeypatch, tmp_path, method
):
    first_weights, batches, losses, step = [], [], [], Trainer.step

    def watched(trainer, images, labels):
        if not batches:
            first_weights.extend(deepcopy(list(trainer.learner.parameters())))
        batches.append((images, labels))
        before = trainer.epoch_loss.item()
        step(trainer, images, labels)
        losses.append(trainer.epoch_loss.item() - before)

    monkeypatch.setattr(Trainer, "step", watched)
    (tmp_path / "text.json").write_text(json.dumps(minimal.DESCRIPTIONS))
    experiment(f"iid --method {method} --epochs 2 --limit 128 --device cpu --descriptions", tmp_path / "text.json")

    model = minimal.Model(method).to(memory_format=torch.channels_last)  # the scripts', which rounds as they do
    with torch.no_grad():
        for parameter, weight in zip(model.parameters(), first_weights, strict=True):
            parameter.copy_(weight)
    assert len(losses) == 4 and minimal.train(model, batches) == pytest.approx(losses, rel=2e-3)


def test_it_learns_digits(minimal, capsys):
    minimal.main(["--method", "imlg"])
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 90


def test_it_uses_only_public_names():
    imports = [node for node in ast.walk(ast.parse(EXAMPLE.read_text())) if isinstance(node, ast.ImportFrom)]
    (ours,) = (node for node in imports if node.module.startswith(("langguide", "common")))
    assert ours.module == "langguide" and {alias.name for alias in ours.names} <= set(common.__all__)
