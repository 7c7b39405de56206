"""The line that a volunteer pastes."""

from dataclasses import dataclass
from typing import Self

from collabopt.admission import lines
from collabopt.admission.keys import OwnedRun
from collabopt.errors import ConfigError

MAX_ADDRESSES = 16
_LONGEST_ADDRESS = 512
_PEER = "/p2p/"


@dataclass(frozen=True)
class Invite:
    """Where the run's network is, and whose signature counts there. `str` gives the line. It is no secret."""

    run: OwnedRun
    addresses: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "addresses", tuple(dict.fromkeys(self.addresses)))
        if not 0 < len(self.addresses) <= MAX_ADDRESSES:
            raise ConfigError(
                f"An invite needs 1 to {MAX_ADDRESSES} addresses of peers that accept connections, "
                f"and this one has {len(self.addresses)}."
            )
        for address in self.addresses:
            if _PEER not in address or len(address) > _LONGEST_ADDRESS or not address.isprintable():
                raise ConfigError("An invite's addresses must have the form /ip4/HOST/tcp/PORT/p2p/PEER_ID.")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Quotes, line breaks, letter case and words before the invite make no difference."""
        with lines.decoded("invite", text, "The invite") as (name, owner, peers):
            addresses = (place + _PEER + peer for peer, places in peers for place in places)
            return cls(OwnedRun(name, owner), tuple(addresses))

    def __str__(self) -> str:
        # A peer id is longer than the rest of an address, so each is written once.
        peers: dict[str, list[str]] = {}
        for address in self.addresses:
            place, _, peer = address.rpartition(_PEER)
            peers.setdefault(peer, []).append(place)
        return lines.encode("invite", [self.run.name, self.run.owner, list(peers.items())])
