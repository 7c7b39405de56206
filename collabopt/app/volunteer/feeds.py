"""Where a rank's batches come from: a stream of its own, the run's leases, or its node's leader."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Generator
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Protocol

import torch
from safetensors.torch import load, save

from collabopt.admission.state_folder import Position
from collabopt.app.runs import Job
from collabopt.errors import CollaboptError, ConfigError
from collabopt.node.faults import NodeError
from collabopt.optim.base import OptimizerHandle
from collabopt.optim.engine.driver import INTERRUPT_CHECK, keep_waiting
from collabopt.protocol.leases import MAX_HELD, Lease, Usage, WantLease
from collabopt.tasks.base import Batch
from collabopt.tasks.data.parts import Batcher, Piece

log = logging.getLogger(__name__)

LEASE_SECONDS, LEAST_SECONDS = 5.0, 1.0
"""A lease should last so long, or half a round if that is longer; and near a pass's end, at least so long."""
LEAVING_SECONDS = 2.0
_SIZE = "collabopt.size"


class Feed(Protocol):
    def take(self, size: int) -> tuple[int, Batch]:
        """A batch of up to that size, and the samples in it."""


class OwnStream:
    """All the data in an order of this rank's own, from where it stopped."""

    def __init__(self, job: Job, position: Position) -> None:
        self._job = job
        self._position = position
        self._batcher: Batcher | None = None

    def take(self, size: int) -> tuple[int, Batch]:
        position = self._position
        self._batcher = self._batcher or Batcher(self._job.data.stream(position.stream, position.samples))
        count, batch = self._batcher.take(size)
        position.take(count)
        return count, batch


@dataclass(eq=False)
class _Held:
    serial: int
    drawn: int = 0
    used: int = 0
    """Those that the commits so far have held."""
    size: int | None = None
    ends_shard: bool = False


class LeasedFeed:
    """The parts that the run leases to this peer. A thread asks for them and reads them, one piece ahead."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._lock = threading.Condition()
        self._handle: OptimizerHandle | None = None
        self._held: list[_Held] = []
        self._current: tuple[_Held, Piece] | None = None
        self._next: deque[tuple[_Held, Piece]] = deque()
        self._error: BaseException | None = None
        self._closed = False
        self._batch = self._wanted = 1
        self._drawn = self._samples_read = self._parts_read = 0
        self._asked = time.monotonic(), 0
        self._settled_at: float | None = None
        self._epoch = self._ahead = 0
        self._seconds = LEASE_SECONDS
        self._reader = threading.Thread(target=self._keep_reading, name="collabopt-data", daemon=True)

    def start(self, handle: OptimizerHandle, batch: int) -> None:
        """Unless it has begun. `batch` is the samples in one step of all the peer's ranks."""
        self._batch = batch
        if self._handle is None:
            self._handle, self._epoch = handle, handle.head.epoch
            self._reader.start()

    # For the ranks

    def take(self, size: int) -> tuple[int, Batch]:
        with self._lock:
            while self._current is None or not self._current[1].places:
                if self._next:
                    self._current = self._next.popleft()
                    self._lock.notify_all()
                elif self._error is not None or self._closed:
                    raise self._error or NodeError("The node's leader has left the run.")
                elif not self._lock.wait(INTERRUPT_CHECK) and self._handle is not None:
                    self._handle.raise_error()
                    keep_waiting()
            held, piece = self._current
            self._current = held, piece.after(size)
            held.drawn += (count := len(piece.places[:size]))
            self._drawn += count
            return count, piece.take(size)

    def settle(self) -> None:
        """A round has been applied. It held what was drawn so far, but for what waits for later ones."""
        if (handle := self._handle) is None:
            return
        epoch, waiting = handle.head.epoch, handle.uncredited() // self._job.run.fragments
        with self._lock:
            for held in reversed(self._held):
                unused = min(waiting, held.drawn - held.used)
                held.used, waiting = held.drawn - unused, waiting - unused
            self._epoch, self._ahead = epoch, waiting
            at = time.monotonic()
            self._seconds = max(LEASE_SECONDS, (at - (self._settled_at or at)) / 2)
            self._settled_at = at

    def close(self) -> None:
        """Say how far we have got, while the peer is still a member. Credit settles any round after that."""
        with self._lock:
            self._closed = True
            self._lock.notify_all()
            request = self._request(0, 1) if self._held else None
        if request is not None and self._handle is not None:
            with suppress(CollaboptError):
                wait([answer := self._handle.ask_for_lease(request)], LEAVING_SECONDS)
                answer.cancel()
        if self._reader.is_alive():
            self._reader.join(LEAVING_SECONDS)  # but not for a download

    # On its own thread

    def _keep_reading(self) -> None:
        try:
            parts, order = self._job.data.parts, self._job.data.id
            empty_shards = 0
            while (lease := self._lease()) is not None:
                lap, shard = divmod(lease.visit, parts.shards)
                held = self._read(lease, parts.read(order, lap, shard, lease.start, lease.stop))
                empty_shards = 0 if held.size or lease.skip else empty_shards + (lease.start == 0)
                if empty_shards > 2 * parts.shards + 8:
                    raise ConfigError("The data gives no sample beyond those that are held out.")
        except BaseException as error:
            with self._lock:
                self._error = error
                self._lock.notify_all()

    def _lease(self) -> Lease | None:
        """None once the feed is closed."""
        assert self._handle is not None
        while True:
            with self._lock:
                self._lock.wait_for(lambda: not self._next or self._closed)
                if self._closed:
                    return None
                request = self._request(*self._amounts())
                answer = self._handle.ask_for_lease(request)
            while not wait([answer], INTERRUPT_CHECK).done:
                if self._closed:
                    answer.cancel()
                    return None
            lease = answer.result()
            with self._lock:
                ended = {
                    *lease.lost,
                    *(u.serial for u in request.held if u.size is not None and u.used >= u.size),
                }
                self._held = [held for held in self._held if held.serial not in ended]
                if self._current is not None and self._current[0].serial in lease.lost:
                    self._current = None
            if lease.stop > lease.start:
                return lease

    def _read(self, lease: Lease, pieces: Generator[Piece, None, bool]) -> _Held:
        with self._lock:
            self._held.append(held := _Held(lease.serial))
        samples = 0
        while not self._closed:
            try:
                piece = next(pieces)
            except StopIteration as end:
                with self._lock:
                    held.size, held.ends_shard = max(samples - lease.skip, 0), end.value
                if samples:
                    self._samples_read += samples
                    self._parts_read += lease.stop - lease.start
                break
            rest = piece.after(max(lease.skip - samples, 0))
            samples += len(piece.places)
            with self._lock:
                self._lock.wait_for(lambda: not self._next or self._closed)
                self._next.extend([(held, rest)] if rest.places else [])
                self._lock.notify_all()
        return held

    def _amounts(self) -> tuple[int, int]:
        """The parts to ask for, by the recent pace, and the fewest that are worth asking for."""
        (then, drawn), self._asked = self._asked, (time.monotonic(), self._drawn)
        if not self._samples_read:
            least = 1 if self._job.data.is_sharded else self._batch
            self._wanted = least
            return least, least
        each = self._samples_read / self._parts_read
        rate = (self._drawn - drawn) / max(self._asked[0] - then, 1e-3)
        step = math.ceil(self._batch / each)
        self._wanted = max(min(int(rate * self._seconds / each), 2 * self._wanted, 1 << 32), step)
        return self._wanted, max(min(int(rate * LEAST_SECONDS / each), self._wanted), step)

    def _request(self, wanted: int, least: int) -> WantLease:
        if wanted and len(self._held) >= MAX_HELD:  # The oldest cannot wait for its round any longer.
            oldest = self._held[0]
            self._ahead, oldest.used = self._ahead + oldest.drawn - oldest.used, oldest.drawn
        data = self._job.data
        return WantLease(
            data=data.id,
            shards=data.parts.shards,
            parts=data.parts.parts,
            wanted=wanted,
            least=least,
            fragments=self._job.run.fragments,
            held=tuple(
                Usage(serial=h.serial, used=h.used, size=h.size, ends_shard=h.ends_shard) for h in self._held
            ),
            epoch=self._epoch,
            ahead=self._ahead,
        )


class LeadersFeed:
    """A follower's end of `serve_follower`. Only the leader holds leases, and reads data."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)

    def take(self, size: int) -> tuple[int, Batch]:
        try:
            self._connection.send_bytes(size.to_bytes(8))
            batch = load(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise NodeError("The node's leader has no more data.") from None
        return int(batch.pop(_SIZE)), batch


def serve_follower(feed: Feed, connection: Connection) -> None:
    """Until the follower or the feed ends."""
    with connection, suppress(EOFError, OSError, NodeError):
        try:
            while True:
                size, batch = feed.take(int.from_bytes(connection.recv_bytes()))
                tensors = {
                    name: tensor.clone(memory_format=torch.contiguous_format)
                    for name, tensor in batch.items()
                }
                connection.send_bytes(save(tensors | {_SIZE: torch.tensor(size)}))
        except NodeError:
            raise
        except CollaboptError as error:  # The leader may be waiting for this rank, and never meet it itself.
            log.error("%s", error)
