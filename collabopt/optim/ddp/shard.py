"""One rank's part of a sharded model and its optimizer, and what all ranks do with theirs together."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from collabopt.node.buckets import broadcast
from collabopt.node.meeting import Meeting
from collabopt.node.placement import Placement, is_distributed, local
from collabopt.node.ranks import Ranks
from collabopt.node.transfer import NOTHING, Item, collect, deal
from collabopt.optim.ddp.sharding import Sharding, reshard
from collabopt.optim.ddp.trees import host_blanks, share_outline, share_tree
from collabopt.optim.precision import without_autocast
from collabopt.optim.state.tensors import Gradients, ModelTensors
from collabopt.optim.state.tree import Tree, header_of, map_tensors, tensors_in


class Shard:
    """Every rank calls each method at once. Only the leader passes arguments and gets results, all whole."""

    def __init__(self, ranks: Ranks, leader: int, sharding: Sharding, tensors: ModelTensors) -> None:
        self.tensors, self.sharding = tensors, sharding
        self._ranks, self._leader, self._leading = ranks, leader, ranks.rank == leader
        self._trained = tensors.inventory.trained
        self._parameters = tensors.inventory.trained | tensors.inventory.frozen
        self.collected: dict[str, Tree] | None = None
        """On the leader, the result of the last `collect_all`, until the shards change."""

    @property
    def tasks(self) -> list[Callable[[], object]]:
        weights = [self.collect_weights, self.deal_weights]
        return [*weights, self.collect_state, self.collect_all, self.begin, self.load, self.apply, self.reset]

    # Weights

    def collect_weights(self, into: Mapping[str, torch.Tensor] | None = None) -> None:
        collect(self._ranks, self._leader, self._weight_items(into or {}))

    def deal_weights(self, weights: Mapping[str, torch.Tensor] | None = None) -> None:
        self._changing()
        given = {
            name: whole.detach().to(self._parameters[name].dtype) for name, whole in (weights or {}).items()
        }
        deal(self._ranks, self._leader, self._weight_items(given))

    def _weight_items(self, whole: Mapping[str, torch.Tensor]) -> list[Item]:
        names = share_tree(self._ranks, list(whole), self._leader)
        placed = self.sharding.weights
        return [Item(placed[name], local(self._parameters[name]), whole.get(name, NOTHING)) for name in names]

    # The optimizer's state

    def collect_state(self, placed: Mapping[str, Placement] | None = None) -> Tree:
        ranks, placed = self._ranks, placed or self.sharding.steps
        self._together("describe its optimizer's state", lambda: header_of(self._own_state()))
        own, blank = self._own_state(), {}
        speakers = {name: placed[name].as_whole(self._leader).givers[0] for name in self._trained}
        for rank in sorted(set(speakers.values())):
            blank |= share_outline(ranks, {name: own[name] for name in own if speakers[name] == rank}, rank)
        blank = {name: blank[name] for name in self._trained if name in blank}
        own = {name: map_tensors(own[name], partial(_as_placed, self._trained[name])) for name in own}
        whole = host_blanks(blank) if self._leading else blank
        collect(ranks, self._leader, self._state_items(placed, own, whole))
        return whole

    def _own_state(self) -> Tree:
        return self.tensors.export_optimizer()["optimizer"]["state"]

    def _state_items(self, placed: Mapping[str, Placement], own: Tree, whole: Tree) -> list[Item]:
        items = []
        for name, state in whole.items():
            wholes, uncut = tensors_in(state), placed[name].as_whole(self._leader)
            parts = tensors_in(own[name]) if name in own else [NOTHING] * len(wholes)
            for part, tensor in zip(parts, wholes, strict=False):
                is_cut = tensor.shape == self._trained[name].shape
                items.append(Item(placed[name] if is_cut else uncut, local(part), tensor))
        return items

    # Everything

    def collect_all(self, placed: Mapping[str, Placement] | None = None) -> dict[str, Tree]:
        inventory = self.tensors.inventory
        frozen, weights = host_blanks([inventory.frozen, inventory.trained]) if self._leading else ({}, {})
        self.collect_weights(frozen | weights)
        collected = {"frozen": frozen, "weights": weights, "state": self.collect_state(placed)}
        self.collected = collected if self._leading else None
        return collected

    def state_of(self, collected: dict[str, Tree]) -> dict[str, Tree]:
        """In the form that a whole model exports. The leader needs no other rank for this."""
        own = self.tensors.export_optimizer()
        return {
            "frozen": collected["frozen"],
            "weights": collected["weights"],
            "optimizer": {"groups": own["optimizer"]["groups"], "state": collected["state"]},
            "scheduler": own["scheduler"],
        }

    def begin(self) -> None:
        """As `level`, before the optimizer is shared out: where the leader has its state, that counts."""
        self.level(self.sharding.weights)

    def level(self, placed: Mapping[str, Placement] | None = None) -> None:
        """Make the ranks that hold the same part equal."""
        collected = self.collect_all(placed)
        self.load(self.state_of(collected) if self._leading else None)
        self.collected = collected if self._leading else None

    def load(self, tree: Tree = None, *, mending: bool = False) -> None:
        ranks, leader, inventory = self._ranks, self._leader, self.tensors.inventory
        self.deal_weights(tree and tree["frozen"] | tree["weights"])
        small = tree and [tree["optimizer"]["groups"], tree["scheduler"]]
        groups, schedule = share_tree(ranks, small, leader)
        state = tree and {
            name: dict(sorted(s.items())) for name, s in tree["optimizer"]["state"].items() if s
        }
        blank = share_outline(ranks, state, leader)

        def make_room() -> None:
            """The state is received where it will live, so that a device never holds it twice."""
            held = (name for name in blank if ranks.rank in self.sharding.steps[name].holders)
            stand_ins = {
                name: map_tensors(blank[name], partial(_stand_in, self._trained[name])) for name in held
            }
            rest = {"optimizer": {"groups": groups, "state": stand_ins}, "scheduler": schedule}
            self.tensors.import_(
                {"frozen": inventory.frozen, "weights": self._trained, **rest}, mending=mending
            )

        self._together("take the optimizer's state", make_room)
        deal(ranks, leader, self._state_items(self.sharding.steps, self._own_state(), state or blank))

    def reset(self) -> None:
        self._changing()
        self.tensors.reset_optimizer()

    # Steps

    def apply(self, gradients: Gradients = (), hyperparameters: Sequence[float] = ()) -> None:
        """Each rank gets the gradients of its share alone, and steps that."""
        ranks, placed = self._ranks, self.sharding.steps
        whole = {name: g for name, g in zip(self._trained, gradients, strict=False) if g is not None}
        names, hyperparameters = share_tree(ranks, [list(whole), list(hyperparameters)], self._leader)
        own = {
            name: torch.empty_like(self._trained[name])
            for name in names
            if ranks.rank in placed[name].holders
        }
        items = [
            Item(
                placed[name],
                local(own.get(name, NOTHING)),
                whole.get(name, NOTHING).to(self._trained[name].dtype),
            )
            for name in names
        ]
        deal(ranks, self._leader, items)
        self._together(
            "step its shard", lambda: self._step(list(map(own.get, self._trained)), hyperparameters)
        )
        self._spread()

    def step_locally(self, factor: float) -> None:
        """DiLoCo's inner step, on `.grad` times `factor`. Every rank passes the same."""
        steps, gradients = self.sharding.steps, []
        for name, parameter in self._trained.items():
            gradient = parameter.grad if self._ranks.rank in steps[name].holders else None
            gradients.append(gradient if gradient is None or factor == 1 else gradient.detach() * factor)
        try:
            self._step(gradients, ())
        finally:
            self._spread()

    @without_autocast()
    def _step(self, gradients: Gradients, hyperparameters: Sequence[float]) -> None:
        self._changing()
        self.tensors.apply(gradients, hyperparameters)

    def _spread(self) -> None:
        """Each owner sends out the weights that it has stepped for all."""
        owners = self.sharding.owners
        for rank in sorted(set(owners.values())):
            broadcast(self._ranks, [self._trained[name] for name in owners if owners[name] == rank], rank)

    def _changing(self) -> None:
        self.collected = None
        reshard(self.sharding.modules)

    def _together(self, topic: str, work: Callable[[], object]) -> None:
        """Work of each rank's own. If it fails on one, all raise, and so stay in step."""

        def part() -> None:
            work()

        Meeting(self._ranks, topic, interruptible=False).hold(part)


def _as_placed(parameter: Any, state: Any) -> Any:
    """Cut like the parameter if it has its shape, and otherwise whole, as factored moments are."""
    if not is_distributed(state):
        return state
    if state.shape == parameter.shape:
        return state.redistribute(placements=parameter.placements)
    return state.full_tensor()


def _stand_in(parameter: torch.Tensor, blank: torch.Tensor) -> torch.Tensor:
    """A tensor like the one that the optimizer would have made."""
    if blank.shape == parameter.shape:
        return parameter.detach().to(blank.dtype)
    if blank.ndim:
        return parameter.detach().new_zeros(blank.shape, dtype=blank.dtype)
    return torch.zeros_like(blank, device="cpu")
