"""Real peers draw from one data set through the run's leases."""

from collections import Counter

import numpy
import pytest

from collabopt.app.volunteer.feeds import LeasedFeed
from collabopt.optim.base import OptimizerHandle
from collabopt.swarm import leases
from tests.support.jobs import job_for
from tests.support.swarms import eventually
from tests.tasks.test_formats import npy, write
from tests.tasks.test_shards import tiny_parts  # noqa: F401

FILES, WINDOWS = 3, 720


def numbered(file):
    """Each window of 5 tokens spells its own number."""
    return npy(numpy.array([[file, *divmod(n, 256), 9] for n in range(WINDOWS)], numpy.uint16))


class Peer:
    def __init__(self, swarm, folder, **method):
        sections = {"model": {"width": 4, "layers": 1, "heads": 1}, "data": {"context": 4}, "codec": "none"}
        method |= {"min_peers": 1}
        self.job = job = job_for(own=folder, version=2, method=method, aggregator="mean", **sections)
        kind, options = job.method()
        self.opt = swarm.join(model := job.build_model(), job.build_optimizer(model), kind, **options)
        self.handle, self.feed = OptimizerHandle(self.opt), LeasedFeed(job)

    def every_sample(self):
        parts = self.job.data.parts
        pieces = (
            piece for shard in range(parts.shards) for piece in parts.read("", 0, shard, 0, parts.parts)
        )
        return {bytes(row) for piece in pieces for row in piece.take(len(piece.places))["tokens"]}

    def draw(self):
        self.feed.start(self.handle, 16)
        return self.feed.take(16)

    def train(self, rounds, *, settles=True):
        """Returns the samples that it has drawn."""
        drawn = []
        while rounds:
            epoch, (size, batch) = self.opt.local_epoch, self.draw()
            self.job.loss(self.opt.model, batch).backward()
            self.opt.step(batch_size=size)
            drawn += map(bytes, batch["tokens"])
            if self.opt.local_epoch != epoch:
                rounds -= 1
                if settles:
                    self.feed.settle()
        return drawn

    def leave(self):
        self.feed.close()
        self.opt.shutdown()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in "SWEEP_SECONDS", "FIRST_GRACE", "GRACE":
        monkeypatch.setattr(leases, name, 0)
    return write(tmp_path, {f"{file}.npy": numbered(file) for file in range(FILES)})


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "in parts"])
@pytest.mark.parametrize("interrupted", [False, True])
def test_peers_that_come_and_go_share_out_a_pass(swarm, folder, monkeypatch, whole, interrupted):
    if whole:
        monkeypatch.setattr("collabopt.tasks.language_task.LanguageTask.whole_bytes", 10**6)
    # The first coordinates, and so reaches its leases with no link.
    ann, bob, eve = peers = [Peer(swarm, folder, target_batch_size=96) for _ in range(3)]
    for peer in peers:
        peer.feed.start(peer.handle, 16)
    every, seen = ann.every_sample(), bob.train(2)
    seen += bob.train(1, settles=not interrupted)  # as when its last round ends while it leaves
    bob.leave()
    seen += ann.train(2)
    ann.leave()
    eventually(lambda: len(eve.handle.members) == 1)
    while not every <= set(seen):
        assert len(seen) < 1.3 * len(every)
        seen += eve.train(1)
    eve.feed.close()
    assert set(Counter(seen[: int(0.8 * len(every))]).values()) == {1}


ENDINGS = {
    "a first round of many leases": ({"target_batch_size": 640}, 1),
    "overlap": ({"target_batch_size": 96, "overlap": True}, 4),
    "fragments": ({"name": "diloco", "sync_every": 6, "fragments": 2}, 5),
}


@pytest.mark.parametrize("says_so", [True, False], ids=["leaves", "is killed"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_only_the_samples_that_counted_are_left_out_of_the_rest_of_a_pass(swarm, folder, ending, says_so):
    method, rounds = ENDINGS[ending]
    ann, bob = (Peer(swarm, folder, **method) for _ in range(2))
    every, drawn = ann.every_sample(), bob.train(rounds)
    drawn += bob.train(1, settles=False) if rounds > 1 else map(bytes, bob.draw()[1]["tokens"])
    if says_so:
        bob.feed.close()
    bob.opt.shutdown()
    coordinator = ann.opt._driver._member._coordinator
    eventually(lambda: len(ann.handle.members) == 1 and not coordinator._rounds.may_count(bob.opt.peer_id))
    rest = set()
    while not every <= {*drawn, *rest}:
        rest.update(map(bytes, ann.draw()[1]["tokens"]))
        assert len(rest) < len(every), "a second pass has ended"
    ann.feed.close()
    bob.feed.close()
    assert len(every - rest) == ann.handle.latest.samples // ann.job.run.fragments > 0
