"""The values of the losses: the definitions against independent references, and both backends against them."""

import math
import os
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from loss_cases import (
    DEVICES,
    ROUNDED,
    SCALES,
    UPSTREAM,
    assert_matches,
    assert_scale_is_harmless,
    exact_gaussian,
    make_batch,
)
from safetensors.torch import load_file

from common.losses import FORMS, AlignmentLoss, GaussianTextLoss, LanguageLoss, reference

on_devices = pytest.mark.parametrize("device", DEVICES)
on_backends = pytest.mark.parametrize("backend", ["fused", "torch"])
in_forms = pytest.mark.parametrize("form", FORMS)
at_each_path = pytest.mark.parametrize("rows", [21, 300])  # N x N or two launches; linear in N or through cuBLAS


def tolerance_of(dtype, backend, device):
    return ROUNDED if (dtype, backend, device) == (torch.bfloat16, "fused", "cpu") else 2e-5


def check(batch, backend, device, tolerance=2e-5):
    moved = batch.to(device)
    results = moved.run(moved.module(backend))
    assert_matches(results, batch.expected(), tolerance)
    return results


@in_forms
def test_alignment_definition_against_loops(form):
    batch = make_batch(5, 3, 2, 3, form)

    def unit(row):
        return [x / math.hypot(*row) for x in row]

    def similarities(rows):
        rows = [unit(row) for row in rows] if form == "cosine" else rows
        gram = [[sum(x * y for x, y in zip(a, b)) for b in rows] for a in rows]
        return [x for row in gram for x in (unit(row) if form == "gram" else row)]

    pairs = zip(similarities(batch.features.tolist()), similarities(batch.text[batch.text_rows].tolist()))
    assert float(batch.expected()[0]) == pytest.approx(sum((a - b) ** 2 for a, b in pairs) / 25, rel=1e-12)


@in_forms
def test_the_plain_formulas(form):
    batch = make_batch(form=form)
    results = batch.run(
        lambda features, embeddings, labels, text_rows: (
            reference.alignment_formula(features, batch.text[text_rows], form),
            reference.gaussian_formula(embeddings, labels, batch.mean, batch.var, 1 / 0.07),
        )
    )
    assert_matches(results, batch.expected())


def test_gaussian_definition_against_sampled_text():
    """It is log E[sum of e^logits] less the expected target logit, for text drawn from the Gaussians."""
    batch, tau = make_batch(4, 3, 5, 3), 2.0
    noise = torch.randn(200_000, 3, 5, generator=torch.Generator().manual_seed(0))
    logits = tau * (batch.mean + noise * (8 * batch.var).sqrt()) @ F.normalize(batch.embeddings).T
    sampled = logits.exp().sum(1).mean(0).log() - logits.mean(0)[batch.labels, range(4)]
    loss = reference.gaussian_loss(batch.embeddings, batch.labels, batch.mean, 8 * batch.var, tau)
    assert float(loss) == pytest.approx(float(sampled.mean()), abs=0.01)


@on_devices
@on_backends
def test_against_the_papers_own_code(backend, device):
    if "LANGGUIDE_TEST_DATA" not in os.environ:
        pytest.skip("LANGGUIDE_TEST_DATA is not set")
    oracle = load_file(Path(os.environ["LANGGUIDE_TEST_DATA"], "loss_oracle.safetensors"), device=device)
    inputs = oracle["features"].requires_grad_(), oracle["embeddings"].requires_grad_()
    losses = LanguageLoss(oracle["text"], oracle["mean"], oracle["var"], backend)(*inputs, oracle["labels"])
    expected = [
        oracle[name].squeeze() for name in ("alignment_loss", "gaussian_loss", "alignment_grad", "gaussian_grad")
    ]
    assert_matches([x.detach() for x in (*losses, *torch.autograd.grad(losses, inputs))], expected, 2e-6)


@on_devices
@pytest.mark.parametrize("seed", range(60))
def test_random_shapes(seed, device):
    draw = random.Random(seed)
    rows, width, text_width, classes = (2 + int(top ** draw.random()) for top in (1500, 900, 500, 1200))
    if seed % 3:  # as the GPU's two-launch path needs
        width, text_width = 4 * math.ceil(width / 4), 4 * math.ceil(text_width / 4)
    dtype = draw.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
    batch = make_batch(rows, width, text_width, classes, draw.choice(FORMS), dtype, holes=seed % 2)
    check(batch, "fused", device, tolerance_of(dtype, "fused", device))


@on_devices
@on_backends
@in_forms
@pytest.mark.parametrize(
    "shape",
    [
        (1, 5, 3, 4),
        (9, 1, 1, 3),
        (9, 5, 3, 1),
        (0, 5, 3, 4),
        (1, 4, 4, 1),
        (2, 5, 601, 300),
        (37, 132, 260, 19),
        (128, 2048, 1024, 345),
        (301, 35, 130, 11),  # linear in N, with fewer classes than the text is wide
        (40, 33, 17, 2049),
        (300, 400, 17, 2049),
        (1100, 65, 31, 4500),
    ],
    ids=str,
)
def test_edge_shapes(shape, form, backend, device):
    check(make_batch(*shape, form), backend, device)


@on_devices
@on_backends
def test_an_empty_batch_in_half_precision(backend, device):
    check(make_batch(0, dtype=torch.bfloat16), backend, device)


@on_devices
@on_backends
def test_each_loss_alone_equals_its_half_of_the_joint_call(backend, device):
    batch = make_batch(form="cosine").to(device)
    alignment = AlignmentLoss(batch.text, "cosine", backend)
    gaussian = GaussianTextLoss(batch.mean, batch.var, backend=backend)
    apart = batch.run(lambda f, e, labels, rows: (alignment(f, rows), gaussian(e, labels)))
    torch.testing.assert_close(apart, batch.run(batch.module(backend)), rtol=0, atol=0)


@on_devices
@pytest.mark.parametrize("tau", [0.5, 100.0])
def test_other_temperatures(tau, device):
    batch = make_batch(classes=900).to(device)
    fused = GaussianTextLoss(batch.mean, batch.var, tau, "fused")
    x, wide = batch.embeddings.requires_grad_(), batch.embeddings.detach().double().requires_grad_()
    loss, exact = fused(x, batch.labels), exact_gaussian(wide, batch.labels, batch.mean, batch.var, tau)
    assert_matches(
        [loss.detach(), *torch.autograd.grad(loss, x)], [exact.detach(), *torch.autograd.grad(exact, wide)], 2e-4
    )


@on_devices
@on_backends
@in_forms
@pytest.mark.parametrize("rows", [128, 2048])
def test_close_to_convergence(rows, form, backend, device):
    """The loss is then a small difference of large sums."""
    batch = make_batch(rows, 64, 60, 10, form)
    batch.features = batch.text[batch.text_rows] + 0.1 * batch.features
    assert float(batch.expected()[0]) < 2e-3
    check(batch, backend, device, 5e-4)


@on_devices
@on_backends
@in_forms
@pytest.mark.parametrize("shape", [(0, 8, 8, 3), (21, 36, 20, 7), (70, 33, 300, 200), (300, 12, 8, 5)], ids=str)
def test_probabilities_mix_the_text_vectors_and_the_gaussian_losses(shape, form, backend, device):
    check(make_batch(*shape, form).mixed(), backend, device)


@on_devices
@on_backends
def test_probabilities_under_autocast(backend, device):
    batch = make_batch(dtype=torch.bfloat16).mixed()
    batch = replace(batch, labels=batch.labels.half(), text_rows=batch.text_rows.double())
    moved = batch.to(device)
    results = moved.run(torch.autocast(device, torch.bfloat16)(moved.module(backend).forward))
    assert_matches(results, batch.expected(), tolerance_of(torch.bfloat16, backend, device))


@on_devices
@on_backends
@in_forms
@pytest.mark.parametrize("shape", [(0, 8), (21, 36), (300, 400), (300, 12)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_text_vector_for_each_image(dtype, shape, form, backend, device):
    batch = make_batch(*shape, form=form)
    captions = torch.randn(shape[0], 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = replace(batch, text=captions, text_rows=torch.arange(len(captions))).expected()
    batch, captions = batch.to(device), captions.to(device)
    alone, both = AlignmentLoss(normalize=form, backend=backend).to(device), batch.module(backend)
    assert_matches(batch.run(lambda f, e, y, _: both(f, e, y, text=captions)), expected)
    assert_matches(batch.run(lambda f, e, y, _: (alone(f, text=captions), both(f, e, y, _)[1])), expected)


@on_devices
@on_backends
@in_forms
@at_each_path
@pytest.mark.parametrize("scale", SCALES)
def test_extreme_scales(scale, rows, form, backend, device):
    batch = make_batch(rows, form=form, holes=True)
    assert_scale_is_harmless(batch, SCALES[scale], lambda b: b.to(device).run(b.module(backend).to(device)))


@on_devices
@on_backends
@at_each_path
def test_a_short_row_that_is_orthogonal_to_the_others(rows, backend, device):
    batch = make_batch(rows)
    batch.features[:, 0] = batch.features[3] = 0
    batch.features[3, 0] = 1e-11
    check(batch, backend, device)


@on_devices
@on_backends
@at_each_path
def test_a_row_of_subnormal_numbers_counts_as_zeros(rows, backend, device):
    batch = make_batch(rows)
    batch.features[2] = batch.embeddings[3] = 0
    expected = batch.expected()
    batch.features[2] = batch.embeddings[3] = 1e-42
    assert_matches(batch.to(device).run(batch.module(backend).to(device)), expected)


@on_devices
@pytest.mark.parametrize("label", [-100, 0])
def test_a_batch_of_two_with_a_row_that_is_ignored_or_zero(label, device):
    batch = make_batch(2, classes=200)
    batch.labels[0], batch.embeddings[0] = label, torch.nan if label else 0
    check(batch, "fused", device)


@in_forms
@pytest.mark.parametrize("classes", [7, 3000])
def test_the_pytorch_path_keeps_no_square_matrix_at_a_large_batch(classes, form):
    batch, sizes = make_batch(1500, classes=classes, form=form, holes=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda _: None):
        AlignmentLoss(batch.text, form, "torch")(batch.features.requires_grad_(), batch.text_rows)
    assert max(sizes) == batch.features.numel()
    check(batch, "torch", "cpu")


@on_devices
@on_backends
@at_each_path
def test_text_rows_that_the_batch_does_not_use_play_no_part(rows, backend, device):
    check(make_batch(rows).with_unused_text(), backend, device)


@on_devices
@on_backends
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.t().contiguous().t(),
        lambda x: x.repeat_interleave(2, 0)[::2],
        lambda x: x[:1].expand_as(x),
        lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x),
    ],
    ids=["transposed", "sliced", "expanded", "unaligned"],
)
def test_views_equal_contiguous_tensors(view, backend, device):
    batch = make_batch().to(device)
    for names in ("features", "embeddings"), ("labels", "text_rows"), ("text", "mean", "var"):
        strided = replace(batch, **{name: view(getattr(batch, name)) for name in names})
        dense = replace(batch, **{name: getattr(strided, name).contiguous().clone() for name in names})
        torch.testing.assert_close(strided.run(strided.module(backend)), dense.run(dense.module(backend)))


@on_devices
@on_backends
@at_each_path
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_leaves_the_sums_in_float32(dtype, rows, backend, device):
    batch = make_batch(rows, dtype=dtype)
    moved = batch.to(device)
    results = moved.run(torch.autocast(device, dtype)(moved.module(backend).forward))
    assert [x.dtype for x in results] == [torch.float32, torch.float32, dtype, dtype]
    assert_matches(results, batch.expected(), tolerance_of(dtype, backend, device))


@on_devices
@on_backends
def test_grad_scaler_rescues_gradients_too_small_for_float16(backend, device):
    batch = make_batch().to(device)
    weights = (1000 * batch.features).half().float().requires_grad_()
    scaler, optimizer = torch.amp.GradScaler(device, init_scale=2.0**24), torch.optim.SGD([weights])
    scaler.scale(AlignmentLoss(batch.text, backend=backend)(weights.half(), batch.text_rows)).backward()
    scaler.unscale_(optimizer)
    wide = weights.detach().double().requires_grad_()
    (exact,) = torch.autograd.grad(reference.alignment_loss(wide, batch.text_rows, batch.text), wide)
    assert (exact.half() == 0).float().mean() > 0.1
    assert_matches([weights.grad], [exact], 1e-3)


@on_devices
@on_backends
@in_forms
@at_each_path
class TestSpecialRows:
    def test_all_zero_rows_get_no_gradient(self, rows, form, backend, device):
        batch = make_batch(rows, form=form)
        batch.features[2] = batch.embeddings[3] = batch.text[batch.text_rows[4]] = 0
        results = check(batch, backend, device)
        assert all(x.isfinite().all() for x in results)
        assert not results[2][2].any() and not results[3][3].any()

    def test_ignored_rows_leave_the_loss_of_the_others(self, rows, form, backend, device):
        batch = make_batch(rows, form=form, holes=True)
        first, second = batch.text_rows != -100, batch.labels != -100
        assert (first != second).any()
        rest = replace(batch, features=batch.features[first], text_rows=batch.text_rows[first])
        rest = replace(rest, embeddings=batch.embeddings[second], labels=batch.labels[second])
        alignment, gaussian, by_features, by_embeddings = check(batch, backend, device)
        assert_matches([alignment, gaussian, by_features[first], by_embeddings[second]], rest.expected())
        assert not by_features[~first].any() and not by_embeddings[~second].any()

    def test_all_ignored_gives_zeros(self, rows, form, backend, device):
        batch = make_batch(rows, form=form).to(device)
        batch.labels[:] = batch.text_rows[:] = -100
        assert not any(x.any() for x in batch.run(batch.module(backend)))

    @pytest.mark.parametrize("value", [torch.nan, torch.inf])
    def test_values_that_are_not_finite_spread_as_in_the_definition(self, value, rows, form, backend, device):
        batch = make_batch(rows, form=form)
        batch.features[2, 1] = batch.embeddings[3, 1] = value
        assert all(x.isnan().any() for x in check(batch, backend, device))


@pytest.mark.parametrize(("rows", "width"), [(2, 600), (61, 600), (128, 128), (1000, 128)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_number_of_threads_changes_no_bit(dtype, rows, width):
    batch = make_batch(rows, 2 * width, width, 500, dtype=dtype, holes=True)
    before, results = torch.get_num_threads(), []
    module = batch.module("fused")
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(batch.run(module))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.skipif("LANGGUIDE_TEST_HUGE" not in os.environ, reason="needs 9 GB: set LANGGUIDE_TEST_HUGE")
def test_more_than_2_to_the_31_elements():
    """Only the last rows are kept, and they lie beyond any 32-bit offset."""
    batch = make_batch(8, 3, 1024, 2)
    embeddings, labels = torch.empty(2**21 + 8, 1024), torch.full((2**21 + 8,), -100)
    embeddings[-8:], labels[-8:] = batch.embeddings, batch.labels
    loss = GaussianTextLoss(batch.mean, batch.var, backend="fused")(embeddings.requires_grad_(), labels)
    (gradient,) = torch.autograd.grad(UPSTREAM[1] * loss, embeddings)
    assert_matches([loss.detach(), gradient[-8:]], batch.expected()[1::2])
