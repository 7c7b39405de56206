"""The member that admits others, knows where each stands, and runs the rounds.

It holds nothing that the others lack. The run's head is simply the best history among the trusted members,
so hand-over, healing, founding and a loaded checkpoint are all one case: whoever is not there catches up.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import count
from math import inf

from collabopt._util.backoff import backoff
from collabopt._util.tasks import Signal, Tasks
from collabopt.net.addresses import addresses_of, contact_at
from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import (
    Bye,
    Compare,
    Complaint,
    Done,
    Failed,
    Join,
    Noted,
    Progress,
    Reach,
    Ready,
    Refusal,
    Reroute,
    Roster,
)
from collabopt.protocol.news import Happening
from collabopt.protocol.records import MAX_MEMBERS, SMALL_RUN, Head, Record
from collabopt.protocol.rows import in_pages
from collabopt.protocol.spec import RunSpec
from collabopt.swarm.allreduce.signatures import Signer
from collabopt.swarm.coordinator.admission import JoinPolicy, sanitize_report
from collabopt.swarm.coordinator.journal import Journal
from collabopt.swarm.coordinator.loading import Loading
from collabopt.swarm.coordinator.member_state import PROBE_SECONDS, MemberState
from collabopt.swarm.coordinator.members import MemberTable
from collabopt.swarm.coordinator.rounds import Rounds
from collabopt.swarm.coordinator.seating import Seating
from collabopt.swarm.coordinator.status import StatusServer
from collabopt.swarm.coordinator.volunteers import Volunteers
from collabopt.swarm.environment import now
from collabopt.swarm.leases import LeaseServer
from collabopt.swarm.rpc.connections import Connections
from collabopt.swarm.rpc.link import Link, PeerError, drain
from collabopt.swarm.sharing import answer_compare
from collabopt.swarm.timeouts import SILENCE, TICK

log = logging.getLogger(__name__)

MAX_REPORT_BYTES = 512 << 10
COMPARISONS = 4
"""Of records, at one time."""
OUTBOUND_WAIT = 3 * TICK
"""How long a new coordinator waits for a survivor that it cannot ask whether it is alive."""
REDIAL_SECONDS, LONGEST_REDIAL_SECONDS = 2.0, 300.0
DIALLED_ADDRESSES = 4
SMALL_SWARM = 16
DECISION_SECONDS, ROSTER_SECONDS = 0.0002, 0.002
"""A decision looks at everyone and a roster goes to everyone, so each further member spaces them out."""
ROSTER_BYTES_PER_SECOND = 16 << 10
"""For telling untrusted members of one another, on which nothing depends."""


class Coordinator:
    """Serves the members' control streams, and takes its decisions after any news from them."""

    def __init__(
        self,
        connections: Connections,
        spec: RunSpec | None,
        survivors: Sequence[Contact],
        journal: Journal,
        on_lost: Callable[[Contact], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._connections = connections
        self._own_spec = spec
        self._on_lost = on_lost
        self._tasks = Tasks(on_error)
        self._table = MemberTable(journal)
        self._record = journal.record
        self._comparing = asyncio.Semaphore(COMPARISONS)
        term = connections.env.random.getrandbits(48)
        self._seating = Seating(self._table, connections)
        signer = Signer(connections.env.secret)
        self._loading = Loading(self._table, self._seating, connections.env.random, signer.public)
        self._volunteers = Volunteers(self._table, signer)
        self._rounds = Rounds(
            self._table, self._seating, self._volunteers, signer, connections.me, first_attempt=term
        )
        self.leases = LeaseServer(self._table, self._rounds.may_count)
        self.status = StatusServer(
            self._table, self._rounds, term, lambda: self.spec, lambda: [c.id for c in self._awaited]
        )
        # A survivor may have seen a commit that we did not, so no round starts before each has reported.
        self._awaited = {c: now() + (SILENCE if c.addresses else OUTBOUND_WAIT) for c in survivors}
        self._roster_due: float | None = None
        self._paused = self._quick = False
        self._untrusted_roster_due = inf
        self._untrusted_roster_after = -inf
        self._told_untrusted: object = None
        self._news = asyncio.Event()
        self._changed = Signal()
        self._join_policy = JoinPolicy(
            connections.me, self._table, self._changed, lambda: self.spec, self._remove
        )
        self.resigned = False
        self._tasks.spawn(self._keep_time())
        if connections.env.gate is not None:
            self._tasks.spawn(self.status.keep_ranking())
        self._tasks.spawn(self._keep_deciding())
        self._tasks.spawn(self._rounds.timer.monitor.keep_checking(self._seating.prober.check))

    @property
    def spec(self) -> RunSpec | None:
        """Our own model's. An assistant goes by its most senior trusted trainer's."""
        specs = (member.join.spec for member in self._table.members.values() if member.trusted)
        return self._own_spec or next((spec for spec in specs if spec is not None), None)

    @property
    def members(self) -> Sequence[str]:
        return list(self._table.members)

    def contact_of(self, peer_id: str) -> Contact | None:
        member = self._table.members.get(peer_id)
        return member.contact if member else None

    def dialable_member(self) -> Contact | None:
        others = (member for member in self._table.members.values() if member.id != self._connections.me)
        return next((member.contact for member in others if member.dialable), None)

    async def attend(self, link: Link, join: Join) -> None:
        """Serve one member's control stream until it ends."""
        if refusal := await self._join_policy.vet(link, join):
            link.send(refusal)
            return
        progress = None if join.progress is None else sanitize_report(join.progress, link)
        self._admit(member := MemberState(link, join, progress, now()))
        checks = [self._tasks.spawn(self._try_dialling(member))]
        if member.id != self._connections.me and member.trains:
            member.probe_awaited_until = now() + PROBE_SECONDS
            checks.append(self._tasks.spawn(self._seating.prober.keep_measured(member, self._news)))
        cause = "its stream has ended"
        try:
            while True:
                message = await link.receive(
                    Progress, Ready, Done, Failed, Reach, Complaint, Reroute, Bye, limit=MAX_REPORT_BYTES
                )
                if isinstance(message, Bye):
                    self._remove(member, "", "left")
                if self._table.members.get(member.id) is not member:
                    return
                self._handle(member, message)
                if not link.trusted:  # or it could make us queue answers that it never reads
                    await drain(link, may_end=True)
        except PeerError as error:
            cause = error.cause
        finally:
            for check in checks:
                check.cancel()
            self._remove(member, cause)

    def _admit(self, member: MemberState) -> None:
        if previous := self._table.members.get(member.id):
            self._remove(previous, "it has connected anew")
        self._table.add(member)
        if all(peer.id != member.id for peer in self._awaited) and member.id != self._connections.me:
            self._table.note("joined", member, "", now())
        self._awaited = {peer: until for peer, until in self._awaited.items() if peer.id != member.id}
        if member.id == self._connections.me:
            # First in the roster, so that members who lose touch ask us before anyone else.
            self._table.members = {member.id: member} | self._table.members
        else:
            name = member.join.profile.name
            log.info("%s has joined%s", member.label, f", as {name!r}" if name else "")
        if member.trusted and member.join.spec is not None:
            self._table.duty = member.join.duty
        if member.trusted and (spec := self.spec) is not None:
            # Untrusted peers that came before any trusted trainer could not be checked. They will ask again.
            for early in [m for m in self._table.members.values() if m.join.spec and not m.trusted]:
                if early.join.spec and early.join.spec.id != spec.id:
                    self._remove(early, "its model or settings differ from the run's")
        self._send_roster([member])
        if member.trusted and member.id != self._connections.me:  # it may succeed us before it has compared
            for rows in in_pages(self._record.names_of(self._table.members)):
                member.link.send(Noted(rows=rows))
        self._table.announce_debt(member, now())
        self._members_changed()

    async def _try_dialling(self, member: MemberState) -> None:
        """Until it works: one failure may be the network's, and not that of a closed port."""
        contact = member.contact
        if member.id == self._connections.me or not contact.addresses:
            member.dialable = bool(contact.addresses)
            if not member.trusted:
                await self._find_open_address(member)
            return
        for failures in count(1):
            shown = member.contact
            member.dialable = await self._connections.env.transport.dialable(contact)
            if member.contact != shown:
                self._members_changed()
            if member.dialable:
                return
            await asyncio.sleep(backoff(failures, REDIAL_SECONDS, LONGEST_REDIAL_SECONDS))

    async def _find_open_address(self, member: MemberState) -> None:
        """Other volunteers are given only an address that has answered here, and that is no relay's."""
        addresses = [each for each in addresses_of(member.join.contact) if each.is_plain_tcp]
        await self._changed.until(lambda: self._table.duty != "none")
        for failures in count(1) if addresses else ():
            for address in addresses[:DIALLED_ADDRESSES]:
                contact = contact_at(member.id, [address])
                if await self._connections.env.transport.dialable(contact):
                    member.open_contact = contact
                    return
            await asyncio.sleep(backoff(failures, LONGEST_REDIAL_SECONDS / 8, 12 * LONGEST_REDIAL_SECONDS))

    def _remove(self, member: MemberState, cause: str, kind: Happening = "lost") -> None:
        member.link.close()
        if self._table.members.get(member.id) is member:
            if not self.resigned:
                log.info("%s", f"Lost {member.label}: {cause}" if cause else f"{member.label} has left")
                self._table.note(kind, member, cause, now())
            self._table.remove(member, now())
            self._rounds.on_left(member)
            self._on_lost(member.contact)
            for other in self._table.members.values():
                if member.head is not None and other.head != other.told_head:
                    other.told_head = "nothing"  # it is catching up, perhaps from this donor
            self._members_changed()

    def _members_changed(self) -> None:
        if self._roster_due is None:
            self._roster_due = now() + ROSTER_SECONDS * self._crowd()
        self._seating.review_soon()
        self._changed.notify()
        self._news.set()

    def _crowd(self) -> int:
        return max(len(self._table.members) + len(self._awaited) - SMALL_SWARM, 0)

    def _send_roster(self, recipients: Iterable[MemberState]) -> int:
        """Returns the size of each."""
        members = self._table.members.values()
        # Should we die too before the survivors are all here, our successor must know to wait for them.
        contacts = (*(member.contact for member in members), *self._awaited)[:MAX_MEMBERS]
        make = partial(
            Roster,
            members=contacts,
            trainers=sum(member.progress is not None for member in members),
            untrusted=tuple(member.id for member in members if not member.trusted),
            paused=self._paused,
            quick=self._quick,
            duty=self._table.duty,
        )
        brief = partial(make, members=self._trusted_contacts(), untrusted=(), whole=False)
        roster, theirs = cache(make), cache(brief if self._is_large() else make)
        for member in recipients:
            if member.progress is None:
                member.link.send((make if member.trusted or not self._is_large() else brief)(spec=self.spec))
            else:
                member.link.send(roster() if member.trusted else theirs())
        return len(theirs().packed)

    def _is_large(self) -> bool:
        """Then untrusted members are told only of the trusted ones."""
        return self._table.duty != "none" and len(self._table.members) > SMALL_RUN

    def _trusted_contacts(self) -> tuple[Contact, ...]:
        return tuple(member.contact for member in self._table.members.values() if member.trusted)

    def _send_due_rosters(self) -> None:
        members = self._table.members.values()
        if self._roster_due is not None and now() >= self._roster_due:
            self._roster_due = None
            self._send_roster(member for member in members if member.trusted)
            # Whoever may coordinate or reduce, they must hear of at once.
            gist = self._trusted_contacts(), self._paused, self._quick, self._table.duty, self._is_large()
            if gist != self._told_untrusted:
                self._untrusted_roster_due = now()
            elif not self._is_large():
                self._untrusted_roster_due = self._untrusted_roster_after
            self._told_untrusted = gist
        if now() >= self._untrusted_roster_due:
            untrusted, self._untrusted_roster_due = [member for member in members if not member.trusted], inf
            size = self._send_roster(untrusted)
            self._untrusted_roster_after = now() + len(untrusted) * size / ROSTER_BYTES_PER_SECOND

    def _handle(self, member: MemberState, message: Record) -> None:
        member.stalled = False
        match message := sanitize_report(message, member.link):
            case Progress() if member.progress is not None and message.commits_seen == member.commits_sent:
                member.note_progress(message, now())
            case Ready():
                self._rounds.on_ready(member, message)
            case Done():
                self._rounds.on_done(member, message)
            case Failed():
                self._rounds.on_failed(member, message)
            case Complaint():
                self._rounds.on_complaint(member, message)
            case Reroute() if member.id == self._connections.me:
                self._rounds.on_reroute(message)
            case Reach() if (other := self._table.members.get(message.peer)) and other.trusted:
                member.reaches = {k: v for k, v in member.reaches.items() if k in self._table.members}
                member.reaches[other.id] = message.reached
        self._news.set()

    async def compare_records(self, link: Link, first: Compare) -> None:
        async with self._comparing:
            if await answer_compare(link, first, self._record, self._table.best_head()):
                self._tell_trusted(Noted(rows=(), filled=True))

    def _share_notes(self) -> None:
        for rows in in_pages(self._record.unsent()):
            self._tell_trusted(Noted(rows=rows))

    def _tell_trusted(self, noted: Noted) -> None:
        for member in self._table.members.values():
            if member.trusted and member.id != self._connections.me:
                member.link.send(noted)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK / 2)
            self._share_notes()
            for peer in [peer for peer, until in self._awaited.items() if until <= now()]:
                del self._awaited[peer]
                self._table.journal.note("lost", peer.id, "", "it did not follow the new coordinator", now())
                self._members_changed()
            if not self._connections.overslept():
                for member in self._rounds.overdue():
                    log.warning("Dropping %s: it is alive, but holds up the round", member.label)
                    self._remove(member, "it was alive, but held up the round")
            self._news.set()

    async def _keep_deciding(self) -> None:
        """Once for all the messages that arrive together."""
        while await self._news.wait():
            self._news.clear()
            self._decide()
            await asyncio.sleep(DECISION_SECONDS * self._crowd())

    def _decide(self) -> None:
        # After a sleep the reports that we hold are old, and the members may have a new coordinator.
        if self.resigned or self._connections.overslept():
            return
        while self._volunteers.banned:
            if liar := self._table.members.get(self._volunteers.banned.pop().id):
                liar.link.send(Refusal(cause="banned"))
                self._remove(liar, "it is banned")
        self._send_due_rosters()
        if self._awaited or self._connections.me not in self._table.members:
            return
        head = self._table.best_head() or self._found()
        paused = self._connections.env.gate is not None and not (head and self._table.can_go_on(head, now()))
        if (news := (paused, self._seating.links_are_quick())) != (self._paused, self._quick):
            self._paused, self._quick = news
            self._members_changed()
        spec = self.spec
        if head is None or spec is None:
            self._rounds.abort("nobody holds the run")
        else:
            self._record.note_head(head)
            self._seating.review(head, spec, self._rounds.seated)
        self._loading.tell_head(head, spec, self._rounds.period)
        if head is not None and spec is not None and self._rounds.advance(head, spec):
            self._loading.resync_drifted()
            self._news.set()

    def _found(self) -> Head | None:
        founder = next((m for m in self._table.members.values() if m.trusted and m.stands("founding")), None)
        if founder is not None:
            founder.revise(standing="holding")
        return founder.head if founder else None

    @property
    def epoch(self) -> int:
        return head.epoch if (head := self._table.best_head()) else 0

    @property
    def untrusted(self) -> int:
        return sum(not member.trusted for member in self._table.members.values())

    async def delivered(self, at_most: float) -> None:
        """Wait until the untrusted members have the last result, which they can get from nobody else."""
        deadline = now() + at_most
        while self._rounds.timer.awaited() and now() < deadline:
            await asyncio.sleep(0.01)

    def resign(self, successor: Contact | None = None) -> None:
        """Stop deciding, and send the members on."""
        if not self.resigned:
            self.resigned = self._join_policy.closed = True
            self.status.close()
            self._tasks.cancel()
            self._share_notes()
            for member in self._table.members.values():
                member.link.send(Bye(successor=successor))

    async def seen_off(self, at_most: float) -> None:
        """Wait until the members hang up, which shows that our last commit has reached them."""
        await self._changed.until(lambda: self._table.members.keys() <= {self._connections.me}, at_most)
