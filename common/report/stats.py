"""The one confidence interval of a difference between two settings: Student's t at 95%, paired by seed."""

import math
from statistics import mean, stdev
from typing import NamedTuple

from .groups import Scores


class Difference(NamedTuple):
    """A mean difference and its 95% confidence interval, which is endless for one seed."""

    mean: float
    low: float
    high: float
    seeds: int = 0

    def __str__(self) -> str:
        if self.low == self.high or math.isinf(self.high):
            return f"{self.mean:+.2f}"
        return f"{self.mean:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


def paired(scores: Scores, reference: Scores) -> Difference | None:
    """Of `scores - reference`, over the seeds that both have. None if they share none."""
    from scipy.stats import t

    differences = [scores[seed] - reference[seed] for seed in scores if seed in reference]
    count = len(differences)
    if count == 0:
        return None
    centre = mean(differences)
    margin = float(t.ppf(0.975, count - 1)) * stdev(differences) / count**0.5 if count > 1 else math.inf
    return Difference(centre, centre - margin, centre + margin, count)


def csv_cells(difference: Difference | None) -> list[float | None]:
    """The mean, the interval's ends, and the number of seeds."""
    if not difference:
        return [None, None, None, 0]
    return [round(number, 4) if math.isfinite(number) else None for number in difference]


def coverage(comparisons: int) -> str:
    plural = "is one comparison" if comparisons == 1 else f"are {comparisons} comparisons"
    return f"Each interval is Student's at 95%, paired by seed, and covers the seeds only. There {plural}."
