"""Rounds in which volunteers reduce, in the simulator. Its referee holds every replica to one state."""

import asyncio
from itertools import count, product
from random import Random
from unittest.mock import patch

import pytest

from benchmarks.liars import UNPROVEN, Liars
from collabopt.protocol.records import SMALL_RUN
from collabopt.swarm.allreduce.checks import AuditDraw
from collabopt.swarm.allreduce.lanes import LaneExchange
from collabopt.swarm.allreduce.sources import LaneSource
from collabopt.swarm.coordinator import cohorts, groups
from collabopt.swarm.coordinator.goodput import Size
from collabopt.swarm.environment import now
from collabopt.swarm.rpc.link import WireLink
from collabopt.swarm.rpc.probe import Bandwidth
from tests.sim.public import MBIT
from tests.sim.public_storms import FIRST_GROUPED_SEED, simulate_public
from tests.sim.scale import LIGHT, Scale, grouped_run, hang_up_on, two_lie


def without_a_failed_attempt(world, since):
    return not [event for event in world.events("retried") if event.time > world._dawn + since]


@pytest.mark.parametrize(
    "recipe",
    [
        {"aggregator": "mean"},
        {"codec": "int8"},
        {"codec": "auto", "overlap": True},
        {"fragments": 1, "turn": 2},
    ],
    ids=["exact_mean", "int8", "auto_overlap", "diloco"],
)
def test_volunteers_earn_a_share_and_take_the_load_off_the_organiser(recipe):
    with grouped_run(LIGHT, **recipe) as run:
        run.until_grouped()
        assert run.organiser.head.epoch <= 10
        figures = run.measure(4)
        assert run.plan.lanes >= 4
        assert figures.counted > 0.7
        assert figures.sent < 2.5
        assert figures.received < 5
        shares = run.volunteers[0].engine.last_round.shares
        assert sum(shares.values()) == pytest.approx(1)
        assert run.organiser.name not in shares
        assert not run.world.sent("complaint")
        assert not run.world.events("banned")


def test_the_organiser_has_work_long_before_the_uploads_have_ended():
    with grouped_run(LIGHT._replace(chunks=48, organiser=(4 * MBIT,) * 2), same_start=True) as run:
        run.until_grouped()
        world, since = run.world, run.world.now
        world.await_rounds(2)
        start = world.sent("start", since=since)[0].at
        first_result = world.sent("reduced", since=start)[0].at
        before = sum(frame.at < first_result for frame in world.sent("signed", since=start))
        assert before <= 2 * run.plan.lanes * run.plan.contributors, "of six chunks to each lane"


def test_groups_that_gain_nothing_are_tried_twice(monkeypatch):
    """Audits of everything bring each gradient to the organiser after all."""
    monkeypatch.setattr("collabopt.swarm.allreduce.checks.audit_chance", lambda *_: 1.0)
    slow = LIGHT._replace(reachable=3, link=(1.5 * MBIT,) * 2)
    with grouped_run(slow, same_start=True) as run:
        run.world.await_rounds(14)
        assert sum(bool(commit.plan.lanes) for commit in run.world.commits) == 2


def test_in_a_run_of_version_1_volunteers_deal_with_the_organiser_alone():
    with grouped_run(LIGHT._replace(volunteers=5, reachable=5, chunks=4), duty="none") as run:
        run.world.await_rounds(6)
        assert {frame.receiver for frame in run.world.sent("part")} == {run.organiser.name}


def test_only_those_who_accept_connections_reduce():
    with grouped_run(LIGHT._replace(reachable=3)) as run:
        closed = run.add(True, reach="closed")
        run.until_grouped()
        run.world.await_rounds(3)
        dialled = {frame.receiver for frame in run.world.sent("part")} - {run.organiser.name}
        assert dialled == {node.name for node in run.volunteers if node.host.reach == "open"}
        assert run.world.counted(closed, 0)


@pytest.mark.parametrize("fault", ["kill", "unplug"])
@pytest.mark.parametrize("after", ["reduced", "sealed"])
def test_a_reducer_that_is_lost_costs_its_lane_and_not_the_round(fault, after):
    with grouped_run(LIGHT._replace(chunks=16, reachable=4)) as run:
        world = run.world
        run.until_grouped()
        world.await_rounds(1)
        lost, since = run.reducers[0], world.now
        world.run(0.5)
        crash = world.after(lost, after, getattr(world, fault))
        world.await_rounds(3)
        assert crash.fired
        assert without_a_failed_attempt(world, since)
        assert world.sent("resume", since=since)
        world.goes_on(*(node for node in run.volunteers if node is not lost), rounds=1)


def test_in_a_lane_that_is_taken_over_the_wait_for_one_member_is_not_held_against_all():
    """The others are in mid-upload when it is cut off."""
    with grouped_run(LIGHT._replace(chunks=32, reachable=3, organiser=(MBIT,) * 2), same_start=True) as run:
        world = run.world
        run.until_grouped(within=900)
        world.await_rounds(1)
        lost, since = run.reducers[0], world.now
        mute = next(node for node in run.volunteers if node.host.reach != "open")
        mute.odd = True
        world.instead_of(mute, "resume", lambda *_: None)
        world.after(lost, "reduced", world.kill)
        world.await_rounds(2)
        assert world.history(since)[0].plan.seat_of(mute.name).missed
        assert without_a_failed_attempt(world, since)


@pytest.mark.parametrize("seed", [0, 1, 5])
def test_volunteers_whose_audits_fill_their_links_keep_their_lanes_when_another_is_lost(seed):
    scale = LIGHT._replace(chunks=32, reachable=3, organiser=(MBIT,) * 2)
    with grouped_run(scale, same_start=True, seed=seed) as run:
        world = run.world
        run.until_grouped(within=900)
        world.await_rounds(1)
        since = world.now
        world.after(run.reducers[0], "reduced", world.kill)
        world.await_rounds(1)
        assert world.history(since)[0].plan.volunteers_reduce and without_a_failed_attempt(world, since)


def test_a_volunteer_that_keeps_its_own_lane_open_cannot_hold_up_one_that_is_taken_over():
    with grouped_run(Scale(10, 2, 32, link=(20 * MBIT,) * 2), same_start=True) as run:
        world = run.world
        run.until_grouped(within=600)
        world.await_rounds(1)
        (lost, slow), plan = run.reducers, run.plan
        slow.odd = True

        def fault(_):
            world.kill(lost)
            slow.host.up /= 20

        world.after(lost, "reduced", fault)
        alone = run.scale.volunteers * run.scale.gradient_bytes / run.organiser.host.down
        assert world.await_rounds(1) < 2 * (plan.seconds + plan.slack) + alone
        assert run.plan.seat_of(slow.name).missed


def test_a_volunteer_that_most_of_its_group_must_leave_gets_the_strike_and_nobody_is_in_dispute():
    with grouped_run(LIGHT) as run:
        world = run.world
        run.until_grouped()
        world.await_rounds(1)
        mute, epoch = run.reducers[0], run.organiser.head.epoch
        mute.odd = True
        world.instead_of(mute, "sealed", lambda stream, _: stream.reset(), times=len(run.volunteers))
        world.await_rounds(2)
        assert len({frame.sender for frame in world.sent("complaint")}) > len(run.volunteers) / 2
        assert run.plan.parent.epoch == epoch + 1 and mute not in run.reducers
        assert [seat.contact.id for seat in run.plan.members_of(0)] == [run.organiser.name]


def test_a_silent_contributor_is_cut_off_and_no_volunteer_is_blamed():
    with grouped_run(LIGHT._replace(reachable=5)) as run:
        world = run.world
        run.until_grouped()
        world.await_rounds(1)
        mute, since = next(node for node in run.volunteers if node.host.reach != "open"), world.now
        held = world.instead_of(mute, "signed", lambda stream, parts: world.freeze(mute, 4.0))
        world.await_rounds(4)
        assert held.fired
        assert any(seat.missed for commit in world.history(since) for seat in commit.plan.seats)
        assert without_a_failed_attempt(world, since)
        assert not run.organiser.member._coordinator._volunteers._conduct


@pytest.mark.parametrize("lie", UNPROVEN)
def test_one_that_keeps_failing_its_group_may_not_reduce_and_is_told(lie):
    with Liars() as liars, grouped_run(LIGHT) as run:
        world = run.world
        chosen = two_lie(run, liars, lie)
        last = run.organiser.head.epoch + 20
        world.until(
            lambda: len(world.warned("may not reduce for others")) == 2 or run.organiser.head.epoch > last,
            300,
        )
        assert world.warned("may not reduce for others") == {node.name for node in chosen}
        world.await_rounds(2)
        assert run.reducers
        assert not set(run.reducers) & set(chosen)
        assert not world.events("banned")
        assert not world.warned("its link needs"), "a probe that queued behind a round costs no seat"


@pytest.mark.parametrize(("pause", "keeps_lane"), [(3.0, True), (4.5, False)])
def test_a_lane_that_comes_in_bursts_is_taken_over_only_if_that_is_quicker(pause, keeps_lane):
    with grouped_run(Scale(12, 3, 24, organiser=(2 * MBIT,) * 2, link=(8 * MBIT, 40 * MBIT))) as run:
        world = run.world
        run.until_grouped(within=300)
        world.await_rounds(1)
        busy, since = run.reducers[0], world.now
        pauses = world.after(busy, "reduced", lambda _: world.freeze(busy, pause), times=3)
        world.await_rounds(1)
        assert pauses.fired >= 2
        assert bool(world.sent("reroute", since=since)) != keeps_lane


def test_one_member_cannot_have_an_honest_reducer_barred_or_banned():
    with grouped_run(LIGHT._replace(reachable=7)) as run:
        world = run.world
        run.until_grouped()
        accuser = next(node for node in run.volunteers if node.host.reach != "open")
        accuser.odd, victim = True, run.reducers[0]

        def withhold_from_one(stream, parts):
            if stream.remote != victim.name:
                stream.transmit(parts)

        withheld = world.instead_of(accuser, "signed", withhold_from_one, times=float("inf"))
        world.await_rounds(20)
        assert withheld.fired
        seats = [seat for commit in world.history()[-12:] if (seat := commit.plan.seat_of(accuser.name))]
        assert {seat.group for seat in seats} == {0, 1}
        assert not world.warned("may not reduce")
        assert not world.events("banned")


@pytest.mark.parametrize("reconnects", [False, True], ids=["stays", "reconnects"])
def test_nor_can_one_that_hangs_up_on_it_under_a_mean(reconnects):
    with grouped_run(LIGHT._replace(reachable=7), aggregator="mean") as run:
        world = run.world
        run.until_grouped()
        accuser = next(node for node in run.volunteers if node.host.reach != "open")
        accuser.odd, victim = True, run.reducers[0]
        world.instead_of(accuser, "signed", hang_up_on(victim), times=float("inf"))
        for _ in range(10):
            if reconnects:  # so that it always seems a newcomer
                world.cut(accuser, run.organiser)
            world.await_rounds(3 if reconnects else 2)
        assert len(world.sent("reroute", to=accuser)) >= 3
        assert not world.warned("may not reduce")


def test_a_volunteer_that_omits_cannot_take_a_round_below_min_peers():
    with Liars() as liars, grouped_run(LIGHT, min_peers=8) as run:
        two_lie(run, liars, "omits")
        since = run.world.now
        run.world.await_rounds(3)
        assert liars.told.total()
        assert without_a_failed_attempt(run.world, since)


def test_a_volunteer_that_leaves_out_the_only_spare_member_still_cannot_drip():
    with Liars() as liars, grouped_run(LIGHT, min_peers=7) as run:
        world = run.world
        run.until_grouped()
        liar = run.reducers[0]
        liars.lies[liar.name] = "omits"

        def hang_up_and_drip(stream, _):
            stream.reset()
            world.instead_of(liar, "resume", lambda *_: None, times=2)

        hung_up = world.instead_of(liar, "reduced", hang_up_and_drip, skip=1)
        world.until(lambda: hung_up.fired)
        world.await_rounds(2)
        assert world.longest_pause(hung_up.fired_at) < 15


def test_a_member_whose_upload_slows_down_in_a_group_loses_its_seat(monkeypatch):
    """Without audits, whose draws move three rounds by a quarter."""
    monkeypatch.setattr("collabopt.swarm.allreduce.checks.audit_chance", lambda *_: 0.0)
    with grouped_run(LIGHT._replace(reachable=6)) as run:
        world = run.world
        run.until_grouped()
        usual = run.measure(3)
        slow = next(node for node in run.volunteers if node.host.reach != "open")
        slow.host.up /= 25
        world.until(lambda: world.told(slow, "Mbit/s", "needs") or world.told(slow, "sits out"), within=45)
        assert run.measure(3).round_seconds < 1.15 * usual.round_seconds


def test_a_direct_member_that_holds_up_every_lane_is_cut_off_soon_after_the_planned_time():
    with grouped_run(LIGHT._replace(reachable=6)) as run:
        world = run.world
        run.until_grouped()
        plain = next(node for node in run.volunteers if node.host.reach != "open")

        def was_direct_and_cut(commit):
            seat = commit.plan.seat_of(plain.name)
            return commit.plan.lanes and seat and not seat.group and seat.missed

        [state] = [m for m in run.organiser.member._coordinator._table.members.values() if m.id == plain.name]
        state.direct_rounds = 4
        world.instead_of(plain, "resume", lambda *_: None, times=float("inf"))
        world.until(lambda: was_direct_and_cut(world.commits[-1]))
        plan, began = world.commits[-1].plan, world.sent("start")[-1].at
        assert world.commits[-1].at - began < 2 * plan.seconds + 3 * plan.slack


def test_what_a_volunteer_is_told_of_a_round_does_not_grow_with_the_run():
    crowd = Scale(SMALL_RUN + 16, 12, 4, organiser=(8 * MBIT,) * 2, link=(8 * MBIT,) * 2, batch_seconds=1.0)
    with grouped_run(crowd, same_start=True) as run:
        world = run.world
        world.until(
            lambda: run.organiser.head.epoch and run.plan.groups > 1 and len(run.plan.seats) > 40, 200
        )
        since = world.now
        world.after(run.volunteers[1], "signed", world.kill)
        world.await_rounds(2)
        assert any(seat.missed for commit in world.history(since) for seat in commit.plan.seats)
        plain = run.volunteers[2]
        sizes = [
            frame.size for name in ("start", "commit") for frame in world.sent(name, to=plain, since=since)
        ]
        assert max(sizes) < len(run.plan.packed) / 5
        assert not world.sent("roster", to=plain, since=since)
        world.until(lambda: plain.head == run.organiser.head)


def test_in_a_crowd_heartbeats_are_rarer_and_a_lost_volunteer_is_still_found():
    with grouped_run(Scale(SMALL_RUN + 2, 2, 1, batch_seconds=60.0), same_start=True) as run:
        world, lost = run.world, run.volunteers[1]
        world.run(40)
        pings, ping = [], WireLink.ping
        with patch.object(WireLink, "ping", lambda link: (pings.append(link.remote), ping(link))):
            world.run(10)
        assert pings.count(lost.name) == 10
        assert pings.count(run.organiser.name) == 10 * len(run.volunteers)
        world.unplug(lost)
        world.run(6)
        assert [event.peer for event in world.events("lost")] == [lost.name]


def test_in_a_crowd_quick_batches_are_reported_once_a_second():
    crowd = Scale(SMALL_RUN + 2, 2, 1, batch_seconds=0.25)
    with grouped_run(crowd, same_start=True, target=4000) as run:
        world = run.world
        world.await_rounds(1)
        since = world.now
        world.await_rounds(1)
        assert 4000 <= run.plan.samples < 1.2 * 4000
        assert len(world.sent("progress", since=since)) < run.plan.samples / 4 / 2, "one for two batches"


CROWD = Scale(68, 16, 4, organiser=(MBIT,) * 2, link=(4 * MBIT, 20 * MBIT), batch_seconds=1.0)


def test_in_a_crowd_a_lost_peer_costs_little_and_a_lost_lane_sends_only_its_group_to_the_root(
    monkeypatch,
):
    monkeypatch.setattr(AuditDraw, "pieces", lambda *_: ())  # each audit moves a commit by seconds, by chance
    with grouped_run(CROWD, same_start=True, target=16) as run, patch.object(groups, "LARGEST_GROUP", 16):
        world = run.world
        world.until(lambda: run.organiser.head.epoch and run.plan.has_many_groups, within=400)
        usual = run.measure(3)
        plain = next(node for node in run.volunteers if node.host.reach != "open")
        world.after(plain, "ready", world.unplug)
        assert world.await_rounds(1) < usual.round_seconds + 1.5
        assert plain.name not in world.commits[-1].samples

        since = world.now
        world.after(None, "reduced", world.unplug)
        world.await_rounds(1)
        assert run.plan.has_many_groups
        world.await_rounds(1)
        group = {frame.receiver for frame in world.sent("reroute", since=since)}
        resumed = {frame.sender for frame in world.sent("resume", to=run.organiser, since=since)}
        assert resumed and resumed <= group and len(group) <= 18
        results = world.sent("sealed", by=run.organiser, since=since)
        to_the_group = {frame.at for frame in results if frame.receiver in resumed}
        to_volunteers = {frame.at for frame in results if frame.receiver not in group}
        assert to_the_group - to_volunteers, "those who pass a result on are sent it first"


def test_in_a_crowd_the_uploads_for_a_lost_lane_do_not_hold_up_the_other_lanes(monkeypatch):
    def results_of_a_round():
        since = world.now
        world.await_rounds(1)
        began = world.sent("start", since=since)[0].at
        return [frame.at - began for frame in world.sent("sealed", by=run.organiser, since=began)]

    monkeypatch.setattr(AuditDraw, "pieces", lambda *_: ())
    with grouped_run(CROWD, same_start=True, target=16) as run, patch.object(groups, "LARGEST_GROUP", 16):
        world = run.world
        world.until(lambda: run.organiser.head.epoch and run.plan.has_many_groups, within=400)
        usual, since = results_of_a_round(), world.now
        world.after(run.reducers[0], "magnitude", world.kill)
        assert min(results_of_a_round()) < 1.25 * max(usual), "the first lane ends about when all usually do"
        assert run.plan.has_many_groups and world.sent("resume", since=since)
        assert len(world.commits[-1].samples) >= len(run.volunteers) - 1


@pytest.mark.parametrize("early", [0, 1])
def test_a_group_that_the_root_has_made_wait_is_not_cut_off_as_late(monkeypatch, early):
    """Its volunteer dies just before it would lose its lane, while another lane's audit stays open.

    An `early` member has gone to the root at once. Its wait must not use up the group's.
    """

    async def die_late(source, link, volunteer, claim):
        if (source.group, source.share.start) == (1, 0):
            plan = source._round.plan
            await asyncio.sleep(source.members.began + 1.5 * (plan.seconds + plan.slack) - now())
            world.timeline.call_later(0, world.kill, world.nodes[volunteer.contact.id])
            await asyncio.Future()
        await take_claim(source, link, volunteer, claim)

    async def audit_late(source, link, index):
        plan = source._round.plan
        await asyncio.sleep(source.members.began + 2.2 * plan.seconds + 2 * plan.slack - now())
        await audit(source, link, index)

    async def try_unless_early(exchange, lane, volunteer):
        seat = exchange._seat
        if (seat.group, lane) != (1, 0) or seat.reduces or next(members) >= early:
            await try_volunteer(exchange, lane, volunteer)

    members = count()
    take_claim, audit, try_volunteer = LaneSource._take_claim, LaneSource._audit, LaneExchange._try_volunteer
    monkeypatch.setattr(AuditDraw, "pieces", lambda *_: ())
    slow = CROWD._replace(reachable=34, organiser=(MBIT / 4,) * 2, link=(MBIT / 2, 5 * MBIT))
    with grouped_run(slow, same_start=True, target=16) as run, patch.object(groups, "LARGEST_GROUP", 16):
        world = run.world
        world.until(lambda: run.organiser.head.epoch and run.plan.has_many_groups, within=4000)
        world.await_rounds(1, 2000)
        monkeypatch.setattr(AuditDraw, "pieces", lambda _, *chunk: (0,) if chunk == (2, 1) else ())
        monkeypatch.setattr(LaneSource, "_take_claim", die_late)
        monkeypatch.setattr(LaneSource, "_audit", audit_late)
        monkeypatch.setattr(LaneExchange, "_try_volunteer", try_unless_early)
        since = world.now
        world.await_rounds(1, 2000)
        asked, answered = (world.sent("resume", since=since, **{way: run.organiser}) for way in ("to", "by"))
        assert answered[early].at - asked[early].at > run.plan.seconds / 4
        assert sum(bool(seat.missed) for seat in run.plan.seats) == 1


def test_in_a_crowd_a_volunteer_that_loses_power_is_not_waited_for_until_it_counts_as_gone():
    with grouped_run(CROWD._replace(reachable=34, batch_seconds=4.0), same_start=True, target=16) as run:
        world = run.world
        run.until_grouped(within=600)
        world.await_rounds(1)
        answered, late = run.reducers[0], next(node for node in run.volunteers if node.host.reach != "open")
        world.after(answered, "ready", lambda node: world.timeline.call_later(0.1, world.unplug, node))
        world.instead_of(
            late, "ready", lambda stream, parts: world.timeline.call_later(3, stream.transmit, parts)
        )
        world.await_rounds(1)
        assert run.plan.lanes and not run.plan.seat_of(answered.name).reduces

        world.await_rounds(1)
        since, doomed = world.now, run.reducers[-1]
        world.after(doomed, "magnitude", world.unplug)
        world.await_rounds(2)
        [gone] = (event.time - world._dawn for event in world.events("lost") if event.peer == doomed.name)
        assert world.sent("reroute", since=since)[0].at < gone - 1


@pytest.mark.parametrize("offset", [0, 11, 122])
def test_a_storm_in_groups(offset):
    """In the last, a volunteer with a lane of one chunk drips its answer to an audit."""
    assert any(commit.plan.lanes for commit in simulate_public(FIRST_GROUPED_SEED + offset).world.commits)


@pytest.mark.parametrize(("late", "counted"), [(5, 8), (3, 5)])
def test_a_call_that_most_get_late_waits_for_them_but_not_for_a_few(late, counted):
    with grouped_run(LIGHT, target=4) as run:
        world = run.world
        run.until_grouped()
        world.await_rounds(1)
        names, delay = {node.name for node in run.volunteers[:late]}, 2 * run.plan.slack

        def queue(stream, parts):
            world.timeline.call_later(delay * (stream.remote in names), stream.transmit, parts)

        calls = world.instead_of(run.organiser, "call", queue, times=8)
        world.until(lambda: calls.fired)
        world.await_rounds(1)
        assert run.plan.contributors == counted


# The arithmetic


def test_however_slow_the_organiser_a_hundred_get_groups_enough_to_outvote_one():
    load = groups.Load(100, 100, 0, Size(6e5, 6e5), 5, MBIT)
    assert groups.best_shape(load, [Bandwidth(20 * MBIT, 100 * MBIT)] * 50).groups == 3


def test_a_thousand_are_put_into_groups_of_a_few_dozen_with_a_reducer_for_each_lane():
    load = groups.Load(1000, 1000, 0, Size(6e5, 6e5), 5, 20 * MBIT)
    shape = groups.best_shape(load, [Bandwidth(20 * MBIT, 100 * MBIT)] * 200)
    assert shape.lanes >= 3
    assert 16 <= shape.groups <= 40
    assert shape.seconds < 30
    peers = [str(number) for number in range(1000)]
    arranged = groups.arrange(shape, peers, [], peers[: shape.groups * shape.lanes], 1.0)
    sizes = [list(arranged.group_of.values()).count(group) for group in range(1, shape.groups + 1)]
    assert max(sizes) - min(sizes) <= 1
    assert set(arranged.reduces.values()) == set(product(range(1, shape.groups + 1), range(shape.lanes)))


def test_a_slow_volunteer_is_given_no_lane():
    fast, slow = Bandwidth(1e6, 1e6), Bandwidth(1e4, 1e6)
    assert (
        groups.best_shape(groups.Load(8, 8, 0, Size(1e6, 1e6), 64, 1e6), [fast] * 6 + [slow] * 2).lanes == 6
    )


def test_cohorts_give_everyone_turns_and_rounds_keep_their_size():
    random, members = Random(0), [cohorts.Waiter(False, 0.0, False)] * 50
    served = set()
    for _ in range(5 * 20):  # minutes, for five of the longest turns
        waiting = cohorts.waiting(members, 10 * random.uniform(0.95, 1.05), round_seconds=20)
        assert 9 <= len(members) - len(waiting) <= 13
        served |= set(range(50)) - waiting
        members = [
            cohorts.Waiter(i not in waiting, m.seconds + 60 if m.seated == (i not in waiting) else 0.0, False)
            for i, m in enumerate(members)
        ]
    assert len(served) == 50


def test_a_cohort_in_groups_grows_though_its_rounds_are_long():
    upload, seated, exchange = 13.0, 16, 65.0
    assert cohorts.room(exchange / seated, 1.0, upload, 1, in_groups=True) > 2 * seated


def test_the_turns_of_those_who_came_together_end_apart():
    members = [cohorts.Waiter(index < 32, 1.1 * cohorts.TURN_SECONDS, False) for index in range(100)]
    assert 0 < len(cohorts.waiting(members, 32, round_seconds=1) & set(range(32))) <= 8


def test_with_nobody_reachable_a_crowd_takes_turns_and_is_told(monkeypatch):
    for name, value in {
        "LONGEST_EXCHANGE": 2.0,
        "FIRST_COHORT": 8,
        "TURN_SECONDS": 0,
        "TURN_ROUNDS": 5,
    }.items():
        monkeypatch.setattr(cohorts, name, value)
    with grouped_run(Scale(16, 0, 1, organiser=(MBIT / 2,) * 2), same_start=True, target=24) as run:
        world = run.world
        world.until(lambda: all(world.counted(node, 0) for node in run.volunteers), 200)
        assert max(len(commit.samples) for commit in world.commits) <= 11
        assert len(world.warned("waits for its turn")) >= 8
