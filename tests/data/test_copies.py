"""A named dataset's copy on disk is read, or is named. Nothing here may start a download."""

import errno
import os
import pickle
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import standins
from standins import WRITERS, write_class_folders, write_image, write_lines

from common.commands import inspect
from common.data import NAMES, load, load_test_folder
from common.system.errors import UserError


class Downloads(BaseException):
    """No loader catches this."""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    def stop(*args, **options):
        raise Downloads

    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("gdown.download", stop)
    monkeypatch.setattr("huggingface_hub.snapshot_download", stop)
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def read(name, root):
    return (load if name in NAMES else load_test_folder)(name, root)


def content(data):
    return data.classes, data.train.fingerprint, data.test.fingerprint


def refusal(name, root):
    with pytest.raises(UserError) as error:
        read(name, root)
    assert not re.search("(?i)remove|delete|download failed", str(error.value).replace(str(root), ""))
    return str(error.value)


@pytest.mark.parametrize("pattern", ["{domain}/{split}", "{split}/{domain}"])
@pytest.mark.parametrize("val", ["val", "crossval"])
def test_split_folders_in_office_home_are_its_splits(root, pattern, val):
    for domain in "art", "clipart", "product", "real_world":
        for split, count in ("train", 3), (val, 1):
            place = root / "office_home" / pattern.format(domain=domain, split=split)
            write_class_folders(place, standins.OFFICEHOME, count)
    data = load("officehome", root)
    assert data.classes == standins.OFFICEHOME and list(data.domains) == ["Art", "Clipart", "Product", "Real World"]
    assert (len(data.train), len(data.test)) == (36, 12) and all("val/" in name for name in data.test.names)


def test_imagenet_r_that_was_split_in_place_is_the_same_test_set(root):
    standins.write_test_sets(root)
    expected = content(read("imagenet-r", root))
    for number, file in enumerate(sorted(root.glob("imagenet-r/n*/*"))):
        os.renames(file, root / "imagenet-r" / ("train", "test")[number % 2] / file.parent.name / file.name)
    assert content(read("imagenet-r", root)) == expected


def test_classes_that_a_dataset_should_not_have(root, capsys):
    folder = standins.write_pacs(root)
    load("pacs", root)
    assert re.search("pacs has 7 classes.* has 3. Its scores", capsys.readouterr().err)
    write_class_folders(folder / "photo", ["zebra"])
    load("pacs", root)
    assert "not pacs's: zebra" in capsys.readouterr().err

    for domain in "Art", "Clipart", "Product", "Real World":
        write_class_folders(root / "office-home" / domain, ["0", "1"], 2)
    assert "not officehome's: 0, 1" in refusal("officehome", root)
    for split in "train", "val":  # a larger set, such as all of ImageNet
        write_class_folders(root / split, [f"n{number:08}" for number in range(101)], 1)
    assert "has 101" in refusal("imagenet100", root)


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifars_binary_release_equals_its_pickles(root, tmp_path, name):
    pickles = WRITERS[name](tmp_path / "python")
    is_ten = name == "cifar10"
    folder = root / ("cifar-10-batches-bin" if is_ten else "cifar-100-binary")
    classes = standins.CIFAR10 if is_ten else standins.CIFAR100
    write_lines(folder / ("batches.meta.txt" if is_ten else "fine_label_names.txt"), [*classes, ""])
    for file in pickles.iterdir():
        if "meta" not in file.name:
            pixels, labels = pickle.loads(file.read_bytes()).values()
            rows = [bytes([label] if is_ten else [19, label]) + row.tobytes() for label, row in zip(labels, pixels)]
            (last := folder / f"{file.name}.bin").write_bytes(b"".join(rows))
    assert content(load(name, root)) == content(load(name, pickles))
    last.write_bytes(last.read_bytes()[:-1])
    assert last.name in refusal(name, root)


def test_celeba_in_the_folders_of_its_google_drive(root):
    folder = standins.write_celeba(root)
    expected = content(load("celeba", root))
    places = {"Anno": "list_attr_celeba.txt", "Eval": "list_eval_partition.txt", "Img": "img_align_celeba"}
    for inside, name in places.items():
        os.renames(folder / name, root / "CelebA" / inside / name)
    assert content(load("celeba", root)) == expected
    assert content(load("celeba", (root / "CelebA").rename(root / "faces"))) == expected


@pytest.mark.parametrize("inside", ["cub", "downloads/birds", "CUB_200_2011"])
def test_an_official_archive_is_found_in_a_folder(root, tmp_path, inside):
    official = standins.write_cub(tmp_path / "official")
    (root / inside).mkdir(parents=True)
    with tarfile.open(root / inside / "CUB_200_2011.tgz", "w:gz") as tar:
        tar.add(official, official.name)
    for _ in range(2):
        assert content(load("cub", root)) == content(load("cub", official))


@pytest.mark.parametrize(
    ("name", "file", "named"),
    [
        ("cifar10", "cifar-10-binary.tar.gz", "cifar-10-binary.tar.gz is still packed"),
        ("cifar10", "cifar-10-batches-mat/data_batch_1.mat", "cifar-10-batches-mat is in another layout"),
        ("cifar100", "torch/cifar-100-python/train", "give --data .*torch"),
        ("celeba", "img_align_celeba.zip", "img_align_celeba.zip is still packed"),
        ("officehome", "zips/OfficeHomeDataset_10072016.zip", "10072016.zip is still packed"),
        ("pacs", "PACS/photo_train.hdf5", "PACS is in another layout"),
        ("cub", "CUB200/image_list/train_100.txt", "CUB200 has BorLan's layout"),
        ("cars", "StanfordCars/image_list/train_100.txt", "StanfordCars has BorLan's layout"),
        ("aircraft", "image_list/train_100.txt", "data has BorLan's layout"),
        ("cars", "car_ims/000001.jpg", "car_ims is in another layout"),
        ("domainnet", "DomainNet.tar", "DomainNet.tar is still packed"),
        ("imagenet-a", "imagenet-a.zip", "imagenet-a.zip is still packed"),
    ],
)
def test_a_copy_that_is_not_read_is_named(root, name, file, named):
    write_lines(root / file, ["x"])
    assert re.search(named, refusal(name, root))


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "cars", "cub", "officehome", "celeba"])
def test_what_is_no_copy_does_not_stop_a_download(root, name):
    for file in "meta/train.txt", "CIFAR-10-C/fog.npy", "CelebA-HQ/1.jpg", "cub200/few.txt", "product/1.jpg":
        write_lines(root / file, ["x"])
    write_image(root / "mine/cars/1.jpg", "cars")
    with pytest.raises(Downloads):
        load(name, root)


def test_a_dead_link_to_a_class_stops_the_run_or_is_listed(root, capsys):
    folder = standins.write_imagenet100(root)
    (folder / "README.txt").symlink_to("nowhere")
    load("imagenet100", root)
    for split in "train", "val":
        (folder / split / "n02099601").symlink_to("nowhere")
    assert "train/n02099601" in refusal("imagenet100", root)
    inspect.main([str(folder), "--skip-unreadable"])
    assert re.search("Left out: 2 .*train/n02099601", capsys.readouterr().out)
    (standins.write_tinyimagenet(root) / "val/n07749582").symlink_to("nowhere")
    assert "val/n07749582 is a link" in refusal("tinyimagenet", root)


@pytest.mark.parametrize(
    ("name", "link"),
    [("cifar10", "cifar10"), ("cub", "CUB_200_2011"), ("celeba", "celeba"), ("imagenet100", "imagenet100")],
)
def test_a_dead_link_in_a_datasets_place_is_named(root, name, link):
    (root / link).symlink_to("/unmounted")
    assert f"{link} is a link to /unmounted" in refusal(name, root)
    assert f"{link} is a link to /unmounted" in refusal("pacs", root / link)


def test_an_archive_is_unpacked_through_a_link_to_an_empty_folder(root, tmp_path):
    official = standins.write_cifar10(tmp_path / "official")
    shutil.make_archive(root / "cifar-10-python", "gztar", official.parent)
    (tmp_path / "scratch/cifar").mkdir(parents=True)
    (root / official.name).symlink_to(tmp_path / "scratch/cifar")
    assert content(load("cifar10", root)) == content(load("cifar10", official))


def test_a_read_only_folder_is_not_blamed_on_a_download(root, monkeypatch):
    def mkdir(path, *args, real=Path.mkdir, **options):
        if path.is_relative_to(root):
            raise OSError(errno.EROFS, "Read-only file system")
        real(path, *args, **options)

    monkeypatch.setattr(Path, "mkdir", mkdir)
    assert f"cannot write in {root}" in refusal("cifar10", root)
