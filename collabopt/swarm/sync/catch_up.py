"""A trainer's place in history, and how it gets to the run's when the two differ."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from collabopt._util.tasks import Signal
from collabopt.errors import MismatchError, NetworkError, RunNotFoundError
from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import Fetch, LogEnd, Logged, Progress, Standing, Sync
from collabopt.protocol.records import Head, Plan, best_history
from collabopt.swarm.environment import Environment, now
from collabopt.swarm.history import Entry, History
from collabopt.swarm.phases import MEMBER, transition
from collabopt.swarm.replica import Contribution, Replica, Snapshot
from collabopt.swarm.rpc.link import PeerError
from collabopt.swarm.sync.download import ResultDownload, StateDownload, UnusableStateError, receive_entry
from collabopt.swarm.sync.pull import Carriers, Opener
from collabopt.swarm.sync.signed import signed_commits
from collabopt.swarm.timeouts import PATIENCE, RECENT_ROUNDS, TICK

log = logging.getLogger(__name__)

MAX_AHEAD = 8
STATE_BYTES_A_VALUE = 12
"""Under Adam."""
MAX_OUTRUN_DOWNLOADS = MAX_OUTRUN_REPLAYS = 3
FASTER = "Use a faster link, or ask for a larger target_batch_size or a smaller codec."
OUTBOUND_HOLDER_SECONDS = 15.0
"""Peers that only dial out find a new coordinator by themselves, within this time."""
UNAPPLIED_BYTES = 64 << 20
"""Half of what a replica queues for a trainer that is not calling `step`."""


@dataclass(frozen=True)
class Prepared:
    """Our contribution to an attempt, whose commit may reach us from a log."""

    attempt: int
    contribution: Contribution
    fraction: float
    """Of the samples, as planned."""


class LogSync:
    """Holds a member's history, and moves it: by commits, by replaying a donor's log, or by a download."""

    def __init__(
        self,
        run_id: str,
        replica: Replica,
        env: Environment,
        *,
        may_found: bool,
        open_link: Opener,
        open_carrier: Opener,
        on_change: Callable[[bool], None],
    ) -> None:
        """`on_change` hears of every change to `progress`, and whether the head has moved."""
        self.replica = replica
        self.history = self._new_history(replica.applied)
        self.standing: Standing = "founding" if may_found and env.trusted else "joining"
        self.prepared: Prepared | None = None
        self.carries = False
        """Whether this volunteer may be asked for its log."""
        self._run_id = run_id
        self._env = env
        self._open = open_link
        self._on_change = on_change
        self._target: Sync | None = None
        self._resync_from: Sequence[Contact] = ()
        self._ahead: dict[bytes, Entry] = {}
        self._carriers = Carriers(open_carrier)
        self._download = StateDownload(replica, open_link, env.offload, self._carriers)
        self._downloads = self._tries = 0
        self._asked_for_manifest = self._asked_for_commits = False
        """Of a carrier. It gets one try until we arrive, as it may drip or mislead, and one more for commits
        after each load."""
        self._unusable: set[str] = set()
        self._replays: list[int] = []
        """The lengths of those that left us no nearer."""
        self._refreshing = self._founding = self._paused = False
        self._suspended: str | None = None
        self._was_suspended = False
        self._commit_bytes = 0
        self._changed = Signal()

    @property
    def head(self) -> Head:
        return self.history.head

    @property
    def has_history(self) -> bool:
        return self.standing not in ("founding", "joining")

    def _new_history(self, head: Head) -> History:
        return History(head, self.replica.spec.values)

    def _become(self, standing: Standing) -> None:
        self.standing = transition(MEMBER, self.standing, standing)

    def progress(self, commits_seen: int) -> Progress:
        if self.standing == "idle" and self.replica.wanted:
            self._become("holding")
        work = self.replica.work()._asdict()
        return Progress(
            commits_seen=commits_seen,
            head=self.head,
            standing=self.standing,
            backlogged=self._is_backlogged(),
            **work,
        )

    def _is_backlogged(self) -> bool:
        """Were the last trusted peer to drop its queued commits, the whole run would lose them."""
        if self._env.gate is None or not self._env.trusted:
            return False
        unapplied = self.history.after(self.replica.applied) or []
        if len(unapplied) > 1 and sum(entry.size for entry in unapplied) >= UNAPPLIED_BYTES:
            return True
        return self.replica.hyperparameters() is None

    # News from the coordinator

    def aim_at(self, target: Sync | None) -> None:
        self._target = target
        self._carriers.named = target.carriers if target else ()
        self._suspended = None
        if target and self.has_history and target.head == self.head:
            self._arrive()
        elif self.is_behind():
            self.replica.arrived(False)
        self._changed.notify()

    def suspend(self, waiting_for: str) -> None:
        """Stop training and fetching, until the coordinator names a head again."""
        self.aim_at(None)
        self._suspended = waiting_for
        self._was_suspended = True
        self.replica.arrived(False)
        self.replica.waiting_for(waiting_for)

    def pause(self, paused: bool) -> None:
        if (paused or self._paused) and self._suspended is None:
            self.replica.waiting_for(
                "a trusted peer that holds the run and keeps up with it" if paused else None
            )
        self._paused = paused

    def resync_from(self, donors: Sequence[Contact]) -> None:
        self._resync_from = donors
        self._changed.notify()

    def committed(self, entry: Entry) -> None:
        """A round that we took part in. If we are still replaying, it waits for the commits before it."""
        if entry.plan.parent == self.head:
            self._target = None
            self._advance(entry)
            self._arrive()
        elif self.standing == "holding" and len(self._ahead) < MAX_AHEAD:
            self._ahead[entry.plan.parent.id] = entry

    def trim_log(self) -> None:
        if not self._resync_from and not self._refreshing:
            self.history.trim(self.replica.applied.epoch)

    # Moving the head

    def _advance(self, entry: Entry | None) -> None:
        while entry is not None and self.standing != "idle":
            if self.replica.commit(entry, self._take_contribution(entry.plan)):
                self.history.append(entry)
                self._commit_bytes = entry.size
            else:
                log.info("step() is not being called, so this peer stops following the run until it is")
                self.history = self._new_history(self.replica.rewind())
                self._become("idle")
            entry = self._ahead.pop(self.head.id, None)
        self._ahead = {key: late for key, late in self._ahead.items() if late.head.epoch > self.head.epoch}
        if not self._env.trusted and not self.carries:  # nobody asks it for its log
            self.trim_log()
        self._on_change(True)

    def _take_contribution(self, plan: Plan) -> Contribution | None:
        """Ours, as far as it counted in that commit."""
        prepared, self.prepared = self.prepared, None
        seat = plan.seat_of(self._env.transport.contact.id) if prepared else None
        if prepared is None or prepared.attempt != plan.attempt or seat is None or not seat.samples:
            return None
        if not seat.missed and (ratio := plan.fraction_of(seat) / prepared.fraction) != 1:
            prepared.contribution.reweigh(ratio)
        chunks = self.replica.spec.layout_after(plan.parent.epoch).chunks[0]
        for start, stop in seat.missed:
            for chunk in chunks[start:stop]:
                prepared.contribution.withdraw(chunk)
        return prepared.contribution

    def adopt(self, snapshot: Snapshot) -> None:
        self.replica.load(snapshot)
        self.history = self._new_history(snapshot.head)
        self._become("holding")
        self.prepared, self._ahead, self._resync_from = None, {}, ()
        self._on_change(True)
        self._changed.notify()

    def _arrive(self) -> None:
        if self.standing != "idle" and not self._founding and self._suspended is None:
            self._downloads, self._tries, self._replays = 0, 0, []
            self._asked_for_manifest = self._asked_for_commits = False
            self.replica.arrived(True)
            self.pause(self._paused)

    # Catching up

    def is_behind(self) -> bool:
        target = self._target
        if target is None or self.standing == "idle":
            return False
        if not self.has_history or target.overrules == self.head:
            return True
        return target.head is not None and best_history([self.head, target.head]) != self.head

    async def keep_up(self) -> None:
        while True:
            await self._changed.until(lambda: self.is_behind() or self._resync_from)
            try:
                if self._target is not None and self.is_behind():
                    await self._catch_up(self._target)
                else:
                    await self._resync()
            except PeerError as error:
                log.info("Could not catch up from %s", error)
                self._give_up_if_unfit(error)
                self.replica.waiting_for(f"a peer to give the run's state ({error})")
                self._tries += 1
                await asyncio.sleep(min(0.05 * self._tries, 2 * TICK))
            if self._suspended is not None:
                self.replica.waiting_for(self._suspended)

    def _give_up_if_unfit(self, error: PeerError) -> None:
        """A newcomer that can use no donor's state is itself the odd one, in a way that no setting shows."""
        if isinstance(error, UnusableStateError) and not self.has_history and self._target is not None:
            self._unusable.add(error.peer)
            if self._unusable.issuperset(donor.id for donor in self._target.donors):
                raise MismatchError(
                    f"This peer does not match run {self._run_id!r}: every member has {error.cause}.\n"
                    "Build the run's optimizer and scheduler, or choose another run_id."
                )

    async def _catch_up(self, target: Sync) -> None:
        if target.head is None:
            await self._await_holder(target)
        elif target.head == self.head:
            await self._keep_first_state(founds=not target.donors)
        elif not target.donors:
            await self._changed.until(lambda: self._target is not target)
        else:
            turn = self._tries % len(target.donors)
            donors = target.donors[turn:] + target.donors[:turn]
            if target.overrules == self.head or target.head.generation > self.head.generation:
                outcome: str | None = "forked"
            elif self._is_far_behind(target.head):
                outcome = None
            elif self._wants_signed_commits(target.head):
                await self._replay_signed(target, donors[0])
                return
            else:
                carried = bool(self._carriers.usable())
                outcome = await self._replay(donors[0], carried=carried) if self.has_history else None
            if outcome != "complete" and self.is_behind():
                await self._reload(donors, forked=outcome == "forked")

    def _is_far_behind(self, head: Head) -> bool:
        """After a time without a seat, the state may be fewer bytes than the commits that were missed."""
        was_suspended, self._was_suspended = self._was_suspended, False
        missed = (head.epoch - self.head.epoch) * self._commit_bytes
        return was_suspended and missed > STATE_BYTES_A_VALUE * self.replica.spec.values

    async def _keep_first_state(self, *, founds: bool) -> None:
        """The run's history begins with the state that we started from."""
        self._become("holding")
        self._founding = founds
        self._on_change(False)
        if not founds:
            return  # We arrive with the coordinator's answer. Until then a round could be called without us.
        if self._env.gate is not None:
            log.info("No trusted peer holds run %r, so this peer founds it.", self._run_id)
        else:
            others = await self._other_runs()
            log.warning("No peer holds run %r, so this peer founds it. %s", self._run_id, others)
        self._founding = False
        if not self.is_behind():
            self._arrive()

    async def _await_holder(self, target: Sync) -> None:
        if self._env.gate is not None:
            await self._changed.until(lambda: self._target is not target)
            return  # the invite shows that the run exists, and its holders may return
        me = self._env.transport.contact.id
        listed = await self._env.directory.lookup(self._run_id)
        outbound = any(contact.id != me and not contact.addresses for contact in listed)
        wait = OUTBOUND_HOLDER_SECONDS if outbound else TICK
        if await self._changed.until(lambda: self._target is not target, wait) or self.standing != "joining":
            return
        raise RunNotFoundError(
            f"No peer holds run {self._run_id!r}, and join_only forbids founding it. "
            f"{await self._other_runs()}\nCheck run_id and initial_peers, or start the run's first peer."
        )

    async def _other_runs(self) -> str:
        runs = sorted(run for run in await self._env.directory.runs() if run != self._run_id)
        names = ", ".join(map(repr, runs[:20]))
        return f"Runs seen here lately: {names}." if runs else "No other run is here."

    def _wants_signed_commits(self, head: Head) -> bool:
        """A carrier may still be receiving the last. And its plans lack our seat, which `prepared` needs."""
        unasked = not self._asked_for_commits and bool(self._carriers.usable())
        return unasked and self.has_history and self.prepared is None and head.epoch > self.head.epoch + 1

    async def _replay_signed(self, target: Sync, donor: Contact) -> None:
        """As far as the carriers alone can bring us."""
        self._asked_for_commits = True
        with closing(ResultDownload(self.replica.spec, donor, self._carriers, self._env.random)) as results:
            for logged in await signed_commits(self._carriers, target, self.head):
                follows = self.standing != "idle" and logged.plan.parent == self.head
                if not follows or (entry := await results.run(logged)) is None:
                    return
                self._take_fetched(entry)

    def _take_fetched(self, entry: Entry) -> None:
        if entry.plan.parent == self.head:
            self._advance(entry)
            if self.is_behind():
                self.replica.waiting_for(f"the latest commits (at epoch {self.head.epoch})")

    async def _replay(self, donor: Contact, *, carried: bool) -> str:
        """Apply the commits that follow ours in the donor's log, and say how that log ended."""
        began, spec = self.head, self.replica.spec
        entry: Entry | None
        with ExitStack() as links:
            link = links.enter_context(closing(await self._open(donor)))
            link.send(Fetch(after=began, bare=carried))
            results = carried and ResultDownload(spec, donor, self._carriers, self._env.random)
            if results:
                links.callback(results.close)
            while isinstance(message := await link.receive(Logged, LogEnd, patience=PATIENCE), Logged):
                if self.standing == "idle" or message.plan.parent != self.head:
                    if self.standing != "idle" and self.head == began:
                        raise PeerError(donor.id, "sent commits that do not follow ours", bad_input=True)
                    return "complete"  # we hold this one already, from a round that we listened to
                if not results:
                    entry = await receive_entry(link, message, spec, self._env.offload)
                elif (entry := await results.run(message)) is None:
                    links.close()
                    return await self._replay(donor, carried=False)
                self._take_fetched(entry)
        assert isinstance(message, LogEnd)
        if self.head != began:
            self._note_replayed(self.head.epoch - began.epoch, self._carriers.slowest if carried else None)
            return "complete"
        if message.outcome == "complete" and self.is_behind():
            raise PeerError(donor.id, "has yet to receive the commit that we were told of")
        return message.outcome

    def _note_replayed(self, commits: int, carrier: Contact | None) -> None:
        if commits > RECENT_ROUNDS and all(commits >= earlier for earlier in self._replays):
            if carrier is not None and self._replays:
                self._carriers.shun([carrier])
            self._replays.append(commits)
            if len(self._replays) == MAX_OUTRUN_REPLAYS:
                log.warning("Run %r commits faster than this link can fetch. %s", self._run_id, FASTER)

    async def _reload(self, donors: Sequence[Contact], *, forked: bool) -> None:
        if forked:
            self._downloads = 0
        elif self._downloads >= MAX_OUTRUN_DOWNLOADS:
            raise NetworkError(
                f"This link is too slow for run {self._run_id!r}: {self._downloads} times, the swarm moved "
                f"on further during the download than its log of commits reaches.\n{FASTER}"
            )
        self.replica.waiting_for("the run's state")
        frozen = any(tensor.role == "frozen" for tensor in self.replica.spec.tensors)
        if frozen and self._download.is_empty:
            await self._download.seed()  # or one uplink sends every volunteer a base model that it has
        asks_carrier = not self._asked_for_manifest and bool(self._carriers.usable())
        self._asked_for_manifest = True
        snapshot = await self._download.run(donors, self._target if asks_carrier else None)
        if self.has_history and not self.is_behind():
            return
        if self._target is not None and self._target.overrules == self.head:
            log.warning(
                "No trusted peer of run %r vouches for this peer's history. It leaves its own at epoch %d, "
                "and loads theirs at epoch %d.",
                self._run_id,
                self.head.epoch,
                snapshot.head.epoch,
            )
        elif snapshot.head.generation > self.head.generation and self.has_history:
            log.warning(
                "The owner has rolled run %r back. This peer leaves epoch %d, and goes on from epoch %d.",
                self._run_id,
                self.head.epoch,
                snapshot.head.epoch,
            )
        elif forked and self.head.samples:
            log.warning(
                "Run %r has split, and the other history holds more samples. This peer leaves its own at "
                "epoch %d, discarding the rounds committed since the split, and loads the other.",
                self._run_id,
                self.head.epoch,
            )
        log.info("Loaded the state of run %r at epoch %d", self._run_id, snapshot.head.epoch)
        self._downloads += not asks_carrier  # whose snapshot may be one that no log reaches
        self._asked_for_commits = False
        self.adopt(snapshot)

    async def _download_difference(self, donors: Sequence[Contact]) -> Snapshot:
        download = StateDownload(self.replica, self._open, self._env.offload, self._carriers)
        await download.seed()
        return await download.run(donors)

    async def refresh(self, others: Sequence[Contact]) -> bool:
        """Load another member's state, unless that would lose commits."""
        self._refreshing = True
        try:
            for donor in others:
                try:
                    snapshot = await self._download_difference([donor])
                except PeerError as error:
                    log.info("No state from %s", error)
                    continue
                since = self.history.after(snapshot.head)
                if since is not None or best_history([self.head, snapshot.head]) != self.head:
                    self.adopt(snapshot)
                    for entry in since or ():
                        self._advance(entry)
                    return True
            return False
        finally:
            self._refreshing = False
            self.replica.waiting_for(None)

    async def _resync(self) -> None:
        """Swap our state for the donors' at the same commit, without leaving the rounds."""
        donors = self._resync_from
        try:
            snapshot = await self._download_difference(donors)
            deadline = now() + PATIENCE
            while self.head.epoch < snapshot.head.epoch and now() < deadline and not self.is_behind():
                await self._changed.wait(TICK)
            if (since := self.history.after(snapshot.head)) is not None:
                log.info("Evening out this replica's rounding drift at epoch %d", snapshot.head.epoch)
                self.replica.resync(snapshot, since)
        finally:
            self._resync_from = ()
            self.replica.waiting_for(None)
