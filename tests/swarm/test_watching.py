"""What a watcher sees of a run, beside what the referee knows. All times are virtual."""

from collections import Counter
from contextlib import closing
from random import Random

import pytest

from collabopt.admission import Gate
from collabopt.app.dashboard.board import Board
from collabopt.app.dashboard.watch import watch
from collabopt.errors import AdmissionError
from collabopt.optim.batch import BatchSize
from collabopt.protocol.news import Mean
from collabopt.swarm.coordinator import status
from collabopt.swarm.environment import Environment
from tests.sim.loop import Loop
from tests.sim.network import Host
from tests.sim.owned import OwnedWorld
from tests.sim.recipe import RUN_ID, Recipe
from tests.sim.world import World
from tests.swarm.test_robust import robust_world, start


class Watcher:
    def __init__(self, world, name="watcher", token=None, anchors=()):
        self.name, self.board, self.error = name, Board(RUN_ID, "the line"), None
        self.host = Host(world.internet, name, reach="outbound")
        self.loop = Loop(world.timeline, name, 0, lambda: 0.0)
        owned = isinstance(world, OwnedWorld)
        gate, dawn = (Gate(world.charter.run, token, anchors=anchors), world._dawn) if owned else (None, 0.0)
        self.env = Environment(self.host, world.directory, Random(0), lambda: dawn + world.now, gate=gate)
        self.loop.create_task(self._watch())
        world._everyone.append(self)

    async def _watch(self):
        try:
            await watch(self.board, self.env)
        except AdmissionError as error:
            self.error = error

    def __getitem__(self, key):
        return self.board.status()[key]

    def states(self):
        return {peer["id"]: peer["state"] for key in ("peers", "others", "gone") for peer in self[key]}

    def events(self, kind):
        return {event["peer"]: event["cause"] for event in self["events"] if event["kind"] == kind}


def test_it_sees_every_round_and_each_peers_samples_across_a_hand_over_and_takes_no_seat():
    with World() as world:
        first, second, third = world.start(3)
        watcher = Watcher(world)
        world.train(rounds=5)
        world.run(0.3)
        world.kill(first)
        world.train(rounds=5)
        for node in (second, third):
            node.pause = 100
        world.run(5)

        assert watcher["epoch"] == second.head.epoch and watcher["commit"] == second.head.id.hex()
        given = sum((Counter(commit.samples) for commit in world.commits), Counter())
        assert {peer["id"]: peer["samples"] for peer in watcher["peers"]} == {n: given[n] for n in "bc"}
        assert watcher.states() == {"a": "gone", "b": "training", "c": "training"}
        assert [event["peer"] for event in watcher["events"] if event["kind"] == "joined"].count("c") == 1
        assert {frame.name for frame in world.frames if frame.sender == "watcher"} <= {
            "preamble",
            "look",
            "ping",
        }
        assert "watcher" not in second.roster


def test_departures_have_their_causes():
    with World() as world:
        _, leaver, killed, unplugged = world.start(4)
        watcher = Watcher(world)
        world.until(lambda: watcher["live"])
        world.run(5)
        world.leave(leaver)
        world.kill(killed)
        world.unplug(unplugged)
        world.until(lambda: len(watcher["gone"]) == 3, within=10)
        assert watcher.events("left") == {"b": ""}
        assert watcher.events("lost") == {"c": "the connection closed", "d": "silent for 1.5 s"}


def test_it_says_when_the_swarm_is_lost_and_finds_it_again():
    with World() as world:
        watcher = Watcher(world)
        world.run(2)
        assert (watcher["live"], watcher["problem"]) == (False, "no peer is listed under it")
        [only] = world.start(1)
        world.until(lambda: watcher["live"] and watcher["epoch"], within=5)
        world.unplug(only)
        world.until(lambda: not watcher["live"], within=8)
        assert watcher["epoch"] > 0
        world.add()
        world.until(lambda: watcher["live"], within=30)
        assert watcher.states() == {"b": "training"}  # of a new history, in which the first has no part


def test_an_exclusion_is_shown_with_its_cause():
    with robust_world() as world:
        *_, bad = start(world, [1, 1, 1, 1e6])
        watcher = Watcher(world)
        world.until(lambda: watcher.states().get(bad.name) == "excluded", within=25)
        assert "for 10 minutes" in (cause := watcher.events("excluded")[bad.name])
        assert "times the usual size" in cause


def test_a_slow_link_is_named_and_the_phases_add_up():
    with World(recipe=Recipe(values=200_000)) as world:
        world.start(3)
        slow = world.add_needed(up=400_000, down=400_000)
        world.train(rounds=36, within=400)
        watcher = Watcher(world)
        world.until(lambda: watcher["live"])
        worst = watcher["held_up_by"][0]
        assert (worst["peer"], worst["phase"]) == (slow.name, "exchanging") and worst["share"] > 0.4
        [row] = [peer for peer in watcher["peers"] if peer["id"] == slow.name]
        assert row["up_mbit"] == pytest.approx(3.2, rel=0.3)
        commits = world.commits[: watcher["epoch"]]
        assert sum(watcher["round_seconds"].values()) == pytest.approx(
            (commits[-1].at - commits[-33].at) / 32, rel=0.02
        )


@pytest.mark.parametrize("seed", range(4))
def test_a_peer_that_answers_the_call_late_is_named(seed):
    """Its answers cost a fifth of each round, and a tenth is the least that is named."""
    with World(seed, Recipe(target=8)) as world:
        world.start(2)
        far = world.add(delay=0.4)
        watcher = Watcher(world)
        world.run(50)
        for _ in range(3):
            world.run(10)
            assert (far.name, "calling") in {(h["peer"], h["phase"]) for h in watcher["held_up_by"][:2]}


def test_an_assistant_is_no_trainer_and_missing_peers_are_shown():
    with World(recipe=Recipe(min_peers=2)) as world:
        world.add(assists=True)
        world.add(reach="outbound")
        watcher = Watcher(world)
        world.run(10)
        assert watcher.states() == {"a": "assisting", "b": "training"}
        assert [(peer["id"], peer["reachable"]) for peer in watcher["peers"]] == [("b", False)]
        assert watcher["next_round"] == {
            "phase": "gathering",
            "samples": 24,
            "target": 24,
            "due": 1,
            "min_peers": 2,
        }


def test_a_closed_run_shows_itself_only_to_a_token_and_only_until_that_is_revoked():
    with OwnedWorld(admission="token") as world:
        owner = world.add()
        stranger, guest = Watcher(world, "stranger"), Watcher(world, "guest", token := world.token())
        world.until(lambda: stranger.error and guest["live"], within=10)
        assert "admits only holders of a token" in str(stranger.error)
        assert not world.sent("view", to=stranger) and guest["join_line"] is None
        world.revoke(token, telling=owner)
        world.until(lambda: guest.error, within=10)
        assert "has been revoked" in str(guest.error)


def test_a_crowd_of_strangers_shares_one_allowance_and_does_not_slow_a_token_holder():
    with OwnedWorld() as world:
        world.add()
        crowd = [Watcher(world, f"stranger{number}") for number in range(40)]
        guest = Watcher(world, "guest", world.token())
        world.run(10)
        since = world.now
        world.run(20)
        own = len(world.sent("view", to=guest, since=since))
        assert own >= 18
        assert len(world.sent("view", since=since)) - own <= 20 * status.VIEWS_PER_SECOND + 1
        assert all(watcher["live"] and watcher["join_line"] == "the line" for watcher in crowd)


def test_it_finds_an_owner_that_has_come_back_at_another_address_than_its_invite_gives():
    with OwnedWorld() as world:
        owner = world.add()
        watcher = Watcher(world, anchors=(owner.host.contact,))
        world.until(lambda: watcher["live"], within=5)
        world.kill(owner)
        world.until(lambda: not watcher["live"], within=5)
        world.restart(owner, moved=True)
        world.until(lambda: watcher["live"], within=20)


def test_a_sample_counts_once_however_many_fragments_take_turns():
    with World(recipe=Recipe(fragments=2)) as world:
        [only] = world.start(1)
        watcher = Watcher(world)
        world.run(100)
        rate = only.batch / only.batch_seconds
        assert watcher["samples_per_second"] == pytest.approx(rate, rel=0.1)
        assert watcher.board.curve.columns()["samples_per_second"][-1] == pytest.approx(rate, rel=0.1)
        assert (
            watcher["samples"] == watcher["peers"][0]["samples"] == pytest.approx(rate * world.now, rel=0.1)
        )


@pytest.mark.parametrize(
    ("recipe", "losses"),
    [(Recipe(target=12, overlap=True), [1.0, 2.0, 3.0]), (Recipe(fragments=1, delay=2), [2.0])],
    ids=["overlap", "diloco"],
)
def test_a_round_that_is_tried_again_has_no_figures_of_batches_that_it_does_not_hold(recipe, losses):
    _, engine = recipe.build(0, lambda: 0.0)
    replica = engine.replica
    replica.arrived(True)

    def step(loss):
        engine.shared.figures.report({"loss": loss})
        with closing(engine.step(BatchSize(4, 4))) as waits:
            next(waits, None)

    for loss in losses:
        step(loss)
    first = replica.seal()
    step(100.0)
    replica.release()
    again = replica.seal()
    assert again.samples == first.samples == 4 * len(losses)
    assert again.figures == first.figures == {"loss": Mean(value=2.0, samples=first.samples)}
    if recipe.overlap:
        replica.release()
        engine.method.run_pending()
        merged = replica.seal()
        assert (merged.samples, merged.figures) == (16, {"loss": Mean(value=26.5, samples=16)})


def test_strangers_cannot_take_every_watchers_place(monkeypatch):
    monkeypatch.setattr(status, "MAX_WATCHERS", 3)
    with OwnedWorld() as world:
        world.add()
        crowd = [Watcher(world, f"stranger{number}") for number in range(5)]
        world.run(5)
        guest = Watcher(world, "guest", world.token())
        world.run(5)
        assert sum(watcher["live"] for watcher in crowd) == 3 and guest["live"]
