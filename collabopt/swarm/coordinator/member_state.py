"""What the coordinator knows of one member, and what follows from that alone. No I/O and no clock."""

import asyncio
from dataclasses import dataclass, field
from math import inf

from collabopt._util.backoff import backoff
from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import Join, Progress, Tally
from collabopt.protocol.records import Head
from collabopt.swarm.coordinator.penalties import DELAY_SHARE
from collabopt.swarm.rpc.link import Link
from collabopt.swarm.rpc.probe import Bandwidth

UNMEASURED = Bandwidth(0.0, 0.0)
QUIET_SECONDS, QUIET_BATCHES, LONGEST_QUIET_SECONDS = 10.0, 3, 600.0
"""A member that has ended no batch for the longer of the first two is not at work."""
FREE_ROUNDS = 2
"""A newcomer follows a round or two before it has samples for one."""
RETRY_ROUNDS = 32
"""One that has counted in none of so many is waited for again, as a newcomer is."""
DIRECT_ROUNDS = 4, 1024
"""The fewest and the most. They double each time."""
PROBE_SECONDS = 8.0
"""How long a member waits for its probe, which waits for the round to end."""
REACH_SECONDS = 15.0
"""By then a member should have said whether it can connect to a reducer."""


def account_of(link: Link) -> str:
    """Whom a peer's conduct is held against. A token cannot be shed as a peer id can, but may be shared."""
    return link.grant.id.hex() if link.grant and link.grant.seats == 1 else link.remote


@dataclass(eq=False)
class MemberState:
    """What the coordinator knows of one member."""

    link: Link
    join: Join
    progress: Progress | None
    """None for an assistant, which has no model."""
    joined_at: float
    dialable: bool | None = None
    commits_sent: int = 0
    told_head: Head | str | None = "nothing"
    was_served: bool = False
    """It has been probed, or sent to a donor."""
    guest_until: float | None = None
    """By then it should have what it was sent to the carriers for. Only a whole contribution renews that."""
    carries_until: float = -inf
    """The same, for the last guest that was sent to it."""
    told_tally: Tally | None = None
    loss: float | None = None
    worked_at: float = -inf
    tried_at: float = -inf
    """When a batch that added no samples last counted as work."""
    counted: float = 0.0
    """Its samples in the last rounds that held any, in a mean that fades."""
    rounds_counted: int = 0
    idle_rounds: int = 0
    """Those that it has followed since one last held all its samples."""

    excess: float | None = None
    """If the waits for it outweighed its samples in its last round, the seconds that it has yet to pay."""
    good_rounds: int = 0
    """Those that have held all its samples, since it joined or last failed as a reducer."""

    # In rounds in groups
    open_contact: Contact | None = None
    """Where an untrusted member has been found to accept connections, if the run asks that of it."""
    place: float | None = None
    direct_rounds: int = 0
    """For so many more, the trusted reducer serves it, and so sees whether it keeps up."""
    times_direct: int = 0
    silent_at: float = -inf
    """When we last missed its heartbeats."""

    # Its link
    probed: Bandwidth = UNMEASURED
    bandwidth: Bandwidth = UNMEASURED
    """What its seat goes by: more than was `probed`, if others were using the line."""
    probe_awaited_until: float = -inf
    in_probe: bool = False
    """The probe that it waits for has begun."""
    holds_paid_at: float = -inf
    """Until then no call waits for its probes, since one has done so lately."""
    doubted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set to have its link measured again."""
    reaches: dict[str, bool] = field(default_factory=dict)
    """Whether this untrusted member can connect to each trusted one."""
    out_of_reach: bool = False
    """Too many untrusted members cannot connect to this trusted one."""
    strikes: int = 0
    unreachable_by: dict[str, float] = field(default_factory=dict)

    # Why it has no seat
    left_out: str = ""
    """What its link lacks."""
    loading_since: float | None = None
    waits_turn: bool = False
    turn_began: float | None = None
    """When it took its seat in a cohort, or began to wait for one."""
    receiving: int | None = None
    """The committed attempt whose result has yet to reach it."""
    suspended: bool = False
    """It has been told to stop, and only a `Sync` starts it again."""
    stalled: bool = False
    """It has said nothing since an attempt went on without it."""
    suspected: bool = False
    """No byte has come from it lately, and it may be frozen."""
    needed: bool = False
    """`min_peers` seats it in spite of its delays, or of a probe that has yet to end."""

    @property
    def id(self) -> str:
        return self.link.remote

    @property
    def trusted(self) -> bool:
        return self.link.trusted

    @property
    def account(self) -> str:
        return account_of(self.link)

    @property
    def is_vouched_for(self) -> bool:
        """The run has an owner, who trusts it. Such a member is never capped, excluded or left out."""
        return self.trusted and self.link.grant is not None

    @property
    def trains(self) -> bool:
        return self.progress is not None and self.join.profile.trains

    @property
    def speed(self) -> float:
        """Samples a second, by its own word, or 0 before its first batch."""
        seconds = self.progress.batch_seconds if self.progress else 0.0
        return self.progress.batch_samples / max(seconds, 1e-6) if self.progress and seconds else 0.0

    @property
    def label(self) -> str:
        return self.link.label

    @property
    def contact(self) -> Contact:
        """An untrusted peer's addresses are passed on only with work that it is to do: see `open_contact`."""
        return Contact(id=self.id) if self.dialable is False or not self.trusted else self.join.contact

    @property
    def head(self) -> Head | None:
        """The history that it could give to others."""
        if self.progress is None or self.progress.standing in ("founding", "joining"):
            return None
        return self.progress.head

    @property
    def samples(self) -> int:
        return self.progress.samples if self.progress else 0

    @property
    def due(self) -> bool:
        return self.progress is not None and self.progress.due

    @property
    def fault(self) -> str:
        """What its debt is for, in words that follow "it"."""
        if (
            self.idle_rounds > FREE_ROUNDS
            and self.progress
            and self.progress.batch_seconds
            and not self.counted
        ):
            return f"keeps missing rounds, with batches of {self.progress.batch_seconds:.2g} s"
        return "keeps delaying rounds"

    @property
    def is_expected(self) -> bool:
        """To contribute soon."""
        return self.trains and self.idle_rounds % RETRY_ROUNDS <= FREE_ROUNDS + 1

    def downloads_awaited(self, parent: Head) -> int:
        """A listener that is late misses a round, and then fetches that result while it receives the next."""
        return 1 + (self.head != parent) if self.is_expected else 0

    def stands(self, *standings: str) -> bool:
        return self.progress is not None and self.progress.standing in standings

    @property
    def _quiet_seconds(self) -> float:
        batch_seconds = self.progress.batch_seconds if self.progress else 0.0
        return min(max(QUIET_SECONDS, QUIET_BATCHES * batch_seconds), LONGEST_QUIET_SECONDS)

    def is_at_work(self, at: float) -> bool:
        """Rather than paused, or only following the run."""
        return self.trains and at - max(self.worked_at, self.joined_at) < self._quiet_seconds

    def doubt(self, at: float) -> None:
        """It has been late, so its next seat waits for a new measurement."""
        self.doubted.set()
        self.probe_awaited_until, self.in_probe = at + PROBE_SECONDS if self.trains else -inf, False

    def end_doubt(self) -> None:
        self.doubted.clear()
        self.probe_awaited_until, self.in_probe = -inf, False

    def begin_probe(self) -> None:
        self.in_probe, self.was_served = self.probe_awaited_until > -inf, True

    def note_rates(self, shown: Bandwidth) -> None:
        """A round has shown at least these, so a probe that found less had to share the line."""
        self.probed, self.bandwidth = (
            Bandwidth(*(rate and max(rate, least) for rate, least in zip(known, shown, strict=True)))
            for known in (self.probed, self.bandwidth)
        )

    def believe_probe(self) -> None:
        """A round has waited for it alone, so a busy line was not why its probe found little."""
        self.bandwidth = self.probed

    def send_direct(self) -> None:
        """Its link is measured too, since a volunteer's word does not show whether that is the cause."""
        if not self.direct_rounds:
            self.doubted.set()
            self.times_direct += 1
            self.direct_rounds = int(backoff(self.times_direct, *DIRECT_ROUNDS))

    def renew_wait(self, at: float) -> None:
        """Its probe must queue again, and it waits no longer for that than the first time."""
        if self.in_probe and not self.needed:
            self.doubt(at)

    def awaits_probe(self, at: float) -> bool:
        """One that has begun is awaited to its end: the longer it takes, the slower the link."""
        return at < self.probe_awaited_until or (self.in_probe and not self.needed)

    def note_counted(self, samples: int) -> None:
        """Its first round began without it, so that one stands only until the second."""
        self.rounds_counted += 1
        self.counted = 0.7 * self.counted + 0.3 * samples if self.rounds_counted > 2 else samples

    def fails_to_reach(self, other: "MemberState", at: float) -> bool:
        return not self.reaches.get(other.id, at < max(self.joined_at, other.joined_at) + REACH_SECONDS)

    def note_progress(self, new: Progress, at: float) -> None:
        old = self.progress
        assert old is not None
        if (new.head, new.standing) != (old.head, old.standing):
            self.told_head = "nothing"
        if (new.samples, new.batch_seconds, new.standing) != (old.samples, old.batch_seconds, old.standing):
            # A batch that came too late adds no samples, but it still moves the measured batch time. Rounds
            # then wait for the next, so an untrusted member's word for it is taken only now and then.
            if new.samples or self.trusted:
                self.worked_at, self.tried_at = at, -inf
            elif at > self.tried_at + self._quiet_seconds / DELAY_SHARE:
                self.worked_at = self.tried_at = at
        self.progress = new

    def revise(self, **fields: object) -> None:
        """Note what the member is bound to report next, so that nothing waits for the report."""
        if self.progress is not None:
            self.progress = self.progress.model_copy(update=fields)
