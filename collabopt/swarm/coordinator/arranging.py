"""Whether a round goes in groups and who has a lane, by how the last ones went. No I/O and no clock."""

from collections import deque
from collections.abc import Mapping
from statistics import median_low

from collabopt.protocol.records import Head, Plan
from collabopt.protocol.spec import Layout
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.allreduce.chunks import size_of
from collabopt.swarm.coordinator import groups
from collabopt.swarm.coordinator.attempt import Attempt
from collabopt.swarm.coordinator.goodput import Conditions
from collabopt.swarm.coordinator.member_state import MemberState
from collabopt.swarm.coordinator.members import MemberTable
from collabopt.swarm.coordinator.planner import Party

EARNING_ROUNDS = 3
"""With its whole contribution in each. It must earn them again after losing a lane, whatever the excuse."""
MEMBERS_A_DIRECT_PLACE = 80
PACE_MEMORY = 5
UNTRIED_PACE = 0.7
"""Volunteers' links are measured through ours, and may be faster. Only a round in groups shows it."""
UNTRIED_PACE_OF_CARRYING = 0.5
"""Our downlink may also be far faster than the uplink that has set the pace."""
RETRY_ROUNDS = 256
"""After so many without groups, they are as if untried."""


class Arranger:
    """Corrects the pure estimates of `groups` by what rounds have taken."""

    def __init__(self, table: MemberTable, signer: signatures.Signer) -> None:
        self._table = table
        self._signer = signer
        self._paces: deque[float] = deque(maxlen=PACE_MEMORY)
        """How many times as long as estimated the last rounds in groups took."""
        self._estimate = 0.0
        self._try_at = 0
        self._first_trial = False
        self._downlinks: deque[float] = deque(maxlen=PACE_MEMORY)
        """The bytes a second that we received in the last carried rounds."""
        self.alone_seconds = 0.0
        """The seconds that the trusted reducer would need for the round without volunteers."""

    def arrange(
        self,
        head: Head,
        parties: Mapping[MemberState, Party],
        layout: Layout,
        given: Conditions,
        reducers: int,
        at: float,
    ) -> groups.Arrangement | None:
        """None unless it beats the trusted `reducers`. `given` has the rate of one of them."""
        size = given.sizes["none"]
        if self._table.duty == "none" or len(layout.phases) > 1:
            return None
        carried = self._table.duty == "carry" or not groups.can_reduce(layout)
        untrusted = sorted((m for m in parties if not m.trusted), key=self._place)
        # The trusted reducer can serve few itself. They are drawn anew, so that none can hog the places.
        direct = sorted((m for m in untrusted if m.direct_rounds), key=lambda m: self._signer.draw(m.id, at))
        direct = direct[: max(2, len(untrusted) // MEMBERS_A_DIRECT_PLACE)]
        members = [member for member in untrusted if member not in direct]
        contributors = [member.id for member in members if parties[member].contributes]
        # A direct member's lane would queue behind its own result, and its group would blame it.
        candidates = {
            m.id: m.bandwidth for m in members if parties[m].contributes and self._may_reduce(m, at)
        }
        # Newcomers' downloads would make a carrier's lane late, and one that has fallen silent may be gone.
        carriers = {member.id for member in self._table.carriers(head, at)}
        silent = {member.id for member in members if parties[member].is_silent}
        among_equals = sorted(candidates, key=lambda peer: (peer in silent, peer in carriers))
        links = groups.settled({peer: candidates[peer] for peer in among_equals}, given.reducer_rate)
        load = groups.Load(
            len(contributors),
            len(members),
            len(parties) - len(members) - 1,
            size,
            layout.vector_chunks,
            given.reducer_rate,
            median_low([member.join.profile.round_trip for member in members] or [0.0]),
            carried,
            max(self._downlinks, default=0.0),
        )
        if (shape := groups.best_shape(load, list(links.values()))) is None:
            return None
        alone = self.alone_seconds = (len(parties) - 1) * max(size) / given.reducer_rate
        pace = median_low(self._paces or [1.0])
        hope = 1.0 if head.epoch < self._try_at else UNTRIED_PACE
        if carried and hope < 1.0:
            hope = UNTRIED_PACE_OF_CARRYING / reducers
        if hope * pace * shape.seconds > groups.WORTHWHILE * alone / reducers:
            if self._paces:
                self._paces.popleft()  # or one bad spell would rule groups out for good
            return None
        gain, self._estimate = alone / (pace * shape.seconds), 1 / pace
        # One trial is too few, since it may draw several times the usual audits.
        self._first_trial = head.epoch >= self._try_at and not carried and not self._first_trial
        if not self._first_trial:
            self._try_at = head.epoch + RETRY_ROUNDS
        chosen = set(list(links)[: shape.groups * shape.lanes])
        listeners = [member.id for member in members if not parties[member].contributes]
        arranged = groups.arrange(
            shape, contributors, listeners, [p for p in candidates if p in chosen], gain
        )
        return arranged._replace(carried=carried)

    def _place(self, member: MemberState) -> float:
        """By its account, so that joining again draws no new group."""
        if member.place is None:
            member.place = self._signer.draw(member.account)
        return member.place

    def _may_reduce(self, member: MemberState, at: float) -> bool:
        table = self._table
        barred = table.penalties.seconds_left("unreliable", member.account, at) or table.is_outlier(
            member, at
        )
        earned = member.good_rounds >= EARNING_ROUNDS
        return member.open_contact is not None and earned and not barred and not table.sits_out(member, at)

    def note_exchange(self, attempt: Attempt, plan: Plan, seconds: float, held_alone: float) -> None:
        """One peer takes no plan beyond its estimate, or one that delays would be allowed ever more time."""
        held = {} if plan.carried else _held_by_volunteers(attempt, plan)
        laggard = max(held, key=held.__getitem__, default=None)
        if laggard is not None and held[laggard] > plan.slack and held[laggard] > seconds / 4:
            laggard.send_direct()
        lag = max(done.lag for member, done in attempt.done.items() if attempt.reduces(member))
        usual = seconds - max(lag, held_alone, *held.values())
        estimate = max(plan.seconds * self._estimate, 1e-3)
        if plan.carried:
            if any(attempt.waits_for_carriers().values()):  # they tell only of waits beyond the plan
                usual = min(usual, estimate)
            self._note_downlink(attempt, plan, held_alone)
        if 0 < len({*attempt.reroutes, *attempt.complained_of}) <= plan.groups * plan.lanes // 4 + 1:
            usual = min(usual, plan.seconds)
        pace = max(usual, min(seconds, estimate)) / estimate
        # What a carried round gains on its estimate is put down to our downlink, and must not count twice.
        self._paces.append(min(max(pace, 1.0 if plan.carried else 0.1), 4.0))

    def _note_downlink(self, attempt: Attempt, plan: Plan, held_alone: float) -> None:
        seats = (seat for seat in plan.seats if seat.samples and not seat.missed and not seat.share)
        received = sum(size_of(attempt.layout, seat.codec) for seat in seats)
        seconds = max(attempt.done_at[m] for m in attempt.done if attempt.reduces(m)) - attempt.started_at
        self._downlinks.append(received / max(seconds - held_alone, seconds / 8, 1e-3))


def _held_by_volunteers(attempt: Attempt, plan: Plan) -> dict[MemberState, float]:
    """How long each contributor has kept its group waiting, by the word of most of its volunteers."""
    reports: dict[MemberState, list[float]] = {}
    for volunteer, held in attempt.held_in_lanes.items():
        reduces = attempt.seats[volunteer].reduces
        for peer, seconds in held.items():
            if reduces and (member := attempt.seated(peer)) and attempt.seats[member].group == reduces[0]:
                reports.setdefault(member, []).append(seconds)
    half = max(plan.lanes // 2, 1)
    return {member: sorted(each, reverse=True)[half] for member, each in reports.items() if len(each) > half}
