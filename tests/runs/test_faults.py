"""What goes wrong on a shared cluster: changed inputs, signals, damaged caches, slips of the finger, odd names."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import standins
import torch
from tiny_lms import write_lm

from common import load_model
from common.data import load
from common.records import read_record
from common.system.errors import UserError, run_command
from common.system.files import cached
from common.text import describe
from common.train import batches, trainer

TINY = "--limit 32 --image-size 8 --batch-size 8 --epochs 1 --loss-backend torch"


def before(monkeypatch, owner, name, action):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: (action(*args), real(*args, **options))[1])


def preempt(*_):
    os.kill(os.getpid(), signal.SIGTERM)


def grouped(folder, *groups):
    if not (folder / "photos").exists():
        standins.write_class_folders(folder / "photos", ["cat", "dog"])
    paths = sorted(folder.glob("photos/*/*"))
    rows = [f"{path.relative_to(folder)},{path.parent.name},{groups[i % 2]}\n" for i, path in enumerate(paths)]
    (folder / "list.csv").write_text("path,label,group\n" + "".join(rows))
    return f"shortcut --preset small {TINY} --dataset {folder / 'list.csv'}"


@pytest.mark.parametrize(("method", "flag"), [("imlg", "--lm"), ("borlan", "--concept-lm")])
def test_a_local_models_new_weights_stop_reuse_and_resuming_but_a_copy_does_not(
    experiment, tmp_path, monkeypatch, method, flag
):
    command = f"iid {TINY} --method {method} {flag} {write_lm('bert', tmp_path / 'lm')}"
    first = experiment(command)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        before(patch, trainer, "set_rate", preempt)
        experiment(command, out="stopped")
    write_lm("bert", tmp_path / "lm")
    assert experiment(command).record == first.record
    write_lm("bert", tmp_path / "lm", seed=1)
    for out in ("runs", "stopped"):
        with pytest.raises(UserError, match=f"the {flag} folder changed.*--overwrite"):
            experiment(command, out=out)
    assert experiment(f"{command} --overwrite").folder == first.folder


def test_renamed_groups_stop_reuse_unless_the_record_predates_the_check(experiment, tmp_path):
    run = experiment(grouped(tmp_path, "day", "night"))
    with pytest.raises(UserError, match="groups or domains changed"):
        experiment(grouped(tmp_path, "indoors", "outdoors"))
    del run.record["inputs"]["names_hash"]
    (run.folder / "result.json").write_text(json.dumps(run.record))
    assert experiment(grouped(tmp_path, "day", "night")).record == run.record


def test_workers_outlive_a_signal_that_is_not_their_parents_and_need_no_shared_memory():
    images, order = load("digits", Path()).train, torch.arange(400).split(4)
    stream = batches.streamed(images, 12, order, torch.device("cpu"))
    found = [next(stream) for _ in range(20)]
    workers = " ".join(str(worker.pid) for worker in torch.multiprocessing.active_children())
    assert os.system(f"kill -TERM {workers} && kill -USR1 {workers}") == 0
    time.sleep(0.1)
    found += stream
    assert torch.equal(torch.cat(found), images.read(range(400), 12)) and not found[0].is_shared()


def test_a_signal_after_the_last_step_stops_the_run_and_keeps_its_training(experiment, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        before(patch, trainer.Progress, "end_epoch", preempt)
        experiment(f"iid {TINY}")
    monkeypatch.setattr(trainer, "set_rate", None)
    assert experiment(f"iid {TINY}").record["metrics"] and "after step 4" in capsys.readouterr().err


@pytest.mark.parametrize(("stopped", "resumes"), [("--overwrite", True), ("", False)])
def test_overwrite_carries_on_from_its_own_attempt_alone(experiment, monkeypatch, capsys, stopped, resumes):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        before(patch, trainer, "set_rate", preempt)
        experiment(f"iid {TINY} {stopped}")
    experiment(f"iid {TINY} --overwrite")
    assert ("resuming" in capsys.readouterr().err) == resumes


def test_a_kill_at_any_move_of_an_overwrite_never_mixes_two_runs(experiment, monkeypatch, tmp_path):
    def stamp(folder):
        names = ("result.json", "model.safetensors", "model.json", "log.jsonl")
        return tuple((folder / name).exists() and (folder / name).read_bytes() for name in names)

    def copy(*_):
        kills.append(shutil.copytree(tmp_path / "runs", tmp_path / f"kill{len(kills)}", copy_function=shutil.copyfile))

    folder, kills = experiment(f"iid {TINY}").folder, []
    old = stamp(folder)
    with monkeypatch.context() as patch:
        before(patch, Path, "replace", copy)
        new = stamp(experiment(f"iid {TINY} --overwrite --precision bfloat16").folder)
    left = [stamp(kill / "iid" / folder.name) for kill in kills]
    assert old[1] != new[1] and old in left and all(files in (old, new) or not files[0] for files in left)
    unfinished = [kill for kill, files in zip(kills, left) if not files[0]]
    assert len(unfinished) == 6  # one before each file's move
    for kill in unfinished:
        assert stamp(experiment(f"iid {TINY}", out=kill.name).folder) == new


@pytest.mark.parametrize("damage", [b"", b"0123", b"0123\0\0\0\0", b"01234567!"])
def test_a_damaged_cache_entry_is_made_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path))
    cached("a/entry", lambda path: path.write_bytes(b"01234567")).write_bytes(damage)
    assert cached("a/entry", lambda path: path.write_bytes(b"made again")).read_bytes() == b"made again"
    assert cached("a/entry", None).read_bytes() == b"made again"


def test_every_file_follows_the_umask_and_survives_damage(experiment, tmp_path, monkeypatch):
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cache"))
    command = f"{grouped(tmp_path, 'a', 'b')} --method imlg --lm {write_lm('bert', tmp_path / 'lm')}"
    umask = os.umask(0o007)
    try:
        first = experiment(command)
    finally:
        os.umask(umask)
    files = [path for folder in ("cache", "runs") for path in (tmp_path / folder).rglob("*") if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o660}
    for path in files:
        if "cache" in path.parts and path.suffix != ".sum":
            path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    again = experiment(command, out="again")
    assert (again.folder / "model.safetensors").read_bytes() == (first.folder / "model.safetensors").read_bytes()


def test_a_users_archive_that_is_cut_short_is_named_and_kept(tmp_path):
    archive = Path(shutil.make_archive(tmp_path / "data/cifar-10-python", "gztar", standins.write_cifar10(tmp_path)))
    archive.write_bytes(archive.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"cifar-10-python\.tar\.gz is cut short.*replace it"):
        load("cifar10", tmp_path / "data")
    assert list(archive.parent.iterdir()) == [archive]


@pytest.mark.parametrize(
    "command",
    [
        "iid --image-size 2049",
        "cl --buffer 1000001",
        "iid --epochs 100001",
        "iid --batch-size 65537",
        f"da --seed {2**70}",
    ],
)
def test_a_flag_past_its_limit_is_refused_at_once(experiment, capsys, command):
    with pytest.raises(SystemExit):
        experiment(command)
    assert command.split()[1] in capsys.readouterr().err.splitlines()[-1]


def test_a_buffer_too_large_for_its_images_is_refused(experiment):
    with pytest.raises(UserError, match=r"--buffer 100000 at 224 px.*8 GiB"):
        experiment("cl --buffer 100000 --image-size 224")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_size": 16000, "stored_size": 16000}, "up to 2048"),
        ({"stored_size": 10**6}, "up to 2048"),
        ({"backbone": "vit_gigantic_patch14_224", "image_size": 224, "stored_size": 224}, "larger model"),
        ({"imlg": "no-block", "block_width": 10**7}, "larger model"),
        ({"classes": ["x" * 1000] * 20000}, "16 MiB"),
    ],
)
def test_a_model_json_cannot_ask_for_more_than_its_weights(experiment, changes, message):
    path = experiment(f"iid {TINY}").folder / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        load_model(path.parent)


@pytest.mark.parametrize("depth", [33, 900, 100_000])
def test_a_record_nested_too_deep_is_refused(tmp_path, depth):
    (tmp_path / "result.json").write_text("[" * depth + "]" * depth)
    with pytest.raises(UserError, match="nested more than 32 deep"):
        read_record(tmp_path / "result.json")


def test_names_cannot_steer_a_terminal(experiment, tmp_path, capsys):
    experiment(grouped(tmp_path, "día", "night\x1b[2J\x9b1m\u202e"))
    with pytest.raises(SystemExit, match=r"a\\x1b\]0;b\\x07"):
        run_command(lambda: load_model(tmp_path / "a\x1b]0;b\x07"))
    shown = "".join(capsys.readouterr())
    assert "día" in shown and r"night\x1b[2J\x9b1m\u202e" in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.json", json.dumps({"cat": "x" * 10_001}), "10,000 characters"), ("a.csv", "", "256 MiB")],
    ids=["sentence", "file"],
)
def test_descriptions_have_limits(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    os.truncate(tmp_path / name, len(content) or 1 << 30)
    with pytest.raises(UserError, match=message):
        describe("pets", ["cat"], None, str(tmp_path / name))
