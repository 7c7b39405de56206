"""Chunked top-k with 2-bit values.

A payload is a header, the blocks' scales, and then the entries' codes and positions.
"""

import reprlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Self, TypeGuard

import torch

from collabopt.codecs.base import Codec, PayloadError, check_length, require_between
from collabopt.codecs.blocks import (
    as_blocks,
    block_peaks,
    ceil_div,
    largest_scale,
    round_up_scales,
    scale_values,
    scales_within,
)
from collabopt.codecs.packing import PositionCode, fields_bytes, nonzero_positions, pack_fields, unpack_fields
from collabopt.errors import ConfigError

MAX_K = 1024
RESULT_MULTIPLE = 4
"""Under `mean="senders"`, a result holds the values of so many contributions at most."""
BLOCK_BITS = 12
BLOCK = 1 << BLOCK_BITS

COARSE = 2
"""Bits of a contribution's code. The lower picks one of the block's two scales, and the upper negates it."""
FINE = 8
"""Bits of a result's code, a signed multiple of the block's one scale."""

LARGEST_SCALE = {COARSE: largest_scale(1), FINE: largest_scale(FINE)}
_SCALES_PER_BLOCK = {COARSE: 2, FINE: 1}
_HEADER = struct.Struct("<IH")
_GROUP = 8
_FIXED_POINT = 2**24
_FINE_REACH = 127


@dataclass(frozen=True)
class TopK(Codec):
    """The `k` largest of each 4,096 values, at two bits each. A result keeps every nonzero, at eight.

    Args:
        mean: "all" divides a value by all contributors. "senders" divides it by those who sent it, as
            SparseLoCo does. Blocks are then tiles of 64 x 64, and a result keeps `4 * k` values of each.
        decay: from 0 to 1, what the residual of error feedback is multiplied by after each round.
    """

    k: int = 64
    mean: str = "all"
    decay: float = 1.0
    batches = True
    sparse = True

    def __post_init__(self) -> None:
        require_between("TopK's k", self.k, 1, MAX_K)
        if self.mean not in ("all", "senders"):
            raise ConfigError(f"TopK's mean is {reprlib.repr(self.mean)}. Give 'all' or 'senders'.")
        decay: object = self.decay
        if isinstance(decay, bool) or not isinstance(decay, Real) or not 0 <= self.decay <= 1:
            raise ConfigError(f"TopK's decay is {reprlib.repr(decay)}. Give a number from 0 to 1.")
        object.__setattr__(self, "decay", abs(float(decay)))  # equal codecs must have equal names

    @property
    def name(self) -> str:
        mean = "" if self.mean == "all" else f",mean={self.mean}"
        decay = "" if self.decay == 1 else f",decay={self.decay}"
        return f"topk:k={self.k}{mean}{decay}"

    @property
    def combines_in_stages(self) -> bool:
        return self.mean == "all"

    @property
    def most_in_result(self) -> int:
        """Of each block's values."""
        return BLOCK if self.mean == "all" else RESULT_MULTIPLE * self.k

    def most_result_bytes(self) -> int:
        return min(SparseLayout(BLOCK, self.most_in_result, FINE).size, self.max_bytes(BLOCK))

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

    def split(self, payload: torch.Tensor, numel: int, size: int) -> list[torch.Tensor]:
        return SparseLayout.of(payload, numel).split(payload, size)

    def decode_chunks(self, payloads: Sequence[torch.Tensor], size: int, out: torch.Tensor) -> None:
        pairs = zip(payloads, torch.split(out, size), strict=True)
        entries = [SparseLayout.of(payload, part.numel()).entries(payload) for payload, part in pairs]
        positions = torch.cat([places + number * size for number, (places, _) in enumerate(entries)])
        values = torch.cat([values for _, values in entries])
        out.zero_().scatter_(0, positions.to(out.device), values.to(out.device))


def divides_by_senders(codec: object) -> TypeGuard[TopK]:
    return isinstance(codec, TopK) and codec.mean == "senders"


class SparseLayout:
    """Where the parts lie when `count` of `numel` values are sent with codes of `bits` bits."""

    def __init__(self, numel: int, count: int, bits: int) -> None:
        self._numel = numel
        self._count = count
        self._bits = bits
        self._positions = PositionCode(count, numel)
        self._scales_end = _HEADER.size + 2 * _SCALES_PER_BLOCK[bits] * ceil_div(numel, BLOCK)
        self._codes_end = self._scales_end + fields_bytes(count, bits)
        self.size = self._codes_end + self._positions.size

    @classmethod
    def of(cls, payload: torch.Tensor, numel: int) -> Self:
        if payload.numel() < _HEADER.size:
            raise PayloadError(f"{payload.numel()} bytes, too few for a header")
        count, bits = _HEADER.unpack(bytes(payload[: _HEADER.size].tolist()))
        if count > numel or bits not in (COARSE, FINE):
            raise PayloadError(f"{count} codes of {bits} bits for {numel} values")
        return cls(numel, count, bits)

    def join(self, scales: torch.Tensor, codes: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return torch.cat(
            [
                codes.new_tensor(list(_HEADER.pack(self._count, self._bits)), dtype=torch.uint8),
                scales.view(-1).view(torch.uint8),
                pack_fields(codes, COARSE) if self._bits == COARSE else codes.view(torch.uint8),
                self._positions.pack(positions),
            ]
        )

    def split(self, payload: torch.Tensor, size: int) -> list[torch.Tensor]:
        """Of a contribution."""
        positions = self._positions.unpack(payload[self._codes_end :])
        codes = unpack_fields(payload[self._scales_end : self._codes_end], self._count, COARSE)
        starts = range(0, self._numel, size)
        cuts = positions.numpy().searchsorted(starts[1:]).tolist()
        scales = torch.split(self._scales(payload), _SCALES_PER_BLOCK[COARSE] * size // BLOCK)
        chunks = zip(starts, scales, codes.tensor_split(cuts), positions.tensor_split(cuts), strict=True)
        return [
            SparseLayout(min(size, self._numel - start), len(own), COARSE).join(levels, own, places - start)
            for start, levels, own, places in chunks
        ]

    def check(self, payload: torch.Tensor) -> None:
        check_length(payload, self.size)
        if not scales_within(self._scales(payload), LARGEST_SCALE[self._bits]):
            raise PayloadError("a scale that is NaN, inf or large enough to overflow")
        self._positions.check(payload[self._codes_end :])

    def entries(self, payload: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The positions and the values in a checked payload."""
        positions = self._positions.unpack(payload[self._codes_end :])
        scales = scale_values(self._scales(payload))
        codes = payload[self._scales_end : self._codes_end]
        blocks = positions >> BLOCK_BITS
        if self._bits == FINE:
            return positions, scales.index_select(0, blocks).mul_(codes.view(torch.int8))
        levels = scales.view(-1, 2)
        table = torch.cat([levels, -levels], dim=1).view(-1)
        return positions, table.index_select(
            0, unpack_fields(codes, self._count, COARSE).add_(blocks, alpha=4)
        )

    def _scales(self, payload: torch.Tensor) -> torch.Tensor:
        return payload[_HEADER.size : self._scales_end].view(torch.int16)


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
