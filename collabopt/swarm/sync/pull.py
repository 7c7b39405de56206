"""Asking for chunks whose digests are known: of one peer, or of several carriers at once."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from math import inf

from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import Want
from collabopt.protocol.records import digest_of
from collabopt.swarm.environment import now
from collabopt.swarm.rpc.link import Link, Payload, PeerError
from collabopt.swarm.timeouts import PATIENCE, SILENCE

log = logging.getLogger(__name__)

WANTS_IN_FLIGHT = 8
DONOR_PATIENCE = 10 * PATIENCE
"""A donor lets a round go first."""
SLOWEST_CARRIER, SHUNNED_SECONDS = 250e3, PATIENCE
"""In bytes a second."""

Opener = Callable[[Contact], Awaitable[Link]]
Missing = dict[bytes, None]
"""Digests, in order."""
Keep = Callable[[bytes, Payload], None]
"""Takes a chunk and its digest."""


async def pull(
    link: Link,
    offered: Sequence[bytes],
    missing: Missing,
    receive: Callable[[int], Awaitable[Payload]],
    keep: Keep,
) -> bool:
    """Take the missing chunks that this peer offers, as fast as it gives them. False if it failed."""
    held = deque(enumerate(offered))
    flight: deque[int] = deque()
    try:
        while True:
            while held and len(flight) < WANTS_IN_FLIGHT:
                index, digest = held.popleft()
                if digest in missing:
                    del missing[digest]
                    flight.append(index)
                    link.send(Want(index=index))
            if not flight:
                return True
            chunk = await receive(flight[0])
            if digest_of([chunk]) != offered[flight[0]]:
                raise PeerError(link.remote, "sent a chunk that fails its digest", bad_input=True)
            keep(offered[flight.popleft()], chunk)
    except PeerError as error:
        log.info("Going on without the chunks of %s", error)
        missing.update(dict.fromkeys(offered[index] for index in flight))
        return False


def carrier_seconds(size: float) -> float:
    """After which a carrier that drips is passed over for a donor."""
    return PATIENCE + size / SLOWEST_CARRIER


class Carriers:
    """The volunteers that the coordinator has named, less those that have lately failed us."""

    def __init__(self, open_link: Opener) -> None:
        self.open = open_link
        self.named: Sequence[Contact] = ()
        self.slowest: Contact | None = None
        """The last to finish its share."""
        self._shunned_until: dict[str, float] = {}

    def usable(self) -> list[Contact]:
        self._shunned_until = {peer: until for peer, until in self._shunned_until.items() if until > now()}
        return [carrier for carrier in self.named if carrier.id not in self._shunned_until]

    def shun(self, carriers: Iterable[Contact]) -> None:
        self._shunned_until |= {carrier.id: now() + SHUNNED_SECONDS for carrier in carriers}

    def pardon(self) -> None:
        self._shunned_until = {}

    async def gather(
        self,
        shares: Mapping[Contact, Missing],
        take: Callable[[Contact, Missing, Keep], Awaitable[bool]],
        keep: Keep,
        at_most: float = inf,
        failed: asyncio.Event | None = None,
    ) -> list[Contact]:
        """`take` each one's share. Returns those that failed or lagged far behind, who are shunned.

        `failed` is set when one fails while the others go on.
        """
        began, unfinished, received = now(), dict.fromkeys(shares), 0
        latest = began + at_most

        def move_limit() -> None:
            """Each chunk buys time, so carriers that drip are found out early in a large download."""
            if not limit.expired():
                limit.reschedule(min(latest, began + carrier_seconds(received)))

        def count(digest: bytes, chunk: Payload) -> None:
            nonlocal received
            received += len(chunk)
            keep(digest, chunk)
            move_limit()

        async def take_share(carrier: Contact) -> None:
            nonlocal latest
            with suppress(PeerError):
                if await take(carrier, shares[carrier], count):
                    del unfinished[carrier]
                    self.slowest = carrier
                    if 2 * len(unfinished) <= len(shares):
                        latest = min(latest, now() + 2 * (now() - began) + SILENCE)
                        move_limit()
            if failed and carrier in unfinished:
                failed.set()

        with suppress(TimeoutError):
            async with asyncio.timeout(None) as limit, asyncio.TaskGroup() as group:
                move_limit()
                for carrier in shares:
                    group.create_task(take_share(carrier))
        self.shun(unfinished)
        return list(unfinished)
