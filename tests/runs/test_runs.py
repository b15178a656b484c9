"""Run folders: skipping, resuming, and what is left after a failure."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import exp_iid
from common import runs
from common.runs import environment
from common.runs.keys import Key
from common.system.errors import UserError
from common.train import checkpoints, progress, trainer

TINY = "--limit 120 --image-size 8 --batch-size 16"


def stop_at(monkeypatch, step, action):
    """Do `action` as that step begins, counting from 1."""
    steps, set_rate = iter(range(1, 10**6)), trainer.set_rate
    monkeypatch.setattr(trainer, "set_rate", lambda *args: (next(steps) == step and action(), set_rate(*args)))


def interrupt():
    raise KeyboardInterrupt


def preempt():
    os.kill(os.getpid(), signal.SIGUSR1)


def losses(run):
    return [json.loads(line)["loss"] for line in (run.folder / "log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("command", "action"),
    [
        ("iid --method imlg --imlg one-token --epochs 2", interrupt),  # dropout
        ("iid --method exlg --epochs 2 --precision float16", preempt),  # the loss scaler
        ("cl --method exlg --strategy derpp --buffer 20 --epochs 2 --tasks 3", preempt),
        ("da --method borlan --label-ratio 0.2 --steps 16 --augment strong", interrupt),
        ("da --method borlan --label-ratio 0.2 --steps 16", preempt),  # in the middle of a pass of pseudo-labels
    ],
)
def test_a_stopped_run_resumes_to_the_same_result(experiment, monkeypatch, capsys, command, action):
    whole = experiment(f"{command} {TINY}", out="whole")
    stop_at(monkeypatch, 11, action)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        experiment(f"{command} {TINY}")
    resumed = experiment(f"{command} {TINY}")
    assert ("after step 11" if action is preempt else "resuming") in capsys.readouterr().err
    assert resumed.record["metrics"] == whole.record["metrics"] and losses(resumed) == losses(whole)
    weights = [load_file(run.folder / "model.safetensors") for run in (whole, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert not resumed.checkpoint.exists()


@pytest.mark.parametrize(("epoch", "saves"), [(0.1, 2), (1, 16), (100, 1000)])
def test_saving_follows_the_first_epoch_and_then_takes_under_2_percent(monkeypatch, epoch, saves):
    clock, saved = SimpleNamespace(now=0.0, monotonic=lambda: clock.now), []
    monkeypatch.setattr(checkpoints, "time", clock)
    save_if_due = checkpoints.now_and_then(lambda: (saved.append(clock.now), setattr(clock, "now", clock.now + 1)))
    for _ in range(1000):
        clock.now += epoch
        save_if_due()
    assert saved[0] == epoch and len(saved) == saves and len(saved) - 1 < 0.02 * clock.now


def test_a_finished_run_is_skipped_and_other_code_is_named(experiment, monkeypatch, capsys):
    first = experiment(f"iid --epochs 1 {TINY}")
    monkeypatch.setattr("common.train.learner.Learner", None)
    assert experiment(f"iid --epochs 1 {TINY} --lm ignored --lr 0.1 --data elsewhere").record == first.record
    assert "--overwrite" not in capsys.readouterr().err
    monkeypatch.setattr(environment, "project_hash", lambda: "other")
    experiment(f"iid --epochs 1 {TINY}")
    assert "iid --overwrite" in capsys.readouterr().err


def test_changed_descriptions_make_a_new_run(experiment, make_learner, tmp_path):
    folders = set()
    for word in ("round", "thin"):
        (tmp_path / "text.json").write_text(json.dumps({name: f"{word} {name}" for name in make_learner()[1].classes}))
        folders.add(experiment(f"iid --method exlg --epochs 1 {TINY} --descriptions", tmp_path / "text.json").folder)
    assert len(folders) == 2


@pytest.mark.parametrize("damage", [lambda data: data[:999], lambda data: data[:400_000] + b"flip" + data[400_004:]])
def test_a_damaged_checkpoint_is_named_and_the_earlier_result_survives(experiment, monkeypatch, damage):
    run = experiment(f"iid --epochs 2 {TINY}")
    before = (run.folder / "result.json").read_text()
    stop_at(monkeypatch, 11, interrupt)
    with pytest.raises(KeyboardInterrupt):
        experiment(f"iid --epochs 2 {TINY} --overwrite")
    run.checkpoint.write_bytes(damage(run.checkpoint.read_bytes()))
    with pytest.raises(UserError, match=r"checkpoint.pt is damaged.*--overwrite"):
        experiment(f"iid --epochs 2 {TINY}")
    assert (run.folder / "result.json").read_text() == before
    assert experiment(f"iid --epochs 2 {TINY} --overwrite").record["metrics"] == run.record["metrics"]


def test_a_full_disk_leaves_the_last_checkpoint_whole(experiment, monkeypatch, capsys):
    write = Path.write_bytes
    monkeypatch.setattr(checkpoints, "SAVING_SHARE", 1)

    def half(path, data):
        write(path, data[:100])
        raise OSError(28, "No space left on device")

    stop_at(monkeypatch, 11, lambda: monkeypatch.setattr(Path, "write_bytes", half))
    with pytest.raises(UserError, match="No space left"):
        experiment(f"iid --epochs 2 {TINY}")
    monkeypatch.undo()
    run = experiment(f"iid --epochs 2 {TINY}")
    assert "after step 8" in capsys.readouterr().err and len(losses(run)) == 2
    assert [path.name for path in run.folder.glob(".*") if path.name != ".lock"] == []


def test_two_jobs_that_need_one_run_do_its_work_once(tmp_path):
    args = exp_iid.parse(["--out", str(tmp_path), "--device", "cpu"])
    config, calls = {"dataset": "d", "method": "m", "preset": "small", "seed": 0}, []

    def job(_):
        with runs.open_run(args, "iid", Key(config, [], {}, {})) as run:
            if not run.is_finished:
                calls.append(torch.randn(600, 600).svd())  # long enough for the other job to arrive
                runs.finish(run, {"accuracy": len(calls)})
        return run.record["metrics"]

    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(job, range(2)))
    assert both == [{"accuracy": 1}] * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device cuda:99", "--device cuda:.*--device cpu"),
        ("--device gpu", "cpu, cuda"),
        ("--dataset cifar-ten", "cifar10, cifar100"),
        ("--backbone resnet19", "resnet18.*timm"),
        ("--fraction 0.001", "--fraction 0.001 leaves 10 classes empty"),
        ("--method imlg --text-control shuffled", "--imlg no-block"),
        ("--freeze --no-pretrained", "--freeze"),
    ],
)
def test_bad_settings_name_the_flag_and_leave_no_result(experiment, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        experiment(f"iid --epochs 2 {TINY} {flags}")
    assert not list(tmp_path.rglob("result.json"))


@pytest.mark.parametrize(
    ("command", "message"),
    [("iid --method clip", "imlg"), ("cl --buffer -1", "from 0 to"), ("iid --lr nan", "above 0")],
)
def test_bad_flags_say_what_is_valid(experiment, capsys, command, message):
    with pytest.raises(SystemExit):
        experiment(command)
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_paper_run_on_a_cpu_warns_before_its_first_step(experiment, monkeypatch, capsys):
    clock = iter(range(0, 10**6, 5))
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    stop_at(monkeypatch, 1, interrupt)
    with pytest.raises(KeyboardInterrupt):
        experiment("iid --preset paper --image-size 8 --device cpu")
    assert "hours on this CPU: use a GPU, or --preset small" in capsys.readouterr().err


def test_tensorboard_gets_the_logged_losses(experiment):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = experiment(f"iid --epochs 2 {TINY} --tensorboard")
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(losses(run))


def test_a_run_needs_no_program_on_the_path(experiment, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(environment, "software", environment.software.__wrapped__)
    assert experiment(f"iid --epochs 1 {TINY}").record["env"]["commit"] is None
