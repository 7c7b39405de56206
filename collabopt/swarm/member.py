"""One peer's membership of one run, from joining to leaving, under one coordinator after another."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from itertools import count
from math import inf

from collabopt.errors import AdmissionError, MismatchError, NetworkError
from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import Ask, Bridge, Fetch, Join, Part, Pin, Refusal, Roster, WantRunFile
from collabopt.protocol.spec import RunSpec, explain_mismatch
from collabopt.swarm.coordinator import Coordinator
from collabopt.swarm.donor import Bridges, Donor
from collabopt.swarm.election import Allegiance, Election, Search
from collabopt.swarm.environment import Environment, now
from collabopt.swarm.follower import Follower
from collabopt.swarm.link import Link, LocalLink, PeerError, short
from collabopt.swarm.merging import Scout
from collabopt.swarm.mesh import Mesh
from collabopt.swarm.network import PATIENCE, SILENCE, TICK, Network
from collabopt.swarm.replica import Replica, Snapshot
from collabopt.swarm.session import Session
from collabopt.swarm.tasks import Signal, Tasks, first_leaf
from collabopt.swarm.traffic import RightOfWay
from collabopt.swarm.visits import obtain_charter, serve_run_file

log = logging.getLogger(__name__)

ANNOUNCE_SECONDS = 15.0
GOODBYE_SECONDS = 0.6
LONGEST_SEARCH_PAUSE = 3.0
WAKING_SECONDS = 15.0
"""After a sleep, old connections are dead and the network may take this long to come back."""


class Member:
    """Keeps `replica` in step with the run. With no replica it assists: it coordinates and reduces only.

    Make it on the event loop. It reports to the replica from `start` until `stop`, or until it fails.
    """

    def __init__(
        self, run_id: str, replica: Replica | None, env: Environment, *, may_found: bool = True
    ) -> None:
        self._run_id, self._replica, self._env = run_id, replica, env
        self._tasks = Tasks(self._fail)
        self._network = Network(run_id, env, self._tasks, self._on_waking, self._fail)
        self._election = Election(self._network)
        self._mesh = Mesh(self._network)
        self._right_of_way = RightOfWay()
        self._bridges = Bridges(self._network)
        self._incarnation = env.random.getrandbits(60)
        self._coordinator: Coordinator | None = None
        self._session: Session | None = None
        self._roster: tuple[Contact, ...] = ()
        self._contributors: frozenset[str] = frozenset()
        self._run_spec: RunSpec | None = None
        self._woke_at = -inf
        self._leaving = False
        self._stop_listening: Callable[[], Awaitable[None]] | None = None
        self._changed = Signal()
        self.error: BaseException | None = None
        self._follower: Follower | None = None
        self._donor: Donor | None = None
        if replica is not None:
            follower = self._follower = Follower(
                run_id, replica, env, may_found=may_found, open_link=self._reach, on_change=self._on_change
            )
            self._donor = Donor(
                replica,
                self._network,
                lambda: follower.history if follower.has_history else None,
                self._right_of_way.courtesy,
            )

    @property
    def roster(self) -> tuple[str, ...]:
        """The members, coordinator first."""
        return tuple(contact.id for contact in self._roster)

    async def start(self) -> None:
        self._stop_listening = await self._network.listen(self._serve)
        if self._replica is not None and self._follower is not None:
            loop = asyncio.get_running_loop()

            def wake() -> None:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._tasks.call, self._on_wake)

            self._replica.attach(wake)
            self._tasks.spawn(self._follower.keep_up())
        self._tasks.spawn(self._network.keep_watch())
        self._tasks.spawn(self._take_part())

    async def stop(self) -> None:
        """Leave, after making sure that the others have the last commit that we decided."""
        if self._leaving:
            return
        self._leaving = True
        if (coordinator := self._coordinator) is not None:
            coordinator.resign()
            await coordinator.seen_off(GOODBYE_SECONDS)
        self._tasks.cancel()
        self._changed.notify()
        await self._tasks.join()
        if self._stop_listening is None:
            return  # never started, so any announcement is another member's on this peer
        with suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await self._stop_listening()
                for topic in self._network.topics:
                    await self._env.directory.withdraw(topic, self._election.contact)

    async def stopped(self) -> None:
        await self._changed.until(lambda: self._leaving or self.error)

    def adopt(self, snapshot: Snapshot) -> None:
        """Move to a state from outside the swarm. The better history then wins, as after a partition."""
        assert self._follower is not None
        self._follower.adopt(snapshot)

    async def refresh(self) -> bool:
        """Load the state of the other members afresh. False if none has one to give."""
        others = [c for c in self._roster if c.id != self._network.me and c.id not in self._contributors]
        return self._follower is not None and await self._follower.refresh(others)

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
        if self._session is not None:
            if head_moved:
                self._session.on_head_moved()
            self._session.report()

    def _on_waking(self) -> None:
        log.info("This process was stopped for a while, and checks with the swarm before it goes on")
        self._woke_at = now()
        if self._coordinator is not None:
            self._coordinator.resign()

    # One coordinator after another

    async def _take_part(self) -> None:
        if self._env.gate is not None:
            await obtain_charter(self._network, lambda why: self._waiting_for(f"the signed run file ({why})"))
        # Announce, then look: of two peers that start together, at least one sees the other.
        await self._announce()
        self._tasks.spawn(self._keep_announcing())
        successor: Contact | None = None
        lost: PeerError | None = None
        failures = 0
        while not self._leaving:
            search = Search(successor) if successor else await self._search(lost)
            try:
                if search.coordinator is None:
                    successor, lost = await self._lead(search, lost), None
                else:
                    successor, lost = await self._follow(search.coordinator), None
                failures = 0
            except PeerError as error:
                log.info("Lost the coordinator, %s", error)
                successor, lost, failures = None, error, 1 if self._election.allegiance else failures + 1
                if search.coordinator is not None:
                    self._election.remember(search.coordinator)
            self._election.follow(None)
            if failures > 1:
                self._waiting_for(f"the coordinator, which others reach and this peer does not ({lost})")
                await asyncio.sleep(min(0.02 * 2 ** min(failures, 8), 2 * TICK))

    async def _keep_announcing(self) -> None:
        while True:
            await asyncio.sleep(ANNOUNCE_SECONDS)
            await self._announce()

    async def _announce(self) -> None:
        for topic in self._network.topics:
            await self._env.directory.announce(topic, self._election.contact)

    async def _await_trusted(self, lost: PeerError | None) -> Search:
        """A contributor never leads, however long it is alone."""
        for turn in count():
            search = await self._election.search(
                self._roster,
                lost.peer if lost else None,
                skip_lost=bool(lost and lost.silent) and not turn,
                thorough=True,
            )
            if search.coordinator is not None:
                break
            why = f" ({search.obstacle})" if search.obstacle else ""
            self._waiting_for(f"a trusted peer: only those coordinate this run, and none is in reach{why}")
            await asyncio.sleep(min(TICK * (turn + 1), LONGEST_SEARCH_PAUSE))
        return search

    async def _search(self, lost: PeerError | None) -> Search:
        if not self._env.trusted:
            return await self._await_trusted(lost)
        others = any(contact.addresses and contact.id != self._network.me for contact in self._roster)
        while True:
            began = now()
            waking = began < self._woke_at + WAKING_SECONDS
            # A hand-over must not wait for the DHT. The new coordinator looks there straight afterwards.
            search = await self._election.search(
                self._roster,
                lost.peer if lost else None,
                skip_lost=bool(lost and lost.silent) and not waking,
                thorough=waking or not self._roster,
            )
            # After a sleep, the silence may well be our own.
            slept = self._woke_at > began or self._network.overslept()
            if search.coordinator is not None or not (slept or (waking and others and not search.answered)):
                break
            await asyncio.sleep(TICK)
        # The version comes before the credentials, so in an owned run it is any stranger's word.
        if search.coordinator is None and search.other_version and not self._roster and not self._env.gate:
            raise MismatchError(
                f"Run {self._run_id!r} is held by {search.other_version}.\n"
                "Install the same release of collabopt on every peer, or choose another run_id."
            )
        return search

    async def _lead(self, search: Search, lost: PeerError | None) -> Contact | None:
        gone = {self._network.me, lost.peer if lost else None}
        answered = {contact.id for contact in search.answered}
        survivors = [c for c in self._roster if c.id not in gone and (c.id in answered or not c.addresses)]
        for contact in self._roster:
            self._election.remember(contact)
        spec = self._replica.spec if self._replica else None
        coordinator = Coordinator(self._network, spec, survivors, self._election.remember, self._fail)
        self._coordinator, tasks = coordinator, Tasks(self._fail)
        log.info("This peer coordinates run %r", self._run_id)
        near, far = LocalLink.pair(self._network.me)
        if self._env.gate is not None and self._env.gate.token is not None:
            far.grant = self._env.gate.token.grant
        try:
            tasks.spawn(coordinator.attend(far, self._join()))
            Scout(self._run_id, self._network, self._election, coordinator, tasks)
            return await self._attend(self._election.contact, near)
        finally:
            coordinator.resign()
            self._coordinator = None
            near.close()
            tasks.cancel()

    async def _follow(self, coordinator: Contact) -> Contact | None:
        with closing(await self._network.open(coordinator)) as link:
            link.send(self._join())
            return await self._attend(coordinator, link)

    def _join(self) -> Join:
        return Join(
            contact=self._env.transport.contact,
            incarnation=self._incarnation,
            spec=self._replica.spec if self._replica else None,
            min_peers=self._replica.min_peers if self._replica else 1,
            progress=self._follower.progress(0) if self._follower else None,
        )

    async def _attend(self, coordinator: Contact, link: Link) -> Contact | None:
        """Take part under this coordinator. Returns the successor that it names."""
        welcome = await link.receive(Roster, Refusal, patience=PATIENCE)
        if isinstance(welcome, Refusal):
            raise self._refused(welcome, link.remote)
        assert isinstance(welcome, Roster)
        allegiance = Allegiance(coordinator, link)
        self._waiting_for(None)
        self._on_roster(allegiance, welcome)
        self._election.follow(allegiance)
        self._session = Session(
            link, self._env, self._follower, self._spec, self._mesh, self._right_of_way, self._tasks
        )
        try:
            bye = await self._session.run(lambda roster: self._on_roster(allegiance, roster))
        finally:
            self._session = None
        return bye.successor if bye.successor and bye.successor.id != self._network.me else None

    def _spec(self) -> RunSpec | None:
        return self._replica.spec if self._replica else self._run_spec

    def _on_roster(self, allegiance: Allegiance, roster: Roster) -> None:
        present = {contact.id: contact for contact in roster.members}
        self._mesh.forget({old.id for old in self._roster if _has_gone(old, present.get(old.id))})
        self._roster, self._contributors = roster.members, frozenset(roster.contributors)
        if self._follower is not None:
            self._follower.pause(roster.paused)
        self._run_spec = roster.spec or self._run_spec
        spec = self._spec()
        allegiance.alone, allegiance.spec = len(present) == 1, spec.id if spec and roster.trainers else None
        own = present.get(self._network.me)
        if own is not None and allegiance.coordinator.id != own.id and self._env.trusted:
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
        return PeerError(coordinator, "has no room" if refusal.cause == "full" else "no longer coordinates")

    def _waiting_for(self, what: str | None) -> None:
        if self._replica is not None:
            self._replica.waiting_for(what)

    # Streams

    async def _serve(self, link: Link) -> None:
        first = await link.receive(Ask, Join, Part, Bridge, Pin, Fetch, WantRunFile, patience=2 * SILENCE)
        coordinator = self._coordinator
        match first:
            case WantRunFile():
                serve_run_file(link, self._env.gate.charter if self._env.gate else None)
            case _ if self._env.gate is not None and self._env.gate.charter is None:
                return  # we cannot know yet who may come in
            case _ if not self._env.trusted:
                raise PeerError(link.remote, "asked a contributor for a trusted peer's work", bad_input=True)
            case Ask():
                if not self._leaving:
                    await self._election.answer(link, first)
            case Join() if coordinator is not None:
                await coordinator.attend(link, first)
            case Join():
                link.send(Refusal(cause="not_leading"))
            case Part():
                await self._mesh.serve(link, first)
            case Bridge() if coordinator is not None and coordinator.contact_of(link.remote):
                if first.to != self._network.me and (donor := coordinator.contact_of(first.to)):
                    await self._bridges.carry(link, donor)
            case Pin() | Fetch() if self._donor is not None:
                await self._donor.serve(link, first)

    async def _reach(self, donor: Contact) -> Link:
        """A link to another member: direct if we can, and otherwise through the coordinator."""
        allegiance = self._election.allegiance
        if allegiance is None:
            raise PeerError(donor.id, "out of reach until there is a coordinator")
        if allegiance.coordinator.id in (donor.id, self._network.me):
            return await self._network.open(donor)
        if donor.addresses:
            try:
                return await self._network.open(donor)
            except PeerError as error:
                log.debug("Trying %s through the coordinator: %s", short(donor.id), error.cause)
        link = await self._network.open(allegiance.coordinator)
        link.send(Bridge(to=donor.id))
        return link


def _has_gone(old: Contact, new: Contact | None) -> bool:
    """At another address it is another process, and our links to the last one are dead."""
    return new is None or bool(old.addresses and new.addresses and old != new)
