"""Where the time between two commits goes, and whom it waits for. No I/O and no clock."""

from collections.abc import Mapping
from statistics import median

from collabopt.protocol.news import Delay
from collabopt.protocol.records import MAX_SECONDS
from collabopt.swarm.planner import ALIKE

NOTICEABLE = 0.05
"""Of a whole round. Someone is always last, and by less than this it holds nobody up."""


class Stopwatch:
    def __init__(self, at: float) -> None:
        self.began = self._called = self._planned = at
        self._retrying = 0.0
        self._ready: dict[str, float] = {}
        self._done: dict[str, float] = {}

    def called(self, at: float) -> None:
        self._called, self._ready, self._done = at, {}, {}

    def ready(self, peer: str, at: float) -> None:
        self._ready.setdefault(peer, at)

    def planned(self, at: float) -> None:
        self._planned = at

    def done(self, peer: str, at: float) -> None:
        self._done.setdefault(peer, at)

    def aborted(self, at: float) -> None:
        self._retrying += at - self._called

    def read(self, at: float, speeds: Mapping[str, float]) -> dict[str, float | Delay | None]:
        """At the commit. `speeds` has the slower direction of each link that was measured."""
        phases = {
            "gathering": self._called - self.began - self._retrying,
            "calling": self._planned - self._called,
            "exchanging": at - self._planned,
            "retrying": self._retrying,
        }
        # All wait for a slow link's chunks, so its owner hardly finishes later than the rest.
        slow = _slowest(speeds, phases["exchanging"]) or _last(self._done)
        delays = {"late": _last(self._ready), "slow": slow}
        least = NOTICEABLE * (at - self.began)
        return {
            **{name: _bounded(seconds) for name, seconds in phases.items()},
            **{name: delay if delay and delay.seconds > least else None for name, delay in delays.items()},
        }


def _bounded(seconds: float) -> float:
    return min(max(seconds, 0.0), MAX_SECONDS)


def _last(arrivals: Mapping[str, float]) -> Delay | None:
    if len(arrivals) < 2:
        return None
    *_, (_, before), (peer, at) = arrivals.items()
    return Delay(peer=peer, seconds=_bounded(at - before))


def _slowest(speeds: Mapping[str, float], seconds: float) -> Delay | None:
    if len(speeds) < 2:
        return None
    peer = min(speeds, key=speeds.__getitem__)
    usual = median(speed for other, speed in speeds.items() if other != peer)
    fraction = speeds[peer] / usual
    return Delay(peer=peer, seconds=_bounded(seconds * (1 - fraction))) if fraction < 1 / ALIKE else None
