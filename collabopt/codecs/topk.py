"""Chunked top-k with 2-bit values, after SparseLoCo."""

from dataclasses import dataclass

import torch

from collabopt.codecs.base import Codec, PayloadError
from collabopt.codecs.blocks import as_blocks, block_peaks, round_up_scales, scale_values
from collabopt.codecs.packing import nonzero_positions
from collabopt.codecs.settings import require_between
from collabopt.codecs.sparse_payload import BLOCK, BLOCK_BITS, COARSE, FINE, LARGEST_SCALE, SparseLayout

MAX_K = 1024

_GROUP = 8
_FIXED_POINT = 2**24
_FINE_REACH = 127


@dataclass(frozen=True)
class TopK(Codec):
    """The `k` largest of each 4,096 values, at two bits each. A result keeps every nonzero, at eight."""

    k: int = 64

    def __post_init__(self) -> None:
        require_between("TopK's k", self.k, 1, MAX_K)

    @property
    def name(self) -> str:
        return f"topk:k={self.k}"

    def max_bytes(self, numel: int) -> int:
        # A dense result, except that in a chunk of a few values a contribution is up to two bytes longer.
        return SparseLayout(numel, numel, FINE).size + 2

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        blocks = as_blocks(values, BLOCK)
        columns = _largest_columns(blocks.view(torch.int32) & 0x7FFFFFFF, self.k)
        chosen = blocks.gather(1, columns)
        levels, is_high = _two_levels(chosen.abs())
        codes = is_high + 2 * chosen.signbit()

        # No code stands for zero, so zeros are left out. That also drops the last block's padding.
        columns, order = columns.sort(dim=1)
        kept = nonzero_positions(chosen.gather(1, order).view(-1))
        starts = torch.arange(0, blocks.numel(), BLOCK, device=values.device)
        positions = (columns + starts[:, None]).take(kept)
        scales = round_up_scales(levels, LARGEST_SCALE[COARSE])
        layout = SparseLayout(values.numel(), kept.numel(), COARSE)
        return layout.join(scales, codes.gather(1, order).take(kept), positions)

    def encode_result(self, values: torch.Tensor) -> torch.Tensor:
        numel = values.numel()
        peaks = block_peaks(as_blocks(values, BLOCK))
        scales = round_up_scales(peaks * (1 / _FINE_REACH), LARGEST_SCALE[FINE]).clamp_(min=1)

        positions = nonzero_positions(values)
        entries = values.index_select(0, positions)
        steps = entries.abs().div_(scale_values(scales).index_select(0, positions >> BLOCK_BITS))
        # At least one step, so that every index of the union survives.
        codes = steps.clamp_(1, _FINE_REACH).round_().copysign_(entries).to(torch.int8)

        layout, dense = SparseLayout(numel, positions.numel(), FINE), SparseLayout(numel, numel, FINE)
        if dense.size < layout.size:
            layout, codes = dense, codes.new_zeros(numel).index_copy_(0, positions, codes)
        return layout.join(scales, codes, positions)

    def check(self, payload: torch.Tensor, numel: int) -> None:
        if payload.numel() > self.max_bytes(numel):
            raise PayloadError(f"{payload.numel()} bytes, too many for {numel} values")
        SparseLayout.of(payload, numel).check(payload)

    def decode(self, payload: torch.Tensor, out: torch.Tensor) -> None:
        positions, values = SparseLayout.of(payload, out.numel()).entries(payload)
        out.zero_().scatter_(0, positions, values)

    def add_to(self, total: torch.Tensor, payload: torch.Tensor, weight: float) -> None:
        positions, values = SparseLayout.of(payload, total.numel()).entries(payload)
        total.scatter_add_(0, positions, values.mul_(weight))


def _largest_columns(magnitudes: torch.Tensor, k: int) -> torch.Tensor:
    """The columns of each row's `k` largest, largest first. As int32 bit patterns, NaN is largest of all."""
    groups = BLOCK // _GROUP
    if 2 * k > groups:
        return _ranked(magnitudes, k)
    # Selection is slow and a maximum is fast. The k largest all lie in the k groups with the largest maxima.
    best_groups = _ranked(magnitudes.view(-1, _GROUP, groups).amax(1), k)
    members = torch.arange(0, BLOCK, groups, device=magnitudes.device)
    candidates = (best_groups[:, None, :] + members[:, None]).flatten(1)
    return candidates.gather(1, _ranked(magnitudes.gather(1, candidates), k))


def _ranked(magnitudes: torch.Tensor, k: int) -> torch.Tensor:
    """The first of equals wins. Left to `topk`, that would vary with the device and the number of rows."""
    columns = torch.arange(magnitudes.shape[1], device=magnitudes.device)
    return magnitudes.long().bitwise_left_shift_(BLOCK_BITS).sub_(columns).topk(k).indices


def _two_levels(magnitudes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For rows in falling order: the (low, high) levels of least squared error, and who takes the high.

    Each level is the mean of its entries, and every split is tried. Zeros take no part.
    """
    peaks = magnitudes[:, :1]
    # Integer sums cannot overflow here, and do not depend on the order in which a device adds.
    sums = (magnitudes / peaks).nan_to_num_(0.0).mul_(_FIXED_POINT).long().cumsum(1)
    high_counts = torch.arange(1, magnitudes.shape[1] + 1, device=magnitudes.device)
    low_counts = (magnitudes.count_nonzero(1)[:, None] - high_counts).clamp_(min=1)
    high_sums, low_sums = sums.float(), (sums[:, -1:] - sums).float()
    highs, lows = high_sums / high_counts, low_sums / low_counts

    split = (highs * high_sums + lows * low_sums).argmax(1, keepdim=True)
    levels = torch.cat([lows.gather(1, split), highs.gather(1, split)], dim=1)
    return levels.mul_(1 / _FIXED_POINT).mul_(peaks), high_counts <= split + 1
