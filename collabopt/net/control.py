"""The daemon's control protocol: protobuf messages, each after its length, on Unix sockets."""

import asyncio
import logging
import os
import socket
import tempfile
import uuid
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from collabopt._util.files import ScratchFolder
from collabopt._util.forks import not_inherited
from collabopt._util.rate_limit import RateLimit
from collabopt._util.tasks import Tasks
from collabopt.net.addresses import Address, peer_id_bytes, peer_id_text
from collabopt.net.hivemind_adapter import daemon_messages as pb
from collabopt.net.hivemind_adapter import pack_address, unpack_address
from collabopt.net.platforms import OPEN_FILES
from collabopt.net.stream import SocketStream

log = logging.getLogger(__name__)

DIAL_TIMEOUT = 5
# The daemon keeps its own deadlines. This one is for a daemon that is frozen.
_REPLY_TIMEOUT = DIAL_TIMEOUT + 2
CallHandler = Callable[[str, bytes], Awaitable[bytes]]
# The daemon drops the connection, and so exits, at a message of 4 MiB.
_LARGEST_BODY = 4 * 1024**2 - 4096
_DAEMON_DOWN = "this peer's own network daemon is not running"


def send_message(stream: SocketStream, message: Any) -> None:
    body = message.SerializeToString()
    header, size = bytearray(), len(body)
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    header.append(size)
    stream.write(header, body)


async def read_message(stream: SocketStream, message_type: Any) -> Any:
    size = shift = 0
    while (byte := (await stream.read(1))[0]) & 0x80:
        size |= (byte & 0x7F) << shift
        shift += 7
    return message_type.FromString(bytes(await stream.read(size | byte << shift)))


class Control:
    """Requests to whichever daemon listens in the folder, and the streams that it hands over.

    Every failure is a `ConnectionError`, with the daemon's own words if it gave any.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / "control"
        self._inbox_path = folder / "inbox"
        self._inbox: socket.socket | None = None
        self._streams: set[SocketStream] = set()
        self._tasks = Tasks()

    def accept_streams(self, dispatch: Callable[[str, SocketStream], None]) -> None:
        """Pass each incoming stream to `dispatch`, with its protocol."""
        self._inbox = not_inherited(socket.socket(socket.AF_UNIX))
        self._inbox.bind(str(self._inbox_path))
        self._inbox.listen(socket.SOMAXCONN)
        self._inbox.setblocking(False)
        self._tasks.spawn(self._accept(self._inbox, dispatch))

    async def identify(self) -> tuple[str, list[Address]]:
        """The daemon's peer id, and the addresses that it believes it has."""
        reply = (await self._ask(type=pb.Request.IDENTIFY)).identify
        return peer_id_text(reply.id), list(filter(None, map(unpack_address, reply.addrs)))

    async def connected_peers(self) -> set[bytes]:
        return {peer.id for peer in (await self._ask(type=pb.Request.LIST_PEERS)).peers}

    async def is_connected(self, peer_id: str) -> bool:
        return peer_id_bytes(peer_id) in await self.connected_peers()

    async def connect(self, peer_id: str, addresses: Iterable[Address]) -> None:
        try:
            packed = [pack_address(str(address)) for address in addresses]
        except (ValueError, LookupError):
            raise ConnectionError("its address is of a kind that cannot be dialled") from None
        request = pb.ConnectRequest(peer=peer_id_bytes(peer_id), addrs=packed, timeout=DIAL_TIMEOUT)
        await self._ask(type=pb.Request.CONNECT, connect=request)

    async def disconnect(self, peer_id: str) -> None:
        request = pb.DisconnectRequest(peer=peer_id_bytes(peer_id))
        await self._ask(type=pb.Request.DISCONNECT, disconnect=request)

    async def add_handler(self, protocol: str) -> None:
        request = pb.StreamHandlerRequest(addr=self._inbox_address, proto=[protocol], balanced=False)
        await self._ask(type=pb.Request.STREAM_HANDLER, streamHandler=request)

    async def remove_handler(self, protocol: str) -> None:
        request = pb.RemoveStreamHandlerRequest(addr=self._inbox_address, proto=[protocol])
        await self._ask(type=pb.Request.REMOVE_STREAM_HANDLER, removeStreamHandler=request)

    async def remove_built_in_handler(self, protocol: str) -> None:
        """The daemon removes only handlers that we added, so ours replaces its own first."""
        await self.add_handler(protocol)
        await self.remove_handler(protocol)

    async def open_stream(self, peer_id: str, protocol: str) -> SocketStream:
        request = pb.StreamOpenRequest(peer=peer_id_bytes(peer_id), proto=[protocol], timeout=DIAL_TIMEOUT)
        stream, reply = await self._exchange(type=pb.Request.STREAM_OPEN, streamOpen=request)
        _introduce(stream, reply.streamInfo)
        return stream

    async def open_call_channel(self) -> SocketStream:
        stream, _ = await self._exchange(type=pb.Request.PERSISTENT_CONN_UPGRADE)
        return stream

    async def flush(self) -> None:
        """Wait until the daemon has taken the last bytes of every closed stream."""
        while any(stream.is_flushing for stream in self._streams):
            await asyncio.sleep(0.005)

    def abort_streams(self, cause: str) -> None:
        for stream in list(self._streams):
            stream.abort(cause)

    async def close(self) -> None:
        await self._tasks.aclose()
        self.abort_streams("this peer has shut down")
        if self._inbox is not None:
            self._inbox.close()

    @property
    def _inbox_address(self) -> bytes:
        return pack_address(f"/unix{self._inbox_path}")

    async def _ask(self, **request: Any) -> Any:
        stream, reply = await self._exchange(**request)
        stream.abort("the request is answered")
        return reply

    async def _exchange(self, **request: Any) -> tuple[SocketStream, Any]:
        """A new socket, left open, and the reply that came on it."""
        with ExitStack() as on_failure:
            try:
                async with asyncio.timeout(_REPLY_TIMEOUT):
                    stream = await self._dial_daemon()
                    on_failure.callback(stream.abort, "the request failed")
                    send_message(stream, pb.Request(**request))
                    reply = await read_message(stream, pb.Response)
            except OSError as error:
                raise ConnectionError("this peer's own network daemon does not answer") from error
            if reply.type == pb.Response.ERROR:
                raise ConnectionError(reply.error.msg)
            on_failure.pop_all()
        return stream, reply

    async def _dial_daemon(self) -> SocketStream:
        sock = not_inherited(socket.socket(socket.AF_UNIX))
        try:
            sock.setblocking(False)
            # A Unix socket connects at once or, when the listener's queue is full, not at all.
            while True:
                with suppress(BlockingIOError):
                    sock.connect(str(self.path))
                    return self._adopt(sock)
                await asyncio.sleep(0.01)
        except BaseException:
            sock.close()
            raise

    def _adopt(self, sock: socket.socket) -> SocketStream:
        stream = SocketStream(sock, self._streams.discard)
        self._streams.add(stream)
        return stream

    async def _accept(self, inbox: socket.socket, dispatch: Callable[[str, SocketStream], None]) -> None:
        async def receive(stream: SocketStream) -> None:
            info = await read_message(stream, pb.StreamInfo)
            _introduce(stream, info)
            dispatch(info.proto, stream)

        loop, warnings = asyncio.get_running_loop(), RateLimit(1, 60.0)
        while True:
            try:
                sock, _ = await loop.sock_accept(inbox)
            except OSError as error:  # out of descriptors, until some stream ends
                if warnings.allows("", loop.time()):
                    log.warning("Cannot take more streams (%s). Run under `ulimit -n %d`.", error, OPEN_FILES)
                await asyncio.sleep(0.1)
            else:
                self._tasks.spawn(receive(self._adopt(sock)))


def _introduce(stream: SocketStream, info: Any) -> None:
    address = unpack_address(info.addr)
    stream.remote = peer_id_text(info.peer)
    stream.remote_ip = address.host if address and "p2p-circuit" not in address.layers else None
    stream.bytes_received = stream.unread  # The daemon's own words do not count.


def socket_folder() -> ScratchFolder:
    """For a daemon's sockets, whose paths hold 104 bytes on macOS. The names below this one take about 40."""
    parent = Path(tempfile.gettempdir())
    return ScratchFolder(parent if len(os.fsencode(parent)) <= 60 else Path("/tmp"), "collabopt-p2pd-")


class Calls:
    """Calls to and from other peers. Handlers are kept from one daemon to the next.

    They share one lasting connection, which is also the lifeline: the daemon exits when it closes, and it
    closes when the daemon dies.
    """

    def __init__(self, control: Control) -> None:
        self._control = control
        self._channel: SocketStream | None = None
        self._handlers: dict[str, CallHandler] = {}
        self._replies: dict[bytes, asyncio.Future[Any]] = {}
        self._tasks = Tasks()
        self.detached = asyncio.Event()

    async def attach(self) -> None:
        """Connect to a new daemon. `detached` is set when that one is gone."""
        await self._tasks.aclose()
        self._tasks = Tasks()
        self._channel = await self._control.open_call_channel()
        self.detached.clear()
        self._tasks.spawn(self._receive(self._channel))
        for name in list(self._handlers):
            await self._register(name)

    async def serve(self, name: str, handler: CallHandler) -> None:
        self._handlers[name] = handler
        await self._register(name)

    async def call(self, peer_id: str, name: str, request: bytes) -> bytes:
        """The peer's reply, or `ConnectionError`. The caller sets the deadline."""
        if len(request) > _LARGEST_BODY:
            raise ConnectionError("the request is too large")
        call = pb.CallUnaryRequest(peer=peer_id_bytes(peer_id), proto=name, data=request)
        reply = (await self._exchange(callUnary=call)).callUnaryResponse
        if not reply.HasField("response"):
            raise ConnectionError(reply.error[:200].decode(errors="replace") or "the call was dropped")
        return bytes(reply.response)

    async def close(self) -> None:
        await self._tasks.aclose()

    async def _register(self, name: str) -> None:
        await self._exchange(addUnaryHandler=pb.AddUnaryHandlerRequest(proto=name, balanced=False))

    async def _exchange(self, **request: Any) -> Any:
        if self._channel is None:
            raise ConnectionError(_DAEMON_DOWN)
        call_id = uuid.uuid4().bytes
        self._replies[call_id] = asyncio.get_running_loop().create_future()
        self._send(call_id, **request)
        try:
            reply = await self._replies[call_id]
        except asyncio.CancelledError:
            self._send(call_id, cancel=pb.Cancel())
            raise
        finally:
            del self._replies[call_id]
        if reply.HasField("daemonError"):
            raise ConnectionError(reply.daemonError.message)
        return reply

    def _send(self, call_id: bytes, **content: Any) -> None:
        if self._channel is not None:
            send_message(self._channel, pb.PersistentConnectionRequest(callId=call_id, **content))

    async def _receive(self, channel: SocketStream) -> None:
        try:
            while True:
                message = await read_message(channel, pb.PersistentConnectionResponse)
                if message.HasField("requestHandling"):
                    self._tasks.spawn(self._answer(message.callId, message.requestHandling))
                elif (reply := self._replies.get(message.callId)) is not None and not reply.done():
                    reply.set_result(message)
        finally:
            self._channel = None
            channel.abort(_DAEMON_DOWN)
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(ConnectionError(_DAEMON_DOWN))
            self.detached.set()

    async def _answer(self, call_id: bytes, request: Any) -> None:
        try:
            body = await self._handlers[request.proto](peer_id_text(request.peer), request.data)
        except Exception as error:  # A bad request costs its sender the call, whatever it trips over.
            log.debug("Refused a call of %s: %r", request.proto, error)
            reply = pb.CallUnaryResponse(error=b"the request was refused")
        else:
            fits = len(body) <= _LARGEST_BODY
            reply = pb.CallUnaryResponse(response=body) if fits else pb.CallUnaryResponse(error=b"too large")
        self._send(call_id, unaryResponse=reply)
