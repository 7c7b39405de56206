"""The training loop that every system runs."""

import time
from dataclasses import dataclass, field

from blake3 import blake3


@dataclass(frozen=True)
class Commit:
    """A peer's report that its epoch has changed. Only collabopt knows the fields after `weights`."""

    at: float  # Linux's monotonic clock, which all processes share
    epoch: int
    weights: str
    coordinator: str = ""
    samples: dict = field(default_factory=dict)


class Trainer:
    """One peer. A subclass adds `connect(addresses)`, and `join(**options)`, which sets `optimizer`."""

    FOUNDER_FIRST = True

    def __init__(self, place, workload):
        self.place = place
        self.work = workload(place.index)
        self.inner = self.work.optimizer(self.work.model.parameters())
        self.optimizer = self.inner
        self._schedule = None

    def step(self):
        self.work.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def steps(self, count):
        for _ in range(count):
            self.step()

    def scheduled_steps(self, count):
        """Plain PyTorch, where no optimizer steps the schedule."""
        self._schedule = self._schedule or self.work.scheduler(self.inner)
        for _ in range(count):
            self.step()
            self._schedule.step()

    def train(self):
        """Train until killed, and report each change of epoch."""
        while True:
            epoch = self.epoch()
            self.step()
            if self.epoch() != epoch:
                self.place.report(Commit(time.monotonic(), self.epoch(), self.digest(), **self.details()))

    def computing(self, warm_up, count):
        """The share of `count` steps' time that goes to batches and to the inner optimizer."""
        self.steps(warm_up)
        started, before = time.monotonic(), self.work.busy_seconds
        self.steps(count)
        return (self.work.busy_seconds - before) / (time.monotonic() - started)

    def learning_curve(self, goal, seconds, samples):
        """Train until the held-out loss meets `goal`, or for `seconds`. Returns pairs of time and loss."""
        curve = [(0.0, self.work.held_out_loss(samples))]
        started = time.monotonic()
        while curve[-1][1] > goal and curve[-1][0] < seconds:
            self.step()
            elapsed = time.monotonic() - started
            if elapsed >= curve[-1][0] + max(1.0, elapsed / 20):  # rarely, since it holds up the training
                curve.append((elapsed, self.work.held_out_loss(samples)))
        return curve

    def held_out_loss(self, samples):
        return self.work.held_out_loss(samples)

    def epoch(self):
        return self.optimizer.local_epoch

    def digest(self):
        hasher = blake3()
        for parameter in self.work.model.parameters():
            hasher.update(parameter.detach().numpy().tobytes())
        return hasher.hexdigest(8)

    def details(self):
        return {}
