"""A command and its terminal: results on stdout, all else on stderr, and stopping in good order."""

import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import typer

from collabopt._util.interrupts import unwind
from collabopt._util.text import plain

STARTING = "Starting. Ctrl-C stops it at any time."
INTERRUPTED = 130
"""The exit status after Ctrl-C."""
_STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if os.name == "posix" and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
    _STOP_SIGNALS.append(signal.SIGHUP)
_ECHO_SECONDS = 2.0
"""A supervisor may signal a process and then its group, and that is still one request."""


@contextmanager
def stoppable(status: int, *, firmly: bool = False) -> Iterator[Callable[[], bool]]:
    """The first SIGINT, SIGTERM or SIGHUP unwinds the block. With a `status` above 0, the command then exits.

    Later ones cannot cut the clean-up short. With `firmly`, one that comes well after the first ends the
    process at once: for commands that may save gigabytes as they leave, or be in a library that swallows it.
    It gives a function that says whether such a signal has come.
    """
    first: float | None = None
    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def interrupt(number: int, _: object) -> None:
        nonlocal first
        if hung_up := signal.Signals(number).name == "SIGHUP":
            for descriptor in terminals:  # Writing to a closed terminal would fail in the clean-up.
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        if first is None:
            first = time.monotonic()
            if not _is_unwinding():
                unwind()
        if firmly and not hung_up and time.monotonic() - first > _ECHO_SECONDS:
            os._exit(INTERRUPTED)

    try:
        with _handled_by(interrupt):
            if os.name == "posix":
                signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
            yield lambda: first is not None
    except KeyboardInterrupt:
        if status:
            raise typer.Exit(status) from None
    finally:
        if first is not None:  # The interpreter may yet wait for a library's threads.
            for number in _STOP_SIGNALS:
                signal.signal(number, interrupt if firmly else signal.SIG_IGN)


def hold_signals() -> None:
    """Before an exec. A signal to stop then waits until the next program is `stoppable`."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)


@contextmanager
def interrupted_when(condition: Callable[[], bool], seconds: float) -> Iterator[None]:
    """Unwind the block as Ctrl-C would, once the condition holds. A thread asks it every so many seconds."""
    ended = threading.Event()

    def interrupt(*_: object) -> None:
        if not ended.is_set() and not _is_unwinding():
            unwind()

    def watch() -> None:
        while not ended.wait(seconds):
            if condition():  # Again and again, since a library may swallow one.
                signal.pthread_kill(main, signal.SIGUSR1)

    main = threading.get_ident()
    signal.signal(signal.SIGUSR1, interrupt)
    (watcher := threading.Thread(target=watch, name="collabopt-controls", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _is_unwinding() -> bool:
    """Whether this thread is cleaning up after a `KeyboardInterrupt`."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


@contextmanager
def ended_at_once(status: int) -> Iterator[None]:
    """A signal to stop ends the process with no clean-up.

    This is for importing torch, which swallows a `KeyboardInterrupt` or turns it into some other error.
    """
    with _handled_by(lambda *_: os._exit(status)):
        yield


@contextmanager
def _handled_by(handler: Callable[..., None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def print_result(fields: Mapping[str, object], text: str, *, as_json: bool) -> None:
    # Flushed, since a script may be waiting on a pipe for a command that goes on running.
    print(json.dumps(fields) if as_json else text, flush=True)


class _PlainFormatter(logging.Formatter):
    prefix = ""

    def format(self, record: logging.LogRecord) -> str:
        """Later lines are indented, so that a peer's words cannot pass for an entry of their own."""
        return self.prefix + plain(super().format(record)).replace("\n", "\n  ")


def log_to_stderr() -> None:
    """Show the package's log from INFO up. Only a command may do this: a library leaves logging alone."""
    logger = logging.getLogger("collabopt")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(formatter := _PlainFormatter("%(asctime)s %(message)s", datefmt="%H:%M:%S"))
        if os.isatty(2) and os.environ.get("TERM") != "dumb":
            formatter.prefix = "\x1b[K"  # erases a line of progress
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
