"""The study's jobs: for each, a script and its flags, what it is tuned on, and the arms that are compared."""

from itertools import product
from typing import NamedTuple


class Arm(NamedTuple):
    flags: str
    grid: list[str]  # the settings to try; a tie goes to the earliest
    control: str = ""  # the arm that is this one without the meaning
    closed_form: bool = False  # solved by study/closed_form.py on the script's images, and not trained by the script


class Job(NamedTuple):
    title: str
    script: str
    flags: str
    tune: str  # added for tuning, so that held-out images are scored
    test: str  # added for the test
    arms: dict[str, Arm]  # the first is the script's own baseline


TUNING_SEED = 100
SEEDS = range(5)
CONTROL = {"shuffled": "shuffled text", "orthogonal": "orthogonal vectors"}


def rates(*values: float) -> list[str]:
    return [f"--lr {value}" for value in values]


def with_control(method: str, grid: list[str], control: str = "shuffled") -> dict[str, Arm]:
    name = f"{method}, {CONTROL[control]}"
    return {
        method: Arm(f"--method {method}", grid, name),
        name: Arm(f"--method {method} --text-control {control}", grid),
    }


def frozen_arms(baseline: str, lrs: tuple[float, ...], **weights: tuple[str, float, float]) -> dict[str, Arm]:
    """Six settings an arm: penalties, rates, or the first three rates with each of two weights. `fit` has none."""
    arms = {baseline: Arm("--method baseline", rates(*lrs))}
    arms[RIDGE] = Arm("", [f"--penalty {value}" for value in (1, 0.3, 3, 0.1, 10, 0.03)], closed_form=True)
    for method, (flag, *values) in weights.items():
        arms |= with_control(method, [f"{rate} {flag} {value}" for value, rate in product(values, rates(*lrs[:3]))])
    arms |= with_control("bridge", rates(*lrs))
    arms["fit"] = Arm("--fit", [""], "fit, shuffled text", closed_form=True)
    return arms | {"fit, shuffled text": Arm("--fit --text-control shuffled", [""], closed_form=True)}


RIDGE = "ridge regression"
EXLG, BORLAN = ("--lambda-align", 15, 100), ("--lambda-s", 0.3, 0.03)
FROZEN = "--preset small --freeze --backbone resnet18 --image-size 128"
STEPS = f"{FROZEN} --limit 0 --steps 300 --batch-size 64 --concept-lm bert-base"
SGD, ADAMW = rates(0.03, 0.01, 0.1), rates(1e-3, 3e-4, 3e-3)

JOBS = {
    "celeba": Job(
        "Skewed-CelebA",
        "shortcut",
        "--dataset celeba --preset small --image-size 24 --epochs 8 --batch-size 64",
        "--test-part tune",
        "--test-part rest",
        {
            "baseline": Arm("--method baseline", SGD),
            **with_control("exlg", SGD, "orthogonal"),
            "imlg": Arm("--method imlg", ADAMW, "imlg, no LM block"),
            "imlg, no LM block": Arm("--method imlg --imlg no-block", ADAMW),
        },
    ),
    "celeba-frozen": Job(
        "Skewed-CelebA, pretrained",
        "shortcut",
        f"--dataset celeba {FROZEN} --epochs 8 --batch-size 64",
        "--test-part tune",
        "--test-part rest",
        frozen_arms("baseline", (0.03, 0.01, 0.1, 0.003, 0.001, 0.3)),
    ),
    **{
        f"cifar100-{labels}": Job(
            f"CIFAR-100, {labels} {'label' if labels == 1 else 'labels'} a class",
            "da",
            f"--dataset cifar100 {STEPS} --labels-per-class {labels} --lambda-u 0",
            "--val-fraction 0.05",
            "",
            frozen_arms("baseline", (0.01, 0.03, 0.1, 0.003, 0.005, 0.3), exlg=EXLG, borlan=BORLAN),
        )
        for labels in (1, 4)
    },
    "cifar10-cl": Job(
        "Seq-CIFAR10, buffer 200",
        "cl",
        f"--dataset cifar10 {FROZEN} --limit 2000 --epochs 5 --buffer 200",
        "--val-fraction 0.2",
        "",
        frozen_arms("ER", (0.1, 0.03, 0.3, 0.01, 0.05, 0.2), exlg=("--lambda-align", 50, 5)),
    ),
    "pacs": Job(
        "PACS, from photos",
        "da",
        f"--dataset pacs {STEPS} --source photo",
        "--val-fraction 0.3",
        "",
        frozen_arms("baseline", (0.01, 0.03, 0.1, 0.003, 0.005, 0.3), borlan=BORLAN),
    ),
}
