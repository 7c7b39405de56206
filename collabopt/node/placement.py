"""Which ranks hold which part of a tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist

from collabopt.errors import ConfigError
from collabopt.node.ranks import Ranks

Span = tuple[int, int]
"""A start and a length."""


def is_distributed(tensor: torch.Tensor) -> bool:
    """Whether it is a `DTensor`. Importing that class would take a second."""
    return hasattr(type(tensor), "to_local")


def local(tensor: Any) -> torch.Tensor:
    """This rank's part, which shares the tensor's memory."""
    if not is_distributed(tensor):
        return tensor.detach()  # type: ignore[no-any-return]
    with torch.no_grad():
        return tensor.to_local().detach()  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Placement:
    holders: Mapping[int, Span | None]
    """By rank, its part along `dim`, or None if it holds the tensor whole."""
    givers: Sequence[int]
    """Holders whose parts make up the tensor once."""
    dim: int = 0

    @classmethod
    def whole(cls, holders: Sequence[int], leader: int) -> Self:
        return cls(dict.fromkeys(holders), [leader if leader in holders else holders[0]])

    def as_whole(self, leader: int) -> "Placement":
        """For what goes with the tensor and is not cut like it, such as an optimizer's count of steps."""
        return Placement.whole(list(self.holders), leader)

    def part(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        span = self.holders[rank]
        return whole if span is None else whole.narrow(self.dim, *span)


def placement_of(name: str, tensor: Any, ranks: Ranks, leader: int) -> Placement:
    """A plain tensor is whole on every rank. Of a hybrid mesh, the leader's replica is the one that gives."""
    if not is_distributed(tensor):
        return Placement.whole(range(ranks.size), leader)
    members, mesh = dist.get_process_group_ranks(ranks.group), tensor.device_mesh.mesh
    *across, within = tensor.placements
    if not all(p.is_replicate() for p in across) or type(within).__name__ not in ("Shard", "Replicate"):
        raise ConfigError(
            f"{name} is placed as {tensor.placements}. A node can be sharded by fully_shard, on a mesh of "
            "one or two dimensions, and not by tensor parallelism."
        )
    if sorted(mesh.flatten().tolist()) != sorted(members):
        raise ConfigError(
            f"{name} is spread over global ranks {sorted(mesh.flatten().tolist())}, and the node is "
            f"{sorted(members)}. Shard the whole model on one mesh, and pass its ranks as process_group."
        )
    if within.is_replicate():
        return Placement.whole(range(ranks.size), leader)
    replicas = [[members.index(rank) for rank in row] for row in mesh.reshape(-1, mesh.shape[-1]).tolist()]
    spans = _spans(tensor.shape[within.dim], len(replicas[0]))
    holders = {rank: span for replica in replicas for rank, span in zip(replica, spans, strict=True)}
    placement = Placement(holders, next(replica for replica in replicas if leader in replica), within.dim)
    if local(tensor).numel() != placement.part(torch.empty(tensor.shape, device="meta"), ranks.rank).numel():
        raise ConfigError(f"{name} is not cut as fully_shard cuts it. List the mesh's ranks in rising order.")
    return placement


def _spans(length: int, count: int) -> list[Span]:
    """As `torch.chunk` cuts, so the last parts may be short or empty."""
    size = -(-length // count)
    starts = [min(index * size, length) for index in range(count)]
    return [(start, min(size, length - start)) for start in starts]


def owners(sizes: Mapping[str, int], count: int) -> dict[str, int]:
    """Whole tensors, shared out evenly: largest first, each to the rank that has least."""
    loads, chosen = [0] * count, {}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        chosen[name] = rank = loads.index(min(loads))
        loads[rank] += sizes[name]
    return chosen
