"""What each release stored still opens. releases/ has files that they wrote, and the commands that made them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from common import load_model
from common.commands import report
from common.records import read_record

RELEASES = Path(__file__).parent / "releases"


def stored(kind):
    made = {path.parent: json.loads(path.read_text()) for path in sorted(RELEASES.glob("*/made.json"))}
    runs = [(folder, run) for folder, runs in made.items() for run in runs if kind in run]
    return pytest.mark.parametrize(("release", "run"), runs, ids=[folder.name for folder, _ in runs])


@stored("logits")
def test_a_model_predicts_as_it_did_and_its_record_is_reported(release, run, capsys):
    model = load_model(release / run["folder"])
    images = torch.linspace(0, 1, 3 * model.image_size**2).view(1, 3, model.image_size, -1)
    assert model(images)[0].tolist() == pytest.approx(run["logits"], abs=1e-4)
    report.main([str(release)])
    assert f"{run['accuracy']:.2f}" in capsys.readouterr().out


def test_a_short_run_is_found_and_says_that_it_is_outdated_as_does_a_test_of_it(experiment, tmp_path, capsys):
    shutil.copytree(RELEASES / "82be98d/runs", tmp_path / "runs")
    run = json.loads((RELEASES / "82be98d/made.json").read_text())[0]
    assert experiment(run["command"]).folder == tmp_path / run["folder"]
    said = capsys.readouterr().err
    assert "already finished" in said and "BatchNorm" in said and "--overwrite" in said
    experiment(f"pgd --limit 20 --eps 1 --steps 1 --model {tmp_path / run['folder']}")
    assert "BatchNorm" in capsys.readouterr().err
    experiment(f"{run['command']} --overwrite")
    assert "outdated" not in read_record(tmp_path / run["folder"] / "result.json")["env"]


@pytest.mark.parametrize(
    ("config", "is_outdated"),
    [
        ({"train_images": 5000, "batch_size": 128}, True),
        ({"train_images": 50_000, "batch_size": 128}, False),
        ({"train_images": 129, "batch_size": 128}, False),
        ({"train_images": 40, "batch_size": 128}, False),
        ({"train_images": 5000, "batch_size": 128, "views": 1}, False),
        ({"train_images": 5000, "strategy": "er"}, True),
        ({"train_images": 50_000, "strategy": "er"}, False),
        ({"train_images": 50_000, "strategy": "er", "dataset": "photos"}, True),
        ({"train_images": 5020, "strategy": "joint"}, False),
    ],
)
def test_a_run_whose_epochs_ended_on_a_few_images_is_outdated(config, is_outdated, tmp_path):
    record = json.loads(next(RELEASES.glob("82be98d/runs/iid/*/result.json")).read_text())
    record["config"] |= {"dataset": "cifar10", "epochs": 1000, "batch_size": 32, "tasks": list("abcde")} | config
    (tmp_path / "result.json").write_text(json.dumps(record))
    assert ("outdated" in read_record(tmp_path / "result.json")["env"]) == is_outdated


@stored("losses")
def test_a_stopped_run_resumes_to_that_releases_losses(release, run, experiment, tmp_path):
    shutil.copytree(release / "runs", tmp_path / "runs")
    resumed = experiment(f"{run['command']} --device cpu")
    log = [json.loads(line) for line in (resumed.folder / "log.jsonl").read_text().splitlines()]
    assert resumed.folder == tmp_path / run["folder"] and log[0] == run["first_epoch"]
    assert [entry["loss"] for entry in log] == pytest.approx(run["losses"], rel=1e-3)
