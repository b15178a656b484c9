"""Preparing for a node with no network."""

import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from standins import write_celeba, write_pacs
from tiny_lms import write_lm

from common.commands import prepare

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "line, found",
    [
        ("python '/a b/exp_cl.py' --dataset iid", ["cl", "--dataset", "iid"]),
        ("torchrun --nproc-per-node 2 exp_iid.py", ["iid"]),
        ("langguide da --seed 1", ["da", "--seed", "1"]),
        ("python -m common pgd", ["pgd"]),
        ("python -m common cka --out iid", None),
    ],
)
def test_the_experiment_in_a_command(line, found):
    assert prepare.experiment_in(shlex.split(line)) == found


def test_prepared_runs_add_nothing_to_the_cache(tmp_path, monkeypatch, experiment):
    cache, lm = tmp_path / "cache", shlex.quote(write_lm("bert", tmp_path / "lm"))
    monkeypatch.setenv("LANGGUIDE_CACHE", str(cache))
    write_celeba(tmp_path / "data"), write_pacs(tmp_path / "data")
    tiny = f"--preset small --epochs 1 --image-size 8 --loss-backend torch --lm {lm} --limit 20"
    taught = "--no-pretrained --backbone resnet18-quarter --teacher resnet18-quarter"
    commands = [
        f"shortcut --dataset celeba --method imlg {tiny}",
        f"pgd --method imlg --lm-rand --transfer --eps 1 --steps 1 {tiny}",
        f"da --dataset pacs {taught} --steps 1 {tiny}",
    ]
    places = shlex.join(["--data", str(tmp_path / "data"), "--out", str(tmp_path / "runs"), "--precision=float32"])
    lines = "".join(f"langguide {command} {places}\n" for command in ["iid --dataset nowhere", *commands])
    command = [sys.executable, "-m", "common", "prepare"]
    done = subprocess.run(command, cwd=ROOT, input=lines, capture_output=True, text=True)
    assert done.returncode == 1 and "1 of 4 commands failed" in done.stderr and "'nowhere'" in done.stderr
    assert not (tmp_path / "runs").exists()

    prepared = set(cache.rglob("*"))
    assert {"pixels", "text"} <= {path.name for path in prepared}
    for command in commands:
        experiment(command)
    assert set(cache.rglob("*")) == prepared


@pytest.mark.parametrize(
    ("flags", "started"),
    [
        ("--cuda-arch 80 90", []),
        ("--cuda-arch 80 --cuda-arch 90 iid --seed 1", [("iid", ["--seed", "1", "--prepare"])]),
    ],
)
def test_architectures_are_built_with_or_without_commands(monkeypatch, flags, started):
    built, ran = [], []
    monkeypatch.setattr(prepare.build, "cuda_library", built.extend)
    monkeypatch.setattr(
        prepare, "start_process", lambda work: ran.append(work.args) or SimpleNamespace(join=int, exitcode=0)
    )
    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=SimpleNamespace(isatty=lambda: True)))
    prepare.main(flags.split())
    assert built == [80, 90] and ran == started
