"""Gradient accumulation across the swarm: gather batches until the target, then step on their mean.

A batch for round R counts only if it was computed on the weights of commit R - 1. With overlap that is
commit R - 2: sealing round R opens the accumulator of R + 1, and only then is commit R - 1 applied.
"""

import math
import time
from collections.abc import Callable
from functools import partial

import torch

from collabopt._util.tensors import real_shape
from collabopt.optim.batch import BatchSize
from collabopt.optim.checks import DropCounter, are_finite, clip_factor, norm_of
from collabopt.optim.collaborative.accumulator import GradientAccumulator
from collabopt.optim.engine.method import Method, Waits
from collabopt.optim.exchange import exchange_for
from collabopt.optim.settings import Positive, RunSettings
from collabopt.optim.state.buffers import Values, check_buffers, export_buffers, import_buffers
from collabopt.optim.state.changes import WarnOnce
from collabopt.optim.state.checks import check_keys
from collabopt.optim.state.optimizer_state import SchedulerLike
from collabopt.optim.state.tensors import access_to
from collabopt.optim.state.tree import Tree
from collabopt.protocol.records import Plan, Seat
from collabopt.swarm.history import Entry
from collabopt.swarm.replica import Contribution, Offer

SHARE_KEPT = 0.85
"""Of a contributor's resting share, when one more stranger claims as much as it does."""


def resting_share(plan: Plan, seat: Seat) -> float:
    """The part of the target that a contributor gathers under overlap before it rests.

    A stranger lengthens the exchange, and may have made up its claim. So the largest such claim is left
    out, and among few strangers all shares are raised. They are raised alike, since each sets the next.
    """
    others = [each for each in plan.seats if each is not seat]
    largest = max((each.samples for each in others if not each.trusted), default=0)
    share = seat.samples / (plan.samples - largest)
    if plan.whole:  # it does not show who is trusted
        return share
    sharing = max(plan.contributors - 1, 1)
    among_trusted = seat.samples / (seat.samples + sum(each.samples for each in others if each.trusted))
    return max(share, min(share * sharing * SHARE_KEPT ** (sharing - 1), among_trusted))


class CollaborativeSettings(RunSettings):
    target_batch_size: Positive
    overlap: bool
    offload_optimizer: bool


class CollaborativeMethod(Method):
    """Sums batches in an accumulator, and steps the optimizer on the swarm's mean."""

    Settings = CollaborativeSettings

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: SchedulerLike | None,
        settings: CollaborativeSettings,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        model = access_to(module, optimizer, scheduler, offload=settings.offload_optimizer)
        super().__init__(model, settings, clock)
        self._target = settings.target_batch_size
        self._lag = int(settings.overlap)
        shapes = [real_shape(parameter) for parameter in model.inventory.trained.values()]
        extras = self.state.buffers.extras(mask=len(shapes))
        self.exchanges = [exchange_for(settings.codec, settings.aggregator, shapes, extras, model.device)]
        self.spec = self._spec(
            {
                "the method": "CollaborativeOptimizer",
                **settings.agreed("target_batch_size", "overlap"),
                **model.settings,
            },
            target_samples=self._target,
            hyperparameters=len(model.hyperparameters),
        )
        self._new_accumulator = partial(GradientAccumulator, shapes, model.device)
        self._front, self._back = self._new_accumulator(), self._new_accumulator()
        """For the next round, and with overlap for the one after."""
        self._resting_share = 1.0
        self._counted = 0
        """Our samples in the last commit."""
        self._buffers_sent: dict[bytes, Values] = {}
        """What we gave to each commit that has yet to be applied."""
        self._resent = False
        """The front accumulator was in flight when a checkpoint was saved, and is about to be again."""
        self._shown = 0
        """A failed call may have let another peer apply this epoch, and stop there. Then so must we."""
        self._drops = DropCounter()
        self._offloaded = settings.offload_optimizer
        self._warn_of_changes = WarnOnce(
            "%s changed outside step(), as by load_state_dict, a clamp or an embedding's max_norm. "
            "Other peers do not get it, so replicas may part until it is undone as drift. Load "
            "weights before you wrap the optimizer, and constrain them in the wrapped one's step hook."
        )
        model.outside_changes(keep=False)
        self._peeked: tuple[int, tuple[float, ...]] = (-1, ())

    # On the training thread

    def take_batch(self, batch: BatchSize) -> Waits:
        try:
            yield from self._take_batch(batch)
        except BaseException:
            self._spoil_half_sums()
            raise

    def _take_batch(self, batch: BatchSize) -> Waits:
        shared = self.shared
        gradients = () if self.fetch else self.model.gather()
        copy_buffers = self.state.buffers.copy_later()
        if not are_finite(gradients):
            self._drops.dropped()
            self.state.buffers.restore()
            return
        hyperparameters = self._hyperparameters()
        kept = copy_buffers()
        while True:
            self.run_pending()
            with shared.lock:
                if self._is_stale():
                    if shared.arrived and shared.load is None:
                        self.pace.stale()
                    return
                if not self.has_pending() and (self._lag or not shared.sealed):
                    accumulator = self._back if self._closed else self._front
                    first = accumulator.count(batch, self.state.buffers.kept, kept)
                    shared.figures.count(behind=self._closed)
                    accumulator.hyperparameters = hyperparameters[
                        self._open_round() > shared.applied.epoch + 1
                    ]
                    break
            # The round went without this batch. Should the attempt fail, the batch still counts.
            yield lambda: bool(self._lag) or not shared.sealed or shared.error is not None
            if shared.error is not None:
                return
        self.state.buffers.kept = kept
        accumulator.add(self.fetch() if self.fetch else gradients, batch.weight, first=first)
        accumulator.settled.set()
        self.pace.counted()

    def _hyperparameters(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """For the next commit to be applied, and for the one after it."""
        current = self.model.hyperparameters.read()
        if not self._lag or self.model.schedule is None:
            return current, current
        if self._peeked[0] != self.state.version:
            with self.state.lock:
                self._peeked = self.state.version, self.model.schedule.peek(self.model.hyperparameters)[0]
        return current, self._peeked[1]

    def _spoil_half_sums(self) -> None:
        """Half a sum must never be averaged. Reducers refuse this one, if it has been sealed already."""
        with self.shared.lock:
            for accumulator in (self._front, self._back):
                if not accumulator.settled.is_set():
                    accumulator.total.fill_(float("nan"))
                    accumulator.samples = 0
                    accumulator.settled.set()

    def run_pending(self) -> None:
        """After a failed attempt, what was gathered behind it joins the round that is tried again."""
        try:
            with self.shared.lock:
                if not self.has_pending():
                    return
                front, back = self._front, self._back
                first = front.count_from(back)
                self.shared.figures.close_up()
            front.add_from(back, first=first)
            front.settled.set()
        except BaseException:
            self._spoil_half_sums()
            raise

    def apply(self, entry: Entry, *, again: bool) -> None:
        with self.shared.lock:
            accumulators = (self._front, self._back) if self._lag else (self._front,)
            scratch = (
                next((accumulator for accumulator in accumulators if not accumulator.samples), None)
                or self._new_accumulator()
            )
        count = len(scratch.views)
        with torch.no_grad():
            extras = self.exchanges[0].decode(entry, scratch.total)
            limit = self.settings.max_grad_norm
            norm = norm_of([scratch.total]) if limit is not None or self.on_norm else 0.0
            if limit is not None:
                scratch.total.mul_(clip_factor(norm, limit))
        if self.on_norm and not again:
            self.on_norm(norm)
        present = extras[:count].tolist()
        gradients = [view if weight else None for view, weight in zip(scratch.views, present, strict=True)]
        self._note_outside_changes()
        self.state.stepped(self.model.inventory.trained)
        with self.state.buffers.updating(extras[count:], self._buffers_sent.pop(entry.head.id, None)):
            self.model.apply(gradients, entry.plan.hyperparameters)

    def _note_outside_changes(self) -> None:
        changed = self.model.outside_changes(keep=(alone := self.is_alone()))
        if not alone:
            self._warn_of_changes(changed)

    def before_save(self) -> None:
        """A state holds an offloaded optimizer's weights, not the model's."""
        if self._offloaded and self.is_alone():
            self.model.outside_changes(keep=True)

    def export_own(self) -> Tree:
        """The batches behind the weights' next two commits. A round that had begun will be run again."""
        buffers = self.state.buffers
        with self.shared.lock:
            front = self._front
            back = self._back
            ahead = self.shared.head.epoch - self.shared.applied.epoch
            if self.shared.load is not None or self.shared.torn or ahead > self._lag:
                return None
            if ahead:
                sent, gathered = back.export(self._counted, buffers), front.export(front.samples, buffers)
            elif self._lag and self._closed:
                sent, gathered = front.export(front.samples, buffers), back.export(back.samples, buffers)
            else:
                sent, gathered = None, front.export(front.samples, buffers)
        if sent is None and gathered is None:
            return None
        return {"sent": sent, "gathered": gathered, "buffers": export_buffers(buffers, buffers.kept)}

    def check_own(self, tree: Tree, epoch: int) -> None:
        if tree is not None:
            check_keys(tree, ("sent", "gathered", "buffers"), "a CollaborativeOptimizer's own part")
            check_buffers(self.state.buffers, tree["buffers"], 1)
            for accumulator in (tree["sent"], tree["gathered"]):
                if accumulator is not None:
                    self._front.check(accumulator, self.state.buffers, len(self.model.hyperparameters))

    def import_own(self, tree: Tree, *, alone: bool) -> None:
        if tree is None or not alone:  # no batch may count twice
            return
        buffers = self.state.buffers
        saved = [accumulator for accumulator in (tree["sent"], tree["gathered"]) if accumulator is not None]
        pairs = list(zip((self._front, self._back)[: 1 + self._lag], saved, strict=False))
        for accumulator, content in pairs:
            accumulator.import_(content, buffers)
        [buffers.kept] = import_buffers(buffers, tree["buffers"])
        buffers.install()
        with self.shared.lock:
            if self.shared.head == self.shared.applied and not self.shared.sealed:
                for accumulator, content in pairs:
                    accumulator.samples = content["samples"]
                self._resent = bool(self._lag and tree["sent"]) and self._front.samples >= self._target

    # Under the shared lock

    @property
    def _closed(self) -> bool:
        """Whether the front accumulator takes no more batches."""
        return self.shared.sealed or self._resent

    def _open_round(self) -> int:
        return self.shared.head.epoch + 1 + (self._lag if self._closed else 0)

    def _is_stale(self) -> bool:
        return self.shared.has_due(self._open_round() - 1 - self._lag)

    def due_epoch(self) -> int:
        return max(self._open_round() - 1 - self._lag, self._shown)

    def has_pending(self) -> bool:
        return bool(self._back.samples) and not self._closed

    def must_wait(self) -> bool:
        shared = self.shared
        if self._lag and self._closed:
            return self._back.samples >= self._resting_share * self._target
        own = self._front.samples
        tally = shared.current_tally
        return shared.called or (own > 0 and own + (tally.samples if tally else 0) >= self._target)

    def deferrable_samples(self) -> int:
        shared = self.shared
        tally = self.shared.current_tally
        if self._lag and self._closed:
            return math.ceil(self._resting_share * self._target) - self._back.samples
        return 0 if shared.called else self._target - self._front.samples - (tally.samples if tally else 0)

    def uncredited(self) -> int:
        queued = self._counted if self.shared.head != self.shared.applied else 0
        return queued + self._front.samples + self._back.samples + self.shared.deferred

    def holding(self) -> tuple[int, bool]:
        samples = self._front.samples
        if self.shared.awaited and not self._closed and not self._is_stale():
            samples += self.shared.deferred
        return samples, samples > 0

    def seal(self) -> Offer | None:
        accumulator = self._front
        if self.shared.deferred:
            self.shared.miss_round()
        if not accumulator.samples:
            return None
        return Offer(
            accumulator.samples,
            accumulator.hyperparameters,
            partial(self.exchanges[0].contribution, accumulator.source(self.state.buffers)),
            sample_weight=BatchSize(accumulator.samples, accumulator.weight).sample_weight,
            on_plan=self._note_plan if self._lag else None,
        )

    def _note_plan(self, plan: Plan, seat: Seat) -> None:
        self._resting_share = resting_share(plan, seat)

    def release(self, *, discard: bool) -> None:
        self._shown = self.shared.head.epoch
        self._resent = False
        if discard:
            self._front.samples = 0

    def committed(self, entry: Entry, contribution: Contribution | None) -> None:
        self._counted = self._front.samples if contribution else 0
        if self._counted:
            self._buffers_sent[entry.head.id] = self._front.buffers
        self._resent = False
        self.pace.round_ended(entry, self._counted)
        self._front.samples = 0
        self.shared.figures.spend()
        self.shared.figures.close_up()
        if self._lag:
            self._front, self._back = self._back, self._front

    def forget(self) -> None:
        self._front.samples = self._back.samples = self._shown = 0
        self._buffers_sent.clear()
        self._resent = False
