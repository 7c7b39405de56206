"""What plain PyTorch allows, and a swarm would train wrongly."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from collabopt.errors import ConfigError
from collabopt.optim.state.tree import dtype_name

log = logging.getLogger(__name__)


def check_steps_alone(optimizer: object) -> None:
    """The optimizer must step on dense gradients, with no argument and no other rank."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        return
    name = type(optimizer).__name__
    if name == "ZeroRedundancyOptimizer":
        raise ConfigError(
            "ZeroRedundancyOptimizer steps on all ranks at once, but a node's leader steps alone. "
            "Pass the plain optimizer to DDPOptimizer, with shard_optimizer=True."
        )
    try:
        inspect.signature(type(optimizer).step).bind(optimizer)
        fit = not isinstance(optimizer, torch.optim.SparseAdam)
    except TypeError:
        fit = False
    if not fit:
        raise ConfigError(
            f"{name} cannot step on a dense, averaged gradient alone. Use one that can, such as SGD or AdamW."
        )


class Watch:
    """Notices what the loop has changed between two steps."""

    def __init__(self, groups: list[dict[str, Any]], *, scheduled: bool) -> None:
        self._forms = [(p, p.dtype, p.device) for group in groups for p in group["params"][:1]]
        self._scheduled = scheduled
        self._rates: list[float] | None = None

    @contextmanager
    def step(self, groups: list[dict[str, Any]]) -> Iterator[None]:
        for parameter, dtype, device in self._forms:
            if parameter.dtype != dtype or parameter.device != device:
                raise ConfigError(
                    f"The model was {dtype_name(dtype)} on {device} when this peer joined, and is now "
                    f"{dtype_name(parameter.dtype)} on {parameter.device}. "
                    "Move the model before you build the optimizer."
                )
        left, self._rates = self._rates, None
        if left is not None and left != _rates_of(groups):
            self._scheduled = False
            log.warning(
                "The learning rate was changed between two steps, though scheduler= sets it. If your loop or "
                "framework steps a scheduler, the two will interfere: stop that, or leave out scheduler=."
            )
        yield
        self._rates = _rates_of(groups) if self._scheduled else None

    def loaded(self) -> None:
        self._rates = None


def _rates_of(groups: list[dict[str, Any]]) -> list[float]:
    return [float(group.get("lr") or 0) for group in groups]
