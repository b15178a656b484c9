"""What the few-label benchmark measures on one dataset, for one draw of its labelled images. All are percentages."""

from typing import NamedTuple

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from common.data.splits import rank_in_class
from common.scoring import percent
from common.text.controls import derangement
from common.tools.evaluate.tables import calibration, calibration_error
from common.tools.fit import fit_head
from common.tools.fit.doubtful import LOOKS_WRONG, doubts_of
from common.tools.fit.familiarity import landmarks_of
from common.tools.fit.head import examples_of
from common.tools.fit.label_next import labelling_order

from .few_label_data import POOL
from .few_label_peers import PEERS, transclip

TAIL = 12  # in a long tail, the commonest class has this many times the images of the rarest
PILE = 300  # unlabelled images in an uneven pile
Setting = dict[str, float]


class Problem(NamedTuple):
    pool: Tensor
    labels: Tensor
    text: Tensor
    tested: Tensor
    truth: Tensor

    def is_drawn(self, shots: int | Tensor, seed: int) -> Tensor:
        """What `fit --shots SHOTS --seed SEED` learns from."""
        return rank_in_class(self.labels, seed) < shots

    def part(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.pool[rows], self.labels[rows]

    def accuracy(self, logits: Tensor) -> float:
        return percent(logits.argmax(1) == self.truth)


def shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def peer_accuracy(problem: Problem, peer: str, setting: Setting, shots: int, seed: int) -> float:
    """TransCLIP gets the test images among its unlabelled ones, as in its paper. No other method does."""
    drawn = problem.is_drawn(shots, seed)
    if peer == "TransCLIP":
        query = torch.cat([problem.tested, problem.pool[~drawn]])
        known, labels = problem.part(drawn)
        return problem.accuracy(transclip(known, labels, problem.text, query, **setting)[: len(problem.truth)])
    return problem.accuracy(PEERS[peer][0](*problem.part(drawn), problem.text, problem.tested, **setting))


def accuracies(problem: Problem, shots: int, seed: int) -> dict[str, float]:
    _, _, text, tested, truth = problem
    known = problem.part(problem.is_drawn(shots, seed))
    heads = {"fit": fit_head(*known, text)}
    if shots:
        heads["no text"] = fit_head(*known)
        heads["shuffled"] = fit_head(*known, text[derangement(len(text), seed)])
    found = {arm: problem.accuracy(head(tested)) for arm, head in heads.items()}
    found["text alone"] = problem.accuracy(tested @ text.T)
    confidence, predicted = heads["fit"](tested).softmax(1).max(1)
    found["calibration error"] = calibration_error(calibration(predicted == truth, confidence))
    return found


def mixes(classes: int, seed: int) -> dict[str, Tensor]:
    """How common each class is, in each of the uneven piles."""
    place = shuffled(classes, seed)
    return {
        "long tail": TAIL ** (-place / (classes - 1)),
        "half absent": (place < classes / 2).float(),
        "nine tenths": torch.where(place == 0, 9.0 * (classes - 1), 1.0),
        "one class": (place == 0).float(),
    }


def piles(problem: Problem, shots: int, seed: int) -> dict[str, float]:
    """What unlabelled images add. The even pile is the pool's rest. The others come from it, with repeats.

    The gain is on test images that count as often as their class does in the pile, and then on all alike.
    """
    pool, labels, text, tested, truth = problem
    drawn = problem.is_drawn(shots, seed)
    known = problem.part(drawn)

    def hits(unlabelled: Tensor | None) -> Tensor:
        return (fit_head(*known, text, unlabelled=unlabelled)(tested).argmax(1) == truth).float()

    plain = hits(None)
    found = {"fit": percent(plain), "even": percent(hits(pool[~drawn]) - plain)}
    for name, share in mixes(len(text), seed).items():
        draw = torch.Generator().manual_seed(seed)
        gains = hits(pool[torch.multinomial(share[labels] * ~drawn, PILE, replacement=True, generator=draw)]) - plain
        found[name] = percent(gains * share[truth] / share[truth].mean())
        found[f"{name}, even test"] = percent(gains)
    return found


def unrelated_names(problem: Problem, others: Tensor, seed: int) -> dict[str, float]:
    """What the text of other datasets' classes adds to no text, by the number of shots."""
    text = others[shuffled(len(others), seed)[: len(problem.text)]]
    found = {}
    for shots in 1, 4, 16:
        known = problem.part(problem.is_drawn(shots, seed))
        misled, plain = (problem.accuracy(fit_head(*known, words)(problem.tested)) for words in (text, None))
        found[f"unrelated, {shots}"] = misled - plain
    return found


def text_only_kept(problem: Problem, others: Tensor, seed: int) -> dict[str, float]:
    """At four images a class, with a fifth left only their text: what --abstain does to those, and to `others`."""
    bare = shuffled(len(problem.text), 0)[seed % len(problem.text) :: 5]
    features, labels = problem.part(problem.is_drawn(4, seed) & ~torch.isin(problem.labels, bare))
    landmarks, threshold = landmarks_of(examples_of(features, labels, problem.text)[0])
    own = problem.tested[torch.isin(problem.truth, bare)]
    return {
        "text-only kept": percent((own @ landmarks.T).amax(1) >= threshold),
        "others refused": percent((others @ landmarks.T).amax(1) < threshold),
    }


def rare_classes(problem: Problem, seed: int) -> dict[str, float]:
    """A fifth of the classes have 0, 1 or 4 images, and the others have all of theirs."""
    classes = len(problem.text)
    rare = shuffled(classes, 0)[seed % classes :: 5]
    is_rare = torch.isin(problem.truth, rare)
    found = {}
    for images in 0, 1, 4:
        drawn = problem.is_drawn(torch.where(torch.isin(problem.labels, rare), images, POOL), seed)
        predicted = fit_head(*problem.part(drawn), problem.text)(problem.tested[is_rare]).argmax(1)
        found[f"recall, {images}"] = percent(predicted == problem.truth[is_rare])
    return found


def wrong_labels(problem: Problem, seed: int) -> dict[str, float]:
    """At four images a class, a tenth of the labels are changed to another class at random."""
    features, labels = problem.part(problem.is_drawn(4, seed))
    classes = len(problem.text)
    wrong = shuffled(len(labels), seed)[: round(len(labels) / 10)]
    steps = torch.randint(1, classes, wrong.shape, generator=torch.Generator().manual_seed(seed))
    planted = labels.index_put((wrong,), (labels[wrong] + steps) % classes)
    _, scores = doubts_of(examples_of(features, planted, problem.text)[0])
    _, clean_scores = doubts_of(examples_of(features, labels, problem.text)[0])
    return {
        "wrong labels found": percent(torch.isin(wrong, scores.topk(len(labels) // 5).indices)),
        "wrong labels doubted": percent(scores[wrong] > LOOKS_WRONG),
        "right labels doubted": percent(clean_scores > LOOKS_WRONG),
    }


def next_labels(problem: Problem, seed: int) -> dict[str, float]:
    """From one image a class to three times as many labels. The images that are left stay as unlabelled ones."""
    drawn = problem.is_drawn(1, seed)
    rest = (~drawn).nonzero()[:, 0]
    more = 2 * len(problem.text)
    orders = {
        "labelled in order": labelling_order(problem.pool[drawn], problem.pool[rest], more),
        "labelled at random": shuffled(len(rest), seed),
    }
    found = {}
    for name, order in orders.items():
        known = drawn.index_fill(0, rest[order[:more]], True)
        head = fit_head(*problem.part(known), problem.text, unlabelled=problem.pool[~known])
        found[name] = problem.accuracy(head(problem.tested))
    return found


def strangers(problem: Problem, others: Tensor, seed: int) -> dict[str, float]:
    """At four images a class: against the images of `others`, and against a held-back half of the classes."""
    features, labels = problem.part(problem.is_drawn(4, seed))
    landmarks, threshold = landmarks_of(examples_of(features, labels, problem.text)[0])
    own = (problem.tested @ landmarks.T).amax(1)
    foreign = (others @ landmarks.T).amax(1)

    kept = shuffled(len(problem.text), seed)[::2].sort().values
    rows = torch.isin(labels, kept)
    half, _ = landmarks_of(examples_of(features[rows], torch.searchsorted(kept, labels[rows]), problem.text[kept])[0])
    return {
        "AUROC, other datasets": 100 * roc_auc_score([1] * len(own) + [0] * len(foreign), torch.cat([own, foreign])),
        "AUROC, held back": 100 * roc_auc_score(torch.isin(problem.truth, kept), (problem.tested @ half.T).amax(1)),
        "own kept": percent(own >= threshold),
        "others refused": percent(foreign < threshold),
    }
