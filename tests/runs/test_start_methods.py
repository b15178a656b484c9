"""Loader workers and sweeps, where Python's own choice is not to fork. From 3.14 its default is `forkserver`."""

import subprocess
import sys
from pathlib import Path

import standins

ROOT = Path(__file__).parents[2]
SCRIPT = """
import multiprocessing, pathlib, sys, traceback

if __name__ == "__main__":
    sys.path.insert(0, sys.argv[2])
    multiprocessing.set_start_method(sys.argv[1])
    import torch
    from common.commands import sweep
    from common.data import load
    from common.system.errors import UserError
    from common.train.batches import streamed

    torch.set_num_threads(2)
    images = load("photos", pathlib.Path()).train
    order = torch.arange(len(images)).split(2)
    print(torch.equal(torch.cat(list(streamed(images, 8, order, torch.device("cpu")))), images.pixels(8)))
    pathlib.Path("photos", images.names[5]).write_text("no image")
    try:
        list(streamed(images, 8, order, torch.device("cpu")))
    except UserError as error:
        print(images.names[5] in str(error))
        traceback.clear_frames(error.__traceback__)  # which ends the workers

    pathlib.Path("list").write_text(f"{sys.executable} {sys.argv[2]}/exp_iid.py --epochs 1 --limit 20")
    sweep.main(["list"])
"""


def test_workers_give_their_batches_and_their_errors(tmp_path):
    standins.write_class_folders(tmp_path / "photos", ["cat", "dog"])
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", "forkserver", ROOT]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and done.stdout.startswith("True\nTrue\n"), done.stderr
    assert len(list(tmp_path.glob("runs/iid/*/result.json"))) == 1
