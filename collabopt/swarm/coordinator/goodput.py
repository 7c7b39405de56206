"""How long an exchange takes, whose link is worth waiting for, and which codec fits each link. All pure."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import inf
from statistics import fmean
from typing import NamedTuple

from collabopt.protocol.records import ChosenCodec
from collabopt.swarm.rpc.probe import Bandwidth

TOLERANCE = 0.08
"""Of the best goodput. A member is not left out for less, since a link is measured no finer."""
NEGLIGIBLE_SECONDS = 0.1
CATCH_UP_SHARE = 0.75
"""Of a round, the most that a newcomer may need for its result. In the rest it gains on the run."""
BUDGET_SECONDS, BUDGET_OF_GATHERING = 2.0, 0.25
"""`auto` compresses for everyone once the exchange on a quarter of the links takes longer than both."""
LEEWAY = 1.25
"""A link may take so many times as long as a typical one before `auto` gives it a coarser codec."""


class Size(NamedTuple):
    """In bytes."""

    contribution: float
    result: float


class Conditions(NamedTuple):
    """All that an exchange's time depends on, but for the members' own links."""

    sizes: Mapping[ChosenCodec, Size]
    """Of the codecs to choose from, the finest first."""
    reducer_rate: float
    """The bytes a second that all the reducers move in their busier direction, or 0 if unknown."""
    gathering: float
    """The seconds of a round that are not its exchange."""
    chunks: float = inf
    """In a contribution. One chunk's result comes back only after it has gone, so few overlap little."""
    timed: bool = True
    """Otherwise `gathering` is only the least that it can be."""

    def both_ways(self, up: float, down: float) -> float:
        return max(up, down) + min(up, down) / self.chunks


class Fit(NamedTuple):
    result_codec: ChosenCodec
    codecs: list[ChosenCodec]
    own_seconds: list[float]
    """What each member's link needs."""
    ways: list[tuple[float, float]]
    """The same, for its upload and its download alone."""
    reducer_seconds: float


def _seconds(size: float, rate: float) -> float:
    return size / rate if rate else 0.0


def fit(links: Sequence[Bandwidth], given: Conditions) -> Fit:
    """The result's codec suits most links, so that no single member coarsens or refines it for the rest."""
    sizes, budget = given.sizes, max(BUDGET_SECONDS, BUDGET_OF_GATHERING * given.gathering)

    def own(link: Bandwidth, sent: ChosenCodec, result: ChosenCodec) -> tuple[float, float]:
        return _seconds(sizes[sent].contribution, link.up), _seconds(sizes[result].result, link.down)

    def seconds(codec: ChosenCodec, slower: int) -> float:
        """For all but so many links."""
        each = sorted((given.both_ways(*own(link, codec, codec)) for link in links), reverse=True)
        return max([_seconds(len(links) * max(sizes[codec]), given.reducer_rate), *each[slower:]])

    ladder, few = list(sizes), max(len(links) // 4, len(links) > 1)
    base = next((codec for codec in ladder if seconds(codec, few) <= budget), ladder[-1])
    deadline = max(LEEWAY * seconds(base, len(links) // 2), NEGLIGIBLE_SECONDS)
    ladder = ladder[ladder.index(base) :]
    codecs = [
        next((c for c in ladder if _seconds(sizes[c].contribution, link.up) <= deadline), ladder[-1])
        for link in links
    ]
    ways = [own(link, codec, base) for link, codec in zip(links, codecs, strict=True)]
    return Fit(
        base,
        codecs,
        [given.both_ways(*way) for way in ways],
        ways,
        _seconds(len(links) * max(sizes[base]), given.reducer_rate),
    )


class Candidate(NamedTuple):
    link: Bandwidth
    speed: float
    """How fast it makes samples, in any unit."""
    required: bool
    behind: bool
    """It has yet to catch up, which it does while the rounds go on without it."""
    vouched_for: bool = False
    claimed: float = 0.0
    """Samples a second by its own word, or 0."""


def _claimed_goodputs(
    ranked: Sequence[tuple[Candidate, float]], reducer_seconds: float, gathering: float
) -> list[float]:
    """With the first one, the first two and so on, in trusted peers' speeds.

    Strangers are taken at their word up to that speed. Left out, they could not prove their worth.
    """
    trusted = fmean([candidate.claimed for candidate, _ in ranked if candidate.vouched_for] or [0.0])
    goodputs, speed, slowest = [], 0.0, 0.0
    for count, (candidate, seconds) in enumerate(ranked, 1):
        slower = not candidate.vouched_for and 0 < candidate.claimed < trusted
        speed += candidate.claimed / trusted if slower else 1.0
        slowest = max(slowest, seconds, reducer_seconds * count / len(ranked))
        goodputs.append(speed / (gathering + slowest + NEGLIGIBLE_SECONDS))
    return goodputs


def left_out(candidates: Sequence[Candidate], given: Conditions, min_peers: int) -> dict[int, Bandwidth]:
    """By index, those without whom the run makes more samples a second, and the rates that each needs.

    Most keep their seats whatever their links, or a few on quick ones could have a robust run to themselves.
    Only those whom an owner trusts may have that.
    """
    if not candidates:
        return {}
    fitted = fit([candidate.link for candidate in candidates], given)
    own = fitted.own_seconds
    order = sorted(range(len(own)), key=lambda index: (not candidates[index].required, own[index]))
    least = len(order) // 2 + 1 if len(order) > 2 else 1
    least = min(max(least, min_peers, sum(candidate.required for candidate in candidates)), len(order))

    speeds = list(accumulate(candidates[index].speed for index in order))
    options: dict[int, tuple[float, float]] = {}
    needed = max(own[index] for index in order[:least])
    unavoidable = max(fitted.reducer_seconds, needed)
    for count in range(least, len(order) + 1):
        # Nobody loses a seat for the reducers' sake, only for its own link's.
        if count == len(order) or own[order[count]] > unavoidable:
            shared = max(fitted.reducer_seconds * count / len(order), needed) + NEGLIGIBLE_SECONDS
            options[count] = speeds[count - 1], given.gathering + max(shared, own[order[count - 1]])
    trusted = [candidate for candidate in candidates if candidate.vouched_for]
    if min_peers <= len(trusted) < least and given.timed:
        alone = fit([candidate.link for candidate in trusted], given)
        period = given.gathering + max([alone.reducer_seconds, *alone.own_seconds]) + NEGLIGIBLE_SECONDS
        ranked = [(candidates[index], own[index]) for index in order]
        best = max(_claimed_goodputs(ranked, fitted.reducer_seconds, given.gathering)[least - 1 :])
        if (1 - TOLERANCE) * len(trusted) / period > best:
            options[len(trusted)] = sum(candidate.speed for candidate in trusted), period
    enough = (1 - TOLERANCE) * max(speed / period for speed, period in options.values())
    seated = max(count for count, (speed, period) in options.items() if speed / period >= enough)

    speed, period = options[seated]
    sent, result = list(given.sizes.values())[-1].contribution, given.sizes[fitted.result_codec].result
    needs = {}
    for index in order[seated:]:
        seconds = max((speed + candidates[index].speed) / enough - given.gathering, fitted.reducer_seconds)
        link, both_ways = candidates[index].link, 1 + 1 / given.chunks
        # If one direction is ample, the other may take all that it leaves.
        up = max(seconds / both_ways, seconds - _seconds(result, link.down) / given.chunks)
        down = max(seconds / both_ways, seconds - _seconds(sent, link.up) / given.chunks)
        needs[index] = Bandwidth(sent / up, result / min(down, period))
    exchange = unavoidable + NEGLIGIBLE_SECONDS
    longest = max(CATCH_UP_SHARE * (given.gathering + exchange), exchange)
    for index in order[least:seated]:
        if candidates[index].behind and _seconds(result, candidates[index].link.down) > longest:
            needs[index] = Bandwidth(0.0, result / longest)
    return needs


class ReducerRate:
    """What each reducer can move, from the last few exchanges.

    An exchange that waited for one member shows only that the reducers can do at least that much. Taking
    it for their limit would make that member look harmless for ever, so they are given the benefit.
    """

    MEMORY, DOUBT_AFTER = 8, 32

    def __init__(self) -> None:
        self._rates: deque[float] = deque(maxlen=self.MEMORY)
        self._since_limit = self.DOUBT_AFTER
        self._low = False

    def record(self, rate: float, *, slow_link: bool, held_up: bool) -> None:
        """`slow_link` if a member's measured link explains the time, and `held_up` if one lagged."""
        self._since_limit = self._since_limit + 1 if slow_link or held_up else 0
        was_low, self._low = self._low, not self._since_limit and 2 * rate < max(self._rates, default=0.0)
        if was_low and self._low:  # twice running, so the link has changed
            self._rates = deque([self._rates[-1]], maxlen=self.MEMORY)
        if slow_link and self._since_limit > self.DOUBT_AFTER:
            self._rates.append(2 * rate)
        elif not self._since_limit or rate > max(self._rates, default=0.0):
            self._rates.append(rate)

    @property
    def is_known(self) -> bool:
        return bool(self._rates)

    def estimate(self, probed: float) -> float:
        """`probed` is the most that a single link has shown."""
        seen = max(self._rates, default=0.0)
        return seen if self._since_limit < self.DOUBT_AFTER else max(seen, probed)
