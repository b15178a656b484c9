"""exp_iid, exp_shortcut, exp_ood, exp_texture and exp_pgd, and the batches that they share with exp_cl."""

import json
from pathlib import Path

import numpy as np
import pytest
import standins
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import exp_da
import exp_iid
import exp_ood
import exp_pgd
import exp_shortcut
import exp_texture
from common import load_model
from common.commands import cka
from common.data import load
from common.data.images import from_pixels
from common.scoring import cka as linear_cka
from common.scoring.maps import examples, grad_cam
from common.system.errors import UserError
from common.train.trainer import Trainer

QUICK = "--epochs 2 --limit 600 --image-size 8 --batch-size 32 --lr 0.03"


@pytest.mark.parametrize("script", ["iid", "shortcut", "cl --strategy joint"])
def test_no_step_has_only_a_few_images_unless_that_is_asked_for(script, experiment, monkeypatch):
    sizes = []
    monkeypatch.setattr(Trainer, "step", lambda trainer, images, *rest: sizes.append(len(images)))
    monkeypatch.setattr(Trainer, "end_epoch", lambda trainer, **measures: None)
    command = f"{script} --epochs 1 --limit 70 --image-size 8 --batch-size 32"
    experiment(command)
    experiment(f"{command} --short-last-batch")
    assert sizes == [32, 32, 32, 32, 32, 6]


def test_a_fraction_is_the_first_images_of_each_class():
    data = load("digits", Path())
    kept = exp_iid.first_of_each_class(data, data.train, 0.1)
    by_class = [[name for name, y in zip(data.train.names, data.train.labels) if y == label] for label in range(10)]
    assert set(kept.names) == {name for names in by_class for name in names[: len(names) // 10]}


@pytest.mark.parametrize(
    "flags", ["iid --fraction 0.25", "iid --limit 40", "da --label-ratio 0.25", "da --labels-per-class 20"]
)
def test_a_share_of_a_folder_is_not_its_first_files_by_name(tmp_path, flags):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        for number in range(100):
            breed = "alley" if number < 50 else "tabby"
            Image.new("RGB", (8, 8), (number, len(name), 0)).save(tmp_path / name / f"{breed}_{number}.png")
    script, *flags = [*flags.split(), "--dataset", str(tmp_path)]
    if script == "iid":
        chosen, again = (
            exp_iid.setup(exp_iid.parse([*flags, "--seed", seed]), exp_iid.Classification)[1].train.names
            for seed in "01"
        )
        assert chosen == again
    else:
        data = load(str(tmp_path), Path())
        args = exp_da.settings_for(exp_da.parse([*flags, "--limit", "0"]), data, source=None)
        chosen = exp_da.semi_supervised_problem(args, data).labelled.names
    assert len(chosen) == 40 and 12 <= sum("alley" in name for name in chosen) <= 28


def test_validation_images_come_from_training_and_replace_the_test_set(make_learner):
    whole, split = make_learner()[1], make_learner("--val-fraction 0.2")[1]
    assert sorted(split.train.names + split.test.names) == sorted(whole.train.names)
    assert len(split.test) == pytest.approx(0.2 * len(whole.train), abs=5)


def test_tints_are_the_papers():
    colours = exp_shortcut.class_tints(12, 1 / 3)
    torch.testing.assert_close(colours[[0, 9]], torch.tensor([[2 / 9, 1 / 9, 0], [1 / 9, 1 / 9, 1 / 9]]))
    torch.testing.assert_close(colours.sum(1), torch.full((12,), 1 / 3))
    tinted = exp_shortcut.tint(torch.tensor([0.9, 0.5, 0.2]).view(1, 3, 1, 1), colours[:1])
    torch.testing.assert_close(tinted.flatten(), torch.tensor([1, 0.5 + 1 / 9, 0.2]))


def test_the_test_images_are_scored_without_their_tint_and_with_it(experiment):
    run = experiment(f"shortcut {QUICK} --tint 0.33")
    test = load("digits", Path()).test
    tinted = exp_shortcut.tint(test.pixels(8) / 255, exp_shortcut.class_tints(10, 0.33)[test.labels])
    with_tint = 100 * (load_model(run.folder)(tinted).argmax(1) == test.labels).float().mean()
    plain = 100 * (load_model(run.folder)(test.pixels(8)).argmax(1) == test.labels).float().mean()
    assert run.record["metrics"]["accuracy"] == pytest.approx(plain.item(), abs=0.01) and plain < with_tint
    assert run.record["metrics"]["accuracy_with_tint"] == pytest.approx(with_tint.item(), abs=0.01)


def test_celeba_is_scored_by_group(figures, experiment, tmp_path):
    standins.write_celeba(tmp_path / "data")
    run = experiment("shortcut --method exlg --dataset celeba --preset small --epochs 1")
    data, metrics = load("celeba", tmp_path / "data"), run.record["metrics"]
    hits = load_model(run.folder)(data.test.pixels(32) / 255).argmax(1) == data.test.labels
    expected = {name: 100 * hits[data.test.groups == i].float().mean().item() for i, name in enumerate(data.groups)}
    assert metrics["groups"] == pytest.approx(expected) and len(expected) == 4
    assert metrics["worst_group"] == pytest.approx(min(expected.values()))
    assert (run.folder / "gradcam.png").exists()
    tune, rest = (exp_shortcut.part_of(data.test, part) for part in ("tune", "rest"))
    assert sorted(tune.names + rest.names) == sorted(data.test.names) and len(tune.groups.unique()) == 4


def test_grad_cam_of_a_pooled_cnn_is_its_class_activation_map(make_learner):
    (learner, data), other = make_learner("--image-size 32"), make_learner("--image-size 32 --method imlg")[0]
    model = learner.model.eval()
    images = examples(model, data.test, seed=3)[0]
    assert torch.equal(images, examples(other.model, data.test, seed=3)[0])
    maps, predicted = grad_cam(model, images)
    cam = torch.einsum("ntd,nd->nt", model.backbone(images), model.head.weight[predicted]).relu().view(-1, 1, 4, 4)
    cam = F.interpolate(cam, 32, mode="bilinear")[:, 0]
    cam = cam - cam.amin((1, 2), keepdim=True)
    torch.testing.assert_close(maps, cam / cam.amax((1, 2), keepdim=True))
    vit = make_learner("--backbone vit-tiny")[0].model.eval()
    assert grad_cam(vit, examples(vit, data.test, seed=3)[0])[0].max() == 1


def test_cka_is_the_hsic_ratio_of_appendix_b(tmp_path, experiment):
    torch.manual_seed(0)
    x, centre = torch.randn(20, 7).double(), torch.eye(20).double() - 1 / 20
    y = x @ torch.randn(7, 30).double() + torch.randn(20, 30)
    k, m = centre @ x @ x.T @ centre, centre @ y @ y.T @ centre
    assert linear_cka(x, y) == pytest.approx(((k @ m).trace() / ((k @ k).trace() * (m @ m).trace()).sqrt()).item())
    cka.main(["--model", str(experiment(f"iid {QUICK}").folder), "--out", str(tmp_path)])
    result = json.loads((tmp_path / "figures/cka-digits.json").read_text())
    assert np.diag(result["images"]) == pytest.approx(1) and 0.1 < result["text"][0] < 1


def test_the_three_tests_reuse_one_model_and_notice_when_it_is_replaced(blank_figures, experiment, tmp_path):
    model = experiment(f"iid {QUICK}")
    written = (model.folder / "model.safetensors").stat().st_mtime_ns
    runs = [
        experiment(f"{script} {QUICK} --overwrite") for script in ("ood", "texture", "pgd --eps 0 64 --step-size 0.05")
    ]
    assert (model.folder / "model.safetensors").stat().st_mtime_ns == written
    drawn = {path.stem for path in tmp_path.glob("runs/*/*/*.png")}
    assert drawn == {"activations", "samples", "stylized", "robust"}
    clean = model.record["metrics"]["accuracy"]
    assert [run.record["metrics"]["accuracy"] for run in runs] == [clean] * 3
    assert runs[2].record["metrics"]["robust"]["0"] == clean and runs[2].record["metrics"]["robust"]["64"] < clean / 4
    assert runs[1].record["metrics"]["stylized"]["0.7"] < clean and runs[1].record["config"]["stylizer"] == "fourier"
    other = experiment(f"iid {QUICK} --seed 1")
    (other.folder / "model.safetensors").replace(model.folder / "model.safetensors")
    assert experiment(f"ood {QUICK}").record["metrics"]["accuracy"] == other.record["metrics"]["accuracy"]


def test_ood_sets_are_matched_by_wordnet_id(experiment, tmp_path):
    root = tmp_path / "data"
    standins.write_tinyimagenet(root), standins.write_test_sets(root)
    run = experiment("ood --dataset tinyimagenet --preset small --epochs 1 --image-size 8")
    wnids = (root / "tiny-imagenet-200/wnids.txt").read_text().split()
    for name, result in run.record["metrics"]["ood"].items():
        shared = [folder for folder in (root / name).iterdir() if folder.name in wnids]
        assert (result["classes"], result["images"]) == (len(shared), sum(len(list(f.iterdir())) for f in shared))
        assert result["masked_accuracy"] >= result["accuracy"] and ("aupr" in result) == (name == "imagenet-o")
    with pytest.raises(UserError, match="trained on other classes"):
        experiment("pgd --model", run.folder.parents[1] / "iid" / run.record["config"]["model"])


def test_masked_accuracy_chooses_only_among_the_shared_classes(monkeypatch):
    images = from_pixels(np.zeros((2, 3, 1, 1), np.uint8), [0, 1])
    monkeypatch.setattr(exp_ood, "feed_for", lambda *_: None)
    monkeypatch.setattr(exp_ood, "outputs_of", lambda *_: torch.tensor([[2.0, 1, 0], [0, 1, 9]]))
    result = exp_ood.score(None, images, exp_ood.TestSets({"set": images}, [], [], True))["ood"]["set"]
    assert (result["accuracy"], result["masked_accuracy"]) == (50, 100)


def test_a_folder_with_no_shared_class_is_refused_before_training(experiment, tmp_path):
    standins.write_class_folders(tmp_path / "pets", ["cat", "dog"])
    for flags in ("ood --ood", "texture --stylized"):
        with pytest.raises(UserError, match="shares no class"):
            experiment(flags, tmp_path / "pets")
    assert not (tmp_path / "runs").exists()


def test_outlier_scores_on_a_case_worked_by_hand():
    inliers, outliers = (torch.tensor([[gap, 0.0] for gap in gaps]) for gaps in ([2, 4, 5], [1, 3]))
    expected = {"aupr": 100 * (1 + 2 / 3) / 2, "auroc": 100 * 5 / 6, "fpr95": 100 / 3}
    assert exp_ood.detection(inliers, outliers) == pytest.approx(expected)


def test_pgd_reaches_the_worst_case_of_a_linear_model_within_its_bounds():
    torch.manual_seed(0)
    model, images, labels = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), torch.rand(6, 3, 4, 4), torch.arange(6) % 2
    attacked = exp_pgd.pgd(model, images, labels, 0.1, 10, 0.03, torch.Generator().manual_seed(0))
    uphill = (model[1].weight[1 - labels] - model[1].weight[labels]).sign().view_as(images)
    torch.testing.assert_close(attacked, (images + 0.1 * uphill).clamp(0, 1))


def test_pgd_leaves_batch_norm_alone_and_more_effort_finds_more(experiment, monkeypatch):
    loaded = []
    monkeypatch.setattr(
        "common.runs.tested.load_model", lambda folder: loaded.append((folder, load_model(folder))) or loaded[-1][1]
    )
    weak, strong = (
        experiment(f"pgd {QUICK} --method exlg --eps 24 --step-size 0.02 {effort}").record["metrics"]
        for effort in ("--steps 1", "--steps 8 --restarts 2 --transfer")
    )
    assert strong["robust"]["24"] < min(weak["robust"]["24"], strong["transfer"]["24"])
    assert strong["transfer"]["24"] < strong["accuracy"]
    torch.testing.assert_close(loaded[-1][1].state_dict(), load_model(loaded[-1][0]).state_dict(), rtol=0, atol=0)


def test_adain_on_the_published_key_layout(tmp_path):
    encoder = {0: 3, 2: 64, 5: 64, 9: 128, 12: 128, 16: 256, 19: 256, 22: 256, 25: 256, 29: 512, 32: 512}
    decoder = {1: 256, 5: 256, 8: 256, 11: 256, 14: 128, 18: 128, 21: 64, 25: 64, 28: 3}
    torch.manual_seed(0)
    files = {}
    for name, widths, inputs in [("vgg_normalised.pth", encoder, 3), ("decoder.pth", decoder, 512)]:
        files[name] = {}
        for index, width in widths.items():
            side = 3 if index else 1
            files[name][f"{index}.weight"] = torch.randn(width, inputs, side, side) * (1.5 / inputs) ** 0.5 / side
            files[name][f"{index}.bias"], inputs = torch.rand(width) / 2, width
        torch.save(files[name], tmp_path / name, _use_new_zipfile_serialization=False)

    def conv(x, name, index):
        return F.conv2d(
            F.pad(x, [int(index > 0)] * 4, "reflect"), *(files[name][f"{index}.{k}"] for k in ("weight", "bias"))
        )

    def encode(x):
        x = conv(x, "vgg_normalised.pth", 0)
        for index in list(encoder)[1:-1]:
            x = conv(
                F.max_pool2d(x, 2, ceil_mode=True) if index in (9, 16, 29) else x, "vgg_normalised.pth", index
            ).relu()
        return x

    content, style = torch.rand(2, 2, 3, 28, 28)
    c, s = encode(content), encode(style)
    deviation = [(f.flatten(2).var(2) + 1e-5).sqrt()[..., None, None] for f in (c, s)]
    x = 0.3 * c + 0.7 * ((c - c.mean((2, 3), True)) / deviation[0] * deviation[1] + s.mean((2, 3), True))
    for index in decoder:
        x = conv(F.interpolate(x, scale_factor=2) if index in (5, 18, 25) else x, "decoder.pth", index)
        x = x.relu() if index != 28 else x
    expected = x[..., :28, :28].clamp(0, 1)
    assert expected.std() > 0.05
    torch.testing.assert_close(exp_texture.adain(tmp_path)(content, style, 0.7), expected, atol=1e-4, rtol=0)
    (tmp_path / "decoder.pth").write_text("<html>")
    with pytest.raises(UserError, match=r"decoder\.pth does not hold"):
        exp_texture.adain(tmp_path)


def test_the_fourier_stylizer_mixes_amplitudes_and_keeps_phase():
    content, style = 0.45 + 0.1 * torch.rand(2, 1, 3, 9, 9, generator=torch.Generator().manual_seed(0))
    c, s = np.fft.fft2(content), np.fft.fft2(style)
    expected = np.fft.ifft2((0.8 * abs(c) + 0.2 * abs(s)) * np.exp(1j * np.angle(c))).real
    np.testing.assert_allclose(exp_texture.fourier(content, style, 0.2), expected, atol=1e-5)


def test_an_already_stylised_folder_is_scored_under_its_name(experiment, tmp_path):
    data = load("digits", Path())
    for index, (image, label) in enumerate(zip(data.test.pixels(8), data.test.labels)):
        (tmp_path / "0.5" / data.classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / "0.5" / data.classes[label] / f"{index}.png")
    metrics = experiment(f"texture {QUICK} --stylized", tmp_path / "0.5").record["metrics"]
    assert metrics["stylized"] == {"0.5": pytest.approx(metrics["accuracy"])}
