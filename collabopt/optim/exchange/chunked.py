"""One phase, in which each chunk is encoded just before it is sent."""

import torch

from collabopt.codecs import Codec
from collabopt.optim.exchange.base import EXTRAS, Source, Vector, decode_section, extras_section, new_vector
from collabopt.optim.exchange.device import SideLane
from collabopt.protocol.spec import Chunk, Layout, Section
from collabopt.swarm.allreduce import codec_for
from collabopt.swarm.environment import Offload
from collabopt.swarm.history import Result
from collabopt.swarm.replica import Contribution


class Chunked:
    def __init__(self, codec: Codec, numel: int, extras: int, device: torch.device) -> None:
        self.layout = Layout(phases=((Section(numel=numel, codec=codec.name), extras_section(extras)),))
        self.memory: dict[str, torch.Tensor] = {}
        self.device = device
        self._codec, self._numel, self._extras, self._lane = codec, numel, extras, SideLane(device)

    def blank_memory(self) -> dict[str, torch.Tensor]:
        return {"residual": new_vector(self._numel, "meta")} if self._codec.lossy else {}

    def contribution(self, source: Source, fraction: float) -> Contribution:
        return _Encoder(self._codec, source, fraction, self.memory.get("residual"), self._lane)

    def committed(self, result: Result, contribution: Contribution | None) -> None:
        if isinstance(contribution, _Encoder) and contribution.next_residual is not None:
            self.memory = {"residual": contribution.next_residual}

    def decode(self, result: Result, out: torch.Tensor) -> torch.Tensor:
        chunks, payloads = self.layout.chunks[0], result[0]
        decode_section(chunks, payloads, 0, out)
        return decode_section(chunks, payloads, EXTRAS, new_vector(self._extras))


class _Encoder:
    _vector: Vector

    def __init__(
        self, codec: Codec, source: Source, fraction: float, residual: torch.Tensor | None, lane: SideLane
    ) -> None:
        self._codec, self._source, self._fraction = codec, source, fraction
        self._residual, self._lane = residual, lane
        self.next_residual: torch.Tensor | None = None

    async def begin(self, earlier: Result, offload: Offload) -> None:
        source = self._source
        self._vector = await offload(source.read) if source.may_block() else source.read()
        self._lane.after(self._vector.written)
        if self._codec.lossy:
            with self._lane.entered():
                self.next_residual = torch.empty_like(self._vector.total)

    def encode(self, chunk: Chunk) -> torch.Tensor:
        vector, place = self._vector, slice(chunk.start, chunk.stop)
        if chunk.section == EXTRAS:
            return codec_for(chunk.codec).encode(vector.extras[place])
        with self._lane.entered():
            values = vector.total[place] / vector.divisor
            if self._residual is not None:
                values.add_(self._residual[place], alpha=1 / self._fraction)
            payload = self._codec.encode(values)
            if self.next_residual is not None:
                lost = self.next_residual[place]
                self._codec.decode(payload, lost)
                torch.sub(values, lost, out=lost).mul_(self._fraction)
            return self._lane.to_host(payload)

    def note_loss(self, chunk: Chunk, mean: torch.Tensor, payload: torch.Tensor) -> None:
        assert self.next_residual is not None
        sent = torch.empty_like(mean)
        self._codec.decode(payload, sent)
        with self._lane.entered():
            lost = self.next_residual[chunk.start : chunk.stop]
            lost.add_(torch.sub(mean, sent, out=sent).to(lost.device))
