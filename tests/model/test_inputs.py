"""Each backbone's input and features against its own library's, on photographs that are not square."""

import json
import shutil

import numpy as np
import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from sklearn.datasets import load_sample_image
from tiny_backbones import write_backbone
from tiny_lms import SIZE, make_tokenizer

from common import fit_classifier, load_model
from common.data.resizing import SQUASH, resize
from common.model import save_model
from common.model.backbones import own_input, own_size
from common.system.errors import UserError
from common.tools.fit.run import frozen_model

WIDE = Image.fromarray(load_sample_image("china.jpg"))
PHOTOS = [WIDE, WIDE.crop((0, 0, 201, 427))]
PROMPTS = ["a photo of a cat.", "a photo of a dog."]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        yield


def sensitive(model):
    """Fresh networks give nearly the same features for every input, which would hide a wrong one."""
    for weight in model.parameters():
        weight += 0.2 * torch.randn_like(weight)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    return model


def assert_alike(ours, theirs):
    """Far closer to the library's features than those of the two photographs are to each other."""
    theirs = F.normalize(theirs.flatten(1))
    assert (torch.as_tensor(ours) - theirs).norm(dim=1).max() < 0.1 * (theirs[0] - theirs[1]).norm()


def family(name):
    square = {"height": 32, "width": 32}
    if name == "mobilevit":  # blue first, and no normalisation
        config = hf.MobileViTConfig(hidden_sizes=[8, 8, 8], neck_hidden_sizes=[8] * 7, image_size=64)
        crop = {"height": 64, "width": 64}
        return hf.MobileViTModel(config), hf.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=crop)
    if name == "efficientnet":  # normalises twice
        config = hf.EfficientNetConfig(width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128, image_size=64)
        return hf.EfficientNetModel(config), hf.EfficientNetImageProcessor(size={"height": 64, "width": 64})
    if name == "dinov3_convnext":  # its first token is the pooled one
        config = hf.DINOv3ConvNextConfig(hidden_sizes=[8, 8, 8, 16], depths=[1, 1, 1, 1])
        return hf.DINOv3ConvNextModel(config), hf.DINOv3ViTImageProcessor(size={"height": 64, "width": 64})
    if name == "convnext":  # crops by a share
        config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
        return hf.ConvNextModel(config), hf.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875)
    config = hf.Dinov2Config(**SIZE, image_size=32, patch_size=8)
    return hf.Dinov2Model(config), hf.BitImageProcessor(size={"shortest_edge": 37}, crop_size=square)


@pytest.mark.parametrize("name", ["mobilevit", "efficientnet", "dinov3_convnext", "convnext", "dinov2"])
def test_a_family_gets_its_processors_pixels_and_its_own_pooling(name, tmp_path):
    theirs, processor = family(name)
    inputs = processor(images=PHOTOS, return_tensors="pt")
    sensitive(theirs).train()(**inputs)
    theirs.eval().save_pretrained(tmp_path / "net")
    processor.save_pretrained(tmp_path / "net")
    save_model(frozen_model(str(tmp_path / "net"), own_size(str(tmp_path / "net")), ["a", "b"]), tmp_path / "run")
    shutil.rmtree(tmp_path / "net")
    assert_alike(load_model(tmp_path / "run").embed(PHOTOS), theirs(**inputs).pooler_output)


def test_a_processor_that_pads_is_refused_by_name(tmp_path):
    write_backbone("vit", tmp_path)
    hf.DonutImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"{tmp_path.name} is not supported"):
        frozen_model(str(tmp_path), 16, ["a", "b"])


@pytest.mark.parametrize("name", ["resnet18", "vit_base_patch16_224"])
def test_timms_models_get_timms_pixels(name):
    config = timm.data.resolve_data_config(timm.get_pretrained_cfg(name).to_dict())
    transform = timm.data.create_transform(**config, normalize=False)
    own = own_input(name)
    for photo in PHOTOS:
        difference = resize(photo, own.size, own.resizing) - transform(photo).numpy().astype(float)
        assert np.abs(difference).mean() < 0.5


def test_a_model_stored_with_no_resizing_is_still_squashed(tmp_path):
    write_backbone("siglip", tmp_path / "net")
    save_model(frozen_model(str(tmp_path / "net"), 16, ["a", "b"]), tmp_path)
    spec = json.loads((tmp_path / "model.json").read_text())
    del spec["resizing"]
    (tmp_path / "model.json").write_text(json.dumps(spec | {"format": 2}))
    assert load_model(tmp_path).resizing == SQUASH


def assert_zero_shot(folder, images, texts):
    model = fit_classifier(classes=["cat", "dog"], backbone=folder, out=folder.parent / "runs")
    shutil.rmtree(folder)
    model = load_model(model.folder)
    assert_alike(model.embed(PHOTOS), images)
    torch.testing.assert_close(model.head.weight, 100 * F.normalize(texts), atol=1e-2, rtol=0)


def test_an_open_clip_folder_gives_open_clips_classifier(tmp_path):
    from safetensors.torch import save_file

    config = {
        "embed_dim": 12,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 16, "head_width": 8, "patch_size": 8},
        "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
    }
    folder = tmp_path / "net"
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": config, "preprocess_cfg": {"mean": [0.3] * 3}})
    )
    save_file(sensitive(open_clip.CLIP(**config)).state_dict(), folder / "open_clip_model.safetensors")
    theirs, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    images = theirs.eval().encode_image(torch.stack([transform(photo) for photo in PHOTOS]))
    assert_zero_shot(folder, images, theirs.encode_text(open_clip.get_tokenizer(f"local-dir:{folder}")(PROMPTS)))


def test_any_model_with_two_towers_gives_its_own_classifier(tmp_path):
    tokenizer = make_tokenizer("bert")
    text = SIZE | {"vocab_size": len(tokenizer)}
    vision = SIZE | {"image_size": 32, "patch_size": 8}
    config = hf.ChineseCLIPConfig(text_config=text, vision_config=vision, projection_dim=12)
    theirs = sensitive(hf.ChineseCLIPModel(config)).eval()
    processor = hf.ChineseCLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    for part in theirs, tokenizer, processor:
        part.save_pretrained(tmp_path / "net")
    found = theirs(**tokenizer(PROMPTS, return_tensors="pt"), **processor(images=PHOTOS, return_tensors="pt"))
    assert_zero_shot(tmp_path / "net", found.image_embeds, found.text_embeds)
