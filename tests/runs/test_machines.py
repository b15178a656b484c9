"""Machines unlike this one: a GPU that torch cannot see, too little memory, and Windows' code pages."""

import io
import sys

import pytest
import torch

from common.system import devices
from common.system.errors import UserError, note, run_command


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes one with a card and perhaps its driver, of which torch sees nothing."""

    def make(vendor="0x10de", driver=True, cuda="13.0", visible=None):
        card = tmp_path / "0000:01:00.0"
        card.mkdir()
        (card / "vendor").write_text(f"{vendor}\n")
        (card / "class").write_text("0x030200\n")
        monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path)
        monkeypatch.setattr(devices.shutil, "which", lambda name: name if driver else None)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        devices._note_unused_gpu.cache_clear()

    return make


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        ({"cuda": None}, "install a CUDA build"),
        ({"driver": False}, "install NVIDIA's driver"),
        ({}, "update the driver"),
    ],
)
def test_a_gpu_that_torch_cannot_see_is_named_once_with_the_remedy(machine, fault, remedy, capsys):
    machine(**fault)
    assert [devices.choose_device(name).type for name in (None, None, "cpu")] == ["cpu"] * 3
    assert capsys.readouterr().err.count(remedy) == 1
    with pytest.raises(UserError, match=remedy):
        devices.choose_device("cuda")


@pytest.mark.parametrize(
    ("state", "error"),
    [({"vendor": "0x8086", "driver": False}, "PyTorch sees"), ({"visible": ""}, "CUDA_VISIBLE_DEVICES hides it")],
)
def test_nothing_is_said_of_a_gpu_that_is_absent_or_hidden_on_purpose(machine, state, error, capsys):
    machine(**state)
    assert devices.choose_device(None).type == "cpu" and not capsys.readouterr().err
    with pytest.raises(UserError, match=error):
        devices.choose_device("cuda")


def test_only_a_command_changes_cudnns_flags(monkeypatch):
    for name, value in {"is_available": lambda: True, "device_count": lambda: 1, "set_device": lambda _: None}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    cudnn = torch.backends.cudnn
    with cudnn.flags(enabled=True, benchmark=False, allow_tf32=True):
        run_command(lambda: None)
        devices.choose_device("cuda")
        assert (cudnn.benchmark, cudnn.allow_tf32) == (False, True)
        run_command(lambda: devices.choose_device("cuda"))
        assert (cudnn.benchmark, cudnn.allow_tf32) == (False, False)


def fill_the_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 392.00 MiB.")


@pytest.mark.parametrize(
    ("main", "memory"),
    [(fill_the_gpu, "the GPU's memory"), (lambda: torch.empty(2**58), "memory"), (lambda: bytes(2**60), "memory")],
)
def test_running_out_of_memory_names_the_batch_size(main, memory):
    with pytest.raises(SystemExit, match=f"error: out of {memory}.*--batch-size"):
        run_command(main)


def test_other_faults_keep_their_traceback():
    with pytest.raises(RuntimeError, match="size"):
        run_command(lambda: torch.ones(2) + torch.ones(3))


def test_redirected_output_holds_any_name(monkeypatch):
    for name in "stdout", "stderr":
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "cp1252"))
    run_command(lambda: (print("kočka.jpg"), note("kočka.jpg")))
    assert [stream.buffer.getvalue().decode().strip() for stream in (sys.stdout, sys.stderr)] == ["kočka.jpg"] * 2
