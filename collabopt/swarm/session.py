"""A member's side of its control stream: it reports, answers calls, and carries out plans."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from collabopt._util.tasks import Signal, Tasks, first_leaf
from collabopt._util.text import one_line
from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import (
    Abort,
    Bye,
    Call,
    Commit,
    Delivered,
    Drop,
    Excluded,
    Failed,
    Noted,
    Progress,
    Ranked,
    Ready,
    Refusal,
    Reroute,
    Resync,
    Roster,
    Start,
    Sync,
    Tally,
)
from collabopt.protocol.records import MAX_REDUCERS, SMALL_RUN
from collabopt.protocol.spec import RunSpec
from collabopt.swarm.allreduce.carried import CarriedAllReduce
from collabopt.swarm.allreduce.exchange import AllReduce
from collabopt.swarm.allreduce.grouped import GroupedAllReduce
from collabopt.swarm.allreduce.lanes import LaneExchange
from collabopt.swarm.allreduce.mesh import Mesh
from collabopt.swarm.allreduce.signatures import Signer
from collabopt.swarm.environment import now
from collabopt.swarm.history import Cost, Entry
from collabopt.swarm.phases import ROUND, RoundPhase, transition
from collabopt.swarm.replica import Offer
from collabopt.swarm.rpc.connections import Connections
from collabopt.swarm.rpc.link import Link, PeerError
from collabopt.swarm.rpc.probe import ReachChecker
from collabopt.swarm.sync.catch_up import LogSync, Prepared
from collabopt.swarm.sync.donor import TransferThrottle

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.002
"""Batches that end closer together than this share one report."""
RARE_REPORT_SECONDS = 1.0
"""The same, in a DiLoCo turn or in a crowd. A report of each quick batch would fill the organiser's link."""
STORING_SECONDS = 2.0
"""A trusted peer's word on a round waits so long for its disk to take the last, so a crash costs one."""
_ORDERS = (
    *(Tally, Call, Start, Commit, Delivered, Drop, Reroute, Abort),
    *(Roster, Sync, Resync, Excluded, Ranked, Noted, Bye, Refusal),
)
_EXCLUSIONS = {
    "outlier": "This peer is excluded from contributing %s. Check its data, its loss and any loss scaling.",
    "delay": "This peer sits out %s. Check its connection, its batch size and this machine's load.",
    "link": "This peer is left out of the rounds: %s. It is checked again from time to time.",
    "reducing": "This peer may not reduce for others or pass results on %s. Its own gradients still count.",
}


Exchange = AllReduce | CarriedAllReduce | GroupedAllReduce


@dataclass
class _Attempt:
    number: int
    began: float
    phase: RoundPhase
    grace: asyncio.TimerHandle | None = None
    offer: Offer | None = None
    exchange: Exchange | None = None
    task: asyncio.Task[None] | None = None
    planned_end: float | None = None
    traffic: tuple[int, int] = (0, 0)
    commit: Commit | None = None

    def enter(self, phase: RoundPhase) -> None:
        self.phase = transition(ROUND, self.phase, phase)
        if self.grace is not None:
            self.grace.cancel()
            self.grace = None


class _CapNotice:
    """Tells a peer whose claims a robust run caps how much of its work counts."""

    ROUNDS, SHARE, REPEAT_SECONDS = 8, 0.75, 3600.0

    def __init__(self, *, owned: bool) -> None:
        self._owned = owned
        self._rounds: deque[tuple[int, int]] = deque(maxlen=self.ROUNDS)
        self._not_before = -math.inf

    def note(self, offered: int, granted: int) -> None:
        if granted:
            self._rounds.append((offered, granted))
        if len(self._rounds) < self.ROUNDS or now() < self._not_before:
            return
        offered, granted = (round(fmean(column)) for column in zip(*self._rounds, strict=True))
        if 1 < granted < self.SHARE * offered:  # an excluded peer counts for one, and has been told why
            self._not_before = now() + self.REPEAT_SECONDS
            remedy = (
                "Ask the owner for a token from `collabopt invite --weight N`, where N is how many of them "
            )
            remedy += "this machine equals."
            log.warning(
                "Only %d%% of this peer's work counts: %d of its %d samples a round. Nobody can check a "
                "claim, so the run caps it by those of the other volunteers. %s",
                100 * granted / offered,
                granted,
                offered,
                remedy if self._owned else "Among peers that you trust, use aggregator='mean'.",
            )


class Session:
    """Lasts as long as one coordinator does. An assistant has no `sync`, and only reduces."""

    def __init__(
        self,
        link: Link,
        connections: Connections,
        sync: LogSync | None,
        spec: Callable[[], RunSpec | None],
        mesh: Mesh,
        throttle: TransferThrottle,
        tasks: Tasks,
        on_noted: Callable[[Noted], None],
    ) -> None:
        self._link = link
        self._env = connections.env
        self._signer = Signer(self._env.secret)
        self._reach = ReachChecker(connections, tasks, link.send)
        self._sync = sync
        self._spec = spec
        self._mesh = mesh
        self._throttle = throttle
        self._tasks = tasks
        self._on_noted = on_noted
        self.ranked: Ranked | None = None
        self._attempt: _Attempt | None = None
        self._attempt_news = Signal()
        self._planned_seconds = 0.0
        """Of the latest exchange."""
        self._cap = _CapNotice(owned=self._env.gate is not None)
        self._in_crowd = False
        """As one of many untrusted members."""
        self._connects_early = False
        """A handshake would queue behind a crowd's uploads, and every result would wait for our chunks."""
        self._told_of_duplicates = False
        self._commits_seen = 0
        self._reported: Progress | None = None
        self._reported_at = -REPORT_SECONDS
        self._report_due = math.inf
        self._report_timer: asyncio.TimerHandle | None = None

    async def run(self, welcome: Roster, on_roster: Callable[[Roster], None]) -> Bye | Refusal:
        """Follow the coordinator until it says goodbye or sends us away, or raise `PeerError`."""
        sync = self._sync
        try:
            self.report()
            self._on_roster(welcome)
            while True:
                match await self._link.receive(*_ORDERS):
                    case Roster() as roster:
                        on_roster(roster)
                        self._on_roster(roster)
                    case Sync() as target if sync:
                        sync.aim_at(target)
                    case Resync(donors=donors) if sync:
                        sync.resync_from(donors)
                    case Tally() as tally if sync:
                        sync.replica.tally(tally)
                    case Call() as call if sync:
                        self._on_call(call, sync)
                    case Start() as start:
                        self._on_start(start)
                    case Commit() as commit:
                        self._on_commit(commit)
                    case Abort() as abort:
                        self._on_abort(abort)
                    case Drop() as drop if exchange := self._exchange_of(drop.attempt):
                        exchange.drop(drop.peer)
                    case Reroute() as reroute:
                        if isinstance(exchange := self._exchange_of(reroute.attempt), LaneExchange):
                            exchange.reroute(reroute.reducer)
                    case Delivered(attempt=number):
                        if isinstance(exchange := self._exchange_of(number), LaneExchange):
                            exchange.note_delivered()
                    case Excluded() as excluded if sync:
                        log.warning(_EXCLUSIONS[excluded.kind], cause := one_line(excluded.cause))
                        if not excluded.follows:
                            sync.suspend(f"a seat in the rounds: {cause}")
                    case Ranked() as ranked:
                        self.ranked = ranked
                    case Noted() as noted:
                        self._on_noted(noted)
                    case Bye() | Refusal() as last:
                        return last
        finally:
            self._drop_attempt()
            self._mesh.reset()
            self._reach.watch(())
            self._cancel_report()
            if sync:
                sync.aim_at(None)
                sync.replica.tally(None)

    def _exchange_of(self, number: int) -> Exchange | None:
        return self._attempt.exchange if self._attempt and self._attempt.number == number else None

    def _on_roster(self, roster: Roster) -> None:
        crowd = not roster.whole or len(roster.members) > SMALL_RUN
        self._in_crowd = crowd and not self._env.trusted
        self._connects_early = self._in_crowd and roster.duty != "reduce"
        if not self._env.trusted:
            others = (c for c in roster.members if c.addresses and c.id != self._link.remote)
            self._reach.watch(list(others)[:MAX_REDUCERS])

    async def finish_round(self, at_most: float) -> None:
        """Stay for the round that holds our samples, if it should end within so many seconds."""
        attempt, deadline = self._attempt, now() + at_most
        if attempt is None or attempt.offer is None:
            return

        def ends_in_time() -> bool:
            return (attempt.planned_end or now() + self._planned_seconds) < deadline

        await self._attempt_news.until(lambda: self._attempt is not attempt or not ends_in_time(), at_most)

    def say_goodbye(self) -> bool:
        """True if it may be queued behind our chunks."""
        sending = self._attempt is not None and self._attempt.phase is RoundPhase.EXCHANGING
        self._drop_attempt()
        self._link.send(Bye(successor=None))
        return sending

    # Reports

    def on_wake(self) -> None:
        """The trainer has finished a batch, or come to rest."""
        if self._attempt and self._attempt.grace and self._sync and self._sync.replica.resting:
            self._seal(self._attempt, self._sync)
        elif self._sync and self._report_can_wait(self._sync):
            self._report_by(self._reported_at + RARE_REPORT_SECONDS)
        elif self._report_due > now() + REPORT_SECONDS:
            resting = self._sync and self._sync.replica.resting
            self._report_by(now() if resting else self._reported_at + REPORT_SECONDS)

    def _report_by(self, due: float) -> None:
        if due <= now():
            self.report()
        elif due < self._report_due:
            self._cancel_report()
            self._report_due, self._report_timer = due, self._tasks.call_later(due - now(), self.report)

    def _cancel_report(self) -> None:
        if self._report_timer is not None:
            self._report_timer.cancel()
        self._report_due, self._report_timer = math.inf, None

    def _report_can_wait(self, sync: LogSync) -> bool:
        """It has only counted on since the last. DiLoCo's rounds have no target, and a crowd's take long."""
        old, has_target = self._reported, sync.replica.spec.target_samples
        if old is None or not old.samples or (has_target and (sync.replica.resting or not self._in_crowd)):
            return False
        new = sync.progress(self._commits_seen)
        counts = {name: getattr(old, name) for name in ("samples", "batch_samples", "batch_seconds")}
        return new.samples >= old.samples and new.model_copy(update=counts) == old

    def report(self) -> None:
        self._cancel_report()
        if self._sync and (progress := self._sync.progress(self._commits_seen)) != self._reported:
            self._reported, self._reported_at = progress, now()
            self._link.send(progress)

    def on_head_moved(self) -> None:
        """History has moved other than by the current attempt, which then builds on the wrong parent."""
        attempt = self._attempt
        if attempt is not None and (attempt.offer or attempt.grace):
            self._give_up(attempt, None)
            self._drop_attempt()

    # A round

    def _on_call(self, call: Call, sync: LogSync) -> None:
        self._drop_attempt()
        attempt = self._attempt = _Attempt(call.attempt, now(), RoundPhase.CALLING)
        if self._connects_early:
            attempt.task = self._tasks.spawn(self._mesh.connect(Contact(id=self._link.remote)))
        if call.parent != sync.head.id or sync.standing == "idle":
            self._link.send(Ready(attempt=call.attempt, samples=0, hyperparameters=()))
        elif (wait := sync.replica.call(call.grace)) > 0:
            attempt.grace = self._tasks.call_later(wait, self._seal, attempt, sync)
        else:
            self._seal(attempt, sync)

    def _seal(self, attempt: _Attempt, sync: LogSync) -> None:
        attempt.enter(RoundPhase.SEALED)
        offer = attempt.offer = sync.replica.seal()
        ready = partial(Ready, attempt=attempt.number)
        if offer is None:
            own = sync.replica.hyperparameters() if self._env.gate and self._env.trusted else None
            self._link.send(ready(samples=0, hyperparameters=own or ()))
        else:
            self._link.send(
                ready(
                    samples=offer.samples,
                    sample_weight=offer.sample_weight,
                    fingerprint=offer.fingerprint,
                    hyperparameters=offer.hyperparameters,
                    figures={**offer.figures},
                )
            )

    def _on_start(self, start: Start) -> None:
        plan, spec, sync = start.plan, self._spec(), self._sync
        seat = plan.seat_of(self._env.transport.contact.id)
        if seat is None or spec is None or len(plan.hyperparameters) not in (0, spec.hyperparameters):
            raise PeerError(self._link.remote, "sent a plan that is not for this peer", bad_input=True)
        if self._attempt is None or self._attempt.number != plan.attempt or self._attempt.exchange:
            self._drop_attempt()
            self._attempt = _Attempt(plan.attempt, now(), RoundPhase.GATHERING)
        attempt, offer = self._attempt, self._attempt.offer
        layout, offered = spec.layout_after(plan.parent.epoch), offer.samples if offer else 0
        if seat.samples != offered and not (seat.samples == 0 or (layout.robust and seat.samples < offered)):
            self._give_up(attempt, None)
            return
        self._cap.note(offered, seat.samples)
        if start.duplicates and not self._told_of_duplicates:
            self._told_of_duplicates = True
            log.warning(
                "This peer's first batch gave the same gradient as that of %d more, so they probably "
                "read the same data in the same order, and add nothing to each other. Give each peer its "
                "own data, or its own seed for shuffling.",
                start.duplicates,
            )
        if offer and offer.on_plan and seat.samples:
            offer.on_plan(plan, seat)
        fraction = plan.fraction_of(seat)
        contribution = offer.contribution(fraction) if offer and seat.samples else None
        if sync:
            if contribution is not None:
                sync.prepared = Prepared(plan.attempt, contribution, fraction)
            if not start.keep_log:
                sync.trim_log()
        attempt.enter(RoundPhase.EXCHANGING)
        attempt.planned_end, self._planned_seconds = now() + plan.seconds, plan.seconds
        self._attempt_news.notify()
        if attempt.task is not None:
            attempt.task.cancel()
        self._mesh.begin(plan.parent.epoch)
        common = plan, layout, seat, self._mesh, contribution
        if plan.carried:
            attempt.exchange = CarriedAllReduce(*common, self._signer, self._link.send)
        elif plan.volunteers_reduce:
            attempt.exchange = GroupedAllReduce(
                *common, self._signer, self._env.offload, self._link.send, start
            )
        else:
            attempt.exchange = AllReduce(*common, start.pace)
        attempt.traffic = self._mesh.traffic()
        attempt.task = self._tasks.spawn(self._exchange(attempt, attempt.exchange))
        self._throttle.round_began()

    async def _exchange(self, attempt: _Attempt, exchange: Exchange) -> None:
        try:
            done = await exchange.run(self._env.offload)
        except ExceptionGroup as group:
            if not isinstance(error := first_leaf(group), PeerError):
                raise error from None
            log.debug("This peer cannot finish its part of the round: %s", error)
            # Our links stay open until the coordinator answers, or the peers at their ends would blame us.
            attempt.enter(RoundPhase.FAILED)
            self._give_up(attempt, error)
            self._reach.check_again()
        else:
            if self._sync and (storing := self._sync.replica.storing) and not storing.done():
                await asyncio.wait([asyncio.wrap_future(storing)], timeout=STORING_SECONDS)
            attempt.enter(RoundPhase.FINISHED)
            self._link.send(done)
        if attempt.commit is not None:
            self._finish(attempt, exchange, attempt.commit)
            self.report()

    def _give_up(self, attempt: _Attempt, error: PeerError | None) -> None:
        self._link.send(
            Failed(
                attempt=attempt.number,
                culprit=error.peer if error else None,
                bad_input=error.bad_input if error else False,
                cause=error.cause[:512] if error else "its state has changed",
                late=error.late if error else False,
            )
        )

    def _on_commit(self, commit: Commit) -> None:
        self._commits_seen += 1
        if (attempt := self._attempt) is not None and attempt.number == commit.attempt:
            if attempt.exchange is None:
                self._drop_attempt()  # we could not take our seat, and have said so
            elif attempt.phase is RoundPhase.EXCHANGING:
                attempt.enter(RoundPhase.RECEIVING)
                attempt.commit = commit
                if isinstance(attempt.exchange, LaneExchange):
                    attempt.exchange.note_commit()
            else:
                self._finish(attempt, attempt.exchange, commit)
        self.report()

    def _finish(self, attempt: _Attempt, exchange: Exchange, commit: Commit) -> None:
        """Take the commit, if we hold its result. Otherwise the coordinator names someone who does."""
        if attempt.phase is RoundPhase.FAILED or exchange.digest not in (None, commit.digest):
            if attempt.phase is not RoundPhase.FAILED:
                self._give_up(attempt, None)
            attempt.task = None
            self._drop_attempt()
            return
        try:
            plan = exchange.plan.amended(commit.amended, commit.whole)
        except ValueError:
            raise PeerError(self._link.remote, "committed a plan that is void", bad_input=True) from None
        self._attempt = None
        self._attempt_news.notify()
        self._throttle.round_ended()
        if isinstance(exchange, LaneExchange):
            exchange.show_receipts(plan)
        if self._sync and exchange.digest is not None:
            sent, received = (
                new - old for new, old in zip(self._mesh.traffic(), attempt.traffic, strict=True)
            )
            cost = Cost(now() - attempt.began, sent, received, self._link.remote)
            self._sync.committed(
                Entry(plan, commit.digest, exchange.result, cost, commit.figures, signature=commit.signature)
            )

    def _on_abort(self, abort: Abort) -> None:
        log.info(
            "The round %s: %r",
            "goes on without this peer" if abort.alone else "will be tried again",
            abort.cause,
        )
        if abort.discard:
            log.warning("A reducer refused this peer's contribution, which is dropped: %r", abort.cause)
        self._drop_attempt(discard=abort.discard)
        self._mesh.reset()
        self._reported = None  # the coordinator has revised its copy of our last report
        self.report()

    def _drop_attempt(self, *, discard: bool = False) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return
        self._attempt_news.notify()
        for pending in (attempt.grace, attempt.task):
            if pending is not None:
                pending.cancel()
        if attempt.exchange is not None:
            self._mesh.reset(attempt.exchange.plan.id, attempt.exchange.flush_seconds)
            self._throttle.round_ended()
        if self._sync:
            self._sync.replica.release(discard=discard)
