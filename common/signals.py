"""Stopping on a signal, for a run and for a sweep."""

import contextlib
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def handle_signals(
    numbers: Iterable[signal.Signals], handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        for number in numbers:
            is_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if threading.current_thread() is threading.main_thread() and not is_nohup:  # other threads cannot
                cleanup.callback(signal.signal, number, signal.signal(number, handler))
        yield


def print_resume_command(message: str, argv: Iterable[str]) -> None:
    """`argv` follows this process's own script or module name."""
    python_argv = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    with contextlib.suppress(OSError):  # after SIGHUP there is no terminal
        print(f"{message} To continue:\n{shlex.join([sys.executable, *python_argv, *argv])}")
