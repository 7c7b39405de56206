"""Chunks as they travel: their bytes, their checks and their sizes."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from collabopt.codecs import codec_named
from collabopt.codecs.base import BLOCK_ALIGNMENT, PayloadError
from collabopt.protocol.records import digest_of
from collabopt.protocol.spec import AUTO, Chunk, Layout
from collabopt.swarm.rpc.link import Link, Payload, PeerError

PIECES_WANTED = 64
"""Of the vector. What a liar can spoil before an audit meets it falls with their number, but each
audit costs its chunk a round trip."""

codec_for = lru_cache(maxsize=32)(codec_named)


def as_tensor(payload: Payload) -> torch.Tensor:
    return torch.frombuffer(payload, dtype=torch.uint8) if payload else torch.empty(0, dtype=torch.uint8)


def as_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.numpy().data


async def receive_chunk(link: Link, chunk: Chunk, patience: float) -> Payload:
    """The next chunk from a peer, known to decode to finite values."""
    codec = codec_for(chunk.codec)
    payload = await link.receive_data(codec.max_bytes(chunk.numel), patience)
    try:
        codec.check(as_tensor(payload), chunk.numel)
    except PayloadError as error:
        raise PeerError(link.remote, f"sent {error}", bad_input=True) from None
    return payload


def pieces_of(layout: Layout, chunk: Chunk) -> list[Chunk]:
    """What an audit can check by itself, since every rule goes block by block. A large model's are chunks."""
    if codec_for(chunk.codec).sparse:
        return [chunk]
    size = max(1 << (layout.phases[0][0].numel // PIECES_WANTED).bit_length(), BLOCK_ALIGNMENT)
    starts = range(chunk.start, chunk.stop, size)
    return [chunk._replace(start=start, stop=min(start + size, chunk.stop)) for start in starts]


def split(payload: Payload, pieces: Sequence[Chunk]) -> list[Payload]:
    """A checked chunk as a payload for each of its pieces."""
    if len(pieces) == 1:
        return [payload]
    first, numel = pieces[0], pieces[-1].stop - pieces[0].start
    return [as_bytes(each) for each in codec_for(first.codec).split(as_tensor(payload), numel, first.numel)]


def digests_of(payload: Payload, pieces: Sequence[Chunk]) -> tuple[bytes, ...]:
    return tuple(digest_of([each]) for each in split(payload, pieces))


def norms_chunk(layout: Layout) -> Chunk:
    """How a contributor declares the norm of each block of its vector."""
    return Chunk(0, 0, -(-layout.phases[0][0].numel // BLOCK_ALIGNMENT), "none")


def size_of(layout: Layout, chosen: str, senders: int = 1) -> float:
    """About the bytes of one contribution, or of the result of so many: a sparse one grows with them."""
    total = 0.0
    for section in (section for phase in layout.phases for section in phase):
        name = chosen if section.codec == AUTO else section.codec
        most = codec_for(name).most_result_bytes()
        total += section.numel / BLOCK_ALIGNMENT * min(senders * _bytes_of_a_block(name), most)
    return total


@lru_cache(maxsize=32)
def _bytes_of_a_block(name: str) -> int:
    values = torch.linspace(1, 2, BLOCK_ALIGNMENT, dtype=torch.float32, device="cpu")
    return codec_for(name).encode(values).numel()
