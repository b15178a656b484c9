"""A map is right for the backbone or left out, and never costs a run its result."""

import pytest
import torch

from common import load_model
from common.model import Classifier
from common.scoring.maps import activation_maps, grad_cam
from common.system.errors import UserError


def model_of(backbone, size):
    torch.manual_seed(0)
    spec = {"classes": ["a", "b"], "backbone": backbone, "image_size": size, "freeze": False}
    return Classifier(spec).eval().requires_grad_(False)


@pytest.mark.parametrize("backbone", ["resnet18-quarter", "vit-tiny", "test_mambaout"])
def test_the_first_map_finds_the_one_busy_corner_and_none_is_blank(backbone):
    model, images = model_of(backbone, 96), torch.full((2, 3, 96, 96), 0.5)
    images[..., 12:36, 60:84] = torch.rand(2, 3, 24, 24).round()
    maps = list(activation_maps(model, images).values())
    assert maps[0][:, 12:36, 60:84].mean() > 1.5 * maps[0][:, 60:84, 12:36].mean()
    for values in [*maps, grad_cam(model, images)[0]]:
        assert values.shape == (2, 96, 96) and (values.amax((1, 2)) - values.amin((1, 2)) > 0.999).all()


@pytest.mark.parametrize("backbone", ["hiera_tiny_224", "pit_ti_224", "coat_lite_tiny"])
def test_tokens_that_cannot_be_placed_get_no_map(backbone):
    with pytest.raises(UserError, match="no grid of features"):
        activation_maps(model_of(backbone, 64), torch.rand(1, 3, 64, 64))


def test_a_figure_that_fails_leaves_the_result_and_shared_weights_are_saved(figures, experiment, monkeypatch, capsys):
    monkeypatch.setattr("exp_iid.activation_maps", lambda *_: 1 / 0)
    run = experiment("iid --backbone coat_lite_tiny --image-size 32 --limit 10 --epochs 1")
    assert "activations.png is skipped: division by zero" in capsys.readouterr().err
    assert (run.folder / "result.json").exists() and load_model(run.folder)(torch.rand(1, 3, 32, 32)).shape == (1, 10)
