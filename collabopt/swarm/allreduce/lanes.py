"""A result that comes in lanes: each from a volunteer, and from the trusted reducer if that one fails."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import inf

from collabopt.protocol.messages import Complaint, Part, Receipt, Reroute, Sealed
from collabopt.protocol.records import Plan, Seat, digest_of
from collabopt.protocol.spec import Layout
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.allreduce.chunks import receive_chunk, size_of
from collabopt.swarm.allreduce.mesh import Mesh, PartServer, SendWindow, flush_seconds
from collabopt.swarm.environment import now
from collabopt.swarm.history import Result
from collabopt.swarm.rpc.link import Link, LocalLink, Payload, PeerError
from collabopt.swarm.timeouts import PATIENCE

log = logging.getLogger(__name__)

Report = Callable[[Reroute | Complaint], None]
"""Tells the coordinator of a failed lane."""
SLOWEST_LANE = 1.6
"""Times the median lane, while its results keep coming. Volunteers with such links are taken as equal."""


class LaneExchange(ABC):
    """What rounds in groups have in common, whether their volunteers reduce or only carry."""

    _tasks: asyncio.TaskGroup

    def __init__(
        self, plan: Plan, layout: Layout, seat: Seat, mesh: Mesh, lanes: Sequence[range], report: Report
    ) -> None:
        self.plan = plan
        self.result: Result = [[bytearray()] * len(layout.chunks[0])]
        self.digest: bytes | None = None
        self._digests = [b""] * len(layout.chunks[0])
        self._layout = layout
        self._seat = seat
        self._mesh = mesh
        self._lanes = lanes
        self._report = report
        self._began = now()
        self._patience = 3 * (PATIENCE + plan.seconds)
        self._size = size_of(layout, seat.codec)
        self.flush_seconds = flush_seconds(self._size, plan)
        self._trusted = plan.reducers_of(0)[0]
        self._volunteers = {each.reduces[1]: each for each in plan.reducers_of(seat.group) if each.reduces}
        self._servers: dict[Part, PartServer] = {}
        """This member's own."""
        self._next = [share.start for share in lanes]
        self._heard_at = [-inf] * plan.lanes
        self._deadlines: dict[int, asyncio.Timeout] = {}
        self._lanes_ended: dict[int, float] = {}
        """In that order."""
        self._committed_at: float | None = None
        self._delivered_at = inf if plan.has_many_groups else -inf
        """Until then all groups may be waiting alike, and leaving would swamp the trusted reducer."""
        self._held_back: set[int] = set()
        """Lanes that had given no result by the commit, as after an audit of their first chunk."""
        self._false: dict[int, tuple[bytes, Sealed]] = {}
        """By lane, the chunk that a volunteer gave us in place of the result."""
        self._receipts: dict[int, tuple[int, bytes]] = {}
        """By chunk, the lane and its volunteer's signature."""

    @abstractmethod
    async def _trade_with_volunteer(self, lane: int, link: Link, window: SendWindow) -> None: ...

    @abstractmethod
    async def _trade_with_trusted(self, lane: int) -> None: ...

    # The coordinator's news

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

    def show_receipts(self, carried_out: Plan) -> None:
        """For any chunk of ours that a volunteer has taken and left out."""
        seat = carried_out.seat_of(self._mesh.me)
        for chunk, _ in seat.missed if seat else ():
            if chunk in self._receipts:
                lane, receipt = self._receipts[chunk]
                self._report(Complaint(attempt=self.plan.attempt, lane=lane, chunk=chunk, receipt=receipt))

    def _review(self) -> None:
        """A lane is given up if it is far behind the others. If most are slow, no volunteer is why."""
        plan, ended, due = self.plan, list(self._lanes_ended.values()), None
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
        self._tasks.create_task(_serve_ourselves(self._servers[part], far))
        return near, SendWindow(near)

    async def _trade_lane(self, lane: int) -> None:
        if lane in self._volunteers:
            await self._try_volunteer(lane, self._volunteers[lane])
        if self._next[lane] < self._lanes[lane].stop:
            await self._trade_with_trusted(lane)
        self._lanes_ended[lane] = now()
        self._review()

    async def _try_volunteer(self, lane: int, volunteer: Seat) -> None:
        link = None
        try:
            async with asyncio.timeout(None) as self._deadlines[lane]:
                self._review()
                link, window = await self._open(volunteer, lane)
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

    async def _receive(self, link: Link, lane: int) -> tuple[int, Sealed, Payload]:
        """That lane's next chunk, and its index."""
        index = self._next[lane]
        while isinstance(
            seal := await link.receive(Sealed, Receipt, limit=256, patience=self._patience), Receipt
        ):
            if seal.chunk not in self._lanes[lane] or seal.chunk in self._receipts:
                raise PeerError(link.remote, "sent a receipt out of turn", bad_input=True)
            self._receipts[seal.chunk] = lane, seal.signature
        assert isinstance(seal, Sealed)
        result = await receive_chunk(link, self._layout.chunks_in(self.plan.codec)[0][index], self._patience)
        statement = signatures.sealed(self.plan, index, digest := digest_of([result]))
        if not signatures.is_signed_by(self._trusted, statement, seal.signature):
            self._false[lane] = digest, seal
            raise PeerError(
                link.remote, "sent a result that the trusted reducer has not signed", bad_input=True
            )
        self.result[0][index], self._digests[index] = result, digest
        self._next[lane] += self._lanes[lane].step
        self._heard_at[lane] = now()
        if self._committed_at is not None:
            self._review()
        return index, seal, result


async def _serve_ourselves(server: PartServer, link: Link) -> None:
    try:
        await server.serve(link)
    except PeerError:
        link.close()
