"""The facts about hivemind and its daemon that `collabopt.net` relies on, or works around."""

import asyncio
import math
import signal
import time
from contextlib import asynccontextmanager

import psutil
import pytest

from collabopt.net.addresses import Address, contact_at, peer_id_bytes
from collabopt.net.control import Calls, Control, socket_folder
from collabopt.net.daemon import RELAY_PROTOCOL, Daemon, Identity, daemon_flags
from collabopt.net.hivemind_adapter import DHTID, key_id, pack_address, unpack_address
from collabopt.net.records import DhtEntry, DhtValue
from collabopt.net.settings import PeerConfig
from tests.net.contract.networks import (
    Libp2pNetwork,
    accepting,
    daemon_of,
    exchange,
    free_address,
    has_ended,
    ids,
    stock_node,
    until,
)


@pytest.fixture
async def hosts():
    async with Libp2pNetwork() as network:
        yield network


@asynccontextmanager
async def bare_daemon():
    """A daemon with nothing of ours to restart it. Yields its process, lifeline and control socket."""
    folder, identity = socket_folder(), await Identity.acquire(None)
    control = Control(folder.path)
    calls = Calls(control)
    flags = daemon_flags(PeerConfig(), [Address.tcp("127.0.0.1", 0)]) | {"idleTimeout": "1h"}
    daemon = await Daemon.start(control.path, identity.key, flags)
    try:
        await calls.attach()
        assert peer_id_bytes((await control.identify())[0])[6:] == identity.key[-32:]
        yield psutil.Process(daemon._process.pid), calls, control
    finally:
        await calls.close()
        await daemon.stop()
        folder.remove()


async def test_the_daemon_exits_when_its_lifeline_closes():
    async with bare_daemon() as (process, calls, _):
        await calls.close()
        await until(lambda: has_ended(process))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_a_signal_ends_the_daemon_and_its_lifeline_tells(number):
    async with bare_daemon() as (process, calls, _):
        assert not calls.detached.is_set()
        process.send_signal(number)
        await until(calls.detached.is_set)


async def test_the_daemon_relays_whatever_its_flags_say_and_a_host_stops_that(hosts):
    host = await hosts.add()
    async with bare_daemon() as (process, _, control):
        assert "-relay=0" in process.cmdline()
        await host.transport.open(contact_at(*await control.identify()), RELAY_PROTOCOL)
        with pytest.raises(ConnectionError, match="not supported"):
            await control.open_stream(*ids(host), RELAY_PROTOCOL)


async def test_ending_one_direction_of_a_stream_ends_both(hosts):
    listener, dialler = await hosts.add(), await hosts.add()
    near, _ = await exchange(dialler, listener, "/test", await accepting(listener, "/test"))
    near._send_end()
    with pytest.raises(ConnectionError):
        await near.read(1)


async def test_a_failed_dial_puts_the_daemon_off_an_address_and_the_transport_lifts_that(hosts, tmp_path):
    dialler = await hosts.add()
    place = {"through": [], "host_maddrs": free_address(), "identity_path": tmp_path / "key"}
    target = await hosts.add(**place)
    dial = target.transport.contact.id, target.addresses
    await hosts.remove(target)
    for cause in "connection refused", "dial backoff":
        with pytest.raises(ConnectionError, match=cause):
            await dialler._control.connect(*dial)

    target = await hosts.add(**place)
    await exchange(dialler, target, "/test", await accepting(target, "/test"))


async def test_the_daemon_finds_a_peer_by_its_id_alone_and_lists_only_live_connections(hosts):
    bootstrap, sought = await hosts.add(), await hosts.add()
    seeker = await hosts.add(outbound_only=True)
    (sought_id,) = ids(sought)
    await until(lambda: sought_id in seeker.node.neighbours())
    assert await bootstrap._control.is_connected(sought_id)
    daemon_of(sought).suspend()
    await hosts.remove(sought)
    while await bootstrap._control.is_connected(sought_id):
        await asyncio.sleep(0.01)


async def test_a_stock_node_keeps_records_as_our_directory_expects(hosts):
    async with stock_node() as stock:
        (address,) = await stock.get_visible_maddrs()
        node, holder = (await hosts.add(initial_peers=address, outbound_only=True)).node, str(stock.peer_id)
        now = await node.ping(holder)
        assert now == pytest.approx(time.time(), abs=30)
        key = int(DHTID.generate(source=b"key"))
        assert key == key_id(b"key")

        async def stored():
            return (await node.find(holder, [key]))[0][0]

        first, second = DhtEntry("a", b"1", now + 600), DhtEntry("b", b"2", now + 600)
        assert await node.store(holder, key, [first, second])
        assert await stored() == DhtValue((first, second))
        assert (await stock.get(b"key")).value["b"].value == b"2"

        assert not await node.store(holder, key, [DhtEntry("c", b"expired by its clock", now - 1)])
        assert not await node.store(holder, key, [DhtEntry("a", b"no later", first.expiry)])
        later = DhtEntry("a", b"later", now + 601)
        assert await node.store(holder, key, [later])
        assert await stored() == DhtValue((later, second))

        assert await stock.store(b"key", "a plain value wipes the dictionary", now + 700)
        assert await stored() == DhtValue(blocked_until=now + 700)
        assert not await node.store(holder, key, [later])
        latest = DhtEntry("a", b"a later entry wipes the value", now + 701)
        assert await node.store(holder, key, [latest])
        assert await stored() == DhtValue((latest,))

        assert not stock.protocol.routing_table.uid_to_peer_id  # We gave no node id, so we were not added.


async def test_a_stock_node_takes_any_size_and_expiry_so_ours_replaces_its_storage(hosts):
    async with stock_node() as stock:
        ours = await hosts.add(initial_peers=await stock.get_visible_maddrs())
        writer = await hosts.add(outbound_only=True)
        large, lasting = DhtEntry("a", bytes(1 << 20), math.inf), DhtEntry("b", b"", math.inf)
        assert await ours.node.store(str(stock.peer_id), 1, [large, lasting])

        # A request reaches the protocol's `storage` on the task that answers it, which knows the caller.
        assert not await writer.node.store(*ids(ours), 2, [large, lasting])
        (record,) = ours.node.records.get(2, time.time())
        assert {record.writer} == ids(writer) and math.isfinite(record.expiry)


@pytest.mark.parametrize(
    "text",
    [
        "/ip4/127.0.0.1/tcp/1",
        "/ip6/::1/tcp/1",
        "/dns4/my.host/tcp/1",
        "/dns/my.host/tcp/1/ws",
        "/ip4/127.0.0.1/udp/1/quic",
        "/ip4/127.0.0.1/udp/1/quic-v1",
    ],
)
def test_it_packs_every_kind_of_address_that_we_accept(text):
    assert unpack_address(pack_address(text)) == Address.parse(text)
