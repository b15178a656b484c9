"""What `langguide COMMAND` runs: a script, or the module here of that name. Listing them needs no torch."""

import runpy
import sys
from pathlib import Path

EXPERIMENTS = {
    "iid": "classification and sample efficiency",
    "ood": "ImageNet-R, -A and -O",
    "shortcut": "Skewed-CelebA and Tinted-CIFAR10",
    "texture": "stylised test images",
    "pgd": "adversarial attacks",
    "cl": "continual learning",
    "da": "few labels and new domains",
}
TOOLS = {
    "inspect": "how a dataset is read, and what is wrong with it",
    "describe": "class descriptions: a prompt for any chat model, or one model's answers",
    "fit": "a classifier from a few images and some words, with no training loop",
    "compare": "whether language helps on your images",
    "evaluate": "a page of a run's mistakes, confusions and calibration",
    "export": "a run's model as one ONNX file",
    "predict": "classify images with a trained run",
    "verify": "whether a method works: tuned arms, seeds, controls and a verdict",
    "report": "tables and figures from finished runs",
    "sweep": "run a list of experiments, one a GPU",
    "prepare": "fetch data and fill the caches, for nodes with no network",
    "cka": "feature similarity between domains, and against text",
    "text-figures": "t-SNE and class similarity of a language model's text space",
}


def run_experiment(name: str, argv: list[str]) -> None:
    """`python exp_NAME.py ARGV`. Installed, the scripts are in the package; in a checkout they are beside it."""
    package = Path(__file__).resolve().parents[1]
    script = f"exp_{name}"
    sys.argv = [f"langguide {name}", *argv]
    if (package / f"{script}.py").exists():
        script = f"{package.name}.{script}"
    else:
        sys.path.insert(0, str(package.parent))
    runpy.run_module(script, run_name="__main__", alter_sys=True)
