"""Skewed-CelebA: in training every man is non-blond and every woman blond; the test set has all four groups."""

from collections import Counter
from pathlib import Path

from ...system.errors import UserError, note
from ..dataset import Dataset, Row, assemble
from ..table import read_list, read_table
from . import hub
from .copies import locate, require_no_copy, require_no_dead_link
from .download import fetch, install, unpack, verify

CLASSES = ["female", "male"]
# Keyed by (male, blond). Training sees the first two.
GROUPS = {(1, 0): "non-blond men", (0, 1): "blond women", (1, 1): "blond men", (0, 0): "non-blond women"}
PER_GROUP = 1000
PARTITIONS = {"1": "train", "2": "test"}  # the paper trains on the official validation partition
FOLDERS = ("celeba", "celeba-dataset")
REPO = "flwrlabs/celeba"
DRIVE_URL = "https://drive.google.com/uc?id="
DRIVE = {  # file: (Google Drive id, MD5)
    "list_attr_celeba.txt": ("0B7EVK8r0v71pblRyaVFSWGxPY0U", "75e246fa4810816ffd6ee81facbd244c"),
    "list_eval_partition.txt": ("0B7EVK8r0v71pY0NSMzRuSXJEVkk", "d32c9cbf5e040fd4025c592c306e6668"),
    "img_align_celeba.zip": ("0B7EVK8r0v71pZjFTYXZWM3FlRnM", "00d2c5bc6d35e252742224ab0c1e8fcb"),
}


def celeba(root: Path, skip_unreadable: bool) -> Dataset:
    if not _locate_files(root) and not hub.locate_parquet(root, FOLDERS, "valid"):
        require_no_copy(root, (*FOLDERS, "img_align_celeba"), "list_attr_celeba.txt")
        _download(root / "celeba")
    if folder := _locate_files(root):
        rows = _official(folder)
        source = "official files"
    else:
        shards = hub.locate_parquet(root, FOLDERS, "valid") or root / "celeba"
        folder = hub.unpacked()
        source = f"hub parquet {REPO}"
        rows = [
            _row(record["path"], split, record["Male"], record["Blond_Hair"], record["name"])
            for name, split in (("valid", "train"), ("test", "test"))
            for record in hub.read_parquet(shards, name, ("Male", "Blond_Hair"))[0]
        ]
    return assemble(folder, _skew(rows), source, skip_unreadable, CLASSES, list(GROUPS.values()))


def _locate_files(root: Path) -> Path | None:
    """The folder of the lists and the images. On Google Drive, they lie in its folders Anno, Eval and Img."""
    folder = locate(root, FOLDERS, "list_attr_celeba.*") or locate(root, FOLDERS, "Anno/list_attr_celeba.*")
    return folder.parent if folder and folder.name == "Anno" else folder


def _part(folder: Path, name: str) -> Path:
    places = (folder / inside / name for inside in ("", "Anno", "Eval", "Img"))
    return next(filter(Path.exists, places), folder / name)


def _row(path: str, split: str, male: bool, blond: bool, name: str = "") -> Row:
    return Row(path, CLASSES[male], split, group=GROUPS[male, blond], name=name)


def _skew(rows: list[Row]) -> list[Row]:
    """The whole test set, and the first images of the two training groups."""
    room = Counter(dict.fromkeys(list(GROUPS.values())[:2], PER_GROUP))
    kept = []
    for row in rows:
        if row.split == "test" or room[row.group] > 0:
            room[row.group] -= row.split == "train"
            kept.append(row)
    return kept


def _official(folder: Path) -> list[Row]:
    file = _part(folder, "list_attr_celeba.txt")
    if file.exists():
        lines = [line for (line,) in read_list(file, "(.+)", "") if not line.isdigit()] or [""]
        header = ["image_id", *lines[0].split()]
        if not {"Male", "Blond_Hair"} <= set(header):
            raise UserError(f"{file} does not name the attributes Male and Blond_Hair: download it again")
        male = header.index("Male")
        blond = header.index("Blond_Hair")
        faces = {c[0]: (c[male], c[blond]) for c in map(str.split, lines[1:]) if len(c) == len(header)}
        partitions = read_list(_part(folder, "list_eval_partition.txt"), r"(\S+)\s+([012])", "000001.jpg 0")
    else:  # Kaggle's copy
        file = _part(folder, "list_attr_celeba.csv")
        table = read_table(file, ("image_id", "Male", "Blond_Hair"))
        faces = {row["image_id"]: (row["Male"], row["Blond_Hair"]) for row in table}
        table = read_table(_part(folder, "list_eval_partition.csv"), ("image_id", "partition"))
        partitions = [(row["image_id"], row["partition"]) for row in table]

    pictures = _part(folder, "img_align_celeba")
    if not pictures.is_dir():
        require_no_dead_link(pictures)
        raise UserError(f"expected the folder {pictures}: unpack img_align_celeba.zip in {folder}")
    if (pictures / pictures.name).is_dir():
        pictures /= pictures.name
    images = pictures.relative_to(folder).as_posix()
    wanted = [(name, PARTITIONS[partition]) for name, partition in partitions if partition in PARTITIONS]
    if absent := [name for name, _ in wanted if name not in faces]:
        raise UserError(f"{file} has no full row for {len(absent):,} images, such as {absent[0]}: download it again")
    return [_row(f"{images}/{name}", split, faces[name][0] == "1", faces[name][1] == "1") for name, split in wanted]


def _download(target: Path) -> None:
    def make(scratch: Path) -> Path:
        folder = scratch / "celeba"
        folder.mkdir(exist_ok=True)
        try:
            for name, (drive_id, md5) in DRIVE.items():
                verify(fetch(DRIVE_URL + drive_id, folder / name, user_agent=None), md5)
        except Exception as error:  # gdown and its HTTP client have error types of their own
            note(f"Google Drive did not give CelebA: {' '.join(str(error).split())[:200]}")
            return hub.snapshot(scratch, REPO, "img_align+identity+attr", ("valid", "test"))
        unpack(folder / "img_align_celeba.zip", folder)
        (folder / "img_align_celeba.zip").unlink()
        return folder

    remedy = (
        f"get {', '.join(DRIVE)} from https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html and unpack them in {target}"
    )
    install(target, ("list_attr_celeba.txt", "valid-*.parquet"), remedy, make)
