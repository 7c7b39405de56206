"""The `Directory`, on searches of the Kademlia DHT that silent nodes cannot hold up."""

import asyncio
import hashlib
import logging
import math
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from pydantic import ValidationError

from collabopt._util.tasks import Tasks
from collabopt.net.addresses import is_peer_id
from collabopt.net.hivemind_adapter import DhtNode, key_id
from collabopt.net.records import DhtEntry, DhtValue, latest_values, plan_writes
from collabopt.net.transport import Libp2pTransport
from collabopt.protocol.contact import Contact

log = logging.getLogger(__name__)

Value = TypeVar("Value")

# A search ends with this many of the nodes nearest to its key, and the initial peers.
_WIDTH = 8
# How long a search waits for a node that answered last time, for one that it only heard of, and in all.
_NEIGHBOUR_PATIENCE = 3.0
_STRANGER_PATIENCE = 0.75
_SEARCH_LIMIT = 6.0
# A request goes on after the search has stopped waiting, so that a slow node is still learnt of.
_VISIT_LIMIT = 10.0
_SILENCE_KEPT = 30.0
_MOST_VISITS = 128
_MOST_REMEMBERED = 512


@dataclass(frozen=True)
class Holding:
    """What one node holds under a search's keys, and the time on its clock."""

    peer_id: str
    values: list[DhtValue]
    now: float


@dataclass
class _Visit:
    """One search's request to one node, and until when the search waits for it."""

    task: asyncio.Task[None]
    awaited_until: float = 0.0


class Dht:
    """Finds the nodes that hold a key.

    The initial peers take part in every search for records. So peers that joined through the same one always
    meet there, even when its routing table is full of the departed.
    """

    def __init__(self, node: DhtNode, transport: Libp2pTransport, initial_peers: Sequence[Contact]) -> None:
        self._node = node
        self._transport = transport
        self._initial_peers = {contact.id: contact for contact in initial_peers}
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self.close = self._tasks.aclose
        self._contacts: dict[str, Contact] = {}
        self._silent_since: dict[str, float] = {}

    async def greet(self, contact: Contact) -> None:
        """Enter the DHT through a peer, or raise `ConnectionError`."""
        await self._transport.connect(contact)
        try:
            async with asyncio.timeout(_VISIT_LIMIT):
                await self._node.ping(contact.id)
        except TimeoutError:
            raise ConnectionError("it does not reply") from None

    def remember(self, contacts: Iterable[Contact]) -> None:
        """Note ways back into the DHT, for when the routing table is empty and the initial peers are gone."""
        for contact in contacts:
            if contact.addresses and contact.id != self._node.peer_id:
                _keep(self._contacts, contact.id, contact)

    async def search(
        self,
        keys: Sequence[int],
        then: Callable[[Holding], Awaitable[None]] | None = None,
        *,
        initial_peers: bool = True,
    ) -> list[Holding]:
        """Visit the nodes near the first key, and call `then` as each answers. Never fails."""
        await self._node.forget_departed()
        holdings: list[Holding] = []
        neighbours = self._node.neighbours()
        known = dict(neighbours)
        visits: dict[str, _Visit] = {}
        deadline = self._loop.time() + _SEARCH_LIMIT

        async def visit(peer_id: str) -> None:
            holding, near = await self._read(peer_id, keys, connected=peer_id in neighbours)
            holdings.append(holding)
            known.update({peer: node for peer, node in near.items() if peer not in known})
            if then is not None:
                await then(holding)

        def start(peer_id: str) -> None:
            if peer_id not in visits and len(visits) < _MOST_VISITS:
                task = self._tasks.spawn(self._bounded(peer_id, lambda: visit(peer_id)))
                visits[peer_id] = _Visit(task)

        def ask(peer_id: str) -> None:
            start(peer_id)
            if peer_id in visits and not visits[peer_id].awaited_until:
                patience = self._patience(peer_id, peer_id in neighbours)
                visits[peer_id].awaited_until = self._loop.time() + patience

        def is_worth_asking(peer_id: str) -> bool:
            if peer_id not in visits or not visits[peer_id].awaited_until:
                return peer_id != self._node.peer_id and (
                    peer_id in neighbours or not self._is_silent(peer_id)
                )
            visit = visits[peer_id]
            waiting = not visit.task.done() and self._loop.time() < visit.awaited_until
            return waiting or any(holding.peer_id == peer_id for holding in holdings)

        anchors = list(self._initial_peers) if initial_peers else []
        for peer_id in [self._node.peer_id] * self._node.is_member + anchors:
            ask(peer_id)
        for peer_id in self._ways_back_in(len(neighbours)):
            start(peer_id)  # Not waited for: most have left, if nobody names them.
        while (now := self._loop.time()) < deadline:
            for peer_id in sorted(filter(is_worth_asking, known), key=lambda p: known[p] ^ keys[0])[:_WIDTH]:
                ask(peer_id)
            pending = [visit for visit in visits.values() if not visit.task.done()]
            if any(holding.peer_id != self._node.peer_id for holding in holdings):
                wake = min((v.awaited_until for v in pending if v.awaited_until > now), default=None)
            else:  # Until someone answers, even a silent node is worth the wait.
                wake = min(now + _STRANGER_PATIENCE, deadline) if pending else None
            if wake is None:
                break
            tasks = [visit.task for visit in pending]
            await asyncio.wait(tasks, timeout=min(wake, deadline) - now, return_when=asyncio.FIRST_COMPLETED)
        for peer_id, late in visits.items():
            if late.awaited_until and not late.task.done():
                self._mark_silent(peer_id)
        return list(holdings)

    async def store(self, peer_id: str, key: int, entries: Sequence[DhtEntry]) -> None:
        if not await self._node.store(peer_id, key, entries):
            log.debug("DHT node %s refused a record", peer_id)

    async def refresh(self) -> None:
        """Meet the nodes near us and near a random key, and drop those that have left."""
        keys = key_id(self._node.peer_id.encode()), key_id(secrets.token_bytes())
        few = len(self._node.neighbours()) < _WIDTH  # or the whole swarm's searches would meet at one link
        await asyncio.gather(*(self.search([key], initial_peers=few) for key in keys))

    async def prune(self) -> None:
        """Ping the routing table, so that newcomers are not sent to the departed.

        The initial peers are in everyone's, and searches find out about them.
        """

        async def check(peer_id: str) -> None:
            await self._bounded(peer_id, lambda: self._node.ping(peer_id))

        await asyncio.gather(*map(check, self._node.neighbours().keys() - self._initial_peers))

    def start_afresh(self) -> None:
        """A new daemon has no connections and no addresses, and nobody's silence was their own fault."""
        for peer_id in self._node.neighbours():
            self._node.forget(peer_id)
        self._silent_since.clear()

    def _ways_back_in(self, table_size: int) -> list[str]:
        if table_size >= _WIDTH:
            return []
        recent = [peer for peer in reversed(self._contacts) if not (table_size and self._is_silent(peer))]
        return recent[:_WIDTH]

    def _patience(self, peer_id: str, is_neighbour: bool) -> float:
        if is_neighbour or peer_id == self._node.peer_id:
            return _NEIGHBOUR_PATIENCE
        return 0.0 if self._is_silent(peer_id) else _STRANGER_PATIENCE

    def _is_silent(self, peer_id: str) -> bool:
        return self._loop.time() - self._silent_since.get(peer_id, -math.inf) < _SILENCE_KEPT

    def _mark_silent(self, peer_id: str) -> None:
        _keep(self._silent_since, peer_id, self._loop.time())
        self._node.forget(peer_id)

    async def _bounded(self, peer_id: str, requests: Callable[[], Awaitable[object]]) -> None:
        try:
            async with asyncio.timeout(_VISIT_LIMIT):
                await requests()
        except (ConnectionError, TimeoutError) as error:
            log.debug("DHT node %s is silent: %r", peer_id, error)
            self._mark_silent(peer_id)
        else:
            self._silent_since.pop(peer_id, None)

    async def _read(
        self, peer_id: str, keys: Sequence[int], *, connected: bool
    ) -> tuple[Holding, dict[str, int]]:
        contact = self._initial_peers.get(peer_id) or self._contacts.get(peer_id)
        if contact is not None and not connected:
            await self._transport.connect(contact)
        # The clock is read anew each time, because it jumps when it is set or a lid opens.
        clock = self._tasks.spawn(self._clock_lead(peer_id))
        try:
            values, near = await self._node.find(peer_id, keys)
            return Holding(peer_id, values, await clock + self._loop.time()), near
        finally:
            clock.cancel()

    async def _clock_lead(self, peer_id: str) -> float:
        """How far the node's wall clock, which its records expire by, is ahead of our loop's."""
        time = await self._node.ping(peer_id)
        if not math.isfinite(time):
            raise ConnectionError("its clock makes no sense")
        return time - self._loop.time()


def _keep(recent: dict[str, Value], peer_id: str, value: Value) -> None:
    """Put the value last, and drop the oldest so that peers who come and go cost no memory."""
    recent.pop(peer_id, None)
    recent[peer_id] = value
    if len(recent) > _MOST_REMEMBERED:
        del recent[next(iter(recent))]


_MOST_CONTACTS = 256
_MOST_RUNS = 100
# A key that someone has blocked for ever cannot be won back, so each topic has spares.
_KEYS_PER_TOPIC = 3
RUNS_TOPIC = b"collabopt/runs"


def run_topic(run_id: str) -> bytes:
    return b"collabopt/run/" + _encoded(run_id)


def topic_keys(topic: bytes) -> list[int]:
    return [key_id(b"%d/%b" % (index, topic)) for index in range(_KEYS_PER_TOPIC)]


def _encoded(run_id: str) -> bytes:
    return run_id.encode(errors="backslashreplace")


class DhtDirectory:
    """A dictionary of contacts for each run, and one of runs. Every writer has a subkey of its own."""

    def __init__(self, dht: Dht) -> None:
        self._dht = dht

    async def announce(self, run_id: str, contact: Contact) -> None:
        name = _encoded(run_id)
        await asyncio.gather(
            self._write(run_topic(run_id), contact.id, contact.model_dump_json().encode()),
            self._write(RUNS_TOPIC, hashlib.sha256(name).hexdigest()[:32], name),
        )

    async def withdraw(self, run_id: str, contact: Contact) -> None:
        await self._write(run_topic(run_id), contact.id, b"")

    async def lookup(self, run_id: str) -> list[Contact]:
        return self._contacts_in(await self._dht.search(topic_keys(run_topic(run_id))))

    async def runs(self) -> list[str]:
        values = _values_in(await self._dht.search(topic_keys(RUNS_TOPIC))).values()
        # These are shown to users, so none may hold a terminal's control codes.
        names = (value.decode(errors="replace") for value in values)
        return list(dict.fromkeys(name for name in names if name.isprintable()))[:_MOST_RUNS]

    async def _write(self, topic: bytes, name: str, value: bytes) -> None:
        keys = topic_keys(topic)

        async def write_to(holding: Holding) -> None:
            if plan := plan_writes(holding.values, holding.now, name, value):
                await self._dht.store(holding.peer_id, keys[plan[0]], plan[1])

        holdings = await self._dht.search(keys, then=write_to)
        if topic != RUNS_TOPIC:
            self._contacts_in(holdings)

    def _contacts_in(self, holdings: list[Holding]) -> list[Contact]:
        """The valid contacts, which the DHT also notes as ways back in."""
        contacts: list[Contact] = []
        for name, value in _values_in(holdings).items():
            with suppress(ValidationError):
                contact = Contact.model_validate_json(value)
                if contact.id == name and is_peer_id(name):
                    contacts.append(contact)
            if len(contacts) == _MOST_CONTACTS:
                break
        self._dht.remember(reversed(contacts))
        return contacts


def _values_in(holdings: list[Holding]) -> dict[str, bytes]:
    return latest_values((holding.values, holding.now) for holding in holdings)
