"""Writing in a folder that may hold the user's own files, none of which is ever replaced.

The cache remembers the hash of each file that is written here. Any other file, or one that was edited, is the user's.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import note
from .files import cache_dir, file_hash


def marker(path: Path) -> Path:
    return cache_dir() / "written" / file_hash(path)


def is_ours(path: Path) -> bool:
    return path.is_file() and marker(path).exists()


def remember(path: Path) -> None:
    with suppress(OSError):  # with no cache to write in, the next version of the file gets another name
        marker(path).parent.mkdir(parents=True, exist_ok=True)
        marker(path).touch()


def free_name(path: Path) -> Path:
    """`path`, or if the user has a file there, the first free name such as classes-2.csv."""
    free = path
    number = 1
    while free.exists() and not is_ours(free):
        number += 1
        free = path.with_stem(f"{path.stem}-{number}")
    if free != path:
        note(f"{path} is kept, since langguide did not write it as it stands: writing {free.name} beside it")
    return free


@contextmanager
def own_file(path: Path) -> Iterator[Path]:
    """The name to write `path` under."""
    free = free_name(path)
    yield free
    remember(free)
