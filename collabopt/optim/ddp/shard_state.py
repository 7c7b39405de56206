"""An optimizer's state between the ranks that keep its parts and the leader, where it is whole."""

from collections.abc import Mapping
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch

from collabopt.node.meeting import together
from collabopt.node.placement import Placement, is_distributed, local
from collabopt.node.ranks import Ranks
from collabopt.node.transfer import NOTHING, Item, collect, deal
from collabopt.optim.ddp.trees import host_blanks, share_outline, share_tree
from collabopt.optim.state.tensors import ModelTensors
from collabopt.optim.state.tree import Tree, header_of, map_tensors, tensors_in

Placed = Mapping[str, Placement]
"""By parameter. A tensor of its shape is placed as it says, and any other is whole on the same ranks."""


class ShardState:
    """Every rank calls each method at once."""

    def __init__(self, ranks: Ranks, leader: int, tensors: ModelTensors) -> None:
        self._ranks, self._leader, self._tensors = ranks, leader, tensors
        self._trained = tensors.inventory.trained

    def collect(self, placed: Placed) -> Tree:
        """By parameter, on the leader."""
        ranks = self._ranks
        together(ranks, "describe its optimizer's state", lambda: header_of(self._own()))
        own = self._own()
        blank: dict[str, Tree] = {}
        speakers = {name: placed[name].as_whole(self._leader).givers[0] for name in self._trained}
        for rank in sorted(set(speakers.values())):
            blank |= share_outline(ranks, {name: own[name] for name in own if speakers[name] == rank}, rank)
        blank = {name: blank[name] for name in self._trained if name in blank}
        own = {name: map_tensors(own[name], partial(_as_placed, self._trained[name])) for name in own}
        whole = host_blanks(blank) if ranks.rank == self._leader else blank
        collect(ranks, self._leader, self._items(placed, own, whole))
        return whole

    def deal(self, placed: Placed, tree: Tree, *, mending: bool) -> None:
        """The optimizer and schedule of the leader's `tree`, whose weights the ranks have already."""
        ranks, leader, small, state = self._ranks, self._leader, None, None
        if ranks.rank == leader:
            small = tree["optimizer"]["groups"], tree["scheduler"]
            state = {name: dict(sorted(s.items())) for name, s in tree["optimizer"]["state"].items() if s}
        groups, schedule = share_tree(ranks, small, leader)
        blank = share_outline(ranks, state, leader)

        def make_room() -> None:
            """The state is received where it will live, so that a device never holds it twice."""
            stand_ins = {
                name: map_tensors(blank[name], partial(_stand_in, self._trained[name]))
                for name in blank
                if ranks.rank in placed[name].holders
            }
            weights = {"frozen": self._tensors.inventory.frozen, "weights": self._trained}
            rest = {"optimizer": {"groups": groups, "state": stand_ins}, "scheduler": schedule}
            self._tensors.import_(weights | rest, mending=mending)

        together(ranks, "take the optimizer's state", make_room)
        deal(ranks, leader, self._items(placed, self._own(), state or blank))

    def _own(self) -> Tree:
        return self._tensors.export_optimizer()["optimizer"]["state"]

    def _items(self, placed: Placed, own: Tree, whole: Tree) -> list[Item]:
        items = []
        for name, state in whole.items():
            wholes, uncut = tensors_in(state), placed[name].as_whole(self._leader)
            # A rank that gives nothing may still have a state of its own, from before it was shared out.
            parts = tensors_in(own[name]) if name in own else []
            for part, tensor in zip(chain(parts, repeat(NOTHING)), wholes, strict=False):
                is_cut = tensor.shape == self._trained[name].shape
                items.append(Item(placed[name] if is_cut else uncut, local(part), tensor))
        return items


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
