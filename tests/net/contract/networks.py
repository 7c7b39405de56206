"""Real libp2p hosts on the test's own event loop, and what the network tests share."""

import asyncio
import os
import secrets
import signal
import socket
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress

import psutil

from collabopt.net.addresses import peer_id_text
from collabopt.net.hivemind_adapter import DHTNode
from collabopt.net.host import Host
from collabopt.net.settings import PeerConfig
from tests.support.swarms import PATIENCE

LOOPBACK = "/ip4/127.0.0.1/tcp/0"


class Libp2pNetwork:
    """Hosts on loopback. Unless told otherwise, each joins through the first."""

    def __init__(self):
        self.hosts = []

    async def add(self, *, outbound_only=False, through=None, **options):
        through = self.hosts[:1] if through is None else through
        options.setdefault("initial_peers", [address_of(host) for host in through])
        host = Host(PeerConfig.checked(client_mode=outbound_only or None, **options))
        self.hosts.append(host)
        await host.start()
        return host

    async def remove(self, host):
        self.hosts.remove(host)
        await host.close()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(*map(self.remove, list(self.hosts)))


@asynccontextmanager
async def stock_node(*initial_peers, **options):
    """One of hivemind's own DHT nodes, kept to loopback."""
    node = await DHTNode.create(
        initial_peers=initial_peers, host_maddrs=[LOOPBACK], nat_port_map=False, **options
    )
    try:
        yield node
    finally:
        await node.shutdown()


def address_of(host):
    return f"{host.addresses[0]}/p2p/{host.transport.contact.id}"


def daemon_of(host):
    return psutil.Process(host._daemon._process.pid)


def unknown_peer_id():
    return peer_id_text(b"\x12\x20" + secrets.token_bytes(32))


@contextmanager
def closed_port():
    """A loopback address that refuses connections, held so that no other program can take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"/ip4/127.0.0.1/tcp/{holder.getsockname()[1]}"


@contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.01)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def running(*argv, **options):
    """A program in a process group of its own, as a shell starts it. The whole group ends with the block."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(argv, text=True, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def free_port():
    """For a server that is named before it starts. Below the ephemeral range, no other socket is given it."""
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", 10_000 + secrets.randbelow(17_000)))
            return probe.getsockname()[1]


def free_address():
    return f"/ip4/127.0.0.1/tcp/{free_port()}"


async def accepting(node, protocol):
    """A queue of the streams that the node accepts."""
    streams = asyncio.Queue()
    await node.transport.listen(protocol, streams.put_nowait)
    return streams


async def exchange(dialler, listener, protocol, streams):
    """Open a stream and check it both ways. Returns both its ends."""
    near = await dialler.transport.open(listener.transport.contact, protocol)
    near.write(b"ping")
    far = await streams.get()
    assert await far.read(4) == b"ping"
    far.write(b"pong")
    assert await near.read(4) == b"pong"
    return near, far


async def announce(node, run_id):
    await node.directory.announce(run_id, node.transport.contact)


async def listed(node, run_id):
    return {contact.id for contact in await node.directory.lookup(run_id)}


def ids(*nodes):
    return {node.transport.contact.id for node in nodes}
