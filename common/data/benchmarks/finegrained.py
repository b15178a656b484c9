"""The fine-grained datasets: CUB-200-2011, Stanford Cars and FGVC Aircraft."""

from pathlib import Path
from typing import Any

from ...system.errors import UserError, note
from ...system.files import cache_dir
from ..dataset import Dataset, Row, assemble
from ..table import read_list
from . import hub
from .copies import OR_DOWNLOAD, REPLACE, locate, require_no_copy
from .download import download_file, obtain

CUB = ("https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz", "97eceeb196236b17998738112f37df78")
AIRCRAFT = (
    "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
    "d4acdd33327262359767eeaa97a4f732",
)
CARS_REPO = "tanganke/stanford_cars"
CARS_PARTS = ("stanford_car", "cars196", "cars_train", "car_ims", "car_data")  # what other copies go by
# The devkit's list of names and its SHA-256. The official host is gone, so this is a copy.
CARS_META = (
    "https://raw.githubusercontent.com/foamliu/Car-Recognition/6dabe7b9a0476a93841de99f08d0f6a57da435bb"
    "/devkit/cars_meta.mat",
    "fe43dfda289448f97c25b09e09fafc0414e22fc4143831537780884a0a5f4a1a",
)


def cub(root: Path, skip_unreadable: bool) -> Dataset:
    folder = obtain(root, ("CUB_200_2011", "cub", "cub200"), "image_class_labels.txt", *CUB)

    def by_id(name: str, value: str, example: str) -> dict[str, str]:
        return dict(read_list(folder / name, rf"(\d+)\s+{value}", f"1 {example}"))

    classes = by_id("classes.txt", r"(?:\d+\.)?(.+)", "001.Black_footed_Albatross")
    paths = by_id("images.txt", "(.+)", "001.Black_footed_Albatross/1.jpg")
    labels = by_id("image_class_labels.txt", r"(\d+)", "1")
    is_train = by_id("train_test_split.txt", "([01])", "0")
    if not (paths.keys() == labels.keys() == is_train.keys() and set(labels.values()) <= classes.keys()):
        raise UserError(f"the four lists in {folder} disagree, so one is cut short. {REPLACE}")
    rows = [Row(f"images/{paths[i]}", classes[labels[i]], "train" if is_train[i] == "1" else "test") for i in paths]
    return assemble(folder, rows, "official files", skip_unreadable, list(classes.values()))


def aircraft(root: Path, skip_unreadable: bool) -> Dataset:
    folder = obtain(root, ("fgvc-aircraft-2013b", "fgvc-aircraft", "aircraft"), "data/variants.txt", *AIRCRAFT) / "data"
    classes = [name for (name,) in read_list(folder / "variants.txt", "(.+)", "707-320")]
    rows = [
        Row(f"images/{image}.jpg", variant, split)
        for part, split in (("trainval", "train"), ("test", "test"))
        for image, variant in read_list(folder / f"images_variant_{part}.txt", r"(\d+)\s+(.+)", "1025794 707-320")
    ]
    return assemble(folder, rows, "official files", skip_unreadable, classes)


def cars(root: Path, skip_unreadable: bool) -> Dataset:
    names = ("stanford_cars", "cars")
    splits = ("train", "test")
    rows = []
    folder = locate(root, names, "devkit/cars_meta.mat")
    shards = hub.locate_parquet(root, names, "train")
    if folder and (not shards or (folder / "cars_train").is_dir()):
        classes = _mat(folder / "devkit/cars_meta.mat", "class_names").tolist()
        tests = [folder / inside / "cars_test_annos_withlabels.mat" for inside in ("devkit", "")]
        files = (folder / "devkit/cars_train_annos.mat", tests[0] if tests[0].exists() else tests[1])
        for split, file in zip(splits, files):
            images = (
                f"cars_{split}/cars_{split}" if (folder / f"cars_{split}/cars_{split}").is_dir() else f"cars_{split}"
            )
            cars = _mat(file, "annotations")
            if "class" not in cars.dtype.names:
                raise UserError(f"{file} holds no labels. {REPLACE}")
            rows += [Row(f"{images}/{car['fname']}", classes[car["class"] - 1], split) for car in cars]
        return assemble(folder, rows, "official files", skip_unreadable, classes)

    if not shards:
        require_no_copy(root, (*names, *CARS_PARTS), "devkit/cars_meta.mat")
        shards = hub.download_parquet(root / names[0], CARS_REPO, "data", splits)
    for split in splits:
        records, classes = hub.read_parquet(shards, split, ["label"], need_names=False)
        rows += [Row(r["path"], str(r["label"]), split, name=f"cars_{split}/{r['name']}") for r in records]
    if not classes or all(name.isdigit() for name in classes):
        meta = locate(root, names, "cars_meta.mat")
        rows, classes = _named_cars(rows, shards, (meta or cache_dir()) / "cars_meta.mat")
    return assemble(hub.unpacked(), rows, f"hub parquet {CARS_REPO}", skip_unreadable, classes)


def _named_cars(rows: list[Row], shards: Path, meta: Path) -> tuple[list[Row], list[str]]:
    """For a copy that has only numbers. The hub's count from 0, in the order of the devkit's list `meta`."""
    note(f"{shards} does not name its classes: taking them to be in the order of the devkit's {meta}")
    if not meta.exists():
        download_file(meta, *CARS_META)
    classes = _mat(meta, "class_names").tolist()
    by_number = {str(number): name for number, name in enumerate(classes)}
    if {row.label for row in rows} != by_number.keys():
        raise UserError(
            f"the labels in {shards} are not the numbers 0 to {len(classes) - 1}, so {meta} cannot name them. "
            f"{OR_DOWNLOAD}"
        )
    return [row._replace(label=by_number[row.label]) for row in rows], classes


def _mat(file: Path, variable: str) -> Any:
    from scipy.io import loadmat

    try:
        with file.open("rb") as stream:
            return loadmat(stream, squeeze_me=True)[variable]
    except Exception as error:  # a damaged file can raise anything
        raise UserError(f"expected a MATLAB file at {file} ({error}): put it there. {OR_DOWNLOAD}") from None
