"""The runs that test the papers' largest claims, and what the page says of them."""

import importlib
import sys
from statistics import fmean

import pytest
import standins
from test_scripts import listed

from common import data
from common.files import write_json
from common.report.groups import read_groups
from common.train import start
from reproduction import claim_results, page, run
from reproduction.cars_labels import rows_of
from reproduction.cells import ROOT
from reproduction.claims import CELEBA, CELEBA_GROUPS, CLAIMS, commands, is_arm


class Resolved(Exception):
    pass


@pytest.mark.parametrize("name", CLAIMS)
def test_each_command_makes_a_record_of_its_own_arm_and_no_other(name, tmp_path, monkeypatch):
    def stop(args, experiment, config, tags):
        raise Resolved({"format": 1, "experiment": experiment, "config": config, "metrics": {"accuracy": 1}, "env": {}})

    claim, root = CLAIMS[name], standins.write_standins(tmp_path / "data")
    dataset = data.load(name, root)
    monkeypatch.setattr(data, "load", lambda *_: dataset)
    monkeypatch.setattr(start, "open_run", stop)
    for number, (experiment, *flags) in enumerate(commands(claim)):
        with pytest.raises(Resolved) as stopped:
            importlib.import_module(f"exp_{experiment}").main([*flags, "--data", str(root)])
        write_json(tmp_path / "runs" / str(number) / "result.json", stopped.value.args[0])
    groups = read_groups(tmp_path / "runs")
    for arm in claim.arms.values():
        assert [tuple(sorted(group.metrics)) for group in groups if is_arm(group, claim, arm)] == [arm.seeds]
    assert len(listed("claim", name, PYTHON=sys.executable)) == len(commands(claim))


def test_celebas_groups_are_weighted_and_gains_are_paired_by_seed(tmp_path, monkeypatch):
    runs = [("baseline", 0, 10), ("baseline", 1, 90), ("ExLG", 0, 30), ("baseline at ExLG's learning rate", 0, 5)]
    for number, (arm, seed, women) in enumerate(runs):
        config = CELEBA.shared | CELEBA.arms[arm].settings | {"seed": seed}
        metrics = {"accuracy": 99, "groups": dict.fromkeys(CELEBA_GROUPS, 100) | {"non-blond women": women}}
        record = {"format": 1, "experiment": "shortcut", "config": config, "metrics": metrics}
        write_json(tmp_path / f"scaled/{number}/result.json", record | {"env": {"hardware": "h", "precision": "p"}})
    monkeypatch.setenv("RECORDS", str(tmp_path))
    page.main()
    text = (tmp_path / "reproduction.md").read_text(encoding="utf-8")
    assert "ExLG against the baseline: +9.8 points (1 seed), where the paper has +10.8." in text  # 20 x 9,767 / 19,962
    assert "learning rate) against the baseline: -2.4 points (1 seed)" in text and "No cell has run" in text
    assert (tmp_path / "claims.png").exists() and "ImLG" not in claim_results.headlines(read_groups(tmp_path))

    (tmp_path / "scaled/3/result.json").unlink()
    assert "learning rate) against the baseline: not measured yet." in claim_results.headlines(read_groups(tmp_path))


def test_celebas_weights_turn_the_published_groups_into_the_published_accuracy():
    rows = claim_results.published_celeba_rows()
    assert [row[1] for row in rows] == ["61.28", "72.11", "75.90"]
    for _, accuracy, *groups in rows:
        weighted = fmean(map(float, groups[:4]), weights=list(CELEBA_GROUPS.values()))
        assert weighted == pytest.approx(float(accuracy), abs=0.1)


def test_a_gain_over_several_seeds_shows_each():
    assert claim_results.points([-1.0, 4.0]) == "+1.5 points (2 seeds: -1.0, +4.0)"


def test_every_scaled_record_is_an_arm_and_no_published_cell():
    records = sorted(ROOT.glob("results/scaled/*/*/result.json")) or pytest.skip("there are no records")
    assert all(run.tests_a_claim(record) and not run.is_at_recipe(record) for record in records)


@pytest.mark.parametrize("gain", CELEBA.gains, ids=lambda gain: gain.arm)
def test_the_records_support_what_the_readme_says_of_celeba(gain):
    arms = claim_results.arms_of(CELEBA, read_groups(ROOT / "results/scaled"))
    [measured] = claim_results.differences(CELEBA, arms, gain.arm, "baseline")
    [control] = claim_results.differences(CELEBA, arms, gain.control, "baseline")
    assert "that change alone gives most of each gain" in (ROOT / "README.md").read_text(encoding="utf-8")
    assert 0 < measured / 2 < control < measured


def test_a_fifth_of_each_class_of_cars_is_held_out(tmp_path):
    (devkit,) = standins.write_standins(tmp_path).glob("*/devkit")
    rows = rows_of(devkit)
    for name in {name for _, name, _ in rows}:
        splits = [split for _, label, split in rows if label == name]
        assert splits.count("test") == len(splits) // 5
    assert all((devkit.parent / "cars_train" / path).exists() for path, _, _ in rows)
