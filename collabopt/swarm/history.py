"""The recent commits that a member can hand to one who missed them."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from collabopt.protocol.messages import Logged
from collabopt.protocol.records import Head, Plan, digest_of
from collabopt.swarm.rpc.link import Payload

Result = list[list[Payload]]
"""A round's encoded mean: for each phase, the bytes of each chunk."""

SPARE_BYTES = 32 << 20
"""Kept when nobody is known to need it."""
CATCH_UP_BYTES, CATCH_UP_BYTES_A_VALUE = 512 << 20, 24
"""Kept while someone catches up: whichever is more. The latter is twice a state under Adam."""
MAX_COMMITS = 8192
_OVERHEAD_PER_SEAT = 1024


def result_digest(result: Result) -> bytes:
    return digest_of(digest_of([payload]) for phase in result for payload in phase)


@dataclass(frozen=True)
class Cost:
    """What a round took on this peer, and under whom if it took part."""

    seconds: float = 0.0
    bytes_sent: int = 0
    bytes_received: int = 0
    coordinator: str | None = None


@dataclass(frozen=True)
class Entry:
    """A commit with its result."""

    plan: Plan
    digest: bytes
    result: Result
    cost: Cost
    figures: dict[str, float] = field(default_factory=dict)
    stored_head: Head | None = None
    """From a write-ahead log, which keeps too little of a plan to work the head out again."""
    signature: bytes | None = None
    """The coordinator's, where volunteers carry."""

    @cached_property
    def head(self) -> Head:
        return self.stored_head or self.plan.head_after(self.digest)

    def logged(self, plan: Plan, chunks: tuple[bytes, ...] = ()) -> Logged:
        """For a peer that has missed it, with so much of its plan."""
        return Logged(
            plan=plan, digest=self.digest, figures=self.figures, chunks=chunks, signature=self.signature
        )

    @classmethod
    def of(cls, logged: Logged, result: Result, cost: Cost) -> "Entry":
        return cls(logged.plan, logged.digest, result, cost, logged.figures, signature=logged.signature)

    def chunk_digests(self) -> tuple[bytes, ...]:
        """The first call hashes the result: take it off the loop."""
        return self._chunk_digests

    @cached_property
    def _chunk_digests(self) -> tuple[bytes, ...]:
        return tuple(digest_of([payload]) for phase in self.result for payload in phase)

    @cached_property
    def size(self) -> int:
        payloads = sum(len(payload) for phase in self.result for payload in phase)
        return payloads + _OVERHEAD_PER_SEAT * len(self.plan.seats)


def most_logged_bytes(values: int) -> int:
    return max(CATCH_UP_BYTES, CATCH_UP_BYTES_A_VALUE * values)


class History:
    """One line of commits that ends at `head`. Results are kept for the last few, ids for many more."""

    def __init__(self, head: Head, values: int) -> None:
        self.head = head
        self._most_bytes = most_logged_bytes(values)
        self._entries: deque[Entry] = deque()
        self._ids = OrderedDict({head.epoch: head.id})
        self._size = 0

    def append(self, entry: Entry) -> None:
        assert entry.plan.parent == self.head
        self.head = entry.head
        self._entries.append(entry)
        self._size += entry.size
        self._ids[entry.head.epoch] = entry.head.id
        if len(self._ids) > MAX_COMMITS:
            self._ids.popitem(last=False)
        while len(self._entries) > MAX_COMMITS or (self._size > self._most_bytes and len(self._entries) > 2):
            self._drop_oldest()

    def trim(self, applied_epoch: int) -> None:
        """Free what nobody needs. Commits that our own model has yet to apply go with its snapshots."""
        while self._size > SPARE_BYTES and self._entries[0].head.epoch <= applied_epoch:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self._size -= self._entries.popleft().size

    def after(self, head: Head) -> list[Entry] | None:
        """The commits from `head` to ours, or `None` if they are not all here."""
        missed = self.head.epoch - head.epoch
        if self._ids.get(head.epoch) != head.id or missed > len(self._entries):
            return None
        return list(islice(reversed(self._entries), missed))[::-1]

    def excludes(self, head: Head) -> bool:
        """Whether `head` is known not to be an ancestor of ours."""
        return head.epoch > self.head.epoch or self._ids.get(head.epoch, head.id) != head.id
