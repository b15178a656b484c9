"""The named datasets: their layouts, their other forms and their downloads. No test here leaves the machine."""

import hashlib
import io
import json
import os
import pickle
import shutil
import struct
import tarfile
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import gdown
import numpy as np
import pytest
import standins
import torch
from PIL import Image
from standins import WRITERS, picture, write_class_folders, write_lines

from common import data as datasets
from common.data import NAMES, load, load_test_folder, looks
from common.data.benchmarks import celeba, domains, download, finegrained, imagenet
from common.system.errors import UserError

REAL = os.environ.get("LANGGUIDE_TEST_DATA")
needs_real = pytest.mark.skipif(not REAL, reason="LANGGUIDE_TEST_DATA is not set")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("no network")

    def loopback_only(url, *args, real=gdown.download, **options):
        return real(url, *args, **options) if url.startswith("http://127.0.0.1:") else refuse()

    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("gdown.download", loopback_only)
    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    return standins.write_standins(tmp_path_factory.mktemp("official"))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def server(tmp_path):
    """A folder, and the address at which it is served."""
    (tmp_path / "www").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "www")) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        yield tmp_path / "www", f"http://127.0.0.1:{httpd.server_port}/"
        httpd.shutdown()


def content(data):
    return data.classes, data.groups, list(data.domains), data.train.fingerprint, data.test.fingerprint


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def assert_images_look_like_their_class(data):
    looks = torch.tensor(np.stack([picture(name, 0).mean((0, 1)) for name in data.wnids or data.classes]))
    for images in (data.train, data.test):
        colours = images.pixels(16).double().mean((2, 3))
        assert torch.equal(torch.cdist(colours, looks).argmin(1), images.labels)


@pytest.mark.parametrize(
    ("name", "classes", "train", "test"),
    [
        ("cifar10", standins.CIFAR10, 500, 40),
        ("cifar100", standins.CIFAR100, 80, 40),
        ("tinyimagenet", [words.split(",")[0] for words in standins.TINY.values()], 80, 30),
        ("imagenet100", ["goldfish", "great white shark", "hammerhead", "stingray"], 32, 12),
        ("celeba", ["female", "male"], 16, 16),
        ("pacs", standins.PACS, 72, 24),
        ("officehome", standins.OFFICEHOME, 72, 24),
        ("domainnet", standins.DOMAINNET, 144, 48),
        ("dn4il", standins.DN4IL, 108, 36),
        ("cub", standins.CUB, 24, 12),
        ("cars", standins.CARS, 24, 12),
        ("aircraft", standins.AIRCRAFT, 24, 12),
    ],
)
def test_official_layouts(official, name, classes, train, test):
    before = listing(official)
    data = load(name, official)
    assert (data.name, data.classes, len(data.train), len(data.test)) == (name, classes, train, test)
    assert not data.complete
    assert_images_look_like_their_class(data)
    assert listing(official) == before


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "dn4il"])
def test_data_may_be_the_dataset_itself_or_hold_it_twice_nested(official, root, name):
    expected = content(load(name, official))
    folder = WRITERS[name](root / "outer")
    (root / "outer").rename(root / folder.name)
    assert content(load(name, root)) == expected
    assert content(load(name, (root / folder.name / folder.name).rename(root / "renamed"))) == expected


def test_complete_means_the_official_count(official, monkeypatch):
    monkeypatch.setitem(datasets.BENCHMARKS, "cub", (datasets.BENCHMARKS["cub"][0], 36))
    assert load("cub", official).complete
    assert set(NAMES) == {"digits", *WRITERS}


def test_digits(root):
    from sklearn.datasets import load_digits
    from sklearn.neighbors import KNeighborsClassifier

    data, source = load("digits", root), load_digits()
    rows = [int(name) for name in data.test.names]
    assert data.complete and data.classes[7] == "seven" and not root.exists()
    assert data.test.labels.tolist() == source.target[rows].tolist()
    assert abs(data.test.pixels(8)[:, 1].numpy() - source.images[rows] * 255 / 16).max() <= 0.5
    assert not set(data.train.names) & set(data.test.names)
    assert data.domains["plain"].train.fingerprint == data.train.fingerprint
    model = KNeighborsClassifier().fit(data.train.pixels(8).flatten(1).numpy(), data.train.labels.numpy())
    scores = []
    for domain in data.domains.values():
        assert domain.test.names == data.test.names
        scores.append(model.score(domain.test.pixels(8).flatten(1).numpy(), domain.test.labels.numpy()))
    assert all(0.4 < score < scores[0] for score in scores[1:])
    assert load("digits", root).domains["noisy"].whole.fingerprint == data.domains["noisy"].whole.fingerprint


def python2_batch(array, labels):
    """The opcodes that Python 2 and an old NumPy write for {"data": array, "labels": labels}."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    def numbers(*values):
        return b"".join(b"J" + struct.pack("<i", value) for value in values)

    dtype = b"cnumpy\ndtype\n(" + text(b"u1") + numbers(0, 1) + b"tR"
    dtype += b"(" + numbers(3) + text(b"|") + b"NNN" + numbers(-1, -1, 0) + b"tb"
    data = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(" + numbers(0) + b"t" + text(b"b") + b"tR"
    data += b"(" + numbers(1) + b"(" + numbers(*array.shape) + b"t" + dtype + b"\x89" + text(array.tobytes()) + b"tb"
    return b"\x80\x02}(" + text(b"data") + data + text(b"labels") + b"](" + numbers(*labels) + b"eu."


@pytest.mark.parametrize("protocol", ["python 2", 2, 5])
def test_cifar_pickles_of_any_python(official, root, protocol):
    file = standins.write_cifar10(root) / "test_batch"
    batch = pickle.loads(file.read_bytes())
    file.write_bytes(python2_batch(*batch.values()) if protocol == "python 2" else pickle.dumps(batch, protocol))
    assert content(load("cifar10", root)) == content(load("cifar10", official))


def test_a_cifar_pickle_cannot_run_code(root, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (standins.write_cifar10(root) / "data_batch_2").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(UserError, match=r"data_batch_2.*asks to run \w+\.mkdir"):
        load("cifar10", root)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_as_png_folders(official, root, name):
    pickled = load(name, official)
    for split, images in (("train", pickled.train), ("test", pickled.test)):
        for i, (pixels, label) in enumerate(zip(images.pixels(32), images.labels)):
            folder = root / f"{name.upper()}-dataset" / split / pickled.classes[label]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(folder / f"{i:03}.png")
    data = load(name, root)
    by_class = pickled.test.take(pickled.test.labels.argsort(stable=True))
    assert data.classes == pickled.classes and len(data.train) == len(pickled.train)
    assert torch.equal(data.test.labels, by_class.labels) and torch.equal(data.test.pixels(40), by_class.pixels(40))


@pytest.mark.parametrize("pattern", ["{}", "{}/images", "images/{}"])
def test_tinyimagenet_with_val_sorted(official, root, pattern):
    val = standins.write_tinyimagenet(root) / "val"
    for line in (val / "val_annotations.txt").read_text().splitlines():
        name, wnid = line.split()[:2]
        os.renames(val / "images" / name, val / pattern.format(wnid) / name)
    (val / "val_annotations.txt").unlink()
    assert content(load("tinyimagenet", root)) == content(load("tinyimagenet", official))


def test_tinyimagenet_given_as_a_folder(official, root):
    data = load("tinyimagenet", official)
    assert data.wnids == list(standins.TINY)
    assert content(load(str(official / "tiny-imagenet-200"), root)) == content(data)
    val = load_test_folder(str(official / "tiny-imagenet-200/val"), root)
    assert [val.wnids[y] for y in val.test.labels] == [data.wnids[y] for y in data.test.labels]


@pytest.mark.parametrize("name", standins.TEST_SETS)
def test_imagenet_test_sets(official, name):
    for root in (official, official / name):
        data = load_test_folder(name, root)
        assert data.wnids == sorted(standins.TEST_SETS[name]) and len(data.train) == 0
        assert_images_look_like_their_class(data)


def test_wordnet_names_that_collide_stay_apart(root):
    data = load(str(write_class_folders(root, ["n02012849", "n03126707", "n01443537", "n99999999"], 2)), root)
    assert data.classes == ["goldfish", "crane (n02012849)", "crane (n03126707)", "n99999999"]


def test_celeba_is_skewed(official, monkeypatch):
    monkeypatch.setattr(celeba, "PER_GROUP", 3)
    data, faces = load("celeba", official), standins.celeba_faces()
    men, women = ([face for face in faces if face[1:] == kind][:3] for kind in ((1, 1, -1), (1, -1, 1)))
    assert data.groups == ["non-blond men", "blond women", "blond men", "non-blond women"]
    for images, expected in ((data.train, sorted(men + women)), (data.test, [face for face in faces if face[1] == 2])):
        assert images.names == [f"img_align_celeba/{face[0]}" for face in expected]
        assert [data.groups[group] for group in images.groups] == [
            f"{'' if blond == 1 else 'non-'}blond {'men' if male == 1 else 'women'}" for _, _, male, blond in expected
        ]


def test_kaggles_celeba(official, root):
    folder, faces = root / "celeba-dataset", standins.celeba_faces()
    shutil.copytree(official / "celeba/img_align_celeba", folder / "img_align_celeba/img_align_celeba")
    rows = [f"{file},{blond},{male}" for file, _, male, blond in faces]
    write_lines(folder / "list_attr_celeba.csv", ["image_id,Blond_Hair,Male", *rows])
    write_lines(folder / "list_eval_partition.csv", ["image_id,partition", *(f"{f[0]},{f[1]}" for f in faces)])
    assert content(load("celeba", root)) == content(load("celeba", official))


@pytest.mark.parametrize("spelling", ["Real_World", "RealWorld", "real_world"])
def test_every_spelling_of_real_world(official, root, spelling):
    folder = standins.write_officehome(root)
    (folder / "Real World").rename(folder / spelling)
    os.renames(folder, root / "office_home/images")
    assert content(load("officehome", root)) == content(load("officehome", official))


def test_dn4il_runs_in_its_own_order(official):
    data = load("dn4il", official)
    assert list(data.domains) == ["real", "clipart", "infograph", "painting", "sketch", "quickdraw"]
    assert all(domain.official_split for domain in data.domains.values())
    assert {name.split("/")[0] for name in data.domains["sketch"].whole.names} == {"sketch"}


def test_a_class_missing_from_one_list_shifts_no_label(root):
    file = standins.write_domainnet(root) / "clipart_train.txt"
    write_lines(file, [line for line in file.read_text().splitlines() if "aircraft_carrier" not in line])
    data = load("domainnet", root)
    assert data.classes == standins.DOMAINNET
    assert_images_look_like_their_class(data)


@pytest.mark.parametrize(
    ("name", "path", "text", "message"),
    [
        ("cifar10", "data_batch_3", None, "data_batch_3.*download it again"),
        ("cifar100", "meta", None, "incomplete: expected .*meta"),
        ("cifar100", "train", "cut", "expected a CIFAR file at .*train"),
        ("tinyimagenet", "train/n04067472", None, "expected the folder .*n04067472"),
        ("tinyimagenet", "val/images/val_3.JPEG", None, "1 of 110 listed images are missing.*val_3"),
        ("celeba", "list_attr_celeba.txt", "<!DOCTYPE html>", "list_attr_celeba.txt is a web page.*quota"),
        ("celeba", "list_eval_partition.txt", "<html>", "list_eval_partition.txt is a web page.*quota"),
        ("celeba", "list_attr_celeba.txt", "2\nMale Blond_Hair\n000005.jpg 1", "no full row for 48 images"),
        ("celeba", "list_eval_partition.txt", None, "expected the file .*list_eval_partition.txt"),
        ("celeba", "list_attr_celeba.txt", None, "incomplete: expected .*list_attr_celeba.txt"),
        ("celeba", "img_align_celeba", None, "unpack img_align_celeba.zip"),
        ("officehome", "Clipart", None, "expected class folders in .*Clipart"),
        ("dn4il", "../domainnet/real/apple", None, "8 of 144 listed images are missing; the first is .*apple/0.jpg"),
        ("dn4il", "real_test.txt", "real/apple/0.jpg", "real_test.txt, line 1"),
        ("cub", "train_test_split.txt", "1 0", "lists in .* disagree"),
        ("cars", "cars_test_annos_withlabels.mat", None, "cars_test_annos_withlabels.mat"),
        ("aircraft", "data/variants.txt", "707-320", "'Cessna 172', which its list of classes lacks"),
    ],
)
def test_partial_datasets_name_the_file(root, name, path, text, message):
    path = WRITERS[name](root) / path
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    if text:
        path.write_text(text)
    before = listing(root)
    with pytest.raises(UserError, match=message):
        load(name, root)
    assert listing(root) == before


@pytest.mark.parametrize("name", [*WRITERS, "imagenet-r"])
def test_a_missing_dataset_says_where_it_was_expected(root, name):
    with pytest.raises(UserError, match=rf"(?s)expected {root}/.*--data"):
        (load if name in NAMES else load_test_folder)(name, root)
    assert not [path for path in root.rglob("*") if path.is_file() or path.name.startswith(".")]


def test_a_download_is_verified_unpacked_and_made_once(official, root, server, monkeypatch):
    www, url = server
    archive = Path(shutil.make_archive(www / "tiny", "zip", official, "tiny-imagenet-200"))
    monkeypatch.setattr(imagenet, "TINY", (url + "tiny.zip", "0" * 32))
    with pytest.raises(UserError, match=f"checksum {md5(archive)}"):
        load("tinyimagenet", root)
    assert not listing(root)
    monkeypatch.setattr(imagenet, "TINY", (url + "tiny.zip", md5(archive)))
    for _ in range(2):
        assert content(load("tinyimagenet", root)) == content(load("tinyimagenet", official))
        archive.unlink(missing_ok=True)
    assert os.listdir(root) == ["tiny-imagenet-200"]


@pytest.mark.parametrize(
    ("name", "folder", "archive"),
    [
        ("cifar10", "cifar-10-batches-py", "cifar-10-python.tar.gz"),
        ("cub", "CUB_200_2011", "CUB_200_2011.tgz"),
        ("aircraft", "fgvc-aircraft-2013b", "fgvc-aircraft-2013b.tar.gz"),
        ("imagenet-a", "imagenet-a", "imagenet-a.tar"),
    ],
)
def test_an_archive_under_data_is_used_with_no_checksum(official, root, name, folder, archive):
    root.mkdir()
    with tarfile.open(root / archive, "w" if archive.endswith(".tar") else "w:gz") as tar:
        tar.add(official / folder, folder)
    read = load if name in NAMES else load_test_folder
    assert content(read(name, root)) == content(read(name, official))


def test_dn4il_downloads_only_what_is_missing(official, root, server, monkeypatch):
    www, url = server
    shutil.copytree(official / "dn4il", www / "lists")
    shutil.copytree(official / "domainnet", root / "DomainNet", ignore=shutil.ignore_patterns("sketch"))
    archive = Path(shutil.make_archive(www / "sketch", "zip", official / "domainnet", "sketch"))
    monkeypatch.setattr(domains, "DOMAINNET_URL", url)
    monkeypatch.setattr(domains, "DN4IL_URL", url + "lists/")
    monkeypatch.setitem(domains.DOMAINNET, "sketch", ("sketch.zip", md5(archive)))
    assert content(load("dn4il", root)) == content(load("dn4il", official))


@pytest.mark.parametrize("kind", ["zip", "tar", "tar link"])
def test_an_archive_cannot_write_outside_its_folder(root, tmp_path, kind):
    root.mkdir()
    if kind == "zip":
        with zipfile.ZipFile(root / "set.zip", "w") as archive:
            archive.writestr("../../outside", "x")
    else:
        with tarfile.open(root / "set.tar", "w") as archive:
            if kind == "tar link":
                link = tarfile.TarInfo("link")
                link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
                archive.addfile(link)
            archive.addfile(tarfile.TarInfo("link/outside" if kind == "tar link" else "../../outside"), io.BytesIO())
    with pytest.raises(UserError, match=r"holds no|damaged"):
        download.download_archive(root / "set", "*", "", "", root / f"set.{kind[:3]}")
    assert not list(tmp_path.rglob("outside"))


def write_parquet(folder, split, files, classes=None, **columns):
    """Two shards in the form that the `datasets` library writes, with the rows out of file order."""
    import pyarrow as pa
    from pyarrow import parquet

    table = pa.table({"image": [{"bytes": file.read_bytes(), "path": file.name} for file in files], **columns})
    features = {"image": {"_type": "Image"}} | ({"label": {"names": classes, "_type": "ClassLabel"}} if classes else {})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(2):
        parquet.write_table(table.take(list(range(1 - i, len(files), 2))), folder / f"{split}-0000{i}-of-00002.parquet")


def write_hub_copy(name, official, folder):
    if name == "celeba":
        for split, partition in (("valid", 1), ("test", 2)):
            faces = [face for face in standins.celeba_faces() if face[1] == partition]
            files = [official / "celeba/img_align_celeba" / face[0] for face in faces]
            columns = {"Male": [face[2] == 1 for face in faces], "Blond_Hair": [face[3] == 1 for face in faces]}
            write_parquet(folder / "img_align+identity+attr", split, files, **columns)
    elif name == "cars":
        for split in ("train", "test"):
            files = sorted(official.glob(f"stanford_cars/cars_{split}/*"))
            write_parquet(folder / "data", split, files, standins.CARS, label=[i % 3 for i in range(len(files))])
    else:
        files = sorted(official.glob("PACS/*/*/*" if name == "pacs" else "OfficeHome*/*/*/*"))
        classes = sorted({file.parent.name for file in files}, reverse=True)
        labels = [classes.index(file.parent.name) for file in files]
        write_parquet(folder / "data", "train", files, classes, label=labels, domain=[f.parts[-3] for f in files])


HUB = {
    "celeba": "flwrlabs/celeba",
    "cars": "tanganke/stanford_cars",
    "officehome": "flwrlabs/office-home",
    "pacs": "flwrlabs/pacs",
}


@pytest.mark.parametrize("name", HUB)
@pytest.mark.parametrize("how", ["cloned", "downloaded"])
def test_hub_copies_equal_the_official_files(official, root, tmp_path, monkeypatch, capsys, name, how):
    def snapshot_download(repo, repo_type, allow_patterns, local_dir):
        assert (repo, repo_type) == (HUB[name], "dataset")
        for file in (file for pattern in allow_patterns for file in (tmp_path / "hub").glob(pattern)):
            os.renames(file, local_dir / file.relative_to(tmp_path / "hub"))

    write_hub_copy(name, official, root / HUB[name].split("/")[1] if how == "cloned" else tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("gdown.download", lambda url, output, *_, **__: Path(output).write_text("<html>Quota exceeded"))
    for _ in range(2):
        data = load(name, root)
        assert content(data) == content(load(name, official)) and data.source == f"hub parquet {HUB[name]}"
    messages = capsys.readouterr().err
    assert messages.count("unpacking") == len(list(root.rglob("*.parquet")))
    assert ("quota or error page" in messages) == (name == "celeba" and how == "downloaded")


def test_damaged_hub_copies(official, root):
    write_hub_copy("cars", official, root / "stanford_cars")
    shard = root / "stanford_cars/data/test-00001-of-00002.parquet"
    load("cars", root)
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{shard.name} is damaged"):
        load("cars", root)
    shard.unlink()
    with pytest.raises(UserError, match="1 of the 2 files test-"):
        load("cars", root)


@pytest.mark.parametrize("stored", [None, ["0", "1", "2"]])
def test_cars_without_names_gets_the_devkits(official, root, server, monkeypatch, stored):
    www, url = server
    for split in ("train", "test"):
        files = sorted(official.glob(f"stanford_cars/cars_{split}/*"))
        write_parquet(root / "stanford_cars/data", split, files, stored, label=[i % 3 for i in range(len(files))])
    with pytest.raises(UserError, match=r"download https://\S+/cars_meta.mat yourself"):
        load("cars", root)

    expected = content(load("cars", official))
    devkit = shutil.copytree(official / "stanford_cars/devkit", root / "stanford_cars/devkit")
    assert content(load("cars", root)) == expected
    meta = (devkit / "cars_meta.mat").rename(www / "cars_meta.mat")
    monkeypatch.setattr(finegrained, "CARS_META", (url + meta.name, hashlib.sha256(meta.read_bytes()).hexdigest()))
    assert content(load("cars", root)) == expected

    write_parquet(root / "stanford_cars/data", "test", files, label=[i % 3 + 1 for i in range(len(files))])
    with pytest.raises(UserError, match="not the numbers 0 to 2"):
        load("cars", root)


def test_celeba_from_drive(official, root, server, monkeypatch):
    www, url = server
    shutil.make_archive(www / "img_align_celeba", "zip", official / "celeba", "img_align_celeba")
    for file in official.glob("celeba/*.txt"):
        shutil.copy(file, www)
    monkeypatch.setattr(celeba, "DRIVE_URL", url)
    monkeypatch.setattr(celeba, "DRIVE", {file.name: (file.name, md5(file)) for file in www.iterdir()})
    data = load("celeba", root)
    assert content(data) == content(load("celeba", official)) and data.source == "official files"


@needs_real
def test_real_subsets_against_torchvision(monkeypatch):
    from torchvision.datasets import CIFAR10, CIFAR100, ImageFolder

    root = Path(REAL)
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *args: True)
    for data, reference in ((load("cifar10", root), CIFAR10(root)), (load("cifar100", root), CIFAR100(root))):
        assert data.classes == reference.classes and data.train.labels.tolist() == reference.targets
        assert (data.train.pixels(32).permute(0, 2, 3, 1).numpy() == reference.data).all()

    data, reference = load("pacs", root), ImageFolder(root / "PACS/sketch")
    sketches = data.domains["sketch"].whole
    assert data.classes == reference.classes and sketches.labels.tolist() == reference.targets
    assert (sketches.read([77], 227)[0].permute(1, 2, 0).numpy() == np.asarray(reference[77][0])).all()

    data = load("celeba", root)
    assert data.train.groups.bincount().tolist() == [1000, 1000]
    assert data.test.groups.bincount().tolist() == [750, 500, 253, 750]

    data = load("tinyimagenet", root)
    assert data.classes[:2] == ["Egyptian cat", "reel"] and data.test.labels.bincount().tolist() == [5] * 200
    assert len(set(data.wnids) & set(load_test_folder(str(root / "imagenet-samples"), root).wnids)) == 62


@pytest.fixture
def lists(monkeypatch):
    """The real label files. They come without images, so the check of the images is left out."""

    def unchecked(folder, paths, skip):
        found = np.zeros(len(paths), looks.LOOK)
        found["hash"] = np.arange(1, len(paths) + 1)
        found["grey"] = np.random.default_rng(0).integers(256, size=found["grey"].shape, dtype=np.uint8)
        return found["hash"].copy(), found

    monkeypatch.setattr("common.data.dataset.check_and_look", unchecked)
    return Path(REAL) / "lists"


def pairs(data):
    images = datasets.concat([data.train, data.test])
    return [(name, data.classes[label]) for name, label in zip(images.names, images.labels.tolist())]


@needs_real
def test_real_dn4il_lists(lists, root):
    shutil.copytree(lists / "dn4il", root / "dn4il", copy_function=shutil.copyfile)
    for domain in standins.DOMAINS:
        (root / "domainnet" / domain).mkdir(parents=True)
    data = load("dn4il", root)
    assert data.complete and len(data.classes) == 100
    assert all(name.split("/")[1] == label for name, label in pairs(data))
    test = data.domains["painting"].test
    lines = (lists / "dn4il/painting_test.txt").read_text().splitlines()
    assert [f"{name} {label}" for name, label in zip(test.names, test.labels.tolist())] == lines


@needs_real
def test_real_cub_lists(lists):
    data = load("cub", lists)
    assert data.complete and (len(data.train), len(data.test)) == (5994, 5794)
    assert all(name.split("/")[1][4:] == label for name, label in pairs(data))


@needs_real
def test_real_cars_devkit(lists, root):
    from torchvision.datasets import StanfordCars

    folder = root / "stanford_cars"
    (folder / "cars_train").mkdir(parents=True)
    (folder / "devkit").symlink_to((lists / "stanford_cars/devkit").resolve())
    shutil.copyfile(folder / "devkit/cars_train_annos.mat", folder / "cars_test_annos_withlabels.mat")
    assert hashlib.sha256((folder / "devkit/cars_meta.mat").read_bytes()).hexdigest() == finegrained.CARS_META[1]
    reference = StanfordCars(root)
    expected = [(f"cars_train/{Path(path).name}", reference.classes[label]) for path, label in reference._samples]
    assert pairs(load("cars", root))[:8144] == expected and expected[0][1] == "Audi TTS Coupe 2012"
    shutil.copyfile(folder / "devkit/cars_test_annos.mat", folder / "cars_test_annos_withlabels.mat")
    with pytest.raises(UserError, match="holds no labels"):
        load("cars", root)


@needs_real
def test_real_officehome_lists(lists, root):
    for file in lists.glob("office-home/*.txt"):
        for line in file.read_text().splitlines():
            path = root / line.split()[0].removeprefix("/data/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    data = load("officehome", root)
    assert data.complete and len(data.classes) == 65
    assert [len(domain.whole) for domain in data.domains.values()] == [2427, 4365, 4439, 4357]
    assert all(name.split("/")[1] == label for name, label in pairs(data))
