"""Sees every batch, commit and state in a simulated swarm, and ends the run when a promise breaks."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy
import torch

from collabopt.protocol.records import Head, Plan
from tests.sim.recipe import MOMENTUM, RATE, SLOTS


@dataclass
class Batch:
    peer: str
    size: int
    scale: float
    computed_on: Head
    previous: "Batch | None"
    """The one before it on the same weights, unless something has happened that may drop batches."""
    counted_in: set[bytes] = field(default_factory=set)


@dataclass
class Commit:
    head: Head
    plan: Plan
    at: float
    coordinator: str | None
    holders: list[str] = field(default_factory=list)

    @property
    def samples(self):
        return {seat.contact.id: seat.samples for seat in self.plan.seats if seat.samples}


@dataclass
class _Books:
    row: int
    batches: dict[int, Batch] = field(default_factory=dict)
    count: int = 0
    last: Batch | None = None
    checked_version: int | None = None

    def excuse_losses(self):
        self.last = None
        for batch in self.batches.values():
            batch.previous = None


class Referee:
    def __init__(self, world):
        self._world, self._recipe, self._fail = world, world.recipe, world.timeline.fail
        self.commits = {}
        """By id, in the order in which they were decided."""
        self.splits_excused = self.drift_excused = False
        self.splits = 0
        self.loads = Counter()
        self._books, self._digests, self._reference = {}, {}, {}
        self._at_epoch = defaultdict(list)

    def watch(self, node):
        """Step between the node's member and its replica."""
        books = self._books.setdefault(node.name, _Books(row=len(self._books)))
        books.last = books.checked_version = None
        replica, method = node.engine.replica, node.engine.method
        commit, release, seal, load, rewind = (
            getattr(replica, name) for name in ("commit", "release", "seal", "load", "rewind")
        )
        self._reference[node.head.id] = node.model.flat().astype(float), 0.0
        memory_at_seal = None

        def memory():
            return [t.numpy().tobytes() for exchange in method.exchanges for t in exchange.memory.values()]

        def on_seal():
            nonlocal memory_at_seal
            memory_at_seal = memory()
            return seal()

        def on_release(*, discard=False):
            sealed, books.checked_version = node.engine.shared.sealed, None
            release(discard=discard)
            if sealed and memory() != memory_at_seal:
                self._fail(f"a failed attempt changed the error feedback of {node}")
            if discard:
                books.excuse_losses()

        def on_commit(entry, contribution):
            if entry.plan.parent != node.head:
                self._fail(f"{node} took a commit that does not follow its own last")
            if node.alive or entry.head.id not in self.commits:
                self._note_commit(node, entry)
            if contribution is None or entry.cost.coordinator is None:
                books.excuse_losses()  # it missed the round, and with overlap the next is on the same weights
            return commit(entry, contribution)

        def on_load(snapshot):
            self.loads[node.name] += 1
            books.excuse_losses()
            load(snapshot)

        def on_rewind():
            books.excuse_losses()
            return rewind()

        replica.seal, replica.release, replica.commit = on_seal, on_release, on_commit
        replica.load, replica.rewind = on_load, on_rewind

    def begin_batch(self, node, scale):
        books, applied = self._books[node.name], node.engine.shared.applied
        slot, books.count = books.count % SLOTS, books.count + 1
        previous = books.last if books.last and books.last.computed_on == applied else None
        batch = books.batches[slot] = Batch(node.name, node.batch, scale, applied, previous)
        books.last = previous if numpy.isnan(scale) else batch
        node.model.show_gradient(books.row, slot, scale)

    def check_state(self, node):
        """One commit id means one state, and that state is plain SGD on the committed means."""
        books, state, applied = self._books[node.name], node.engine.state, node.engine.shared.applied
        if books.checked_version == state.version:
            return
        books.checked_version, digest = state.version, state.digest()
        if digest == self._digests.get(applied.id):
            return
        if self._digests.setdefault(applied.id, digest) != digest and not self.drift_excused:
            self._fail(f"{node} holds another state than its peers do at epoch {applied.epoch}")
        if not self._recipe.fragments:
            weights, _ = self._reference[applied.id]
            if not numpy.abs(node.model.flat() - weights).max() < 1e-3:
                self._fail(f"the weights of {node} at epoch {applied.epoch} are not those of plain SGD")

    def _note_commit(self, node, entry):
        head, plan = entry.head, entry.plan
        if head.id not in self.commits:
            commit = self.commits[head.id] = Commit(head, plan, self._world.now, entry.cost.coordinator)
            self._at_epoch[head.epoch].append(head)
            self._world.note(f"commit {head.epoch} {head.id.hex()[:6]} of {commit.samples}")
            if len(commit.samples) < self._recipe.min_peers:
                self._fail(f"epoch {head.epoch} has fewer contributors than min_peers")
            if not self._recipe.fragments:
                self._check_update(node, entry, commit)
        self.commits[head.id].holders.append(node.name)
        if len(self._at_epoch[head.epoch]) > 1 and node.alive:
            rivals = [
                n for n in self._world.trainers if self.ancestor(n.head, head.epoch) not in (None, head)
            ]
            self.splits += bool(rivals)
            if rivals and not self.splits_excused:
                self._fail(
                    f"{node} and {rivals[0]} hold two commits at epoch {head.epoch}, with no partition"
                )

    def note_rollback(self, kept, head):
        """`head` stands for the state of the earlier commit `kept`, and begins a history of its own."""
        self._reference[head.id], self._digests[head.id] = self._reference[kept.id], self._digests[kept.id]
        self.commits[head.id] = self.commits[kept.id]

    def ancestor(self, head, epoch):
        while head.epoch > epoch:
            head = self.commits[head.id].plan.parent
        return head if head.epoch == epoch else None

    def _check_update(self, node, entry, commit):
        weights, velocity = self._reference[commit.plan.parent.id]
        mean = torch.empty(len(weights))
        used = node.engine.method.exchanges[0].decode(entry, mean).numpy() != 0
        # SGD skips a parameter for which no contributor has a gradient, as a lone liar may claim.
        used = used.repeat([len(weights) - self._recipe.values, self._recipe.values])
        velocity = numpy.where(used, MOMENTUM * velocity + mean.numpy().astype(float), velocity)
        rate = RATE * self._recipe.decay**commit.plan.parent.epoch
        self._reference[commit.head.id] = weights - rate * velocity * used, velocity
        if not used.all() and not any(getattr(self._world.nodes[n], "odd", False) for n in commit.samples):
            self._fail(f"epoch {commit.head.epoch} leaves out a parameter that has gradients")
        if self._recipe.aggregator != "mean":
            return
        if commit.plan.samples < self._recipe.target and not any(seat.missed for seat in commit.plan.seats):
            self._fail(f"epoch {commit.head.epoch} has fewer samples than the target")
        if self._recipe.codec == "none":
            self._check_batches(commit, mean.numpy() * commit.plan.samples)

    def _check_batches(self, commit, total):
        """The update is the mean of whole batches that were computed on its parent, each counted once."""
        parent, epoch = commit.plan.parent, commit.head.epoch
        allowed = [parent]
        if self._recipe.overlap and parent.epoch:
            allowed.append(self.commits[parent.id].plan.parent)
        ledger, body = numpy.split(total, [-self._recipe.values])
        rows, batches, samples = list(self._books.values()), [], Counter()
        for place in numpy.flatnonzero(ledger):
            batch = rows[place // SLOTS].batches[place % SLOTS]
            if abs(ledger[place] - batch.size) > 1e-3 or parent.id in batch.counted_in:
                self._fail(f"epoch {epoch} counts a batch of {batch.peer} twice, or at the wrong weight")
            if batch.computed_on not in allowed:
                self._fail(f"epoch {epoch} counts a batch that {batch.peer} computed on other weights")
            batch.counted_in.add(commit.head.id)
            batches.append(batch)
            samples[batch.peer] += batch.size
        expected = sum(batch.size * batch.scale for batch in batches) * numpy.linspace(-1, 1, len(body))
        if samples != commit.samples or not numpy.abs(body - expected).max() < 1e-4 * commit.plan.samples:
            self._fail(f"epoch {epoch} is not the mean of the batches that its plan names")
        for batch in batches:
            if batch.previous and not batch.previous.counted_in & {commit.head.id, parent.id}:
                self._fail(f"{batch.peer} lost a batch before epoch {epoch}")
            batch.previous = None
