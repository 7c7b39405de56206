"""The optimizer that a training framework holds. It joins the run only once the framework is ready."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed as dist
from torch import nn

from collabopt.errors import ConfigError
from collabopt.integrations.options import Options
from collabopt.optim.base import check_optimizer
from collabopt.optim.ddp.optimizer import DDPOptimizer
from collabopt.optim.state.model import Inventory
from collabopt.optim.wrapper import OptimizerWrapper, evaluated


class DeferredOptimizer(OptimizerWrapper):
    """A `DDPOptimizer` from `_join` on, and until then a stand-in that a framework may prepare and resume.

    Frameworks move the model, wrap it in DDP and overwrite its weights after they have been given an
    optimizer. None of that may happen to a member of a run, whose weights other peers download.
    """

    # The DDP wrapper gives all ranks the same overflow, so the framework's own handling keeps them together.
    _step_supports_amp_scaling = False

    def __init__(self, optimizer: torch.optim.Optimizer, options: Options) -> None:
        check_optimizer(optimizer)
        super().__init__(optimizer)
        self._options = options
        self._node: DDPOptimizer | None = None
        self._resumed: dict[str, Any] | None = None
        self._samples = 0
        """Behind the gradients in `.grad`, as the framework's adapter has counted them."""
        self._losses: list[torch.Tensor] = []
        """Of the same batches. A step that the framework skips must not leave them to the next."""

    def _join(self, model: nn.Module, **from_framework: Any) -> None:
        """Collective. `model` is what the framework calls: on its device, and in DDP if it has ranks."""
        resumed, self._resumed, self._samples = self._resumed, None, 0
        self._node = DDPOptimizer(model, self._optimizer, **{**from_framework, **self._options.for_optimizer})
        try:
            # An older state would only be replaced again, by a second download.
            if resumed is not None and resumed["epoch"] >= self._node.local_epoch:
                self._resume(self._node, model, resumed)
        except BaseException:
            self.shutdown()
            raise

    def _resume(self, node: DDPOptimizer, model: nn.Module, saved: dict[str, Any]) -> None:
        frozen = saved["run"].get("frozen") or Inventory.of(model, self._optimizer).frozen
        node.load_state_dict({**saved, "run": {**saved["run"], "frozen": frozen}})
        if _ranks() > 1:
            # Followers get a loaded state from a step that drops its batch. This one spares a real batch.
            node.zero_grad()
            node.step(batch_size=1)

    @property
    def _joined(self) -> DDPOptimizer:
        if self._node is None:
            raise ConfigError("This optimizer joins its run when training begins, and that has not happened.")
        return self._node

    @property
    def _finished(self) -> bool:
        """Whether the run has reached `max_rounds`. All ranks agree."""
        limit = self._options.max_rounds
        return limit is not None and self._node is not None and self._node.local_epoch >= limit

    def _progress(self) -> dict[str, int]:
        """For the framework's log."""
        if self._node is None:
            return {}
        if not self._node.is_leader:
            return {"round": self._node.local_epoch}
        report = self._node.opt.last_round
        return {"round": self._node.local_epoch, "peers": len(report.samples) if report else 0}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        node, loss = self._joined, evaluated(closure)
        samples, self._samples = self._samples, 0
        losses, self._losses = self._losses, []
        if self._has_gradients() and not self._finished:
            if losses and not node._settings.foreign:
                node.report(loss=torch.stack([each.float().mean() for each in losses]).mean())
            given = self._options.for_optimizer.get("batch_size_per_step")
            node.step(batch_size=given or self._mean_over_ranks(samples) or None)
        return loss

    def _mean_over_ranks(self, samples: int) -> int:
        """DDP weights the ranks equally, whatever their batches hold."""
        if _ranks() == 1:
            return samples
        device = next(p.device for group in self.param_groups for p in group["params"])
        total = torch.tensor(samples, device=device)
        dist.all_reduce(total)
        return round(int(total) / _ranks())

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._samples, self._losses = 0, []
        self._optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The run's state, less the frozen weights: a checkpoint of an adapter must not hold its base."""
        if self._node is None or not self._node.is_leader:
            return dict(self._optimizer.state_dict())
        state = self._node.state_dict()
        return {**state, "run": {**state["run"], "frozen": {}}}

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """The whole state, frozen weights too, so that any peer of the run can open it."""
        self._joined.save_checkpoint(path)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A run's state is kept for `_join`. A plain optimizer's is taken too, to found a run with."""
        if self.is_alive():
            raise ConfigError("This optimizer is in a run. Resume through the framework's own checkpoints.")
        if isinstance(state_dict.get("run"), dict) and type(state_dict.get("epoch")) is int:
            self._resumed = state_dict
        else:
            self._optimizer.load_state_dict(state_dict)

    def is_alive(self) -> bool:
        return self._node is not None and self._node.is_alive()

    def shutdown(self) -> None:
        if self._node is not None:
            self._node.shutdown()

    if not TYPE_CHECKING:  # or type checkers would accept any misspelt attribute

        def __getattr__(self, name):
            if name.startswith("_") or vars(self).get("_node") is None:
                raise AttributeError(
                    f"{type(self).__name__!r} object has no attribute {name!r}. "
                    "The run's attributes exist once training has begun."
                )
            return getattr(self._node, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._node or 'not joined yet'})"


def samples_in(batch: object) -> int:
    """The length of a batch's first tensor, or 0 if it has none."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.ndim else 0
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    return next(filter(None, map(samples_in, batch)), 0) if isinstance(batch, list | tuple) else 0


def _ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
