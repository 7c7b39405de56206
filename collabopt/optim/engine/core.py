"""The training thread's side of an engine: it takes batches, waits for rounds and applies commits."""

from collections import deque
from collections.abc import Callable
from math import prod

from collabopt._util.interrupts import uninterrupted
from collabopt.errors import ConfigError, StateError
from collabopt.optim.batch import BatchSize
from collabopt.optim.engine.method import Method, Waits
from collabopt.optim.engine.replica import EngineReplica
from collabopt.optim.engine.shared import Move
from collabopt.optim.report import RoundReport, report_of
from collabopt.optim.state.tree import from_snapshot, header_of
from collabopt.protocol.messages import Audit
from collabopt.protocol.spec import RunSpec
from collabopt.swarm.allreduce.chunks import codec_for
from collabopt.swarm.history import Entry

AUDIT_EPOCHS, SMALL_AUDIT_EPOCHS, MAX_AUDIT_EPOCHS = 64, 16, 1024
SMALL_MODEL_VALUES = 1 << 20
MAX_UNTOLD = 1024
FORECAST_ROUNDS = 1024
"""So many rounds can follow a trusted peer's schedule while its own loop is busy elsewhere."""


def audit_period(spec: RunSpec) -> int:
    """Epochs between comparisons of replicas. Mending moves a whole state, so light rounds get more."""
    values = sum(prod(tensor.shape) for tensor in spec.tensors if "group" in tensor.role)
    chunks = [c for layout in spec.layouts for phase in layout.chunks for c in phase if c.section == 0]
    round_bytes = sum(codec_for(chunk.codec).max_bytes(chunk.numel) for chunk in chunks) / len(spec.layouts)
    epochs = SMALL_AUDIT_EPOCHS if values < SMALL_MODEL_VALUES else AUDIT_EPOCHS
    return min(epochs * max(round(4 * values / round_bytes), 1), MAX_AUDIT_EPOCHS)


class Engine:
    """An optimizer without threads or a network: give `replica` to a member, and drive the `Waits`."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self.state = method.state
        self.shared = method.shared
        self.replica = EngineReplica(method)
        self.last_round: RoundReport | None = None
        self.untold: deque[RoundReport] = deque(maxlen=MAX_UNTOLD)
        """The rounds applied since the optimizer last took them away."""
        self.follows_until: float | None = None
        """While it is set, a step short of that epoch goes on waiting until the weights have moved."""
        self._shareable = False
        self._pace = method.pace
        self._audit_period = audit_period(method.spec)

    def join(self) -> Waits:
        """Until the weights are at the run's latest commit."""
        return self._in_call(self._settle(joining=True))

    def step(self, batch: BatchSize | None) -> Waits:
        """Count the batch whose gradients the model holds. With `None`, drop it."""
        samples, deferred = batch.samples if batch else 0, self.shared.take_deferred()
        if samples > deferred:
            self._pace.batch_ended(samples - deferred)
        self.shared.figures.batch_ended(max(samples - deferred, 0))
        yield from self._in_call(self._step(batch))

    def _step(self, batch: BatchSize | None) -> Waits:
        try:
            if batch is None:
                self.state.buffers.restore()
            else:
                yield from self.method.take_batch(batch)
        finally:
            self.shared.figures.drop_uncounted()
        if self.follows_until is None:
            yield from self._settle(joining=False)
        else:
            yield from self._follow(self.follows_until)

    def _follow(self, epoch: float) -> Waits:
        shared, began = self.shared, self.shared.applied
        self._renew_forecast()
        yield from self._settle(joining=True, until=lambda: shared.applied != began or began.epoch >= epoch)
        self.method.followed()

    def deferrable_samples(self) -> int:
        """A node's ranks may keep fewer samples than this to themselves, with no `step` and no loss."""
        shared = self.shared
        method = self.method
        with shared.lock:
            busy = shared.has_due(method.due_epoch()) or method.has_pending() or self.replica.trainer_calls
            well = shared.error is None and shared.arrived and not shared.torn
            may_defer = well and shared.awaited and not busy and self.follows_until is None
            return method.deferrable_samples() if may_defer else 0

    def defer(self, samples: int) -> None:
        """The ranks keep a batch. The next `step` counts it, along with its own."""
        self._pace.batch_ended(samples)
        self._pace.batch_began()
        self.shared.figures.batch_ended(samples)
        self.shared.defer(samples)
        self.shared.wake_network()

    def _in_call(self, work: Waits) -> Waits:
        self.raise_error()
        self.shared.move_trainer("enter")
        try:
            yield from work
            self._renew_forecast()
        finally:
            self.shared.move_trainer("leave")
            self._pace.batch_began()
            self.shared.wake_network()

    def _renew_forecast(self) -> None:
        """If it is half used up, or the user's loop has set other values."""
        if (forecast := self.shared.forecast) is None:
            return
        with self.state.lock:
            epoch, steady = self.shared.applied.epoch, len(forecast) == 1
            expected = list(forecast.values()) if steady else [forecast.get(epoch)]
            if expected != self.method.forecast(1) or not (
                steady or epoch + FORECAST_ROUNDS // 2 in forecast
            ):
                self.shared.offer_forecast(self.method.forecast(FORECAST_ROUNDS))
                self.shared.wake_network()

    def raise_error(self) -> None:
        if self.shared.error is not None:
            raise self.shared.error

    def _settle(self, *, joining: bool, until: Callable[[], bool] = lambda: True) -> Waits:
        shared = self.shared
        # Once the weights have moved the caller gets them, even if the next round is already called.
        moved = joining

        def has_work() -> bool:
            due = shared.head.epoch if joining else self.method.due_epoch()
            return shared.has_due(due) or self.method.has_pending() or bool(self.replica.trainer_calls)

        def is_free() -> bool:
            return shared.arrived and (moved or not self.method.must_wait()) and until()

        while True:
            with shared.lock:
                busy, free = has_work(), is_free()
                shared.move_trainer("work" if busy or free else "wait")
            if busy:
                moved |= self.apply_due(everything=joining)
                self.method.run_pending()
                self.replica.trainer_calls.serve()
            elif free:
                return
            else:
                self.raise_error()
                shared.wake_network()
                yield lambda: has_work() or is_free() or shared.error is not None

    @uninterrupted()
    def apply_due(self, *, everything: bool) -> bool:
        """Bring the weights forward. True if they moved."""
        try:
            if moved := self._apply_due(everything):
                self._renew_forecast()
            return moved
        except KeyboardInterrupt:
            self.shared.tear()  # commits may have left the queue, and not reached the weights
            raise

    def _apply_due(self, everything: bool) -> bool:
        shared = self.shared
        with self.state.writing():
            with shared.lock:
                load = shared.take_load()
                reached = shared.applied.epoch
                moves = shared.take(shared.head.epoch if everything else self.method.due_epoch())
            if load is None and not moves:
                return False
            if load is not None:
                shared.tear()
                self.last_round = None
                self.state.import_(from_snapshot(load), mending=False)
                shared.finish_load()
            stepped = bool(moves)
            self._apply_all(moves, reached)
            if stepped and not self._shareable:
                self._check_shareable()
            return True

    def _check_shareable(self) -> None:
        """An optimizer shows what it keeps only once it has stepped."""
        try:
            header_of(self.state.export())
        except StateError as error:
            raise ConfigError(
                f"The optimizer's state could not reach a late peer: {error}. Use another optimizer."
            ) from None
        self._shareable = True

    def _apply_all(self, moves: deque[Move], reached: int) -> None:
        """They already count as applied, so an interrupt in one does not stop the rest."""
        failure: BaseException | None = None
        while moves:
            try:
                move = moves.popleft()
                if isinstance(move, Entry):
                    self._apply(move, again=move.head.epoch <= reached)
                else:
                    self.state.import_(from_snapshot(move), mending=True)
            except BaseException as error:
                self.shared.tear()
                failure = failure or error
        if failure is not None:
            raise failure

    def _apply(self, entry: Entry, *, again: bool) -> None:
        self.method.apply(entry, again=again)
        if not again:
            self.last_round = report_of(entry)
            self.untold.append(self.last_round)
            if entry.head.epoch % self._audit_period == 0 and len(entry.plan.seats) > 1:
                self.shared.offer_audit(Audit(head=entry.head, digest=self.state.digest()))

    def reason_to_wait(self) -> str | None:
        """What a wait is for, if it is anything but a round taking its time. Under the shared lock."""
        tally = self.shared.current_tally
        if self.shared.called:
            return None
        if self.shared.waiting_for is not None:
            return self.shared.waiting_for
        if tally is not None and (ready := tally.due + self.method.holding()[1]) < tally.min_peers:
            return f"more peers: min_peers is {tally.min_peers}, and {ready} ready for the round"
        return None if self.shared.arrived else "the run's coordinator"
