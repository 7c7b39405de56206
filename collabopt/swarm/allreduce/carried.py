"""A round in which the trusted reducer sees every contribution, and volunteers only pass its result on.

That spares its uplink, which on a home line is the slower direction by far.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable

from collabopt.protocol.messages import Complaint, Done, Magnitude, Part, Reroute, Resume, Sealed
from collabopt.protocol.news import MAX_CAUSE
from collabopt.protocol.records import MAX_SECONDS, Plan, Seat, digest_of
from collabopt.protocol.spec import Layout
from collabopt.swarm.allreduce.chunks import as_bytes
from collabopt.swarm.allreduce.lanes import LaneExchange, Report
from collabopt.swarm.allreduce.mesh import Mesh, SendWindow, opening_bytes
from collabopt.swarm.allreduce.reducer import Findings, Outlet, Reducer
from collabopt.swarm.allreduce.signatures import Signer
from collabopt.swarm.environment import Offload
from collabopt.swarm.replica import Contribution
from collabopt.swarm.rpc.link import Link, Payload, PeerError, drain
from collabopt.swarm.timeouts import PATIENCE


class LaneFeed:
    """Gives one lane's sealed chunks to each of those listeners once, from the chunk that it names."""

    def __init__(
        self,
        plan: Plan,
        share: range,
        listeners: Iterable[Seat],
        mesh: Mesh,
        note_listener: Callable[[str, int], None] | None = None,
    ) -> None:
        self._note_listener = note_listener
        self._plan = plan
        self._share = share
        self._mesh = mesh
        self._unserved = {seat.contact.id for seat in listeners}
        self._results: list[tuple[Sealed, Payload]] = []
        self._listeners: list[Link] = []
        self._over = asyncio.Event()

    async def serve(self, link: Link) -> None:
        resume = await link.receive(Resume, limit=256, patience=PATIENCE)
        if link.remote not in self._unserved:
            raise PeerError(link.remote, "began a part that is not open to it")
        if resume.chunk not in self._share[: len(self._results) + 1]:
            raise PeerError(link.remote, "claimed results that do not exist", bad_input=True)
        self._unserved.remove(link.remote)
        self._listeners.append(link)
        if self._note_listener is not None:
            self._note_listener(link.remote, resume.chunk)
        for position in range(self._share.index(resume.chunk), len(self._results)):
            self._send(link, position)
        await self._over.wait()
        link.idle = True
        await drain(link, PATIENCE + 4 * self._plan.seconds)

    def publish(self, seal: Sealed, result: Payload) -> None:
        if self._over.is_set():
            return
        self._results.append((seal, result))
        for link in self._listeners:
            self._send(link, len(self._results) - 1)
        if len(self._results) == len(self._share):
            self._over.set()

    def _send(self, link: Link, position: int) -> None:
        for frame in self._results[position]:
            link.send(frame)

    def close(self) -> None:
        self._unserved, self._results = set(), []
        for link in self._listeners if not self._over.is_set() else ():
            self._mesh.abandon(link, 0.0)
        self._over.set()


class CarriedAllReduce(LaneExchange):
    """As `AllReduce` with one reducer. Chunks go to the lanes in turn, so all volunteers carry at once."""

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        seat: Seat,
        mesh: Mesh,
        contribution: Contribution | None,
        signer: Signer,
        report: Report,
    ) -> None:
        chunks = range(len(layout.chunks[0]))
        lanes = [chunks[lane :: plan.lanes] for lane in range(plan.lanes)]
        super().__init__(plan, layout, seat, mesh, lanes, report)
        self._contribution = contribution
        self._signer = signer
        self._findings = Findings()
        self._reducer: Reducer | None = None
        self._feeds: dict[int, LaneFeed] = {}
        self._lost: set[str] = set()
        if seat.share:
            listeners = [each for each in plan.seats if each.listens]
            self._feeds = {
                lane: LaneFeed(plan, share, listeners, mesh, self._note_listener)
                for lane, share in enumerate(lanes)
            }
            self._reducer = Reducer(
                plan, layout, 0, chunks, mesh, self._findings, outlet=Outlet(self._seal, self._reroute_from)
            )
            self._servers[Part(plan=plan.id, phase=0)] = self._reducer
        elif seat.reduces:
            group, lane = seat.reduces
            self._feeds = {lane: LaneFeed(plan, lanes[lane], plan.members_of(group), mesh)}
            self._volunteers.pop(lane, None)
        self._servers |= {Part(plan=plan.id, phase=0, lane=lane): feed for lane, feed in self._feeds.items()}
        for part, server in self._servers.items():
            mesh.offer(part, server)

    async def run(self, offload: Offload) -> Done:
        """Fill in the result, or raise a group that holds a `PeerError`."""
        contribution = self._contribution
        try:
            async with asyncio.TaskGroup() as self._tasks:
                if self._reducer is not None:
                    note_loss = contribution.note_loss if contribution else None
                    self._tasks.create_task(self._reducer.run(offload, note_loss))
                for lane in range(self.plan.lanes) if self._seat.listens else ():
                    self._tasks.create_task(self._trade_lane(lane))
                if contribution is not None:
                    await self._upload(contribution, offload)
        except* PeerError:
            for feed in self._feeds.values() if self._seat.reduces else ():
                feed.close()  # so that its group need not wait to go to the trusted reducer
            raise
        if self._seat.listens:
            self.digest = digest_of(self._digests)
        if self._seat.group:
            self._findings.held = self._waited_alone()
        return self._findings.done(self.plan, self.digest)

    def drop(self, peer: str) -> None:
        if self._reducer is not None:
            self._reducer.cut(PeerError(peer, "it has left the round"))

    # As the trusted reducer

    def _seal(self, index: int, result: Payload) -> None:
        self._feeds[index % self.plan.lanes].publish(self._signer.seal(self.plan, index, result), result)

    def _note_listener(self, peer: str, chunk: int) -> None:
        """One that passed its volunteers by in silence would take our uplink for free."""
        seat, lane = self.plan.seat_of(peer), chunk % self.plan.lanes
        if seat is not None and seat.group and (seat.reduces is None or seat.reduces[1] != lane):
            self._report(Complaint(attempt=self.plan.attempt, lane=lane, chunk=chunk, of=peer))

    def _reroute_from(self, error: PeerError) -> None:
        seat = self.plan.seat_of(error.peer)
        if seat is not None and seat.reduces and error.peer not in self._lost:
            self._lost.add(error.peer)
            cause = error.cause[:MAX_CAUSE]
            self._report(Reroute(attempt=self.plan.attempt, reducer=error.peer, fault="failed", cause=cause))

    # As a member

    async def _upload(self, contribution: Contribution, offload: Offload) -> None:
        await contribution.begin([], offload)
        magnitude = await contribution.magnitude(offload) if self._layout.robust else None
        link, window = await self._open(self._trusted, None)
        window.open(opening_bytes(self._size, self.plan))
        if magnitude is not None:
            link.send(Magnitude(value=magnitude))
        unsent = deque(chunks := self._layout.chunks_in(self._seat.codec)[0])
        for _ in chunks:
            while unsent and window.has_room:
                window.sent(len(payload := as_bytes(contribution.encode(unsent.popleft()))))
                link.send(payload)
                await asyncio.sleep(0)
            await link.receive_data(0, self._patience)
            window.answered()
        link.idle = True

    def _waited_alone(self) -> dict[str, float]:
        *others, (lane, at) = self._lanes_ended.items()
        since = max(
            [self._committed_at or at, self._began + self.plan.seconds, *(ended for _, ended in others)]
        )
        carriers = (
            s for s in self.plan.reducers_of(self._seat.group) if s.reduces == (self._seat.group, lane)
        )
        return {seat.contact.id: min(at - since, MAX_SECONDS) for seat in carriers if at > since}

    async def _trade_with_volunteer(self, lane: int, link: Link, window: SendWindow) -> None:
        await self._listen(lane, link)

    async def _trade_with_trusted(self, lane: int) -> None:
        link, _ = await self._open(self._trusted, lane)
        await self._listen(lane, link)
        link.idle = True

    async def _listen(self, lane: int, link: Link) -> None:
        link.send(Resume(chunk=self._next[lane]))
        while self._next[lane] in self._lanes[lane]:
            index, seal, result = await self._receive(link, lane)
            if self._seat.reduces and lane in self._feeds:
                self._feeds[lane].publish(
                    self._signer.endorse(self.plan, index, result, seal.signature), result
                )
