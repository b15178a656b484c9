import pytest
import torch

from common import bridge_classifier, load_model
from common.methods.bridge import fitted_weight, imagenet_head, mixed_rows
from common.model.parts import Bridge
from common.system.errors import UserError
from common.train.features import features_of


def test_a_class_takes_the_rows_whose_text_is_like_its_own():
    known_text = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1]]) + 5
    known_rows = torch.tensor([[2.0, 0], [0, 2], [-2, -2]])
    length = (2 + 2 + 8**0.5) / 3
    rows = mixed_rows(torch.stack([known_text[1], known_text[:2].mean(0)]), known_text, known_rows + 9)
    torch.testing.assert_close(rows, length * torch.tensor([[0, 1], [0.5**0.5, 0.5**0.5]]))


def test_real_descriptions_find_their_imagenet_relatives():
    sentences = ["A large grey animal with a trunk and tusks.", "A wooden instrument with six strings."]
    rows = bridge_classifier(["elephant", "guitar"], sentences).weight
    weight, names = imagenet_head("resnet18.a1_in1k")
    nearest = [names[index] for index in (rows @ (weight - weight.mean(0)).T).argmax(1)]
    assert "elephant" in nearest[0] and "guitar" in nearest[1]


def test_logits_are_measured_from_the_mean_of_the_training_features():
    bridge, batches = Bridge(2, 3), torch.randn(5, 4, 3, generator=torch.Generator().manual_seed(0))
    bridge.weight.normal_()
    for batch in batches:
        bridge.observe(batch)
    torch.testing.assert_close(bridge(batches[0]), (batches[0] - batches.mean((0, 1))) @ bridge.weight.T)


def test_the_saved_model_adds_the_bridge_and_the_control_deals_it_wrongly(experiment):
    flags = "iid --method bridge --lambda-bridge 0.2 --freeze --image-size 32 --limit 40 --epochs 1"
    real, shuffled = (load_model(experiment(flags + more).folder) for more in ("", " --text-control shuffled"))
    images = torch.rand(2, 3, 32, 32)
    features = real.features(images)
    torch.testing.assert_close(
        real(images), real.head(features) + (features - real.bridge.centre) @ real.bridge.weight.T
    )
    assert real.bridge.centre.abs().sum() > 0
    earned = experiment(flags.replace("--lambda-bridge 0.2", ""))
    weight = earned.record["env"]["text_weight"]
    torch.testing.assert_close(load_model(earned.folder).bridge.weight, real.bridge.weight * weight / 0.2)
    same = (real.bridge.weight[:, None] == shuffled.bridge.weight).all(2)
    assert same.sum() == 10 and not same.diagonal().any()


def test_a_backbone_trained_from_scratch_is_refused(experiment):
    with pytest.raises(UserError, match="--no-pretrained"):
        experiment("iid --method bridge --no-pretrained")


def test_rows_earn_a_weight_only_if_they_fit_the_labels():
    draw, labels = torch.Generator().manual_seed(0), torch.arange(40) % 20
    centres = torch.randn(20, 64, generator=draw)
    features = centres[labels] + 2 * torch.randn(40, 64, generator=draw)
    right, wrong = (fitted_weight(features, labels, rows) for rows in (centres, centres.roll(1, 0)))
    assert right > 0.05 and wrong < right / 10


def test_weighing_leaves_a_backbone_that_will_be_trained_as_it_was(make_learner, monkeypatch, tmp_path):
    learner, data = make_learner("--method bridge --image-size 32")
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path))
    images, backbone = data.train.take(torch.arange(4)), learner.model.backbone
    with torch.no_grad():
        expected = backbone.pool(backbone.eval()(images.pixels(32) / 255))
    torch.testing.assert_close(features_of(learner.train().model, images), expected, atol=1e-4, rtol=1e-4)
