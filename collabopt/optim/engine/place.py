"""What the two threads share: where the weights are, where history is, and what lies between."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

import torch

from collabopt.optim.engine.figures import Figures
from collabopt.protocol.messages import Audit, Tally
from collabopt.protocol.records import Head
from collabopt.swarm.history import Entry
from collabopt.swarm.replica import Snapshot

Move = Entry | Snapshot
"""A commit, or a donor's state that mends our drift. The commits since that state follow it again."""


class Place:
    """Read and written under `lock`, which is held only briefly, and notified of every change."""

    def __init__(self, head: Head) -> None:
        self.lock = threading.Condition()
        self.wake_network: Callable[[], None] = lambda: None
        self.applied = self.head = head
        self.load: Snapshot | None = None
        """A move to another history. It comes before the queue."""
        self._queue: deque[Move] = deque()
        self.queued_bytes = 0
        self.memory_at: dict[int, dict[str, torch.Tensor]] = {}
        """By the parent's epoch, the error feedback that each queued commit has replaced."""

        # From the network thread
        self.arrived = self.called = self.sealed = False
        self.awaited = True
        """Whether a called round waits for one more of this peer's batches, judging by the last round."""
        self.tally: Tally | None = None
        self.waiting_for: str | None = None
        self.error: BaseException | None = None

        # From the trainer
        self.wanted = True
        self.inside = False
        """The trainer is in a call on the optimizer, so the queue is being applied."""
        self.resting = False
        self.deferred = 0
        """Samples that a node's ranks hold, and will hand over with a later batch."""
        self.figures = Figures()
        self.audit: Audit | None = None
        self.torn = False
        """An interrupt or an error came in the middle of an update, so the state may match no commit."""

    @property
    def current_tally(self) -> Tally | None:
        return self.tally if self.tally is not None and self.tally.epoch == self.head.epoch else None

    def push(self, move: Move) -> None:
        self._queue.append(move)
        self.queued_bytes += move.size if isinstance(move, Entry) else 0

    def refill(self, moves: Iterable[Move]) -> None:
        self._queue, self.queued_bytes = deque(), 0
        for move in moves:
            self.push(move)

    def commits_up_to(self, epoch: int) -> list[Entry]:
        """Those queued and never applied."""
        entries = (move for move in self._queue if isinstance(move, Entry))
        floor = (self.load.head if self.load else self.applied).epoch
        return [entry for entry in entries if floor < entry.head.epoch <= epoch]

    def has_due(self, epoch: int) -> bool:
        return self.load is not None or epoch > self.applied.epoch

    def take(self, epoch: int) -> deque[Move]:
        """The moves up to `epoch`, which count as applied from now on. Mending waits for a new commit."""
        moves: deque[Move] = deque()
        if epoch > self.applied.epoch:
            while self._queue and self._queue[0].head.epoch <= epoch:
                moves.append(move := self._queue.popleft())
                self.queued_bytes -= move.size if isinstance(move, Entry) else 0
                self.applied = move.head
                self.memory_at.pop(move.head.epoch - 1, None)
        return moves
