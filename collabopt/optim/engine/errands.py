"""Work that the network's side needs, and that only the training thread can do."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from collabopt.errors import StateError
from collabopt.optim.engine.place import Place

Result = TypeVar("Result")


class Errands:
    """A sharded node's state can be gathered only with its followers, and so only inside a step."""

    def __init__(self, place: Place) -> None:
        self._lock, self._place = place.lock, place
        self._waiting: dict[Future[Any], Callable[[], Any]] = {}
        self._refusing = False

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def ask(self, work: Callable[[], Result], patience: float) -> Result:
        """Off the loop. `StateError` unless the trainer takes the work up within `patience` seconds."""
        future: Future[Result] = Future()
        deadline = time.monotonic() + patience
        with self._lock:
            self._waiting[future] = work
            self._lock.notify_all()
            while future in self._waiting:
                if self._refusing or self._place.error is not None or time.monotonic() > deadline:
                    del self._waiting[future]
                    raise StateError("its ranks are not in a step, so they cannot gather it")
                self._lock.wait(deadline - time.monotonic())
        return future.result()

    def serve(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    return
                future, work = self._waiting.popitem()
                self._lock.notify_all()
            try:
                future.set_result(work())
            except StateError as error:
                future.set_exception(error)
            except BaseException:
                future.set_exception(StateError("its ranks failed to gather it"))
                raise

    @contextmanager
    def refused(self) -> Iterator[None]:
        """While the trainer waits for the network, which must then not wait for it."""
        with self._lock:
            self._refusing = True
            self._lock.notify_all()
        try:
            yield
        finally:
            self._refusing = False
