"""Image files: finding them, checking them and turning them into pixels."""

import hashlib
import io
import os
import re
import struct
import sys
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

from ..system.errors import UserError, note
from ..system.files import cache_dir, digest, is_intact, save_array, write_entry
from .resizing import SQUASH, Resizing, resize
from .table import name_key

MAX_PIXELS = 80_000_000
CACHE_FORMAT = 4  # of what is remembered of checked files
CHUNK = 64  # images that a thread or process takes at a time
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".heic", ".heif", ".avif")
UPRIGHT = {  # by EXIF orientation
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# Forked workers share the images' arrays, and are this process's own children. Where forking is unsafe, threads do the
# work: a spawned worker would first run the user's script again.
CAN_FORK = sys.platform == "linux"
FEWEST_LEVELS = 16  # of the 256 that are kept of a 16-bit image
JUNK = ("__MACOSX", "@eaDir")  # and every name that starts with a dot


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Every file, and every folder with a final slash, as sorted relative paths. No link is followed back up."""
    real = folder.resolve()
    if any(parent.is_relative_to(real) for parent in above):
        return
    yield ""
    entries = [(e.name, e.is_dir()) for e in os.scandir(folder) if e.name not in JUNK]
    files = [name for name, is_dir in entries if not is_dir]
    yield from sorted(files, key=lambda name: (unicodedata.normalize("NFC", name), name))
    children = [name for name, is_dir in entries if is_dir and not name.startswith(".")]
    for child in sorted(children, key=lambda name: (name_key(name), name)):
        yield from (f"{child}/{path}" for path in walk(folder / child, (*above, real)))


def is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES) and not path.rpartition("/")[2].startswith(".")


def is_dead_link(path: Path) -> bool:
    return path.is_symlink() and not os.path.exists(path)


def scan(folder: Path) -> Iterator[str]:
    """Every image under `folder` as a relative path, sorted."""
    return filter(is_image, walk(folder))


def find_images(paths: Sequence[Path]) -> list[Path]:
    """The given files, and the images at any depth in the given folders."""
    found = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist: give an image file or a folder of images")
        images = [path / name for name in scan(path)] if path.is_dir() else [path]
        if not images:
            raise UserError(f"{path} holds no images ({', '.join(FORMATS)})")
        found += images
    return found


def formats_for(data: bytes) -> tuple[str, ...]:
    """HEIC's plugin takes a while to import, so it is loaded with the first file that may need it."""
    if data[4:8] != b"ftyp":
        return FORMATS[:-2]
    from pillow_heif import register_heif_opener

    register_heif_opener()
    return FORMATS


def decode(data: bytes, size: int) -> Image.Image:
    """Upright 8-bit RGB on a white ground. A JPEG is shrunk while decoding, but stays 4 times `size` or more."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=formats_for(data))
    except UnidentifiedImageError:
        raise ValueError(f"not an image in a supported format ({', '.join(FORMATS)})") from None
    except Image.DecompressionBombError:
        raise ValueError(f"over the limit of {MAX_PIXELS:,} pixels") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    is_deep = any(re.search(";16[BLN]", str(tile[3])) for tile in getattr(image, "tile", ()))
    _, extent = image.draft(None, (4 * size, 4 * size)) or (None, None)  # its last row and column may be partial
    is_turned = turn_of(image) is not None
    if is_deep and image.mode in ("RGB", "RGBA"):  # Pillow has kept only the high bytes
        require_contrast(np.asarray(image)[..., :3])
    image = as_rgb(image)
    image.info["extent"] = None if is_turned else extent
    return image


def require_contrast(high_bytes: np.ndarray) -> None:
    """A file does not say how many of its 16 bits are in use, and a guess for each would change their brightness."""
    if np.ptp(high_bytes) < FEWEST_LEVELS:
        raise ValueError("it uses 12 or fewer of its 16 bits, so it would be nearly blank; scale it to 8 or 16 bits")


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """What makes the image upright, by its EXIF tag. ImageOps.exif_transpose fails on odd tags."""
    image.load()
    with suppress(SyntaxError, struct.error):  # damaged EXIF data does not make the pixels unreadable
        if turn := UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1)):
            return Image.Transpose[turn]
    return None


def as_rgb(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB on a white ground."""
    if image.mode in ("I", "F"):
        raise ValueError("signed, 32-bit or floating-point pixels have no fixed range; save them as 8 or 16 bits")
    turn = turn_of(image)
    if turn is not None:
        image = image.transpose(turn)
    if image.mode.startswith("I;16"):  # convert() would clip at 255
        values = np.asarray(image)
        if np.ptp(values):  # a flat image loses nothing
            require_contrast(values >> 8)
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(path: Path | str, size: int, resizing: Resizing = SQUASH) -> Tensor:
    """One file as uint8 [3, size, size]."""
    try:
        image = decode(Path(path).read_bytes(), resizing.outer_size(size))
    except Exception as error:  # Pillow's decoders raise many types
        raise UserError(f"cannot read the image {path}: {error}") from None
    return torch.from_numpy(resize(image, size, resizing).copy())


def content_hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def progress(count: int, what: str) -> tqdm:
    bar = tqdm(total=count, desc=what, unit=" images", delay=2, leave=False, disable=None)
    if bar.disable and count >= 10_000:
        note(f"{what} {count:,} images")
    return bar


def in_threads(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`work` on each item, in order, and a few items ahead. Pillow decodes outside the interpreter lock."""
    threads = min(torch.get_num_threads(), 16)
    ahead: deque[Future] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def in_parallel(work: Callable[[range], None], count: int, what: str) -> None:
    """Call `work` on chunks of range(count) in threads."""
    chunks = [range(start, min(start + CHUNK, count)) for start in range(0, count, CHUNK)]
    with progress(count, what) as bar:
        for _, chunk in zip(in_threads(work, chunks), chunks):
            bar.update(len(chunk))


def _read(look: Callable[[bytes], bytes], paths: list[str]) -> list[tuple[int, Any]]:
    """Each file's hash and look, or 0 and what is wrong with it."""
    found: list[tuple[int, Any]] = []
    for path in paths:
        try:
            with open(path, "rb") as file:
                found.append((content_hash(data := file.read()), look(data)))
        except Exception as error:  # Pillow's decoders raise many types
            found.append((0, f"  {path}: {error}"))
    return found


def _read_in_chunks(look: Callable[[bytes], bytes], paths: list[str]) -> Iterable[list[tuple[int, Any]]]:
    """Processes are quicker: on small images, threads wait for the interpreter."""
    chunks: Any = [paths[start : start + CHUNK] for start in range(0, len(paths), CHUNK)]
    cores = min(torch.get_num_threads(), 16, len(chunks))
    if cores < 2 or not CAN_FORK:
        return in_threads(partial(_read, look), chunks)
    return DataLoader(
        chunks,
        batch_size=None,
        collate_fn=partial(_read, look),
        num_workers=cores,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # or it would draw from the global one
    )


def check_files(
    folder: Path, paths: list[str], skip_unreadable: bool, look: Callable[[bytes], bytes], seen: np.ndarray
) -> tuple[np.ndarray, dict[int, bytes]]:
    """Decode the files. Returns the hash of each, or 0 if it is skipped, and by hash the `look` of those just read.

    Files that pass are remembered by path, size and times. A later call reads only new and changed ones, and those
    whose hash is not among the `seen`.
    """
    stamps = np.array([_stamp(path) for path in paths], np.uint64)
    missing = np.flatnonzero(stamps == 0)
    if len(missing):
        message = f"{len(missing):,} of {len(paths):,} listed images are missing; the first is {paths[missing[0]]}"
        _refuse(message, "Put them there", skip_unreadable)

    memory = cache_dir() / "checked" / f"{digest(folder, CACHE_FORMAT)}.npy"
    known = dict(zip(*np.load(memory).tolist())) if is_intact(memory) else {}
    hashes = np.array([known.get(stamp, 0) for stamp in stamps.tolist()], np.uint64)
    new = np.flatnonzero((stamps != 0) & ~np.isin(hashes, seen))
    found = []
    with progress(len(new), "checking") as bar:
        for chunk in _read_in_chunks(look, [paths[i] for i in new]):
            found += chunk
            bar.update(len(chunk))
    hashes[new] = np.array([value for value, _ in found], np.uint64)
    if hashes[new].any():
        known.update(zip(stamps[new].tolist(), hashes[new].tolist()))
        write_entry(memory, lambda path: save_array(path, np.array([list(known), list(known.values())], np.uint64)))
    if problems := [problem for value, problem in found if not value]:
        message = "\n".join([f"{len(problems):,} of {len(paths):,} images cannot be read:", *sorted(problems)])
        _refuse(message, "Repair them", skip_unreadable)
    return hashes, {value: look for value, look in found if value}


def _stamp(path: str) -> int:
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return 0
    return content_hash(os.fsencode(f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"))


def _refuse(message: str, remedy: str, skip: bool) -> None:
    if not skip:
        raise UserError(f"{message}\n{remedy}, or pass --skip-unreadable to leave them out.")
    note(f"{message}\nThey are left out.")
