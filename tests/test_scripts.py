"""The shell scripts: what they list, that their runs fill their tables, and the Slurm array."""

import csv
import importlib
import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from standins import write_celeba, write_cifar10, write_standins

from common import data
from common.commands import report
from common.data.leaks import Learned
from common.report.figures import FIGURES
from common.report.groups import read_groups
from common.report.paper import TABLES, matches
from common.runs import tested
from common.runs.keys import experiment_of
from common.system.files import digest, write_json
from common.train import start

ROOT = Path(__file__).parents[1]
SCRIPTS = ROOT / "scripts"
ARRAY_TASK = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1", "SLURM_JOB_ID": "7"}


def script(name, *flags, cwd=None, stdin=None, **environment):
    command, options = [SCRIPTS / f"{name}.sh", *flags], {"capture_output": True, "text": True}
    return subprocess.run(
        command, cwd=cwd, input=stdin, env=os.environ | {"PYTHON": sys.executable} | environment, **options
    )


def listed(name, *flags, **environment):
    done = script(name, "--list", *flags, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@cache
def one_seed_of(name):
    return listed(name, "--data", "d", "--out", "o", SEEDS="0")


def program(path, body):
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_a_list_has_three_seeds_then_the_users_flags_intact(tmp_path):
    flags = ["--data", 'it\'s a "$HOME" `é` * \\ #', "--out", ""]
    python = program(tmp_path.parent / "my python", f'exec {shlex.quote(sys.executable)} "$@"')
    lines = listed("table2", *flags, cwd=tmp_path, PYTHON=python, SEEDS="")
    start = [python, str(ROOT / "exp_shortcut.py"), "--dataset", "cifar10", "--method", "baseline", "--seed"]
    assert [shlex.split(line) for line in lines[:3]] == [[*start, seed, *flags] for seed in "012"]
    by_shell = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {lines[0]}"], text=True)
    assert by_shell.splitlines() == [*start, "0", *flags]
    assert len(lines) == 18 and not list(tmp_path.iterdir())


def test_all_lists_every_command_once():
    names = [path.stem for pattern in ("*table*.sh", "*figure*.sh") for path in SCRIPTS.glob(pattern)]
    assert sorted(one_seed_of("all")) == sorted({line for name in names for line in one_seed_of(name)})


def test_each_scripts_runs_are_those_that_its_table_asks_for(tmp_path, monkeypatch, capsys):
    """Every listed command is parsed and resolved by its real experiment. Only the work is left out."""
    root, load, made = write_standins(tmp_path / "data"), cache(data.load), []

    def open_run(args, script, key, *rest):
        dataset = load(args.dataset, root, False)
        metrics = {"accuracy": 50.0, "groups": dict.fromkeys(dataset.groups, 50.0)}
        metrics["targets"] = {name: 50.0 for name in dataset.domains if name != key.config.get("source")}
        metrics["ood"] = {name: {"accuracy": 50.0} for name in key.config.get("ood", ())}
        record = {"format": 2, "experiment": experiment_of(script), "config": key.config | {"full_dataset": True}}
        made.append(record | {"changed": key.changed, "inputs": {}, "metrics": metrics, "env": {}})
        return nullcontext(SimpleNamespace(record=made[-1], folder=tmp_path, is_finished=True, env={}))

    def load_tested(folder, args, dataset, **options):
        return tested.Tested(folder, made[-1], None, Learned(dataset.train.hashes[:0], []), dataset.test)

    (tmp_path / "model.json").touch()
    monkeypatch.setattr(data, "load", load)
    monkeypatch.setattr(start, "open_run", open_run)
    monkeypatch.setattr(tested, "open_run", open_run)
    monkeypatch.setattr(tested, "weights_hash", str)

    @cache
    def records_of(line):
        made.clear()
        _, path, *flags = shlex.split(line)
        module = importlib.import_module(Path(path).stem)
        monkeypatch.setattr(module, "weights_hash", str, raising=False)
        monkeypatch.setattr(module, "load_tested", load_tested, raising=False)
        if "texture" in path:
            flags += ["--stylizer", "fourier"]
        module.main([*flags, "--data", str(root)])
        return list(made)

    for name in [*TABLES, *FIGURES]:
        lines = one_seed_of(name)
        for record in (record for line in lines for record in records_of(line)):
            write_json(tmp_path / name / digest(record) / "result.json", record)
        capsys.readouterr()
        if name in FIGURES:
            assert len(matches(read_groups(tmp_path / name), FIGURES[name][1])) == len(lines), name
            continue
        report.main([name, "--out", str(tmp_path / name), "--format", "csv"])
        cells = csv.DictReader(io.StringIO(capsys.readouterr().out))
        assert {(cell["n"], cell["comparable"], cell["remark"]) for cell in cells} == {("1", "True", "")}, name


def test_a_script_carries_on_past_failures_and_ends_in_its_table(tmp_path):
    (tmp_path / "data").mkdir()
    write_celeba(tmp_path / "data")
    (write_cifar10(tmp_path / "data") / "data_batch_1").write_bytes(b"cut short")
    flags = ["--preset", "small", "--epochs", "1", "--image-size", "8", "--method", "baseline", "--out=my runs"]
    done = script("table2", *flags, cwd=tmp_path, PYTHON=sys.executable, SEEDS="0", LANGGUIDE_CACHE=str(tmp_path))
    (result,) = tmp_path.glob("my runs/shortcut/*/result.json")
    accuracy = json.loads(result.read_text())["metrics"]["accuracy"]
    assert done.returncode == 1 and "3 of 6 commands failed" in done.stderr and "already finished" in done.stderr
    assert done.stdout.startswith("Table 2")
    assert re.search(rf"ours +missing +(† )?{accuracy:.2f} \(1\)", done.stdout)


def test_slurm_gets_a_task_for_each_command(tmp_path):
    program(tmp_path / "sbatch", 'printf "%s\\n" "$@"')
    path = f"{tmp_path}:{os.environ['PATH']}"
    done = script("slurm", "--time=5", cwd=tmp_path, stdin="echo one\n\n# none\r\nprintf %s 'a  b'", PATH=path)
    *options, _, task, copy = done.stdout.splitlines()
    assert {"--array=1-2", "--time=5"} <= set(options)
    assert script("slurm", task, copy, SLURM_ARRAY_TASK_ID="2").stdout.splitlines()[-1] == "a  b"
    assert "no commands" in script("slurm", cwd=tmp_path, stdin="\n", PATH=path).stderr


@pytest.mark.parametrize("number, then", [(signal.SIGUSR1, "requeue 7_1\n"), (signal.SIGTERM, "")])
def test_a_slurm_task_passes_a_signal_on_and_waits_for_the_checkpoint(tmp_path, number, then):
    program(tmp_path / "scontrol", 'echo "$@"')
    job = f"trap 'sleep 0.2; echo saved; exit {128 + number}' {number}; sleep 0.2; echo ready"
    (tmp_path / "list").write_text(
        shlex.quote(program(tmp_path / "job", f"{job}; for i in {{1..99}}; do sleep 0.1; done"))
    )
    slurm = ARRAY_TASK | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [SCRIPTS / "slurm.sh", "--task", tmp_path / "list"]
    with subprocess.Popen(command, env=os.environ | slurm, stdout=subprocess.PIPE, text=True) as task:
        assert "ready\n" in iter(task.stdout.readline, "")
        task.send_signal(number)
        assert task.stdout.read() == "saved\n" + then
    assert task.returncode == 128 + number


# Its images stream through DataLoader workers, which torchrun signals too. The first time, it holds its third step
# until the warning has arrived.
RANK = """
import os, signal, socket
from pathlib import Path
import common.train.batches, exp_iid
from torch.optim.optimizer import register_optimizer_step_post_hook

def after_step(*_):
    steps.append(1)
    if len(steps) == 3 and not Path("requeued").exists():
        wakeup, alarm = socket.socketpair()
        alarm.setblocking(False)
        wakeup.settimeout(60)
        signal.set_wakeup_fd(alarm.fileno())
        os.write(1, b"ready\\n")
        while wakeup.recv(1)[0] != signal.SIGUSR1:
            pass
        signal.set_wakeup_fd(-1)

steps, common.train.batches.HOST_BYTES = [], 0
register_optimizer_step_post_hook(after_step)
exp_iid.main()
os.write(1, b"took %d steps\\n" % len(steps))
"""


def test_torchrun_saves_on_the_warning_is_requeued_and_resumes(tmp_path):
    program(tmp_path / "scontrol", 'echo "$@" > requeued')
    (tmp_path / "rank.py").write_text(RANK)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "rank.py"]
    (tmp_path / "list").write_text(shlex.join(launch) + " --device cpu --epochs 1 --limit 80 --batch-size 10")
    environment = ARRAY_TASK | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    command = [SCRIPTS / "slurm.sh", "--task", "list"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | environment, stdout=subprocess.PIPE) as task:
        assert all(b"ready\n" in iter(task.stdout.readline, b"") for rank in range(2))
        task.send_signal(signal.SIGUSR1)
        task.wait()
    (checkpoint,) = tmp_path.glob("runs/iid/*/checkpoint.pt")
    assert (tmp_path / "requeued").read_text() == "requeue 7_1\n"

    again = script("slurm", "--task", "list", cwd=tmp_path, **environment)
    assert again.returncode == 0 and again.stdout.count("took 5 steps") == 2, again.stderr
    assert json.loads(checkpoint.with_name("result.json").read_text())["env"]["processes"] == 2
