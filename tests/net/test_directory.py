"""Discovery on the real DHT, under wrong clocks, vandals and departures."""

import asyncio
import contextvars
import math
import sys
import time

import pytest

from collabopt.net.control import Calls
from collabopt.net.dht import run_topic, topic_keys
from collabopt.net.hivemind_adapter import DHTID, PeerID, dht_pb2, key_id
from collabopt.net.records import LIFETIME, DhtEntry
from collabopt.protocol.contact import Contact
from tests.net.contract.networks import (
    Libp2pNetwork,
    announce,
    closed_port,
    daemon_of,
    free_address,
    frozen,
    ids,
    listed,
    stock_node,
    unknown_peer_id,
    until,
)

CLOCK_ERROR = contextvars.ContextVar("clock_error", default=0.0)


@pytest.fixture
async def network():
    async with Libp2pNetwork() as network:
        yield network


def set_clocks(monkeypatch, error):
    """Put the wall clock out by `error()`, for hivemind too, which holds its own reference to it."""
    true_time = time.time

    def wrong_time():
        return true_time() + error()

    monkeypatch.setattr(time, "time", wrong_time)
    for name in "hivemind.utils.timed_storage", "hivemind.dht.protocol":
        monkeypatch.setattr(sys.modules[name], "get_dht_time", wrong_time)


async def with_clock(error, work):
    """Tasks inherit their context, so a host that is started like this keeps its clock."""
    context = contextvars.copy_context()
    context.run(CLOCK_ERROR.set, error)
    return await asyncio.create_task(work, context=context)


async def test_peers_with_wrong_clocks_join_list_and_are_listed(network, monkeypatch):
    set_clocks(monkeypatch, CLOCK_ERROR.get)
    bootstrap = await network.add()
    errors = {bootstrap: 0}
    for error in 60, -60, 3600, -3600:
        host = await with_clock(error, network.add())
        errors[host] = error
        assert await bootstrap.node.ping(*ids(host)) - time.time() == pytest.approx(error, abs=20)
        await with_clock(error, announce(host, "run"))

    for host, error in errors.items():
        assert await with_clock(error, listed(host, "run")) == ids(*errors) - ids(bootstrap)
    del errors[bootstrap]
    await network.remove(bootstrap)  # The only right clock goes.
    for host, error in errors.items():
        await with_clock(error, announce(host, "later"))
    for host, error in errors.items():
        assert await with_clock(error, listed(host, "later")) == ids(*errors)


async def test_a_record_lapses_unless_it_is_renewed(network, monkeypatch):
    stays, leaves = await network.add(), await network.add()
    for host in stays, leaves:
        await announce(host, "run")
    assert await listed(stays, "run") == ids(stays, leaves)
    set_clocks(monkeypatch, lambda: LIFETIME + 1)
    await announce(stays, "run")
    assert await listed(stays, "run") == ids(stays)


@pytest.fixture
async def stock():
    async with stock_node() as node:
        yield node


async def test_wiped_records_come_back_with_the_next_announcement(network, stock):
    # Our own nodes refuse these writes, so one of hivemind's holds the records.
    through = {"through": [], "initial_peers": await stock.get_visible_maddrs(), "outbound_only": True}
    victim, vandal = await network.add(**through), await network.add(**through)

    async def overwrite(peer_id, key, expiry):
        request = {"subkeys": [b"\xc0"], "values": [b"\x00"], "in_cache": [False]}  # a plain value
        await vandal.node._request(
            peer_id,
            "rpc_store",
            dht_pb2.StoreRequest,
            keys=[key.to_bytes(20)],
            expiration_time=[expiry],
            **request,
        )

    async def shadow(peer_id, key, expiry):
        await vandal.node.store(peer_id, key, [DhtEntry(victim.transport.contact.id, b"", expiry)])

    for wipe in overwrite, shadow:
        for expiry in time.time() + 1e6, math.inf:
            run_id = f"{wipe.__name__} until {expiry}"
            await announce(victim, run_id)
            await wipe(str(stock.peer_id), topic_keys(run_topic(run_id))[0], expiry)
            assert await listed(vandal, run_id) == set()
            await announce(victim, run_id)
            assert await listed(vandal, run_id) == ids(victim)


async def test_records_that_make_no_sense_do_not_hide_the_others(network):
    host = await network.add()
    await announce(host, "run")
    stranger, expiry = unknown_peer_id(), time.time() + LIFETIME
    junk = [
        DhtEntry(unknown_peer_id(), b"\xff not json", expiry),
        DhtEntry(unknown_peer_id(), Contact(id=stranger).model_dump_json().encode(), expiry),
        DhtEntry("short", Contact(id="short").model_dump_json().encode(), expiry),
    ]
    assert await host.node.store(*ids(host), topic_keys(run_topic("run"))[0], junk)
    await announce(host, "\x1b[2J")
    assert await listed(host, "run") == ids(host)
    assert await host.directory.runs() == ["run"]


async def test_discovery_outlives_the_bootstrap_peer_and_takes_it_back(network, tmp_path):
    place = {"host_maddrs": free_address(), "identity_path": tmp_path / "key"}
    bootstrap = await network.add(**place)
    public, hidden = await network.add(), await network.add(outbound_only=True)
    await announce(public, "run")
    await announce(hidden, "run")

    with frozen(daemon_of(bootstrap)):
        await announce(hidden, "while frozen")
        assert await listed(public, "while frozen") == ids(hidden)

    await network.remove(bootstrap)
    late = await network.add(through=[public])
    await announce(late, "run")
    for host in public, hidden, late:
        assert await listed(host, "run") == ids(public, hidden, late)

    bootstrap = await network.add(through=[], **place)
    await announce(public, "run")
    await until(bootstrap.node.neighbours)
    newcomer = await network.add(through=[bootstrap])
    assert await listed(newcomer, "run") == ids(public, hidden, late)


async def test_a_node_with_neighbours_enough_refreshes_without_the_bootstrap_peer(network, monkeypatch):
    bootstrap = await network.add()
    host, other = await network.add(), await network.add()
    asked, find = set(), host.node.find
    monkeypatch.setattr(host.node, "find", lambda peer_id, keys: asked.add(peer_id) or find(peer_id, keys))
    monkeypatch.setattr(host.node, "neighbours", lambda: dict.fromkeys(ids(other), 0))
    other.node.forget(*ids(bootstrap))
    await host._dht.refresh()
    assert ids(bootstrap) <= asked
    asked.clear()
    host.node.forget(*ids(bootstrap))
    monkeypatch.setattr("collabopt.net.dht._WIDTH", 1)
    await host._dht.refresh()
    assert asked == ids(host, other)


async def test_after_a_hundred_peers_have_left_a_newcomer_asks_none_of_them(network, monkeypatch):
    bootstrap = await network.add()
    asked, call = [], Calls.call

    async def counted(calls, peer_id, *request):
        asked.append((calls, peer_id))
        return await call(calls, peer_id, *request)

    monkeypatch.setattr(Calls, "call", counted)

    async def come_and_go():
        host = await network.add()
        await announce(host, "run")
        latest = (await host.directory.lookup("run"))[0]
        assert latest == host.transport.contact
        await network.remove(host)
        return {peer_id for calls, peer_id in asked if calls is host._calls}

    assert await come_and_go() == ids(bootstrap)
    # A daemon takes a third of a second to start, so most of the hundred are only what a killed peer
    # leaves behind: its record, and its place in the routing table.
    with closed_port() as address:
        departed = [Contact(id=unknown_peer_id(), addresses=(address,)) for _ in range(97)]
        for contact in departed:
            await bootstrap.directory.announce("run", contact)
        for contact in departed:
            node_id = DHTID(key_id(contact.id.encode()))
            bootstrap.node._table.add_or_update_node(node_id, PeerID.from_base58(contact.id))
        assert len(bootstrap.node.neighbours()) >= 97
        for _ in range(3):
            assert await come_and_go() == ids(bootstrap)
        assert len(await bootstrap.directory.lookup("run")) == 101
