"""What becomes of volunteers that fail or lie in their lanes. No I/O and no clock.

A lie is proven by the liar's own signature, or by the order of its own frames, and ends its part in the run.
A failure proves nothing, since honest links break too: it is a strike, and enough of them cost only the work
of reducing. Where a member and a volunteer blame each other, the member goes to the trusted reducer for a
time, which sees for itself.
"""

import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from collabopt.protocol.messages import MAX_SUSPECTS, Brief, Complaint, Cut, Excluded, Reroute
from collabopt.protocol.records import MAX_SECONDS, Plan, Seat
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.allreduce.checks import audited_vectors, audits_most_chunks
from collabopt.swarm.allreduce.chunks import size_of
from collabopt.swarm.allreduce.sources import evidence_of
from collabopt.swarm.coordinator.arranging import EARNING_ROUNDS, Arranger
from collabopt.swarm.coordinator.attempt import Attempt
from collabopt.swarm.coordinator.member_state import MemberState
from collabopt.swarm.coordinator.members import MemberTable
from collabopt.swarm.coordinator.penalties import MAX_RECORDS

log = logging.getLogger(__name__)

STRIKES, FORGIVING_ROUNDS = 3, 25
"""So many bar it from reducing. One is forgiven for every so many rounds that it reduces well."""
STRIKES_FOR_EVADING, AUDITS_FOR_EVADING = 2, 3
"""The second are certain, one in each of its next rounds with a lane."""
STRIKES_FOR_STALLING = 2
"""For a round's only failure, if it has cost as long as a round takes."""
LAST_CHUNKS, LATE_SHARE = 1.5, 0.1
"""A carrier may be waited for alone for so many chunks, since one has the last, and that much of a plan."""
FREE_TIMES_DIRECT = 2
"""After so many, a member pays for the time that it takes on the trusted reducer's link."""


@dataclass
class _Conduct:
    """Of a volunteer on probation, which ends once it has kept a lane and has no strikes."""

    strikes: float = 0.0
    owed_audits: int = 0
    accusers: set[str] = field(default_factory=set)
    """Each counts once until all is forgiven, so no single member can bar an honest volunteer."""


class Volunteers:
    """Keeps each volunteer's conduct in its lanes, by its account."""

    def __init__(self, table: MemberTable, signer: signatures.Signer) -> None:
        self._table = table
        self.arranger = Arranger(table, signer)
        self._conduct: dict[str, _Conduct] = {}
        self._disputes: dict[MemberState, list[MemberState]] = {}
        """By member, the volunteers that have left it out or failed it, until it has counted again."""
        self.banned: list[MemberState] = []
        """For the coordinator to remove."""

    def brief(self, attempt: Attempt, plan: Plan) -> Brief:
        """Suspects are those that have left an audit unanswered."""
        conducts = ((m, self._conduct.get(m.account)) for m, seat in attempt.seats.items() if seat.reduces)
        owing = tuple(member.id for member, conduct in conducts if conduct and conduct.owed_audits)
        attempt.suspects = owing[:MAX_SUSPECTS]
        coded = size_of(attempt.layout, plan.codec) / size_of(attempt.layout, "none")
        lane_seconds = min(coded * self.arranger.alone_seconds / (plan.groups * plan.lanes), MAX_SECONDS)
        return Brief(suspects=attempt.suspects, lane_seconds=lane_seconds)

    def on_probation(self, attempt: Attempt) -> set[MemberState]:
        return {m for m, seat in attempt.seats.items() if seat.reduces and m.account in self._conduct}

    # What a round shows

    def note_reroute(self, attempt: Attempt, reroute: Reroute, at: float) -> None:
        if (member := attempt.seated(reroute.reducer)) is not None:
            attempt.reroutes[member] = reroute
            if reroute.fault == "lied":
                self._ban(member, reroute.cause, reroute.evidence, at)
            elif reroute.withheld and member in attempt.on_probation:
                self._ban(member, "it took a lane on probation, and withheld the results", "{}", at)
            elif reroute.fault == "evaded":  # at once, or spoiling the attempt would erase it
                self._put_on_probation(member).owed_audits = AUDITS_FOR_EVADING
                self._strike(member, _strikes_for_evading(attempt), at)

    def note_complaint(self, attempt: Attempt, member: MemberState, complaint: Complaint, at: float) -> None:
        plan, place = attempt.plan, (attempt.seats[member].group, complaint.lane)
        assert plan is not None
        heard = member, complaint.lane, complaint.lacks is None, complaint.of is None, not complaint.receipt
        if heard in attempt.complaints:
            return
        attempt.complaints.add(heard)
        if complaint.receipt is not None:
            self._note_receipt(attempt, plan, member, complaint.chunk, complaint.receipt, at)
            return
        if complaint.lacks is not None:
            lacked = attempt.seated(complaint.lacks)
            serves = lacked and attempt.seats[member].reduces == (attempt.seats[lacked].group, complaint.lane)
            if lacked and serves and not plan.carried:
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
                attempt.left.setdefault(member, {})[carrier] = None
                self._dispute(attempt, member, carrier)

    def _note_receipt(
        self, attempt: Attempt, plan: Plan, member: MemberState, chunk: int, receipt: bytes, at: float
    ) -> None:
        """The trusted reducer has the volunteer's signed word that it went without that chunk."""
        statement = signatures.received(plan, chunk, member.id)
        for cut in attempt.cuts().get(member, ()):
            volunteer = attempt.seated(cut.by) if cut.by and cut.start == chunk else None
            if volunteer and signatures.is_signed_by(attempt.seats[volunteer], statement, receipt):
                cause = "it left out a contributor's chunk for which it had signed"
                self._ban(volunteer, cause, evidence_of(statement, receipt), at)

    def _dispute(self, attempt: Attempt, member: MemberState, volunteer: MemberState) -> None:
        """It waits for `review`, by when the trusted reducer has said whom it saw fail."""
        attempt.disputes.setdefault(member, {})[volunteer] = None

    def review(self, attempt: Attempt | None, at: float) -> None:
        """Before the next plan. One that fell silent or blames most volunteers is the likelier cause."""
        if attempt is None or attempt.plan is None:
            return
        present = self._table.members
        self._hear_groups(attempt, attempt.plan, at)
        seen = {*attempt.reroutes, *attempt.struck}
        for member, volunteers in attempt.disputes.items():
            unseen = (m for m in volunteers if m not in seen or attempt.lacked.get(m) is member)
            if accused := [m for m in unseen if present.get(m.id) is m]:
                member.send_direct()
                for volunteer in accused:
                    self._put_on_probation(volunteer)
                credible = member.good_rounds >= EARNING_ROUNDS and member.silent_at < attempt.started_at
                if credible and len(accused) <= (attempt.plan.lanes + 1) // 2:
                    self._disputes[member] = accused
        attempt.disputes = {}

    def _hear_groups(self, attempt: Attempt, plan: Plan, at: float) -> None:
        """The trusted reducer cannot see one fail to pass results on. Most of its group must say so."""
        waits, left = attempt.waits_for_carriers(), attempt.volunteers_left()
        allowed = plan.seconds * (LAST_CHUNKS / attempt.layout.vector_chunks + LATE_SHARE) + plan.slack / 2
        for carrier in dict.fromkeys([*left, *(m for m, seconds in waits.items() if seconds > allowed)]):
            if carrier not in attempt.reroutes and carrier not in attempt.struck:
                attempt.struck.add(carrier)
                carrier.doubted.set()
                stalled = waits.get(carrier, 0.0) > self._table.penalties.round_seconds
                self._strike(carrier, STRIKES_FOR_STALLING if stalled else 1, at)

    def committed(
        self, attempt: Attempt, plan: Plan, cuts: Mapping[MemberState, Sequence[Cut]], at: float
    ) -> None:
        whole = {
            m for m, seat in zip(attempt.seats, plan.seats, strict=True) if seat.samples and not seat.missed
        }
        self._settle_disputes(whole, at)
        # Their disputes can end in a strike, and stand in for one. Others would be a free excuse.
        disputed = {
            v for v, m in attempt.lacked.items() if m.good_rounds >= EARNING_ROUNDS and not m.direct_rounds
        }
        direct = len(plan.members_of(0)) - 1
        a_direct_seat = plan.seconds / (plan.groups + audited_vectors(plan.groups) + direct)
        if plan.carried:
            a_direct_seat = min(a_direct_seat, self.arranger.alone_seconds / plan.contributors)
        for member, seat in attempt.seats.items():
            if plan.lanes and not seat.group and member.times_direct > FREE_TIMES_DIRECT:
                self._table.charge(member, a_direct_seat, at)
            if member in whole:
                member.good_rounds, member.guest_until = member.good_rounds + 1, None
            if not member.direct_rounds and member.good_rounds % FORGIVING_ROUNDS == FORGIVING_ROUNDS - 1:
                member.times_direct = max(member.times_direct - 1, 0)
            member.direct_rounds = max(member.direct_rounds - 1, 0)
        for member, each in cuts.items():
            for volunteer in (attempt.seated(cut.by) for cut in each if cut.by):
                if volunteer is not None and all(cut.by for cut in each):
                    self._dispute(attempt, member, volunteer)
        # A volunteer may not go on without many of its group, so their loss excuses it.
        lost = Counter(attempt.seats[m].group for m, each in cuts.items() if not all(cut.by for cut in each))
        if plan.carried:
            lost.clear()
        overdue = at - attempt.started_at - plan.seconds
        stalled = len(attempt.reroutes) == 1 and not cuts and overdue > self._table.penalties.round_seconds
        for member, seat in attempt.seats.items():
            if seat.reduces is None:
                continue
            if (reroute := attempt.reroutes.get(member)) is None:
                if conduct := self._conduct.get(member.account):
                    conduct.owed_audits -= member.id in attempt.suspects
                    conduct.strikes = max(conduct.strikes - 1 / FORGIVING_ROUNDS, 0.0)
                    if not conduct.strikes and (member in attempt.on_probation or plan.carried):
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
        accusers = self._put_on_probation(volunteer).accusers
        is_new = accuser.account not in accusers
        accusers.add(accuser.account)
        return is_new

    def _put_on_probation(self, member: MemberState) -> _Conduct:
        """If it is not already. The oldest records make room."""
        conduct = self._conduct[member.account] = self._conduct.pop(member.account, _Conduct())
        if len(self._conduct) > MAX_RECORDS:
            del self._conduct[next(iter(self._conduct))]
        return conduct

    def _strike(self, member: MemberState, strikes: int, at: float) -> None:
        conduct = self._put_on_probation(member)
        conduct.strikes += strikes
        member.good_rounds = 0
        if conduct.strikes > STRIKES - 0.5:
            del self._conduct[member.account]
            seconds = self._table.penalties.punish("unreliable", member.account, at)
            cause = f"for {seconds / 60:.0f} minutes: it keeps failing those that it serves"
            job = "reducer" if self._table.duty == "reduce" else "carrier"
            log.warning("%s may not be a %s %s", member.label, job, cause)
            self._table.note("excluded", member, f"as a {job} {cause}", at)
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
