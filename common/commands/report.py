"""Tables and figures from finished runs.

    langguide report                          a summary of every run in runs/
    langguide report table2 --format latex    a table of the papers, beside the published numbers
    langguide report figure5                  writes runs/figures/figure5.png and .pdf

A table's script runs what it needs, and ends with this command.
"""

from pathlib import Path

from ..cli import Parser
from ..errors import UserError, did_you_mean, note
from ..report import summary, tables
from ..report.figures import FIGURES, draw_figure
from ..report.formats import FORMATS, print_table
from ..report.groups import read_groups
from ..report.paper import TABLES


def main(argv: list[str] | None = None) -> None:
    names = ", ".join([*TABLES, *FIGURES])
    parser = Parser(__doc__)
    parser.add_argument("what", nargs="*", metavar="NAME_OR_FOLDER", help=f"{names}; a folder stands for --out")
    parser.add_argument("--out", type=Path, default=Path("runs"), metavar="DIR", help="holds the runs (default: runs)")
    parser.add_argument("--format", choices=FORMATS, default="text")
    args = parser.parse_intermixed_args(argv)
    chosen, figures = ([name for name in args.what if name in known] for known in (TABLES, FIGURES))
    folder, *others = [Path(name) for name in args.what if name not in chosen + figures] or [args.out]
    for path in folder, *others:
        if path != args.out and not path.is_dir():
            raise UserError(
                f"{str(path)!r} is not a folder or one of: {names}{did_you_mean(path.name, TABLES | FIGURES)}"
            )
    if others:
        raise UserError(f"{folder} and {others[0]} are two folders: give one that holds all the runs")

    groups = read_groups(folder)
    if not groups:
        message = f"no finished runs in {folder}: run an experiment first, or give its --out"
        if not chosen:
            raise UserError(message)
        note(message)
    if not chosen and not figures:
        if args.format == "csv":
            print_table(summary.CSV_HEADER, list(summary.csv_rows(groups)), "csv")
        else:
            summary.print_summary(groups, args.format)
    elif chosen and args.format == "csv":
        print_table(tables.CSV_HEADER, [row for name in chosen for row in tables.csv_rows(groups, name)], "csv")
    else:
        for place, name in enumerate(chosen):
            if place:
                print()
            tables.print_paper_table(groups, name, args.format)
    missing = []
    for name in figures:
        if drawn := draw_figure(groups, name, folder):
            print(drawn)
        else:
            missing.append(name)
    if missing:
        raise UserError(f"{folder} has no runs for {', '.join(missing)}: start with scripts/{missing[0]}.sh")
