"""Who sits out, why, and for how long. No I/O and no clock."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from collabopt._util.backoff import backoff
from collabopt.swarm.timeouts import LONGEST_SILENCE

Offence = Literal["bad_input", "outlier", "delay", "unreliable", "lie"]

PENALTIES: dict[Offence, tuple[float, float]] = {
    "bad_input": (5.0, 600.0),
    "outlier": (600.0, 86400.0),
    "delay": (40.0, 3 * 3600.0),
    "unreliable": (3600.0, 30 * 86400.0),
    "lie": (inf, inf),
}
"""The fewest and the most seconds of each. But for a delay's, they double with every further offence."""
DELAY_SHARE = 0.04
"""Of the run's time, what one untrusted peer may waste. So each wasted second takes 25 s to work off."""
MISHAP_SECONDS, MISHAP_FACTOR = 600.0, 50
"""One long delay is free in this time, or in so many times its length, since honest links break too."""
MAX_RECORDS = 16384


@dataclass
class _Record:
    count: int = 0
    until: float = -inf
    paid_at: float = -inf
    """When the delays so far will have been worked off."""
    free_at: float = -inf
    known: bool = False


class PenaltyTracker:
    """Kept by a name of the caller's choice, so that a penalty can outlast the offender's stream."""

    def __init__(self) -> None:
        self._records: dict[tuple[Offence, str], _Record] = {}
        self.round_seconds = 0.0

    def seconds_left(self, offence: Offence, name: str, at: float) -> float:
        record = self._records.get((offence, name))
        return max(record.until - at, 0.0) if record else 0.0

    def punish(self, offence: Offence, name: str, at: float) -> float:
        """Returns the seconds to sit out."""
        record = self._record(offence, name)
        record.count += 1
        record.until = at + (seconds := backoff(record.count, *PENALTIES[offence]))
        return seconds

    def charge(
        self, name: str, at: float, wasted: float, *, habitual: bool = False, advanced: float = 0.0
    ) -> float:
        """The run has waited so long for this peer alone. Returns the seconds that it now sits out.

        It is `habitual` if the peer's rounds cost more than their samples save. If it comes to sit out, it
        also owes the seconds that were `advanced` to it as a newcomer.
        """
        record, (fewest, most) = self._record("delay", name), PENALTIES["delay"]
        longest = 2 * self.round_seconds + LONGEST_SILENCE if self.round_seconds else inf
        if DELAY_SHARE * fewest / 2 <= wasted <= longest and at >= record.free_at and not habitual:
            record.free_at = at + max(MISHAP_SECONDS, MISHAP_FACTOR * wasted)
            return 0.0
        record.paid_at = min(max(record.paid_at, at) + wasted / DELAY_SHARE, at + most)
        # Sitting out costs a few rounds' samples and a download, which is not worth it for less.
        worth_keeping = 0.0 if habitual else min(self.round_seconds / 2 / DELAY_SHARE, most / 2)
        if record.paid_at - at < max(fewest, worth_keeping):
            return 0.0
        if begins := at >= record.until:
            record.known = False
            record.paid_at = min(record.paid_at + advanced / DELAY_SHARE, at + most)
        record.until = record.paid_at
        return record.until - at if begins else 0.0

    def make_debt_known(self, name: str) -> bool:
        """True the first time in each spell of sitting out for delays."""
        record = self._records["delay", name]
        was_known, record.known = record.known, True
        return not was_known

    def credit(self, name: str, saved: float) -> None:
        """Its samples have saved the run so long, which makes up for as much delay."""
        if (record := self._records.get(("delay", name))) is not None:
            record.paid_at -= saved / DELAY_SHARE

    def pardon(self, offence: Offence, name: str) -> None:
        self._records.pop((offence, name), None)

    def end_first(self, offence: Offence, name: str) -> None:
        """Cut short the penalty of a first offence, which still counts towards the next."""
        if (record := self._records.get((offence, name))) is not None and record.count < 2:
            record.until = -inf

    def _record(self, offence: Offence, name: str) -> _Record:
        """The oldest records make room."""
        record = self._records[offence, name] = self._records.pop((offence, name), _Record())
        if len(self._records) > MAX_RECORDS:
            del self._records[next(iter(self._records))]
        return record
