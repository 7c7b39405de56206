"""Timing the rounds for watchers. No decision rests on it."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from statistics import median_low

from collabopt._util.backoff import backoff
from collabopt.protocol.news import Health, Holdup
from collabopt.protocol.records import MAX_SECONDS, Head, Plan, Seat
from collabopt.protocol.spec import RunSpec
from collabopt.swarm.allreduce.chunks import size_of
from collabopt.swarm.coordinator.attempt import Attempt
from collabopt.swarm.coordinator.diagnosis import ExchangeTimes, RoundTimes, Transfer, diagnose
from collabopt.swarm.coordinator.goodput import Size
from collabopt.swarm.coordinator.groups import Load, trusted_bytes
from collabopt.swarm.coordinator.member_state import (
    LONGEST_QUIET_SECONDS,
    QUIET_BATCHES,
    QUIET_SECONDS,
    MemberState,
)
from collabopt.swarm.coordinator.members import MemberTable
from collabopt.swarm.coordinator.planner import Speeds
from collabopt.swarm.environment import now
from collabopt.swarm.rpc.probe import LONGEST_RECHECK_SECONDS, Bandwidth

FEWEST_KEPT, MOST_KEPT, KEPT_SECONDS = 6, 32, 10.0
"""The diagnosis goes by the rounds of the last so many seconds, within these two numbers."""
FRESH_SECONDS = 1.0
CHANGED, WORTH_A_PROBE_SECONDS, PROBE_PAUSE_SECONDS = 2.0, 0.4, 30.0
"""One link is probed again once exchanges take so many times more or less time, and at least so long."""


@dataclass
class _Gathering:
    """The time since the last commit."""

    began: float
    waiting: float = 0.0
    """For peers: too few had seats, or none was at work."""
    retrying: float = 0.0
    failures: int = 0
    samples: int = 0
    enough_at: float = inf
    """When the samples met the target."""
    due_at: dict[str, float] = field(default_factory=dict)
    result_at: Mapping[str, float] | None = None
    """When each member had the last commit's result. None while that is on its way."""


class RoundMonitor:
    """Divides the time between commits into phases, and keeps what the diagnosis needs."""

    def __init__(self, table: MemberTable, speeds: Speeds) -> None:
        self._table = table
        self._speeds = speeds
        self._current = _Gathering(now(), result_at={})
        self._noted_at = self._moved_at = now()
        self._lacks_peers = True
        self._needed = 0
        self._fragments = 1
        self._exchange_seconds = 0.0
        self._rounds: deque[RoundTimes] = deque(maxlen=MOST_KEPT)
        self._exchanges: deque[ExchangeTimes] = deque(maxlen=MOST_KEPT)
        self._holdups: tuple[Holdup, ...] = ()
        self._diagnosed_at = -inf
        self._probed_for: float | None = None
        """How long exchanges took when the links were last known."""
        self._changed = asyncio.Event()
        self._rechecked: Bandwidth | None = None

    # What happens

    def note_gathering(
        self, head: Head, spec: RunSpec, counted: Mapping[MemberState, int], needed: int
    ) -> None:
        """In every decision between attempts. `needed` members must be due for a call."""
        current, at = self._current, now()
        samples = min(sum(counted.values()), spec.target_samples or 1 << 62)
        due = [member for member in counted if member.due and member.id not in current.due_at]
        if self._lacks_peers:
            current.waiting += at - self._noted_at
        elif (samples > current.samples or due) and current.result_at is not None:
            batch = _longest_batch(counted)
            if at - self._moved_at > max(QUIET_SECONDS, QUIET_BATCHES * batch):
                current.waiting += at - self._moved_at - batch
                current.enough_at = inf
        if self._lacks_peers or samples > current.samples or due:
            self._moved_at = at

        current.samples = samples
        current.due_at |= {member.id: at for member in due}
        self._noted_at, self._needed, self._fragments = at, needed, len(spec.layouts)
        self._lacks_peers = sum(member.trains for member in counted) < needed and (
            len(self._working(head)) < needed or not self._table.can_go_on(head, at)
        )
        enough = samples >= max(spec.target_samples, 1) and current.due_at and not self._lacks_peers
        current.enough_at = min(current.enough_at, at) if enough else inf

    def note_plan(self, plan: Plan) -> None:
        self._exchange_seconds = max(self._exchange_seconds, plan.seconds)
        self._moved_at = now()

    def note_abort(self, attempt: Attempt) -> None:
        current = self._current
        current.retrying += now() - attempt.called_at
        current.failures += 1
        current.enough_at = inf
        self._noted_at = self._moved_at = now()

    def note_commit(self, attempt: Attempt, plan: Plan) -> dict[str, float]:
        """Returns the seconds of each phase since the last commit."""
        ended, called, at = self._current, attempt.called_at, now()
        self._current, self._noted_at, self._moved_at = _Gathering(at), at, at
        enough_at, result_at = min(ended.enough_at, called), ended.result_at or {}

        def kept_waiting(member: MemberState) -> float:
            ready = max(ended.due_at.get(member.id, -inf), result_at.get(member.id, -inf))
            answer = attempt.ready_at.get(member, called) - called
            return max(min(ready, called) - enough_at, 0.0) + answer

        speed = sum(member.speed for member, seat in attempt.seats.items() if seat.samples)
        computing = plan.samples / self._fragments / speed if speed else 0.0
        # Samples that were made while the run waited, or under the last coordinator, took their time too.
        unseen = max(computing - (attempt.started_at - ended.began - ended.waiting), 0.0)
        waiting = max(ended.waiting - unseen, 0.0)
        total = at - ended.began + (0.0 if self._rounds else max(unseen - ended.waiting, 0.0))
        late = {member.id: kept_waiting(member) for member in attempt.seats if member.trains}
        self._rounds.append(RoundTimes(max(total - waiting, 0.0), computing, ended.retrying, late))

        # The last result reached the untrusted members after its commit, so that time falls in this round.
        arrivals = [min(max(moment, ended.began), called) for moment in result_at.values()] or [ended.began]
        for_result = max(max(arrivals) - enough_at, 0.0)
        delivering = min(median_low(arrivals), enough_at) - ended.began + for_result
        phases = {
            "waiting": waiting,
            "retrying": ended.retrying,
            "calling": attempt.started_at - enough_at - for_result,
            "exchanging": at - attempt.started_at + delivering,
            "gathering": inf,
        }
        left = total
        for phase, most in phases.items():
            phases[phase] = _bounded(min(most, left))
            left -= phases[phase]
        return phases

    def note_exchange(
        self, attempt: Attempt, plan: Plan, held: Mapping[str, float], arrivals: Mapping[MemberState, float]
    ) -> None:
        """Once each listener has the result, or is waited for no longer."""
        committed_at, layout, seats = self._current.began, attempt.layout, attempt.seats
        parts = sum(seat.share for seat in seats.values())
        reducers = [member for member, seat in seats.items() if 4 * len(seats) * seat.share >= parts]
        few = plan.lanes or 2 * sum(member.trusted and bool(member.dialable) for member in seats) <= len(
            seats
        )
        hub = max(reducers, key=lambda member: seats[member].share) if few else None
        times = {m: at for m, at in arrivals.items() if hub is None or m not in reducers}
        typical = median_low(times.values() or [committed_at])

        sizes = {codec: size_of(layout, codec) for codec in {seat.codec for seat in seats.values()}}
        own = {member: sizes[seat.codec] * bool(seat.samples) for member, seat in seats.items()}
        result = size_of(layout, plan.codec, sum(map(bool, own.values())))
        everyones, listeners = sum(own.values()), sum(seat.listens for seat in seats.values())

        def traffic(member: MemberState) -> tuple[float, float]:
            share, listens = seats[member].share / parts, seats[member].listens
            if plan.lanes:
                return _traffic_in_groups(plan, seats[member], Size(own[member] or result, result))
            sent = (1 - share) * own[member] + share * result * (listeners - listens)
            return sent, (1 - share) * result * listens + share * (everyones - own[member])

        transfers = {
            member.id: Transfer(
                held.get(member.id, 0.0),
                max(at - typical, 0.0),
                max(min(at, committed_at) - typical, 0.0),
                *traffic(member),
                self._speeds.measured(member.id).up,
                *member.probed,
                member.join.profile.round_trip,
            )
            for member, at in times.items()
        }
        overlapped = 0.0 if plan.upload_first else 1 - len(layout.chunks) / sum(map(len, layout.chunks))
        hub_id, hub_bytes = (hub.id, max(traffic(hub))) if hub else (None, 0.0)
        self._exchanges.append(
            ExchangeTimes(
                typical - attempt.started_at,
                transfers,
                hub_id,
                hub_bytes,
                overlapped,
                next(iter(self._table.members), ""),
            )
        )
        self._exchange_seconds = max(times.values(), default=typical) - attempt.started_at
        self._current.result_at = {member.id: at for member, at in times.items()}
        self._moved_at = now()
        self._notice_change()

    # Links that change

    def _notice_change(self) -> None:
        least, most = (pick(each.common for each in list(self._exchanges)[-2:]) for pick in (min, max))
        if self._probed_for is None:
            self._probed_for = least
        elif least > CHANGED * self._probed_for or most < self._probed_for / CHANGED:
            self._probed_for, self._rechecked = self._exchanges[-1].common, None
            if least >= WORTH_A_PROBE_SECONDS:
                self._changed.set()

    async def keep_checking(self, probe: Callable[[MemberState], Awaitable[Bandwidth | None]]) -> None:
        """Nothing in an exchange tells slow members from a slow reducer, and their probes may be days old."""
        failures = 0
        while await self._changed.wait():
            latest = self._exchanges[-1]
            peers = sorted(
                latest.transfers, key=lambda p: latest.transfers[p].held + latest.transfers[p].tail
            )
            members = [self._table.members[p] for p in peers if self._has_seat(p) and p != latest.coordinator]
            if members and latest.common >= WORTH_A_PROBE_SECONDS:
                self._rechecked = await probe(members[(len(members) - 1) // 2])
            if self._rechecked is not None or latest.common < WORTH_A_PROBE_SECONDS:
                self._changed.clear()
            failures = failures + 1 if self._changed.is_set() else 0
            await asyncio.sleep(backoff(failures + 1, PROBE_PAUSE_SECONDS, LONGEST_RECHECK_SECONDS))

    # What watchers are told

    def health(self) -> Health:
        table, at = self._table, now()
        head = table.best_head()
        working = self._working(head) if head else []
        if at >= self._diagnosed_at + FRESH_SECONDS:
            self._holdups, self._diagnosed_at = self._diagnose(), at
        return Health(
            working=len(working),
            needed=max(self._needed, table.min_peers()),
            paused=head is not None and any(working) and not table.can_go_on(head, at),
            since_commit=_bounded(at - self._current.began),
            quiet=_bounded(at - self._moved_at),
            longest_step=_bounded(max(_longest_batch(working), self._exchange_seconds)),
            failures=self._current.failures,
            holdups=tuple(h for h in self._holdups if h.peer is None or self._has_seat(h.peer)),
        )

    def laggards(self) -> list[MemberState]:
        """Those whose batches the round waits for, now that it has its samples."""
        head = self._table.best_head()
        if head is None or self._current.enough_at == inf:
            return []
        working = self._working(head)
        return [m for m in working if not m.due] if sum(m.due for m in working) < self._needed else []

    def _diagnose(self) -> tuple[Holdup, ...]:
        count, seconds = 0, 0.0
        for each in reversed(self._rounds):
            if count < FEWEST_KEPT or seconds < KEPT_SECONDS:
                count, seconds = count + 1, seconds + each.seconds
        seated = set(filter(self._has_seat, self._table.members))
        exchanges = [each._replace(rechecked=self._rechecked) for each in list(self._exchanges)[-count:]]
        return tuple(diagnose(list(self._rounds)[-count:], exchanges, seated))

    def _has_seat(self, peer: str) -> bool:
        member = self._table.members.get(peer)
        return member is not None and not self._table.notice(member, now()) and not member.stands("idle")

    def _working(self, head: Head) -> list[MemberState]:
        table = self._table
        members = table.members.values()
        return [m for m in members if m.trains and table.is_near(m, head) and self._has_seat(m.id)]


def _traffic_in_groups(plan: Plan, seat: Seat, size: Size) -> tuple[float, float]:
    if seat.share:
        direct = len(plan.members_of(0)) - seat.listens
        load = Load(plan.contributors - direct, 0, direct, size, 0, 0.0, carried=plan.carried)
        return trusted_bytes(load, plan.groups)[::-1]
    served = len(plan.members_of(seat.reduces[0])) / plan.lanes if seat.reduces else 0.0
    sent = size.contribution * bool(seat.samples) + served * size.result
    return sent, size.result + plan.volunteers_reduce * served * size.contribution


def _longest_batch(members: Iterable[MemberState]) -> float:
    longest = max((member.progress.batch_seconds for member in members if member.progress), default=0.0)
    return min(longest, LONGEST_QUIET_SECONDS)


def _bounded(seconds: float) -> float:
    return min(max(seconds, 0.0), MAX_SECONDS)
