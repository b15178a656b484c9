"""Running a list of commands in forked copies of this process, one a GPU."""

import math
import multiprocessing
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from tqdm import tqdm

from ..system.errors import STOPS, UserError, note, run_command, stop_signals
from ..system.files import digest, read_bounded
from .environment import software, source_hash

Command = list[str]


def read_commands(name: str, needed: bool = True) -> list[Command]:
    """The distinct commands in a file, or on standard input if `name` is "-"."""
    where = "standard input" if name == "-" else name
    commands = []
    with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
        content = b"" if file.isatty() else read_bounded(file, where)
    text = os.fsdecode(content).removeprefix("\ufeff")
    if "\0" in text or (name != "-" and re.search("[\udc80-\udcff]", text)):
        raise UserError(f"{where} is not UTF-8 text: save it as UTF-8 (in PowerShell, `Out-File -Encoding utf8`)")
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.lstrip().startswith("#"):
            continue
        try:
            words = shlex.split(line)
        except ValueError as error:
            raise UserError(f"{where}, line {number}: {str(error).lower()}; keep each command on one line") from None
        if "\\" in re.sub(r"""'[^']*'|"(\\.|[^"\\])*"|\\\W""", "", line):
            raise UserError(f"{where}, line {number}: a backslash would be lost; write paths with /, or quote it")
        if words:
            commands.append(tuple(words))
    if needed and not commands:
        raise UserError(f"{where} holds no commands: give a file of them, or pipe in a table script's --list")
    return [list(words) for words in dict.fromkeys(commands)]


def preload() -> None:
    """Import the slow libraries once, so that no forked job has to."""
    for name in "torchvision", "torch._dynamo", "matplotlib.figure":  # every optimiser imports the second
        import_module(name)
    source_hash()  # of the code as it was loaded, should it be edited during the sweep
    software()


def as_child(work: Callable[[], object]) -> None:
    multiprocessing.set_start_method(None, force=True)  # type: ignore[call-overload]  # for its DataLoader
    for number in STOPS:
        signal.signal(number, signal.SIG_DFL)
    run_command(work)


def start_process(work: Callable[[], object]) -> Any:
    """A started process. On Linux it is a copy of this one, which has torch imported already and CUDA untouched."""
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    process = context.Process(target=as_child, args=[work])
    process.start()
    return process


def run_script(argv: list[str]) -> None:
    """What `python *argv` does, in this process."""
    sys.argv = argv
    sys.path.insert(0, str(Path(argv[0]).resolve().parent))
    runpy.run_path(argv[0], run_name="__main__")


def execute(command: Command, environment: dict[str, str], log: Path | None) -> None:
    """Run `command` in place of this process. A script for this same Python runs in it, which saves its imports."""
    os.environ.update(environment)
    if log:
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    if not (program := shutil.which(command[0])):
        raise UserError(f"{command[0]} is not a program: start each line with one, such as python")
    if os.path.abspath(program) != os.path.abspath(sys.executable) or not "".join(command[1:2]).endswith(".py"):
        if sys.platform == "win32":  # there, exec would end this process before the program
            sys.exit(subprocess.call([program, *command[1:]]))
        os.execv(program, command)
    if "OMP_NUM_THREADS" in environment:
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    run_script(command[1:])


def exit_with_gpu_count() -> None:
    sys.exit(torch.cuda.device_count())


def visible_gpus() -> list[str]:
    counter = start_process(exit_with_gpu_count)  # counting may start CUDA, which no fork survives
    counter.join()
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [names.split(",")[index] if names else str(index) for index in range(counter.exitcode)]


def make_slots(gpus: list[str], jobs: int | None) -> list[dict[str, str]]:
    """The environment of each job that runs at once: a GPU, and a share of the cores."""
    jobs = jobs or len(gpus) or 1
    shared = jobs > 1 and "OMP_NUM_THREADS" not in os.environ
    cores = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // jobs))} if shared else {}
    return [cores | ({"CUDA_VISIBLE_DEVICES": gpus[job % len(gpus)]} if gpus else {}) for job in range(jobs)]


def time_left(seconds: list[float], jobs_left: int, at_once: int) -> str:
    """From the `seconds` of the jobs that have ended."""
    if not seconds:
        return ""
    return f"{tqdm.format_interval(mean(seconds) * math.ceil(jobs_left / at_once))} left: "


def run_all(commands: list[Command], slots: list[dict[str, str]], logs: Path | None, later: int = 0) -> list[Command]:
    """Run the commands, one in each slot at a time. Returns those that failed.

    A signal to stop is passed on, and ends the sweep once its jobs have saved. `later` is the number of jobs that will
    follow these, for the estimate of the time left.
    """
    waiting = list(commands)
    slots = list(slots)
    at_once = len(slots)
    failed = []
    warned = False
    seconds: list[float] = []
    running: dict[Any, tuple[Command, dict[str, str], Path | None, float]] = {}
    if logs:
        logs.mkdir(parents=True, exist_ok=True)
    with stop_signals() as stopping:
        while running or (waiting and not stopping):
            while waiting and slots and not stopping:
                left = time_left(seconds, len(waiting) + later, at_once)
                command = waiting.pop(0)
                slot = slots.pop(0)
                log = logs and logs / f"{digest(command)}.log"
                place = f"[{len(commands) - len(waiting)}/{len(commands)}] {left}{shlex.join(command)}"
                note(f"{place} > {log}" if log else place)
                running[start_process(partial(execute, command, slot, log))] = command, slot, log, time.monotonic()
            wait([process.sentinel for process in running], timeout=0.1)
            for process in [process for process in running if not process.is_alive()]:
                command, slot, log, started = running.pop(process)
                seconds.append(time.monotonic() - started)
                slots.append(slot)
                if process.exitcode and not stopping:
                    failed.append(command)
                    last = log.read_text(errors="replace").splitlines()[-1:] if log and log.exists() else []
                    note("\n  ".join([f"failed with status {process.exitcode}: {shlex.join(command)}", *last]))
            if stopping and not warned:
                warned = True
                for process in running:
                    os.kill(process.pid, stopping[0])
    return failed


def require_success(failed: list[Command], total: int) -> None:
    if failed:
        raise UserError("\n".join([f"{len(failed)} of {total} commands failed:", *map(shlex.join, failed)]))
