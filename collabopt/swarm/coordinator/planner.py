"""The coordinator's arithmetic: who reduces how much, and how long to wait. All pure."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from statistics import median, median_high, median_low
from typing import Any, NamedTuple

from collabopt.protocol.contact import Contact
from collabopt.protocol.records import MAX_REDUCERS, MAX_SECONDS, Head, Plan, Seat
from collabopt.swarm.coordinator.goodput import Conditions, fit
from collabopt.swarm.coordinator.groups import ALIKE, Arrangement
from collabopt.swarm.rpc.probe import Bandwidth
from collabopt.swarm.timeouts import PATIENCE

SHARE_PARTS = 1 << 16
STALE_ROUNDS = 32
UPLOAD_FIRST_BYTES = 256 << 20
"""The most that a reducer holds so that a mean can lose a contributor."""
SLACK_OF_PLAN = 0.05
"""Of the reducers' time. The slack goes by earlier rounds, which may have been far shorter, or none."""
ACK_SHARE = 0.05
"""Of a download's bytes, what TCP's acknowledgements take of the uplink: 66 for each packet of 1,448."""
STAGGER_SHARE = 0.85
"""Of the time that a reducer's uplink needs for the results. With all of it, the link could run dry."""


class Party(NamedTuple):
    """A member of the round being planned."""

    contact: Contact
    trusted: bool
    bandwidth: Bandwidth
    """As rounds have shown it, for the shares."""
    link: Bandwidth
    """As probes have, for its codec and its time."""
    samples: int
    listens: bool
    may_reduce: bool
    downloads: int = 0
    """The results that the plan allows time for if it only listens, so that it can contribute next."""
    sample_weight: float = 1.0
    key: bytes = b""
    guests: int = 0
    """The flows that share its uplink. They get it more time, and leave its codec alone."""
    is_silent: bool = False

    @property
    def contributes(self) -> bool:
        return self.samples > 0


def plan(
    parent: Head,
    parties: Sequence[Party],
    given: Conditions,
    *,
    min_peers: int,
    upload_first: bool,
    slack: float,
    download_seconds: float | None = None,
    arrangement: Arrangement | None = None,
    **fields: Any,
) -> tuple[Plan, float, float]:
    """Also gives the seconds that the slowest link needs, and those that guests add to the plan.

    `given` has the rate of a single reducer.
    With an `arrangement`, the first party that may reduce is the one trusted reducer.
    `download_seconds` is what the results took in the last round, if its uploads came first.
    """
    contributors = [party for party in parties if party.contributes]
    upload_first &= len(contributors) * max(given.sizes.values()).contribution <= UPLOAD_FIRST_BYTES
    if arrangement is not None:
        given = given._replace(reducer_rate=given.reducer_rate * arrangement.gain)
        fields |= {"groups": arrangement.groups, "lanes": arrangement.lanes, "carried": arrangement.carried}
    group_of, reduces = (arrangement.group_of, arrangement.reduces) if arrangement else ({}, {})
    if upload_first or arrangement:
        first = next(party for party in parties if party.may_reduce)
        parties = [party._replace(may_reduce=party is first) for party in parties]
    parts = shares(parties)
    given = given._replace(reducer_rate=given.reducer_rate * sum(map(bool, parts)))
    # A reducer's own part never touches its link.
    remote = [p for p, part in zip(parties, parts, strict=True) if p.listens and part < SHARE_PARTS]
    fitted = fit([p.link if p.contributes else Bandwidth(0.0, p.link.down) for p in remote], given)
    codecs = {party.contact.id: codec for party, codec in zip(remote, fitted.codecs, strict=True)}
    seats = tuple(
        Seat(
            contact=party.contact if share or party.contact.id in reduces else Contact(id=party.contact.id),
            samples=party.samples,
            sample_weight=party.sample_weight,
            share=share,
            listens=party.listens,
            trusted=party.trusted,
            codec=codecs.get(party.contact.id, "none"),
            group=group_of.get(party.contact.id, 0),
            reduces=reduces.get(party.contact.id),
            key=party.key if arrangement else b"",
        )
        for party, share in zip(parties, parts, strict=True)
        if share or party.listens
    )
    ways = []
    for party, codec, (up, down) in zip(remote, fitted.codecs, fitted.ways, strict=True):
        if codec != fitted.result_codec:  # so its uplink is thin beside what it receives
            up += ACK_SHARE * given.sizes[fitted.result_codec].result / party.link.up
        ways.append((up, up * (1 + party.guests), down if party.contributes else down * party.downloads))
    # No result leaves before the slowest upload has come, so the slowest of each direction add up.
    upload, shared_upload, download = map(max, zip((0.0, 0.0, 0.0), *ways, strict=True))
    slowest = given.both_ways(upload, download)
    unshared, seconds = (
        min(max(link, fitted.reducer_seconds) * (1 + upload_first), MAX_SECONDS)
        for link in (slowest, given.both_ways(shared_upload, download))
    )
    spare = (download_seconds or fitted.reducer_seconds) - max((down for _, down in fitted.ways), default=0.0)
    planned = Plan(
        parent=parent,
        seats=seats,
        codec=fitted.result_codec,
        seconds=seconds,
        slack=max(slack, SLACK_OF_PLAN * min(fitted.reducer_seconds, MAX_SECONDS)),
        quorum=max(min_peers, (len(contributors) + 1) // 2),
        upload_first=upload_first,
        stagger=min(max(STAGGER_SHARE * spare, 0.0), seconds + PATIENCE, MAX_SECONDS) * upload_first,
        **fields,
    )
    return planned, slowest, seconds - unshared


def reducer_rate(plan: Plan, given: Conditions, served: Mapping[str, float], elapsed: float) -> float:
    """What each reducer has moved in its busier direction. `served` has the seconds of each listener."""
    remote = [seat.contact.id for seat in plan.seats if seat.listens and seat.share < SHARE_PARTS]
    times = sorted(max(served[peer], 1e-3) for peer in remote if peer in served)
    fewest = len(remote) // 2 + 1  # or one that claims to have it at once would set the rate
    rates = (count / seconds for count, seconds in enumerate(times, 1) if count >= fewest)
    listeners_a_second = max(rates, default=min(fewest, len(remote)) / max(elapsed, 1e-3))
    return listeners_a_second * max(given.sizes[plan.codec]) / sum(seat.share > 0 for seat in plan.seats)


def shares(parties: Sequence[Party]) -> list[int]:
    """Shares that end the round soonest.

    With the vector's size as 1, a party with share f sends its contribution less f, and f to every other
    listener; it receives the result less f, and f from every other contributor. So a duration sets the
    most that each party can take, and we look for the shortest at which those add up to 1.
    """
    listeners, contributors = sum(p.listens for p in parties), sum(p.contributes for p in parties)
    eligible = sorted(
        (index for index, party in enumerate(parties) if party.may_reduce),
        key=lambda index: -min(parties[index].bandwidth),
    )[:MAX_REDUCERS]

    def most(party: Party, seconds: float) -> float:
        own = party.contributes + party.listens
        limits = [
            (seconds * rate - base) / slope
            for rate, base, slope in (
                (party.bandwidth.up, party.contributes, listeners - own),
                (party.bandwidth.down, party.listens, contributors - own),
            )
            if slope > 0
        ]
        return max(min([1.0, *limits]), 0.0)

    low = max(max(p.contributes / p.bandwidth.up, p.listens / p.bandwidth.down) for p in parties)
    high = (len(parties) + 1) / min(min(party.bandwidth) for party in parties)
    for _ in range(24):
        middle = (low * high) ** 0.5
        if sum(most(parties[index], middle) for index in eligible) >= 1:
            high = middle
        else:
            low = middle
    fractions = {index: most(parties[index], high) for index in eligible}
    total = sum(fractions.values())
    return [round(SHARE_PARTS * fractions.get(index, 0.0) / total) for index in range(len(parties))]


class Speeds:
    """Each member's bandwidth, from the opening bursts of the last three rounds that measured it."""

    def __init__(self) -> None:
        self._up: dict[str, deque[tuple[int, float]]] = {}
        self._down: dict[str, deque[tuple[int, float]]] = {}
        self._round = 0

    def record(self, rates: Mapping[str, Mapping[str, float]]) -> None:
        """Take one round's bytes a second, by reducer and then by contributor."""
        self._round += 1
        up: defaultdict[str, float] = defaultdict(float)
        down: defaultdict[str, float] = defaultdict(float)
        for reducer, flows in rates.items():
            for contributor, rate in flows.items():
                up[contributor] += rate
                down[reducer] += rate
        for peer, rate in up.items():
            # A link that has changed one way has probably changed the other way too.
            if peer in self._up and peer not in down and rate > 2 * self._rate(self._up, peer):
                self._down.pop(peer, None)
        for table, measured in ((self._up, up), (self._down, down)):
            for peer, rate in measured.items():
                table.setdefault(peer, deque(maxlen=3)).append((self._round, rate))
            # Only a reducer's downlink is measured, so one that lost its share gets another try.
            for peer in [peer for peer, seen in table.items() if self._round - seen[-1][0] > STALE_ROUNDS]:
                del table[peer]

    @staticmethod
    def _rate(table: Mapping[str, deque[tuple[int, float]]], peer: str) -> float:
        return median_high(rate for _, rate in table[peer]) if peer in table else 0.0

    def measured(self, peer: str) -> Bandwidth:
        """With 0 for a direction that was not."""
        return Bandwidth(self._rate(self._up, peer), self._rate(self._down, peer))

    def estimates(self, peers: Sequence[str]) -> list[Bandwidth]:
        """A direction that was not measured is taken to be as fast as the other, or else as typical."""
        raw = [(up or down, down or up) for up, down in map(self.measured, peers)]
        typical = median([rate for pair in raw for rate in pair if rate] or [1.0])

        def settled(rate: float) -> float:
            return typical if not rate or 1 / ALIKE < rate / typical < ALIKE else rate

        return [Bandwidth(settled(up), settled(down)) for up, down in raw]


def extra_grace(samples: float, everyones: Sequence[float], round_seconds: float) -> float:
    """How much longer to wait for a member that has no samples yet: half of the time that they would save."""
    return round_seconds * min(samples, median_low(everyones)) / max(sum(everyones), 1) / 2


def grace(batches: Sequence[tuple[int, float]], round_seconds: float) -> float:
    """How long a called round waits for batches under way, given each member's samples and batch time.

    Long enough for the members that do most of the work, and otherwise a twentieth of a round.
    """
    remaining = sum(samples for samples, _ in batches) / 2
    for samples, seconds in sorted(batches, key=lambda batch: batch[1]):
        remaining -= samples
        if remaining <= 0:
            return max(1.5 * seconds, round_seconds / 20)
    return 0.0
