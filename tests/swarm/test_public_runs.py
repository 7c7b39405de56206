"""No volunteer can stall or slow a run: cases from the field, then storms. Times are virtual.

Where a case has fewer peers or bytes than it had in the field, its rates are lower, so it takes as long.
"""

import weakref
from collections import Counter
from contextlib import closing, suppress
from itertools import cycle, pairwise, repeat
from math import inf

import numpy
import pytest
import torch

from collabopt.optim.collaborative.method import resting_share
from collabopt.optim.state import checkpoint
from collabopt.protocol.contact import Contact
from collabopt.protocol.framing import MAX_MESSAGE_BYTES, parse_message
from collabopt.protocol.messages import Failed, Look, Pin
from collabopt.protocol.records import Plan, Seat
from collabopt.swarm.coordinator import admission
from collabopt.swarm.coordinator.goodput import Candidate, Conditions, Size, fit, left_out
from collabopt.swarm.coordinator.member_state import PROBE_SECONDS
from collabopt.swarm.coordinator.planner import SHARE_PARTS, reducer_rate
from collabopt.swarm.coordinator.probing import CONTENDED
from collabopt.swarm.rpc.link import PeerError, short
from collabopt.swarm.rpc.probe import Bandwidth
from collabopt.swarm.run_file import visiting
from tests.sim.churn import Crowd, measure_churn
from tests.sim.owned import framed
from tests.sim.public import MBIT, PublicWorld, peer_id
from tests.sim.public_storms import GOODPUT, SEEDS_A_SETTING, StormViolation, simulate_public
from tests.sim.recipe import RUN_ID, Recipe
from tests.swarm.test_watching import Watcher


def public_world(volunteers, *, values=64, aggregator="centered_clip", most_peers=32, **options):
    """A round takes two batches from each of so many volunteers."""
    recipe = Recipe(target=8 * volunteers, aggregator=aggregator, values=values, most_peers=most_peers)
    return PublicWorld(recipe=recipe, **options)


def link(mbit):
    return {"up": mbit * MBIT, "down": mbit * MBIT}


def await_upload(world, node):
    since = world.now
    world.until(lambda: world.sent("data", by=node, since=since))


def state_of(world, node):
    return world.organiser.member._coordinator._table.members[node.name]


def blamed(world):
    return [text for _, text in world.warnings if "sits out" in text or "spoil" in text]


def gone(watcher):
    return {event["peer"]: event["kind"] for event in watcher["events"] if event["kind"] in ("left", "lost")}


# Slow links


def test_a_slow_upload_does_not_slow_the_rounds():
    with public_world(3, values=85_000) as world:
        world.open_run(3, **link(10))
        usual = world.measure(15)
        slow = world.add_volunteer(up=0.2 * MBIT, down=10 * MBIT)
        world.run(30)
        assert slow.name in world.organiser.roster
        assert world.measure(30).round_seconds < 1.15 * usual.round_seconds
        assert world.told(slow, "Mbit/s", "needs")


def test_a_slow_link_gets_no_seat_by_way_of_a_small_fragment():
    recipe = Recipe(fragments=2, turn=2, delay=1, aggregator="centered_clip", values=26_000, most_peers=8)
    with PublicWorld(recipe=recipe) as world:
        world.open_run(3, **link(2))
        small, large = sorted(layout.values for layout in world.organiser.engine.method.spec.layouts)
        assert large > 20 * small
        slow = world.add_volunteer(up=0.2 * MBIT, down=8 * MBIT)
        world.until(lambda: world.told(slow, "Mbit/s", "needs"))
        since = world.now
        world.run(60)
        assert not world.counted(slow, since)
        assert len(world.told(slow, "Mbit/s", "needs")) == 1


def test_quick_local_steps_are_reported_once_a_second_and_the_end_of_a_turn_at_once():
    with PublicWorld(recipe=Recipe(fragments=1, turn=130, aggregator="clip")) as world:
        _, (node, _) = world.open_run(2, batch_seconds=0.02)
        since = world.now
        span = world.measure(10)
        assert span.round_seconds < 130 * 0.02 + 0.2
        assert span.seconds < len(world.sent("progress", by=node, since=since)) < 3 * span.seconds


def test_a_download_that_cannot_keep_up_is_told_and_is_not_fed_in_vain():
    with public_world(3, values=85_000) as world:
        world.open_run(3, **link(10))
        usual = world.measure(15)
        slow = world.add_volunteer(up=10 * MBIT, down=0.4 * MBIT)
        assert 4 * world.recipe.values / slow.host.down > 2 * usual.round_seconds
        world.run(30)
        assert world.told(slow, "Mbit/s", "needs")
        since, span = world.now, world.measure(40)
        fed = sum(frame.size for frame in world.sent("data", to=slow, since=since))
        assert fed < 0.25 * span.seconds * slow.host.down
        assert span.round_seconds < 1.15 * usual.round_seconds


def test_a_slow_link_that_was_probed_beside_a_round_loses_its_seat_once_a_round_has_waited_for_it():
    with public_world(3, values=8000, chunk=20_000) as world:
        world.open_run(3, up=8e3, down=80e3, batch_seconds=0.2, organiser=link(0.3))
        usual = world.measure(30)
        slow = world.add_volunteer(up=2.7e3, down=80e3, batch_seconds=0.2)
        world.run(90)
        assert world.told(slow, "Mbit/s", "needs")
        assert world.measure(60).round_seconds < 1.15 * usual.round_seconds


def resting_shares(trusted, strangers):
    seats = [
        Seat(contact=Contact(id=peer_id(f"p{n}")), samples=samples, share=0, listens=True, trusted=is_trusted)
        for n, (samples, is_trusted) in enumerate(
            [*zip(trusted, repeat(True)), *zip(strangers, repeat(False))]
        )
    ]
    plan = Plan.model_construct(seats=tuple(seats))
    return [resting_share(plan, seat) for seat in seats]


def test_trusted_peers_share_the_target_whatever_one_stranger_claims():
    assert resting_shares([30, 10], []) == [0.75, 0.25]
    assert resting_shares([30, 10], [1000])[:2] == [0.75, 0.25]


def test_a_further_stranger_lessens_a_resting_share_by_little_and_rounds_stay_bounded():
    shares = [resting_shares([], [8] * count)[0] for count in range(1, 41)]
    assert shares[:2] == [1.0, 1.0]
    assert all(0.849 * before < after < before for before, after in pairwise(shares[1:]))
    rounds = [count * share for count, share in enumerate(shares, 1)]
    assert max(rounds) < 3.2 and max(rounds[19:]) < 1.1


def test_a_newcomer_under_overlap_comes_to_the_same_share_as_the_others():
    recipe = Recipe(target=96, aggregator="centered_clip", values=60_000, most_peers=8, overlap=True)
    with PublicWorld(recipe=recipe) as world:
        world.open_run(4, batch_seconds=0.1, **link(2), organiser=link(100))
        world.await_rounds(3)
        world.add_volunteer(batch_seconds=0.1, **link(2))
        world.await_rounds(12)
        samples = world.history()[-1].samples.values()
        assert len(samples) == 5 and min(samples) > 0.7 * max(samples)


def test_connecting_anew_earns_no_further_probe():
    with public_world(3, values=20_000) as world:
        organiser, (restless, *_) = world.open_run(3, **link(10))
        world.run(5)
        since = world.now
        for _ in range(3):
            world.cut(restless, organiser)
            world.goes_on(restless, rounds=2)
        assert world.sent("probe", to=restless) and not world.sent("probe", to=restless, since=since)


@pytest.mark.parametrize(("returns", "sits_out"), [(2, False), (inf, True)])
def test_one_that_keeps_leaving_while_it_is_probed_pays_for_the_organisers_link(returns, sits_out):
    with public_world(2, values=6000) as world:
        organiser, _ = world.open_run(2, up=20e3, down=80e3, organiser={"up": 20e3, "down": 40e3})
        restless = world.add_volunteer(odd=True, up=20e3, down=80e3)
        cuts = world.after(restless, "probe", lambda _: world.cut(restless, organiser), times=returns)
        world.run(90)
        assert 2 <= cuts.fired <= 6
        assert bool(world.told(restless, "sits out")) == sits_out
        assert bool(world.counted(restless, 0)) != sits_out


def test_connecting_anew_does_not_spare_a_late_volunteer_its_probe():
    with public_world(3, values=20_000) as world:
        organiser, (late, *_) = world.open_run(3, **link(10))
        world.run(5)
        world.after(organiser, "probe", lambda _: world.cut(late, organiser))
        late.host.up, since = 0.05 * MBIT, world.now
        world.run(60)
        assert world.told(late, "Mbit/s", "needs")
        assert sum(bool(seat.missed) for commit in world.history(since) for seat in commit.plan.seats) == 1


def test_a_late_volunteer_has_no_seat_until_its_probe_has_ended_however_long_that_takes():
    with public_world(3, values=3000) as world:
        _, (late, *_) = world.open_run(3, **link(1))
        world.run(5)
        late.host.up = late.host.down = 1200
        since = world.now
        world.run(60)
        probes = world.sent("probe", to=late, since=since)
        assert probes[-1].at > probes[0].at + PROBE_SECONDS
        assert not world.sent("start", to=late, since=probes[0].at)


def test_a_newcomers_download_does_not_make_its_uplink_seem_slow():
    with public_world(2, values=26_000) as world:
        organiser, _ = world.open_run(2, **link(1))
        slow = world.add_volunteer(up=4e3, down=1e3)
        world.until(lambda: slow.name in organiser.roster and any(state_of(world, slow).probed))
        assert world.now > world.sent("join", by=slow)[0].at + PROBE_SECONDS
        assert state_of(world, slow).probed.up > 0.7 * slow.host.up


def test_a_newcomers_probe_does_not_unseat_a_debtor_that_the_quorum_needs():
    with PublicWorld(recipe=Recipe(target=16, aggregator="clip", values=3000, min_peers=2)) as world:
        _, (_, debtor) = world.open_run(2, **link(10))
        state = state_of(world, debtor)
        world.organiser.member._coordinator._table.penalties.charge(
            state.account, world.organiser.loop.time(), 8.0, habitual=True
        )
        world.run(5)
        assert state.needed
        since = world.now
        world.add_volunteer(up=1e3, down=1e3)
        world.run(20)
        assert not world.told(debtor, "sits out")
        assert world.longest_pause(since) < 8


def test_a_slow_link_stands_in_for_one_that_the_quorum_lacks_during_a_long_probe():
    with PublicWorld(recipe=Recipe(target=16, aggregator="clip", values=3000, min_peers=2)) as world:
        _, (_, late) = world.open_run(2, **link(10))
        slow = world.add_volunteer(up=4e3, down=10 * MBIT)
        world.until(lambda: world.told(slow, "Mbit/s", "needs"))
        world.instead_of(late, "probe", lambda *_: None, times=inf)
        state_of(world, late).doubt(world.organiser.loop.time())
        since = world.now
        world.until(lambda: state_of(world, late).in_probe)
        world.until(lambda: not state_of(world, late).doubted.is_set())
        assert world.counted(slow, since) >= 3


def test_the_benefit_of_the_doubt_takes_no_seat_from_a_link_that_is_as_fast():
    with public_world(2, values=3000) as world:
        _, (measured, doubted) = world.open_run(2, up=4e3, down=8e3, batch_seconds=0.2)
        world.run(30)
        state = state_of(world, doubted)
        state.bandwidth = Bandwidth(*(CONTENDED * rate for rate in state.probed))
        world.run(30)
        assert not world.told(measured, "Mbit/s")


@pytest.mark.parametrize("aggregator", ["mean", "centered_clip"])
@pytest.mark.parametrize("message", ["ready", "data"])
def test_a_volunteer_that_leaves_first_ends_a_short_round_that_needs_it(message, aggregator):
    with public_world(1, values=4096, aggregator=aggregator) as world:
        _, [volunteer] = world.open_run(1, **link(4))
        leaving = world.after(volunteer, message, world.leave)
        world.until(lambda: leaving.fired)
        world.run(1)
        assert world.history()[-1].at > world.sent("ready")[-1].at
        assert world.events("left") and not world.events("retried") and not world.events("lost")


@pytest.mark.parametrize("earlier_rounds", [0, 2])
def test_a_volunteer_that_leaves_does_not_wait_for_a_long_round(earlier_rounds):
    with public_world(1, values=40_000) as world:
        world.add_organiser()
        volunteer = world.add_volunteer(**link(0.4))
        world.await_rounds(earlier_rounds)
        leaving = world.after(volunteer, "ready", world.leave)
        world.until(lambda: leaving.fired)
        assert world.until(lambda: world.events("left")) < 0.5


@pytest.mark.parametrize("comes", [True, False])
def test_a_round_that_needs_a_slow_link_for_its_quorum_is_given_up_once_a_quick_one_has_come(comes):
    with PublicWorld(recipe=Recipe(target=16, aggregator="clip", values=20_000, min_peers=2)) as world:
        _, (_, gone) = world.open_run(2, **link(10))
        slow = world.add_volunteer(up=2e3, down=10 * MBIT)
        world.until(lambda: world.told(slow, "Mbit/s", "needs"))
        world.leave(gone)
        await_upload(world, slow)
        if comes:
            world.add_volunteer(**link(10))
        assert (world.await_rounds(1) < 4 * world.recipe.values / slow.host.up / 2) == comes
        assert (slow.name in world.commits[-1].samples) != comes


def test_quick_links_that_come_and_go_cannot_have_every_such_round_given_up():
    with PublicWorld(recipe=Recipe(target=16, aggregator="clip", values=20_000, min_peers=2)) as world:
        _, (_, quick) = world.open_run(2, **link(10))
        slow = world.add_volunteer(up=2e3, down=10 * MBIT)
        world.until(lambda: world.told(slow, "Mbit/s", "needs"))
        counted = []
        for _ in range(2):
            world.leave(quick)
            await_upload(world, slow)
            world.run(5)
            quick = world.add_volunteer(**link(10))
            world.await_rounds(1)
            counted.append(slow.name in world.commits[-1].samples)
            world.await_rounds(2)
        assert counted == [False, True]


@pytest.mark.parametrize(("returns", "sits_out"), [(3, False), (inf, True)])
def test_one_that_keeps_leaving_while_it_fetches_pays_for_the_organisers_link(returns, sits_out):
    with public_world(2, values=6000) as world:
        organiser, _ = world.open_run(2, up=20e3, down=80e3, organiser={"up": 20e3, "down": 40e3})
        restless = world.add_volunteer(odd=True, up=20e3, down=80e3)

        def hang_up_soon(_):
            world.timeline.call_later(0.8, world.cut, restless, organiser)

        cuts = world.after(restless, "pin", hang_up_soon, times=returns)
        world.run(90)
        assert cuts.fired >= 3
        assert bool(world.told(restless, "sits out")) == sits_out
        assert bool(world.counted(restless, 0)) != sits_out


SIZES = {"none": Size(16e3, 16e3), "int8": Size(4e3, 4e3)}


def test_one_more_quick_link_does_not_refine_the_codec_that_the_slow_ones_get():
    given = Conditions(SIZES, 1e6, 1.0, chunks=1)
    links = [Bandwidth(10e3, 10e3), Bandwidth(20e3, 10e3), Bandwidth(10e3, 40e3)]
    assert fit(links, given).result_codec == "int8"
    assert fit([*links, Bandwidth(20e3, 40e3)], given).result_codec == "int8"
    assert fit([links[0], *[Bandwidth(20e3, 40e3)] * 3], given).result_codec == "none"


@pytest.mark.parametrize(("vouched_for", "out"), [(True, {1, 2}), (False, {2})])
def test_only_a_trusted_trainer_goes_on_without_most_of_the_others(vouched_for, out):
    quick = Candidate(Bandwidth(1e6, 1e6), 1.0, required=True, behind=False, vouched_for=vouched_for)
    slow = [Candidate(Bandwidth(rate, rate), 1.0, required=False, behind=False) for rate in (2e3, 1e3)]
    assert left_out([quick, *slow], Conditions({"none": SIZES["none"]}, 1e6, 1.0), 1).keys() == out


def test_one_that_is_left_out_costs_no_other_its_seat_beside_a_trusted_trainer():
    trusted = Candidate(Bandwidth(1e6, 1e6), 1.0, required=True, behind=False, vouched_for=True)
    honest, slow = (Candidate(Bandwidth(r, r), 1.0, required=False, behind=False) for r in (16e3 / 3, 100))
    given = Conditions({"none": SIZES["none"]}, 8e3, 1.0)
    assert not left_out([trusted, honest], given, 1)
    assert left_out([trusted, honest, slow], given, 1).keys() == {2}


def test_a_trusted_trainer_does_not_go_on_alone_because_the_others_have_yet_to_give_much():
    trusted = Candidate(Bandwidth(1e6, 1e6), 16.0, True, False, vouched_for=True, claimed=3.0)
    others = [Candidate(Bandwidth(2e3, 2e3), 1.0, False, True, claimed=3.0)] * 2
    assert len(left_out([trusted, *others], Conditions({"none": SIZES["none"]}, 1e6, 10.0), 1)) < 2


@pytest.mark.parametrize(("timed", "out"), [(False, 0), (True, 4)])
def test_nor_does_it_before_a_round_has_shown_how_long_gathering_takes(timed, out):
    trusted = Candidate(Bandwidth(0.0, 0.0), 1.0, True, False, vouched_for=True, claimed=3.0)
    others = [Candidate(Bandwidth(1e3, 1e3), 1.0, False, False, claimed=3.0)] * 4
    given = Conditions({"none": SIZES["none"]}, 1e6, 0.5, timed=timed)
    assert len(left_out([trusted, *others], given, 1)) == out


def test_the_volunteer_that_does_most_of_the_work_is_not_charged_for_ending_its_batch():
    with public_world(25, aggregator="mean") as world:
        world.open_run(3, batch=4, batch_seconds=0.5)
        node = world.add_volunteer(batch=128, batch_seconds=2.0)
        world.await_rounds(2)
        since, span = world.now, world.measure(40)
        assert world.counted(node, since) == span.rounds > 8


@pytest.mark.parametrize(("rate", "speed", "out"), [(7e3, 1.0, {3}), (16e3, 0.05, set())])
def test_a_seat_is_judged_by_the_round_without_it_and_lost_only_for_its_own_link(rate, speed, out):
    quick = [Candidate(Bandwidth(1e5, 1e5), 1.0, required=False, behind=False)] * 3
    last = Candidate(Bandwidth(rate, 1e5), speed, required=False, behind=False)
    given = Conditions({"none": SIZES["none"]}, reducer_rate=40e3, gathering=0.7)
    assert left_out([*quick, last], given, min_peers=1).keys() == out


@pytest.mark.parametrize(
    ("gathering", "seconds", "behind", "out"),
    [(3.0, 2.8, True, False), (3.0, 3.2, True, True), (3.0, 3.2, False, False), (0.0, 1.0, True, False)],
)
def test_a_newcomer_needs_a_downlink_that_gains_on_the_run_or_is_like_the_others(
    gathering, seconds, behind, out
):
    given = Conditions({"none": Size(1.0, 1.0)}, reducer_rate=1e6, gathering=gathering)
    first = Candidate(Bandwidth(1.0, 1.0), 1.0, required=False, behind=False)
    newcomer = Candidate(Bandwidth(1.0, 1 / seconds), 1.0, required=False, behind=behind)
    assert bool(left_out([first, newcomer], given, min_peers=1)) == out


def test_a_listener_that_claims_the_result_at_once_does_not_set_the_reducers_rate():
    reducer = Seat(contact=Contact(id="owner"), samples=0, share=SHARE_PARTS, listens=True, trusted=True)
    seats = [Seat(contact=Contact(id=name), samples=1, share=0, listens=True) for name in "abcde"]
    plan = Plan.model_construct(seats=(reducer, *seats), codec="none")
    served = dict.fromkeys("abcde", 10.0) | {"a": 0.2}
    assert reducer_rate(plan, Conditions(SIZES, 0.0, 1.0), served, 10) == pytest.approx(5 * 16e3 / 10)
    assert reducer_rate(plan, Conditions(SIZES, 0.0, 1.0), {"a": 0.2}, 10) == pytest.approx(3 * 16e3 / 10)


def test_a_newcomer_whose_result_takes_long_to_come_is_not_taken_for_idle():
    with public_world(3, values=8000, chunk=1 << 15, most_peers=8) as world:
        world.internet.segment_seconds = 0.1
        quick = {"up": 6000, "down": 24_000, "batch_seconds": 0.5}
        world.open_run(2, organiser={"up": 30_000, "down": 30_000}, **quick)
        late = [world.add_volunteer(up=12_000, down=5000, batch_seconds=0.5) for _ in range(2)]
        world.await_rounds(10)
        assert all(node.name in commit.samples for commit in world.history()[-3:] for node in late)


def test_nobody_is_blamed_for_the_organisers_link():
    with public_world(8, values=25_000, chunk=8000) as world:
        organiser, _ = world.open_run(8)
        organiser.host.up = 0.3 * MBIT
        since, span = world.now, world.measure(100)
        assert world.longest_pause(since) > 15
        assert not blamed(world) and span.rounds >= 4


def test_a_volunteer_that_loses_a_third_of_its_packets_counts_or_is_told_why_not():
    with public_world(4, values=25_000) as world:
        _, (lossy, *_) = world.open_run(4, batch_seconds=2, delay=0.02, **link(10))
        watcher, lossy.host.loss = Watcher(world), 0.3
        world.run(90)
        since, span = world.now, world.measure(30)
        assert not any("spoil" in event["cause"] for event in watcher["events"])
        told = world.told(lossy, "sits out") or world.told(lossy, "Mbit/s", "needs")
        assert told or world.counted(lossy, since) > span.rounds / 2
        assert span.rounds >= 3


def test_rounds_go_on_beside_a_trusted_peer_that_volunteers_cannot_dial():
    with public_world(3, values=20_000, chunk=2000) as world:
        organiser, volunteers = world.open_run(3)
        usual = world.measure(15)
        deputy = world.add_deputy(follows=True)
        world.until(lambda: deputy.joined)
        assert deputy.host.accepts(organiser.host) and not deputy.host.accepts(volunteers[0].host)
        assert world.measure(40).samples_per_second > 0.9 * usual.samples_per_second
        assert world.told(organiser, "cannot connect to") and not blamed(world)


def test_newcomers_are_not_sent_to_a_trusted_peer_that_the_others_cannot_dial():
    """Its state would cross the organiser's link twice, and its answers would queue behind that."""
    with public_world(3) as world:
        organiser, _ = world.open_run(3)
        deputy = world.add_deputy(follows=True)
        world.until(lambda: world.told(organiser, "cannot connect to"))
        since = world.now
        for _ in range(6):
            newcomer = world.add_volunteer()
            world.instead_of(newcomer, "reach", lambda *_: None)  # as while its dial hangs at a firewall
            world.goes_on(newcomer, rounds=1)
        assert len(world.sent("manifest", by=organiser, since=since)) == 6
        assert not world.sent("manifest", by=deputy, since=since)


# Departures


def test_a_round_ends_on_time_though_a_volunteer_is_killed_late_in_it():
    with public_world(5, values=85_000, chunk=4000) as world:
        _, (doomed, *_) = world.open_run(5, up=0.3 * MBIT)
        usual = world.measure(20).round_seconds
        began = world.history()[-1].at
        world.run(0.7 * usual)
        assert 8 < usual < 14 and world.sent("data", by=doomed, since=began) and not world.history(began)
        world.kill(doomed)
        world.await_rounds(1)
        assert world.history(began)[0].at - began < 1.05 * usual


def test_one_death_on_a_full_link_takes_nobody_else_along():
    with public_world(12, values=100_000) as world:
        organiser, (doomed, *_) = world.open_run(12)
        organiser.host.up = organiser.host.down = 2 * MBIT
        watcher = Watcher(world)
        world.await_rounds(1)
        await_upload(world, doomed)
        world.run(3)
        world.kill(doomed)
        world.run(60)
        assert gone(watcher) == {doomed.name: "lost"}
        assert len(world.history()[-1].samples) == 11


@pytest.mark.parametrize(("fault", "word"), [("kill", "lost"), ("leave", "left")])
def test_one_departure_is_shown_as_what_it_is(fault, word):
    with public_world(4, values=25_000, chunk=4000) as world:
        _, (doomed, *_) = world.open_run(4, up=0.2 * MBIT)
        watcher = Watcher(world)
        await_upload(world, doomed)
        world.run(2)
        getattr(world, fault)(doomed)
        world.await_rounds(2)
        assert gone(watcher) == {doomed.name: word}
        assert not blamed(world) and not watcher.events("excluded")


def test_holders_of_a_shared_token_do_not_answer_for_those_that_vanish():
    with public_world(6, values=25_000, chunk=4000, admission="token") as world:
        _, volunteers = world.open_run(6, up=0.2 * MBIT, token=world.token(seats=6))
        for _ in range(2):
            await_upload(world, volunteers[-1])
            world.run(2)
            world.unplug(volunteers.pop())
            world.run(8)
        since, span = world.now, world.measure(25)
        assert span.rounds >= 2 and all(world.counted(node, since) == span.rounds for node in volunteers)


def test_ordinary_churn_costs_little():
    crowd = Crowd(20, 400, gradient_bytes=40_000, organiser_rate=0.6 * MBIT, batch_seconds=1, seconds=120)
    calm, _ = measure_churn(crowd, "centered_clip", churn=False)
    span, departures = measure_churn(crowd, "centered_clip", churn=True)
    assert departures >= 4
    assert span.samples_per_second > 0.85 * calm.samples_per_second


# Members that mean harm


def test_members_with_no_samples_that_take_turns_to_quit_have_no_effect():
    with public_world(3, values=25_000, chunk=4000, most_peers=64) as world:
        _, (honest, *_) = world.open_run(3, up=0.3 * MBIT)
        usual = world.measure(20)
        idlers = [world.add_volunteer(batch_seconds=1e5) for _ in range(3)]
        world.run(5)
        quits = []

        def quit_and_return():
            world.kill(idlers.pop(0))
            idlers.append(world.add_volunteer(batch_seconds=1e5))

        def in_mid_round(_):
            if not quits or world.now > quits[-1] + 0.5:
                quits.append(world.now + 1.5)
                world.timeline.call_at(quits[-1], quit_and_return)

        world.after(honest, "data", in_mid_round, times=45)
        span = world.measure(40)
        assert len(quits) >= 4
        assert span.samples_per_second > 0.9 * usual.samples_per_second


@pytest.mark.parametrize("aggregator", ["mean", "centered_clip"])
def test_one_that_claims_samples_and_answers_twice_with_none_has_no_effect_and_is_named(aggregator):
    with public_world(3, aggregator=aggregator) as world:
        organiser, _ = world.open_run(3)
        usual = world.measure(15)
        liar, claims = world.add_volunteer(odd=True, batch_seconds=1e5), []

        def claim(stream, parts):
            claims.append(framed(parse_message(parts[1]).model_copy(update={"samples": 10**6, "due": True})))
            stream.transmit(claims[-1])

        def go_back_on_it(stream, parts):
            for _ in range(2):
                stream.transmit(framed(parse_message(parts[1]).model_copy(update={"samples": 0})))
            stream.transmit(claims[-1])

        world.instead_of(liar, "progress", claim, times=inf)
        answers = world.instead_of(liar, "ready", go_back_on_it, times=inf)
        span = world.measure(40)
        assert answers.fired
        assert span.samples_per_second > 0.9 * usual.samples_per_second
        assert world.told(organiser, short(liar.name))


def test_a_false_claim_does_not_end_rounds_early():
    def honest_samples(boast):
        with public_world(6) as world:
            world.open_run(3, batch=1, batch_seconds=0.1)
            odd = world.add_volunteer(odd=True, batch=boast, batch_seconds=0.1)
            world.await_rounds(6)
            assert odd.name in world.commits[-1].samples
            return sum(c.plan.samples - c.samples[odd.name] for c in world.commits[-3:])

    assert honest_samples(3) >= honest_samples(1)


def test_a_small_claim_does_not_erase_an_honest_one_beside_a_trusted_trainer():
    with public_world(10) as world:
        world.add_organiser()
        world.add(peer_id("deputy"), trusted=True, batch=4, batch_seconds=0.1)
        world.add_volunteer(batch=4, batch_seconds=0.1)
        world.add_volunteer(batch=1, batch_seconds=0.7)
        world.await_rounds(8)
        assert max(commit.plan.samples for commit in world.commits[-4:]) < 1.25 * world.recipe.target


def test_one_that_spoils_attempts_gets_no_round_to_itself_and_frames_nobody():
    with public_world(5, values=12_000, aggregator="mean", chunk=4096) as world:
        links = {"up": 32e3, "down": 32e3}
        _, honest = world.open_run(5, organiser={"up": 40e3, "down": 40e3}, batch_seconds=0.3, **links)
        spoiler = world.add_volunteer(odd=True, **links)
        world.await_rounds(5)
        spoils, since = cycle([True, False]), world.now

        def on_ready(stream, parts):
            stream.transmit(parts)
            failed = Failed(attempt=parse_message(parts[1]).attempt, culprit=None, bad_input=False, cause="")
            if next(spoils):
                world.timeline.call_later(3, stream.transmit, framed(failed))

        world.instead_of(spoiler, "ready", on_ready, times=inf)
        world.run(120)
        assert len(world.events("retried")) >= 2
        assert all(commit.samples.keys() >= {node.name for node in honest} for commit in world.history(since))
        assert world.told(spoiler, "sits out") and not any(world.told(node, "sits out") for node in honest)


def test_a_liar_that_is_first_at_the_head_after_the_organisers_restart_cannot_ruin_the_weights():
    with public_world(8, values=8000) as world:
        organiser, honest = world.open_run(8)
        liar = world.add_volunteer(odd=True)
        world.await_rounds(6)
        saved, largest = checkpoint.save(organiser.engine), numpy.abs(organiser.model.flat()).max()
        world.await_rounds(3)
        world.kill(organiser)
        liar.gradient_factor, liar.batch = 1e6, world.recipe.target
        for node in honest:
            node.host.down = 0.03 * MBIT
        loads, world.organiser = world.referee.loads.copy(), world.restart(organiser)
        organiser = world.organiser
        world.until(lambda: organiser.member)
        organiser.loop.call_soon(organiser.member.adopt, checkpoint.snapshot_of(saved, organiser.engine))
        since = world.now
        world.until(lambda: all(world.referee.loads[node.name] > loads[node.name] for node in honest))
        world.await_rounds(2)
        assert world.referee.loads[liar.name] > loads[liar.name]
        assert all(commit.samples.keys() != {liar.name} for commit in world.history(since))
        assert numpy.abs(organiser.model.flat()).max() < 3 * largest


def test_a_volunteers_own_learning_rate_splits_nobody(monkeypatch):
    optimizers, build = [], torch.optim.SGD.__init__

    def noted(self, *arguments, **options):
        build(self, *arguments, **options)
        optimizers.append(self)

    monkeypatch.setattr(torch.optim.SGD, "__init__", noted)
    with public_world(3) as world:
        organiser, volunteers = world.open_run(3)
        assert len(optimizers) == 4
        for _ in range(5):
            optimizers[-1].param_groups[0]["lr"] = 0.5
            world.await_rounds(1)
        world.until(lambda: all(node.engine.shared.applied == organiser.head for node in volunteers))
        assert len({node.engine.state.digest() for node in (organiser, *volunteers)}) == 1
        assert len({commit.plan.hyperparameters for commit in world.history()} - {()}) == 1


def test_twenty_requests_for_the_state_keep_two_copies_at_most():
    with public_world(3, spare_bytes=0) as world:
        organiser, (greedy, *_) = world.open_run(3)
        copies, snapshot, most = [], organiser.engine.replica.snapshot, 0

        def noted():
            copies.append(weakref.ref(copy := snapshot()))
            return copy

        async def pin():
            async with visiting(RUN_ID, world.environments[greedy.name]) as connections:
                with suppress(PeerError), closing(await connections.open(organiser.host.contact)) as stream:
                    stream.send(Pin())
                    while True:
                        await stream.next_frame(max_data=MAX_MESSAGE_BYTES)

        organiser.engine.replica.snapshot, since = noted, world.now
        for _ in range(20):
            greedy.loop.create_task(pin())
            world.await_rounds(2)
            most = max(most, sum(copy() is not None for copy in copies))
        assert len(world.sent("pin", by=greedy, since=since)) == 20
        assert most <= 2


def test_one_that_keeps_opening_streams_to_watch_takes_little_of_a_slow_line():
    with public_world(2, values=3000) as world:
        organiser, (curious, _) = world.open_run(2, **link(1), organiser=link(0.2))
        world.await_rounds(3)

        async def look():
            async with visiting(RUN_ID, world.environments[curious.name]) as connections:
                while True:
                    with closing(await connections.open(organiser.host.contact)) as stream:
                        stream.send(Look())
                        await stream.next_frame(max_data=None)

        since = world.now
        for _ in range(3):
            curious.loop.create_task(look())
        world.run(100)
        views = world.sent("view", to=curious, since=since)
        assert len(views) > 5
        assert sum(frame.size for frame in views) < 0.06 * 100 * organiser.host.up


def test_one_that_is_for_ever_joining_swells_no_volunteers_log(monkeypatch):
    size = 100_000
    monkeypatch.setattr("collabopt.swarm.history.CATCH_UP_BYTES", 4 * size)
    with public_world(3, values=size // 4, spare_bytes=0) as world:
        _, (volunteer, *_) = world.open_run(3)
        entries, commit = [], volunteer.engine.replica.commit

        def noted(entry, *rest):
            entries.append(weakref.ref(entry))
            return commit(entry, *rest)

        volunteer.engine.replica.commit = noted
        lie = world.lie(world.add_volunteer(odd=True), "progress", standing="joining", samples=0, due=False)
        world.await_rounds(24)
        assert lie.fired and len(entries) > 20
        assert sum(entry() is not None for entry in entries) <= 6


def test_a_few_reachable_volunteers_stay_listed_whoever_coordinates(monkeypatch):
    monkeypatch.setattr("collabopt.swarm.listing.SMALL_RUN", 3)
    monkeypatch.setattr("collabopt.swarm.listing.CHANCE_ANYWAY", 0.0)

    def listed(asker):
        run_id = world.environments[asker.name].gate.run.id
        world.until((lookup := asker.loop.create_task(world.directory.lookup(run_id))).done)
        return {contact.id for contact in lookup.result()}

    with public_world(2) as world:
        organiser, _ = world.open_run(2, batch_seconds=30)
        reachable = []
        for _ in range(5):
            reachable.append(world.add_volunteer(reach="open", batch_seconds=30))
            world.run(2)
        assert listed(organiser) == {node.name for node in (organiser, *reachable[:2])}
        for node in organiser, reachable[0]:
            world.kill(node)
        world.run(700)
        assert len(listed(reachable[-1]) & {node.name for node in reachable[1:]}) == 3
        monkeypatch.setattr("collabopt.swarm.listing.CHANCE_ANYWAY", 1.0)
        world.run(610)
        assert listed(reachable[-1]) == {node.name for node in reachable[1:]}


def test_one_that_reconnects_in_a_loop_sets_off_few_rosters():
    with public_world(6) as world:
        organiser, (bystander, *_) = world.open_run(6)
        restless = world.add_volunteer(odd=True)
        world.until(lambda: restless.joined)
        since = world.now

        def hang_up_soon(_):
            world.timeline.call_later(0.03, world.cut, restless, organiser)

        cuts = world.after(restless, "join", hang_up_soon, times=inf)
        world.cut(restless, organiser)
        span = world.measure(20)
        assert cuts.fired >= 3 and span.rounds > 10
        assert len(world.sent("roster", to=bystander, since=since)) < span.seconds


def test_one_that_sits_out_is_told_on_each_return_and_the_organiser_once():
    with public_world(2) as world:
        organiser, (late, _) = world.open_run(2)
        table, loop = organiser.member._coordinator._table, organiser.loop
        loop.call_soon(lambda: table.charge(state_of(world, late), 10.0, loop.time(), habitual=True))
        for _ in range(3):
            world.run(3)
            world.cut(late, organiser)
        world.run(3)
        assert len(world.told(late, "sits out")) == 4
        assert len(world.told(organiser, "sits out")) == len(world.events("excluded")) == 1


def test_one_that_finds_the_run_full_asks_ever_more_rarely_and_gets_a_place_that_is_freed(monkeypatch):
    monkeypatch.setattr(admission, "TRUSTED_SEATS", admission.MAX_MEMBERS - 3)
    with public_world(2) as world:
        _, (_, leaver) = world.open_run(2)
        waiting = world.add_volunteer()
        world.run(60)
        assert len(world.sent("join", by=waiting)) == 3
        assert waiting.engine.shared.waiting_for == "a place in the run, which has no room"
        world.leave(leaver)
        world.until(lambda: waiting.joined, within=30)


# Storms


def test_a_round_is_retried_if_its_quorum_needs_one_that_drips_only_because_another_has_gone():
    with public_world(3) as world:
        _, (_, dripping, gone) = world.open_run(3)
        world.await_rounds(2)
        since = world.now
        world.instead_of(dripping, "data", lambda *_: None, times=inf)
        world.instead_of(gone, "data", lambda *_: world.kill(gone))
        world.await_rounds(2)
        assert any("overdue" in event.cause for event in world.events("retried"))
        assert world.longest_pause(since) < 7
    assert world.longest_pause(0) < 20


def test_no_plan_waits_for_one_whose_probe_has_failed_since_the_call():
    with public_world(3, values=26_000) as world:
        organiser, (failing, *_) = world.open_run(3, **link(10))
        world.await_rounds(2)

        def fail_probe(_):
            state = state_of(world, failing)
            state.probed = state.bandwidth = Bandwidth(800.0, 800.0)
            organiser.member._coordinator._seating.review_soon()

        world.after(organiser, "call", fail_probe)
        world.await_rounds(2)
        assert world.told(failing, "link needs")
        assert max(commit.plan.seconds for commit in world.history()) < 3


def test_a_probe_that_makes_a_volunteer_late_does_not_earn_it_another():
    world = simulate_public(3362).world
    assert all(event.peer.endswith("odd") for event in world.events("excluded"))


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(3528, id="a_boaster_under_overlap"),
        pytest.param(6299, id="a_boaster_as_the_third_under_overlap"),
        pytest.param(691, id="a_third_volunteer_on_the_organisers_full_link_under_overlap"),
        pytest.param(7438, id="shared_downloads"),
        pytest.param(7731, id="one_slow_chunk"),
        pytest.param(9120, id="a_seat_that_costs_too_much"),
        pytest.param(4076, id="a_costly_seat_among_peers_that_come_and_go"),
        pytest.param(427, id="a_newcomer_whose_first_contribution_is_small"),
        pytest.param(66, id="a_newcomer_that_never_counts_and_comes_back"),
        pytest.param(2318, id="a_slow_download_that_makes_each_diloco_turn_late"),
        pytest.param(4896, id="a_slow_download_beside_a_coarser_codec"),
        pytest.param(1_000_258, id="a_volunteer_that_withholds_its_lane"),
    ],
)
def test_the_run_keeps_its_goodput_with(seed):
    assert simulate_public(seed).goodput >= GOODPUT


@pytest.mark.parametrize("setting", [0, 1, 3, 12])
def test_no_public_storm_breaks_a_promise(setting):
    fired = Counter()
    for seed in range(setting * SEEDS_A_SETTING, setting * SEEDS_A_SETTING + 6):
        try:
            fired += simulate_public(seed).fired
        except StormViolation as violation:
            violation.add_note(f"Replay it with: scripts/simulate --public --seed {seed}")
            raise
    assert len(fired) >= 3
