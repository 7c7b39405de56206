"""Keeping a member listed in the directory, unless enough others are.

Whoever writes a record first reads the run's whole list, also from the initial peers. If all of a crowd
did that, the traffic on those few links would grow with the square of its size.
"""

import asyncio
from collections.abc import Callable

from collabopt.protocol.records import SMALL_RUN
from collabopt.swarm.election import Election
from collabopt.swarm.rpc.connections import Connections

RENEWAL_SECONDS = 15.0
RENEWALS_A_REVIEW = 20, 40
"""The fewest and the most, so that those who came together do not all give way together."""
CHANCE_ANYWAY = 0.1
"""Records cost nothing to make, so a full list must not keep every volunteer off it."""


class Listing:
    """`is_junior` says whether a trusted member is one of many that follow a coordinator."""

    def __init__(self, connections: Connections, election: Election, is_junior: Callable[[], bool]) -> None:
        self._env = connections.env
        self._connections = connections
        self._election = election
        self._is_junior = is_junior
        self._listed = False

    async def announce(self) -> None:
        self._listed = True
        for topic in self._connections.topics:
            await self._env.directory.announce(topic, self._election.contact)

    async def withdraw(self) -> None:
        for topic in self._connections.topics if self._listed else ():
            await self._env.directory.withdraw(topic, self._election.contact)
        self._listed = False

    async def keep_up(self) -> None:
        await (self._keep_up_as_trusted() if self._env.trusted else self._keep_up_as_volunteer())

    async def _keep_up_as_trusted(self) -> None:
        """It has announced itself before."""
        while True:
            await asyncio.sleep(RENEWAL_SECONDS)
            await self._renew(wanted=self._env.gate is not None or not self._is_junior())

    async def _keep_up_as_volunteer(self) -> None:
        while True:
            wanted = await self._is_wanted()
            for _ in range(self._env.random.randint(*RENEWALS_A_REVIEW)):
                await self._renew(wanted=wanted)
                await asyncio.sleep(RENEWAL_SECONDS)

    async def _renew(self, *, wanted: bool) -> None:
        await (self.announce() if wanted else self.withdraw())

    async def _is_wanted(self) -> bool:
        """Listed volunteers give out the run file and take revocations. So no coordinator has a say."""
        if not self._election.contact.addresses:
            return False
        listed = await self._env.directory.lookup(self._connections.run_id)
        others = sum(bool(c.addresses) and c.id != self._connections.me for c in listed)
        return others < SMALL_RUN or self._env.random.random() < CHANCE_ANYWAY
