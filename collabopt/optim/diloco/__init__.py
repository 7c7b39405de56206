"""The methods that step locally and average rarely."""

from functools import partial
from typing import Any, ClassVar

from collabopt.config import Fraction, Natural, Positive, Rate
from collabopt.optim.methods import MethodSection

SPARSE_CODEC = "topk:k=160,mean=senders,decay=0.88"
FREQUENT_SYNC = 30


class DiLoCoSection(MethodSection):
    optimizer = "collabopt.optim.diloco.optimizer:DiLoCo"
    demo_epochs = 20
    fixed_keys = ("fragments", "outer_momentum")
    later_defaults: ClassVar[dict[int, dict[str, object]]] = {2: {"outer_lr": 0.8, "outer_momentum": 0.6}}

    name: str = "diloco"
    sync_every: Positive = 100
    fragments: Positive = 1
    fragment_sync_delay: Natural = 0
    fragment_update_alpha: float = 0.0
    outer_lr: Rate = 0.7
    outer_momentum: Fraction = 0.9

    def describe(self) -> str:
        return f"DiLoCo, averaging every {self.sync_every} local steps"

    def options(self) -> dict[str, Any]:
        from torch.optim import SGD

        options = super().options()
        momentum = options.pop("outer_momentum")
        outer = partial(SGD, lr=options.pop("outer_lr"), momentum=momentum, nesterov=momentum > 0)
        return options | {"outer_optimizer": outer}

    def muon_defaults(self) -> dict[str, object]:
        """Shorter memories measure better under local steps, and the more so the rarer the averaging."""
        return {"momentum": 0.9 if self.sync_every <= FREQUENT_SYNC else 0.8, "betas": (0.7, 0.95)}

    def steps_an_epoch(self) -> int:
        return max(self.sync_every // self.fragments, 1)


class SparseLoCoSection(DiLoCoSection):
    """Error feedback does the work of outer momentum."""

    optimizer = "collabopt.optim.diloco.sparse:SparseLoCo"
    later_defaults: ClassVar[dict[int, dict[str, object]]] = {}

    name: str = "sparseloco"
    sync_every: Positive = 15
    outer_lr: Rate = 0.65
    outer_momentum: Fraction = 0.0

    def describe(self) -> str:
        return f"SparseLoCo, averaging the largest changes every {self.sync_every} local steps"

    def options(self) -> dict[str, Any]:
        return super().options() | {"codec": SPARSE_CODEC}
