"""Checks and norms of a batch's gradients."""

import logging
import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from collabopt.errors import ConfigError
from collabopt.node.placement import local
from collabopt.optim.precision import under_scaler
from collabopt.optim.state.tensors import Gradients

log = logging.getLogger(__name__)

NORM_CHUNK = 1 << 15
"""Below the size at which torch splits a sum between threads, which would change its rounding."""
ROUTINE_OVERFLOWS = 24
"""More than a `GradScaler` needs to bring its scale down to 1."""


def are_finite(gradients: Gradients) -> bool:
    """One pass, and one wait for the device, unless a sum of finite values overflows."""
    present = [gradient for gradient in gradients if gradient is not None]
    if any(gradient.is_sparse for gradient in present):
        raise ConfigError("Sparse gradients cannot be averaged. Build embeddings with sparse=False.")
    if not present:
        return True
    device = present[0].device
    if device.type == "cuda":
        summary = float(torch.nn.utils.get_total_norm(present))
    elif device.type == "cpu":
        summary = sum(gradient.sum().item() for gradient in present)
    else:
        summary = float(torch.stack([gradient.sum().float().to(device) for gradient in present]).sum())
    return math.isfinite(summary) or all(gradient.isfinite().all() for gradient in present)


def norm_of(gradients: Iterable[torch.Tensor]) -> float:
    """It does not depend on the number of threads."""
    norms = []
    for gradient in gradients:
        pieces = torch.split(gradient.reshape(-1), NORM_CHUNK) if gradient.is_cpu else [gradient]
        dtype = torch.float32 if gradient.is_mps else torch.float64
        norms += [torch.linalg.vector_norm(piece, dtype=dtype) for piece in pieces]
    return math.hypot(*torch.stack([norm.to(norms[0].device) for norm in norms]).tolist()) if norms else 0.0


def clip_factor(norm: float, max_norm: float) -> float:
    """As `clip_grad_norm_` scales."""
    return min(max_norm / (norm + 1e-6), 1.0)


class OldGradients:
    """Tells whether `.grad` still holds a batch that was computed before a load."""

    def __init__(self) -> None:
        self._seen: list[tuple[torch.Tensor, weakref.ref[torch.Tensor], int]] = []

    def note(self, groups: Iterable[dict[str, Any]]) -> None:
        held = [p for group in groups for p in group["params"] if p.grad is not None and local(p.grad).any()]
        self._seen = [(p, weakref.ref(p.grad), p.grad._version) for p in held]

    def are_still_there(self) -> bool:
        seen, self._seen = self._seen, []
        return any((old := ref()) is not None and p.grad is old and old._version == at for p, ref, at in seen)


class DropCounter:
    """Warns of the first dropped batches, and then ever more rarely."""

    def __init__(self) -> None:
        self._count = 0

    def dropped(self) -> None:
        self._count += 1
        if under_scaler.get() and self._count <= ROUTINE_OVERFLOWS:
            log.info("Dropped a batch that overflowed under GradScaler")
        elif self._count <= 8 or self._count.bit_count() == 1:
            log.warning(
                "Dropped a batch whose gradients hold NaN or inf (%d so far). "
                "If this goes on, check the data, the loss and the learning rate.",
                self._count,
            )
