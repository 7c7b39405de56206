"""One peer's membership of one run, from joining to leaving, under one coordinator after another."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial

from collabopt._util.backoff import backoff
from collabopt._util.tasks import Signal, Tasks, first_leaf
from collabopt.errors import AdmissionError, MismatchError, NetworkError
from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import Join, Ranked, Refusal, Roster
from collabopt.protocol.records import MAX_SECONDS, SMALL_RUN
from collabopt.protocol.spec import RunSpec, explain_mismatch
from collabopt.swarm.allreduce.mesh import Mesh
from collabopt.swarm.allreduce.signatures import Signer
from collabopt.swarm.coordinator.core import Coordinator
from collabopt.swarm.coordinator.journal import Journal
from collabopt.swarm.coordinator.partitions import PartitionHealer
from collabopt.swarm.dispatch import StreamDispatcher
from collabopt.swarm.election import CoordinatorLink, Election, Search, Seeker
from collabopt.swarm.environment import Environment, now
from collabopt.swarm.history import History
from collabopt.swarm.leases import LeaseClient
from collabopt.swarm.listing import Listing
from collabopt.swarm.record import RunRecord
from collabopt.swarm.replica import Replica, Snapshot
from collabopt.swarm.rpc.connections import Connections
from collabopt.swarm.rpc.link import Link, LocalLink, PeerError
from collabopt.swarm.run_file import obtain_charter
from collabopt.swarm.session import Session
from collabopt.swarm.sharing import RecordKeeper
from collabopt.swarm.sync.carrier import Carrier
from collabopt.swarm.sync.catch_up import LogSync
from collabopt.swarm.sync.donor import Donor, TransferThrottle
from collabopt.swarm.timeouts import PATIENCE, TICK

log = logging.getLogger(__name__)

GOODBYE_SECONDS = 0.6
REJOIN_SECONDS = 10.0, 80.0
"""After the first refusal and after many, less the jitter. A try costs the coordinator a few kilobytes."""
_NO_PLACE = {"full": "has no room", "busy": "takes no more joins just now"}


class _NoPlaceError(PeerError):
    """The coordinator is there, and may admit this peer later."""


class Member:
    """Keeps `replica` in step with the run. With no replica it assists: it coordinates and reduces only.

    Make it on the event loop. It reports to the replica from `start` until `stop`, or until it fails.
    """

    def __init__(
        self, run_id: str, replica: Replica | None, env: Environment, *, may_found: bool = True
    ) -> None:
        self._run_id = run_id
        self._replica = replica
        self._env = env
        self._tasks = Tasks(self._fail)
        self._connections = Connections(run_id, env, self._tasks, self._on_waking, self._fail)
        self._election = Election(self._connections)
        self._listing = Listing(self._connections, self._election, self._is_junior)
        self._mesh = Mesh(self._connections)
        self._throttle = TransferThrottle()
        self._seeker = Seeker(run_id, self._connections, self._election, self._waiting_for)
        self._dispatcher = StreamDispatcher(
            self._connections, self._election, self._mesh, lambda: self._coordinator
        )
        self.leases = LeaseClient(self._connections, self._election)
        self._incarnation = env.random.getrandbits(60)
        self._coordinator: Coordinator | None = None
        self._session: Session | None = None
        self._roster: tuple[Contact, ...] = ()
        self._untrusted: frozenset[str] = frozenset()
        self._run_spec: RunSpec | None = None
        self._leaving = False
        self._refusals = 0
        self._trains = self._joined_to_train = env.profile.trains
        self._stop_listening: Callable[[], Awaitable[None]] | None = None
        self._changed = Signal()
        self.error: BaseException | None = None
        self._sync: LogSync | None = None
        if replica is not None:
            sync = self._sync = LogSync(
                run_id,
                replica,
                env,
                may_found=may_found,
                open_link=self._dispatcher.reach,
                open_carrier=partial(self._connections.open, anyone=True),
                on_change=self._on_change,
            )

            def history() -> History | None:
                return sync.history if sync.has_history else None

            self._dispatcher.donor = Donor(
                replica,
                self._connections,
                history,
                self._throttle.for_download,
            )
            self._dispatcher.carrier = Carrier(
                self._tasks, env.offload, self._dispatcher.reach, self._donor_named, history, sync.is_behind
            )
        self.record = env.record or RunRecord()
        self._keeper = RecordKeeper(self.record, self._connections, self._sync.head if self._sync else None)

    @property
    def roster(self) -> tuple[str, ...]:
        """The members, coordinator first."""
        return tuple(contact.id for contact in self._roster)

    @property
    def contacts(self) -> tuple[Contact, ...]:
        return self._roster

    @property
    def ranked(self) -> Ranked | None:
        """This peer's credit, as the coordinator of an owned run last told it. Any thread may ask."""
        return session.ranked if (session := self._session) else None

    async def start(self) -> None:
        self._stop_listening = await self._connections.listen(self._dispatcher.serve)
        if self._replica is not None and self._sync is not None:
            loop = asyncio.get_running_loop()

            def wake() -> None:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._tasks.call, self._on_wake)

            self._replica.attach(wake)
            self._tasks.spawn(self._sync.keep_up())
        self._tasks.spawn(self._connections.keep_watch())
        self._tasks.spawn(self._take_part())

    async def stop(self, linger: float = 0.0) -> None:
        """Leave, after making sure that the others have the last commit that we decided.

        That commit's result, or our goodbye behind our own chunks, gets `linger` seconds to arrive.
        A volunteer may spend half of them on the round under way, which it would be blamed for spoiling.
        """
        if self._leaving:
            return
        self._leaving, deadline = True, now() + linger
        if self._session is not None and not self._env.trusted:
            await self._session.finish_round(linger / 2)
        self._dispatcher.leaving = True
        if (coordinator := self._coordinator) is not None:
            await coordinator.delivered(linger)
            coordinator.resign()
            await coordinator.seen_off(GOODBYE_SECONDS)
        elif (session := self._session) is not None and session.say_goodbye():
            await self._changed.until(lambda: self._session is not session, deadline - now())
        self._tasks.cancel()
        self._changed.notify()
        await self._tasks.join()
        if self._stop_listening is None:
            return  # never started, so any announcement is another member's on this peer
        with suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await self._stop_listening()
                await self._listing.withdraw()

    async def stopped(self) -> None:
        await self._changed.until(lambda: self._leaving or self.error)

    def adopt(self, snapshot: Snapshot) -> None:
        """Move to a state from outside the swarm. The better history then wins, as after a partition."""
        assert self._sync is not None
        self._sync.adopt(snapshot)

    async def refresh(self) -> bool:
        """Load the state of the other members afresh. False if none has one to give."""
        others = [c for c in self._roster if c.id != self._connections.me and c.id not in self._untrusted]
        return self._sync is not None and await self._sync.refresh(others)

    def note_training(self, trains: bool) -> None:
        """Rounds wait for a member that trains. Only its request to join says so, so it joins anew."""
        self._trains = trains
        if trains != self._joined_to_train and self._session is not None:
            if self._coordinator is not None:
                self._coordinator.resign()
            else:
                self._session.say_goodbye()

    def _fail(self, error: BaseException) -> None:
        if self.error is None:
            self.error = first_leaf(error)
            if self._coordinator is not None:
                self._coordinator.resign()
            self._tasks.cancel()
            self._changed.notify()
            if self._replica is not None:
                self._replica.fail(self.error)

    def _on_wake(self) -> None:
        if self._session is not None:
            self._session.on_wake()

    def _on_change(self, head_moved: bool) -> None:
        if head_moved and self._sync is not None and self._env.trusted:
            self._keeper.follow(self._sync.history)
        if self._session is not None:
            if head_moved:
                self._session.on_head_moved()
            self._session.report()

    def _on_waking(self) -> None:
        log.info("This process was stopped for a while, and checks with the swarm before it goes on")
        self._seeker.woke_at = now()
        if self._coordinator is not None:
            self._coordinator.resign()

    # One coordinator after another

    async def _take_part(self) -> None:
        if self._env.gate is not None:
            await obtain_charter(
                self._connections, lambda why: self._waiting_for(f"the signed run file ({why})")
            )
        if self._env.trusted:
            # Announce, then look: of two peers that start together, at least one sees the other.
            await self._listing.announce()
        self._tasks.spawn(self._listing.keep_up())
        successor: Contact | None = None
        lost: PeerError | None = None
        failures = 0
        while not self._leaving:
            search = Search(successor) if successor else await self._seeker.search(self._roster, lost)
            try:
                if search.coordinator is None:
                    successor, lost = await self._lead(search, lost), None
                else:
                    successor, lost = await self._follow(search.coordinator), None
                failures = 0
            except _NoPlaceError as error:
                successor, lost, failures = None, None, 0
                await self._wait_for_a_place(error.cause)
            except PeerError as error:
                log.info("Lost the coordinator, %s", error)
                successor, lost, failures = None, error, 1 if self._election.followed else failures + 1
                if search.coordinator is not None:
                    self._election.remember(search.coordinator)
            self._election.follow(None)
            if failures > 1:
                self._waiting_for(f"the coordinator, which others reach and this peer does not ({lost})")
                await asyncio.sleep(backoff(failures, 0.04, 2 * TICK))

    async def _wait_for_a_place(self, cause: str) -> None:
        self._refusals += 1
        self._waiting_for(f"a place in the run, which {cause}")
        await asyncio.sleep(backoff(self._refusals, *REJOIN_SECONDS) * self._env.random.uniform(1, 1.25))

    def _is_junior(self) -> bool:
        seniors = sorted(self._roster, key=lambda contact: not contact.addresses)[:SMALL_RUN]
        follows = self._session is not None and self._coordinator is None
        return follows and all(contact.id != self._connections.me for contact in seniors)

    async def _lead(self, search: Search, lost: PeerError | None) -> Contact | None:
        gone = {self._connections.me, lost.peer if lost else None}
        answered = {contact.id for contact in search.answered}
        survivors = [c for c in self._roster if c.id not in gone and (c.id in answered or not c.addresses)]
        for contact in self._roster:
            self._election.remember(contact)
        spec = self._replica.spec if self._replica else None
        self.record.unsent()  # the members have those, or get them when they compare
        journal = Journal(now(), self.record)
        journal.note_succession(self.roster, {self._connections.me, *(c.id for c in survivors)}, lost, now())
        if not self._roster:
            journal.note("joined", self._connections.me, self._env.profile.name, "", now())
        coordinator = Coordinator(self._connections, spec, survivors, journal, self._on_lost, self._fail)
        self._coordinator, tasks = coordinator, Tasks(self._fail)
        log.info("This peer coordinates run %r", self._run_id)
        near, far = LocalLink.pair(self._connections.me)
        if self._env.gate is not None and self._env.gate.token is not None:
            far.grant = self._env.gate.token.grant
        try:
            tasks.spawn(coordinator.attend(far, self._join(near)))
            PartitionHealer(self._run_id, self._connections, self._election, coordinator, tasks)
            return await self._attend(self._election.contact, near)
        finally:
            coordinator.resign()
            self._coordinator = None
            near.close()
            tasks.cancel()

    async def _follow(self, coordinator: Contact) -> Contact | None:
        with closing(await self._connections.open(coordinator)) as link:
            link.send(self._join(link))
            return await self._attend(coordinator, link)

    def _join(self, link: Link) -> Join:
        self._joined_to_train = self._trains
        news = {"round_trip": min(link.round_trip, MAX_SECONDS), "trains": self._trains}
        return Join(
            contact=self._env.transport.contact,
            incarnation=self._incarnation,
            spec=self._replica.spec if self._replica else None,
            min_peers=self._replica.min_peers if self._replica else 1,
            progress=self._sync.progress(0) if self._sync else None,
            profile=self._env.profile.model_copy(update=news),
            key=Signer(self._env.secret).public,
            duty=self._env.duty,
        )

    async def _attend(self, coordinator: Contact, link: Link) -> Contact | None:
        """Take part under this coordinator. Returns the successor that it names."""
        welcome = await link.receive(Roster, Refusal, patience=PATIENCE)
        if isinstance(welcome, Refusal):
            raise self._refused(welcome, link.remote)
        assert isinstance(welcome, Roster)
        followed = CoordinatorLink(coordinator, link)
        self._refusals = 0
        self._waiting_for(None)
        self._on_roster(followed, welcome)
        self._election.follow(followed)
        self._session = Session(
            link,
            self._connections,
            self._sync,
            self._spec,
            self._mesh,
            self._throttle,
            self._tasks,
            self._keeper.on_noted,
        )
        tasks = Tasks(self._fail)
        if self._env.trusted and coordinator.id != self._connections.me:
            tasks.spawn(self._keeper.keep_alike(coordinator, self._is_loading))
            tasks.spawn(self._election.keep_checking(coordinator.id, lambda: self._roster))
        try:
            self.note_training(self._trains)
            bye = await self._session.run(welcome, lambda roster: self._on_roster(followed, roster))
        finally:
            tasks.cancel()
            self._session = None
            self._changed.notify()
        if isinstance(bye, Refusal):
            raise self._refused(bye, link.remote)
        return bye.successor if bye.successor and bye.successor.id != self._connections.me else None

    def _on_lost(self, member: Contact) -> None:
        self._election.remember(member)
        if all(listed.id != member.id for listed in self._roster):  # so no roster will show that it has gone
            self._mesh.forget([member.id])

    def _donor_named(self, peer: str) -> Contact | None:
        return next((c for c in self._roster if c.id == peer and peer not in self._untrusted), None)

    def _is_loading(self) -> bool:
        return self._sync is not None and not self._sync.has_history

    def _spec(self) -> RunSpec | None:
        return self._replica.spec if self._replica else self._run_spec

    def _on_roster(self, followed: CoordinatorLink, roster: Roster) -> None:
        present = {contact.id: contact for contact in roster.members}
        listed = (old for old in self._roster if roster.whole or old.id not in self._untrusted)
        gone = {old.id for old in listed if _has_gone(old, present.get(old.id))}
        self._dispatcher.duty = roster.duty
        self._connections.crowded = not roster.whole or (roster.duty != "none" and len(present) > SMALL_RUN)
        self._mesh.forget(gone)
        self._dispatcher.forget(gone)
        self._roster, self._untrusted = roster.members, frozenset(roster.untrusted)
        # Only a control stream carries heartbeats all the time, and so shows whether its link is steady.
        me, leader = self._connections.me, followed.coordinator.id
        heard = (
            peer for peer in present if peer not in self._untrusted and (me == leader or peer in (me, leader))
        )
        self._connections.note_quick(heard if roster.quick and roster.whole else ())
        if self._sync is not None:
            self._sync.pause(roster.paused)
            self._sync.carries = roster.duty != "none" and bool(self._env.transport.contact.addresses)
        self._run_spec = roster.spec or self._run_spec
        spec = self._spec()
        followed.alone, followed.spec = (
            len(present) == 1 and roster.whole,
            spec.id if spec and roster.trainers else None,
        )
        own = present.get(self._connections.me)
        if own is not None and followed.coordinator.id != own.id and self._env.trusted:
            self._election.note_dialable(bool(own.addresses))

    def _refused(self, refusal: Refusal, coordinator: str) -> Exception:
        if refusal.cause == "mismatch" and refusal.spec is not None and self._replica is not None:
            return MismatchError(explain_mismatch(self._replica.spec, refusal.spec, self._run_id))
        if refusal.cause == "identity":
            return NetworkError(
                f"Another live peer of run {self._run_id!r} has this identity "
                f"({self._env.transport.identity}).\nStop that peer, or give this one its own identity_path."
            )
        if refusal.cause == "seats" and self._env.gate and (token := self._env.gate.token):
            return AdmissionError(
                f"Token {token.id} of run {self._run_id!r} is in use by as many peers as it allows "
                f"({token.grant.seats}).\nStop one of them, or ask the owner for another token."
            )
        if refusal.cause == "banned":
            return AdmissionError(
                f"This peer is banned from run {self._run_id!r}: it lied or withheld as a reducer.\n"
                "If nobody has altered its software, this machine's memory or processor may be faulty."
            )
        if refusal.cause in _NO_PLACE:
            return _NoPlaceError(coordinator, _NO_PLACE[refusal.cause])
        return PeerError(coordinator, "no longer coordinates")

    def _waiting_for(self, what: str | None) -> None:
        if self._replica is not None:
            self._replica.waiting_for(what)


def _has_gone(old: Contact, new: Contact | None) -> bool:
    """At another address it is another process, and our links to the last one are dead."""
    return new is None or bool(old.addresses and new.addresses and old != new)
