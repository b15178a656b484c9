"""Measures `fit` and its peers on the same features, and writes the record and the tables of docs/fit.md.

    python -m benchmarks.bench_few_labels --data DIR

DIR holds `celeba`, and a clone of each repository in few_label_data.py.
"""

from collections.abc import Iterable
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.data import Dataset
from common.model.backbones import own_size
from common.runs.environment import environment
from common.scoring import scores_of
from common.system.cli import Parser
from common.system.devices import choose_device, choose_precision, precision_name
from common.system.errors import note, run_command
from common.system.files import write_json
from common.tools.fit import fit_head
from common.tools.fit.prior import directions_between, language_of
from common.tools.fit.run import frozen_model
from common.tools.fit.settings import BACKBONE
from common.train.features import features_of

from . import few_label_page
from .few_label_data import DESIGN, SOURCES, faces, sample
from .few_label_peers import PEERS, TRANSCLIP
from .few_label_trials import (
    Problem,
    Setting,
    accuracies,
    peer_accuracy,
    rare_classes,
    strangers,
)

SHOTS = (1, 4, 16)
DRAWS = range(5)
OTHER_BACKBONE = "google/siglip-base-patch16-224"


def problems_of(datasets: dict[str, Dataset], backbone: str, device: torch.device) -> dict[str, Problem]:
    model = frozen_model(backbone, own_size(backbone), ["", ""]).to(device)
    language = language_of(backbone, "minilm", device)
    assert language
    problems = {}
    for name, data in datasets.items():
        pool = F.normalize(features_of(model, data.train, choose_precision("auto", device)))
        tested = F.normalize(features_of(model, data.test, choose_precision("auto", device)))
        text = F.normalize(language.vectors(data.classes, [[] for _ in data.classes]))
        problems[name] = Problem(pool, data.train.labels, text, tested, data.test.labels)
    return problems


def best_setting(peer: str, grid: list[Setting], shots: int, problems: list[Problem], draws: range) -> Setting:
    def score(setting: Setting) -> float:
        return mean(peer_accuracy(problem, peer, setting, shots, seed) for problem in problems for seed in draws)

    return max(grid, key=score)


def best_settings(problems: list[Problem]) -> dict[int, dict[str, Setting]]:
    """By shots, and then by peer. TransCLIP is slow, so it is tuned on one draw."""
    settings: dict[int, dict[str, Setting]] = {shots: {} for shots in (0, *SHOTS)}
    for shots in SHOTS:
        for peer, (_, grid) in PEERS.items():
            settings[shots][peer] = best_setting(peer, grid, shots, problems, DRAWS)
    for shots in 0, 1, 4:
        settings[shots]["TransCLIP"] = best_setting("TransCLIP", TRANSCLIP, shots, problems, range(1))
    return settings


def by_name(draws: Iterable[dict[str, float]]) -> dict[str, list[float]]:
    rows = list(draws)
    return {name: [round(float(row[name]), 2) for row in rows] for name in rows[0]}


def measured(problem: Problem, settings: dict[int, dict[str, Setting]], others: Tensor) -> dict[str, Any]:
    def with_peers(shots: int, seed: int) -> dict[str, float]:
        peers = {peer: peer_accuracy(problem, peer, own, shots, seed) for peer, own in settings[shots].items()}
        return accuracies(problem, shots, seed) | peers

    def advice(seed: int) -> dict[str, float]:
        return rare_classes(problem, seed) | strangers(problem, others, seed)

    return {
        "classes": len(problem.text),
        "test_images": len(problem.truth),
        "shots": {shots: by_name(with_peers(shots, seed) for seed in DRAWS) for shots in settings},
        "advice": by_name(map(advice, DRAWS)),
    }


def fit_accuracy(problem: Problem, shots: int) -> float:
    heads = (fit_head(*problem.part(problem.is_drawn(shots, seed)), problem.text) for seed in DRAWS)
    return round(mean(problem.accuracy(head(problem.tested)) for head in heads), 2)


def shortcut_scores(problem: Problem, data: Dataset, hair: Tensor) -> dict[str, Any]:
    pool, labels, text, tested, _ = problem
    heads = {
        "text alone": fit_head(pool[:0], labels[:0], text),
        "labels alone": fit_head(pool, labels),
        "fit": fit_head(pool, labels, text),
        "fit --ignore": fit_head(pool, labels, text, ignore=hair),
    }
    return {arm: scores_of(head(tested).argmax(1), data.test, data) for arm, head in heads.items()}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), metavar="DIR")
    root = parser.parse_args().data
    device = choose_device(None)
    datasets = {name: sample(name, root) for name in SOURCES}
    problems = problems_of(datasets, BACKBONE, device)
    settings = best_settings([problems[name] for name in DESIGN])

    record: dict[str, Any] = {"format": 2, "backbone": BACKBONE, "settings": settings, "datasets": {}, "backbones": {}}
    for name, problem in problems.items():
        note(name)
        others = torch.cat([other.tested for other in problems.values() if other is not problem])
        record["datasets"][name] = measured(problem, settings, others)
    for backbone in BACKBONE, OTHER_BACKBONE:
        design = problems_of({name: datasets[name] for name in DESIGN}, backbone, device)
        scores = {name: {shots: fit_accuracy(x, shots) for shots in (0, *SHOTS)} for name, x in design.items()}
        record["backbones"][backbone] = scores

    celeba = faces(root)[0]
    language = language_of(BACKBONE, "minilm", device)
    assert language
    hair = directions_between(["blond hair", "dark hair"], language)
    record["celeba"] = shortcut_scores(problems_of({"": celeba}, BACKBONE, device)[""], celeba, hair)
    record["env"] = environment(device) | {"precision": precision_name(choose_precision("auto", device))}
    write_json(few_label_page.RECORD, record)
    few_label_page.main()


if __name__ == "__main__":
    run_command(main)
