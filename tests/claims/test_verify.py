"""`langguide verify` and `report claims`. The scripts' real keys and records are used, and their training is not."""

import csv
import io
import json
import math
import shlex
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

import exp_iid
from common import data
from common.claims import running
from common.claims.grids import widened
from common.claims.plan import plan_of
from common.claims.reporting import dataset_of
from common.claims.spec import built_in, claim_of, scales_of
from common.commands import EXPERIMENTS, report, verify
from common.system.errors import Diverged, UserError

CLAIM = """
script = "iid"
flags = "--limit 60"
tune = "--val-fraction 0.2"
seeds = 3
baseline = { published = 50 }
methods.exlg = { published = 54 }
"""
SMALL = CLAIM.replace("50 }", "50, grid = { lr = [0.1, 0.3] } }") + "widen = false\n"


def accuracy_of(args):
    """Best at a rate of 0.9, which is off the first grid. ExLG gains 5 points, 3 of them from its text."""
    if args.lr > 2:
        raise Diverged("the loss is not finite")
    gain = 0 if args.method == "baseline" else 2 if args.text_control else 5
    noise = 0.1 * (args.seed % 2) * (gain - 1)
    return 70 - abs(math.log(args.lr / 0.9)) - 9 * (args.optimizer == "adamw") + gain + noise


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """The flags of each command that has run."""
    ran = []

    def run_all(commands, *rest, **options):
        for command in commands:
            ran.append(exp_iid.parse(command[2:]))
            try:
                exp_iid.main(command[2:])
            except Diverged:
                continue
        return []

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(data, "load", cache(data.load))
    monkeypatch.setattr(running, "run_all", run_all)
    monkeypatch.setattr(exp_iid, "new_learner", lambda *_, **__: SimpleNamespace(model=None))
    monkeypatch.setattr(exp_iid, "learn", lambda *_: None)
    monkeypatch.setattr(exp_iid, "draw_activations", lambda *_, **__: None)
    monkeypatch.setattr(exp_iid, "score", lambda run, *_: {"accuracy": accuracy_of(run.args)})
    monkeypatch.setattr(exp_iid, "show", lambda run: run)
    return ran


@pytest.fixture
def rows(ran, capsys):
    """What a command prints as CSV, by arm."""

    def rows(command, words="", claim=SMALL):
        Path("mine.toml").write_text(claim)
        capsys.readouterr()
        command.main(["mine.toml", *words.split(), "--format", "csv"])
        return {row["arm"]: row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}

    return rows


def edit_records(pattern, change):
    for path in Path("runs/iid").glob(f"{pattern}/result.json"):
        record = json.loads(path.read_text())
        change(record)
        path.write_text(json.dumps(record))


def test_each_arm_is_tuned_alike_and_then_runs_other_seeds(rows, ran):
    row = rows(verify, claim=CLAIM)["exlg"]
    searched = [run for run in ran if run.val_fraction]
    tested = [run for run in ran if not run.val_fraction]
    assert [run.method for run in searched].count("exlg") == 8 == len(searched) / 2
    assert {run.seed for run in searched} == {100} and not any(run.text_control for run in searched)
    assert {(run.lr, run.optimizer) for run in searched} >= {(0.1, None), (0.003, "adamw")}
    assert [run.seed for run in tested] == [0, 0, 0, 1, 1, 1, 2, 2, 2] and {run.lr for run in tested} == {0.9}

    assert (row["claim"], row["published"], row["seeds"], row["verdict"]) == ("mine", "4", "3", "supported")
    assert float(row["gain"]) == pytest.approx(5 + 0.5 / 3, abs=1e-3)
    assert float(row["high"]) - float(row["gain"]) == pytest.approx(4.3027 * 0.5 / 3, abs=1e-3)
    assert float(row["control_gain"]) == pytest.approx(3.1) and row["from_language"] == "True"

    count = len(ran)
    assert rows(verify, claim=CLAIM)["exlg"] == row == rows(report, claim=CLAIM)["exlg"] and len(ran) == count


def test_the_search_chooses_the_least_forgetting(rows, ran, monkeypatch):
    monkeypatch.setattr(exp_iid, "score", lambda run, *_: {"accuracy": 50 + run.args.lr, "forgetting": run.args.lr})
    rows(verify, "--seeds 1", claim='metric = "forgetting"' + SMALL)
    assert [run.lr for run in ran if run.method == "baseline" and not run.val_fraction] == [0.1]


def test_the_seeds_get_the_tests_flags_and_a_setting_that_the_claim_chose(rows, ran):
    rows(verify, "--seeds 1", claim=SMALL + 'test = "--fraction 0.5"\nchosen.exlg = { lr = 0.7 }')
    assert {run.fraction for run in ran if run.val_fraction} == {1}
    assert [(run.fraction, run.lr) for run in ran if not run.val_fraction] == [(0.5, 0.3), (0.5, 0.7), (0.5, 0.7)]


def test_two_classes_get_orthogonal_vectors_and_a_control_may_have_its_own_search(rows, ran):
    rows(verify, "--seeds 1 --keep-classes 2", claim=SMALL + "tune_controls = true")
    controls = [(run.text_control, run.seed) for run in ran if run.text_control]
    assert controls == [("orthogonal", 100), ("orthogonal", 100), ("orthogonal", 0)]


def test_a_gain_is_measured_from_the_arm_that_the_claim_names(rows, capsys):
    rivals = "rivals.good = { grid = { lr = [0.9] } }\nrivals.bad = { grid = { lr = [0.009] } }\n"
    claim = SMALL.replace("54 }", "54, control_published = 53, grid = { lr = [0.0009] }, against = 'ARM' }") + rivals
    found = {arm: rows(verify, claim=claim.replace("ARM", arm))["exlg"] for arm in ("baseline", "control", "good")}
    gains = {arm: float(row["gain"]) for arm, row in found.items()}
    over_good = 5 + 0.5 / 3 - math.log(1000)
    assert gains == pytest.approx({"baseline": over_good + math.log(3), "control": 3.1, "good": over_good}, abs=1e-3)
    assert [row["published"] for row in found.values()] == ["4", "1", ""]
    assert found["good"]["verdict"] == "harm"
    assert found["good"]["from_language"] == "False"  # though it beats its control

    report.main(["mine.toml"])
    assert f"good +{math.log(3):.2f}" in capsys.readouterr().out


def test_a_list_is_one_stage_and_what_it_has_run_is_not_listed_again(rows, ran, capsys):
    Path("mine.toml").write_text(SMALL)
    stages = []
    for _ in range(3):
        verify.main(["mine.toml", "--list"])
        stages.append(capsys.readouterr().out.splitlines())
        running.run_all([shlex.split(line) for line in stages[-1]])
    assert [len(stage) for stage in stages] == [4, 9, 0]
    assert rows(report)["exlg"]["seeds"] == "3"


def test_a_record_counts_only_if_all_its_settings_are_the_arms(rows, ran):
    before = rows(verify)
    for flags in "--weight-decay 0", "--label-smoothing 0.1", "--descriptions simple", "--pixels grey":
        count = len(ran)
        assert rows(verify, f"{flags} --seeds 1")["exlg"]["scale"] == f"own with {flags.split()[0]}"
        assert len(ran) > count
    assert rows(report) == before

    edit_records("*exlg-small-seed2*", lambda record: record["env"].update(source_hash="other"))
    assert rows(report) == before
    edit_records("*exlg-small-seed2*", lambda record: record["config"].update(momentum=0.5))
    assert rows(report)["exlg"]["seeds"] == "2" and rows(report)["exlg"]["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    "change",
    [lambda record: record["env"].update(trained_by="shortcut"), lambda record: record["changed"].append("noise")],
)
def test_a_record_of_another_scripts_model_or_flag_does_not_count(rows, change):
    rows(verify, "--seeds 1")
    edit_records("*exlg-small-seed0*", change)
    assert rows(report)["exlg"]["seeds"] == "0"


def test_a_record_of_other_images_or_a_corrected_result_runs_again(rows, ran):
    before = rows(verify)
    edit_records("*exlg-small-seed2*", lambda record: record["env"].update(outdated="it was wrong"))
    assert rows(report)["exlg"]["seeds"] == "2"
    assert rows(verify) == before and ran[-1].overwrite and ran[-1].seed == 2

    edit_records("*", lambda record: record["env"].update(as_read="another copy"))
    with pytest.raises(UserError, match="left no record with all their settings"):
        rows(verify)


def test_a_setting_that_diverges_loses_the_search_and_a_seed_that_does_counts_as_guessing(rows, ran):
    claim = SMALL.replace("[0.1, 0.3]", "[9, 0.9]")
    assert rows(verify, claim=claim)["exlg"]["seeds"] == "3"
    assert {run.lr for run in ran if run.method == "baseline" and not run.val_fraction} == {0.9}
    edit_records("*exlg-small-seed2*", lambda record: record.update(diverged="not finite", metrics={}))
    row = rows(report, claim=claim)["exlg"]
    assert row["seeds"] == "3" and float(row["gain"]) < -10


def test_a_claim_on_a_trained_model_takes_the_search_of_the_script_that_trains_it(rows, ran, capsys):
    rows(verify)
    Path("attack.toml").write_text('tune_script = "iid"\nmetric = "robust/2"' + SMALL.replace("iid", "pgd"))
    verify.main(["attack.toml", "--list"])
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert {Path(command[1]).name for command in commands} == {"exp_pgd.py"}
    assert [exp_iid.parse(command[2:]) for command in commands] == ran[-9:]


def test_another_method_gets_the_same_test_and_joins_the_report(rows, ran):
    rows(verify)
    count = len(ran)
    assert rows(verify, "--methods imlg")["imlg"]["control_seeds"] == "3"
    assert {run.method for run in ran[count:]} == {"imlg"} and any(run.lm_rand for run in ran)
    assert list(rows(report)) == ["exlg", "imlg"]


@pytest.mark.parametrize(
    ("claim", "flags", "message"),
    [
        ("script = ", "", "not valid TOML"),
        (CLAIM + "sedes = 3", "", "Did you mean seeds"),
        (CLAIM + 'metric = "acuracy"', "", "no metric 'acuracy'"),
        (CLAIM.replace("iid", "idd"), "", "Did you mean iid"),
        (CLAIM.replace("--limit", "--limt"), "", "Did you mean --limit"),
        (CLAIM + 'test = "--val-fraction 0.2"', "", "tune on the images that it is scored on"),
        (SMALL.replace("54 }", "54, grid = { lr = [1, 2, 3] } }"), "", "make them equal"),
        (SMALL.replace("tune =", "test ="), "", "needs held-out images"),
        (CLAIM, "--scale gpu", "is not a scale"),
        (CLAIM, "--val-fraction 0.5", "verify sets --val-fraction itself"),
        (CLAIM, "--methods exgl", "Did you mean exlg"),
    ],
)
def test_a_bad_claim_is_refused_by_name(rows, claim, flags, message):
    with pytest.raises(UserError, match=message):
        rows(verify, flags, claim)


def test_a_search_widens_past_the_edge_of_its_choice():
    grid = [{"lr": lr, "weight": weight} for weight in (15.0, 5.0) for lr in (0.1, 0.033, 0.3)]
    assert widened(grid, grid[4]) == [{"lr": 0.011, "weight": 5}, {"lr": 0.033, "weight": 1.7}]
    assert widened(grid[:3], grid[2]) == [{"lr": 0.9, "weight": 15}, {"lr": 2.7, "weight": 15}]
    assert [setting["lr"] for setting in widened(grid[:3], grid[0])] == [0.17, 0.058]


def test_every_built_in_claim_can_be_planned_at_every_scale():
    for name, table in built_in().items():
        for scale in scales_of(table):
            claim = claim_of(name, table, scale)
            plan = plan_of(claim, [], dataset_of(claim, read=False))
            searched = {outcome.tried for outcome in plan.outcomes.values() if not outcome.arm.solver}
            assert plan.jobs and len(searched) == 1, (name, scale)


OWN_FLAGS = {
    "iid": "",
    "shortcut": "--tint 0.2",
    "ood": "",
    "texture": "--alphas 0.5",
    "pgd": "--eps 2 --steps 1 --attack-images 8",
    "cl": "--tasks 2 --strategy sgd",
    "da": "--label-ratio 0.5",
}


@pytest.mark.parametrize("script", [*EXPERIMENTS, "exp_mine.py"])
def test_it_really_runs_every_script_and_a_users_copy(tmp_path, capsys, request, script):
    if script in EXPERIMENTS:  # the copy's jobs get processes of their own
        request.getfixturevalue("jobs_in_process")
    source = Path(exp_iid.__file__).read_text()
    source = source.replace("    fraction:", "    noise: int = flag(type=int)\n    fraction:")
    (tmp_path / "exp_mine.py").write_text(source)
    flags = f"--epochs 1 --limit 24 --image-size 8 --device cpu {OWN_FLAGS.get(script, '--noise 2')}"
    claim = f'script = "{script}"\nflags = "{flags}"\nseeds = 1\nrivals.smooth = {{ flags = "--label-smoothing 0.1" }}'
    (tmp_path / "mine.toml").write_text(claim)
    verify.main([str(tmp_path / "mine.toml"), "--out", str(tmp_path / "runs"), "--format", "csv"])
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["arm"], row["seeds"], row["verdict"]) == ("smooth", "1", "inconclusive")


def test_a_solver_runs_on_the_scripts_images(tmp_path):
    from tiny_backbones import write_backbone

    from common.claims import solvers

    write_backbone("vit", tmp_path / "net")
    flags = f"--backbone {tmp_path / 'net'} --freeze --limit 200 --out {tmp_path} --labels-per-class 8".split()
    weak, strong = (solvers.main(["da", *flags, "--penalty", penalty]) for penalty in ("1e-4", "1e6"))
    assert weak.config["train_images"] == 80 and weak.folder != strong.folder
    assert weak.record["metrics"]["accuracy"] > 20
