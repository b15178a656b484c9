"""The parser of every script and command. Its help leads with the example, and its errors suggest the nearest name."""

import argparse
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from .errors import did_you_mean, printable


class ShortUsage(argparse.RawDescriptionHelpFormatter):
    def add_usage(self, usage: Any, actions: Iterable[argparse.Action], groups: Any, prefix: Any = None) -> None:
        shown = [action for action in actions if not action.option_strings]
        super().add_usage(usage, [*shown, argparse.Action(["FLAG ..."], "", nargs=0)], [], prefix)


class Parser(argparse.ArgumentParser):
    def __init__(self, doc: str | None, **options: Any) -> None:
        super().__init__(description=doc, formatter_class=ShortUsage, **options)

    def error(self, message: str) -> NoReturn:
        if found := re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message):
            message += did_you_mean(found[1], re.findall("[^', ]+", found[2]))
        elif found := re.match("unrecognized arguments:.*? (--[^ =]+)", message):
            message += did_you_mean(found[1], self._option_string_actions)
        super().error(printable(message))
