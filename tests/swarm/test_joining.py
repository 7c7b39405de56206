"""Late joiners, their donors, and peers that nobody can dial. All times are virtual."""

import gc
import weakref
from math import inf

import pytest

from collabopt.errors import MismatchError, NetworkError
from collabopt.protocol.framing import MAGIC, PREAMBLE, WIRE_VERSION
from collabopt.protocol.records import SMALL_RUN
from tests.sim.directory import LISTED_SECONDS
from tests.sim.recipe import RUN_ID, Recipe
from tests.sim.world import World

LARGE = Recipe(values=50_000)
"""200 KB a round, and with the momentum 400 KB of state."""


def bytes_to(world, node):
    return sum(frame.size for frame in world.sent("data", to=node))


def test_one_that_needs_no_download_has_joined_only_once_rounds_would_call_it():
    with World(recipe=Recipe(same_start=True)) as world:
        first = world.add(batch_seconds=60)
        world.until(lambda: first.joined)
        second = world.add(delay=0.2)
        world.until(lambda: second.joined)
        assert first.member._coordinator._table.members[second.name].head == first.head
        assert not world.sent("manifest")


@pytest.mark.parametrize("seed", range(20))
def test_peers_that_start_in_the_same_instant_settle_on_one_state(seed):
    with World(seed) as world:
        for _ in range(4):
            world.add()
        world.train()
        assert len(world.warned("founds it")) == 1


def test_a_large_run_lists_only_its_seniors_and_a_newcomer_still_finds_it():
    with World(0, Recipe(most_peers=SMALL_RUN + 5)) as world:
        seniors = world.start(SMALL_RUN - 2, batch_seconds=20.0)
        for reach in ["outbound"] * 3 + ["open"] * 3:
            world.add(reach=reach, batch_seconds=20.0)
        world.run(LISTED_SECONDS + 5)
        world.until((lookup := seniors[0].loop.create_task(world.directory.lookup(RUN_ID))).done)
        assert len(lookup.result()) == SMALL_RUN
        assert all(contact.addresses for contact in lookup.result())
        newcomer = world.add()
        world.until(lambda: len(newcomer.roster) == SMALL_RUN + 5)
        assert len(world.warned("founds it")) == 1


def test_a_peer_that_joins_in_the_middle_of_a_long_round_does_not_delay_it():
    def seconds_of_the_round(*, with_newcomer):
        with World(recipe=LARGE, chunk=4096, snapshot_chunk=16384, one_donor_values=0) as world:
            world.start(3, batch_seconds=15, up=13_500, jitter=0)
            start = world.after(None, "start", lambda _: None)
            world.until(lambda: start.fired)
            rounds = len(world.commits)
            world.run(10)
            newcomer = world.add() if with_newcomer else None
            world.until(lambda: len(world.commits) > rounds)
            seconds = world.commits[-1].at - start.fired_at
            if with_newcomer:
                assert world.sent("pin", by=newcomer)
                world.until(lambda: newcomer.joined)
            return seconds

    undisturbed = seconds_of_the_round(with_newcomer=False)
    assert 19 < undisturbed < 22
    assert seconds_of_the_round(with_newcomer=True) < 1.01 * undisturbed


def test_a_download_that_outlasts_several_rounds_catches_up_from_the_log():
    with World(recipe=Recipe(values=50_000, codec="int8"), snapshot_chunk=16384, spare_bytes=0) as world:
        first, _ = world.start(2)
        began, newcomer = first.head.epoch, world.add(down=50_000)
        world.until(lambda: world.referee.loads[newcomer.name])
        assert first.head.epoch >= began + 4
        world.train(rounds=2)
        assert world.referee.loads[newcomer.name] == 1


def test_a_link_that_can_never_catch_up_is_told_so_and_holds_up_nobody():
    with World(recipe=Recipe(values=1000), catch_up=2, errors_expected=True) as world:
        world.start(2)
        began, newcomer = world.now, world.add(down=1500)
        world.until(lambda: newcomer.error, within=300)
        assert isinstance(newcomer.error, NetworkError) and "This link is too slow" in str(newcomer.error)
        assert world.longest_pause(began) < 2.2  # a round takes 2 s


def test_a_link_that_falls_ever_further_behind_is_told_long_before_the_log_ends():
    with World(recipe=Recipe(values=1000, target=8)) as world:
        world.start(1)
        newcomer = world.add(down=3000)
        world.until(
            lambda: newcomer.name in world.warned("commits faster than this link can fetch"), within=120
        )
        assert world.referee.loads[newcomer.name] == 1


def test_a_far_peer_gets_into_rounds_that_are_quicker_than_its_round_trip():
    with World(recipe=Recipe(target=8)) as world:
        world.start(2, batch_seconds=0.04, delay=0.001)
        far = world.add(batch_seconds=0.04, delay=0.05)
        world.until(lambda: far.name in world.commits[-1].samples, within=5)


@pytest.mark.parametrize("one_donor_values", [0, inf], ids=["from_all", "from_one"])
def test_a_download_goes_on_from_another_donor_without_fetching_again(one_donor_values):
    with World(recipe=LARGE, snapshot_chunk=8192, one_donor_values=one_donor_values) as world:
        world.add(assists=True)
        world.start(2, batch_seconds=10, up=100_000)
        state_bytes = 4 * 2 * (LARGE.values + 512)
        newcomer = world.add()
        crash = world.after(None, "data", world.kill, skip=30)
        world.until(lambda: newcomer.joined)
        assert crash.fired and len({frame.sender for frame in world.sent("data", to=newcomer)}) == 2
        assert state_bytes < bytes_to(world, newcomer) < state_bytes + 10 * 8192


def test_a_newcomer_whose_donors_have_all_gone_is_given_others():
    with World(recipe=LARGE, snapshot_chunk=8192) as world:
        world.add(assists=True)
        (donor,) = world.start(1, batch=24, batch_seconds=30, up=100_000)
        slow = world.add(down=20_000)
        quick = world.add()
        world.until(lambda: quick.joined)
        world.kill(donor)
        quick.pause = 100
        epoch = quick.head.epoch
        world.until(lambda: slow.joined, within=25)
        assert slow.head.epoch == epoch


@pytest.mark.parametrize("fault", ["kill", "unplug"])
def test_a_donor_frees_its_snapshot_when_the_receiver_dies_halfway(fault):
    with World(recipe=LARGE, snapshot_chunk=8192) as world:
        (donor,) = world.start(1, up=100_000)
        take, taken = donor.engine.replica.snapshot, []
        donor.engine.replica.snapshot = lambda: taken.append(weakref.ref(snapshot := take())) or snapshot
        receiver = world.add()
        world.until(lambda: len(world.sent("want")) > 20)
        assert taken[0]() is not None
        getattr(world, fault)(receiver)
        gc.disable()  # a snapshot may take gigabytes, and must not wait for the collector
        try:
            world.until(lambda: taken[0]() is None, within=10)
        finally:
            gc.enable()


@pytest.mark.parametrize("assists", [False, True], ids=["trainer", "assistant"])
def test_peers_that_only_dial_out_train_together_once_a_reachable_one_arrives(assists):
    with World() as world:
        hidden = [world.add(reach="outbound") for _ in range(2)]
        world.until(lambda: len(world.warned("accepts connections")) == 2, within=3)
        world.run(5)
        reachable = world.add(assists=assists)
        world.train(rounds=2, within=10)
        assert {node.name for node in hidden} <= world.commits[-1].samples.keys()
        assert [seat.contact.id for seat in world.commits[-1].plan.seats if seat.share] == [reachable.name]

        late = world.add(reach="outbound")
        world.train(within=10)
        assert {frame.sender for frame in world.sent("manifest", to=late)} == {reachable.name}
        assert world.sent("bridge", by=late) or not assists


def test_a_peer_with_a_closed_port_is_told_and_contributes_until_the_port_opens():
    with World(chunk=128) as world:
        world.start(2)
        began, closed = world.now, world.add(reach="closed")
        world.train(rounds=2)
        assert world.warned("cannot connect to") == {closed.name}
        assert not world.commits[-1].plan.seat_of(closed.name).share
        assert world.longest_pause(began) < 2

        closed.host.reach = "open"
        world.until(lambda: world.commits[-1].plan.seat_of(closed.name).share, within=20)


def test_a_founder_with_a_closed_port_hands_over_so_that_newcomers_can_join():
    with World() as world:
        closed, reachable = world.add(), world.add()
        world.until(lambda: world.sent("join"))
        if not world.sent("join", to=closed):
            closed, reachable = reachable, closed
        closed.host.reach = "closed"  # the connection that it has made still works
        world.train()
        world.add(reach="outbound")
        world.train(within=10)
        assert world.coordinator is reachable and world.warned("cannot connect to") == {closed.name}


def test_a_run_is_found_again_after_the_directory_was_wiped():
    with World() as world:
        first, _ = world.start(2)
        world.wipe_directory()
        held, newcomer = first.head, world.add()
        world.until(lambda: newcomer.name in world.warned("founds it"))
        world.train(within=30)
        assert world.referee.ancestor(newcomer.head, held.epoch) == held


def test_a_peer_with_another_wire_version_gets_a_clear_refusal():
    with World(errors_expected=True) as world:
        world.start(2)
        stranger = world.add()

        def greet(stream, parts):
            foreign = stranger.name in (stream.host.id, stream.remote)
            stream.transmit([PREAMBLE.pack(MAGIC, WIRE_VERSION + 1)] if foreign else parts)

        world.instead_of(None, "preamble", greet, times=inf)
        world.until(lambda: stranger.error)
        assert isinstance(stranger.error, MismatchError)
        assert f"wire version {WIRE_VERSION + 1}, where this peer speaks" in str(stranger.error)
        assert "Install the same release" in str(stranger.error)
        world.leave(stranger)
        world.train()
