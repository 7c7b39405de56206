"""What `collabopt doctor` finds, and how it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from collabopt.errors import CollaboptError

Status = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    """An error keeps a peer from training. With a warning it trains, but not as well as it could."""

    check: str
    status: Status
    detail: str
    remedy: str | None = None
    values: dict[str, object] | None = None
    """The figures in `detail`, for scripts."""

    def __post_init__(self) -> None:
        assert self.status == "ok" or self.remedy

    @classmethod
    def of_error(cls, check: str, error: CollaboptError) -> Self:
        """Our errors end with their remedy, on a line or else in a sentence of its own."""
        message = str(error)
        detail, _, remedy = message.rpartition("\n") if "\n" in message else message.partition(". ")
        return cls(check, "error", detail, remedy or "Mend that, and run the doctor again.")

    def __str__(self) -> str:
        line = f"{self.status:<8} {self.check:<13} {self.detail}"
        return f"{line}\n{'':<8} {'':<13} -> {self.remedy}" if self.remedy else line


def verdict(findings: Sequence[Finding]) -> str:
    counts = {status: sum(f.status == status for f in findings) for status in ("error", "warning")}
    found = [f"{count} {status}{'s' * (count > 1)}" for status, count in counts.items() if count]
    return f"{' and '.join(found)}." if found else "No problems found."
