"""Class descriptions, for --descriptions.

    langguide describe photos                    a prompt for any chat model: save its answer as a file
    langguide describe photos --lm CHAT_MODEL    run a chat model here, and write the file

Read what a model writes before you rely on it: a small one is often wrong.
"""

import argparse
from pathlib import Path

from ..data import Reading, load
from ..flags.parser import add_settings
from ..hub.names import resolve_lm
from ..system.cli import Parser
from ..system.devices import choose_device
from ..system.errors import UserError, printable
from ..system.files import write_json
from ..system.owned import free_name, remember
from ..text.class_text import warn_of_names
from ..text.concepts import readable_names
from ..tools.describe import prompt_for, write_descriptions


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__, allow_abbrev=False)
    parser.add_argument("dataset", metavar="DATASET", help="class folders, a label file, or a dataset's name")
    parser.add_argument("--lm", metavar="NAME", help="a chat model's hub id or folder")
    parser.add_argument("--out", type=Path, metavar="FILE", help="for --lm (default: descriptions.json)")
    add_settings(parser, "data", *Reading._fields, "skip_unreadable", "device")
    args = parser.parse_args(argv)
    if args.out and not (args.lm and args.out.suffix.lower() == ".json"):
        raise UserError("--out names the JSON file that --lm writes: give --lm, and a name that ends in .json")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    classes = load(args.dataset, args.data, args.skip_unreadable, Reading.of(args), trainable=False).classes
    warn_of_names(classes)
    if not args.lm:
        print(printable(prompt_for(classes)))
        return

    sentences = write_descriptions(readable_names(classes), resolve_lm(args.lm), choose_device(args.device))
    path = args.out or free_name(Path("descriptions.json"))
    writer = Path(args.lm).resolve().name if Path(args.lm).is_dir() else args.lm
    credit = f"Model-written by {writer}, and not checked."
    write_json(path, {"credit": credit, "descriptions": dict(zip(classes, sentences))})
    remember(path)
    print(printable(str(path)))
