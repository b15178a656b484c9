"""Tables and figures, as a pure function of result.json files. This needs no torch."""

from .formats import print_table

__all__ = ["print_table"]
