"""Work that takes all ranks, at moments that only the leader knows.

While the leader does its part of a meeting, the others wait in it. So the leader can call on them there.
"""

import threading
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from collabopt.errors import StateError
from collabopt.node.meeting import Meeting, fingerprint
from collabopt.node.ranks import Ranks

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Orders:
    """A task is the same method on every rank. The followers call it with no arguments."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._tasks: dict[int, Callable[[], object]] = {}
        self._open: tuple[Meeting, threading.Thread] | None = None

    def accept(self, *tasks: Callable[[], object]) -> None:
        self._tasks.update({fingerprint(task.__qualname__): task for task in tasks})

    def hold(self, meeting: Meeting, part: Callable[[], Sequence[int] | None]) -> list[list[int]]:
        """A meeting in which the leader's `part` may give orders."""
        self._open = meeting, threading.current_thread()
        try:
            return meeting.hold(part, serve=self._serve)
        finally:
            self._open = None

    def give(
        self, task: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        ranks, session = self._ranks, self._open
        ranks.refuse_if_lost()
        if session is None or session[1] is not threading.current_thread():
            raise StateError(
                "This needs all of the node's ranks. Call it on the DDPOptimizer itself, not on its `opt`."
            )
        try:
            session[0].announce(fingerprint(task.__qualname__))
            return task(*args, **kwargs)
        except BaseException as error:
            self._note(error)
            raise

    def _serve(self, number: int) -> None:
        try:
            self._tasks[number]()
        except BaseException as error:
            self._note(error)
            if self._ranks.lost:
                raise

    def _note(self, error: BaseException) -> None:
        """An error that all ranks raised is the leader's to handle, or to report when its part ends."""
        if error is self._ranks.agreed:
            self._ranks.agreed = None
        else:
            self._ranks.lose(error)
