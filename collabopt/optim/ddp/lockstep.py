"""One step of a node, as every rank takes it.

Each rank does its part and reports. The reports are all that ranks decide by, so they decide alike.
"""

from collections.abc import Callable
from typing import NamedTuple

from collabopt.errors import ConfigError
from collabopt.node.gradients import Averaging, average
from collabopt.node.meeting import Meeting
from collabopt.node.ranks import Ranks
from collabopt.optim.ddp.replica import Replica
from collabopt.optim.ddp.roles import UNKNOWN, Position, Role


class Report(NamedTuple):
    samples: int
    version: int
    epoch: int
    loaded: int
    rates_before: int
    rates_after: int


class Lockstep:
    def __init__(self, ranks: Ranks, leader: int, role: Role, replica: Replica, *, wrapped: bool) -> None:
        self._ranks, self._leader, self._role, self._replica = ranks, leader, role, replica
        self._wrapped = wrapped
        self._trained = list(replica.inventory.trained.values())
        self._meeting = Meeting(ranks, "finish its step")
        self._shared = UNKNOWN.version
        """The leader's version that every rank holds. Unknown if they may hold different things."""

    def begin(self) -> None:
        """Give every rank the state that the leader has joined with."""
        self._catch_up(self._meet(lambda: self._report(0, 0)))

    def step(self, prepare: Callable[[], int]) -> None:
        """`prepare` leaves this rank's gradients in the model, and gives their number of samples."""
        ranks = self._ranks
        if not self._wrapped:
            total = average(ranks, self._trained, lambda: Averaging(batch_size=prepare()))
            self._catch_up(self._meet(lambda: self._take_batch(total)))
            return
        # The wrapper has averaged the gradients already, with equal weights. So the leader knows the node's
        # samples and goes ahead, and the one collective comes after its step, when it knows its version too.
        reports = self._meet(lambda: self._take_batch(prepare() * ranks.size))
        self._catch_up(reports)
        sizes = [report.samples // ranks.size for report in reports]
        if len(set(sizes)) > 1:
            ranks.agreed = ConfigError(
                f"The ranks' batch sizes are {sizes}, but the DDP wrapper gives every rank the same weight. "
                "Use equal batches, or pass the model without the wrapper."
            )
            raise ranks.agreed

    def _take_batch(self, samples: int) -> Report:
        role, rates = self._role, self._replica.rates()
        mixed = role.position.version != self._shared or self._shared == UNKNOWN.version
        role.take_batch(None if mixed else samples, self._meeting.keep_alive)
        return self._report(samples, rates)

    def _report(self, samples: int, rates_before: int) -> Report:
        version, epoch = self._role.position
        unknown = self._shared == UNKNOWN.version
        loaded = unknown or (version != self._shared and self._role.changes_since(self._shared).loaded)
        return Report(samples, version, epoch, loaded, rates_before, self._replica.rates())

    def _meet(self, part: Callable[[], Report]) -> list[Report]:
        try:
            return [Report(*row) for row in self._meeting.hold(part)]
        except BaseException:
            if self._role.tensors is not None:  # some ranks may have stepped, and others not
                self._shared = UNKNOWN.version
            raise

    def _catch_up(self, reports: list[Report]) -> None:
        role, replica, lead = self._role, self._replica, reports[self._leader]
        drifted = role.tensors is not None and any(r.rates_before != lead.rates_before for r in reports)
        moved = lead.version != self._shared
        if lead.loaded or drifted:
            self._shared = UNKNOWN.version
            replica.share_everything()
            if role.tensors is not None:
                replica.share_optimizer(role.tensors)
        elif moved:
            replica.share_stepped(role.changes_since(self._shared).parameters)
        if any(report.rates_after != lead.rates_after for report in reports):
            replica.share_rates()
        if moved or drifted:
            self._shared = lead.version
            role.caught_up(Position(lead.version, lead.epoch))
