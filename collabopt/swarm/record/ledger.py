"""Credit and the curve along one history, in bounded space. No I/O and no clock.

Spans name the commits at both their ends, so it is known which of them lead to a head. Samples that no
span credits belong to nobody.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from itertools import groupby, islice, pairwise, takewhile

from collabopt.protocol.news import LARGEST_FIGURE, MAX_FIGURES
from collabopt.protocol.records import MAX_MEMBERS, Head
from collabopt.protocol.rows import LONGEST_TIME, MAX_CREDITED, MAX_GAPS, MAX_POINTS, Place, Point, Span

EXACT_ROUNDS = 64
"""The latest so many have a span each. Older spans double in length, two of each."""
THINNING_ROUNDS = 32
MAX_KEPT = 256
MAX_SPANS = 640
"""More than all of the above can come to."""
LARGEST_SPARED = MAX_CREDITED - MAX_MEMBERS - 512
"""When ids are folded away, so many of the largest stay, with the latest."""
MAX_REPEATED_ROLLBACKS = 8
_LARGEST_COUNT = (1 << 62) - 1

Gap = tuple[int, int]
"""The epochs after the first, up to the second."""


class Ledger:
    """Spans and points, both in the order of their epochs."""

    def __init__(self, spans: Iterable[Span] = (), points: Iterable[Point] = ()) -> None:
        self.spans = sorted(spans, key=lambda span: span.end.epoch)
        self.points = _spaced(sorted(points, key=lambda point: point.epoch))
        self.totals = _totals(self.spans)
        self._fold()

    @property
    def tip(self) -> Place | None:
        return self.spans[-1].end if self.spans else None

    def end_at(self, epoch: int) -> Place | None:
        return next((span.end for span in reversed(self.spans) if span.end.epoch == epoch), None)

    def credit_at(self, peer: str, epoch: int) -> int:
        later = takewhile(lambda span: span.start.epoch >= epoch, reversed(self.spans))
        return self.totals[peer] - sum(span.credit.get(peer, 0) for span in later)

    def find(self, head: Head) -> Place | None:
        """The end of a span that is this head, or that a rollback has renamed to it."""
        for span in reversed(self.spans):
            if span.end.epoch <= head.epoch:
                return span.end if _is_same_state(span, head) else None
        return None

    def append(self, span: Span, point: Point, kept: Collection[int]) -> None:
        """The next round. If it does not start at the tip, the rounds between are a gap."""
        self.spans.append(span)
        self.totals.update(span.credit)
        self._fold()
        if span.end.epoch % THINNING_ROUNDS == 0 or len(self.spans) >= MAX_SPANS:
            self.thin(kept)
        points = self.points
        if points and (stride := _stride(points[0], point)) > 1:
            if stride != _stride(points[0], points[-1]):
                points = self.points = _merged_by(stride, points)
            if (points[-1].epoch - 1) // stride == (point.epoch - 1) // stride:
                point = _merged(points.pop(), point)
        points.append(point)

    def thin(self, kept: Collection[int]) -> None:
        if len(self.spans) <= EXACT_ROUNDS:
            return
        newest = self.spans[-1].end.epoch
        gaps = [(a.end.epoch, b.end.epoch) for a, b in pairwise(self.spans) if a.end.id != b.start.id]
        edges = {before for before, _ in gaps[-MAX_GAPS:]}
        spans: list[Span] = []
        run: list[Span] = []
        for span in self.spans:
            run.append(span)
            epoch = span.end.epoch
            age = newest - epoch
            if age <= EXACT_ROUNDS or epoch in kept or epoch in edges or _is_round(epoch, age):
                spans.append(span if len(run) == 1 else _span(run[0].start, span, _totals(run)))
                run = []
        self.spans = spans

    def _fold(self) -> None:
        """The credit of ids that gave little, long ago, goes to nobody."""
        if len(self.totals) <= MAX_CREDITED:
            return
        latest = dict.fromkeys(peer for span in reversed(self.spans) for peer in span.credit)
        spared = {*islice(latest, MAX_MEMBERS), *dict(self.totals.most_common(LARGEST_SPARED))}
        self.spans = [
            span
            if spared.issuperset(span.credit)
            else _span(span.start, span, {peer: n for peer, n in span.credit.items() if peer in spared})
            for span in self.spans
        ]
        self.totals = _totals(self.spans)

    def gaps(self, head: Head) -> list[Gap]:
        """The latest stretches of that head's history of which no plan is known."""
        place = self.find(head) or Place.of(head)
        spans = [span for span, _ in _chain(place, [self])]
        ends = [(0, ""), *((span.end.epoch, span.end.id) for span in spans)]
        starts = [*(span.start for span in spans), place]
        pairs = zip(ends, starts, strict=True)
        return [(epoch, to.epoch) for (epoch, id_), to in pairs if to.epoch and id_ != to.id][-MAX_GAPS:]

    def fills(self, gaps: Iterable[Gap]) -> bool:
        return any(
            span.start.epoch < last and first < span.end.epoch for first, last in gaps for span in self.spans
        )

    def leading_to(self, place: Place, other: "Ledger | None" = None) -> "Ledger":
        """What this ledger and the other know of the history that ends there."""
        chain = _chain(place, [self, other] if other else [self])
        points: list[Point] = []
        for ledger, run in groupby(chain, key=lambda link: link[1]):
            spans = [span for span, _ in run]
            points += (p for p in ledger.points if spans[0].start.epoch < p.epoch <= spans[-1].end.epoch)
        return Ledger((span for span, _ in chain), points)

    def split_as(self, earlier: "Ledger", kept: Collection[int]) -> None:
        """Another peer's spans do not end at our checkpoints, where the earlier ledger knew the totals."""
        then: Counter[str] = Counter()
        for own in earlier.spans:
            then.update(own.credit)
            if own.end.epoch not in kept:
                continue
            for index, span in enumerate(self.spans):
                if span.start.epoch < own.end.epoch < span.end.epoch:
                    first = (then - _totals(self.spans[:index])) & Counter(span.credit)
                    rest = Counter(span.credit) - first
                    if (
                        first.total() <= own.end.samples - span.start.samples
                        and rest.total() <= span.end.samples - own.end.samples
                    ):
                        halves = _span(span.start, own, first), _span(own.end, span, rest)
                        self.spans[index : index + 1] = halves
                    break


def _is_same_state(span: Span, head: Head) -> bool:
    end = span.end
    if (end.epoch, end.samples) != (head.epoch, head.samples):
        return False
    # A checkpoint may itself have been saved straight after a rollback.
    names = [Head(epoch=end.epoch, id=bytes.fromhex(end.id), samples=end.samples)]
    first = max(span.generation, head.generation - MAX_REPEATED_ROLLBACKS) + 1
    for generation in range(first, head.generation + 1):
        names += [name.rolled_back(generation) for name in names]
    return any(name.id == head.id for name in names)


def _chain(place: Place, ledgers: Sequence[Ledger]) -> list[tuple[Span, Ledger]]:
    """Walk back from there, always by the ledger whose spans go furthest without a gap.

    Across a gap nothing is proved, and the walk goes on from the latest span that can lie before it.
    """
    links: dict[Place, tuple[int, Span, Ledger]] = {}
    for ledger in ledgers:
        reach: dict[Place, int] = {}
        for span in ledger.spans:
            origin = reach[span.end] = reach.get(span.start, span.start.epoch)
            if span.end not in links or origin < links[span.end][0]:
                links[span.end] = origin, span, ledger
    latest_first = iter(sorted(links.values(), key=lambda link: -link[1].end.epoch))
    chain: list[tuple[Span, Ledger]] = []
    while link := links.get(place) or next((e for e in latest_first if _precedes(e[1].end, place)), None):
        chain.append(link[1:])
        place = link[1].start
    return chain[::-1]


def _precedes(earlier: Place, later: Place) -> bool:
    return earlier.epoch < later.epoch and earlier.samples < later.samples


def _is_round(epoch: int, age: int) -> bool:
    """All peers keep the same epochs, so their ledgers can be joined there."""
    return epoch % (1 << (age.bit_length() - 2)) == 0


def _span(start: Place, last: Span, credit: Mapping[str, int]) -> Span:
    return Span(start=start, end=last.end, generation=last.generation, credit=dict(credit))


def _totals(spans: Iterable[Span]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for span in spans:
        totals.update(span.credit)
    return totals


# The curve


def _stride(first: Point, last: Point) -> int:
    """The rounds in a full point."""
    stride = 1
    while (last.epoch - 1) // stride - (first.epoch - first.rounds) // stride >= MAX_POINTS:
        stride *= 2
    return stride


def _spaced(points: list[Point]) -> list[Point]:
    return _merged_by(_stride(points[0], points[-1]), points) if points else []


def _merged_by(stride: int, points: Iterable[Point]) -> list[Point]:
    return [reduce(_merged, run) for _, run in groupby(points, key=lambda point: (point.epoch - 1) // stride)]


def _merged(first: Point, second: Point) -> Point:
    figures = dict(first.figures)
    for name, (mean, weight) in second.figures.items():
        if name in figures or len(figures) < MAX_FIGURES:
            old_mean, old_weight = figures.get(name, (0.0, 0))
            both = (old_mean * old_weight + mean * weight) / max(old_weight + weight, 1)
            figures[name] = (
                max(min(both, LARGEST_FIGURE), -LARGEST_FIGURE),
                min(old_weight + weight, _LARGEST_COUNT),
            )
    return Point(
        epoch=second.epoch,
        rounds=min(second.epoch - first.epoch + first.rounds, second.epoch),
        time=second.time,
        samples=min(first.samples + second.samples, _LARGEST_COUNT),
        seconds=min(first.seconds + second.seconds, LONGEST_TIME),
        figures=figures,
    )
