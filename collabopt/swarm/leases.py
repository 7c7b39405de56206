"""Leasing parts of a run's data: the coordinator's side, and a member's. See docs/internals/record.md."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing
from math import inf

from collabopt._util.backoff import backoff
from collabopt._util.rate_limit import RateLimit
from collabopt.protocol.leases import Lease, WantLease
from collabopt.swarm.coordinator.members import MemberTable
from collabopt.swarm.election import Election
from collabopt.swarm.environment import now
from collabopt.swarm.record import RunRecord
from collabopt.swarm.record.leases import LeaseDesk
from collabopt.swarm.rpc.connections import Connections
from collabopt.swarm.rpc.link import Link, PeerError, drain
from collabopt.swarm.timeouts import PATIENCE

log = logging.getLogger(__name__)

FIRST_GRACE, GRACE = 15.0, 3.0
"""How long a holder may be absent: when members are finding a new coordinator, and later."""
SWEEP_SECONDS = 0.25
BURST, SECONDS_APART = 32, 0.05
MAX_LEASE_BYTES = 1 << 10


class LeaseServer:
    """Answers members from the run's record, which it keeps up to date."""

    def __init__(self, table: MemberTable, may_count: Callable[[str], bool]) -> None:
        """`may_count` says whether the round under way may yet hold the samples of a peer that has gone."""
        self._table = table
        self._may_count = may_count
        self._record = table.journal.record
        self._record.answer_lease = self.answer
        self._desk: LeaseDesk | None = None
        self._heard = 0
        self._began = now()
        self._swept_at = -inf
        self._missed_at: dict[str, float] = {}
        self._rate = RateLimit(BURST, SECONDS_APART)

    async def serve(self, link: Link, first: WantLease) -> None:
        """One that is refused asks again."""
        if not first.held and self._may_count(link.remote):
            return  # it has restarted, and only the commit shows how far it had come
        if link.remote in self._table.members and self._rate.allows(link.remote, now()):
            link.send(self.answer(link.remote, first))
            await drain(link)

    def answer(self, peer: str, request: WantLease) -> Lease:
        record = self._record
        if self._desk is None or self._heard != record.leases_heard:
            self._desk, self._heard = LeaseDesk(record.leases(), record.credit_at), record.leases_heard
        if now() >= self._swept_at + SWEEP_SECONDS:
            self._sweep(self._desk)
        lease = self._desk.answer(peer, request, record.epoch)
        record.note_leases(self._desk.changes())
        return lease

    def _sweep(self, desk: LeaseDesk) -> None:
        at = self._swept_at = now()
        absent = (peer for peer in desk.holders if peer not in self._table.members)
        self._missed_at = {peer: self._missed_at.get(peer, at) for peer in absent}
        for peer, since in self._missed_at.items():
            if at >= max(since + GRACE, self._began + FIRST_GRACE) and not self._may_count(peer):
                desk.take_back(peer, self._record.epoch)


class LeaseClient:
    def __init__(self, connections: Connections, election: Election) -> None:
        self._connections = connections
        self._election = election

    async def ask(self, request: WantLease, record: RunRecord) -> Lease:
        """Until a coordinator answers. `record` is the member's, through which it reaches its own."""
        failures = 0
        while True:
            if (followed := self._election.followed) is not None:
                if followed.coordinator.id == self._connections.me:
                    return record.answer_lease(self._connections.me, request)
                try:
                    with closing(await self._connections.open(followed.coordinator)) as link:
                        link.send(request)
                        return await link.receive(Lease, limit=MAX_LEASE_BYTES, patience=PATIENCE)
                except PeerError as error:
                    log.debug("Got no lease from %s", error)
            await asyncio.sleep(backoff(failures := failures + 1, SECONDS_APART, GRACE))
