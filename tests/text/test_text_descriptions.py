"""Built-in descriptions, users' files, and the text figures."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from PIL import Image

from common.commands import text_figures as figures
from common.data import load
from common.system.errors import UserError
from common.text import describe
from common.text.class_text import BUILT_IN
from tests.tiny_lms import write_lm

CLASSES = ["sea lion", "café"]
EXPECTED = [["Sleek, with flippers.", "It barks."], ["Small tables; cups."]]
SIZES = {"celeba": 2, "cifar10": 10, "cifar100": 100, "digits": 10, "dn4il": 100, "pacs": 7, "tinyimagenet": 200}


@pytest.fixture(autouse=True)
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def real_data():
    return Path(os.environ.get("LANGGUIDE_TEST_DATA") or pytest.skip("LANGGUIDE_TEST_DATA is not set"))


@pytest.mark.parametrize("dataset", SIZES)
def test_built_in_files_are_whole_credited_and_of_the_papers_length(dataset):
    file = json.loads((BUILT_IN / f"{dataset}.json").read_text())
    sentences = [text for texts in describe(dataset, list(file["descriptions"]), None) for text in texts]
    assert "Model-written" in file["credit"]
    assert len(set(sentences)) == SIZES[dataset] * (5 if dataset == "celeba" else 1)
    assert [text for text in sentences if not 20 <= len(text.split()) <= 25] == []


def test_celeba_never_mentions_the_shortcut():
    text = str(describe("celeba", ["female", "male"], None))
    assert "jawline" in text
    assert not re.search("hair|blond|brunette", text, re.IGNORECASE)


def test_text_follows_the_name_and_not_the_position():
    (ship,), (airplane,), (automobile,) = describe("cifar10", ["Ship", "airplane", "automobile"], None)
    assert "hull" in ship and "fuselage" in airplane and "four-wheeled" in automobile


@pytest.mark.parametrize("dataset", ["cifar10", "cifar100", "pacs", "tinyimagenet"])
def test_every_real_class_has_a_description(real_data, dataset):
    data = load(dataset, real_data)
    assert all(len(texts[0].split()) >= 20 for texts in describe(data.name, data.classes, data.wnids))


def test_every_real_dn4il_class_has_a_description(real_data):
    names = {line.split("/")[1] for line in (real_data / "lists/dn4il/real_test.txt").read_text().splitlines()}
    assert [len(texts[0].split()) >= 20 for texts in describe("dn4il", sorted(names), None)] == [True] * 100


def test_wordnet_ids_tell_namesakes_apart(capsys):
    from timm.data import ImageNetInfo

    machine, bird, unknown = describe("mine", ["crane"] * 3, ["n03126707", "n02012849", "n99999999"])
    assert "lattice boom" in machine[0]
    assert bird == [ImageNetInfo().label_name_to_description("n02012849", detailed=True)]
    assert unknown == ["crane"]
    assert "1 of 3 classes" in capsys.readouterr().err


def test_without_descriptions_the_names_are_used_and_the_run_says_so(capsys):
    assert describe("mine", CLASSES, None) == [["sea lion"], ["café"]]
    assert "using the class names" in capsys.readouterr().err
    describe("digits", ["zero", "nine"], None)
    assert capsys.readouterr().err == ""


def test_the_papers_ablations():
    assert describe("cifar10", ["bird", "airplane"], None, "simple") == [["This is a bird"], ["This is an airplane"]]
    assert describe("cifar10", ["bird", "cat"], None, "random") == [["The photo of an object or entity"]] * 2


FILES = {
    "plain.json": '{"café": "Small tables; cups.", "sea lion": ["Sleek, with flippers.", "It barks."]}',
    "marked.JSON": '\ufeff{"CAFE\u0301": " Small tables;  cups.", "Sea_Lion": ["Sleek, with flippers.", "It barks."]}',
    "repeat.json": '{"sea lion": "Sleek, with flippers.", "café": "Small tables; cups.", "sea lion": "It barks."}',
    "plain.csv": 'class,description\nsea lion,"Sleek, with flippers."\ncafé,Small tables; cups.\nsea lion,It barks.\n',
    "excel.csv": "\ufeffMy classes;\r\n Description ;LABEL\r\nSleek, with flippers.;Sea_Lion\r\n;\r\n"
    'It barks.; sea lion \r\n"Small tables; cups.";Café\r\n',
    "tabs.tsv": "label\tdescription\nsea lion\tSleek, with flippers.\nsea lion\tIt barks.\ncafé\tSmall tables; cups.",
    "indexed.csv": 'label,class,description\n0,sea lion,"Sleek, with flippers."\n0,sea lion,It barks.\n'
    "1,café,Small tables; cups.\n",
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_have_them(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert describe("mine", CLASSES, None, str(tmp_path / name)) == EXPECTED


def test_a_file_may_use_wordnet_ids_and_is_read_afresh(tmp_path):
    path = tmp_path / "text.json"
    for bird in ("A bird.", "A tall bird."):
        path.write_text(json.dumps({"n02012849": bird, "crane": "A machine."}))
        assert describe("mine", ["crane"] * 2, ["n03126707", "n02012849"], str(path)) == [["A machine."], [bird]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"café": "x", "see lion": "y"}', r"class 'sea lion' has no description \(nearest: 'see lion'\)"),
        ("a.json", '{"café": "x", "sea-lion": "y", "SeaLion": "z"}', "'sea lion' fits several entries"),
        ("a.json", '{"café": "", "sea lion": " "}', "class 'sea lion' has no description"),
        ("a.json", '{"café": 3}', "'café' must be a sentence"),
        ("a.json", '["x", "y"]', "one JSON object"),
        ("a.json", '{"café": "x",}', "not valid.*line 1"),
        ("a.csv", "name,description\ncafé,x\n", "'class'"),
        ("a.csv", "class,text\ncafé,x\n", "description"),
        ("detialed", None, "no such file.*detailed, simple or random"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(UserError, match=message) as error:
        describe("mine", CLASSES, None, str(tmp_path / name))
    assert name in str(error.value)


def test_similarity_is_the_cosine_rescaled():
    mean = torch.tensor([[2.0, 0.0], [0.0, 3.0], [-1.0, 0.0]])
    assert figures.similarity(mean).tolist() == [[1, 0.5, 0], [0.5, 1, 0.5], [0, 0.5, 1]]


@pytest.mark.parametrize(("kind", "legend_classes"), [("tsne", 3), ("tsne", 2), ("similarity", 3)])
def test_figures_have_a_panel_for_each_lm_and_literal_names(tmp_path, monkeypatch, capsys, kind, legend_classes):
    monkeypatch.setattr(figures, "LEGEND_CLASSES", legend_classes)
    lms = [write_lm(family, tmp_path / family) for family in ("bert", "gpt2")]
    names = ["$\\nonsense{$", "=1+1", "a & 50%"]  # The first fails to draw if it is read as mathematics.
    figures.main([kind, "--classes", *names, "--concept-lm", *lms, "--pooling", "eos", "--out", str(tmp_path / "out")])
    with Image.open(capsys.readouterr().out.strip()) as image:
        assert image.width > 2 * image.height


def test_figure_classes_come_from_the_dataset(tmp_path):
    assert figures.choose_classes("digits", tmp_path, ["Nine", "one"]) == ["nine", "one"]
    with pytest.raises(UserError, match=r"'sevn' is not a class of digits \(nearest: 'seven'\)"):
        figures.main(["tsne", "--dataset", "digits", "--classes", "one", "sevn"])
    with pytest.raises(UserError, match="at least two"):
        figures.main(["similarity", "--classes", "cat"])


@pytest.mark.parametrize("between", ["\n```\nSorry, corrected:\n```json\n", "\n", " I mean "])
def test_a_later_json_block_corrects_and_continues_an_earlier_one(tmp_path, between):
    file = tmp_path / "answer.txt"
    blocks = '{"cat": "Draft.", "dog": "Barks."}', '{"Cat": "Purrs.", "owl": "Hoots."}'
    file.write_text(f"```json\n{between.join(blocks)}\n```\n")
    assert describe("pets", ["cat", "dog", "owl"], None, str(file)) == [["Purrs."], ["Barks."], ["Hoots."]]
    file.write_text(between.join(blocks)[:-9])
    with pytest.raises(UserError, match="not valid"):
        describe("pets", ["cat", "dog"], None, str(file))


def test_a_file_for_other_classes_gets_a_short_refusal(tmp_path):
    (tmp_path / "other.json").write_text(json.dumps({f"plant {i}": "Green." for i in range(300)}))
    with pytest.raises(UserError, match="and 280 more classes") as error:
        describe("pets", [f"animal {i}" for i in range(300)], None, str(tmp_path / "other.json"))
    assert str(error.value).count("nearest") == 20
