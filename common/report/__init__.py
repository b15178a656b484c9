"""Tables and figures, as a pure function of result.json files. This needs no torch."""

from .formats import csv_cell, print_table

__all__ = ["csv_cell", "print_table"]
