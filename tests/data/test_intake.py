"""Data as people have it, through `inspect`: it is read rightly, or the fault is named."""

import csv
import io
import json
import os
import re
import struct
import zlib
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import exp_iid
import exp_shortcut
from common.commands import cka, compare, inspect, text_figures
from common.data import Reading, load, looks
from common.data.decode import decode
from common.data.images import stratified
from common.data.splits import held_out_of_domains, listed
from common.data.units import share_of
from common.runs.keys import settings_config
from common.system.errors import UserError
from common.text import describe

PETS = ["cat", "dog"]
FLAT = {f"img/{i}.jpg": PETS[i % 2] for i in range(6)}


def picture(seed, size=48):
    blobs = np.random.default_rng(list(os.fsencode(str(seed)))).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(blobs).resize((size, size), Image.Resampling.BICUBIC)


def images(*patterns):
    """Each pattern once for each pet, where it has a `{}`, and two different images in each folder."""
    folders = dict.fromkeys(pattern.format(pet) for pattern in patterns for pet in PETS)
    return write(*(f"{folder}/{i}.jpg" for folder in folders for i in range(2)))


def write(*paths):
    for path in paths:
        Path("d", path).parent.mkdir(parents=True, exist_ok=True)
        picture(path).save(Path("d", path), "JPEG")
    return paths


def table(name, header, rows, separator=","):
    Path("d", name).write_text("".join(separator.join(map(str, row)) + "\n" for row in [header.split(","), *rows]))
    return f"d/{name}"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()


@pytest.fixture
def listing(capsys):
    """Each path's row. stderr must match `warns`, or else be empty."""

    def run(*words, warns=None):
        capsys.readouterr()
        inspect.main([*(words or ["d"]), "--format", "csv"])
        run.out, err = capsys.readouterr()
        assert re.search(warns, err) if warns else not err, err
        return {os.path.relpath(row.pop("path"), "d"): row for row in csv.DictReader(io.StringIO(run.out))}

    return run


def column(rows, name="label"):
    return {path: row[name] for path, row in rows.items()}


@pytest.mark.parametrize(
    ("layout", "warns"),
    [
        ({"a/images/{}": ("", "a"), "b/{}": ("", "b")}, None),
        ({"a/v2/{}": ("", "a"), "b/v2/{}": ("", "b")}, None),
        ({"{}/jpg": ("", "")}, None),
        ({"TrainData/{}": ("train", ""), "valset/{}": ("val", ""), "ChestTest/{}": ("test", "")}, None),
        ({"train/{}": ("train", ""), "eval/{}": ("val", "")}, None),
        ({"train/train_images/{}": ("train", ""), "test/test_images/{}": ("test", "")}, None),
        ({"a/images/train/{}": ("train", "a"), "a/images/test/{}": ("test", "a"), "b/train/{}": ("train", "b")}, None),
        ({"train/{}": ("train", ""), "val/{}": ("val", ""), "holdout/{}": None}, "left out: 4.*holdout"),
        ({"train/{}": ("", ""), "to_predict": None}, "left out: 2.*to_predict"),
        ({"train/{}": ("", ""), "test/unknown": None}, "left out: 2.*unknown"),
        ({"{}": ("", ""), "unlabeled": None}, "left out: 2.*unlabeled"),
        ({"{0}/{0}_a": ("", ""), "{0}/{0}_b": ("", "")}, "cat/cat_a"),
    ],
)
def test_folder_layouts(listing, layout, warns):
    images(*layout)
    truth = {
        f"{pattern.format(pet)}/{i}.jpg": (pet, *facts)
        for pattern, facts in layout.items()
        for pet in PETS
        for i in range(2)
        if facts
    }
    rows = listing(warns=warns)
    assert rows.keys() == truth.keys()
    for path, (label, split, domain) in truth.items():
        assert (rows[path]["label"], rows[path]["domain"]) == (label, domain)
        assert rows[path]["split"] in ([split] if split else ["train", "test"])


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["train/{}", "extra/{}"], "extra, train may be splits or domains"),
        (["{}/batch1", "{}/batch2"], "cat, dog may be the classes.*To choose"),
        (["fruit/fig", "fruit/other", "veg/pea", "veg/other"], "fruit, veg may be the classes"),
        (["a/cat", "b/cat"], "only the class 'cat'"),
        (["dog", os.fsdecode(b"caf\xe9")], "caf.* is not UTF-8"),
    ],
)
def test_doubtful_folders_are_refused(listing, patterns, message):
    images(*patterns)
    with pytest.raises(UserError, match=message):
        listing()


@pytest.mark.parametrize(
    ("extra", "warns"),
    [
        (["cat/saved"], "left out: 1.*cat/saved"),
        (["cat/saved.txt", "cat/.hidden.jpg", "dog/scan.dcm"], "left out: 3"),
        (["Cat/0.jpg"], "one class: 'Cat' and 'cat'"),
        (["1/0.jpg", "1.0/0.jpg"], "own: '1' and '1.0'"),
        (["sea lion/0.jpg", "sea-lion/0.jpg"], "own: 'sea lion' and 'sea-lion'"),
        (["nan/0.jpg"], "'nan' is read as a class"),
        (["C/0.jpg", "C++/0.jpg", "-1/0.jpg", "1/0.jpg", "1.5/0.jpg", "15/0.jpg", "cat/._0.jpg"], None),
    ],
)
def test_lost_images_and_doubtful_names(listing, extra, warns):
    images("{}"), write(*extra)
    listing(warns=warns)


def test_classes_with_no_training_image(listing):
    images("train/{}", "test/{}", "val/fox")
    Path("d/train/walrus").mkdir(), Path("d/train/annotations").mkdir()
    listing(warns=r"(?s)no classes: train/walrus\..*not learned: fox")


def test_the_listing_is_the_same_dataset(listing):
    images("a/=1+1", "a/-1", "b/=1+1", "b/-1"), write("a/-1/\x1b[2J.jpg", os.fsdecode(b"b/-1/\xe9.jpg"))
    assert set(column(listing()).values()) == {"'=1+1", "-1"} and "\x1b" not in listing.out
    Path("d/all.csv").write_text(listing.out)
    first, second = load("d", Path()), load("d/all.csv", Path())
    assert first.classes == second.classes == ["-1", "=1+1"] and list(second.domains) == ["a", "b"]
    assert (first.train.fingerprint, first.test.fingerprint) == (second.train.fingerprint, second.test.fingerprint)


def test_the_seeded_split_is_stratified_within_each_domain():
    write(*(f"{domain}/{pet}/{i}.jpg" for domain in "ab" for pet in PETS for i in range(7 + (domain == "b"))))
    for domain in load("d", Path()).domains.values():
        assert domain.test.names == domain.whole.take(stratified(domain.whole.labels, 0.2, 0)).names


def test_the_report(capsys):
    images("train/{}", "val/{}", "test/cat"), write("cover.jpg")
    Path("text.json").write_text('{"Cat": ["purrs\\u001b[2J", "has whiskers"], "dog": "barks", "eel": "swims"}')
    inspect.main(["d", "--descriptions", "text.json"])
    out = " ".join(capsys.readouterr().out.split())
    assert "split/class/image" in out and "cat purrs [2J 2 2 2 dog barks 2 2 0" in out
    assert re.search(r"outside the class folders: \S+cover.jpg", out)


RECORDS = [{"file_name": path, "class": label, "size": 1.5} for path, label in FLAT.items()]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "Image ID\tCategory\n" + "".join(f"{Path(path).stem}\t{label}\n" for path, label in FLAT.items())),
        ("a.csv", "\ufeffPets;\r\n\r\ny;filepath\r\n" + "".join(f"{v};C:\\x\\{k}\r\n" for k, v in FLAT.items())),
        ("a.csv", "path,label,note\n" + "".join(f'{k},{v},"small,\nthin, grey, shy"\n' for k, v in FLAT.items())),
        ("a.json", json.dumps(RECORDS)),
        ("a.json", json.dumps({"version": 1, "annotations": RECORDS})),
        ("a.json", json.dumps(FLAT)),
        ("a.jsonl", "\n".join(map(json.dumps, RECORDS))),
    ],
    ids=range(7),
)
def test_forms_of_a_label_file(listing, name, text):
    write(*FLAT), Path("d", name).write_bytes(text.encode())
    assert column(listing(f"d/{name}")) == FLAT


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.csv", "photo,kind\nimg/0.jpg,cat", "", "'photo', 'kind'. Add --columns path=COLUMN label=COLUMN"),
        ("a.csv", "path,class,target\nimg/0.jpg,cat,0", "", "Add --columns label=COLUMN"),
        ("a.csv", "path,label\nimg/0.jpg,cat", "--columns group=place", "no such column. It has 'path', 'label'"),
        ("a.csv", "path,label\n7,cat", "", "--images DIR"),
        ("a.csv", "path,label\n0,cat\n1,dog", "--images d", "'0' matches 2 files"),
        ("a.csv", "path,label\nx/old/1.jpg,cat\nimg/2.jpg,dog", "--images d", "missing.*old/1.jpg"),
        ("a.csv", "path,label\n1.jpg,cat\nimg/2.jpg,dog", "", "missing.*d/1.jpg"),
        ("a.csv", "path,label\nimg/0.jpg,cat".encode("utf-16-le"), "", "not UTF-8"),
        ("a.json", '[{"path": "img/0.jpg", "label": ["cat", "dog"]}]', "", "entry 1: the label has several"),
        ("a.json", '{"img/0.jpg": "cat", "img/0.jpg": "dog"}', "", "two values"),
        ("a.json", "[1]", "", "list of objects"),
        ("a.jsonl", '{"path": "a"}\n{"path"', "", "line 2 is not valid JSON"),
        ("_classes.csv", "filename,cat,dog\nimg/0.jpg,1,1", "", "line 2.*a 1 under one class"),
    ],
)
def test_bad_label_files(listing, name, content, flags, message):
    write(*FLAT, "old/0.jpg"), Path("d", name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        listing(f"d/{name}", *flags.split())


def test_numbered_splits_groups_and_class_names(listing):
    write(*FLAT)
    file = table("m.csv", "img_id,img_filename,y,split,place", [(i, p, i % 2, i // 2, i) for i, p in enumerate(FLAT)])
    Path("names.json").write_text('{"0": "cat", "1": "dog"}')
    for names in "names.json", table("n.csv", "0,cat", [(1.0, "dog")]), table("h.csv", "id,name", enumerate(PETS)):
        rows = listing(file, "--columns", "group=place", "--class-names", names)
        assert column(rows) == FLAT and column(rows, "group") == {path: path[4] for path in FLAT}
        assert column(rows, "split") == dict(zip(FLAT, ["train", "train", "val", "val", "test", "test"]))
    with pytest.raises(UserError, match="no name for the labels '1'"):
        listing(file, "--class-names", table("n.csv", "id,name", [(0, "cat")]))


def test_rows_that_a_quote_swallows_and_images_with_no_row(listing, capsys):
    write(*FLAT, "img/new/7.jpg")
    rows = [(*row, {3: '"odd', 4: '3"'}.get(i, "")) for i, row in enumerate(FLAT.items())]
    listing(table("a.csv", "path,label,note", rows), warns=r"(?s)line 5: a quote.*line 6.*left out: 2.*new/7.jpg")
    describe("d", PETS, None, table("t.csv", "class,description", [("dog", "a"), ("cat", '"b'), ("dog", ' 3"')]))
    assert "line 3: a quote swallows" in capsys.readouterr().err


def test_a_file_in_our_own_columns_keeps_its_seeded_split(listing):
    write(*FLAT)
    plain = column(listing(table("a.csv", "path,label", FLAT.items())), "split")
    file = table("b.csv", "path,label,set,patient", [(*row, "train", "p1") for row in FLAT.items()])
    assert column(listing(file, warns="(?s)--columns split=set.*--columns unit=patient"), "split") == plain


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "_classes.csv"])
def test_metadata_in_split_folders(listing, name):
    truth = {}
    for folder, split, labels in ("train", "train", ["car", "train"]), ("valid", "val", ["train", "car"]):
        truth |= {f"{folder}/{i}.jpg": {"label": label, "split": split} for i, label in enumerate(labels)}
        write(*truth)
        rows = [(f"{i}.jpg", label) for i, label in enumerate(labels)]
        if name == "_classes.csv":
            table(f"{folder}/{name}", "filename,car,train", [(p, +(v == "car"), +(v != "car")) for p, v in rows], ", ")
        elif name == "metadata.csv":
            table(f"{folder}/{name}", "file_name,label", rows)
        else:
            Path("d", folder, name).write_text("\n".join(json.dumps({"file_name": p, "label": v}) for p, v in rows))
    write("test/9.jpg")
    assert listing(warns="left out: 1.*test/9.jpg") == {p: r | {"domain": "", "group": ""} for p, r in truth.items()}


@pytest.mark.parametrize(
    ("name", "header", "cells", "warns"),
    [
        ("a.csv", "photo,label", [0, 0, 1, 1], None),
        ("a.csv", "photo,camera", ["x", "y", "x", "y"], None),
        ("metadata.csv", "file_name,label", [1, 1, 0, 0], None),
        ("metadata.csv", "file_name,text", ["a", "b", "c", "d"], None),
        ("a.csv", "photo,dx", ["nv", "mel", "nv", "mel"], "a.csv contradicts"),
        ("a.tsv", "photo,animal", ["dog", "dog", "cat", "cat"], "a.tsv contradicts"),
        ("a.csv", "photo,use", ["train", "test", "train", "test"], "a.csv gives a split"),
        ("a.txt", "#", [0, 1, 0, 1], "a.txt contradicts"),
        ("train.txt", "#", [0, 0, 1], "train.txt gives a split"),
        ("labels.xlsx", "#", [], "labels.xlsx may hold labels"),
    ],
)
def test_label_files_beside_class_folders(listing, name, header, cells, warns):
    paths = images("{}")
    table(name, header, zip(paths, cells), {".txt": " ", ".tsv": "\t"}.get(name[-4:], ","))
    Path("d/README.txt").write_text("Pets, 2 of each\n"), Path("d/info.json").write_text('{"year": [2024]}')
    assert column(listing(warns=warns)) == {path: path[:3] for path in paths}


def test_a_column_called_unit_needs_no_flag(listing):
    rows = [(path, PETS[i // 5 % 2], i // 5) for i, path in enumerate(write(*(f"img/{i}.jpg" for i in range(50))))]
    data = load(table("labels.csv", "path,label,unit", rows), Path())
    train, test = ({int(Path(name).stem) // 5 for name in images.names} for images in (data.train, data.test))
    assert test and not train & test


def test_units_stay_on_one_side_of_every_split(listing):
    paths = write(*(f"{i}.jpg" for i in range(120)))
    file = table("a.csv", "id,dx,domain,patient", [(i, PETS[i % 2], i // 60, i % 30) for i in range(120)])
    listing(file, warns="--columns unit=patient")
    data = load(file, Path(), reading=Reading((("unit", "patient"),)))
    folds = held_out_of_domains(Namespace(val_fraction=0.25), list(data.domains.values()))
    sides = [[fold[0] for fold in folds], [fold[1] for fold in folds]]
    sides += [[exp_shortcut.part_of(data.test, part)] for part in ("tune", "rest")]
    patients = [{paths.index(name) % 30 for part in side for name in part.names} for side in sides]
    assert list(map(len, patients)) == [18, 6, 2, 4] and len(set().union(*patients)) == 30


@pytest.mark.parametrize("seed", range(20))
def test_a_share_of_units_parts_none_and_empties_no_class(seed):
    random = np.random.default_rng(seed)
    labels, units = random.zipf(2, 200).clip(max=6), random.integers(0, 40, 200)
    chosen = share_of(torch.tensor(labels), torch.tensor(units), 0.2).numpy()
    assert not set(units[chosen]) & set(units[~chosen]) and set(labels[~chosen]) == set(labels)
    assert 0.1 < chosen.mean() < 0.35


def test_copies_are_found_again_from_the_cache_or_without_it(listing):
    images("train/{}", "test/{}")
    picture("x", 200).save("d/train/cat/first.png")
    picture("x", 200).resize((65, 129)).save("d/test/dog/again.jpg", quality=50)
    for damage in False, True, False:
        listing(warns=r"^1 of 5 test images.*again.jpg = \S+first.png\. ")
        if damage:
            next(Path("cache/looks").glob("*.npy")).write_bytes(b"\x93NUM")


def test_the_search_finds_every_planted_copy_with_linear_work(monkeypatch):
    random, compared, same = np.random.default_rng(0), [], looks._same
    monkeypatch.setattr(looks, "_same", lambda a, b: compared.append(len(a)) or same(a, b))
    train, test = np.zeros(8000, looks.LOOK), np.zeros(2000, looks.LOOK)
    for part in train, test:
        part["hash"], part["grey"] = random.integers(1, 1 << 62, len(part)), random.integers(9, 240, part["grey"].shape)
    test["grey"][:100] = train["grey"][:100] + random.integers(-8, 9, (100, 16, 16))
    assert looks.originals(train, test).tolist() == [*range(100), *[-1] * 1900] and sum(compared) < len(test)


@pytest.mark.parametrize(("name", "least", "levels"), [("a.png", 0, 1 << 10), ("a.tif", 30_000, 3000)])
def test_16_bit_files_that_would_turn_blank_are_refused(listing, name, least, levels):
    images("{}")
    random = np.random.default_rng(0)
    Image.fromarray(random.integers(0, 1 << 16, (20, 20), np.uint16)).save(f"d/cat/{name}")
    Image.fromarray(random.integers(0, 9, (20, 20), np.uint8)).save("d/dog/night.png")
    listing()
    Image.fromarray(least + random.integers(0, levels, (20, 20), np.uint16)).save(f"d/cat/{name}")
    with pytest.raises(UserError, match=f"{name}: it uses 12 or fewer of its 16 bits"):
        load("d", Path())


def colour_png(pixels):
    """With 16 bits a channel, which Pillow cannot write."""
    header = struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_so_are_colour_files():
    pixels = np.random.default_rng(0).integers(0, 1 << 16, (8, 8, 3))
    assert (np.asarray(decode(colour_png(pixels), 8)) == pixels >> 8).all()
    with pytest.raises(ValueError, match="12 or fewer"):
        decode(colour_png(pixels >> 4), 8)


@pytest.mark.parametrize("line", ["old/cat/7.jpg", "cat/images/7.jpg", "test/dog/7.jpg"])
def test_a_list_never_borrows_another_files_name(line):
    images("train/{}", "test/{}"), write("train/dog/7.jpg")
    train = load("d", Path()).train
    Path("few.txt").write_text("old/images/dog/7.jpg 1")
    assert train.take(listed(Path("few.txt"), train)).names == ["train/dog/7.jpg"]
    Path("few.txt").write_text(line)
    with pytest.raises(UserError, match=line):
        listed(Path("few.txt"), train)


def test_descriptions_in_another_spelling(capsys):
    keys = ["Black-footed albatross", "SeaLion", "cafe", "C++", "c", "tench"]
    Path("a.json").write_text(json.dumps({key: [key, "a phrase"] for key in keys}))
    found = describe("d", ["001.Black_footed_Albatross", "sea_lion", "café", "C"], None, "a.json")
    assert found == [[key, "a phrase"] for key in keys if key not in ("C++", "tench")] and not capsys.readouterr().err


@pytest.mark.parametrize("method", ["baseline", "exlg", "borlan", "bridge"])
def test_a_text_method_says_that_numbers_mean_nothing(method, capsys):
    images("0", "1")
    for flags in [], ["--class-names", table("../n.csv", "id,name", enumerate(PETS))]:
        settings_config(
            *exp_iid.setup(exp_iid.parse(["--dataset", "d", "--method", method, *flags]), exp_iid.Classification)
        )
        err = capsys.readouterr().err
        assert ("--class-names" in err) == (method != "baseline" and not flags) and "d is read as class/image" in err


@pytest.mark.parametrize(
    ("command", "words"), [(compare, []), (cka, ["--dataset"]), (text_figures, ["tsne", "--dataset"])]
)
def test_other_commands_take_the_flags(command, words):
    with pytest.raises(UserError, match="--columns label=kind"):
        command.main([*words, table("a.csv", "path,label", FLAT.items()), "--columns", "label=kind"])


def studio_task(path, label):
    results = [{"value": {"choices": [label]}}]
    return {"data": {"image": f"/data/upload/3/0a1b2c3d-{Path(path).name}"}, "annotations": [{"result": results}]}


EXPORTS = {
    "coop": {"train": [[path, PETS.index(label), label] for path, label in FLAT.items()], "val": [], "test": []},
    "coco": {
        "images": [{"id": 10 - i, "file_name": path} for i, path in enumerate(FLAT)],
        "categories": [{"id": 7, "name": "dog"}, {"id": 0, "name": "cat"}],
        "annotations": [{"image_id": 10 - i, "category_id": 7 * (i % 2)} for i in (5, 4, 3, 2, 1, 0, 0)],
    },
    "fiftyone": {"classes": PETS, "labels": {str(i): i % 2 for i in range(6)}},
    "label studio": [studio_task(path, label) for path, label in FLAT.items()],
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_the_json_of_benchmarks_and_annotation_tools(listing, tool):
    write(*FLAT)
    Path("d/labels.json").write_text(json.dumps(EXPORTS[tool]))
    assert column(listing("d/labels.json", "--images", "d")) == FLAT


def test_an_image_with_two_categories_is_refused():
    write(*FLAT)
    coco = EXPORTS["coco"] | {"annotations": [*EXPORTS["coco"]["annotations"], {"image_id": 10, "category_id": 7}]}
    Path("d/labels.json").write_text(json.dumps(coco))
    with pytest.raises(UserError, match="several"):
        load("d/labels.json", Path())


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.json", '["cat", "dog"]'), ("a.json", '{"1": ["n2", "dog"], "0": ["n1", "cat"]}'), ("a.txt", "cat\r\ndog\r\n")],
)
def test_class_names_as_a_list_as_lines_or_as_keras_has_them(listing, name, text):
    write(*FLAT)
    Path(name).write_text(text)
    file = table("labels.csv", "path,label", [(path, PETS.index(label)) for path, label in FLAT.items()])
    assert column(listing(file, "--class-names", name)) == FLAT


@pytest.mark.parametrize(
    ("third", "warns"), [("cat dog", "several tags"), ("cat|dog", "several tags"), ("hot dog", None)]
)
def test_several_tags_in_a_cell_are_named(listing, third, warns):
    paths = write(*(f"img/{i}.jpg" for i in range(9)))
    listing(table("labels.csv", "path,label", zip(paths, [*PETS, third] * 3)), warns=warns)


@pytest.mark.parametrize("folder", ["no_label", "Untagged", "not labeled"])
def test_a_folder_of_untagged_images_is_no_class(listing, folder):
    images("{}", folder)
    assert set(column(listing(warns=folder)).values()) == set(PETS)


def test_rows_with_no_label_are_unlabelled_images():
    write(*FLAT, "img/new.jpg")
    data = load(table("labels.csv", "path,label", [*FLAT.items(), ("img/new.jpg", "")]), Path())
    assert data.classes == PETS and [row.path for row in data.unlabelled] == [os.path.abspath("d/img/new.jpg")]


def test_an_image_of_one_flat_colour_is_named(listing):
    images("{}")
    Image.new("RGBA", (20, 20), (255, 255, 255, 0)).save("d/cat/drawing.png")
    listing(warns="one flat colour.*drawing.png")


@pytest.mark.parametrize("name", ["a.HEIC", "a.avif"])
def test_phone_and_web_photos(name):
    import pillow_heif

    from common.data import read_image

    if name.endswith("HEIC"):
        pillow_heif.from_pillow(picture(0)).save(name, quality=95)
    else:
        picture(0).save(name, quality=95)
    assert np.abs(read_image(name, 48).permute(1, 2, 0).numpy() - np.asarray(picture(0), float)).mean() < 8


@pytest.mark.parametrize(("name", "advice"), [("a.zip", "unpack"), ("a.tar.gz", "unpack"), ("a.parquet", "Parquet")])
@pytest.mark.parametrize("dataset", ["d", "d/{}"])
def test_a_packed_dataset_gets_advice_that_fits(name, advice, dataset):
    Path("d", name).write_bytes(b"\0")
    with pytest.raises(UserError, match=advice):
        load(dataset.format(name), Path())


def test_a_folder_named_like_a_benchmark_is_mentioned_and_starts_no_download(capsys):
    images("digits/{}", "cub/{}")
    os.chdir("d")
    assert load("./digits", Path("data")).classes == PETS
    load("digits", Path("data"))
    assert "./digits" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"\./cub"):
        load("cub", Path("data"))
