"""The data links between members and reducers.

They outlive a round, so the next one pays for no handshake and no slow start. A failed attempt resets
those that it was using, so no byte of it can be mistaken for part of another, or delay another.
"""

from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple, Protocol

from collabopt._util.tasks import Signal
from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import STANDBY, Part
from collabopt.protocol.records import Plan, Seat
from collabopt.swarm.environment import now
from collabopt.swarm.rpc.connections import Connections
from collabopt.swarm.rpc.link import Link, PeerError
from collabopt.swarm.timeouts import PATIENCE

OPENING_BYTES, OPENING_SECONDS = 512 << 10, 1.0
MAX_INLETS = 2
"""From one member, for one route. Its link may be the older of two, if an abandoned one's bytes were slow."""
MAX_WINDOW_BYTES = 16 << 20
MIN_WINDOW_CHUNKS = 3
WINDOW_SECONDS = 0.05
MOST_ROUND_TRIPS, DELAY_PER_ROUND_TRIP = 10, 0.01


def opening_bytes(part_bytes: float, plan: Plan) -> float:
    """The burst that begins a part. A crowd's must not flood a slow reducer.

    Where every contributor reduces, none gets more than it sends, and a short burst would only leave its
    later chunks queued behind its results.
    """
    if not plan.seconds or all(seat.share for seat in plan.seats if seat.samples):
        return OPENING_BYTES
    return min(OPENING_BYTES, part_bytes * OPENING_SECONDS / plan.seconds)


def flush_seconds(contribution_bytes: float, plan: Plan) -> float:
    """How long the bytes that are under way may take to clear, should the attempt end now."""
    return 2 * plan.seconds * min(OPENING_BYTES / max(contribution_bytes, 1), 1.0)


class SendWindow:
    """Bounds the bytes sent to a reducer and not yet answered.

    Too many, and a router's queue overflows and results wait behind contributions. Too few, and a long
    link runs dry whenever TCP mends a loss on any of the round's connections. So after the opening burst
    the window is a time at the rate seen on the link: a short queue, plus round trips, of which
    a longer link gets more, since TCP recovers more slowly there.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._rate = 0.0
        self._flight: deque[int] = deque()
        self._in_flight = self._answered = 0
        self._opened = self._opening = 0.0
        self._chunks = MIN_WINDOW_CHUNKS

    def open(self, opening: float, chunks: int = MIN_WINDOW_CHUNKS) -> None:
        self._chunks = chunks
        self._opened = now()
        self._opening = opening
        self._answered = 0

    @property
    def size(self) -> float:
        delay = self._link.round_trip
        round_trips = min(max(delay / DELAY_PER_ROUND_TRIP, 1), MOST_ROUND_TRIPS)
        steady = self._rate * (WINDOW_SECONDS + round_trips * delay)
        return min(max(self._opening - self._answered, steady), MAX_WINDOW_BYTES)

    @property
    def has_room(self) -> bool:
        return len(self._flight) < self._chunks or self._in_flight < self.size

    def sent(self, size: int) -> None:
        self._flight.append(size)
        self._in_flight += size

    def answered(self) -> None:
        size = self._flight.popleft()
        self._in_flight -= size
        self._answered += size
        # The first answers say little, so an earlier round's rate fades instead of being replaced.
        self._rate = max(self._answered / max(now() - self._opened, 1e-3), 0.9 * self._rate)


class PartServer(Protocol):
    async def serve(self, link: Link) -> None: ...

    def close(self) -> None: ...


class _Route(NamedTuple):
    """Parts with one route take turns on one link."""

    peer: str
    lane: int | None
    of_group: bool


class Mesh:
    """Outlets are our links to reducers, and inlets are others' links to us."""

    def __init__(self, connections: Connections) -> None:
        self.me = connections.me
        self._connections = connections
        self._outlets: dict[_Route, tuple[Link, SendWindow]] = {}
        self._inlets: dict[_Route, list[Link]] = {}
        self._routes: dict[Link, _Route] = {}
        self._used_at: dict[Link, int] = {}
        self._on_standby: set[Link] = set()
        """Outlets that have had no part. A heartbeat may wait in one, and would pass for an echo."""
        self._epoch = 0
        self._offered: dict[Part, PartServer] = {}
        self._ended: deque[bytes] = deque(maxlen=32)
        """The last plans that we reduced for, so that a part which comes too late is refused at once."""
        self._changed = Signal()
        self._closed_traffic = 0, 0

    def begin(self, epoch: int) -> None:
        """A round's lanes go to other volunteers as they come and go, so their idle links are ended.

        Whoever opened one is the first to give it up, and so never begins a part on a closed link.
        """
        self._epoch = epoch
        for link, route in list(self._routes.items()):
            unused = abs(epoch - self._used_at[link])
            if (
                route.lane is not None
                and link.idle
                and unused > (3 if link in self._inlets.get(route, ()) else 1)
            ):
                self.abandon(link, 0.0)

    async def outlet(self, reducer: Seat, part: Part, patience: float = 0.0) -> tuple[Link, SendWindow]:
        """A link on which that part has begun. Set it `idle` when the part is over."""
        route = _Route(reducer.contact.id, part.lane, part.of_group)
        # A cancelled attempt takes a few turns of the loop to end, and may begin a part after `reset`.
        if route in self._outlets and not (abandoned := self._outlets[route][0]).idle:
            self.abandon(abandoned, 0.0)
        if route not in self._outlets:
            began = now()
            link = await self._connections.open(
                reducer.contact, anyone=reducer.reduces is not None, patience=patience
            )
            if self._connections.env.gate is None:
                # With no handshake, the greeting may have come with the opening, and seem to take no time.
                link.round_trip = now() - began
            self._outlets[route], self._routes[link] = (link, SendWindow(link)), route
        link, window = self._outlets[route]
        link.send(part)
        if link.idle and link not in self._on_standby:
            link.expect_echo()
        self._on_standby.discard(link)
        link.idle, self._used_at[link] = False, self._epoch
        return link, window

    async def connect(self, reducer: Contact) -> None:
        """Open an outlet ahead of the plan, if there is none. Cancel this before a part begins."""
        if (route := _Route(reducer.id, None, False)) not in self._outlets:
            with suppress(PeerError):  # the part will try again, and report it
                link = await self._connections.open(reducer)
                self._outlets[route], self._routes[link] = (link, SendWindow(link)), route
                link.send(STANDBY)
                self._on_standby.add(link)
                link.idle, self._used_at[link] = True, self._epoch

    def is_linked_to(self, peer: str) -> bool:
        return _Route(peer, None, False) in self._inlets

    def round_trip_to(self, peer: str) -> float:
        """Zero unless it has been timed on an empty link."""
        link, _ = self._outlets.get(_Route(peer, None, False), (None, None))
        return link.round_trip if link and link.echoed else 0.0

    def offer(self, part: Part, server: PartServer) -> None:
        """Serve that part until the next plan's is offered, since listeners may outlast the commit."""
        self._withdraw(but=part.plan)
        self._offered[part] = server
        self._changed.notify()

    def _withdraw(self, but: bytes | None) -> None:
        for part in [part for part in self._offered if part.plan != but]:
            self._offered.pop(part).close()
            self._ended.append(part.plan)

    async def serve(self, link: Link, part: Part) -> None:
        """Hand an incoming link to our reducers, for one part after another."""
        route = _Route(link.remote, part.lane, part.of_group)
        for abandoned in self._inlets.get(route, [])[: 1 - MAX_INLETS]:
            self.abandon(abandoned, 0.0)
        self._inlets.setdefault(route, []).append(link)
        self._routes[link], self._used_at[link] = route, self._epoch
        try:
            if part == STANDBY:
                link.idle = True
                part = await _next_part(link)
            while (server := await self._server_of(part)) is not None:
                if link in self._routes:
                    self._used_at[link] = self._epoch
                await server.serve(link)
                del server  # or an idle link would keep its round's memory
                part = await _next_part(link)
        finally:
            self.abandon(link, 0.0)

    async def _server_of(self, part: Part) -> PartServer | None:
        """The member may have heard of the plan before we did."""
        await self._changed.until(lambda: part in self._offered or part.plan in self._ended, PATIENCE)
        return self._offered.get(part)

    def traffic(self) -> tuple[int, int]:
        """Bytes sent and received so far."""
        links = self._links()
        sent, received = self._closed_traffic
        return sent + sum(k.bytes_sent for k in links), received + sum(k.bytes_received for k in links)

    def forget(self, peers: Collection[str]) -> None:
        links = [link for link in self._links() if link.remote in peers]
        for link in links:
            self.abandon(link, 0.0)
        for peer in dict.fromkeys(link.remote for link in links):
            self._connections.ping(peer)

    def reset(self, plan_id: bytes | None = None, flush_seconds: float = 0.0) -> None:
        """End our own links, and those that came for this plan. Others may carry the next plan already."""
        self._connections.excuse((link.remote for link in self._links()), flush_seconds)
        if plan_id is not None:
            self._withdraw(but=None)
            self._ended.append(plan_id)
            self._changed.notify()
        for link, _ in list(self._outlets.values()):
            self.abandon(link, 0.0)

    def _links(self) -> list[Link]:
        return list(self._routes)

    def abandon(self, link: Link, flush_seconds: float) -> None:
        """Reset a link. What its far end has already sent may hide that peer's heartbeats for so long."""
        if flush_seconds:
            self._connections.excuse([link.remote], flush_seconds)
        link.reset()
        if (route := self._routes.pop(link, None)) is None:
            return
        del self._used_at[link]
        self._on_standby.discard(link)
        if link in (inlets := self._inlets.get(route, [])):
            inlets.remove(link)
            if not inlets:
                del self._inlets[route]
        elif self._outlets.get(route, (None,))[0] is link:
            del self._outlets[route]
        sent, received = self._closed_traffic
        self._closed_traffic = sent + link.bytes_sent, received + link.bytes_received


async def _next_part(link: Link) -> Part:
    part = await link.receive(Part, limit=256)
    link.idle = False
    link.ping()  # queues are empty between parts, so this times the bare link
    return part
