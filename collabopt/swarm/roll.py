"""The coordinator's record of its members, and what follows from it. No I/O and no clock."""

from collections import Counter
from dataclasses import dataclass, field

from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import Audit, Join, Progress, Tally
from collabopt.protocol.records import Head, Plan, best_history
from collabopt.swarm.link import Link

RECENT_ROUNDS, RECENT_SECONDS = 3, 2.0
"""A member that is no further behind than either is nearly there."""
BENCH_SECONDS, LONGEST_BENCH_SECONDS = 5.0, 600.0
NO_SHARE_SECONDS = 60.0
AUDIT_PATIENCE_ROUNDS = 8


@dataclass(eq=False)
class Attendee:
    link: Link
    join: Join
    progress: Progress | None
    """None for an assistant, which has no model."""
    dialable: bool | None = None
    commits_sent: int = 0
    told_head: Head | str | None = "nothing"
    told_tally: Tally | None = None
    strikes: int = 0
    offences: int = 0
    """How often it has been benched since it last contributed."""
    benched_until: float = 0.0
    unreachable_by: dict[str, float] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return self.link.remote

    @property
    def contact(self) -> Contact:
        return Contact(id=self.id) if self.dialable is False else self.join.contact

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

    def stands(self, *standings: str) -> bool:
        return self.progress is not None and self.progress.standing in standings

    def bench(self, at: float) -> None:
        """A first offence costs one round. Each further one costs twice as long as the last."""
        self.benched_until = at + min(BENCH_SECONDS * 2 ** min(self.offences, 10), LONGEST_BENCH_SECONDS)
        self.offences += 1

    def revise(self, **fields: object) -> None:
        """Note what the member is bound to report next, so that nothing waits for the report."""
        if self.progress is not None:
            self.progress = self.progress.model_copy(update=fields)


class Roll:
    """The members in order of seniority."""

    def __init__(self) -> None:
        self.attendees: dict[str, Attendee] = {}
        self._audited: Head | None = None
        self._recent: dict[Head, float] = {}
        """The last few heads, and when each was passed."""

    def best_head(self) -> Head | None:
        return best_history(member.head for member in self.attendees.values() if member.head is not None)

    def holders(self, head: Head) -> list[Attendee]:
        return [member for member in self.attendees.values() if (own := member.head) and own.id == head.id]

    def eligible(self, head: Head, at: float) -> list[Attendee]:
        """The members that may contribute to the round after `head`."""
        return [m for m in self.holders(head) if m.benched_until <= at and not m.stands("idle")]

    def nearly_there(self, head: Head, at: float) -> list[Attendee]:
        """They listen to the next round while they fetch the last, or quick rounds would outrun them."""
        return [
            member
            for member in self.attendees.values()
            if (own := member.head) is not None and (own == head or own in self._recent)
            if member.benched_until <= at and not member.stands("idle")
        ]

    def someone_lags(self, head: Head) -> bool:
        return any(m.progress and m.head != head and not m.stands("idle") for m in self.attendees.values())

    def min_peers(self) -> int:
        """The strictest member's, so that no member sees its own promise broken."""
        return max((member.join.min_peers for member in self.attendees.values()), default=1)

    def may_reduce(self, member: Attendee, at: float) -> bool:
        cut_off = any(peer in self.attendees and at < until for peer, until in member.unreachable_by.items())
        return bool(member.dialable) and not cut_off and member.benched_until <= at

    def blame(self, reporter: Attendee, culprit: Attendee, *, bad_input: bool, at: float) -> None:
        """Change what the next plan may hold, so that the same failure cannot repeat for ever.

        One broken stream is forgiven. After two, neither end reduces; the coordinator, whom both reach,
        always can. After four, any other member sits this round out, as one that sends bad input does
        at once.
        """
        if bad_input:
            culprit.bench(at)
            return
        coordinator = next(iter(self.attendees.values()))
        for member, other in ((reporter, culprit), (culprit, reporter)):
            member.strikes += 1
            if member.strikes >= 2:
                member.unreachable_by = {k: v for k, v in member.unreachable_by.items() if v > at}
                member.unreachable_by[other.id] = at + NO_SHARE_SECONDS
            if member.strikes >= 4 and member is not coordinator:
                member.bench(at)

    def committed(self, plan: Plan, at: float) -> None:
        self._recent[plan.parent] = at
        for head, passed in list(self._recent.items())[:-RECENT_ROUNDS]:
            if passed < at - RECENT_SECONDS:
                del self._recent[head]
        contributors = {seat.contact.id for seat in plan.seats if seat.samples}
        for member in self.attendees.values():
            member.strikes = 0
            if member.id in contributors:
                member.offences = 0
            if member.offences < 2:
                member.benched_until = 0.0

    def drifted(self, head: Head) -> tuple[list[Attendee], list[Attendee]]:
        """Once for each audit: the members whose state differs from the commonest, and those who hold it."""
        holders = self.holders(head)
        audits: dict[Attendee, Audit] = {
            member: member.progress.audit
            for member in holders
            if member.progress and member.progress.audit and member.progress.audit.head != self._audited
        }
        if not audits:
            return [], []
        latest = max((audit.head for audit in audits.values()), key=lambda at: at.epoch)
        if self._audited is not None and latest.epoch < self._audited.epoch <= head.epoch:
            return [], []
        digests = {member: audit.digest for member, audit in audits.items() if audit.head == latest}
        if len(digests) < len(holders) and head.epoch < latest.epoch + AUDIT_PATIENCE_ROUNDS:
            return [], []
        self._audited = latest
        common = Counter(digests.values()).most_common(1)[0][0]
        return [m for m in digests if digests[m] != common], [m for m in digests if digests[m] == common]
