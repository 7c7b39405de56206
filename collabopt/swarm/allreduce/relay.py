"""A volunteer's lane: it reduces for one group, answers audits, and passes the round's result back."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial

from collabopt._util.tasks import Signal, first_leaf
from collabopt.protocol.messages import Complaint, Part, Receipt, Reduced, Sealed, Show, Shown, Working
from collabopt.protocol.records import Plan, digest_of
from collabopt.protocol.spec import Chunk, Layout
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.allreduce.checks import quorum_of
from collabopt.swarm.allreduce.chunks import as_bytes, codec_for, pieces_of, receive_chunk, split
from collabopt.swarm.allreduce.combine import Combiner, Input, is_slow
from collabopt.swarm.allreduce.mesh import Mesh
from collabopt.swarm.allreduce.reducer import Findings, Group, Reducer
from collabopt.swarm.environment import Offload
from collabopt.swarm.rpc.link import Link, Payload, PeerError
from collabopt.swarm.timeouts import PATIENCE

log = logging.getLogger(__name__)

MAX_UNANSWERED = 16
"""Chunks sent to the trusted reducer whose result has yet to come back. Their inputs are kept till then."""


class Relay:
    """If it fails, the trusted reducer does the rest of the lane, and this member's round goes on."""

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        group: int,
        lane: int,
        mesh: Mesh,
        signer: signatures.Signer,
        report: Callable[[Complaint], None],
        on_probation: bool,
    ) -> None:
        self._plan = plan
        self._layout = layout
        self._lane = lane
        self._share = layout.lanes(plan.lanes)[lane]
        self._chunks = layout.chunks_in(plan.codec)[0]
        self._mesh = mesh
        self._signer = signer
        self._report = report
        self._on_probation = on_probation
        self._combiner = Combiner()
        seats = plan.members_of(group)
        self._contributors = [seat.contact.id for seat in seats if seat.samples]
        quorum = quorum_of(plan, len(self._contributors))
        served = Group(seats, quorum, on_taken=self._give_receipt if on_probation else None)
        self.findings = Findings()
        self.reducer = Reducer(plan, layout, 0, self._share, mesh, self.findings, served)
        self._unanswered: dict[int, Sequence[Input]] = {}
        self._answered = Signal()
        self.part = Part(plan=plan.id, phase=0, lane=lane)
        mesh.offer(self.part, self.reducer)

    async def run(self, offload: Offload) -> None:
        part, link = Part(plan=self._plan.id, phase=0, lane=self._lane, of_group=True), None
        try:
            link, _ = await self._mesh.outlet(self._plan.reducers_of(0)[0], part)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._reduce(link, offload))
                tasks.create_task(self._pass_on(link))
            link.idle = True
            self.reducer.finish()
        except* PeerError as errors:
            log.info("This peer gives up the part that it was reducing: %s", first_leaf(errors))
            self.reducer.close()
            if link is not None:
                self._mesh.abandon(link, 0.0)
        finally:
            self._combiner.free()

    def _give_receipt(self, link: Link, index: int) -> None:
        statement = signatures.received(self._plan, index, link.remote)
        link.send(Receipt(chunk=index, signature=self._signer.sign(statement)))

    async def _reduce(self, link: Link, offload: Offload) -> None:
        link.with_heartbeat = Working() if self._on_probation else None
        for position, index in enumerate(self._share):
            await self._answered.until(lambda: len(self._unanswered) < MAX_UNANSWERED)
            inputs = self._unanswered[index] = await self._take(position)
            combine = partial(self._combine, chunk := self._chunks[index], inputs)
            result = await offload(combine) if is_slow(chunk, inputs) else combine()
            present = {each.seat.contact.id for each in inputs}
            absent = tuple(place for place, peer in enumerate(self._contributors) if peer not in present)
            of = signatures.inputs_digest(inputs)
            statement = signatures.reduced(self._plan, index, digest_of([result]), absent, of)
            link.send(Reduced(absent=absent, inputs=of, signature=self._signer.sign(statement)))
            link.send(result)
            if index == self._share[-1]:
                link.with_heartbeat = None
            await asyncio.sleep(0)

    async def _take(self, position: int) -> list[Input]:
        try:
            return await self.reducer.take(position)
        except PeerError as error:
            if error.peer != self._mesh.me:
                chunk = self._share[position]
                self._report(
                    Complaint(attempt=self._plan.attempt, lane=self._lane, chunk=chunk, lacks=error.peer)
                )
                # Giving up with an audit unanswered would look like hiding a lie.
                await self._answered.until(lambda: not self._unanswered, PATIENCE + self._plan.seconds)
            raise

    def _combine(self, chunk: Chunk, inputs: Sequence[Input]) -> Payload:
        return as_bytes(codec_for(chunk.codec).encode_result(self._combiner.values(chunk, inputs)))

    async def _pass_on(self, link: Link) -> None:
        patience = 3 * (PATIENCE + self._plan.seconds)
        for index in self._share:
            while isinstance(message := await link.receive(Show, Sealed, limit=256, patience=patience), Show):
                self._show(link, message)
            assert isinstance(message, Sealed)
            result = await receive_chunk(link, self._chunks[index], patience)
            self._unanswered.pop(index, None)
            self._answered.notify()
            self._carry(index, message.signature, result)

    def _carry(self, index: int, seal: bytes, result: Payload) -> None:
        self.reducer.publish(self._signer.endorse(self._plan, index, result, seal), result)

    def _show(self, link: Link, audit: Show) -> None:
        if audit.chunk not in self._unanswered:
            raise PeerError(link.remote, "audited a chunk that is not open", bad_input=True)
        if max(audit.pieces) >= len(pieces_of(self._layout, chunk := self._chunks[audit.chunk])):
            raise PeerError(link.remote, "audited a piece that does not exist", bad_input=True)
        link.send(audit)
        for each in self._unanswered[audit.chunk]:
            payloads = split(each.payload, pieces_of(self._layout, chunk._replace(codec=each.codec)))
            digests = tuple(digest_of([payload]) for payload in payloads)
            link.send(Shown(digests=digests, magnitude=each.magnitude, signature=each.signature))
            for number in audit.pieces:
                link.send(payloads[number])
