"""What a user learns about a round."""

from dataclasses import dataclass, field

from collabopt.swarm.history import Entry


@dataclass(frozen=True)
class RoundReport:
    """One committed round, as this peer saw it."""

    epoch: int
    commit: str
    """Equal on two peers exactly when they have applied the same history."""
    samples: dict[str, int]
    """By peer id, for those that contributed. In a large run, a volunteer knows of a few only."""
    shares: dict[str, float]
    """By peer id, the fraction of the values that each reduced."""
    coordinator: str | None
    """None if this peer missed the round, and took the result from another's log."""
    seconds: float
    """From the call to the commit."""
    bytes_sent: int
    bytes_received: int
    figures: dict[str, float] = field(default_factory=dict)
    """What the contributors gave to `report`, each averaged by samples."""
    total_samples: int = 0
    """It and `contributors` cover the whole round, in a run of any size."""
    contributors: int = 0


def report_of(entry: Entry) -> RoundReport:
    seats, cost = entry.plan.seats, entry.cost
    in_groups = entry.plan.volunteers_reduce
    parts = {seat.contact.id: bool(seat.reduces) if in_groups else seat.share for seat in seats}
    total = entry.plan.lanes * entry.plan.groups if in_groups else sum(parts.values())
    return RoundReport(
        epoch=entry.head.epoch,
        commit=entry.head.id.hex(),
        samples={seat.contact.id: seat.samples for seat in seats if seat.samples},
        shares={peer: part / total for peer, part in parts.items() if part},
        coordinator=cost.coordinator,
        seconds=cost.seconds,
        bytes_sent=cost.bytes_sent,
        bytes_received=cost.bytes_received,
        figures=dict(entry.figures),
        total_samples=entry.plan.samples,
        contributors=entry.plan.contributors,
    )
