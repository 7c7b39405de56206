"""The member that admits others, knows where each stands, and runs the rounds.

It holds nothing that the others lack. The run's head is simply the best history among the members, so
hand-over, healing, founding and a loaded checkpoint are all one case: whoever is not there catches up.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence

from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import Bye, Done, Failed, Join, Level, Progress, Ready, Refusal, Roster, Sync
from collabopt.protocol.records import MAX_MEMBERS, Head, Record
from collabopt.protocol.spec import RunSpec
from collabopt.swarm.allreduce import codec_for
from collabopt.swarm.environment import now
from collabopt.swarm.link import Link, PeerError, short
from collabopt.swarm.network import SILENCE, TICK, Network
from collabopt.swarm.roll import Attendee, Roll
from collabopt.swarm.rounds import Rounds
from collabopt.swarm.tasks import Signal, Tasks

log = logging.getLogger(__name__)

MAX_REPORT_BYTES = 512 << 10
DONORS = 4
OUTBOUND_WAIT = 3 * TICK
"""How long a new coordinator waits for a survivor that it cannot ask whether it is alive."""


class Coordinator:
    def __init__(
        self,
        network: Network,
        spec: RunSpec | None,
        survivors: Sequence[Contact],
        on_lost: Callable[[Contact], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._network, self._own_spec, self._on_lost = network, spec, on_lost
        self._tasks = Tasks(on_error)
        self._roll = Roll()
        self._rounds = Rounds(self._roll, network.me, first_attempt=network.env.random.getrandbits(48))
        # A survivor may have seen a commit that we did not, so no round starts before each has reported.
        self._awaited = {c.id: now() + (SILENCE if c.addresses else OUTBOUND_WAIT) for c in survivors}
        self._roster_due: float | None = None
        self._decision_pending = False
        self._changed = Signal()
        self.resigned = False
        self._tasks.spawn(self._keep_time())

    @property
    def spec(self) -> RunSpec | None:
        """Our own model's. An assistant goes by its most senior trainer's."""
        specs = (member.join.spec for member in self._roll.attendees.values())
        return self._own_spec or next((spec for spec in specs if spec is not None), None)

    @property
    def members(self) -> Sequence[str]:
        return list(self._roll.attendees)

    def contact_of(self, peer_id: str) -> Contact | None:
        member = self._roll.attendees.get(peer_id)
        return member.contact if member else None

    async def attend(self, link: Link, join: Join) -> None:
        """Serve one member's control stream until it ends."""
        if refusal := await self._vet(link, join):
            link.send(refusal)
            return
        member = Attendee(link, join, join.progress)
        self._admit(member)
        try:
            while True:
                message = await link.receive(Progress, Ready, Done, Failed, limit=MAX_REPORT_BYTES)
                if self._roll.attendees.get(member.id) is not member:
                    return
                self._handle(member, message)
        except PeerError as error:
            if self._roll.attendees.get(member.id) is member and not self.resigned:
                log.info("Lost %s", error)
        finally:
            self._remove(member)

    async def _vet(self, link: Link, join: Join) -> Refusal | None:
        if join.contact.id != link.remote or (join.spec is None) != (join.progress is None):
            raise PeerError(link.remote, "sent a request to join that contradicts itself", bad_input=True)
        twin = self._roll.attendees.get(link.remote)
        if twin and twin.join.incarnation != join.incarnation and await self._is_alive(twin):
            return Refusal(cause="identity")
        if self.resigned:
            return Refusal(cause="not_leading")
        if len(self._roll.attendees) >= MAX_MEMBERS:
            return Refusal(cause="full")
        if join.spec is not None:
            if self.spec is not None and join.spec.id != self.spec.id:
                return Refusal(cause="mismatch", spec=self.spec)
            try:
                for name in {section.codec for section in join.spec.sections}:
                    codec_for(name)
            except ValueError:
                raise PeerError(link.remote, "uses a codec that we lack", bad_input=True) from None
        return None

    async def _is_alive(self, member: Attendee) -> bool:
        """Tells a second process with a member's key from its restart, whose old stream says nothing more."""
        for _ in range(2):  # the first bytes may have been on their way when it died
            heard = member.link.bytes_received
            while member.link.bytes_received == heard:
                if self._roll.attendees.get(member.id) is not member or member.id == self._network.me:
                    return member.id == self._network.me
                await self._changed.wait(TICK)
        return True

    def _admit(self, member: Attendee) -> None:
        if previous := self._roll.attendees.get(member.id):
            self._remove(previous)
        self._roll.attendees[member.id] = member
        self._awaited.pop(member.id, None)
        if member.id == self._network.me:
            # First in the roster, so that members who lose touch ask us before anyone else.
            self._roll.attendees = {member.id: member} | self._roll.attendees
            member.dialable = bool(member.join.contact.addresses)
        else:
            log.info("%s has joined", short(member.id))
            self._tasks.spawn(self._try_dialling(member))
        self._send_roster([member])
        self._members_changed()

    async def _try_dialling(self, member: Attendee) -> None:
        contact = member.join.contact
        member.dialable = bool(contact.addresses) and await self._network.env.transport.dialable(contact)
        if contact.addresses and not member.dialable:
            self._members_changed()

    def _remove(self, member: Attendee) -> None:
        member.link.close()
        if self._roll.attendees.get(member.id) is member:
            del self._roll.attendees[member.id]
            self._rounds.on_left(member)
            self._on_lost(member.contact)
            self._members_changed()

    def _members_changed(self) -> None:
        if self._roster_due is None:
            # Each roster goes to everyone, so a large swarm gathers its changes first.
            self._roster_due = now() + 0.002 * max(len(self._roll.attendees) - 16, 0)
        self._changed.notify()
        self._decide_soon()

    def _send_roster(self, recipients: Iterable[Attendee]) -> None:
        members = self._roll.attendees.values()
        contacts, trainers = tuple(m.contact for m in members), sum(m.progress is not None for m in members)
        roster = Roster(members=contacts, trainers=trainers)
        for member in recipients:
            assists = member.progress is None
            member.link.send(
                Roster(members=contacts, trainers=trainers, spec=self.spec) if assists else roster
            )

    def _handle(self, member: Attendee, message: Record) -> None:
        match message:
            case Progress() if member.progress is not None and message.commits_seen == member.commits_sent:
                if message.head != member.progress.head or message.standing != member.progress.standing:
                    member.told_head = "nothing"
                member.progress = message
            case Ready():
                self._rounds.on_ready(member, message)
            case Done():
                self._rounds.on_done(member, message)
            case Failed():
                self._rounds.on_failed(member, message)
        self._decide_soon()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK / 4)
            self._awaited = {peer: until for peer, until in self._awaited.items() if until > now()}
            if not self._network.overslept():
                for member in self._rounds.overdue():
                    log.warning("Dropping %s: it is alive, but holds up the round", short(member.id))
                    self._remove(member)
            self._decide_soon()

    def _decide_soon(self) -> None:
        """Decide once for all the messages that arrive together."""
        if not self._decision_pending:
            self._decision_pending = True
            self._tasks.spawn(self._decide())

    async def _decide(self) -> None:
        self._decision_pending = False
        # After a sleep the reports that we hold are old, and the members may have a new coordinator.
        if self.resigned or self._network.overslept():
            return
        if self._roster_due is not None and now() >= self._roster_due:
            self._roster_due = None
            self._send_roster(self._roll.attendees.values())
        if self._awaited or self._network.me not in self._roll.attendees:
            return
        head = self._roll.best_head() or self._found()
        self._tell_head(head)
        spec = self.spec
        if head is None or spec is None:
            self._rounds.abort("nobody holds the run")
        elif self._rounds.advance(head, spec):
            self._level_drifted()
            self._decide_soon()

    def _found(self) -> Head | None:
        founder = next((m for m in self._roll.attendees.values() if m.stands("founding")), None)
        if founder is not None:
            founder.revise(standing="holding")
        return founder.head if founder else None

    def _tell_head(self, head: Head | None) -> None:
        for member in self._roll.attendees.values():
            if member.progress is not None and member.told_head != head and not member.stands("idle"):
                member.told_head = head
                holders = [other for other in self._roll.holders(head) if other is not member] if head else []
                member.link.send(Sync(head=head, donors=self._pick_donors(holders)))

    def _level_drifted(self) -> None:
        if (head := self._roll.best_head()) is not None:
            drifted, sound = self._roll.drifted(head)
            for member in drifted:
                member.link.send(Level(donors=self._pick_donors(sound)))

    def _pick_donors(self, holders: list[Attendee]) -> tuple[Contact, ...]:
        shuffled = self._network.env.random.sample(holders, len(holders))
        return tuple(member.contact for member in sorted(shuffled, key=lambda m: not m.dialable)[:DONORS])

    def resign(self, successor: Contact | None = None) -> None:
        """Stop deciding, and send the members on."""
        if not self.resigned:
            self.resigned = True
            self._tasks.cancel()
            for member in self._roll.attendees.values():
                member.link.send(Bye(successor=successor))

    async def seen_off(self, at_most: float) -> None:
        """Wait until the members hang up, which shows that our last commit has reached them."""
        await self._changed.until(lambda: self._roll.attendees.keys() <= {self._network.me}, at_most)
