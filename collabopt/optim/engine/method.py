"""What sets one method of training apart from another."""

# ruff: noqa: B027

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import ClassVar

from collabopt.optim.batch import BatchSize
from collabopt.optim.checks import DropCounter, are_finite, clip_factor, norm_of
from collabopt.optim.engine.shared import SharedState
from collabopt.optim.engine.stats import Pace
from collabopt.optim.exchange import Exchange
from collabopt.optim.modes import Modes, Weights
from collabopt.optim.precision import without_autocast
from collabopt.optim.settings import RunSettings
from collabopt.optim.state.state_averager import StateAverager
from collabopt.optim.state.tensors import Access, Gradients, Tensors
from collabopt.optim.state.tree import Tree, digest_tree
from collabopt.protocol.records import Head, digest_of
from collabopt.protocol.spec import RunSpec
from collabopt.swarm.history import Entry
from collabopt.swarm.replica import Contribution, Offer

Waits = Generator[Callable[[], bool], None, None]
"""Work that yields a condition whenever it cannot go on. Its driver tests that under the shared lock.

So a thread can block on the conditions, and a simulator can await them.
"""


class Method(ABC):
    """A way of training: what a batch does, what a round carries, and what a commit does to the weights.

    A subclass is made from the module, optimizer, scheduler and settings. It sets `exchanges` and `spec`, and
    writes the six abstract methods. The rest have defaults.
    """

    Settings: ClassVar[type[RunSettings]] = RunSettings
    steps_locally: ClassVar[bool] = False
    """Whether each batch steps the optimizer. Every rank of a node then takes a `LocalStep` by itself."""
    exchanges: Sequence[Exchange]
    """Rounds take these in turn."""
    spec: RunSpec
    fetch: Callable[[], Gradients] | None = None
    """Set by a node whose ranks check and keep its batches, in place of `model.gather`. Call it only once a
    batch counts, so that a round waits for the ranks however long they take."""
    modes: Modes | None = None
    on_norm: Callable[[float], None] | None = None
    """If set, `apply` gives it the norm of each commit's mean, before any clipping."""
    is_alone: Callable[[], bool]
    """Whether no other member holds a replica, as far as is known."""

    def __init__(
        self, model: Access, settings: RunSettings, clock: Callable[[], float], agreed: Tensors | None = None
    ) -> None:
        """`agreed` is what commits act on, if that is not the model itself."""
        self.model = model
        self.settings = settings
        self.state = StateAverager(agreed or model, model.inventory, robust=settings.robust)
        first = digest_of([b"first", digest_tree(self.state.export())])
        self.first = Head(epoch=0, id=first, samples=0)
        self.shared = SharedState(self.first)
        self.pace = Pace(clock)
        self.is_alone = lambda: True

    @property
    def held(self) -> Weights:
        """Under the state's lock: the weights of training, if the model shows others for now."""
        return self.modes.held if self.modes else {}

    def _spec(self, settings: dict[str, str], *, target_samples: int, hyperparameters: int) -> RunSpec:
        return RunSpec(
            settings=settings,
            tensors=self.model.inventory.specs,
            target_samples=target_samples,
            hyperparameters=hyperparameters,
            layouts=tuple(exchange.layout for exchange in self.exchanges),
        )

    # Training: on the training thread

    @abstractmethod
    def take_batch(self, batch: BatchSize) -> Waits: ...

    @abstractmethod
    def apply(self, entry: Entry, *, again: bool) -> None:
        """Under the state's lock. A commit comes `again` after drift was mended from an older state."""

    def hyperparameter_names(self) -> list[str]:
        """Of those that a plan carries."""
        return self.model.hyperparameters.names

    def forecast(self, rounds: int) -> list[tuple[float, ...]]:
        """This peer's hyperparameters for the weights' next commits, or one set if they never change."""
        model, current = self.model, self.model.hyperparameters.read()
        return (
            [current, *model.schedule.peek(model.hyperparameters, rounds - 1)]
            if model.schedule
            else [current]
        )

    # A round: on either thread, under the shared lock

    @abstractmethod
    def holding(self) -> tuple[int, bool]:
        """The samples for the next round, and whether this peer wants that round called."""

    @abstractmethod
    def must_wait(self) -> bool:
        """Whether another batch would be wasted before the round has gone further."""

    @abstractmethod
    def seal(self) -> Offer | None: ...

    @abstractmethod
    def forget(self) -> None:
        """Drop what was gathered, which belongs to no round any more."""

    def release(self, *, discard: bool) -> None:
        if discard:
            self.forget()

    def committed(self, entry: Entry, contribution: Contribution | None) -> None:
        self.shared.figures.spend()
        self.forget()

    # For a method that trains on while a round runs: under the shared lock, but for the last two

    def due_epoch(self) -> int:
        """The epoch that the weights should be at for the next batch."""
        return self.shared.head.epoch

    def batches_to_go(self) -> int:
        """How many batches must end before this peer has given a called round all it can."""
        return 1

    def deferrable_samples(self) -> int:
        """With this many more samples, a step would have more to do than to count them."""
        return 0

    def uncredited(self) -> int:
        """The samples taken so far that commits after the applied one should hold, once for each of them."""
        return 0

    def has_pending(self) -> bool:
        """Whether there is work for the training thread, other than commits."""
        return False

    def run_pending(self) -> None:
        """Do what `has_pending` asks for."""

    def followed(self) -> None:
        """A peer that does not train has applied what was committed."""

    # For a method with more to save than the run's state: on the training thread

    def before_save(self) -> None:
        """Under the state's lock."""

    def export_own(self) -> Tree:
        return None

    def check_own(self, tree: Tree, epoch: int) -> None:
        """Raise `StateError` unless `import_own` can take it."""

    def import_own(self, tree: Tree, *, alone: bool) -> None:
        """Unless this peer is `alone`, others may be loading the same state."""


class LocalStep:
    """A step on this peer's own batch. It needs no network, so every rank of a node can take it."""

    def __init__(self, model: Access, max_grad_norm: float | None) -> None:
        self._model = model
        self._max_grad_norm = max_grad_norm
        self._drops = DropCounter()

    @without_autocast()
    def __call__(self) -> bool:
        """Step the optimizer and the schedule on `.grad`, which stays as it is. False if it is not finite."""
        gradients = self._model.gather()
        norm = None if self._max_grad_norm is None else norm_of(gradients)
        if not ((norm is not None and math.isfinite(norm)) or are_finite(gradients)):
            self._drops.dropped()
            return False
        if norm is not None and (factor := clip_factor(norm, self._max_grad_norm)) < 1:
            gradients = [None if g is None else g.detach() * factor for g in gradients]
        self._model.apply(gradients, ())
        return True
