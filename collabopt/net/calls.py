"""Requests with one reply each, carried over one lasting connection to the daemon.

That connection is also the lifeline: the daemon exits when it closes, and it closes when the daemon dies.
"""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from collabopt.net.addresses import peer_id_bytes, peer_id_text
from collabopt.net.control import Control, read_message, send_message
from collabopt.net.hivemind_adapter import daemon_messages as pb
from collabopt.net.stream import SocketStream
from collabopt.net.tasks import Tasks

log = logging.getLogger(__name__)

CallHandler = Callable[[str, bytes], Awaitable[bytes]]

# The daemon drops the connection, and so exits, at a message of 4 MiB.
_LARGEST_BODY = 4 * 1024**2 - 4096
_DAEMON_DOWN = "this peer's own network daemon is not running"


class Calls:
    """Calls to and from other peers. Handlers are kept from one daemon to the next."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._channel: SocketStream | None = None
        self._handlers: dict[str, CallHandler] = {}
        self._replies: dict[bytes, asyncio.Future[Any]] = {}
        self._tasks = Tasks()
        self.detached = asyncio.Event()

    async def attach(self) -> None:
        """Connect to a new daemon. `detached` is set when that one is gone."""
        await self._tasks.cancel()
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
        await self._tasks.cancel()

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
