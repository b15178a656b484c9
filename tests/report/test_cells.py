"""The published cells that have run, and the script that adds to them."""

import shlex
from pathlib import Path

import pytest
from test_scripts import listed

import exp_iid
from common.report.cells import ledger
from common.report.groups import read_groups
from common.system.files import write_json

CELL = {"dataset": "cifar10", "fraction": 0.02, "preset": "paper", "full_dataset": True}


def write(folder, accuracy, method="baseline", seed=0, **changes):
    config = CELL | {"method": method, "seed": seed} | changes
    record = {"format": 1, "experiment": "iid", "config": config, "metrics": {"accuracy": accuracy}}
    write_json(folder / f"{method}-{seed}-{accuracy}/result.json", record | {"env": {"hardware": "H100"}})


def test_a_cell_is_shown_with_its_control_and_other_recipes_are_not(tmp_path):
    for seed, accuracy in enumerate([47.0, 48.0, 49.0]):
        write(tmp_path, accuracy, "exlg", seed)
    write(tmp_path, 46.5, "exlg", text_control="shuffled")
    write(tmp_path, 30.0, preset="small")
    write(tmp_path, 31.0, full_dataset=False)
    write(tmp_path, 32.0, "bridge")
    write(tmp_path, 33.0, epochs=1, changed=["epochs"])
    real, control = ledger(read_groups(tmp_path))
    assert real[1:] == ["CIFAR-10 2%, ExLG", "47.88 ± 0.53", "48.00 ± 1.00", "3", "H100", "matches (+0.12)"]
    assert control[1:5] == ["CIFAR-10 2%, ExLG, shuffled text", "", "46.50", "1"]
    assert control[-1] == "control (-0.50 from the real text), provisional"


@pytest.mark.parametrize(
    "method, fraction, accuracy, verdict",
    [
        ("baseline", 0.02, 48.75, "matches (+3.04)"),
        ("baseline", 0.02, 48.76, "higher (+3.05)"),
        ("exlg", 0.02, 44.88, "near (-3.00)"),
        ("exlg", 0.02, 10.0, "lower (-37.88), has a failed run"),
        ("baseline", 1.0, 93.84, "matches (-1.00)"),  # which four tables print
        ("baseline", 1.0, 93.83, "near (-1.01)"),
    ],
)
def test_the_verdict(tmp_path, method, fraction, accuracy, verdict):
    write(tmp_path, accuracy, method, fraction=fraction)
    assert [row[-1] for row in ledger(read_groups(tmp_path))] == [f"{verdict}, provisional"]


def test_the_list_starts_with_the_cheapest_cell_and_skips_what_is_recorded(tmp_path):
    write(tmp_path, 45.0)
    write(tmp_path, 30.0, "imlg", preset="small")
    lines = listed("reproduce", "--data", "my data", "--out", str(tmp_path), SEEDS="0 1", RECORDS=str(tmp_path))
    runs = [exp_iid.parse(shlex.split(line)[2:]) for line in lines[:6]]
    expected = [(0.02, seed, method) for seed in (0, 1) for method in ("baseline", "exlg", "imlg")][1:]
    assert [(args.fraction, args.seed, args.method) for args in runs] == [*expected, (0.05, 0, "baseline")]
    assert runs[0].data == Path("my data")
