"""From the settings classes to an argparse parser."""

from argparse import ArgumentParser, Namespace
from inspect import get_annotations
from typing import Any

from ..methods import REGISTRY, borrowable, method_flags
from ..settings import Section, Settings, Testing, default_of, fields_of, replaced
from ..system.cli import Parser

USUAL = ("dataset", "preset", "data", "seed", "out")  # the flags that --help leads with


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def add_settings(parser: Any, *names: str) -> None:
    """The flags of these shared settings, outside their sections."""
    shared = fields_of(Settings)
    for name in names:
        parser.add_argument(flag_name(name), **shared[name].metadata["flag"])


def add_flags(parser: ArgumentParser, kind: type[Section]) -> None:
    """The flags that this class itself declares, under its docstring."""
    group = parser.add_argument_group(kind.__doc__)
    declared_here = get_annotations(kind)
    for name, setting in fields_of(kind).items():
        if "flag" in setting.metadata and name in declared_here and name not in USUAL:
            group.add_argument(flag_name(name), **setting.metadata["flag"])


def flag_parser(doc: str | None, kind: type[Settings], **options: Any) -> ArgumentParser:
    """A parser with the flags of `kind`, of the classes that it extends, and of every method."""
    parser = Parser(doc, allow_abbrev=False, **options)  # a flag added later would change what an abbreviation means
    parser.add_argument("--method", choices=REGISTRY, default="baseline", help="default: baseline")
    add_settings(parser, *USUAL)
    classes = list(kind.__mro__)
    for method in REGISTRY.values():
        classes += method.settings.__mro__
    for section in dict.fromkeys(classes):
        if issubclass(section, Section) and section is not Section:
            add_flags(parser, section)
    return parser


def experiment_parser(doc: str | None, kind: type[Settings]) -> ArgumentParser:
    parser = flag_parser(doc, kind)
    parser.add_argument("--show-settings", action="store_true", help="print each setting and its source, and stop")
    if issubclass(kind, Testing):
        parser.set_defaults(seed=None)  # with --model, it is the model's
    return parser


def as_baseline(flags: Namespace, kind: type[Settings], *also: str) -> Namespace:
    """The same flags for the baseline: without the language's and the methods', and without those named `also`."""
    declared = fields_of(kind) | method_flags()
    left_out = {name: default_of(declared[name]) for name in [*borrowable(), *also]}
    return replaced(flags, method="baseline", **left_out)
