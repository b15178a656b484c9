"""The papers' cells: the runs that fill each table and figure, and how the finished ones compare.

`python -m common.report.cells NAME` prints an experiment and its flags a line, split by tabs, for scripts/lib.sh.
"""

import sys
from collections.abc import Iterator
from statistics import mean
from typing import NamedTuple

from ..system.files import digest
from .figures import FIGURES
from .groups import Config, Group, spread
from .paper import TABLES
from .stats import paired
from .tables import AVERAGE, Cell, Result, Results, cells_of, results_for

CONTROL = {"text_control": "shuffled"}
MATCH_POINTS = 1
NEAR_POINTS = 3
FEW_SEEDS = 3
HEADER = ["table", "cell", "published", "measured", "seeds", "hardware", "verdict"]


class Entry(NamedTuple):
    table: str  # such as "Table 1"
    name: str
    cell: Cell
    is_average: bool


def entries(groups: list[Group], names: list[str]) -> Iterator[Entry]:
    """Every cell of these tables. One that several print is listed under the first."""
    seen = set()
    for table in (TABLES[name] for name in names):
        for panel in table["panels"]:
            for (row, column), cell in cells_of(groups, table, panel).items():
                if (key := digest(cell.wanted)) not in seen:
                    seen.add(key)
                    name = ", ".join(part for part in (panel.get("title"), column, row) if part)
                    yield Entry(table["title"].partition(":")[0], name, cell, AVERAGE in (row, column))


def runs_of(name: str) -> list[Config]:
    """What a table or figure asks of each run. Tests of a model come last, so that no job waits for it."""
    if name in FIGURES:
        methods = ["baseline", "imlg"] if name == "figure8" else ["baseline", "exlg", "imlg"]
        return [FIGURES[name][1] | {"method": method} for method in methods]
    runs = {}
    for entry in entries([], [name]):
        wanted = {key: value for key, value in entry.cell.wanted.items() if key != "metric"}
        sources = wanted["source"] if isinstance(wanted.get("source"), list) else []
        for run in [wanted | {"source": source} for source in sources] or [wanted]:
            if not entry.is_average:
                runs[digest(run)] = run
    return sorted(runs.values(), key=lambda run: run["experiment"] == "ood")


def words_of(wanted: Config) -> list[str]:
    """An experiment and its flags. A setting has the name of its flag."""
    words = [wanted["experiment"]]
    for key in sorted(wanted.keys() - {"experiment"}):
        words.append("--" + key.replace("_", "-"))
        if wanted[key] is not True:
            words.append(str(wanted[key]))
    return words


def at_recipe(results: Results) -> dict[str, Result]:
    """The results at the paper's recipe, by what tells them apart, such as the copy of the dataset."""
    return {remark: result for (remark, comparable), result in results.items() if comparable}


def verdict(cell: Cell, result: Result) -> str:
    """How near the mean is to the published number. The tolerances are fixed, and are no test of significance."""
    if cell.published is None:
        return "no published number"
    difference = round(mean(result.scores.values()) - cell.published, 2)
    if abs(difference) <= max(MATCH_POINTS, 2 * (cell.deviation or 0)):
        word = "matches"
    elif abs(difference) <= NEAR_POINTS:
        word = "near"
    else:
        word = "higher" if difference > 0 else "lower"
    return f"{word} ({difference:+.2f})"


def control_verdict(control: Result, real: list[Result]) -> str:
    for result in real:
        images = {group.settings["images_hash"] for group in control.groups + result.groups}
        if len(images) == 1 and (difference := paired(control.scores, result.scores)):
            return f"control ({difference.mean:+.2f} from the real text)"
    return "control"


def hardware_of(groups: list[Group]) -> str:
    envs = [record["env"] for group in groups for record in group.records.values()]
    return "; ".join(sorted({", ".join(filter(None, [env.get("hardware"), env.get("precision")])) for env in envs}))


def measured(result: Result, judgement: str) -> list[str]:
    """The columns from `measured` on."""
    if result.warnings():
        judgement += ", has a failed run"
    if len(result.scores) < FEW_SEEDS:
        judgement += ", provisional"
    return [spread(result.scores), str(len(result.scores)), hardware_of(result.groups), judgement]


def ledger(groups: list[Group]) -> list[list[str]]:
    """A row under HEADER for each cell that has run at the paper's recipe, and for its control."""
    rows = []
    for table, name, cell, is_average in entries(groups, list(TABLES)):
        published = (cell.number() or "lost") + (" (quoted)" if cell.quoted else "")
        real = at_recipe(cell.results)
        for remark, result in real.items():
            label = f"{name} ({remark})" if remark else name
            rows.append([table, label, published, *measured(result, verdict(cell, result))])
        controls = {} if is_average else at_recipe(results_for(groups, cell.wanted | CONTROL))
        for remark, result in controls.items():
            label = f"{name}, shuffled text ({remark})" if remark else f"{name}, shuffled text"
            rows.append([table, label, "", *measured(result, control_verdict(result, list(real.values())))])
    return rows


if __name__ == "__main__":
    for wanted in runs_of(sys.argv[1]):
        print(*words_of(wanted), sep="\t")
