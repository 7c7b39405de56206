"""Fetching from donors and carriers: a logged commit, or a state in chunks that survive a donor's death."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import islice, takewhile
from math import ceil, prod
from operator import eq
from random import Random

import numpy

from collabopt._util.tasks import first_leaf
from collabopt.errors import StateError
from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import Carry, Fetch, Logged, Manifest, Pin, Sync
from collabopt.protocol.records import MAX_MEMBERS, Head, digest_of
from collabopt.protocol.spec import Layout, RunSpec
from collabopt.swarm.allreduce.chunks import receive_chunk, size_of
from collabopt.swarm.environment import Offload, now
from collabopt.swarm.history import Cost, Entry, result_digest
from collabopt.swarm.replica import SNAPSHOT_CHUNK, Bytes, Replica, Snapshot
from collabopt.swarm.rpc.link import Link, Payload, PeerError
from collabopt.swarm.sync.carrier import LINGER_SECONDS
from collabopt.swarm.sync.donor import OLD_STALE_STATES
from collabopt.swarm.sync.pull import DONOR_PATIENCE, Carriers, Keep, Missing, Opener, pull
from collabopt.swarm.sync.signed import signed_manifest
from collabopt.swarm.timeouts import PATIENCE, SILENCE

log = logging.getLogger(__name__)

ONE_DONOR_VALUES = 1 << 20
"""A model smaller than this is not worth a snapshot on several donors."""
LATE_DONOR_SECONDS = 1.0
CARRIER_TRIES = 3
"""For one result. Each leaves out the carriers that have failed."""

Offer = tuple[Link, Manifest, int]
"""A donor's snapshot, with its size."""


class UnusableStateError(PeerError):
    """A donor's state does not fit this replica. Either of the two may be at fault."""


class StateDownload:
    """Chunks are kept by digest, so another try, even at another commit, fetches only what it lacks."""

    def __init__(self, replica: Replica, open_link: Opener, offload: Offload, carriers: Carriers) -> None:
        self._replica, self._open, self._offload = replica, open_link, offload
        self._carriers = carriers
        self._have: dict[bytes, Payload | Callable[[], bytes]] = {}
        self._own: Snapshot | None = None

    @property
    def is_empty(self) -> bool:
        return not self._have

    async def seed(self) -> None:
        """Our own state may hold much of the donors', such as frozen weights."""
        try:
            own = await self._offload(self._replica.snapshot)
        except StateError:
            return
        manifest = await self._offload(lambda: own.manifest)
        for index, digest in enumerate(manifest.digests):
            self._have[digest] = partial(own.chunk, index)
        self._own = own

    async def run(self, donors: Sequence[Contact], target: Sync | None = None) -> Snapshot:
        """The state of one of the donors, or a `PeerError`. With a `target`, a carrier is asked first."""
        if target is not None:
            try:
                if snapshot := await self._run_signed(donors[0], target):
                    return snapshot
            except* PeerError as errors:
                log.info("The snapshot that a carrier named cannot be had: %s", first_leaf(errors))
                self._carriers.pardon()  # or the one that named it could send every newcomer to the donor
        large = sum(prod(tensor.shape) for tensor in self._replica.spec.tensors) >= ONE_DONOR_VALUES
        with ExitStack() as links:
            carriers = self._carriers.usable()
            offers = await self._pin_all(donors if large and not carriers else donors[:1], links)
            # The state that most donors can serve, and then the latest.
            manifest, size = max(
                ((manifest, size) for _, manifest, size in offers),
                key=lambda offer: (sum(m.head == offer[0].head for _, m, _ in offers), offer[0].head.epoch),
            )
            missing = await self._pull_from_carriers(carriers, donors[0], manifest, size)
            await self._pull_from_donors(offers, missing, size)
        return await self._assemble(manifest, size, donors[0].id)

    async def _run_signed(self, donor: Contact, target: Sync) -> Snapshot | None:
        """By a carrier's manifest, so that the donor need not hear from us. None if it has no recent one."""
        carriers, spec = self._carriers.usable(), self._replica.spec
        if target.head is None or (manifest := await signed_manifest(self._carriers, target, donor)) is None:
            return None
        size = await self._measure(donor, manifest)
        commit = size_of(spec.layout_after(manifest.head.epoch), "none", MAX_MEMBERS)
        if (target.head.epoch - manifest.head.epoch) * commit > OLD_STALE_STATES * size:
            return None  # the donor may want to take a new one
        failed = asyncio.Event()

        async def pin() -> list[Offer]:
            """Once a carrier has failed, or before those that are done let the snapshot go."""
            with suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS / 2):
                    await failed.wait()
            return await self._pin_all([donor], links, manifest.head)

        with ExitStack() as links:
            async with asyncio.TaskGroup() as group:
                pinning = group.create_task(pin())
                if missing := await self._pull_from_carriers(carriers, donor, manifest, size, failed):
                    failed.set()
                else:
                    pinning.cancel()
            await self._pull_from_donors(pinning.result() if missing else (), missing, size)
        return await self._assemble(manifest, size, donor.id)

    async def _pull_from_donors(self, offers: Sequence[Offer], missing: Missing, size: int) -> None:
        working, keep = [(link, offered) for link, offered, _ in offers], partial(self._keep, size)
        while missing:
            before = len(missing), len(working)
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(_pull_state(*offer, missing, keep)) for offer in working]
            working = [offer for offer, task in zip(working, tasks, strict=True) if task.result()]
            if (len(missing), len(working)) == before:
                raise PeerError(offers[0][0].remote, "the donors of this snapshot have gone")

    async def _pull_from_carriers(
        self,
        carriers: Sequence[Contact],
        donor: Contact,
        manifest: Manifest,
        size: int,
        failed: asyncio.Event | None = None,
    ) -> Missing:
        """Gives what is still missing. `failed` is set when a carrier fails while others go on.

        Every newcomer asks the same carrier for the same chunk, so that the donor sends it once. The first
        carrier has the last chunk, and so holds the manifest for the next newcomer.
        """
        self._have = {digest: self._have[digest] for digest in manifest.digests if digest in self._have}
        missing = dict.fromkeys(digest for digest in manifest.digests if digest not in self._have)
        if not (carriers and missing):
            return missing
        shares: dict[Contact, Missing] = {}
        for digest in missing:
            choice = carriers[:1] if digest == manifest.digests[-1] else carriers
            carrier = max(choice, key=lambda each: digest_of([digest, each.id.encode()]))
            shares.setdefault(carrier, {})[digest] = None

        async def take(carrier: Contact, share: Missing, keep: Keep) -> bool:
            with closing(await self._carriers.open(carrier)) as link:
                link.send(Carry(donor=donor.id, head=manifest.head))
                return await _pull_state(link, manifest, share, keep)

        await self._carriers.gather(shares, take, partial(self._keep, size), failed=failed)
        return dict.fromkeys(digest for digest in missing if digest not in self._have)

    async def _pin_all(
        self, donors: Sequence[Contact], links: ExitStack, head: Head | None = None
    ) -> list[Offer]:
        offers: list[Offer] = []
        errors: list[PeerError] = []

        async def pin(donor: Contact) -> None:
            try:
                link = links.enter_context(closing(await self._open(donor)))
                link.send(Pin(head=head))
                manifest = await link.receive(Manifest, patience=DONOR_PATIENCE)
                size = await self._measure(donor, manifest)
                offers.append((link, manifest, size))
            except PeerError as error:
                errors.append(error)
            else:
                if len(offers) == 1:
                    limit.reschedule(asyncio.get_running_loop().time() + LATE_DONOR_SECONDS)

        try:
            async with asyncio.timeout(None) as limit, asyncio.TaskGroup() as group:
                for donor in donors:
                    group.create_task(pin(donor))
        except TimeoutError:
            log.debug("Downloading from %d of %d donors", len(offers), len(donors))
        if not offers:
            raise errors[0]
        return offers

    async def _measure(self, donor: Contact, manifest: Manifest) -> int:
        try:
            size = await self._offload(lambda: self._replica.measure(manifest.header))
        except StateError as error:
            raise UnusableStateError(
                donor.id, f"offered a state that we cannot use: {error}", bad_input=True
            ) from None
        if len(manifest.digests) != -(-size // SNAPSHOT_CHUNK):
            raise PeerError(donor.id, "offered a manifest of the wrong length", bad_input=True)
        return size

    def _keep(self, size: int, digest: bytes, chunk: Payload) -> None:
        self._have[digest] = chunk
        done = min(len(self._have) * SNAPSHOT_CHUNK, size)
        self._replica.waiting_for(f"the run's state ({done / 1e6:.0f} of {size / 1e6:.0f} MB)")

    async def _assemble(self, manifest: Manifest, size: int, donor: str) -> Snapshot:
        """Each chunk is freed once copied, and untouched pages cost nothing, so the state is held once."""
        whole = numpy.empty(size, dtype=numpy.uint8).data
        have, self._have = self._have, {}
        kept = self._take_own_parts(manifest, size)
        start = sum(map(len, kept))
        for index, digest in islice(enumerate(manifest.digests), start // SNAPSHOT_CHUNK, None):
            source, place = have[digest], whole[index * SNAPSHOT_CHUNK : (index + 1) * SNAPSHOT_CHUNK]
            chunk = source() if callable(source) else source
            if len(chunk) != len(place):
                raise PeerError(donor, "sent a chunk of the wrong length", bad_input=True)
            place[:] = chunk
            have[digest] = place
            await asyncio.sleep(0)
        return Snapshot(manifest.head, manifest.header, [*kept, whole[start:]])

    def _take_own_parts(self, manifest: Manifest, size: int) -> Sequence[Bytes]:
        """Where both states begin alike, as they do with frozen weights, ours need no copy."""
        own, self._own = self._own, None
        if own is None:
            return ()
        alike = sum(takewhile(bool, map(eq, own.manifest.digests, manifest.digests)))
        return own.first_parts(min(alike * SNAPSHOT_CHUNK, size))


async def _pull_state(link: Link, offered: Manifest, missing: Missing, keep: Keep) -> bool:
    def receive(_: int) -> Awaitable[Payload]:
        return link.receive_data(SNAPSHOT_CHUNK, DONOR_PATIENCE)

    return await pull(link, offered.digests, missing, receive, keep)


def _layout_of(logged: Logged, spec: RunSpec, donor: str) -> Layout:
    if len(logged.plan.hyperparameters) not in (0, spec.hyperparameters):
        raise PeerError(donor, "sent a plan for another optimizer", bad_input=True)
    return spec.layout_after(logged.plan.parent.epoch)


async def receive_entry(link: Link, logged: Logged, spec: RunSpec, offload: Offload) -> Entry:
    """One commit of a donor's log, whose result follows on the same link."""
    started, before = now(), link.bytes_received
    phases = _layout_of(logged, spec, link.remote).chunks_in(logged.plan.codec)
    result = [[await receive_chunk(link, chunk, PATIENCE) for chunk in chunks] for chunks in phases]
    if await offload(lambda: result_digest(result)) != logged.digest:
        raise PeerError(link.remote, "sent a result that fails its digest", bad_input=True)
    cost = Cost(now() - started, 0, link.bytes_received - before)
    return Entry.of(logged, result, cost)


class ResultDownload:
    """The results of a donor's log, each from several carriers: one flow is slower than the rounds."""

    def __init__(self, spec: RunSpec, donor: Contact, carriers: Carriers, random: Random) -> None:
        self._spec = spec
        self._donor = donor
        self._carriers = carriers
        self._salt = random.randbytes(8)
        self._links: dict[Contact, tuple[Link, Head]] = {}
        """Each with the parent of the commit that it is giving."""

    async def run(self, logged: Logged) -> Entry | None:
        """None if the carriers do not give it."""
        plan, started = logged.plan, now()
        layout = _layout_of(logged, self._spec, self._donor.id)
        chunks = [chunk for phase in layout.chunks_in(plan.codec) for chunk in phase]
        if len(logged.chunks) != len(chunks) or digest_of(logged.chunks) != logged.digest:
            raise PeerError(self._donor.id, "sent digests that are not the commit's", bad_input=True)

        async def take(carrier: Contact, share: Missing, keep: Keep) -> bool:
            link = await self._ask(carrier, plan.parent)
            return await pull(
                link,
                logged.chunks,
                share,
                lambda index: receive_chunk(link, chunks[index], DONOR_PATIENCE),
                keep,
            )

        have: dict[bytes, Payload] = {}
        for _ in range(CARRIER_TRIES):
            missing = [digest for digest in dict.fromkeys(logged.chunks) if digest not in have]
            usable = sorted(
                self._carriers.usable(), key=lambda each: digest_of([self._salt, each.id.encode()])
            )
            count = min(len(usable), len(missing), ceil(size_of(layout, plan.codec) / SNAPSHOT_CHUNK))
            shares = {usable[place]: dict.fromkeys(missing[place::count]) for place in range(count)}
            # One that takes much longer than the round did would never bring us level.
            failed = await self._carriers.gather(shares, take, have.__setitem__, 2 * plan.seconds + SILENCE)
            for carrier in filter(self._links.__contains__, failed):
                self._links.pop(carrier)[0].reset()
            if have.keys() >= set(logged.chunks):
                payloads = (have[digest] for digest in logged.chunks)
                result = [list(islice(payloads, len(phase))) for phase in layout.chunks]
                cost = Cost(now() - started, 0, sum(map(len, have.values())))
                return Entry.of(logged, result, cost)
        return None

    async def _ask(self, carrier: Contact, parent: Head) -> Link:
        link, asked = self._links.get(carrier) or (await self._carriers.open(carrier), None)
        self._links[carrier] = link, parent
        if asked != parent:
            link.send(Fetch(after=parent))
        return link

    def close(self) -> None:
        for link, _ in self._links.values():
            link.close()
