"""Users' folders and CSV files, and the table reader."""

import shutil
from pathlib import Path

import pytest
from standins import write_class_folders, write_image, write_lines

from common.data import concat, load, load_test_folder, name_key, read_table
from common.system.errors import UserError

ROOT = Path("unused")
PETS = ["cat", "dog"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cache"))


def build(folder, paths):
    for path in paths:
        write_image(folder / path, path)
    return folder


def labelled(data, images):
    return {name: data.classes[label] for name, label in zip(images.names, images.labels)}


def same(a, b):
    return (a.train.fingerprint, a.test.fingerprint) == (b.train.fingerprint, b.test.fingerprint)


def test_class_folders_get_a_stratified_split(tmp_path):
    folder = write_class_folders(tmp_path / "my pets", ["train", "=1+1", "a_b & 50%", "test tube"], 10)
    data = load(f"{folder}/", ROOT)
    assert (data.name, data.source, data.complete, data.domains) == ("my pets", "folder", False, {})
    assert data.classes == ["=1+1", "a_b & 50%", "test tube", "train"]
    assert data.train.labels.bincount().tolist() == [8] * 4 and data.test.labels.bincount().tolist() == [2] * 4
    assert data.train.names == sorted(data.train.names)
    everything = labelled(data, concat([data.train, data.test]))
    assert everything == {f"{path.parent.name}/{path.name}": path.parent.name for path in folder.glob("*/*")}


def test_junk_nesting_links_and_spelling_change_nothing(tmp_path):
    clean = write_class_folders(tmp_path / "clean", ["café au lait", "dog"], 5)
    messy = tmp_path / "messy/messy"
    shutil.copytree(clean / "café au lait", messy / "Cafe\u0301_au_lait")
    (messy / "dog").symlink_to(clean / "dog")
    (messy / "Cafe\u0301_au_lait/0.jpg").unlink()
    (messy / "Cafe\u0301_au_lait/0.JPEG").symlink_to(clean / "café au lait/0.jpg")
    (messy / "loop").symlink_to(messy)
    (messy / "up").symlink_to(tmp_path)
    (messy / "empty").mkdir()
    build(messy, [".ipynb_checkpoints/a.jpg", "../__MACOSX/messy/dog/a.jpg", "cover.jpg"])
    for junk in (".DS_Store", "._0.jpg", "Thumbs.db", "notes.txt"):
        write_lines(messy / "Cafe\u0301_au_lait" / junk, ["junk"])
    a, b = load(str(clean), ROOT), load(str(messy.parent), ROOT)
    assert same(a, b) and list(map(name_key, b.classes)) == a.classes


@pytest.mark.parametrize(
    ("train", "test", "unused"),
    [
        ("train/{}", "test/{}", "val/{}"),
        ("Train/{}", "Validation/{}", None),
        ("train/{}", "val/{}", "test"),  # an unlabelled test set
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", "seg_pred"),
        ("train/{}/images", "val/{}/images", None),
        ("data/train.X1/{}", "data/val.X/{}", None),
        ("{}/train", "{}/test", None),
    ],
)
def test_split_folders(tmp_path, train, test, unused):
    expected = [{f"{pattern.format(name)}/1.png": name for name in ("cat", "train")} for pattern in (train, test)]
    folder = build(tmp_path / "d", [*expected[0], *expected[1], *([f"{unused.format('cat')}/1.png"] if unused else [])])
    data = load(str(folder), ROOT)
    assert [labelled(data, data.train), labelled(data, data.test)] == expected and not data.domains


def test_subfolders_of_a_class_are_not_domains(tmp_path):
    paths = [f"{place}/{i}.png" for place in ("cat/tabby", "cat/siamese", "dog/pug") for i in range(2)]
    data = load(str(build(tmp_path / "d", paths)), ROOT)
    assert labelled(data, concat([data.train, data.test])) == {path: path[:3] for path in paths}


def test_domains_are_matched_by_class_name(tmp_path, capsys):
    write_class_folders(tmp_path / "d/art", ["Alarm_Clock", "train"], 5)
    write_class_folders(tmp_path / "d/photo", ["alarm clock", "bed", "train"], 5)
    data = load(str(tmp_path / "d"), ROOT)
    assert data.classes == ["Alarm_Clock", "bed", "train"] and list(data.domains) == ["art", "photo"]
    art, photo = data.domains.values()
    assert art.whole.labels.tolist() == [0] * 5 + [2] * 5
    assert photo.whole.labels.tolist() == [0] * 5 + [1] * 5 + [2] * 5
    assert sorted(art.train.names + art.test.names) == art.whole.names and not art.official_split
    assert data.test.names == art.test.names + photo.test.names and len(data.test) == 5
    assert "'art' has no images of: bed" in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["{domain}/{split}/{name}/1.png", "{split}/{domain}/{name}/1.png"])
def test_domains_with_split_folders(tmp_path, layout):
    def paths(domain, split):
        return {layout.format(domain=domain, split=split, name=name): name for name in PETS}

    build(tmp_path / "d", [path for domain in "ab" for split in ("train", "test") for path in paths(domain, split)])
    data = load(str(tmp_path / "d"), ROOT)
    assert list(data.domains) == ["a", "b"] and data.domains["b"].official_split
    assert labelled(data, data.domains["b"].test) == paths("b", "test")


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([], "holds no images"),
        (["1.png"], "no class folders"),
        (["train/1.png", "test/1.png"], "no class folders"),
        (["cat/1.png", "cat/2.png"], "only the class 'cat'"),
        (["cat/1.png", "dog/1.png"], "no test images"),
        (["cat/1.png", "_/1.png"], "empty name"),
        (["train/cat/1.png", "train/dog/1.png", "test/dogs/1.png"], "'dogs'.*nearest training class is 'dog'"),
    ],
)
def test_bad_folders(tmp_path, paths, message):
    (tmp_path / "d").mkdir()
    with pytest.raises(UserError, match=message):
        load(str(build(tmp_path / "d", paths)), ROOT)


def test_unknown_names_list_the_valid_ones():
    with pytest.raises(UserError, match=r"--dataset 'cifar11'.*cifar10, cifar100"):
        load("cifar11", ROOT)
    with pytest.raises(UserError, match="imagenet-r, imagenet-a"):
        load_test_folder("imagenet-x", ROOT)


def test_a_test_folder_is_not_split(tmp_path):
    data = load_test_folder(str(build(tmp_path / "d", ["d/cat/1.png", "d/cat/2.png"])), ROOT)
    assert len(data.train) == 0 and labelled(data, data.test) == {"d/cat/1.png": "cat", "d/cat/2.png": "cat"}


def load_csv(tmp_path, lines, **options):
    build(tmp_path, [f"img/{name}.png" for name in ("a", "b", "c", "d", "e\u0301")])
    write_lines(tmp_path / "birds.csv", lines)
    return load(str(tmp_path / "birds.csv"), ROOT, **options)


def test_csv_with_every_column(tmp_path):
    lines = [
        "path,label,split,domain,group",
        "img/a.png,sea_bird,train,photo,water",
        "img\\b.png,land bird,TRAIN,art,land",
        "C:\\Users\\me\\img\\C.PNG,Sea Bird,test,photo,Land",
        f"{tmp_path}/img/d.png,land bird,val,art,water",
        "./img/é.png,land bird,test,Art,water",
    ]
    data = load_csv(tmp_path, lines)
    assert (data.name, data.classes, data.groups) == ("birds", ["land bird", "sea_bird"], ["land", "water"])
    assert labelled(data, data.train) == {"img/a.png": "sea_bird", "img/b.png": "land bird"}
    assert labelled(data, data.test) == {"img/c.png": "sea_bird", "img/e\u0301.png": "land bird"}
    assert (data.train.groups.tolist(), data.test.groups.tolist()) == ([1, 0], [0, 1])
    assert list(data.domains) == ["photo", "art"] and data.domains["art"].official_split


def test_a_csv_and_its_folder_agree_and_a_rare_group_is_tested(tmp_path):
    folder = write_class_folders(tmp_path / "d", PETS, 10)
    rows = [(f"{name}/{i}.jpg", name, "rare" if i < 2 else "usual") for name in PETS for i in range(10)]
    write_lines(folder / "plain.csv", ["path,label", *(",".join(row[:2]) for row in rows)])
    assert same(load(str(folder / "plain.csv"), ROOT), load(str(folder), ROOT))
    write_lines(folder / "groups.csv", ["path,label,group", *map(",".join, rows)])
    assert load(str(folder / "groups.csv"), ROOT).test.groups.tolist() == [0, 1, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("img/x.png,cat,test", r"1 of 4 listed images are missing; the first is .*img/x\.png"),
        ("img/a.png,cat,test", r"lists img/a\.png 2 times"),
        ("img/d.png,cat,3", "split '3'. Write train, val or test"),
        ("img/d.png,cat,", r"img/d\.png has no split"),
        ('img/d.png,"cat\nimg/e.png,dog",test', "Close its quote"),
    ],
)
def test_bad_csv(tmp_path, row, message):
    lines = ["path,label,split", "img/a.png,cat,train", "img/b.png,dog,train", "img/c.png,dog,test", row]
    with pytest.raises(UserError, match=message):
        load_csv(tmp_path, lines)


@pytest.mark.parametrize(
    "text",
    [
        'class,text\nbär,"big, brown; furry"\ncat,small\n',
        '\ufeffclass,text\r\nbär,"big, brown; furry"\r\ncat,small',
        'class,text\rbär,"big, brown; furry"\rcat,small\r',
        '"class";"text"\nbär;"big, brown; furry"\ncat;small\n',
        "text\tid\tclass\nbig, brown; furry\t1\tbär\nsmall\t2\tcat\n",
        'My classes, 2024\n\nclass,text,\n,,\nbär,"big, brown; furry",\n\nclass,text,\ncat,small,,\n',
        ' Class , TEXT \n bär , "big, brown; furry" \ncat ,small \n',
    ],
)
def test_table_forms(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read_table(tmp_path / "t.csv", ["class"], ["text", "note"]) == [
        {"class": "bär", "text": "big, brown; furry", "note": ""},
        {"class": "cat", "text": "small", "note": ""},
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "does not exist"),
        (b"name,text\na,b", "header row with the columns class, text"),
        (b"class,text\n", "no rows"),
        (b"class,text\na,b\nc,\n", "line 3: the 'text' cell is empty"),
        (b"class,text\na,big, brown\n", "line 2: more cells than columns"),
        (b'class,text\na,b\nc,"d\ne,f', "line 3: a quote is never closed"),
        (b"class,text,Text\na,b,c\n", "2 columns named 'text'"),
        ("class,text\nbär,b".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_bad_tables(tmp_path, data, message):
    if data:
        (tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(UserError, match=rf"t\.csv.*{message}"):
        read_table(tmp_path / "t.csv", ["class", "text"])


def test_name_key_keeps_different_names_apart():
    assert name_key(" Cafe\u0301__Noir") == name_key("CAFÉ\u00a0noir")
    assert len({name_key(name) for name in ("cafe", "café", "C", "C++", "a b", "ab")}) == 6
