"""What a run logs, and the curves and figures that are drawn from runs."""

import json
from pathlib import Path

import pytest
import standins
import torch
from safetensors.torch import load_file

import exp_iid
from common.commands import report
from common.data import load
from common.data.splits import with_fewer_classes
from common.report import curves, plots
from common.scoring import percent
from common.train import trainer

TINY = "--epochs 2 --limit 64 --image-size 8 --batch-size 16"


def log_of(run):
    return [json.loads(line) for line in (run.folder / "log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("command", "terms"),
    [
        ("iid --method exlg+borlan", "alignment gaussian"),
        ("shortcut --method borlan --lambda-x 2", "gaussian other_terms"),
        ("cl --method exlg --strategy derpp --tasks 2", "alignment replayed_labels replayed_logits"),
        ("da --method borlan --label-ratio 0.5 --pseudo-ce", "gaussian unlabelled pseudo_labels"),
    ],
)
def test_the_terms_add_up_to_the_loss_and_held_out_images_are_scored(experiment, command, terms):
    last = log_of(experiment(f"{command} {TINY} --val-fraction 0.2"))[-1]
    assert sum(last[name] for name in ["cross_entropy", *terms.split()]) == pytest.approx(last["loss"], rel=1e-4)
    assert {"train_accuracy", "val_accuracy"} <= last.keys()
    assert ("pseudo_label_accuracy" in last) == command.startswith("da")


def test_the_accuracies_are_those_of_the_batches_and_of_the_held_out_images(experiment, monkeypatch):
    def step(self, images, labels):
        with self.learner.model.head.register_forward_hook(lambda *given: hits.append(given[2].argmax(1) == labels)):
            take_step(self, images, labels)

    hits, take_step = [], trainer.Trainer.step
    monkeypatch.setattr(trainer.Trainer, "step", step)
    monkeypatch.setattr(trainer, "SHORT_RUN", 0)
    run = experiment(f"iid {TINY} --val-fraction 0.2")
    assert log_of(run)[1]["train_accuracy"] == pytest.approx(percent(torch.cat(hits[4:])))
    assert log_of(run)[1]["val_accuracy"] == run.record["metrics"]["accuracy"]


def test_the_log_scores_a_sample_and_the_result_all_held_out_images(experiment, monkeypatch):
    monkeypatch.setattr("common.scoring.LOGGED_IMAGES", 10)
    run = experiment("iid --epochs 1 --image-size 8 --limit 97 --val-fraction 0.2")
    assert log_of(run)[0]["val_accuracy"] == pytest.approx(round(log_of(run)[0]["val_accuracy"], -1))
    assert run.record["config"]["test_images"] == 97


def test_a_short_runs_curve_is_near_its_score_and_changes_no_weight(experiment, monkeypatch):
    command = "iid --method imlg --imlg one-token --epochs 2 --image-size 8 --limit 400 --val-fraction 0.2"  # dropout
    run = experiment(command)
    assert log_of(run)[1]["val_accuracy"] == pytest.approx(run.record["metrics"]["accuracy"], abs=6)
    monkeypatch.setattr(exp_iid, "validation", lambda *_: None)
    unwatched = experiment(command, out="unwatched")
    torch.testing.assert_close(*(load_file(x.folder / "model.safetensors") for x in (run, unwatched)), rtol=0, atol=0)


def test_test_images_are_not_watched_and_right_guesses_are_counted(experiment, monkeypatch):
    monkeypatch.setattr("exp_da.pseudo_labels", lambda logits, _: torch.zeros(len(logits), 2, dtype=torch.long))
    (entry,) = log_of(experiment("da --target noisy --pseudo-ce --steps 2 --image-size 8 --limit 0"))
    zeros = percent(load("digits", Path()).train.labels == 0)
    assert "val_accuracy" not in entry and entry["pseudo_label_accuracy"] == pytest.approx(zeros)


def test_curves_pool_finished_and_unfinished_seeds(experiment, blank_figures, monkeypatch, tmp_path, capsys):
    def end_epoch(self, **measures):
        end(self, **measures)
        raise KeyboardInterrupt

    whole = log_of(experiment(f"iid --method exlg {TINY}"))
    end = trainer.Trainer.end_epoch
    monkeypatch.setattr(trainer.Trainer, "end_epoch", end_epoch)
    with pytest.raises(KeyboardInterrupt):
        experiment(f"iid --method exlg {TINY} --seed 1")
    (stopped,) = tmp_path.glob("runs/iid/*seed1*/log.jsonl")
    first = sorted([whole[0]["alignment"], json.loads(stopped.read_text())["alignment"]])
    stopped.write_text(stopped.read_text() + '{"epoch": 2, "lo')

    drawn = []
    draw = curves.draw
    monkeypatch.setattr(curves, "draw", lambda path, series, title: (drawn.append(series), draw(path, series, title)))
    capsys.readouterr()
    report.main(["curves", "--out", str(tmp_path / "runs")])
    assert Path(capsys.readouterr().out.strip()).with_suffix(".pdf").exists()
    ((label, logs),) = drawn[0].items()
    epochs, middle, low, high = curves.band(logs, "alignment")
    assert label.startswith("ExLG") and label.endswith("2 seeds") and epochs == [1, 2]
    assert (low[0], high[0], middle) == (*first, pytest.approx([sum(first) / 2, whole[1]["alignment"]]))


def test_figure_3_has_one_row_of_input_and_one_for_each_method(experiment, blank_figures, monkeypatch, tmp_path):
    standins.write_celeba(tmp_path / "data")
    for method in "exlg --seed 1", "baseline":
        experiment(f"shortcut --dataset celeba --preset small --epochs 1 --limit 32 --image-size 16 --method {method}")
    drawn = []
    monkeypatch.setattr(plots, "sheet", lambda path, rows, *rest: (drawn.append(rows), path.write_text("drawn")))
    (tmp_path / "runs/figures").mkdir()
    report.main(["figure3", "--out", str(tmp_path / "runs")])
    assert list(drawn[0]) == ["input", "Baseline", "ExLG"]
    for method in "Baseline", "ExLG":  # each is half the input, and half a colour
        colours = 2 * drawn[0][method] - drawn[0]["input"]
        assert colours.min() > -1e-6 and colours.max() < 1 + 1e-6


def test_a_method_keeps_its_colour_among_any_others():
    alone, among = plots.line_styles(["ImLG"]), plots.line_styles(["mine", "ImLG, lr 1", "ExLG", "ImLG, lr 2"])
    assert alone[0]["color"] == among[1]["color"] == among[3]["color"] and len({x["color"] for x in among}) == 3
    assert among[1]["linestyle"] != among[3]["linestyle"]


def test_fewer_classes_keep_their_images_and_names():
    data = load("digits", Path())
    few, more = with_fewer_classes(data, 3), with_fewer_classes(data, 5)
    assert set(few.classes) < set(more.classes)
    for whole, cut in (data.test, few.test), (data.domains["noisy"].train, few.domains["noisy"].train):
        named = {name: data.classes[label] for name, label in zip(whole.names, whole.labels)}
        assert [named[name] for name in cut.names] == [few.classes[label] for label in cut.labels]
        assert len(cut) == sum(name in few.classes for name in named.values())
