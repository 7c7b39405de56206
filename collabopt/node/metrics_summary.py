"""A tensor as five numbers, in a form that lets the pieces on several ranks be joined by two reductions."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from collabopt.node.ranks import Ranks

CPU_CHUNK, DEVICE_CHUNK = 1 << 17, 1 << 24
"""Values are widened to float64 this many at a time, which bounds the memory that it takes."""


class Summary(NamedTuple):
    """The defaults describe no values at all."""

    squares: float = 0.0
    total: float = 0.0
    size: float = 0.0
    highest: float = -math.inf
    lowest: float = math.inf

    def statistics(self) -> dict[str, float]:
        # What a backend's MAX makes of a NaN depends on the order of the ranks. A sum of squares is NaN
        # exactly when one of the values is.
        spoilt = math.isnan(self.squares)
        return {
            "norm": math.sqrt(self.squares),
            "min": math.nan if spoilt else self.lowest,
            "max": math.nan if spoilt else self.highest,
            "mean": self.total / self.size,
        }


def joined(summaries: Iterable[Summary]) -> Summary:
    squares, totals, sizes, highest, lowest = zip(Summary(), *summaries, strict=True)
    return Summary(sum(squares), sum(totals), sum(sizes), max(highest), min(lowest))


def summarise(tensors: Sequence[torch.Tensor]) -> list[Summary]:
    """It waits for each device once."""
    parts: list[list[Summary]] = [[] for _ in tensors]
    pending: dict[torch.device, tuple[list[tuple[int, int]], list[torch.Tensor]]] = {}
    for index, tensor in enumerate(tensors):
        values, zeros = _values_of(tensor)
        if zeros:
            parts[index].append(Summary(size=zeros, highest=0.0, lowest=0.0))
        for chunk in torch.split(values, CPU_CHUNK if values.is_cpu else DEVICE_CHUNK):
            if chunk.numel():
                wide = (chunk.cpu() if chunk.is_mps else chunk).double()
                owners, numbers = pending.setdefault(wide.device, ([], []))
                owners.append((index, chunk.numel()))
                numbers += [wide.dot(wide), wide.sum(), *wide.aminmax()]
    for owners, numbers in pending.values():
        rows = torch.stack(numbers).view(-1, 4).tolist()
        for (index, size), (squares, total, lowest, highest) in zip(owners, rows, strict=True):
            parts[index].append(Summary(squares, total, size, highest, lowest))
    return [joined(found) for found in parts]


def _values_of(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The stored values, flat and real, and the number of zeros that a sparse tensor leaves out."""
    values = tensor.detach()
    if values.layout != torch.strided:
        values = (values.coalesce() if values.is_sparse else values).values()
    zeros = tensor.numel() - values.numel()
    if values.is_complex():
        values, zeros = torch.view_as_real(values.resolve_conj()), 2 * zeros
    return values.reshape(-1), zeros


def reduced(ranks: Ranks, summaries: Sequence[Summary]) -> list[Summary]:
    """Join each summary with the other ranks'. The sums reach every rank, the extremes only the first."""
    on_host = "cpu:" in dist.get_backend_config(ranks.group)
    sums, extremes = (
        torch.tensor(rows, dtype=torch.float64, device="cpu" if on_host else ranks.device)
        for rows in ([own[:3] for own in summaries], [(own.highest, -own.lowest) for own in summaries])
    )
    group, first = ranks.group, dist.get_global_rank(ranks.group, 0)
    summing = dist.all_reduce(sums, group=group, async_op=True)
    comparing = dist.reduce(extremes, first, dist.ReduceOp.MAX, group=group, async_op=True)
    rows = ranks.wait(summing, "add up metrics", sums), ranks.wait(comparing, "add up metrics", extremes)
    return [Summary(*row, high, -low) for row, (high, low) in zip(*rows, strict=True)]  # type: ignore[call-arg]
