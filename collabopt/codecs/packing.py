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


def nonzero_positions(values: torch.Tensor) -> torch.Tensor:
    flags = values.bool()
    if flags.is_cpu:
        # NumPy's scan has no branch to mispredict, and is several times as fast as torch's.
        return torch.from_numpy(flags.numpy().nonzero()[0])
    return flags.nonzero().view(-1)


def _pack_bitmap(positions: torch.Tensor, size: int) -> torch.Tensor:
    flags = positions.new_zeros(8 * size, dtype=torch.uint8).index_fill_(0, positions, 1)
    # The product gathers the lowest bit of each of a word's eight bytes in its top byte.
    return flags.view(torch.int64).mul_(0x0102040810204080).bitwise_right_shift_(56).byte()


def _unpack_bitmap(bitmap: torch.Tensor) -> torch.Tensor:
    # The product repeats a byte eight times, and the mask keeps bit i of copy i.
    words = bitmap.long().mul_(0x0101010101010101).bitwise_and_(0x8040201008040201 - 2**64)
    return nonzero_positions(words.view(torch.uint8))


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
        if not width:
            return _pack_bitmap(positions, self.size)
        marks = (positions >> width).add_(self._ranks(positions.device))
        lower = positions & ((1 << width) - 1)
        return torch.cat([_pack_bitmap(marks, self._marks_bytes(width)), pack_fields(lower, width)])

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        if not self.size:
            return self._ranks(packed.device)
        width = self._width
        boundary = self._marks_bytes(width)
        marked = _unpack_bitmap(packed[:boundary])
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

    def _marks_bytes(self, width: int) -> int:
        return ceil_div(self._count + ((self._numel - 1) >> width) if width else self._numel, 8)

    def _size(self, width: int) -> int:
        return self._marks_bytes(width) + fields_bytes(self._count, width)

    def _ranks(self, device: torch.device) -> torch.Tensor:
        return torch.arange(self._count, device=device)
