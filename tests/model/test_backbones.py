"""Backbones from the hub or a folder, against the libraries' own outputs."""

import json
import shutil

import pytest
import timm
import torch
from tiny_backbones import FAMILIES, MEAN, SIDE, STD, write_backbone

from common import load_model
from common.commands import EXPERIMENTS
from common.model import save_model
from common.model.backbones import build_backbone, own_size
from common.system.errors import UserError
from common.tools.fit.run import frozen_model

IMAGES = torch.rand(3, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))


def normalised(mean, std):
    return (IMAGES - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def assert_same_features_even_without_the_folder(folder, expected, run):
    model = frozen_model(str(folder), SIDE, ["a", "b"])
    torch.testing.assert_close(model.backbone.pool(model.backbone(IMAGES)), expected, atol=1e-4, rtol=1e-4)
    save_model(model, run)
    shutil.rmtree(folder)
    torch.testing.assert_close(load_model(run)(IMAGES), model(IMAGES))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_keeps_its_own_size_normalisation_and_pooling(family, tmp_path):
    theirs, pixels = write_backbone(family, tmp_path / "net"), normalised(MEAN, STD)
    if family in ("clip", "siglip"):
        expected = theirs.get_image_features(pixels, interpolate_pos_encoding=True).pooler_output
    elif family == "vit":
        theirs.classifier = torch.nn.Identity()
        expected = theirs(pixels).logits
    else:
        expected = theirs(pixels).pooler_output.flatten(1)
    assert own_size(str(tmp_path / "net")) == SIDE
    assert_same_features_even_without_the_folder(tmp_path / "net", expected, tmp_path / "run")


def test_a_timm_folder_does_too(tmp_path):
    theirs = timm.create_model("test_resnet", num_classes=0).eval()
    timm.models._hub.save_for_hf(theirs, tmp_path / "net", safe_serialization=True)
    expected = theirs(normalised(theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"]))
    assert_same_features_even_without_the_folder(tmp_path / "net", expected, tmp_path / "run")


def test_code_that_comes_with_a_model_is_never_run(tmp_path):
    write_backbone("dinov2", tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoModel": "own.Model", "AutoConfig": "own.Config"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "auto_map" not in frozen_model(str(tmp_path), SIDE, ["a", "b"]).spec["architecture"]["transformers"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(UserError, match=tmp_path.name):
        frozen_model(str(tmp_path), SIDE, ["a", "b"])
    assert not (tmp_path / "ran").exists()


def test_every_script_takes_a_hub_backbone(experiment, tmp_path):
    write_backbone("siglip", tmp_path / "net")
    flags = f"--backbone {tmp_path / 'net'} --pretrained --image-size {SIDE} --limit 40 --method imlg"
    for name in EXPERIMENTS:
        run = experiment(f"{name} {flags} {'--steps 2' if name == 'da' else '--epochs 1'}")
        assert run.record["config"]["backbone"] == str(tmp_path / "net") and "accuracy" in run.record["metrics"]


def test_a_quantised_backbone_is_refused(tmp_path):
    write_backbone("dinov2", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(UserError, match="is quantised"):
        frozen_model(str(tmp_path), SIDE, ["a", "b"])


def test_a_backbone_with_several_branches_is_refused():
    with pytest.raises(UserError, match=r"coat_tiny is not supported.*several sets of tokens"):
        build_backbone("coat_tiny", 32, pretrained=False)
