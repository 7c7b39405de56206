"""What members sign, so that volunteers can pass it on, and a false chunk can be pinned on one of them.

A round's statements name the plan, whose id covers the run's history, the attempt and every member's key.
"""

from collections.abc import Mapping, Sequence

import msgpack
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from collabopt.admission.keys import is_signed
from collabopt.protocol.messages import Manifest, Sealed, Shown
from collabopt.protocol.records import Plan, Seat, digest_of
from collabopt.swarm.allreduce.combine import Input
from collabopt.swarm.rpc.link import Payload


class Signer:
    """A member's key for as long as it runs. Its stream to the coordinator ties that to its id."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        key = Ed25519PrivateKey.from_private_bytes(blake3(b"key", key=secret).digest())
        self.public = key.public_key().public_bytes_raw()
        self.sign = key.sign

    def seal(self, plan: Plan, chunk: int, result: Payload) -> Sealed:
        """As the trusted reducer."""
        return Sealed(signature=self.sign(sealed(plan, chunk, digest_of([result]))))

    def endorse(self, plan: Plan, chunk: int, result: Payload, seal: bytes) -> Sealed:
        """As a volunteer that passes it on."""
        return Sealed(signature=seal, carrier=self.sign(carried(plan, chunk, digest_of([result]), seal)))

    def draw(self, *about: object) -> float:
        """Between 0 and 1. The same for the same question, and nobody else can foresee it."""
        return int.from_bytes(blake3(msgpack.packb(about), key=self._secret).digest(6)) / (1 << 48)


def is_signed_by(seat: Seat, statement: bytes, signature: bytes) -> bool:
    return is_signed(seat.key, statement, signature)


def _statement(purpose: str, *fields: object) -> bytes:
    return bytes(msgpack.packb(["collabopt", 1, purpose, *fields]))


def sent(plan: Plan, chunk: int, digests: Sequence[bytes], magnitude: float) -> bytes:
    """A contributor's, over each piece, so that an audit need not fetch the others."""
    return _statement("sent", plan.id, chunk, digests, magnitude)


def received(plan: Plan, chunk: int, contributor: str) -> bytes:
    """A volunteer's, that it has that contributor's chunk."""
    return _statement("received", plan.id, chunk, contributor)


def reduced(plan: Plan, chunk: int, digest: bytes, absent: Sequence[int], inputs: bytes) -> bytes:
    """A volunteer's, over its group's result and what it made that from."""
    return _statement("reduced", plan.id, chunk, digest, digest_of([msgpack.packb(absent)]), inputs)


def sealed(plan: Plan, chunk: int, digest: bytes) -> bytes:
    """The trusted reducer's, over the round's result."""
    return _statement("sealed", plan.id, chunk, digest)


def carried(plan: Plan, chunk: int, digest: bytes, seal: bytes) -> bytes:
    """A volunteer's, over what it gives to its group as the round's result."""
    return _statement("carried", plan.id, chunk, digest, seal)


def committed(outline: Plan, digest: bytes, figures: Mapping[str, float]) -> bytes:
    """The coordinator's, over all that a replica applies. `digest` is that of the chunks' digests."""
    return _statement("committed", outline.id, digest_of([outline.packed]), digest, sorted(figures.items()))


def pinned(manifest: Manifest) -> bytes:
    """A donor's, over its snapshot."""
    contents = digest_of([manifest.header]), digest_of(manifest.digests)
    return _statement("pinned", manifest.head.packed, *contents)


def inputs_digest(inputs: Sequence[Input] | Sequence[Shown]) -> bytes:
    """A checked signature stands for the chunk that it covers."""
    return digest_of(each.signature for each in inputs)
