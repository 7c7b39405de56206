"""A byte stream on one of the daemon's Unix sockets: the hot path of every round.

It drives the socket itself because an asyncio transport closes both directions when a write fails. That
would lose a peer's last words whenever a heartbeat of ours crossed them.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from math import inf

from collabopt._util.forks import not_inherited
from collabopt.net.interfaces import Bytes

_READ_AHEAD = 64 * 1024
_SOCKET_BUFFER = 512 * 1024
_HIGH_WATER = 256 * 1024
_PARTS_PER_SEND = 64
# How long a closed stream keeps its socket while the other end takes nothing.
_LINGER = 30.0
# About once in 5,000 closes on a busy machine, the daemon resets the stream instead. The other daemon then
# drops what it has not passed on, so the last bytes get a head start.
_END_DELAY = 0.05


class SocketStream:
    """A `Stream`. Bytes go from the kernel to the reader's buffer, and from the writer's to the kernel."""

    def __init__(self, sock: socket.socket, on_release: Callable[["SocketStream"], None]) -> None:
        self.remote = ""
        self.remote_ip: str | None = None
        self.bytes_received = 0
        self._loop = asyncio.get_running_loop()
        self._socket = not_inherited(sock)
        self._descriptor = sock.fileno()
        self._on_release = on_release
        sock.setblocking(False)
        with suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)

        # Unread bytes are _ahead[_start:_end]. While a read waits there are none, and _wanted is its gap.
        self._ahead = memoryview(bytearray(_READ_AHEAD))
        self._start = self._end = 0
        self._wanted: memoryview | None = None
        self._reader: asyncio.Future[None] | None = None
        self._receiving = False

        self._queue: deque[memoryview] = deque()
        self._queued = 0
        self._sending = False
        self._sent_at = -inf
        self._writable = True
        self._has_room = asyncio.Event()

        self._failure: str | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._released = False
        self._start_receiving()

    async def read(self, size: int) -> bytearray:
        start, available = self._start, self._end - self._start
        if size <= available:
            self._start += size
            return bytearray(self._ahead[start : start + size])
        if self._failure is not None:
            raise ConnectionError(self._failure)
        data = bytearray(size)
        data[:available] = self._ahead[start : self._end]
        self._start = self._end = 0
        self._wanted = memoryview(data)[available:]
        self._reader = self._loop.create_future()
        self._start_receiving()
        try:
            await self._reader
        finally:
            self._wanted = self._reader = None
        return data

    def write(self, *parts: Bytes, more: bool = False) -> None:
        if not self._writable:
            return
        for part in parts:
            view = memoryview(part)
            if view.nbytes:
                self._queue.append(view.cast("B"))
                self._queued += view.nbytes
        if self._queue and not self._sending and not more:
            self._send()

    async def drain(self) -> None:
        while self._writable and self._queued > _HIGH_WATER:
            self._has_room.clear()
            await self._has_room.wait()
        if not self._writable:
            raise ConnectionError(self._failure or "the other end closed the stream")

    def close(self) -> None:
        self._start = self._end = 0
        if self._released or self._linger is not None:
            return
        self._fail("the stream is closed")
        # The socket stays open, and its input is thrown away, until the daemon closes its end. Were we to
        # close first, the daemon would reset the stream and drop what it had not yet passed on.
        self._extend_linger()
        self._start_receiving()
        if not self._queue:
            self._send_end()
        elif not self._sending:
            self._send()

    def reset(self) -> None:
        self._start = self._end = 0
        self.abort("the stream is closed")

    def abort(self, cause: str) -> None:
        """Give up the socket and what is queued. Bytes that have arrived can still be read."""
        if self._released:
            return
        self._released = True
        self._fail(cause)
        self._stop_receiving()
        self._stop_sending()
        if self._linger is not None:
            self._linger.cancel()
        self._socket.close()
        self._on_release(self)

    @property
    def unread(self) -> int:
        return self._end - self._start

    @property
    def is_flushing(self) -> bool:
        """Closed, with last bytes that the daemon may not have taken yet."""
        return self._linger is not None and not self._released

    def _fail(self, cause: str) -> None:
        self._failure = self._failure or cause
        self._writable = False
        self._has_room.set()
        self._wanted = None
        if self._reader is not None and not self._reader.done():
            self._reader.set_exception(ConnectionError(self._failure))

    def _receive(self) -> None:
        wanted = self._wanted
        if self._start == self._end or self._linger is not None:
            self._start = self._end = 0
        elif self._end == _READ_AHEAD:
            self._stop_receiving()  # Backpressure: the next read that has to wait starts us again.
            return
        try:
            if wanted is None:
                count = self._socket.recv_into(self._ahead[self._end :])
            else:
                count = self._socket.recvmsg_into((wanted, self._ahead))[0]
        except (BlockingIOError, InterruptedError):
            return
        except OSError:
            count = 0
        if count == 0:
            self.abort("the other end closed the stream")
            return
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            # The daemon has closed with bytes of ours unread. uvloop calls once for a socket in error and
            # then drops it, so we would never see the rest, or the end.
            self._stop_receiving()
            self._loop.call_soon(self._start_receiving)
        self.bytes_received += count
        if wanted is None:
            if self._linger is None:
                self._end += count
        elif count < len(wanted):
            self._wanted = wanted[count:]
        else:
            self._end = count - len(wanted)
            self._wanted = None
            if self._reader is not None and not self._reader.done():
                self._reader.set_result(None)

    def _send(self) -> None:
        queue = self._queue
        try:
            sent = self._socket.sendmsg(islice(queue, _PARTS_PER_SEND))
        except (BlockingIOError, InterruptedError):
            sent = 0
        except OSError:
            self._writable = False
            self._stop_sending()
            return
        self._queued -= sent
        self._sent_at = self._loop.time()
        if sent and self._linger is not None:
            self._extend_linger()
        while queue and sent >= len(queue[0]):
            sent -= len(queue.popleft())
        if not queue:
            self._stop_sending()
            if self._linger is not None:
                self._send_end()
            return
        queue[0] = queue[0][sent:]
        if self._queued <= _HIGH_WATER:
            self._has_room.set()
        if not self._sending:
            self._sending = True
            self._loop.add_writer(self._descriptor, self._send)

    def _send_end(self) -> None:
        def shut_down() -> None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

        self._loop.call_later(max(0.0, self._sent_at + _END_DELAY - self._loop.time()), shut_down)

    def _extend_linger(self) -> None:
        if self._linger is not None:
            self._linger.cancel()
        self._linger = self._loop.call_later(_LINGER, self.abort, "the stream is closed")

    def _start_receiving(self) -> None:
        if not self._receiving and not self._released:
            self._receiving = True
            self._loop.add_reader(self._descriptor, self._receive)

    def _stop_receiving(self) -> None:
        if self._receiving:
            self._receiving = False
            self._loop.remove_reader(self._descriptor)

    def _stop_sending(self) -> None:
        self._queue.clear()
        self._queued = 0
        self._has_room.set()
        if self._sending:
            self._sending = False
            self._loop.remove_writer(self._descriptor)
