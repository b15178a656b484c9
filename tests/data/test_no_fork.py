"""Where workers cannot be forked, as on macOS and Windows, a script needs no `if __name__ == "__main__"`."""

import pytest
import standins
import torch

from common.data import load
from common.system.errors import UserError
from common.train.batches import streamed


def test_images_are_checked_and_streamed_with_no_other_process(tmp_path, monkeypatch):
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cache"))
    for module in "common.data.decode", "common.train.batches":
        monkeypatch.setattr(f"{module}.CAN_FORK", False)
    monkeypatch.setattr("multiprocessing.process.BaseProcess.start", lambda process: pytest.fail("a process starts"))
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    folder = standins.write_class_folders(tmp_path / "photos", ["cat", "dog"], count=40)
    images = load(str(folder), tmp_path).train
    order = torch.arange(len(images)).flip(0).split(3)
    batches = list(streamed(images, 8, order, torch.device("cpu")))
    assert torch.equal(torch.cat(batches).flip(0), images.read(range(len(images)), 8))

    (folder / images.names[5]).write_text("no image")
    with pytest.raises(UserError, match=images.names[5]):
        list(streamed(images, 8, order, torch.device("cpu")))
