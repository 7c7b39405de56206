"""Tensors between the leader's host memory, where they are whole, and the ranks that hold their parts.

They travel in buckets, so no device holds more than its own parts and two buckets.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from collabopt.node.buckets import BUCKET_BYTES, Bucket, broadcast, cut, pipeline
from collabopt.node.placement import Placement
from collabopt.node.ranks import Ranks

NOTHING = torch.empty(0, device="meta")
"""For the `own` of a rank that holds no part, and for a follower's `whole`."""


class Item(NamedTuple):
    """Every rank lists the same items, in the same order. `own` and `whole` have one dtype."""

    placement: Placement
    own: torch.Tensor
    whole: torch.Tensor


def collect(ranks: Ranks, leader: int, items: Sequence[Item], bucket_bytes: int = BUCKET_BYTES) -> None:
    """Fill the leader's `whole` from the givers' parts."""
    for rank in range(ranks.size):
        given = [item for item in items if rank in item.placement.givers]
        _move(ranks, leader, rank, given, bucket_bytes, to_leader=True)


def deal(ranks: Ranks, leader: int, items: Sequence[Item], bucket_bytes: int = BUCKET_BYTES) -> None:
    """Fill every holder's `own` from the leader's `whole`."""
    everywhere = dict.fromkeys(range(ranks.size))
    common = [item for item in items if item.placement.holders == everywhere]
    parted = [item for item in items if item.placement.holders != everywhere]
    _move(ranks, leader, leader, common, bucket_bytes, to_leader=False)
    broadcast(ranks, [item.own for item in common], leader, bucket_bytes)
    for rank in range(ranks.size):
        held = [item for item in parted if rank in item.placement.holders]
        _move(ranks, leader, rank, held, bucket_bytes, to_leader=False)


def _move(
    ranks: Ranks, leader: int, rank: int, items: Sequence[Item], bucket_bytes: int, *, to_leader: bool
) -> None:
    """Between the leader and one rank, which may be itself."""
    if ranks.rank == leader:
        parts = [item.placement.part(item.whole.detach(), rank) for item in items]
        if rank != leader:
            _pass(ranks, rank, parts, bucket_bytes, sending=not to_leader)
            return
        for part, item in zip(parts, items, strict=True):
            target, source = (part, item.own) if to_leader else (item.own, part)
            if target.numel():
                target.copy_(source)
    elif ranks.rank == rank:
        _pass(ranks, leader, [item.own for item in items], bucket_bytes, sending=to_leader)


def _pass(
    ranks: Ranks, other: int, tensors: Sequence[torch.Tensor], bucket_bytes: int, *, sending: bool
) -> None:
    def start(bucket: Bucket) -> tuple[Any, Callable[[], object]]:
        flat = bucket.flat(ranks.direct_device, filled=sending)
        return ranks.start_direct(flat, other, sending=sending), lambda: sending or bucket.fill_from(flat)

    pipeline(ranks, map(start, cut(tensors, bucket_bytes)), "pass their shards")
