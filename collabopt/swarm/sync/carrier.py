"""A volunteer that passes on the run's state and results, so that a trusted peer sends each only once.

It is not believed: each chunk's digest comes from a trusted peer, or under its signature.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import chain, islice, takewhile

from collabopt._util.rate_limit import RateLimit
from collabopt._util.tasks import Signal, Tasks
from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import Carry, Fetch, LogEnd, Manifest, Pin, Want
from collabopt.protocol.records import Head
from collabopt.swarm.environment import Offload, now
from collabopt.swarm.history import History
from collabopt.swarm.replica import SNAPSHOT_CHUNK
from collabopt.swarm.rpc.link import Link, Payload, PeerError, drain
from collabopt.swarm.sync.donor import MAX_SNAPSHOTS, Repeats
from collabopt.swarm.sync.pull import DONOR_PATIENCE, WANTS_IN_FLIGHT, Opener
from collabopt.swarm.timeouts import PATIENCE, TICK

MAX_KEPT_BYTES = 512 << 20
"""Of one snapshot. Beyond that the oldest chunks go, and are fetched again if they are wanted."""
MAX_GUESTS, STREAMS_A_GUEST = 64, 3
MAX_UNANSWERED_PINS = 4
LINGER_SECONDS = 1.5 * PATIENCE
"""It holds a donor's snapshot so long after the last chunk that was wanted, for the next newcomer."""


class _Copy:
    """The chunks of a donor's snapshot that somebody has wanted, fetched on one stream."""

    def __init__(self, donor: Contact) -> None:
        self.donor = donor
        self.manifest: Manifest | None = None
        """Once the donor has agreed to it."""
        self.closed = False
        self._chunks: dict[int, Payload] = {}
        self._wanted: dict[int, None] = {}
        self._wanted_at = now()
        self._changed = Signal()

    async def keep(self, open_link: Opener, head: Head) -> None:
        try:
            with suppress(PeerError), closing(await open_link(self.donor)) as link:
                link.send(Pin(head=head))
                manifest = await link.receive(Manifest, patience=DONOR_PATIENCE)
                if manifest.head == head:
                    self.manifest = manifest
                    self._changed.notify()
                    await self._fetch(link)
        finally:
            self.close()

    async def _fetch(self, link: Link) -> None:
        flight: deque[int] = deque()
        while not self.closed and (self._wanted or now() < self._wanted_at + LINGER_SECONDS):
            if not self._wanted:
                await self._changed.wait(self._wanted_at + LINGER_SECONDS - now() + TICK)
                continue
            for index in [index for index in self._wanted if index not in flight][
                : WANTS_IN_FLIGHT - len(flight)
            ]:
                flight.append(index)
                link.send(Want(index=index))
            chunk = await link.receive_data(SNAPSHOT_CHUNK, DONOR_PATIENCE)
            self._chunks[index := flight.popleft()] = chunk
            del self._wanted[index]
            if len(self._chunks) * SNAPSHOT_CHUNK > MAX_KEPT_BYTES:
                del self._chunks[next(iter(self._chunks))]
            self._changed.notify()

    def want(self, index: int) -> None:
        self._wanted_at = now()
        if index not in self._chunks:
            self._wanted[index] = None
            self._changed.notify()

    async def opened(self) -> int:
        """How many chunks the snapshot has."""
        await self._changed.until(lambda: self.closed or self.manifest is not None)
        return len(self.manifest.digests) if self.manifest else 0

    async def chunk(self, index: int) -> Payload | None:
        self.want(index)
        await self._changed.until(lambda: self.closed or index not in self._wanted)
        return self._chunks.get(index)

    def close(self) -> None:
        self.closed, self._chunks = True, {}
        self._changed.notify()


class Carrier:
    """Answers `Carry` and `Fetch`, for a few peers at a time. None gets the same over and over."""

    def __init__(
        self,
        tasks: Tasks,
        offload: Offload,
        open_link: Opener,
        donor_named: Callable[[str], Contact | None],
        history: Callable[[], History | None],
        is_behind: Callable[[], bool],
    ) -> None:
        self._tasks = tasks
        self._offload = offload
        self._open = open_link
        self._donor_named = donor_named
        self._history = history
        self._is_behind = is_behind
        self._copies: dict[Head, _Copy] = {}
        self._repeats, self._signed_repeats = Repeats(), Repeats()
        self._pins_by_guest = RateLimit(2, PATIENCE)
        """Or a guest could send us to the donor with one false head after another."""
        self._guests: Counter[str] = Counter()

    async def serve(self, link: Link, request: Carry | Fetch) -> None:
        full = self._guests.total() >= MAX_GUESTS or self._guests[link.remote] >= STREAMS_A_GUEST
        if full or (history := self._history()) is None:
            return
        self._guests[link.remote] += 1
        try:
            signed = request.head is None if isinstance(request, Carry) else request.bare
            await (self._signed_repeats if signed else self._repeats).check(link, request, history.head.epoch)
            match request:
                case Carry(head=Head() as head):
                    await self._send_state(link, request.donor, head)
                case Carry():
                    await self._send_manifest(link, request.donor, history)
                case Fetch(bare=True):
                    await self._send_commits(link, request.after, history)
                case Fetch():
                    await self._send_results(link, request)
        finally:
            self._guests -= Counter([link.remote])

    async def _send_manifest(self, link: Link, donor: str, history: History) -> None:
        """Only if our log reaches back to it, or the guest would load it in vain."""
        held = (copy.manifest for copy in self._copies.values() if copy.donor.id == donor and not copy.closed)
        newest = max(filter(None, held), key=lambda manifest: manifest.head.epoch, default=None)
        if newest is not None and history.after(newest.head) is not None:
            link.send(newest)
            await drain(link)

    async def _send_commits(self, link: Link, after: Head, history: History) -> None:
        for entry in takewhile(lambda entry: entry.signature, history.after(after) or ()):
            link.send(entry.logged(entry.plan.outline, await self._offload(entry.chunk_digests)))
            await drain(link)
        link.send(LogEnd(outcome="complete"))
        await drain(link)

    def _copy_for(self, guest: str, named: str, head: Head) -> _Copy | None:
        self._copies = {at: copy for at, copy in self._copies.items() if not copy.closed}
        if head not in self._copies:
            donor, unanswered = self._donor_named(named), sum(not c.manifest for c in self._copies.values())
            if not (donor and unanswered < MAX_UNANSWERED_PINS and self._pins_by_guest.allows(guest, now())):
                return None
            copy = self._copies[head] = _Copy(donor)
            self._tasks.spawn(copy.keep(self._open, head))
        return self._copies[head]

    async def _send_state(self, link: Link, donor: str, head: Head) -> None:
        if (copy := self._copy_for(link.remote, donor, head)) is None or not (count := await copy.opened()):
            return
        # Only now, or a false head would end the copies that others use.
        for old in [each for each in self._copies.values() if each.manifest][:-MAX_SNAPSHOTS]:
            old.close()
        wants = asyncio.Queue[int](WANTS_IN_FLIGHT)

        async def read_ahead() -> None:
            """So that the donor sends the next chunks while we send this one."""
            for _ in range(count):
                if (index := (await link.receive(Want, limit=256, patience=DONOR_PATIENCE)).index) >= count:
                    raise PeerError(link.remote, "asked for a chunk that was not offered", bad_input=True)
                copy.want(index)
                await wants.put(index)

        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(read_ahead())
                for _ in range(count):
                    if (chunk := await copy.chunk(await wants.get())) is None:
                        raise PeerError(link.remote, "wants a chunk of a snapshot that has gone")
                    link.send(chunk)
                    await drain(link)
        except* PeerError:
            pass

    async def _send_results(self, link: Link, request: Fetch) -> None:
        """Chunks of the commit that was last asked for. Each is sent once, and the commits in order."""
        sent: set[int] = set()
        while True:
            match await link.receive(Want, Fetch, limit=256, patience=DONOR_PATIENCE):
                case Fetch() as later if later.after.epoch > request.after.epoch:
                    request, sent = later, set()
                case Want(index=index) if index not in sent:
                    if (chunk := await self._result_chunk(request.after, index)) is None:
                        return
                    sent.add(index)
                    link.send(chunk)
                    await drain(link)
                case _:
                    raise PeerError(link.remote, "asked for the same again", bad_input=True)

    async def _result_chunk(self, parent: Head, index: int) -> Payload | None:
        """It may still be on its way to us. If we must fetch it too, we could be waiting for each other."""
        deadline = now() + DONOR_PATIENCE
        while (history := self._history()) and history.head == parent:
            if self._is_behind() or now() > deadline:
                return None
            await asyncio.sleep(TICK / 2)
        entries = history.after(parent) if history else None
        return next(islice(chain(*entries[0].result), index, None), None) if entries else None
