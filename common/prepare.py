"""Do now whatever experiments need a network or a compiler for, and train nothing.

    SEEDS=0 scripts/table2.sh --list | langguide prepare
    langguide prepare shortcut --dataset celeba --method exlg

Fetches and checks the data, downloads pretrained backbones, builds the fused losses, and fills the caches of text
vectors, language-model blocks and decoded images. The same commands then run with HF_HUB_OFFLINE=1.
"""

import argparse
import re
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from . import build, recipes, runs
from .__main__ import EXPERIMENTS, run_experiment
from .batches import feed_for
from .data import Dataset, Images
from .distributed import choose_device
from .errors import note
from .flags import positive_int
from .methods import Learner
from .precision import choose_precision
from .sweep import Command, forked, preload, read_commands, require_success


def experiment_in(command: Command) -> Command | None:
    """The name and flags of the experiment that `command` runs, by its script or as `langguide NAME`."""
    for place, word in enumerate(command):
        script = re.fullmatch(r"exp_(\w+)\.py", Path(word).name)
        name = script[1] if script else word
        if name in EXPERIMENTS and (script or not place or Path(command[place - 1]).name in ("langguide", "common")):
            return [name, *command[place + 1 :]]
    return None


def prepare(name: str, *flags: str) -> None:
    """Run the experiment's own script, which knows what it needs, as far as its first run folder.

    Every script names its settings and images to `run_config`, and then calls `run_once`. This needs a process in
    which no experiment has been imported yet, since those bind both names on import.
    """
    run_config = recipes.run_config

    def fill(args: argparse.Namespace, data: Dataset, train: list[Images], test: list[Images]) -> dict[str, Any]:
        device = choose_device(args.device)
        model = Learner(args, data).to(device).model
        for images in filter(len, train):
            feed_for(model, images, choose_precision(args.precision, device))
        for images in test:
            feed_for(model, images)
        return run_config(args, data, train, test)

    with patch.object(recipes, "run_config", fill), patch.object(runs, "run_once", lambda *_: sys.exit()):
        # --transfer would stop at its baseline, which needs nothing that the method does not.
        run_experiment(name, [flag for flag in flags if flag != "--transfer"])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    about = "also build the CUDA kernels for these compute capabilities (90 is 9.0), where no such GPU is visible"
    parser.add_argument("--cuda-arch", type=positive_int, action="append", metavar="N", help=about)
    parser.add_argument("what", nargs="?", default="-", help="an experiment, or a file of commands (default: stdin)")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the experiment's")
    args = parser.parse_args(argv)
    if args.flags and args.what not in EXPERIMENTS:
        parser.error(f"{args.what!r} is not an experiment ({', '.join(EXPERIMENTS)}), and only those take flags")
    commands = [[args.what, *args.flags]] if args.what in EXPERIMENTS else read_commands(args.what)
    if args.cuda_arch:
        build.cuda_library(args.cuda_arch)
    preload()
    failed, skipped = [], 0
    for number, command in enumerate(commands, 1):
        note(f"[{number}/{len(commands)}] {shlex.join(command)}")
        if not (experiment := experiment_in(command)):
            note("not an experiment, so not prepared: run it where there is a network")
            skipped += 1
            continue
        process = forked(partial(prepare, *experiment))
        process.join()
        if process.exitcode:
            failed.append(command)
    require_success(failed, len(commands))
    print(f"prepared {len(commands) - skipped} of {len(commands)} commands")
