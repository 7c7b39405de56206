"""How far the coordinator of a robust run believes its members. No I/O and no clock.

Nobody can check a claim of samples. So it is capped by those of the others, as a weight and towards the
target, and a round waits for most of the members: otherwise a liar could call rounds that hold nobody else.
"""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from heapq import nlargest
from statistics import median_low
from weakref import WeakSet

from collabopt.protocol.messages import Evidence, Excluded
from collabopt.protocol.records import LIGHTEST_SAMPLE, MIN_WITNESSES, Head
from collabopt.protocol.spec import RunSpec
from collabopt.swarm.coordinator.member_state import LONGEST_QUIET_SECONDS, QUIET_SECONDS, MemberState
from collabopt.swarm.coordinator.members import MemberTable
from collabopt.swarm.coordinator.outliers import Observation, OutlierDetector

log = logging.getLogger(__name__)

CAP_MULTIPLE = 2
WEIGHT_STEPS = 1 << 20
"""Weights are capped as whole numbers, of which a typical sample has so many."""
NORM_MULTIPLE, NORM_MEMORY = 10.0, 0.95
"""A result that few have made is no larger than this many times the recent peak of a typical contribution."""
RETURN_SECONDS = 5.0
"""After a restart, the members find their coordinator within this time."""


def cap(claims: Sequence[int]) -> int:
    """Twice the median, or two thirds of all but the largest if that is less, but at least the median."""
    usual = median_low(claims)
    return max(usual, min(CAP_MULTIPLE * usual, 2 * (sum(claims) - max(claims)) // 3))


def weight_of(member: MemberState) -> int:
    """How many typical volunteers the owner lets it count for."""
    return member.link.grant.weight if member.link.grant else 1


def _capped(claims: Mapping[MemberState, int]) -> dict[MemberState, int]:
    if not claims:
        return {}
    most, usual = cap(list(claims.values())), median_low(claims.values())
    return {
        member: claim if member.is_vouched_for else min(claim, max(most, weight_of(member) * usual))
        for member, claim in claims.items()
    }


def _without_lead(claims: dict[MemberState, int]) -> dict[MemberState, int]:
    """Or one false claim would end each round early, with less of the others' work in it."""
    strangers = (member for member in claims if not member.trusted and weight_of(member) == 1)
    if len(leaders := nlargest(2, strangers, key=claims.__getitem__)) < 2:
        return claims
    first, second = leaders
    # Nor may a small claim pull down one that is like the trusted members'.
    return claims | {first: min(claims[first], max(claims[second], median_low(claims.values())))}


def _added_up(samples: int, peer: str, reports: Iterable[Mapping[str, Evidence]]) -> Observation:
    parts = [report[peer] for report in reports if peer in report]
    return Observation(
        samples, sum(p.sent for p in parts), sum(p.kept for p in parts), sum(p.agreement for p in parts)
    )


class RobustPolicy:
    """Whom a robust round waits for, what each claim counts for, and who is excluded."""

    def __init__(self, table: MemberTable, began: float) -> None:
        self._table = table
        self._began = began
        self._outliers = OutlierDetector(table.penalties)
        self._vouched_since: float | None = None
        """Since when the members that the owner trusts have held a round by themselves."""
        self._told_of_cap: WeakSet[MemberState] = WeakSet()
        self._voters: set[MemberState] = set()
        """Those whose claims set the cap when the round was called."""
        self._peaks: dict[int, float] = {}
        """By fragment, from rounds in which a liar could not set it."""

    def count(
        self, eligible: Sequence[MemberState], head: Head, spec: RunSpec, at: float
    ) -> tuple[dict[MemberState, int], int]:
        """Whom a round would call, what each counts for, and how many of them must be due."""
        table = self._table
        counted = {member: member.samples for member in eligible if not table.is_outlier(member, at)}
        voters = [member for member in counted if member.due or member.is_at_work(at)]
        self._voters = set(voters)
        absent = 0 if head == table.last_commit or not voters else self._absent(voters, head, at)
        # Once nobody works no more samples will come, and the run goes on with those that it has.
        waits = absent or any(member.is_at_work(at) for member in voters)
        if not waits:  # Those who paused short of a round must not cap one who rests with a whole round.
            self._voters = {m for m in voters if m.trusted or m.samples >= spec.target_samples}
        if waits := not self._has_waited_enough(counted, spec.target_samples, at) and waits:
            counted |= _without_lead(_capped({member: member.samples for member in voters}))
        # An exclusion must not stop the run for want of min_peers, nor bring back a majority of offenders.
        if 0 < (missing := table.min_peers() - len(voters)) < len(voters):
            excluded = [member for member in eligible if member not in counted]
            counted |= {member: min(member.samples, 1) for member in excluded[:missing]}
        return counted, (len(voters) + absent) // 2 + 1 if waits else 0

    def _absent(self, voters: Sequence[MemberState], head: Head, at: float) -> int:
        """In the first round on a loaded state, those who have yet to fetch it. A liar need not."""
        if any(member.trusted for member in voters):
            return 0
        loading = sum(
            member.trains and not member.trusted and not self._table.sits_out(member, at)
            for member in self._table.members.values()
            if member.head != head
            and not member.stands("idle")
            and at < member.joined_at + LONGEST_QUIET_SECONDS
        )
        return max(loading, int(head.epoch > 0 and at < self._began + RETURN_SECONDS) * len(voters))

    def norm_limit(self, fragment: int) -> float | None:
        return NORM_MULTIPLE * self._peaks.get(fragment, 0.0) or None

    def _has_waited_enough(self, members: Iterable[MemberState], target: int, at: float) -> bool:
        """Strangers who seem to work and never deliver may slow the owner's own peers, but not stop them."""
        if sum(m.samples for m in members if m.due and m.is_vouched_for) < max(target, 1):
            self._vouched_since = None
        elif self._vouched_since is None:
            self._vouched_since = at
        return self._vouched_since is not None and at >= self._vouched_since + QUIET_SECONDS

    def granted(self, offers: Mapping[MemberState, int], at: float) -> dict[MemberState, int]:
        """The samples that a plan grants to those who offer any."""
        self._vouched_since = None
        excluded = {member: 1 for member in offers if self._table.is_outlier(member, at)}
        granted = _capped({member: claim for member, claim in offers.items() if member not in excluded})
        # A small offer that the call did not count on would lower the cap on all the others. It can wait.
        expected = _capped({member: offers[member] for member in granted if member in self._voters})
        enough = len(expected) + len(excluded) >= self._table.min_peers()
        if enough and sum(expected.values()) > sum(granted.values()):
            granted = expected
        for member, samples in granted.items():
            if offers[member] > CAP_MULTIPLE * samples and member not in self._told_of_cap:
                self._told_of_cap.add(member)
                log.info("%s claims %d samples, of which %d count", member.label, offers[member], samples)
        return granted | excluded

    def sample_weights(
        self, granted: Mapping[MemberState, int], claimed: Mapping[MemberState, float], at: float
    ) -> dict[MemberState, float]:
        """A member's whole weight has the cap that its samples have, so the two claims do not multiply."""
        if len(set(claimed.values())) == 1:
            return dict(claimed)
        usual = median_low(claimed.values())
        believed = {m: min(w, usual) if self._table.is_outlier(m, at) else w for m, w in claimed.items()}
        unit = usual / WEIGHT_STEPS
        capped = _capped({m: math.ceil(granted[m] * weight / unit) for m, weight in believed.items()})
        return {m: min(w, max(capped[m] * unit / granted[m], LIGHTEST_SAMPLE)) for m, w in believed.items()}

    def judge(
        self,
        claims: Mapping[MemberState, int],
        reports: Sequence[Mapping[str, Evidence]],
        fragment: int,
        at: float,
    ) -> None:
        """Take the reducers' reports on a committed round, and exclude whoever has offended too often."""
        members = {member.account: member for member in claims}
        observations = {name: _added_up(claims[m], m.id, reports) for name, m in members.items()}
        immune = {name for name, member in members.items() if member.is_vouched_for}
        if witnesses := (observations if len(observations) >= MIN_WITNESSES else immune):
            typical = math.sqrt(median_low(observations[name].sent for name in witnesses))
            self._peaks[fragment] = max(typical, NORM_MEMORY * self._peaks.get(fragment, 0.0))
        for name, why, seconds in self._outliers.judge(observations, at, immune):
            log.warning("Excluding %s for %.0f minutes: %s", members[name].label, seconds / 60, why)
            cause = f"for {seconds / 60:.0f} minutes: {why}"
            members[name].link.send(Excluded(kind="outlier", cause=cause))
            self._table.note("excluded", members[name], cause, at)
