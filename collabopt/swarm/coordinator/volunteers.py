"""Which volunteers may reduce, and what becomes of those that fail or lie. No I/O and no clock.

A lie is proven by the liar's own signature, and ends its part in the run. A failure proves nothing, since
honest links break too: it is a strike, and enough of them cost only the work of reducing. Where a member and
a volunteer blame each other, the member goes to the trusted reducer for a time, which sees for itself.
"""

import json
import logging
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low

from collabopt.protocol.messages import MAX_SUSPECTS, Brief, Complaint, Cut, Excluded, Reroute
from collabopt.protocol.records import MAX_SECONDS, Head, Plan, Seat
from collabopt.protocol.spec import Layout
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.allreduce.checks import audited_vectors, audits_most_chunks
from collabopt.swarm.allreduce.chunks import size_of
from collabopt.swarm.allreduce.sources import evidence_of
from collabopt.swarm.coordinator import groups
from collabopt.swarm.coordinator.attempt import Attempt
from collabopt.swarm.coordinator.goodput import Conditions
from collabopt.swarm.coordinator.member_state import MemberState
from collabopt.swarm.coordinator.members import MemberTable
from collabopt.swarm.coordinator.penalties import MAX_RECORDS
from collabopt.swarm.coordinator.planner import Party

log = logging.getLogger(__name__)

EARNING_ROUNDS = 3
"""With its whole contribution in each. It must earn them again after losing a lane, whatever the excuse."""
STRIKES, FORGIVING_ROUNDS = 3, 25
"""So many bar it from reducing. One is forgiven for every so many rounds that it reduces well."""
STRIKES_FOR_EVADING, AUDITS_FOR_EVADING = 2, 3
"""The second are certain, one in each of its next rounds with a lane."""
STRIKES_FOR_STALLING = 2
"""For a round's only failure, if it has cost as long as a round takes."""
MEMBERS_A_DIRECT_PLACE = 80
FREE_TIMES_DIRECT = 2
"""After so many, a member pays for the time that it takes on the trusted reducer's link."""
PACE_MEMORY = 5
UNTRIED_PACE = 0.7
"""Volunteers' links are measured through ours, and may be faster. Only a round in groups shows it."""
UNTRIED_PACE_OF_CARRYING = 0.5
"""Our downlink may also be far faster than the uplink that has set the pace."""
RETRY_ROUNDS = 256
"""After so many without groups, they are as if untried."""


@dataclass
class _Conduct:
    strikes: float = 0.0
    owed_audits: int = 0
    accusers: set[str] = field(default_factory=set)
    """Each counts once until all is forgiven, so no single member can bar an honest volunteer."""


class Volunteers:
    """Arranges rounds in groups, and keeps each volunteer's conduct as a reducer by its account."""

    def __init__(self, table: MemberTable, signer: signatures.Signer) -> None:
        self._table = table
        self._signer = signer
        self._conduct: dict[str, _Conduct] = {}
        self._disputes: dict[MemberState, list[MemberState]] = {}
        """By member, the volunteers that have left it out or failed it, until it has counted again."""
        self._paces: deque[float] = deque(maxlen=PACE_MEMORY)
        """How many times as long as estimated the last rounds in groups took."""
        self._estimate = 0.0
        self._try_at = 0
        self._downlinks: deque[float] = deque(maxlen=PACE_MEMORY)
        """The bytes a second that we received in the last carried rounds."""
        self._alone = 0.0
        """The seconds that the trusted reducer would need for the round without volunteers."""
        self.banned: list[MemberState] = []
        """For the coordinator to remove."""

    # Planning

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
        # Newcomers' downloads would make a carrier's lane late, so among equals the others go first.
        carriers = {member.id for member in self._table.carriers(head, at)}
        links = groups.settled(
            dict(sorted(candidates.items(), key=lambda item: item[0] in carriers)), given.reducer_rate
        )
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
        alone = self._alone = (len(parties) - 1) * max(size) / given.reducer_rate
        pace = median_low(self._paces or [1.0])
        hope = 1.0 if head.epoch < self._try_at else UNTRIED_PACE_OF_CARRYING if carried else UNTRIED_PACE
        if hope * pace * shape.seconds > groups.WORTHWHILE * alone / reducers:
            if self._paces:
                self._paces.popleft()  # or one bad spell would rule groups out for good
            return None
        gain, self._estimate = alone / (pace * shape.seconds), 1 / pace
        self._try_at = head.epoch + RETRY_ROUNDS
        chosen = set(list(links)[: shape.groups * shape.lanes])
        listeners = [member.id for member in members if not parties[member].contributes]
        arranged = groups.arrange(
            shape, contributors, listeners, [p for p in candidates if p in chosen], gain
        )
        return arranged._replace(carried=carried)

    def brief(self, attempt: Attempt, plan: Plan) -> Brief:
        """Suspects are those that have left an audit unanswered."""
        conducts = ((m, self._conduct.get(m.account)) for m, seat in attempt.seats.items() if seat.reduces)
        owing = tuple(member.id for member, conduct in conducts if conduct and conduct.owed_audits)
        attempt.suspects = owing[:MAX_SUSPECTS]
        lane_seconds = min(self._alone / (plan.groups * plan.lanes), MAX_SECONDS)
        return Brief(suspects=attempt.suspects, lane_seconds=lane_seconds)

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

    # What a round shows

    def note_exchange(self, attempt: Attempt, plan: Plan, seconds: float, held_alone: float) -> None:
        """One peer takes no plan beyond its estimate, or one that delays would be allowed ever more time."""
        held = _held_by_volunteers(attempt, plan)
        laggard = max(held, key=held.__getitem__, default=None)
        if laggard is not None and held[laggard] > plan.slack and held[laggard] > seconds / 4:
            laggard.send_direct()
        lag = max(done.lag for member, done in attempt.done.items() if attempt.reduces(member))
        usual = seconds - max(lag, held_alone, *held.values())
        if 0 < len({*attempt.reroutes, *attempt.complained_of}) <= plan.groups * plan.lanes // 4 + 1:
            usual = min(usual, plan.seconds)
        estimate = max(plan.seconds * self._estimate, 1e-3)
        pace = max(usual, min(seconds, estimate)) / estimate
        # What a carried round gains on its estimate is put down to our downlink, and must not count twice.
        self._paces.append(min(max(pace, 1.0 if plan.carried else 0.1), 4.0))

    def note_reroute(self, attempt: Attempt, reroute: Reroute, at: float) -> None:
        if (member := attempt.seated(reroute.reducer)) is not None:
            attempt.reroutes[member] = reroute
            if reroute.fault == "lied":
                self._ban(member, reroute.cause, reroute.evidence, at)
            elif reroute.fault == "evaded":  # at once, or spoiling the attempt would erase it
                self._of(member).owed_audits = AUDITS_FOR_EVADING
                self._strike(member, _strikes_for_evading(attempt), at)

    def note_complaint(self, attempt: Attempt, member: MemberState, complaint: Complaint, at: float) -> None:
        plan, place = attempt.plan, (attempt.seats[member].group, complaint.lane)
        assert plan is not None
        if (heard := (member, complaint.lane, complaint.lacks is None)) in attempt.complaints:
            return
        attempt.complaints.add(heard)
        if complaint.lacks is not None:
            lacked = attempt.seated(complaint.lacks)
            if lacked and attempt.seats[member].reduces == (attempt.seats[lacked].group, complaint.lane):
                attempt.lacked[member] = lacked
                self._dispute(attempt, lacked, member)
            return
        for seat in (seat for seat in plan.reducers_of(place[0]) if seat.reduces == place):
            carrier = attempt.seated(seat.contact.id)
            if carrier is not None and (evidence := _proof(plan, seat, complaint)):
                self._ban(
                    carrier, "it passed on a result that the trusted reducer had not signed", evidence, at
                )
            elif carrier is not None:
                attempt.complained_of.add(carrier)
                self._dispute(attempt, member, carrier)

    def _dispute(self, attempt: Attempt, member: MemberState, volunteer: MemberState) -> None:
        """It waits for `review`, by when the trusted reducer has said whom it saw fail."""
        attempt.disputes.setdefault(member, {})[volunteer] = None

    def review(self, attempt: Attempt | None) -> None:
        """Before the next plan. One that fell silent or blames most volunteers is the likelier cause."""
        if attempt is None or attempt.plan is None:
            return
        present = self._table.members
        for member, volunteers in attempt.disputes.items():
            unseen = (m for m in volunteers if m not in attempt.reroutes or attempt.lacked.get(m) is member)
            if accused := [m for m in unseen if present.get(m.id) is m]:
                member.send_direct()
                credible = member.good_rounds >= EARNING_ROUNDS and member.silent_at < attempt.started_at
                if credible and len(accused) <= (attempt.plan.lanes + 1) // 2:
                    self._disputes[member] = accused
        attempt.disputes = {}

    def committed(
        self, attempt: Attempt, plan: Plan, cuts: Mapping[MemberState, Sequence[Cut]], at: float
    ) -> None:
        whole = {
            m for m, seat in zip(attempt.seats, plan.seats, strict=True) if seat.samples and not seat.missed
        }
        self._settle_disputes(whole, at)
        if plan.carried:
            received = sum(size_of(attempt.layout, attempt.seats[m].codec) for m in whole if not m.trusted)
            self._downlinks.append(received / max(at - attempt.started_at, 1e-3))
        # Their disputes can end in a strike, and stand in for one. Others would be a free excuse.
        disputed = {
            v for v, m in attempt.lacked.items() if m.good_rounds >= EARNING_ROUNDS and not m.direct_rounds
        }
        direct = len(plan.members_of(0)) - 1
        vectors = plan.contributors if plan.carried else plan.groups + audited_vectors(plan.groups)
        for member, seat in attempt.seats.items():
            if plan.lanes and not seat.group and member.times_direct > FREE_TIMES_DIRECT:
                self._table.charge(member, plan.seconds / (vectors + direct), at)
            member.good_rounds += member in whole
            if not member.direct_rounds and member.good_rounds % FORGIVING_ROUNDS == FORGIVING_ROUNDS - 1:
                member.times_direct = max(member.times_direct - 1, 0)
            member.direct_rounds = max(member.direct_rounds - 1, 0)
        for member, each in cuts.items():
            for volunteer in (attempt.seated(cut.by) for cut in each if cut.by):
                if volunteer is not None and all(cut.by for cut in each):
                    self._dispute(attempt, member, volunteer)
        # A volunteer may not go on without many of its group, so their loss excuses it.
        lost = Counter(attempt.seats[m].group for m, each in cuts.items() if not all(cut.by for cut in each))
        overdue = at - attempt.started_at - plan.seconds
        stalled = len(attempt.reroutes) == 1 and not cuts and overdue > self._table.penalties.round_seconds
        for member, seat in attempt.seats.items():
            if seat.reduces is None:
                continue
            if (reroute := attempt.reroutes.get(member)) is None:
                if conduct := self._conduct.get(member.account):
                    conduct.owed_audits -= member.id in attempt.suspects
                    conduct.strikes = max(conduct.strikes - 1 / FORGIVING_ROUNDS, 0.0)
                    if not conduct.strikes:
                        del self._conduct[member.account]
                continue
            member.good_rounds = 0
            member.doubted.set()
            if reroute.fault == "evaded" and stalled:
                self._strike(member, STRIKES_FOR_STALLING - _strikes_for_evading(attempt), at)
            if reroute.fault == "failed" and not lost[seat.reduces[0]] and member not in disputed:
                lacked = attempt.lacked.get(member)
                if lacked is None:
                    self._strike(member, STRIKES_FOR_STALLING if stalled else 1, at)
                elif self._hears(lacked, member):
                    self._strike(member, 1, at)

    def _settle_disputes(self, whole: set[MemberState], at: float) -> None:
        """A member that has counted since was alive and in time, so the volunteer is the likelier cause."""
        struck: dict[MemberState, None] = {}
        for member, accused in list(self._disputes.items()):
            if member in whole or self._table.members.get(member.id) is not member:
                del self._disputes[member]
            for volunteer in accused if member in whole else ():
                if volunteer not in struck and self._hears(member, volunteer):
                    struck[volunteer] = None
        for volunteer in struck:
            self._strike(volunteer, 1, at)

    def _hears(self, accuser: MemberState, volunteer: MemberState) -> bool:
        """True only the first time that the two differ."""
        accusers = self._of(volunteer).accusers
        is_new = accuser.account not in accusers
        accusers.add(accuser.account)
        return is_new

    def _of(self, member: MemberState) -> _Conduct:
        """The oldest records make room."""
        conduct = self._conduct[member.account] = self._conduct.pop(member.account, _Conduct())
        if len(self._conduct) > MAX_RECORDS:
            del self._conduct[next(iter(self._conduct))]
        return conduct

    def _strike(self, member: MemberState, strikes: int, at: float) -> None:
        conduct = self._of(member)
        conduct.strikes += strikes
        member.good_rounds = 0
        if conduct.strikes > STRIKES - 0.5:
            del self._conduct[member.account]
            seconds = self._table.penalties.punish("unreliable", member.account, at)
            cause = f"for {seconds / 60:.0f} minutes: it keeps failing those that it reduces for"
            log.warning("%s may not reduce %s", member.label, cause)
            self._table.note("excluded", member, f"as a reducer {cause}", at)
            member.link.send(Excluded(kind="reducing", cause=cause))

    def _ban(self, member: MemberState, cause: str, evidence: str, at: float) -> None:
        if self._table.is_banned(member.link, at):
            return
        log.warning("%s is banned: %s", member.label, cause)
        signed = {"account": member.account, "key": member.join.key.hex()} | json.loads(evidence)
        name = member.join.profile.name
        self._table.journal.record.note_event("banned", member.id, name, cause, json.dumps(signed))
        self._table.penalties.punish("lie", member.account, at)
        self.banned.append(member)


def _strikes_for_evading(attempt: Attempt) -> int:
    """Where an audit is nearly always open, an honest failure leaves one unanswered too."""
    assert attempt.plan is not None
    return 1 if audits_most_chunks(attempt.plan, attempt.layout) else STRIKES_FOR_EVADING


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


def _proof(plan: Plan, carrier: Seat, complaint: Complaint) -> str:
    """The carrier's signature over a chunk that the trusted reducer's does not cover, if it is shown."""
    if complaint.received is None or (signature := complaint.received[1].carrier) is None:
        return ""
    digest, seal = complaint.received[0], complaint.received[1].signature
    statement = signatures.carried(plan, complaint.chunk, digest, seal)
    genuine = signatures.is_signed_by(
        plan.reducers_of(0)[0], signatures.sealed(plan, complaint.chunk, digest), seal
    )
    if genuine or not signatures.is_signed_by(carrier, statement, signature):
        return ""
    return evidence_of(statement, signature)
