"""Nothing is scored that the model has learned: not an image, a copy of it, or another image of its unit."""

import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from common.commands import evaluate
from common.data import load
from common.data.images import from_pixels
from common.data.leaks import Learned, is_learned, split_off, without_leak
from common.data.splits import at_most, held_out, held_out_of_domains, part_of
from common.system.errors import UserError
from common.tools.fit.scores import folds_of

TINY = "--epochs 1 --image-size 8 --preset small"


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(folder, numbers, suffix=".png", classes=("cat", "dog")):
    """A picture for each class and number. The file's stem names the picture, wherever and however it is saved."""
    for place, name in enumerate(classes):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            blocks = np.random.default_rng([place, number]).integers(0, 256, (6, 6, 3), np.uint8)
            picture = Image.fromarray(blocks).resize((48, 48), Image.Resampling.BICUBIC)
            picture.save(Path(folder, name, f"{name}{number}{suffix}"), quality=95)


def pictures(*parts):
    return {Path(name).stem for images in parts for name in images.names}


def table(name, header, rows):
    Path(name).write_text("\n".join([header, *rows]))


def test_our_splits_keep_copies_together():
    for suffix in ".png", ".jpg", ".bmp":
        write("d", range(40), suffix)
    data = load("d", Path())
    train, validation = held_out(Namespace(val_fraction=0.25), data.train, data.test)
    parts = [train, validation, part_of(data.test, "tune"), part_of(data.test, "rest")]
    assert sum(len(pictures(part)) for part in parts) == 80 == len(pictures(*parts))
    assert all(set(part.labels.tolist()) == {0, 1} for part in parts) and 24 <= len(data.test) <= 72

    folds = folds_of(data.train)
    assert sum(len(pictures(data.train.take(folds == fold))) for fold in folds.unique()) == len(pictures(data.train))


def test_one_copy_moves_one_image_and_leaves_the_rest_of_the_split():
    write("d", range(20))
    before = load("d", Path())
    copied, replaced = before.train.paths[0], before.test.paths[0]
    shutil.copy(copied, replaced)
    after = load("d", Path())
    assert len(set(before.test.names) ^ set(after.test.names)) == 1
    assert (copied in after.test.paths) == (replaced in after.test.paths)


def with_units(labels, units):
    pixels = np.random.default_rng(0).integers(0, 256, (len(labels), 3, 8, 8), np.uint8)
    return replace(from_pixels(pixels, labels), units=torch.tensor(units), unit_names=list("abcdefghij"))


def test_a_limit_keeps_the_shares_of_the_classes():
    images = with_units([0] * 30 + [1] * 10, [0] * 40)
    assert at_most(images, 8).labels.bincount().tolist() == [6, 2]


def test_a_class_with_one_unit_is_never_held_out():
    images = with_units([0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 2, 2])
    assert images.labels[split_off(images, 0.5)].tolist() == [1, 1]


def test_a_split_that_whole_units_would_spoil_is_drawn_again():
    images = with_units([0] * 20, sorted([0, 1, 2, 3] * 5))
    first_of_each = torch.arange(20) % 5 == 0
    chosen = without_leak(first_of_each, images.labels, images, 0.25)
    assert chosen.sum() == 5 and len(images.units[chosen].unique()) == 1


def test_one_learned_image_rules_out_its_whole_unit():
    images = with_units([0, 0, 1, 1], [0, 0, 1, 1])
    assert is_learned(images, Learned(images.hashes[:1], [])).tolist() == [True, True, False, False]


def test_a_model_is_tested_again_on_other_images_of_the_same_number(experiment):
    write("d/train", range(4))
    write("d/test", range(4, 6))
    model = experiment(f"iid --dataset d {TINY}").folder
    first = experiment("pgd --dataset d --eps 1 --steps 1 --model", model)
    shutil.rmtree("d/test")
    write("d/test", range(6, 8))
    assert experiment("pgd --dataset d --eps 1 --steps 1 --model", model).folder != first.folder


def test_a_picture_in_two_domains_is_on_one_side_in_both():
    write("d/a", range(20))
    write("d/b", range(7, 27), ".jpg")
    data = load("d", Path())
    assert not pictures(data.train) & pictures(data.test)
    trains, validations = zip(*held_out_of_domains(Namespace(val_fraction=0.3), list(data.domains.values())))
    assert not pictures(*trains) & pictures(*validations)


def test_a_users_own_split_stays_with_its_warning(experiment, capsys):
    write("d/train", range(6))
    write("d/test", range(4, 8))
    model = experiment(f"iid --dataset d {TINY}")
    attack = experiment(f"pgd --dataset d --model {model.folder} --eps 1 --steps 1")
    assert model.config["test_images"] == attack.config["test_images"] == 8
    assert "4 of 8 test images show the same picture" in capsys.readouterr().err


def test_a_model_is_not_tested_on_a_share_that_it_learned(experiment):
    write("d", range(25))
    whole = experiment(f"iid --dataset d {TINY}").folder
    with pytest.raises(UserError, match="leave out --val-fraction"):
        experiment(f"pgd --dataset d --model {whole} --val-fraction 0.2")
    held = experiment(f"iid --dataset d {TINY} --val-fraction 0.2").folder
    attack = f"pgd --dataset d --model {held} --eps 1 --steps 1"
    assert experiment(f"{attack} --val-fraction 0.2").config["test_images"] == 8
    assert experiment(f"{attack} --val-fraction 0.5").config["test_images"] == 8


def test_other_test_sets_lose_what_the_model_learned(experiment, capsys):
    write("d/train", range(6))
    write("d/test", range(6, 8))
    write("other", range(3, 12), ".jpg")  # three of each class are copies of training images
    run = experiment(f"ood --dataset d {TINY} --ood other")
    assert run.record["metrics"]["ood"]["other"]["images"] == 12
    assert "left out: 6 of 18 images" in capsys.readouterr().err
    model = next(Path("runs/iid").iterdir())
    experiment(f"texture --dataset d --model {model} --stylized other")
    assert "left out: 6 of 18 images" in capsys.readouterr().err
    assert experiment(f"pgd --dataset other --model {model} --eps 1 --steps 1").config["test_images"] < 4
    capsys.readouterr()
    evaluate.main([str(model), "other"])
    assert "left out: 6 of 18 images" in capsys.readouterr().err


def test_another_file_loses_the_units_that_the_model_learned(experiment, capsys):
    write("d", range(12))

    def rows(numbers, unit):
        return [f"d/{name}/{name}{n}.png,{name},{name}{unit(n)}" for name in ("cat", "dog") for n in numbers]

    table(
        "a.csv",
        "path,label,unit,split",
        [f"{row},{'test' if row[-1] == '3' else 'train'}" for row in rows(range(4), str)],
    )
    table("b.csv", "path,label,unit", rows(range(4, 12), lambda n: n - 4))
    evaluate.main([str(experiment(f"iid --dataset a.csv {TINY}").folder), "b.csv"])
    assert "left out: 6 of 16 images" in capsys.readouterr().err


def test_a_target_domain_loses_the_sources_pictures_and_adaptation_says_what_it_learns(experiment, capsys):
    write("d/a", range(6))
    write("d/b", range(4, 10), ".jpg")
    flags = "--dataset d --preset small --no-pretrained --backbone resnet18-quarter --image-size 8 --steps 2 --source a"
    assert experiment(f"da {flags}").config["test_images"] == 8
    assert "learns from the images" not in capsys.readouterr().err
    experiment(f"da {flags} --target b --pseudo-ce")
    assert "learns from the images that it is scored on" in capsys.readouterr().err
