"""The cache folder, whole-or-nothing writes, bounded reads and content hashes."""

import errno
import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

from filelock import FileLock

from .errors import UserError, note

MOST_LEVELS = 32
NESTING = (dict, list, tuple)
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


class WriteError(UserError, OSError):
    """A file could not be written. `strerror` is the cause."""

    def __str__(self) -> str:
        return f"cannot write {self.filename} ({self.strerror}): make room or allow writing there, and run it again"


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "langguide"
    return Path(os.environ.get("LANGGUIDE_CACHE") or default)


def digest(*parts: Any) -> str:
    """A short, stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def slug(word: Any) -> str:
    """A word as part of a file's name."""
    return re.sub(r"[^\w+.]+", "_", str(word))[:32].lstrip(".")


def tensor_digest(tensor: Any) -> str:
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:16]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` when the disk refuses a write, which Python's own error often does not."""
    try:
        yield
    except OSError as error:
        is_this_file = str(error.filename).endswith(path.name) and error.errno == errno.EACCES
        if isinstance(error, WriteError) or not (error.errno in DISK_ERRORS or is_this_file):
            raise
        raise WriteError(error.errno, error.strerror, str(path)) from None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only once it is whole and on disk."""
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.touch()
            mode = partial.stat().st_mode  # the umask's. Some writers put a private file in this one's place
            yield partial
            partial.chmod(mode)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def save_array(path: Path, array: Any) -> None:
    """`np.save` through Python's own writes. Given a real file, NumPy may not notice that the last bytes were lost."""
    import numpy as np

    with path.open("wb") as file:
        np.save(SimpleNamespace(write=file.write), array)


def save_tensors(path: Path, tensors: dict[str, Any]) -> None:
    """A safetensors file, through Python's own writes, so that a full disk is a plain OSError."""
    from safetensors.torch import save

    # Copies, since safetensors refuses weights that layers share.
    path.write_bytes(save({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}))


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")


def read_bounded(file: BinaryIO, name: object, mebibytes: int = 16) -> bytes:
    content = file.read((mebibytes << 20) + 1)
    if len(content) > mebibytes << 20:
        raise UserError(f"{name} is over the limit of {mebibytes} MiB: check that it is the right file")
    return content


def read_json(path: Path, mebibytes: int = 16, **options: Any) -> Any:
    """Raises ValueError for what is not JSON, or is too deep or large for later code to walk and compute with."""
    with path.open("rb") as file:
        return bounded_json(read_bounded(file, path, mebibytes), **options)


def bounded_json(text: str | bytes, **options: Any) -> Any:
    with suppress(RecursionError):
        level = [value := json.loads(text, **options)]
        for _ in range(MOST_LEVELS):
            if any(isinstance(part, int) and part.bit_length() > 64 for part in level):
                raise ValueError("it holds a number of more than 64 bits")
            held = (part.values() if isinstance(part, dict) else part for part in level if isinstance(part, NESTING))
            if not (level := [inner for parts in held for inner in parts]):
                return value
    raise ValueError(f"it is nested more than {MOST_LEVELS} deep")


def size_and_crc(path: Path) -> bytes:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
        return b"%d %08x" % (file.tell(), total)


def write_entry(path: Path, write: Callable[[Path], object]) -> None:
    """A cache file, with its checksum beside it."""
    with atomic(path) as partial:
        write(partial)
        with atomic(Path(f"{path}.sum")) as record:
            record.write_bytes(size_and_crc(partial))


def is_intact(path: Path) -> bool:
    """Whether a cache file is there and as it was written. One of the first release has no checksum, and is trusted."""
    record = Path(f"{path}.sum")
    return path.exists() and (not record.exists() or record.read_bytes() == size_and_crc(path))


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """The cache file `name`, made by `write(path)` if missing or damaged. One process writes while the others wait."""
    path = cache_dir() / name
    if not is_intact(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not is_intact(path):
                if path.exists():
                    note(f"the cache file {path} is damaged: making it again")
                write_entry(path, write)
    return path


def stamps(files: Iterable[Path]) -> list[tuple]:
    return [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def checksum(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def file_hash(path: Path) -> str:
    return checksum(path, "sha256")[:16]
