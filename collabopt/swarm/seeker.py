"""How long a member looks for a coordinator before it may lead. `Election` does the asking."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import count
from math import inf

from collabopt.errors import MismatchError
from collabopt.protocol.contact import Contact
from collabopt.swarm.election import Election, Search
from collabopt.swarm.environment import now
from collabopt.swarm.link import PeerError
from collabopt.swarm.network import TICK, Network

LONGEST_SEARCH_PAUSE = 3.0
WAKING_SECONDS = 15.0
"""After a sleep, old connections are dead and the network may take this long to come back."""


class Seeker:
    def __init__(
        self, run_id: str, network: Network, election: Election, waiting_for: Callable[[str], None]
    ) -> None:
        self._run_id, self._network, self._election, self._waiting_for = (
            run_id,
            network,
            election,
            waiting_for,
        )
        self.woke_at = -inf

    async def _await_trusted(self, roster: Sequence[Contact], lost: PeerError | None) -> Search:
        """A contributor never leads, however long it is alone."""
        for turn in count():
            search = await self._election.search(
                roster,
                lost.peer if lost else None,
                skip_lost=bool(lost and lost.silent) and not turn,
                thorough=True,
            )
            if search.coordinator is not None:
                break
            why = f" ({search.obstacle})" if search.obstacle else ""
            self._waiting_for(f"a trusted peer: only those coordinate this run, and none is in reach{why}")
            await asyncio.sleep(min(TICK * (turn + 1), LONGEST_SEARCH_PAUSE))
        return search

    async def search(self, roster: Sequence[Contact], lost: PeerError | None) -> Search:
        if not self._network.env.trusted:
            return await self._await_trusted(roster, lost)
        others = any(contact.addresses and contact.id != self._network.me for contact in roster)
        while True:
            began = now()
            waking = began < self.woke_at + WAKING_SECONDS
            # A hand-over must not wait for the DHT. The new coordinator looks there straight afterwards.
            search = await self._election.search(
                roster,
                lost.peer if lost else None,
                skip_lost=bool(lost and lost.silent) and not waking,
                thorough=waking or not roster,
            )
            # After a sleep, the silence may well be our own.
            slept = self.woke_at > began or self._network.overslept()
            if search.coordinator is not None or not (slept or (waking and others and not search.answered)):
                break
            await asyncio.sleep(TICK)
        # The version comes before the credentials, so in an owned run it is any stranger's word.
        if search.coordinator is None and search.other_version and not roster and not self._network.env.gate:
            raise MismatchError(
                f"Run {self._run_id!r} is held by {search.other_version}.\n"
                "Install the same release of collabopt on every peer, or choose another run_id."
            )
        return search
