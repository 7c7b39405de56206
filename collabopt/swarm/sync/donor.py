"""Serving our state and our log to a member that is behind."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from math import inf

from collabopt._util.rate_limit import RateLimit
from collabopt._util.tasks import Signal
from collabopt.errors import StateError
from collabopt.protocol.contact import Contact
from collabopt.protocol.framing import MAX_MESSAGE_BYTES
from collabopt.protocol.messages import Carry, Fetch, LogEnd, Manifest, Pin, Want
from collabopt.protocol.records import MAX_MEMBERS, Head, best_history
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.environment import now
from collabopt.swarm.history import History
from collabopt.swarm.replica import Replica, Snapshot
from collabopt.swarm.rpc.connections import MAX_STREAMS_PER_PEER, Connections
from collabopt.swarm.rpc.link import Link, PeerError, drain
from collabopt.swarm.sync.pull import DONOR_PATIENCE
from collabopt.swarm.timeouts import PATIENCE, SILENCE


class TransferThrottle:
    """Downloads use the pauses between rounds. Where rounds leave no room, the two share the link."""

    def __init__(self) -> None:
        self._rounds = 0
        self._began: float | None = None
        self._ended = now()
        self._last_duration = 0.0
        self._roomy = True
        self._changed = Signal()

    def round_began(self) -> None:
        self._rounds += 1
        self._began = now()
        self._roomy = self._began - self._ended >= self._last_duration

    def round_ended(self) -> None:
        if self._began is not None:
            self._last_duration, self._began, self._ended = now() - self._began, None, now()
            self._changed.notify()

    def for_download(self, at_most: float) -> Callable[[], Awaitable[None]]:
        """What a download that starts now awaits before each chunk. A round goes first, for `at_most`."""
        found_running = self._rounds

        async def give_way() -> None:
            current = self._rounds
            if self._began is not None and (self._roomy or current == found_running):
                # A round that is stuck may be waiting for this very newcomer to take a contributor's place.
                overdue = 2 * self._last_duration + SILENCE if self._last_duration else PATIENCE
                left = max(self._began + min(at_most, overdue) - now(), 0.0)
                await self._changed.until(lambda: self._began is None or self._rounds != current, left)

        return give_way


MAX_BRIDGES = MAX_STREAMS_PER_PEER // 2
"""To one donor, which counts them as ours: our own streams must still fit."""
MAX_SNAPSHOTS = 2
STALE_STATES, OLD_STALE_STATES, OLD_SECONDS = 6, 1.5, PATIENCE
"""A snapshot is renewed once the commits since are so many times its size, or fewer once it is old."""
REPEATS = 6, 120.0
"""How often an untrusted peer gets the same again: so many times at once, then once in so many seconds."""

GiveWay = Callable[[], Awaitable[None]]


class Repeats:
    """Keeps an untrusted peer from asking for the state, or for the same commits, over and over."""

    def __init__(self) -> None:
        self._limit = RateLimit(*REPEATS)
        self._offered: dict[str, int] = {}
        """By peer, the epoch up to which it has been given the log."""

    async def check(self, link: Link, request: Pin | Carry | Fetch, newest: int) -> None:
        if link.trusted:
            return
        if isinstance(request, Fetch):
            offered = self._offered.pop(link.remote, 0)
            self._offered[link.remote] = newest
            if len(self._offered) > MAX_MEMBERS:
                del self._offered[next(iter(self._offered))]
            if request.after.epoch >= offered:
                return
        if not self._limit.allows(link.remote, now()):
            await asyncio.sleep(SILENCE)
            raise PeerError(link.remote, "asks for the same too often")


@dataclass(eq=False)
class _Lease:
    """A snapshot lives exactly as long as the streams that use it."""

    snapshot: Snapshot
    manifest: Manifest
    links: set[Link] = field(default_factory=set)
    taken_at: float = field(default_factory=now)


class Donor:
    """Answers `Pin`, `Want` and `Fetch`."""

    def __init__(
        self,
        replica: Replica,
        connections: Connections,
        history: Callable[[], History | None],
        for_download: Callable[[float], GiveWay],
    ) -> None:
        self._replica = replica
        self._connections = connections
        self._history = history
        self._for_download = for_download
        self._pinning = asyncio.Lock()
        self._leases: list[_Lease] = []
        self._repeats, self._bare_repeats = Repeats(), Repeats()

    async def serve(self, link: Link, request: Pin | Want | Fetch) -> None:
        give_way, lease, wants_left = self._for_download(inf), None, 0
        carried = self._connections.env.duty != "none"
        patience = DONOR_PATIENCE if carried else 2 * PATIENCE
        try:
            while (history := self._history()) is not None:
                match request:
                    case Fetch(bare=bare):
                        await (self._bare_repeats if bare else self._repeats).check(
                            link, request, history.head.epoch
                        )
                        await self._send_log(link, history, request)
                    case Pin(head=head) if lease is None:
                        if head is not None and self._lease_at(head) is None:
                            return  # uncounted, or a guest's false heads would use up a carrier's turns
                        await self._repeats.check(link, request, history.head.epoch)
                        # A carrier's guests cannot tell a long wait for us from its dripping.
                        if head is not None and carried:
                            give_way = self._for_download(PATIENCE / 2)
                        await give_way()
                        if (lease := self._share(link, head) if head else await self._pin(link)) is None:
                            return
                        wants_left = len(lease.manifest.digests)
                        link.send(lease.manifest)
                    case Want(index=index) if lease and wants_left and index < len(lease.manifest.digests):
                        wants_left -= 1
                        await give_way()
                        if lease not in self._leases:
                            return
                        link.send(lease.snapshot.chunk(index))
                    case _:
                        raise PeerError(link.remote, "asked for a chunk that was not offered", bad_input=True)
                await drain(link)
                request = await link.receive(Want, limit=256, patience=patience)
        finally:
            if lease is not None:
                lease.links.discard(link)
                self._leases = [each for each in self._leases if each.links]
                lease = None  # an error's traceback keeps this frame

    def _lease_at(self, head: Head) -> _Lease | None:
        return next((lease for lease in self._leases if lease.snapshot.head == head), None)

    def _share(self, link: Link, head: Head) -> _Lease | None:
        if (lease := self._lease_at(head)) is not None:
            lease.links.add(link)
        return lease

    async def _pin(self, link: Link) -> _Lease:
        """One copy serves every newcomer, for as long as the log can bring them up to date from it."""
        async with self._pinning:
            history = self._history()
            if not self._leases or history is None or self._is_stale(self._leases[-1], history):
                # Whoever loses the oldest keeps its chunks, and was past the end of the log anyway.
                for old in self._leases[: 1 - MAX_SNAPSHOTS]:
                    for holder in old.links:
                        holder.reset()
                    old.snapshot = Snapshot(old.snapshot.head, b"", ())
                del self._leases[: 1 - MAX_SNAPSHOTS]
                try:
                    snapshot, manifest = await self._connections.env.offload(self._take_snapshot)
                except StateError as error:
                    raise PeerError(link.remote, f"asked for our state, but {error}") from None
                self._leases.append(_Lease(snapshot, manifest))
            self._leases[-1].links.add(link)
            return self._leases[-1]

    def _is_stale(self, lease: _Lease, history: History) -> bool:
        if (since := history.after(lease.snapshot.head)) is None:
            return True
        # Carriers may hold it for ever, and each newcomer would have more to replay than the last.
        states = OLD_STALE_STATES if now() > lease.taken_at + OLD_SECONDS else STALE_STATES
        too_long = sum(entry.size for entry in since) > states * sum(map(len, lease.snapshot.parts))
        return too_long and len(self._leases) < MAX_SNAPSHOTS and self._connections.env.duty != "none"

    def _take_snapshot(self) -> tuple[Snapshot, Manifest]:
        snapshot, env = self._replica.snapshot(), self._connections.env
        bare = snapshot.manifest
        if env.duty == "none":
            return snapshot, bare
        signature = signatures.Signer(env.secret).sign(signatures.pinned(bare))
        return snapshot, Manifest(
            head=bare.head, header=bare.header, digests=bare.digests, signature=signature
        )

    async def _send_log(self, link: Link, history: History, request: Fetch) -> None:
        # The coordinator names us as a donor of a commit while that may still be on its way to us.
        lagging = best_history([history.head, request.after]) == request.after
        entries = [] if lagging else history.after(request.after)
        if entries is None:
            link.send(LogEnd(outcome="forked" if history.excludes(request.after) else "trimmed"))
            return
        entries.reverse()
        while entries:
            entry = entries.pop()
            whole = link.trusted or self._connections.env.duty == "none"
            chunks = await self._connections.env.offload(entry.chunk_digests) if request.bare else ()
            link.send(entry.logged(entry.plan if whole else entry.plan.excerpt(link.remote), chunks))
            for phase in () if request.bare else entry.result:
                for payload in phase:
                    link.send(payload)
                    await drain(link)
        link.send(LogEnd(outcome="complete"))


class Bridges:
    """Carries downloads between members that can only dial out."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._open: Counter[str] = Counter()
        self._repeats = Repeats()

    async def carry(self, link: Link, donor: Contact, epoch: int) -> None:
        # The donor takes this stream for ours, so it must not become a join or a part in our name.
        request = await link.receive(Pin, Fetch, limit=256, patience=2 * SILENCE)
        assert isinstance(request, Pin | Fetch)
        await self._repeats.check(link, request, epoch)
        if self._open[donor.id] >= MAX_BRIDGES:
            return
        self._open[donor.id] += 1
        try:
            with closing(await self._connections.open(donor)) as onward:
                onward.send(request)
                async with asyncio.TaskGroup() as group:
                    group.create_task(_pass_on(link, onward, Want))
                    group.create_task(_pass_on(onward, link, object))
        finally:
            self._open -= Counter([donor.id])


async def _pass_on(source: Link, sink: Link, allowed: type) -> None:
    with suppress(PeerError):
        while isinstance(frame := await source.next_frame(max_data=MAX_MESSAGE_BYTES), allowed):
            sink.send(frame)
            await drain(sink)
    source.close()
    sink.close()
