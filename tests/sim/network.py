"""A `Transport` in memory, with delay, bandwidth and the ways in which TCP connections fail.

As in libp2p, two hosts share one ordered connection between all their streams, so a heartbeat queues
behind tensors. A partition loses nothing: packets are sent again, ever more rarely, until they
get through or an end gives up.
"""

import asyncio
from collections import Counter, deque
from itertools import count

from collabopt.errors import ConfigError
from collabopt.protocol.contact import Contact

SEGMENT_SECONDS, LARGEST_SEGMENT = 0.02, 32 << 10
WINDOW = 512 << 10
SYSTEM_BUFFER = 256 << 10
RETRANSMIT_SECONDS = 0.2
PACKET = 1460
DIAL_TRIES = 4
"""A second apart."""


class Internet:
    """`clock` has `time` and `call_at`: a timeline, or a real event loop."""

    def __init__(self, clock, random):
        self.clock, self.random = clock, random
        self.segment_seconds = SEGMENT_SECONDS
        """Longer ones are cheaper to simulate, and share a link less evenly."""
        self.write_bytes = 0
        """What a link carries for each segment beside its own bytes. It makes heartbeats cost something."""
        self.hosts = {}
        self.blocked = Counter()
        """By (sender's id, receiver's id), how many faults are in the way."""
        self.tap = lambda stream, parts: stream.transmit(parts)
        self.addresses = (f"/sim/{number}" for number in count())

    def block(self, paths):
        self.blocked.update(paths)

    def unblock(self, paths):
        self.blocked -= Counter(paths)


class Host:
    """One process's transport. `up` and `down` are bytes a second, and `delay` is to the network's middle."""

    def __init__(
        self,
        internet,
        name,
        *,
        address=None,
        reach="open",
        up=12.5e6,
        down=12.5e6,
        delay=0.005,
        jitter=0.2,
        loss=0.0,
        lan=None,
    ):
        """`reach` is "open", "outbound" for one that knows it accepts nothing, or "closed" if it does not.

        A closed host still accepts those on its `lan`. `loss` is the share of packets that its link drops.
        """
        self.internet, self.id, self.identity = internet, name, f"the key of {name}"
        self.address, self.reach = address or next(internet.addresses), reach
        self.contact = Contact(id=name, addresses=() if reach == "outbound" else (self.address,))
        self.up, self.down, self.delay, self.jitter = up, down, delay, jitter
        self.loss, self.lan = loss, lan
        self.up_free = self.down_free = 0.0
        self.state = "up"
        self.ends, self.listeners = {}, {}
        internet.hosts[self.address] = self

    @property
    def streams(self):
        return [stream for ends in self.ends.values() for end in ends for stream in end.streams]

    async def listen(self, protocol, handler):
        if protocol in self.listeners:
            raise ConfigError(f"This peer already serves {protocol}.")
        listener = self.listeners[protocol] = asyncio.get_running_loop(), handler

        async def stop():
            if self.listeners.get(protocol) is listener:
                del self.listeners[protocol]

        return stop

    async def open(self, contact, protocol):
        if not self.ends.get(contact.id):
            host = await self._dial(contact)
            if host.id != contact.id:
                raise ConnectionError("a peer with another id answers there")
            if not self.ends.get(contact.id):
                near, far = _End(self, host), _End(host, self)
                near.far, far.far = far, near
        return await self.ends[contact.id][-1].open(protocol)

    async def dialable(self, contact):
        try:
            await self._dial(contact)
        except ConnectionError:
            return False
        return True

    async def _dial(self, contact):
        hosts, blocked = self.internet.hosts, self.internet.blocked
        if not contact.addresses or contact.addresses[0] not in hosts:
            raise ConnectionError("it has no address that can be dialled from here")
        for _ in range(DIAL_TRIES):
            await asyncio.sleep(2 * (self.delay + hosts[contact.addresses[0]].delay))
            host = hosts[contact.addresses[0]]
            if host.state != "unplugged" and not blocked[self.id, host.id] and not blocked[host.id, self.id]:
                if host.state != "up" or self.state != "up" or not host.accepts(self):
                    raise ConnectionError("connection refused")
                return host
            await asyncio.sleep(1)
        raise ConnectionError("it does not reply")

    def accepts(self, other):
        return self.reach == "open" or (self.lan is not None and self.lan == other.lan)

    async def disconnect(self, peer_id):
        self.reset(peer_id)

    def reset(self, peer_id):
        for end in list(self.ends.get(peer_id, ())):
            end.reset()

    def stop(self, state="killed"):
        """The system of a killed process resets its connections. An "unplugged" one says nothing."""
        self.state, self.listeners = state, {}
        for peer_id in list(self.ends):
            self.reset(peer_id)


class _End:
    """One host's side of a connection, and the packets on their way from it."""

    def __init__(self, host, remote):
        self.host, self.remote, self.far = host, remote, None
        self.streams, self.is_open = {}, True
        self._clock = host.internet.clock
        self._queued, self._flying, self._arrived = deque(), deque(), deque()
        self._busy, self._last_arrival = False, 0.0
        host.ends.setdefault(remote.id, []).append(self)

    @property
    def segment(self):
        size = int(self.host.internet.segment_seconds * min(self.host.up, self.remote.down))
        return min(max(size, 512), LARGEST_SEGMENT)

    async def open(self, protocol):
        stream = Stream(self)
        self.send(0, self.far._accept, stream, protocol)
        try:
            while stream.far is None:
                await stream.changed()
        except BaseException:
            stream.close()
            raise
        return stream

    def _accept(self, theirs, protocol):
        if protocol not in self.host.listeners:
            self.send(0, theirs.end)
            return
        stream, (loop, handler) = Stream(self), self.host.listeners[protocol]
        stream.far, theirs.twin = theirs, stream
        self.send(0, theirs.accepted)
        loop.call_soon(handler, stream)

    def send(self, size, on_arrival, *args):
        if self.is_open:
            self._queued.append((size, on_arrival, args))
            if not self._busy:
                self._pump()

    def withdraw(self, stream):
        """Drop what a stream has queued, but for the bytes that the system has taken by now."""
        kept, taken = deque(), 0
        for packet in self._queued:
            taken += packet[0]
            if taken <= SYSTEM_BUFFER or getattr(packet[1], "__self__", None) is not stream.far:
                kept.append(packet)
        self._queued = kept

    def _pump(self):
        """One segment at a time, so that the connections of a host share its link evenly."""
        self._busy = False
        while self._queued and not self._busy:
            packet = self._queued.popleft()
            sent = self._launch(*packet)
            if packet[0] >= self.segment // 2:
                self._busy = True
                self._clock.call_at(sent, self._pump)

    def _launch(self, size, on_arrival, args):
        host, remote, now = self.host, self.remote, self._clock.time()
        carried = size + host.internet.write_bytes
        host.up_free = max(host.up_free, now) + carried / host.up
        remote.down_free = max(remote.down_free, now) + carried / remote.down
        sent = max(host.up_free, remote.down_free)
        if host.loss or remote.loss:
            sent = max(sent, now + self._seconds_under_loss(size))
        delay = (host.delay + remote.delay) * (1 + host.jitter * host.internet.random.random())
        self._last_arrival = max(self._last_arrival, sent + delay)
        self._flying.append((on_arrival, args))
        self._clock.call_at(self._last_arrival, self._land)
        return sent

    def _seconds_under_loss(self, size):
        """TCP's rate by Mathis's formula, and its back-off while one packet is lost again and again."""
        host, remote = self.host, self.remote
        loss = 1 - (1 - host.loss) * (1 - remote.loss)
        round_trip = 2 * (host.delay + remote.delay)
        seconds = size / PACKET * round_trip * (loss / 1.5) ** 0.5
        # The packets behind a lost one show the gap, so in a burst the first repair needs no timer.
        timer, in_burst = RETRANSMIT_SECONDS + round_trip, size > 3 * PACKET or bool(self._queued)
        while host.internet.random.random() < loss:
            if in_burst:
                in_burst = False
            else:
                seconds += timer
                timer *= 2
        return seconds

    def _land(self):
        self._arrived.append(self._flying.popleft())
        if len(self._arrived) == 1:
            self._deliver(RETRANSMIT_SECONDS)

    def _deliver(self, back_off):
        internet, remote = self.host.internet, self.remote
        if (self.host.id, remote.id) in internet.blocked:
            self._clock.call_at(self._clock.time() + back_off, self._deliver, 2 * back_off)
            return
        while self._arrived:
            on_arrival, args = self._arrived.popleft()
            if self.far.is_open:
                on_arrival(*args)
        if internet.hosts[remote.address] is not remote:
            self._shut()  # the machine is back, and knows nothing of this connection

    def reset(self):
        if self.is_open and self.host.state != "unplugged":
            self._launch(0, self.far._shut, ())
        self._shut()

    def _shut(self):
        if self.is_open:
            self.is_open = False
            self._queued.clear()
            self.host.ends[self.remote.id].remove(self)
            for stream in self.streams:
                stream.end()


class Stream:
    probes = False

    def __init__(self, end):
        self.host, self.remote = end.host, end.remote.id
        self.far = self.twin = None
        self.bytes_received = self._written = self._wanted = 0
        self._connection, self._buffer = end, bytearray()
        self._ended = self._closed = False
        self._waiters = []
        end.streams[self] = None

    async def read(self, size):
        self._wanted += size
        if self.far._written > WINDOW:
            self.far._wake()
        while len(self._buffer) < size or self._closed:
            await self.changed()
        data = self._buffer[:size]
        del self._buffer[:size]
        return data

    def write(self, *parts, more=False):
        if not self._ended:
            self.host.internet.tap(self, parts)

    def transmit(self, parts):
        data, segment = b"".join(parts), self._connection.segment
        self._written += len(data)
        for start in range(0, len(data), segment):
            piece = data[start : start + segment]
            self._connection.send(len(piece), self.far._receive, piece)

    async def drain(self):
        while self._written - min(self.far._wanted, self.far.bytes_received) > WINDOW or self._ended:
            await self.changed()

    def close(self):
        if not self._closed:
            self._closed = True
            self.end()
            del self._connection.streams[self]
            self._connection.send(0, self._closed_there)

    def reset(self):
        self._connection.withdraw(self)
        self.close()

    async def changed(self):
        if self._ended:
            raise ConnectionError("the stream has closed")
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        await waiter

    def _wake(self):
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    # On a packet's arrival

    def accepted(self):
        self.far = self.twin
        self._wake()

    def _receive(self, piece):
        if not self._closed:
            self._buffer += piece
            self.bytes_received += len(piece)
            if self.bytes_received >= self._wanted:
                self._wake()
            if self.far._written > WINDOW:
                self.far._wake()

    def _closed_there(self):
        if (far := self.far or self.twin) is not None:
            far.end()

    def end(self):
        self._ended = True
        self._wake()
