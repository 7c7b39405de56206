"""Over 32 volunteers, who fill the organiser's line and come and go. Times are virtual."""

import asyncio
from contextlib import closing, contextmanager, suppress

import pytest

from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import STANDBY, Join, Roster
from collabopt.swarm.allreduce.mesh import Mesh
from collabopt.swarm.rpc.link import PeerError
from collabopt.swarm.run_file import visiting
from tests.sim.public import MBIT
from tests.sim.recipe import RUN_ID
from tests.swarm.test_public_runs import public_world
from tests.swarm.test_watching import Watcher

VOLUNTEERS = 36


def is_settled(commit):
    """The plans have caught up with the slower line, and seat everybody."""
    return commit.plan.seconds > 10 and len(commit.samples) == VOLUNTEERS


@contextmanager
def crowd(**options):
    """Whatever a volunteer sends in an exchange queues for two seconds behind the others' uploads."""
    with public_world(VOLUNTEERS, values=20_000, chunk=4000, most_peers=40, **options) as world:
        organiser, volunteers = world.open_run(VOLUNTEERS, batch_seconds=1.0)
        world.until(lambda: len(world.history()[-1].samples) == VOLUNTEERS)
        organiser.host.up = organiser.host.down = MBIT / 2
        world.internet.segment_seconds = 2 / VOLUNTEERS
        world.until(lambda: is_settled(world.history()[-1]), within=900)
        yield world, volunteers


def exchange_seconds(world):
    return world.history()[-1].at - world.sent("start")[-1].at


@pytest.mark.parametrize("duty", ["none", "carry"])
def test_a_newcomers_first_upload_begins_with_everybody_elses(duty):
    with crowd(duty=duty) as (world, _):
        newcomer = world.add_volunteer(batch_seconds=1.0)
        world.until(lambda: newcomer.name in world.history()[-1].samples, within=300)
        since = world.sent("start", to=newcomer)[-1].at
        began = {frame.sender: frame.at for frame in world.sent("magnitude", since=since)}
        assert began.pop(newcomer.name) < max(began.values()) + 0.1


def test_one_that_loses_power_in_its_upload_is_passed_over_before_it_counts_as_gone():
    with crowd() as (world, (doomed, *_)):
        usual, since = exchange_seconds(world), world.now
        world.after(doomed, "data", world.unplug)
        world.await_rounds(1)
        assert world.sent("abort", to=doomed, since=since) and exchange_seconds(world) < 1.1 * usual
        assert len(world.history()[-1].samples) == VOLUNTEERS - 1


def test_an_aborted_exchange_takes_no_live_member_for_silent():
    with crowd(aggregator="mean") as (world, (doomed, *others)):
        since = world.now
        world.after(doomed, "data", lambda node: world.timeline.call_later(6, world.kill, node))
        world.await_rounds(1)
        assert world.sent("abort", since=since) and not world.sent("join", since=since)
        assert set(world.history()[-1].samples) == {node.name for node in others}


def test_only_a_member_may_keep_a_stream_on_standby():
    with public_world(2) as world:
        organiser, (member, _) = world.open_run(2)
        stranger, refused = Watcher(world), []

        async def stand_by(env):
            async with visiting(RUN_ID, env) as connections:
                with suppress(PeerError), closing(await connections.open(organiser.host.contact)) as stream:
                    stream.send(STANDBY)
                    stream.idle = True
                    await stream.next_frame(max_data=None)
                refused.append(connections.me)

        stranger.loop.create_task(stand_by(stranger.env))
        member.loop.create_task(stand_by(world.environments[member.name]))
        world.run(90)
        assert refused == [stranger.name]


def test_a_stream_on_standby_ends_with_a_membership_that_no_roster_showed(monkeypatch):
    monkeypatch.setattr("collabopt.swarm.coordinator.core.SMALL_SWARM", 0)
    with public_world(2) as world:
        organiser, _ = world.open_run(2)
        monkeypatch.setattr("collabopt.swarm.coordinator.core.ROSTER_SECONDS", 10.0)
        passer, times = Watcher(world), {}

        async def pass_by():
            async with visiting(RUN_ID, passer.env) as connections:
                control = await connections.open(organiser.host.contact)
                me = Contact(id=connections.me)
                control.send(Join(contact=me, incarnation=0, spec=None, min_peers=1, progress=None))
                await control.receive(Roster)
                stream = await connections.open(organiser.host.contact)
                stream.send(STANDBY)
                stream.idle = True
                await asyncio.sleep(1)
                control.close()
                times["left"] = world.now
                with suppress(PeerError):
                    await stream.next_frame(max_data=None)
                times["ended"] = world.now

        passer.loop.create_task(pass_by())
        world.until(lambda: "ended" in times, within=90)
        assert 0 < times["ended"] - times["left"] < 1


def test_a_heartbeat_that_waited_on_standby_is_not_timed_as_an_echo(monkeypatch):
    """A round trip of zero would shrink the link's window for good."""
    links, outlet = set(), Mesh.outlet

    async def note_outlet(*args, **options):
        link, window = await outlet(*args, **options)
        links.add(link)
        return link, window

    monkeypatch.setattr(Mesh, "outlet", note_outlet)
    monkeypatch.setattr("collabopt.swarm.session.SMALL_RUN", 1)
    with public_world(12) as world:
        world.add_organiser()
        for delay in [0.35] + [0.05] * 11:
            world.add_volunteer(batch_seconds=3.0, delay=delay)
            world.await_rounds(1)
        world.await_rounds(4)
        timed = [link.round_trip for link in links if link.echoed]
        assert len(timed) == 12 and min(timed) >= 0.1
