import json

import pytest
import torch
import torch.nn.functional as F

from common import imlg_block, load_model
from common.methods import REGISTRY
from common.scoring import accuracy
from common.system.errors import UserError
from common.text import describe, embed_descriptions, load_block
from common.text.controls import derangement, meaningless_vectors
from common.train.batches import Feed


@pytest.mark.parametrize("method", ["baseline", "imlg", "exlg+borlan"])
def test_digits_are_learned_and_the_saved_model_scores_the_same(experiment, make_learner, method):
    run = experiment(f"iid --method {method} --epochs 2 --batch-size 32 --image-size 8 --optimizer adamw --lr 0.002")
    assert run.record["metrics"]["accuracy"] > 80
    assert run.record["env"]["loss_backend"] == (None if method in ("baseline", "imlg") else "fused")
    model, test = load_model(run.folder, run.device), make_learner()[1].test
    assert model.classes[:2] == ["zero", "one"]
    assert accuracy(model, Feed(test, 8, run.device)) == run.record["metrics"]["accuracy"]


@pytest.mark.parametrize("script", ["shortcut", "cl --tasks 2", "da --steps 2"])
def test_each_method_has_a_loss_of_its_own_in_each_kind_of_loop(experiment, script):
    flags = "--epochs 1 --limit 16 --image-size 8 --batch-size 8 --no-keep-model"
    logs = [experiment(f"{script} --method {method} {flags}").folder / "log.jsonl" for method in REGISTRY]
    assert len({json.loads(log.read_text().splitlines()[0])["loss"] for log in logs}) == len(REGISTRY)


def test_the_gaussian_loss_bounds_the_sampled_loss_and_is_cross_entropy_without_variance():
    from common import GaussianTextLoss

    torch.manual_seed(0)
    mean, var, tau = F.normalize(torch.randn(5, 16)), torch.rand(5, 16) * 0.02, 1 / 0.07
    h, labels = F.normalize(torch.randn(20, 16) + 2 * mean.repeat(4, 1)), torch.arange(5).repeat(4)
    scores = tau * torch.einsum("id,skd->sik", h, mean + var.sqrt() * torch.randn(20_000, 5, 16))
    own = scores[:, torch.arange(20), labels]
    others = (scores.exp().mean(0) * (1 - F.one_hot(labels))).sum(1)
    sampled = ((own.exp() + others).log() - own).mean()  # Eq. 9
    plain = F.cross_entropy(tau * h @ mean.T, labels)
    assert plain < sampled < GaussianTextLoss(mean, var)(h, labels)
    torch.testing.assert_close(GaussianTextLoss(mean, var * 0)(h, labels), plain)


def test_imlg_trains_the_backbone_through_a_block_that_never_changes(experiment, make_learner):
    learner, _ = make_learner("--method imlg")
    learner.loss(learner(torch.rand(4, 3, 16, 16)), torch.arange(4)).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in learner.model.backbone.parameters())
    trained = load_model(experiment("iid --method imlg --epochs 1 --limit 200").folder)
    torch.testing.assert_close(trained.neck.block.state_dict(), load_block("minilm").state_dict(), rtol=0, atol=0)
    assert not torch.equal(trained.neck.into.weight, learner.model.neck.into.weight)


@pytest.mark.parametrize(
    "flags",
    [
        "--method imlg --imlg one-token",
        "--method imlg --imlg no-block",
        "--method imlg --backbone vit-tiny",
        "--method exlg --alignment cosine --backbone resnet50 --image-size 8",
        "--method borlan --text-control orthogonal --backbone mobilenetv3_small_050 --image-size 32",
        "--method imlg --backbone convnext_atto --image-size 32",
        "--method imlg --backbone swin_tiny_patch4_window7_224 --image-size 64",
        "--method imlg --freeze --image-size 32",
    ],
)
def test_variants_and_backbones_train_and_load_again(experiment, make_learner, flags):
    run = experiment(f"iid {flags} --epochs 1 --limit 20 --lr 0.001")
    model, (fresh, data) = load_model(run.folder, run.device), make_learner(f"{flags} --limit 20")
    assert not torch.equal(model.head.weight.cpu(), fresh.model.head.weight)
    assert accuracy(model, Feed(data.test, model.image_size, run.device)) == run.record["metrics"]["accuracy"]


def test_methods_share_their_first_weights_at_one_seed(make_learner):
    first, second = (make_learner(f"--method {method}")[0].model for method in ("baseline", "imlg"))
    torch.testing.assert_close(first.backbone.state_dict(), second.backbone.state_dict())
    assert not torch.equal(first.head.weight, make_learner("--seed 1")[0].model.head.weight)


def test_shuffled_text_is_the_real_text_and_no_class_keeps_its_own(make_learner):
    learner, data = make_learner("--method exlg --text-control shuffled")
    shuffled = learner.method.alignment.text
    real = embed_descriptions([group[0] for group in describe("digits", data.classes, None)])
    source = (shuffled @ real.T).argmax(1)
    assert sorted(source.tolist()) == list(range(10)) and (source != torch.arange(10)).all()
    assert all((derangement(size, seed) != torch.arange(size)).all() for size in (2, 3, 50) for seed in range(20))


def test_orthogonal_vectors():
    vectors = meaningless_vectors("orthogonal", 6, 8, seed=0)
    torch.testing.assert_close(vectors @ vectors.T, torch.eye(6))
    with pytest.raises(UserError, match="--text-control random"):
        meaningless_vectors("orthogonal", 9, 8, seed=0)


def test_several_descriptions_are_drawn_from_the_right_class(make_learner, tmp_path):
    names = make_learner()[1].classes
    rows = "".join(f"{name},sentence {i} on {name}\n" for k, name in enumerate(names) for i in range(1 + 2 * (k == 1)))
    (tmp_path / "text.csv").write_text("class,description\n" + rows)
    learner, _ = make_learner(f"--method exlg --descriptions {tmp_path / 'text.csv'}")
    drawn = learner.method.text_rows(torch.tensor([0, 1, 2] * 100), aligned=297).view(100, 3)
    assert [set(column[:-1].tolist()) for column in drawn.T] == [{0}, {1, 2, 3}, {4}]
    assert drawn[-1].tolist() == [-100] * 3


def test_imlgs_block_drops_into_another_model():
    from transformers import AutoModel

    block, tokens = imlg_block(24), torch.randn(2, 5, 24, requires_grad=True)
    theirs = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").encoder.layer[-1](block.into(tokens))
    torch.testing.assert_close(block(tokens), block.out_of(theirs[0] if isinstance(theirs, tuple) else theirs))
    assert sum(weight.numel() for weight in block.parameters() if weight.requires_grad) == 2 * 24 * 384 + 384 + 24


@pytest.mark.parametrize("method", ["exlg", "borlan", "bridge"])
def test_text_is_extracted_on_the_device_that_the_flag_names(make_learner, monkeypatch, method):
    def extract(*args, device, **options):
        raise LookupError(device)

    for name in ("exlg.embed_descriptions", "bridge.embed_descriptions", "borlan.concept_gaussians"):
        monkeypatch.setattr(f"common.methods.{name}", extract)
    monkeypatch.setattr("common.methods.base.choose_device", lambda name: torch.device(name, 3))
    with pytest.raises(LookupError, match="cpu:3"):
        make_learner(f"--method {method} --image-size 32")
