"""How a dataset is read, without training: its layout, its images by class, and what is left out.

    langguide inspect my-photos --descriptions my-classes.csv
    langguide inspect labels.csv --images photos --columns path=id label=breed --format csv > listing.csv

Warnings go to stderr, and sound data gets none. --format csv prints a row an image, which is itself a dataset.
"""

import argparse
import re
from collections import Counter

from ..data import NAMES, Dataset, Reading, name_key, read, summary
from ..data.dataset import Row
from ..data.names import as_listed, some
from ..data.rows import rows_of
from ..flags.parser import add_settings
from ..report.formats import print_line, print_table
from ..system.cli import Parser
from ..system.errors import UserError
from ..text.class_text import describe, detailed, meaningless_names


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__, allow_abbrev=False)
    parser.add_argument("dataset", metavar="DATASET", help=f"a folder, a label file, or one of {', '.join(NAMES)}")
    add_settings(parser, "data", *Reading._fields, "skip_unreadable", "descriptions")
    parser.add_argument("--format", choices=["text", "csv"], default="text")
    return parser.parse_args(argv)


def print_listing(data: Dataset) -> None:
    def cell(text: str) -> str | int:
        return int(text) if re.fullmatch("-[1-9][0-9]{0,9}", text) else as_listed(text)  # -1 is no formula

    if data.train.items.ndim > 1:
        raise UserError(f"{data.name} keeps its images in arrays, so there are no files to list: leave out --format")
    print_table(Row._fields[:5], [list(map(cell, row[:5])) for row in rows_of(data)], "csv")


def print_report(data: Dataset, sentences: list[list[str]]) -> None:
    rows = list(rows_of(data))
    splits = [split for split in ("train", "val", "test") if any(row.split == split for row in rows)]

    def counts(field: str, names: list[str]) -> list[list[str]]:
        """Unused rows keep their own spelling of a name."""
        totals = Counter[tuple[str, str]]()
        for (name, split), count in Counter((getattr(row, field), row.split) for row in rows).items():
            totals[name_key(name), split] += count
        return [[f"{totals[name_key(name), split]:,}" for split in splits] for name in names]

    print_line(summary(data))
    print()
    starts = [group[0] if len(group[0]) <= 60 else f"{group[0][:57]}..." for group in sentences]
    by_class = zip(data.classes, starts, counts("label", data.wnids or data.classes))
    print_table(["class", "description", *splits], [[name, text, *cells] for name, text, cells in by_class], left=2)
    for field, names in ("domain", list(data.domains)), ("group", data.groups):
        if names:
            print_table([field, *splits], [[name, *cells] for name, cells in zip(names, counts(field, names))])
    for why, paths in data.left_out.items():
        print_line(f"Left out: {len(paths):,} of the images, {why}: {some(paths, 20)}")
    if not data.left_out:
        print_line("No image is left out.")
    if remark := meaningless_names(data.classes):
        print_line(remark)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    data = read(args.dataset, args.data, args.skip_unreadable, Reading.of(args))
    if args.descriptions == "detailed":  # having none is no fault of the data
        found = detailed(data.name, data.classes, data.wnids)
        sentences = [group or ["(the class name)"] for group in found]
    else:
        sentences = describe(data.name, data.classes, data.wnids, args.descriptions)
    if args.format == "csv":
        print_listing(data)
    else:
        print_report(data, sentences)
