"""What every member of a run must have in common, and how its rounds are cut into chunks."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import Annotated, Literal, NamedTuple, Self

import msgpack
from pydantic import Field, model_validator

from collabopt.protocol.records import MAX_HYPERPARAMETERS, Count, Record, Samples, digest_of

MAX_VALUES = 1 << 36
# Small chunks fill a slow pipeline sooner; large ones cost fewer calls and still fit the cache.
# The write-ahead log stores results as they were cut, so another cut needs a new format of that.
MIN_CHUNK, MAX_CHUNK, CHUNKS_WANTED = 1 << 15, 1 << 17, 512
MAX_PIECES = 32
"""Of a chunk. A piece is what an audit checks by itself, and holds one block at least."""

AUTO = "auto"
"""The codec of a section for which each plan chooses."""

Text = Annotated[str, Field(max_length=1024)]
Aggregator = Literal["mean", "clip", "centered_clip", "median", "any", "heaviest"]
"""The last three are for what travels beside the values: buffers, and which gradients are present."""


class Section(Record):
    """A flat fp32 vector that travels under one codec, and is combined by one rule."""

    numel: Count
    codec: Text
    aggregator: Aggregator = "mean"


class Chunk(NamedTuple):
    """The unit that is encoded, sent and reduced: values `start` to `stop` of one section."""

    section: int
    start: int
    stop: int
    codec: str
    aggregator: Aggregator = "mean"

    @property
    def numel(self) -> int:
        return self.stop - self.start


class Layout(Record):
    """What one round averages. A phase may depend on the results of the phases before it."""

    phases: Annotated[
        tuple[Annotated[tuple[Section, ...], Field(fail_fast=True, max_length=4)], ...],
        Field(fail_fast=True, min_length=1, max_length=4),
    ]

    @cached_property
    def chunks(self) -> tuple[tuple[Chunk, ...], ...]:
        return tuple(tuple(_cut(sections)) for sections in self.phases)

    def chunks_in(self, codec: str) -> tuple[tuple[Chunk, ...], ...]:
        """The same cuts, with `codec` in place of `AUTO`."""
        if not self.adapts:
            return self.chunks
        if codec not in self._coded:
            self._coded[codec] = tuple(
                tuple(chunk._replace(codec=codec) if chunk.codec == AUTO else chunk for chunk in phase)
                for phase in self.chunks
            )
        return self._coded[codec]

    @cached_property
    def _coded(self) -> dict[str, tuple[tuple[Chunk, ...], ...]]:
        return {}

    @cached_property
    def vector_chunks(self) -> int:
        """How many of the first phase's chunks are the vector's. What travels beside it follows them."""
        return sum(chunk.section == 0 for chunk in self.chunks[0])

    @cached_property
    def values(self) -> int:
        return sum(section.numel for sections in self.phases for section in sections)

    @cached_property
    def full_chunks(self) -> float:
        """How many of the largest chunk all of them amount to."""
        sizes = [chunk.numel for phase in self.chunks for chunk in phase]
        return max(sum(sizes) / max([1, *sizes]), 1.0)

    def lanes(self, count: int) -> list[range]:
        """The vector's chunks, in so many runs of about one length."""
        bounds = (self.vector_chunks * lane // count for lane in range(count + 1))
        return [range(*pair) for pair in pairwise(bounds)]

    @cached_property
    def adapts(self) -> bool:
        return any(section.codec == AUTO for sections in self.phases for section in sections)

    @cached_property
    def robust(self) -> bool:
        """Whether contributors are taken at less than their word."""
        rules = {section.aggregator for sections in self.phases for section in sections}
        return bool(rules - {"mean", "heaviest"})


def _cut(sections: Sequence[Section]) -> list[Chunk]:
    chunks = []
    for index, section in enumerate(sections):
        # Uncompressed values take the longest to send, so a long run of them is cut finer still.
        bulky = section.codec == "none" and section.numel > 16 * MIN_CHUNK
        smallest = (MIN_CHUNK + 1) // 2 if bulky else MIN_CHUNK
        size = min(max(1 << (section.numel // CHUNKS_WANTED).bit_length(), smallest), MAX_CHUNK)
        for start in range(0, section.numel, size):
            stop = min(start + size, section.numel)
            chunks.append(Chunk(index, start, stop, section.codec, section.aggregator))
    return chunks


def divide(chunks: Sequence[Chunk], shares: Sequence[int]) -> list[range]:
    """Each reducer's run of chunks: a chunk goes to the share that its middle falls in."""
    values, parts = sum(chunk.numel for chunk in chunks), sum(shares)
    runs, index, position, bound = [], 0, 0, 0
    for share in shares:
        first, bound = index, bound + share
        while index < len(chunks) and (2 * position + chunks[index].numel) * parts <= 2 * bound * values:
            position += chunks[index].numel
            index += 1
        runs.append(range(first, index))
    return runs


class TensorSpec(Record):
    name: Text
    shape: Annotated[tuple[Count, ...], Field(fail_fast=True, max_length=32)]
    dtype: Text
    role: Text
    """Words that finish "it is ...": frozen, a buffer, in parameter group 0."""


class RunSpec(Record):
    """A run as one member sees it. Members whose specs differ cannot train together."""

    settings: Annotated[dict[Text, Text], Field(max_length=4096)]
    tensors: Annotated[tuple[TensorSpec, ...], Field(fail_fast=True)]
    target_samples: Samples
    hyperparameters: Annotated[int, Field(ge=0, le=MAX_HYPERPARAMETERS)]
    """How many numbers a plan carries for the optimizer."""
    layouts: Annotated[tuple[Layout, ...], Field(fail_fast=True, min_length=1, max_length=1024)]
    """Rounds take these in turn."""

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        if self.values > MAX_VALUES:
            raise ValueError(f"a run averages at most {MAX_VALUES} values")
        return self

    @property
    def sections(self) -> list[Section]:
        return [section for layout in self.layouts for phase in layout.phases for section in phase]

    @cached_property
    def values(self) -> int:
        return sum(layout.values for layout in self.layouts)

    @cached_property
    def largest_layout(self) -> Layout:
        return max(self.layouts, key=lambda layout: layout.values)

    @cached_property
    def id(self) -> bytes:
        settings = dict(sorted(self.settings.items()))
        return digest_of([msgpack.packb(self.model_dump() | {"settings": settings})])

    def layout_after(self, epoch: int) -> Layout:
        return self.layouts[epoch % len(self.layouts)]


def tensor_difference(ours: Sequence[TensorSpec], theirs: Sequence[TensorSpec], there: str) -> str | None:
    """The first difference between two models, in words."""
    our_names, their_names = {tensor.name for tensor in ours}, {tensor.name: tensor for tensor in theirs}
    for tensor in ours:
        other = their_names.get(tensor.name)
        if other is None:
            return f"{tensor.name} exists here and not {there}"
        for mine, its in zip(_traits(tensor), _traits(other), strict=True):
            if mine != its:
                return f"{tensor.name} is {mine} here and {its} {there}"
    for name in their_names:
        if name not in our_names:
            return f"{name} exists {there} and not here"
    for mine_at, its_at in zip_longest(ours, theirs):
        if mine_at != its_at:
            return f"its tensors come in another order {there}"
    return None


def _traits(tensor: TensorSpec) -> tuple[str, str, str]:
    return " x ".join(map(str, tensor.shape)) or "a scalar", tensor.dtype, tensor.role


def explain_mismatch(ours: RunSpec, theirs: RunSpec, run_id: str) -> str:
    """Why a peer with `ours` may not join, and what to do about it."""
    if difference := tensor_difference(ours.tensors, theirs.tensors, "in the run"):
        return (
            f"This model does not match run {run_id!r}: {difference}.\n"
            "Build the run's model, or choose another run_id."
        )
    difference = "its rounds have another layout or target"
    for name in ours.settings | theirs.settings:
        mine, its = ours.settings.get(name, "not set"), theirs.settings.get(name, "not set")
        if mine != its:
            difference = f"{name} is {mine} here and {its} in the run"
            break
    return (
        f"These settings do not match run {run_id!r}: {difference}.\n"
        "Use the run's settings, or choose another run_id."
    )
