"""What a record says of the code and the machine that made it."""

import platform
import shutil
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ..losses.build import PACKAGE, SOURCES
from ..system.errors import note
from ..system.files import digest, file_hash
from ..system.ranks import world_size

ROOT = SOURCES.parent  # holds the scripts: the package when installed, or the checkout


@cache
def project_hash() -> str:
    files = {*PACKAGE.rglob("*.py"), *ROOT.glob("exp_*.py"), *ROOT.glob("csrc/*.[ch]*")}
    return digest(sorted(as_in_checkout(path.read_text(encoding="utf-8")) for path in files))


def source_hash(script: str = "") -> str:
    """Of the project's code, and of the file `script` if that is a user's own."""
    path = Path(script).resolve()
    if path.is_file() and path not in ROOT.glob("exp_*.py"):
        return digest(project_hash(), file_hash(path))
    return project_hash()


def as_in_checkout(source: str) -> str:
    """Undoes what setup.py does to the scripts' imports."""
    return source.replace("from langguide import exp_", "import exp_").replace("from langguide", "from common")


def check_source(made_by: str | None, source: str, action: str, folder: Path) -> None:
    if made_by != source:
        remedy = f"`{folder.parent.name} --overwrite` starts it again"
        note(f"{action} {folder}, which another version of the code made: {remedy}")


@cache
def software() -> dict[str, Any]:
    """The versions of Python and the libraries, and the project's commit if this is a checkout."""
    commit = None
    if (ROOT / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
        commit = subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    libraries = {name: version(name) for name in ("torch", "torchvision", "timm", "transformers")}
    return {"python": platform.python_version(), **libraries, "commit": commit}


def environment(device: torch.device) -> dict[str, Any]:
    cpu = f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}"
    return {
        "device": device.type,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "threads": torch.get_num_threads(),
        "processes": world_size(),
        **software(),
        "source_hash": source_hash(),
    }
