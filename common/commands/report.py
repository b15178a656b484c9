"""Tables and figures from finished runs.

    langguide report                            a summary of every run in runs/
    langguide report runs --against baseline    and each one's difference from that method, with its interval
    langguide report claims --out results       every claim's verdict; or give a .toml file of your own
    langguide report cells --out results        each published number that has been run at the paper's recipe
    langguide report curves [FOLDER ...]        draws what runs logged as they trained, finished or not
    langguide report table2 --format latex      a table of the papers, beside the published numbers
    langguide report figure5                    writes runs/figures/figure5.png and .pdf

A table's script runs what it needs, and ends with this command.
"""

from pathlib import Path

from ..report import cells, summary, tables
from ..report.curves import draw_curves
from ..report.figures import FIGURES, draw_figure
from ..report.formats import FORMATS, print_table
from ..report.groups import Group, read_groups
from ..report.paper import TABLES
from ..system.cli import Parser
from ..system.errors import UserError, did_you_mean, note

NAMES = ["claims", "cells", "curves", *TABLES, *FIGURES]


def folders_among(words: list[str], out: Path) -> list[Path]:
    """The words that name no report, or else --out. `runs` alone means --out too."""
    paths = [Path(word) for word in words if word not in NAMES and word != "runs" and not word.endswith(".toml")]
    for path in paths:
        if path != out and not path.is_dir():
            choices = ", ".join(NAMES) + did_you_mean(path.name, NAMES)
            raise UserError(f"{str(path)!r} is not a folder or one of: {choices}")
    if len(paths) > 1 and "curves" not in words:
        raise UserError(f"{paths[0]} and {paths[1]} are two folders: give one that holds all the runs")
    return paths or [out]


def print_claims(groups: list[Group], name: str, form: str) -> None:
    """Only this report needs torch: each script says what its arms' settings are."""
    from ..claims.reporting import plans_of, print_verdicts
    from ..claims.spec import built_in, read_file

    print_verdicts(plans_of(built_in() if name == "claims" else read_file(Path(name)), groups), form)


def print_tables(groups: list[Group], names: list[str], form: str) -> None:
    if names and form == "csv":
        print_table(tables.CSV_HEADER, [row for name in names for row in tables.csv_rows(groups, name)], form)
        return
    for place, name in enumerate(names):
        if place:
            print()
        tables.print_paper_table(groups, name, form)


def draw_figures(groups: list[Group], names: list[str], folder: Path) -> None:
    missing = []
    for name in names:
        if drawn := draw_figure(groups, name, folder):
            print(drawn)
        else:
            missing.append(name)
    if missing:
        raise UserError(f"{folder} has no runs for {', '.join(missing)}: start with scripts/{missing[0]}.sh")


def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    about = f"{', '.join(NAMES)}; a folder stands for --out"
    parser.add_argument("what", nargs="*", metavar="NAME_OR_FOLDER", help=about)
    parser.add_argument("--out", type=Path, default=Path("runs"), metavar="DIR", help="holds the runs (default: runs)")
    parser.add_argument("--against", metavar="METHOD", help="add each row's difference from this method")
    parser.add_argument("--format", choices=FORMATS, default="text")
    args = parser.parse_intermixed_args(argv)
    folders = folders_among(args.what, args.out)
    folder = folders[0]
    names = [word for word in args.what if word in NAMES or word.endswith(".toml")]
    if names and args.against:
        raise UserError(f"--against belongs to the summary of runs: leave it out, or leave out {names[0]}")

    if "curves" in names:
        print(*draw_curves(folders, folder if len(folders) == 1 else args.out), sep="\n")
        if names == ["curves"]:
            return
    groups = read_groups(folder)
    if not groups:
        message = f"no finished runs in {folder}: run an experiment first, or give its --out"
        if all(name in FIGURES for name in names):
            raise UserError(message)
        note(message)
    if not names:
        summary.print_summary(groups, args.format, args.against)
    for name in names:
        if name == "cells":
            print_table(cells.HEADER, cells.ledger(groups), args.format, left=len(cells.HEADER))
        elif name == "claims" or name.endswith(".toml"):
            print_claims(groups, name, args.format)
    print_tables(groups, [name for name in names if name in TABLES], args.format)
    draw_figures(groups, [name for name in names if name in FIGURES], folder)
