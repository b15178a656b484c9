"""The papers' three largest claims, and the runs that test each. `python -m reproduction.claims NAME` lists them."""

import argparse
from typing import NamedTuple

from common.errors import run_command
from common.report.groups import Group, Settings

from .cells import command


class Arm(NamedTuple):
    settings: Settings  # each has the name of its flag. One that is None or False must not be given
    seeds: tuple[int, ...] = (0,)


class Gain(NamedTuple):
    """A published gain over the baseline, and the arms that measure it and its control."""

    arm: str
    control: str
    published: float


class Claim(NamedTuple):
    title: str
    scale: str  # in a few words, which go wherever its outcome does
    changes: str  # from the paper's recipe
    shared: Settings
    arms: dict[str, Arm]
    gains: list[Gain]
    parts: dict[str, tuple[str, str]]  # what a gain may come from: an arm with it, and one without


CELEBA = Claim(
    title="Skewed-CelebA",
    scale="smaller images",
    changes="The faces are 64 px in place of 96, and the test set is a sample. Its groups are weighted as in the "
    "official test set.\n\n"
    "We found no fault in our code that explains the gaps to the paper. The labels, groups and pixels agree with the "
    "dataset's files, and each run below fits its training set. The training faces are not the paper's, and "
    "the released ImLG [has another form](deviations.md). We have not measured the effect of either.",
    shared={"experiment": "shortcut", "dataset": "celeba", "preset": "paper", "image_size": 64, "epochs": 100},
    arms={
        "baseline": Arm({"method": "baseline", "optimizer": "sgd", "lr": 0.1}),
        "ExLG": Arm({"method": "exlg", "lr": 0.03, "text_control": None}),
        "ImLG": Arm({"method": "imlg", "lr": 1e-4, "imlg": "block", "lm_rand": False}),
        "baseline at ExLG's learning rate": Arm({"method": "baseline", "optimizer": "sgd", "lr": 0.03}),
        "baseline with ImLG's optimiser": Arm({"method": "baseline", "optimizer": "adamw", "lr": 1e-4}),
    },
    gains=[
        Gain("ExLG", control="baseline at ExLG's learning rate", published=72.11 - 61.28),
        Gain("ImLG", control="baseline with ImLG's optimiser", published=75.90 - 61.28),
    ],
    parts={},
)
CELEBA_GROUPS = {"non-blond men": 7535, "blond women": 2480, "blond men": 180, "non-blond women": 9767}

CARS = Claim(
    title="Stanford Cars, 15% of the labels",
    scale="a smaller model and images, 1/27 of the steps",
    changes="A pretrained ResNet-18 at 112 px replaces ResNet-50 at 224 px. It trains for 1,000 steps with a cosine "
    "schedule, in place of 27,000. The images are a copy of the training set at 128 x 96 px. A fixed fifth of them "
    "is the test set, scored on one crop.\n\n"
    "Every arm has the paper's learning rate, 0.001. We chose it and the length on other held-out images "
    "(`--val-fraction 0.2`, one seed). For the baseline, 0.001 beat 0.003 at 300 steps and 0.0003 at 1,000 steps, "
    "and 1,000 steps beat 300. At 0.003, BorLan did not learn. Longer runs were not tried.\n\n"
    "A small gain here does not refute the paper. BorLan learns from its own pseudo-labels, and most of them are "
    "wrong at this accuracy. Our loss, text vectors and training step follow the released code, "
    "apart from the listed [deviations](deviations.md).",
    shared={
        "experiment": "da",
        "dataset": "cars",
        "label_ratio": 0.15,
        "preset": "small",
        "limit": 0,
        "backbone": "resnet18.tv_in1k",
        "image_size": 112,
        "batch_size": 24,
        "augment": "resized-fixmatch",
        "steps": 1000,
        "lr": 0.001,
    },
    arms={
        "baseline": Arm({"method": "baseline", "pseudo_ce": False}, seeds=(0, 1)),
        "baseline with pseudo-labels": Arm({"method": "baseline", "pseudo_ce": True}),
        "BorLan": Arm({"method": "borlan", "concept_lm": "bert-large", "lambda_u": 1, "text_control": None}, (0, 1)),
        "BorLan without unlabelled images": Arm({"method": "borlan", "concept_lm": "bert-large", "lambda_u": 0}),
        "BorLan with shuffled text": Arm(
            {"method": "borlan", "concept_lm": "bert-large", "lambda_u": 1, "text_control": "shuffled"}, seeds=(0, 1)
        ),
        "baseline with plain crops": Arm({"method": "baseline", "pseudo_ce": False, "augment": "resized-crop"}),
    },
    gains=[Gain("BorLan", control="BorLan with shuffled text", published=79.34 - 36.77)],
    parts={
        "the recipe's strong augmentation": ("baseline", "baseline with plain crops"),
        "pseudo-labels alone, with no text": ("baseline with pseudo-labels", "baseline"),
        "the text loss on labelled images": ("BorLan without unlabelled images", "baseline"),
        "the unlabelled images": ("BorLan", "BorLan without unlabelled images"),
        "the meaning of the text": ("BorLan", "BorLan with shuffled text"),
    },
)

CIFAR = Claim(
    title="CIFAR-10, 20% of the labels",
    scale="full size",
    changes="Nothing is changed, so these are published cells too.",
    shared={"experiment": "iid", "dataset": "cifar10", "preset": "paper", "fraction": 0.2, "epochs": 100},
    arms={
        "baseline": Arm({"method": "baseline"}),
        "ExLG": Arm({"method": "exlg", "text_control": None}),
        "ExLG with shuffled text": Arm({"method": "exlg", "text_control": "shuffled"}),
    },
    gains=[Gain("ExLG", control="ExLG with shuffled text", published=84.75 - 79.62)],
    parts={},
)

CLAIMS = {"celeba": CELEBA, "cars": CARS, "cifar10": CIFAR}


def is_arm(group: Group, claim: Claim, arm: Arm) -> bool:
    """A record leaves out a setting that its run did not use, so None, False and 0 are alike here."""
    wanted = claim.shared | arm.settings | {"val_fraction": None}
    if set(group.changed) - wanted.keys():
        return False
    return all((group.settings.get(key) or None) == (value or None) for key, value in wanted.items())


def commands(claim: Claim) -> list[tuple[str, ...]]:
    runs = [(seed, claim.shared | arm.settings) for arm in claim.arms.values() for seed in arm.seeds]
    runs.sort(key=lambda run: run[0])
    return [command(settings, seed) for seed, settings in runs]


def main() -> None:
    parser = argparse.ArgumentParser(prog="claim.sh", description=__doc__)
    parser.add_argument("name", choices=CLAIMS)
    for words in commands(CLAIMS[parser.parse_args().name]):
        print(*words, sep="\t")


if __name__ == "__main__":
    run_command(main)
