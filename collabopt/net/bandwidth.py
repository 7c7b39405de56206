"""A cap on the bytes that a peer's streams move, all together, in each direction."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from collabopt.net.interfaces import Bytes, Stream, StreamHandler, Transport
from collabopt.protocol.contact import Contact

TURN_SECONDS = 0.01
"""Streams take short turns, since one that stood still for long would make its peer look dead."""
BURST_SECONDS = 0.05
"""Unused time that may be made up for, so that late timers cost no bandwidth."""


class Rate:
    """One direction's budget. Bytes are paid for after they have moved, so a heartbeat never queues."""

    def __init__(self, mbit: float) -> None:
        self._per_second = mbit * 1e6 / 8
        self._paid_until = float("-inf")
        self.turn = max(int(self._per_second * TURN_SECONDS), 1)

    def spend(self, size: int) -> float:
        """The seconds for which a stream rests after moving that many bytes."""
        now = asyncio.get_running_loop().time()
        self._paid_until = max(self._paid_until, now - BURST_SECONDS) + size / self._per_second
        return self._paid_until - now


class CappedStream:
    """A `Stream` that rests between turns. A slow reader holds its sender back, once the buffers are full."""

    def __init__(self, stream: Stream, up: Rate | None, down: Rate | None) -> None:
        self.remote = stream.remote
        self._stream = stream
        self._up = up
        self._down = down
        self._taken = 0
        self._queue: deque[memoryview] = deque()
        self._resting = False
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._closed = False

    @property
    def bytes_received(self) -> int:
        if self._down is None:
            return self._stream.bytes_received
        # Arrivals show a live peer, and so does working through a buffer that it has filled.
        return (self._stream.bytes_received + self._taken) // 2

    async def read(self, size: int) -> bytearray:
        if self._down is None:
            return await self._stream.read(size)
        data = bytearray()
        while len(data) < size:
            data += (piece := await self._stream.read(min(size - len(data), self._down.turn)))
            self._taken += len(piece)
            if (rest := self._down.spend(len(piece))) > 0:
                await asyncio.sleep(rest)
        return data

    def write(self, *parts: Bytes, more: bool = False) -> None:
        if self._up is None:
            self._stream.write(*parts, more=more)
        elif not self._closed:
            self._queue.extend(view.cast("B") for part in parts if (view := memoryview(part)).nbytes)
            if not self._resting:
                self._send(self._up)

    def _send(self, up: Rate) -> None:
        self._resting = False
        while self._queue and not self._resting:
            pieces, room = [], up.turn
            while self._queue and room:
                view = self._queue.popleft()
                if len(view) > room:
                    self._queue.appendleft(view[room:])
                pieces.append(view[:room])
                room -= len(pieces[-1])
            self._stream.write(*pieces)
            if (rest := up.spend(up.turn - room)) > 0:
                self._resting = True
                asyncio.get_running_loop().call_later(rest, self._send, up)
        if not self._queue:
            self._flowing.set()

    async def drain(self) -> None:
        if self._queue:
            self._flowing.clear()
            await self._flowing.wait()
        await self._stream.drain()

    def close(self) -> None:
        """Last words go at once, and the other streams pay for them."""
        self._closed = True
        if self._up is not None and self._queue:
            self._up.spend(sum(map(len, self._queue)))
            self._stream.write(*self._queue)
            self._queue.clear()
        self._stream.close()
        self._flowing.set()

    def reset(self) -> None:
        self._closed = True
        self._queue.clear()
        self._stream.reset()
        self._flowing.set()


class CappedTransport:
    """A `Transport` whose streams share the given Mbit/s."""

    def __init__(self, transport: Transport, up: float | None, down: float | None) -> None:
        self._transport = transport
        self._up, self._down = (None if mbit is None else Rate(mbit) for mbit in (up, down))

    @property
    def contact(self) -> Contact:
        return self._transport.contact

    @property
    def identity(self) -> str:
        return self._transport.identity

    async def listen(self, protocol: str, handler: StreamHandler) -> Callable[[], Awaitable[None]]:
        return await self._transport.listen(protocol, lambda stream: handler(self._capped(stream)))

    async def open(self, contact: Contact, protocol: str) -> Stream:
        return self._capped(await self._transport.open(contact, protocol))

    async def dialable(self, contact: Contact) -> bool:
        return await self._transport.dialable(contact)

    async def disconnect(self, peer_id: str) -> None:
        await self._transport.disconnect(peer_id)

    def _capped(self, stream: Stream) -> Stream:
        return CappedStream(stream, self._up, self._down)
