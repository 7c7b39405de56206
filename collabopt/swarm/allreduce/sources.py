"""Where the trusted reducer gets one group's part of one lane: from a volunteer, or from the members."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Literal, NamedTuple

from collabopt._util.tasks import Signal
from collabopt.protocol.messages import Cut, Reduced, Reroute, Sealed, Show, Shown, Working
from collabopt.protocol.news import MAX_CAUSE
from collabopt.protocol.records import Plan, Seat, digest_of
from collabopt.protocol.spec import Chunk, Layout
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.allreduce.checks import AuditAnswer, AuditDraw, quorum_of
from collabopt.swarm.allreduce.chunks import pieces_of, receive_chunk
from collabopt.swarm.allreduce.combine import Combiner, Input
from collabopt.swarm.allreduce.mesh import Mesh
from collabopt.swarm.allreduce.reducer import Findings, Group, Reducer
from collabopt.swarm.allreduce.relay import MAX_UNANSWERED
from collabopt.swarm.environment import Offload, now
from collabopt.swarm.rpc.link import Link, Payload, PeerError, drain
from collabopt.swarm.timeouts import LONGEST_SILENCE, PATIENCE

MAX_CLAIM_BYTES = 8 << 10
IDLE_HEARTBEATS = 3
"""So many in a row show that a volunteer on probation runs and does not reduce. Work allows two."""


@dataclass(frozen=True)
class SourceContext:
    """What all the sources of one attempt share."""

    plan: Plan
    layout: Layout
    mesh: Mesh
    offload: Offload
    draw: AuditDraw
    inputs_a_result: float
    report: Callable[[Reroute], None]
    is_excused: Callable[[Seat], bool]
    changed: Signal


class Claim(NamedTuple):
    """A volunteer's result for one chunk."""

    message: Reduced
    payload: Payload
    contributors: Sequence[Seat]
    audited: tuple[int, ...]
    """The numbers of the pieces that it must show."""


class LaneSource:
    """Until a volunteer fails, `members` serves only those who have had to leave it."""

    def __init__(self, round_: SourceContext, group: int, share: range, volunteer: Seat | None) -> None:
        self.group = group
        self.volunteer = volunteer
        self.share = share
        self._round = round_
        seats = round_.plan.members_of(group)
        self.contributors = [seat for seat in seats if seat.samples]
        self.findings = Findings()
        spare = sum(bool(seat.samples) for seat in round_.plan.seats) - round_.plan.quorum
        served = Group(
            seats,
            max(len(self.contributors) - spare, 0),
            sharers=round_.plan.groups * round_.plan.lanes,
            is_excused=round_.is_excused,
        )
        self.members = Reducer(round_.plan, round_.layout, 0, share, round_.mesh, self.findings, served)
        self.cuts: dict[str, Cut] = {}
        self.combiners: list[Combiner] = [self.findings.combiner]
        """Each holds evidence that this peer has worked out itself."""
        self.held = 0.0
        """How long its lane has waited for it, beyond what a chunk may take."""
        self._link: Link | None = None
        self._claims: dict[int, Claim] = {}
        self._audits: dict[int, Claim] = {}
        self._absent: frozenset[int] = frozenset()
        self._received = self._taken = self._answered = 0
        self._has_deferred = False
        self._over = asyncio.Event()

    # The volunteer's stream

    async def serve(self, link: Link) -> None:
        if self.volunteer is None or self._link is not None:
            raise PeerError(link.remote, "began a part that is not open to it")
        self._link = link
        try:
            patience = 3 * (PATIENCE + self._round.plan.seconds)
            while self.is_owed:
                match await link.receive(Reduced, Show, Working, limit=MAX_CLAIM_BYTES, patience=patience):
                    case Reduced() as claim:
                        await self._take_claim(link, self.volunteer, claim)
                    case Show(chunk=index):
                        await self._audit(link, index)
                self._round.changed.notify()
        except PeerError as error:
            self.take_over(error.cause)
            raise
        await self._over.wait()
        link.idle = True
        await drain(link, PATIENCE + 4 * self._round.plan.seconds)

    async def _take_claim(self, link: Link, volunteer: Seat | None, claim: Reduced) -> None:
        plan, layout, count = self._round.plan, self._round.layout, len(self.contributors)
        absent, spare = frozenset(claim.absent), count - quorum_of(plan, count) if layout.robust else 0
        if self._received >= min(len(self.share), self._answered + MAX_UNANSWERED) or volunteer is None:
            raise PeerError(link.remote, "sent a result out of turn", bad_input=True)
        if not self._absent <= absent or len(absent) > spare or max(absent, default=0) >= count:
            raise PeerError(link.remote, "left out contributors that it may not", bad_input=True)
        index = self.share[self._received]
        payload = await receive_chunk(link, layout.chunks_in(plan.codec)[0][index], PATIENCE + plan.seconds)
        statement = signatures.reduced(plan, index, digest_of([payload]), claim.absent, claim.inputs)
        if not signatures.is_signed_by(volunteer, statement, claim.signature):
            raise PeerError(link.remote, "sent a result that it has not signed", bad_input=True)
        self._absent, self._received = absent, self._received + 1
        present = [seat for place, seat in enumerate(self.contributors) if place not in absent]
        # Only now that the result is fixed does it learn whether it is checked.
        if audited := self._round.draw.pieces(self.group, index):
            link.send(Show(chunk=index, pieces=audited))
        (self._audits if audited else self._claims)[index] = Claim(claim, payload, present, audited)

    def _pieces(self, index: int) -> list[Chunk]:
        return pieces_of(self._round.layout, self._round.layout.chunks_in(self._round.plan.codec)[0][index])

    async def _audit(self, link: Link, index: int) -> None:
        if (claim := self._audits.get(index)) is None:
            raise PeerError(link.remote, "showed inputs that nobody asked for", bad_input=True)
        plan, layout, combiner = self._round.plan, self._round.layout, Combiner()
        signed: list[tuple[Seat, Shown]] = []
        inputs: dict[int, list[Input]] = {number: [] for number in claim.audited}
        for seat in claim.contributors:
            signed.append(
                (seat, shown := await link.receive(Shown, limit=MAX_CLAIM_BYTES, patience=PATIENCE))
            )
            pieces = pieces_of(layout, layout.chunks_in(seat.codec)[0][index])
            for number in claim.audited:
                payload = await receive_chunk(link, pieces[number], PATIENCE + plan.seconds)
                inputs[number].append(Input(seat, pieces[number].codec, payload, shown.magnitude))
        answer = AuditAnswer(index, self._pieces(index), signed, inputs)
        lie = await self._round.offload(
            partial(answer.find_lie, plan, claim.message, claim.payload, combiner)
        )
        combiner.free()
        if lie is not None:
            message = claim.message
            signed_for = signatures.reduced(
                plan, index, digest_of([claim.payload]), message.absent, message.inputs
            )
            self.take_over(f"it {lie}", evidence=evidence_of(signed_for, message.signature))
            raise PeerError(link.remote, lie, bad_input=True)
        self.combiners.append(combiner)
        if self._audits.pop(index, None) is not None:
            self._claims[index] = claim

    def take_over(self, cause: str, *, evidence: str = "") -> None:
        """Do the rest of this lane from the members' own chunks. What the volunteer has queued is void."""
        if (volunteer := self.volunteer) is None:
            return
        fault: Literal["failed", "evaded", "lied"] = "evaded" if self._audits else "failed"
        idle = self._link is not None and self._link.heartbeats_in_a_row >= IDLE_HEARTBEATS
        self.volunteer, self._claims, self._audits, self.held = None, {}, {}, 0.0
        self._has_deferred &= now() < self.members.began  # a member that came early had a wait of its own
        self.members.begin_without(self.cuts)
        if self._link is not None:
            self._round.mesh.abandon(self._link, LONGEST_SILENCE)
        self._round.changed.notify()
        self._round.report(
            Reroute(
                attempt=self._round.plan.attempt,
                reducer=volunteer.contact.id,
                fault="lied" if evidence else fault,
                cause=cause[:MAX_CAUSE],
                evidence=evidence,
                withheld=idle and self._received < len(self.share),
            )
        )

    async def defer_uploads(self, until: Callable[[], bool], at_most: float) -> None:
        """For all members together: once before a take-over, and once after. Their time starts then."""
        members = self.members
        if not self._has_deferred:
            self._has_deferred, members.began = True, now() + at_most
        await self._round.changed.until(lambda: now() >= members.began or until(), members.began - now())
        members.began = min(members.began, now())

    # The lane's side

    @property
    def is_owed(self) -> bool:
        """Its volunteer has results or audits still to send."""
        return self.volunteer is not None and (self._received < len(self.share) or bool(self._audits))

    @property
    def due_from(self) -> float:
        """Members do not answer for the time that their volunteer had, or for which they were deferred."""
        return -inf if self.volunteer else self.members.began

    @property
    def has_delivered(self) -> bool:
        """Any result has come from its volunteer."""
        return self._received > 0

    def has(self, position: int) -> bool:
        if position < self._taken:
            return True
        return self.share[position] in self._claims if self.volunteer else not self.members.lacking(position)

    def inputs_awaited(self, position: int) -> float:
        """How many chunks of a result's size must cross our link before it has that position."""
        if not self.volunteer:
            return len(self.contributors)
        if (claim := self._audits.get(index := self.share[position])) is None:
            return 0.0
        inputs = len(self.contributors) * len(claim.audited) / len(self._pieces(index))
        return inputs / self._round.inputs_a_result

    async def take(self, position: int) -> Claim | list[Input]:
        index = self.share[position]
        await self._round.changed.until(lambda: not self.volunteer or index in self._claims)
        found: Claim | list[Input]
        if volunteer := self.volunteer:
            found = self._claims.pop(index)
            present = found.contributors
            self.members.skip(position)
        else:
            found = await self.members.take(position)
            present = [each.seat for each in found]
        self._taken += 1
        if len(present) + len(self.cuts) < len(self.contributors):
            counted = {seat.contact.id for seat in present} | self.cuts.keys()
            for peer in (seat.contact.id for seat in self.contributors if seat.contact.id not in counted):
                self.cuts[peer] = self._cut(peer, index, volunteer)
        return found

    def _cut(self, peer: str, index: int, volunteer: Seat | None) -> Cut:
        if volunteer is None:
            return self.findings.cuts[peer].model_copy(update={"start": index})
        cause = "the volunteer that reduced it says that it did not come"
        return Cut(peer=peer, start=index, stop=self.share.stop, cause=cause, by=volunteer.contact.id)

    def answer(self, seal: Sealed, result: Payload) -> None:
        self._answered += 1
        self.members.publish(seal, result)
        if self.volunteer and self._link is not None:
            self._link.send(seal)
            self._link.send(result)
        if self._answered == len(self.share):
            self.members.finish()
            self._over.set()

    def close(self) -> None:
        self.volunteer = None
        self.members.close()
        if not self._over.is_set() and self._link is not None:
            self._round.mesh.abandon(self._link, 0.0)
        self._over.set()


def evidence_of(statement: bytes, signature: bytes) -> str:
    return json.dumps({"statement": statement.hex(), "signature": signature.hex()})
