"""Eight or four bits a value, with one scale for each block.

A payload is the scales, then the codes. `triton_kernels` repeats this arithmetic step for step, and must
give the same bytes: change the two together.
"""

import functools
import importlib
import logging
from abc import abstractmethod
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

import torch

from collabopt.codecs.base import Codec
from collabopt.codecs.blocks import (
    as_blocks,
    ceil_div,
    check_length,
    check_scales,
    largest_scale,
    multiply_blocks_,
    round_up_scales,
    scale_values,
)

log = logging.getLogger(__name__)


class _BlockIntegers(Codec):
    """A value is a two's-complement code of `bits` bits times its block's scale."""

    bits: ClassVar[int]
    block: ClassVar[int]

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    def max_bytes(self, numel: int) -> int:
        return 2 * ceil_div(numel, self.block) + ceil_div(numel * self.bits, 8)

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        payload = values.new_empty(self.max_bytes(values.numel()), dtype=torch.uint8)
        scales, codes = self._split(payload, values.numel())
        if kernels := _kernels_for(values):
            kernels.encode(values, scales, codes, self.bits, self.block)
            return payload

        blocks = as_blocks(values, self.block)
        scales.copy_(self._choose_scales(blocks))
        # A division, because the reciprocal of a tiny scale overflows.
        steps = blocks / scale_values(scales).masked_fill_(scales == 0, 1.0)[:, None]
        reach = 1 << (self.bits - 1)
        self._pack(steps.clamp_(-reach, reach - 1).round_().view(-1), codes)
        return payload

    def check(self, payload: torch.Tensor, numel: int) -> None:
        check_length(payload, self.max_bytes(numel))
        scales, _ = self._split(payload, numel)
        check_scales(scales, largest_scale(self.bits))

    def decode(self, payload: torch.Tensor, out: torch.Tensor) -> None:
        scales, codes = self._split(payload, out.numel())
        if kernels := _kernels_for(out):
            kernels.decode(scales, codes, out, self.bits, self.block)
            return
        out.copy_(self._unpack(codes)[: out.numel()])
        multiply_blocks_(out, scale_values(scales), self.block)

    def _split(self, payload: torch.Tensor, numel: int) -> tuple[torch.Tensor, torch.Tensor]:
        boundary = 2 * ceil_div(numel, self.block)
        return payload[:boundary].view(torch.int16), payload[boundary:].view(torch.int8)

    def _choose_scales(self, blocks: torch.Tensor) -> torch.Tensor:
        """The finest scale that clips nothing.

        Codes reach one step further below zero than above, so the scale's sign turns the block's longer side
        that way. For four bits, this makes steps up to an eighth finer.
        """
        reach = 1 << (self.bits - 1)
        above, below = blocks.amax(1), blocks.amin(1).neg_()
        longer = torch.maximum(above, below).mul_(1 / reach)
        shorter = torch.minimum(above, below).mul_(1 / (reach - 1))
        scales = round_up_scales(torch.maximum(longer, shorter), largest_scale(self.bits))
        return torch.where((above > below) & (scales != 0), scales | -0x8000, scales)

    @abstractmethod
    def _pack(self, steps: torch.Tensor, codes: torch.Tensor) -> None:
        """Fill `codes` from the whole-numbered fp32 `steps`, which run on to the end of the last block."""

    @abstractmethod
    def _unpack(self, codes: torch.Tensor) -> torch.Tensor:
        """One int8 a value."""


@dataclass(frozen=True)
class Int8(_BlockIntegers):
    """A byte a value and a scale for each 256: 8.06 bits a value."""

    bits: ClassVar[int] = 8
    block: ClassVar[int] = 256

    def _pack(self, steps: torch.Tensor, codes: torch.Tensor) -> None:
        codes.copy_(steps[: codes.numel()])

    def _unpack(self, codes: torch.Tensor) -> torch.Tensor:
        return codes


@dataclass(frozen=True)
class Int4(_BlockIntegers):
    """Half a byte a value and a scale for each 64: 4.25 bits a value."""

    bits: ClassVar[int] = 4
    block: ClassVar[int] = 64

    # Both directions treat two neighbouring bytes as one int16: torch does not vectorise strided work.

    def _pack(self, steps: torch.Tensor, codes: torch.Tensor) -> None:
        pairs = steps[: 2 * codes.numel()].to(torch.int8).view(torch.int16).bitwise_and_(0x0F0F)
        codes.copy_(pairs.bitwise_or_(pairs >> 4))

    def _unpack(self, codes: torch.Tensor) -> torch.Tensor:
        pairs = codes.view(torch.uint8).short()
        nibbles = pairs.bitwise_or_(pairs << 4).view(torch.int8)
        # Up and down again drops each byte's upper half and extends the sign of its lower.
        return nibbles.bitwise_left_shift_(4).bitwise_right_shift_(4)


def _kernels_for(values: torch.Tensor) -> ModuleType | None:
    return _working_kernels(values.device) if values.is_cuda and values.numel() else None


@functools.cache
def _working_kernels(device: torch.device) -> ModuleType | None:
    try:
        kernels = importlib.import_module("collabopt.codecs.triton_kernels")
    except ImportError:
        return None
    try:
        for codec in (Int8, Int4):
            kernels.warm_up(device, codec.bits, codec.block)
    except Exception as error:
        # Triton comes with torch, so it imports even where it cannot run: an old GPU, or no C compiler.
        log.warning("Triton cannot run on %s, so int8 and int4 use plain torch there: %s", device, error)
        return None
    return kernels
