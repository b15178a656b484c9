"""The loss benchmark's rivals, its arithmetic, and its record. Nothing here is timed."""

import json
import sys

import pytest
import torch
from loss_cases import exact_alignment, make_batch

from benchmarks import bench_losses, losses_report
from common.system.errors import UserError


@pytest.mark.parametrize("rival", [bench_losses.plain_alignment, bench_losses.linear_alignment])
def test_both_rivals_compute_the_alignment_loss(rival):
    batch = make_batch()
    exact = exact_alignment(batch.features.double(), batch.labels, batch.text)
    assert float(rival(batch.features, batch.labels, batch.text @ batch.text.T)) == pytest.approx(float(exact), 1e-5)


def test_the_op_is_held_against_the_faster_eager_form():
    for square, linear in (30, 80), (80, 30):
        case = {"microseconds": {"fused": [10] * 3, "eager": [square] * 3, "eager linear": [linear] * 3}}
        assert losses_report.speedup(case, "eager") == 3


@pytest.mark.parametrize("loss", ["alignment", "gaussian"])
def test_each_contender_has_its_error_beside_its_time(loss, monkeypatch):
    monkeypatch.setattr(bench_losses, "class_text", lambda classes: torch.randn(classes, 8))
    monkeypatch.setattr(bench_losses, "time_steps", lambda steps, *_: {name: [90, 100, 110] for name in steps})
    torch.manual_seed(0)
    case = bench_losses.measure(bench_losses.Case(loss, 32, 64, 10, "bfloat16"), torch.device("cpu"), 0, False)
    errors = case["errors"]
    assert errors["eager"]["loss"] < 1e-6 < errors["eager bfloat16"]["loss"]
    assert 1e-3 < errors["eager"]["gradient"] < errors["eager bfloat16"]["gradient"]  # both are rounded to bfloat16
    errors["eager bfloat16"] = {"loss": 2e-5, "gradient": 3e-3}
    table = losses_report.case_table([case], 1, 1e12)
    assert "| 100 ±10% (2.0e-05, 3.00e-03) |" in table and "| x eager bfloat16 |" in table


@pytest.mark.parametrize("loss", ["alignment", "gaussian"])
def test_the_survey_holds_the_op_against_its_fallback(loss, monkeypatch):
    monkeypatch.setattr(bench_losses, "time_steps", lambda *_: {"fused": [10] * 3, "torch": [25] * 3})
    case = bench_losses.measure_fallback((loss, 12, 8, 8, 1000), torch.device("cpu"), 0)
    assert f"| {loss} | 12, 8, 8, 1,000 | 10.0 ±0% | 25.0 ±0% | 2.50 |" in losses_report.survey_table([case])


def test_a_wrong_rival_is_refused(monkeypatch):
    monkeypatch.setattr(bench_losses, "bfloat16_gaussian", lambda x, *_, rounded: x.float().square().mean())
    with pytest.raises(UserError, match="eager bfloat16 differs from the reference"):
        bench_losses.contenders(bench_losses.Case("gaussian", 32, 64, 10, "bfloat16"), torch.device("cpu"), False)


def test_a_run_that_is_stopped_keeps_the_cases_it_finished(tmp_path, monkeypatch):
    done = []

    def time_steps(steps, device, seconds):
        if len(done) == 2:
            raise SystemExit
        done.append(steps)
        return {name: [90, 100, 110] for name in steps}

    monkeypatch.setattr(bench_losses, "time_steps", time_steps)
    monkeypatch.setattr(bench_losses, "peak_rate", lambda device: 1e12)
    monkeypatch.setattr(bench_losses, "class_text", lambda classes: torch.randn(classes, 8))
    monkeypatch.setattr(sys, "argv", ["bench_losses.py", "--quick", "--out", str(tmp_path)])
    with pytest.raises(SystemExit):
        bench_losses.main()
    assert [case["rows"] for case in json.loads((tmp_path / "losses-cpu.json").read_text())["cases"]] == [64, 128]
    table = (tmp_path / "losses-cpu.md").read_text()
    assert "| 25% |" in table and "had not finished" in table  # 3 x 128^2 x 512 operations in 100 microseconds
    assert (tmp_path / "losses-cpu.png").exists()
