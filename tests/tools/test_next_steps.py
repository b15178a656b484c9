"""What follows a fit: Python, doubtful labels, what to label next, abstaining, and cross-validation."""

import csv
import io
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from common import fit_classifier, load_model
from common.commands import evaluate, predict
from common.data import Reading, load
from common.data.images import from_pixels
from common.model.hub_net import HubNet
from common.system.errors import UserError
from common.tools.fit.familiarity import threshold_for
from common.tools.fit.label_next import labelling_order
from common.tools.fit.scores import folds_of


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


def predicted(capsys, *words):
    capsys.readouterr()
    predict.main([*map(str, words), "--format", "csv"])
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_python_makes_the_commands_run_and_gives_its_predictions(fit_run, capsys):
    folder, _, _ = fit_run("photos --shots 4 --ignore snow grass")
    model = fit_classifier(Path("photos"), shots=4, ignore=["snow", "grass"], backbone="./siglip")
    assert model.folder == folder
    (row,) = predicted(capsys, folder, "photos/dog/0.jpg")
    picture = Image.open("photos/dog/0.jpg")
    forms = ["photos/dog/0.jpg", picture, np.asarray(picture), picture.convert("RGBA")]
    assert model.predict(forms) == [row["class_1"]] * 4 == ["dog"] * 4
    assert model.predict_proba(forms)[:, model.classes.index("dog")] == pytest.approx(float(row["probability_1"]), 1e-3)
    assert model.familiarity(picture) == pytest.approx(float(row["familiarity"]), abs=1e-3)
    assert model.embed(forms).shape == (4, 16) and model.predict([]) == []


def test_python_takes_generators_and_a_path_is_never_a_benchmark(fit_run):
    Path("photos").rename("digits")
    words = {"classes": (name for name in ["owl"]), "ignore": (phrase for phrase in ["snow", "grass"])}
    model = fit_classifier(Path("./digits"), backbone=Path("siglip"), **words)
    assert model.classes == ["cat", "dog", "guinea_pig", "owl"]
    assert model.folder == fit_run("./digits --classes owl --ignore snow grass")[0]


def test_a_pil_image_is_turned_upright_like_its_file(fit_run):
    model = load_model(fit_run("photos")[0])
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open("photos/cat/0.jpg").rotate(90, expand=True).save("turned.png", exif=exif)
    upright, file, picture = model.embed(["photos/cat/0.jpg", "turned.png", Image.open("turned.png")])
    assert file == pytest.approx(upright, abs=1e-5) and picture == pytest.approx(upright, abs=1e-5)


@pytest.mark.parametrize(
    "keywords", [{"shots": -1}, {"shots": 0.5}, {"classes": "cat"}, {"columns": {"who": "x"}}, {"precision": "half"}]
)
def test_a_bad_keyword_is_named(keywords):
    with pytest.raises(UserError, match=next(iter(keywords))):
        fit_classifier("photos", **keywords)


def test_a_model_takes_bytes_as_pixels_and_refuses_what_is_no_image(fit_run):
    model = load_model(fit_run("photos")[0])
    pixels = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    torch.testing.assert_close(model(pixels), model(pixels / 255))
    for wrong in pixels.long(), pixels.permute(0, 2, 3, 1), ["photos/cat/0.jpg"]:
        with pytest.raises(UserError):
            model(wrong)
    with pytest.raises(UserError, match="uint8 array"):
        model.predict([np.zeros((16, 16, 3))])


def test_a_wrong_label_leads_the_list_and_shows_on_the_page(fit_run, photos, capsys):
    photos(Path("set/test"), numbers=[10])
    Path("photos/dog/3.jpg").rename("photos/cat/stray.jpg")
    Path("photos").rename("set/train")
    folder, _, said = fit_run("set")
    rows = rows_of(folder / "doubtful.csv")
    assert (Path(rows[0]["path"]).name, rows[0]["label"], rows[0]["suggested"]) == ("stray.jpg", "cat", "dog")
    assert len(rows) == 30 and "look wrong: 1 of 30" in said.out
    for dataset in [], ["moved"]:
        if dataset:
            Path("set").rename("moved")
        evaluate.main([str(folder), *dataset])
        assert "looks like <b><bdi>dog" in Path(capsys.readouterr().out.splitlines()[-1]).read_text(encoding="utf-8")


def test_label_next_is_the_next_dataset_once_some_blanks_are_filled(fit_run, photos):
    photos(Path("pile"), numbers=range(10, 16))
    folder, _, _ = fit_run("photos --shots 2 --unlabelled pile")
    rows = rows_of(folder / "label-next.csv")
    assert [bool(row["label"]) for row in rows] == [False] * 18 + [True] * 30
    for row in rows[:5]:
        row["label"] = Path(row["path"]).parent.name
    write_rows(folder / "label-next.csv", rows)

    config = fit_run(str(folder / "label-next.csv"))[1]["config"]
    assert (config["train_images"], config["unlabelled_images"], config["test_images"]) == (24 + 5, 13, 6)
    fit_run("photos --shots 2 --unlabelled pile --overwrite")
    assert rows_of(folder / "label-next.csv") == rows and (folder / "label-next-2.csv").exists()


def patient_of(path):
    return f"{Path(path).parent.name} {int(Path(path).stem) // 2}"


def label_all(file):
    rows = rows_of(file)
    write_rows(file, [row | {"label": Path(row["path"]).parent.name} for row in rows])
    return rows


def patients_by_side(file, **options):
    data = load(str(file), Path(), **options)
    return [set(map(patient_of, images.paths)) for images in (data.train, data.test)]


@pytest.fixture
def patients(fit_run):
    """A label file of the photos. Each patient has two, of which one is labelled."""
    rows = []
    for file in sorted(Path().glob("photos/*/*")):
        label = file.parent.name if int(file.stem) % 2 else ""
        rows.append({"path": file, "label": label, "group": "ward", "unit": patient_of(file)})
    write_rows(Path("list.csv"), rows)
    return patients_by_side("list.csv")


@pytest.mark.parametrize("flags", ["", "--unlabelled photos --shots 1", "--no-test", "--val-fraction 0.5 --limit 4"])
def test_label_next_carries_the_whole_dataset_and_keeps_each_patient_on_their_side(fit_run, patients, flags):
    file = fit_run(f"list.csv {flags}")[0] / "label-next.csv"
    rows = label_all(file)
    assert len(rows) == 30 and sum(bool(row["label"]) for row in rows) == 15
    assert all((row["unit"], row["group"]) == (patient_of(row["path"]), "ward") for row in rows)
    assert patients_by_side(file) == patients
    assert not {patient_of(row["path"]) for row in rows if row["suggested"]} & patients[1]


def test_a_new_image_needs_its_patient_and_then_joins_their_side(fit_run, patients, photos):
    photos(Path("pile"), ["cat"], [20])
    file = fit_run("list.csv --unlabelled pile")[0] / "label-next.csv"
    label_all(file)
    with pytest.raises(UserError, match=r"20\.jpg has no unit"):
        load(str(file), Path())
    write_rows(file, [row | {"unit": row["unit"] or min(patients[1])} for row in rows_of(file)])
    assert any("pile" in path for path in load(str(file), Path()).test.paths)


def test_label_next_still_works_after_a_move(fit_run, photos):
    photos(Path("home/pile"), numbers=range(10, 12))
    Path("photos").rename("home/photos")
    file = fit_run("home/photos --unlabelled home/pile --out home/runs")[0] / "label-next.csv"
    label_all(file)
    expected = load(str(file), Path()).as_read
    file = Path("home").rename("moved") / file.relative_to("home")
    assert load(str(file), Path()).as_read == expected
    Path("moved").rename("home")
    file = Path("home", *file.parts[1:])
    assert load(str(file), Path(), reading=Reading(images=Path("home/photos").rename("away"))).as_read == expected


def test_the_first_images_to_label_cover_the_clusters_that_have_no_label():
    cluster = torch.arange(5).repeat_interleave(torch.tensor([60, 20, 10, 5, 5]))
    features = torch.eye(16)[cluster] + 0.05 * torch.randn(100, 16, generator=torch.Generator().manual_seed(0))
    order = labelling_order(features[:1], features)
    assert sorted(cluster[order[:4]].tolist()) == [1, 2, 3, 4] and sorted(order.tolist()) == list(range(100))


def test_abstaining_turns_away_strangers_and_keeps_the_known(fit_run, photos, capsys):
    photos(Path("new"), ["cat", "dog", "stranger"], range(20, 30))
    folder, _, _ = fit_run("photos --no-text")
    rows = predicted(capsys, folder, "new", "--abstain")
    answers = [row["class_1"] for row in rows]
    assert answers[20:] == ["none of these"] * 10 and answers[:20].count("none of these") <= 4
    assert load_model(folder).predict([row["path"] for row in rows], abstain=True) == answers
    with pytest.raises(UserError, match="too few images"):
        predicted(capsys, fit_run("--classes cat dog")[0], "new", "--abstain")


@pytest.mark.parametrize("count", [6, 19, 120])
def test_the_threshold_keeps_about_95_in_100(count):
    values = torch.randn(2000, count + 1, generator=torch.Generator().manual_seed(0))
    assert np.mean([row[0] >= threshold_for(row[1:]) for row in values]) == pytest.approx(0.95, abs=0.02)


def test_few_labels_are_cross_validated_and_no_fold_sees_its_own(fit_run, photos):
    _, record, said = fit_run("photos")
    assert record["metrics"]["cross_validated"]["accuracy"] == 100 and "all 30 labelled" in said.out
    assert "--no-test" in said.out and "cross_validated" in fit_run("photos --no-test")[1]["metrics"]
    photos(Path("same"), ["cat"], range(12))
    rows = [f"same/cat/{i}.jpg,class {i // 2}" for i in range(12)]  # six classes that nothing tells apart
    Path("same.csv").write_text("\n".join(["path,label", *rows]))
    assert fit_run("same.csv --no-text")[1]["metrics"]["cross_validated"]["accuracy"] < 50


def test_folds_keep_units_whole_and_spread_each_class():
    units = torch.arange(30).repeat_interleave(3)
    pixels = np.random.default_rng(0).integers(0, 256, (90, 3, 16, 16), np.uint8)
    images = replace(from_pixels(pixels, (units % 3).tolist()), units=units)
    folds = folds_of(images)
    assert (folds.view(30, 3).diff() == 0).all()
    assert all(sorted(images.labels[folds == fold].unique().tolist()) == [0, 1, 2] for fold in range(10))


def test_fits_on_one_backbone_share_its_file_and_each_loads_when_copied(fit_run):
    first, second = fit_run("photos")[0], fit_run("photos --shots 1")[0]
    (file,) = first.glob("backbone-*")
    assert file.samefile(second / file.name) and (first / "model.safetensors").stat().st_size < file.stat().st_size / 5
    expected = load_model(second).predict_proba("photos/cat/0.jpg")
    shutil.copytree(second, "copy")
    for place in "runs", "siglip", "cache":
        shutil.rmtree(place)
    assert load_model("copy").predict_proba("photos/cat/0.jpg") == pytest.approx(expected)


def test_a_write_to_a_shared_backbone_is_refused_or_noticed(fit_run):
    first, second = fit_run("photos")[0], fit_run("photos --shots 1")[0]
    (file,) = first.glob("backbone-*")
    assert not file.stat().st_mode & 0o222
    file.chmod(0o644)
    file.write_bytes(file.read_bytes()[:-4] + b"junk")  # one weight
    with pytest.raises(UserError, match=f"{file.name} has changed"):
        load_model(second)
    load_model(fit_run("photos --shots 1 --overwrite")[0])


def test_predict_computes_as_the_fit_did_where_that_is_fastest(fit_run, capsys, monkeypatch):
    exact, fast = (fit_run(f"photos --precision {name} --out {name}")[0] for name in ("float32", "bfloat16"))
    formats, forward = [], HubNet.forward_features
    monkeypatch.setattr(
        HubNet, "forward_features", lambda net, x: formats.append(torch.is_autocast_enabled("cpu")) or forward(net, x)
    )

    def is_in_16_bits(*words):
        assert predicted(capsys, "--device", "cpu", *words, "photos/dog/0.jpg")[0]["class_1"] == "dog"
        return formats[-1]

    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": True})
    assert is_in_16_bits(fast) and not is_in_16_bits(exact) and not is_in_16_bits("--precision", "float32", fast)
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)
    assert not is_in_16_bits(fast)


def test_any_trained_run_predicts_from_files(experiment, tmp_path, photos):
    photos(tmp_path / "photos")
    model = load_model(experiment("iid --preset small --epochs 1 --dataset", tmp_path / "photos").folder)
    test = load(str(tmp_path / "photos"), Path()).test
    chances = model.predict_proba([tmp_path / "photos" / name for name in test.names])
    assert chances == pytest.approx(model(test.pixels(32)).softmax(1).detach().numpy(), abs=1e-5)
    with pytest.raises(UserError, match="only a model from `fit`"):
        model.predict(tmp_path / "photos/cat/0.jpg", abstain=True)
