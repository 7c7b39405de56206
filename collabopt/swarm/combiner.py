"""A reducer's work in a robust round: it combines chunks, and keeps what they show of each contributor."""

from collections.abc import Sequence

import numpy
import torch

from collabopt.codecs import Codec, aggregators
from collabopt.protocol.messages import Evidence
from collabopt.protocol.records import Plan
from collabopt.protocol.spec import Chunk


class Combiner:
    def __init__(self, plan: Plan) -> None:
        self.magnitudes: dict[str, float] = {}
        """What each contributor declares before its first chunk."""
        self._samples = {seat.contact.id: seat.samples for seat in plan.seats if seat.samples}
        self._sums: aggregators.Floats | None = None
        self._rows: dict[int, torch.Tensor] = {}
        """For the last size of chunk. Touching fresh memory would cost more than the arithmetic."""

    def combine(self, chunk: Chunk, codec: Codec, payloads: Sequence[torch.Tensor]) -> torch.Tensor:
        """Checked payloads in the plan's order give finite values."""
        if not any(payload.numel() for payload in payloads):
            return torch.zeros(chunk.numel, dtype=torch.float32, device="cpu")
        if chunk.numel not in self._rows:
            self._rows = {chunk.numel: aggregators.new_rows(len(payloads), chunk.numel)}
        rows = self._rows[chunk.numel]
        values = rows[:, : chunk.numel]
        for row, payload in zip(values, payloads, strict=True):
            codec.decode(payload, row)
        if chunk.aggregator == "median":
            return aggregators.median(values)
        if chunk.aggregator == "any":
            return aggregators.any_positive(values)
        samples, levels = list(self._samples.values()), [self.magnitudes[peer] for peer in self._samples]
        clipped = aggregators.clip(rows, samples, levels, centered=chunk.aggregator == "centered_clip")
        sums = numpy.stack([clipped.sent, clipped.kept, clipped.agreement], axis=1)
        self._sums = sums if self._sums is None else self._sums + sums
        return clipped.values[: chunk.numel].nan_to_num_()

    def evidence(self) -> dict[str, Evidence]:
        if self._sums is None:
            return {}
        return {
            peer: Evidence(sent=sent, kept=kept, agreement=agreement)
            for peer, (sent, kept, agreement) in zip(self._samples, self._sums.tolist(), strict=True)
        }
