"""Codecs that lose nothing."""

import math
from dataclasses import dataclass

import torch

from collabopt.codecs.base import Codec, PayloadError


def all_finite(values: torch.Tensor) -> bool:
    """One pass and no temporary, unless the sum of finite values overflows."""
    return math.isfinite(values.sum().item()) or bool(values.isfinite().all())


@dataclass(frozen=True)
class Float32(Codec):
    """Four little-endian bytes a value."""

    lossy = False

    @property
    def name(self) -> str:
        return "none"

    def max_bytes(self, numel: int) -> int:
        return 4 * numel

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        return values.view(torch.uint8)

    def check(self, payload: torch.Tensor, numel: int) -> None:
        if payload.numel() != 4 * numel:
            raise PayloadError(f"{payload.numel()} bytes for {numel} fp32 values")
        if not all_finite(payload.view(torch.float32)):
            raise PayloadError("NaN or inf values")

    def decode(self, payload: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(payload.view(torch.float32))

    def add_to(self, total: torch.Tensor, payload: torch.Tensor, weight: float) -> None:
        total.add_(payload.view(torch.float32), alpha=weight)


@dataclass(frozen=True)
class Float32Trimmed(Float32):
    """As `Float32`, less the zeros at the end: buffers that never change cost no traffic."""

    @property
    def name(self) -> str:
        return "trimmed"

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        kept = int(values.nonzero()[-1]) + 1 if values.any() else 0
        return super().encode(values[:kept])

    def check(self, payload: torch.Tensor, numel: int) -> None:
        if payload.numel():
            super().check(payload, min(payload.numel() // 4, numel))

    def decode(self, payload: torch.Tensor, out: torch.Tensor) -> None:
        kept = payload.numel() // 4
        out[kept:].zero_()
        if kept:
            super().decode(payload, out[:kept])

    def add_to(self, total: torch.Tensor, payload: torch.Tensor, weight: float) -> None:
        if kept := payload.numel() // 4:
            super().add_to(total[:kept], payload, weight)
