"""The methods of training, by the name that run files and the demo use. Importing needs no torch."""

from abc import abstractmethod
from pkgutil import resolve_name
from typing import Any, ClassVar

from collabopt.config import Config, Positive

METHODS = {
    "collaborative": "collabopt.optim.collaborative:CollaborativeSection",
    "diloco": "collabopt.optim.diloco:DiLoCoSection",
    "sparseloco": "collabopt.optim.diloco:SparseLoCoSection",
}
"""The first is the default."""

LARGEST_BATCH = 256


class MethodSection(Config):
    """A run file's `method` section, and what the commands must know of that method."""

    optimizer: ClassVar[str]
    """Where its `SwarmOptimizer` is, which loads torch."""
    demo_epochs: ClassVar[int] = 100
    fixed_keys: ClassVar[tuple[str, ...]] = ()
    """Those that a run cannot change and still go on from its checkpoints."""
    later_defaults: ClassVar[dict[int, dict[str, object]]] = {}
    """By a run file's version, what it gets in place of the fields' own defaults, which never change."""

    name: str
    min_peers: Positive = 1

    @abstractmethod
    def describe(self) -> str:
        """In a few words for a volunteer."""

    def options(self) -> dict[str, Any]:
        """The optimizer's keyword arguments."""
        return self.model_dump(exclude={"name"})

    def muon_defaults(self) -> dict[str, object]:
        """Those of a run file's Muon that this method changes."""
        return {}

    def steps_an_epoch(self) -> int:
        """How often the schedule is stepped."""
        return 1

    def largest_batch(self) -> int:
        """The most samples that one step of one peer should take, however much memory it has."""
        return LARGEST_BATCH // 8


def sections() -> dict[str, type[MethodSection]]:
    return {name: resolve_name(home) for name, home in METHODS.items()}


def optimizer_class(name: str) -> Any:
    return resolve_name(sections()[name].optimizer)
