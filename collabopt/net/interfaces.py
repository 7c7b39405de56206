"""All that a swarm needs from a network. Every method is called on the event loop."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from collabopt.protocol.contact import Contact

Bytes = bytes | bytearray | memoryview


class Stream(Protocol):
    """An ordered, authenticated byte stream, for one reader at a time. Failures are `ConnectionError`s."""

    @property
    def remote(self) -> str:
        """The other end's peer id, as proved by its key."""

    @property
    def bytes_received(self) -> int:
        """Rises as bytes arrive, also in the middle of a long `read`."""

    async def read(self, size: int) -> bytearray:
        """Exactly `size` bytes, in a buffer that the caller owns. Close the stream if this is cancelled."""

    def write(self, *parts: Bytes, more: bool = False) -> None:
        """Queue the parts, which must not change afterwards. Does nothing on a closed stream.

        With `more` they may wait for the next write, and so cost no system call or packet of their own.
        """

    async def drain(self) -> None:
        """Wait until little is queued."""

    def close(self) -> None:
        """Close both directions. What was written still reaches a reader; waiting calls fail at once."""

    def reset(self) -> None:
        """Close, and drop what has not left this process. The reader may get any part of the rest."""


StreamHandler = Callable[[Stream], None]
"""Takes ownership of an incoming stream. It must not block."""


class Transport(Protocol):
    """Streams between peers."""

    @property
    def contact(self) -> Contact:
        """This peer as others should dial it: without addresses when it is known to be outbound-only."""

    @property
    def identity(self) -> str:
        """Where this peer's key comes from, in words fit for an error message."""

    async def listen(self, protocol: str, handler: StreamHandler) -> Callable[[], Awaitable[None]]:
        """Accept streams until the returned function is awaited. `ConfigError` if `protocol` is taken."""

    async def open(self, contact: Contact, protocol: str) -> Stream:
        """Open a stream, or raise `ConnectionError` with a short cause within a few seconds.

        A connection that either side has made is used again, so a peer that dialled us can be reached
        even if it has no address. Earlier failures never delay a new try. A peer that has stopped serving
        the protocol may refuse only at the first `read`.
        """

    async def dialable(self, contact: Contact) -> bool:
        """Whether a new connection from here would reach one of the contact's addresses."""

    async def disconnect(self, peer_id: str) -> None:
        """Drop the connections to a silent peer, so that the next `open` dials afresh. Never fails."""


class Directory(Protocol):
    """Introductions. Its answers are hints: they may be stale, partial or forged. No method fails."""

    async def announce(self, run_id: str, contact: Contact) -> None:
        """List this peer under the run, for a minute or more. A `lookup` that starts afterwards sees it."""

    async def withdraw(self, run_id: str, contact: Contact) -> None:
        """Take this peer off the run's list."""

    async def lookup(self, run_id: str) -> list[Contact]:
        """A bounded number of the run's peers, the most recently announced first."""

    async def runs(self) -> list[str]:
        """The runs that have been announced lately."""
