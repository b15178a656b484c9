"""How a command ends early: on the one error that users see, or on a signal."""

import atexit
import difflib
import gc
import io
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

STOPS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]  # a scheduler's signals
OUT_OF_MEMORY = r"out of memory|can't allocate memory|not enough memory|ALLOC(ATION)?_FAILED"  # in torch's messages
IN_COMMAND = ContextVar("IN_COMMAND", default=False)  # if not, this is a library in someone else's process


class UserError(Exception):
    """Bad input. The message names the file or flag and the remedy."""


class Diverged(UserError):
    """The loss is no longer finite."""


def printable(text: str) -> str:
    """`text` with every character that would steer a terminal spelled out."""
    steering = r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(steering, lambda found: ascii(found[0])[1:-1], text)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a mistyped name; "" if nothing is near."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), 1)
    return f". Did you mean {nearest[0]}?" if nearest else ""


def note(message: str) -> None:
    """Tell the user something on stderr, which keeps stdout for results."""
    print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Hold back a scheduler's signals, and list them. If one came, the program ends on leaving."""
    received: list[int] = []
    before = [signal.signal(number, lambda number, frame: received.append(number)) for number in STOPS]
    try:
        yield received
    finally:
        for number, handler in zip(STOPS, before):
            signal.signal(number, handler)
    if received:
        exit_on_signal(received[0])


def exit_on_signal(number: int) -> NoReturn:
    note("stopped by a signal: the same command carries on")
    sys.exit(128 + number)


def use_utf8_output() -> None:
    """Write UTF-8 to files and pipes, where Windows would choose a code page that lacks most letters."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            errors = "backslashreplace" if stream.errors == "strict" else stream.errors
            stream.reconfigure(encoding=encoding, errors=errors)


def collect_garbage_seldom() -> None:
    """Put off the searches of all objects for cycles. The libraries make so many that these take a second or two."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def run_command(main: Callable[[], object]) -> None:
    """Call `main`. Bad input, a failed read or write, a lack of memory and Ctrl-C end with no traceback."""
    outer = IN_COMMAND.set(True)
    try:
        use_utf8_output()
        collect_garbage_seldom()
        main()
    except (UserError, OSError) as error:
        sys.exit(printable(f"error: {error}"))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(OUT_OF_MEMORY, str(error)):
            raise
        memory = "the GPU's memory" if re.search("CUDA|CUBLAS|CUDNN", str(error)) else "memory"
        sys.exit(
            f"error: out of {memory}. To train in less, lower --batch-size or --image-size. "
            "Otherwise choose a smaller model, or stop other programs that use it"
        )
    except KeyboardInterrupt:
        note("\ninterrupted: the same command carries on from what was saved")
        sys.exit(130)
    finally:
        IN_COMMAND.reset(outer)
        try:
            sys.stdout.flush()
        except BrokenPipeError:  # the reader has left, and Python's own flush on exit would complain of it
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
