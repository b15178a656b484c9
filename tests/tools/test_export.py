"""ONNX Runtime against PyTorch."""

import json

import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from tiny_backbones import write_backbone

from common import fit_classifier, load_model
from common.commands import export
from common.data import read_image
from common.data.augment import eval_views
from common.system.errors import UserError


def exported(folder):
    """The session, once it has given the stored model's logits at two batch sizes."""
    export.main([str(folder)])
    model, session = load_model(folder), onnxruntime.InferenceSession(folder / "model.onnx")
    size, draw = model.spec["stored_size"], torch.Generator().manual_seed(0)
    for batch in (1, 5):
        images = torch.randint(256, (batch, size, size, 3), dtype=torch.uint8, generator=draw)
        logits = model(eval_views(images.permute(0, 3, 1, 2) / 255, model.image_size)[0])
        theirs = map(torch.from_numpy, session.run(["logits", "probabilities"], {"images": images.numpy()}))
        torch.testing.assert_close(list(theirs), [logits, logits.softmax(1)], atol=1e-3, rtol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    return session


@pytest.mark.parametrize("method", ["imlg", "bridge"])  # the other methods store no layer of their own
def test_every_kind_of_model_exports(method, experiment, tmp_path):
    write_backbone("resnet", tmp_path / "net")
    backbone = "--freeze" if method == "bridge" else f"--backbone {tmp_path / 'net'}"
    script = "da --steps 2" if method == "imlg" else "iid --epochs 1"  # exp_da.py's models take a centre crop
    exported(experiment(f"{script} --method {method} {backbone} --image-size 32 --limit 40").folder)


RESIZINGS = {
    "bicubic": {"size": {"height": 16, "width": 16}, "resample": 3},
    "cropped": {"size": {"shortest_edge": 19}, "crop_size": {"height": 16, "width": 16}, "do_center_crop": True},
}


def fitted_folder(tmp_path, resizing="bicubic"):
    from transformers import CLIPImageProcessor

    write_backbone("siglip", tmp_path / "net")
    CLIPImageProcessor(**{"do_center_crop": False} | RESIZINGS[resizing]).save_pretrained(tmp_path / "net")
    return fit_classifier(classes=["café", '<b>"'], backbone=tmp_path / "net", out=tmp_path).folder


@pytest.mark.parametrize(
    ("resizing", "most_bytes", "files"), [("bicubic", 10**9, [".onnx"]), ("cropped", 1000, [".data", ".onnx"])]
)
def test_the_file_resizes_photographs_as_predict_does(tmp_path, monkeypatch, resizing, most_bytes, files):
    """A model that is too large for one file gets a second, and the two can be moved together."""
    monkeypatch.setattr("common.tools.export.MOST_BYTES", most_bytes)
    folder = fitted_folder(tmp_path, resizing)
    export.main([str(folder), "--out", str(tmp_path / "first/a.onnx")])
    moved = (tmp_path / "first").rename(tmp_path / "second")
    assert sorted(path.suffix for path in moved.iterdir()) == files
    session, model = onnxruntime.InferenceSession(moved / "a.onnx"), load_model(folder)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    for height, width in (427, 640), (300, 111), (9, 13):
        pixels = load_sample_image("china.jpg")[:height, :width]
        Image.fromarray(pixels).save(tmp_path / "photo.png")
        (logits,) = session.run(["logits"], {"images": pixels[None]})
        ours = model(read_image(tmp_path / "photo.png", 16, model.resizing)[None])
        torch.testing.assert_close(torch.from_numpy(logits), ours, atol=0.1, rtol=0)  # of 100 x cosines
    with pytest.raises(UserError, match=r"\.onnx"):
        export.main([str(folder), "--out", str(folder / "model.safetensors")])


def test_a_file_that_would_resize_in_another_way_is_not_written(tmp_path, monkeypatch):
    folder = fitted_folder(tmp_path)
    monkeypatch.setattr("common.tools.export.filter_weights", lambda name, x: (1 - x.abs()).clamp(min=0))
    with pytest.raises(UserError, match="another way"):
        export.main([str(folder)])
    assert not list(folder.glob("*.onnx"))
