"""Who goes first on a donor's uplink: its round, or a newcomer's download."""

from collections.abc import Awaitable, Callable

from collabopt.swarm.environment import now
from collabopt.swarm.tasks import Signal


class RightOfWay:
    """Downloads use the pauses between rounds. Where rounds leave no room, the two share the link."""

    def __init__(self) -> None:
        self._rounds = 0
        self._began: float | None = None
        self._ended = now()
        self._last_duration = 0.0
        self._roomy = True
        self._changed = Signal()

    def round_began(self) -> None:
        self._rounds += 1
        self._began = now()
        self._roomy = self._began - self._ended >= self._last_duration

    def round_ended(self) -> None:
        if self._began is not None:
            self._last_duration, self._began, self._ended = now() - self._began, None, now()
            self._changed.notify()

    def courtesy(self) -> Callable[[], Awaitable[None]]:
        """What a download that starts now awaits before each chunk. It never delays the round under way."""
        found_running = self._rounds

        async def give_way() -> None:
            current = self._rounds
            if self._began is not None and (self._roomy or current == found_running):
                await self._changed.until(lambda: self._began is None or self._rounds != current)

        return give_way
