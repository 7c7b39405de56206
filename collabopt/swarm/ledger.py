"""What a coordinator of an owned run holds against contributors that spoil attempts. No I/O and no clock.

It outlasts the contributor's stream, and one good round does not wipe it, since either would let a stranger
spoil every other attempt for ever.
"""

from dataclasses import dataclass

FORGIVEN_SECONDS = 600.0
"""One spoilt attempt is forgotten in this time."""
FIRST_BENCH_SECONDS, MOST_FAULTS = 5.0, 9.0
MAX_RECORDS = 4096


@dataclass
class _Account:
    faults: float = 0.0
    noted_at: float = 0.0
    benched_until: float = 0.0

    def charge(self, at: float) -> float:
        """Note a spoilt attempt, and return the seconds to sit out. A rare one is free: links do break."""
        left = max(self.faults - (at - self.noted_at) / FORGIVEN_SECONDS, 0.0) if self.faults else 0.0
        self.faults, self.noted_at = min(left + 1, MOST_FAULTS), at
        seconds = FIRST_BENCH_SECONDS * 2 ** (self.faults - 2) if self.faults > 1.5 else 0.0
        self.benched_until = max(self.benched_until, at + seconds)
        return seconds


class Ledger:
    def __init__(self) -> None:
        self._records: dict[str, _Account] = {}

    def benched_until(self, holder: str) -> float:
        return self._records[holder].benched_until if holder in self._records else 0.0

    def charge(self, holder: str, at: float) -> float:
        record = self._records[holder] = self._records.pop(holder, None) or _Account()
        if len(self._records) > MAX_RECORDS:
            del self._records[next(iter(self._records))]
        return record.charge(at)
