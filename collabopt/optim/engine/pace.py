"""How fast this peer computes, and the advice that follows from it."""

import logging
from collections.abc import Callable

from collabopt.swarm.history import Entry

log = logging.getLogger(__name__)

STALE_BATCHES_TO_WARN = 3
SLOW_ROUNDS_TO_WARN = 5
ROUNDS_WORTH_OF_COMPUTING = 4
"""A suggested target takes this many times as long to fill as a round takes."""


class Pace:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.batch_samples, self.batch_seconds = 0, 0.0
        self._clock = clock
        self._began: float | None = None
        self._stale = self._slow_rounds = 0
        self._warned: set[str] = set()

    def batch_began(self) -> None:
        self._began = self._clock()

    def batch_ended(self, samples: int) -> None:
        self.batch_samples = samples
        if self._began is not None:
            seconds, usual = min(self._clock() - self._began, 1e6), self.batch_seconds
            # One pause, for an evaluation or a cold start, must not lengthen every round's grace.
            self.batch_seconds = (
                min(0.75 * usual + 0.25 * seconds, 2 * usual, 2 * seconds) if usual else seconds
            )

    def will_finish(self, batches: int, grace: float) -> bool:
        """Whether that many batches, the one under way included, should end within `grace`."""
        if self._began is None or not self.batch_seconds:
            return False
        remaining = batches * self.batch_seconds - (self._clock() - self._began)
        return -self.batch_seconds - grace < remaining <= grace

    def counted(self) -> None:
        self._stale = 0

    def stale(self) -> None:
        self._stale += 1
        if self._stale == STALE_BATCHES_TO_WARN:
            self._warn_once(
                "This peer is too slow to count: a batch takes it %.2g s, and the swarm has stepped before "
                "each one ends. Use smaller batches here, or a larger target_batch_size for the run.",
                self.batch_seconds,
            )

    def round_ended(self, entry: Entry, own_samples: int) -> None:
        if not own_samples or not self.batch_seconds or len(entry.plan.seats) < 2:
            return
        filling = own_samples / self.batch_samples * self.batch_seconds
        self._slow_rounds = self._slow_rounds + 1 if entry.cost.seconds > filling else 0
        if self._slow_rounds == SLOW_ROUNDS_TO_WARN:
            wanted = ROUNDS_WORTH_OF_COMPUTING * entry.plan.samples * entry.cost.seconds / filling
            self._warn_once(
                "The target batch fills in %.2g s and a round takes %.2g s, so peers mostly wait. "
                "Try target_batch_size=%d, or a smaller codec.",
                filling,
                entry.cost.seconds,
                1 << int(wanted).bit_length(),
            )

    def _warn_once(self, message: str, *values: float) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *values)
