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


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "in parts"])
@pytest.mark.parametrize("interrupted", [False, True])
def test_peers_that_come_and_go_share_out_a_pass(swarm, tmp_path, monkeypatch, whole, interrupted):
    monkeypatch.setattr(leases, "SWEEP_SECONDS", 0)
    monkeypatch.setattr(leases, "FIRST_GRACE", 0)
    monkeypatch.setattr(leases, "GRACE", 0)
    if whole:
        monkeypatch.setattr("collabopt.tasks.language_task.LanguageTask.whole_bytes", 10**6)
    folder = write(tmp_path, {f"{file}.npy": numbered(file) for file in range(FILES)})
    sections = {"model": {"width": 4, "layers": 1, "heads": 1}, "data": {"context": 4}, "codec": "none"}
    method, seen = {"target_batch_size": 96, "min_peers": 1}, []

    def job():
        return job_for(own=folder, version=2, method=method, aggregator="mean", **sections)

    def join(_):
        kind, options = (own := job()).method()
        opt = swarm.join(model := own.build_model(), own.build_optimizer(model), kind, **options)
        (feed := LeasedFeed(own)).start(OptimizerHandle(opt), 16)
        return own, opt, feed

    def train(peer, rounds, *, settles=True):
        """What it has drawn counts once a round has held it."""
        own, opt, feed = peer
        batches, counted = [], 0
        while counted < rounds:
            epoch, (size, batch) = opt.local_epoch, feed.take(16)
            own.loss(opt.model, batch).backward()
            opt.step(batch_size=size)
            batches += map(bytes, batch["tokens"])
            if opt.local_epoch != epoch:
                if settles:
                    feed.settle()
                counted += 1
        seen.extend(batches)

    parts = job().data.parts
    pieces = [piece for shard in range(parts.shards) for piece in parts.read("", 0, shard, 0, parts.parts)]
    every = {bytes(row) for piece in pieces for row in piece.take(len(piece.places))["tokens"]}
    # The first coordinates, and so reaches its leases with no link.
    ann, bob, eve = map(join, range(3))
    train(bob, 2)
    train(bob, 1, settles=not interrupted)  # as when its last round ends while it leaves
    bob[2].close()
    bob[1].shutdown()
    train(ann, 2)
    ann[2].close()
    ann[1].shutdown()
    eventually(lambda: len(OptimizerHandle(eve[1]).members) == 1)
    while not every <= set(seen):
        assert len(seen) < 1.3 * len(every)
        train(eve, 1)
    eve[2].close()
    assert set(Counter(seen[: int(0.8 * len(every))]).values()) == {1}
