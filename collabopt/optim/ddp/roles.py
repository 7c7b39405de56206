"""What the leader and a follower each do with a batch, before the ranks meet."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from collabopt.errors import NetworkError
from collabopt.optim.base import SwarmOptimizer
from collabopt.optim.gradients import are_finite
from collabopt.optim.membership import while_waiting
from collabopt.optim.methods.inner_step import InnerStep
from collabopt.optim.state.buffers import Buffers
from collabopt.optim.state.global_copies import GlobalCopies
from collabopt.optim.state.model import Inventory
from collabopt.optim.state.tensors import ModelTensors
from collabopt.optim.state_averager import Changes


class Position(NamedTuple):
    version: int
    epoch: int


UNKNOWN = Position(version=-1, epoch=0)


class Role(Protocol):
    @property
    def tensors(self) -> ModelTensors | None:
        """The optimizer and schedule, if every rank takes steps of its own with them."""

    @property
    def position(self) -> Position:
        """Where this rank's weights are."""

    def take_batch(self, samples: int | None, keep_alive: Callable[[], None]) -> None:
        """`samples` are the whole node's. With None, the batch is dropped."""

    def changes_since(self, version: int) -> Changes:
        """As far as this rank knows. Only the leader's count."""

    def caught_up(self, position: Position) -> None:
        """The ranks now hold the leader's state."""

    def is_alive(self) -> bool: ...

    def shutdown(self) -> None: ...


class Leader:
    def __init__(self, optimizer: SwarmOptimizer) -> None:
        self._optimizer = optimizer
        held = optimizer._engine.state.tensors
        self.tensors = held.local if isinstance(held, GlobalCopies) else None

    @property
    def position(self) -> Position:
        return Position(self._optimizer.state_version, self._optimizer.local_epoch)

    def take_batch(self, samples: int | None, keep_alive: Callable[[], None]) -> None:
        with while_waiting(keep_alive):
            if samples is None:
                self._optimizer._step(None)
            else:
                self._optimizer.step(batch_size=samples)

    def changes_since(self, version: int) -> Changes:
        return self._optimizer._engine.state.changes_since(version)

    def caught_up(self, position: Position) -> None:
        pass

    def is_alive(self) -> bool:
        return self._optimizer.is_alive()

    def shutdown(self) -> None:
        self._optimizer.shutdown()


class Follower:
    def __init__(
        self, inventory: Inventory, tensors: ModelTensors | None, max_grad_norm: float | None
    ) -> None:
        self.tensors, self.position = tensors, UNKNOWN
        self._inner_step = None if tensors is None else InnerStep(tensors, max_grad_norm)
        self._trained, self._buffers = inventory.trained, Buffers(inventory.buffers)
        self._alive = True

    def take_batch(self, samples: int | None, keep_alive: Callable[[], None]) -> None:
        if not self._alive:
            raise NetworkError("This optimizer has been shut down. Make a new one.")
        # The leader drops the same batches, having the same gradients. Were a follower to keep the buffers
        # that a NaN has spoilt, DDP's next forward would hand them to the leader.
        if samples is not None and self._use_gradients():
            self._buffers.kept = self._buffers.copy()
        else:
            self._buffers.restore()

    def _use_gradients(self) -> bool:
        if self._inner_step is not None:
            return self._inner_step()
        return not self._buffers.numel or are_finite([p.grad for p in self._trained.values()])

    def changes_since(self, version: int) -> Changes:
        return Changes(loaded=False, parameters=frozenset())

    def caught_up(self, position: Position) -> None:
        self.position, self._buffers.kept = position, self._buffers.copy()

    def is_alive(self) -> bool:
        return self._alive

    def shutdown(self) -> None:
        self._alive = False
