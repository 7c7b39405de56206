"""One member's part in a round in groups. Each lane goes to a volunteer, or else the trusted reducer."""

import asyncio
from collections import deque
from functools import partial

from collabopt.protocol.messages import Done, Magnitude, Resume, Signed, Start
from collabopt.protocol.records import Plan, Seat, digest_of
from collabopt.protocol.spec import Layout
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.allreduce.chunks import (
    as_bytes,
    codec_for,
    digests_of,
    pieces_of,
    receive_chunk,
)
from collabopt.swarm.allreduce.lanes import LaneExchange, Report
from collabopt.swarm.allreduce.mesh import Mesh, SendWindow, opening_bytes
from collabopt.swarm.allreduce.relay import Relay
from collabopt.swarm.allreduce.root import Root
from collabopt.swarm.environment import Offload, now
from collabopt.swarm.replica import Contribution
from collabopt.swarm.rpc.link import Link, Payload, PeerError

WINDOW_CHUNKS = 8
"""A chunk crosses four links before its result is back, and each needs the next in hand."""
UPLOAD_SHARE = 0.3
"""Of the plan's time. A window first fills at the pace that would end the upload by then, or within the
slack, since one slow link can lengthen a plan."""


class GroupedAllReduce(LaneExchange):
    """As `AllReduce`, for a plan whose volunteers reduce."""

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        seat: Seat,
        mesh: Mesh,
        contribution: Contribution | None,
        signer: signatures.Signer,
        offload: Offload,
        report: Report,
        start: Start,
    ) -> None:
        super().__init__(plan, layout, seat, mesh, layout.lanes(plan.lanes), report)
        self._contribution = contribution
        self._signer = signer
        self._root: Root | None = None
        self._relay: Relay | None = None
        self._magnitude: Magnitude | None = None
        self._unanswered: dict[int, tuple[Signed, Payload]] = {}
        """Our chunks, until their results come. Another reducer may need them, and each is encoded once."""
        if seat.share and start.brief:
            self._root = Root(plan, layout, mesh, signer, offload, report, start.brief)
            self._servers = self._root.servers
        if seat.reduces:
            self._relay = Relay(plan, layout, *seat.reduces, mesh, signer, report, start.on_probation)
            self._servers = {self._relay.part: self._relay.reducer}

    async def run(self, offload: Offload) -> Done:
        """Fill in the result, or raise a group that holds a `PeerError`."""
        contribution, norms = self._contribution, None
        async with asyncio.TaskGroup() as self._tasks:
            if self._root is not None:
                self._tasks.create_task(self._root.run(contribution.note_loss if contribution else None))
            if self._relay is not None:
                self._tasks.create_task(self._relay.run(offload))
            if contribution is not None:
                await contribution.begin([], offload)
                if self._layout.robust:
                    self._magnitude = Magnitude(value=await contribution.magnitude(offload))
                    norms = as_bytes(codec_for("none").encode(await contribution.block_norms(offload)))
            if self._seat.listens:
                self._tasks.create_task(self._trade_beside(norms))
                for lane in range(self.plan.lanes):
                    self._tasks.create_task(self._trade_lane(lane))
        if self._seat.listens:
            self.digest = digest_of(self._digests)
        done = partial(Done, attempt=self.plan.attempt, digest=self.digest, rates={})
        if (root := self._root) is None:
            return done(held=self._relay.findings.held if self._relay else {})
        return done(evidence=root.evidence(), cuts=root.cuts(), held=root.findings.held, lag=root.lag())

    def drop(self, peer: str) -> None:
        error = PeerError(peer, "it has left the round")
        if self._root is not None:
            self._root.drop(error)
        if self._relay is not None:
            self._relay.reducer.cut(error)

    # Streams

    async def _trade_beside(self, norms: Payload | None) -> None:
        ours, results = (self._layout.chunks_in(codec)[0] for codec in (self._seat.codec, self.plan.codec))
        beside = range(self._layout.vector_chunks, len(ours))
        link, _ = await self._open(self._trusted, None)
        if norms is not None:
            link.send(norms)
        if self._magnitude is not None and beside:
            link.send(self._magnitude)
        for index in beside if self._contribution else ():
            link.send(self._encode(index))
        for index in beside:
            result = await receive_chunk(link, results[index], self._patience)
            self.result[0][index], self._digests[index] = result, digest_of([result])
        link.idle = True

    async def _trade_with_volunteer(self, lane: int, link: Link, window: SendWindow) -> None:
        if self._relay is not None:
            # It may be opening a link to us, whose greeting would queue behind all our chunks.
            await self._relay.reducer.until_served(link.remote, self.plan.slack / 4)
        unsent = deque(share := self._lanes[lane])
        window.open(opening_bytes(self._size / self.plan.lanes, self.plan), WINDOW_CHUNKS)
        if self._magnitude is not None:
            link.send(self._magnitude)
        for _ in share:
            while self._contribution is not None and unsent and window.has_room:
                window.sent(self._send(link, index := unsent.popleft()))
                await asyncio.sleep(self._pause_after(index - share.start, len(share)))
            await self._receive_answer(link, lane)
            if self._contribution is not None:
                window.answered()

    def _pause_after(self, position: int, chunks: int) -> float:
        """Sent all at once, the first chunks arrive with the last, and the links after ours stand idle."""
        if position + 1 >= min(WINDOW_CHUNKS, chunks):
            return 0.0
        step = min(UPLOAD_SHARE * self.plan.seconds / chunks, self.plan.slack / min(WINDOW_CHUNKS, chunks))
        return max(self._began + (position + 1) * step - now(), 0.0)

    async def _trade_with_trusted(self, lane: int) -> None:
        """It may have our chunks from the volunteer, and then its results do not wait for them: no window."""
        link, _ = await self._open(self._trusted, lane)
        link.send(Resume(chunk=self._next[lane]))
        wanted = (await link.receive(Resume, limit=256, patience=self._patience)).chunk
        if self._magnitude is not None:
            link.send(self._magnitude)
        stop = self._lanes[lane].stop
        for index in range(max(wanted, self._next[lane]), stop) if self._contribution else ():
            self._send(link, index)
            await asyncio.sleep(0)
        while self._next[lane] < stop:
            await self._receive_answer(link, lane)
        link.idle = True

    def _encode(self, index: int) -> Payload:
        assert self._contribution is not None
        return as_bytes(self._contribution.encode(self._layout.chunks_in(self._seat.codec)[0][index]))

    def _send(self, link: Link, index: int) -> int:
        if index not in self._unanswered:
            payload, magnitude = self._encode(index), self._magnitude.value if self._magnitude else 0.0
            pieces = pieces_of(self._layout, self._layout.chunks_in(self._seat.codec)[0][index])
            statement = signatures.sent(self.plan, index, digests_of(payload, pieces), magnitude)
            self._unanswered[index] = Signed(signature=self._signer.sign(statement)), payload
        signed, payload = self._unanswered[index]
        link.send(signed)
        link.send(payload)
        return len(payload)

    async def _receive_answer(self, link: Link, lane: int) -> None:
        index, _, _ = await self._receive(link, lane)
        if self._unanswered.pop(index, None) is None and self._contribution is not None:
            self._encode(index)  # it was made without ours, and only encoding sets what we carry over
