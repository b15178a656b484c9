"""The page of reproduced cells, and the script that adds to it."""

import json
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from standins import write_cifar10
from test_scripts import listed, program, script

import exp_iid
from common.errors import UserError
from common.files import write_json
from common.records import read_record
from common.report.groups import read_groups
from common.report.paper import TABLES
from reproduction import page, plan, run
from reproduction.cells import ROOT

CELL = {"dataset": "cifar10", "fraction": 0.02, "preset": "paper", "full_dataset": True, "changed": []}


def write(folder, accuracy, method="baseline", seed=0, hardware="H100", **changes):
    config, env = CELL | {"method": method, "seed": seed} | changes, {"hardware": hardware, "precision": "bfloat16"}
    path = folder / "iid" / f"{method}-{seed}-{accuracy}" / "result.json"
    write_json(
        path, {"format": 1, "experiment": "iid", "config": config, "metrics": {"accuracy": accuracy}, "env": env}
    )
    return path


def rows(folder):
    lines = page.table(read_groups(folder)).splitlines()[2:]
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[2:-1]] for line in lines]


def test_both_pages_are_what_the_records_give():
    pages = page.pages(ROOT / "results/paper")
    assert set(pages) == {ROOT / "README.md", ROOT / "docs/reproduction.md"}
    for path, text in pages.items():
        assert path.read_text(encoding="utf-8") == text, "run python -m reproduction.page"


def test_every_committed_record_is_at_the_papers_recipe():
    records = sorted(ROOT.glob("results/paper/*/*/result.json")) or pytest.skip("there are no records")
    assert all(run.is_at_recipe(record) for record in records)


def test_the_repeated_baseline_has_the_same_settings_and_is_quoted_as_recorded():
    def read(folder, method):
        [path] = ROOT.glob(f"results/{folder}/iid/cifar10-{method}-5pct-paper-seed0-*/result.json")
        return read_record(path)

    runs = [read("paper", "baseline"), read("repeated", "baseline"), read("paper", "exlg")]
    assert runs[0]["config"] == runs[1]["config"]
    assert all(runs[1]["env"][key] == runs[2]["env"][key] for key in ("hardware", "precision", "commit"))
    first, second, exlg = (record["metrics"]["accuracy"] for record in runs)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    full_page = (ROOT / "docs/reproduction.md").read_text(encoding="utf-8").replace("\n", " ")
    assert f"score {first:.2f} and {second:.2f}" in readme
    assert f"It scored {second:.2f}" in full_page
    assert f"{exlg - second:.1f} points above this run and {first - exlg:.1f} below" in full_page


def test_the_readme_keeps_its_own_text_and_needs_its_markers(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "ROOT", tmp_path)
    records, readme = tmp_path / "results/paper", tmp_path / "README.md"
    write(records, 45.0)
    readme.write_text(f"above\n{page.START}\nstale\n{page.END}\nbelow\n")
    ledger = page.table(read_groups(records))
    text = page.pages(records)[readme]
    short = page.table(read_groups(records), page.IN_README)
    assert text.startswith(f"above\n{page.START}\n\n{short}\n\n") and text.endswith(f"\n\n{page.END}\nbelow\n")
    assert ledger in page.pages(records)[tmp_path / "docs/reproduction.md"]
    readme.write_text(f"above\n{page.START}\nbelow\n")
    with pytest.raises(UserError, match="needs the lines"):
        page.pages(records)


def test_a_cell_is_shown_with_its_control_and_other_recipes_are_not(tmp_path):
    for seed, accuracy in enumerate([47.0, 48.0, 49.0]):
        write(tmp_path, accuracy, "exlg", seed, "a|b" if seed else "H100")
    write(tmp_path, 46.5, "exlg", text_control="shuffled")
    write(tmp_path, 30.0, preset="small"), write(tmp_path, 31.0, full_dataset=False), write(tmp_path, 32.0, "bridge")
    real, control = rows(tmp_path)
    assert real[:4] == ["CIFAR-10 2%, ExLG", "47.88 ± 0.53", "48.00 ± 1.00", "0, 1, 2"]
    assert real[4:] == [r"H100; a\|b", "bfloat16", "matches (+0.12)"]
    assert control[:4] == ["CIFAR-10 2%, ExLG, shuffled text", "", "46.50", "0"]
    assert control[-1] == "control (-0.50 from the real text), provisional"


@pytest.mark.parametrize(
    "method, fraction, accuracy, verdict",
    [
        ("baseline", 0.02, 48.75, "matches (+3.04)"),
        ("baseline", 0.02, 48.76, "higher (+3.05)"),
        ("exlg", 0.02, 44.88, "near (-3.00)"),
        ("exlg", 0.02, 10.0, "lower (-37.88), has a run at chance level"),
        ("baseline", 1.0, 93.84, "matches (-1.00)"),  # which four tables print
        ("baseline", 1.0, 93.83, "near (-1.01)"),
    ],
)
def test_the_verdict(tmp_path, method, fraction, accuracy, verdict):
    write(tmp_path, accuracy, method, fraction=fraction)
    assert [row[-1] for row in rows(tmp_path)] == [f"{verdict}, provisional"]


def test_the_plan_is_the_table_scripts_runs_and_one_control():
    def settings(experiment, *flags):
        return experiment, frozenset(" ".join(["", *flags]).split(" --")) - {"by-domain"}

    lines = [shlex.split(line) for name in TABLES for line in listed(name, SEEDS="0")]
    expected = {settings(Path(path).stem.removeprefix("exp_"), *flags) for _, path, *flags in lines}
    planned = [settings(*words) for words in plan.missing([], [0])]
    control = "iid --dataset cifar10 --fraction 0.02 --method exlg --text-control shuffled --seed 0"
    assert set(planned) == expected | {settings(*control.split())} and len(planned) == len(set(planned))


def test_the_list_starts_with_the_cheapest_cell_and_skips_what_is_recorded(tmp_path):
    write(tmp_path, 45.0), write(tmp_path, 30.0, "imlg", preset="small")
    lines = listed("reproduce", "--data", "my data", SEEDS="0 1", RECORDS=str(tmp_path), PYTHON=sys.executable)
    runs = [exp_iid.parse(shlex.split(line)[3:]) for line in lines[:8]]
    arms = [("baseline", None), ("exlg", None), ("imlg", None), ("exlg", "shuffled")]
    expected = [(0.02, seed, *arm) for seed in (0, 1) for arm in arms][1:]
    expected.append((0.05, 0, "baseline", None))
    assert [(args.fraction, args.seed, args.method, args.text_control) for args in runs] == expected
    assert runs[0].data == Path("my data") and not (tmp_path / "reproduction.md").exists()


@pytest.mark.parametrize(
    "change, kept",
    [
        ({}, True),
        ({"text_control": "shuffled"}, True),
        ({"preset": "small"}, False),
        ({"full_dataset": False}, False),
        ({"epochs": 1, "changed": ["epochs"]}, False),
        ({"fraction": 0.03}, False),
    ],
)
def test_only_a_run_at_the_papers_recipe_is_kept(tmp_path, monkeypatch, change, kept):
    record = write(tmp_path / "runs", 47.25, "exlg", **change)
    monkeypatch.setenv("RECORDS", str(tmp_path / "records"))
    monkeypatch.setattr(exp_iid, "main", lambda argv: SimpleNamespace(folder=record.parent))
    monkeypatch.setattr("sys.argv", ["run.py", "iid"])
    run.main()
    if kept:
        assert (tmp_path / "records" / record.relative_to(tmp_path / "runs")).read_text() == record.read_text()
        assert "47.25" in (tmp_path / "records/reproduction.md").read_text(encoding="utf-8")
    else:
        assert not (tmp_path / "records").exists()


def test_a_rehearsal_goes_past_a_missing_dataset_and_keeps_nothing(tmp_path):
    """The script, with its plan cut to three runs."""
    (tmp_path / "data/cifar-100-python").mkdir(parents=True)
    (tmp_path / "data/cifar-100-python/train").write_bytes(b"cut short")
    write_cifar10(tmp_path / "data")
    runs = r"iid\t--dataset\tcifar100\niid\t--dataset\tcifar100\t--seed\t1\niid\t--dataset\tcifar10\n"
    real = shlex.quote(sys.executable)
    python = program(
        tmp_path / "python",
        f"""case $3 in
          reproduction.plan) printf "{runs}" ;;
          common) sed "s|^[^ ]*|{real}|" | {real} "$@" ;;  # the sweep forks its own Python, which is quicker
          *) {real} "$@" ;;
        esac""",
    )
    flags = ["--preset", "small", "--epochs", "1", "--image-size", "8", "--limit", "40", "--device", "cpu"]
    done = script("reproduce", *flags, cwd=tmp_path, PYTHON=python, RECORDS="records", JOBS="1")
    assert done.returncode == 1 and "2 of 3 commands failed" in done.stderr, done.stderr
    assert done.stderr.count("could not be loaded for an earlier run") == 1 and "not kept" in done.stderr
    (record,) = tmp_path.glob("**/result.json")
    assert record.is_relative_to(tmp_path / "runs") and json.loads(record.read_text())["config"]["preset"] == "small"
    assert "No cell has run" in (tmp_path / "records/reproduction.md").read_text(encoding="utf-8")
