"""What a peer tells watchers about the machine that it trains on."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from collabopt.protocol.news import MAX_NAME, Profile

_ranks = ContextVar("ranks", default=1)


@contextmanager
def speaking_for(ranks: int) -> Iterator[None]:
    """An optimizer that is made in this block stands for so many ranks that train, which may be none."""
    token = _ranks.set(ranks)
    try:
        yield
    finally:
        _ranks.reset(token)


def profile_of(model: torch.nn.Module) -> Profile:
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    ranks = _ranks.get()
    return Profile(device=(f"{ranks} x {name}" if ranks > 1 else name)[:MAX_NAME], trains=ranks > 0)
