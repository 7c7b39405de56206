"""This process's place on the network."""

import asyncio
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import replace
from typing import Any, Self, TypeVar

from collabopt.errors import NetworkError
from collabopt.net.interfaces import Directory, Transport
from collabopt.net.settings import PeerConfig

Result = TypeVar("Result")
Addresses = str | Iterable[str] | None


class Connection:
    """A running peer, as the optimizers use it. Holding one does not keep the `Peer` alive."""

    def __init__(self, config: PeerConfig) -> None:
        if sys.platform == "win32":
            raise NetworkError(
                "collabopt's network daemon does not run on native Windows. "
                "Install WSL2 (`wsl --install`), and run collabopt inside it."
            )
        # Imported late: they load hivemind, which a rank that never starts its peer has no use for.
        from collabopt.net.host import Host
        from collabopt.net.loop import LoopThread

        self._host = Host(config)
        self._thread = LoopThread(teardown=self._host.close)

    @property
    def transport(self) -> Transport:
        return self._host.transport

    @property
    def directory(self) -> Directory:
        return self._host.directory

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self._thread.loop

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Block until `work` has run on the loop. Ctrl-C cancels it; `NetworkError` if the peer stops."""
        return self._thread.run(work)

    def on_close(self, farewell: Callable[[], Awaitable[object]]) -> Callable[[], None]:
        """Have `farewell` awaited, for 1.2 s at most, before the network goes. Returns the undoing."""
        return self._thread.on_close(farewell)

    def _open(self) -> None:
        self.run(self._host.start())

    def _close(self) -> None:
        self._thread.stop()

    def _addresses(self) -> list[str]:
        return [str(replace(address, peer=self.transport.contact.id)) for address in self._host.addresses]


class Peer:
    """This process's place on the network. It starts on first use, and stops with the process at the latest.

        first = Peer()
        second = Peer(initial_peers=first.addresses)

    Args:
        initial_peers: addresses of running peers, of which one must answer. With none, a new network begins.
        host_maddrs: where to listen. By default loopback, or every interface if an initial peer is elsewhere.
        announce_maddrs: where others should dial, if that is not where this peer listens.
        identity_path: a key file, made if missing, that keeps the peer id over restarts.
        client_mode: True accepts no connections, False trusts that others can connect, None finds out.
        upnp: ask the router to forward the port.
        startup_timeout: seconds to wait for an initial peer.
        **options: `use_relay`, `use_auto_relay` and `refresh_period`, as for `collabopt bootstrap`.
    """

    def __init__(
        self,
        initial_peers: Addresses = (),
        *,
        host_maddrs: Addresses = None,
        announce_maddrs: Addresses = None,
        identity_path: str | os.PathLike[str] | None = None,
        client_mode: bool | None = None,
        upnp: bool = False,
        startup_timeout: float = 45.0,
        **options: Any,
    ) -> None:
        self._config = PeerConfig.checked(
            initial_peers=initial_peers,
            host_maddrs=host_maddrs,
            announce_maddrs=announce_maddrs,
            identity_path=identity_path,
            client_mode=client_mode,
            upnp=upnp,
            startup_timeout=startup_timeout,
            **options,
        )
        self._starting = threading.Lock()
        self._connection: Connection | None = None
        self._stop: Callable[[], object] = lambda: None
        self._shut_down = False

    @property
    def addresses(self) -> list[str]:
        """What to give others as `initial_peers`, the widest reaching first. Empty if outbound-only."""
        return self._connect()._addresses()

    @property
    def peer_id(self) -> str:
        return self._connect().transport.contact.id

    def start(self) -> Self:
        """Join the network now, if not yet joined. A start that failed may be tried again."""
        self._connect()
        return self

    def shutdown(self) -> None:
        """Leave the network for good, within two seconds."""
        self._shut_down = True
        self._stop()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _connect(self) -> Connection:
        with self._starting:
            self._refuse_if_shut_down()
            if self._connection is None:
                connection = Connection(self._config)
                self._stop = weakref.finalize(self, connection._close)
                try:
                    self._refuse_if_shut_down()  # by another thread, while hivemind was loading
                    connection._open()
                except BaseException:
                    self._stop()
                    raise
                self._connection = connection
            return self._connection

    def _refuse_if_shut_down(self) -> None:
        if self._shut_down:
            raise NetworkError("This peer has been shut down. Make a new Peer to join again.")
