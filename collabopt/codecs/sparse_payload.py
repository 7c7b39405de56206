"""The bytes of a sparse chunk: a header, the blocks' scales, then the entries' codes and positions."""

import struct
from typing import Self

import torch

from collabopt.codecs.base import PayloadError
from collabopt.codecs.blocks import ceil_div, check_length, largest_scale, scale_values, scales_within
from collabopt.codecs.packing import PositionCode, fields_bytes, pack_fields, unpack_fields

BLOCK_BITS = 12
BLOCK = 1 << BLOCK_BITS

COARSE = 2
"""Bits of a contribution's code. The lower picks one of the block's two scales, and the upper negates it."""
FINE = 8
"""Bits of a result's code, a signed multiple of the block's one scale."""

LARGEST_SCALE = {COARSE: largest_scale(1), FINE: largest_scale(FINE)}
_SCALES_PER_BLOCK = {COARSE: 2, FINE: 1}
_HEADER = struct.Struct("<IH")


class SparseLayout:
    """Where the parts lie when `count` of `numel` values are sent with codes of `bits` bits."""

    def __init__(self, numel: int, count: int, bits: int) -> None:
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
