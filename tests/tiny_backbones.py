"""Tiny random vision models, saved to a folder that `--backbone` accepts."""

import json

import torch
from tiny_lms import SIZE, make_model, make_tokenizer

FAMILIES = ("clip", "siglip", "dinov2", "vit", "resnet", "convnext", "swin")
SIDE, MEAN, STD = 16, [0.4, 0.5, 0.6], [0.3, 0.2, 0.25]


def make_backbone(family, tokenizer):
    import transformers as hf

    vision = SIZE | {"image_size": SIDE, "patch_size": 4}
    match family:
        case "clip":
            return make_model("clip", tokenizer)  # made for 8 px, so its positions are interpolated
        case "siglip":
            text = SIZE | {"vocab_size": len(tokenizer), "max_position_embeddings": 64}
            text |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
            return hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=vision))
        case "dinov2":
            return hf.Dinov2Model(hf.Dinov2Config(**vision))
        case "vit":
            return hf.ViTForImageClassification(hf.ViTConfig(**vision))
        case "resnet":
            return hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]))
        case "convnext":
            return hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]))
    options = {"embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2}
    return hf.SwinModel(hf.SwinConfig(image_size=SIDE, **options))


def write_backbone(family, folder):
    """Saves a model of `family` to `folder`, and returns the model."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        tokenizer = make_tokenizer("clip")
        model = make_backbone(family, tokenizer)
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    if family in ("clip", "siglip"):
        tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    processor = {"size": {"height": SIDE, "width": SIDE}, "image_mean": MEAN, "image_std": STD}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model.eval()
