"""What a run gets wrong: accuracy by class and group, confusions, confident mistakes, calibration and coverage.

    langguide evaluate runs/fit/RUN               on the images that the run was scored on
    langguide evaluate runs/fit/RUN new-photos    on another dataset's test split, or on all of it if it has none

It writes one self-contained HTML page, and the same numbers as CSV files beside it. The page's path is printed last.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

from ..data import Reading
from ..data.leaks import unlearned
from ..data.splits import with_fewer_classes
from ..flags.parser import add_settings
from ..model import load_model
from ..records import Record, read_record
from ..report.formats import print_table, write_table
from ..runs.inputs import dataset_as_read, learned_by, read_inputs
from ..scoring import outputs_of
from ..system.cli import Parser
from ..system.devices import choose_device
from ..system.errors import note, printable
from ..system.files import atomic, slug
from ..system.owned import is_ours, own_file, remember
from ..tools.evaluate.images import dataset_for, has_changed, new_images, own_images, relabelled
from ..tools.evaluate.page import render
from ..tools.evaluate.tables import Table, review, shown
from ..tools.fit.doubtful import doubtful_images
from ..train import feed_for


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__, allow_abbrev=False)
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder that a run printed")
    parser.add_argument("dataset", nargs="?", metavar="DATASET", help="as `inspect` reads it (default: the run's)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the page (default: RUN/evaluation-DATASET)")
    add_settings(parser, "device", "data", *Reading._fields, "skip_unreadable")
    parser.set_defaults(data=None)
    return parser.parse_args(argv)


def write_files(folder: Path, page: str, tables: dict[str, Table], may_be_the_users: bool) -> Path:
    """The page and a CSV file for each table. Returns the page's path."""
    named = own_file if may_be_the_users else nullcontext
    groups = folder / "groups.csv"  # an earlier review may have had groups, where this one has none
    if is_ours(groups) or not may_be_the_users:
        groups.unlink(missing_ok=True)
    for name, (header, rows) in tables.items():
        with named(folder / f"{name}.csv") as path:
            write_table(path, header, [[printable(shown(cell)) for cell in row] for row in rows])
            remember(path)
    with named(folder / "index.html") as path, atomic(path) as partial:
        partial.write_text(page, encoding="utf-8")
    return path


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    model = load_model(args.run, choose_device(args.device))
    path = args.run / "result.json"
    record: Record = read_record(path) if path.exists() else {"config": {}, "env": {}}
    config = record["config"]
    data, is_own = dataset_for(args, read_inputs(args.run)[0], config)
    is_changed = is_own and has_changed(data, dataset_as_read(args.run), record, len(model.classes))
    if is_changed:
        note(f"{data.name} has changed since this run, so these may not be the test images of its record")

    if is_own and config.get("keep_classes") and not is_changed:
        data = with_fewer_classes(data, config["keep_classes"])
    learned = learned_by(args.run, config, data)
    was_scored = is_own and config.get("test_images")
    if was_scored and data.official_split and not is_changed and not config.get("val_fraction"):
        learned = learned._replace(images=[])  # copies and units across a given split stay, as in the record
    images = own_images(data, config) if was_scored else new_images(data)
    images = unlearned(images, learned, data.name, "give another DATASET")
    images = relabelled(images, data, model.classes)
    found = review(outputs_of(model, feed_for(model, images)), images, model.classes, data.groups)

    title = f"{model.spec['method']} on {data.name}"
    subtitle = f"{args.run.resolve().name}, with {model.spec['backbone']}"
    has_moved = data.as_read == dataset_as_read(args.run)
    doubts = doubtful_images(args.run, data) if is_own or has_moved else None
    page = render(found, images, model.classes, title, subtitle, doubts)
    folder = args.out or args.run / f"evaluation-{slug(data.name)}"
    path = write_files(folder, page, found.tables, may_be_the_users=bool(args.out))
    summary = found.tables["summary"]
    print_table(summary.header, [list(map(shown, row)) for row in summary.rows], left=0)
    print(printable(str(path)))
