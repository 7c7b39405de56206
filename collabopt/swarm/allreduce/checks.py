"""How a trusted reducer bounds what volunteers have reduced, and audits it. No I/O and no clock."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch

from collabopt.codecs.aggregators import BLOCK, NORM_MULTIPLE, lower_median, new_rows
from collabopt.protocol.messages import Reduced
from collabopt.protocol.records import Plan, digest_of
from collabopt.protocol.spec import Chunk
from collabopt.swarm.allreduce.chunks import as_bytes, as_tensor, codec_for
from collabopt.swarm.allreduce.combine import Combiner, Input
from collabopt.swarm.allreduce.signatures import inputs_digest, is_signed_by, sent
from collabopt.swarm.rpc.link import Payload

AUDITED_VECTORS, AUDITED_FOR_A_GROUP = 1.5, 0.4
"""The contributions' worth that audits fetch in a round: the first, or the second for each group if more."""
KEPT_SHARE = 0.75
"""Of its group's contributors, a volunteer must keep so many. Or it could leave only its friends."""
ROUNDING = 0.01
"""Of a typical input's norm in a block. Unlike hardware stays far within it."""


def audited_vectors(groups: int) -> float:
    return max(AUDITED_VECTORS, AUDITED_FOR_A_GROUP * groups)


def audit_chance(plan: Plan) -> float:
    """For each chunk of each group."""
    return audited_vectors(plan.groups) / sum(bool(seat.samples and seat.group) for seat in plan.seats)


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


def find_lie(
    plan: Plan,
    index: int,
    chunk: Chunk,
    claim: Reduced,
    result: Payload,
    inputs: Sequence[Input],
    combiner: Combiner,
) -> str | None:
    """What is false in a volunteer's result, given the inputs that it shows. An honest one never fails."""
    for each in inputs:
        statement = sent(plan, index, digest_of([each.payload]), each.magnitude)
        if not is_signed_by(each.seat, statement, each.signature):
            return "showed an input that its contributor had not signed"
    if inputs_digest(inputs) != claim.inputs:
        return "showed other inputs than it had signed for"
    exact = new_rows(1, chunk.numel)[0]
    exact[: chunk.numel] = combiner.values(chunk, inputs)
    own = as_bytes(codec_for(chunk.codec).encode_result(exact[: chunk.numel]))
    if own == result:
        return None
    exact = exact.view(-1, BLOCK)
    sizes = torch.stack([_norms(_blocks(each.codec, each.payload, chunk.numel)) for each in inputs])
    # In a plain mean, huge inputs may cancel, and leave their rounding behind.
    typical = sizes.max(0).values if chunk.aggregator == "mean" else sizes.median(0).values
    encoding = _norms(_blocks(chunk.codec, own, chunk.numel) - exact)
    allowed = 2 * encoding + ROUNDING * torch.maximum(typical, _norms(exact)) + torch.finfo().tiny ** 0.5
    error = _norms(_blocks(chunk.codec, result, chunk.numel).double() - exact)
    return "signed a result that is not what its inputs give" if (error > allowed).any() else None
