"""Run a list of commands, one a GPU, carrying on past any that fail.

    scripts/table1.sh --list | langguide sweep

The list has a command a line, quoted as for a shell; no shell runs it. Finished runs skip themselves and stopped ones
resume, so after an interruption the same list carries on.
"""

from pathlib import Path

from ..runs.sweep import make_slots, preload, read_commands, require_success, run_all, visible_gpus
from ..settings import whole
from ..system.cli import Parser


def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("list", nargs="?", default="-", help="a file of commands (default: standard input)")
    parser.add_argument("--jobs", type=whole(1, 1024), metavar="N", help="how many at once (default: one a GPU, or 1)")
    parser.add_argument("--logs", type=Path, default=Path("runs/logs"), metavar="DIR", help="for several jobs' output")
    args = parser.parse_args(argv)
    commands = read_commands(args.list)
    preload()
    slots = make_slots(visible_gpus(), args.jobs)
    require_success(run_all(commands, slots, args.logs if len(slots) > 1 else None), len(commands))
