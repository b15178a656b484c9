"""The files under a folder: which are images, and which one an id in a label file means."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path

from ..decode import is_dead_link, is_image, walk
from ..names import as_listed
from ..table import name_key

ODD_ENDING = "not named as JPEG, PNG, WebP, BMP, TIFF, GIF, AVIF or HEIC files are (rename or convert them)"
OTHER_IMAGES = re.compile(
    r"\.(p[pgbn]m|jp2|j2k|jxl|tga|pcx|ico|psd|svg|exr|hdr|dds|qoi|dcm|nii|nii\.gz|fits?|svs|czi|nd2|raw|dng|cr[23]|nef"
    r"|arw|orf|raf|rw2)$"
)
SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0|....ftyp(hei|avi|mif)|.{128}DICM", re.S
)


class Tree:
    """Paths are relative to `folder`. Nothing is listed until it is asked for. `parts` limits it to those folders."""

    def __init__(self, folder: Path, parts: Sequence[str] = ()) -> None:
        self.folder = folder
        self.parts = parts

    @cached_property
    def entries(self) -> list[str]:
        if self.parts:
            return [f"{part}/{path}" for part in self.parts for path in walk(self.folder / part)]
        return list(walk(self.folder))[1:]

    @cached_property
    def images(self) -> list[str]:
        return list(filter(is_image, self.entries))

    @cached_property
    def folders(self) -> list[str]:
        return [path[:-1] for path in self.entries if path.endswith("/")]

    @cached_property
    def others(self) -> list[str]:
        """The files that are not named as images."""
        return [path for path in self.entries if not path.endswith("/") and not is_image(path)]

    @cached_property
    def dead_links(self) -> list[str]:
        """Those that may have led to a folder: they are not hidden, and do not end as a file's name does."""
        paths = [path for path in self.others if not re.search(r"(^|/)\.[^/]*$|\.[a-z][a-z0-9]{0,4}$", path)]
        return [path for path in paths if is_dead_link(self.folder / path)]

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self.images:
            *above, name = keys_of(path)
            for start in range(len(above) + 1):
                for last in name, name.rpartition(".")[0]:
                    paths["/".join([*above[start:], last])].append(path)
        return paths

    @cached_property
    def _folder_keys(self) -> set[str]:
        return {keys_of(path)[-1] for path in self.folders}

    def matches(self, listed: str, whole: bool = False) -> list[str]:
        """The images that share the longest ending with `listed`. With `whole`, that must be all of their path."""
        keys = keys_of(listed)
        for start in range(len(keys)):
            found = self._by_ending.get("/".join(keys[start:]), [])
            entire = [path for path in found if path.count("/") == len(keys) - start - 1]
            if whole or (entire and len(keys) > 1):
                found = entire
            if found:
                if start and not entire and keys[start - 1] in self._folder_keys:
                    return []  # it names a folder that is here, and that lacks the file
                exact = [path for path in found if f"/{listed}".endswith(f"/{path}")]
                return exact if exact and found == entire else found
        return []


_folder_key = cache(lambda name: name_key(as_listed(name)))


def keys_of(path: str) -> list[str]:
    *above, name = (part for part in f"./{path}".split("/") if part)
    return [*(_folder_key(part) for part in above if part != "."), name_key(as_listed(name))]


def advice_for(name: str) -> str:
    """What to say of a file that holds a dataset in a form that is not read; "" for any other."""
    if re.search(r"\.(zip|tar|tgz|7z|rar|gz|bz2|xz|zst)$", name.lower()):
        return "is an archive: unpack it, and give the folder or label file that comes out"
    if name.lower().endswith((".parquet", ".arrow")):
        return (
            "is a Parquet or Arrow file, which is not read: save its images as files, in a folder a class or beside "
            "a CSV file with the columns path and label"
        )
    return ""


def odd_images(folder: Path, paths: Iterable[str]) -> list[str]:
    """Those of these files that are images by their first bytes, or in a format that is not read."""

    def starts_as_one(path: str) -> bool:
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return False
        with open(path, "rb") as file:
            return bool(SIGNATURES.match(file.read(132)))

    paths = (path for path in paths if not os.path.basename(path).startswith("._"))
    return [path for path in paths if OTHER_IMAGES.search(path.lower()) or starts_as_one(os.path.join(folder, path))]
