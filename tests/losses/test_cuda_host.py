"""The CUDA sources, unchanged, run on the CPU under AddressSanitizer by the shim in host_cuda/."""

import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from loss_cases import UPSTREAM, assert_matches, make_batch

from common import build, reference
from common.losses import FORMS, TAU

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++")

SHIM = Path(__file__).parent / "host_cuda"
SANITIZE = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all"]
TYPES = [torch.float32, torch.float16, torch.bfloat16]


def start_compiling(source, folder):
    flags = ["-fcf-protection=none"] if source.name == "scheduler.cpp" else SANITIZE
    includes = [f"-I{path}" for path in (SHIM, build.SOURCES, build.TORCH / "include")]
    out = folder / f"{source.stem}.o"
    return out, subprocess.Popen(["g++", "-std=c++20", "-O1", *flags, *includes, "-xc++", "-c", source, "-o", out])


def make_program(sources, folder, ready=()):
    jobs = dict(start_compiling(source, folder) for source in sources)
    assert not any([job.wait() for job in jobs.values()])  # noqa: C419 (wait for all)
    subprocess.run(["g++", *SANITIZE, *jobs, *ready, "-o", folder / "program"], check=True)
    return folder / "program"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return make_program([*build.SOURCES.glob("*.cu"), *SHIM.glob("*.cpp")], tmp_path_factory.mktemp("host"))


def raw(*values):
    tensors = (torch.as_tensor(value).flatten() for value in values)
    return b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in tensors if tensor.numel())


def run(program, batch, backwards=False, lookup=True):
    """The number of launches, and the results in the order of `Batch.run`."""
    x, e, cosine = batch.features, batch.embeddings, batch.form == "cosine"
    text = reference.unit_rows(batch.text) if cosine else batch.text
    request = raw(
        int(backwards),
        *(x.shape, len(text), TYPES.index(x.dtype), x, batch.text_rows),
        *(int(cosine), text.shape[1], text, int(lookup), text @ text.T if lookup else []),
        *(e.shape, len(batch.mean), TYPES.index(e.dtype), e, batch.labels),
        *(batch.mean, torch.cat([batch.mean, batch.var], 1), TAU, UPSTREAM),
    )
    done = subprocess.run([program], input=request, capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    launches, *losses = struct.unpack_from("iff", done.stdout)
    rest = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8)[12:].split([x.nbytes, e.nbytes])
    return launches, [
        *torch.tensor(losses),
        *(r.clone().view(like.dtype).view_as(like) for r, like in zip(rest, (x, e))),
    ]


def check(program, batch, lookup=True):
    """Threads in either order must give the very same bits, and those must match float64."""
    launches, results = run(program, batch, lookup=lookup)
    assert_matches(results, batch.expected())
    torch.testing.assert_close(run(program, batch, True, lookup)[1], results, rtol=0, atol=0, equal_nan=True)
    return launches


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("shape", "dtype", "lookup"),
    [
        ((1, 1, 1, 1), torch.float32, True),
        ((5, 3, 2, 2), torch.float32, False),
        ((16, 128, 128, 16), torch.float32, True),
        ((33, 261, 131, 17), torch.float32, True),
        ((33, 130, 258, 35), torch.float16, False),
        ((47, 132, 7, 384), torch.bfloat16, True),
        ((256, 9, 5, 3), torch.float32, True),
    ],
    ids=str,
)
def test_small_shapes_take_three_launches(program, shape, dtype, lookup, form):
    assert check(program, make_batch(*shape, form, dtype, holes=shape[0] > 5), lookup) == 3


def test_the_largest_paper_shape_takes_three_launches(program):
    batch = make_batch(64, 2048, 1024, 345)
    launches, results = run(program, batch)
    assert_matches(results, batch.expected())
    assert launches == 3


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((257, 131, 9, 5), torch.float32),  # N x N products
        ((301, 35, 34, 11), torch.float32),  # linear in N
        ((270, 12, 8, 3), torch.bfloat16),
        ((259, 133, 5, 3), torch.float16),
        ((11, 6, 13, 8200), torch.float32),  # three chunks of classes, beside a small alignment loss
    ],
    ids=str,
)
def test_large_shapes(program, shape, dtype, form):
    assert check(program, make_batch(*shape, form, dtype, holes=True), lookup=False) > 3


def test_each_loss_alone_and_mixed_types(program):
    batch = make_batch()
    batch = replace(batch, embeddings=batch.embeddings.half())
    expected = batch.expected()
    _, alone = run(program, replace(batch, embeddings=batch.embeddings[:0], labels=batch.labels[:0]))
    assert_matches(alone[0::2], expected[0::2])
    _, alone = run(program, replace(batch, features=batch.features[:0], text_rows=batch.text_rows[:0]))
    assert_matches(alone[1::2], expected[1::2])
    check(program, batch)


@pytest.mark.parametrize("rows", [9, 260])
class TestBadInput:
    @pytest.mark.parametrize("label", [-1, 9, 2**32, -(2**62)])
    def test_a_label_out_of_range_gives_nan_and_reads_nothing(self, program, rows, label):
        batch = make_batch(rows, classes=7)
        batch.labels[-1] = batch.text_rows[-1] = label
        assert all(loss.isnan() for loss in run(program, batch)[1][:2])

    def test_all_ignored_gives_zeros(self, program, rows):
        batch = make_batch(rows)
        batch.labels[:] = batch.text_rows[:] = reference.IGNORE
        assert not any(result.any() for result in run(program, batch)[1])

    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize("value", [torch.nan, torch.inf])
    def test_a_value_that_is_not_finite_reaches_losses_and_gradients(self, program, rows, form, value):
        batch = make_batch(rows, form=form)
        batch.features[3, 2] = batch.embeddings[3, 2] = value
        assert all(result.isnan().any() for result in run(program, batch)[1])


@pytest.mark.parametrize(
    ("right", "wrong", "error", "message"),
    [
        ("return k < p.classes ? p.table", "return k <= p.classes ? p.table", RuntimeError, "heap-buffer-overflow"),
        ("    __syncthreads();\n    fetch(", "    fetch(", AssertionError, "not close"),
    ],
    ids=["indexing error", "removed barrier"],
)
def test_the_shim_catches_a_planted_bug(program, tmp_path, right, wrong, error, message):
    source = (build.SOURCES / "cuda_small.cu").read_text()
    assert source.count(right) == 1
    (tmp_path / "cuda_small.cu").write_text(source.replace(right, wrong))
    others = [path for path in program.parent.glob("*.o") if path.stem != "cuda_small"]
    check(program, make_batch())
    broken = make_program([tmp_path / "cuda_small.cu"], tmp_path, others)
    with pytest.raises(error, match=message):
        check(broken, make_batch())
