"""A sharded model as the leader's optimizer sees it: whole, and in host memory."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import torch

from collabopt.errors import ConfigError
from collabopt.node.orders import Orders
from collabopt.optim.ddp.shard import Shard
from collabopt.optim.ddp.trees import host_blanks
from collabopt.optim.state.schedule import Schedule, SchedulerLike
from collabopt.optim.state.tensors import Gradients
from collabopt.optim.state.tree import Tree


class Staged:
    """The `Access` of a sharded node. What it exports is what a process with the whole model would."""

    whole = False
    device = torch.device("cpu")

    def __init__(self, shard: Shard, orders: Orders, scheduler: SchedulerLike | None, offload: bool) -> None:
        if offload:
            raise ConfigError(
                "offload_optimizer does not work on a sharded node, whose ranks each keep a part of the "
                "optimizer's state. Leave it out; with fully_shard, its CPUOffloadPolicy does that job."
            )
        self._shard, self._give, own = shard, orders.give, shard.tensors
        self.inventory, self.hyperparameters = own.inventory, own.hyperparameters
        self.schedule = own.schedule = None if scheduler is None else Schedule(scheduler, own.optimizer)
        self._give(shard.begin)

    @property
    def at_hand(self) -> bool:
        return self._shard.collected is not None

    @property
    def settings(self) -> dict[str, str]:
        return self._shard.tensors.settings

    @cached_property
    def weights(self) -> Mapping[str, torch.Tensor]:
        return dict(host_blanks(self.inventory.trained))

    def pull(self, names: Collection[str]) -> None:
        self._give(self._shard.collect_weights, {name: self.weights[name] for name in names})

    def push(self, names: Collection[str]) -> None:
        self._give(self._shard.deal_weights, {name: self.weights[name] for name in names})

    def gather(self) -> Gradients:
        raise AssertionError("a sharded node's ranks keep its gradients")

    def apply(self, gradients: Gradients, hyperparameters: Sequence[float]) -> None:
        self._give(self._shard.apply, gradients, hyperparameters or self.hyperparameters.read())

    def reset_optimizer(self) -> None:
        self._give(self._shard.reset)

    def export(self) -> dict[str, Tree]:
        return self._shard.state_of(self._shard.collected or self._give(self._shard.collect_all))

    def agreed(self) -> Tree:
        weights = host_blanks(self.inventory.trained)
        self._give(self._shard.collect_weights, weights)
        return [weights, self._give(self._shard.collect_state)]

    def check(self, tree: Tree) -> None:
        self._shard.tensors.check(tree)

    def import_(self, tree: Tree, *, mending: bool) -> None:
        self._give(self._shard.load, tree, mending=mending)
