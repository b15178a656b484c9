"""The CUDA sources, unchanged, run on the CPU under AddressSanitizer by the shim in host_cuda/."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from loss_cases import SCALES, UPSTREAM, assert_matches, assert_scale_is_harmless, make_batch

from benchmarks.bench_losses import PAPER_SHAPES
from common.losses import FORMS, TAU, build, reference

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


def run(program, batch, backwards=False):
    """The number of blocks in each launch, and the results in the order of `Batch.run`."""
    x, e, mixed = batch.features, batch.embeddings, batch.labels.is_floating_point()
    labels = torch.zeros(len(e), dtype=torch.int64) if mixed else batch.labels
    request = raw(
        int(backwards),
        *(x.shape, len(batch.text), TYPES.index(x.dtype), x, batch.text_rows),
        *(int(batch.form == "cosine"), batch.text.shape[1], batch.text),
        *(e.shape, len(batch.mean), TYPES.index(e.dtype), e, labels),
        *(batch.mean, batch.var, TAU, int(mixed)),
        *((batch.labels @ batch.mean, batch.labels.sum(1)) if mixed else ()),
        UPSTREAM,
    )
    done = subprocess.run([program], input=request, capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    reply = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8)
    losses, *gradients, launches = reply.tensor_split([8, 8 + x.nbytes, 8 + x.nbytes + e.nbytes])
    gradients = [g.clone().view(like.dtype).view_as(like) for g, like in zip(gradients, (x, e))]
    return launches.clone().view(torch.int32).tolist(), [*losses.view(torch.float32), *gradients]


def check(program, batch):
    """Threads in either order must give the very same bits, and those must match float64."""
    launches, results = run(program, batch)
    assert_matches(results, batch.expected())
    torch.testing.assert_close(run(program, batch, True)[1], results, rtol=0, atol=0, equal_nan=True)
    return len(launches)


def alignment_alone(batch):
    return replace(batch, embeddings=batch.embeddings[:0], labels=batch.labels[:0])


def gaussian_alone(batch):
    return replace(batch, features=batch.features[:0], text_rows=batch.text_rows[:0])


@pytest.mark.parametrize(
    ("shape", "dtype", "form"),
    [
        ((1, 4, 4, 1), torch.float32, "gram"),
        ((16, 128, 128, 16), torch.float32, "cosine"),
        ((33, 524, 132, 17), torch.float32, "gram"),
        ((33, 132, 260, 35), torch.float16, "cosine"),
        ((47, 132, 8, 384), torch.bfloat16, "gram"),
        ((256, 12, 4, 3), torch.float32, "gram"),
    ],
    ids=str,
)
def test_small_shapes_take_three_launches(program, shape, dtype, form):
    assert check(program, make_batch(*shape, form, dtype, holes=shape[0] > 5)) == 3


@pytest.mark.parametrize("shape", PAPER_SHAPES, ids=str)
def test_each_paper_shape_has_a_block_for_every_multiprocessor_of_an_h100(program, shape):
    loss, rows, width, classes = shape
    if loss == "alignment":
        batch, part = alignment_alone(make_batch(rows, width, 380, classes)), slice(0, None, 2)
    else:
        batch, part = gaussian_alone(make_batch(rows, 4, width, classes)), slice(1, None, 2)
    (products, gradients, _), results = run(program, batch)
    assert min(products, gradients) >= 132
    assert_matches(results[part], batch.expected()[part])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(21, 36), (21, 37), (257, 12)], ids=["small", "N x N", "linear"])
@pytest.mark.parametrize("scale", ["1e-30", "1e30", "mixed"])
def test_extreme_scales(program, scale, shape, form):
    assert_scale_is_harmless(make_batch(*shape, form=form), SCALES[scale], lambda batch: run(program, batch)[1])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 1, 1, 1), torch.float32),  # widths that the small kernels cannot read
        ((13, 35, 9, 40), torch.float16),  # N x N products, with a class for each row
        ((257, 172, 8, 5), torch.float32),  # and with the text's own
        ((301, 35, 34, 11), torch.float32),  # linear in N, by the cosines between the classes
        ((270, 12, 4, 30), torch.bfloat16),  # by their text
        ((259, 8, 4, 300), torch.float32),  # with a class for each row
        ((11, 6, 13, 8200), torch.float32),  # three chunks of classes, beside a small alignment loss
    ],
    ids=str,
)
def test_large_shapes(program, shape, dtype, form):
    assert check(program, make_batch(*shape, form, dtype, holes=True)) > 3


@pytest.mark.parametrize("shape", [(21, 37), (257, 12)], ids=["N x N", "linear"])
def test_text_rows_that_the_batch_does_not_use_play_no_part(program, shape):
    check(program, make_batch(*shape).with_unused_text())


def test_probabilities(program):
    batch = make_batch()
    check(program, replace(batch, labels=batch.mixed().labels))


@pytest.mark.parametrize("form", FORMS)
def test_the_small_kernels_keep_their_precision_close_to_convergence(program, form):
    batch = make_batch(64, 64, 60, 10, form)
    batch.features = batch.text[batch.text_rows] + 0.01 * batch.features
    assert_matches(run(program, batch)[1], batch.expected(), 2e-4)


@pytest.mark.parametrize("rows", [21, 260])
def test_a_short_row_that_is_orthogonal_to_the_others(program, rows):
    batch = make_batch(rows)
    batch.features[:, 0] = batch.features[3] = 0
    batch.features[3, 0] = 1e-11
    assert_matches(run(program, batch)[1], batch.expected())


def test_each_loss_alone_and_mixed_types(program):
    batch = make_batch()
    batch = replace(batch, embeddings=batch.embeddings.half())
    expected = batch.expected()
    _, alone = run(program, alignment_alone(batch))
    assert_matches(alone[0::2], expected[0::2])
    _, alone = run(program, gaussian_alone(batch))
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
        ("return k < p.classes ? table", "return k <= p.classes ? table", RuntimeError, "heap-buffer-overflow"),
        ("  __syncthreads();\n  const float entry", "  const float entry", AssertionError, "not close"),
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
