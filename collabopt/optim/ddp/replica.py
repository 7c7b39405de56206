"""The model as every rank holds it whole, and how the leader's copy reaches the others."""

from collections.abc import Collection, Iterable

import torch

from collabopt.node.buckets import broadcast
from collabopt.node.meeting import Meeting, fingerprint
from collabopt.node.ranks import Ranks
from collabopt.optim.state.hyperparameters import Hyperparameters
from collabopt.optim.state.model import Inventory
from collabopt.optim.state.tensors import ModelTensors
from collabopt.optim.state.tree import Tree, header_of, map_tensors, outline, tensors_in


class Replica:
    """Every rank makes the same `share_` calls. What a follower passes to them is ignored."""

    def __init__(
        self, ranks: Ranks, leader: int, inventory: Inventory, optimizer: torch.optim.Optimizer
    ) -> None:
        self.inventory, self.hyperparameters = inventory, Hyperparameters(optimizer)
        self._ranks, self._leader, self._leading = ranks, leader, ranks.rank == leader

    def rates(self) -> int:
        return fingerprint(self.hyperparameters.read())

    def share_rates(self) -> None:
        self.hyperparameters.write(self._share_numbers(self.hyperparameters.read()))

    def share_everything(self) -> None:
        self._share_with_buffers([*self.inventory.trained.values(), *self.inventory.frozen.values()])

    def share_stepped(self, names: Collection[str]) -> None:
        trained = self.inventory.trained
        chosen = self._share_numbers([name in names for name in trained])
        self._share_with_buffers([p for p, wanted in zip(trained.values(), chosen, strict=True) if wanted])

    def share_optimizer(self, tensors: ModelTensors) -> None:
        """The optimizer's state and the schedule, whose shapes only the leader knows."""
        ranks, header = self._ranks, b""
        tree: Tree = None

        def describe() -> None:
            nonlocal tree, header
            if self._leading:
                tree = tensors.export_optimizer()
                header = header_of(tree)

        def take() -> None:
            if not self._leading:
                tensors.import_optimizer(tree)

        Meeting(ranks, "send the optimizer's state").hold(describe)
        header = ranks.share(header, self._leader)
        if not self._leading:
            tree = map_tensors(outline(header), lambda blank: torch.empty_like(blank, device="cpu"))
        broadcast(ranks, tensors_in(tree), self._leader)
        Meeting(ranks, "take the optimizer's state").hold(take)

    def _share_with_buffers(self, parameters: Iterable[torch.Tensor]) -> None:
        buffers = [getattr(module, attribute) for module, attribute in self.inventory.buffers.values()]
        broadcast(self._ranks, [*parameters, *buffers], self._leader)

    def _share_numbers(self, values: Collection[float]) -> list[float]:
        numbers = torch.tensor(list(values), dtype=torch.float64, device="cpu")
        broadcast(self._ranks, [numbers], self._leader)
        return numbers.tolist()
