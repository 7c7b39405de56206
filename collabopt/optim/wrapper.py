"""What it takes for an object that holds a torch optimizer to be one."""

from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import Any, Self

import torch

from collabopt.errors import ConfigError


def _forwarded(name: str) -> Any:
    return property(
        lambda self: getattr(self._optimizer, name), lambda self, value: setattr(self._optimizer, name, value)
    )


class OptimizerWrapper(torch.optim.Optimizer, ABC):
    """Its groups, state and defaults are those of the optimizer that it wraps."""

    param_groups = _forwarded("param_groups")
    state = _forwarded("state")
    defaults = _forwarded("defaults")

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        # The base class is run for its hooks. What else it sets up is thrown away.
        self._optimizer: Any = SimpleNamespace()
        super().__init__([{"params": []}], {})
        self._optimizer = optimizer

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(self._optimizer, SimpleNamespace):
            raise ConfigError(
                "A run's parameters are fixed. Add the group before you wrap the optimizer, on every peer."
            )

    @abstractmethod
    def shutdown(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __getstate__(self) -> dict[str, Any]:
        raise ConfigError(f"A {type(self).__name__} cannot be pickled or copied. Save its state_dict().")
