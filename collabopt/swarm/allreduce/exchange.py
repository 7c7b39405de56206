"""One attempt's exchange of tensors: chunks stream to reducers while their results stream back."""

import asyncio
from collections import deque
from contextlib import closing

from collabopt.protocol.messages import Done, Magnitude, Part
from collabopt.protocol.records import Plan, Seat, digest_of
from collabopt.protocol.spec import Layout, divide
from collabopt.swarm.allreduce.chunks import as_bytes, receive_chunk, size_of
from collabopt.swarm.allreduce.mesh import Mesh, SendWindow, flush_seconds, opening_bytes
from collabopt.swarm.allreduce.pacer import Pacer
from collabopt.swarm.allreduce.reducer import Findings, Reducer
from collabopt.swarm.environment import Offload
from collabopt.swarm.history import Result
from collabopt.swarm.replica import Contribution
from collabopt.swarm.rpc.link import Link, LocalLink, PeerError
from collabopt.swarm.timeouts import PATIENCE


class AllReduce:
    """One member's part in one plan: any of contributor, reducer and listener."""

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        seat: Seat,
        mesh: Mesh,
        contribution: Contribution | None,
        pace: float | None,
    ) -> None:
        self.plan = plan
        self.result: Result = [[bytearray()] * len(chunks) for chunks in layout.chunks]
        self.digest: bytes | None = None
        self._digests = [[b""] * len(chunks) for chunks in layout.chunks]
        self._layout = layout
        self._seat = seat
        self._mesh = mesh
        self._contribution = contribution
        self._findings = Findings()
        self._magnitude: Magnitude | None = None
        self._shares = [divide(chunks, [seat.share for seat in plan.seats]) for chunks in layout.chunks]
        self._reducers: dict[int, Reducer] = {}
        self._dropped: list[PeerError] = []
        self._bytes_a_chunk = (size := size_of(layout, seat.codec)) / sum(map(len, layout.chunks))
        self.flush_seconds = flush_seconds(size, plan)
        self._order, self._pacer = list(range(len(plan.seats))), Pacer()
        if pace is not None:
            # Each begins with the seat after its own, so no two send to the same peer at once.
            after = plan.seats.index(seat) + 1
            self._order = self._order[after:] + self._order[:after]
            self._pacer = Pacer([plan.seats[index].contact.id for index in self._order[:-1]], pace)

    async def run(self, offload: Offload) -> Done:
        """Fill in the result, or raise a group that holds a `PeerError`."""
        with closing(self._pacer):
            for phase in range(len(self.result)):
                await self._run_phase(phase, offload)
        if self._seat.listens:
            self.digest = digest_of(digest for digests in self._digests for digest in digests)
        return self._findings.done(self.plan, self.digest)

    async def _run_phase(self, phase: int, offload: Offload) -> None:
        async with asyncio.TaskGroup() as group:
            reducer = self._begin_reducing(phase, group, offload)
            if self._contribution is not None:
                await self._contribution.begin(self.result[:phase], offload)
                if self._layout.robust:
                    self._magnitude = Magnitude(value=await self._contribution.magnitude(offload))
            for index in self._order:
                seat, share = self.plan.seats[index], self._shares[phase][index]
                if not share or not self._seat.listens:
                    continue
                if reducer is not None and seat.contact.id == self._mesh.me:
                    near, far = LocalLink.pair(self._mesh.me)
                    group.create_task(reducer.serve(far))
                    group.create_task(self._trade(phase, share, near, SendWindow(near)))
                else:
                    group.create_task(self._trade_with(seat, phase, share))

    def _begin_reducing(self, phase: int, group: asyncio.TaskGroup, offload: Offload) -> Reducer | None:
        if not (share := self._shares[phase][self.plan.seats.index(self._seat)]):
            return None
        reducer = self._reducers[phase] = Reducer(
            self.plan, self._layout, phase, share, self._mesh, self._findings, pacer=self._pacer
        )
        for error in self._dropped:
            reducer.cut(error)
        self._mesh.offer(Part(plan=self.plan.id, phase=phase), reducer)
        group.create_task(reducer.run(offload, self._contribution.note_loss if self._contribution else None))
        return reducer

    def drop(self, peer: str) -> None:
        self._dropped.append(error := PeerError(peer, "it has left the round"))
        for reducer in self._reducers.values():
            reducer.cut(error)

    async def _trade_with(self, reducer: Seat, phase: int, share: range) -> None:
        link, window = await self._mesh.outlet(reducer, Part(plan=self.plan.id, phase=phase))
        self._pacer.opened(link)
        await self._trade(phase, share, link, window)
        link.idle = True

    async def _trade(self, phase: int, share: range, link: Link, window: SendWindow) -> None:
        """Keep the window full of our chunks, and take in one result for each."""
        plan, contribution = self.plan, self._contribution
        ours, results = (self._layout.chunks_in(codec)[phase] for codec in (self._seat.codec, plan.codec))
        unsent = deque(share)
        window.open(opening_bytes(self._bytes_a_chunk * len(share), plan))
        if self._magnitude is not None:
            link.send(self._magnitude)
        for index in share:
            while contribution is not None and unsent and (window.has_room or plan.upload_first):
                payload = as_bytes(contribution.encode(ours[unsent.popleft()]))
                window.sent(len(payload))
                self._pacer.send(link, payload)
                # Encoding a whole window at once would hold back the other reducers' first chunks.
                await asyncio.sleep(0)
            # A reducer waits for its slowest contributor, and must be the one to give up first.
            result = await receive_chunk(link, results[index], 3 * (PATIENCE + plan.seconds))
            self._pacer.received(link)
            if contribution is not None:
                window.answered()
            self.result[phase][index], self._digests[phase][index] = result, digest_of([result])
