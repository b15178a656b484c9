"""The report, on records written by hand."""

import csv
import io
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from common import report
from common.commands.report import main
from common.data import NAMES
from common.records.format_1 import CLASSES
from common.report import plots
from common.report.paper import TABLES
from common.system.errors import UserError

PAPER_RUN = {"dataset": "cifar10", "method": "exlg", "preset": "paper", "full_dataset": True, "changed": []}
PAPER_RUN |= {"backbone": "resnet18", "lm": "sentence-transformers/all-MiniLM-L6-v2", "epochs": 100, "fraction": 1.0}
AWKWARD = "=1+1 a_b & 50% {x} \\y $z$ ~^# [a|b] *c* <i>"


@pytest.fixture
def write(tmp_path):
    numbers = itertools.count()

    def write(accuracy, seed=0, experiment="iid", metrics=None, env=None, **changes):
        path = tmp_path / experiment / f"run{next(numbers)}" / "result.json"
        path.parent.mkdir(parents=True)
        record = {"format": 1, "experiment": experiment, "config": PAPER_RUN | {"seed": seed} | changes}
        record["env"] = env or {}
        path.write_text(json.dumps(record | {"metrics": {"accuracy": accuracy, **(metrics or {})}}))
        return path

    return write


@pytest.fixture
def printed(tmp_path, capsys):
    def printed(*argv):
        main([*argv, "--out", str(tmp_path)])
        return capsys.readouterr().out

    return printed


@pytest.fixture
def filled(printed):
    """The CSV rows that have a result."""
    return lambda *names: [
        row for row in csv.DictReader(io.StringIO(printed(*names, "--format", "csv"))) if row["mean"]
    ]


def test_a_cell_has_the_mean_sd_n_and_difference(write, filled, printed):
    values = [94.0, 95.5, 97.25]
    for seed, value in enumerate(values):
        write(value, seed, data_hash=seed, model=seed, model_hash=seed, teacher_hash=seed)
    (cell,) = filled("table1")
    assert (cell["row"], cell["column"], cell["n"], cell["comparable"]) == ("ExLG", "CIFAR-10", "3", "True")
    numbers = [float(cell[key]) for key in ("mean", "sd", "published", "difference")]
    assert numbers == pytest.approx([np.mean(values), np.std(values, ddof=1), 95.12, np.mean(values) - 95.12], abs=1e-4)
    text = printed("table1")
    assert "95.58 ± 1.63 (3)" in text and "+0.46" in text and "not comparable" not in text
    assert text.count("missing") == 3 * 12 - 1


@pytest.mark.parametrize(
    "change",
    [
        {"val_fraction": 0.1},
        {"text_control": "shuffled"},
        {"lm_rand": True},
        {"freeze": True},
        {"test_part": "tune"},
        {"descriptions": "mine.json"},
        {"alignment": "cosine"},
        {"fraction": 0.3},
        {"method": "imlg", "imlg": "no-block"},
        {"method": "baseline", "optimizer": "adamw", "changed": ["optimizer"]},
        {"backbone": "resnet50", "changed": ["backbone"]},
        {"lm": "microsoft/codebert-base"},
    ],
    ids=str,
)
def test_another_experiment_is_summarised_but_fills_no_cell(write, filled, change):
    write(90.0, **change)
    assert not filled("table1")
    assert [row["mean"] for row in filled()] == ["90.0"]


@pytest.mark.parametrize(
    "change, remark",
    [
        ({"preset": "small"}, "preset small"),
        ({"full_dataset": False}, "not the full dataset"),
        ({"epochs": 5, "changed": ["epochs"]}, "epochs 5"),
        ({"pretrained": True}, "pretrained"),
        ({"lm": "my-model"}, "lm my-model"),
    ],
)
def test_another_recipe_is_kept_apart_and_marked(write, filled, printed, change, remark):
    write(50.0, 1, **change)
    write(90.0, 0)
    found = [(row["mean"], row["comparable"], row["remark"]) for row in filled("table1")]
    assert found == [("90.0", "True", ""), ("50.0", "False", remark)]
    assert f"[1] not comparable with the paper: {remark}\n" in printed("table1")


def test_a_table_that_sets_the_backbone_expects_it(write, filled):
    write(90.0, backbone="resnet50", changed=["backbone"])
    assert [(row["published"], row["comparable"]) for row in filled("table8")] == [("97.21", "True")]


def test_other_data_is_never_averaged(write, filled):
    write(80.0, 0, dataset_hash="aa")
    write(90.0, 1, dataset_hash="bb")
    assert [(row["n"], row["remark"]) for row in filled("table1")] == [("1", f"images_hash {h}") for h in ("aa", "bb")]


def test_labels_chosen_by_the_seed_are_repeats_and_listed_ones_are_not(write, filled):
    for seed, ratio in itertools.product((0, 1), (0.15, None)):
        write(50.0, seed, "da", label_ratio=ratio, labels_per_class=None, data_hash=f"split{seed}")
    assert sorted(row["n"] for row in filled()) == ["1", "1", "2"]


@pytest.mark.parametrize("newer", [0, 1])
def test_a_seed_counts_once(write, filled, newer):
    paths = [write(80.0 + place, model_hash=place) for place in range(2)]
    os.utime(paths[1 - newer], (1, 1))
    assert [(row["n"], float(row["mean"])) for row in filled("table1")] == [("1", 80 + newer)]


def test_an_average_is_taken_seed_by_seed_over_complete_seeds(write, filled):
    domains, scores = ["Art", "Clipart", "Product", "Real World"], np.random.default_rng(0).uniform(40, 80, (3, 4, 3))
    for seed, source in list(np.ndindex(3, 4))[:-1]:
        targets = dict(zip(domains[:source] + domains[source + 1 :], scores[seed, source]))
        run = {"dataset": "officehome", "method": "baseline", "source": domains[source]}
        write(scores[seed, source].mean(), seed, "da", {"targets": targets}, **run)
    by_seed = scores[:2].mean((1, 2))
    for table, column in ("supp_table11", "Avg."), ("supp_table13", "Office-Home"):
        last = filled(table)[-1]
        assert (last["column"], last["n"]) == (column, "2")
        assert [float(last["mean"]), float(last["sd"])] == pytest.approx(
            [by_seed.mean(), by_seed.std(ddof=1)], abs=1e-4
        )


def test_the_published_averages_add_up():
    lines = []
    for table in (table for table in TABLES.values() if "Avg." in table["columns"]):
        for panel in table["panels"]:
            rows = [numbers for _, numbers in panel["rows"].values()]
            lines += rows
            if "Avg." in panel["rows"]:
                lines += zip(*rows)
    assert len(lines) == 9 * 14 + 10 + 6 + 7
    for *numbers, average in lines:
        assert np.mean([number for number in numbers if number != "-"]) == pytest.approx(average, abs=0.011)


def test_the_summary_has_a_row_for_each_recipe(write, printed):
    write(70.0, 0), write(72.0, 1), write(60.0, method="baseline"), write(65.0, text_control="shuffled")
    assert [line.split() for line in printed().splitlines()[3:6]] == [
        ["baseline", "60.00", "1"],
        ["exlg", "71.00", "±", "1.41", "2"],
        ["exlg", "text_control", "shuffled", "65.00", "1"],
    ]


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda text: text[:40], "is damaged"),
        (lambda text: "[1, 2]", "is not a langguide record"),
        (lambda text: text.replace('"format": 1', '"format": 3'), "newer"),
        (lambda text: text.replace("50.0", "NaN"), "metric accuracy"),
        (lambda text: text.replace("accuracy", "score"), "metric accuracy"),
        (lambda text: text.replace("50.0", "[50.0]"), "metric accuracy"),
        (lambda text: text.replace('"seed": 1', '"seed": [1]'), "setting seed"),
    ],
)
def test_a_bad_record_is_named_and_skipped(write, tmp_path, capsys, damage, message):
    write(90.0)
    bad = write(50.0, 1)
    bad.write_text(damage(bad.read_text()))
    main([str(tmp_path), "table1"])
    out, err = capsys.readouterr()
    assert "90.00 (1)" in out and str(bad) in err and message in err


@pytest.mark.parametrize(
    "argv, message",
    [
        ([], "no finished runs"),
        (["table5"], "one of: claims, cells, curves, table1"),
        (["figure5"], "no finished runs"),
    ],
)
def test_bad_arguments(printed, argv, message):
    with pytest.raises(UserError, match=message):
        printed(*argv)


def test_text_stays_text_in_csv_and_markdown(write, filled, printed):
    write(90.0, dataset=AWKWARD, method=AWKWARD)
    assert [row["dataset"] for row in filled()] == ["'" + AWKWARD]
    assert report.formats.csv_cell(-1.5) == -1.5
    markdown = pytest.importorskip("markdown_it").MarkdownIt().enable("table")
    pieces = [token.children for token in markdown.parse(printed("--format", "markdown")) if token.type == "inline"]
    assert [[piece.content for piece in cell] for cell in pieces[-3:]] == [[AWKWARD], ["90.00"], ["1"]]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(write, printed, tmp_path):
    write(90.0, method=AWKWARD), write(90.0, method="[first"), write(90.0, lm=AWKWARD), write(91.0, 1, lm=AWKWARD)
    write(10.0, method="baseline")
    body = printed("--format", "latex") + printed(*TABLES, "--format", "latex")
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}" + body + r"\end{document}"
    (tmp_path / "all.tex").write_text(document, encoding="utf-8")
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "all.tex"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout[-2000:]


def test_figures_plot_the_mean_of_every_method(write, printed, monkeypatch):
    calls = {}
    for name in "curves", "heat_maps", "bars":
        monkeypatch.setattr(plots, name, lambda path, series, *rest, name=name: calls.update({name: series}))
    matrices = np.random.default_rng(0).uniform(0, 100, (2, 5, 5))
    for seed, matrix in enumerate(matrices):
        write(90.0 + seed, seed, "pgd", {"robust": {"0.5": 70.0, "16": 10.0 + seed, "2": 40.0}})
        metrics = {"matrix": matrix.tolist(), "plasticity": 80.0, "stability": 20.0 + seed, "tradeoff": 30.0}
        write(50.0, seed, "cl", metrics, strategy="er", buffer=200, tasks=list("abcde"))
    write(80.0, 0, "pgd", {"robust": {"2": 30.0}}, method="later", preset="small")
    write(80.0, 0, "pgd", {"robust": {"2": 30.0}}, text_control="random")
    printed("figure5", "figure6", "figure7")
    assert list(calls["curves"]) == ["ExLG", "later"]
    assert list(calls["curves"]["ExLG"].items()) == [("0", 90.5), ("0.5", 70), ("2", 40), ("16", 10.5)]
    np.testing.assert_allclose(np.nan_to_num(calls["heat_maps"]["ExLG"][0]), np.tril(matrices.mean(0)))
    assert calls["bars"] == {"ExLG": {"plasticity": 80, "stability": 20.5, "trade-off": 30}}


def test_a_figure_is_also_a_pdf_and_marks_a_run_at_chance(write, printed, tmp_path, monkeypatch):
    calls, curves = [], plots.curves
    monkeypatch.setattr(plots, "curves", lambda *given: (calls.append(given), curves(*given)))
    write(90.0, 0, "pgd", {"robust": {"2": 30.0}}, method="bridge")
    write(10.0, 0, "pgd", {"robust": {"2": 10.0}}, method=AWKWARD)
    assert printed("figure5") == f"{tmp_path}/figures/figure5.png\n"
    pdf = (tmp_path / "figures/figure5.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    (_, _, _, in_pdf), (_, lines, _, title) = calls
    assert list(lines) == [AWKWARD, "bridge"] and "run1 is at chance level" in title and not in_pdf
    with pytest.raises(UserError, match=r"scripts/figure8\.sh"):
        printed("figure8", "figure5")


def bold(latex):
    """The first number of each bold cell."""
    return re.findall(r"\\textbf{([\d.]+)", latex)


def test_the_summary_marks_the_best_with_ties_and_the_least_forgetting(write, printed):
    for method, accuracy, forgetting in ("a", 60.001, 30.0), ("b", 60.004, 20.0), ("c", 50.0, 25.0):
        write(accuracy, 0, "cl", {"forgetting": forgetting}, method=method, strategy="er", buffer=200)
    assert bold(printed("--format", "latex")) == ["60.00", "60.00", "20.00"]
    assert "**20.00**" in printed("--format", "markdown") and "*" not in printed()


@pytest.mark.parametrize(
    "change", [{"buffer": 500}, {"fraction": 0.5}, {"pretrained": True}, {"val_fraction": 0.1}, {"dataset_hash": "b"}]
)
def test_a_row_on_another_problem_does_not_compete(write, printed, change):
    write(60.0, method="a"), write(70.0, method="b"), write(80.0, method="c", **change)
    assert bold(printed("--format", "latex")) == ["70.00"]


def test_a_paper_table_marks_the_best_published_and_measured_for_each_buffer(write, printed):
    def replay(accuracy, method, buffer=200, strategy="er", **changes):
        write(accuracy, 0, "cl", method=method, strategy=strategy, buffer=buffer, tasks=list("abcde"), **changes)

    replay(91.0, "baseline", 0, "joint"), replay(45.0, "baseline"), replay(44.0, "exlg"), replay(46.0, "mine")
    replay(61.0, "baseline", 500), replay(60.0, "exlg", 500), replay(99.0, "imlg", 500, lr=1, changed=["lr"])
    latex = printed("table3", "--format", "latex")
    assert bold(latex) == ["54.84", "20.39", "27.71", "61.00", "67.03", "21.68", "31.67", "46.00"]
    assert "mine, strategy er, buffer 200" in latex and "mine, strategy er, buffer 500" not in latex


def test_table3_says_which_numbers_the_paper_quotes(printed):
    text = printed("table3")
    assert re.findall(r"\[1\] ([\d.]+)", text) == ["19.62", "7.92", "92.20", "59.99"]
    assert "[1] quoted by the paper from the DER paper" in text


@pytest.mark.parametrize("method, row", [("mine", "mine"), ("Baseline", "Baseline (ours)"), ("Avg.", "Avg. (ours)")])
def test_any_other_method_gets_a_row(write, filled, printed, method, row):
    write(96.0, method=method), write(97.0, method="bridge", pretrained=True), write(93.0, method="imlg")
    found = {(cell["row"], cell["mean"], cell["published"], cell["remark"]) for cell in filled("table12")}
    assert found == {(row, "96.0", "", ""), ("bridge", "97.0", "", "pretrained")}
    assert "lost" not in printed("table12") and "bridge" not in printed("table3")


def test_another_method_gets_a_panel_where_methods_are_panels(write, filled, printed):
    targets = dict.fromkeys(["infograph", "painting", "quickdraw", "real", "sketch"], 40.0)
    for method, gain in ("baseline", 0), ("mine", 7):
        metrics = {"targets": targets | {"real": 50.0 + gain}}
        write(42.0, 0, "da", metrics, dataset="domainnet", source="clipart", method=method)
    means = {cell["panel"]: cell["mean"] for cell in filled("supp_table10") if cell["column"] == "Avg."}
    assert means == {"ResNet-50, baseline": "42.0", "ResNet-50, mine": "43.4"}
    marked = bold(printed("supp_table10", "--format", "latex"))
    assert {"57.00", "55.02"} <= set(marked) and not {"50.00", "54.57"} & set(marked)


def test_a_run_at_chance_is_named_and_its_mean_is_never_the_best(write, filled, printed):
    write(90.0, 0, test_images=10_000), write(10.5, 1, test_images=10_000)
    write(10.7, method="baseline", test_images=10_000)  # two standard errors above 10 is 10.6
    for names in [], ["table1"]:
        text = printed(*names)
        assert "† 50.25" in text and "† run1 is at chance level: it scores 10.50, and guessing 10.00" in text
        assert [row["at_chance"] for row in filled(*names)] == ["0", "1"] and text.count("†") == 2
        assert not {"50.25", "10.70"} & set(bold(printed(*names, "--format", "latex")))


@pytest.mark.parametrize(
    "dataset, env, model, flagged",
    [
        ("celeba", {}, None, "1"),
        ("celeba", {}, "{damaged", "1"),
        ("photos", {}, None, "0"),
        ("cifar10", {}, '{"classes": ["a", "b"]}', "1"),
        ("celeba", {"classes": 3}, '{"classes": ["a", "b"]}', "0"),
    ],
)
def test_the_class_count_is_the_records_or_the_models_or_the_datasets(write, filled, dataset, env, model, flagged):
    record = write(50.0, dataset=dataset, env=env)
    if model:
        record.with_name("model.json").write_text(model)
    assert [row["at_chance"] for row in filled()] == [flagged]


def test_every_named_dataset_has_a_class_count():
    assert set(CLASSES) == set(NAMES)


def test_the_report_imports_no_torch(write, tmp_path):
    write(90.0)
    code = "import sys; from common.commands.report import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[2], check=True)


@pytest.fixture
def write_new(write):
    """A record in today's format."""

    def write_new(accuracy, changed=(), inputs=None, diverged=None, **changes):
        path = write(accuracy, **changes)
        record = json.loads(path.read_text()) | {"format": 2, "changed": list(changed), "inputs": inputs or {}}
        del record["config"]["changed"]
        path.write_text(json.dumps(record | ({"diverged": diverged, "metrics": {}} if diverged else {})))

    return write_new


def test_a_diverged_seed_counts_as_guessing_and_is_named(write_new, filled, printed):
    write_new(90.0)
    write_new(None, seed=1, env={"guess": 10.0}, diverged="the loss is not finite")
    for (row,) in filled(), filled("table1"):
        assert (row["mean"], row["n"], row["diverged"]) == ("50.0", "2", "1")
    assert "diverged" in printed() and "diverged" in printed("table1")


def test_only_runs_that_differ_by_seed_are_pooled(write_new, filled):
    images = {"as_read": "a", "scored_hash": "b"}
    write_new(1.0, env=images | {"dataset_hash": "c"}, data_hash="c")
    write_new(3.0, seed=1, env=images | {"dataset_hash": "d"}, data_hash="d")  # its seed drew noise for the labels
    write_new(10.0, seed=2, env=images | {"as_read": "another copy"})
    write_new(20.0, seed=3, env=images | {"scored_hash": "another split"})
    write_new(30.0, seed=4, env=images, inputs={"unlabelled_list_hash": "a file"})
    write_new(40.0, seed=5, env=images | {"trained_by": "shortcut"})
    assert sorted(float(row["mean"]) for row in filled()) == [2, 10, 20, 30, 40]


def test_a_row_shows_what_defines_it_and_a_table_its_sources(write_new, printed):
    write_new(50.0, changed=["noise"], noise=5, tinted=True, tint=0.25, env={"source_hash": "a"})
    assert "tint 0.25, noise 5" in printed() and "versions of the source" not in printed()
    write_new(50.0, env={"source_hash": "b"})
    assert "2 versions of the source" in printed()


def test_a_model_that_names_the_largest_class_is_at_chance(write_new, filled):
    write_new(90.0, test_images=1000, env={"classes": 2, "guess": 90.0})
    write_new(93.0, method="imlg", test_images=1000, env={"classes": 2, "guess": 90.0})
    assert [row["at_chance"] for row in filled()] == ["1", "0"]


def test_each_row_is_held_against_the_baseline_of_its_own_problem(write_new, filled, printed):
    for seed, (baseline, gain) in enumerate([(50, 1), (60, 2), (70, 3)]):
        write_new(baseline, method="baseline", seed=seed)
        write_new(baseline + gain, seed=seed)
        write_new(baseline - 20, method="baseline", seed=seed, changed=["fraction"], fraction=0.5)
        write_new(baseline - 10, seed=seed, changed=["fraction"], fraction=0.5)
    write_new(99, changed=["epochs"], epochs=7)
    rows = {row["settings"]: row for row in filled("runs", "--against", "baseline") if row["method"] == "exlg"}
    assert [float(rows[""][name]) for name in ("gain", "low", "high", "seeds")] == [2, -0.4841, 4.4841, 3]
    assert (rows["fraction 0.5"]["gain"], rows["epochs 7"]["seeds"]) == ("10.0", "0")
    assert "+2.00 [-0.48, +4.48]" in printed("--against", "baseline")
    with pytest.raises(UserError, match="--against basline"):
        printed("--against", "basline")
