"""Rounds that go on without a contributor, and what each commit then says. All times are virtual."""

import asyncio
from itertools import pairwise
from math import inf

import numpy
import pytest
import torch

from collabopt.codecs import Int4
from collabopt.optim.exchange.base import Extras, Vector, VectorSource
from collabopt.optim.exchange.chunked import Chunked
from collabopt.optim.state.optimizer_state import Hyperparameters, Schedule
from collabopt.swarm.allreduce.chunks import size_of
from collabopt.swarm.coordinator import planner
from collabopt.swarm.coordinator.goodput import Candidate, Conditions, Size, fit, left_out
from collabopt.swarm.coordinator.timing import RoundTimer
from collabopt.swarm.rpc.probe import Bandwidth
from tests.sim.public import MBIT, PublicWorld
from tests.sim.recipe import Recipe
from tests.sim.world import World


def public_world(volunteers, *, chunk=2048, seed=0, **recipe):
    recipe = {"aggregator": "centered_clip", "values": 40_000, "target": 8 * volunteers} | recipe
    return PublicWorld(seed, Recipe(**recipe), chunk=chunk)


def break_its_upload(world, node, *, after_chunks, times=1):
    """Returns the fault, which loses that chunk and the rest of the part, in so many rounds."""
    sent, epochs = {}, set()

    def lose(stream, parts):
        sent[stream] = sent.get(stream, 0) + 1
        if sent[stream] > after_chunks and len(epochs) < times:
            epochs.add(len(world.sent("start", to=node)))
            stream.close()
        else:
            stream.transmit(parts)

    world.instead_of(node, "data", lose, times=inf)
    return epochs


def amended(world, node):
    return [(c, seat) for c in world.commits if (seat := c.plan.seat_of(node.name)) and seat.missed]


def test_a_commit_says_how_far_each_counted_and_error_feedback_follows_that():
    with public_world(4, codec="int4", chunk=4096) as world:
        _, (cut, other, *_) = world.open_run(4)
        world.until(lambda: cut.head == world.organiser.head and not cut.engine.shared.called)
        exchange = cut.engine.method.exchanges[0]
        before = exchange.memory["residual"].clone()
        fired = break_its_upload(world, cut, after_chunks=5)
        world.until(lambda: amended(world, cut))
        [(commit, seat)] = amended(world, cut)
        world.until(lambda: cut.head == commit.head, within=2)

        chunks = exchange.layout.chunks[0]
        assert fired and seat.missed == ((5, len(chunks)),)
        assert 0 < seat.samples <= commit.samples[other.name] * 0.6
        assert commit.head.samples == commit.plan.parent.samples + sum(commit.samples.values())
        after, edge = exchange.memory["residual"], chunks[5].start
        assert torch.equal(after[edge:], before[edge:]) and not torch.equal(after[:edge], before[:edge])
        assert not world.sent("abort", to=other)
        world.until(lambda: cut.name in world.commits[-1].samples and world.commits[-1] is not commit)


def test_a_mean_that_keeps_losing_contributors_takes_the_uploads_first_and_stays_exact():
    """The referee checks each mean against the batches that its plan names."""
    with public_world(6, aggregator="mean") as world:
        _, (steady, *shaky) = world.open_run(6)
        for node in shaky[:3]:
            fired = break_its_upload(world, node, after_chunks=3)
            world.until(lambda fired=fired: fired)
        world.await_rounds(2)
        [(commit, seat)] = amended(world, shaky[2])
        assert commit.plan.upload_first and seat.samples == 0 and steady.name in commit.samples
        assert len(world.sent("abort", to=steady)) == 2
        world.await_rounds(6)
        assert not world.commits[-1].plan.upload_first


def test_when_uploads_come_first_results_go_in_turn_so_that_work_begins_sooner(monkeypatch):
    monkeypatch.setattr(RoundTimer, "loses_contributors", True)

    def measure(share):
        monkeypatch.setattr(planner, "STAGGER_SHARE", share)
        with public_world(6, aggregator="mean", target=288) as world:
            organiser, _ = world.open_run(6, batch_seconds=0.5)
            size = size_of(organiser.engine.replica.spec.layouts[0], "none")
            organiser.host.up, organiser.host.down = size / 2, 3 * size
            world.await_rounds(4, within=180)  # The first rounds on these links are planned for faster ones.
            span = world.measure(40)
            assert world.commits[-1].plan.upload_first and len(world.commits[-1].samples) == 6
            return span

    in_turn, together = measure(planner.STAGGER_SHARE), measure(0.0)
    assert in_turn.round_seconds <= together.round_seconds
    assert in_turn.samples_per_second > 1.2 * together.samples_per_second


def test_a_robust_run_with_no_owner_goes_on_without_one_that_reduces_nothing():
    with World(recipe=Recipe(aggregator="clip", values=4000), chunk=256) as world:
        first, *_ = world.start(3)
        hidden = world.add(reach="outbound")
        world.train()
        since, crash = world.now, world.after(hidden, "data", world.kill, skip=4)
        world.until(lambda: crash.fired)
        world.train()
        assert amended(world, hidden) and not world.sent("abort", by=first, to=world.live[1], since=since)


def test_a_slow_uplink_sends_fewer_bits_and_still_counts():
    with public_world(4, codec="auto", chunk=4096) as world:
        _, volunteers = world.open_run(4, up=4 * MBIT, batch_seconds=1)
        usual = world.measure(15)
        assert {seat.codec for seat in world.commits[-1].plan.seats} == {"none"}
        world.leave(volunteers.pop())
        slow = world.add_volunteer(up=0.4 * MBIT, batch_seconds=1)
        world.run(15)
        since, span = world.now, world.measure(20)
        plan = world.commits[-1].plan
        assert plan.seat_of(slow.name).codec == "int4" and plan.codec == "none"
        assert {plan.seat_of(node.name).codec for node in volunteers} == {"none"}
        assert world.counted(slow, since) == span.rounds and span.round_seconds < 1.5 * usual.round_seconds


def test_a_thin_uplink_is_given_time_for_the_acknowledgements_of_its_download():
    """The simulator sends none. On a real link they made such a member a quarter late, until it sat out."""
    with public_world(4, codec="auto", chunk=4096) as world:
        world.open_run(3, up=4 * MBIT, batch_seconds=1)
        slow = world.add_volunteer(up=0.4 * MBIT, batch_seconds=1)
        world.until(lambda: (seat := world.commits[-1].plan.seat_of(slow.name)) and seat.codec == "int4")
        world.await_rounds(3)
        layout = slow.engine.method.spec.layouts[0]
        sent = size_of(layout, "int4") + size_of(layout, "none") * 66 / 1448
        assert 1 < world.commits[-1].plan.seconds / (sent / slow.host.up) < 1.3


def test_the_member_whose_result_comes_last_still_counts_in_the_next_round():
    with public_world(4, target=8) as world:
        world.open_run(3, batch_seconds=0.05)
        last = world.add_volunteer(batch_seconds=0.05, down=8 * MBIT, delay=0.0001)
        world.run(5)
        lock = last.engine.shared.lock
        wake = lock.notify_all  # A real trainer takes time to wake and to apply a commit.
        lock.notify_all = lambda: asyncio.get_running_loop().call_later(0.015, wake)
        since, span = world.now, world.measure(10)
        assert world.counted(last, since) == span.rounds


def test_a_member_whose_batch_takes_a_little_longer_than_the_grace_still_counts():
    with public_world(4, target=8, chunk=8192) as world:
        _, (last, *_) = world.open_run(4, batch_seconds=0.2, up=MBIT)
        last.host.down, last.batch_seconds = MBIT, 0.34  # its result comes last, too
        world.run(10)
        since, span = world.now, world.measure(10)
        assert world.counted(last, since) == span.rounds


def test_a_newcomer_whose_downlink_barely_keeps_up_gets_into_the_rounds():
    with public_world(3, chunk=8192) as world:
        world.open_run(3, batch_seconds=0.2, up=MBIT)
        newcomer = world.add_volunteer(batch_seconds=0.2, up=MBIT, down=MBIT)
        world.until(lambda: world.counted(newcomer, 0.0), within=30)
        assert not world.told(newcomer, "sits out")


def test_a_contribution_of_one_chunk_is_given_time_to_go_up_and_then_come_down():
    with public_world(2, values=8000, chunk=1 << 15) as world:
        world.open_run(1, batch_seconds=1, up=6000, down=60_000)
        slow = world.add_volunteer(batch_seconds=1, up=6000, down=6000)
        world.run(60)
        since, span = world.now, world.measure(60)
        assert world.counted(slow, since) == span.rounds


def test_one_that_follows_rounds_and_is_never_in_time_is_told():
    with public_world(2) as world:
        world.open_run(2)
        late = world.add_volunteer(batch_seconds=60)
        world.until(lambda: world.told(late, "has been in time"), within=20)
        assert not world.counted(late, 0.0)


def test_a_newcomer_does_not_queue_behind_a_probe_that_is_never_answered():
    with public_world(2) as world:
        world.open_run(2)
        fault = world.instead_of(world.add_volunteer(), "probe", lambda *_: None, times=inf)
        world.until(lambda: fault.fired)
        began, newcomer = world.now, world.add_volunteer()
        assert world.until(lambda: newcomer.joined) < 4
        world.run(10)
        assert sum(b.at - a.at > 2 for a, b in pairwise(world.history(began - 2))) <= 1


@pytest.mark.parametrize("seed", [0, 6], ids=["before its pause", "after it"])
def test_one_late_batch_does_not_cap_a_lone_volunteers_whole_round(seed):
    with public_world(4, chunk=1 << 15, seed=seed) as world:
        _, (_, other) = world.open_run(2, batch_seconds=1)
        other.pause, other.batch = 20.0, 1
        world.run(15)  # it is no longer taken to be at work, so the call does not count on it
        replica, since = other.engine.replica, world.now
        work, seal = replica.work, replica.seal

        def show_its_samples():
            if offer := seal():
                replica.work = work
            return offer

        replica.work, replica.seal = lambda: work()._replace(samples=0, due=False), show_its_samples
        world.await_rounds(3)
        assert world.counted(other, since)
        assert min(commit.plan.samples for commit in world.history(since)) >= world.recipe.target
        assert not world.sent("abort", since=since)


def test_a_link_that_mends_gets_its_seat_back():
    with public_world(3) as world:
        world.open_run(3)
        slow = world.add_volunteer(up=0.1 * MBIT)
        world.until(lambda: world.told(slow, "needs", "and has 0.1"), within=30)
        slow.host.up = 100 * MBIT
        world.until(lambda: slow.name in world.commits[-1].samples, within=60)


def test_min_peers_seats_a_slow_link_and_frees_the_seat_when_others_come():
    with public_world(3, min_peers=3) as world:
        world.add_organiser()
        *_, slow = (world.add_volunteer(up=rate * MBIT) for rate in (100, 100, 0.1))
        world.await_rounds(2)
        assert slow.name in world.commits[-1].samples and not world.told(slow, "needs")
        world.add_volunteer()
        world.until(lambda: world.told(slow, "needs"), within=60)


def test_a_coordinator_that_volunteers_cannot_dial_hands_over():
    with public_world(3, values=64) as world:
        organiser, volunteers = world.open_run(3)
        deputy = world.add_deputy(follows=True)
        world.until(lambda: deputy.joined)
        world.kill(organiser)
        world.until(lambda: deputy.roster[0] == deputy.name)
        world.organiser = world.restart(organiser)
        world.until(lambda: world.organiser.joined)
        assert world.organiser.roster[0] == deputy.name
        world.goes_on(*volunteers, within=30)


def test_a_liar_that_is_left_alone_is_bound_by_the_recent_rounds():
    with public_world(4, values=64, target=8) as world:
        organiser, (liar, *honest) = world.open_run(4)
        world.await_rounds(5)
        largest = numpy.abs(organiser.model.flat()).max()
        for node in honest:
            world.leave(node)
        world.run(1)
        liar.gradient_factor = 1e6
        world.await_rounds(2)
        assert world.commits[-1].samples.keys() == {liar.name}
        assert numpy.abs(organiser.model.flat()).max() < 10 * largest


def test_the_organisers_schedule_holds_while_its_own_loop_is_busy():
    with public_world(2, values=64, decay=0.9) as world:
        owner = world.add(batch_seconds=60)
        world.until(lambda: owner.joined)
        world.goes_on(world.add_volunteer(), world.add_volunteer(), rounds=10, within=50)
        assert owner.engine.shared.applied.epoch == 0
        slot = world.commits[0].plan.hyperparameters.index(0.1)
        rates = [commit.plan.hyperparameters[slot] for commit in world.commits]
        assert rates == pytest.approx([0.1 * 0.9**epoch for epoch in range(len(rates))])


def test_a_listener_that_gets_its_result_rounds_late_catches_up():
    with public_world(3) as world:
        _, (sleeper, *_) = world.open_run(4)
        nap = world.after(
            sleeper, "part", lambda _: world.timeline.call_later(0.02, world.freeze, sleeper, 4)
        )
        world.run(8)
        assert nap.fired
        world.goes_on(sleeper, within=60)


def test_a_member_in_debt_that_min_peers_needs_is_started_again():
    with public_world(2, values=64, min_peers=3) as world:
        organiser, (late, *_) = world.open_run(3)

        def dawdle(stream, parts):
            world.timeline.call_later(1.3, stream.transmit, [bytes(part) for part in parts])

        world.instead_of(late, "ready", dawdle, times=25)
        world.until(lambda: world.told(late, "sits out"))
        world.await_rounds(5, within=30)
        assert late.name in world.commits[-1].samples and organiser.alive


def test_one_that_never_arrives_takes_nobodys_seat():
    with public_world(2, values=20_000, min_peers=2) as world:
        world.add_organiser()
        world.add_volunteer()
        slow = world.add_volunteer(up=0.2 * MBIT)
        world.await_rounds(3)
        lie = world.lie(world.add_volunteer(odd=True), "progress", standing="joining")
        world.await_rounds(6, within=60)
        assert lie.fired and not world.told(slow, "left out")


def test_a_claimed_speed_buys_a_slow_link_no_seat():
    with public_world(6, values=20_000) as world:
        world.open_run(3)
        usual = world.measure(15)
        liar = world.add_volunteer(odd=True, batch=1, up=0.45 * MBIT)
        lie = world.lie(liar, "progress", batch_samples=1000)
        world.run(15)
        assert lie.fired and world.measure(30).samples_per_second > 0.9 * usual.samples_per_second


def test_one_that_only_seems_to_work_does_not_hold_up_a_lone_volunteer():
    with public_world(1, values=64) as world:
        world.open_run(1)
        usual = world.measure(10)
        liar = world.add_volunteer(odd=True)
        lie = world.lie(liar, "progress", samples=0, due=False)
        world.lie(liar, "ready", samples=0)
        world.run(20)
        assert lie.fired and world.measure(60).samples_per_second > 0.8 * usual.samples_per_second


def test_a_follower_cannot_take_the_other_reducers_shares_away():
    with public_world(3) as world:
        world.open_run(3)
        world.add("deputy", trusted=True, follows=True)
        lie = world.lie(world.add_volunteer(odd=True, follows=True), "reach", reached=False)
        world.run(20)
        assert lie.fired and sum(seat.share > 0 for seat in world.commits[-1].plan.seats) == 2


def test_a_round_that_has_lost_most_of_its_samples_is_tried_again():
    with public_world(4, target=200) as world:
        world.open_run(3)
        large = world.add("large", trusted=True, reach="outbound", batch=400)
        world.until(lambda: large.name in world.commits[-1].samples)
        crash = world.after(large, "ready", lambda node: world.after(node, "magnitude", world.kill))
        world.await_rounds(3)
        assert crash.fired and not large.alive
        assert all(commit.plan.samples >= 100 for commit in world.commits) and not amended(world, large)


def test_one_that_holds_most_of_the_samples_and_keeps_hanging_up_sits_out():
    with public_world(3, target=100, chunk=1 << 15, values=64) as world:
        organiser, _ = world.open_run(3, delay=0.1)  # it has gone before a reducer waits for it
        large = world.add_volunteer(batch=400, token=world.token(weight=8))

        def hang_up_at_the_plan(stream, parts):
            stream.transmit(parts)
            if stream.remote == large.name and large.engine.shared.sealed:
                world.cut(large, organiser)

        world.instead_of(organiser, "start", hang_up_at_the_plan, times=inf)
        world.until(lambda: world.told(large, "sits out"), within=30)
        assert len(world.sent("join", by=large)) > 1


def test_error_feedback_stays_whole_when_others_are_cut_off():
    """What a peer has given and what it still owes add up to its part of the mean, at its real weight."""
    exchange = Chunked(Int4(), "mean", 4096, Extras(0, 0), torch.device("cpu"))
    gradient, old = torch.randn(2, 4096, generator=torch.Generator().manual_seed(0))
    exchange.memory = {"residual": old}
    source = VectorSource(lambda: Vector(gradient, 1.0, torch.zeros(0)), lambda: False)
    contribution, sent = exchange.contribution(source, 0.25), torch.empty(4096)
    asyncio.run(contribution.begin([], None))
    Int4().decode(contribution.encode(exchange.layout.chunks[0][0]), sent)
    contribution.reweigh(2.0)
    exchange.committed([], contribution)
    torch.testing.assert_close(0.5 * sent + exchange.memory["residual"], 0.5 * gradient + old)


@pytest.mark.parametrize("factor", [lambda e: [1.0, 0.5, 0.25][e], lambda e: (1 - e / 2) ** 0.5])
def test_a_forecast_may_reach_past_the_end_of_a_schedule(factor):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    schedule, numbers = (
        Schedule(torch.optim.lr_scheduler.LambdaLR(optimizer, factor), optimizer),
        Hyperparameters(optimizer),
    )
    before = numbers.read()
    first, second, *later = schedule.peek(numbers, 5)
    assert factor(1) in first and later == [second] * 3 and numbers.read() == before


FAST, SLOW = Bandwidth(100.0, 100.0), Bandwidth(2.0, 100.0)
GIVEN = Conditions({"none": Size(100.0, 100.0)}, reducer_rate=0.0, gathering=1.0)


def candidates(*links):
    return [Candidate(link, speed=1.0, required=False, behind=False) for link in links]


def test_the_rate_that_one_is_told_it_needs_is_where_its_seat_begins():
    [(index, needs)] = left_out(candidates(FAST, FAST, FAST, SLOW), GIVEN, 1).items()
    assert index == 3
    for factor, seated in (1.01, True), (0.99, False):
        link = Bandwidth(factor * needs.up, 100.0)
        assert bool(left_out(candidates(FAST, FAST, FAST, link), GIVEN, 1)) != seated


def test_a_few_quick_links_cannot_have_the_rest_left_out():
    assert not left_out(candidates(FAST, FAST, *[SLOW] * 3), GIVEN, 1)


def test_nobody_is_left_out_for_a_time_that_the_reducers_take_anyway():
    assert not left_out(candidates(FAST, FAST, FAST, SLOW), GIVEN._replace(reducer_rate=8.0), 1)


def test_auto_compresses_for_all_when_the_typical_link_is_slow():
    sizes = {"none": Size(100.0, 100.0), "fp16": Size(50.0, 50.0), "int8": Size(25.0, 25.0)}
    fitted = fit([Bandwidth(30.0, 30.0)] * 3, GIVEN._replace(sizes=sizes))
    assert (fitted.result_codec, fitted.codecs) == ("fp16", ["fp16"] * 3)
