"""How a command's signal handlers unwind the main thread, and the work that they wait for."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Hold(threading.local):
    active = False
    pending = False


_hold = _Hold()


def unwind() -> None:
    """Raise `KeyboardInterrupt`: now, or at the end of this thread's `uninterrupted` block."""
    if not _hold.active:
        raise KeyboardInterrupt
    _hold.pending = True


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For work that must not be cut short. Python's own Ctrl-C handler does not wait for it."""
    outer, _hold.active = _hold.active, True
    try:
        yield
    finally:
        _hold.active = outer
        if _hold.pending:
            _hold.pending = False
            unwind()
