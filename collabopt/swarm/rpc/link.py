"""Messages and chunks between two members, over a stream or within one process."""

import asyncio
from abc import ABC, abstractmethod
from typing import TypeVar

from collabopt.net.interfaces import Bytes, Stream
from collabopt.protocol import framing
from collabopt.protocol.credentials import Grant
from collabopt.protocol.framing import HEADER, MAX_MESSAGE_BYTES, Kind, ProtocolError
from collabopt.protocol.messages import Message, Reduced, Sealed, Signed
from collabopt.protocol.records import Record
from collabopt.swarm.environment import now
from collabopt.swarm.timeouts import PATIENCE

M = TypeVar("M", bound=Record)
Payload = bytearray | memoryview

MAX_FRAMES_PER_TICK = 10_000
"""Pings and messages, not chunks: the plan bounds those."""
_BEFORE_A_CHUNK = Signed, Reduced, Sealed


class PeerError(Exception):
    """Something that another peer did, or failed to do."""

    def __init__(
        self, peer: str, cause: str, *, bad_input: bool = False, silent: bool = False, late: bool = False
    ) -> None:
        super().__init__(f"{short(peer)}: {cause}")
        self.peer = peer
        self.cause = cause
        self.bad_input = bad_input
        self.silent = silent
        self.late = late


def short(peer_id: str) -> str:
    """A peer id for a log line. All ids begin alike, so the end is kept."""
    return peer_id[-8:]


class Link(ABC):
    """One end of a conversation. Sending never blocks or fails; the next `receive` tells of a failure."""

    remote: str
    idle = False
    """While idle, a link sends no heartbeats and expects none."""
    trusted = True
    """Whether the far end may do more than contribute. In a run with no owner, every peer may."""
    grant: Grant | None = None
    """The token that the far end has proved to hold."""
    reading = False
    round_trip = 0.0
    """The shortest seen."""
    echoed = False
    """Until then `round_trip` is that of the greeting, which may have queued behind other links' data."""
    heartbeats_in_a_row = 0
    """Since the last other frame that was read. A stream keeps its order, so no delay can raise it."""
    with_heartbeat: Message | None = None
    """Follows each that we send, in the same turn of the loop."""
    bytes_sent = 0
    _bytes_read = 0
    _asked_at: float | None = None

    @property
    def label(self) -> str:
        """The far end, for a log line, with what an owner needs to revoke its token."""
        return f"{short(self.remote)} (token {self.grant.id.hex()})" if self.grant else short(self.remote)

    @property
    def bytes_received(self) -> int:
        return 0

    @abstractmethod
    def send(self, frame: Message | Bytes) -> None: ...

    @abstractmethod
    def ping(self) -> None: ...

    def expect_echo(self) -> None:
        """The next frame to arrive will be a prompt answer to the one just sent."""
        if self.bytes_received == self._bytes_read:  # or a heartbeat that has been waiting would pass for it
            self._asked_at = now()

    @abstractmethod
    async def next_frame(
        self, *, max_message: int = MAX_MESSAGE_BYTES, max_data: int | None, patience: float | None = None
    ) -> Message | Payload:
        """The next message or chunk. Heartbeats alone keep this waiting for `patience` seconds at most."""

    @abstractmethod
    async def drain(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def reset(self) -> None:
        """Close, and drop what has yet to be sent."""
        self.close()

    async def receive(
        self, *expected: type[M], limit: int = MAX_MESSAGE_BYTES, patience: float | None = None
    ) -> M:
        message = await self.next_frame(max_message=limit, max_data=None, patience=patience)
        if not isinstance(message, expected):
            raise PeerError(self.remote, f"sent {type(message).__name__} out of turn", bad_input=True)
        return message

    async def receive_data(self, limit: int, patience: float | None = None) -> Payload:
        data = await self.next_frame(max_message=0, max_data=limit, patience=patience)
        assert isinstance(data, Payload)
        return data


async def drain(link: Link, patience: float = PATIENCE, *, may_end: bool = False) -> None:
    """A receiver that stops reading must not keep our snapshot or log entries alive.

    With `may_end`, the link's end is left for a read to find, after what came before it.
    """
    try:
        async with asyncio.timeout(patience):
            await link.drain()
    except TimeoutError:
        raise PeerError(link.remote, "stopped reading") from None
    except PeerError:
        if not may_end:
            raise


class WireLink(Link):
    """A link over a stream. `Connections` sends the heartbeats and ends waits on a silent peer."""

    def __init__(self, stream: Stream) -> None:
        self.remote = stream.remote
        self.closed = False
        self.patience: float | None = None
        self.frames_this_tick = 0
        self.longest_gap = 0.0
        """Before a heartbeat, in this tick. A lost packet shows in it."""
        self._stream = stream
        self._verdict = "the connection closed", False
        stream.write(framing.preamble())  # at once, so that no heartbeat can come before it

    @property
    def bytes_received(self) -> int:
        return self._stream.bytes_received

    async def greet(self) -> None:
        """Read the other side's preamble. Raises `VersionError` if it speaks another version."""
        framing.check_preamble(await self._read(framing.PREAMBLE.size))

    def send(self, frame: Message | Bytes) -> None:
        if isinstance(frame, Bytes):
            self._write(Kind.DATA, frame)
        else:
            self._write(Kind.MESSAGE, frame.packed, isinstance(frame, _BEFORE_A_CHUNK))

    def ping(self) -> None:
        self._write(Kind.PING, b"", self.with_heartbeat is not None)
        if self.with_heartbeat is not None:
            self.send(self.with_heartbeat)

    def _write(self, kind: Kind, body: Bytes, more: bool = False) -> None:
        self.bytes_sent += HEADER.size + len(body)
        self._stream.write(HEADER.pack(kind, len(body)), body, more=more)

    async def next_frame(
        self, *, max_message: int = MAX_MESSAGE_BYTES, max_data: int | None, patience: float | None = None
    ) -> Message | Payload:
        self.patience = patience
        try:
            while True:
                since = now()
                header = await self._read(HEADER.size)
                if self._asked_at is not None:
                    self.round_trip = min(self.round_trip, now() - self._asked_at)
                    self._asked_at, self.echoed = None, True
                kind, length = framing.parse_header(header, max_message=max_message, max_data=max_data)
                self.heartbeats_in_a_row = self.heartbeats_in_a_row + 1 if kind is Kind.PING else 0
                if kind is Kind.PING and not self.idle:
                    self.longest_gap = max(self.longest_gap, now() - since)
                body = await self._read(length) if length else bytearray()
                if kind is Kind.DATA:
                    return body
                self.frames_this_tick += 1
                if self.frames_this_tick > MAX_FRAMES_PER_TICK:
                    raise ProtocolError("a flood of messages")
                if kind is Kind.MESSAGE:
                    return framing.parse_message(body)
        except ProtocolError as error:
            raise PeerError(self.remote, f"sent {error}", bad_input=True) from None
        finally:
            self.patience = None

    async def _read(self, size: int) -> bytearray:
        self.reading = True
        self._bytes_read += size
        try:
            return await self._stream.read(size)
        except ConnectionError:
            raise self._failure() from None
        finally:
            self.reading = False

    async def drain(self) -> None:
        try:
            await self._stream.drain()
        except ConnectionError:
            raise self._failure() from None

    def _failure(self) -> PeerError:
        # Made anew: an error that we kept would keep its traceback's frames, and a snapshot with them.
        cause, silent = self._verdict
        return PeerError(self.remote, cause, silent=silent)

    def give_up(self, cause: str, *, silent: bool) -> None:
        self._verdict = cause, silent
        self.reset()

    def close(self) -> None:
        self.closed = True
        self._stream.close()

    def reset(self) -> None:
        self.closed = True
        self._stream.reset()


class LocalLink(Link):
    """A member's link to its own coordinator or reducer: the same conversation, with no copies."""

    def __init__(self, peer_id: str) -> None:
        self.remote = peer_id
        self._inbox: asyncio.Queue[Message | Payload | None] = asyncio.Queue()
        self._other: LocalLink | None = None

    @classmethod
    def pair(cls, peer_id: str) -> tuple["LocalLink", "LocalLink"]:
        near, far = cls(peer_id), cls(peer_id)
        near._other, far._other = far, near
        return near, far

    def send(self, frame: Message | Bytes) -> None:
        if self._other is not None:
            self._other._inbox.put_nowait(bytearray(frame) if isinstance(frame, bytes) else frame)

    async def next_frame(
        self, *, max_message: int = MAX_MESSAGE_BYTES, max_data: int | None, patience: float | None = None
    ) -> Message | Payload:
        frame = await self._inbox.get()
        if frame is None:
            self._inbox.put_nowait(None)
            raise PeerError(self.remote, "the connection closed")
        return frame

    def ping(self) -> None:
        return

    async def drain(self) -> None:
        return

    def close(self) -> None:
        if self._other is not None:
            for end in (self._other, self):
                end._inbox.put_nowait(None)
                end._other = None
