"""Decoding, checking and caching, and the Images type."""

import io
import os
import pickle
import shutil
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from standins import picture, write_class_folders, write_image
from torch.nn.functional import interpolate

from common.data import concat, decode, find_images, load, load_test_folder, read_image
from common.data.images import stratified
from common.system.errors import UserError

ROOT = Path("unused")
RGB = picture("cat", 0)
GREY = RGB[..., 0]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def pets(tmp_path):
    return write_class_folders(tmp_path / "pets", ["cat", "dog"], 5, ".png")


def whole(folder, **options):
    return load_test_folder(str(folder), ROOT, **options).test


def saved(image, path, **options):
    image.save(path, **options)
    return read_image(path, 16).permute(1, 2, 0).numpy()


@pytest.mark.parametrize("name", ["a.png", "a.PNG", "a.bmp", "a.TIFF", "a.tif", "a b é.WebP"])
def test_lossless_formats_give_their_pixels(tmp_path, name):
    assert (saved(Image.fromarray(RGB), tmp_path / name, lossless=True) == RGB).all()
    assert find_images([tmp_path]) == [tmp_path / name]


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "u1"), ("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2")])
def test_grey_of_8_and_16_bits(tmp_path, name, dtype):
    values = (GREY.astype(int) * (1 if dtype == "u1" else 257)).astype(dtype)
    assert (saved(Image.fromarray(values), tmp_path / name) == GREY[..., None]).all()


def test_palette_with_a_transparent_entry(tmp_path):
    image = Image.fromarray(GREY % 3, "P")
    image.putpalette([200, 0, 0, 0, 100, 0, 0, 0, 50])
    colours = np.array([[200, 0, 0], [0, 100, 0], [255, 255, 255]])
    assert (saved(image, tmp_path / "a.png", transparency=2) == colours[GREY % 3]).all()


def test_alpha_is_laid_over_white(tmp_path):
    alpha = np.arange(256, dtype=np.uint8).reshape(16, 16, 1)
    expected = RGB * (alpha / 255) + (255 - alpha)
    assert abs(saved(Image.fromarray(np.dstack([RGB, alpha])), tmp_path / "a.png") - expected).max() <= 1


@pytest.mark.parametrize("name", ["a.JPG", "a.tif"])
def test_cmyk(tmp_path, name):
    inks = Image.frombytes("CMYK", (16, 16), np.dstack([255 - RGB, 0 * GREY]).tobytes())
    options = {"quality": 100} if name == "a.JPG" else {}
    assert abs(saved(inks, tmp_path / name, **options) - RGB.astype(int)).max() <= 2


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_exif_rotation_is_undone(tmp_path, name):
    exif = Image.Exif()
    exif[274] = 6  # to be shown turned clockwise
    options = {"quality": 100} if name == "a.jpg" else {"lossless": True}
    pixels = saved(Image.fromarray(np.rot90(GREY)), tmp_path / name, exif=exif, **options)
    assert abs(pixels - GREY[..., None].astype(int)).max() <= 2


@pytest.mark.parametrize("orientation", range(9))
def test_every_exif_orientation(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    pixels = saved(Image.fromarray(RGB), tmp_path / "a.png", exif=exif)
    assert (pixels == np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))).all()


def test_damaged_exif_does_not_spoil_an_image(tmp_path):
    assert (saved(Image.fromarray(RGB), tmp_path / "a.png", exif=b"Exif\0\0not a tag in sight") == RGB).all()
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")  # a resolution given as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert (saved(Image.fromarray(np.rot90(RGB)), tmp_path / "a.png", exif=exif) == RGB).all()


@pytest.mark.parametrize("shape", [(50, 90), (5, 7)])
def test_resizing_is_antialiased_bilinear(tmp_path, shape):
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    expected = interpolate(torch.tensor(pixels).permute(2, 0, 1)[None].float(), 12, mode="bilinear", antialias=True)
    assert (read_image(tmp_path / "a.png", 12) - expected[0]).abs().max() <= 1


def test_a_large_jpeg_is_close_to_its_full_decoding(tmp_path):
    Image.fromarray(picture("cat", 0, 512)).save(tmp_path / "a.jpg")
    expected = np.asarray(Image.open(tmp_path / "a.jpg").resize((16, 16), Image.Resampling.BILINEAR))
    assert abs(read_image(tmp_path / "a.jpg", 16).permute(1, 2, 0).numpy() - expected.astype(int)).max() <= 2


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 12_000, 60_000])
def test_the_pixel_limit_is_applied_to_the_header(tmp_path, side):
    file = io.BytesIO()
    Image.new("L", (1, 1)).save(file, "PNG")
    data = file.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    (tmp_path / "huge.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(UserError, match=r"huge\.png.*limit of 80,000,000 pixels"):
        read_image(tmp_path / "huge.png", 8)


def test_unreadable_images_are_all_listed_and_skipped_only_on_request(pets, capsys):
    clean = whole(pets).fingerprint
    file = io.BytesIO()
    Image.fromarray(picture("cat", 0, 128)).save(file, "JPEG")
    bad = {"cat/cut.jpg": file.getvalue()[:-900], "cat/empty.png": b"", "dog/page.jpg": b"<html>", "dog/a.HEIC": b"0"}
    for name, data in bad.items():
        (pets / name).write_bytes(data)
    Image.fromarray(GREY.astype(np.float32)).save(pets / "dog/float.tif")
    for _ in range(2):  # the second time, the good files come from the cache
        with pytest.raises(UserError, match=r"(?s)5 of 15 images.*--skip-unreadable") as error:
            whole(pets)
        assert all(str(pets / name) in str(error.value) for name in [*bad, "dog/float.tif"])
    assert whole(pets, skip_unreadable=True).fingerprint == clean
    assert "cut.jpg" in capsys.readouterr().err


def test_only_new_files_are_checked_and_pixels_are_decoded_once(pets, monkeypatch):
    first = whole(pets).pixels(8)
    calls, real = [], decode.decode
    monkeypatch.setattr(decode, "decode", lambda *args: calls.append(1) or real(*args))
    assert torch.equal(whole(pets).pixels(8), first) and not calls
    write_image(pets / "cat/new.png", "cat")
    assert len(whole(pets)) == 11 and len(calls) == 1


def test_several_processes_check_as_one_does(pets, monkeypatch, tmp_path, capsys):
    (pets / "cat/3a.jpg").write_text("not an image")
    monkeypatch.setattr(decode, "CHUNK", 2)
    found = []
    for cores in (1, 2):
        monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / f"cache{cores}"))
        monkeypatch.setattr(torch, "get_num_threads", lambda cores=cores: cores)
        found.append((whole(pets, skip_unreadable=True).fingerprint, capsys.readouterr().err))
    assert found[0] == found[1] and "3a.jpg" in found[1][1]


def test_a_changed_image_is_never_served_from_the_cache(pets):
    path = pets / "cat/0.bmp"
    write_image(path, "cat")
    before, stat = whole(pets), path.stat()
    before.pixels(16)
    write_image(path, "fox", 0)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # the same size and date, as `cp -p` could leave it
    after = whole(pets)
    assert after.fingerprint != before.fingerprint
    assert (after.pixels(16)[0].permute(1, 2, 0).numpy() == picture("fox", 0)).all()


def test_the_fingerprint_follows_content_and_not_place(pets, tmp_path, monkeypatch):
    images = whole(pets)
    shutil.copytree(pets, tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    assert whole("copy/../copy/").fingerprint == images.fingerprint
    others = [
        replace(images, labels=1 - images.labels),
        replace(images, groups=images.labels),
        replace(images, groups=1 - images.labels),
        images.take(torch.tensor([1, 0, *range(2, 10)])),
        images.take(torch.arange(9)),
    ]
    assert len({other.fingerprint for other in [images, *others]}) == 6


@pytest.mark.parametrize("kind", ["files", "arrays"])
@pytest.mark.parametrize("size", [8, 11])
def test_take_concat_read_and_pixels_agree(pets, kind, size):
    images = whole(pets) if kind == "files" else load("digits", ROOT).test
    images = replace(images, groups=torch.arange(len(images)))
    pixels = images.pixels(size)
    assert pixels.dtype == torch.uint8 and torch.equal(pixels, images.read(range(len(images)), size))
    parts = [images.take(torch.tensor([7])), images.take(images.groups < 2), images.take(images.groups < 0)]
    joined = pickle.loads(pickle.dumps(concat(parts)))
    assert torch.equal(joined.pixels(size), pixels[[7, 0, 1]])
    assert torch.equal(joined.labels, images.labels[[7, 0, 1]]) and joined.groups.tolist() == [7, 0, 1]
    assert joined.names == [images.names[i] for i in (7, 0, 1)]
    assert parts[2].pixels(size).shape == (0, 3, size, size)
    pixels.zero_()
    assert images.pixels(size).any()


def test_threads_decode_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    folder = write_class_folders(tmp_path / "many", ["cat"], 200, ".bmp")
    images = whole(folder)
    assert torch.equal(images.pixels(9), torch.stack([read_image(folder / name, 9) for name in images.names]))


def test_find_images(pets, tmp_path):
    write_image(pets / "cat/.ipynb_checkpoints/0.png", "cat")
    found = find_images([pets / "dog/3.png", pets])
    assert found == [pets / "dog/3.png", *sorted(pets.glob("*/*.png"))]
    (tmp_path / "empty").mkdir()
    for name, message in (("empty", "holds no images"), ("absent.png", "does not exist")):
        with pytest.raises(UserError, match=f"{name} {message}"):
            find_images([tmp_path / name])


@pytest.mark.parametrize(("fraction", "counts"), [(0.2, [0, 1, 2, 20]), (0.001, [0, 1, 1, 1]), (1, [0, 1, 9, 99])])
def test_stratified(fraction, counts):
    labels = torch.tensor([0] + [1] * 2 + [2] * 10 + [3] * 100)[np.random.default_rng(0).permutation(113)]
    mask = stratified(labels, fraction, 0)
    assert labels[mask].bincount().tolist() == counts
    assert torch.equal(mask, stratified(labels, fraction, 0))
    assert not torch.equal(mask, stratified(labels, fraction, 1))
