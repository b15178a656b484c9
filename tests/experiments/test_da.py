import math
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest
import standins
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import exp_da
from common.data import load
from common.losses import IGNORE
from common.methods import Outputs
from common.system.errors import UserError

QUICK = "--image-size 8 --limit 200"


def problem(flags, data):
    args = exp_da.settings_for(exp_da.parse([*flags, "--limit", "0"]), data, source=None)
    return exp_da.semi_supervised_problem(args, data)


def test_a_ratio_rounds_up_in_each_class_and_the_seed_picks_the_images():
    data = load("digits", Path())
    first, second = (problem(["--label-ratio", "0.15", "--seed", seed], data) for seed in "01")
    assert first.labelled.labels.bincount().tolist() == [
        math.ceil(0.15 * n) for n in data.train.labels.bincount().tolist()
    ]
    assert sorted(first.labelled.names + first.unlabelled.names) == sorted(data.train.names)
    assert first.labelled.names != second.labelled.names


@pytest.mark.parametrize("flags", ["--labelled-list {list} --pseudo-ce", "--source plain --target noisy"])
def test_hidden_labels_never_reach_training(experiment, monkeypatch, tmp_path, flags):
    data = load("digits", Path())
    (tmp_path / "list.txt").write_text("\n".join(data.train.names[:40]))
    command = f"da --method borlan --steps 10 {QUICK} " + flags.format(list=tmp_path / "list.txt")
    honest, without = experiment(command), experiment(f"{command} --lambda-u 0")

    def scrambled(images):
        return replace(images, labels=torch.cat([images.labels[:40], images.labels[40:].roll(7)]))

    noisy = replace(data.domains["noisy"], train=scrambled(data.domains["noisy"].train))
    lying = replace(data, train=scrambled(data.train), domains=data.domains | {"noisy": noisy})
    monkeypatch.setattr(exp_da, "dataset_from", lambda *args: lying)
    weights = [
        load_file(run.folder / "model.safetensors") for run in (honest, experiment(command, out="lying"), without)
    ]
    torch.testing.assert_close(weights[0], weights[1], rtol=0, atol=0)
    assert not torch.equal(weights[0]["head.weight"], weights[2]["head.weight"])


def test_pseudo_labels_are_renewed_each_pass(experiment, monkeypatch):
    passes, outputs_of = [], exp_da.outputs_of
    monkeypatch.setattr(exp_da, "outputs_of", lambda *args: passes.append(outputs_of(*args)) or passes[-1])
    run = experiment(f"da --method borlan --label-ratio 0.1 --epochs 8 {QUICK}")
    assert len(passes) == 8 and not torch.equal(passes[0].argmax(1), passes[-1].argmax(1))
    assert run.record["metrics"]["best_test_accuracy"] >= run.record["metrics"]["accuracy"] > 30


def test_only_confident_guesses_are_trained_on(experiment, monkeypatch):
    def head(first_logit, flags=""):
        def guesses(model, feed):
            return first_logit * torch.eye(10)[0].expand(len(feed), 10)

        monkeypatch.setattr(exp_da, "outputs_of", guesses)
        run = experiment(f"da --pseudo-ce --label-ratio 0.1 --steps 2 {QUICK} {flags}", out=str(first_logit))
        return load_file(run.folder / "model.safetensors")["head.weight"]

    # Against nine zeros, a logit of 5.1 has probability 0.948, and one of 5.2 has 0.953.
    unsure, sure = head(5.1), head(5.2)
    assert torch.equal(unsure, head(-1.0)) and torch.equal(sure, head(5.1, "--pseudo-threshold 0"))
    assert not torch.equal(unsure, sure)


def test_lists_name_images_under_any_root_and_in_any_normal_form(tmp_path):
    standins.write_class_folders(tmp_path / "pets", ["big cat", "e\u0301lan"])
    data = load(str(tmp_path / "pets"), Path())
    first, last = data.train.names[0], data.train.names[-1]
    windows = last.replace("/", "\\").replace("e\u0301", "\xe9")
    (tmp_path / "list.txt").write_text(f"\ufeff/old/root/{first} 0\r\n\r\nC:\\x\\{windows}\r\n", encoding="utf-8")
    assert problem(["--labelled-list", str(tmp_path / "list.txt")], data).labelled.names == [first, last]
    (tmp_path / "list.txt").write_text(f"{first}\nbird/gone.jpg 3\n")
    with pytest.raises(UserError, match=r"1 lines name no single training image.*bird/gone\.jpg"):
        problem(["--labelled-list", str(tmp_path / "list.txt")], data)


def test_each_source_in_turn_prints_the_matrix(experiment, capsys):
    metrics = experiment(f"da --source all --steps 2 {QUICK}").record["metrics"]
    assert list(metrics["targets"]) == ["plain", "coloured", "rotated"]
    assert metrics["accuracy"] == pytest.approx(sum(metrics["targets"].values()) / 3)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-6:-2]]
    assert [row[1:].index("-") for row in rows] == [0, 1, 2, 3]


def test_the_scored_domains_change_the_score_and_not_the_model(experiment):
    every = experiment(f"da --steps 2 {QUICK}").record["metrics"]["targets"]
    some = experiment(f"da --steps 2 {QUICK} --scored Noisy plain coloured").record["metrics"]
    assert some["targets"] == {"coloured": every["coloured"], "noisy": every["noisy"]}
    assert some["accuracy"] == pytest.approx((every["coloured"] + every["noisy"]) / 2)
    with pytest.raises(UserError, match="only plain, which is the source"):
        experiment(f"da --steps 2 {QUICK} --scored plain")


def test_a_teacher_is_trained_once_and_changes_the_student(experiment, capsys):
    plain = experiment(f"da --steps 5 {QUICK}")
    student = experiment(f"da --steps 5 {QUICK} --teacher resnet18-quarter")
    assert f"already finished: {plain.folder}" in capsys.readouterr().err
    heads = [load_file(run.folder / "model.safetensors")["head.weight"] for run in (plain, student)]
    assert not torch.equal(*heads)


def test_distillation_is_the_scaled_divergence_from_the_teacher():
    student, teacher = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(0))
    p, q = (torch.distributions.Categorical(logits=logits / 4) for logits in (teacher, student))
    torch.testing.assert_close(
        exp_da.distillation(student, teacher, 4), 16 * torch.distributions.kl_divergence(p, q).mean()
    )


def test_an_unknown_source_lists_the_domains(experiment):
    with pytest.raises(UserError, match="plain, coloured, rotated, noisy"):
        experiment("da --source sketch")


def test_a_steps_loss_is_algorithm_1(make_learner):
    learner, _ = make_learner("--method borlan --lambda-x 0.5 --lambda-s 0.3")
    args = Namespace(views=2, lambda_u=0.7, pseudo_ce=True, pseudo_threshold=0.9, lambda_kd=0.2, temperature=3)
    torch.manual_seed(0)
    logits, embeddings, taught = torch.randn(16, 10), torch.randn(16, 384), torch.randn(8, 10)
    labels, guess = torch.randint(10, (2, 4))
    guesses = torch.stack([guess, guess.masked_fill(torch.arange(4) > 0, IGNORE)], 1)  # only the first is sure
    outputs, gaussian = Outputs(logits, embeddings, embeddings), learner.method.gaussian
    teacher = torch.nn.Identity()
    teacher.image_size = taught.shape[-1]
    loss = exp_da.step_loss(outputs, taught, labels, guesses, args=args, learner=learner, teacher=teacher)

    expected = 0
    for view in slice(0, 4), slice(4, 8):
        expected += 0.5 * F.cross_entropy(logits[view], labels) + 0.3 * gaussian(embeddings[view], labels)
        expected += 0.2 * exp_da.distillation(logits[view], taught[view], 3)
        expected += 0.7 * gaussian(embeddings[8:][view], guess)
        expected += 0.7 * F.cross_entropy(logits[8:][view][:1], guess[:1]) / 4
    torch.testing.assert_close(loss, expected)


def test_the_accuracy_is_the_last_models_and_the_best_is_named_apart(experiment, monkeypatch):
    scores = iter([70.0, 40.0])
    monkeypatch.setattr(exp_da, "accuracy", lambda *args: next(scores))
    metrics = experiment(f"da --method borlan --label-ratio 0.1 --epochs 2 {QUICK}").record["metrics"]
    assert (metrics["accuracy"], metrics["best_test_accuracy"]) == (40, 70)
