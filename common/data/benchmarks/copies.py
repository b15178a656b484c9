"""Finding a dataset's copy under --data. One that cannot be read is named, and stops the download."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...system.errors import UserError
from ..decode import is_dead_link, is_image, walk

ARCHIVE = r"\.(zip|tar|tgz|7z|rar|gz|bz2|xz|zst)(\.\d+)?$"
ARRAYS = r"\.(bin|mat|parquet|arrow|np[yz]|h5|hdf5|pkl)$|batch(_\d|es\.meta)$|^(train|test)$"
# What may follow a dataset's name in the name of its folder or archive.
PACKAGING = (
    r"(dataset|data|images?|imgs|pngs?|jpe?g|raw|master|main|kaggle|copy|v\d|20\d\d"
    r"|batches|python|py|binary|bin|matlab|mat|parquet|zip|tar|tgz|7z|rar|gz|bz2|xz|zst|00\d)*"
)
OR_DOWNLOAD = "To download it instead, give an empty folder as --data"
REPLACE = "Replace it from a sound copy, or give an empty folder as --data to download it again"


def letters(name: str) -> str:
    """What folder names are matched by: "Real World", "Real_World" and "RealWorld" are one."""
    return re.sub(r"[\W_]", "", name.lower())


def is_hidden(path: Path, folder: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)


def folders_named(root: Path, names: Sequence[str]) -> list[Path]:
    """The folders in `root`, and `root` itself, that go by one of `names`."""
    folders = [*sorted(root.glob("*")), root.absolute(), root.resolve()]
    return [folder for name in names for folder in folders if letters(folder.name) == letters(name) and folder.is_dir()]


def locate(root: Path, names: Sequence[str], marker: str) -> Path | None:
    """The folder where the glob `marker` matches: one called `names`, up to two levels inside that, or `root`."""
    searches = [(folder, prefix + marker) for prefix in ("", "*/", "*/*/") for folder in folders_named(root, names)]
    for folder, pattern in [*searches, (root, marker)]:
        for match in sorted(folder.glob(pattern)):
            if not is_hidden(match, folder):
                return match.parents[marker.count("/")]
    return None


def entries_under(root: Path) -> Iterator[Path]:
    """What lies up to three levels under `root`, the shallowest first."""
    for pattern in "*", "*/*", "*/*/*":
        yield from sorted(path for path in root.glob(pattern) if not is_hidden(path, root))


def archive_named(name: str, *roots: Path) -> Path | None:
    return next((path for root in roots for path in entries_under(root) if path.name == name and path.is_file()), None)


def holds_data(path: Path) -> bool:
    """Whether `path` is or holds an image, an array, an archive or a dead link. Notes and lists do not count."""
    if not path.is_dir():
        return is_dead_link(path) or bool(re.search(f"{ARCHIVE}|{ARRAYS}", path.name))
    return any(is_image(name) or holds_data(path / name) for name in walk(path) if name and not name.endswith("/"))


def is_class_folder(path: Path, root: Path) -> bool:
    """Another dataset may have a class that is called `cars`."""
    if path.name.lower() not in ("cars", "cub", "aircraft") or root in (path, path.parent):
        return False
    return any(is_image(file.name) for file in path.glob("*"))


def copy_under(root: Path, names: Sequence[str]) -> Path | None:
    """A folder, archive or link that goes by one of `names`."""
    pattern = re.compile(f"({'|'.join(map(letters, names))}){PACKAGING}")
    for path in [*entries_under(root), root]:
        if pattern.fullmatch(letters(path.absolute().name)) and not is_class_folder(path, root) and holds_data(path):
            return path
    return None


def require_no_copy(root: Path, names: Sequence[str], marker: str) -> None:
    """Refuse to download beside a copy in which the loader found no `marker`. `names` are what it may be called."""
    if listed := locate(root, names, "image_list/train_100.txt"):
        remedy = f"give the folder itself as the dataset, with --class-names if its classes are numbers. {OR_DOWNLOAD}"
        raise UserError(f"{listed} has BorLan's layout, with train, test and image_list: {remedy}")
    copy = copy_under(root, names)
    if not copy:
        return
    require_no_dead_link(copy)
    if re.search(ARCHIVE, copy.name):
        raise UserError(f"{copy} is still packed: unpack it in {root / names[0]}. {OR_DOWNLOAD}")
    if root not in (copy, copy.parent):
        raise UserError(f"{copy} lies deeper than datasets are looked for: give --data {copy.parent}. {OR_DOWNLOAD}")
    if copy != root and (found := locate(copy, [copy.name], marker)):
        raise UserError(f"{found} seems to hold the dataset under another name: give --data {found}. {OR_DOWNLOAD}")
    raise UserError(
        f"{copy} is in another layout, or is incomplete: expected {marker}. Unpack any archive in it. If it holds "
        f"class folders, give that folder in place of the dataset's name. {OR_DOWNLOAD}"
    )


def require_no_dead_link(path: Path) -> None:
    """Refuse a link that leads nowhere, at `path` or above it."""
    for link in filter(is_dead_link, [path, *path.parents]):
        raise UserError(f"{link} is a link to {link.readlink()}, which does not exist: correct the link")
