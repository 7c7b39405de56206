"""Manifests and commits from a carrier, which are believed for a trusted peer's signature.

A signature shows who made one, and not that it still holds. So each is also checked against the head that the
coordinator has named.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from collabopt.admission.keys import is_signed
from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import Carry, Fetch, LogEnd, Logged, Manifest, Sync
from collabopt.protocol.records import Head, best_history, digest_of
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.rpc.link import PeerError
from collabopt.swarm.sync.pull import Carriers
from collabopt.swarm.timeouts import SILENCE

log = logging.getLogger(__name__)


async def signed_manifest(carriers: Carriers, target: Sync, donor: Contact) -> Manifest | None:
    """Of the donor's newest snapshot that the first carrier holds, if it gives one."""
    carrier = carriers.usable()[0]
    async with _briefly(carrier):
        with closing(await carriers.open(carrier)) as link:
            link.send(Carry(donor=donor.id, head=None))
            manifest = await link.receive(Manifest)
            _check(target, carrier, signatures.pinned(manifest), manifest.signature)
            if _leads_to(manifest.head, target):
                return manifest
    return None


async def signed_commits(carriers: Carriers, target: Sync, head: Head) -> list[Logged]:
    """Those after `head`, with their chunks' digests, as far as the first carrier gives them."""
    carrier, commits = carriers.usable()[0], []
    async with _briefly(carrier):
        with closing(await carriers.open(carrier)) as link:
            link.send(Fetch(after=head, bare=True))
            while isinstance(each := await link.receive(Logged, LogEnd), Logged):
                statement = signatures.committed(each.plan, each.digest, each.figures)
                _check(target, carrier, statement, each.signature)
                if each.plan.parent != head or digest_of(each.chunks) != each.digest:
                    raise PeerError(carrier.id, "sent another commit, or other digests", bad_input=True)
                if not _leads_to(head := each.plan.head_after(each.digest), target):
                    break
                commits.append(each)
    return commits


@asynccontextmanager
async def _briefly(carrier: Contact) -> AsyncIterator[None]:
    """The donor is asked next, so a carrier that fails is not worth a long wait."""
    try:
        async with asyncio.timeout(SILENCE):
            yield
    except (PeerError, TimeoutError) as error:
        log.debug("Going on without the digests of carrier %s: %r", carrier.id, error)


def _check(target: Sync, carrier: Contact, statement: bytes, signature: bytes | None) -> None:
    if signature is None or not any(is_signed(key, statement, signature) for key in target.keys):
        raise PeerError(carrier.id, "sent what neither the coordinator nor a donor has signed")


def _leads_to(head: Head, target: Sync) -> bool:
    """As far as two heads can show. The donor's log settles it."""
    if (goal := target.head) is None or head.generation != goal.generation:
        return False
    return head == goal or (head.epoch < goal.epoch and best_history([head, goal]) == goal)
