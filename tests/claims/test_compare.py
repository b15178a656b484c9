"""`langguide compare`, and its intervals."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import standins
from scipy.stats import norm, ttest_1samp
from tiny_backbones import write_backbone

import exp_iid
from common import load_model
from common.commands import compare
from common.report.stats import Difference
from common.system.errors import UserError
from common.tools.intervals import accuracy_interval, gain


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, jobs_in_process):
    """Compares on a tiny DINOv2, which has no ImageNet head and no text tower."""
    monkeypatch.chdir(tmp_path)
    write_backbone("dinov2", tmp_path / "net")
    standins.write_class_folders(tmp_path / "photos", ["cat", "dog", "owl"], count=10)
    rows = [f"{path},{path.parent.name},{i % 2}" for i, path in enumerate(sorted(Path().glob("photos/*/*")))]
    Path("list.csv").write_text("\n".join(["path,label,group", *rows]))

    def run(flags):
        compare.main(f"list.csv --backbone ./net --image-size 16 --seeds 2 --epochs 1 {flags}".split())
        return capsys.readouterr()

    return run


def configs(pattern):
    return [json.loads(path.read_text())["config"] for path in Path().glob(f"{pattern}/result.json")]


def test_every_arm_that_can_run_gets_the_same_search_and_only_the_best_keeps_a_model(run):
    said = run("--methods bridge exlg imlg fit")
    assert all(f"{method} is left out" in said.out for method in ("bridge", "imlg", "fit")) and "one token" in said.out
    assert "worst group" in said.out and "exlg, shuffled text" in said.out
    searched = [config for config in configs("runs/iid/*") if "tune_fraction" in config]
    tested = [config for config in configs("runs/iid/*") if "tune_fraction" not in config]
    assert len(searched) == 2 * 8 and {(x["train_images"], x["test_images"]) for x in searched} == {(18, 6)}
    assert len({config.get("lambda_align") for config in searched}) > 2
    assert len(tested) == 3 * 2 and {x["train_images"] for x in tested} == {24}
    (model,) = Path().glob("runs/**/model.safetensors")
    assert said.out.split()[-1] == str(model.parent) and load_model(model.parent).classes == ["cat", "dog", "owl"]
    with pytest.raises(UserError, match="holds runs"):
        compare.main(["runs"])


def test_the_model_that_is_delivered_is_the_best_on_held_out_images(run, monkeypatch):
    def read_arm(*arguments):
        found = measure(*arguments)
        is_baseline = found.args.method == "baseline"
        return found._replace(hits=found.hits | is_baseline, held_out=10 if is_baseline else 20)

    measure = compare.read_arm
    monkeypatch.setattr(compare, "read_arm", read_arm)
    assert "-exlg-small" in run("--methods exlg --no-search").out.split()[-1]


def test_overwrite_delivers_a_model_on_the_new_backbone(run):
    before = load_model(run("--methods exlg --no-search").out.split()[-1]).weights_key
    write_backbone("vit", Path("net"))
    assert load_model(run("--methods exlg --no-search --overwrite").out.split()[-1]).weights_key != before


def test_imlgs_control_is_as_deep_as_imlg(run):
    assert "imlg, LM-Rand" in run("--methods imlg --no-search --no-freeze").out
    arms = {(config["imlg"], config["lm_rand"]) for config in configs("runs/iid/*imlg*")}
    assert arms == {("block", False), ("block", True)}


def test_two_seeds_raise_a_false_alarm_at_most_one_time_in_twenty():
    """The seeds differ by more than the test images do."""
    draw = np.random.default_rng(0)
    alarms = []
    for _ in range(1000):
        first, second = draw.random((2, 2, 2000)) < draw.normal(0.7, 0.03, (2, 2, 1))
        found = gain(first, second)
        alarms.append(found.low > 0 or found.high < 0)
    assert np.mean(alarms) <= 0.05


def test_the_search_sees_no_image_that_is_scored():
    def images(*flags):
        return exp_iid.setup(exp_iid.parse(["--val-fraction", "0.2", *flags]), exp_iid.Classification)[1]

    data, search = images(), images("--tune-fraction", "0.2")
    assert sorted(search.train.names + search.test.names) == sorted(data.train.names)


def test_seeds_that_disagree_widen_the_interval_to_students():
    accuracies = np.array([60, 70, 75, 80])
    hits = np.arange(100_000) % 100 < accuracies[:, None]
    assert accuracy_interval(hits)[1:] == pytest.approx(ttest_1samp(accuracies, 0).confidence_interval(), abs=0.1)


def test_the_search_can_be_turned_off_and_no_interval_is_empty(run):
    rows = list(csv.DictReader(io.StringIO(run("--methods exlg --no-search --format csv").out)))
    ends = [json.loads(row["accuracy"].partition(" ")[2]) for row in rows]
    assert len(rows) == 3 and all(low < high for low, high in ends)
    assert len({config["lr"] for config in configs("runs/iid/*")}) == 1


def test_one_seeds_interval_is_agresti_and_coulls():
    centre = (900 + 2) / (1000 + 4)
    margin = norm.ppf(0.975) * (centre * (1 - centre) / 1004) ** 0.5
    expected = 90, 100 * (centre - margin), 100 * (centre + margin)
    assert accuracy_interval(np.arange(1000) < 900) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("unit", [1, 5])
def test_equal_arms_are_told_apart_at_most_one_time_in_twenty(unit):
    """Each arm suits its own images, whatever the seed, and the images of one unit are alike."""
    draw, units, alarms = np.random.default_rng(0), np.arange(100) // unit, []
    for _ in range(300):
        suits = draw.normal(size=(5, 1, 100))[:, :, units] + 0.2 * draw.normal(size=(5, 3, 1))
        baseline, *arms = suits + 0.3 * draw.normal(size=(5, 3, 100)) > -0.5
        found = [gain(arm, baseline, units, comparisons=4) for arm in arms]
        alarms.append(any(x.low > 0 or x.high < 0 for x in found))
    assert np.mean(alarms) <= 0.06
    assert gain(np.arange(100) < 90, np.arange(100) < 60, comparisons=4).low > 0


def test_a_gain_counts_as_language_only_if_it_beats_the_control_too():
    up, flat, down = Difference(2, 1, 3), Difference(1, -1, 3), Difference(-2, -3, -1)
    assert "language helps" in compare.verdict("m", up, up)
    assert "not its control" in compare.verdict("m", up, flat)
    assert "does not differ" in compare.verdict("m", flat, up)
    assert "worse" in compare.verdict("m", down, up)


@pytest.mark.parametrize("flags", ["--method exlg", "--dataset cifar10", "--text-control orthogonal"])
def test_compare_refuses_flags_that_would_mislabel_its_rows(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        compare.parse(["digits", *flags.split()])
