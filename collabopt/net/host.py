"""Everything that a running peer consists of: started in order, kept going, and stopped in reverse."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from itertools import count

from collabopt._util.backoff import backoff
from collabopt._util.tasks import Tasks
from collabopt.errors import CollaboptError, NetworkError
from collabopt.net import reachability
from collabopt.net.addresses import Address, contact_at, contacts_of, widest_first
from collabopt.net.bandwidth import CappedTransport
from collabopt.net.control import Calls, Control, socket_folder
from collabopt.net.daemon import RELAY_PROTOCOL, Daemon, Identity, ListenError, daemon_flags
from collabopt.net.dht import Dht, DhtDirectory
from collabopt.net.hivemind_adapter import DhtNode
from collabopt.net.interfaces import Transport
from collabopt.net.settings import PeerConfig
from collabopt.net.sockets import Unreachable, claim_port
from collabopt.net.transport import WRONG_PEER, Libp2pTransport, short_cause
from collabopt.protocol.contact import Contact

log = logging.getLogger(__name__)

_FLUSH_LIMIT = 0.2
# The daemon gives no sign when bytes that it has taken are on the wire.
_SEND_TIME = 0.03
_LONGEST_RESTART_PAUSE = 30.0
_LISTEN_TRIES = 3
_ROUTER_TIME = 5.0
_RETRY_PAUSE = 0.5
_FIRST_NOTICE = 3.0
_NOTICE_PERIOD = 10.0


class Host:
    """This process's libp2p host. `close` undoes as much as `start` got done."""

    transport: Libp2pTransport
    capped: Transport
    """The transport as runs use it: within the bandwidth caps, if there are any."""
    directory: DhtDirectory
    node: DhtNode

    def __init__(self, config: PeerConfig) -> None:
        self.addresses: list[Address] = []
        self._config = config
        self._listen: list[Address] = []
        self._daemon: Daemon | None = None
        self._cleanup = AsyncExitStack()

    async def start(self) -> None:
        try:
            await self._start_transport()
            await self._join()
        except OSError as error:
            raise NetworkError(
                f"The peer could not start: {error}. "
                "Check that the temporary folder is writable and that descriptors have not run out."
            ) from error
        upkeep = Tasks()
        self._cleanup.push_async_callback(self._flush)
        self._cleanup.push_async_callback(upkeep.aclose)
        upkeep.spawn(self._keep_daemon_running())
        upkeep.spawn(self._keep_table_fresh())

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def _start_transport(self) -> None:
        config, cleanup = self._config, self._cleanup
        self._identity = await Identity.acquire(config.identity_path)
        cleanup.callback(self._identity.release)
        self._listen = [await claim_port(address) for address in config.listen_addresses]
        folder = socket_folder()
        cleanup.callback(folder.remove)
        cleanup.push_async_callback(self._stop_daemon)
        self._control = Control(folder.path)
        cleanup.push_async_callback(self._control.close)
        self._calls = Calls(self._control)
        cleanup.push_async_callback(self._calls.close)
        await self._start_daemon()

        peer_id, _ = await self._control.identify()
        origin = self._identity.origin
        self.transport = Libp2pTransport(self._control, Contact(id=peer_id), origin, config.initial_peers)
        cleanup.push_async_callback(self.transport.close)
        caps = config.upload_mbit, config.download_mbit
        self.capped = CappedTransport(self.transport, *caps) if any(caps) else self.transport
        dial_back = reachability.DialBackService()
        cleanup.push_async_callback(dial_back.close)
        await self.transport.listen(reachability.PROTOCOL, dial_back.accept)

    async def _join(self) -> None:
        config, peer_id = self._config, self.transport.contact.id
        # Several bootstrap peers are often started with one list, which names each of them too.
        self._initial_peers = [peer for peer in contacts_of(config.initial_peers) if peer.id != peer_id]
        self.node = await DhtNode.create(
            peer_id, self._calls, self._control.connected_peers, client_mode=bool(config.client_mode)
        )
        self._dht = Dht(self.node, self.transport, self._initial_peers)
        self._cleanup.push_async_callback(self._dht.close)
        self.directory = DhtDirectory(self._dht)
        witness = None
        if self._initial_peers:
            witness = await first_to_answer(self._initial_peers, self._dht.greet, config.startup_timeout)
        await self._settle_addresses(witness)
        await self._dht.refresh()

    async def _settle_addresses(self, witness: Contact | None) -> None:
        config = self._config
        if config.upnp:
            await self._wait_for_router()
        own = await self._own_addresses()
        usable = own
        if config.client_mode is None and witness is not None:
            usable = await self._checked(own, witness)
            if not usable:
                log.warning(
                    "Other peers cannot connect to this one at %s, so it takes part through outbound "
                    "connections only. That is enough while some peer in the run is reachable. To accept "
                    "connections, open or forward a port, and name it in host_maddrs and announce_maddrs.",
                    ", ".join(map(str, widest_first(own))),
                )
        self.addresses = widest_first(usable)
        self.transport.contact = contact_at(self.transport.contact.id, self.addresses)
        self.node.set_member(bool(usable))

    async def _own_addresses(self) -> list[Address]:
        if self._config.announce_maddrs or not self._listen:
            return list(self._config.announce_maddrs)
        return (await self._control.identify())[1]

    async def _wait_for_router(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ROUTER_TIME):
                while self._listen and not any(address.is_public for address in await self._own_addresses()):
                    await asyncio.sleep(0.25)

    async def _checked(self, addresses: list[Address], witness: Contact) -> list[Address]:
        """With no collabopt peer to ask, the addresses are assumed to work."""
        announced = bool(self._config.announce_maddrs)
        for contact in [witness, *(peer for peer in self._initial_peers if peer != witness)]:
            if await self._control.is_connected(contact.id):
                found = await reachability.reachable_addresses(
                    self.transport, contact, addresses, announced=announced
                )
                if found is not None:
                    return found
        return addresses

    async def _start_daemon(self) -> None:
        for tries_left in reversed(range(_LISTEN_TRIES)):
            flags = daemon_flags(self._config, self._listen)
            try:
                self._daemon = await Daemon.start(self._control.path, self._identity.key, flags)
                break
            except ListenError:  # another program may have taken a port since we found it free
                if not tries_left:
                    raise
                self._listen = [await claim_port(address) for address in self._config.listen_addresses]
        await self._calls.attach()
        if not self._config.use_relay:
            # The daemon relays for anyone, whatever its flags say.
            await self._control.remove_built_in_handler(RELAY_PROTOCOL)

    async def _stop_daemon(self) -> None:
        daemon, self._daemon = self._daemon, None
        if daemon is not None:
            await daemon.stop()

    async def _keep_daemon_running(self) -> None:
        while True:
            await self._calls.detached.wait()
            log.warning("The network daemon has stopped, and is being restarted.")
            for failures in count(1):
                try:
                    await self._restart_daemon()
                    break
                except (CollaboptError, OSError) as error:
                    pause = backoff(failures, 0.5, _LONGEST_RESTART_PAUSE)
                    log.warning("The restart failed, and will be tried again in %g s. %s", pause, error)
                    await asyncio.sleep(pause)

    async def _restart_daemon(self) -> None:
        self._control.abort_streams("this peer's own network daemon stopped")
        await self._stop_daemon()
        before = self._listen
        self._listen = [
            await self._reclaim(*pair) for pair in zip(before, self._config.listen_addresses, strict=True)
        ]
        await self._start_daemon()
        await self.transport.restore_listeners()
        if self._listen != before and self.addresses:
            await self._settle_addresses(None)
        self._dht.start_afresh()
        await self._dht.refresh()

    @staticmethod
    async def _reclaim(used: Address, asked_for: Address) -> Address:
        try:
            return await claim_port(used)
        except NetworkError:
            return await claim_port(replace(used, port=asked_for.port))

    async def _keep_table_fresh(self) -> None:
        while True:
            await asyncio.sleep(self._config.refresh_period)
            await self._dht.prune()
            await self._dht.refresh()

    async def _flush(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_LIMIT):
                await self._control.flush()
        await asyncio.sleep(_SEND_TIME)


async def first_to_answer(
    contacts: Sequence[Contact], greet: Callable[[Contact], Awaitable[None]], timeout: float
) -> Contact:
    """Try all at once, again and again, and say so now and then. `NetworkError` gives each one's cause."""
    failures = dict.fromkeys(contacts, ConnectionError("no reply yet"))

    async def keep_trying(contact: Contact) -> Contact | None:
        while True:
            try:
                await greet(contact)
            except ConnectionError as error:
                failures[contact] = error
                if str(error) == WRONG_PEER:
                    return None  # Waiting cannot mend that.
                await asyncio.sleep(_RETRY_PAUSE)
            else:
                return contact

    async def show_the_wait() -> None:
        await asyncio.sleep(_FIRST_NOTICE)
        while True:
            log.warning(
                "Waiting for an initial peer, for up to %.0f s in all:\n%s", timeout, _listed(failures)
            )
            await asyncio.sleep(_NOTICE_PERIOD)

    tasks = Tasks()
    tasks.spawn(show_the_wait())
    try:
        async with asyncio.timeout(timeout):
            for attempt in asyncio.as_completed([tasks.spawn(keep_trying(contact)) for contact in contacts]):
                if (contact := await attempt) is not None:
                    return contact
    except TimeoutError:
        pass
    finally:
        await tasks.aclose()
    raise NetworkError(
        f"None of the initial peers could be reached:\n{_listed(failures)}\n"
        "Check that one of them is running, and that this is the address it printed. "
        "If it is only slow to start, raise startup_timeout."
    )


def _listed(failures: dict[Contact, ConnectionError]) -> str:
    lines = []
    for contact, error in failures.items():
        causes = error.causes if isinstance(error, Unreachable) else {}
        for address in contact.addresses:
            lines.append(f"  {address}/p2p/{contact.id}: {causes.get(address) or short_cause(error)}")
    return "\n".join(lines)
