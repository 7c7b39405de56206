"""From a peer's flat vector to a round's chunks, and from the round's result back to a vector."""

from collections.abc import Sequence

import torch

from collabopt.codecs import Codec, PowerSGD
from collabopt.optim.exchange.base import Exchange
from collabopt.optim.exchange.chunked import Chunked
from collabopt.optim.exchange.low_rank import LowRank

__all__ = ["Exchange", "exchange_for"]


def exchange_for(
    codec: Codec | PowerSGD, shapes: Sequence[torch.Size], extras: int, device: torch.device
) -> Exchange:
    if isinstance(codec, PowerSGD):
        return LowRank(codec.rank, shapes, extras, device)
    return Chunked(codec, sum(shape.numel() for shape in shapes), extras, device)
