"""The settings that an arm tries on held-out images: six, and then two beyond the best of those."""

import math
from itertools import product

from ..methods import REGISTRY, own_flags
from ..settings import Settings
from .spec import Arm, GridPoint

RATES = (1, 1 / 3, 3, 1 / 10, 10, 1 / 30)  # multiples of the recipe's. A tie goes to the earliest
WEIGHTS = (1, 1 / 3)
STEP = 3
WIDER = 2  # settings


def rounded(number: float) -> float:
    return float(f"{number:.2g}")


def multiples(value: float, factors: tuple[float, ...]) -> list[float]:
    """The recipe's own value stays exactly as it is."""
    return [value if factor == 1 else rounded(value * factor) for factor in factors]


def points(axes: dict[str, list]) -> list[GridPoint]:
    """Every combination. The first axis changes fastest."""
    names = [name.replace("-", "_") for name in axes]
    return [dict(zip(names, reversed(values))) for values in product(*reversed(axes.values()))]


def weight_of(arm: Arm, args: Settings) -> str | None:
    method = REGISTRY[args.method]
    floats = [name for name in own_flags(method) if isinstance(getattr(args, name), float) and getattr(args, name)]
    return arm.weight or method.weight or next(iter(floats), None)


def first_grid(arm: Arm, args: Settings, adamw_rate: float) -> list[GridPoint]:
    """`args` are the arm's untuned settings. An arm with no language may take ImLG's optimiser and rate."""
    if arm.grid or arm.solver:
        return points(arm.grid or {})
    if declared := REGISTRY[args.method].grid:
        return points(declared)
    rates = multiples(args.lr, RATES)
    if weight := weight_of(arm, args):
        return points({"lr": rates[:3], weight: multiples(getattr(args, weight), WEIGHTS)})
    if args.method == "baseline" and args.optimizer == "sgd":
        with_adamw: dict[str, list] = {"lr": multiples(adamw_rate, RATES[:3]), "optimizer": ["adamw"]}
        return points({"lr": rates[:3]}) + points(with_adamw)
    return points({"lr": rates})


def widened(grid: list[GridPoint], best: GridPoint) -> list[GridPoint]:
    """Settings past each edge of the grid that `best` lies on. If it lies on none, they are close to it instead."""
    numbers = [name for name, value in best.items() if not isinstance(value, str) and value]
    alike = [setting for setting in grid if setting.get("optimizer") == best.get("optimizer")]
    outwards = {}
    for name in numbers:
        tried = [setting[name] for setting in alike]
        if min(tried) < max(tried) and best[name] in (min(tried), max(tried)):
            outwards[name] = STEP if best[name] == max(tried) else 1 / STEP

    moves = [(name, factor**power) for power in (1, 2) for name, factor in outwards.items()]
    moves += [(name, factor) for name in numbers for factor in (math.sqrt(STEP), 1 / math.sqrt(STEP), 1.3, 1 / 1.3)]
    new: list[GridPoint] = []
    for name, factor in moves:
        value = rounded(best[name] * factor)
        setting = best | {name: round(value) if value >= 1 and isinstance(best[name], int) else value}
        if setting not in grid + new:
            new.append(setting)
    return new[:WIDER]
