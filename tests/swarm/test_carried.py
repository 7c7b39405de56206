"""Rounds in which volunteers only pass the result on. The simulator's referee checks each mean."""

import json
from collections import Counter

import pytest

from benchmarks.liars import Liars
from collabopt.admission.keys import is_signed
from collabopt.app.volunteer.costs import Crowd, Line, estimate
from collabopt.protocol.framing import parse_message
from collabopt.protocol.messages import Complaint
from collabopt.protocol.spec import Layout, Section
from collabopt.swarm.allreduce.chunks import size_of
from collabopt.swarm.allreduce.lanes import LaneExchange
from collabopt.swarm.coordinator.volunteers import STRIKES
from tests.sim.owned import framed
from tests.sim.public import MBIT
from tests.sim.public_storms import FIRST_CARRIED_SEED, simulate_public
from tests.sim.scale import Scale, grouped_run, two_lie
from tests.sim.world import frame_name

BARRED = "may not reduce for others"
HOME = Scale(8, 4, 8, organiser=(MBIT, 6 * MBIT), link=(4 * MBIT, 20 * MBIT))


def carried_run(scale=HOME, **options):
    return grouped_run(scale, **{"duty": "carry", "same_start": True} | options)


@pytest.mark.parametrize(
    "recipe",
    [{}, {"aggregator": "mean"}, {"codec": "int8", "overlap": True}, {"fragments": 1, "turn": 2}],
    ids=["robust", "exact_mean", "int8_overlap", "diloco"],
)
def test_the_organiser_sends_one_result_and_no_volunteer_sees_a_gradient(recipe):
    with carried_run(**recipe) as run:
        world = run.world
        run.until_grouped()
        since, figures = world.now, run.measure(4)
        assert all(commit.plan.carried for commit in world.history(since))
        assert figures.counted > 0.7
        assert figures.sent < 1.6
        assert not world.sent("complaint")
        assert run.volunteers[0].engine.last_round.shares == {run.organiser.name: 1.0}
        between = [f for f in world.frames if run.organiser.name not in (f.sender, f.receiver)]
        kinds = Counter(frame.name for frame in between if frame.at > since)
        assert kinds["data"] == kinds["sealed"] > 0, "each is a chunk of the result"


def test_rounds_are_as_quick_as_the_organisers_downlink_allows():
    seconds = {}
    for duty in "none", "carry":
        with carried_run(duty=duty) as run:
            run.world.await_rounds(5)
            seconds[duty] = run.measure(3).round_seconds
    assert seconds["carry"] < seconds["none"] / 3


def test_where_its_downlink_is_no_faster_that_is_tried_once():
    with carried_run(HOME._replace(organiser=(MBIT, MBIT))) as run:
        run.world.await_rounds(12, within=300)
        assert sum(commit.plan.carried for commit in run.world.commits) == 1


def test_a_sparse_result_that_groups_cannot_make_is_carried():
    scale = HOME._replace(organiser=(0.1 * MBIT,) * 2)
    with carried_run(scale, duty="reduce", codec="topk:k=128,mean=senders", fragments=1, turn=2) as run:
        run.until_grouped()
        run.world.await_rounds(2)
        assert run.plan.carried
        assert run.plan.contributors == 8


@pytest.mark.parametrize("fault", ["kill", "unplug"])
@pytest.mark.parametrize("skip", [0, 10], ids=["early", "late"])
def test_a_lost_carrier_costs_its_lane_and_not_the_round(fault, skip):
    with carried_run() as run:
        world = run.world
        run.until_grouped()
        world.await_rounds(1)
        world.run(0.5)
        lost, since = run.reducers[0], world.now
        crash = world.after(lost, "sealed", getattr(world, fault), skip=skip)
        world.await_rounds(3)
        assert crash.fired
        assert not [event for event in world.events("retried") if event.time > world._dawn + since]
        assert not world.sent("fetch", since=since), "all had each result in its round"
        world.goes_on(*(node for node in run.volunteers if node is not lost), rounds=1)


def test_one_that_passes_on_a_false_result_is_banned_with_the_evidence():
    with Liars() as liars, carried_run() as run:
        world = run.world
        chosen = two_lie(run, liars, "to_some")
        world.until(lambda: len(world.events("banned")) == 2)
        world.goes_on(*(node for node in run.volunteers if node not in chosen), rounds=1)
        assert {event.peer for event in world.events("banned")} == {node.name for node in chosen}
        for evidence in (json.loads(event.evidence) for event in world.events("banned")):
            assert is_signed(*(bytes.fromhex(evidence[name]) for name in ("key", "statement", "signature")))


def test_one_that_starves_its_listeners_loses_the_work():
    with Liars() as liars, carried_run(HOME._replace(reachable=6)) as run:
        world = run.world
        chosen = two_lie(run, liars, "starves")
        last = run.organiser.head.epoch + 20
        world.until(lambda: len(world.warned(BARRED)) == 2 or run.organiser.head.epoch > last, 300)
        assert world.warned(BARRED) == {node.name for node in chosen}
        assert not world.events("banned")


def in_a_carried_run(run):
    run.until_grouped()
    run.world.await_rounds(2)
    return run.world, run.measure(2).round_seconds


def slow_down(world, node, frame, seconds, *, to_organiser):
    """Each such frame, and all behind it, leaves so much later than the one before."""
    node.odd, due, pass_on = True, {}, world.internet.tap

    def tap(stream, parts):
        if stream.host is node.host and (stream.remote == world.organiser.name) == to_organiser:
            if frame_name(parts) == frame:
                due[stream] = max(due.get(stream, 0.0), world.now) + seconds
            if due.get(stream, 0.0) >= world.now and frame_name(parts) != "ping":
                kept = [bytes(part) for part in parts]
                world.timeline.call_at(
                    due[stream], lambda: stream in node.host.streams and pass_on(stream, kept)
                )
                return
        pass_on(stream, parts)

    world.internet.tap = tap


def test_a_carrier_that_drips_loses_the_work_and_lengthens_no_plan():
    with carried_run(HOME._replace(reachable=6, chunks=24)) as run:
        world, usual = in_a_carried_run(run)
        dripper, planned, since = run.reducers[0], run.plan.seconds, world.now
        slow_down(world, dripper, "sealed", 1.5 * usual * run.plan.lanes / 24, to_organiser=False)
        world.await_rounds(16, within=300)
        seats = [commit.plan.seat_of(dripper.name) for commit in world.history(since)]
        assert 2 <= sum(seat.reduces is not None for seat in seats) <= 1 + STRIKES
        assert all(seat.samples for seat in seats)
        assert max(commit.plan.seconds for commit in world.history(since)) < 1.3 * planned
        assert not any(m.times_direct for m in run.organiser.member._coordinator._table.members.values())


def test_a_slower_carrier_that_keeps_to_the_plan_keeps_its_lane():
    scale = HOME._replace(volunteers=6, reachable=0, chunks=24, organiser=(MBIT, 60 * MBIT))
    with carried_run(scale) as run:
        carriers = [run.add(True, up=rate * MBIT) for rate in (12, 3)]
        run.until_grouped(within=300)
        run.world.await_rounds(8)
        assert set(run.reducers) == set(carriers)
        assert not run.organiser.member._coordinator._volunteers._conduct


def test_a_contributor_that_drags_out_the_trial_does_not_rule_carrying_out():
    with carried_run(HOME._replace(chunks=24)) as run:
        world = run.world
        world.await_rounds(3, within=300)
        laggard = next(node for node in run.volunteers if node.host.reach != "open")
        honest_tap = world.internet.tap
        slow_down(world, laggard, "data", run.plan.seconds / 25, to_organiser=True)
        run.until_grouped()
        world.internet.tap = honest_tap
        world.await_rounds(3, within=300)
        assert run.plan.carried


def test_a_listener_that_passes_its_volunteers_by_in_silence_pays_for_it(monkeypatch):
    with carried_run() as run:
        world, _ = in_a_carried_run(run)
        greedy, attempt = (
            next(n for n in run.volunteers if n.host.reach != "open"),
            LaneExchange._try_volunteer,
        )

        async def skip(exchange, *args):
            if exchange._mesh.me != greedy.name:
                await attempt(exchange, *args)

        greedy.odd = True
        monkeypatch.setattr(LaneExchange, "_try_volunteer", skip)
        world.until(lambda: world.told(greedy, "sits out"), within=120)
        assert not world.sent("complaint", by=greedy)
        assert not world.warned(BARRED)


def test_a_carriers_word_against_a_contributor_counts_for_nothing():
    with carried_run() as run:
        world, _ = in_a_carried_run(run)
        carrier, victim = run.reducers[0], next(n for n in run.volunteers if n.host.reach != "open")

        def accuse(stream, parts):
            attempt, lane = parse_message(parts[1]).attempt, run.plan.seat_of(carrier.name).reduces[1]
            stream.transmit(framed(Complaint(attempt=attempt, lane=lane, chunk=0, lacks=victim.name)))
            stream.transmit(parts)

        accusations = world.instead_of(carrier, "done", accuse, times=3)
        world.await_rounds(4)
        assert accusations.fired == 3
        assert run.plan.seat_of(victim.name).group == 1


def test_a_crowd_is_served_in_several_groups_from_excerpts_of_the_plan():
    with carried_run(Scale(70, 10, 2, organiser=(2 * MBIT, 20 * MBIT), link=(4 * MBIT, 20 * MBIT))) as run:
        run.world.until(lambda: run.organiser.head.epoch and run.plan.contributors > 64, within=600)
        figures = run.measure(2)
        assert run.plan.carried
        assert run.plan.groups > 1
        assert figures.counted > 0.9
        assert figures.sent < 70 / 4


@pytest.mark.parametrize("offset", [0, 11])
def test_a_storm(offset):
    assert any(commit.plan.carried for commit in simulate_public(FIRST_CARRIED_SEED + offset).world.commits)


@pytest.mark.parametrize(("codec", "reducers"), [("none", 0), ("topk:k=128,mean=senders", 20)])
def test_the_estimate_that_create_prints_has_every_contribution_reach_the_organiser(codec, reducers):
    layout = Layout(phases=((Section(numel=10_000_000, codec=codec),),))
    alone, helped = (estimate([layout], 0, Line(), Crowd(100, reducers * bool(n), n)) for n in (0, 20))
    uploads = 100 * size_of(layout, "none")
    assert uploads < helped.round_bytes < uploads + 8 * size_of(layout, "none", 100)
    assert uploads / Line().payload.down <= helped.round_seconds < alone.round_seconds / 3
