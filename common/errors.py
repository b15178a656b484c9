"""How a command ends early: on the one error that users see, or on a signal."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Bad input. The message names the file or flag and the remedy."""


class Diverged(UserError):
    """The loss is no longer finite."""


def note(message: str) -> None:
    """Tell the user something on stderr, which keeps stdout for results."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Collect the signals that a scheduler sends before it pre-empts a job, so that the loop can save first."""
    received: list[int] = []
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    before = [signal.signal(number, lambda number, frame: received.append(number)) for number in numbers]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, before):
            signal.signal(number, handler)


def run_command(main: Callable[[], object]) -> None:
    """Call `main`; bad input, a failed read or write, and Ctrl-C end in a message with no traceback."""
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        note("\ninterrupted: the same command carries on from what was saved")
        sys.exit(130)
