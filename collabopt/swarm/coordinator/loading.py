"""Telling members where the run stands, and from whom those who are not there can get it."""

from collections.abc import Sequence
from math import inf
from random import Random
from statistics import median_low

from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import MAX_CARRIERS, Resync, Sync
from collabopt.protocol.records import Head, best_history
from collabopt.protocol.spec import RunSpec
from collabopt.swarm.coordinator.member_state import MemberState
from collabopt.swarm.coordinator.members import MemberTable
from collabopt.swarm.coordinator.seating import Seating
from collabopt.swarm.environment import now
from collabopt.swarm.sync.catch_up import STATE_BYTES_A_VALUE
from collabopt.swarm.sync.pull import carrier_seconds

DONORS = 4
LOADERS, MOST_LOADERS = 4, 12
"""So many volunteers load at once. A whole crowd would finish together, long after the log had ended."""
CARRIERS_GAIN = 1.5
"""Carriers are named once they are so many times as quick as the donor. The thinnest sets their pace."""


class Loading:
    """Where volunteers carry, a crowd loads in turns: the reachable first, who then carry for others."""

    def __init__(self, table: MemberTable, seating: Seating, random: Random, key: bytes) -> None:
        """Commits are signed with `key`."""
        self._table = table
        self._seating = seating
        self._random = random
        self._key = key

    def tell_head(self, head: Head | None, spec: RunSpec | None, period: float) -> None:
        table = self._table
        for member in table.members.values():
            if member.loading_since is not None and (member.suspended or _has_loaded(member, head)):
                member.loading_since = None
        if not (untold := [member for member in table.members.values() if self._is_untold(member, head)]):
            return
        holders = [member for member in table.holders(head) if member.trusted] if head else []
        named = table.carriers(head, now()) if head else []
        carriers = [member for member in named if member.head == head or member.receiving is not None]
        if len(named) < MAX_CARRIERS and not self._outdo_the_donor(carriers):
            carriers = []
        state = STATE_BYTES_A_VALUE * spec.values if spec else 0
        free = self._free_turns(state, carriers, period)
        for member in sorted(untold, key=lambda member: member.open_contact is None):
            if self._needs_turn(member, head):
                if free <= 0:
                    continue
                free, member.loading_since = free - 1, now()
            member.told_head, member.suspended = head, False
            own = member.head
            member.was_served |= own != head
            overruled = own if own and head and best_history([head, own]) != head else None
            # A trusted member's word decides, so it waits for no stranger.
            others = [] if member.trusted or own == head else [m for m in carriers if m is not member]
            for other in others:
                member.guest_until = member.guest_until or now() + carrier_seconds(state)
                other.carries_until = max(other.carries_until, member.guest_until)
            contacts = tuple(other.open_contact for other in others if other.open_contact)
            donors = self._pick_donors(holders, member, in_order=bool(contacts))
            keys = self._keys_of(donors) if contacts else ()
            member.link.send(
                Sync(head=head, donors=donors, overrules=overruled, carriers=contacts, keys=keys)
            )

    def _keys_of(self, donors: Sequence[Contact]) -> tuple[bytes, ...]:
        return tuple(dict.fromkeys([self._key, *(self._table.members[each.id].join.key for each in donors)]))

    def _outdo_the_donor(self, carriers: Sequence[MemberState]) -> bool:
        """A few on thin uplinks would be slower than it is, and late in their own rounds."""
        # The first probes share the line with the first downloads.
        links = (m.probed if self._table.last_commit else m.bandwidth for m in self._table.members.values())
        rates = [link.down for link in links if link.down]
        donor = median_low(rates) if len(rates) > 1 else 0.0  # or one stranger's answer would set it
        thinnest = min((member.probed.up or donor for member in carriers), default=0.0)
        return len(carriers) * thinnest >= CARRIERS_GAIN * donor

    def _is_untold(self, member: MemberState, head: Head | None) -> bool:
        if member.progress is None or (member.told_head == head and not member.suspended):
            return False
        if member.stands("idle") or member.receiving is not None or not self._table.is_fed(member, now()):
            return False
        return member.is_vouched_for or not self._seating.prober.goes_first(member)

    def _needs_turn(self, member: MemberState, head: Head | None) -> bool:
        if self._table.duty == "none" or member.trusted or member.loading_since is not None or head is None:
            return False
        return (
            member.progress is not None
            and member.progress.head != head
            and not self._table.is_near(member, head)
        )

    def _free_turns(self, state: int, carriers: Sequence[MemberState], period: float) -> int:
        """One that takes too long goes on loading, and keeps nobody waiting."""
        # Every loader has a flow from every carrier, and those take their share from the carriers' lanes.
        rates = (member.probed.up or self._seating.reducer_rate.estimate(0.0) for member in carriers)
        affordable = min(period * sum(rates) / max(3 * state, 1) or inf, MOST_LOADERS) if carriers else 0
        oldest = now() - carrier_seconds(state)
        began = (member.loading_since for member in self._table.members.values())
        return max(LOADERS, int(affordable)) - sum(at is not None and at > oldest for at in began)

    def resync_drifted(self) -> None:
        if (head := self._table.best_head()) is not None:
            drifted, sound = self._table.drifted(head)
            trusted = [member for member in sound if member.trusted]
            for member in drifted:
                member.link.send(Resync(donors=self._pick_donors(trusted, member)))

    def _pick_donors(
        self, holders: list[MemberState], asker: MemberState, *, in_order: bool = False
    ) -> tuple[Contact, ...]:
        """Carriers can share out a snapshot only if all newcomers ask for the same donor's."""
        others = [member for member in holders if member is not asker]
        shuffled = others if in_order else self._random.sample(others, len(others))
        # Until it has tried, a stranger is taken to fare as the others have.
        direct = [m for m in shuffled if asker.reaches.get(m.id, asker.trusted or not m.out_of_reach)]
        direct = direct or shuffled
        return tuple(member.contact for member in sorted(direct, key=lambda m: not m.dialable)[:DONORS])


def _has_loaded(member: MemberState, head: Head | None) -> bool:
    """But for the last commit, which it fetches while it listens to the next."""
    return member.head is not None and head is not None and member.head.epoch >= head.epoch - 1
