"""`langguide fit`, on tiny random backbones."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tiny_backbones import MEAN, SIDE, STD, write_backbone

from benchmarks import few_label_page
from common import load_model
from common.commands import EXPERIMENTS, fit, predict, report
from common.data import load
from common.model.hub_net import HubNet
from common.system.errors import UserError

CLASSES = ["cat", "dog", "guinea_pig"]


def test_a_fit_is_an_ordinary_run(fit_run, tmp_path, capsys):
    folder, record, said = fit_run("photos")
    test, metrics = load("photos", Path()).test, record["metrics"]
    predicted = load_model(folder)(test.pixels(SIDE) / 255).argmax(1)
    assert record["experiment"] == "fit" and "text alone" in said.out and "labels alone" in said.out
    assert metrics["accuracy"] == pytest.approx(100 * (predicted == test.labels).float().mean().item())
    assert 50 < metrics["accuracy"] <= metrics["interval"]["high"] > metrics["interval"]["low"]
    assert metrics["labels_alone"]["accuracy"] == fit_run("photos --no-text")[1]["metrics"]["accuracy"]
    assert metrics["text_alone"]["accuracy"] == fit_run("photos --shots 0")[1]["metrics"]["accuracy"]
    predict.main([str(folder), "photos/dog", "--format", "csv"])
    assert [row["class_1"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))].count("dog") > 5
    report.main(["runs"])
    assert f"{metrics['accuracy']:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_names_alone_give_the_backbones_own_zero_shot_classifier(fit_run, family, tmp_path):
    from transformers import AutoTokenizer

    theirs, images = write_backbone(family, tmp_path / family), torch.rand(4, 3, SIDE, SIDE)
    model = load_model(fit_run("--classes cat GuineaPig", family)[0])
    padding = {"padding": "max_length", "max_length": 64}
    tokens = AutoTokenizer.from_pretrained(family)(["a photo of a cat.", "a photo of a guinea pig."], **padding)
    pixels = (images - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    found = theirs(torch.tensor(tokens["input_ids"]), pixels, interpolate_pos_encoding=True)
    torch.testing.assert_close(model(images), 100 * found.image_embeds @ found.text_embeds.T, atol=1e-3, rtol=0)


def test_features_are_computed_once_and_shots_follow_the_seed(fit_run, monkeypatch):
    fit_run("photos")
    seen, forward = [], HubNet.forward_features
    monkeypatch.setattr(HubNet, "forward_features", lambda net, x: seen.append(len(x)) or forward(net, x))
    first, second = (fit_run(f"photos --shots 2 --seed {seed}")[1]["config"] for seed in (0, 1))
    assert first["train_images"] == second["train_images"] == 6 and first["data_hash"] != second["data_hash"]
    assert set(seen) == {1}  # the blank image that measures a new backbone


def test_unlabelled_images_are_used_and_test_images_never(fit_run):
    plain, _, _ = fit_run("photos --shots 1")
    folder, record, said = fit_run("photos --shots 1 --unlabelled photos")
    assert record["config"]["unlabelled_images"] == 30 - 6 - 3 and "6 test images" in said.err
    assert not torch.allclose(load_model(plain).head.weight, load_model(folder).head.weight)


def test_groups_are_scored_and_the_named_shortcut_is_removed(fit_run):
    from common import embed_descriptions

    paths = sorted(Path().glob("photos/*/*"))
    rows = [f"{path},{path.parent.name},{'snow' if i % 2 else 'grass'}" for i, path in enumerate(paths)]
    Path("list.csv").write_text("\n".join(["path,label,group", *rows]))
    folder, record, said = fit_run("list.csv --ignore snow grass")
    snow, grass = F.normalize(embed_descriptions(["a photo of a snow.", "a photo of a grass."], "./siglip"))
    along = (
        load_model(path).head.weight @ F.normalize(snow - grass, dim=0) for path in (folder, fit_run("list.csv")[0])
    )
    assert next(along).abs().max() < 1e-3 < next(along).abs().max()
    assert "worst group" in said.out and record["metrics"]["worst_group"] == min(record["metrics"]["groups"].values())


def test_descriptions_and_added_classes_reach_the_head(fit_run):
    Path("words.json").write_text(json.dumps({name: f"A {name} at rest." for name in [*CLASSES, "horse"]}))
    plain, described = (
        load_model(fit_run(f"photos --classes horse Cat {x}")[0]) for x in ("", "--descriptions words.json")
    )
    assert plain.classes == [*CLASSES, "horse"] and not torch.allclose(plain.head.weight, described.head.weight)


def test_a_classes_vector_is_its_names_plus_the_mean_of_its_descriptions(fit_run):
    from common import embed_descriptions

    Path("words.json").write_text(json.dumps({"cat": ["Small.", "It purrs."], "dog": "It barks."}))
    weight = load_model(fit_run("--classes cat dog --descriptions words.json")[0]).head.weight
    texts = ["a photo of a cat.", "cat: Small.", "cat: It purrs."]
    name, first, second = F.normalize(embed_descriptions(texts, "./siglip"))
    torch.testing.assert_close(weight[0], 100 * F.normalize(name + (first + second) / 2, dim=0), atol=1e-3, rtol=0)


def test_the_control_gives_every_class_anothers_text(fit_run):
    real, shuffled = (
        load_model(fit_run(f"photos --shots 0 {x}")[0]).head.weight for x in ("", "--text-control shuffled")
    )
    same = (real[:, None] == shuffled).all(2)
    assert same.sum() == 3 and not same.diagonal().any()


def test_a_backbone_that_cannot_read_says_so(fit_run):
    _, record, said = fit_run("photos", "dinov2")
    assert "labels alone" in said.err and record["env"]["text_weight"] == 0 and "text_alone" not in record["metrics"]
    with pytest.raises(UserError, match="cannot read cat"):
        fit_run("photos --shots 0", "dinov2")


def test_an_imagenet_head_reads_through_the_bridge(tmp_path):
    from common.methods.bridge import imagenet_head

    fit.main(["--classes", "elephant", "guitar", "--backbone", "resnet18", "--out", str(tmp_path)])
    weight, names = imagenet_head("resnet18.a1_in1k")
    nearest = (load_model(next(tmp_path.glob("fit/[!.]*"))).head.weight @ (weight - weight.mean(0)).T).argmax(1)
    assert "elephant" in names[nearest[0]] and "guitar" in names[nearest[1]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give a DATASET"),
        ("--classes cat", "two or more classes"),
        ("--classes cat ''", "empty"),
        ("photos --ignore snow", "two or more"),
        ("photos --shots 0 --no-text", "--no-text cannot"),
        ("photos --unlabelled nowhere", "nowhere"),
        ("photos --no-test --val-fraction 0.2", "--no-test"),
    ],
)
def test_a_command_that_cannot_work_is_refused(fit_run, flags, message):
    with pytest.raises(UserError, match=message):
        fit_run(flags)


def test_no_script_imports_fit():
    code = f"import sys, {', '.join(f'exp_{name}' for name in EXPERIMENTS)}; assert 'common.tools' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=few_label_page.ROOT, check=True)


def test_the_pages_tables_are_made_from_the_record():
    for path in few_label_page.PAGES:
        assert few_label_page.page(path) == path.read_text(encoding="utf-8")
