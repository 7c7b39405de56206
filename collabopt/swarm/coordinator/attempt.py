"""What the coordinator records of one attempt, and what follows from that. No I/O and no clock."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from heapq import nlargest
from math import inf
from statistics import median_low
from typing import NamedTuple

from collabopt.protocol.messages import Cut, Done, Ready, Reroute
from collabopt.protocol.records import MIN_WITNESSES, Head, Plan, Seat
from collabopt.protocol.spec import Layout
from collabopt.swarm.allreduce.chunks import size_of
from collabopt.swarm.allreduce.mesh import flush_seconds
from collabopt.swarm.coordinator.member_state import MemberState
from collabopt.swarm.phases import RoundPhase
from collabopt.swarm.timeouts import PATIENCE, TRUSTED_SLACK


class Backlog(NamedTuple):
    """What an aborted exchange or a lost lane leaves under way. The next call queues behind it."""

    until: float = -inf
    culprit: MemberState | None = None

    def excuses(self, member: MemberState, at: float) -> bool:
        return at < self.until and (self.culprit is None or member.account != self.culprit.account)


@dataclass
class Attempt:
    number: int
    parent: Head
    fragment: int
    layout: Layout
    claimed: dict[MemberState, int]
    """The members in it, with what each had reported when it was called. No later report counts."""
    called_at: float
    grace: float
    slack: float
    extra_grace: dict[MemberState, float] = field(default_factory=dict)
    """For those that had no samples at the call. It is not free of charge."""
    backlog: Backlog = field(default_factory=Backlog)
    due: frozenset[MemberState] = frozenset()
    """Those that had something to give at the call: a batch, or under DiLoCo a whole turn."""
    phase: RoundPhase = RoundPhase.CALLING
    ready: dict[MemberState, Ready] = field(default_factory=dict)
    ready_at: dict[MemberState, float] = field(default_factory=dict)
    plan: Plan | None = None
    seats: dict[MemberState, Seat] = field(default_factory=dict)
    """As planned, with those who have dropped out since."""
    started_at: float = inf
    slowest_link: float = 0.0
    """The seconds that the plan allows for it."""
    guest_seconds: float = 0.0
    """What the plan allows on top, for the guests that share the carriers' uplinks."""
    pace: float | None = None
    done: dict[MemberState, Done] = field(default_factory=dict)
    done_at: dict[MemberState, float] = field(default_factory=dict)
    fetching: set[MemberState] = field(default_factory=set)
    """Listeners that had yet to get the last result when the plan was made."""
    welcome: float = 0.0
    """How much longer the next call waits for them."""
    suspects: tuple[str, ...] = ()
    """The volunteers that are audited for certain."""
    on_probation: set[MemberState] = field(default_factory=set)
    """The volunteers that have been told to account for their lanes."""
    excerpted: set[MemberState] = field(default_factory=set)
    """Those that have been sent only their part of the plan."""
    disputes: dict[MemberState, dict[MemberState, None]] = field(default_factory=dict)
    """By member, the volunteers that it has had to leave, or that say its chunks did not come."""
    complaints: set[tuple[MemberState, int, bool, bool, bool]] = field(default_factory=set)
    """Each member is heard once for a lane in each kind of complaint."""
    complained_of: set[MemberState] = field(default_factory=set)
    left: dict[MemberState, dict[MemberState, None]] = field(default_factory=dict)
    """By member, the volunteers that it has left. Unlike `disputes`, no review empties it."""
    struck: set[MemberState] = field(default_factory=set)
    """The volunteers that have had their strike on the word of most of their groups."""
    waits: dict[MemberState, Mapping[str, float]] = field(default_factory=dict)
    """In a carried round, how long each listener says that it has waited for one volunteer alone."""
    held_in_lanes: dict[MemberState, Mapping[str, float]] = field(default_factory=dict)
    """By volunteer, how long it says that it waited for each contributor."""
    lacked: dict[MemberState, MemberState] = field(default_factory=dict)
    """By volunteer, the contributor for want of which it says that it gave up."""
    reroutes: dict[MemberState, Reroute] = field(default_factory=dict)
    """The volunteers whose lanes the trusted reducer has taken over."""

    @property
    def members(self) -> Mapping[MemberState, int]:
        return self.claimed

    def offers(self) -> dict[MemberState, int]:
        return {member: ready.samples for member, ready in self.ready.items() if ready.samples}

    def claims(self) -> dict[MemberState, int]:
        """The samples offered, or the typical ones that weigh as much as the seat, if those are more."""
        offers = {
            m: samples for m, samples in self.offers().items() if m in self.seats and self.seats[m].samples
        }
        usual = median_low(self.seats[member].sample_weight for member in offers)
        return {m: max(samples, round(self.seats[m].weight / usual)) for m, samples in offers.items()}

    def duplicates(self) -> dict[MemberState, int]:
        """For each member, how many others began with the same gradient."""
        counts = Counter(ready.fingerprint for ready in self.ready.values())
        return {member: counts[r.fingerprint] - 1 for member, r in self.ready.items() if r.fingerprint}

    def upload_due(self, member: MemberState, plan: Plan) -> float:
        """The time for guests excuses only those who carry for them."""
        carries = self.started_at < member.carries_until
        return self.started_at + plan.seconds - (0.0 if carries else self.guest_seconds)

    def awaited(self) -> list[MemberState]:
        """An untrusted member's word decides nothing, so a commit does not wait for it."""
        if self.phase is RoundPhase.CALLING:
            return [member for member in self.members if member not in self.ready]
        return [member for member in self.members if member.trusted and member not in self.done]

    def seated(self, peer: str) -> MemberState | None:
        return self._seated.get(peer)

    @cached_property
    def _seated(self) -> dict[str, MemberState]:
        assert self.plan is not None
        return {member.id: member for member in self.seats}

    def reduces(self, member: MemberState) -> bool:
        return member in self.seats and self.seats[member].share > 0

    def _on_the_word_of_most(self, volunteer: MemberState, said: Iterable[float]) -> float:
        """The most that over half of its group say, and three at least."""
        assert self.plan is not None
        group, _ = self.seats[volunteer].reduces or (0, 0)
        needed = max(len(self.plan.members_of(group)) // 2 + 1, MIN_WITNESSES)
        return min(top) if len(top := nlargest(needed, said)) == needed else 0.0

    def volunteers_left(self) -> list[MemberState]:
        """By most of their groups. One who has left over half of its lanes shows nothing of any one."""
        if self.plan is None:
            return []
        most = (self.plan.lanes + 1) // 2
        counts = Counter(member for each in self.left.values() if len(each) <= most for member in each)
        return [m for m, count in counts.items() if self._on_the_word_of_most(m, [1] * count)]

    def waits_for_carriers(self) -> dict[MemberState, float]:
        reports = defaultdict(list)
        for listener, waits in self.waits.items():
            for carrier, seconds in ((self.seated(peer), seconds) for peer, seconds in waits.items()):
                if (
                    carrier
                    and (lane := self.seats[carrier].reduces)
                    and lane[0] == self.seats[listener].group
                ):
                    reports[carrier].append(seconds)
        return {carrier: self._on_the_word_of_most(carrier, said) for carrier, said in reports.items()}

    def backlog_after(self, at: float, culprit: MemberState | None) -> Backlog:
        """If it ends then, for that member's sake."""
        if self.plan is None:
            return self.backlog
        return Backlog(at + flush_seconds(size_of(self.layout, self.plan.codec), self.plan), culprit)

    def excused(self) -> list[MemberState]:
        return [m for m in self.members if not m.trusted and self.backlog.excuses(m, self.called_at)]

    def cleared_at(self) -> float:
        """The backlog is over once half of the untrusted members that it excuses have answered."""
        if self.backlog.until <= self.called_at:
            return self.called_at
        answers = sorted(self.ready_at.get(member, inf) for member in self.excused())
        return min(answers[(len(answers) - 1) // 2], self.backlog.until) if answers else self.called_at

    def answers_due(self) -> float:
        extra = max((self.extra_grace.get(member, 0.0) for member in self.awaited()), default=0.0)
        return max(self.called_at + self.grace, self.cleared_at()) + max(extra + self.slack / 2, self.slack)

    def _half_answered_at(self) -> float:
        """Until then the call may be queueing on our own link, as behind a state that we give."""
        answers = sorted(self.ready_at.get(member, inf) for member in self.members if not member.trusted)
        return answers[(len(answers) - 1) // 2] if len(answers) > MIN_WITNESSES else -inf

    def stragglers(self, at: float) -> list[MemberState]:
        """The awaited, if the attempt can go on without them and has waited long enough."""
        awaited = self.awaited()
        if self.plan is None:
            due = self.answers_due()
            over = at > min(max(due, self._half_answered_at() + self.slack / 2), due + 2 * self.slack)
            return awaited if over and not any(member.trusted for member in awaited) else []
        results = [self.done_at[m] for m, done in self.done.items() if m.trusted and done.digest is not None]
        if not results or any(map(self.reduces, awaited)):
            return []
        due = max(min(results), self.started_at + 2 * self.plan.seconds)
        return awaited if at > due + self.slack + TRUSTED_SLACK else []

    def overdue(self, at: float) -> list[MemberState]:
        """Those that are alive, never answer, and cannot be done without. Dead ones are found long before."""
        if self.plan is None:
            return self.awaited() if at > self.cleared_at() + self.grace + PATIENCE else []
        first = min((self.done_at[m] for m, d in self.done.items() if m.trusted and d.digest), default=inf)
        return self.awaited() if at > first + PATIENCE + 20 * (first - self.started_at) else []

    def agreed_digest(self) -> bytes | None:
        """That of most of the trusted listeners. If they are evenly split, nothing tells who is wrong."""
        digests = Counter(d.digest for m, d in self.done.items() if m.trusted and self.seats[m].listens)
        return next((digest for digest, count in digests.items() if 2 * count > digests.total()), None)

    def cuts(self) -> dict[MemberState, list[Cut]]:
        """For each contributor that was cut off, the chunks that went without it, and why."""
        found: dict[MemberState, list[Cut]] = {}
        chunks = len(self.layout.chunks[0])
        for cut in (cut for member, done in self.done.items() if self.reduces(member) for cut in done.cuts):
            if (member := self.seated(cut.peer)) and self.seats[member].samples and cut.stop <= chunks:
                found.setdefault(member, []).append(cut)
        return found

    def amended_seat(self, member: MemberState, cuts: Sequence[Cut]) -> Seat:
        """It counts for as much of its samples as of the values, and for one at least if any."""
        seat, chunks = self.seats[member], self.layout.chunks[0]
        missed = [range(cut.start, cut.stop) for cut in cuts]
        values = sum(chunk.numel for chunk in chunks)
        counted = values - sum(chunks[index].numel for indices in missed for index in indices)
        samples = max(seat.samples * counted // values, 1) if counted else 0
        return seat.model_copy(
            update={"samples": samples, "missed": tuple((r.start, r.stop) for r in missed)}
        )


@dataclass
class Delivery:
    """A commit's result on its way to the untrusted listeners. The next call waits for that, for a time."""

    attempt: Attempt
    plan: Plan
    head: Head
    digest: bytes
    committed_at: float
    pending: dict[MemberState, None]
    arrivals: list[float]
    """When each listener so far had the result, in order."""
    waited_since: float | None = None
    told_at: float | None = None
    """When the pending were told that most have it."""
    holders: set[MemberState] = field(default_factory=set)
    """Those that have shown the result's digest."""

    @property
    def half_at(self) -> float | None:
        """When half of the listeners had it. Until then a reducer's uplink may be what all wait for."""
        enough = max((len(self.arrivals) + len(self.pending) + 1) // 2, min(2, len(self.arrivals)))
        return self.arrivals[enough - 1] if 0 < enough <= len(self.arrivals) else None

    def is_late_as_a_whole(self, group: int) -> bool:
        """Then a volunteer is the cause, and not any one listener."""
        seats = self.attempt.seats
        lost = *self.attempt.reroutes, *self.attempt.volunteers_left()
        lost_a_lane = any((lane := seats[each].reduces) and lane[0] == group for each in lost)
        late = sum(seats[member].group == group for member in self.pending)
        return lost_a_lane or 2 * late > len(self.plan.members_of(group))

    def shared_seconds(self) -> float:
        """If several are late they share the uplink, and may need as long again as the first half did."""
        if (half_at := self.half_at) is None or self.plan.lanes or self.plan.stagger:
            return 0.0
        planned = max(self.attempt.started_at + self.plan.seconds, half_at)
        late = len(self.pending) + len(self.arrivals) - bisect(self.arrivals, planned + self.plan.slack)
        return max(2 * half_at - self.committed_at - planned, 0.0) if late > 1 else 0.0

    def deadline(self) -> float:
        planned = self.attempt.started_at + self.plan.seconds
        if (half_at := self.half_at) is None:
            return planned + 3 * self.plan.seconds + PATIENCE
        usual = max(planned, half_at + 0.75 * self.plan.stagger) + self.plan.slack + self.shared_seconds()
        if self.told_at is not None:
            usual = max(usual, self.told_at + self.plan.slack)
        elif self.plan.has_many_groups:
            usual += self.plan.seconds / 2
        # One that misses the call falls behind again, and so delays every other round without ever counting.
        arriving = any(m in self.attempt.fetching and m.is_expected for m in self.pending)
        return usual + arriving * self.attempt.welcome
