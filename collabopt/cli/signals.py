"""Stopping a command in good order."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

INTERRUPTED = 130
"""The exit status after Ctrl-C."""
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
