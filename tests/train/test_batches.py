"""Feeding and augmenting batches."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import chisquare
from torchvision.transforms import InterpolationMode, RandAugment, RandomResizedCrop, autoaugment
from torchvision.transforms.v2.functional import ten_crop

from common.data import load, randaugment
from common.data.augment import augment, cutout, eval_views, resized_crop, shift, stored_size
from common.data.splits import at_most
from common.train import batches
from common.train.batches import Feed, cycled, shuffled

CPU = torch.device("cpu")


def seeded():
    return torch.Generator().manual_seed(0)


def test_crop_and_flip_gives_each_image_its_own_window():
    image = torch.randint(256, (3, 32, 32), dtype=torch.uint8, generator=seeded())
    padded = F.pad(image, [4] * 4)
    windows = [padded[:, top : top + 32, left : left + 32] for top in range(9) for left in range(9)]
    expected = {(view / 255).numpy().tobytes() for window in windows for view in (window, window.flip(2))}
    views = augment(image.expand(2000, -1, -1, -1), "crop-flip", 32, seeded())
    assert {view.numpy().tobytes() for view in views} == expected


def test_resized_crops_are_spread_like_torchvisions():
    ramp = torch.arange(256, dtype=torch.uint8).expand(256, 256)
    image = torch.stack([ramp, ramp.T, ramp])
    crops = torch.cat([resized_crop(image.expand(100, -1, -1, -1), 64, g) for g in [seeded()] * 15]).float()
    widths, heights = (crops[:, channel].amax((1, 2)) - crops[:, channel].amin((1, 2)) for channel in (0, 1))
    torch.manual_seed(0)
    boxes = torch.tensor([RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)]).float()
    quantiles = torch.tensor([0.1, 0.5, 0.9])
    for ours, theirs in [(widths, boxes[:, 3]), (heights, boxes[:, 2]), (crops[:, 0, 0, 0], boxes[:, 1])]:
        torch.testing.assert_close(ours.quantile(quantiles), theirs.quantile(quantiles), atol=9, rtol=0)


@pytest.mark.parametrize("sign", [1, -1])
def test_rand_augment_operations_are_torchvisions(sign):
    images = torch.randint(30, 230, (2, 3, 64, 64), dtype=torch.uint8, generator=seeded())
    amounts = randaugment.standard_amounts(torch.full((2, 1, 1, 1), 9 / 30), torch.full((2, 1, 1, 1), sign), 64)
    space = RandAugment()._augmentation_space(31, (64, 64))
    for (ours, op), (name, (magnitudes, signed)) in zip(randaugment.OPERATIONS.items(), space.items(), strict=True):
        magnitude = float(magnitudes[9]) * (sign if signed else 1) if magnitudes.ndim else 0.0
        expected = autoaugment._apply_op(images, name, magnitude, InterpolationMode.NEAREST, None)
        found = op(images.float(), amounts.get(ours.split()[0])).clamp(0, 255).byte()
        assert ((found.int() - expected.int()).abs() > 1).float().mean() < 0.01, name


@pytest.mark.parametrize(("fixmatch", "applied"), [(False, 1), (True, 0.5)])
def test_each_image_keeps_its_place_and_gets_any_operation_alike(monkeypatch, fixmatch, applied):
    marks = {f"add {n}": lambda x, _, n=n: x + n for n in range(1, 15)}
    monkeypatch.setattr(randaugment, "OPERATIONS", marks)
    batch, generator = (40 * torch.arange(5).byte()).view(5, 1, 1, 1).expand(5, 3, 8, 8), seeded()
    added = torch.stack(
        [(randaugment.one_operation(batch, fixmatch, generator) - batch)[:, 0, 0, 0] for _ in range(400)]
    )
    assert added.max() == 14 and (added > 0).float().mean() == pytest.approx(applied, abs=0.04)
    for column in added.T:
        assert chisquare(column.bincount()[1:]).pvalue > 0.001


def test_fixmatchs_view_reflects_at_the_edges_and_has_a_grey_square():
    white = torch.full((200, 3, 32, 32), 255, dtype=torch.uint8)
    areas = (cutout(white, seeded())[:, 0] == 127).sum((1, 2))
    assert areas.max() == areas.mode().values == 16 * 16 and areas.min() >= 9 * 9
    assert shift(white, 4, seeded(), "reflect").min() == 255


@pytest.mark.parametrize(("size", "side"), [(224, 16), (112, 8)])
def test_borlans_fine_grained_view_has_fixmatchs_operations_and_a_small_square(monkeypatch, size, side):
    monkeypatch.setattr(randaugment, "OPERATIONS", {"darker": lambda images, _: images - 10})
    stored = stored_size("resized-fixmatch", size)
    white = torch.full((40, 3, stored, stored), 255, dtype=torch.uint8)
    views = (255 * augment(white, "resized-fixmatch", size, seeded())).round()[:, 0]
    assert stored == size * 256 // 224 and views.shape == (40, size, size)
    assert (views == 127).sum((1, 2)).mode().values == side * side
    assert set(views.amax((1, 2)).tolist()) == {255, 245, 235}  # each of two operations is skipped half of the time


def test_ten_crops_are_torchvisions():
    images = torch.rand(2, 3, 16, 16)
    ours, theirs = eval_views(images, 14, ten_crop=True), ten_crop(images, [14, 14])
    assert {view.numpy().tobytes() for view in ours} == {view.numpy().tobytes() for view in theirs}


@pytest.mark.parametrize(("limit", "kept"), [("HOST_BYTES", False), ("DECODE_AHEAD", True)])
def test_streaming_gives_the_batches_of_a_resident_set(monkeypatch, limit, kept):
    images, order = at_most(load("digits", Path()).train, 50), shuffled(50, 16, 0)
    expected = list(Feed(images, 12, CPU).batches(order))
    monkeypatch.setattr(batches, limit, 10)
    feed, before = Feed(images, 12, CPU), torch.get_rng_state()
    for _ in range(2):
        torch.testing.assert_close(list(feed.batches(order)), expected)
    assert (feed.rows is not None) == kept == (not feed.missing.any())
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("count", "sizes"), [(34, [16, 16, 16]), (39, [16, 16, 16]), (40, [16, 16, 8]), (32, [16, 16]), (5, [5])]
)
def test_a_pass_has_every_image_and_fills_a_last_batch_that_is_under_half_full(count, sizes):
    batches = shuffled(count, 16, 0)
    assert [len(batch.unique()) for batch in batches] == [len(batch) for batch in batches] == sizes
    assert sorted(torch.cat(batches)[:count].tolist()) == list(range(count))
    assert torch.equal(torch.cat(shuffled(count, 16, 0, short_last=True)), torch.cat(batches)[:count])


def test_orders_differ_by_epoch_and_drop_only_a_batch_of_one():
    assert [len(batch) for batch in shuffled(33, 16, 0)] == [16, 16]
    assert not torch.equal(shuffled(34, 16, 0, 1)[0], shuffled(34, 16, 0, 2)[0])
    assert torch.cat(cycled(5, 4, 10, 0)).bincount().tolist() == [8] * 5
