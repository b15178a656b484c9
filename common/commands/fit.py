"""The best classifier that a few images and some words give, with no training loop and nothing to tune.

    langguide fit photos                                       labelled images, as `inspect` reads them
    langguide fit photos --shots 4                             at most four training images a class
    langguide fit --classes cat dog "guinea pig"               no images at all
    langguide fit photos --unlabelled more-photos              learn from unlabelled images too
    langguide fit faces.csv --ignore "blond hair" "dark hair"  name a shortcut, and it is removed

It prints the accuracy beside those of text alone and labels alone, and then the run's folder.
"""

import argparse
from pathlib import Path

from ..data import Reading
from ..flags.parser import add_settings
from ..records import Metrics, Record
from ..report.formats import print_line, print_table
from ..runs import Run
from ..settings import count
from ..system.cli import Parser
from ..tools.fit.run import run_fit
from ..tools.fit.settings import BACKBONE, Fitting


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("dataset", nargs="?", metavar="DATASET", help="class folders, a label file, or a dataset's name")
    add("--shots", type=count, metavar="N", help="at most N training images a class, drawn by --seed; 0 uses only text")
    add("--classes", nargs="+", action="extend", default=[], metavar="NAME", help="classes that have no images")
    add("--descriptions", metavar="FILE", help="a JSON or CSV file of sentences for each class (default: its name)")
    add("--unlabelled", type=Path, metavar="DIR", help="more images of these classes, at any depth")
    add("--ignore", nargs="+", action="append", metavar="PHRASE", help="two or more values of what must not matter")
    add("--no-text", dest="text", action="store_false", help="fit on the labels alone")
    add("--no-test", action="store_true", help="learn from the test images too, for a final model")
    add("--backbone", default=BACKBONE, help=f"a hub id, folder or timm name (default: {BACKBONE}, 1.5 GB)")
    add("--text-control", choices=["shuffled"], help="a control: give the text to the wrong classes")
    add_settings(
        parser.add_argument_group("data"), "data", *Reading._fields, "skip_unreadable", "val_fraction", "limit"
    )
    add_settings(
        parser.add_argument_group("run"), "seed", "out", "overwrite", "device", "precision", "image_size", "lm"
    )
    return parser.parse_args(argv)


def with_interval(metrics: Metrics) -> str:
    return "{:.2f} [{low:.2f}, {high:.2f}]".format(metrics["accuracy"], **metrics["interval"])


def print_scores(record: Record) -> None:
    config = record["config"]
    metrics = record["metrics"]
    learned = f"{record['env']['classes']:,} classes from {config['train_images']:,} labelled images"
    if config["unlabelled_images"]:
        learned += f" and {config['unlabelled_images']:,} unlabelled ones"
    if metrics["accuracy"] is None:
        print_line(f"{learned}. There are no test images: `langguide evaluate RUN DATASET` measures it")
        return

    scored = "held-out training" if config["val_fraction"] else "test"
    print_line(f"{learned}. Accuracy on {config['test_images']:,} {scored} images, with a 95% interval:")
    arms = {"fit": metrics} | {name.replace("_", " "): metrics[name] for name in metrics if name.endswith("_alone")}
    rows = [["accuracy", *map(with_interval, arms.values())]]
    if "groups" in metrics:
        rows += [[f"  {name}", *(f"{x['groups'][name]:.2f}" for x in arms.values())] for name in metrics["groups"]]
        rows.append(["worst group", *(f"{x['worst_group']:.2f}" for x in arms.values())])
    print_table(["", *arms], rows)


def print_next_steps(run: Run) -> None:
    config = run.record["config"]
    if folds := run.record["metrics"].get("cross_validated"):
        images = config["train_images"] + config["test_images"]
        by_unit = ", by unit" if "units_hash" in config else ""
        print_line(f"Cross-validated accuracy over all {images:,} labelled images{by_unit}: {with_interval(folds)}")
        if config["test_images"]:
            print_line("For the final model, add --no-test: it learns from the test images too")
    if (doubtful := run.record["env"].get("doubtful_labels")) is not None:
        print_line(f"Labels that look wrong: {doubtful:,} of {config['train_images']:,}. doubtful.csv ranks them all")
    if (run.folder / "label-next.csv").exists():
        print_line("To label more, fill in label-next.csv from the top, and give it as the dataset")


def main(argv: list[str] | None = None) -> None:
    run = run_fit(Fitting.of(parse(argv)))
    print_scores(run.record)
    print_next_steps(run)
    print(run.folder)
