"""A disk that fills up: the error names the file and the cause, and nothing is left behind."""

import resource
import signal
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from common.report.formats import write_table
from common.report.plots import sheet
from common.system.errors import UserError
from common.system.files import atomic, cached, save_array, save_tensors, write_json

WRITERS = {
    "a.npy": lambda path: save_array(path, np.zeros(200)),  # smaller than one buffer, so that only the last flush fails
    "a.safetensors": lambda path: save_tensors(path, {"x": torch.zeros(500)}),
    "a.json": lambda path: write_json(path, list(range(500))),
    "a.csv": lambda path: write_table(path, ["x"], [["word"]] * 500),
    "a.png": lambda path: sheet(path, {"": torch.rand(1, 3, 32, 32)}, ["x"]),
}


@contextmanager
def little_room():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", WRITERS)
def test_a_failed_write_is_named_and_keeps_the_earlier_file(name, tmp_path):
    path = tmp_path / name
    WRITERS[name](path)
    before = path.read_bytes()
    with pytest.raises(UserError, match=f"{name}.*too large"), little_room(), atomic(path) as partial:
        WRITERS[name](partial)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_a_short_write_never_becomes_an_entry_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"a\.npy"), little_room():
        cached("a.npy", WRITERS["a.npy"])
    assert np.load(cached("a.npy", WRITERS["a.npy"])).shape == (200,)
