"""How a method of training reaches the model, whether this process holds it whole or leads its shards."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import torch

from collabopt.optim.state.hyperparameters import Hyperparameters
from collabopt.optim.state.model import Inventory
from collabopt.optim.state.schedule import Schedule, SchedulerLike
from collabopt.optim.state.tensors import Gradients, ModelTensors, Tensors


class Access(Tensors, Protocol):
    inventory: Inventory
    hyperparameters: Hyperparameters
    schedule: Schedule | None

    @property
    def whole(self) -> bool:
        """If not, the node's ranks have checked each batch, and taken DiLoCo's inner step, by themselves."""

    @property
    def device(self) -> torch.device:
        """Where a whole gradient is kept."""

    @property
    def settings(self) -> dict[str, str]:
        """What every peer of the run must have alike."""

    @property
    def weights(self) -> Mapping[str, torch.Tensor]:
        """The trained weights, whole. They are the model's after a `pull`, and reach it with a `push`."""

    def pull(self, names: Collection[str]) -> None: ...

    def push(self, names: Collection[str]) -> None: ...

    def gather(self) -> Gradients: ...

    def apply(self, gradients: Gradients, hyperparameters: Sequence[float]) -> None: ...

    def reset_optimizer(self) -> None: ...


Factory = Callable[[SchedulerLike | None, bool], Access]
"""Takes the scheduler, and whether to offload."""

_factory: ContextVar[Factory | None] = ContextVar("factory", default=None)


@contextmanager
def reached_through(factory: Factory) -> Iterator[None]:
    """Have an optimizer that is built here use `factory`, which its signature has no place for."""
    token = _factory.set(factory)
    try:
        yield
    finally:
        _factory.reset(token)


def access_to(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    scheduler: SchedulerLike | None,
    *,
    offload: bool = False,
) -> Access:
    if (factory := _factory.get()) is not None:
        return factory(scheduler, offload)
    return ModelTensors(Inventory.of(model, optimizer), optimizer, scheduler, offload=offload)
