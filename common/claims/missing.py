"""The published cells that have no record, cheapest first, for scripts/reproduce.sh."""

import argparse
from pathlib import Path

from ..report.cells import at_recipe, runs_of, words_of
from ..report.groups import Config, Group, read_groups
from ..report.paper import TABLES
from ..report.tables import results_for
from ..system.errors import run_command
from .cost import cost_of
from .plan import Job


def baseline_cost(wanted: Config) -> float:
    """Runs are sorted by their baseline's cost, so that the methods of one problem stay together."""
    experiment, *flags = words_of(wanted | {"method": "baseline"})
    return cost_of([Job(experiment, flags, seed=0)]).petaflops


def missing(groups: list[Group], seeds: list[int]) -> list[tuple[str, ...]]:
    """Runs of one cost and problem go seed by seed, so that a stop leaves every method with about as many."""
    runs = []
    for wanted in (wanted for name in TABLES for wanted in runs_of(name)):
        done = {seed for result in at_recipe(results_for(groups, wanted)).values() for seed in result.scores}
        place = baseline_cost(wanted), wanted["dataset"], wanted["experiment"]
        runs += [(place, seed, wanted) for seed in seeds if seed not in done]
    runs.sort(key=lambda run: run[:2])
    return list(dict.fromkeys((*words_of(wanted), "--seed", str(seed)) for _, seed, wanted in runs))


def main() -> None:
    parser = argparse.ArgumentParser(prog="reproduce.sh", description=__doc__)
    parser.add_argument("seeds", type=int, nargs="+", metavar="SEEDS")
    parser.add_argument("--records", type=Path, nargs="+", required=True)
    args = parser.parse_args()
    folders = dict.fromkeys(folder.resolve() for folder in args.records)
    for words in missing(read_groups(*folders), args.seeds):
        print(*words, sep="\t")


if __name__ == "__main__":
    run_command(main)
