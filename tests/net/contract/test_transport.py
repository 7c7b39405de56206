"""What `Transport` and `Stream` promise, checked on every implementation in `conftest.NETWORKS`."""

import asyncio
import random
from array import array

import pytest

from collabopt.errors import ConfigError
from collabopt.net.platforms import allow_many_streams
from collabopt.protocol.contact import Contact
from tests.net.contract.networks import accepting, exchange, unknown_peer_id, until

PROTOCOL = "/test/1"
MIB = 1 << 20


@pytest.fixture
async def nodes(network):
    return await network.add(), await network.add()


@pytest.fixture
async def ends(nodes):
    listener, dialler = nodes
    return await exchange(dialler, listener, PROTOCOL, await accepting(listener, PROTOCOL))


async def write_until_held_back(stream):
    """Returns how much was written, and the `drain` that waits."""
    block = bytes(MIB)
    for count in range(1, 129):
        stream.write(block)
        draining = asyncio.create_task(stream.drain())
        if not (await asyncio.wait([draining], timeout=0.3))[0]:
            return count * MIB, draining
    raise AssertionError("128 MiB were taken for a peer that reads nothing")


async def test_each_end_knows_the_other(nodes, ends):
    assert [end.remote for end in ends] == [node.transport.contact.id for node in nodes]
    assert all(node.transport.identity for node in nodes)


async def test_bytes_arrive_in_order_both_ways_however_they_are_cut(ends):
    rng = random.Random(0)
    data = rng.randbytes(6 * MIB)

    def cuts():
        start = 0
        while start < len(data):
            end = min(start + rng.choice([0, 1, 7, 4096, 65_536, 65_537, 700_000]), len(data))
            yield start, end
            start = end

    async def send(stream):
        for start, end in cuts():
            middle = (start + end) // 2
            stream.write(data[start:middle], memoryview(data)[middle:end])
            await stream.drain()

    async def receive(stream):
        return [await stream.read(end - start) for start, end in cuts()]

    *received, _, _ = await asyncio.gather(*map(receive, ends), *map(send, ends))
    # Joined only now, so that a buffer which the stream had used again would show.
    assert [b"".join(parts) == data for parts in received] == [True, True]


async def test_what_waits_for_more_goes_with_the_next_write_or_the_close(ends):
    near, far = ends
    near.write(b"head", more=True)
    near.write(b"body")
    assert await far.read(8) == b"headbody"
    near.write(b"last", more=True)
    near.close()
    assert await far.read(4) == b"last"


async def test_a_view_of_wider_items_is_sent_as_its_bytes(ends):
    near, far = ends
    floats = array("f", range(1000))
    near.write(memoryview(floats), b"end")
    assert await far.read(4003) == floats.tobytes() + b"end"


async def test_bytes_received_rises_in_the_middle_of_a_read(ends):
    near, far = ends
    assert far.bytes_received == len(b"ping")
    reading = asyncio.create_task(far.read(MIB))
    near.write(bytes(MIB - 1))
    await until(lambda: far.bytes_received == len(b"ping") + MIB - 1)
    assert not reading.done()
    near.write(b"!")
    assert (await reading)[-1:] == b"!"


async def test_a_full_stream_holds_back_its_writer_and_no_other_stream(nodes, ends):
    near, far = ends
    written, draining = await write_until_held_back(near)
    await exchange(nodes[1], nodes[0], "/other", await accepting(nodes[0], "/other"))
    assert await far.read(written) == bytes(written)
    await draining


async def test_last_words_reach_a_reader_that_is_still_writing(ends):
    near, far = ends
    words = random.Random(0).randbytes(4 * MIB)
    near.write(words)
    near.close()
    heard = bytearray()
    while len(heard) < len(words):
        far.write(b"heartbeat")
        heard += await far.read(MIB // 16)
        await asyncio.sleep(0.001)
    assert heard == words
    with pytest.raises(ConnectionError):
        await far.read(1)


async def test_a_stream_closed_as_soon_as_it_is_written_delivers(nodes):
    listener, dialler = nodes
    streams = await accepting(listener, PROTOCOL)
    for number in range(50):
        near = await dialler.transport.open(listener.transport.contact, PROTOCOL)
        near.write(bytes([number]))
        near.close()
        assert await (await streams.get()).read(1) == bytes([number])


@pytest.mark.parametrize("network", ["libp2p"], indirect=True)
async def test_last_words_get_a_head_start_on_the_end_of_their_stream(ends, monkeypatch):
    monkeypatch.setattr("collabopt.net.stream._END_DELAY", 3600)
    near, far = ends
    near.write(b"last")
    near.close()
    assert await far.read(4) == b"last"
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(far.read(1), 0.2)
    far.reset()
    await until(lambda: not near.is_flushing)


async def test_closing_fails_the_waiting_calls_and_all_later_ones(ends):
    near, _ = ends
    reading = asyncio.create_task(near.read(1))
    _, draining = await write_until_held_back(near)
    near.close()
    near.close()
    near.write(b"ignored")
    for call in reading, draining, near.read(1), near.drain():
        with pytest.raises(ConnectionError):
            await call


async def test_a_message_that_is_cut_short_is_a_failure(ends):
    near, far = ends
    near.write(b"half")
    near.close()
    with pytest.raises(ConnectionError):
        await far.read(8)


async def test_a_writer_learns_that_the_other_end_has_closed(ends):
    near, far = ends
    far.close()
    with pytest.raises(ConnectionError):
        for _ in range(1024):
            near.write(bytes(MIB))
            await near.drain()


async def test_a_protocol_is_served_only_while_it_has_its_one_listener(nodes):
    listener, dialler = nodes

    async def is_refused():
        with pytest.raises(ConnectionError):
            await dialler.transport.open(listener.transport.contact, PROTOCOL)

    await is_refused()
    streams = asyncio.Queue()
    stop = await listener.transport.listen(PROTOCOL, streams.put_nowait)
    with pytest.raises(ConfigError):
        await listener.transport.listen(PROTOCOL, streams.put_nowait)
    near, far = await exchange(dialler, listener, PROTOCOL, streams)

    await stop()
    with pytest.raises(ConnectionError):
        # The refusal may come with the first read, if the opener still remembers the protocol.
        await (await dialler.transport.open(listener.transport.contact, PROTOCOL)).read(1)
    near.write(b"still open")
    assert await far.read(10) == b"still open"

    streams = await accepting(listener, PROTOCOL)
    await stop()  # The old function has no hold on the new listener.
    await exchange(dialler, listener, PROTOCOL, streams)


@pytest.mark.parametrize("network", ["libp2p"], indirect=True)
async def test_a_peer_holds_the_streams_of_a_thousand_volunteers(nodes):
    """libp2p's own limits, were they on, would refuse all but a hundred from one peer."""
    allow_many_streams()
    listener, dialler = nodes
    streams = await accepting(listener, PROTOCOL)
    pairs = [await exchange(dialler, listener, PROTOCOL, streams) for _ in range(2500)]
    for number, (near, _) in enumerate(pairs):
        near.write(number.to_bytes(2))
    assert [int.from_bytes(await far.read(2)) for _, far in pairs] == list(range(len(pairs)))


async def test_peers_open_many_streams_to_each_other_at_once(network, nodes):
    pair = nodes[1], await network.add()
    queues = [await accepting(node, PROTOCOL) for node in pair]
    # Each drops its end, or one could open its streams on a connection that the other has just closed.
    for node, other in pair, pair[::-1]:
        await node.transport.disconnect(other.transport.contact.id)

    async def call(dialler, listener, number):
        stream = await dialler.transport.open(listener.transport.contact, PROTOCOL)
        stream.write(bytes([number]))
        return (await stream.read(1))[0]

    async def echo(streams):
        for _ in range(40):
            stream = await streams.get()
            stream.write(await stream.read(1))

    calls = [call(*pair[::step], number) for step in (1, -1) for number in range(40)]
    assert (await asyncio.gather(*calls, *map(echo, queues)))[:80] == [*range(40), *range(40)]


@pytest.mark.parametrize("network", ["libp2p"], indirect=True)
async def test_a_connection_that_ends_just_before_a_stream_opens_is_made_again(nodes, monkeypatch):
    listener, dialler = nodes

    async def find_it_gone(peer_id, _):
        monkeypatch.undo()
        await dialler.transport.disconnect(peer_id)
        await listener.transport.disconnect(dialler.transport.contact.id)
        raise ConnectionError("connection failed")

    monkeypatch.setattr(dialler.transport._control, "open_stream", find_it_gone)
    await exchange(dialler, listener, PROTOCOL, await accepting(listener, PROTOCOL))


async def test_an_outbound_only_peer_is_reached_over_the_connection_that_it_made(network):
    public, hidden = await network.add(), await network.add(outbound_only=True)
    assert hidden.transport.contact.addresses == ()
    assert not await public.transport.dialable(hidden.transport.contact)
    await exchange(hidden, public, PROTOCOL, await accepting(public, PROTOCOL))
    await exchange(public, hidden, PROTOCOL, await accepting(hidden, PROTOCOL))

    other = await network.add(outbound_only=True)
    with pytest.raises(ConnectionError):
        await other.transport.open(hidden.transport.contact, PROTOCOL)


async def test_a_peer_that_leaves_ends_its_streams_and_cannot_be_dialled(network, nodes, ends):
    listener, dialler = nodes
    assert await dialler.transport.dialable(listener.transport.contact)
    await network.remove(listener)
    with pytest.raises(ConnectionError):
        await ends[0].read(1)
    with pytest.raises(ConnectionError):
        await dialler.transport.open(listener.transport.contact, PROTOCOL)
    assert not await dialler.transport.dialable(listener.transport.contact)


async def test_disconnecting_ends_the_streams_and_the_next_open_dials_afresh(nodes):
    listener, dialler = nodes
    streams = await accepting(listener, PROTOCOL)
    ends = await exchange(dialler, listener, PROTOCOL, streams)
    await dialler.transport.disconnect(listener.transport.contact.id)
    for end in ends:
        with pytest.raises(ConnectionError):
            await end.read(1)
    await exchange(dialler, listener, PROTOCOL, streams)


async def test_a_forged_contact_is_refused_and_does_no_harm(nodes):
    listener, dialler = nodes
    streams = await accepting(listener, PROTOCOL)
    for contact in (
        Contact(id=unknown_peer_id(), addresses=listener.transport.contact.addresses),
        Contact(id=unknown_peer_id(), addresses=("no address",)),
        Contact(id="not-an-id"),
    ):
        with pytest.raises(ConnectionError):
            await dialler.transport.open(contact, PROTOCOL)
        await dialler.transport.disconnect(contact.id)
    await exchange(dialler, listener, PROTOCOL, streams)
