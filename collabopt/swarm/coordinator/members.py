"""The coordinator's record of its members, and what follows from it. No I/O and no clock."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from typing import NamedTuple

from collabopt._util.backoff import backoff
from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import MAX_CARRIERS, Audit, Duty, Excluded, Join, Progress, Tally
from collabopt.protocol.news import Happening
from collabopt.protocol.records import Head, Plan, best_history
from collabopt.protocol.rows import Event
from collabopt.swarm.coordinator.journal import Journal
from collabopt.swarm.coordinator.penalties import DELAY_SHARE, MAX_RECORDS, PenaltyTracker
from collabopt.swarm.rpc.link import Link
from collabopt.swarm.rpc.probe import Bandwidth
from collabopt.swarm.timeouts import RECENT_ROUNDS, RECENT_SECONDS

log = logging.getLogger(__name__)

NO_SHARE_SECONDS = 60.0
AUDIT_PATIENCE_ROUNDS = 8
UNMEASURED = Bandwidth(0.0, 0.0)
QUIET_SECONDS, QUIET_BATCHES, LONGEST_QUIET_SECONDS = 10.0, 3, 600.0
"""A member that has ended no batch for the longer of the first two is not at work."""
FREE_ROUNDS = 2
"""A newcomer follows a round or two before it has samples for one."""
RESULTS_IN_A_STATE = 3
"""Under Adam."""
RETRY_ROUNDS = 32
"""One that has counted in none of so many is waited for again, as a newcomer is."""
DIRECT_ROUNDS = 4, 1024
"""The fewest and the most. They double each time."""
PROBE_SECONDS = 8.0
"""How long a member waits for its probe, which waits for the round to end."""
REMEMBERED_SECONDS = 120.0
"""One that has been away for longer may be on another line."""
REACH_SECONDS = 15.0
"""By then a member should have said whether it can connect to a reducer."""


def account_of(link: Link) -> str:
    """Whom a peer's conduct is held against. A token cannot be shed as a peer id can, but may be shared."""
    return link.grant.id.hex() if link.grant and link.grant.seats == 1 else link.remote


@dataclass(eq=False)
class MemberState:
    """What the coordinator knows of one member."""

    link: Link
    join: Join
    progress: Progress | None
    """None for an assistant, which has no model."""
    joined_at: float
    dialable: bool | None = None
    commits_sent: int = 0
    told_head: Head | str | None = "nothing"
    has_fetched: bool = False
    """It has been sent to a donor."""
    told_tally: Tally | None = None
    loss: float | None = None
    worked_at: float = -inf
    tried_at: float = -inf
    """When a batch that added no samples last counted as work."""
    counted: float = 0.0
    """Its samples in the last rounds that held any, in a mean that fades."""
    idle_rounds: int = 0
    """Those that it has followed since one last held all its samples."""

    good_rounds: int = 0
    """Those that have held all its samples, since it joined or last failed as a reducer."""

    # In rounds in groups
    open_contact: Contact | None = None
    """Where an untrusted member has been found to accept connections, if the run asks that of it."""
    place: float | None = None
    direct_rounds: int = 0
    """For so many more, the trusted reducer serves it, and so sees whether it keeps up."""
    times_direct: int = 0
    silent_at: float = -inf
    """When we last missed its heartbeats."""

    # Its link
    probed: Bandwidth = UNMEASURED
    bandwidth: Bandwidth = UNMEASURED
    """What its seat goes by: more than was `probed`, if others were using the line."""
    probe_awaited_until: float = -inf
    holds_paid_at: float = -inf
    """Until then no call waits for its probes, since one has done so lately."""
    doubted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set to have its link measured again."""
    reaches: dict[str, bool] = field(default_factory=dict)
    """Whether this untrusted member can connect to each trusted one."""
    out_of_reach: bool = False
    """Too many untrusted members cannot connect to this trusted one."""
    strikes: int = 0
    unreachable_by: dict[str, float] = field(default_factory=dict)

    # Why it has no seat
    left_out: str = ""
    """What its link lacks."""
    loading_since: float | None = None
    waits_turn: bool = False
    turn_began: float | None = None
    """When it took its seat in a cohort, or began to wait for one."""
    receiving: int | None = None
    """The committed attempt whose result has yet to reach it."""
    suspended: bool = False
    """It has been told to stop, and only a `Sync` starts it again."""
    stalled: bool = False
    """It has said nothing since an attempt went on without it."""
    suspected: bool = False
    """No byte has come from it lately, and it may be frozen."""
    needed: bool = False
    """`min_peers` seats it in spite of its delays."""

    @property
    def id(self) -> str:
        return self.link.remote

    @property
    def trusted(self) -> bool:
        return self.link.trusted

    @property
    def account(self) -> str:
        return account_of(self.link)

    @property
    def is_vouched_for(self) -> bool:
        """The run has an owner, who trusts it. Such a member is never capped, excluded or left out."""
        return self.trusted and self.link.grant is not None

    @property
    def trains(self) -> bool:
        return self.progress is not None and self.join.profile.trains

    @property
    def speed(self) -> float:
        """Samples a second, by its own word, or 0 before its first batch."""
        seconds = self.progress.batch_seconds if self.progress else 0.0
        return self.progress.batch_samples / max(seconds, 1e-6) if self.progress and seconds else 0.0

    @property
    def label(self) -> str:
        return self.link.label

    @property
    def contact(self) -> Contact:
        """An untrusted peer's addresses are passed on only with work that it is to do: see `open_contact`."""
        return Contact(id=self.id) if self.dialable is False or not self.trusted else self.join.contact

    @property
    def head(self) -> Head | None:
        """The history that it could give to others."""
        if self.progress is None or self.progress.standing in ("founding", "joining"):
            return None
        return self.progress.head

    @property
    def samples(self) -> int:
        return self.progress.samples if self.progress else 0

    @property
    def due(self) -> bool:
        return self.progress is not None and self.progress.due

    @property
    def fault(self) -> str:
        """What its debt is for, in words that follow "it"."""
        if (
            self.idle_rounds > FREE_ROUNDS
            and self.progress
            and self.progress.batch_seconds
            and not self.counted
        ):
            return f"keeps missing rounds, with batches of {self.progress.batch_seconds:.2g} s"
        return "keeps delaying rounds"

    @property
    def is_expected(self) -> bool:
        """To contribute soon."""
        return self.trains and self.idle_rounds % RETRY_ROUNDS <= FREE_ROUNDS + 1

    def downloads_awaited(self, parent: Head) -> int:
        """A listener that is late misses a round, and then fetches that result while it receives the next."""
        return 1 + (self.head != parent) if self.is_expected else 0

    def stands(self, *standings: str) -> bool:
        return self.progress is not None and self.progress.standing in standings

    @property
    def _quiet_seconds(self) -> float:
        batch_seconds = self.progress.batch_seconds if self.progress else 0.0
        return min(max(QUIET_SECONDS, QUIET_BATCHES * batch_seconds), LONGEST_QUIET_SECONDS)

    def is_at_work(self, at: float) -> bool:
        """Rather than paused, or only following the run."""
        return self.trains and at - max(self.worked_at, self.joined_at) < self._quiet_seconds

    def doubt(self, at: float) -> None:
        """It has been late, so its next seat waits for a new measurement."""
        self.doubted.set()
        self.probe_awaited_until = at + PROBE_SECONDS if self.trains else -inf

    def end_doubt(self) -> None:
        self.doubted.clear()
        self.probe_awaited_until = -inf

    def note_rates(self, shown: Bandwidth) -> None:
        """A round has shown at least these, so a probe that found less had to share the line."""
        self.probed, self.bandwidth = (
            Bandwidth(*(rate and max(rate, least) for rate, least in zip(known, shown, strict=True)))
            for known in (self.probed, self.bandwidth)
        )

    def believe_probe(self) -> None:
        """A round has waited for it alone, so a busy line was not why its probe found little."""
        self.bandwidth = self.probed

    def send_direct(self) -> None:
        """Its link is measured too, since a volunteer's word does not show whether that is the cause."""
        if not self.direct_rounds:
            self.doubted.set()
            self.times_direct += 1
            self.direct_rounds = int(backoff(self.times_direct, *DIRECT_ROUNDS))

    def awaits_probe(self, at: float) -> bool:
        return at < self.probe_awaited_until

    def fails_to_reach(self, other: "MemberState", at: float) -> bool:
        return not self.reaches.get(other.id, at < max(self.joined_at, other.joined_at) + REACH_SECONDS)

    def note_progress(self, new: Progress, at: float) -> None:
        old = self.progress
        assert old is not None
        if (new.head, new.standing) != (old.head, old.standing):
            self.told_head = "nothing"
        if (new.samples, new.batch_seconds, new.standing) != (old.samples, old.batch_seconds, old.standing):
            # A batch that came too late adds no samples, but it still moves the measured batch time. Rounds
            # then wait for the next, so an untrusted member's word for it is taken only now and then.
            if new.samples or self.trusted:
                self.worked_at, self.tried_at = at, -inf
            elif at > self.tried_at + self._quiet_seconds / DELAY_SHARE:
                self.worked_at = self.tried_at = at
        self.progress = new

    def revise(self, **fields: object) -> None:
        """Note what the member is bound to report next, so that nothing waits for the report."""
        if self.progress is not None:
            self.progress = self.progress.model_copy(update=fields)


class _Departed(NamedTuple):
    """What is kept of a `MemberState`, by the same names."""

    probed: Bandwidth
    bandwidth: Bandwidth
    idle_rounds: int
    holds_paid_at: float
    direct_rounds: int
    times_direct: int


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
        """The most senior, so that all newcomers ask the same ones."""
        able = (m for m in self.members.values() if m.open_contact and self.is_near(m, head))
        return list(islice((m for m in able if not self.sits_out(m, at)), MAX_CARRIERS))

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
        """A stay in which it has only fetched counts as a missed round, or each return would be free."""
        del self.members[member.id]
        if not member.trusted:
            if member.has_fetched and not member.counted:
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
        if self.penalties.charge(member.account, at, wasted, habitual=habitual):
            self.announce_debt(self.members.get(member.id, member), at)  # it may have connected anew

    def announce_debt(self, member: MemberState, at: float) -> None:
        """One that has gone is told when it is back, and until then is only shown as gone."""
        if (
            self.members.get(member.id) is member
            and not member.needed
            and (seconds := self.debt_of(member, at))
        ):
            cause = f"for {seconds:.0f} s: it {member.fault}"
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
                member.counted = 0.7 * (member.counted or seat.samples) + 0.3 * seat.samples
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
