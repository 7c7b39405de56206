"""Who gets which parts of a run's data. No I/O and no clock. All its state is in the rows that it gives."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from collabopt.protocol.leases import MAX_HELD, Lease, Usage, WantLease
from collabopt.protocol.records import digest_of
from collabopt.protocol.rows import Leased

MAX_BOOKS = 4096
SHARES_LEFT = 4
"""Each holder's share of what is left comes in so many leases or more, so that all end a pass together."""
_LARGEST = (1 << 62) - 1


@dataclass
class _Book:
    """The leases of one data set that still matter."""

    granted: int = 0
    opened: int = 0
    """The visits that have begun."""
    fronts: dict[int, Leased] = field(default_factory=dict)
    """By visit, the last lease of each shard that has parts left."""
    returned: dict[int, Leased] = field(default_factory=dict)
    holders: dict[str, int] = field(default_factory=dict)
    """The visit that each is at, and whose files it has."""


class LeaseDesk:
    """A peer keeps to its shard for as long as it can, and shards are shared only when none is free."""

    def __init__(self, rows: Iterable[Leased], credit_at: Callable[[str, int], int]) -> None:
        """`credit_at` gives the samples that a peer had been credited with at an epoch."""
        self._credit_at = credit_at
        self._books: defaultdict[str, _Book] = defaultdict(_Book)
        self._held: dict[str, dict[int, Leased]] = {}
        self._changed: dict[str, Leased] = {}
        self._epoch = 0
        for row in sorted(rows, key=lambda row: row.serial):
            self._file(row)
        self._changed.clear()

    @property
    def holders(self) -> list[str]:
        return list(self._held)

    def changes(self) -> list[Leased]:
        """The rows that are new since the last call."""
        changed, self._changed = self._changed, {}
        return list(changed.values())

    def answer(self, peer: str, request: WantLease, epoch: int) -> Lease:
        self._epoch = epoch
        # The numbers are part of the name, so that nobody can spoil others' leases with false ones.
        data = digest_of([f"{request.data} {request.shards} {request.parts}".encode()]).hex()
        own = {serial: row for serial, row in self._held.get(peer, {}).items() if row.data == data}
        reports = {usage.serial: usage for usage in request.held}
        lost = tuple(reports.keys() - own.keys())
        place = self._books[data].holders.get(peer) if data in self._books else None
        if not own.keys() & reports.keys():
            self.take_back(peer, epoch)  # as when it was killed, and is back at once
            own = {}
        credit = min(self._credit_at(peer, request.epoch) + request.ahead * request.fragments, _LARGEST)
        for serial, row in own.items():
            self._note(row, reports.get(serial), credit)
        if not request.wanted or len(self._held.get(peer, ())) >= MAX_HELD:
            return Lease(lost=lost)
        row = self._grant(peer, data, request, place, credit)
        return Lease(**row.model_dump(include={"serial", "visit", "start", "stop", "skip"}), lost=lost)

    def take_back(self, peer: str, epoch: int) -> None:
        """From one that has gone. Its credit beyond what it last reported shows how far it came."""
        self._epoch = epoch
        if not (rows := list(self._held.get(peer, {}).values())):
            return
        further = max(self._credit_at(peer, epoch) - rows[-1].credit, 0) // rows[-1].fragments
        for row in rows:
            more = further if row.size is None else min(further, max(row.size - row.used, 0))
            further -= more
            used = min(row.used + more, _LARGEST)
            self._change(row, used=used, state="done" if _is_used_up(used, row.size) else "returned")

    def _note(self, row: Leased, usage: Usage | None, credit: int) -> None:
        if usage is None:
            self._change(row, state="returned")
            return
        state = "done" if _is_used_up(usage.used, usage.size) else "held"
        self._change(row, used=usage.used, size=usage.size, state=state, credit=credit)
        if usage.ends_shard and (front := self._books[row.data].fronts.get(row.visit)):
            self._change(front, is_front=False)

    def _grant(self, peer: str, data: str, request: WantLease, place: int | None, credit: int) -> Leased:
        if data not in self._books and len(self._books) >= MAX_BOOKS:
            idle = (name for name, book in self._books.items() if not book.holders)
            self._books.pop(min(idle, key=lambda name: self._books[name].granted, default=""), None)
        book = self._books[data]
        returned = sorted(book.returned.values(), key=lambda row: (row.visit != place, row.visit, row.start))
        if returned and (returned[0].visit == place or place not in book.fronts):
            self._change(last := returned[0], state="passed")
            visit, start, stop, skip = last.visit, last.start, last.stop, min(last.skip + last.used, _LARGEST)
            is_front = False
        else:
            visit = place if place is not None and place in book.fronts else self._next_visit(book, request)
            start = skip = 0
            if front := book.fronts.get(visit):
                self._change(front, is_front=False)
                start = front.stop
            wanted = request.wanted * max(len(self._held) // 256, 1)  # a crowd must ask less often
            share = (request.parts - start) // (SHARES_LEFT * max(len(book.holders), 1))
            stop = min(start + min(wanted, max(share, request.least)), request.parts)
            is_front = stop < request.parts
        row = Leased(
            data=data,
            serial=book.granted,
            peer=peer,
            visit=visit,
            start=start,
            stop=stop,
            skip=skip,
            first_epoch=self._epoch,
            last_epoch=self._epoch,
            credit=credit,
            fragments=request.fragments,
            opened=max(book.opened, visit + 1),
            is_front=is_front,
        )
        self._file(row)
        return row

    def _next_visit(self, book: _Book, request: WantLease) -> int:
        """One that was left, or else a new one, or else the least advanced. A new pass comes last."""
        if left := book.fronts.keys() - book.holders.values():
            return min(left)
        if book.opened % request.shards or not book.fronts:
            return book.opened
        return min(book.fronts, key=lambda visit: book.fronts[visit].stop)

    def _change(self, row: Leased, **changes: Any) -> None:
        row = self._changed.get(row.key, row)
        if "state" in changes:
            changes["last_epoch"] = self._epoch
        self._file(
            Leased.model_validate(row.model_dump() | changes | {"revision": min(row.revision + 1, _LARGEST)})
        )

    def _file(self, row: Leased) -> None:
        book, held = self._books[row.data], self._held.setdefault(row.peer, {})
        self._changed[row.key] = row
        book.granted, book.opened = max(book.granted, row.serial + 1), max(book.opened, row.opened)
        if row.is_front:
            book.fronts[row.visit] = row
        elif row.visit in book.fronts and book.fronts[row.visit].serial == row.serial:
            del book.fronts[row.visit]
        if row.state == "returned":
            book.returned[row.serial] = row
        else:
            book.returned.pop(row.serial, None)
        if row.state == "held":
            held[row.serial] = row
            book.holders[row.peer] = held[max(held)].visit
        elif row.serial in held and held[row.serial].data == row.data:
            del held[row.serial]
        if not held:
            del self._held[row.peer]
            book.holders.pop(row.peer, None)


def _is_used_up(used: int, size: int | None) -> bool:
    return size is not None and used >= size


def spared(rows: Iterable[Leased], most: int) -> list[Leased]:
    """The latest so many, with those first that a desk needs."""
    rows = list(rows)
    newest: dict[str, int] = {}
    for row in rows:
        newest[row.data] = max(newest.get(row.data, 0), row.serial)

    def worth(row: Leased) -> tuple[bool, int, int]:
        needed = row.is_front or row.state in ("held", "returned") or row.serial == newest[row.data]
        return needed, row.last_epoch, row.serial

    return sorted(rows, key=worth)[-most:]
