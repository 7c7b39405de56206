"""Who gets which parts: the desk's rules with no network, and the record that keeps them."""

import random
from collections import Counter
from functools import partial

import pytest

from collabopt.protocol.leases import MAX_HELD, Usage, WantLease
from collabopt.protocol.records import Head
from collabopt.protocol.rows import MAX_MEASURED, Measured
from collabopt.swarm.record import RunRecord, core
from collabopt.swarm.record.leases import LeaseDesk
from tests.sim.public import MBIT, PublicWorld
from tests.sim.recipe import Recipe

DATA = "0" * 32
ANN, BOB, EVE = (f"12D3KooW{letter * 44}" for letter in "ABE")


class Run:
    """Each part has `each` samples, and a shard has `real` of the `parts` that it might."""

    def __init__(self, shards=1, parts=1000, real=None, each=1):
        self.layout = {"data": DATA, "shards": shards, "parts": parts}
        self.real, self.each = real or parts, each
        self.credit, self.trained, self.held = Counter(), [], {}
        self.record = RunRecord()
        self.restart()

    def restart(self):
        """As a new coordinator does, from another's rows."""
        rows, self.record = self.record.leases(), RunRecord()
        self.record.take_notes(rows)
        self.desk = LeaseDesk(self.record.leases(), lambda peer, epoch: self.credit[peer])

    def samples_of(self, lease):
        parts = range(lease.start, min(lease.stop, self.real))
        return [(lease.visit, part, n) for part in parts for n in range(self.each)][lease.skip :]

    def ask(self, peer, wanted=8):
        held = self.held.setdefault(peer, {})
        usages = [
            Usage(
                serial=lease.serial,
                used=used,
                size=len(self.samples_of(lease)),
                ends_shard=lease.stop >= self.real,
            )
            for lease, used in held.items()
        ]
        lease = self.desk.answer(peer, WantLease(**self.layout, wanted=wanted, held=tuple(usages)), 0)
        self.record.note_leases(self.desk.changes())
        self.held[peer] = {old: used for old, used in held.items() if used < len(self.samples_of(old))}
        if lease.stop > lease.start:
            self.held[peer][lease] = 0
        return lease

    def train(self, peer):
        """On one sample, with the next lease asked for ahead."""
        while (
            len(left := [h for h, used in self.held.get(peer, {}).items() if used < len(self.samples_of(h))])
            < 2
        ):
            self.ask(peer)
        self.trained.append(self.samples_of(left[0])[self.held[peer][left[0]]])
        self.held[peer][left[0]] += 1
        self.credit[peer] += 1

    def kill(self, peer):
        self.held.pop(peer, None)
        self.desk.take_back(peer, 0)
        self.record.note_leases(self.desk.changes())


@pytest.mark.parametrize("layout", [(1, 700, 700, 1), (7, 400, 20, 5), (2, 900, 70, 5)], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_a_pass_has_each_sample_once_whoever_leaves_dies_or_coordinates(monkeypatch, layout, seed):
    monkeypatch.setattr(core, "MAX_LEASED", 48)  # so that old rows go
    run, draw, events = Run(*layout), random.Random(seed), Counter()
    peers = [f"12D3KooW{letter * 44}" for letter in "ABCDE"]
    for _ in range(2100):
        run.train(peer := draw.choice(peers))
        event = draw.choices(["none", "leave", "kill", "return", "restart"], [200, 1, 1, 1, 1])[0]
        events[event] += 1
        if event == "leave":
            run.ask(peer, 0)
            run.kill(peer)
        elif event == "kill":
            run.kill(peer)
        elif event == "return":  # before it is missed
            del run.held[peer]
        elif event == "restart":
            run.restart()
    assert len(events) == 5 and len(set(run.trained)) == len(run.trained)
    assert sum(visit < layout[0] for visit, _, _ in run.trained) == 700
    assert len(run.record.leases()) <= 48


def test_a_peer_keeps_to_its_shard_and_shards_are_shared_only_when_none_is_free():
    run = Run(shards=2, parts=1000)
    assert [run.ask(peer).visit for peer in (ANN, BOB, ANN, BOB, ANN, EVE)] == [0, 1, 0, 1, 0, 1]


def test_one_who_was_away_is_told_what_it_has_lost():
    run = Run()
    first = run.ask(ANN)
    run.desk.take_back(ANN, 0)
    assert run.ask(BOB).start == first.start
    assert run.ask(ANN).lost == (first.serial,)


def test_a_capped_peer_that_leaves_says_how_far_it_came_and_credit_settles_its_last_round():
    credit = [0, 10, 15]  # by epoch
    desk, want = LeaseDesk([], lambda peer, epoch: credit[epoch]), partial(WantLease, **Run().layout)
    first = desk.answer(ANN, want(wanted=100), 0)
    desk.answer(ANN, want(wanted=0, held=(Usage(serial=first.serial, used=40),), epoch=1), 2)
    desk.take_back(ANN, 2)
    assert desk.answer(BOB, want(wanted=100), 2).skip == 45


def test_a_lease_is_not_passed_on_while_a_round_may_still_hold_its_samples():
    with PublicWorld(recipe=Recipe(aggregator="centered_clip", values=400_000, target=24)) as world:
        organiser, (gone, other, _) = world.open_run(3, organiser={"up": 2 * MBIT, "down": 2 * MBIT})
        record = organiser.member.record

        def ask(node):
            want, leases = WantLease(**Run().layout, wanted=100, epoch=record.epoch), []
            organiser.loop.call_soon(lambda: leases.append(record.answer_lease(node.name, want)))
            world.until(lambda: leases)
            return leases[0]

        first, since, epoch = ask(gone), world.now, record.epoch
        world.until(lambda: world.sent("start", since=since))
        world.run(5)
        world.kill(gone)
        for _ in range(8):
            assert ask(other).start >= first.stop and record.epoch == epoch
            world.run(1)
        world.await_rounds(1)
        passed, counted = ask(organiser), record.credit_at(gone.name, epoch + 1)
        assert (passed.start, passed.skip) == (first.start, counted - record.credit_at(gone.name, epoch))
        assert passed.skip > 0


def test_a_peer_that_restarts_in_mid_round_is_not_leased_the_samples_that_the_round_holds():
    with PublicWorld(recipe=Recipe(aggregator="centered_clip", values=400_000, target=24)) as world:
        organiser, (gone, *_) = world.open_run(3, organiser={"up": 2 * MBIT, "down": 2 * MBIT})
        record = organiser.member.record

        def ask(node):
            want = WantLease(**Run().layout, wanted=100, epoch=record.epoch)
            asking = node.loop.create_task(node.member.leases.ask(want, node.member.record))
            world.until(asking.done)
            return asking.result()

        first, since, epoch = ask(gone), world.now, record.epoch
        world.until(lambda: world.sent("start", since=since))
        world.run(5)
        world.kill(gone)
        back = world.restart(gone)
        world.until(lambda: back.roster)
        assert record.epoch == epoch
        again, counted = ask(back), record.credit_at(gone.name, epoch + 1)
        assert (again.start, again.skip) == (first.start, counted - record.credit_at(gone.name, epoch))
        assert again.skip > 0


def test_a_greedy_peer_gets_little_and_false_numbers_reach_nobody_else():
    run = Run()
    for _ in range(MAX_HELD):
        assert 0 < (lease := run.ask(EVE, 1 << 40)).stop - lease.start <= 250
    assert run.desk.answer(EVE, WantLease(**run.layout | {"parts": 5}, wanted=9, least=9), 0).stop == 5
    assert (run.ask(ANN).visit, run.ask(ANN).visit) == (0, 0)


def test_leases_and_held_out_losses_outlive_a_restart_and_are_bounded(tmp_path):
    run, record = Run(), RunRecord(tmp_path / "record.sqlite")
    first = run.ask(ANN)
    record.note_leases(run.record.leases())
    for epoch in range(MAX_MEASURED + 50):
        record.note_loss(Head(epoch=epoch, id=bytes(16), samples=0), 1.0 if epoch == 7 else 2.0)
    record.close()
    (again := RunRecord(tmp_path / "record.sqlite")).close()
    [row] = again.leases()
    assert (row.peer, row.start, row.stop, row.state) == (ANN, first.start, first.stop, "held")
    epochs = {row.epoch for row in again.notes() if isinstance(row, Measured)}
    assert len(epochs) == MAX_MEASURED and epochs >= {0, 7, MAX_MEASURED + 49}
    again.note_head(Head(epoch=9, id=bytes(16), samples=0).rolled_back(1))
    assert max(row.epoch for row in again.notes() if isinstance(row, Measured)) <= 9
