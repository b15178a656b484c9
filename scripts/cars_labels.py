"""Writes the label file of the scaled-down Cars runs: `python -m scripts.cars_labels FOLDER FILE`.

It needs only the training images and the devkit. Every fifth image of each class becomes a test image.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

from scipy.io import loadmat

from common.system.errors import UserError, run_command
from common.system.files import atomic


def rows_of(devkit: Path) -> list[tuple[str, str, str]]:
    classes = loadmat(devkit / "cars_meta.mat", squeeze_me=True)["class_names"].tolist()
    seen: Counter[str] = Counter()
    rows = []
    for car in loadmat(devkit / "cars_train_annos.mat", squeeze_me=True)["annotations"]:
        name = classes[car["class"] - 1]
        seen[name] += 1
        rows.append((car["fname"], name, "test" if seen[name] % 5 == 0 else "train"))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds cars_train and devkit")
    parser.add_argument("file", type=Path, help="the CSV file to write")
    args = parser.parse_args()
    for needed in ("cars_train", "devkit/cars_meta.mat", "devkit/cars_train_annos.mat"):
        if not (args.folder / needed).exists():
            raise UserError(f"expected {args.folder / needed}: put Stanford Cars there, or correct --data")
    with atomic(args.file) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label", "split"), *rows_of(args.folder / "devkit")])


if __name__ == "__main__":
    run_command(main)
