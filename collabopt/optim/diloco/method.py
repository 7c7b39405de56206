"""DiLoCo: peers step by themselves, and fragments take turns at averaging what has changed.

A peer sends a fragment `turn` steps after it last sent one, and merges the result `delay` steps after
sending, waiting for it only then. A peer that the round finds short of its sending step gives what it has,
from the network thread, and counts its next turn from there.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, starmap

import torch

from collabopt.codecs.floats import all_finite
from collabopt.errors import StateError
from collabopt.optim.batch import NO_BATCH, BatchSize, is_batch_size, with_weight
from collabopt.optim.checks import norm_of
from collabopt.optim.diloco.fragments import DiLoCoSettings, cut
from collabopt.optim.diloco.outer_state import Fragment, GlobalCopies, OuterFactory, one_each
from collabopt.optim.engine.method import LocalStep, Method, Waits
from collabopt.optim.exchange import exchange_for
from collabopt.optim.exchange.base import Vector, VectorSource, new_vector
from collabopt.optim.state.buffers import Values, check_buffers, export_buffers, import_buffers
from collabopt.optim.state.changes import WarnOnce
from collabopt.optim.state.checks import check_keys, check_tensors
from collabopt.optim.state.optimizer_state import SchedulerLike
from collabopt.optim.state.tensors import access_to, copy_into
from collabopt.optim.state.tree import Tree
from collabopt.protocol.records import digest_of
from collabopt.swarm.history import Entry
from collabopt.swarm.replica import Contribution, Offer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Sending:
    """A fragment's work, from when it is offered until it is merged."""

    step: int
    size: BatchSize
    buffers: tuple[Values, Values]
    difference: torch.Tensor | None
    """Taken at the sending step. A peer that is called early has none, and takes it for each attempt."""


class DiLoCoMethod(Method):
    """Counts local steps, sends each fragment's change in its turn, and merges the outer step's result."""

    Settings = DiLoCoSettings
    steps_locally = True
    _gathered: list[BatchSize]
    """By fragment, since its last merge."""
    _unmerged: list[int]
    """By fragment, the commits that wait in the queue."""
    _sent_at: int
    _sending: _Sending | None
    _in_flight: _Sending | None
    """Committed, and to be merged at the end of the turn."""
    _pulled: _Sending | None
    """What this peer can give early, if the network thread cannot reach its weights."""
    _buffers_sent: Values | None
    _refused: bool

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: SchedulerLike | None,
        settings: DiLoCoSettings,
        clock: Callable[[], float] = time.monotonic,
        *,
        outer_optimizer: OuterFactory | Sequence[OuterFactory] | None = None,
    ) -> None:
        model = access_to(module, optimizer, scheduler)
        parts = cut(module, model.inventory.trained, settings.fragments)
        model.pull(model.inventory.trained)
        self._fragments = fragments = [
            Fragment({name: model.weights[name] for name in names}, make_outer)
            for names, make_outer in zip(parts, one_each(outer_optimizer, len(parts)), strict=True)
        ]
        super().__init__(model, settings, clock, GlobalCopies(model, fragments))
        self._reachable = model.whole and model.at_hand
        """Whether the network thread can read the weights. It cannot on a sharded node, or on MPS."""
        self._turn = settings.sync_every // len(fragments)
        self._delay = settings.fragment_sync_delay
        self._alpha = settings.fragment_update_alpha
        self._local_step: Callable[[], bool] = (
            LocalStep(model, settings.max_grad_norm) if model.whole else lambda: True
        )
        extras = self.state.buffers.extras(mask=0)
        cpu = torch.device("cpu")
        self.exchanges = [
            exchange_for(settings.codec, settings.aggregator, f.shapes, extras, cpu) for f in fragments
        ]
        self._bounds = [0, *accumulate(len(fragment.hyperparameters) for fragment in fragments)]
        agreed = {
            "the method": "DiLoCo",
            "fragments": str(len(fragments)),
            "the digest of what each fragment holds": digest_of([repr(parts).encode()]).hex()[:8],
            **settings.agreed("sync_every", "fragment_sync_delay", "fragment_update_alpha"),
            **model.settings,
            **{
                f"in fragment {number}'s outer step, {name}": value
                for number, fragment in enumerate(fragments)
                for name, value in fragment.hyperparameters.settings.items()
            },
        }
        self.spec = self._spec(agreed, target_samples=0, hyperparameters=self._bounds[-1])
        self._hyperparameters = self._read_hyperparameters()
        self._warn_of_changes = WarnOnce(
            "%s was replaced outside step(), as by load_state_dict. With other peers in the run that counts "
            "as local work, which is averaged with theirs and scaled by the outer step. Load weights before "
            "you wrap the optimizer."
        )
        model.replaced_weights()
        self._steps = 0
        self.forget()

    def _read_hyperparameters(self) -> tuple[float, ...]:
        return tuple(value for fragment in self._fragments for value in fragment.hyperparameters.read())

    # On the training thread

    def hyperparameter_names(self) -> list[str]:
        return [f"The outer {name}" for each in self._fragments for name in each.hyperparameters.names]

    def forecast(self, rounds: int) -> list[tuple[float, ...]]:
        return [self._read_hyperparameters()]  # the outer optimizers have no schedule

    def take_batch(self, batch: BatchSize) -> Waits:
        buffers = self.state.buffers
        with self.state.writing():
            copy_buffers = buffers.copy_later()
            if self.shared.load is not None or not self._local_step():
                buffers.restore()
                return
            buffers.kept = copy_buffers()
            self._note_replaced_weights()
            self._hyperparameters = self._read_hyperparameters()
            with self.shared.lock:
                self._steps += 1
                if self.shared.load is None:
                    self._gathered = [held.plus(batch) for held in self._gathered]
                    self.shared.figures.count(behind=self._sending is not None)
        yield from ()

    def _note_replaced_weights(self) -> None:
        """Taken for local work, a load would be overshot by the outer step, and live on in its momentum."""
        if not (names := self.model.replaced_weights()):
            return
        if not self.is_alone():
            self._warn_of_changes(names)
            return
        self.model.pull(names)
        for fragment in self._fragments:
            fragment.take_over(names)

    def run_pending(self) -> None:
        shared = self.shared
        if self._refused:
            self._refused = False
            self._recover()
        with shared.lock:
            sends = self._at_sending_step()
            head = shared.head
            fragment = self._fragments[self._next]
            if not sends and not self._should_pull():
                return
        with self.state.lock:
            self.model.pull(fragment.local)
        if not sends:
            with shared.lock:
                self._pulled = self._send(None) if shared.head == head else None
            return
        difference = fragment.difference({})
        if not all_finite(difference):
            self._recover()
        with shared.lock:
            if self._at_sending_step() and shared.head == head:
                self._sending = self._send(difference)

    def _recover(self) -> None:
        model = self.model
        with self.state.lock:
            model.pull(model.weights)
        if all(weight.isfinite().all() for weight in model.weights.values()):
            return
        log.warning(
            "This peer's weights hold NaN or inf, so it goes back to the global ones with a fresh inner "
            "optimizer. If this happens again, lower the inner learning rate."
        )
        with self.state.writing():
            for fragment in self._fragments:
                fragment.merge(0.0)
            model.push(model.weights)
            model.reset_optimizer()
            self.state.loaded()
        with self.shared.lock:
            self._gathered = [NO_BATCH] * len(self._fragments)
            self._pulled = None

    def apply(self, entry: Entry, *, again: bool) -> None:
        number = entry.plan.parent.epoch % len(self._fragments)
        if again:
            self._outer_step(number, entry, again=True)
            return
        try:
            self._outer_step(number, entry, again=False)
            # With no steps of its own since the last merge, as in a replay, a peer has nothing to mix in.
            self._merge(self._fragments[number], self._alpha if self._gathered[number].samples else 0.0)
        finally:
            with self.shared.lock:
                self._gathered[number] = NO_BATCH
                self._buffers_sent = None
                self._unmerged[number] = max(self._unmerged[number] - 1, 0)
                self._sent_at, self._in_flight = max(self._sent_at, self._steps - self._delay), None

    def _merge(self, fragment: Fragment, alpha: float) -> None:
        if alpha:
            self.model.pull(fragment.local)
        fragment.merge(alpha)
        self.model.push(fragment.local)

    def _outer_step(self, number: int, entry: Entry, *, again: bool) -> None:
        fragment = self._fragments[number]
        mean = new_vector(fragment.numel)
        extras = self.exchanges[number].decode(entry, mean)
        if self.on_norm and not again:
            self.on_norm(norm_of([mean]))
        self.state.stepped(() if again else fragment.local)
        buffers = self.state.buffers
        if again:
            buffers.commit(extras)
        with nullcontext() if again else buffers.updating(extras, self._buffers_sent):
            fragment.step(mean, entry.plan.hyperparameters[self._bounds[number] : self._bounds[number + 1]])

    def followed(self) -> None:
        """The schedule counts local steps, and a newcomer takes its donor's, even if that took none."""
        if (schedule := self.model.schedule) is not None:
            with self.state.lock:
                while schedule.scheduler.last_epoch < self.shared.applied.epoch * self._turn:
                    schedule.step()

    def export_own(self) -> Tree:
        self.model.pull(self.model.weights)
        buffers = self.state.buffers
        with self.shared.lock:
            sending = self._in_flight or self._sending
            sending = sending if sending and sending.difference is not None else None
            return {
                "weights": self.model.weights,
                "steps": self._steps - (sending.step if sending else self._sent_at),
                "samples": [size.samples for size in self._gathered],
                "weight": [size.weight for size in self._gathered],
                "sent": sending and {**sending.size._asdict(), "difference": sending.difference},
                "buffers": export_buffers(buffers, buffers.kept, *(sending.buffers if sending else ())),
            }

    def check_own(self, tree: Tree, epoch: int) -> None:
        keys, tree = ("weights", "steps", "samples", "weight", "sent"), with_weight(tree)
        if isinstance(tree, dict) and "buffers" in tree:  # the first states of format 1 have none
            check_buffers(self.state.buffers, tree["buffers"], 1 if tree.get("sent") is None else 3)
            tree = {key: part for key, part in tree.items() if key != "buffers"}
        check_keys(tree, keys, "a DiLoCo peer's own part")
        check_tensors(tree["weights"], self.model.weights, "local weights")
        if not all(
            isinstance(tree[k], list) and len(tree[k]) == len(self._fragments) for k in ("samples", "weight")
        ):
            raise StateError(f"it does not have this optimizer's {len(self._fragments)} fragments")
        sizes = list(zip(tree["samples"], tree["weight"], strict=True))
        if (sent := with_weight(tree["sent"])) is not None:
            check_keys(sent, ("samples", "weight", "difference"), "its fragment in flight")
            blank = new_vector(self._fragments[epoch % len(self._fragments)].numel, "meta")
            check_tensors({"the fragment": sent["difference"]}, {"the fragment": blank}, "data in flight")
            sizes.append((sent["samples"], sent["weight"]))
        if not (
            type(tree["steps"]) is int and 0 <= tree["steps"] < 1 << 39 and all(starmap(is_batch_size, sizes))
        ):
            raise StateError("its counts of steps and samples are damaged")

    def import_own(self, tree: Tree, *, alone: bool) -> None:
        copy_into(self.model.weights, tree["weights"])
        self.model.push(self.model.weights)
        buffers = self.state.buffers
        buffers.kept, *around = import_buffers(buffers, tree.get("buffers", [{}, {}, {}]))
        buffers.install()
        with self.shared.lock:
            self._sent_at = self._steps - tree["steps"]
            self._gathered = list(map(BatchSize, tree["samples"], with_weight(tree)["weight"]))
            if (sent := with_weight(tree["sent"])) is not None and not self.shared.sealed:
                difference = sent["difference"].to("cpu", copy=True)
                size = BatchSize(sent["samples"], sent["weight"])
                self._sending = _Sending(self._sent_at, size, (around[0], around[1]), difference)

    # Under the shared lock

    @property
    def _next(self) -> int:
        return self.shared.head.epoch % len(self._fragments)

    def _to_give(self) -> BatchSize:
        """Work on a fragment counts only if it began from the latest global copy."""
        return NO_BATCH if self._unmerged[self._next] or self.shared.load else self._gathered[self._next]

    def _can_send(self) -> bool:
        idle = self._sending is None and not self.shared.sealed and self.shared.applied == self.shared.head
        return idle and self._to_give().samples > 0

    def _at_sending_step(self) -> bool:
        return self._steps - self._sent_at >= self._turn and self._can_send()

    def _has_pulled(self) -> bool:
        return self._pulled is not None and self._pulled.step == self._steps

    def _should_pull(self) -> bool:
        """When the round is called, or after every step if rounds do not wait for this node."""
        wanted = not self._reachable and (self.shared.called or not self.shared.awaited)
        return wanted and not self._has_pulled() and self._can_send()

    def _send(self, difference: torch.Tensor | None) -> _Sending:
        buffers = self.state.buffers
        return _Sending(
            self._steps, self._to_give(), (self._buffers_sent or buffers.committed, buffers.kept), difference
        )

    def due_epoch(self) -> int:
        flight = self._in_flight
        early = flight is not None and self._steps < flight.step + self._delay
        overtaken = self.shared.called or self.shared.head.epoch != self.shared.applied.epoch + 1
        return self.shared.applied.epoch if early and not overtaken else self.shared.head.epoch

    def has_pending(self) -> bool:
        return self._refused or self._at_sending_step() or self._should_pull()

    def must_wait(self) -> bool:
        return self._sending is not None and self._steps >= self._sending.step + self._delay

    def uncredited(self) -> int:
        return sum(size.samples for size in self._gathered)

    def holding(self) -> tuple[int, bool]:
        if self._sending is None:
            return self._to_give().samples, False
        return self._sending.size.samples, self._sending.difference is not None

    def batches_to_go(self) -> int:
        if self._sending or self._has_pulled():
            return 0
        return max(self._sent_at + self._turn - self._steps, 1) if self._reachable else 1

    def seal(self) -> Offer | None:
        if self._sending is None and self._to_give().samples:
            self._sending = self._send(None) if self._reachable else self._pulled
            if self._sending is None:
                self.shared.miss_round()
        if (sending := self._sending) is None:
            return None
        fragment = self._fragments[self._next]
        exchange = self.exchanges[self._next]

        def read() -> Vector:
            if (difference := sending.difference) is None:
                with self.state.lock, self.state.lane.reading():
                    difference = fragment.difference(self.held)
            return Vector(difference, 1.0, self.state.buffers.change(*sending.buffers))

        source = VectorSource(read, may_block=lambda: sending.difference is None)
        contribution = partial(exchange.contribution, source)
        return Offer(
            sending.size.samples,
            self._hyperparameters,
            contribution,
            sample_weight=sending.size.sample_weight,
        )

    def release(self, *, discard: bool) -> None:
        if discard:
            self._sending = self._pulled = None
            self._refused = True
            self._sent_at = self._steps - self._delay
        elif self._sending is not None and self._sending.difference is None:
            self._sending = None
        if self._sending is None:
            self.shared.figures.close_up()

    def committed(self, entry: Entry, contribution: Contribution | None) -> None:
        sending, self._sending, self._pulled = self._sending, None, None
        self._unmerged[self._next] += 1
        self._in_flight = sending if sending and sending.difference is not None else None
        self._sent_at = sending.step if sending else self._steps - self._delay
        if sending is not None:
            self._buffers_sent = sending.buffers[1]
            self.shared.figures.spend()
        self.shared.figures.close_up()

    def forget(self) -> None:
        self._gathered, self._unmerged = [NO_BATCH] * len(self._fragments), [0] * len(self._fragments)
        self._sent_at = self._steps - self._delay
        self._refused = False
        self._sending = self._in_flight = self._pulled = self._buffers_sent = None
