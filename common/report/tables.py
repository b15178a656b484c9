"""A table of the papers, with our numbers beside the published ones."""

from collections.abc import Iterator
from itertools import zip_longest
from statistics import mean
from typing import Any, NamedTuple

from .best import PROBLEM, contest, winners
from .formats import print_line, print_table, shown_as
from .groups import MARK, Config, Group, Scores, described, mean_and_sd, source_remark, spread
from .paper import TABLES, matches

AVERAGE = "Avg."  # a row or column of this name is the mean of the others
MOST_COLUMNS = 6
CSV_HEADER = ["table", "panel", "row", "column", "mean", "sd", "n", "published", "difference", "comparable", "remark"]
CSV_HEADER += ["at_chance", "published_sd", "published_remark", "diverged"]
Panel = dict[str, Any]


class Result(NamedTuple):
    scores: Scores
    groups: list[Group]  # more than one in an average

    def warnings(self) -> list[str]:
        return [text for group in self.groups for text in group.warnings(self.scores)]

    def count(self, state: str) -> int:
        """The runs in the scores that are `at_chance`, or `diverged`."""
        return sum(seed in self.scores for group in self.groups for seed in getattr(group, state))


Results = dict[tuple[str, bool], Result]  # by remark, and whether comparable


class Cell(NamedTuple):
    wanted: Config
    results: Results
    published: float | None
    deviation: float | None
    quoted: str  # where the paper took the number from, if it did not run it

    def number(self) -> str:
        return " ± ".join(f"{value:.2f}" for value in (self.published, self.deviation) if value is not None)


def averaged(parts: list[Results]) -> Results:
    """The mean of several cells, seed by seed, where all have that seed under the same remark."""
    results = {}
    for key in (key for key in parts[0] if all(key in part for part in parts)):
        line = [part[key] for part in parts]
        seeds = [seed for seed in line[0].scores if all(seed in result.scores for result in line)]
        if seeds:
            scores = {seed: mean(result.scores[seed] for result in line) for seed in seeds}
            results[key] = Result(scores, [group for result in line for group in result.groups])
    return results


def results_for(groups: list[Group], wanted: Config) -> Results:
    if isinstance(wanted.get("source"), list):
        return averaged([results_for(groups, wanted | {"source": source}) for source in wanted["source"]])
    metric = wanted.get("metric", "accuracy")
    return {
        (remark, comparable): Result(scores, [group])
        for group, remark, comparable in matches(groups, {key: wanted[key] for key in wanted if key != "metric"})
        if (scores := group.scores(metric))
    }


def cells_of(groups: list[Group], table: dict[str, Any], panel: Panel) -> dict[tuple[str, str], Cell]:
    """By row and column."""
    shared = table.get("runs", {}) | panel.get("runs", {})
    quoted = table.get("quoted", {"rows": []})
    cells: dict[tuple[str, str], Cell] = {}
    for row, (of_row, numbers) in panel["rows"].items():
        deviations = panel.get("deviations", {}).get(row, [])
        for (column, of_column), published, deviation in zip_longest(table["columns"].items(), numbers, deviations):
            if published == "-":
                continue
            wanted = shared | of_row | of_column
            if AVERAGE in (row, column):
                line = [cell for (r, c), cell in cells.items() if (r == row if column == AVERAGE else c == column)]
                results = averaged([cell.results for cell in line])
            else:
                results = results_for(groups, wanted)
            source = quoted["remark"] if row in quoted["rows"] and column in quoted["columns"] else ""
            cells[row, column] = Cell(wanted, results, published, deviation, source)
    return cells


def methods_of_paper(name: str) -> set[str]:
    """Those in any table of the paper that the table `name` is from."""
    tables = [table for other, table in TABLES.items() if other.startswith("supp_") == name.startswith("supp_")]
    panels = [panel for table in tables for panel in table["panels"]]
    settings = [panel.get("runs", {}) for panel in panels] + [row for p in panels for row, _ in p["rows"].values()]
    return {each["method"] for each in settings if "method" in each}


def panels_of(groups: list[Group], name: str) -> list[Panel]:
    """The table's panels, with rows for each method that has runs and is not the paper's.

    Where the table has a panel for each method, such a method gets a panel instead.
    """
    table = TABLES[name]
    panels = []
    methods = sorted({group.settings["method"] for group in groups} - methods_of_paper(name))

    def has_runs(panel: Panel) -> bool:
        return any(cell.results for cell in cells_of(groups, table, panel).values())

    added = []
    for panel in table["panels"]:
        rows = dict(panel["rows"])
        shared = panel.get("runs", {})
        for method in methods:
            if shared.get("method") == "baseline":
                blank = {row: [of, ["-" if n == "-" else None for n in numbers]] for row, (of, numbers) in rows.items()}
                title = panel["title"].removesuffix("baseline") + method
                added.append({"title": title, "runs": shared | {"method": method}, "rows": blank})
            elif "method" not in shared:
                for of_row, _ in panel["rows"].values():
                    problem = {key: of_row[key] for key in PROBLEM if key in of_row}
                    label = ", ".join([method, *described(problem, list(problem))])
                    if label in panel["rows"] or label == AVERAGE:
                        label += " (ours)"
                    row = {label: [problem | {"method": method}, []]}
                    if label not in rows and has_runs(panel | {"rows": row}):
                        rows |= row
        panels.append(panel | {"rows": rows})
    return panels + [panel for panel in added if has_runs(panel)]


def csv_rows(groups: list[Group], name: str) -> Iterator[list[Any]]:
    """A row for each cell and recipe."""
    for panel in panels_of(groups, name):
        for (row, column), cell in cells_of(groups, TABLES[name], panel).items():
            place = [name, panel.get("title"), row, column]
            published = cell.published
            about = cell.deviation, cell.quoted
            if not cell.results:
                yield [*place, None, None, 0, published, None, None, "missing", None, *about, None]
            for (remark, comparable), result in cell.results.items():
                value, sd = mean_and_sd(result.scores)
                ours = round(value, 4), sd and round(sd, 4), len(result.scores)
                compared = published, published and round(value - published, 4), comparable, remark
                yield [*place, *ours, *compared, result.count("at_chance"), *about, result.count("diverged")]


def best_in(panels: list[dict[tuple[str, str], Cell]]) -> set[tuple]:
    """The numbers to set in bold, each as (panel, row, column, our result's key or None for the published one)."""
    entries: dict[tuple, Any] = {}
    for number, cells in enumerate(panels):
        for (row, column), cell in cells.items():
            field = column, contest(cell.wanted)
            if cell.published is not None:
                entries[number, row, column, None] = field, cell.published
            for (remark, comparable), result in cell.results.items():
                ours = field, comparable, frozenset(contest(group.settings) for group in result.groups)
                entries[number, row, column, (remark, comparable)] = ours, mean(result.scores.values())
    return winners(entries)


def texts_of(cell: Cell, place: tuple, best: set[tuple], marks: dict[str, int], blank: str) -> list[str]:
    """The paper's number or `blank`, then ours and the difference for each recipe. Remarks are numbered in `marks`."""

    def marked(remark: str, text: str) -> str:
        return f"[{marks.setdefault(remark, len(marks) + 1)}] {text}" if remark else text

    texts = [shown_as(marked(cell.quoted, cell.number() or blank), (*place, None) in best)]
    for (remark, comparable), result in cell.results.items():
        ours = f"{spread(result.scores)} ({len(result.scores)})"
        if result.warnings():
            texts.append(f"{MARK} {ours}")
        else:
            texts.append(shown_as(ours, (*place, (remark, comparable)) in best))
        difference = "" if cell.published is None else f"{mean(result.scores.values()) - cell.published:+.2f}"
        texts.append(marked(remark if comparable else f"not comparable with the paper: {remark}", difference))
    return texts if cell.results else [*texts, "missing"]


def lines_of(row: str, columns: list[list[str]]) -> list[list[str]]:
    """A row's lines: the paper's, then ours and the difference for each recipe. Empty lines are left out."""
    lines = list(zip_longest(*columns, fillvalue=""))
    kinds = ["paper", *["ours", "diff"] * len(lines)]
    filled = [[kind, *line] for kind, line in zip(kinds, lines) if any(line)]
    return [["" if place else row, *line] for place, line in enumerate(filled)]


def print_paper_table(groups: list[Group], name: str, form: str) -> None:
    table = TABLES[name]
    panels = panels_of(groups, name)
    marks = dict[str, int]()
    filled = [cells_of(groups, table, panel) for panel in panels]
    best = best_in(filled)
    known = methods_of_paper(name)
    columns = list(table["columns"])
    blocks = -(-len(columns) // MOST_COLUMNS)
    print_line(table["title"], form)
    print_line("Accuracy in %. Ours is the mean ± the sample standard deviation (number of seeds).", form)
    if form == "text":
        print()
    for number, (panel, cells) in enumerate(zip(panels, filled)):
        texts = {
            place: texts_of(cell, (number, *place), best, marks, "lost" if cell.wanted["method"] in known else "")
            for place, cell in cells.items()
        }
        for block in range(blocks):
            shown = columns[block * len(columns) // blocks : (block + 1) * len(columns) // blocks]
            rows = [lines_of(row, [texts.get((row, column), []) for column in shown]) for row in panel["rows"]]
            print_table([panel.get("title", ""), "", *shown], [line for row in rows for line in row], form, left=2)
    results = [result for cells in filled for cell in cells.values() for result in cell.results.values()]
    notes = [f"[{number}] {remark}" for remark, number in marks.items()]
    notes += dict.fromkeys(f"{MARK} {text}" for result in results for text in result.warnings())
    notes += source_remark(group for result in results for group in result.groups)
    for text in notes + table.get("notes", []):
        print_line(text, form)
