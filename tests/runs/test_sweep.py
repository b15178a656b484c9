"""Running a list of commands."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from common.commands.sweep import main
from common.runs import sweep
from common.system.errors import UserError

ROOT = Path(__file__).parents[2]
PYTHON = shlex.quote(sys.executable)


def start(tmp_path, lines, *flags):
    (tmp_path / "list").write_text("\n".join(lines))
    command = [sys.executable, "-m", "common", "sweep", tmp_path / "list", "--logs", tmp_path / "logs", *flags]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)


def test_a_list_as_an_editor_saves_it(tmp_path):
    (tmp_path / "list").write_bytes("\ufeffa 'b c' é#1\r\n\r\n  # a note\r\nd\r\nd\r\n".encode())
    assert sweep.read_commands(str(tmp_path / "list")) == [["a", "b c", "é#1"], ["d"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb 'c\n", "list, line 2: no closing"),
        (b"\n# a\n", "no commands"),
        ("touch a\r\n".encode("utf-16"), "list is not UTF-8"),
        ("touch é\r\n".encode("cp1252"), "list is not UTF-8"),
        (b"a 'b\\c' d\\ e\ra --data my\\photos", "line 2: a backslash"),
    ],
)
def test_a_bad_list_is_named(tmp_path, content, message):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(UserError, match=message):
        main([str(tmp_path / "list")])


def test_slots_share_out_the_visible_gpus_and_the_cores(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.get_num_threads", lambda: 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    gpus = sweep.visible_gpus()
    assert sweep.make_slots(gpus, None) == [{"CUDA_VISIBLE_DEVICES": gpu, "OMP_NUM_THREADS": "4"} for gpu in "53"]
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in sweep.make_slots(gpus, 4)] == list("5353")
    assert sweep.make_slots([], None) == [{}]


def test_jobs_run_side_by_side_and_never_share_a_slot(tmp_path):
    """Each job holds its GPU's folder, which fails if another does, until it has seen the other GPU in use."""
    job = 'cd "$1"; mkdir "held$GPU" && touch "used$GPU" || exit 1; for i in $(seq 200); do sleep 0.05; '
    job += 'if [ -e used0 ] && [ -e used1 ]; then echo "job $0"; exec rmdir "held$GPU"; fi; done; exit 1'
    commands = [["sh", "-c", job, str(number), str(tmp_path)] for number in range(5)]
    failing = [["sh", "-c", "exit 3"], ["no-such-program"], ["sh", "-c", "kill -KILL $$"]]
    failed = sweep.run_all(failing + commands, [{"GPU": "0"}, {"GPU": "1"}], tmp_path)
    assert sorted(failed) == sorted(failing)
    assert {f"job {number}\n" for number in range(5)} <= {log.read_text() for log in tmp_path.glob("*.log")}


def test_a_stopped_sweep_resumes_to_the_same_model(tmp_path, experiment):
    flags, out = (
        "--epochs 8 --limit 64 --image-size 8 --device cpu --precision float32",
        shlex.quote(str(tmp_path / "cut")),
    )
    lines = [f"{PYTHON} exp_iid.py {flags} {more} --out {out}" for more in ("--epochs 1", "")] + [f"touch {out}/last"]
    with start(tmp_path, lines, "--jobs", "1") as first:
        for wanted in "[2/3]", "epoch 1/":
            assert any(line.startswith(wanted) for line in first.stderr)
        first.send_signal(signal.SIGTERM)
        assert "[3/3]" not in first.stderr.read()
    assert first.returncode == 128 + signal.SIGTERM
    (finished,), (checkpoint,) = (list(tmp_path.glob(f"cut/iid/*/{name}")) for name in ("result.json", "checkpoint.pt"))
    stamp = os.stat(finished).st_mtime_ns

    with start(tmp_path, lines, "--jobs", "1") as second:
        said = second.stderr.read()
    assert second.returncode == 0 and "epoch 1/" not in said and os.stat(finished).st_mtime_ns == stamp
    assert (tmp_path / "cut/last").exists()
    whole = experiment(f"iid {flags}")
    assert json.loads(checkpoint.with_name("result.json").read_text())["metrics"] == whole.record["metrics"]
    assert checkpoint.with_name("model.safetensors").read_bytes() == (whole.folder / "model.safetensors").read_bytes()
