"""Which rounds are paced, as `allreduce.pacer` does it. No I/O and no clock."""

from statistics import fmean

from collabopt.protocol.records import Plan
from collabopt.protocol.spec import Layout

MEASURED_ROUNDS, CYCLE_ROUNDS = 2, 32
"""A paced round shows nothing of each link, so the first few of each cycle are not, and set the shares."""
SHORTEST_SECONDS, FEWEST_CHUNKS = 0.5, 16
"""A smaller exchange is mostly round trips, to which pacing could only add."""
SLOWDOWN = 1.15
"""A paced round that takes so many times as long as the measured ones begins a new cycle."""


def _is_even(plan: Plan, layout: Layout) -> bool:
    """Whether each member receives as much as it sends, in enough flows and chunks for order to matter."""
    seats = {(seat.share, seat.samples > 0, seat.listens, seat.codec) for seat in plan.seats}
    alike = seats == {(plan.seats[0].share, True, True, plan.codec)} and len(plan.seats) > 2
    return alike and len(layout.phases) == 1 and layout.full_chunks >= max(FEWEST_CHUNKS, len(plan.seats))


def _company(plan: Plan) -> tuple[str, ...]:
    return plan.codec, *(seat.contact.id for seat in plan.seats)


class Pacing:
    """Times are kept for one value, since DiLoCo's fragments differ in size."""

    def __init__(self) -> None:
        self._company: tuple[str, ...] = ()
        self._to_measure = MEASURED_ROUNDS
        self._measured: list[float] = []
        self._paced: list[float] = []

    def pace(self, plan: Plan, layout: Layout) -> float | None:
        """The seconds in which each member should send a chunk, if this round is to be paced."""
        measured = _company(plan) == self._company and len(self._measured) == self._to_measure
        if not (measured and _is_even(plan, layout)):
            return None
        seconds = min(self._measured + self._paced) * layout.values
        chunks = 2 * layout.full_chunks * (1 - 1 / len(plan.seats))
        return seconds / chunks if seconds >= SHORTEST_SECONDS else None

    def record(self, plan: Plan, layout: Layout, seconds: float, *, paced: bool) -> None:
        """A committed exchange has taken so long."""
        if paced:
            self._paced.append(seconds / layout.values)
            slower = self._paced[-1] > SLOWDOWN * fmean(self._measured)
            if slower and len(self._paced) == 1:  # so pacing itself may be the cause
                self._begin_cycle(min(2 * self._to_measure, CYCLE_ROUNDS))
            elif slower or len(self._paced) >= CYCLE_ROUNDS - MEASURED_ROUNDS:
                self._begin_cycle()
        elif _is_even(plan, layout) and seconds >= SHORTEST_SECONDS:
            if _company(plan) != self._company:
                self._company = _company(plan)
                self._begin_cycle()
            self._measured = [*self._measured, seconds / layout.values][-self._to_measure :]

    def _begin_cycle(self, to_measure: int = MEASURED_ROUNDS) -> None:
        self._to_measure, self._measured, self._paced = to_measure, [], []
