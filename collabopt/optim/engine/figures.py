"""The user's own figures, on their way from `report` to the round that counts their batch."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from collabopt.errors import ConfigError
from collabopt.protocol.news import LARGEST_FIGURE, MAX_FIGURES, MAX_NAME, Mean

Sums = dict[str, tuple[float, int]]
"""By name, a weighted sum and its weight."""


def checked_figures(figures: Mapping[str, Any]) -> dict[str, float]:
    """Without NaN and inf, which come with a batch that is dropped anyway."""
    values = {name: _number(name, value) for name, value in figures.items()}
    return {name: value for name, value in values.items() if abs(value) <= LARGEST_FIGURE}


def _number(name: str, value: Any) -> float:
    if not name or len(name) > MAX_NAME or not name.isprintable():
        raise ConfigError(f"A figure cannot be named {name!r}: use 1 to {MAX_NAME} printable characters.")
    try:
        if not isinstance(value, str | bytes):
            return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError, RuntimeError):
        pass
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise ConfigError(f"The figure {name} is a {type(value).__name__}{shape}. Report one number.")


def _pour(source: Sums, target: Sums) -> None:
    for name, (total, weight) in source.items():
        old = target.get(name, (0.0, 0))
        target[name] = old[0] + total, old[1] + weight
    source.clear()


class Figures:
    """They move with the gradients: reported, then in an ended batch, then counted for a round."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._reported: Sums = {}
        self._ended: Sums = {}
        self._counted: Sums = {}
        self._behind: Sums = {}
        """Counted once the next round's batches were fixed."""

    # On the training thread

    def report(self, values: Mapping[str, float]) -> None:
        if len(names := self._names | values.keys()) > MAX_FIGURES:
            raise ConfigError(
                f"A peer can report {MAX_FIGURES} different figures, and with "
                f"{', '.join(sorted(names - self._names))} there would be {len(names)}. Report fewer."
            )
        self._names = names
        _pour({name: (value, 1) for name, value in values.items()}, self._reported)

    def batch_ended(self, samples: int) -> None:
        reported, self._reported = self._reported, {}
        _pour({name: (total / n * samples, samples) for name, (total, n) in reported.items()}, self._ended)

    def drop_reported(self) -> None:
        self._reported.clear()

    def drop_uncounted(self) -> None:
        self._ended.clear()

    # Under the place's lock

    def count(self, *, behind: bool) -> None:
        _pour(self._ended, self._behind if behind else self._counted)

    def means(self) -> dict[str, Mean]:
        return {
            name: Mean(
                value=max(min(total / weight, LARGEST_FIGURE), -LARGEST_FIGURE),
                samples=min(weight, (1 << 40) - 1),
            )
            for name, (total, weight) in self._counted.items()
            if weight
        }

    def spend(self) -> None:
        self._counted = {}

    def close_up(self) -> None:
        _pour(self._behind, self._counted)

    def forget(self) -> None:
        self._counted, self._behind = {}, {}
