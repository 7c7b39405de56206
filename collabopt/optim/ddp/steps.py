"""How the ranks' batches become the node's, for each kind of node. Every rank calls its step alike."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import torch

from collabopt._util.tensors import real_shape
from collabopt.errors import ConfigError
from collabopt.node.gradients import Averaging, average, sum_to
from collabopt.node.meeting import Meeting, bits_of, float_of
from collabopt.node.placement import NOTHING, Item, Placement, collect, local
from collabopt.node.ranks import Ranks
from collabopt.optim.batch import NO_BATCH, BatchSize
from collabopt.optim.checks import DropCounter, are_finite, clip_factor, norm_later
from collabopt.optim.collaborative.accumulator import GradientAccumulator
from collabopt.optim.ddp.lockstep import Lockstep
from collabopt.optim.ddp.sharded import Shard
from collabopt.optim.exchange.base import new_vector, views_of
from collabopt.optim.exchange.device import mark
from collabopt.optim.state.buffers import Buffers, Values
from collabopt.optim.state.tensors import Gradients, ModelTensors

Prepare = Callable[[], BatchSize]
"""Leaves this rank's gradients in the model, and gives the size of their batch."""


class Batch(NamedTuple):
    """What a `Survey` finds. But for the first two, it is equal on all ranks."""

    gradients: dict[str, torch.Tensor]
    own: BatchSize
    total: BatchSize
    usable: bool
    """It has a weight, and its gradients are finite."""
    mixed: bool
    """The leader has loaded a state, which the other ranks have yet to get."""
    norm: float
    deferrable_samples: int
    """The ranks may keep fewer samples than this from the leader."""


class _BatchReport(NamedTuple):
    samples: int
    weight: int
    finite: int
    mixed: int
    norm: int
    deferrable_samples: int
    rates: int


def check_equal(ranks: Ranks, sizes: Sequence[BatchSize], averager: str, remedy: str = "") -> None:
    samples, weights = map(list, zip(*sizes, strict=True))
    if len(set(samples)) > 1:
        found, cure = f"batch sizes are {samples}", "Use equal batches"
    elif len(set(weights)) > 1:
        found = f"weights are {weights}"
        cure = "Give step() their mean, and multiply each rank's loss by its weight over that mean"
    else:
        return
    ranks.agreed = ConfigError(
        f"The ranks' {found}, but {averager} gives every rank the same weight. {cure}{remedy}."
    )
    raise ranks.agreed


def _averaging(size: BatchSize) -> Averaging:
    return Averaging(batch_size=size.samples, weight=size.weight)


@dataclass
class Survey:
    """The small collective in which ranks learn about each other's batch, before any of it is used."""

    lockstep: Lockstep
    tensors: ModelTensors
    averager: str | None
    """What has averaged gradients during the backward pass, if anything."""
    loose: Sequence[torch.Tensor]
    """Parameters that it leaves out, whose gradients are averaged here."""
    measured: Collection[str]
    """The names whose gradients this rank adds to the norm."""
    drops: DropCounter = field(default_factory=DropCounter)

    def __call__(self, prepare: Prepare) -> Batch:
        lockstep = self.lockstep
        ranks = lockstep.ranks
        own = None
        gradients: dict[str, torch.Tensor] = {}

        def averaging() -> Averaging:
            nonlocal own
            return _averaging(own := prepare())

        def report() -> _BatchReport:
            size = own or prepare()
            named = zip(self.tensors.inventory.trained, self.tensors.gather(), strict=True)
            gradients.update({name: local(gradient) for name, gradient in named if gradient is not None})
            norm = norm_later([gradients.get(name) for name in self.measured])
            finite = are_finite(list(gradients.values()))
            return _BatchReport(
                size.samples,
                bits_of(size.weight),
                finite,
                lockstep.mixed,
                bits_of(norm()),
                lockstep.role.deferrable_samples(),
                lockstep.broadcaster.rates(),
            )

        if self.loose:
            average(ranks, self.loose, averaging)
        reports = [_BatchReport(*row) for row in Meeting(ranks, "report its batch").hold(report)]
        sizes = [BatchSize(report.samples, float_of(report.weight)) for report in reports]
        if self.averager is not None:
            check_equal(ranks, sizes, self.averager)
        if len({report.rates for report in reports}) > 1:
            lockstep.broadcaster.share_rates()
        if not (finite := all(report.finite for report in reports)) and ranks.leading:
            self.drops.dropped()
        return Batch(
            gradients,
            sizes[ranks.rank],
            (total := reduce(BatchSize.plus, sizes)),
            finite and total.weight > 0,
            any(report.mixed for report in reports),
            math.hypot(*(float_of(report.norm) for report in reports)),
            min(report.deferrable_samples for report in reports),
        )


class RankAccumulator:
    """The batches that the ranks have gathered, each by itself, and not yet handed to their leader.

    With `placed`, gradients are the node's mean already, and each rank keeps the parts that it gives.
    Without, they are each rank's own, and the hand-over sums them.
    """

    def __init__(
        self, ranks: Ranks, trained: Mapping[str, torch.Tensor], placed: Mapping[str, Placement] | None
    ) -> None:
        self._ranks = ranks
        self._trained = trained
        self._placed = placed
        parts = {name: local(parameter) for name, parameter in trained.items()}
        device = next(iter(parts.values())).device
        if placed is not None:
            parts = {name: p for name, p in parts.items() if p.numel() and ranks.rank in placed[name].givers}
        self._kept = list(parts)
        self._accumulator = GradientAccumulator(list(map(real_shape, parts.values())), device)
        self.size = NO_BATCH
        """Of all ranks."""

    def add(self, gradients: Mapping[str, torch.Tensor], own: BatchSize, total: BatchSize) -> None:
        size = own if self._placed is None else total
        if not size.weight:  # it adds nothing, and the sum must still be written
            size, gradients = total, {}
        first = self._accumulator.count(size, (), ())
        self._accumulator.add([gradients.get(name) for name in self._kept], size.weight, first=first)
        self.size = self.size.plus(total)

    def clear(self) -> None:
        self.size, self._accumulator.samples = NO_BATCH, 0

    def hand_over(self) -> Gradients:
        """Every rank calls it. The leader gets the mean of all pending batches."""
        accumulator = self._accumulator
        own = {
            name: g
            for name, g in zip(self._kept, accumulator.take(self.size.weight), strict=True)
            if g is not None
        }
        self.clear()
        means = accumulator.views
        if self._placed is None:
            sum_to(self._ranks, accumulator.total, self._ranks.leader)
        else:
            means = self._collect(self._placed, dict(zip(self._kept, accumulator.views, strict=True)))
        # An aborted NCCL collective ends with no error and half a sum. A rank has died, so the next fails.
        if (summed := mark(accumulator.total)) is not None:
            summed.synchronize()
        present = self._ranks.maxima([name in own for name in self._trained])
        return [mean if anywhere else None for mean, anywhere in zip(means, present, strict=True)]

    def _collect(
        self, placed: Mapping[str, Placement], own: Mapping[str, torch.Tensor]
    ) -> list[torch.Tensor]:
        shapes = [real_shape(parameter) for parameter in self._trained.values()]
        device = "cpu" if self._ranks.leading else "meta"
        means = views_of(new_vector(sum(shape.numel() for shape in shapes), device), shapes)
        pairs = zip(self._trained, means, strict=True)
        items = [Item(placed[name], own.get(name, NOTHING), mean) for name, mean in pairs]
        collect(self._ranks, self._ranks.leader, items)
        return means


def wrapped_step(lockstep: Lockstep, prepare: Prepare) -> None:
    """The DDP wrapper has averaged the gradients, with equal weights.

    So the leader knows the node's samples and goes ahead, and the one collective comes after its step.
    """
    count = lockstep.ranks.size

    def of_all() -> BatchSize:
        samples, weight = prepare()
        return BatchSize(samples * count, weight * count)

    sizes = [BatchSize(samples // count, weight / count) for samples, weight in lockstep.hand_over(of_all)]
    check_equal(lockstep.ranks, sizes, "the DDP wrapper", ", or pass the model without the wrapper")


def averaged_step(lockstep: Lockstep, trained: Sequence[torch.Tensor], prepare: Prepare) -> None:
    """For an optimizer that needs the mean of every batch, on a model that nothing has averaged."""
    total = BatchSize(*average(lockstep.ranks, trained, lambda: _averaging(prepare())))
    lockstep.hand_over(lambda: total)


def deferred_step(survey: Survey, pending: RankAccumulator, buffers: Buffers, prepare: Prepare) -> None:
    """Ranks gather gradients by themselves, and hand them over when the leader's optimizer has work to do.

    To that optimizer they are one long batch, on one version of the weights.
    """
    copy_buffers: Callable[[], Values] = tuple

    def prepare_and_note() -> BatchSize:
        nonlocal copy_buffers
        size = prepare()
        copy_buffers = buffers.copy_later()
        return size

    batch = survey(prepare_and_note)
    if batch.mixed:
        pending.clear()
    elif batch.usable:
        pending.add(batch.gradients, batch.own, batch.total)
        buffers.kept = copy_buffers()
    else:
        buffers.restore()
        survey.lockstep.role.skip()
    if not batch.mixed and pending.size.samples < batch.deferrable_samples:
        if batch.usable:
            survey.lockstep.role.defer(batch.total.samples)
        return
    try:
        survey.lockstep.hand_over(lambda: pending.size)
    finally:
        pending.clear()
        buffers.keep()


@dataclass
class ShardedLocalStep:
    """A local step on a sharded node: every rank steps its shard, clipped by the norm of all."""

    survey: Survey
    shard: Shard
    max_grad_norm: float | None
    parted: bool = False
    """An error came when some ranks may have stepped, and others not."""

    def __call__(self, prepare: Prepare) -> None:
        buffers = self.survey.lockstep.role.buffers

        def prepare_and_compare() -> BatchSize:
            size = prepare()
            buffers.begun = buffers.copy_later()
            return size

        try:
            self._step(self.survey(prepare_and_compare))
        finally:
            buffers.begun = None

    def _step(self, batch: Batch) -> None:
        usable = batch.usable and not batch.mixed and not self.parted

        def step() -> BatchSize:
            if usable:
                self.shard.step_locally(clip_factor(batch.norm, self.max_grad_norm))
            return batch.total if usable else NO_BATCH

        if self.parted:
            self.shard.resync()
        self.parted = True
        self.survey.lockstep.hand_over(step)
        self.parted = False
