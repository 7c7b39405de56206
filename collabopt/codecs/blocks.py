"""Blocks of values, and the 16-bit scale that each one shares.

A scale is a bfloat16, kept as its bit pattern in an int16. Its 8 significant bits times a code of up to 8
bits fit in fp32, so decoding never rounds.
"""

import torch

from collabopt.codecs.base import PayloadError

NAN_SCALE = 0x7FC0
"""Marks a block that held NaN or inf, so that the receiver refuses it."""

_LARGEST_BFLOAT16 = 0x7F7F


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def as_blocks(values: torch.Tensor, block: int) -> torch.Tensor:
    """`values` as rows of `block`: a view, or a copy if the last row has to be filled up with zeros."""
    if missing := -values.numel() % block:
        values = torch.nn.functional.pad(values, (0, missing))
    return values.view(-1, block)


def multiply_blocks_(values: torch.Tensor, factors: torch.Tensor, block: int) -> None:
    """Multiply each block by its factor, in place. The last block may be short."""
    whole, rest = divmod(values.numel(), block)
    values[: whole * block].view(whole, block).mul_(factors[:whole, None])
    if rest:
        values[-rest:].mul_(factors[whole:])


def largest_scale(code_bits: int) -> int:
    """The largest scale whose product with every signed code of `code_bits` bits is finite."""
    return _LARGEST_BFLOAT16 - ((code_bits - 1) << 7)


def round_up_scales(magnitudes: torch.Tensor, largest: int) -> torch.Tensor:
    """The next scale at or above each fp32 magnitude, but at most `largest`."""
    bits = magnitudes.view(torch.int32) & 0x7FFFFFFF
    scales = ((bits.clamp(max=largest << 16) + 0xFFFF) >> 16).short()
    return scales.masked_fill_(bits >= 0x7F800000, NAN_SCALE)


def scale_values(scales: torch.Tensor) -> torch.Tensor:
    return scales.view(torch.bfloat16).float()


def check_scales(scales: torch.Tensor, largest: int) -> None:
    if scales.numel() and (scales & 0x7FFF).max().item() > largest:
        raise PayloadError("a scale that is NaN, inf or large enough to overflow")


def check_length(payload: torch.Tensor, expected: int) -> None:
    if payload.numel() != expected:
        raise PayloadError(f"{payload.numel()} bytes where {expected} were expected")
