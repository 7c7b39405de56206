"""Runs in which volunteers reduce: a small one for the tests, and the large ones that a script measures."""

from collections import Counter
from contextlib import contextmanager
from random import Random
from statistics import fmean
from typing import NamedTuple
from unittest.mock import patch

from collabopt.codecs.base import BLOCK_ALIGNMENT
from collabopt.swarm.allreduce.mesh import OPENING_BYTES
from collabopt.swarm.replica import SNAPSHOT_CHUNK
from collabopt.swarm.sync.pull import SLOWEST_CARRIER
from tests.sim import network
from tests.sim.public import MBIT, PublicWorld
from tests.sim.recipe import SLOTS, Recipe

BATCH = 4


class Scale(NamedTuple):
    """Rates are in bytes a second."""

    volunteers: int = 8
    reachable: int = 8
    chunks: int = 16
    chunk_values: int = BLOCK_ALIGNMENT
    organiser: tuple[float, float] = (4 * MBIT, 4 * MBIT)
    link: tuple[float, float] = (4 * MBIT, 4 * MBIT)
    """Up and down."""
    batch_seconds: float = 0.2
    stay_seconds: float | None = None
    spare_rows: int = 8
    """For newcomers."""
    rounds: int = 6
    """Those that `measure_large` takes."""
    shrunk: int = 1
    """How many times smaller than life its sizes and rates are. The protocol's own shrink with them."""
    values: int | None = None
    """In a gradient, if its last chunk is not full."""

    @property
    def gradient_bytes(self):
        return 4 * (self.values or self.chunks * self.chunk_values)


LIGHT = Scale(chunks=8, organiser=(2 * MBIT,) * 2, link=(4 * MBIT,) * 2)


class Run:
    def __init__(self, world, scale):
        self.world, self.scale = world, scale
        self.organiser = world.add_organiser(up=scale.organiser[0], down=scale.organiser[1])
        step = scale.volunteers / max(scale.reachable, 1)
        reachable = {int(number * step) for number in range(scale.reachable)}
        self.volunteers = [self.add(number in reachable) for number in range(scale.volunteers)]
        self.departures = 0
        self._random = Random("departures")

    def add(self, reachable, **options):
        (up, down), reach = self.scale.link, "open" if reachable else "outbound"
        usual = {"batch": BATCH, "batch_seconds": self.scale.batch_seconds, "up": up, "down": down}
        return self.world.add_volunteer(**usual | {"reach": reach, "delay": 0.01} | options)

    @property
    def plan(self):
        """Of the last commit."""
        return self.world.referee.commits[self.organiser.head.id].plan

    @property
    def reducers(self):
        return [self.world.nodes[seat.contact.id] for seat in self.plan.seats if seat.reduces]

    def until_grouped(self, within=120.0):
        """Until a round in groups has committed."""
        self.world.until(lambda: self.organiser.head.epoch and self.plan.lanes, within)

    def begin_churn(self):
        """Each departure is replaced by a newcomer that is as reachable."""
        gap = self.scale.stay_seconds / self.scale.volunteers

        def replace_one():
            node = self.volunteers.pop(self._random.randrange(len(self.volunteers)))
            self._random.choice([self.world.leave, self.world.kill, self.world.unplug])(node)
            self.volunteers.append(self.add(node.host.reach == "open"))
            self.departures += 1
            self.world.timeline.call_later(self._random.expovariate(1 / gap), replace_one)

        self.world.timeline.call_later(self._random.expovariate(1 / gap), replace_one)

    def measure(self, rounds, within=600.0):
        world, name = self.world, self.organiser.name
        world.await_rounds(1, within)
        since, first = world.now, len(world.frames)
        world.await_rounds(rounds, within)
        commits, frames, traffic = world.history(since), world.frames[first:], Counter()
        for frame in frames:
            traffic[frame.sender == name, frame.receiver == name] += frame.size
        gradients = rounds * self.scale.gradient_bytes
        return Figures(
            (world.now - since) / rounds,
            fmean(len(commit.samples) for commit in commits) / self.scale.volunteers,
            traffic[True, False] / gradients,
            traffic[False, True] / gradients,
            max(f.size for f in frames if f.name in ("start", "commit", "roster", "call", "sync")),
        )


class Figures(NamedTuple):
    round_seconds: float
    counted: float
    """Of the volunteers, in a round."""
    sent: float
    received: float
    """By the organiser, in gradients a round."""
    largest_order: int
    """The bytes of the largest message by which the coordinator runs a round."""


@contextmanager
def grouped_run(scale, *, seed=0, duty="reduce", limits=(), **recipe):
    rows = 1 + scale.volunteers + scale.spare_rows
    recipe = {"aggregator": "centered_clip", "target": BATCH * scale.volunteers * 3 // 4} | recipe
    recipe = Recipe(most_peers=rows, values=scale.gradient_bytes // 4 - rows * SLOTS, **recipe)
    with PublicWorld(seed, recipe, duty=duty, chunk=scale.chunk_values, **dict(limits)) as world:
        yield Run(world, scale)


def two_lie(run, liars, lie):
    """Those with the first lanes, who have work again in however few lanes later rounds have."""
    run.until_grouped()
    chosen = sorted(run.reducers, key=lambda node: run.plan.seat_of(node.name).reduces)[:2]
    for node in chosen:
        liars.lies[node.name], node.odd = lie, True
    return chosen


def hang_up_on(node):
    """For `instead_of`. Frames to others go as usual."""
    return lambda stream, parts: stream.reset() if stream.remote == node.name else stream.transmit(parts)


def _heavy():
    """66 MB on links of 40 Mbit/s up and 100 down, with sizes and rates both at a sixty-third."""
    link = 40 * MBIT / 63, 100 * MBIT / 63
    scale = Scale(100, 25, 64, organiser=link, link=link, batch_seconds=1.0, rounds=4, shrunk=63)
    # The reachable send their own gradients, and the result to everyone.
    limit = (scale.volunteers + scale.reachable) * scale.gradient_bytes / (scale.reachable * link[0])
    return scale, 2 * limit


def _thousand():
    links = {"organiser": (20 * MBIT, 20 * MBIT), "link": (20 * MBIT, 100 * MBIT)}
    size = {"chunks": 5, "chunk_values": 8 * BLOCK_ALIGNMENT, "values": 150_000}
    scale = Scale(1000, 200, batch_seconds=5.0, stay_seconds=1800, spare_rows=300, rounds=12, **links, **size)
    return scale, 30.0


WRITE_BYTES = 170
"""Of a small packet: the headers of libp2p, TCP, IP and Ethernet, and an acknowledgement."""
LARGE_RUNS = {"thousand": _thousand(), "heavy": _heavy()}
"""Each with the most seconds that a round may take."""


@contextmanager
def large_run(scale, **options):
    """The target is low, so a round is called once most have a batch."""
    limits = {"spare_bytes": 2 * scale.gradient_bytes}
    sizes = {
        "snapshot_chunk": SNAPSHOT_CHUNK,
        "opening_bytes": OPENING_BYTES,
        "slowest_carrier": SLOWEST_CARRIER,
    }
    limits |= {name: int(size // scale.shrunk) for name, size in sizes.items()}
    buffers = {name: getattr(network, name) // scale.shrunk for name in ("WINDOW", "SYSTEM_BUFFER")}
    with (
        patch.multiple(network, **buffers),
        grouped_run(scale, limits=limits, **{"same_start": True, "target": 16 * BATCH} | options) as run,
    ):
        run.world.internet.segment_seconds = 0.1 if scale.shrunk == 1 else 0.03
        run.world.internet.write_bytes = WRITE_BYTES // scale.shrunk
        yield run


def measure_large(scale):
    """From when nine in ten have a seat in a round in groups."""
    with large_run(scale) as run:
        run.world.until(lambda: run.organiser.head.epoch and _is_whole(run), within=3 * 3600)
        if scale.stay_seconds:
            run.begin_churn()
        return run.measure(scale.rounds, within=3600), run.departures


def _is_whole(run):
    return run.plan.lanes and len(run.plan.seats) > 0.9 * run.scale.volunteers
