"""How a trusted reducer bounds what volunteers have reduced, and audits it. No I/O and no clock."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from heapq import nsmallest
from typing import NamedTuple

import numpy
import torch

from collabopt.codecs.aggregators import BLOCK, NORM_MULTIPLE, lower_median, new_rows
from collabopt.protocol.messages import Reduced, Shown
from collabopt.protocol.records import Plan, Seat, digest_of
from collabopt.protocol.spec import Chunk, Layout
from collabopt.swarm.allreduce.chunks import as_bytes, as_tensor, codec_for, pieces_of, size_of, split
from collabopt.swarm.allreduce.combine import Combiner, Input
from collabopt.swarm.allreduce.signatures import Signer, inputs_digest, is_signed_by, sent
from collabopt.swarm.rpc.link import Payload

AUDITED_VECTORS, AUDITED_FOR_A_GROUP = 1.5, 0.4
"""The results' worth that audits fetch in a round: the first, or the second for each group if more."""
KEPT_SHARE = 0.75
"""Of its group's contributors, a volunteer must keep so many. Or it could leave only its friends."""
ROUNDING = 0.01
"""Of a typical input's norm in a block. Unlike hardware stays far within it."""
UNDERFLOW = 1e-15
"""A block of a smaller norm has squares that fp32 may lose."""


def audited_vectors(groups: int) -> float:
    return max(AUDITED_VECTORS, AUDITED_FOR_A_GROUP * groups)


def _grouped(plan: Plan) -> int:
    return sum(bool(seat.samples and seat.group) for seat in plan.seats)


def inputs_a_result(plan: Plan, layout: Layout) -> float:
    """A group's sparse result has the bytes of many contributions."""
    return size_of(layout, plan.codec, _grouped(plan) // plan.groups) / size_of(layout, plan.codec)


def audit_chance(plan: Plan, layout: Layout) -> float:
    """For each piece of each group."""
    return min(audited_vectors(plan.groups) * inputs_a_result(plan, layout) / _grouped(plan), 1.0)


def audits_most_chunks(plan: Plan, layout: Layout) -> bool:
    return audit_chance(plan, layout) * len(pieces_of(layout, layout.chunks_in(plan.codec)[0][0])) > 0.5


class AuditDraw:
    """The trusted reducer's secret choice of what to audit. A suspect has one whole chunk audited."""

    def __init__(self, plan: Plan, layout: Layout, signer: Signer, suspects: Collection[str]) -> None:
        self._layout = layout
        self._chunks = layout.chunks_in(plan.codec)[0]
        self._draw = partial(signer.draw, plan.id)
        self._chance = audit_chance(plan, layout)
        self._certain = set()
        for seat in plan.seats:
            if seat.reduces and seat.contact.id in suspects:
                share = layout.lanes(plan.lanes)[seat.reduces[1]]
                self._certain.add((seat.reduces[0], share[int(self._draw(seat.contact.id) * len(share))]))

    def pieces(self, group: int, index: int) -> tuple[int, ...]:
        """Of that chunk. All have one chance, and their count hardly varies, so few chunks escape whole."""
        numbers = range(len(pieces_of(self._layout, self._chunks[index])))
        if (group, index) in self._certain:
            return tuple(numbers)
        count = math.ceil(self._chance * len(numbers) - self._draw(group, index))
        return tuple(nsmallest(count, numbers, key=partial(self._draw, group, index)))


def quorum_of(plan: Plan, contributors: int) -> int:
    """Of a group with so many. All volunteers together cannot bring the round below its own quorum."""
    spare = max(plan.contributors - plan.quorum, 0) // plan.groups
    return max(math.ceil(KEPT_SHARE * contributors), contributors - spare)


def _blocks(codec: str, payload: Payload, numel: int) -> torch.Tensor:
    row = new_rows(1, numel)[0]
    codec_for(codec).decode(as_tensor(payload), row[:numel])
    return row.view(-1, BLOCK)


def _norms(blocks: torch.Tensor) -> torch.Tensor:
    norms: torch.Tensor = torch.linalg.vector_norm(blocks, dim=1, dtype=torch.float64)
    return norms


class Bounds(NamedTuple):
    """The most that any block of a group's result may weigh, by what the contributors say of their own."""

    limits: torch.Tensor
    usual: float
    """The norm of a typical contribution."""

    @classmethod
    def of(cls, declared: Sequence[Payload], numel: int) -> "Bounds":
        """As `clip` has it: a block that most leave at zero gets the limit of an average one."""
        norms = numpy.abs(numpy.stack([numpy.frombuffer(each, numpy.float32) for each in declared]))
        usual = lower_median(numpy.sqrt(numpy.square(norms, dtype=numpy.float64).sum(1))).item()
        medians = lower_median(norms.T)[:, 0].astype(numpy.float64)
        average = usual * math.sqrt(BLOCK / numel)
        return cls(torch.from_numpy(NORM_MULTIPLE * numpy.where(medians > 0, medians, average)), usual)

    def apply(self, chunk: Chunk, part: Input) -> Input:
        blocks = _blocks(part.codec, part.payload, chunk.numel)
        norms, limits = _norms(blocks), self.limits[chunk.start // BLOCK :][: len(blocks)]
        if not (over := norms > limits).any():
            return part
        blocks.mul_(torch.where(over, limits / norms, 1.0).float()[:, None])
        payload = codec_for("none").encode(blocks.view(-1)[: chunk.numel])
        return part._replace(codec="none", payload=as_bytes(payload))


class AuditAnswer(NamedTuple):
    """What a volunteer has shown of one chunk's inputs."""

    chunk: int
    pieces: Sequence[Chunk]
    """All of that chunk's."""
    signed: Sequence[tuple[Seat, Shown]]
    inputs: Mapping[int, Sequence[Input]]
    """By the number of each piece that was asked for, in the order of `signed`."""

    def find_lie(self, plan: Plan, claim: Reduced, result: Payload, combiner: Combiner) -> str | None:
        """What is false in the volunteer's result. An honest one never fails."""
        for place, (seat, shown) in enumerate(self.signed):
            statement = sent(plan, self.chunk, shown.digests, shown.magnitude)
            if not is_signed_by(seat, statement, shown.signature) or not self._matches(place, shown.digests):
                return "showed an input that its contributor had not signed"
        if inputs_digest([shown for _, shown in self.signed]) != claim.inputs:
            return "showed other inputs than it had signed for"
        results = split(result, self.pieces)
        if not all(
            _follows(self.pieces[n], results[n], inputs, combiner) for n, inputs in self.inputs.items()
        ):
            return "signed a result that is not what its inputs give"
        return None

    def _matches(self, place: int, digests: Sequence[bytes]) -> bool:
        return len(digests) == len(self.pieces) and all(
            digest_of([inputs[place].payload]) == digests[number] for number, inputs in self.inputs.items()
        )


def _follows(piece: Chunk, result: Payload, inputs: Sequence[Input], combiner: Combiner) -> bool:
    exact = new_rows(1, piece.numel)[0]
    exact[: piece.numel] = combiner.values(piece, inputs)
    own = as_bytes(codec_for(piece.codec).encode_result(exact[: piece.numel]))
    if own == result:
        return True
    exact = exact.view(-1, BLOCK)
    sizes = torch.stack([_norms(_blocks(each.codec, each.payload, piece.numel)) for each in inputs])
    # In a plain mean, huge inputs may cancel, and leave their rounding behind.
    typical = sizes.max(0).values if piece.aggregator == "mean" else sizes.median(0).values
    encoding = _norms(_blocks(piece.codec, own, piece.numel) - exact)
    allowed = 2 * encoding + ROUNDING * torch.maximum(typical, _norms(exact)) + UNDERFLOW
    error = _norms(_blocks(piece.codec, result, piece.numel).double() - exact)
    return not (error > allowed).any()
