"""--precision, and how large the batches of evaluation are."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from common import scoring as evaluate
from common.model import Classifier
from common.system.devices import choose_precision

TINY = "--epochs 1 --limit 32 --image-size 8 --batch-size 16"


@pytest.mark.parametrize(
    ("device", "has", "expected"),
    [
        ("cpu", {"avx512_f": True, "avx512_bf16": False}, torch.float32),
        ("cpu", {"avx512_bf16": True}, torch.bfloat16),
        ("cpu", {"avx512_bf16": True, "cpu_name": "Intel Xeon"}, torch.float32),
        ("cpu", {"amx_bf16": True, "cpu_name": "Intel Xeon"}, torch.bfloat16),
        ("cuda", (7, 5), torch.float16),
        ("cuda", (8, 0), torch.bfloat16),
    ],
)
def test_auto_takes_16_bits_only_where_they_are_faster(monkeypatch, device, has, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: has)
    assert choose_precision("auto", torch.device(device)) == expected


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_only_training_takes_the_precision_which_is_recorded_and_outside_the_key(experiment, monkeypatch, name):
    seen, features = set(), Classifier.features

    def watched(model, images):
        result = features(model, images)
        seen.add((model.training, result.dtype))
        return result

    monkeypatch.setattr(Classifier, "features", watched)
    command = f"pgd --method exlg {TINY} --eps 1 --steps 1"
    run = experiment(f"{command} --precision {name}")
    assert seen == {(True, getattr(torch, name)), (False, torch.float32)}
    assert run.record["env"]["precision"] == name and experiment(command).record == run.record
    (weights,) = run.folder.parents[1].glob("iid/*/model.safetensors")
    assert {tensor.dtype for tensor in load_file(weights).values()} == {torch.float32, torch.int64}


def test_frozen_features_are_cached_by_precision_and_scored_in_float32(experiment, tmp_path, monkeypatch):
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cache"))
    for name in ("bfloat16", "float32"):
        experiment(f"iid --freeze {TINY} --image-size 32 --precision {name}", out=name)
    (rough,), exact = (
        list(map(np.load, tmp_path.glob(f"cache/features/*-{x}/*.npz"))) for x in ("bfloat16", "float32")
    )
    (same,) = (shard for shard in exact if np.array_equal(shard["hashes"], rough["hashes"]))
    error = np.linalg.norm(rough["features"] - same["features"]) / np.linalg.norm(same["features"])
    assert len(exact) == 2 and 0 < error < 0.1


def test_an_attack_batch_saves_about_what_its_budget_allows(make_learner, monkeypatch):
    monkeypatch.setattr(evaluate, "CPU_BYTES", 16 << 20)
    model, saved = make_learner("--image-size 32")[0].model.eval().requires_grad_(False), {}
    count = evaluate.batch_size(model, backward=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.update({x.data_ptr(): x.nbytes}) or x, lambda x: x):
        model(torch.rand(count, 3, 32, 32, requires_grad=True))
    assert 4 << 20 < sum(saved.values()) < 20 << 20
    larger = make_learner("--image-size 64")[0].model.eval()
    assert evaluate.batch_size(model) == 4 * evaluate.batch_size(larger) > 3 * count
