"""Small numbers, and sets of positions, packed into bytes."""

import torch

from collabopt.codecs.base import PayloadError
from collabopt.codecs.blocks import as_blocks, ceil_div

_MAX_WIDTH = 8
"""Eight fields then fit in one int64, which is how they are moved."""


def fields_bytes(count: int, width: int) -> int:
    return ceil_div(count * width, 8)


def pack_fields(fields: torch.Tensor, width: int) -> torch.Tensor:
    """Int64 `fields` below `2**width`, end to end, lowest bit first."""
    words = (as_blocks(fields, 8) << _shifts(width, fields.device)).sum(1)
    packed = words.view(torch.uint8).view(-1, 8)[:, :width].flatten()
    return packed[: fields_bytes(fields.numel(), width)]


def unpack_fields(packed: torch.Tensor, count: int, width: int) -> torch.Tensor:
    groups = as_blocks(packed, width)
    words = groups.new_zeros(len(groups), 8)
    words[:, :width] = groups
    fields = words.view(torch.int64) >> _shifts(width, packed.device)
    return fields.bitwise_and_((1 << width) - 1).view(-1)[:count]


def _shifts(width: int, device: torch.device) -> torch.Tensor:
    return torch.arange(0, 8 * width, width, device=device)


class PositionCode:
    """How `count` rising positions below `numel` are written. Both sides derive it from those two numbers.

    In the Elias-Fano code, the lowest `width` bits of each position are stored as they are. The rest, plus
    the position's rank, picks a bit to set in a row of marks. That costs about `2 + log2(numel / count)` bits
    a position, near the least possible. Width 0 stands for a plain bitmap, which wins on dense sets.
    """

    def __init__(self, count: int, numel: int) -> None:
        self._count = count
        self._numel = numel
        self._width = min(range(_MAX_WIDTH + 1), key=self._size)
        self.size = self._size(self._width) if 0 < count < numel else 0
        """In bytes. The empty set and the full set need none."""

    def pack(self, positions: torch.Tensor) -> torch.Tensor:
        if not self.size:
            return positions.new_empty(0, dtype=torch.uint8)
        width = self._width
        marks = positions.new_zeros(self._marks(width))
        if not width:
            return pack_fields(marks.index_fill_(0, positions, 1), 1)
        marks.index_fill_(0, (positions >> width).add_(self._ranks(positions.device)), 1)
        return torch.cat([pack_fields(marks, 1), pack_fields(positions & ((1 << width) - 1), width)])

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        if not self.size:
            return self._ranks(packed.device)
        width = self._width
        boundary = fields_bytes(self._marks(width), 1)
        marked = unpack_fields(packed[:boundary], 8 * boundary, 1).nonzero().view(-1)
        if marked.numel() != self._count:
            raise PayloadError(f"{marked.numel()} positions for {self._count} values")
        if not width:
            return marked
        upper = marked.sub_(self._ranks(packed.device)).bitwise_left_shift_(width)
        return upper.bitwise_or_(unpack_fields(packed[boundary:], self._count, width))

    def check(self, packed: torch.Tensor) -> None:
        if not self.size:
            return
        positions = self.unpack(packed)
        if self._count > 1 and positions.diff().min().item() <= 0:
            raise PayloadError("positions that repeat or are out of order")
        if positions[-1].item() >= self._numel:
            raise PayloadError(f"a position beyond the chunk's {self._numel} values")

    def _marks(self, width: int) -> int:
        return self._count + ((self._numel - 1) >> width) if width else self._numel

    def _size(self, width: int) -> int:
        return fields_bytes(self._marks(width), 1) + fields_bytes(self._count, width)

    def _ranks(self, device: torch.device) -> torch.Tensor:
        return torch.arange(self._count, device=device)
