"""The `Transport` on libp2p."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from collabopt._util.tasks import Tasks
from collabopt.errors import ConfigError
from collabopt.net.addresses import Address, addresses_of, contacts_of, is_peer_id
from collabopt.net.control import Control
from collabopt.net.sockets import alias_for, first_open, is_own_ip
from collabopt.net.stream import SocketStream
from collabopt.protocol.contact import Contact

log = logging.getLogger(__name__)

WRONG_PEER = "a peer with another id answers there"
# The daemon's words when the other end closed the connection just before a stream was opened on it.
_CONNECTION_GONE = "connection failed"
# What the daemon's many-line errors contain, and what we say instead. The first match counts.
_CAUSES = {
    "peer id mismatch": WRONG_PEER,
    "not supported": "it does not serve this protocol",
    "deadline exceeded": "it does not reply",
    "timeout": "it does not reply",
    "failed to negotiate security": "what answers there is not a libp2p peer",
    "connection refused": "connection refused",
}


def short_cause(error: BaseException) -> str:
    text = str(error)
    known = next((cause for sign, cause in _CAUSES.items() if sign in text), None)
    return known or " ".join(text.split())[:200]


@contextmanager
def _in_our_words() -> Iterator[None]:
    try:
        yield
    except ConnectionError as error:
        raise ConnectionError(short_cause(error)) from error


class Libp2pTransport:
    """Streams through the daemon. It keeps its listeners from one daemon to the next."""

    def __init__(
        self, control: Control, contact: Contact, identity: str, initial_peers: Sequence[Address]
    ) -> None:
        self.contact = contact
        self.identity = identity
        self._control = control
        self._handlers: dict[str, Callable[[SocketStream], None]] = {}
        self._registering = asyncio.Lock()
        self._dials: dict[Contact, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self.close = self._tasks.aclose
        self._initial_peers = set(contacts_of(initial_peers))
        # Whether other peers may be on this machine: unless we joined through other machines only.
        self._shares_machine = not initial_peers or any(map(_is_here, initial_peers))
        control.accept_streams(self._dispatch)

    async def listen(
        self, protocol: str, handler: Callable[[SocketStream], None]
    ) -> Callable[[], Awaitable[None]]:
        if protocol in self._handlers:
            raise ConfigError(
                f"This peer already serves {protocol}. Shut down what uses it, or make another Peer."
            )
        self._handlers[protocol] = handler
        listening = True

        async def stop() -> None:
            nonlocal listening
            if listening:
                listening = False
                del self._handlers[protocol]
                await self._tell_daemon(protocol)

        try:
            await self._tell_daemon(protocol)
        except BaseException:
            del self._handlers[protocol]
            raise
        return stop

    async def open(self, contact: Contact, protocol: str) -> SocketStream:
        try:
            return await self._open(contact, protocol)
        except ConnectionError as error:
            if str(error) != _CONNECTION_GONE:
                raise
        return await self._open(contact, protocol)

    async def connect(self, contact: Contact) -> None:
        """Make sure of a connection to the peer, or raise `ConnectionError`."""
        if not is_peer_id(contact.id):
            raise ConnectionError("its peer id is not valid")
        # Callers share a dial, since one that lifts a back-off cuts its first connection.
        if contact not in self._dials and await self._control.is_connected(contact.id):
            return
        if contact not in self._dials:
            self._dials[contact] = self._tasks.spawn(self._dial(contact))
            self._dials[contact].add_done_callback(lambda _: self._dials.pop(contact))
        dial = self._dials[contact]
        await asyncio.wait([dial])
        if dial.cancelled():
            raise ConnectionError("this peer has shut down")
        dial.result()

    async def dialable(self, contact: Contact) -> bool:
        addresses = self._addresses_to_dial(contact)
        if addresses and not any(address.is_plain_tcp for address in addresses):
            return True  # Only TCP can be tried without the daemon, which would use the old connection.
        try:
            await first_open([address for address in addresses if address.is_plain_tcp])
        except ConnectionError:
            return False
        return True

    async def disconnect(self, peer_id: str) -> None:
        if is_peer_id(peer_id):
            with suppress(ConnectionError):
                await self._control.disconnect(peer_id)

    async def restore_listeners(self) -> None:
        for protocol in list(self._handlers):
            await self._tell_daemon(protocol)

    async def _open(self, contact: Contact, protocol: str) -> SocketStream:
        await self.connect(contact)
        with _in_our_words():
            return await self._control.open_stream(contact.id, protocol)

    async def _tell_daemon(self, protocol: str) -> None:
        # A daemon that is down is told when it is back.
        async with self._registering:
            with suppress(ConnectionError):
                if protocol in self._handlers:
                    await self._control.add_handler(protocol)
                else:
                    await self._control.remove_handler(protocol)

    def _dispatch(self, protocol: str, stream: SocketStream) -> None:
        if protocol not in self._handlers:
            stream.close()
            return
        try:
            self._handlers[protocol](stream)
        except Exception:
            stream.close()
            raise

    def _addresses_to_dial(self, contact: Contact) -> list[Address]:
        """Another machine's loopback address would lead to some port of our own."""
        addresses = addresses_of(contact)
        if contact in self._initial_peers:
            return addresses
        outer = [address for address in addresses if not address.is_loopback]
        return addresses if self._shares_machine and all(map(_is_here, outer)) else outer

    async def _dial(self, contact: Contact) -> None:
        addresses = self._addresses_to_dial(contact)
        if not addresses:
            raise ConnectionError("it has no address that can be dialled from here")
        # A failed dial puts the daemon off an address for minutes, so it is given one that just answered.
        others = [address for address in addresses if not address.is_plain_tcp]
        try:
            address = await first_open([address for address in addresses if address.is_plain_tcp])
        except ConnectionError:
            if not others:
                raise
            with _in_our_words():
                return await self._control.connect(contact.id, others)
        with _in_our_words():
            try:
                await self._control.connect(contact.id, [address])
            except ConnectionError as error:
                if "dial backoff" not in str(error):
                    raise
                await self._lift_back_off(contact.id, address)

    async def _lift_back_off(self, peer_id: str, address: Address) -> None:
        """The daemon also dials on its own, and forgives a failure only when a connection is made.

        So we make one, through an address that it holds nothing against.
        """
        log.debug("Lifting the dial back-off of %s", peer_id)
        async with alias_for(address) as alias:
            await self._control.connect(peer_id, [alias])
            await self._control.disconnect(peer_id)
        await self._control.connect(peer_id, [address])


def _is_here(address: Address) -> bool:
    return address.is_loopback or (address.family.startswith("ip") and is_own_ip(address.host))
