"""The `langguide` command, which is `python -m common` in a checkout."""

import sys
from importlib import import_module

from . import __version__
from .commands import EXPERIMENTS, TOOLS, run_experiment
from .system.errors import did_you_mean, run_command

EXAMPLES = """\
    langguide fit photos                a classifier from a folder of class folders
    langguide shortcut --method exlg    one of the papers' experiments, on digits"""


def command() -> None:
    name, *argv = sys.argv[1:] or ["--help"]
    about = "\n".join(f"  {key:<14}{text}" for key, text in (EXPERIMENTS | TOOLS).items())
    if name in EXPERIMENTS:
        run_experiment(name, argv)
    elif name in TOOLS:
        sys.argv[0] = f"langguide {name}"
        run_command(lambda: import_module(f".commands.{name.replace('-', '_')}", __package__).main(argv))
    elif name == "--version":
        print(f"langguide {__version__}")
    elif name in ("-h", "--help"):
        run_command(lambda: print(f"usage: langguide COMMAND [--help] | --version\n\n{EXAMPLES}\n\n{about}"))
    else:
        sys.exit(
            f"error: {name!r} is not a command{did_you_mean(name, EXPERIMENTS | TOOLS) or '.'} These are:\n{about}"
        )


if __name__ == "__main__":
    command()
