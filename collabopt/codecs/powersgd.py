"""The settings of low-rank compression."""

from dataclasses import dataclass

from collabopt.codecs.settings import require_between

MAX_RANK = 256


@dataclass(frozen=True)
class PowerSGD:
    """Send each gradient matrix as two factors with `rank` columns.

    This is no chunk `Codec`: it needs whole matrices and two exchanges a round, so the optimizer runs it.
    """

    rank: int = 4

    def __post_init__(self) -> None:
        require_between("PowerSGD's rank", self.rank, 1, MAX_RANK)

    @property
    def name(self) -> str:
        return f"powersgd:rank={self.rank}"
