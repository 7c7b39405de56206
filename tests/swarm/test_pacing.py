"""Rounds in which each member sends a chunk for each that arrives. Times are virtual, but for one test."""

from collections import Counter
from itertools import cycle, islice, pairwise, permutations
from math import log2

import pytest

from collabopt.protocol.contact import Contact
from collabopt.protocol.records import Plan, Seat
from collabopt.protocol.spec import MIN_CHUNK, Layout, Section
from collabopt.swarm.allreduce.pacer import STALL_SECONDS, Pacer
from collabopt.swarm.allreduce.reducer import Reducer
from collabopt.swarm.coordinator import pacing, planner
from collabopt.swarm.coordinator.pacing import MEASURED_ROUNDS, Pacing
from tests.sim.recipe import Recipe
from tests.sim.seeds import simulate
from tests.sim.world import World
from tests.support.reference import assert_close, assert_identical, feed, make_model, plain_training
from tests.support.swarms import together
from tests.swarm.test_real_robust import join_all, sgd
from tests.swarm.test_unequal_peers import shares_in

PEERS = 5
LINK = {"up": 1e6, "down": 1e6, "delay": 0.002}


@pytest.fixture
def paces(monkeypatch):
    """Of each plan, in order."""
    chosen, pace = [], Pacing.pace
    monkeypatch.setattr(Pacing, "pace", lambda *args: chosen.append(pace(*args)) or chosen[-1])
    return chosen


@pytest.fixture
def equal_shares(monkeypatch):
    """Rates that are measured on such small parts are mostly noise."""
    monkeypatch.setattr(planner, "shares", lambda parties: [1] * len(parties))


def lockstep(**options):
    """Forty chunks, in an exchange of about a second."""
    return World(recipe=Recipe(values=160_000, target=1, min_peers=PEERS, **options), chunk=4096)


def settle(world, paces):
    nodes = world.start(PEERS, **LINK)
    world.until(lambda: paces[-1], within=60)
    world.train()
    return nodes


def period(world, rounds):
    world.train(rounds + 1)
    return (world.commits[-1].at - world.commits[-1 - rounds].at) / rounds


def test_each_sends_a_few_chunks_at_a_time_to_one_peer_after_another(paces):
    with lockstep() as world:
        nodes = settle(world, paces)
        since = world.commits[-1].at
        world.train()
        assert paces[-1] and paces[-2]
        sent = [world.sent("data", by=node, since=since)[:48] for node in nodes]
        bursts = Counter((frame.sender, frame.at) for frames in sent for frame in frames)
        assert max(bursts.values()) <= 2 * (PEERS - 1)  # unpaced, all 32 of its inputs go at once
        for at_once in list(zip(*sent, strict=True))[: 2 * (PEERS - 1)]:
            assert len({frame.receiver for frame in at_once}) == PEERS


@pytest.mark.parametrize("delay", [0.002, 0.05])
def test_the_window_keeps_a_link_full(monkeypatch, paces, delay):
    """The simulator's queues have no end, so pacing can gain little here, and must lose nothing."""

    def measure():
        with lockstep() as world:
            world.start(PEERS, **LINK | {"delay": delay})
            world.train(8)
            return period(world, 4)

    paced = measure()
    assert all(paces[-4:])
    monkeypatch.setattr(pacing, "SHORTEST_SECONDS", float("inf"))
    assert paced < 1.03 * measure()


def test_a_link_that_turns_slow_loses_its_share_within_three_rounds(paces):
    with lockstep() as world:
        *_, slow = settle(world, paces)
        vars(slow.host).update(up=1e5, down=1e5)
        world.train(rounds=4, within=300)
        assert shares_in(world.commits[-1])[slow.name] < 0.05 and not paces[-1]


def test_links_are_measured_again_in_each_cycle(monkeypatch, paces, equal_shares):
    monkeypatch.setattr(pacing, "CYCLE_ROUNDS", 5)
    with lockstep() as world:
        settle(world, paces)
        world.train(12)
        assert paces[-10:].count(None) == 2 * MEASURED_ROUNDS


def paced_rounds(fragments, seconds, rounds=120):
    """Whether each is paced, with fragments of so many chunks, and `seconds(chunks, paced)` for each."""
    seats = tuple(Seat(contact=Contact(id=name), samples=1, share=1, listens=True) for name in "abc")
    policy, plan, chosen = Pacing(), Plan.model_construct(seats=seats, codec="none"), []
    for chunks in islice(cycle(fragments), rounds):
        layout = Layout(phases=((Section(numel=chunks * MIN_CHUNK, codec="int8"),),))
        chosen.append(paced := policy.pace(plan, layout) is not None)
        policy.record(plan, layout, seconds(chunks, paced), paced=paced)
    return chosen


def test_a_small_fragment_does_not_keep_the_large_ones_from_being_paced():
    chosen = paced_rounds([200, 200, 20], lambda chunks, _: 0.15 + 0.01 * chunks)
    assert sum(chosen) > 70 and not any(chosen[2::3])


def test_pacing_that_slows_the_rounds_is_tried_ever_more_rarely():
    chosen = paced_rounds([200], lambda _, paced: 2.0 + 2.0 * paced)
    assert [index for index, paced in enumerate(chosen) if paced] == [2, 7, 16, 33, 66, 99]


def test_rounds_with_a_member_that_reduces_nothing_are_not_paced(paces):
    with lockstep() as world:
        for _ in range(PEERS - 1):
            world.add(**LINK)
        world.add(reach="outbound", **LINK)
        world.train(8)
        assert len(paces) >= 8 and not any(paces)


@pytest.mark.parametrize("aggregator", ["mean", "centered_clip"])
@pytest.mark.parametrize("fault", ["kill", "unplug"])
def test_a_paced_round_is_tried_again_without_one_that_has_gone(paces, aggregator, fault):
    with lockstep(aggregator=aggregator) as world:
        *_, doomed = settle(world, paces)
        lost = world.after(doomed, "data", getattr(world, fault), skip=20)
        world.until(lambda: lost.fired)
        assert paces[-1]
        world.add(**LINK)
        world.train(within=30)


@pytest.mark.parametrize("pace", [1e-9, 0.02])
def test_storms_break_no_promise_whichever_rounds_are_paced(monkeypatch, pace):
    monkeypatch.setattr(Pacing, "pace", lambda *_: pace)
    monkeypatch.setattr(Pacing, "record", lambda *_, paced: None)
    for seed in range(20):
        assert simulate(seed).world.commits


def test_round_trips_are_timed_though_a_heartbeat_follows_the_last_result(monkeypatch):
    """It would pass for the next part's echo, and every window on that link would be too small for good."""
    serve = Reducer.serve

    async def serve_and_ping(reducer, link):
        await serve(reducer, link)
        link.ping()

    with lockstep() as world:
        nodes = world.start(PEERS, **LINK | {"delay": 0.05})
        world.train(3)
        monkeypatch.setattr(Reducer, "serve", serve_and_ping)
        world.train(3)
        assert all(a.member._mesh.round_trip_to(b.name) >= 0.2 for a, b in permutations(nodes, 2))


class Outlet:
    def __init__(self, remote, clock):
        self.remote, self.sent, self._clock = remote, [], clock

    def send(self, frame):
        self.sent.append((self._clock(), frame))


def test_with_no_arrivals_all_goes_in_order_after_a_few_stalls():
    with World() as world:
        node, pacer = world.add(), Pacer("ab", pace=0.02)
        links = [Outlet(name, lambda: world.now) for name in "ab"]
        for index in range(500):
            for link in links:
                node.loop.call_soon(pacer.send, link, index)
        world.run(10)
        for link in links:
            times, frames = zip(*link.sent, strict=True)
            assert frames == tuple(range(500))
            assert 3 < sum(b > a for a, b in pairwise(times)) <= log2(1000) + 1
            assert times[-1] < 20 * STALL_SECONDS


def test_paced_rounds_of_real_peers_equal_plain_pytorch(swarm, monkeypatch, paces, equal_shares):
    monkeypatch.setattr(pacing, "SHORTEST_SECONDS", 0.0)
    monkeypatch.setattr("collabopt.protocol.spec.MAX_CHUNK", 16)
    models, reference = [make_model(width=64) for _ in range(3)], make_model(width=64)
    peers = join_all(swarm, models)

    def train(index):
        for epoch in range(6):
            feed(models[index], peers[index], 3 * epoch + index, 4)

    together(train, range(3))
    assert any(paces)
    assert_identical(*models)
    rounds = [[(3 * epoch + index, 4) for index in range(3)] for epoch in range(6)]
    assert_close(models[0], plain_training(reference, sgd(reference), rounds))
