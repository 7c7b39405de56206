"""The frozen records that make up a history: heads, plans and commits."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Annotated, Literal, Self

import msgpack
from blake3 import blake3
from pydantic import BaseModel, ConfigDict, Field, model_validator

from collabopt.protocol.contact import Contact

DIGEST_BYTES = 16
MAX_MEMBERS = 2048
MAX_REDUCERS = 32
"""Bounds the streams that a member opens in one round."""
MAX_LANES = 16
SMALL_RUN = 32
"""Up to so many members, each is told of all the others."""
MIN_WITNESSES = 3
"""Of two contributions that differ, nothing tells which is wrong."""
MAX_HYPERPARAMETERS = 1 << 15
MAX_SECONDS = 1e6
LIGHTEST_SAMPLE = 1e-18

Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Samples = Annotated[int, Field(ge=0, lt=1 << 40)]
SampleWeight = Annotated[float, Field(ge=LIGHTEST_SAMPLE, le=1e13)]
Seconds = Annotated[float, Field(ge=0, le=MAX_SECONDS)]
Digest = Annotated[bytes, Field(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]
Key = Annotated[bytes, Field(max_length=32)]
"""Ed25519. A member makes one when it starts, to sign the chunks that volunteers pass on."""
ChosenCodec = Literal["none", "fp16", "int8", "int4"]
"""What `auto` stands for in one round, from the finest to the coarsest. Other codecs ignore it."""
Hyperparameters = Annotated[tuple[float, ...], Field(fail_fast=True, max_length=MAX_HYPERPARAMETERS)]


def digest_of(parts: Iterable[bytes | bytearray | memoryview]) -> bytes:
    hasher = blake3()
    for part in parts:
        hasher.update(part)
    return hasher.digest(DIGEST_BYTES)


class Record(BaseModel):
    """Checked when made, so code that holds one need not check its types or bounds."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    @cached_property
    def packed(self) -> bytes:
        return bytes(msgpack.packb(self.model_dump()))


class Head(Record):
    """The tip of a history: its height, its last commit's id and all the samples behind it."""

    epoch: Count
    id: Digest
    samples: Count
    generation: Count = 0
    """How often the run's owner has rolled it back."""

    # A coordinator compares every member's head in each decision, and pydantic's own way is slow.
    def __eq__(self, other: object) -> bool:
        if type(other) is not Head:
            return False
        same_place = self.id == other.id and self.epoch == other.epoch
        return same_place and self.samples == other.samples and self.generation == other.generation

    def __hash__(self) -> int:
        return hash(self.id)

    def rolled_back(self, generation: int) -> "Head":
        """The same state, as the start of a history that overrules those of earlier generations."""
        commit = digest_of([self.id, b"generation %d" % generation])
        return Head(epoch=self.epoch, id=commit, samples=self.samples, generation=generation)


def best_history(heads: Iterable[Head]) -> Head | None:
    """The later generation wins, and then more samples. The id breaks ties, so both sides choose alike."""
    return max(heads, key=lambda head: (head.generation, head.samples, head.id), default=None)


class Seat(Record):
    """One member's part in a plan."""

    contact: Contact
    samples: Samples
    """A robust run may set them below its claim. With none, it sends nothing."""
    share: Count
    """How much it reduces, relative to the other seats."""
    listens: bool
    """Whether it receives the result."""
    trusted: bool = True
    codec: ChosenCodec = "none"
    missed: Annotated[tuple[tuple[Count, Count], ...], Field(fail_fast=True, max_length=MAX_REDUCERS)] = ()
    """Once committed, the ranges of chunks that went without it. `samples` then says how far it counted."""
    sample_weight: SampleWeight = 1.0
    """What each of its samples weighs in the mean, on average."""
    group: Count = 0
    """In a round in groups, its own, from 1. With 0 it deals with the trusted reducer alone."""
    reduces: tuple[Count, Count] | None = None
    """The group that it reduces or carries for, and which lane."""
    key: Key = b""

    @property
    def weight(self) -> float:
        return self.samples * self.sample_weight


class Whole(Record):
    """What an excerpt says of the plan that it is from."""

    id: Digest
    samples: Count
    weight: Annotated[float, Field(gt=0)]
    contributors: Count


class Plan(Record):
    """All that members must agree on before they exchange tensors."""

    parent: Head
    attempt: Count
    seats: Annotated[tuple[Seat, ...], Field(fail_fast=True, max_length=MAX_MEMBERS)]
    hyperparameters: Hyperparameters
    codec: ChosenCodec = "none"
    """The result's."""
    seconds: Seconds = 0.0
    """How long the exchange should take."""
    slack: Seconds = 0.0
    """How far an untrusted contributor may put it behind."""
    quorum: Count = 1
    """The fewest contributors that a reducer may go on with."""
    upload_first: bool = False
    """The one reducer takes whole contributions before it sums, so a mean can lose some and stay exact."""
    stagger: Seconds = 0.0
    """It then starts the untrusted listeners' results in turn over this time, so that some work sooner."""
    norm_limit: Annotated[float, Field(gt=0)] | None = None
    """For what a robust reducer combines from too few contributors to outvote a liar."""
    groups: Count = 0
    lanes: Annotated[int, Field(ge=0, le=MAX_LANES)] = 0
    """With any, volunteers serve: one for each group and each of so many equal parts of the vector."""
    carried: bool = False
    """Those volunteers only pass the result on, and every contribution goes to the trusted reducer."""
    whole: Whole | None = None
    """Set in an excerpt, which has only the seats that concern one member."""

    @model_validator(mode="after")
    def _can_be_carried_out(self) -> Self:
        if len({seat.contact.id for seat in self.seats}) != len(self.seats):
            raise ValueError("a member has two seats")
        if not any(seat.share for seat in self.seats) or not self.samples:
            raise ValueError("a plan needs a reducer and a contributor")
        if any(seat.samples and not seat.listens for seat in self.seats):
            raise ValueError("a contributor must receive the result")
        if max(self.parent.samples + self.samples, self.parent.epoch + 1) >= 1 << 62:
            raise ValueError("the history cannot grow")
        return self

    @cached_property
    def id(self) -> bytes:
        return self.whole.id if self.whole else digest_of([self.packed])

    @cached_property
    def samples(self) -> int:
        return self.whole.samples if self.whole else sum(seat.samples for seat in self.seats)

    @cached_property
    def contributors(self) -> int:
        return self.whole.contributors if self.whole else sum(seat.samples > 0 for seat in self.seats)

    @cached_property
    def weight(self) -> float:
        return self.whole.weight if self.whole else sum(seat.weight for seat in self.seats)

    def fraction_of(self, seat: Seat) -> float:
        """Its part of the mean."""
        return seat.weight / self.weight

    @cached_property
    def _places(self) -> dict[str, int]:
        return {seat.contact.id: place for place, seat in enumerate(self.seats)}

    def seat_of(self, peer_id: str) -> Seat | None:
        return self.seats[self._places[peer_id]] if peer_id in self._places else None

    @cached_property
    def _by_role(self) -> dict[tuple[str, int], list[Seat]]:
        found = defaultdict(list)
        for seat in self.seats:
            if seat.listens:
                found["member", seat.group].append(seat)
            if seat.share or seat.reduces:
                found["reducer", seat.reduces[0] if seat.reduces else 0].append(seat)
        return found

    @property
    def volunteers_reduce(self) -> bool:
        return self.lanes > 0 and not self.carried

    @property
    def has_many_groups(self) -> bool:
        """Then one that lags is a minority, and can be judged by the others."""
        return self.groups >= 4

    def members_of(self, group: int) -> Sequence[Seat]:
        return self._by_role.get(("member", group), ())

    def reducers_of(self, group: int) -> Sequence[Seat]:
        """Those of group 0 are the trusted ones."""
        return self._by_role.get(("reducer", group), ())

    @cached_property
    def summary(self) -> Whole:
        return Whole(id=self.id, samples=self.samples, weight=self.weight, contributors=self.contributors)

    def excerpt(self, peer_id: str) -> "Plan":
        """That member's seat, its reducers' and those that it reduces for: no more in a larger run."""
        if self.whole is None and len(self.seats) <= SMALL_RUN:
            return self
        seats = [*self.reducers_of(0)]
        if own := self.seat_of(peer_id):
            seats += [own, *self.reducers_of(own.group)]
            seats += self.members_of(own.reduces[0]) if own.reduces else ()
        places = sorted({self._places[seat.contact.id] for seat in seats})
        return self._with(seats=tuple(self.seats[place] for place in places), whole=self.summary)

    @cached_property
    def outline(self) -> "Plan":
        """What all its excerpts have in common, and so what any member can pass on."""
        return self.excerpt("")

    def concerning(self, peer_id: str, amended: Iterable[Seat]) -> tuple[Seat, ...]:
        """Those seats that a member with an excerpt is told of: its own, and the outline's."""
        return tuple(s for s in amended if s.contact.id == peer_id or self.outline.seat_of(s.contact.id))

    def amended(self, seats: Iterable[Seat], whole: Whole | None = None) -> "Plan":
        """The plan as it was carried out, with these seats in place of those of the same members."""
        if not (changed := {seat.contact.id: seat for seat in seats}) and whole is None:
            return self
        return self._with(seats=tuple(changed.get(s.contact.id, s) for s in self.seats), whole=whole)

    def _with(self, **changes: object) -> "Plan":
        """Checked, and with nothing cached, as `model_copy` would not have it."""
        return Plan.model_validate({name: getattr(self, name) for name in Plan.model_fields} | changes)

    def head_after(self, result_digest: bytes) -> Head:
        """Where history stands once this plan is committed with that result."""
        return Head(
            epoch=self.parent.epoch + 1,
            id=digest_of([self.parent.id, self.id, result_digest]),
            samples=self.parent.samples + self.samples,
            generation=self.parent.generation,
        )
