"""The tools keep users' files, show nothing stale, and let no test image into training."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from tiny_lms import write_lm

from common import load_model
from common.commands import evaluate, predict
from common.model.hub_net import HubNet
from common.system.errors import UserError

SHARED_CACHE = os.environ["LANGGUIDE_CACHE"]


def label_file(name="list.csv", header="path,label,split,who"):
    files = sorted(Path().glob("photos/*/*"))
    rows = [f"{file},{file.parent.name},{'test' if i % 10 < 4 else 'train'},p{i // 2}" for i, file in enumerate(files)]
    Path(name).write_text("\n".join([header, *rows]))


def summary_of(capsys, *words):
    capsys.readouterr()
    evaluate.main(list(map(str, words)))
    said = capsys.readouterr()
    page = Path(said.out.splitlines()[-1])
    return next(csv.DictReader((page.parent / "summary.csv").read_text().splitlines())), said.err


def test_evaluate_keeps_the_users_files_and_replaces_its_own(fit_run, capsys):
    folder, _, _ = fit_run("photos")
    mine = dict.fromkeys(["classes.csv", "groups.csv", "index.html"], "mine")
    for name, text in mine.items():
        Path(name).write_text(text)
    assert "classes-2.csv" in summary_of(capsys, folder, "--out", ".")[1]
    before = set(Path().iterdir())
    summary_of(capsys, folder, "--out", ".")
    assert {name: Path(name).read_text() for name in mine} == mine and set(Path().iterdir()) == before


def test_grad_cam_keeps_a_users_picture(fit_run):
    Path("1-0.png").write_text("mine")
    predict.main([str(fit_run("photos", "resnet")[0]), "photos/cat/0.jpg", "--grad-cam", "."])
    assert Path("1-0.png").read_text() == "mine" and Path("1-0-2.png").exists()


def test_overwrite_removes_what_was_made_from_the_old_model_and_nothing_else(fit_run, capsys):
    folder, _, _ = fit_run("photos")
    before = {path.name for path in folder.iterdir()}
    summary_of(capsys, folder)
    for name in "model.onnx", "notes.csv":
        (folder / name).write_text("x")
    fit_run("photos --overwrite")
    assert {path.name for path in folder.iterdir()} == before | {"notes.csv"}


def test_units_and_the_grouping_of_phrases_are_in_the_key(fit_run):
    label_file()
    flags = ["", "--columns unit=who", "--ignore 'a, b' c", "--ignore a 'b, c'", "--ignore a b --ignore c d"]
    assert len({fit_run(f"list.csv {own}")[0] for own in flags}) == len(flags)


def test_a_record_names_a_language_model_only_if_it_was_used_and_notices_a_new_one(fit_run):
    assert "lm" not in fit_run("photos --lm gpt2-large")[1]["config"]
    command = "--classes cat dog --backbone resnet18 --lm ./lm"
    write_lm("bert", "lm", seed=0)
    assert "lm_hash" in fit_run(command)[1]["inputs"]
    write_lm("bert", "lm", seed=1)
    with pytest.raises(UserError, match="--lm folder changed"):
        fit_run(command)


def test_evaluate_says_when_the_data_has_changed(fit_run, photos, capsys):
    folder, _, _ = fit_run("photos --shots 2")
    assert "changed" not in summary_of(capsys, folder)[1]
    photos(Path("photos"), ["dog"], [30])
    assert "changed" in summary_of(capsys, folder)[1]
    stored = json.loads((folder / "data.json").read_text())
    del stored["as_read"]  # as in a run of an earlier release
    (folder / "data.json").write_text(json.dumps(stored))
    assert "changed" in summary_of(capsys, folder)[1]


@pytest.mark.parametrize("dataset", [[], ["list.csv"], ["copy.csv"]])
def test_evaluate_keeps_the_runs_columns_and_its_cached_features(fit_run, capsys, monkeypatch, dataset):
    label_file(header="photo,kind,split,who")
    shutil.copy("list.csv", "copy.csv")
    folder, record, _ = fit_run("list.csv --columns path=photo label=kind unit=who")
    seen, forward = [], HubNet.forward_features
    monkeypatch.setattr(HubNet, "forward_features", lambda net, x: seen.append(len(x)) or forward(net, x))
    summary, _ = summary_of(capsys, folder, *dataset)
    assert float(summary["low"]) == pytest.approx(record["metrics"]["interval"]["low"], abs=0.01)
    assert set(seen) == {1}  # blank images that measure the model


@pytest.mark.parametrize("flags", ["", "--val-fraction 0.5", "--limit 6"])
def test_no_copy_of_a_test_image_is_learned_from(fit_run, photos, flags):
    photos(Path("set/train"), numbers=range(4))
    photos(Path("set/test"), numbers=range(4, 8))
    photos(Path("pile"), numbers=range(8, 10))
    for number, file in enumerate(Path().glob("set/test/*/*")):
        Image.open(file).save(f"pile/{number}.png")
    assert fit_run(f"set --unlabelled pile {flags}")[1]["config"]["unlabelled_images"] == 6


def test_features_that_are_not_finite_get_no_accuracy(fit_run, monkeypatch):
    forward = HubNet.forward_features
    monkeypatch.setattr(HubNet, "forward_features", lambda net, x: forward(net, x) * (1 if len(x) == 1 else torch.nan))
    with pytest.raises(UserError, match="not finite"):
        fit_run("photos")


def test_images_of_one_class_alone_are_not_reported_as_used(fit_run):
    shutil.copytree("photos/cat", "one/cat")
    folder, record, said = fit_run("one --classes dog")
    assert record["config"]["train_images"] == 0 and "'cat' are not used" in said.err
    assert torch.equal(load_model(folder).head.weight, load_model(fit_run("--classes cat dog")[0]).head.weight)


def test_classes_of_one_name_are_told_apart_by_their_wordnet_ids(fit_run):
    shutil.copytree("photos/cat", "cranes/n02012849")
    shutil.copytree("photos/dog", "cranes/n03126707")
    folder, _, said = fit_run("cranes --shots 0 --classes n03126707")
    bird, machine = load_model(folder).head.weight
    assert (bird - machine).norm() > 1 and "one text vector" not in said.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--classes 狗 鸟 cat --backbone resnet18", "apart: '狗' = '鸟'"),
        ("--classes 狗狗 cat --backbone resnet18", "cannot read: 狗狗"),
        ("photos --classes class_4", "cannot read: class_4"),
    ],
)
def test_a_class_that_has_neither_images_nor_usable_text_is_refused(fit_run, monkeypatch, flags, message):
    monkeypatch.setenv("LANGGUIDE_CACHE", SHARED_CACHE)  # it has the vectors of ImageNet's classes
    with pytest.raises(UserError, match=message):
        fit_run(flags)
