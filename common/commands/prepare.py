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
from itertools import takewhile
from pathlib import Path

from ..losses import build
from ..runs.sweep import Command, preload, read_commands, require_success, start_process
from ..settings import positive_int
from ..system.cli import Parser
from ..system.errors import note
from . import EXPERIMENTS, run_experiment


def experiment_in(command: Command) -> Command | None:
    """The name and flags of the experiment that `command` runs, by its script or as `langguide NAME`."""
    for place, word in enumerate(command):
        script = re.fullmatch(r"exp_(\w+)\.py", Path(word).name)
        name = script[1] if script else word
        if name in EXPERIMENTS and (script or not place or Path(command[place - 1]).name in ("langguide", "common")):
            return [name, *command[place + 1 :]]
    return None


def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    about = "also build the CUDA kernels for these compute capabilities (90 is 9.0), where no such GPU is visible"
    parser.add_argument("--cuda-arch", type=positive_int, nargs="+", action="extend", metavar="N", help=about)
    parser.add_argument("what", nargs="?", default="-", help="an experiment, or a file of commands (default: stdin)")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the experiment's")
    words = sys.argv[1:] if argv is None else argv
    # The numbers after --cuda-arch end at the first other word, which argparse would take for one more.
    own = len(list(takewhile(lambda word: word.isdigit() or word.startswith("-"), words)))
    args = parser.parse_args([*words[:own], "--", *words[own:]] if words[own:] else words)
    if args.flags and args.what not in EXPERIMENTS:
        parser.error(f"{args.what!r} is not an experiment ({', '.join(EXPERIMENTS)}), and only those take flags")
    commands = [[args.what, *args.flags]] if args.what in EXPERIMENTS else read_commands(args.what, not args.cuda_arch)
    if args.cuda_arch:
        build.cuda_library(args.cuda_arch)
    preload()
    failed = []
    skipped = 0
    for number, command in enumerate(commands, 1):
        note(f"[{number}/{len(commands)}] {shlex.join(command)}")
        if not (experiment := experiment_in(command)):
            note("not an experiment, so not prepared: run it where there is a network")
            skipped += 1
            continue
        process = start_process(partial(run_experiment, experiment[0], [*experiment[1:], "--prepare"]))
        process.join()
        if process.exitcode:
            failed.append(command)
    require_success(failed, len(commands))
    print(f"prepared {len(commands) - skipped} of {len(commands)} commands")
