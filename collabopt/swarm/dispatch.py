"""A member's streams other than its control stream: who serves each that comes in, and the way to a donor."""

import logging
from collections.abc import Callable, Collection
from weakref import WeakKeyDictionary

from collabopt.protocol.contact import Contact
from collabopt.protocol.leases import WantLease
from collabopt.protocol.messages import (
    STANDBY,
    Answer,
    Ask,
    Bridge,
    Carry,
    Compare,
    Duty,
    Fetch,
    Join,
    Look,
    Part,
    Pin,
    Probe,
    Refusal,
    WantRunFile,
)
from collabopt.swarm.allreduce.mesh import Mesh
from collabopt.swarm.coordinator.core import Coordinator
from collabopt.swarm.election import Election
from collabopt.swarm.rpc.connections import Connections
from collabopt.swarm.rpc.link import Link, PeerError, short
from collabopt.swarm.rpc.probe import answer_probes
from collabopt.swarm.run_file import serve_run_file
from collabopt.swarm.sync.carrier import Carrier
from collabopt.swarm.sync.donor import Bridges, Donor
from collabopt.swarm.timeouts import PATIENCE, SILENCE

log = logging.getLogger(__name__)

_OPENINGS = Ask, Join, Part, Bridge, Pin, Carry, Fetch, Look, Compare, Probe, WantRunFile, WantLease


class StreamDispatcher:
    """Hands each incoming stream to the part that its first message asks for."""

    def __init__(
        self,
        connections: Connections,
        election: Election,
        mesh: Mesh,
        coordinator: Callable[[], Coordinator | None],
    ) -> None:
        self._connections, self._election, self._mesh, self._coordinator = (
            connections,
            election,
            mesh,
            coordinator,
        )
        self._bridges = Bridges(connections)
        self._to_donors: WeakKeyDictionary[Link, str] = WeakKeyDictionary()
        self.donor: Donor | None = None
        self.carrier: Carrier | None = None
        self.duty: Duty = "none"
        """As the coordinator has told it."""
        self.leaving = False

    async def serve(self, link: Link) -> None:
        # A member's further lanes open behind the chunks of its first, or of what we carry for it.
        env = self._connections.env
        queued = self._mesh.is_linked_to(link.remote) or (self.duty != "none" and not env.trusted)
        first = await link.receive(*_OPENINGS, patience=PATIENCE if queued else 2 * SILENCE)
        coordinator = self._coordinator()
        match first:
            case WantRunFile():
                serve_run_file(link, env.gate.charter if env.gate else None)
            case _ if env.gate is not None and env.gate.charter is None:
                return  # we cannot know yet who may come in
            case Probe() if link.trusted:
                await answer_probes(link, first)
            case Part() if first == STANDBY and not (coordinator and coordinator.contact_of(link.remote)):
                return  # only a member may keep a stream open for as long as it likes
            case Part() if self.duty != "none":
                await self._mesh.serve(link, first)
            case Carry() | Fetch() if self.duty != "none" and self.carrier and not env.trusted:
                await self.carrier.serve(link, first)
            case _ if not env.trusted:
                raise PeerError(
                    link.remote, "asked an untrusted peer for a trusted peer's work", bad_input=True
                )
            case Ask():
                if not self.leaving:
                    await self._election.answer(link, first)
            case Join() if coordinator is not None:
                await coordinator.attend(link, first)
            case Join():
                link.send(Refusal(cause="not_leading"))
            case Look() if coordinator is not None:
                await coordinator.status.admit(link)
            case Look():
                followed = self._election.followed
                link.send(Answer(coordinator=followed.coordinator if followed else None))
            case WantLease() if coordinator is not None:
                await coordinator.leases.serve(link, first)
            case Compare() if coordinator is not None and link.trusted:
                await coordinator.compare_records(link, first)
            case Part():
                await self._mesh.serve(link, first)
            case Bridge() if coordinator is not None and coordinator.contact_of(link.remote):
                if first.to != self._connections.me and (donor := coordinator.contact_of(first.to)):
                    await self._bridges.carry(link, donor, coordinator.epoch)
            case Pin() | Fetch() if self.donor is not None:
                await self.donor.serve(link, first)

    async def reach(self, donor: Contact) -> Link:
        """A link to another member: direct if we can, and otherwise through the coordinator."""
        link = await self._open(donor)
        self._to_donors[link] = donor.id
        return link

    def forget(self, gone: Collection[str]) -> None:
        """If one of them restarts, its new streams hide the silence of these for a whole minute."""
        for link, donor in list(self._to_donors.items()):
            if donor in gone or link.remote in gone:  # the latter may be a bridge
                link.close()

    async def _open(self, donor: Contact) -> Link:
        followed = self._election.followed
        if followed is None:
            raise PeerError(donor.id, "out of reach until there is a coordinator")
        if followed.coordinator.id in (donor.id, self._connections.me):
            return await self._connections.open(donor)
        if donor.addresses:
            try:
                return await self._connections.open(donor)
            except PeerError as error:
                log.debug("Trying %s through the coordinator: %s", short(donor.id), error.cause)
        link = await self._connections.open(followed.coordinator)
        link.send(Bridge(to=donor.id))
        return link
