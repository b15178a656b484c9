"""The closed form, on made-up features."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

from common import fit_head
from common.model.ridge import solve
from common.system.errors import UserError
from common.tools.fit.doubtful import LOOKS_WRONG, doubts_of
from common.tools.fit.familiarity import landmarks_of
from common.tools.fit.head import examples_of, soft_labels
from common.tools.fit.labelled import fit_labelled, left_out_logits

CLASSES, WIDTH = 10, 32


class World:
    """Classes are clouds around centres, and the text is a noisy view of those."""

    def __init__(self, seed, text_noise=0.7):
        self.draw = torch.Generator().manual_seed(seed)
        self.centres = self.noise(CLASSES)
        self.text = self.centres + text_noise * self.noise(CLASSES)
        self.tested, self.truth = self.images(100)

    def noise(self, rows):
        return torch.randn(rows, WIDTH, generator=self.draw)

    def images(self, each):
        labels = torch.arange(CLASSES).repeat(each)
        return self.centres[labels] + 1.5 * self.noise(len(labels)), labels

    def accuracy(self, head):
        return 100 * (head(self.tested).argmax(1) == self.truth).float().mean().item()


@pytest.mark.parametrize("each", [2, 8])  # fewer images than features, and more
@pytest.mark.parametrize("with_prior", [False, True])
def test_the_solution_is_scikit_learns_ridge_on_what_the_prior_leaves(each, with_prior):
    world = World(0)
    features, labels = world.images(each)
    targets, prior = F.one_hot(labels).float(), world.text - world.text.mean(0)
    found = solve(features, targets, world.text if with_prior else None, penalties=[0.7])
    assert (found.prior_weight > 0) == with_prior
    offset, alpha = found.prior_weight * features @ prior.T, 0.7 * features.var(0, correction=0).sum().item()

    def predicted(rows):
        return offset + torch.tensor(Ridge(alpha).fit(features[rows], (targets - offset)[rows]).predict(features))

    everything = torch.ones(len(labels), dtype=torch.bool)
    ours = features @ found.weight.T.float() + found.bias.float()
    torch.testing.assert_close(ours, predicted(everything).float(), atol=1e-4, rtol=0)
    for row, held_out in zip(found.rows[:3], found.held_out):
        without = predicted(everything.index_fill(0, row, False))[row]
        torch.testing.assert_close(held_out.float(), without.float(), atol=1e-4, rtol=0)


def test_the_priors_weight_is_generalised_least_squares_shrunk_by_its_t():
    world = World(0, text_noise=3)
    features, labels = world.images(2)
    targets = F.one_hot(labels).float()
    X, Y = (rows.double() - rows.mean(0) for rows in (features, targets))
    P = X @ (world.text - world.text.mean(0)).T.double()
    K = X @ X.T + 0.7 * X.square().sum(1).mean() * torch.eye(len(X))

    def product(A, B):
        return (A * torch.linalg.solve(K, B)).sum().item()

    a = product(P, Y) / product(P, P)
    noise = product(Y - a * P, Y - a * P) / ((len(X) - 1) * (CLASSES - 1) - 1)
    t_squared = a**2 * product(P, P) / noise
    expected = a * t_squared / (1 + t_squared)
    assert solve(features, targets, world.text, [0.7]).prior_weight == pytest.approx(expected, rel=1e-4)


def test_the_penalty_is_small_for_a_faint_clean_signal_and_large_for_noisy_images():
    world = World(0)
    features, labels = world.images(4)
    noisy = solve(features, F.one_hot(labels).float(), None)
    labels = labels.repeat(5)
    faint = torch.cat([0.02 * F.one_hot(labels), world.noise(len(labels))[:, :5]], dim=1)
    assert solve(faint, F.one_hot(labels).float(), None).penalty < 0.1 < 0.4 < noisy.penalty


@pytest.mark.parametrize("each", [1, 4, 16])
def test_confidence_matches_accuracy(each):
    gaps = []
    for world in map(World, range(5)):
        head = fit_head(*world.images(each), world.text)
        gaps.append(100 * head(world.tested).softmax(1).amax(1).mean().item() - world.accuracy(head))
    assert abs(sum(gaps) / len(gaps)) < 5


def test_a_unit_is_left_out_whole():
    world = World(0)
    features, labels = world.images(6)
    units = torch.arange(60) % 25  # of two or three images, and not all of one class
    targets = F.one_hot(labels).float()
    found = solve(features, targets, None, [0.7], units)
    alpha = 0.7 * features.var(0, correction=0).sum().item()
    for row, held_out in zip(found.rows[::9], found.held_out[::9]):
        others = units != units[row]
        expected = Ridge(alpha).fit(features[others], targets[others]).predict(features[row, None])[0]
        assert held_out.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_every_images_left_out_logits_are_those_that_the_fit_was_scaled_on(monkeypatch):
    monkeypatch.setattr("common.tools.fit.labelled.MOST_HELD_OUT", 7)
    examples, _ = examples_of(*World(0).images(6), units=torch.arange(60) % 25)
    rows, logits = map(torch.cat, zip(*left_out_logits(examples)))
    fit = fit_labelled(examples)
    expected = fit.gamma * fit.regression.held_out.float()
    torch.testing.assert_close(logits[rows.argsort()][fit.regression.rows], expected, atol=1e-3, rtol=0)


def confidence_gap(world, head):
    return 100 * head(world.tested).softmax(1).amax(1).mean().item() - world.accuracy(head)


def test_near_copies_in_one_unit_do_not_inflate_confidence():
    world = World(0)
    features, labels = world.images(3)
    copies = features.repeat(5, 1) + 0.05 * world.noise(150)
    apart, together = (fit_head(copies, labels.repeat(5), units=x) for x in (None, torch.arange(30).repeat(5)))
    assert confidence_gap(world, apart) > 15 and abs(confidence_gap(world, together)) < 8


@pytest.mark.parametrize("each", [1, 4])
def test_labels_do_not_spoil_text_that_separates_close_classes(each):
    """Images vary mostly in directions that say nothing of the class, and that the text does not share."""
    world = World(0)
    world.text = F.pad(torch.eye(CLASSES), (0, WIDTH - CLASSES))
    spread = F.pad(torch.full((CLASSES,), 0.3), (0, WIDTH - CLASSES), value=3.0)

    def images(each):
        labels = torch.arange(CLASSES).repeat(each)
        return world.text[labels] + spread * world.noise(len(labels)), labels

    world.tested, world.truth = images(100)
    alone = world.accuracy(fit_head(*images(0), world.text))
    assert sum(world.accuracy(fit_head(*images(each), world.text)) for _ in range(5)) / 5 > alone - 2


def test_a_first_image_does_not_lower_a_classes_recall_and_a_class_with_none_costs_no_calibration():
    recalls, gaps = [], []
    for world in map(World, range(10)):
        features, labels = world.images(30)
        heads = [
            fit_head(features[rows], labels[rows], world.text) for rows in (labels > 0, labels + torch.eye(300)[0] > 0)
        ]
        recalls.append([(head(world.tested[world.truth == 0]).argmax(1) == 0).float().mean() for head in heads])
        gaps.append(confidence_gap(world, heads[0]))
    none, one = torch.tensor(recalls).mean(0)
    assert one > none - 0.05 and one > 0.5 and abs(sum(gaps) / 10) < 4


def test_arrays_booleans_and_autocast_give_the_same_head():
    features, labels = World(0).images(4)
    expected = fit_head(features, labels % 2)
    with torch.autocast("cpu"):
        found = fit_head(features.double().numpy(), (labels % 2).bool().numpy())
    torch.testing.assert_close(found(features.numpy()), expected(features))
    with pytest.raises(UserError, match="finite"):
        found(features / 0)


def test_clustering_never_changes_a_given_label():
    world = World(0)
    known = F.one_hot(world.truth[:20].roll(1)).float()
    targets = soft_labels(world.tested, known, world.tested @ world.text.T)
    assert torch.equal(targets[:20], known)


def test_useful_text_helps_and_useless_text_does_no_harm():
    gains = []
    for world in map(World, range(10)):
        known = world.images(2)
        plain, *others = (world.accuracy(fit_head(*known, x)) for x in (None, world.text, world.text.roll(1, 0)))
        gains.append([other - plain for other in others])
    useful, useless = torch.tensor(gains).mean(0)
    assert useful > 8 and useless > -1


def test_with_no_images_the_head_is_the_texts_cosines():
    world = World(0)
    cosines = F.cosine_similarity(world.tested[:, None], world.text, dim=2)
    head = fit_head(world.tested[:0], world.truth[:0], world.text)
    torch.testing.assert_close(head(world.tested), 100 * cosines, atol=1e-3, rtol=0)


def test_a_class_with_no_images_is_predicted_from_its_text():
    world = World(0, text_noise=0.3)
    features, labels = world.images(8)
    predicted = fit_head(features[labels != 3], labels[labels != 3], world.text)(world.tested).argmax(1)
    assert (predicted[world.truth == 3] == 3).float().mean() > 0.6 < (predicted == world.truth).float().mean()


@pytest.mark.parametrize("each", [0, 1])
def test_unlabelled_images_help(each):
    world = World(1, text_noise=1.2)
    known, more = world.images(each), world.images(30)[0]
    plain, helped = (world.accuracy(fit_head(*known, world.text, unlabelled=x)) for x in (None, more))
    assert helped > plain + 3


def test_an_ignored_direction_cannot_be_a_shortcut():
    world = World(0)
    (features, labels), marks = world.images(8), world.noise(3)
    mark_of = 3 * world.noise(CLASSES)[:, :3] @ marks
    world.tested = world.tested + mark_of[world.truth.roll(1)]
    plain, blind = (fit_head(features + mark_of[labels], labels, ignore=x) for x in (None, marks))
    assert world.accuracy(plain) < 30 and world.accuracy(blind) > 60
    assert (blind.weight @ marks.T).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("features", "labels", "text", "message"),
    [
        (torch.eye(3), [0, 1], None, "`labels`"),
        (torch.eye(3), [0, 1, 2], torch.eye(3)[:2], "from 0 to 1"),
        (torch.eye(3), [0, 2, 2], None, "each with labelled features"),
        (torch.eye(3), [0, 1, 2], torch.eye(4), "`text`"),
        (torch.eye(3) / 0, [0, 1, 2], None, "`features` must be finite"),
    ],
)
def test_bad_tensors_are_named(features, labels, text, message):
    with pytest.raises(UserError, match=message):
        fit_head(features, torch.tensor(labels), text)


def test_right_labels_seldom_look_wrong_to_a_weak_model():
    draw = torch.Generator().manual_seed(0)
    labels = torch.arange(100).repeat(8)
    features = torch.randn(100, 64, generator=draw)[labels] + 2.5 * torch.randn(800, 64, generator=draw)
    suggested, scores = doubts_of(examples_of(features, labels)[0])
    assert (suggested != labels).float().mean() > 0.5 and (scores > LOOKS_WRONG).float().mean() < 0.04


def test_a_class_that_has_only_text_is_not_turned_away():
    refused = []
    for world in map(World, range(10)):
        features, labels = world.images(20)
        shared = world.noise(1)  # as real features have
        features, labels = (features + shared)[labels > 0], labels[labels > 0]
        landmarks, threshold = landmarks_of(examples_of(features, labels, world.text, text_scale=15)[0])
        new = F.normalize(world.tested[world.truth == 0] + shared)
        refused.append(((new @ landmarks.T).amax(1) < threshold).float().mean())
    assert sum(refused) / 10 < 0.07


@pytest.mark.parametrize("each", [0, 1])
@pytest.mark.parametrize("counts", [[270, *[3] * 9], [300, *[0] * 9], [60] * 5 + [0] * 5])
def test_unlabelled_images_of_few_classes_do_no_harm(each, counts):
    changes = []
    for world in map(World, range(4)):
        known = world.images(each)
        labels = torch.arange(CLASSES).repeat_interleave(torch.tensor(counts))
        pile, again = (world.centres[labels] + 1.5 * world.noise(len(labels)) for _ in range(2))
        plain, helped = (fit_head(*known, world.text, unlabelled=x) for x in (None, pile))
        on_the_pile = [100 * (head(again).argmax(1) == labels).float().mean() for head in (plain, helped)]
        changes.append([world.accuracy(helped) - world.accuracy(plain), on_the_pile[1] - on_the_pile[0]])
    assert torch.tensor(changes).mean(0).min() > -2
