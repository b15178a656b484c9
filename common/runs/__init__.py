"""Run folders, what a record says of where it was made, and running many."""

from .folders import Run, run_once, show, slug, weights_hash

__all__ = ["Run", "run_once", "show", "slug", "weights_hash"]
