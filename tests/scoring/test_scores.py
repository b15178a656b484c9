"""Scores that could mislead: of short runs, attacks, outliers, groups, and runs that learned nothing."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import standins
import torch
from scipy import ndimage

import exp_pgd
from common.data import Dataset, load
from common.data.images import from_pixels
from common.model import load_model
from common.model.parts import without_colour
from common.records import read_record
from common.runs.keys import data_env
from common.scoring import scores_of
from common.system.errors import Diverged, UserError
from common.train import trainer

TINY = "--epochs 1 --limit 40 --image-size 8"


def labelled(labels, classes, groups=None, **more):
    images = from_pixels(np.zeros((len(labels), 3, 1, 1), np.uint8), labels)
    images = replace(images, groups=groups and torch.tensor(groups))
    return Dataset(classes, images, images, "test", **more)


@pytest.mark.parametrize("command", ["iid --epochs 1", "shortcut --tint 0 --epochs 1", "da --label-ratio 1 --steps 20"])
def test_a_short_run_is_scored_with_statistics_that_fit_its_weights(experiment, monkeypatch, command):
    command += " --image-size 8 --augment none --lr 0.05"
    refitted = experiment(command)
    monkeypatch.setattr(trainer, "SHORT_RUN", 10)
    stale = experiment(command, out="stale")
    ours, theirs = (load_model(run.folder) for run in (refitted, stale))
    assert all(torch.equal(a, b) for a, b in zip(ours.parameters(), theirs.parameters())) or command.startswith("da")

    def error(model):
        """Of the first layer's running variance, against the variance over the whole training set."""
        convolution, norm, _ = model.backbone.net.stem
        pixels = load("digits", Path()).train.pixels(8) / 255
        variance = convolution((pixels - model.backbone.mean) / model.backbone.std).var((0, 2, 3))
        return (norm.running_var / variance).log().abs().mean()

    assert error(ours) < 0.05 < error(theirs)


def test_continual_learning_keeps_its_statistics(experiment, monkeypatch):
    monkeypatch.setattr(trainer, "update_bn", None)
    assert experiment(f"cl {TINY} --tasks 2").is_finished


@pytest.mark.parametrize("eps", [1, 8, 32])
def test_the_default_attack_reaches_the_edge_of_each_ball(experiment, monkeypatch, eps):
    def pgd(model, images, labels, radius, steps, step_size, generator):
        reach.append(steps * step_size / radius)
        return images

    reach = []
    monkeypatch.setattr(exp_pgd, "pgd", pgd)
    experiment(f"pgd {TINY} --eps {eps}")
    assert reach and reach == pytest.approx([2.5] * len(reach))


def test_an_ordinary_outlier_set_is_its_unknown_classes(experiment, tmp_path, capsys):
    standins.write_class_folders(tmp_path / "known", ["cat", "dog"])
    standins.write_class_folders(tmp_path / "other", ["lamp", "sofa"], count=5)
    (tmp_path / "other/sofa").rename(tmp_path / "other/cat")
    flags = f"ood --dataset {tmp_path / 'known'} --preset small {TINY}"
    found = experiment(f"{flags} --outliers {tmp_path / 'other'}").record["metrics"]["ood"]["other"]
    assert found["images"] == 5 and "auroc" in found and "accuracy" not in found
    experiment(f"{flags} --ood {tmp_path / 'other'}")
    assert "that the model lacks: lamp" in capsys.readouterr().err
    with pytest.raises(UserError, match="give it as --ood"):
        experiment(f"{flags} --outliers {tmp_path / 'known'}")


def test_the_worst_group_of_a_background_is_a_pair_of_class_and_background():
    data = labelled([0, 0, 1, 1], ["heron", "otter"], groups=[0, 1, 0, 1])
    found = scores_of(data.test.groups, data.test, replace(data, groups=["land", "water"]))
    assert found["groups"] == {"heron, land": 100, "otter, land": 0, "heron, water": 0, "otter, water": 100}
    assert found["worst_group"] == 0


def test_celeba_is_also_scored_with_the_official_weights(experiment, tmp_path):
    standins.write_celeba(tmp_path / "data")
    metrics = experiment(f"shortcut --dataset celeba --preset small {TINY}").record["metrics"]
    by_group = [metrics["groups"][name] for name in ("non-blond men", "blond women", "blond men", "non-blond women")]
    assert metrics["weighted_accuracy"] == pytest.approx(np.average(by_group, weights=[7535, 2480, 180, 9767]))


def test_near_misses_are_the_mistakes_inside_a_superclass():
    data = labelled([0, 0, 0, 0, 0], ["whale", "seal", "rose"], name="cifar100")
    assert scores_of(torch.tensor([0, 1, 2, 2, 2]), data.test, data)["near_misses"] == 25


def test_guessing_is_naming_the_largest_class(experiment, capsys):
    data = labelled([0] * 9 + [1], ["a", "b"])
    assert data_env(data, [data.test])["guess"] == pytest.approx(90)
    experiment(f"iid {TINY} --lr 1e-9")
    assert "is at chance level" in capsys.readouterr().err


def test_a_run_that_diverges_leaves_a_record_and_is_tried_again(experiment, tmp_path):
    for _ in range(2):
        with pytest.raises(Diverged, match=r"not finite.*--lr"):
            experiment("iid --epochs 2 --image-size 8 --limit 200 --lr 1e9")
    (path,) = tmp_path.glob("runs/iid/*/result.json")
    assert "not finite" in read_record(path)["diverged"]


def test_a_teacher_sees_the_students_views_at_its_own_size(experiment, tmp_path):
    from tiny_backbones import write_backbone

    write_backbone("vit", tmp_path / "net")
    standins.write_class_folders(tmp_path / "d", ["cat", "dog"])
    run = experiment(f"da --dataset {tmp_path / 'd'} --preset small --steps 2 --teacher {tmp_path / 'net'}")
    (teacher,) = [folder for folder in run.folder.parent.iterdir() if folder != run.folder]
    assert load_model(teacher).image_size != load_model(run.folder).image_size


def test_edges_are_the_length_of_scipys_sobel_gradient():
    images = torch.rand(1, 3, 9, 9, generator=torch.Generator().manual_seed(0))
    grey = np.tensordot([0.299, 0.587, 0.114], images[0].numpy(), 1)
    expected = np.hypot(*(ndimage.sobel(grey, axis, mode="nearest") for axis in (0, 1)))
    assert without_colour(images, "grey")[0, 2].numpy() == pytest.approx(grey, abs=1e-6)
    assert without_colour(images, "edges")[0, 1].numpy() == pytest.approx(expected, abs=1e-4)


def test_a_stored_model_keeps_its_grey_input(experiment):
    images = torch.rand(2, 3, 8, 8)
    for flag, is_blind in ("--pixels grey", True), ("", False):
        model = load_model(experiment(f"iid {TINY} {flag}").folder)
        assert torch.allclose(model(images), model(without_colour(images, "grey")), atol=1e-4) == is_blind


def test_label_smoothing_mixes_in_the_uniform_distribution(make_learner):
    logits = torch.randn(4, 10)
    labels = torch.arange(4)
    targets = 0.8 * torch.eye(10)[labels] + 0.02
    loss = make_learner("--label-smoothing 0.2")[0].cross_entropy(logits, labels)
    torch.testing.assert_close(loss, -(targets * logits.log_softmax(1)).sum(1).mean())
