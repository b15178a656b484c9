"""What a GPU would refuse or wait for, found without one.

Every script runs on the `meta` device, whose tensors are not on the CPU and hold no data. CUDA graphs are played by
a recorder that, like them, replays tensor operations and no Python.
"""

from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace

import pytest
import standins
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common import losses, scoring
from common.methods import REGISTRY
from common.methods.exlg import ExLG
from common.system import devices
from common.train import trainer

aten = torch.ops.aten
TINY = "--epochs 1 --limit 16 --image-size 8 --batch-size 8"
COPIES = aten._to_copy, aten.copy_
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
SHAPED_BY_VALUES = aten.nonzero, aten.masked_select, aten._unique2, aten.bincount
PLACES = {}  # each generator's device, by its address: an operation sees another Python object


class DeviceFault(BaseException):
    """Not an Exception, for which a figure would only be skipped."""


class DeviceGenerator(torch.Generator):
    """`meta` has no generators."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        super().__init__()
        PLACES[self._cdata] = torch.device(device)

    device = property(lambda self: PLACES[self._cdata])


class StrictDevice(TorchDispatchMode):
    """Holds `meta` to a GPU's rules. Between epochs, a value that is read back is made up."""

    stepping, steps = False, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, op.overloadpacket
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        target = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        generator = kwargs.get("generator")
        if generator and (place := PLACES.get(generator._cdata, generator.device)).type != target.type:
            raise DeviceFault(f"{op} on {target} draws from a generator on {place}")
        on_device = [x for x in tensors if x.is_meta]
        if not on_device and target.type != "meta":
            return op(*args, **kwargs)

        on_host = [x for x in tensors if x.is_cpu and (x.ndim or kind in COPIES)]
        if on_host and not (kind in COPIES or (kind in INDEXING and args[0].is_meta)):
            raise DeviceFault(f"{op} has a tensor left on the CPU")
        masked = kind in INDEXING and any(x is not None and x.dtype == torch.bool for x in args[1])
        reads = kind is aten._local_scalar_dense or (kind in COPIES and target.type == "cpu")
        if self.stepping and (on_host or masked or reads or kind in SHAPED_BY_VALUES):
            raise DeviceFault(f"{op} waits for the host inside a step")
        if reads or kind is aten.nonzero:
            ones = [torch.ones_like(x, device="cpu") if x is tensors[-1] else x for x in args]
            return op(*ones, **kwargs).to("meta") if kind is aten.nonzero else op(*ones, **kwargs)
        return op(*args, **kwargs)


@pytest.fixture
def rehearse(experiment, monkeypatch):
    """Runs a command on `meta`, and returns how many training steps it took."""
    strict = StrictDevice()
    set_rate = trainer.set_rate
    autocast = torch.autocast

    def start_step(*args):
        strict.stepping, strict.steps = True, strict.steps + 1
        set_rate(*args)

    def between_steps(function):
        def call(*args, **options):
            strict.stepping = False
            return function(*args, **options)

        return call

    def run(command):
        with pytest.raises(SystemExit):  # or text and features would be computed on `meta`, and cached
            experiment(f"{command} --device cpu --prepare")
        strict.steps = 0
        PLACES.clear()
        with monkeypatch.context() as patch, strict:
            patch.setattr(devices, "DEVICES", "meta")
            patch.setattr(trainer, "set_rate", start_step)
            patch.setattr(trainer, "require_finite", between_steps(trainer.require_finite))
            patch.setattr(trainer, "update_bn", between_steps(trainer.update_bn))
            patch.setattr(scoring, "batch_size", between_steps(scoring.batch_size))
            patch.setattr(losses, "_obstacle", lambda device: None)  # the op has shapes for `meta`
            patch.setattr(torch, "Generator", DeviceGenerator)
            patch.setattr(torch, "autocast", lambda kind, *args, **options: autocast("cpu", *args, **options))
            patch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda *_: None)
            assert experiment(f"{command} --device meta").device.type == "meta"
        return strict.steps

    return run


@pytest.mark.parametrize("method", REGISTRY)
def test_every_method_trains_off_the_cpu(rehearse, method):
    """With replayed images, and with unlabelled ones."""
    assert rehearse(f"cl --method {method} {TINY} --tasks 2 --buffer 6 --batch-size 6") > 1
    assert rehearse(f"da --method {method} {TINY} --label-ratio 0.1 --steps 2") > 1


def test_the_other_scripts_train_and_evaluate_off_the_cpu(rehearse, blank_figures):
    for script in "iid", "shortcut":
        assert rehearse(f"{script} --method imlg {TINY}") > 1
    for script in "ood", "texture --alphas 0.5", "pgd --eps 8 --steps 1":
        assert rehearse(f"{script} --method imlg {TINY}") == 0


@pytest.mark.parametrize(
    "command",
    [
        "shortcut --dataset celeba --preset small --method exlg+borlan --loss-backend torch --batch-size 4",
        "cl --strategy derpp --tasks 2 --method exlg --alignment cosine --augment fixmatch",
        "da --target noisy --steps 2 --pseudo-ce --teacher resnet18-quarter --augment strong",
        "iid --method imlg --freeze --image-size 32",
    ],
)
def test_so_do_the_other_paths_through_a_step(rehearse, tmp_path, command):
    standins.write_celeba(tmp_path / "data")
    name, _, own = command.partition(" ")
    assert rehearse(f"{name} {TINY} {own}") > 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda labels: labels + torch.zeros(len(labels), dtype=torch.long), "left on the CPU"),
        (lambda labels: labels + labels.sum().item(), "_local_scalar_dense.* waits"),
        (lambda labels: labels.nonzero(), "nonzero.* waits"),
        (lambda labels: labels[labels >= 0], "index.* waits"),
        (lambda labels: torch.arange(len(labels)).to(labels.device), "_to_copy.* waits"),
        (lambda labels: torch.rand(1, device=labels.device, generator=torch.Generator()), "generator on cpu"),
    ],
)
def test_a_planted_fault_is_caught(rehearse, monkeypatch, fault, message):
    monkeypatch.setattr(ExLG, "text_rows", lambda self, labels, aligned: fault(labels))
    with pytest.raises(DeviceFault, match=message):
        rehearse(f"iid --method exlg {TINY}")


class Graph(TorchDispatchMode):
    """A capture on the CPU has to run its operations, so that stands for the first replay."""

    def __init__(self, replays):
        super().__init__()
        self.calls, self.replays = [], replays

    def register_generator_state(self, generator):
        pass

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.namespace == "aten" and not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls if self in self.replays else []:
            for held, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
                if isinstance(held, torch.Tensor) and held is not new:
                    held.data.copy_(new)
        self.replays.append(self)


@pytest.fixture
def replays(monkeypatch):
    """Puts --cuda-graph's steps in graphs on the CPU. The list has an entry for each replay."""
    replays, stream = [], SimpleNamespace(wait_stream=lambda other: None)

    @contextmanager
    def capture(graph, *args, **options):
        with graph:
            yield

    played = {"CUDAGraph": lambda: Graph(replays), "graph": capture, "graph_pool_handle": tuple, "stream": nullcontext}
    for name, value in (played | dict.fromkeys(["Stream", "current_stream"], lambda: stream)).items():
        monkeypatch.setattr(torch.cuda, name, value)
    return replays


@pytest.mark.parametrize(
    "command",
    [
        "iid --method imlg --epochs 2",
        "cl --method exlg --strategy derpp --tasks 2 --buffer 8 --epochs 2",
        "da --method borlan --label-ratio 0.1 --steps 8",
    ],
)
def test_replayed_steps_train_as_plain_ones_do(experiment, replays, monkeypatch, command):
    command += " --limit 50 --image-size 8 --batch-size 8 --cuda-graph --loss-backend torch --device cpu"
    plain = experiment(command, out="plain")
    monkeypatch.setattr(trainer, "has_graphs", lambda device: True)
    graphed = experiment(command)
    assert len(replays) >= len(set(replays)) + 3
    torch.testing.assert_close(*(load_file(run.folder / "model.safetensors") for run in (plain, graphed)))
