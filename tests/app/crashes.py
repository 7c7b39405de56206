"""A real organiser that is killed again and again, beside plain PyTorch on the same batches.

The tests play a few kills, and scripts/crashes as many as are asked for.
"""

import math
import random
import re
import signal
import threading
import time
from collections import Counter
from contextlib import closing, suppress

from torch.testing import assert_close

import collabopt
from collabopt.app.runs import Job, parse_run_file
from collabopt.app.storage.recovery import recover
from collabopt.optim.base import OptimizerHandle
from collabopt.optim.storage.checkpoints import CheckpointFolder
from tests.net.contract.networks import free_address
from tests.support.commands import Terminals
from tests.support.swarms import PATIENCE

BATCH = 8
RUN = f"""
version: 1
name: poems
task: byte-lm
model: {{width: 16, layers: 1, heads: 2}}
data: {{context: 16}}
method: {{name: collaborative, target_batch_size: {BATCH}}}
optimizer: {{name: adamw, lr: 8e-3}}
schedule: {{warmup_epochs: 20}}
aggregator: mean
"""


def job_of(run_file):
    return Job(parse_run_file(run_file if isinstance(run_file, bytes) else run_file.encode(), "run.yaml"))


def backward(job, model, epoch):
    model.zero_grad()
    loss = job.loss(model, next(iter(job.batches("fixed", epoch * BATCH, BATCH))))
    loss.backward()
    return loss.item()


class Reference:
    """Plain PyTorch. An epoch's batch is fixed, so its weights do not depend on what was killed when."""

    def __init__(self, run_file=RUN):
        self._job = job_of(run_file)
        self._model = self._job.build_model()
        self._optimizer = self._job.build_optimizer(self._model)
        self._schedule = self._job.method()[1]["scheduler"](self._optimizer)
        self._weights = []

    def at(self, epoch):
        while len(self._weights) <= epoch:
            self._weights.append({name: p.detach().clone() for name, p in self._model.named_parameters()})
            backward(self._job, self._model, len(self._weights) - 1)
            self._optimizer.step()
            self._schedule.step()
        return self._weights[epoch]

    def check(self, state):
        assert_close(state["run"]["weights"], self.at(state["epoch"]), rtol=0, atol=0)


class Volunteer:
    """Trains in this process on the reference's batches, and outlives every organiser."""

    def __init__(self, invite, run_file=RUN, *, last_epoch=math.inf, name="Ann"):
        job = self._job = job_of(run_file)
        self._model = job.build_model()
        kind, options = job.method()
        self._peer = collabopt.Peer.from_invite(invite, client_mode=True, name=name)
        self.opt = kind(
            self._model, job.build_optimizer(self._model), peer=self._peer, run_id="poems", **options
        )
        self.last_epoch = last_epoch
        self._thread = threading.Thread(target=self._train, daemon=True)
        self._thread.start()

    def _train(self):
        with suppress(collabopt.CollaboptError):
            while self.opt.is_alive():
                if self.opt.local_epoch >= self.last_epoch:
                    time.sleep(0.02)
                    continue
                self.opt.report(loss=backward(self._job, self._model, self.opt.local_epoch))
                self.opt.step(batch_size=BATCH)

    def close(self):
        self._peer.shutdown()
        self._thread.join(PATIENCE)


class Organiser:
    """`collabopt create`, on the same port at every start."""

    def __init__(self, terminals):
        self.terminals = terminals
        self._address = free_address()

    def start(self, *flags, run_file=RUN, **options):
        (self.terminals.folder / "run.yaml").write_text(run_file)
        return self.terminals.run(
            "owner", "create", "run.yaml", "--json", "--host-maddrs", self._address, *flags, **options
        )

    @property
    def folder(self):
        [folder] = self.terminals.folder.glob("owner/runs/*/owner")
        return folder

    def recovered(self, checkpoints=None):
        return recover(CheckpointFolder(checkpoints or self.folder / "checkpoints"), job_of).state


def resumed_epoch(owner):
    owner.prints()
    return int(found[1]) if (found := re.search(r"goes on from epoch (\d+)", owner.stderr)) else 0


def play(folder, kills, seed, tell=lambda news: None):
    """Gives how many kills came during a save, and how many lost no round or one."""
    choose, reference, seen = random.Random(seed), Reference(), Counter()
    with closing(Terminals(folder)) as terminals:
        organiser = Organiser(terminals)
        owner = organiser.start()
        with closing(Volunteer(owner.prints()["invite"])) as volunteer:
            epoch, saves = 0, False
            for number in range(kills):
                further = epoch + choose.randrange(2, 8)
                owner.until(lambda: volunteer.opt.local_epoch >= further)  # noqa: B023
                if saves:
                    _await_a_draft(organiser.folder / "checkpoints")
                time.sleep(choose.uniform(0, 0.002 if saves else 0.05))
                owner.stop(signal.SIGKILL)
                seen["in a save"] += any(organiser.folder.glob("checkpoints/.collabopt-saving-*"))
                reached = OptimizerHandle(volunteer.opt).latest.epoch

                reference.check(state := organiser.recovered())
                epoch = state["epoch"]
                assert epoch >= reached - 1, f"kill {number} of seed {seed}"
                seen["lost one round" if epoch < reached else "lost none"] += 1
                saves = number % 2 == 0
                owner = organiser.start("--checkpoint-every", "0.05s" if saves else "1h", "--keep", 2)
                assert resumed_epoch(owner) == epoch
                tell(
                    f"Kill {number + 1}: the volunteer had epoch {reached}, and the run goes on from {epoch}."
                )
            owner.until(lambda: volunteer.opt.local_epoch > epoch + 2)
            owner.stop()
            reference.check(volunteer.opt.state_dict())
            reference.check(organiser.recovered())
    return seen


def _await_a_draft(folder):
    deadline = time.monotonic() + PATIENCE
    earlier = set(folder.glob(".collabopt-saving-*"))
    while not set(folder.glob(".collabopt-saving-*")) - earlier:
        assert time.monotonic() < deadline, "nothing is being saved"
        time.sleep(0.0002)
