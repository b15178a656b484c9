"""Downloading or unpacking a dataset under --data. It appears whole or not at all."""

import gzip
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock

from ...system.errors import UserError, note
from ...system.files import cache_dir, checksum, digest
from .copies import OR_DOWNLOAD, archive_named, locate, require_no_copy, require_no_dead_link

RETRIES = 5  # of one file, in one command
TIMEOUT = 60  # seconds without a byte
REFUSAL = ContextVar("refusal", default="")


@contextmanager
def no_downloads(message: str) -> Iterator[None]:
    """Inside, what would be downloaded is refused with this message. An empty one refuses nothing."""
    token = REFUSAL.set(message)
    try:
        yield
    finally:
        REFUSAL.reset(token)


def obtain(root: Path, names: Sequence[str], marker: str, url: str, md5: str) -> Path:
    """`locate`, or else unpack the archive that holds the folder `names[0]`. It is downloaded if there is no copy."""
    if folder := locate(root, names, marker):
        return folder
    return from_archive(root, names, marker, url, md5)


def from_archive(root: Path, names: Sequence[str], marker: str, url: str, md5: str) -> Path:
    target = root / names[0]
    archive = archive_named(url.rpartition("/")[2], root)
    if not archive:
        require_no_copy(root, names, marker)
    elif archive.is_relative_to(target):
        target = archive.parent / names[0]
    download_archive(target, marker, url, md5, archive)
    return target


def install(target: Path, expected: Sequence[str], remedy: str, make: Callable[[Path], Path]) -> None:
    """Call `make` on a scratch folder and move what it returns to `target`. Nothing already there is replaced.

    A folder is whole if one of the globs in `expected` matches inside it. For a single file, `expected` is empty.
    The scratch folder outlives a failure or a kill, so `make` finds there what it has already downloaded.
    """

    def is_whole(path: Path) -> bool:
        return any(any(path.glob(pattern)) for pattern in expected) if expected else path.exists()

    require_no_dead_link(target)
    if target.is_symlink():
        target = target.resolve()
    wanted = target.joinpath(*expected[:1])
    scratch = target.with_name(f".download-{target.name}")
    cache_dir().mkdir(parents=True, exist_ok=True)
    with FileLock(cache_dir() / f"download-{digest(target.resolve())}.lock"):
        if is_whole(target):
            return  # another process was quicker
        if REFUSAL.get():
            raise UserError(REFUSAL.get())
        if target.is_file() or any(target.glob("*")):
            raise UserError(f"{target} is incomplete: expected {wanted}. Please {remedy}. {OR_DOWNLOAD}")
        try:
            scratch.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"expected {wanted}, and cannot write in {target.parent} to put it there ({error.strerror}). "
                "Give a --data that you may write to, and copy any archive of the dataset there"
            ) from None
        try:
            made = make(scratch)
            if not is_whole(made):
                raise OSError(f"it holds no {wanted.relative_to(target.parent)}")
            made.replace(target)
        except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
            shutil.rmtree(scratch / "unpacked", ignore_errors=True)  # only downloaded bytes are worth keeping
            message = f"expected {wanted}, and the download failed: {error}\n"
            if any(path.is_file() and path.stat().st_size for path in scratch.rglob("*")):
                message += f"The same command carries on from {scratch}; remove that folder to start afresh.\n"
            else:
                shutil.rmtree(scratch, ignore_errors=True)
            raise UserError(f"{message}Point --data at the folder that holds it, or {remedy}") from None
        shutil.rmtree(scratch, ignore_errors=True)


def download_archive(target: Path, expected: str, url: str, md5: str, on_disk: Path | None = None) -> None:
    """Make the folder `target` from an archive that holds it. One that is `on_disk` is used as it is."""

    def make(scratch: Path) -> Path:
        archive = on_disk or verify(fetch(url, scratch / url.rpartition("/")[2]), md5)
        shutil.rmtree(scratch / "unpacked", ignore_errors=True)  # a killed attempt's
        try:
            unpack(archive, scratch / "unpacked")
        except (EOFError, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
            shutil.rmtree(scratch, ignore_errors=True)
            raise UserError(f"{archive} is cut short or damaged ({error}): replace it with {url}") from None
        except OSError as error:
            shutil.rmtree(scratch / "unpacked", ignore_errors=True)
            raise UserError(f"cannot unpack {archive} in {target.parent} ({error}): check the disk") from None
        if on_disk and not any((scratch / "unpacked" / target.name).glob(expected)):
            shutil.rmtree(scratch, ignore_errors=True)
            raise UserError(f"{archive} holds no {target.name}/{expected}, as {url} does: unpack it in {target}")
        return scratch / "unpacked" / target.name

    install(target, [expected], f"download {url} yourself and unpack it in {target.parent}", make)


def download_file(target: Path, url: str, sha256: str = "") -> None:
    """Make the file `target`, whose SHA-256 must begin with `sha256`."""

    def make(scratch: Path) -> Path:
        return verify(fetch(url, scratch / target.name), sha256, "sha256")

    install(target, [], f"download {url} yourself into {target.parent}", make)


def fetch(url: str, path: Path, user_agent: str | None = "langguide") -> Path:
    """Carries on from a partial file beside `path`. Google Drive needs gdown's own user agent, which None gives."""
    import gdown

    note(f"downloading {url}")
    quiet = not sys.stderr.isatty()
    try:
        gdown.download(url, str(path), quiet, user_agent=user_agent, resume=True, retries=RETRIES, timeout=TIMEOUT)
    except gdown.exceptions.DownloadError as error:
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # gdown's file is readable by its owner alone
    return path


def verify(path: Path, expected: str, algorithm: str = "md5") -> Path:
    """A download whose checksum does not begin with `expected` is removed, or the next attempt would keep it."""
    found = checksum(path, algorithm)
    if found.startswith(expected):
        return path
    with path.open("rb") as file:
        is_page = file.read(100).lstrip().startswith(b"<")
    path.unlink()
    raise OSError(
        f"a quota or error page came in place of {path.name}"
        if is_page
        else f"{path.name} has the {algorithm.upper()} checksum {found}, not {expected}"
    )


def unpack(archive: Path, folder: Path) -> None:
    """Neither call writes outside `folder`: zipfile drops the `..` of a name, and tarfile's filter refuses it."""
    note(f"unpacking {archive.name}")
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            zipped.extractall(folder)
    else:
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
