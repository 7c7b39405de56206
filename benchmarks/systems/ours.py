"""collabopt, through its public interface alone."""

import time
from importlib import import_module

import collabopt
from benchmarks.systems.trainer import Trainer


class Ours(Trainer):
    def __init__(self, place, workload):
        super().__init__(place, workload)
        import_module("collabopt.net.host")  # now, in all workers at once, and not when each one's turn comes

    def connect(self, addresses):
        self.peer = collabopt.Peer(addresses, host_maddrs=f"/ip4/{self.place.address}/tcp/0", upnp=False)
        return self.peer.addresses

    def join(self, method="CollaborativeOptimizer", run_id="benchmark", **options):
        self.optimizer = getattr(collabopt, method)(
            self.work.model,
            self.inner,
            peer=self.peer,
            run_id=run_id,
            batch_size_per_step=self.work.batch_size,
            scheduler=self.work.scheduler,
            **options,
        )

    def round(self):
        """A whole round: from handing over the gradients until the new weights are in place."""
        epoch, started = self.epoch(), time.monotonic()
        while self.epoch() == epoch:
            self.step()
        return started, time.monotonic()

    def bytes_sent_in(self, rounds):
        sent = 0
        for _ in range(rounds):
            self.round()
            sent += self.optimizer.last_round.bytes_sent
        return sent

    def peer_id(self):
        return self.peer.peer_id

    def share(self):
        return self.optimizer.last_round.shares.get(self.peer.peer_id, 0.0)

    def details(self):
        report = self.optimizer.last_round
        if report is None or report.epoch != self.epoch():  # the epoch came with a download
            return {}
        return {"coordinator": report.coordinator, "samples": dict(report.samples)}


def lockstep(peers):
    """The options under which every round holds exactly one batch from each peer."""
    return {"count": peers, "min_peers": peers, "target_batch_size": 1}
