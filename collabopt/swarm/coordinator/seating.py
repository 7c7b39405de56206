"""Measuring the members' links, giving seats by what they show, and telling those who get none."""

import asyncio
import logging
import operator
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import lru_cache
from itertools import count
from math import inf
from statistics import median_low
from typing import get_args

from collabopt._util.backoff import backoff
from collabopt._util.tasks import Signal, Tasks
from collabopt.protocol.messages import Excluded
from collabopt.protocol.records import MAX_MEMBERS, ChosenCodec, Head
from collabopt.protocol.spec import Layout
from collabopt.swarm.allreduce.chunks import size_of
from collabopt.swarm.coordinator import cohorts, goodput
from collabopt.swarm.coordinator.groups import ALIKE
from collabopt.swarm.coordinator.members import PROBE_SECONDS, UNMEASURED, MemberState, MemberTable
from collabopt.swarm.coordinator.robust import CAP_MULTIPLE, weight_of
from collabopt.swarm.environment import now
from collabopt.swarm.rpc.connections import Connections
from collabopt.swarm.rpc.link import PeerError
from collabopt.swarm.rpc.probe import (
    FIRST_BYTES,
    LONGEST_RECHECK_SECONDS,
    RECHECK_SECONDS,
    Bandwidth,
    measure,
)
from collabopt.swarm.timeouts import QUICK_SILENCE, SILENCE

log = logging.getLogger(__name__)

PROBED_BYTES = 8 << 10
"""Lighter rounds are not worth a probe, until a member has been late in one."""
HOLD_SECONDS, HOLD_SHARE = 8.0, 0.03
"""Calls wait for probes: so long at once, and this much of the time after that."""
TURN_SECONDS, TURN_ROUND_TRIPS, LONGEST_TURN = 2.5, 12, 4.0
"""Any one probe has the line for the first, and longer on a far link, where its steps take longer."""
CONTENDED = 4
"""If its first probe had to share the line, a link is not left out unless it is so many times too slow."""
SELF_CONTENDED = 2
"""The same, if it found so little that only the member's own traffic can have been in the way."""
CROWD = 10
"""Among more members, such a probe shows only their number, so it counts only for one that was late."""
MARGIN = 1.3
"""One that is left out returns only with so much more than it needs, since each return costs a download."""
QUICK_RATE, QUICK_EXCHANGE_SECONDS, QUICK_ROUND_TRIP = 1e6, 0.5, 0.25
REVIEW_SECONDS = 1.0


@lru_cache(maxsize=64)
def _sizes(layout: Layout, senders: int) -> dict[ChosenCodec, goodput.Size]:
    codecs = get_args(ChosenCodec) if layout.adapts else ("none",)
    return {c: goodput.Size(size_of(layout, c), size_of(layout, c, senders)) for c in codecs}


@lru_cache(maxsize=64)
def _chunks(layout: Layout) -> float:
    """The small ones beside the vector count for their size."""
    sizes = [chunk.numel for phase in layout.chunks for chunk in phase]
    return max(sum(sizes) / max([1, *sizes]), 1.0)


def _turn_of(member: MemberState) -> float:
    return min(TURN_SECONDS + TURN_ROUND_TRIPS * member.join.profile.round_trip, LONGEST_TURN)


def _mbit(rate: float) -> str:
    return f"{float(f'{rate * 8 / 1e6:.2g}'):g}"


def _shortfall(has: Bandwidth, needs: Bandwidth) -> str:
    lacks = [
        f"{_mbit(needed * MARGIN)} Mbit/s {way} and has {_mbit(rate)}"
        for way, rate, needed in zip(("up", "down"), has, needs, strict=True)
        if 0 < rate < needed * MARGIN
    ]
    return f"its link needs {', and '.join(lacks)}" if lacks else ""


class Seating:
    """`review` decides who has a seat. The rounds say when they leave the links free, and how they went."""

    def __init__(self, table: MemberTable, connections: Connections) -> None:
        self._table = table
        self._connections = connections
        self.reducer_rate = goodput.ReducerRate()
        self.gathering = 0.0
        self.gain = 1.0
        """How many times quicker volunteers made the last exchange."""
        self._cohort = 0.0, now()
        """Its seats, and when that was worked out."""
        self._layout: Layout | None = None
        self._links_free = True
        self._calls = self._probes = 0
        self._probed: MemberState | None = None
        """The one whose turn it is, if calls may wait for it."""
        self._changed = Signal()
        self._probing = asyncio.Lock()
        self._turn = asyncio.Lock()
        self._hold_until = -inf
        self._held: tuple[MemberState, float] | None = None
        """For whose probe a call waits, and since when."""
        self._hold_paid_until = -inf
        self._review_at = -inf

    def conditions(self, layout: Layout, senders: int, reducers: int) -> goodput.Conditions:
        links = [member.probed for member in self._table.members.values()] or [UNMEASURED]
        probed = min(max(link.up for link in links), max(link.down for link in links))
        rate = reducers * self.reducer_rate.estimate(probed)
        return goodput.Conditions(_sizes(layout, senders), rate, self.gathering, _chunks(layout))

    def links_are_quick(self) -> bool:
        """Whether no trusted member's heartbeats should ever queue for long."""
        members = self._table.members.values()
        trusted = [member for member in members if member.trusted]
        rates = [rate for member in trusted for rate in member.bandwidth if rate]
        if rates:  # in light rounds, the reducers' rate says nothing of their links
            rates.append(self.reducer_rate.estimate(max(rates)))
        near = all(member.join.profile.round_trip <= QUICK_ROUND_TRIP for member in trusted)
        # A short transfer shows a low rate on any link, and leaves little to queue behind.
        size = _sizes(self._layout, 1)["none"].contribution if self._layout else inf
        needed = min(QUICK_RATE, size / QUICK_EXCHANGE_SECONDS) * max(len(members) / 8, 1)
        return len(trusted) > 1 and near and min(rates, default=inf) >= needed

    def is_silent(self, member: MemberState, at_least: float) -> bool:
        return self._connections.is_silent(member.id, max(at_least, QUICK_SILENCE))

    # Probes

    def note_links_free(self, free: bool) -> None:
        if free != self._links_free:
            self._links_free = free
            self._calls += not free
            if free and self._probed is not None:
                self._hold_until = now() + _turn_of(self._probed)
            self._changed.notify()

    def holds_call(self) -> bool:
        """Asked when a call is due. A probe under way goes first, within an allowance."""
        owed = max(self._hold_paid_until - now(), 0.0) * HOLD_SHARE
        member = self._probed
        holds = member is not None and not member.suspected and now() < self._hold_until
        holds &= owed < HOLD_SECONDS
        if self._held is not None:
            held_for, since = self._held
            waited = min(now() - since, _turn_of(held_for))
            self._hold_paid_until = max(self._hold_paid_until, now()) + waited / HOLD_SHARE
            held_for.holds_paid_at = max(held_for.holds_paid_at, now()) + waited / HOLD_SHARE
        self._held = (member, now()) if member and holds else None
        return holds

    def is_unmeasured(self, member: MemberState) -> bool:
        """Until its link is known, it may be in vain to send it the state."""
        return self._is_heavy() and member.awaits_probe(now())

    def _is_heavy(self) -> bool:
        return self._layout is not None and _sizes(self._layout, 1)["none"].contribution >= PROBED_BYTES

    async def keep_measured(self, member: MemberState, on_news: asyncio.Event) -> None:
        """Once, and again if it has been late, is left out, or was measured on a busy line."""
        while not self._is_heavy() and not member.doubted.is_set():
            await asyncio.sleep(REVIEW_SECONDS / 4 if self._layout is None else REVIEW_SECONDS)
        returned = any(member.probed)
        for turn in count(1):
            if turn > 1 or not returned:
                # It has no use for a seat until then, and each probe takes a part of our line.
                await asyncio.sleep(max(self._table.debt_of(member, now()) - PROBE_SECONDS, 0.0))
                with suppress(PeerError):
                    await self._measure(member, turn)
            member.doubted.clear()
            member.probe_awaited_until = self._review_at = -inf
            on_news.set()
            await asyncio.sleep(min(turn, SILENCE) - 1)
            while not member.doubted.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(backoff(turn, RECHECK_SECONDS, LONGEST_RECHECK_SECONDS)):
                        await member.doubted.wait()
                if (member.left_out or self._is_unsure_of(member)) and not member.waits_turn:
                    break

    async def _measure(self, member: MemberState, turn: int) -> None:
        doubted, members = member.doubted.is_set(), len(self._table.members)
        probed, shared = await self._probe(member)
        if members > CROWD and not doubted:
            probed = Bandwidth(*(0.0 if busy else rate for rate, busy in zip(probed, shared, strict=True)))
        # One poor measurement may have been the machine's fault, a lost packet's, or a busy line's.
        second_try = turn == 2 and not doubted
        earlier = Bandwidth(
            *(r * (busy or second_try) for r, busy in zip(member.probed, shared, strict=True))
        )
        if doubted:
            earlier = Bandwidth(*map(min, earlier, (CONTENDED * rate for rate in probed)))
        member.probed = Bandwidth(*map(max, probed, earlier))
        fair_share = self.reducer_rate.estimate(0.0) / members
        factors = (
            1 if not busy or turn > 1 else CONTENDED if 2 * rate >= fair_share else SELF_CONTENDED
            for rate, busy in zip(member.probed, shared, strict=True)
        )
        member.bandwidth = Bandwidth(*map(operator.mul, member.probed, factors))

    def _is_unsure_of(self, member: MemberState) -> bool:
        """A probe holds up a call, so one on a busy line is repeated only if a seat or a codec may change."""
        if not any(member.probed) or member.bandwidth == member.probed:
            return not any(member.probed)
        others = [m.probed for m in self._table.members.values() if m is not member and all(m.probed)]
        if self._layout and self._layout.adapts:
            return True
        usual = map(median_low, zip(*others or [member.probed], strict=True))
        return any(ALIKE * rate < typical for rate, typical in zip(member.probed, usual, strict=True))

    async def check(self, member: MemberState) -> Bandwidth | None:
        """A probe for the diagnosis, which decides no seat. None unless it has had the line to itself."""
        if sum(FIRST_BYTES / rate for rate in member.probed if rate) > _turn_of(member):
            return None  # it would run into a round, and make the member late
        with suppress(PeerError):
            probed, shared = await self._probe(member)
            return None if any(shared) else probed
        return None

    async def _probe(self, member: MemberState) -> tuple[Bandwidth, tuple[bool, bool]]:
        """Also says for each direction whether a round or a download has shared the line."""
        assert self._layout is not None
        at_leisure = member.trusted and member.head is not None and not member.doubted.is_set()
        most_bytes = max(int(_sizes(self._layout, 1)["none"].contribution), PROBED_BYTES)
        round_trip = member.join.profile.round_trip
        tasks = Tasks(lambda _: None)  # its error is raised here
        try:
            async with self._after_a_round() if at_leisure else nullcontext(), self._line_for(member):
                self._probes += 1
                uses, donating = self._calls + self._probes, self._is_donating()
                began_free = self._links_free
                work = tasks.spawn(measure(self._connections, member.id, most_bytes, round_trip))
                # A slow link's probe goes on beside the next, or newcomers would queue behind it.
                await asyncio.wait([work], timeout=_turn_of(member))
            probed = await work
        finally:
            tasks.cancel()
        busy = not began_free or uses != self._calls + self._probes
        return probed, (busy, busy or donating or self._is_donating())

    def _is_donating(self) -> bool:
        return any(
            m.progress and m.told_head not in ("nothing", m.head) for m in self._table.members.values()
        )

    @asynccontextmanager
    async def _line_for(self, member: MemberState) -> AsyncIterator[None]:
        """One member's turn, which begins between rounds, or with the next if they leave no gap."""
        async with self._probing:
            self._probed, calls = member if now() >= member.holds_paid_at else None, self._calls
            try:
                await self._changed.until(lambda: self._links_free or self._calls > calls)
                self._hold_until = now() + _turn_of(member)
                yield
            finally:
                self._probed = None

    @asynccontextmanager
    async def _after_a_round(self) -> AsyncIterator[None]:
        """A new coordinator has all to measure, and the run must not stand still for the sum of that."""
        async with self._turn:
            calls = self._calls
            await self._changed.until(lambda: self._calls > calls, REVIEW_SECONDS)
            yield

    # Seats

    def review_soon(self) -> None:
        self._review_at = -inf

    def review(self, head: Head, layout: Layout, busy: Collection[MemberState]) -> None:
        """Those who are `busy` with an attempt keep their seats until it ends."""
        self._layout, table = layout, self._table
        for member in table.members.values():
            member.suspected = member.trusted and self._connections.suspects(member.id)
        if now() < self._review_at:
            return
        self._review_at = now() + REVIEW_SECONDS
        trainers = [m for m in table.members.values() if m.trains and not m.stands("idle")]
        debtors = sorted(
            (m for m in trainers if table.debt_of(m, now())), key=lambda m: table.debt_of(m, now())
        )
        working = [
            member
            for member in trainers
            if member not in debtors and not table.is_punished(member, now())
            if member.left_out or not table.is_near(member, head) or member.is_at_work(now()) or member.due
        ]
        # A newcomer may never arrive, so until it has, nobody loses a seat on its account.
        settled = [member for member in working if member.left_out or table.is_near(member, head)]
        needed = debtors[: max(table.min_peers() - len(settled), 0)]
        for member in trainers:
            was_needed, member.needed = member.needed, member in needed
            if was_needed:
                table.announce_debt(member, now())

        reducers = [m for m in table.members.values() if m.trusted and m.dialable]
        given = self.conditions(
            layout, max(len(working), 1), max(sum(not m.out_of_reach for m in reducers), 1)
        )
        if self.gain > 1:
            alone = self.conditions(layout, max(len(working), 1), 1)
            given = alone._replace(reducer_rate=alone.reducer_rate * self.gain)
        causes = self._review_reach(settled, reducers, given) if self._connections.env.gate else {}
        waiting = self._waiting(working, given)
        unseated = {*causes, *waiting}
        # Each is judged in the same company with and without a seat, or it would get and lose one by turns.
        near = {member for member in working if table.is_near(member, head)}
        for group, judged in (settled, near), (working, set(working) - near):
            members = [m for m in group if m not in unseated] if judged else []
            needs = goodput.left_out(self._candidates(members, head), given, table.min_peers())
            causes |= {
                m: _shortfall(m.probed, needs[i]) for i, m in enumerate(members) if i in needs and m in judged
            }
        for member in trainers:
            if member not in busy and member.receiving is None:
                turn = "it waits for its turn, since the run's links carry no more peers in one round"
                self._tell(member, turn if member in waiting else causes.get(member, ""))
                if member.turn_began is None or member.waits_turn != (member in waiting):
                    member.waits_turn, member.turn_began = member in waiting, now()

    def _waiting(self, working: Sequence[MemberState], given: goodput.Conditions) -> set[MemberState]:
        """With too few volunteers to reduce, each further member would lengthen every round."""
        members = [member for member in working if not member.trusted]
        if self._table.duty == "none":
            return set()
        size = max(list(given.sizes.values())[-1])
        link = median_low([min(m.bandwidth) for m in members if min(m.bandwidth)] or [inf])
        each = size / given.reducer_rate if given.reducer_rate and self.reducer_rate.is_known else 0.0
        seats, at = self._cohort
        period = self.gathering + min(len(members), seats) * each
        seats *= 0.5 ** ((now() - at) / max(cohorts.SHRINKING_SECONDS, cohorts.SHRINKING_ROUNDS * period))
        room = cohorts.room(
            each, self.gathering, size / link, self._table.min_peers(), in_groups=self.gain > 1
        )
        seats = max(seats, min(room, MAX_MEMBERS))
        self._cohort = seats, now()
        waiters = [
            cohorts.Waiter(
                m.turn_began is not None and not m.waits_turn,
                now() - (m.joined_at if m.turn_began is None else m.turn_began),
                m.open_contact is not None and self._table.duty == "reduce",
            )
            for m in members
        ]
        return {members[index] for index in cohorts.waiting(waiters, seats, period)}

    def _candidates(self, members: Sequence[MemberState], head: Head) -> list[goodput.Candidate]:
        usual_speed = median_low([member.speed for member in members if member.speed] or [1.0])
        usual_count = median_low([member.counted for member in members if member.counted] or [1.0])

        def worth(member: MemberState) -> float:
            """Beside a typical member: by what it has given, and until then by its word."""
            if member.counted:
                most = inf if member.trusted else max(CAP_MULTIPLE, weight_of(member))
                return min(member.counted / usual_count, most)
            return min(member.speed / usual_speed, inf if member.trusted else 1.0) or 1.0

        return [
            goodput.Candidate(
                Bandwidth(*(rate / (MARGIN if member.left_out else 1) for rate in member.bandwidth)),
                worth(member),
                required=member.is_vouched_for or member.id == self._connections.me,
                behind=not self._table.is_near(member, head),
                vouched_for=member.is_vouched_for,
            )
            for member in members
        ]

    def _review_reach(
        self, working: Sequence[MemberState], reducers: Sequence[MemberState], given: goodput.Conditions
    ) -> dict[MemberState, str]:
        """A reducer that some cannot dial loses its share, unless the run loses less without those few."""
        causes: dict[MemberState, str] = {}
        seconds = goodput.fit([m.bandwidth for m in working], given).reducer_seconds if working else 0.0
        for reducer in (reducer for reducer in reducers if reducer.id != self._connections.me):
            others = sum(not other.out_of_reach for other in reducers if other is not reducer) or 1
            shared = seconds if not reducer.out_of_reach else seconds * others / (others + 1)
            worth = (
                shared / others / (given.gathering + shared + shared / others + goodput.NEGLIGIBLE_SECONDS)
            )
            cut_off = [m for m in working if not m.trusted and m.fails_to_reach(reducer, now())]
            rest = len(working) - len({*causes, *cut_off})
            lost = bool(cut_off) and (len(cut_off) >= worth * len(working) or rest < self._table.min_peers())
            if lost and not reducer.out_of_reach:
                cause = f"{len(cut_off)} of the untrusted peers cannot connect to it, so it reduces nothing"
                log.warning(
                    "Trusted peer %s: %s. Open its port, or correct its addresses.", reducer.label, cause
                )
                self._table.note("excluded", reducer, f"as a reducer: {cause}", now())
            reducer.out_of_reach = lost
            if not lost:
                causes |= dict.fromkeys(cut_off, f"it cannot connect to trusted peer {reducer.link.label}")
        return causes

    def _tell(self, member: MemberState, cause: str) -> None:
        if cause and not member.left_out:
            log.info("%s is left out of the rounds: %s", member.label, cause)
            self._table.note("excluded", member, f"for now: {cause}", now())
            member.link.send(Excluded(kind="link", cause=cause, follows=member.trusted))
            member.suspended |= not member.trusted
        elif member.left_out and not cause:
            log.info("%s has a seat again", member.label)
        member.left_out = cause
