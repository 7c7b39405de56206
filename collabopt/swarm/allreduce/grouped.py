"""One member's part in a round in groups. Each lane goes to a volunteer, or else the trusted reducer."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf

from collabopt.protocol.messages import (
    Brief,
    Complaint,
    Done,
    Magnitude,
    Part,
    Reroute,
    Resume,
    Sealed,
    Signed,
)
from collabopt.protocol.records import Plan, Seat, digest_of
from collabopt.protocol.spec import Layout
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.allreduce.chunks import (
    as_bytes,
    codec_for,
    digests_of,
    pieces_of,
    receive_chunk,
    size_of,
)
from collabopt.swarm.allreduce.mesh import Mesh, PartServer, SendWindow, flush_seconds, opening_bytes
from collabopt.swarm.allreduce.relay import Relay
from collabopt.swarm.allreduce.root import Root
from collabopt.swarm.environment import Offload, now
from collabopt.swarm.history import Result
from collabopt.swarm.replica import Contribution
from collabopt.swarm.rpc.link import Link, LocalLink, Payload, PeerError
from collabopt.swarm.timeouts import PATIENCE

log = logging.getLogger(__name__)

WINDOW_CHUNKS = 8
"""A chunk crosses four links before its result is back, and each needs the next in hand."""
UPLOAD_SHARE = 0.3
"""Of the plan's time. A window first fills at the pace that would end the upload by then, or within the
slack, since one slow link can lengthen a plan."""
SLOWEST_LANE = 1.6
"""Times the median lane, while its results keep coming. Volunteers with such links are taken as equal."""


class GroupedAllReduce:
    """As `AllReduce`, for a plan with lanes. `report` tells the coordinator of a failed lane."""

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        seat: Seat,
        mesh: Mesh,
        contribution: Contribution | None,
        signer: signatures.Signer,
        offload: Offload,
        report: Callable[[Reroute | Complaint], None],
        brief: Brief | None,
    ) -> None:
        self.plan = plan
        self.result: Result = [[bytearray()] * len(layout.chunks[0])]
        self.digest: bytes | None = None
        self._digests = [b""] * len(layout.chunks[0])
        self._layout = layout
        self._seat = seat
        self._mesh = mesh
        self._contribution = contribution
        self._signer = signer
        self._began = now()
        self._patience = 3 * (PATIENCE + plan.seconds)
        self._size = size_of(layout, seat.codec)
        self.flush_seconds = flush_seconds(self._size, plan)
        self._trusted = plan.reducers_of(0)[0]
        self._volunteers = {each.reduces[1]: each for each in plan.reducers_of(seat.group) if each.reduces}
        self._root = (
            Root(plan, layout, mesh, signer, offload, report, brief) if seat.share and brief else None
        )
        self._relay = Relay(plan, layout, *seat.reduces, mesh, signer, report) if seat.reduces else None
        self._magnitude: Magnitude | None = None
        self._unanswered: dict[int, tuple[Signed, Payload]] = {}
        """Our chunks, until their results come. Another reducer may need them, and each is encoded once."""
        self._lanes = layout.lanes(plan.lanes)
        self._next = [share.start for share in self._lanes]
        self._heard_at = [-inf] * plan.lanes
        self._deadlines: dict[int, asyncio.Timeout] = {}
        self._lanes_ended: list[float] = []
        self._committed_at: float | None = None
        self._delivered_at = inf if plan.has_many_groups else -inf
        """Until then all groups may be waiting alike, and leaving would swamp the trusted reducer."""
        self._held_back: set[int] = set()
        """Lanes that had given no result by the commit, as after an audit of their first chunk."""
        self._report = report
        self._false: dict[int, tuple[bytes, Sealed]] = {}
        """By lane, the chunk that a volunteer gave us in place of the result."""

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

    # The coordinator's news

    def drop(self, peer: str) -> None:
        error = PeerError(peer, "it has left the round")
        if self._root is not None:
            self._root.drop(error)
        if self._relay is not None:
            self._relay.reducer.cut(error)

    def reroute(self, reducer: str) -> None:
        for lane in [lane for lane, seat in self._volunteers.items() if seat.contact.id == reducer]:
            del self._volunteers[lane]
        self._review()

    def note_commit(self) -> None:
        """The trusted reducer has made the whole result, so from now on a volunteer can be late with it."""
        self._committed_at = now()
        self._held_back = {lane for lane, at in enumerate(self._heard_at) if at == -inf}
        self._review()

    def note_delivered(self) -> None:
        self._delivered_at = now()
        self._review()

    def _review(self) -> None:
        """A lane is given up if it is far behind the others. If most are slow, no volunteer is why."""
        plan, ended, due = self.plan, self._lanes_ended, None
        planned, latest, passed_on = self._began + plan.seconds, -inf, -inf
        if self._committed_at is not None and 2 * len(ended) >= plan.lanes:
            half_at = ended[(plan.lanes - 1) // 2]
            # A round that was held up makes its result in a burst, which then queues on every link.
            queued = min(max(self._committed_at - planned, 0.0), plan.seconds / 2)
            due = max(self._committed_at + queued, half_at, planned) + plan.slack / 2
            latest = self._began + SLOWEST_LANE * (half_at - self._began)
            passed_on = self._committed_at + min(plan.seconds / 2, half_at - self._began)
        elif self._committed_at is not None:
            due = max(self._committed_at, planned) + 2 * plan.seconds + plan.slack
        if due is not None:
            due = max(due, min(self._delivered_at + plan.slack / 2, due + 3 * plan.seconds + PATIENCE))
        for lane, deadline in self._deadlines.items():
            flowing = self._heard_at[lane] + 2 * plan.seconds / len(self._lanes[lane])
            if not deadline.expired():
                limit = max(latest, passed_on) if lane in self._held_back else latest
                own = due and max(due, min(flowing, limit))
                deadline.reschedule(own if lane in self._volunteers else now())

    # Streams

    async def _open(self, reducer: Seat, lane: int | None) -> tuple[Link, SendWindow]:
        part = Part(plan=self.plan.id, phase=0, lane=lane)
        if reducer.contact.id != self._mesh.me:
            return await self._mesh.outlet(reducer, part, self.plan.slack)
        near, far = LocalLink.pair(self._mesh.me)
        self._tasks.create_task(self._serve_ourselves(far, part))
        return near, SendWindow(near)

    async def _serve_ourselves(self, link: Link, part: Part) -> None:
        server: PartServer | None = self._root.servers[part] if self._root else None
        if self._relay is not None:
            server = self._relay.reducer
        assert server is not None
        try:
            await server.serve(link)
        except PeerError:
            link.close()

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

    async def _trade_lane(self, lane: int) -> None:
        if lane in self._volunteers:
            await self._try_volunteer(lane, self._volunteers[lane])
        if self._next[lane] < self._lanes[lane].stop:
            await self._trade_with_trusted(lane)
        self._lanes_ended.append(now())
        self._review()

    async def _try_volunteer(self, lane: int, volunteer: Seat) -> None:
        link = None
        try:
            async with asyncio.timeout(None) as self._deadlines[lane]:
                self._review()
                link, window = await self._open(volunteer, lane)
                if self._relay is not None:
                    # It may be opening a link to us, whose greeting would queue behind all our chunks.
                    await self._relay.reducer.until_served(volunteer.contact.id, self.plan.slack / 4)
                await self._trade_with_volunteer(lane, link, window)
                link.idle = True
                return
        except (PeerError, TimeoutError) as error:
            log.debug("Going to the trusted reducer for lane %d: %s", lane, str(error) or "it is late")
        finally:
            del self._deadlines[lane]
        if lane in self._volunteers or lane in self._false:
            chunk, received = self._next[lane], self._false.get(lane)
            self._report(Complaint(attempt=self.plan.attempt, lane=lane, chunk=chunk, received=received))
        if link is not None:
            self._mesh.abandon(link, self.flush_seconds)

    async def _trade_with_volunteer(self, lane: int, link: Link, window: SendWindow) -> None:
        unsent = deque(share := self._lanes[lane])
        window.open(opening_bytes(self._size / self.plan.lanes, self.plan), WINDOW_CHUNKS)
        if self._magnitude is not None:
            link.send(self._magnitude)
        for _ in share:
            while self._contribution is not None and unsent and window.has_room:
                window.sent(self._send(link, index := unsent.popleft()))
                await asyncio.sleep(self._pause_after(index - share.start, len(share)))
            await self._receive(link, lane)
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
            await self._receive(link, lane)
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

    async def _receive(self, link: Link, lane: int) -> None:
        index = self._next[lane]
        seal = await link.receive(Sealed, limit=256, patience=self._patience)
        result = await receive_chunk(link, self._layout.chunks_in(self.plan.codec)[0][index], self._patience)
        statement = signatures.sealed(self.plan, index, digest := digest_of([result]))
        if not signatures.is_signed_by(self._trusted, statement, seal.signature):
            self._false[lane] = digest, seal
            raise PeerError(
                link.remote, "sent a result that the trusted reducer has not signed", bad_input=True
            )
        if self._unanswered.pop(index, None) is None and self._contribution is not None:
            self._encode(index)  # it was made without ours, and only encoding sets what we carry over
        self.result[0][index], self._digests[index] = result, digest
        self._next[lane] += 1
        self._heard_at[lane] = now()
        if self._committed_at is not None:
            self._review()
