"""The run's record alone: made-up histories, beside the sums of their plans."""

import logging
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from collabopt.errors import StateError
from collabopt.protocol.contact import Contact
from collabopt.protocol.news import MAX_FIGURES, Profile
from collabopt.protocol.records import Head, Plan, Seat
from collabopt.protocol.rows import MAX_CREDITED, MAX_EVENTS, MAX_POINTS, Credit, Event, Measured, Point, Span
from collabopt.swarm.record import RunRecord, store
from collabopt.swarm.record.core import MAX_PEOPLE
from tests.support.swarms import eventually

FIXTURE = Path(__file__).parents[1] / "fixtures" / "record-1" / "record.sqlite"
FIXTURE_HEAD = bytes.fromhex("dc0752535daf4c47af42d81e5a7e5f30")
FIXTURE_KEPT = bytes.fromhex("c64a60cc5b781d75362b6d1d7ebd9335")
"""A commit id hashes its plan, so a story told in a later wire format has others."""
DIGEST = bytes(16)
ORIGIN = Head(epoch=0, id=DIGEST, samples=0)
NAME = "'); DROP TABLE rows; -- <b>\x00\u200d"


class Story:
    """One history, which may be continued from any of its heads."""

    def __init__(self, rounds=0, record=None):
        self.head, self.plans = ORIGIN, []
        self.go(rounds, record)

    def go(self, rounds, record=None, peers=lambda epoch: {"ann": 1 + epoch % 7, f"p{epoch % 5}": 3}):
        for _ in range(rounds):
            given = peers(self.head.epoch)
            seats = tuple(
                Seat(contact=Contact(id=p), samples=n, share=1, listens=True) for p, n in given.items()
            )
            plan = Plan(parent=self.head, attempt=0, seats=seats, hyperparameters=())
            self.plans.append(plan)
            self.head = plan.head_after(DIGEST)
            if record is not None:
                record.add_round(plan, self.head, {"loss": 1 / self.head.epoch}, 0.5)
        return self

    def back_to(self, epoch, generation=0):
        head, self.plans = self.plans[epoch].parent, self.plans[:epoch]
        self.head = head.rolled_back(generation) if generation else head

    def credit(self, first=0, last=None):
        seats = (seat for plan in self.plans[first:last] for seat in plan.seats)
        return sum((Counter({seat.contact.id: seat.samples}) for seat in seats), Counter())


def shown(record, head, kind):
    return [row for row in record.shown(head, ())[0] if isinstance(row, kind)]


def credit(record, head):
    return Counter({row.person.id: row.samples for row in shown(record, head, Credit)})


def events(record):
    return [(row.kind, row.cause) for row in record.notes() if isinstance(row, Event)]


def test_version_1_opens_and_goes_back_to_its_kept_epoch(tmp_path):
    story = Story(200)
    story.head = story.head.model_copy(update={"id": FIXTURE_HEAD})
    with closing(RunRecord(shutil.copy(FIXTURE, tmp_path))) as record:
        assert credit(record, story.head) == story.credit()
        assert {row.person.name for row in shown(record, story.head, Credit)} == {NAME, ""}
        assert [p.figures["loss"][0] for p in shown(record, story.head, Point)] == [
            1 / n for n in range(1, 201)
        ]
        assert events(record) == [("changed", "lr is now 0.001")]
        story.go(100, record).back_to(13)
        story.head = story.head.model_copy(update={"id": FIXTURE_KEPT})
        assert credit(record, story.head) == story.credit()


def test_version_1_becomes_version_2_and_keeps_its_rows(tmp_path):
    before = store.Store(path := Path(shutil.copy(FIXTURE, tmp_path))).read()
    with closing(RunRecord(path)) as record:
        record.note_loss(Story(200).head, 1.5)
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
    [added] = [row for row in store.Store(path).read() if row not in before]
    assert (added.epoch, added.held_out_loss) == (200, 1.5)
    assert len(store.Store(path).read()) == len(before) + 1


def test_a_peers_credit_is_known_as_it_stood_at_each_recent_epoch():
    story = Story(300, record := RunRecord())
    for epoch in range(240, 301):
        assert record.credit_at("ann", epoch) == story.credit(last=epoch)["ann"]


def test_version_2_opens_with_its_leases_and_held_out_losses(tmp_path):
    with closing(RunRecord(shutil.copy(FIXTURE.parents[1] / "record-2" / FIXTURE.name, tmp_path))) as record:
        leases = [(row.start, row.stop, row.used, row.state) for row in record.leases()]
        assert sorted(leases) == [(0, 8, 8, "done"), (8, 16, 3, "returned")]
        assert [(r.epoch, r.held_out_loss) for r in record.notes() if isinstance(r, Measured)] == [(20, 1.5)]
        assert record.credit_at("ann", 20) == Story(20).credit()["ann"]


def test_a_newer_version_is_refused_and_left_as_it_is(tmp_path):
    path = Path(shutil.copy(FIXTURE, tmp_path))
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA user_version = {store.VERSION + 1}")
    before = path.read_bytes()
    with pytest.raises(StateError, match="has version 3, and this collabopt reads up to 2"):
        RunRecord(path)
    assert path.read_bytes() == before


def test_rollbacks_are_exact_at_kept_epochs_however_often_and_show_once(tmp_path):
    with closing(RunRecord(tmp_path / "r")) as record:
        record.keep_epochs([77, 333])
        story = Story(1500, record)
    for generation, epoch in [(1, 333), (2, 333), (3, 77)]:
        with closing(RunRecord(tmp_path / "r")) as record:
            story.back_to(epoch, generation)
            record.note_head(story.head)
            assert credit(record, story.head) == story.credit()
            assert shown(record, story.head, Point)[-1].epoch in range(epoch - 3, epoch + 1)
            story.go(200, record, lambda _, peer=f"new{generation}": {peer: 5})
            assert credit(record, story.head) == story.credit() and not record.gaps(story.head)
    assert events(record) == [
        ("rolled_back", f"the owner took the run back from epoch {last} to {epoch}")
        for last, epoch in [(1500, 333), (533, 333), (533, 77)]
    ]


def test_a_head_that_is_behind_deletes_nothing_until_a_commit_builds_on_it():
    story = Story(40, record := RunRecord())
    latest, everything = story.head, story.credit()
    story.back_to(38)
    for head in ORIGIN, story.head:
        record.note_head(head)
    assert (credit(record, ORIGIN), credit(record, story.head)) == (Counter(), story.credit())
    assert credit(record, latest) == everything and not events(record)
    story.go(1, record, lambda _: {"bob": 9})
    assert credit(record, story.head) == story.credit()
    assert [(kind, "rounds 39 to 40" in cause) for kind, cause in events(record)] == [("discarded", True)]


def test_samples_whose_plans_are_unknown_go_to_nobody():
    story, record = Story(50), RunRecord()
    story.go(1000, record)
    assert credit(record, story.head) == story.credit(50) and record.gaps(story.head) == [(0, 50)]
    story.back_to(333)  # inside a merged span
    story.go(1, record, lambda _: {"bob": 9})
    assert credit(record, story.head) == story.credit(50, 256) + Counter(bob=9)


def test_a_checkpoint_of_an_abandoned_branch_credits_nobody_with_the_other_branch():
    record = RunRecord()
    record.keep_epochs([10, 30])
    story = Story(30, record)
    abandoned, shared = story.head, story.credit(0, 10)
    story.back_to(10, 1)
    story.go(40, record, lambda _: {"bob": 1})
    record.note_head(head := abandoned.rolled_back(2))
    assert credit(record, head) == shared


def test_replaying_a_log_counts_each_commit_once():
    story = Story(300, record := RunRecord()).go(5)
    for _ in range(2):
        for plan in story.plans[100:]:
            record.add_replayed(plan, plan.head_after(DIGEST), {})
        assert credit(record, story.head) == story.credit() and not events(record)


def test_a_peer_that_was_away_fills_its_gap_and_keeps_its_own_checkpoints_exact():
    ours, theirs = RunRecord(), RunRecord()
    ours.keep_epochs([77, 91])
    story = Story(100, ours).go(900)
    for plan in story.plans:
        theirs.add_replayed(plan, plan.head_after(DIGEST), {"loss": 1.0})
    asked_at = story.head
    story.go(3, ours)
    assert ours.gaps(story.head) == [(100, 1000)] and theirs.fills(ours.gaps(story.head))
    ours.take_history(theirs.history(), asked_at)
    assert credit(ours, story.head) == story.credit() and not events(ours)
    assert sum(point.rounds for point in shown(ours, story.head, Point)) == 1003
    for generation, epoch in enumerate([91, 77], 1):
        story.back_to(epoch, generation)
        ours.note_head(story.head)
        assert credit(ours, story.head) == story.credit()


def test_two_records_that_each_lack_a_part_make_a_whole():
    ours, theirs = RunRecord(), RunRecord()
    story = Story(20, ours).go(20, theirs)
    theirs.take_history(ours.history(), story.head)
    assert credit(theirs, story.head) == story.credit()


def test_its_size_is_bounded_under_20000_ids_and_the_largest_and_latest_keep_their_credit(tmp_path):
    story = Story()
    with closing(RunRecord(path := tmp_path / "r")) as record:
        record.note("warning", "the loss has diverged")
        for _ in range(5000):
            story.go(1, record, lambda epoch: {"ann": 5} | {f"id{epoch}-{n}": 1 for n in range(4)})
            for seat in story.plans[-1].seats[1:]:
                record.name(seat.contact.id, Profile(name="passer-by"))
            record.note_event("left", seat.contact.id, "", "")
    with closing(RunRecord(path)) as record:
        kept, kinds = credit(record, story.head), Counter(map(type, [*record.history(), *record.notes()]))
    assert (kept.pop("ann"), kept["id4999-3"], set(kept.values())) == (25_000, 1, {1})
    assert len(kept) < MAX_CREDITED and len(record.notes()) <= MAX_PEOPLE + MAX_EVENTS
    assert all(row.person.name for row in shown(record, story.head, Credit) if row.person.id != "ann")
    assert kinds[Span] < 120 and MAX_POINTS / 2 <= kinds[Point] <= MAX_POINTS and kinds[Event] == MAX_EVENTS
    assert ("warning", "the loss has diverged") in events(record)
    assert path.stat().st_size < 2 << 20


def test_merged_points_are_means_by_samples_of_a_bounded_number_of_figures():
    story, record = (
        Story().go(2 * MAX_POINTS, None, lambda epoch: {"ann": 10 if epoch % 2 else 30}),
        RunRecord(),
    )
    for plan in story.plans:
        noise = {f"{plan.parent.epoch}/{k}": 1.0 for k in range(MAX_FIGURES - 1)}
        record.add_round(
            plan, plan.head_after(DIGEST), {"loss": 1.0 if plan.samples == 30 else 5.0} | noise, 0.25
        )
    points = shown(record, story.head, Point)
    assert [point.epoch for point in points] == list(range(2, 2 * MAX_POINTS + 1, 2))
    assert {(p.figures["loss"], p.samples, p.seconds, len(p.figures)) for p in points} == {
        ((2.0, 40), 40, 0.5, MAX_FIGURES)
    }


WHOLE = FIXTURE.read_bytes()
DAMAGE = {f"cut to {size}": WHOLE[:size] for size in (0, 1, 100, 4096, len(WHOLE) // 2, len(WHOLE) - 1)} | {
    "noise": bytes(range(256)) * 64,
    "one digit": WHOLE.replace(b'"ann":7', b'"ann":6'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_kept_aside_and_gives_nobody_too_much(damage, tmp_path, caplog):
    (path := tmp_path / "record.sqlite").write_bytes(DAMAGE[damage])
    story = Story(200)
    with closing(RunRecord(path)) as record:
        assert "record is damaged" in caplog.text
        salvaged = credit(record, story.head)
        assert salvaged <= story.credit() and (salvaged or len(DAMAGE[damage]) < len(WHOLE) // 2)
        story.go(3, record)
    assert (tmp_path / "record.sqlite.damaged-1").read_bytes() == DAMAGE[damage]
    caplog.clear()
    with closing(RunRecord(path)) as record:
        assert credit(record, story.head) == salvaged + story.credit(200) and not caplog.text


@pytest.mark.parametrize("mishap", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:5000])])
def test_a_file_that_is_spoilt_while_in_use_is_written_anew(mishap, tmp_path):
    with closing(RunRecord(path := tmp_path / "r")) as record:
        story = Story(100, record)
        assert record.flush()
        mishap(path)
        story.go(1, record)
    with closing(RunRecord(path)) as record:
        assert credit(record, story.head) == story.credit()


def test_a_full_disk_warns_once_and_loses_nothing(tmp_path, caplog, monkeypatch):
    connect, is_full = store.Store._connect, True

    def on_a_small_disk(self):
        database = connect(self)
        database.execute(f"PRAGMA max_page_count = {4 if is_full else 10_000}")
        return database

    monkeypatch.setattr(store.Store, "_connect", on_a_small_disk)
    with closing(RunRecord(tmp_path / "r")) as record:
        story = Story(100, record)
        assert not record.flush() and not record.flush()
        [warning] = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
        assert "disk is full" in warning and credit(record, story.head) == story.credit()
        is_full = False
        eventually(lambda: (tmp_path / "r").stat().st_size > 4 * 4096)
    with closing(RunRecord(tmp_path / "r")) as record:
        assert credit(record, story.head) == story.credit()
