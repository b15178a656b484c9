"""Measures where `fit` could mislead: uneven unlabelled images, unrelated names, doubted labels, text-only classes.

    python -m benchmarks.bench_few_label_risks --data DIR

DIR is that of bench_few_labels.py, and the samples and draws are the same.
"""

from pathlib import Path
from typing import Any

import torch

from common.runs.environment import environment
from common.system.cli import Parser
from common.system.devices import choose_device, choose_precision, precision_name
from common.system.errors import note, run_command
from common.system.files import write_json
from common.tools.fit.settings import BACKBONE

from . import few_label_page
from .bench_few_labels import DRAWS, by_name, problems_of
from .few_label_data import NEW, RISK_DESIGN, sample
from .few_label_trials import Problem, next_labels, piles, text_only_kept, unrelated_names, wrong_labels


def measured(problem: Problem, others: list[Problem]) -> dict[str, Any]:
    text = torch.cat([other.text for other in others])
    images = torch.cat([other.tested for other in others])

    def advice(seed: int) -> dict[str, float]:
        labels = wrong_labels(problem, seed) | next_labels(problem, seed)
        return labels | unrelated_names(problem, text, seed) | text_only_kept(problem, images, seed)

    return {
        "shots": {shots: by_name(piles(problem, shots, seed) for seed in DRAWS) for shots in (0, 1, 4)},
        "advice": by_name(map(advice, DRAWS)),
    }


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), metavar="DIR")
    root = parser.parse_args().data
    device = choose_device(None)
    problems = problems_of({name: sample(name, root) for name in [*NEW, *RISK_DESIGN]}, BACKBONE, device)
    record: dict[str, Any] = {"format": 1, "backbone": BACKBONE, "datasets": {}}
    for name, problem in problems.items():
        note(name)
        record["datasets"][name] = measured(problem, [other for other in problems.values() if other is not problem])
    record["env"] = environment(device) | {"precision": precision_name(choose_precision("auto", device))}
    write_json(few_label_page.RISKS, record)
    few_label_page.main()


if __name__ == "__main__":
    run_command(main)
