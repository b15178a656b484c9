"""The figures of where models look. They are drawn from each method's stored model, on the same test images."""

from pathlib import Path

import torch
from torch import Tensor

from ..data import Dataset
from ..model import Classifier, load_model
from ..runs.inputs import dataset_of_run
from ..scoring.maps import activation_maps, captions_of, examples, grad_cam, overlay
from . import plots
from .groups import Group


def first_models(series: dict[str, Group]) -> tuple[dict[str, Classifier], Dataset]:
    """Each group's first seed, and the dataset."""
    folders = {label: group.folders[min(group.folders)] for label, group in series.items()}
    models = {label: load_model(folder) for label, folder in folders.items()}
    label, group = next(iter(series.items()))
    return models, dataset_of_run(folders[label], group.settings["dataset"])


def draw_grad_cams(path: Path, series: dict[str, Group], title: str) -> None:
    """The input, and a row for each method. Under each map is the class that the model chose."""
    models, data = first_models(series)
    rows: dict[str, Tensor] = {}
    answers = {}
    for label, model in models.items():
        images, chosen = examples(model, data.test, seed=0)
        maps, predicted = grad_cam(model, images)
        rows.setdefault("input", images)
        rows[label] = overlay(images, maps)
        answers[label] = [f"says {model.classes[answer]}" for answer in predicted]
    plots.sheet(path, rows, captions_of(chosen, data), title, answers)


def draw_activations(path: Path, series: dict[str, Group], title: str) -> None:
    """For each of two images, a row for each method. It has the input, and then a column for each block."""
    models, data = first_models(series)
    found = {}
    for label, model in models.items():
        images, _ = examples(model, data.test, seed=0, count=2)
        maps = {block: overlay(images, values) for block, values in activation_maps(model, images).items()}
        found[label] = {"input": images, **maps}
    blocks = list(dict.fromkeys(block for maps in found.values() for block in maps))
    rows = {}
    for place in range(len(images)):
        for label, maps in found.items():
            blank = torch.ones_like(maps["input"])
            rows[f"{label}\nimage {place + 1}"] = torch.stack([maps.get(block, blank)[place] for block in blocks])
    plots.sheet(path, rows, blocks, title)
