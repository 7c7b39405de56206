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
class Float32OrNothing(Float32):
    """As `Float32`, but a chunk of zeros is empty: buffers that never change cost no traffic."""

    @property
    def name(self) -> str:
        return "none-or-empty"

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        return super().encode(values) if values.any() else values.new_empty(0, dtype=torch.uint8)

    def check(self, payload: torch.Tensor, numel: int) -> None:
        if payload.numel():
            super().check(payload, numel)

    def decode(self, payload: torch.Tensor, out: torch.Tensor) -> None:
        if payload.numel():
            super().decode(payload, out)
        else:
            out.zero_()

    def add_to(self, total: torch.Tensor, payload: torch.Tensor, weight: float) -> None:
        if payload.numel():
            super().add_to(total, payload, weight)
