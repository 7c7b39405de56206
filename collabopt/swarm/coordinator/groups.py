"""Whether volunteers should reduce or carry, in how many groups and lanes, and who takes which. All pure."""

from collections.abc import Mapping, Sequence
from math import ceil
from statistics import median_low
from typing import NamedTuple

from collabopt.protocol.records import MAX_LANES, MIN_WITNESSES
from collabopt.protocol.spec import Layout
from collabopt.swarm.allreduce.checks import audited_vectors
from collabopt.swarm.allreduce.chunks import codec_for
from collabopt.swarm.coordinator.goodput import Size
from collabopt.swarm.rpc.probe import Bandwidth

SMALLEST_GROUP, SPLIT_GROUP, LARGEST_GROUP = 4, 16, 64
"""Contributors: in a single group, in each of several, and in any unless reducers are too few."""
OUTVOTED_GROUP = 40
"""Groups are larger only if there are enough of them to outvote one."""
WORTHWHILE = 0.9
"""Of the time that the trusted reducers would need alone. For less, gradients are not shown to volunteers."""
NEARLY = 1.15
"""Of the shapes within this of the quickest, the one with most lanes gives each volunteer least power."""
ALIKE = 1.6
"""Links within this factor of the median count as equal: nothing here measures finer than that."""


class Load(NamedTuple):
    """What a round in groups has to move."""

    contributors: int
    listeners: int
    direct: int
    """The further members, whom the trusted reducer serves itself."""
    size: Size
    chunks: int
    trusted_rate: float
    round_trip: float = 0.0
    carried: bool = False
    """The volunteers only pass the result on."""
    trusted_downlink: float = 0.0
    """If it is known to be faster than `trusted_rate`."""


class Shape(NamedTuple):
    groups: int
    lanes: int
    seconds: float


def can_reduce(layout: Layout) -> bool:
    """Whether groups' results can be combined. Otherwise volunteers can at most carry."""
    return codec_for(layout.chunks_in("none")[0][0].codec).combines_in_stages


def trusted_bytes(load: Load, groups: int) -> tuple[float, float]:
    """What the trusted reducer receives, and what it sends."""
    sent, result = load.size
    from_groups = load.contributors * sent if load.carried else (groups + audited_vectors(groups)) * result
    return from_groups + load.direct * sent, (groups + load.direct) * result


def seconds_of(load: Load, groups: int, lanes: int, link: Bandwidth) -> float:
    """With volunteers no slower than `link`. A lane's chunks pass through four stages, which they overlap."""
    sent, result = load.size
    chunks = ceil(load.chunks / lanes)
    share = chunks / load.chunks
    incoming, outgoing = result, sent + share * load.listeners / groups * result
    if not load.carried:
        incoming += share * (load.contributors / groups * sent + result)
        outgoing += share * (audited_vectors(groups) / groups + 1) * result
    received, given = trusted_bytes(load, groups)
    stages = (
        incoming / link.down,
        outgoing / link.up,
        received / max(load.trusted_rate, load.trusted_downlink),
        given / load.trusted_rate,
    )
    return max(stages) + (sum(stages) - max(stages)) * lanes / load.chunks + 2 * load.round_trip


def best_shape(load: Load, links: Sequence[Bandwidth]) -> Shape | None:
    """`links` are the candidates', the fastest first, and a shape takes as many as it needs."""
    if load.contributors < SMALLEST_GROUP or len(links) < 2 or not load.trusted_rate:
        return None
    most = min(max(load.contributors // SPLIT_GROUP, 1), len(links))
    outvoting = min(ceil(load.contributors / OUTVOTED_GROUP), MIN_WITNESSES)
    fewest = max(ceil(load.contributors / LARGEST_GROUP), 1 if load.carried else outvoting)
    shapes = [
        Shape(groups, lanes, seconds_of(load, groups, lanes, links[groups * lanes - 1]))
        for groups in range(min(fewest, most), most + 1)
        for lanes in range(1, min(MAX_LANES, load.chunks, len(links) // groups) + 1)
        if groups * lanes > 1
    ]
    least = min((shape.seconds for shape in shapes), default=0.0)
    good = (shape for shape in shapes if shape.seconds <= NEARLY * least)
    return max(good, key=lambda shape: (shape.lanes, -shape.seconds), default=None)


def settled(links: Mapping[str, Bandwidth], usual: float) -> dict[str, Bandwidth]:
    """The fastest first. A downlink's probe shows no more than our uplink, so it is raised to theirs."""
    typical = median_low([link.up for link in links.values() if link.up] or [usual])

    def settle(link: Bandwidth) -> Bandwidth:
        up = typical if not link.up or link.up > typical / ALIKE else link.up
        return Bandwidth(up, max(link.down, up))

    return dict(sorted(((peer, settle(link)) for peer, link in links.items()), key=lambda item: -item[1].up))


class Arrangement(NamedTuple):
    groups: int
    lanes: int
    group_of: dict[str, int]
    reduces: dict[str, tuple[int, int]]
    gain: float
    """How many times sooner the exchange ends than with the first trusted reducer alone."""
    carried: bool = False


def arrange(
    shape: Shape, contributors: Sequence[str], listeners: Sequence[str], reducers: Sequence[str], gain: float
) -> Arrangement:
    """Each list has an order that lasts and that nobody chose: groups are random, and links are reused."""
    group_of = {
        peer: 1 + place * shape.groups // len(peers)
        for peers in (contributors, listeners)
        for place, peer in enumerate(peers)
    }
    reduces = {peer: (1 + place // shape.lanes, place % shape.lanes) for place, peer in enumerate(reducers)}
    return Arrangement(shape.groups, shape.lanes, group_of, reduces, gain)
