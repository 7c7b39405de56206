"""The optimizer that makes the ranks of a `torchrun` job one peer."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Annotated, Any

import torch
from pydantic import Field

from collabopt.config import Config
from collabopt.errors import ConfigError
from collabopt.node.faults import LeaderOnlyError
from collabopt.node.meeting import Meeting
from collabopt.node.ranks import Ranks
from collabopt.optim.base import SwarmOptimizer, batch_size_of, check_optimizer
from collabopt.optim.collaborative import CollaborativeOptimizer
from collabopt.optim.ddp.agreement import RankSpec, agree, check_wrapper, wrapper_of
from collabopt.optim.ddp.lockstep import Lockstep
from collabopt.optim.ddp.replica import Replica
from collabopt.optim.ddp.roles import Follower, Leader, Role
from collabopt.optim.diloco import DiLoCo
from collabopt.optim.membership import while_waiting
from collabopt.optim.settings import Positive, Whole
from collabopt.optim.state.model import Inventory
from collabopt.optim.state.tensors import ModelTensors
from collabopt.optim.wrapper import OptimizerWrapper

log = logging.getLogger(__name__)


class NodeSettings(Config):
    """What followers use too. The inner optimizer checks the rest, on the leader."""

    authoritative_rank: Whole
    batch_size_per_step: Positive | None
    max_grad_norm: Annotated[float, Field(gt=0)] | None


class DDPOptimizer(OptimizerWrapper):
    """Makes the ranks of a process group one peer: a leader is in the swarm, and the others follow it.

        opt = DDPOptimizer(
            model, torch.optim.AdamW(model.parameters()),
            peer=peer, run_id="my-run", target_batch_size=4096, batch_size_per_step=32,
        )

    Every rank calls the constructor and `step()`, and nothing else is collective. `model` may be wrapped in
    DDP or not. Without `torch.distributed`, this behaves as the inner optimizer.

    Args:
        inner: the class of the leader's optimizer, `CollaborativeOptimizer` or `DiLoCo`.
        process_group: the node's ranks. By default the DDP wrapper's, or else all.
        authoritative_rank: the leader, counted inside `process_group`.
        **kwargs: for the inner optimizer. `batch_size_per_step` is one rank's.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        inner: Callable[..., SwarmOptimizer] = CollaborativeOptimizer,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        authoritative_rank: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer)
        self._model, self._inner, self._kwargs = model, inner, kwargs
        self._all_ranks_step = isinstance(inner, type) and issubclass(inner, DiLoCo)
        self._opt: SwarmOptimizer | None = None
        self._role: Role
        self._wrapper = wrapper_of(model)
        if process_group is None and self._wrapper is not None:
            process_group = self._wrapper.process_group
        self._ranks = Ranks.of(process_group, _home_of(model))
        try:
            if self._ranks is None:
                self._start_alone(authoritative_rank)
            else:
                with self._ranks.collectively("DDPOptimizer()"):
                    self._start_together(self._ranks, authoritative_rank)
        except BaseException:
            if self._opt is not None:
                self._opt.shutdown()
            raise

    def _create_optimizer(self) -> SwarmOptimizer:
        """Called on the leader alone. If it has followers, on another thread, so it may use no collective."""
        return self._inner(self._model, self._optimizer, **self._kwargs)

    def _check(self, leader: int, size: int) -> None:
        check_optimizer(self._optimizer)
        if not callable(self._inner) or (
            isinstance(self._inner, type) and not issubclass(self._inner, SwarmOptimizer)
        ):
            raise ConfigError(f"inner={self._inner!r} cannot work: give CollaborativeOptimizer or DiLoCo.")
        shared = {name: self._kwargs.get(name) for name in ("batch_size_per_step", "max_grad_norm")}
        self._settings = NodeSettings.checked(authoritative_rank=leader, **shared)
        if not 0 <= leader < size:
            raise ConfigError(
                f"authoritative_rank={leader} cannot work: it counts inside the process group, "
                f"whose ranks are 0 to {size - 1}."
            )

    def _start_alone(self, leader: int) -> None:
        self._check(leader, 1)
        if os.environ.get("WORLD_SIZE", "1") != "1" and not torch.distributed.is_initialized():
            log.warning(
                "torch.distributed is not initialised, so each rank joins as a peer of its own. "
                "Call torch.distributed.init_process_group() first to make them one."
            )
        self._lead(self._create_optimizer())

    def _start_together(self, ranks: Ranks, leader: int) -> None:
        Meeting(ranks, "check its arguments").hold(lambda: self._prepare(ranks, leader))
        agree(ranks, self._spec())
        meeting = Meeting(ranks, "join the run")
        meeting.hold(lambda: self._join(meeting) if ranks.rank == leader else None)
        self._lockstep = Lockstep(ranks, leader, self._role, self._replica, wrapped=self._wrapper is not None)
        self._lockstep.begin()

    def _prepare(self, ranks: Ranks, leader: int) -> None:
        self._check(leader, ranks.size)
        if self._wrapper is not None:
            check_wrapper(self._wrapper, ranks)
        inventory = Inventory.of(self._model, self._optimizer)
        self._replica = Replica(ranks, leader, inventory, self._optimizer)
        if ranks.rank != leader:
            tensors = None
            if self._all_ranks_step:
                tensors = ModelTensors(inventory, self._optimizer, self._kwargs.get("scheduler"))
            self._role = Follower(inventory, tensors, self._settings.max_grad_norm)

    def _spec(self) -> RankSpec:
        settings: dict[str, object] = {
            "inner": "DiLoCo" if self._all_ranks_step else "not DiLoCo",
            "authoritative_rank": self._settings.authoritative_rank,
            "the model": "not wrapped" if self._wrapper is None else "wrapped in DDP",
            **self._replica.hyperparameters.settings,
        }
        if self._wrapper is not None:
            settings["batch_size_per_step, under the DDP wrapper,"] = self._settings.batch_size_per_step
        if self._all_ranks_step:
            settings["max_grad_norm"] = self._settings.max_grad_norm
            settings["scheduler"] = "not given" if self._kwargs.get("scheduler") is None else "given"
        return RankSpec(
            tensors=self._replica.inventory.specs, settings={name: str(v) for name, v in settings.items()}
        )

    def _join(self, meeting: Meeting) -> None:
        given_up = threading.Event()

        def check() -> None:
            if given_up.is_set():  # no Ctrl-C reaches that thread
                raise CancelledError

        try:
            with while_waiting(check):
                created = meeting.wait_for(self._create_optimizer, undo=lambda late: late.shutdown())
        except BaseException:
            given_up.set()
            raise
        self._lead(created)
        if isinstance(created, DiLoCo) != self._all_ranks_step:
            raise ConfigError(
                f"The leader has built a {type(created).__name__}, which its followers do not expect. "
                "Pass that class itself as inner, and its options to DDPOptimizer."
            )

    def _lead(self, created: object) -> None:
        if not isinstance(created, SwarmOptimizer):
            raise ConfigError(
                f"inner gave a {type(created).__name__}. Give CollaborativeOptimizer or DiLoCo."
            )
        self._opt, self._role = created, Leader(created)

    @property
    def is_leader(self) -> bool:
        """Whether this is the authoritative rank."""
        return self._opt is not None

    @property
    def opt(self) -> SwarmOptimizer:
        """The inner optimizer, on the leader."""
        return self._leaders("opt")

    @property
    def local_epoch(self) -> int:
        """The committed rounds behind the weights. Equal on all ranks after every `step()`."""
        return self._role.position.epoch

    @property
    def state_version(self) -> int:
        """The leader's. Equal on all ranks after every `step()`."""
        return self._role.position.version

    def step(self, closure: Callable[[], Any] | None = None, *, batch_size: int | None = None) -> Any:
        """Count one batch of every rank, and leave all ranks with the leader's weights.

        `batch_size` is this rank's. An error on any rank is raised on all.
        """
        if self._ranks is None:
            return self.opt.step(closure, batch_size=batch_size)
        loss = None

        def prepare() -> int:
            nonlocal loss
            # Before anything can fail, since the other ranks need this one in DDP's backward.
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            return batch_size_of(batch_size, self._settings.batch_size_per_step)

        try:
            with self._ranks.collectively("step()"):
                self._lockstep.step(prepare)
        finally:
            if self._ranks.lost:
                self.shutdown()
        return loss

    def load_state_from_peers(self) -> bool:
        """Load on the leader; followers get the result at the next step. On a follower it gives False."""
        return self._opt is not None and self._opt.load_state_from_peers()

    def state_dict(self) -> dict[str, Any]:
        """On the leader, a copy of everything needed to resume."""
        return self._leaders("state_dict()").state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load on the leader; followers get the result at the next step. On a follower it does nothing."""
        if self._opt is not None:
            self._opt.load_state_dict(state_dict)

    def is_alive(self) -> bool:
        """Whether the node is in the run. A follower knows only of its own shutdown, and of a lost rank."""
        return self._role.is_alive()

    def shutdown(self) -> None:
        """Leave the run, without waiting for any rank. A later `step()` raises on all."""
        self._role.shutdown()

    def _leaders(self, name: str) -> SwarmOptimizer:
        if self._opt is None:
            assert self._ranks is not None
            ranks = self._ranks
            raise LeaderOnlyError(
                f"{name} exists only on the node's leader, and this is {ranks.name(ranks.rank)}. "
                f"Ask {ranks.name(self._settings.authoritative_rank)}, under `if opt.is_leader:`."
            )
        return self._opt

    if not TYPE_CHECKING:  # or type checkers would accept any misspelt attribute

        def __getattr__(self, name):
            if name.startswith("_") or "_role" not in vars(self):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(self._leaders(name), name)

    def __repr__(self) -> str:
        inner = f"follower, local_epoch={self.local_epoch}" if self._opt is None else repr(self._opt)
        return f"{type(self).__name__}({inner})"


def _home_of(model: object) -> torch.device:
    parameter = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
    return torch.device("cpu") if parameter is None else parameter.device
