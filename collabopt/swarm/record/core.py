"""What a trusted peer remembers of its run. Any thread may call it, and only `flush` waits for the disk."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import Literal, get_args

from collabopt._util.files import StrPath
from collabopt.protocol.leases import Lease, WantLease
from collabopt.protocol.news import MAX_CAUSE, Happening, Profile
from collabopt.protocol.records import MAX_MEMBERS, Head, Plan, digest_of
from collabopt.protocol.rows import (
    LONGEST_TIME,
    MAX_CREDITED,
    MAX_EVENTS,
    MAX_LEASED,
    MAX_MEASURED,
    Credit,
    Event,
    Leased,
    Measured,
    Milestone,
    Note,
    Person,
    Place,
    Point,
    Row,
    Span,
)
from collabopt.swarm.record.leases import spared
from collabopt.swarm.record.ledger import MAX_KEPT, Gap, Ledger
from collabopt.swarm.record.store import Settings, Store, Stored

log = logging.getLogger(__name__)

MAX_MILESTONES = 64
MAX_PEOPLE = MAX_CREDITED + 2 * MAX_MEMBERS
MAX_NOTES = MAX_EVENTS + MAX_PEOPLE + MAX_MEASURED + MAX_LEASED
WRITE_SECONDS, SHORTEST_PAUSE = 1.0, 0.1
_MILESTONES = frozenset(get_args(Milestone))


class RunRecord:
    """The curve, events, leases and each peer's credit, kept in an SQLite file or, with no path, in memory.

    A head that is merely behind deletes nothing, since a peer that starts is behind for a while. The record
    goes back when a commit builds on an earlier head, or the owner rolls the run back.
    """

    def __init__(self, path: StrPath | None = None) -> None:
        """Raises `StateError` if the file is of a newer version."""
        self.clock: Callable[[], float] = time.time
        self.on_note: Callable[[], None] = lambda: None
        """Hears of each event that this peer notes, on any thread."""
        self.answer_lease: Callable[[str, WantLease], Lease] = lambda *_: Lease()
        """This peer's own coordinator, while it has one."""
        self.leases_heard = 0
        """Rises when another peer's rows change the leases."""
        self._unsent: deque[Note] = deque(maxlen=MAX_NOTES)
        self._lock, self._writing = threading.RLock(), threading.Lock()
        self._serials = count()
        self._store = None if path is None else Store(Path(path))
        rows = self._store.read() if self._store else []
        settings = next((row for row in rows if isinstance(row, Settings)), Settings(generation=0, kept=()))
        stored = _ledger_of(rows)
        self._ledger = stored.leading_to(stored.tip) if stored.tip else Ledger()
        self._generation, self._kept = settings.generation, frozenset(settings.kept)
        self._events = {row.id: row for row in rows if isinstance(row, Event)}
        self._people = {row.id: row for row in rows if isinstance(row, Person)}
        self._measured = {row.epoch: row for row in rows if isinstance(row, Measured)}
        self._leases = {row.key: row for row in rows if isinstance(row, Leased)}
        self._credits: dict[str, Credit] = {}
        self._changed = True
        self._closed = threading.Event()
        self._urgent = threading.Event()
        """After a crash the log brings back commits, but no name or event."""
        if self._store is not None:
            threading.Thread(target=self._keep_writing, name="collabopt-record", daemon=True).start()

    # The disk

    def _keep_writing(self) -> None:
        while not self._closed.wait(SHORTEST_PAUSE):
            self._urgent.wait(WRITE_SECONDS - SHORTEST_PAUSE)
            self._urgent.clear()
            if not self._closed.is_set():
                self.flush()

    def flush(self) -> bool:
        """Write what has changed. False if the disk refuses, which is warned of and tried again."""
        with self._writing:
            if self._store is None or not self._changed:
                return True
            with self._lock:
                settings = Settings(generation=self._generation, kept=tuple(sorted(self._kept)))
                rows: list[Stored] = [settings, *self.history(), *self.notes()]
                self._changed = False
            if not (written := self._store.write({row.key: row for row in rows})):
                self._changed = True
            return written

    def close(self) -> None:
        self._closed.set()
        self._urgent.set()
        self.flush()

    # Commits

    def keep_epochs(self, epochs: Iterable[int]) -> None:
        """Credit can go back exactly to each of these. Name an epoch before it is 64 rounds old."""
        kept = sorted(set(epochs))
        if len(kept) > MAX_KEPT:
            log.warning("Credit can go back exactly only to the newest %d checkpoints.", MAX_KEPT)
        with self._lock:
            self._kept, self._changed = frozenset(kept[-MAX_KEPT:]), True

    def add_replayed(self, plan: Plan, head: Head, figures: Mapping[str, float]) -> None:
        """A commit from a log. It changes nothing if the record may hold it already."""
        with self._lock:
            tip = self._ledger.tip
            if tip and head.generation <= self._generation:
                is_merged = head.epoch <= tip.epoch and self._ledger.end_at(head.epoch) is None
                if is_merged or head.generation < self._generation:
                    return
            self.add_round(plan, head, figures, None)

    def add_round(self, plan: Plan, head: Head, figures: Mapping[str, float], seconds: float | None) -> None:
        """A commit that has just been made, and how long after the last, if that is known."""
        with self._lock:
            if self._ledger.find(head):
                return
            self.note_head(plan.parent)
            start = self._ledger.find(plan.parent) or Place.of(plan.parent)
            if start is not self._ledger.tip and self._ledger.spans:
                self._move(start)
            credit = {seat.contact.id: seat.samples for seat in plan.seats if seat.samples}
            span = Span(start=start, end=Place.of(head), generation=head.generation, credit=credit)
            point = Point(
                epoch=head.epoch,
                rounds=1,
                time=self.now(),
                samples=0 if seconds is None else plan.samples,
                seconds=seconds or 0.0,
                figures={name: (value, plan.samples) for name, value in figures.items()},
            )
            self._ledger.append(span, point, self._kept)
            self._generation, self._changed = head.generation, True

    def note_head(self, head: Head) -> None:
        """Where the run stands. If the owner has rolled it back, the record follows at once."""
        with self._lock:
            if head.generation <= self._generation:
                return
            self._generation, self._changed = head.generation, True
            self._measured = {epoch: row for epoch, row in self._measured.items() if epoch <= head.epoch}
            if (tip := self._ledger.tip) is None or head.epoch > tip.epoch:
                return
            if (place := self._ledger.find(head)) is None and self._ledger.end_at(head.epoch):
                # It is on another branch, which may have left ours at the last rollback.
                spans, last = self._ledger.spans, self._ledger.spans[-1].generation
                self._ledger = Ledger([s for s in spans if not 0 < last == s.generation], self._ledger.points)
            self._ledger = self._ledger.leading_to(place or Place.of(head))
            cause = f"the owner took the run back from epoch {tip.epoch} to {head.epoch}"
            self._add_event("rolled_back", None, "", cause, head.epoch, about=str(head.generation))

    def _move(self, place: Place, other: Ledger | None = None) -> None:
        old, new = self._ledger, self._ledger.leading_to(place, other)
        ends = {span.end.epoch: span.end for span in new.spans} | {place.epoch: place}
        if other is not None:
            new.split_as(old, self._kept)
            new.thin(self._kept)
        self._ledger, self._changed = new, True
        if lost := [
            span
            for span in old.spans
            if span.end.epoch > place.epoch or ends.get(span.end.epoch, span.end) != span.end
            if span.generation >= self._generation
        ]:
            first, last = min(lost[0].start.epoch, place.epoch) + 1, lost[-1].end
            rounds = f"round {first}" if first == last.epoch else f"rounds {first} to {last.epoch}"
            cause = f"the run went on without {rounds}, and the credit for that is taken back"
            self._add_event("discarded", None, "", cause, first - 1, about=last.id)

    # Events and names

    def note(self, kind: Literal["warning", "changed"], cause: str) -> None:
        """Tell the run's watchers. The cause is cut to 200 characters."""
        self.note_event(kind, None, "", cause)

    def note_event(
        self, kind: Happening | Milestone, peer: str | None, name: str, cause: str, evidence: str = ""
    ) -> None:
        with self._lock:
            if peer is not None and not name:
                named = (event.name for event in reversed(self._events.values()) if event.peer == peer)
                name = self._people[peer].name if peer in self._people else next(named, "")
            self._add_event(
                kind, peer, name, cause, tip.epoch if (tip := self._ledger.tip) else 0, "", evidence
            )

    def _add_event(
        self,
        kind: Happening | Milestone,
        peer: str | None,
        name: str,
        cause: str,
        epoch: int,
        about: str = "",
        evidence: str = "",
    ) -> None:
        at, serial = self.now(), next(self._serials)
        cause = cause.encode(errors="replace").decode()[:MAX_CAUSE]
        id_ = digest_of([repr((kind, about or (at, serial, peer, cause))).encode()]).hex()
        event = partial(Event, id=id_, time=at, serial=serial, epoch=epoch)
        self.take_notes([event(kind=kind, peer=peer, name=name, cause=cause, evidence=evidence)])
        self.on_note()

    def name(self, peer: str, profile: Profile) -> None:
        known = self._people.get(peer)
        if known is None or (known.name, known.device) != (profile.name, profile.device):
            self.take_notes([Person(id=peer, name=profile.name, device=profile.device)])

    def names_of(self, peers: Iterable[str]) -> list[Person]:
        with self._lock:
            return [self._people[peer] for peer in peers if peer in self._people]

    def take_notes(self, rows: Iterable[Row], *, rename: bool = True) -> None:
        """Add the notes among these."""
        with self._lock:
            for row in rows:
                if isinstance(row, Event):
                    known = self._events.get(row.id)
                    # Whoever saw a rollback at the lowest epoch saw it happen.
                    if known is not None and (known.epoch, known.time) <= (row.epoch, row.time):
                        continue
                    self._events[row.id] = row
                elif isinstance(row, Person):
                    if row.id in self._people and (self._people[row.id] == row or not rename):
                        continue
                    self._people[row.id] = row
                elif isinstance(row, Measured):
                    if not self._take_measured(row):
                        continue
                elif isinstance(row, Leased):
                    lease = self._leases.get(row.key)
                    if lease is not None and (lease.revision, lease.packed) >= (row.revision, row.packed):
                        continue
                    self._leases[row.key] = row
                    self.leases_heard += 1
                else:
                    continue
                self._changed = True
                self._unsent.append(row)
                self._urgent.set()
            self._trim_notes()

    def _take_measured(self, row: Measured) -> bool:
        known = self._measured.get(row.epoch)
        if known is not None and (known.generation, known.time) >= (row.generation, row.time):
            return False
        rollbacks = (event for event in self._events.values() if event.kind == "rolled_back")
        if row.generation < self._generation and any(
            e.epoch < row.epoch and e.time > row.time for e in rollbacks
        ):
            return False
        self._measured[row.epoch] = row
        return True

    def _trim_notes(self) -> None:
        if len(self._leases) > MAX_LEASED:
            self._leases = {row.key: row for row in spared(self._leases.values(), MAX_LEASED * 7 // 8)}
        while len(self._measured) > MAX_MEASURED:
            # The one whose neighbours are closest goes, unless it is the best.
            epochs = sorted(self._measured)
            best = min(epochs, key=lambda epoch: self._measured[epoch].held_out_loss)
            gaps = zip(epochs, epochs[1:], epochs[2:], strict=False)
            del self._measured[min((after - before, at) for before, at, after in gaps if at != best)[1]]
        if len(self._events) > MAX_EVENTS:
            events = sorted(self._events.values(), key=lambda event: (event.time, event.serial))
            lasting = {e.id for e in [e for e in events if e.kind in _MILESTONES][-MAX_MILESTONES:]}
            for event in [event for event in events if event.id not in lasting][: len(events) - MAX_EVENTS]:
                del self._events[event.id]
        if len(self._people) > MAX_PEOPLE:
            # A name may come before the commit that credits it.
            for peer in [peer for peer in self._people if peer not in self._ledger.totals][:-MAX_MEMBERS]:
                del self._people[peer]

    def now(self) -> float:
        return min(max(self.clock(), 0.0), LONGEST_TIME)

    # Held-out losses and leases

    def note_loss(self, head: Head, loss: float) -> None:
        self.take_notes(
            [Measured(epoch=head.epoch, generation=head.generation, time=self.now(), held_out_loss=loss)]
        )
        self.on_note()

    @property
    def epoch(self) -> int:
        return tip.epoch if (tip := self._ledger.tip) else 0

    def credit_at(self, peer: str, epoch: int) -> int:
        with self._lock:
            return self._ledger.credit_at(peer, epoch)

    def leases(self) -> list[Leased]:
        with self._lock:
            return list(self._leases.values())

    def note_leases(self, rows: Collection[Leased]) -> None:
        """As this peer's coordinator has decided them. They wait for the next regular write."""
        with self._lock:
            self._leases.update((row.key, row) for row in rows)
            self._unsent.extend(rows)
            self._changed = True
            self._trim_notes()

    # For other trusted peers

    def history(self) -> list[Span | Point]:
        with self._lock:
            return [*self._ledger.spans, *self._ledger.points]

    def notes(self) -> list[Note]:
        with self._lock:
            return [
                *self._events.values(),
                *self._people.values(),
                *self._measured.values(),
                *self._leases.values(),
            ]

    def unsent(self) -> list[Note]:
        """The notes that are new since the last call."""
        with self._lock:
            notes = list(self._unsent)
            self._unsent.clear()
            return notes

    def gaps(self, head: Head | None) -> list[Gap]:
        with self._lock:
            return self._ledger.gaps(head) if head else []

    def fills(self, gaps: Iterable[Gap]) -> bool:
        with self._lock:
            return self._ledger.fills(gaps)

    def take_history(self, rows: Collection[Row], head: Head) -> None:
        """Fill our gaps from another peer's rows. `head` is where the run stood when we asked."""
        theirs = _ledger_of(rows)
        if not theirs.spans:
            return
        with self._lock:
            if head.generation < self._generation:
                return
            self.note_head(head)
            ours, place = self._ledger, theirs.find(head) or Place.of(head)
            is_passed = ours.find(head) or any(span.start.id == head.id.hex() for span in ours.spans)
            self._move(ours.spans[-1].end if is_passed else place, theirs)

    # For watchers

    def shown(self, head: Head | None, members: Collection[str]) -> tuple[list[Row], dict[str, int]]:
        """The rows of that head's history, and apart from them the members' credit."""
        with self._lock:
            ledger = self._ledger
            if head is None:
                ledger = Ledger()
            elif (place := ledger.find(head)) is not ledger.tip:
                ledger = ledger.leading_to(place or Place.of(head))
            self._credits = {p: self._credit(p, n) for p, n in ledger.totals.items() if p not in members}
            rows: list[Row] = [*ledger.points, *self._events.values(), *self._credits.values()]
            rows += (row for epoch, row in self._measured.items() if head and epoch <= head.epoch)
            return rows, {peer: ledger.totals[peer] for peer in members}

    def _credit(self, peer: str, samples: int) -> Credit:
        """The same row as the last time, if it can be, since a view is made of thousands."""
        last, person = self._credits.get(peer), self._people.get(peer)
        if last is not None and last.samples == samples and (person is None or last.person is person):
            return last
        return Credit(person=person or Person(id=peer, name="", device=""), samples=samples)


def credit_in(path: Path) -> list[Credit]:
    """Everyone's, from a record's file, which its peer may be writing."""
    rows = Store(path).read()
    stored, people = _ledger_of(rows), {row.id: row for row in rows if isinstance(row, Person)}
    totals = stored.leading_to(stored.tip).totals if stored.tip else {}
    return [
        Credit(person=people.get(p) or Person(id=p, name="", device=""), samples=n) for p, n in totals.items()
    ]


def _ledger_of(rows: Collection[object]) -> Ledger:
    return Ledger((r for r in rows if isinstance(r, Span)), (r for r in rows if isinstance(r, Point)))
