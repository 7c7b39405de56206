"""The run's record among simulated peers: what a new watcher is shown, beside the referee's plans."""

from collections import Counter

import pytest

from collabopt.admission import Charter
from collabopt.protocol.messages import Compare, Page
from collabopt.protocol.news import Profile
from collabopt.protocol.rows import MAX_CREDITED, PAGE_ROWS, Credit, Person
from collabopt.swarm.coordinator import status
from collabopt.swarm.environment import Environment
from collabopt.swarm.rpc.link import PeerError
from collabopt.swarm.run_file import visiting
from tests.sim.owned import OwnedWorld, framed
from tests.sim.recipe import RUN_ID, Recipe
from tests.sim.world import World
from tests.swarm.test_record import Story, credit
from tests.swarm.test_watching import Watcher


def new_watcher(world):
    watcher = Watcher(world, f"watcher{len(world._everyone)}")
    world.until(lambda: watcher["live"], within=60)
    return watcher


def assert_shows_the_history(world, watcher, fragments=1):
    given, commit = Counter(), world.referee.commits[bytes.fromhex(watcher["commit"])]
    while commit is not None:
        given.update(commit.samples)
        commit = world.referee.commits.get(commit.plan.parent.id)
    rows = [*watcher["peers"], *watcher["others"], *watcher["gone"]]
    assert {row["id"]: row["share"] for row in rows if row["share"]} == {
        peer: samples / given.total() for peer, samples in given.items()
    }
    assert sum(row["samples"] for row in rows) == watcher["samples"] == given.total() // fragments
    assert watcher["uncredited"] == {"samples": 0, "share": 0.0}
    assert watcher.board.curve.columns()["epoch"] == list(range(1, watcher["epoch"] + 1))


@pytest.mark.parametrize("recipe", [Recipe(), Recipe(fragments=2)], ids=["collaborative", "diloco"])
def test_the_record_outlives_every_peer_that_made_it(recipe):
    with World(recipe=recipe) as world:
        first, second = world.start(2)
        world.train(rounds=4)
        world.leave(second)
        third = world.add(batch=3)
        world.train(rounds=3)
        world.kill(first)
        world.add(batch=5)
        world.train(rounds=3)
        world.unplug(third)
        world.train(rounds=2)
        assert_shows_the_history(world, watcher := new_watcher(world), recipe.fragments or 1)
        assert (set(watcher.events("left")), set(watcher.events("lost"))) == ({"b"}, {"a", "c"})


def named_environment(host, *rest):
    return Environment(host, *rest, profile=Profile(name=host.id.title()))


def test_a_successor_that_has_not_compared_records_yet_can_name_the_peer_it_lost(monkeypatch):
    monkeypatch.setattr("collabopt.swarm.sharing.TICK", 600.0)
    monkeypatch.setattr("tests.sim.node.Environment", named_environment)
    with World() as world:
        first = world.add("ann")
        world.train(rounds=3)
        world.add()
        world.train(rounds=2)
        world.kill(first)
        world.train(rounds=1)
        watcher = new_watcher(world)
        assert [event["name"] for event in watcher["events"] if event["kind"] == "lost"] == ["Ann"]
        assert [row["name"] for row in watcher["gone"]] == ["Ann"]


def test_an_assistant_that_takes_over_gets_the_rounds_from_the_trainers():
    with World() as world:
        [first] = world.start(1)
        assistant = world.add(assists=True)
        world.train()
        world.add()
        world.train(rounds=5)
        world.kill(first)
        world.train(rounds=2)
        assert world.coordinator is assistant
        assert_shows_the_history(world, new_watcher(world))


def test_the_side_that_loses_a_split_loses_its_credit_for_it():
    with World() as world:
        *winners, loser = world.start(3)
        world.train(rounds=2)
        world.partition(winners, [loser], 40)
        world.run(40)
        lost = loser.head
        world.train(rounds=3)
        assert world.referee.ancestor(loser.head, lost.epoch) != lost
        for node in winners:
            world.kill(node)
        world.train()
        assert_shows_the_history(world, watcher := new_watcher(world))
        assert f" to {lost.epoch}, and the credit" in watcher.events("discarded")[None]


def test_a_warning_of_a_trusted_peer_that_does_not_coordinate_is_shown_and_shared():
    with World() as world:
        first, second, third = world.start(3)
        watcher = new_watcher(world)
        world.run(5)
        third.loop.call_soon(third.member.record.note, "warning", "the loss has diverged")
        world.until(lambda: watcher.events("warning"), within=5)
        world.run(1)
        world.kill(first)
        world.kill(third)
        world.train()
        assert world.coordinator is second
        assert new_watcher(world).events("warning") == {None: "the loss has diverged"}


def test_an_untrusted_peer_is_sent_no_record_and_cannot_offer_one():
    with OwnedWorld() as world:
        owner, volunteer = world.start(2)
        world.train(rounds=3)
        causes = []

        async def offer():
            async with visiting(RUN_ID, volunteer.member._env) as connections:
                link = await connections.open(owner.host.contact)
                link.send(Compare(notes=bytes(16)))
                try:
                    await link.receive(Compare)
                except PeerError as error:
                    causes.append(error.cause)

        volunteer.loop.create_task(offer())
        world.run(3)
        assert causes == ["the connection closed"] and world.sent("compare", by=volunteer)
        assert not any(world.sent(name, to=volunteer) for name in ("compare", "page", "noted"))


def test_thousands_of_past_helpers_reach_a_watcher_once_and_within_the_allowance():
    with World() as world:
        [node] = world.start(1)
        record = node.member.record
        story = Story().go(4, None, lambda epoch: {f"{epoch:026}{n:026}": 1 for n in range(1000)})
        node.pause = 1000
        world.run(5)
        for plan in story.plans:
            record.add_round(plan, plan.head_after(bytes(16)), {}, 1.0)
        shown = record.shown
        record.shown = lambda _, members: shown(story.head, members)
        began, watcher = world.now, new_watcher(world)
        assert {row["id"]: row["samples"] for row in watcher["gone"]} == credit(record, story.head)
        assert len(watcher["gone"]) == 4000
        pages = world.sent("page")
        assert sum(page.size for page in pages) <= 1.01 * (world.now - began) * status.BYTES_PER_SECOND
        world.run(5)
        assert world.sent("page") == pages and world.sent("view")[-1].size < 2000


def test_a_watcher_hangs_up_on_more_rows_than_a_record_has():
    def flood(stream, _):
        for first in range(0, 2 * MAX_CREDITED, PAGE_ROWS):
            people = (Person(id=f"p{first + n}", name="", device="") for n in range(PAGE_ROWS))
            stream.transmit(framed(Page(rows=tuple(Credit(person=each, samples=1) for each in people))))

    with World() as world:
        [node] = world.start(1)
        world.instead_of(node, "view", flood, times=1000)
        watcher = Watcher(world)
        world.until(lambda: "sent rows that no watcher is shown" in watcher["problem"], within=10)
        assert not watcher["gone"]


def test_a_watcher_goes_on_when_the_owner_signs_a_new_run_file():
    with OwnedWorld() as world:
        [owner] = world.start(1)
        watcher = new_watcher(world)
        world.kill(owner)
        world.charter = Charter.sign(world.key, RUN_ID, b"stop: {epochs: 900}\n")
        world.restart(owner)
        world.until(lambda: watcher["live"] and watcher.board.run_file == world.charter.run_file, within=30)
        assert watcher["progress"]["stop_epoch"] == 900


def test_time_without_volunteers_is_not_in_the_speed_of_the_first_round():
    with World() as world:
        world.add(assists=True)
        world.run(100)
        world.add()
        world.train(rounds=3)
        first, *_, last = new_watcher(world).board.curve.columns()["samples_per_second"]
        assert first == pytest.approx(last, rel=0.5)
