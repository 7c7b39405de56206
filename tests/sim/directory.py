"""A `Directory` in memory, and the two together as the contract suite wants them."""

import asyncio
from random import Random
from typing import NamedTuple

from tests.sim.network import Host, Internet

LISTED_SECONDS = 60.0
MOST_CONTACTS = 256


class Directory:
    """One for all hosts. As in the DHT, the dead stay listed for a while."""

    def __init__(self, internet, delay):
        self._internet, self._delay = internet, delay
        self._runs = {}

    def wipe(self):
        self._runs = {}

    async def _travel(self):
        await asyncio.sleep(self._delay * self._internet.random.random())

    async def announce(self, run_id, contact):
        await self.withdraw(run_id, contact)
        self._runs.setdefault(run_id, {})[contact.id] = contact, self._internet.clock.time() + LISTED_SECONDS

    async def withdraw(self, run_id, contact):
        await self._travel()
        self._runs.get(run_id, {}).pop(contact.id, None)

    async def lookup(self, run_id):
        now, listed = self._internet.clock.time(), reversed(self._runs.get(run_id, {}).values())
        contacts = [contact for contact, until in listed if now < until][:MOST_CONTACTS]
        await self._travel()
        return contacts

    async def runs(self):
        await self._travel()
        return list(self._runs)


class Place(NamedTuple):
    transport: Host
    directory: Directory


class MemoryNetwork:
    """The simulator's network on the running event loop, in real time."""

    async def __aenter__(self):
        self._internet = Internet(asyncio.get_running_loop(), Random(0))
        self._directory = Directory(self._internet, delay=0.002)
        return self

    async def __aexit__(self, *_):
        for host in self._internet.hosts.values():
            host.stop()

    async def add(self, *, outbound_only=False):
        name, reach = f"peer{len(self._internet.hosts)}", "outbound" if outbound_only else "open"
        host = Host(self._internet, name, reach=reach, up=1e9, down=1e9, delay=0.0005)
        return Place(host, self._directory)

    async def remove(self, node):
        node.transport.stop()
