from argparse import Namespace

import pytest
import standins
import torch
import torch.nn.functional as F
from scipy.stats import chisquare

import exp_cl
from common.methods import Outputs
from common.system.errors import UserError
from common.train import Learner
from common.train.trainer import Trainer

QUICK = "--epochs 3 --image-size 8 --limit 600 --lr 0.05"


def test_the_reservoir_is_uniform_and_keeps_rows_together():
    generator, counts = torch.Generator().manual_seed(0), torch.zeros(40)
    for _ in range(1500):
        buffer = exp_cl.ReplayBuffer(5, torch.zeros(2), classes=1, generator=generator)
        for ids in torch.arange(40).split([3, 21, 16]):
            buffer.add(ids[:, None].expand(-1, 2), ids, ids[:, None])
        images, labels, logits = buffer.get(8, offered=40)
        assert len(labels.unique()) == 5 and labels.tolist() == images[:, 1].tolist() == logits[:, 0].tolist()
        counts[labels] += 1
    assert chisquare(counts).pvalue > 0.01


def test_metrics_of_a_matrix_worked_by_hand():
    metrics = exp_cl.summary(torch.tensor([[80.0, 99, 5], [90, 70, 5], [30, 50, 90]]))
    del metrics["matrix"]
    expected = {"accuracy": 170 / 3, "plasticity": 80, "stability": 40, "tradeoff": 160 / 3, "forgetting": 40}
    assert metrics == pytest.approx(expected)


def test_labels_stay_global_and_no_task_is_seen_early(experiment, monkeypatch):
    seen, loss = [], Learner.loss

    def watched(self, outputs, labels, aligned):
        seen.append((set(labels[:aligned].tolist()), set(labels[aligned:].tolist())))
        return loss(self, outputs, labels, aligned)

    monkeypatch.setattr(Learner, "loss", watched)
    experiment("cl --epochs 1 --image-size 8 --limit 300")
    tasks = [min(new) // 2 for new, _ in seen]
    assert tasks == sorted(tasks) and set(tasks) == set(range(5))
    for task, (new, replayed) in zip(tasks, seen):
        assert new <= {2 * task, 2 * task + 1} and max(replayed, default=0) <= 2 * task + 1
    assert not seen[0][1] and len(seen[-1][1]) > 6


@pytest.mark.parametrize(("strategy", "most_classes"), [("sgd", 2), ("er", 10), ("derpp", 10), ("joint", 10)])
def test_earlier_classes_are_trained_on_only_with_replay(experiment, monkeypatch, strategy, most_classes):
    """`joint` has them all from the start."""
    steps, step = [], Trainer.step

    def watched(trainer, images, new_images, labels, stored_logits):
        steps.append(labels.unique())
        step(trainer, images, new_images, labels, stored_logits)

    monkeypatch.setattr(Trainer, "step", watched)
    run = experiment(f"cl --strategy {strategy} --epochs 1 --image-size 8 --limit 200 --batch-size 40")
    assert max(map(len, steps)) == most_classes and (len(steps[0]) > 2) == (strategy == "joint")
    assert run.record["metrics"]["task_incremental"] > run.record["metrics"]["accuracy"]


def test_domains_run_in_turn(blank_figures, experiment, tmp_path):
    standins.write_dn4il(tmp_path / "data")
    record = experiment("cl --dataset dn4il --preset small --epochs 1 --image-size 8").record
    assert {path.stem for path in tmp_path.glob("runs/*/*/*.png")} == {"tasks", "tradeoff"}
    assert record["config"]["tasks"] == ["real", "clipart", "infograph", "painting", "sketch", "quickdraw"]
    assert torch.tensor(record["metrics"]["matrix"]).shape == (6, 6) and "task_incremental" not in record["metrics"]


def test_more_tasks_than_classes_are_refused(experiment):
    with pytest.raises(UserError, match="--tasks 11 is more than the 10 classes"):
        experiment("cl --tasks 11")


@pytest.mark.parametrize("align_replay", [False, True])
@pytest.mark.parametrize("strategy", ["er", "derpp"])
def test_a_steps_loss_is_its_formula(make_learner, strategy, align_replay):
    learner, _ = make_learner("--method exlg --lambda-align 7")
    args = Namespace(align_replay=align_replay, der_alpha=0.3, der_beta=0.8)
    torch.manual_seed(0)
    images, labels = torch.rand(4, 3, 8, 8), torch.randint(10, (7,))
    stored = torch.randn(3 if strategy == "derpp" else 0, 10)
    logits, features = torch.randn(7 + len(stored), 10), torch.rand(7 + len(stored), 128)
    buffer = exp_cl.ReplayBuffer(4, images[0], 10, torch.Generator())
    outputs = Outputs(logits, features, features)
    loss = exp_cl.replay_loss(outputs, images, labels, stored, args=args, learner=learner, buffer=buffer)

    aligned = 7 if align_replay else 4
    expected = 7 * learner.method.alignment(features[:aligned], labels[:aligned])
    if strategy == "er":
        expected += F.cross_entropy(logits, labels)
    else:
        expected += F.cross_entropy(logits[:4], labels[:4]) + 0.8 * F.cross_entropy(logits[4:7], labels[4:])
        expected += 0.3 * (logits[7:] - stored).square().mean()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close((buffer.images, buffer.labels, buffer.logits), (images, labels[:4], logits[:4]))
