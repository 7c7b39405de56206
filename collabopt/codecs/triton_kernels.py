"""The arithmetic of `integers`, fused into one pass over memory. Importing this module needs Triton."""

# Triton has no type information, and its kernels take pointers where their callers pass tensors.
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls

import torch
import triton
import triton.language as tl

from collabopt.codecs.blocks import NAN_SCALE, ceil_div, largest_scale

_VALUES_PER_PROGRAM = 2048
_NAN_SCALE = tl.constexpr(NAN_SCALE)
_ROUNDER = tl.constexpr(1.5 * 2**23)
"""Adding this to a small fp32 rounds it, ties to even, and leaves the two's complement in the low bits."""


def encode(values: torch.Tensor, scales: torch.Tensor, codes: torch.Tensor, bits: int, block: int) -> None:
    """Fill the int16 `scales` and the int8 `codes` from `values`."""
    grid = (ceil_div(values.numel(), _VALUES_PER_PROGRAM),)
    rows = _VALUES_PER_PROGRAM // block
    # Triton launches on the thread's current device, wherever the tensors are.
    with torch.cuda.device_of(values):
        encode_kernel[grid](values, scales, codes, values.numel(), bits, block, rows, largest_scale(bits))


def decode(scales: torch.Tensor, codes: torch.Tensor, out: torch.Tensor, bits: int, block: int) -> None:
    """Fill `out` from the int16 `scales` and the int8 `codes`."""
    grid = (ceil_div(out.numel(), _VALUES_PER_PROGRAM),)
    with torch.cuda.device_of(out):
        decode_kernel[grid](scales, codes, out, out.numel(), bits, block, _VALUES_PER_PROGRAM // block)


def warm_up(device: torch.device, bits: int, block: int) -> None:
    """Compile and launch both kernels, or raise whatever stops Triton from doing so."""
    values = torch.zeros(block, dtype=torch.float32, device=device)
    scales = values.new_empty(1, dtype=torch.int16)
    codes = values.new_empty(block, dtype=torch.int8)
    encode(values, scales, codes, bits, block)
    decode(scales, codes, values, bits, block)


@triton.jit
def encode_kernel(
    values_ptr,
    scales_ptr,
    codes_ptr,
    numel,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    LARGEST: tl.constexpr,
):
    REACH: tl.constexpr = 1 << (BITS - 1)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    offsets = rows[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(values_ptr + offsets, mask=offsets < numel, other=0.0)

    # A GPU's max skips NaN, so bad blocks are found by their bits and then worked on as zeros.
    finite = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1) < 0x7F800000
    values = tl.where(finite[:, None], values, 0.0)

    above = tl.max(values, axis=1)
    below = -tl.min(values, axis=1)
    longer = tl.maximum(above, below) * (1 / REACH)
    shorter = tl.minimum(above, below) * (1 / (REACH - 1))
    magnitudes = tl.maximum(longer, shorter).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    scales = (tl.minimum(magnitudes, LARGEST << 16) + 0xFFFF) >> 16
    scales = tl.where((above > below) & (scales != 0), scales | -0x8000, scales)
    stored = tl.where(finite, scales, _NAN_SCALE).to(tl.int16)
    tl.store(scales_ptr + rows, stored, mask=rows * BLOCK < numel)

    divisors = tl.where(scales == 0, 1.0, (scales << 16).to(tl.float32, bitcast=True))
    # On a GPU, `/` is approximate.
    steps = tl.div_rn(values, tl.broadcast_to(divisors[:, None], (ROWS, BLOCK)))
    steps = tl.minimum(tl.maximum(steps, -1.0 * REACH), REACH - 1.0)
    codes = (steps + _ROUNDER).to(tl.int32, bitcast=True)

    if BITS == 8:
        tl.store(codes_ptr + offsets, codes.to(tl.int8), mask=offsets < numel)
    else:
        first, second = tl.split(tl.reshape(codes & 0xF, (ROWS, BLOCK // 2, 2)))
        pairs = rows[:, None] * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
        tl.store(codes_ptr + pairs, (first | (second << 4)).to(tl.int8), mask=2 * pairs < numel)


@triton.jit
def decode_kernel(
    scales_ptr,
    codes_ptr,
    out_ptr,
    numel,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    offsets = rows[:, None] * BLOCK + columns
    scales = tl.load(scales_ptr + rows, mask=rows * BLOCK < numel, other=0).to(tl.int32)

    if BITS == 8:
        codes = tl.load(codes_ptr + offsets, mask=offsets < numel, other=0).to(tl.int32)
    else:
        pairs = tl.load(codes_ptr + (offsets >> 1), mask=offsets < numel, other=0).to(tl.int32)
        codes = (pairs << (28 - 4 * (columns & 1))) >> 28

    values = codes.to(tl.float32) * (scales << 16).to(tl.float32, bitcast=True)[:, None]
    tl.store(out_ptr + offsets, values, mask=offsets < numel)
