"""Whether others can connect to this peer, found out by asking one of them to try.

The request is a count and that many ports. The other peer dials them at the IP address that the request
came from, and nowhere else, so it cannot be turned on a third party. It replies with that IP address and
a byte for each port.
"""

import asyncio
import ipaddress
import logging
import struct
from collections.abc import Mapping, Sequence, Set
from contextlib import closing
from dataclasses import dataclass

from collabopt._util.tasks import Tasks
from collabopt.net.addresses import Address
from collabopt.net.sockets import PROBE_TIMEOUT, is_own_ip, probe, resolve
from collabopt.net.stream import SocketStream
from collabopt.net.transport import Libp2pTransport
from collabopt.protocol.contact import Contact

log = logging.getLogger(__name__)

PROTOCOL = "/collabopt/dial-back/1"

_MOST_PORTS = 4
_MOST_AT_ONCE = 64
_TIMEOUT = PROBE_TIMEOUT + 5


@dataclass(frozen=True)
class Sighting:
    """The IP address that another peer sees us at, and whether each port that it tried there is open."""

    ip: str
    ports: Mapping[int, bool]


class DialBackService:
    """Dials back for any peer that asks."""

    def __init__(self) -> None:
        self._tasks = Tasks()
        self.close = self._tasks.aclose
        self._slots = asyncio.Semaphore(_MOST_AT_ONCE)

    def accept(self, stream: SocketStream) -> None:
        self._tasks.spawn(self._answer(stream))

    async def _answer(self, stream: SocketStream) -> None:
        with closing(stream):
            async with asyncio.timeout(_TIMEOUT):
                ip, (count,) = stream.remote_ip, await stream.read(1)
                if ip is None or count > _MOST_PORTS:
                    return
                ports = struct.unpack(f"!{count}H", await stream.read(2 * count))
                async with self._slots:
                    causes = await asyncio.gather(*(probe(Address.tcp(ip, port)) for port in ports))
                stream.write(bytes([len(ip)]), ip.encode(), bytes(cause is None for cause in causes))


async def ask_for_dial_back(
    transport: Libp2pTransport, witness: Contact, ports: Sequence[int]
) -> Sighting | None:
    """None if the witness does not say, as a stock hivemind peer cannot."""
    try:
        async with asyncio.timeout(_TIMEOUT):
            with closing(await transport.open(witness, PROTOCOL)) as stream:
                stream.write(struct.pack(f"!B{len(ports)}H", len(ports), *ports))
                (size,) = await stream.read(1)
                ip = ipaddress.ip_address((await stream.read(size)).decode().partition("%")[0])
                results = await stream.read(len(ports))
    except (ConnectionError, TimeoutError, ValueError) as error:
        log.info("Peer %s did not dial back: %r", witness.id, error)
        return None
    return Sighting(str(ip), dict(zip(ports, map(bool, results), strict=True)))


async def reachable_addresses(
    transport: Libp2pTransport, witness: Contact, addresses: Sequence[Address], *, announced: bool
) -> list[Address] | None:
    """The addresses to give out, which are none for an outbound-only peer; None if the witness is silent."""
    ports = list(dict.fromkeys(address.port for address in addresses if address.is_plain_tcp))
    sighting = await ask_for_dial_back(transport, witness, ports[:_MOST_PORTS])
    if sighting is None:
        return None
    ips = await asyncio.gather(*map(resolve, addresses))
    seen_at = {address for address, found in zip(addresses, ips, strict=True) if sighting.ip in found}
    return judge(addresses, sighting, seen_at, announced=announced, translated=not is_own_ip(sighting.ip))


def judge(
    addresses: Sequence[Address],
    sighting: Sighting,
    seen_at: Set[Address],
    *,
    announced: bool,
    translated: bool,
) -> list[Address]:
    """Which addresses survive a sighting. What the witness could not try is given the benefit of the doubt.

    `seen_at` are those at the sighting's IP address; `translated` says that a NAT stands between us.
    """
    closed = {a for a in addresses if a.is_plain_tcp and sighting.ports.get(a.port) is False}
    if announced:
        return [address for address in addresses if not (address in closed and address in seen_at)]
    if open_ports := [port for port, is_open in sighting.ports.items() if is_open]:
        # A forwarded port, or a cloud machine's public address, which no interface here shows.
        outer = [Address.tcp(sighting.ip, port) for port in open_ports] if translated else []
        return list(dict.fromkeys([*outer, *addresses]))
    return [] if closed and (translated or closed & seen_at) else list(addresses)
