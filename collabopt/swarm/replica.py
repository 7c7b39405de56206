"""What a member needs from the model that it keeps in step. Called on the event loop unless noted."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch

from collabopt.protocol.messages import Audit, Manifest, Tally
from collabopt.protocol.news import Mean
from collabopt.protocol.records import Head, Plan, Seat, digest_of
from collabopt.protocol.spec import Chunk, RunSpec
from collabopt.swarm.environment import Offload
from collabopt.swarm.history import Entry, Result

SNAPSHOT_CHUNK = 1 << 19


class Bytes(Protocol):
    """A `memoryview`, or bytes that are read from a device only when they are sliced."""

    def __len__(self) -> int: ...

    def __getitem__(self, place: slice, /) -> memoryview: ...


@dataclass(frozen=True)
class Snapshot:
    """A replica's whole state at one commit: a header, and bytes that the header describes."""

    head: Head
    header: bytes
    parts: Sequence[Bytes]
    known: Sequence[bytes] = ()
    """The digests of the first chunks, where an earlier snapshot had the same."""

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(len(part) for part in self.parts)]

    def pieces(self, start: int, stop: int) -> list[Bytes]:
        """Those bytes. A part that lies wholly within them is given as it is, unread."""
        pieces: list[Bytes] = []
        number = bisect_right(self._offsets, start) - 1
        while number < len(self.parts) and (offset := self._offsets[number]) < stop:
            part = self.parts[number]
            whole = start <= offset <= stop - len(part)
            pieces.append(part if whole else part[max(start - offset, 0) : stop - offset])
            number += 1
        return pieces

    def first_parts(self, size: int) -> Sequence[Bytes]:
        """Those that lie wholly within so many bytes."""
        return self.parts[: bisect_right(self._offsets, size) - 1]

    def chunk(self, index: int) -> bytes:
        return b"".join(part[:] for part in self.pieces(index * SNAPSHOT_CHUNK, (index + 1) * SNAPSHOT_CHUNK))

    @cached_property
    def manifest(self) -> Manifest:
        """Hashes every chunk that is not `known`: take it off the loop."""
        count = -(-self._offsets[-1] // SNAPSHOT_CHUNK)
        digests = (digest_of([self.chunk(index)]) for index in range(len(self.known), count))
        return Manifest(head=self.head, header=self.header, digests=(*self.known, *digests))


class Contribution(Protocol):
    """One attempt's view of what a replica has sealed. Making it changes nothing in the replica."""

    async def begin(self, earlier: Result, offload: Offload) -> None:
        """Prepare the phase that follows those results."""

    async def magnitude(self, offload: Offload) -> float:
        """The root mean square of the values, once a phase has begun. Only robust runs ask."""

    async def block_norms(self, offload: Offload) -> torch.Tensor:
        """At most what each block will decode to, on the host. Only robust rounds in groups ask."""

    def encode(self, chunk: Chunk) -> torch.Tensor:
        """One chunk of the current phase, as host bytes that nothing will change."""

    def note_loss(self, chunk: Chunk, mean: torch.Tensor, payload: torch.Tensor) -> None:
        """This peer reduced the chunk to `mean`, and sent out the lossy `payload` in its place."""

    def reweigh(self, ratio: float) -> None:
        """Others were cut off, so it has counted so many times as much as planned."""

    def withdraw(self, chunk: Chunk) -> None:
        """The commit went without this chunk, so its error feedback stays as it was."""


class Offer(NamedTuple):
    samples: int
    hyperparameters: tuple[float, ...]
    contribution: Callable[[float], Contribution]
    """Takes this peer's fraction of the mean."""
    figures: Mapping[str, Mean] = {}
    sample_weight: float = 1.0
    fingerprint: bytes | None = None
    on_plan: Callable[[Plan, Seat], None] | None = None
    """Hears of a plan in which it counts."""


class Work(NamedTuple):
    """What a replica holds for the next round."""

    samples: int
    due: bool
    batch_samples: int
    batch_seconds: float
    audit: Audit | None


class Replica(Protocol):
    """The model's side of a member. Its weights may lag the member's history, and never lead it."""

    @property
    def spec(self) -> RunSpec: ...

    @property
    def min_peers(self) -> int: ...

    @property
    def applied(self) -> Head:
        """The commit that the weights are at."""

    @property
    def wanted(self) -> bool:
        """False from a `rewind` until the trainer comes back."""

    @property
    def storing(self) -> Future[None] | None:
        """Done once the last commit is in this peer's write-ahead log. None if it keeps none."""

    def attach(self, wake: Callable[[], None]) -> None:
        """Take the thread-safe function to call whenever `work`, `resting` or `wanted` may have changed."""

    # A round

    def work(self) -> Work: ...

    def hyperparameters(self) -> tuple[float, ...] | None:
        """This peer's for the next commit, though it has no samples. None if its model is too far behind."""

    def tally(self, tally: Tally | None) -> None: ...

    def call(self, grace: float) -> float:
        """The round is called: stop at the end of this batch. Returns the seconds worth waiting for that."""

    @property
    def resting(self) -> bool:
        """Whether no batch is under way that the called round should wait for."""

    def seal(self) -> Offer | None:
        """Freeze what has been accumulated, until `release` or `commit`."""

    def release(self, *, discard: bool = False) -> None:
        """The attempt is over and nothing was committed."""

    def commit(self, entry: Entry, contribution: Contribution | None) -> bool:
        """Queue a commit, with our own contribution to it. False if too much is queued already."""

    def rewind(self) -> Head:
        """Forget the queued commits, and say where that leaves the replica."""

    # Whole states

    def snapshot(self) -> Snapshot:
        """Called off the loop. `StateError` if the state is not fit to be given."""

    def measure(self, header: bytes) -> int:
        """The size of the bytes that go with a stranger's header, or `StateError`. Called off the loop."""

    def load(self, snapshot: Snapshot) -> None:
        """Queue a move to another place in history."""

    def resync(self, snapshot: Snapshot, since: Sequence[Entry]) -> None:
        """Queue a reload of the place where we are: an ancestor's snapshot, and the commits since."""

    # News for whoever waits

    def arrived(self, arrived: bool) -> None:
        """Whether the history is the run's, up to its latest commit."""

    def waiting_for(self, what: str | None) -> None: ...

    def fail(self, error: BaseException) -> None:
        """The member has stopped for good."""
