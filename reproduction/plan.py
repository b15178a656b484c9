"""Prints the runs that the records lack, cheapest first: an experiment and its flags a line, split by tabs."""

import argparse

from common.errors import run_command
from common.report.groups import Group, Settings, read_groups
from common.report.tables import results_for

from .cells import CONTROL, at_recipe, records_folder, run_settings

CONTROLLED = {"experiment": "iid", "dataset": "cifar10", "fraction": 0.02, "method": "exlg"}
# Estimated from each recipe's images, steps and network: millions of 32-pixel images through ResNet-18.
WORK = {"officehome": 1.2, "celeba": 1.8, "cifar10": 5, "cifar100": 5, "aircraft": 19, "cars": 19, "cub": 19}
WORK |= {"domainnet": 23, "dn4il": 27, "tinyimagenet": 40, "imagenet100": 60}


def cost(wanted: Settings) -> float:
    slower = "backbone" in wanted or "teacher" in wanted or wanted["experiment"] == "cl"
    return WORK[wanted["dataset"]] * wanted.get("fraction", 1) * (3 if slower else 1)


def command(wanted: Settings, seed: int) -> tuple[str, ...]:
    """A setting has the name of its flag."""
    words = [wanted["experiment"]]
    for key in sorted(wanted.keys() - {"experiment", "metric"}):
        words.append("--" + key.replace("_", "-"))
        if wanted[key] is not True:
            words.append(str(wanted[key]))
    return *words, "--seed", str(seed)


def missing(groups: list[Group], seeds: list[int]) -> list[tuple[str, ...]]:
    """Runs of one cost and problem go seed by seed, so that a stop leaves every method with about as many."""
    runs = []
    for wanted in [*run_settings(), CONTROLLED | CONTROL]:
        done = {seed for result in at_recipe(results_for(groups, wanted)).values() for seed in result.scores}
        runs += [(wanted, seed) for seed in seeds if seed not in done]
    runs.sort(key=lambda run: (cost(run[0]), run[0]["dataset"], run[0]["experiment"], run[1]))
    return list(dict.fromkeys(command(*run) for run in runs))


def main() -> None:
    parser = argparse.ArgumentParser(prog="reproduce.sh", description=__doc__)
    parser.add_argument("seeds", type=int, nargs="+", metavar="SEEDS")
    for words in missing(read_groups(records_folder()), parser.parse_args().seeds):
        print(*words, sep="\t")


if __name__ == "__main__":
    run_command(main)
