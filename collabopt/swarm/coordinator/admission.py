"""Whom the coordinator admits, and what it believes of an untrusted member's reports."""

import asyncio
from collections.abc import Callable
from heapq import nlargest
from typing import TypeVar

from collabopt._util.rate_limit import RateLimit
from collabopt._util.tasks import Signal
from collabopt.protocol.messages import Done, Failed, Join, Progress, Ready, Refusal
from collabopt.protocol.records import MAX_MEMBERS, Record
from collabopt.protocol.spec import RunSpec
from collabopt.swarm.allreduce.chunks import codec_for
from collabopt.swarm.coordinator.member_state import MemberState
from collabopt.swarm.coordinator.members import MemberTable
from collabopt.swarm.environment import now
from collabopt.swarm.rpc.link import Link, PeerError
from collabopt.swarm.timeouts import SILENCE, TICK

TRUSTED_SEATS = 64
"""Untrusted peers cannot take the last so many."""
JOINS, ALL_JOINS = (6, 10.0), (MAX_MEMBERS, 0.25)
"""Of one untrusted peer, and of all together: so many at once, and then one in so many seconds."""


class JoinPolicy:
    """Decides on a request to join. The peer's credentials are checked by then."""

    def __init__(
        self,
        me: str,
        table: MemberTable,
        changed: Signal,
        spec: Callable[[], RunSpec | None],
        remove: Callable[[MemberState, str], None],
    ) -> None:
        self._me = me
        self._table = table
        self._changed = changed
        self._spec = spec
        self._remove = remove
        self._joins, self._all_joins = RateLimit(*JOINS), RateLimit(*ALL_JOINS)
        self.closed = False

    async def vet(self, link: Link, join: Join) -> Refusal | None:
        if join.contact.id != link.remote or (join.spec is None) != (join.progress is None):
            raise PeerError(link.remote, "sent a request to join that contradicts itself", bad_input=True)
        if not link.trusted and not (
            self._joins.allows(link.remote, now()) and self._all_joins.allows(None, now())
        ):
            return Refusal(cause="busy")
        if not link.trusted and self._table.is_banned(link, now()):
            return Refusal(cause="banned")
        twin = self._table.members.get(link.remote)
        if twin and twin.join.incarnation != join.incarnation and await self._is_alive(twin):
            return Refusal(cause="identity")
        if not await self._has_seat(link):
            return Refusal(cause="seats")
        if self.closed:
            return Refusal(cause="not_leading")
        if len(self._table.members) >= MAX_MEMBERS - (0 if link.trusted else TRUSTED_SEATS):
            return Refusal(cause="full")
        if join.spec is not None:
            if (spec := self._spec()) is not None and join.spec.id != spec.id:
                return Refusal(cause="mismatch", spec=spec)
            try:
                for name in {section.codec for section in join.spec.sections}:
                    codec_for(name)
            except ValueError:
                raise PeerError(link.remote, "uses a codec that we lack", bad_input=True) from None
        return None

    async def _has_seat(self, link: Link) -> bool:
        """One token must not become many voices. A holder that restarts under a new id gets its seat back."""
        if (grant := link.grant) is None or link.remote == self._me:
            return True

        def others() -> list[MemberState]:
            return [m for m in self._table.members.values() if m.link.grant == grant and m.id != link.remote]

        if len(seated := others()) >= grant.seats:
            for member, alive in zip(seated, await asyncio.gather(*map(self._is_alive, seated)), strict=True):
                if not alive:
                    self._remove(member, "it fell silent, and its token came back on another peer")
        return len(others()) < grant.seats

    async def _is_alive(self, member: MemberState) -> bool:
        """Tells a second process with a member's key from its restart, whose old stream says nothing more."""
        if member.id == self._me:
            return True
        for _ in range(2):  # the first bytes may have been on their way when it died
            heard, deadline = member.link.bytes_received, now() + SILENCE
            while member.link.bytes_received == heard:
                if self._table.members.get(member.id) is not member or now() > deadline:
                    return False
                await self._changed.wait(TICK)
        return True


R = TypeVar("R", bound=Record)

LONGEST_CLAIMED_BATCH = 20.0
"""Seconds. The grace of a call follows the batch times, and an untrusted peer's is only its word."""


def sanitize_report(report: R, link: Link) -> R:
    """An untrusted peer's report, without the parts that would steer others."""
    if link.trusted:
        return report
    match report:
        case Progress(batch_seconds=seconds) if seconds > LONGEST_CLAIMED_BATCH:
            return _with(report, batch_seconds=LONGEST_CLAIMED_BATCH)
        case Ready():
            return _with(report, hyperparameters=())
        case Done(held=held):  # a volunteer with a lane may name the one that it waited for longest
            longest = nlargest(1, held.items(), key=lambda item: item[1])
            return _with(report, rates={}, evidence={}, cuts=(), held=dict(longest))
        case Failed():
            return _with(
                report, culprit=None, bad_input=False, late=False, cause="it could not finish its part"
            )
    return report


def _with(report: R, **fields: object) -> R:
    return report.model_copy(update=fields)
