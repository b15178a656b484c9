"""What each image looks like, in a few bytes: enough to find copies across a split, and files that turn blank."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from ..system.errors import note
from ..system.files import cache_dir, digest, is_intact, save_array, write_entry
from . import decode
from .images import Images
from .names import some

SIDE = 16
LOOK = np.dtype([("hash", "<u8"), ("grey", "u1", (SIDE, SIDE)), ("colour", "u1", 3)])
# Two images show one picture if their edges correlate this well, and no pixel or mean colour differs by more levels.
CORRELATION = 0.97
PIXEL = 32
COLOUR = 6
TABLES = 16  # sorted orders in which a copy may turn up beside its original
BITS_SET = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).sum(1, dtype=np.uint8)


def look_of(data: bytes) -> bytes:
    """One LOOK, with no hash yet. It raises what decoding raises."""
    return look_of_image(decode.decode(data, SIDE // 2))  # a JPEG keeps twice SIDE or more


def look_of_image(image: Image.Image) -> bytes:
    small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, image.info.get("extent"))
    grey = small.convert("L").tobytes()
    colour = small.reduce(SIDE).tobytes()
    return bytes(8) + grey + colour


def check_and_look(folder: Path, paths: list[str], skip_unreadable: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each file's hash, or 0 if it is skipped, and the LOOK of the others. Both are cached."""
    memory = cache_dir() / "looks" / f"{digest(folder, decode.CACHE_FORMAT)}.npy"
    stored = np.load(memory).view(LOOK) if is_intact(memory) else np.empty(0, LOOK)
    hashes, new = decode.check_files(folder, paths, skip_unreadable, look_of, stored["hash"])
    known = np.concatenate([stored, np.frombuffer(b"".join(new.values()), LOOK)])
    known["hash"][len(stored) :] = np.array(list(new), np.uint64)
    known = known[np.unique(known["hash"], return_index=True)[1]]
    if len(known) > len(stored):
        write_entry(memory, lambda path: save_array(path, known))
    return hashes, known[np.searchsorted(known["hash"], hashes[hashes != 0])]


def looks_of(images: Images) -> np.ndarray:
    """The LOOK of each image, which has been checked already."""
    if images.looks is not None:
        return images.looks
    if images.items.ndim == 1 and len(images):
        paths = images.paths
        return check_and_look(Path(os.path.commonpath(paths)), paths, skip_unreadable=False)[1]
    found = [look_of_image(Image.fromarray(pixels.transpose(1, 2, 0))) for pixels in images.items]
    looks = np.frombuffer(b"".join(found), LOOK).copy()
    looks["hash"] = images.hashes
    return looks


def are_copies(images: Images, others: Images) -> np.ndarray:
    """Which of `images` show the same picture as one of the `others`, however it was saved."""
    if not len(images) or not len(others):
        return np.zeros(len(images), bool)
    return originals(looks_of(others), looks_of(images)) >= 0


def warn_of_blanks(paths: list[str], looks: np.ndarray) -> None:
    is_flat = np.ptp(looks["grey"], axis=(1, 2)) == 0
    if flat := [paths[i] for i in np.flatnonzero(is_flat)]:
        note(
            f"{len(flat):,} images are read as one flat colour: {some(flat, 3)}. Open them to check: a white drawing "
            "on a transparent ground is laid over white"
        )


def warn_of_copies(paths: list[str], looks: np.ndarray, is_test: np.ndarray) -> None:
    train = np.flatnonzero(~is_test)
    test = np.flatnonzero(is_test)
    found = originals(looks[train], looks[test]) if len(train) else np.full(len(test), -1)
    if pairs := [f"{paths[i]} = {paths[train[j]]}" for i, j in zip(test, found) if j >= 0]:
        note(
            f"{len(pairs):,} of {len(test):,} test images show the same picture as a training image, which flatters "
            f"the score: {some(pairs, 3)}. Keep each pair on one side"
        )


def originals(train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """For each test LOOK, the index of a training one of the same picture, or -1."""
    picture = linked_groups(copy_pairs(np.concatenate([train, test])), len(train) + len(test))
    in_train = np.full(len(picture), -1)
    in_train[picture[: len(train)]] = np.arange(len(train))
    return in_train[picture[len(train) :]]


def linked_groups(pairs: np.ndarray, count: int) -> np.ndarray:
    """A number for each of `count` things. Those that a chain of `pairs` links get the same."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(count, count))
    return connected_components(links, directed=False)[1]


def copy_pairs(looks: np.ndarray) -> np.ndarray:
    """Indices [2, pairs] of LOOKs that show one picture.

    Pictures that are alike agree in the signs of most random projections of their edges. So each image is compared
    only with its neighbours when all are sorted by some of those signs.
    """
    _, first, content = np.unique(looks["hash"], return_index=True, return_inverse=True)
    pairs = [np.stack([first[content], np.arange(len(looks))])]
    signs = _signs(looks["grey"][first])
    for table in range(TABLES):
        order = signs.view(">u4")[:, table].argsort(kind="stable")
        for step in (1, 2):
            ours = order[:-step]
            theirs = order[step:]
            is_near = BITS_SET[signs[ours] ^ signs[theirs]].sum(1) <= 4 * TABLES  # one sign in eight
            ours = first[ours[is_near]]
            theirs = first[theirs[is_near]]
            is_same = _same(looks[ours], looks[theirs])
            pairs.append(np.stack([ours[is_same], theirs[is_same]]))
    return np.concatenate(pairs, axis=1)


def _edges(grey: np.ndarray) -> np.ndarray:
    steps = [np.diff(grey.astype(np.float32), axis=axis).reshape(-1, SIDE * (SIDE - 1)) for axis in (1, 2)]
    return np.concatenate(steps, axis=1)


def _signs(grey: np.ndarray) -> np.ndarray:
    """32 bits for each table, packed."""
    edges = _edges(np.eye(SIDE * SIDE).reshape(-1, SIDE, SIDE))
    planes = edges @ np.random.RandomState(0).randn(edges.shape[1], 32 * TABLES).astype(np.float32)
    chunks = np.array_split(grey.reshape(-1, SIDE * SIDE), 1 + len(grey) // 4096)
    return np.concatenate([np.packbits(chunk.astype(np.float32) @ planes > 0, axis=1) for chunk in chunks])


def _same(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    a = _edges(first["grey"])
    b = _edges(second["grey"])
    correlated = (a * b).sum(1) > CORRELATION * np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    pixels, colours = (abs(first[field].astype(np.int16) - second[field]) for field in ("grey", "colour"))
    return correlated & (pixels.max((1, 2)) <= PIXEL) & (colours.max(1) <= COLOUR)
