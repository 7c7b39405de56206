"""The coordinator's record of its members, and what follows from it. No I/O and no clock."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable
from math import inf
from statistics import median_low
from typing import NamedTuple

from collabopt.protocol.messages import MAX_CARRIERS, Audit, Duty, Excluded
from collabopt.protocol.news import Happening
from collabopt.protocol.records import Head, Plan, best_history
from collabopt.protocol.rows import Event
from collabopt.swarm.coordinator.groups import ALIKE
from collabopt.swarm.coordinator.journal import Journal
from collabopt.swarm.coordinator.member_state import FREE_ROUNDS, MemberState, account_of
from collabopt.swarm.coordinator.penalties import MAX_RECORDS, PenaltyTracker
from collabopt.swarm.rpc.link import Link
from collabopt.swarm.rpc.probe import Bandwidth
from collabopt.swarm.timeouts import RECENT_ROUNDS, RECENT_SECONDS

log = logging.getLogger(__name__)

NO_SHARE_SECONDS = 60.0
AUDIT_PATIENCE_ROUNDS = 8
RESULTS_IN_A_STATE = 3
"""Under Adam."""
REMEMBERED_SECONDS = 120.0
"""One that has been away for longer may be on another line."""


class _Departed(NamedTuple):
    """What is kept of a `MemberState`, by the same names."""

    probed: Bandwidth
    bandwidth: Bandwidth
    idle_rounds: int
    excess: float | None
    holds_paid_at: float
    guest_until: float | None
    direct_rounds: int
    times_direct: int
    doubted: asyncio.Event


class MemberTable:
    """The members in order of seniority."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.members: dict[str, MemberState] = {}
        self._departed: dict[str, tuple[float, _Departed]] = {}
        self._audited: Head | None = None
        self._recent: dict[Head, float] = {}
        """The last few heads, and when each was passed."""
        self.penalties = PenaltyTracker()
        self.result_seconds = 0.0
        """What it took the reducers to serve one more member in the last round."""
        self.last_commit: Head | None = None
        self.duty: Duty = "none"
        """What the run file asks of volunteers, on a trusted member's word."""

    def note(self, kind: Happening, member: MemberState, cause: str, at: float) -> None:
        self.journal.note(kind, member.id, member.join.profile.name, cause, at)

    def is_banned(self, link: Link, at: float) -> bool:
        """The record keeps the newest bans through a restart or a hand-over."""
        account, notes = account_of(link), self.journal.record.notes()
        bans = (note for note in notes if isinstance(note, Event) and note.kind == "banned")
        known = self.penalties.seconds_left("lie", account, at) > 0
        return known or any(ban.peer == link.remote or f'"{account}"' in ban.evidence for ban in bans)

    def carriers(self, head: Head, at: float) -> list[MemberState]:
        """The most senior, so that all newcomers ask the same. A slow one would get as much to send."""
        near = (m for m in self.members.values() if m.open_contact and self.is_near(m, head))
        able = [m for m in near if not self.sits_out(m, at)]
        least = median_low([m.probed.up for m in able if m.probed.up] or [0.0]) / ALIKE
        return [m for m in able if not 0 < m.probed.up < least][:MAX_CARRIERS]

    def guests(self, at: float) -> int:
        """How many are fetching from the carriers. Each has a flow from every one of them."""
        sent = (m for m in self.members.values() if at < (m.guest_until or -inf) and not m.stands("idle"))
        return sum(m.head != self.last_commit and m.receiving is None and self.is_fed(m, at) for m in sent)

    def best_head(self) -> Head | None:
        return best_history(m.head for m in self.members.values() if m.trusted and m.head is not None)

    def holders(self, head: Head) -> list[MemberState]:
        return [member for member in self.members.values() if (own := member.head) and own.id == head.id]

    def eligible(self, head: Head, at: float) -> list[MemberState]:
        """The members that may contribute to the round after `head`."""
        members = [m for m in self.holders(head) if self._is_active(m, at) and (m.trusted or m.trains)]
        return members if can_vouch(members) else []

    def can_go_on(self, head: Head, at: float) -> bool:
        return can_vouch(m for m in self.members.values() if m.head == head and self._is_active(m, at))

    def is_punished(self, member: MemberState, at: float) -> bool:
        return self.penalties.seconds_left("bad_input", member.id, at) > 0

    def is_outlier(self, member: MemberState, at: float) -> bool:
        return self.penalties.seconds_left("outlier", member.account, at) > 0

    def debt_of(self, member: MemberState, at: float) -> float:
        """The seconds that it has yet to sit out for its delays."""
        return 0.0 if member.trusted else self.penalties.seconds_left("delay", member.account, at)

    def sits_out(self, member: MemberState, at: float) -> bool:
        in_debt = self.debt_of(member, at) > 0 and not member.needed
        return in_debt or bool(member.left_out) or self.is_punished(member, at)

    def is_fed(self, member: MemberState, at: float) -> bool:
        """Each result costs a reducer's uplink, so an untrusted member gets none while it has no seat."""
        in_debt = self.debt_of(member, at) > 0 and not member.needed
        return member.trusted or not (member.left_out or in_debt)

    def notice(self, member: MemberState, at: float) -> str:
        """Why it has no seat, for watchers."""
        if self.is_outlier(member, at):
            return "its contributions are unlike the others'"
        if self.debt_of(member, at) and not member.needed:
            return f"it {member.fault}"
        return member.left_out or ("it has spoilt a round" if self.is_punished(member, at) else "")

    def bench(self, member: MemberState, at: float) -> None:
        """A first offence costs one round, and a round with its samples in it clears the record."""
        self.penalties.punish("bad_input", member.id, at)

    def add(self, member: MemberState) -> None:
        """Connecting anew does not make an untrusted member a newcomer, with all that those are allowed."""
        self.members[member.id] = member
        left_at, past = self._departed.pop(member.account, (-inf, None))
        if past is not None and member.joined_at < left_at + REMEMBERED_SECONDS:
            vars(member).update(past._asdict())

    def remove(self, member: MemberState, at: float) -> None:
        """A stay in which it has only been served counts as a missed round, or each return would be free."""
        del self.members[member.id]
        if not member.trusted:
            if member.was_served and not member.counted:
                member.idle_rounds += 1
                if member.idle_rounds > FREE_ROUNDS and self.is_fed(member, at):
                    self.charge(
                        member, min(RESULTS_IN_A_STATE * self.result_seconds, at - member.joined_at), at
                    )
            self._departed[member.account] = at, _Departed(*(getattr(member, f) for f in _Departed._fields))
            if len(self._departed) > MAX_RECORDS:
                del self._departed[next(iter(self._departed))]
        self.penalties.pardon("bad_input", member.id)

    def _is_active(self, member: MemberState, at: float) -> bool:
        busy = member.receiving is not None or member.stalled or member.suspected
        busy |= member.doubted.is_set() and member.awaits_probe(at) and not member.is_vouched_for
        return not busy and not self.sits_out(member, at) and not member.stands("idle")

    def is_near(self, member: MemberState, head: Head | None) -> bool:
        return (own := member.head) is not None and (own == head or own in self._recent)

    def nearly_there(self, head: Head, at: float) -> list[MemberState]:
        """They listen to the next round while they fetch the last, or quick rounds would outrun them."""
        return [m for m in self.members.values() if self.is_near(m, head) and self._is_active(m, at)]

    def someone_lags(self, head: Head, at: float) -> bool:
        return any(
            m.progress and m.head != head and not m.stands("idle") and self.is_fed(m, at)
            for m in self.members.values()
        )

    def min_peers(self) -> int:
        """The strictest trusted member's, so that none sees its own promise broken."""
        return max((m.join.min_peers for m in self.members.values() if m.trusted), default=1)

    def may_reduce(self, member: MemberState, at: float) -> bool:
        cut_off = any(peer in self.members and at < until for peer, until in member.unreachable_by.items())
        cut_off |= member.out_of_reach or member.suspected
        cut_off |= self.sits_out(member, at) or self.is_outlier(member, at)
        return member.trusted and bool(member.dialable) and not cut_off

    def blame(self, reporter: MemberState, culprit: MemberState, *, bad_input: bool, at: float) -> None:
        """Change what the next plan may hold, so that the same failure cannot repeat for ever.

        One broken stream is forgiven. After two, neither end reduces; the coordinator, whom both reach,
        always can. After four, any other member sits this round out, as one that sends bad input does
        at once. An untrusted culprit pays for the time that it has wasted, and costs its reducer nothing.
        """
        if bad_input:
            self.bench(culprit, at)
        if bad_input or not culprit.trusted:
            return
        coordinator = next(iter(self.members.values()))
        for member, other in ((reporter, culprit), (culprit, reporter)):
            member.strikes += 1
            if member.strikes >= 2:
                member.unreachable_by = {k: v for k, v in member.unreachable_by.items() if v > at}
                member.unreachable_by[other.id] = at + NO_SHARE_SECONDS
            if member.strikes >= 4 and member is not coordinator:
                self.bench(member, at)

    def charge(self, member: MemberState, wasted: float, at: float, *, habitual: bool = False) -> None:
        """The run has waited so long for this member alone. It counts only against an untrusted one."""
        if member.trusted or wasted <= 0:
            return
        idle = member.idle_rounds > FREE_ROUNDS or not member.counted
        advanced = idle * (RESULTS_IN_A_STATE + FREE_ROUNDS) * self.result_seconds
        if self.penalties.charge(member.account, at, wasted, habitual=habitual, advanced=advanced):
            self.announce_debt(self.members.get(member.id, member), at)  # it may have connected anew

    def announce_debt(self, member: MemberState, at: float) -> None:
        """One that has gone is told when it is back, and until then is only shown as gone.

        Everyone else hears of it once, however often the member connects anew.
        """
        if (
            self.members.get(member.id) is member
            and not member.needed
            and (seconds := self.debt_of(member, at))
        ):
            cause = f"for {seconds:.0f} s: it {member.fault}"
            if self.penalties.make_debt_known(member.account):
                log.warning("%s %s, and sits out for %.0f s", member.label, member.fault, seconds)
                self.note("excluded", member, cause, at)
            member.suspended = True
            member.link.send(Excluded(kind="delay", cause=cause, follows=False))

    def committed(self, plan: Plan, head: Head, at: float) -> None:
        self.last_commit = head
        self._recent[plan.parent] = at
        for head, passed in list(self._recent.items())[:-RECENT_ROUNDS]:
            if passed < at - RECENT_SECONDS:
                del self._recent[head]
        contributors = {seat.contact.id for seat in plan.seats if seat.samples and not seat.missed}
        seated = {seat.contact.id for seat in plan.seats if seat.listens}
        for seat in plan.seats:
            if seat.samples and (member := self.members.get(seat.contact.id)):
                member.note_counted(seat.samples)
        for member in self.members.values():
            if member.id in contributors or member.id not in seated:
                member.strikes = 0
            if member.id in contributors:
                self.penalties.pardon("bad_input", member.id)
            self.penalties.end_first("bad_input", member.id)

    def drifted(self, head: Head) -> tuple[list[MemberState], list[MemberState]]:
        """Once for each audit: who differs from the trusted members' commonest state, and who can give it."""
        holders = [member for member in self.members.values() if self.is_near(member, head)]
        audits: dict[MemberState, Audit] = {
            member: member.progress.audit
            for member in holders
            if member.progress and member.progress.audit and member.progress.audit.head != self._audited
        }
        vouched = [audit.head for member, audit in audits.items() if member.trusted]
        if not vouched:
            return [], []
        latest = max(vouched, key=lambda at: at.epoch)
        if self._audited is not None and latest.epoch < self._audited.epoch <= head.epoch:
            return [], []
        digests = {member: audit.digest for member, audit in audits.items() if audit.head == latest}
        if len(digests) < len(holders) and head.epoch < latest.epoch + AUDIT_PATIENCE_ROUNDS:
            return [], []
        self._audited = latest
        common = Counter(digest for member, digest in digests.items() if member.trusted).most_common(1)[0][0]
        return [m for m in digests if digests[m] != common], [m for m in digests if digests[m] == common]


def can_vouch(members: Iterable[MemberState]) -> bool:
    """Whether one of them is trusted and will keep the next commit. Otherwise it would count for nothing."""
    return any(member.trusted and member.progress and not member.progress.backlogged for member in members)
