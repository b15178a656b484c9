"""What every script and command says first, and what it says of a slip."""

import os
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from common.commands import EXPERIMENTS, TOOLS, compare
from common.system.errors import UserError

MODULES = [f"exp_{name}" for name in EXPERIMENTS] + [f"common.commands.{name.replace('-', '_')}" for name in TOOLS]


@pytest.mark.parametrize("module", MODULES)
def test_help_can_be_printed(module):
    """A stray % in a flag's help is an error only then."""
    with pytest.raises(SystemExit) as stopped:
        import_module(module).main(["--help"])
    assert stopped.value.code == 0


@pytest.mark.parametrize(
    ("slip", "nearest"),
    [
        ("--method ExLG", "exlg"),
        ("--dataset cifar-10", "cifar10"),
        ("--backbone resnet-18", "resnet18"),
        ("--epoch 3", "--epochs"),
    ],
)
def test_a_slip_suggests_the_nearest_name(slip, nearest, experiment, capsys):
    with pytest.raises((SystemExit, UserError)) as error:
        experiment(f"iid {slip}")
    assert f"Did you mean {nearest}?" in f"{error.value} {capsys.readouterr().err}"


def test_hours_of_short_runs_are_announced_before_the_first(monkeypatch, capsys):
    monkeypatch.setattr(compare, "run_to_end", lambda *_, **__: exit())
    with pytest.raises(SystemExit):
        compare.main(["digits", "--no-pretrained", "--methods", "exlg", "--seeds", "1000", "--device", "cpu"])
    assert "hours on this CPU" in capsys.readouterr().err


@pytest.mark.parametrize(("unbuffered", "said"), [("", ""), ("1", "error: [Errno 32] Broken pipe\n")])
def test_output_that_nobody_reads_ends_in_no_traceback(unbuffered, said):
    reader, writer = os.pipe()
    os.close(reader)
    command, env = [sys.executable, "-m", "common", "--help"], os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with open(writer, "wb") as closed:
        ended = subprocess.run(command, env=env, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert ended.stderr == said


def test_the_version_is_the_packages():
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-m", "common", "--version"], cwd=root, text=True)
    assert printed.split() == ["langguide", tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]]
