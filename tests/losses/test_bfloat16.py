"""The op with bfloat16 inputs on a CPU: with the CPU's bfloat16 products, and on a CPU that has none."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from loss_cases import ROUNDED, SCALES, Batch, assert_matches, assert_scale_is_harmless, make_batch

from benchmarks import bench_losses
from common.losses import FORMS, build

needs_instructions = pytest.mark.skipif(not build.has_bfloat16(), reason="this CPU has no bfloat16 instructions")
in_forms = pytest.mark.parametrize("form", FORMS)


def fused(batch: Batch) -> list[torch.Tensor]:
    return batch.run(batch.module("fused"))


def check(batch: Batch) -> list[torch.Tensor]:
    results, expected = fused(batch), batch.expected()
    assert_matches(results, expected, ROUNDED)
    assert_matches(results[:1], expected[:1])  # nothing in the alignment loss's value is rounded
    return results


def errors(results: list[torch.Tensor], expected: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([(found - exact).norm() / exact.norm() for found, exact in zip(results, expected)])


def eager_bfloat16(batch: Batch) -> list[torch.Tensor]:
    gram, table = batch.text @ batch.text.T, torch.cat([batch.mean, batch.var], 1)
    return batch.run(
        lambda features, embeddings, labels, text_rows: (
            bench_losses.bfloat16_alignment(features, text_rows, gram),
            bench_losses.bfloat16_gaussian(embeddings, labels, table, table.bfloat16()),
        )
    )


@in_forms
@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 5, 3, 4),
        (9, 5, 3, 1),
        (16, 16, 16, 32),
        (33, 17, 15, 33),
        (65, 513, 257, 129),
        (129, 545, 33, 131),
        (128, 2048, 1024, 345),
        (300, 400, 17, 2049),
    ],
    ids=str,
)
def test_shapes_around_each_block_size(shape: tuple[int, int, int, int], holes: bool, form: str) -> None:
    check(make_batch(*shape, form, torch.bfloat16, holes))


def test_every_class_takes_part() -> None:
    """Each row lies on a class that is not its own, so that losing any one class would spoil a row."""
    batch = make_batch(259, 8, 300, 259, dtype=torch.bfloat16)
    batch.embeddings = batch.mean.bfloat16()
    batch.labels = torch.arange(259).roll(1)
    check(batch)


@in_forms
@pytest.mark.parametrize("scale", SCALES)
def test_extreme_scales(scale: str, form: str) -> None:
    assert_scale_is_harmless(make_batch(form=form, dtype=torch.bfloat16, holes=True), SCALES[scale], fused)


def test_a_short_row_that_is_orthogonal_to_the_others() -> None:
    batch = make_batch(dtype=torch.bfloat16)
    batch.features[:, 0] = batch.features[3] = 0
    batch.features[3, 0] = 1e-11
    check(batch)


@in_forms
def test_ignored_zero_and_subnormal_rows_get_no_gradient(form: str) -> None:
    batch = make_batch(form=form, dtype=torch.bfloat16)
    batch.features[0] = batch.embeddings[0] = torch.nan
    batch.labels[0] = batch.text_rows[0] = -100
    batch.features[1:3] = batch.embeddings[1:3] = 0
    expected = batch.expected()
    batch.features[2] = batch.embeddings[2] = 1e-40
    results = fused(batch)
    assert_matches(results, expected, ROUNDED)
    assert not results[2][:3].any() and not results[3][:3].any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_values_that_are_not_finite_spread_as_in_the_definition(value: float) -> None:
    batch = make_batch(dtype=torch.bfloat16)
    batch.features[2, 1] = batch.embeddings[3, 1] = value
    assert all(x.isnan().any() for x in check(batch))


def test_backward_rounds_as_torch_does() -> None:
    build.load("cpu")
    ties = [1 + 2**-8, 1 + 3 * 2**-8]
    values = torch.tensor([*ties, -1 - 2**-8 - 2**-20, 1e-39, 3.4e38, -torch.inf, torch.nan] * 9)
    found, _ = torch.ops.langguide.scale(values, torch.tensor(1.0), torch.bfloat16, None, None, torch.float32)
    torch.testing.assert_close(found, values.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("pull", [0.0, 0.5, 5.0])
@pytest.mark.parametrize("shape", [(64, 384, 380, 10), (48, 512, 508, 200)], ids=str)
def test_the_error_is_no_larger_than_that_of_eager_bfloat16(shape: tuple[int, int, int, int], pull: float) -> None:
    """From random inputs to those that `pull` has brought close to their text.

    One loss's roundings can cancel by luck, so the errors are summed over several batches.
    """
    batch, generator = make_batch(*shape), torch.Generator().manual_seed(0)

    def near(targets: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(targets.shape, generator=generator)
        return (F.normalize(noise) + pull * F.normalize(targets)).bfloat16()

    ours, theirs = torch.zeros(4), torch.zeros(4)
    for _ in range(10):
        drawn = replace(batch, features=near(batch.text[batch.text_rows]), embeddings=near(batch.mean[batch.labels]))
        expected = drawn.expected()
        ours += errors(fused(drawn), expected)
        theirs += errors(eager_bfloat16(drawn), expected)
    assert (ours <= theirs).all(), (ours, theirs)


@needs_instructions
def test_the_products_are_in_bfloat16_unless_onednn_is_turned_off(monkeypatch: pytest.MonkeyPatch) -> None:
    batch = make_batch(dtype=torch.bfloat16)
    rounded = fused(batch)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    widened = fused(batch)
    assert_matches(widened, batch.expected())
    assert not torch.equal(rounded[2], widened[2]) and not torch.equal(rounded[3], widened[3])


@needs_instructions
@pytest.mark.parametrize(
    "limits",
    [{"ONEDNN_MAX_CPU_ISA": "AVX2"}, {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}],
    ids=["oneDNN refuses", "built for AVX2"],
)
def test_without_the_instructions_the_products_are_in_float32(limits: dict[str, str]) -> None:
    code = """
import torch
from loss_cases import assert_matches, make_batch
batch = make_batch(65, 130, 70, 33, dtype=torch.bfloat16, holes=True)
assert_matches(batch.run(batch.module("fused")), batch.expected())
"""
    environment = {**os.environ, **limits, "PYTHONPATH": os.path.dirname(__file__)}
    subprocess.run([sys.executable, "-c", code], cwd=build.PACKAGE.parent, env=environment, check=True)
