"""Multiaddresses as people paste them and as peers announce them. No network, and no hivemind."""

import ipaddress
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import base58

from collabopt.errors import ConfigError
from collabopt.protocol.contact import Contact

KNOWN_IDS = 4096
"""Kept in both forms. Base 58 is slow, and every reply of the DHT names dozens of peers."""

JOIN_FORM = "/ip4/HOST/tcp/PORT/p2p/PEER_ID"
LISTEN_FORM = "/ip4/HOST/tcp/PORT"

_ADDRESS = re.compile(
    r"/(?P<family>ip4|ip6|dns|dns4|dns6)/(?P<host>[\w.:-]{1,253})/(?P<transport>tcp|udp)/(?P<port>\d{1,5})"
    r"(?P<layers>(?:/(?:quic-v1|quic|ws))?(?:/p2p/\w+/p2p-circuit)?)(?:/(?:p2p|ipfs)/(?P<peer>\w+))?/?",
    re.ASCII,
)
_SEPARATORS = re.compile(r"""[\s,'"`\u2018\u2019\u201c\u201d\[\]]+""")


@dataclass(frozen=True)
class Address:
    """Where a peer listens, and which peer if that is known."""

    family: str
    host: str
    transport: str
    port: int
    layers: str = ""
    peer: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ValueError` with the reason, as a clause."""
        match = _ADDRESS.fullmatch(text)
        if match is None:
            raise ValueError("it is not a multiaddress")
        family, host, transport, port, layers, peer = match.groups()
        if family.startswith("ip"):
            ip = _as_ip(host)
            if ip is None or family != f"ip{ip.version}":
                raise ValueError(f"{host} is not an IPv{family[-1]} address (a name goes after /dns4/)")
            host = str(ip)
        if int(port) > 65535:
            raise ValueError(f"{port} is not a port")
        if peer is not None and not is_peer_id(peer):
            raise ValueError("its peer id is cut short or mistyped")
        return cls(family, host, transport, int(port), layers, peer)

    @classmethod
    def tcp(cls, ip: str, port: int) -> Self:
        return cls("ip6" if ":" in ip else "ip4", ip, "tcp", port)

    def __str__(self) -> str:
        place = f"/{self.family}/{self.host}/{self.transport}/{self.port}{self.layers}"
        return f"{place}/p2p/{self.peer}" if self.peer else place

    @property
    def place(self) -> Self:
        """The address without its peer id."""
        return replace(self, peer=None)

    @property
    def is_plain_tcp(self) -> bool:
        return self.transport == "tcp" and not self.layers

    @property
    def is_loopback(self) -> bool:
        ip = _as_ip(self.host)
        return self.host.lower() == "localhost" if ip is None else ip.is_loopback

    @property
    def is_wildcard(self) -> bool:
        ip = _as_ip(self.host)
        return ip is not None and ip.is_unspecified

    @property
    def is_public(self) -> bool:
        """Whether the internet could route to it. A name is taken to be public."""
        ip = _as_ip(self.host)
        return not self.is_loopback if ip is None else ip.is_global


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_peer_id(text: str) -> bool:
    """A peer id is a multihash in base 58: a short key as it is, or the SHA-256 of a long one."""
    try:
        raw = base58.b58decode(text)
    except ValueError:
        return False
    return len(raw) >= 34 and raw[0] in (0x00, 0x12) and raw[1] == len(raw) - 2


@lru_cache(maxsize=KNOWN_IDS)
def peer_id_text(raw: bytes) -> str:
    return base58.b58encode(raw).decode()


def peer_id_bytes(text: str) -> bytes:
    return base58.b58decode(text)


def parse_initial_peers(value: object) -> tuple[Address, ...]:
    addresses = _parse_option("initial_peers", value, JOIN_FORM)
    for address in addresses:
        if address.peer is None:
            raise _refusal("initial_peers", address, "it has no peer id", JOIN_FORM)
        _require_destination("initial_peers", address, JOIN_FORM)
    return addresses


def parse_host_maddrs(value: object) -> tuple[Address, ...]:
    addresses = _parse_option("host_maddrs", value, LISTEN_FORM)
    for address in addresses:
        if address.family.startswith("dns"):
            reason = "a peer listens on an IP address (a name belongs in announce_maddrs)"
            raise _refusal("host_maddrs", address, reason, LISTEN_FORM)
    return tuple(address.place for address in addresses)


def parse_announce_maddrs(value: object) -> tuple[Address, ...]:
    addresses = _parse_option("announce_maddrs", value, LISTEN_FORM)
    for address in addresses:
        _require_destination("announce_maddrs", address, LISTEN_FORM)
    return tuple(address.place for address in addresses)


def _parse_option(option: str, value: object, form: str) -> tuple[Address, ...]:
    if value is None:
        return ()
    # hivemind's Multiaddr is a mapping of its parts, and stands for one address.
    items = value if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    addresses = []
    for word in filter(None, _SEPARATORS.split(" ".join(map(str, items)))):
        try:
            addresses.append(Address.parse(word))
        except ValueError as reason:
            raise _refusal(option, word, str(reason), _filled_in(form, word)) from None
    return tuple(dict.fromkeys(addresses))


def _filled_in(form: str, word: str) -> str:
    """The full form, with the host and port in their places if `word` is HOST:PORT."""
    match = re.fullmatch(r"(?:\w+://)?([\w.-]+):(\d+)/?", word)
    if match is None:
        return form
    host, port = match.groups()
    return form.replace("/ip4/HOST/tcp/PORT", f"/{'ip4' if _as_ip(host) else 'dns4'}/{host}/tcp/{port}")


def _require_destination(option: str, address: Address, form: str) -> None:
    if address.port == 0 or address.is_wildcard:
        raise _refusal(option, address, "only a definite host and port can be dialled", form)


def _refusal(option: str, found: object, reason: str, form: str) -> ConfigError:
    source = ", as `collabopt bootstrap` prints it" if option == "initial_peers" else ""
    return ConfigError(f"{option} cannot use {str(found)!r}: {reason}. The full form is {form}{source}.")


def contacts_of(addresses: Iterable[Address]) -> list[Contact]:
    """One contact for each peer that the addresses name."""
    places: dict[str, list[Address]] = {}
    for address in addresses:
        if address.peer is not None:
            places.setdefault(address.peer, []).append(address)
    return [contact_at(peer, found) for peer, found in places.items()]


def contact_at(peer_id: str, addresses: Iterable[Address]) -> Contact:
    places = dict.fromkeys(str(address.place) for address in addresses)
    return Contact(id=peer_id, addresses=tuple(places)[:16])


def addresses_of(contact: Contact) -> list[Address]:
    """The contact's addresses that make sense. It came from a stranger, so some may not."""
    addresses = []
    for text in contact.addresses:
        try:
            address = Address.parse(text)
        except ValueError:
            continue
        if address.port and not address.is_wildcard:
            addresses.append(address.place)
    return addresses


def widest_first(addresses: Iterable[Address]) -> list[Address]:
    """Public, then private, then loopback, so that the first is the one to pass on."""
    return sorted(addresses, key=lambda a: (a.is_loopback, not a.is_public, not a.is_plain_tcp))
