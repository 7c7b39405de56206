"""The interface that every optimizer of a swarm has."""

import logging
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from numbers import Integral
from typing import Any, ClassVar

import torch

from collabopt.config import options_among
from collabopt.errors import ConfigError
from collabopt.optim.batch import BatchSize, batch_size_of
from collabopt.optim.checks import OldGradients, Watch, check_steps_alone
from collabopt.optim.engine.core import Engine
from collabopt.optim.engine.driver import EngineDriver, profile_of
from collabopt.optim.engine.method import Method
from collabopt.optim.engine.mismatches import fingerprint_later
from collabopt.optim.engine.stats import checked_figures
from collabopt.optim.modes import Modes, enter_training
from collabopt.optim.optimizer_list import as_one, members_of
from collabopt.optim.precision import without_autocast
from collabopt.optim.report import RoundReport
from collabopt.optim.state import checkpoint
from collabopt.optim.state.tensors import Deployment
from collabopt.optim.storage.hosted import HostedRun
from collabopt.optim.wrapper import OptimizerWrapper, evaluated
from collabopt.peer import Peer, handle_of
from collabopt.protocol.contact import Contact
from collabopt.protocol.news import Profile
from collabopt.protocol.records import Head

log = logging.getLogger(__name__)


def check_optimizer(optimizer: object) -> None:
    for each in members_of(optimizer):
        if isinstance(each, OptimizerWrapper):
            raise ConfigError("optimizer is already in a swarm. Pass the plain torch optimizer.")
        check_steps_alone(each)


@contextmanager
def undone_on_failure(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Building a scheduler changes the rates, and a second try must not start from those."""
    groups = optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else []
    saved = [{key: v if key == "params" else deepcopy(v) for key, v in group.items()} for group in groups]
    try:
        yield
    except BaseException:
        for group, before in zip(groups, saved, strict=True):
            group.clear()
            group.update(before)
        raise


def checked_end(until: Any) -> float:
    """The epoch at which `follow` returns."""
    if until is None:
        return math.inf
    if not isinstance(until, Integral) or isinstance(until, bool) or int(until) < 0:
        raise ConfigError(f"until={until!r} cannot work: give the epoch to wait for, or None to go on.")
    return int(until)


class FollowsHistory(ABC):
    """A maker of schedulers that go by the samples behind the weights, as a run file's may."""

    @abstractmethod
    def follow(self, head: Callable[[], Head]) -> None: ...

    @staticmethod
    def tell(scheduler: object, method: Method) -> None:
        """Before any commit is applied."""
        if isinstance(scheduler, FollowsHistory):
            shared = weakref.proxy(method.shared)
            scheduler.follow(lambda: shared.applied)


class SwarmOptimizer(OptimizerWrapper):
    """One process's member of a run."""

    _method_class: ClassVar[type[Method]]

    def __init__(self, arguments: dict[str, Any], **for_method: Any) -> None:
        """`arguments` are the `locals()` of the subclass's constructor.

        It takes `model`, `optimizer`, `peer`, `scheduler`, each of its method's settings, and `**unknown`.
        """
        model, optimizer, peer = arguments["model"], as_one(arguments["optimizer"]), arguments["peer"]
        check_optimizer(optimizer)
        if not isinstance(peer, Peer):
            raise ConfigError(f"peer is a {type(peer).__name__}. Pass a collabopt.Peer(initial_peers=[...]).")
        kind: Any = self._method_class
        settings = kind.Settings.checked(**options_among(arguments, kind.Settings), **arguments["unknown"])
        enter_training(optimizer)
        with undone_on_failure(optimizer):
            method = kind(model, optimizer, arguments["scheduler"], settings, **for_method)
            FollowsHistory.tell(arguments["scheduler"], method)
            super().__init__(optimizer)
            deployment = Deployment.of(optimizer)
            self._join(method, peer, profile_of(model, deployment.ranks), deployment)

    def _join(self, method: Method, peer: Peer, profile: Profile, deployment: Deployment) -> None:
        self._engine = engine = Engine(method)
        self._modes = method.modes = Modes(self._optimizer, engine.state.writing)
        engine.replica.on_commit = deployment.on_commit
        self._hosted: HostedRun | None = None
        self._trains = profile.trains
        self._has_trained = False
        self._fingerprint: Callable[[], bytes] | None = None
        self._settings = settings = method.settings
        self._peer: Peer | None = peer
        self._before_load = OldGradients()
        # A sharded node's ranks take local steps, and the schedule's, between the engine's steps.
        by_ranks = method.steps_locally and not method.model.whole
        self._watch = Watch(self.param_groups, scheduled=method.model.schedule is not None and not by_ranks)
        self._driver = EngineDriver(
            handle_of(peer).connect(), settings.run_id, engine, profile, may_found=not settings.join_only
        )
        self._leave = weakref.finalize(self, self._driver.stop)
        try:
            if handle_of(peer).ownership is not None:
                self._hosted = HostedRun(handle_of(peer), engine, self._optimizer, self._driver.stop)
            saved = (self._hosted or deployment).resume()
            held = None if saved is None else checkpoint.snapshot_of(saved, engine)
            self._driver.join(held)
            if saved is not None and held is not None and engine.shared.applied == held.head:
                checkpoint.restore_own(saved, engine, alone=self._driver.alone)
        except BaseException:
            self.shutdown()
            raise
        engine.untold.clear()

    @property
    def run_id(self) -> str:
        """The run's name, as it was given."""
        return self._settings.run_id

    @property
    def local_epoch(self) -> int:
        """The committed rounds behind the weights. It jumps on a load, and may fall when a split heals."""
        return self._engine.shared.applied.epoch

    @property
    def state_version(self) -> int:
        """Rises when, and only when, the state was loaded, averaged or stepped by a round. It never falls."""
        return self._engine.state.version

    @property
    def last_round(self) -> RoundReport | None:
        """The round that gave the current weights. None if they were loaded, or are the first."""
        return self._engine.last_round

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        batch_size: int | None = None,
        weight: float | torch.Tensor | None = None,
    ) -> Any:
        """Count one local batch, whose mean gradients are in `.grad`, and apply what the swarm has decided.

        `weight` is the batch's weight in the mean, such as its label tokens; by default its size. A batch of
        weight 0 is dropped. It blocks while a round runs, and while the target is met but peers are missing.
        """
        batch = batch_size_of(batch_size, self._settings.batch_size_per_step, weight)
        loss = evaluated(closure)
        self._step(batch if batch.weight else None)
        return loss

    def _step(self, batch: BatchSize | None) -> None:
        """With `None`, drop the batch and undo what it did to the buffers."""
        self._modes.check_training()
        if self._fingerprint is None and batch is not None:
            self._fingerprint = fingerprint_later([p.grad for g in self.param_groups for p in g["params"]])
        elif self._fingerprint is not None and self._engine.replica.fingerprint is None:
            self._engine.replica.fingerprint = self._fingerprint()  # by now it costs no wait for a device
        if self._engine.shared.torn and not self.load_state_from_peers():
            self.load_state_dict(self.state_dict())
        # With no gradients, a step that follows an interrupted one only goes on waiting.
        if self._before_load.are_still_there() or (self._interrupted and not self._has_gradients()):
            batch = None
        self._has_trained |= batch is not None
        self._driver.note_training(self._trains and (self._has_trained or self._engine.follows_until is None))
        with self._watch.step(self.param_groups):
            self._driver.drive(self._engine.step(batch))
        if self._hosted is not None:
            self._hosted.save_if_due()
        self._tell_rounds()

    def follow(self, until: int | None = None) -> None:
        """Hold the run without training: apply its rounds until `local_epoch` reaches `until`, or for good.

        It clears `.grad`, and calls `on_round`. A host's checkpoints are saved as in `step()`.
        """
        epoch = checked_end(until)
        self.zero_grad()
        with OptimizerHandle(self).following(epoch):
            while self.local_epoch < epoch:
                self._step(None)

    def _tell_rounds(self) -> None:
        untold = self._engine.untold
        on_round = self._settings.on_round
        while untold:
            report = untold.popleft()
            if on_round is not None:
                on_round(report)

    def report(self, /, **figures: float | torch.Tensor) -> None:
        """Give figures of the batch that the next `step()` counts, as in `opt.report(loss=loss)`.

        The swarm averages each by samples. The means appear in `last_round.figures`, and to watchers.
        """
        self._engine.shared.figures.report(checked_figures(figures))

    def load_state_from_peers(self) -> bool:
        """Replace this peer's state with the other members'. False, with nothing changed, if none has one."""
        handle = OptimizerHandle(self)
        if found := handle.download():
            with self._modes.training(loading=True):
                handle.apply_download()
        return found

    def _set_mode(self, *, training: bool) -> None:
        (self._modes.train if training else self._modes.eval)()

    def _note_load(self) -> None:
        self._before_load.note(self.param_groups)
        self._watch.loaded()

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything needed to resume: the model's weights and buffers too."""
        with self._modes.training():
            return checkpoint.save(self._engine)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go to a saved state. If other peers hold a history with more samples, theirs soon wins.

        A state of another run is not loaded, with a warning, once this run has trained and has other peers.
        """
        self._engine.raise_error()
        snapshot = checkpoint.snapshot_of(state_dict, self._engine)
        origin, head = state_dict.get("run_id", self.run_id), self._engine.shared.head
        if origin != self.run_id and head.epoch and head != snapshot.head and not self._driver.alone:
            log.warning(
                "This state was saved in run %r, and is not loaded: run %r has other peers, and has trained "
                "to epoch %d. To start from the state, choose a new run_id.",
                origin,
                self.run_id,
                head.epoch,
            )
            return
        if self._hosted is not None and self._hosted.refuses(snapshot.head):
            return
        with self._modes.training(loading=True):
            self._driver.adopt(snapshot)
            with without_autocast():
                self._engine.apply_due(everything=True)
            if self._engine.shared.applied == snapshot.head:
                checkpoint.restore_own(state_dict, self._engine, alone=self._driver.alone)
            if self._hosted is not None:
                self._hosted.save_if_due()
        self._note_load()

    def is_alive(self) -> bool:
        """Whether this peer is still a member of the run."""
        return self._engine.shared.error is None

    def shutdown(self) -> None:
        """Leave the run. The model keeps its weights, and `state_dict` still works."""
        self._leave()
        if self._hosted is not None:
            self._hosted.close()
        self._peer = None

    def __repr__(self) -> str:
        inner = type(self._optimizer).__name__
        return f"{type(self).__name__}({inner}, run_id={self.run_id!r}, local_epoch={self.local_epoch})"


def method_class_of(kind: type[SwarmOptimizer]) -> type[Method]:
    return kind._method_class


class OptimizerHandle:
    """All that the rest of the package may do with a swarm's optimizer, beyond its public members."""

    def __init__(self, optimizer: SwarmOptimizer) -> None:
        self._optimizer = optimizer
        self._engine = engine = optimizer._engine
        self._driver = optimizer._driver
        self.engine = engine
        self.method = engine.method
        self.modes = optimizer._modes
        self.raise_error = engine.raise_error
        self.deferrable_samples = engine.deferrable_samples
        self.defer = engine.defer
        self.drop_figures = engine.shared.figures.drop_reported
        self.serve_state = engine.replica.trainer_calls.serve
        self.changes_since = engine.state.changes_since
        self.ask_for_lease = self._driver.ask_for_lease
        self.ranked = self._driver.ranked

    @property
    def head(self) -> Head:
        """The commit that the weights are at."""
        return self._engine.shared.applied

    @property
    def latest(self) -> Head:
        """The last commit that this peer holds, which the weights may have yet to reach."""
        return self._engine.shared.head

    @property
    def torn(self) -> bool:
        """Whether the last update was cut short."""
        return self._engine.shared.torn

    @property
    def members(self) -> tuple[Contact, ...]:
        """The coordinator comes first."""
        return self._driver.members

    def waiting_for(self) -> str | None:
        """What holds this peer up, if anything. Any thread may ask."""
        with self._engine.shared.lock:
            return self._engine.reason_to_wait()

    def uncredited(self) -> int:
        with self._engine.shared.lock:
            return self.method.uncredited()

    def drop_batch(self) -> None:
        """A step that counts nothing, and undoes what the batch did to the buffers."""
        self._optimizer._step(None)

    def follow(self, seconds: float) -> None:
        """In place of `step`, for a member that does not train: apply what is committed within that time."""
        self.modes.check_training()
        self._driver.await_commit(seconds)
        self._driver.drive(self._engine.join())
        self._optimizer._tell_rounds()
        self.method.followed()

    @contextmanager
    def following(self, until: float) -> Iterator[None]:
        """Short of that epoch, each step in the block waits for the next round, with or without a batch."""
        self._engine.follows_until = until
        try:
            yield
        finally:
            self._engine.follows_until = None

    def download(self) -> bool:
        """Fetch the members' state. It touches no weights, so a sharded node's leader can do it alone."""
        self.raise_error()
        return self._driver.refresh()

    def apply_download(self) -> None:
        self._driver.drive(self._engine.join())
        self._optimizer._note_load()

    def check_loadable(self, state_dict: dict[str, Any]) -> None:
        self.raise_error()
        checkpoint.snapshot_of(state_dict, self._engine)
