"""`langguide evaluate`, against scikit-learn's metrics."""

import csv
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import standins
import torch
from sklearn import metrics

from common.commands import evaluate
from common.data.images import from_pixels
from common.system.errors import UserError
from common.tools.evaluate.tables import review

MARKUP = ["<script>alert(1)", '"><img src=x onerror=y>', "=1+1 & {{ 7*7 }}"]


def test_the_numbers_are_scikit_learns():
    from sklearn.calibration import calibration_curve

    draw = torch.Generator().manual_seed(0)
    labels = torch.randint(4, (300,), generator=draw)
    logits = 2 * torch.randn(300, 4, generator=draw) + 2 * torch.eye(4)[labels]
    (confidence, predicted), images = (
        logits.softmax(1).max(1),
        from_pixels(torch.zeros(300, 3, 1, 1).numpy(), labels.tolist()),
    )
    found = review(logits, images, list("abcd"), [])
    precision, recall, *_ = metrics.precision_recall_fscore_support(labels, predicted)
    rows, bins = found.tables["classes"].rows, found.tables["calibration"].rows
    assert found.counts.tolist() == metrics.confusion_matrix(labels, predicted).tolist()
    assert [row[2] for row in rows] == pytest.approx(100 * recall)
    assert [row[5] for row in rows] == pytest.approx(100 * precision)
    right, said = calibration_curve(predicted == labels, confidence, n_bins=10)
    assert [row[3] for row in bins] == pytest.approx(100 * said) and [row[4] for row in bins] == pytest.approx(
        100 * right
    )
    assert confidence[found.mistakes].tolist() == sorted(confidence[predicted != labels].tolist(), reverse=True)[:24]


def test_the_summary_on_a_case_worked_by_hand():
    """Four images at 95% of which two are right, and four at 55% which are all right: the errors do not cancel."""
    first = torch.tensor([0.95] * 4 + [0.55] * 4)
    images = from_pixels(torch.zeros(8, 3, 1, 1).numpy(), [0, 0, 1, 1, 0, 0, 0, 0])
    header, (row,) = review(torch.stack([first, 1 - first], 1).log(), images, ["a", "b"], []).tables["summary"]
    summary = dict(zip(header, row))
    assert summary["calibration error"] == pytest.approx(45, abs=1e-3)
    assert (summary["accuracy"], summary["mean class accuracy"]) == (75, 50)


def test_coverage_answers_the_most_confident_images_first():
    first = torch.tensor([0.6, 0.9, 0.7, 0.8])
    images = from_pixels(torch.zeros(4, 3, 1, 1).numpy(), [1, 0, 1, 0])
    rows = review(torch.stack([first, 1 - first], 1).log(), images, ["a", "b"], []).tables["coverage"].rows
    assert [[round(cell) for cell in row] for row in rows] == [
        [100, 4, 60, 50],
        [75, 3, 70, 67],
        [50, 2, 80, 100],
        [25, 1, 90, 100],
    ]


def table(page, name):
    return list(csv.DictReader((page.parent / f"{name}.csv").read_text(encoding="utf-8").splitlines()))


@pytest.fixture
def page_of(capsys):
    def page_of(*argv):
        evaluate.main(list(map(str, argv)))
        return Path(capsys.readouterr().out.splitlines()[-1])

    return page_of


@pytest.mark.parametrize(
    "flags",
    [
        "shortcut --epochs 4 --tint 0 --test-part tune",
        "iid --epochs 4 --val-fraction 0.2",
        "da --steps 30 --source plain",
    ],
)
def test_with_no_dataset_the_score_is_the_runs_own(flags, experiment, page_of):
    run = experiment(
        f"{flags} --limit 60 --batch-size 8 --lr 0.02 --image-size 8 --backbone resnet18-quarter --no-pretrained"
    )
    (summary,) = table(page_of(run.folder), "summary")
    assert float(summary["accuracy"]) == pytest.approx(run.record["metrics"]["accuracy"], abs=0.01)
    assert float(summary["accuracy"]) != 10  # which any images would give a constant model


def test_names_stay_text_and_the_page_loads_nothing(experiment, page_of, tmp_path):
    standins.write_class_folders(tmp_path / "photos", MARKUP)
    run = experiment("iid --preset small --epochs 1 --lr 1e-9 --dataset", tmp_path / "photos")
    page, tags, texts, parser = page_of(run.folder), [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(page.read_text(encoding="utf-8"))
    pictures = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(pictures) == len(table(page, "mistakes")) > 0 and all(x.startswith("data:image/") for x in pictures)
    assert set(MARKUP) <= set(texts) and not any(tag in ("script", "link") or "onerror" in x for tag, x in tags)
    assert {row["class"] for row in table(page, "classes")} == {*MARKUP[:2], f"'{MARKUP[2]}"}


def test_another_dataset_is_matched_by_name_and_loses_the_training_images(experiment, page_of, tmp_path):
    standins.write_class_folders(tmp_path / "photos", ["cat", "dog"], count=10)
    run = experiment("iid --preset small --epochs 1 --dataset", tmp_path / "photos")
    standins.write_class_folders(tmp_path / "new", ["ant"])
    shutil.copytree(tmp_path / "photos/dog", tmp_path / "new/Dog")
    rows = table(page_of(run.folder, tmp_path / "new"), "classes")
    assert [(row["class"], row["images"]) for row in rows] == [("cat", "0"), ("dog", "2")]
    (kept := run.folder / "data.json").rename(aside := tmp_path / "aside")  # as in a run of the first release
    assert table(page_of(run.folder, tmp_path / "photos"), "summary")[0]["images"] == "4"
    kept.write_text('{"format": 2}')
    with pytest.raises(UserError, match="newer format"):
        page_of(run.folder)
    aside.replace(kept)
    shutil.rmtree(tmp_path / "photos")
    with pytest.raises(UserError, match="no longer at"):
        page_of(run.folder)
