"""Ways to combine one chunk from every contributor, so that a minority cannot choose the result.

Both clipping rules give a weighted sum of the contributions, block by block. Its factors follow from the
contributions' inner products alone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray

from collabopt.codecs.base import BLOCK_ALIGNMENT
from collabopt.codecs.blocks import ceil_div

Floats = NDArray[numpy.float64]
Products = Callable[[Floats], Floats]
"""For each block, the inner product of every contribution with the sum that has these factors."""

BLOCK = BLOCK_ALIGNMENT
NORM_MULTIPLE = 1.5
RADIUS_MULTIPLE = 1.25
ITERATIONS = 5
FEW = 64
"""Up to so many contributors, all pairs cost less than a pass for each iteration."""
CACHED_VALUES = 1 << 20
_FINEST_RADIUS = 3e-3
"""Of the limit on the norm. A smaller distance is lost in the rounding of fp32 inner products."""


class Clipped(NamedTuple):
    """A chunk's result, and for each contributor three sums that add up across chunks."""

    values: torch.Tensor
    sent: Floats
    """The squared norm of what it sent."""
    kept: Floats
    """The same, after clipping to the limit on the norm."""
    agreement: Floats
    """The inner product of that with the mean of the others', clipped likewise."""


def new_rows(count: int, numel: int) -> torch.Tensor:
    """Room for so many contributions to a chunk, which zeros fill up to whole blocks."""
    rows = torch.empty(count, ceil_div(numel, BLOCK) * BLOCK, dtype=torch.float32, device="cpu")
    rows[:, numel:] = 0
    return rows


def lower_median(values: Floats) -> Floats:
    """Along the last axis, which is kept. Of two, a huge one is never chosen."""
    middle = (values.shape[-1] - 1) // 2
    return numpy.sort(values)[..., middle : middle + 1]


def clip(
    rows: torch.Tensor,
    samples: Sequence[int],
    levels: Sequence[float],
    *,
    centered: bool,
    sample_weights: Sequence[float] = (1.0,),
) -> Clipped:
    """Combine the contributions in `rows`, from `new_rows`.

    Every median gives each contributor one vote, whatever its samples. `levels` holds the root mean square
    that each declares for its whole vector. It sets the limit in a block that most have left at zero, such
    as a rare token's embedding, which would otherwise never be trained.
    """
    heavier = numpy.array(sample_weights, dtype=numpy.float64)
    heavier /= lower_median(heavier)
    weights = numpy.array(samples, dtype=numpy.float64) * heavier
    # Whichever is more, or a liar could have a large batch's weight and a small one's leeway.
    counts = numpy.maximum(numpy.array(samples), weights)
    weights /= weights.sum()
    # The noise of a mean falls with the root of its samples, so a small batch may stray further.
    # A large one is given hardly less room, since what the batches have in common does not fall.
    leeway = numpy.sqrt(numpy.maximum(lower_median(counts) / counts, 0.5))
    level = lower_median(numpy.array(levels, dtype=numpy.float64) / leeway)
    blocks = rows.view(len(counts), -1, BLOCK).transpose(0, 1)
    batches = torch.split(
        blocks, len(blocks) if len(counts) <= FEW else max(CACHED_VALUES // (len(counts) * BLOCK), 1)
    )
    values, *sums = zip(*(_clip(batch, weights, leeway, level, centered) for batch in batches), strict=True)
    return Clipped(torch.cat(values), *(numpy.sum(parts, axis=0) for parts in sums))


def _clip(blocks: torch.Tensor, weights: Floats, leeway: Floats, level: Floats, centered: bool) -> Clipped:
    squares, products = (_pairwise if len(weights) <= FEW else _through_sums)(blocks)
    norms = numpy.sqrt(squares)
    usual = lower_median(norms / leeway)
    if (untouched := usual == 0).any():
        # Whether a tiny square is zero depends on the precision, and an audit must reach the same answer.
        untouched &= lower_median(blocks.any(2).double().numpy()) == 0
    limit = NORM_MULTIPLE * numpy.where(untouched, level * BLOCK**0.5, usual)
    shrink = _shrinking(norms, limit * leeway)
    kept = shrink * squares * shrink

    def within(factors: Floats) -> Floats:
        return shrink * products(shrink * factors)

    if centered:
        centre = _centre(within, kept, weights, leeway, _FINEST_RADIUS * limit)
        weights = numpy.where(untouched, weights, centre)
    agreement = (within(numpy.ones(len(leeway))) - kept).sum(0) / max(len(leeway) - 1, 1)
    return Clipped(_sums(blocks, weights * shrink).view(-1), squares.sum(0), kept.sum(0), agreement)


def _sums(blocks: torch.Tensor, factors: Floats) -> torch.Tensor:
    return torch.bmm(torch.from_numpy(factors).to(blocks.dtype)[:, None, :], blocks)


def _without_overflow(compute: Callable[[torch.Tensor], torch.Tensor], blocks: torch.Tensor) -> Floats:
    found = compute(blocks).numpy().astype(numpy.float64)
    return found if numpy.isfinite(found).all() else compute(blocks.double()).numpy()


def _pairwise(blocks: torch.Tensor) -> tuple[Floats, Products]:
    """One pass gives every inner product, at a cost that grows with the square of the contributors."""
    matrix = _without_overflow(lambda values: torch.bmm(values, values.transpose(1, 2)), blocks)
    return matrix.diagonal(axis1=1, axis2=2), lambda factors: (matrix @ factors[:, :, None])[:, :, 0]


def _through_sums(blocks: torch.Tensor) -> tuple[Floats, Products]:
    """Two passes for each call, at a cost that grows as the contributors do."""

    def products(factors: Floats) -> Floats:
        return _without_overflow(lambda values: _sums(values, factors) @ values.transpose(1, 2), blocks)[:, 0]

    return _without_overflow(partial(torch.linalg.vector_norm, dim=2), blocks) ** 2, products


def _shrinking(lengths: Floats, limits: Floats) -> Floats:
    """The factors that bring lengths within their limits."""
    factors: Floats = numpy.divide(limits, lengths, out=numpy.ones(lengths.shape), where=lengths > limits)
    return factors


def _centre(products: Products, squares: Floats, weights: Floats, leeway: Floats, finest: Floats) -> Floats:
    """The weights of the point from which the clipped differences to all contributions average to zero.

    Reweighting reaches the same point as repeated steps of the mean clipped difference, in fewer iterations.
    """
    centre = numpy.broadcast_to(weights, squares.shape)
    for _ in range(ITERATIONS):
        toward = products(centre)
        own = (centre * toward).sum(1, keepdims=True)
        distances = numpy.sqrt(numpy.maximum(squares - 2 * toward + own, 0.0))
        radius = numpy.maximum(RADIUS_MULTIPLE * lower_median(distances / leeway), finest)
        pull = weights * _shrinking(distances, radius * leeway)
        centre = pull / pull.sum(1, keepdims=True)
    return centre


def median(rows: torch.Tensor) -> torch.Tensor:
    """Of each column. Of two middle values, the one nearer to zero."""
    ordered = numpy.sort(rows.numpy(), axis=0)
    low, high = ordered[(len(rows) - 1) // 2], ordered[len(rows) // 2]
    return torch.from_numpy(numpy.where(abs(high) < abs(low), high, low))


def any_positive(rows: torch.Tensor) -> torch.Tensor:
    """1 in each column where a contributor says so: nobody can cancel another's word."""
    return (rows > 0).any(0).float()


def heaviest(rows: torch.Tensor, samples: Sequence[int]) -> torch.Tensor:
    """In each column, what is not zero in the row with the most samples. The earlier row wins a tie."""
    result = torch.zeros_like(rows[0])
    for index in sorted(range(len(rows)), key=lambda index: -samples[index]):
        result = torch.where(result == 0, rows[index], result)
    return result
