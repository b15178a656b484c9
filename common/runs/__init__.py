"""Run folders and their keys, what a record says of where it was made, and running many."""

from .folders import Run, finish, open_run, show, weights_hash
from .tested import Tested, load_tested, open_testing_run

__all__ = ["Run", "Tested", "finish", "load_tested", "open_run", "open_testing_run", "show", "weights_hash"]
