"""Volunteers that give newcomers the state and the results that they have missed."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from itertools import product

import pytest

from collabopt.protocol.messages import Fetch, Want
from collabopt.swarm.rpc.link import PeerError
from collabopt.swarm.run_file import visiting
from collabopt.swarm.sync.carrier import STREAMS_A_GUEST
from collabopt.swarm.sync.catch_up import STATE_BYTES_A_VALUE
from collabopt.swarm.sync.pull import carrier_seconds
from tests.sim.public import MBIT, peer_id
from tests.sim.public_storms import FIRST_CARRIED_SEED, simulate_public
from tests.sim.recipe import RUN_ID
from tests.sim.scale import Scale, grouped_run, large_run

STATE_CHUNKS = 9
CARRIED = {"duty": "carry", "limits": {"snapshot_chunk": 16 << 10}, "target": 64}
SMALL = Scale(4, 4, 4, organiser=(8 * MBIT,) * 2, link=(8 * MBIT,) * 2)
THIN = Scale(4, 4, 8, batch_seconds=2.0, shrunk=32)._replace(
    organiser=(10 * MBIT / 32, 50 * MBIT / 32), link=(5 * MBIT / 32, 50 * MBIT / 32)
)


def newcomers_cost(run, count):
    """The states that the organiser sends for them."""
    world, since = run.world, run.world.now
    newcomers = []
    for _ in range(count):
        newcomers.append(run.add(False))
        world.run(1.5)
    world.goes_on(*newcomers, rounds=1)
    return len(world.sent("want", to=run.organiser, since=since)) / STATE_CHUNKS


def test_the_organiser_sends_its_state_once_for_several_newcomers(monkeypatch):
    monkeypatch.setattr("collabopt.swarm.sync.carrier.LINGER_SECONDS", 5.0)
    with grouped_run(SMALL, **CARRIED) as run:
        run.world.goes_on(*run.volunteers, rounds=1)
        run.world.run(6)  # until no carrier has a copy
        assert 0.8 < newcomers_cost(run, 4) <= 1.5
        assert run.world.sent("fetch", to=run.volunteers[0]) or run.world.sent("carry", to=run.volunteers[0])


@pytest.mark.parametrize("how", ["corrupts", "withholds"])
def test_a_bad_carrier_only_delays_a_newcomer(how):
    # The first volunteers load no state, so no carrier has one to give without the organiser.
    with grouped_run(SMALL._replace(reachable=2), same_start=True, **CARRIED) as run:
        world = run.world
        world.goes_on(*run.volunteers, rounds=8)

        def spoil(stream, parts):
            if stream.remote == run.organiser.name:
                stream.transmit(parts)
            elif how == "corrupts":
                stream.transmit([parts[0], bytes(len(parts[1]))])

        world.instead_of(run.volunteers[0], "data", spoil, times=float("inf"))
        assert newcomers_cost(run, 1) > 0.8
        assert world.sent("carry", to=run.volunteers[0])


def test_after_a_rollback_carriers_give_the_state_that_the_owner_went_back_to(monkeypatch):
    monkeypatch.setattr("collabopt.swarm.sync.carrier.LINGER_SECONDS", 600.0)  # so they hold a later one too
    with grouped_run(SMALL, **CARRIED) as run:
        world, owner = run.world, run.organiser
        world.goes_on(*run.volunteers, rounds=1)
        kept = owner.engine.replica.snapshot()
        world.goes_on(*run.volunteers, rounds=3)
        newcomers_cost(run, 1)

        world.referee.note_rollback(kept.head, head := kept.head.rolled_back(1))
        owner.loop.call_soon(owner.member.adopt, replace(kept, head=head))
        world.until(lambda: all(node.head.generation == 1 for node in run.volunteers))
        world.goes_on(*run.volunteers, rounds=2)
        since = world.now
        assert newcomers_cost(run, 3) <= 1.5
        assert world.sent("carry", since=since)
        assert {node.head.generation for node in world.trainers} == {1}


def miss_a_result(run, node):
    """It is cut off for one round's end. Returns the time at which it is back."""
    world = run.world
    cut = world.after(node, "ready", lambda _: world.cut(node, run.organiser))
    world.until(lambda: cut.fired)
    world.until(lambda: node.head.epoch < run.organiser.head.epoch)
    return cut.fired_at


def test_a_missed_result_comes_from_all_the_carriers_at_once_and_not_from_the_organiser():
    with grouped_run(SMALL._replace(volunteers=5), **CARRIED | {"target": 16}) as run:
        world = run.world
        world.goes_on(*run.volunteers, rounds=2)
        [node] = [each for each in run.volunteers if each.host.reach != "open"]
        since = miss_a_result(run, node)
        world.goes_on(node, rounds=1)
        asked = {frame.receiver for frame in world.sent("want", by=node, since=since)}
        assert asked == {each.name for each in run.volunteers if each is not node}
        assert len(world.sent("fetch", by=node, to=run.organiser, since=since)) <= 2


@pytest.mark.parametrize("how", ["corrupts", "withholds"])
def test_the_other_carriers_give_the_part_of_a_result_that_a_bad_one_does_not(how):
    with grouped_run(SMALL._replace(volunteers=5), **CARRIED | {"target": 16}) as run:
        world, bad = run.world, run.volunteers[0]
        world.goes_on(*run.volunteers, rounds=2)
        [node] = [each for each in run.volunteers if each.host.reach != "open"]

        def spoil(stream, parts):
            if stream.remote != node.name:
                stream.transmit(parts)
            elif how == "corrupts":
                stream.transmit([parts[0], bytes(len(parts[1]))])

        world.instead_of(bad, "data", spoil, times=float("inf"))
        since = miss_a_result(run, node)
        assert world.goes_on(node, rounds=1) < 20
        assert len(world.sent("fetch", by=node, to=bad, since=since)) == 1


def test_one_guest_cannot_take_all_of_a_carriers_places():
    with grouped_run(SMALL._replace(volunteers=5), **CARRIED | {"target": 16}) as run:
        world, carrier = run.world, run.volunteers[0]
        world.goes_on(*run.volunteers, rounds=2)
        [guest] = [each for each in run.volunteers if each.host.reach != "open"]
        served, head = [], run.organiser.head

        async def ask(connections):
            with suppress(PeerError):
                link = await connections.open(carrier.host.contact, anyone=True)
                link.send(Fetch(after=head))
                link.send(Want(index=0))
                served.append(await link.receive_data(1 << 20))

        async def crowd_in():
            async with visiting(RUN_ID, world.environments[guest.name]) as connections:
                await asyncio.gather(*(ask(connections) for _ in range(10)))

        world.until(guest.loop.create_task(crowd_in()).done)
        assert len(served) == STREAMS_A_GUEST


def test_a_crowd_loads_a_large_state_while_the_carriers_keep_their_lanes():
    link = 8 * MBIT / 20, 20 * MBIT / 20
    scale = Scale(8, 8, 32, organiser=link, link=link, spare_rows=12, shrunk=32)
    with large_run(scale) as run:
        world = run.world
        run.until_grouped(within=600)
        since, first = world.now, run.organiser.head.epoch
        newcomers = [run.add(False) for _ in range(12)]
        world.until(lambda: all(run.plan.seat_of(node.name) for node in newcomers), within=600)
        assert run.organiser.head.epoch <= first + 12
        assert all(commit.plan.lanes for commit in world.history(since))
        assert not world.sent("reroute", since=since)


@pytest.mark.parametrize(
    ("chunks", "organiser_mbit", "carried"), [(8, 10, True), (24, 10, True), (8, 40, False)]
)
def test_carriers_on_thin_uplinks_count_in_every_round_while_newcomers_load(chunks, organiser_mbit, carried):
    scale = THIN._replace(chunks=chunks, organiser=(organiser_mbit * MBIT / 32, 50 * MBIT / 32))
    with large_run(scale, duty="carry", same_start=False, target=12) as run:
        world = run.world
        world.internet.segment_seconds = 0.2
        world.goes_on(*run.volunteers, rounds=4, within=600)
        since, newcomers = world.now, [run.add(False) for _ in range(4)]
        world.until(lambda: all(world.counted(node, since) for node in newcomers), within=600)
        assert len(world.history(since)) <= 5
        assert bool(world.sent("carry", since=since)) == carried
        for commit, node in product(world.history(since), run.volunteers):
            seat = commit.plan.seat_of(node.name)
            assert seat and seat.samples and not seat.missed


def test_a_guest_that_never_arrives_coarsens_no_codec_and_lengthens_the_plans_only_for_a_time():
    with large_run(THIN, duty="carry", same_start=False, target=12, codec="auto") as run:
        world = run.world
        world.internet.segment_seconds = 0.2
        world.goes_on(*run.volunteers, rounds=4, within=600)
        usual = run.plan
        world.instead_of(run.add(False), "want", lambda *_: None, times=float("inf"))
        world.until(lambda: run.plan.seconds > 1.5 * usual.seconds)
        assert run.plan.codec == usual.codec
        assert [seat.codec for seat in run.plan.seats] == [seat.codec for seat in usual.seats]

        world.run(carrier_seconds(STATE_BYTES_A_VALUE * THIN.gradient_bytes / 4))
        world.await_rounds(1)
        since = world.now
        world.await_rounds(10)
        plans = [commit.plan for commit in world.history(since) if not commit.plan.lanes]
        assert max(plan.seconds for plan in plans) < 1.2 * usual.seconds


def test_a_pair_of_carriers_of_which_one_is_thin_leaves_newcomers_to_the_donor():
    scale = THIN._replace(reachable=2, link=(20 * MBIT / 32, 50 * MBIT / 32), batch_seconds=10.0)
    with large_run(scale, duty="carry", same_start=False, target=12) as run:
        world = run.world
        world.internet.segment_seconds, run.volunteers[0].host.up = 0.2, 5 * MBIT / 32
        world.goes_on(*run.volunteers, rounds=4, within=600)
        since = world.now
        world.goes_on(run.add(False), rounds=1, within=600)
        assert not world.sent("carry", since=since)


def test_the_first_round_does_not_wait_for_a_lone_carrier_to_serve_all_the_rest():
    assert simulate_public(FIRST_CARRIED_SEED + 60).goodput >= 0.8


def test_a_carrier_whose_new_stream_waits_behind_a_result_keeps_its_connection_to_the_organiser():
    outcome = simulate_public(FIRST_CARRIED_SEED + 102)
    dropped = {event.peer for event in outcome.world.events("lost") if event.cause == "the connection closed"}
    assert outcome.goodput >= 0.8 and dropped <= {peer_id("odd")}


def test_a_volunteer_on_a_far_thinner_uplink_than_the_others_carries_nothing():
    rates = {"organiser": (15 * MBIT / 32,) * 2, "link": (20 * MBIT / 32, 100 * MBIT / 32)}
    scale = Scale(4, 4, 16, batch_seconds=10.0, shrunk=32, **rates)
    with large_run(scale, duty="carry", same_start=False, target=12) as run:
        world, thin = run.world, run.volunteers[0]
        world.internet.segment_seconds, thin.host.up = 0.2, 7 * MBIT / 32
        world.goes_on(*run.volunteers, rounds=4, within=600)
        since, newcomers = world.now, [run.add(False) for _ in range(6)]
        world.until(lambda: all(world.counted(node, since) for node in newcomers), within=600)
        asked = {frame.receiver for frame in world.sent("carry", since=since)}
        assert len(asked) > 1 and thin.name not in asked
        assert not world.told(thin, "sits out")
