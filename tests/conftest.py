import gc
import importlib
import io
import os
import shlex
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
os.environ.setdefault("LANGGUIDE_CACHE", str(ROOT / ".pytest_cache/langguide"))
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already share out the cores
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for the tests that start threads all the same


gc.set_threshold(100_000)  # the libraries make a million objects, which need no search for cycles


@pytest.fixture(scope="session", autouse=True)
def digits_are_made_once():
    from common.data.benchmarks import BENCHMARKS

    loader, size = BENCHMARKS["digits"]
    once = cache(lambda: loader(Path(), False))
    BENCHMARKS["digits"] = lambda root, skip_unreadable: once(), size


@pytest.fixture(autouse=True)
def no_figures(request, monkeypatch):
    """Drawing would take most of a short run's time. A test that needs a run's figures asks for `figures`."""
    if "figures" not in request.fixturenames:
        monkeypatch.setattr("common.runs.folders.draw_figures", lambda run: None)


@pytest.fixture
def figures():
    """See `no_figures`."""


@pytest.fixture
def jobs_in_process(monkeypatch):
    """`verify` and `compare` run their jobs here, where the libraries are loaded already."""
    from common.claims.scripts import load_script

    def run_all(commands, *rest, **options):
        for _, script, *flags in commands:
            with redirect_stdout(io.StringIO()):
                load_script(script).main(flags)
        return []

    monkeypatch.setattr("common.claims.running.run_all", run_all)


@pytest.fixture
def device():
    """Where the scripts run when no flag says: a GPU if there is one, held to repeatable kernels."""
    import torch

    torch.use_deterministic_algorithms(torch.cuda.is_available(), warn_only=True)
    yield torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def experiment(tmp_path, device):
    """Runs `exp_NAME.py FLAGS...` in this process, in float32, with its runs under tmp_path."""

    def run(command, *more, out="runs"):
        name, *flags = shlex.split(command)
        argv = ["--precision", "float32", "--out", str(tmp_path / out), "--data", str(tmp_path / "data"), *flags]
        return importlib.import_module(f"exp_{name}").main([*argv, *map(str, more)])

    return run


@pytest.fixture
def make_learner():
    """A Learner for digits on the CPU, with the dataset, from exp_iid.py's flags."""
    import exp_iid
    from common.train import Learner

    def make(flags=""):
        args, data = exp_iid.setup(exp_iid.parse([*shlex.split(flags), "--device", "cpu"]), exp_iid.Classification)
        return Learner(args, data), data

    return make


@pytest.fixture
def blank_figures(figures, monkeypatch):
    """Figures are made, and not rendered."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path, **options: path.touch())
