"""Measuring the members' links, one at a time and between rounds where that can be done."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from itertools import count
from math import inf
from statistics import median_low

from collabopt._util.backoff import backoff
from collabopt._util.tasks import Signal, Tasks
from collabopt.swarm.coordinator import goodput
from collabopt.swarm.coordinator.groups import ALIKE
from collabopt.swarm.coordinator.member_state import PROBE_SECONDS, MemberState
from collabopt.swarm.coordinator.members import MemberTable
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
from collabopt.swarm.timeouts import SILENCE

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
LATE_TRIES = 3
"""What made a member late may still fill its line, and its old rates would only make it late again."""
POLL_SECONDS = 1.0


def _turn_of(member: MemberState) -> float:
    return min(TURN_SECONDS + TURN_ROUND_TRIPS * member.join.profile.round_trip, LONGEST_TURN)


class Prober:
    """The rounds say when they leave the links free, and ask before a call whether a probe goes first."""

    def __init__(
        self,
        table: MemberTable,
        connections: Connections,
        reducer_rate: goodput.ReducerRate,
        on_measured: Callable[[], None],
    ) -> None:
        self._table = table
        self._connections = connections
        self._reducer_rate = reducer_rate
        self._on_measured = on_measured
        self._contribution_bytes = 0.0
        self._adapts = False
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

    def note_load(self, contribution_bytes: float, *, adapts: bool) -> None:
        """`adapts` if the codecs follow the links."""
        self._contribution_bytes, self._adapts = contribution_bytes, adapts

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

    def goes_first(self, member: MemberState) -> bool:
        """Before a download, which may be in vain until the link is known, and would spoil the probe."""
        was_late = member.doubted.is_set() and not member.trusted and not member.needed
        return (was_late or (member.head is None and self._is_heavy())) and member.awaits_probe(now())

    def _is_heavy(self) -> bool:
        return self._contribution_bytes >= PROBED_BYTES

    async def keep_measured(self, member: MemberState, on_news: asyncio.Event) -> None:
        """Once, and again if it has been late, is left out, or was measured on a busy line."""
        while not self._is_heavy() and not member.doubted.is_set():
            await asyncio.sleep(POLL_SECONDS / 4 if not self._contribution_bytes else POLL_SECONDS)
        returned, rechecks = any(member.probed) and not member.doubted.is_set(), 0
        for turn in count(1):
            beside_a_round, was_late = False, member.doubted.is_set()
            if turn > 1 or not returned:
                # It has no use for a seat until then, and each probe takes a part of our line.
                await asyncio.sleep(max(self._table.debt_of(member, now()) - PROBE_SECONDS, 0.0))
                beside_a_round = await self._try_to_measure(member, turn, LATE_TRIES if was_late else 1)
            member.end_doubt()
            self._on_measured()
            on_news.set()
            if beside_a_round:
                # The probe may have made it late in that round, which must not earn it another.
                await self._until_next_call(RECHECK_SECONDS)
                member.end_doubt()
            await asyncio.sleep(min(turn, SILENCE) - 1)
            # One poor probe must not cost a volunteer its lane for good.
            unsure = was_late or (rechecks and beside_a_round)
            rechecks = rechecks + 1 if unsure and member.open_contact and self._seems_slow(member) else 0
            pause = backoff(rechecks or turn, RECHECK_SECONDS, LONGEST_RECHECK_SECONDS)
            while not member.doubted.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await member.doubted.wait()
                if (member.left_out or rechecks or self._is_unsure_of(member)) and not member.waits_turn:
                    break

    async def _try_to_measure(self, member: MemberState, turn: int, tries: int) -> bool:
        for left in reversed(range(tries)):
            with suppress(PeerError):
                return await self._measure(member, turn)
            if left:
                member.renew_wait(now())
                await asyncio.sleep(POLL_SECONDS)
        return False

    async def _measure(self, member: MemberState, turn: int) -> bool:
        """Returns whether its upload had to share the line."""
        doubted, members = member.doubted.is_set(), len(self._table.members)
        probed, shared = await self._probe(member)
        falls = (
            busy and CONTENDED * r < old for r, old, busy in zip(probed, member.probed, shared, strict=True)
        )
        if doubted and any(falls):  # one step that queued behind a round would explain it
            member.renew_wait(now())
            again, shared = await self._probe(member)
            probed = Bandwidth(*map(max, probed, again))
        if members > CROWD and not doubted and not member.left_out:
            probed = Bandwidth(*(0.0 if busy else rate for rate, busy in zip(probed, shared, strict=True)))
        # One poor measurement may have been the machine's fault, a lost packet's, or a busy line's.
        second_try = turn == 2 and not doubted
        earlier = Bandwidth(
            *(r * (busy or second_try) for r, busy in zip(member.probed, shared, strict=True))
        )
        fair_share = self._reducer_rate.estimate(0.0) / members
        at_best = [rate * (CONTENDED if 2 * rate >= fair_share else SELF_CONTENDED) for rate in probed]
        if doubted:  # one that has stayed in the rounds fills its own line with them
            was_away = member.in_probe and not member.needed and not member.is_vouched_for
            most = at_best if was_away else [CONTENDED * rate for rate in probed]
            earlier = Bandwidth(*map(min, earlier, most))
        doubts = [busy and not rate for rate, busy in zip(member.probed, shared, strict=True)]
        member.probed = Bandwidth(*map(max, probed, earlier))
        member.bandwidth = Bandwidth(
            *(
                best if doubt else rate
                for rate, best, doubt in zip(member.probed, at_best, doubts, strict=True)
            )
        )
        return shared[0]

    def _is_unsure_of(self, member: MemberState) -> bool:
        """A probe holds up a call, so one on a busy line is repeated only if a seat or a codec may change."""
        if not any(member.probed) or member.bandwidth == member.probed:
            return not any(member.probed)
        return self._adapts or self._seems_slow(member)

    def _seems_slow(self, member: MemberState) -> bool:
        others = [m.probed for m in self._table.members.values() if m is not member and all(m.probed)]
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
        at_leisure = member.trusted and member.head is not None and not member.doubted.is_set()
        most_bytes = max(int(self._contribution_bytes), PROBED_BYTES)
        round_trip = member.join.profile.round_trip
        tasks = Tasks(lambda _: None)  # its error is raised here
        try:
            async with self._after_a_round() if at_leisure else nullcontext(), self._line_for(member):
                self._probes += 1
                uses, donating = self._calls + self._probes, self._is_donating()
                began_free = self._links_free
                member.begin_probe()
                work = tasks.spawn(measure(self._connections, member.id, most_bytes, round_trip))
                # A slow link's probe goes on beside the next, or newcomers would queue behind it.
                await asyncio.wait([work], timeout=_turn_of(member))
            probed = await work
        finally:
            tasks.cancel()
        busy = not began_free or uses != self._calls + self._probes
        carrying = member.doubted.is_set() and now() < member.carries_until and self._table.guests(now()) > 0
        return probed, (busy or carrying, busy or donating or self._is_donating())

    def _is_donating(self) -> bool:
        return any(
            m.progress and m.told_head not in ("nothing", m.head) and self._table.is_fed(m, now())
            for m in self._table.members.values()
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
            await self._until_next_call(POLL_SECONDS)
            yield

    async def _until_next_call(self, at_most: float) -> None:
        calls = self._calls
        await self._changed.until(lambda: self._calls > calls, at_most)
