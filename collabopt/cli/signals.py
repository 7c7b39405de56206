"""Stopping a command in good order."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

INTERRUPTED = 130
"""The exit status after Ctrl-C."""
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 2.0
"""A supervisor may signal a process and then its group, and that is still one request."""


@contextmanager
def interrupted_once() -> Iterator[None]:
    """The first SIGINT or SIGTERM raises `KeyboardInterrupt`. Later ones cannot cut the clean-up short."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        if not interrupted:
            interrupted = True
            raise KeyboardInterrupt

    try:
        with _handled_by(interrupt):
            yield
    finally:
        if interrupted:
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)


@contextmanager
def interrupted_firmly() -> Iterator[None]:
    """As `interrupted_once`, but a signal that comes well after the first ends the process at once.

    This is for commands that may save gigabytes as they leave, or be in a library that swallows the first.
    """
    first: float | None = None

    def interrupt(*_: object) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            raise KeyboardInterrupt
        if time.monotonic() - first > _ECHO_SECONDS:
            os._exit(INTERRUPTED)

    try:
        with _handled_by(interrupt):
            yield
    finally:
        if first is not None:  # The interpreter may yet wait for a library's threads.
            for number in _STOP_SIGNALS:
                signal.signal(number, interrupt)


@contextmanager
def ended_at_once(status: int) -> Iterator[None]:
    """SIGINT or SIGTERM ends the process with no clean-up.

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
