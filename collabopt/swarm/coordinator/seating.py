"""Giving seats by what the members' links can do, and telling those who get none."""

import logging
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from math import inf
from statistics import median_high, median_low
from typing import get_args

from collabopt.protocol.messages import Excluded
from collabopt.protocol.records import MAX_MEMBERS, ChosenCodec, Head
from collabopt.protocol.spec import Layout, RunSpec
from collabopt.swarm.allreduce.chunks import size_of
from collabopt.swarm.coordinator import cohorts, goodput
from collabopt.swarm.coordinator.member_state import UNMEASURED, MemberState
from collabopt.swarm.coordinator.members import MemberTable
from collabopt.swarm.coordinator.probing import Prober
from collabopt.swarm.coordinator.robust import weight_of
from collabopt.swarm.environment import now
from collabopt.swarm.rpc.connections import Connections
from collabopt.swarm.rpc.probe import Bandwidth
from collabopt.swarm.timeouts import QUICK_SILENCE

log = logging.getLogger(__name__)

MARGIN = 1.3
"""One that is left out returns only with so much more than it needs, since each return costs a download."""
QUICK_RATE, QUICK_EXCHANGE_SECONDS, QUICK_ROUND_TRIP = 1e6, 0.5, 0.25
REVIEW_SECONDS = 1.0


@lru_cache(maxsize=64)
def _sizes(layout: Layout, senders: int) -> dict[ChosenCodec, goodput.Size]:
    codecs = get_args(ChosenCodec) if layout.adapts else ("none",)
    return {c: goodput.Size(size_of(layout, c), size_of(layout, c, senders)) for c in codecs}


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
    """`review` decides who has a seat. The rounds say how they went."""

    def __init__(self, table: MemberTable, connections: Connections) -> None:
        self._table = table
        self._connections = connections
        self.reducer_rate = goodput.ReducerRate()
        self.prober = Prober(table, connections, self.reducer_rate, self.review_soon)
        self._gathering = 0.0
        self._gatherings: deque[float] = deque(maxlen=5)
        self._timed = 0
        self.gain = 1.0
        """How many times quicker volunteers made the last exchange."""
        self.unwanted: dict[MemberState, float] = {}
        """The untrusted members that only an attempt keeps seated, with the seconds of each upload."""
        self.seconds_without = 0.0
        """What an exchange would take without them."""
        self._cohort = 0.0, now()
        """Its seats, and when that was worked out."""
        self._layout: Layout | None = None
        self._review_at = -inf

    @property
    def gathering(self) -> float:
        """The seconds of a round that are not its exchange. Until one is timed, a trusted member's batch."""
        if self._gathering:
            return self._gathering
        trusted = (m for m in self._table.members.values() if m.trusted and m.trains)
        return median_high([m.progress.batch_seconds for m in trusted if m.progress] or [0.0])

    def note_gathering(self, seconds: float) -> None:
        """The first round's includes the wait for peers, and one pause must not pass for the run's pace."""
        usual = self._gathering if self._timed > 1 else seconds
        self._gathering = min(0.7 * usual + 0.3 * seconds, 2 * usual + 1) if self._timed else 0.0
        if self._timed:
            self._gatherings.append(seconds)
        self._timed += 1

    def conditions(self, layout: Layout, senders: int, reducers: int) -> goodput.Conditions:
        links = [member.probed for member in self._table.members.values()] or [UNMEASURED]
        probed = min(max(link.up for link in links), max(link.down for link in links))
        rate = reducers * self.reducer_rate.estimate(probed)
        # One wait for a probe or a lost peer would make a slow link seem cheap for several rounds.
        gathering = min(self.gathering, median_high(self._gatherings or [inf]))
        sizes = _sizes(layout, senders)
        return goodput.Conditions(sizes, rate, gathering, layout.full_chunks, self._timed > 1)

    def _average_conditions(self, spec: RunSpec, senders: int, reducers: int) -> goodput.Conditions:
        """Over all fragments, or a slow link would get a seat in a small one and keep it for a large one."""
        given = self.conditions(spec.largest_layout, senders, reducers)
        share = spec.values / len(spec.layouts) / max(spec.largest_layout.values, 1)
        sizes = {codec: goodput.Size(*(share * n for n in size)) for codec, size in given.sizes.items()}
        return given._replace(sizes=sizes)

    def shows_rates(self, layout: Layout) -> bool:
        """A small fragment's round is mostly round trips, and would make the reducers seem slow."""
        return self._layout is None or 4 * layout.values >= self._layout.values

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

    def review_soon(self) -> None:
        self._review_at = -inf

    def review(self, head: Head, spec: RunSpec, busy: Collection[MemberState]) -> None:
        """Those who are `busy` with an attempt keep their seats until it ends."""
        table, layout = self._table, spec.largest_layout
        self._layout = layout
        self.prober.note_load(_sizes(layout, 1)["none"].contribution, adapts=layout.adapts)
        for member in table.members.values():
            member.suspected = member.trusted and self._connections.suspects(member.id)
        if now() < self._review_at:
            return
        self._review_at = now() + REVIEW_SECONDS
        trainers = [m for m in table.members.values() if m.trains and not m.stands("idle")]
        for member in trainers:
            if table.duty != "none" and self.is_silent(member, 0.0):
                member.silent_at = now()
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
        probed = [member for member in settled if member.in_probe and not member.left_out]
        missing = table.min_peers() - len(settled) + len(probed)
        needed = [*probed, *debtors][: max(missing, 0)]
        for member in trainers:
            was_needed, member.needed = member.needed, member in needed
            if was_needed:
                table.announce_debt(member, now())

        reducers = [m for m in table.members.values() if m.trusted and m.dialable]
        sharing = 1 if self.gain > 1 else max(sum(not m.out_of_reach for m in reducers), 1)
        given = self._average_conditions(spec, max(len(working), 1), sharing)
        given = given._replace(reducer_rate=given.reducer_rate * max(self.gain, 1.0))
        causes = self._review_reach(settled, reducers, given) if self._connections.env.gate else {}
        waiting = self._waiting(working, given)
        away = (m for m in probed if m.doubted.is_set() and not m.needed and not m.is_vouched_for)
        unseated = {*causes, *waiting, *away}
        # Each is judged in the same company with and without a seat, or it would get and lose one by turns.
        near = {member for member in working if table.is_near(member, head)}
        for group, judged in (settled, near), (working, set(working) - near):
            members = [m for m in group if m not in unseated] if judged else []
            needs = self._too_slow(members, head, given)
            causes |= {m: _shortfall(m.probed, rates) for m, rates in needs.items() if m in judged}
        self._note_unwanted(
            [m for m in busy if causes.get(m)], [m for m in settled if m not in causes], given
        )
        for member in trainers:
            if member not in busy and member.receiving is None:
                turn = "it waits for its turn, since the run's links carry no more peers in one round"
                self._tell(member, turn if member in waiting else causes.get(member, ""))
                if member.turn_began is None or member.waits_turn != (member in waiting):
                    member.waits_turn, member.turn_began = member in waiting, now()

    def _too_slow(
        self, members: Sequence[MemberState], head: Head, given: goodput.Conditions
    ) -> dict[MemberState, Bandwidth]:
        """With the rates that each needs. The benefit of the doubt keeps a seat, and takes nobody else's."""

        def judge(links: Iterable[Bandwidth]) -> dict[int, Bandwidth]:
            return goodput.left_out(self._candidates(members, links, head), given, self._table.min_peers())

        needs = judge(member.bandwidth for member in members)
        doubts = needs and any(member.bandwidth != member.probed for member in members)
        surely = judge(member.probed for member in members) if doubts else needs
        return {members[index]: rates for index, rates in needs.items() if index in surely}

    def _note_unwanted(
        self, losers: Sequence[MemberState], seated: Sequence[MemberState], given: goodput.Conditions
    ) -> None:
        self.unwanted = {}
        if losers and len(seated) >= self._table.min_peers():
            fitted = goodput.fit([member.probed for member in seated], given)
            self.seconds_without = max(fitted.reducer_seconds, *fitted.own_seconds)
            size = min(given.sizes.values()).contribution
            self.unwanted = {m: size / m.probed.up for m in losers if m.probed.up and not m.trusted}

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
                m.open_contact is not None,
            )
            for m in members
        ]
        return {members[index] for index in cohorts.waiting(waiters, seats, period)}

    def _candidates(
        self, members: Sequence[MemberState], links: Iterable[Bandwidth], head: Head
    ) -> list[goodput.Candidate]:
        usual_speed = median_low([member.speed for member in members if member.speed] or [1.0])
        usual_count = median_low([member.counted for member in members if member.counted] or [1.0])

        def worth(member: MemberState) -> float:
            """Beside a typical member: by what it has given, or else by its word. A lie buys no seat."""
            if member.rounds_counted > 1:
                most = inf if member.trusted else weight_of(member)
                return min(member.counted / usual_count, most)
            return min(member.speed / usual_speed, inf if member.trusted else 1.0) or 1.0

        return [
            goodput.Candidate(
                Bandwidth(*(rate / (MARGIN if member.left_out else 1) for rate in link)),
                worth(member),
                required=member.is_vouched_for or member.id == self._connections.me,
                behind=not self._table.is_near(member, head),
                vouched_for=member.is_vouched_for,
                claimed=member.speed,
            )
            for member, link in zip(members, links, strict=True)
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
