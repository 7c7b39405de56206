"""What every codec does: turn one chunk of a flat fp32 vector into bytes, and back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from collabopt.errors import ConfigError

BLOCK_ALIGNMENT = 4096
"""Chunks start at multiples of this many values, and every codec's block size divides it.

So the decoded values do not depend on how a vector was cut into chunks, nor on who reduced which.
"""


class PayloadError(Exception):
    """Bytes from a peer are not something that the codec could have written."""


class Codec(ABC):
    """A stateless encoding. Values are 1-D contiguous fp32, payloads 1-D uint8, both on any one device."""

    lossy: bool = True
    """Whether senders should carry what was lost into their next contribution."""
    batches: bool = False
    """Whether `split` and `decode_chunks` work, so that a GPU can take many chunks in one call."""
    sparse: bool = False
    """Whether a payload's blocks are packed together, so that `split` has to decode and encode them."""
    decay: float = 1.0
    """The part of its residual that a sender keeps for the next round."""

    @property
    def combines_in_stages(self) -> bool:
        """Whether combining the results of groups means much the same as combining all their members."""
        return True

    @property
    @abstractmethod
    def name(self) -> str:
        """The text from which `codec_named` builds an equal codec, settings included."""

    @abstractmethod
    def max_bytes(self, numel: int) -> int:
        """The most that `encode` or `encode_result` writes for `numel` values."""

    def most_result_bytes(self) -> int:
        """For one block of `BLOCK_ALIGNMENT` values, however many peers have contributed."""
        return self.max_bytes(BLOCK_ALIGNMENT)

    @abstractmethod
    def encode(self, values: torch.Tensor) -> torch.Tensor:
        """One peer's contribution. The payload may share memory with `values`."""

    def encode_result(self, values: torch.Tensor) -> torch.Tensor:
        """A reducer's mean of decoded contributions. A sparse codec keeps the union of their indices."""
        return self.encode(values)

    @abstractmethod
    def check(self, payload: torch.Tensor, numel: int) -> None:
        """Raise `PayloadError` unless `payload` decodes to `numel` finite values."""

    @abstractmethod
    def decode(self, payload: torch.Tensor, out: torch.Tensor) -> None:
        """Overwrite `out` with the values of a checked payload, with the same bits on every device."""

    def add_to(self, total: torch.Tensor, payload: torch.Tensor, weight: float) -> None:
        """Add `weight` times the values of a checked payload to `total`."""
        values = torch.empty_like(total)
        self.decode(payload, values)
        total.add_(values, alpha=weight)

    def prepare(self, device: torch.device) -> None:  # noqa: B027
        """Do now whatever would make the first use on `device` slow."""

    def split(self, payload: torch.Tensor, numel: int, size: int) -> list[torch.Tensor]:
        """From what `encode` gave for `numel` values, what it would give for each `size` of them."""
        parts = zip(payload.split_with_sizes(self._parts(numel)), self._parts(size), strict=True)
        chunks = zip(*(torch.split(part, step) for part, step in parts), strict=True)
        return [torch.cat(pieces) if len(pieces) > 1 else pieces[0] for pieces in chunks]

    def decode_chunks(self, payloads: Sequence[torch.Tensor], size: int, out: torch.Tensor) -> None:
        """As `decode` for each `size` values of `out`. The payloads are on the host."""
        pairs = zip(payloads, torch.split(out, size), strict=True)
        chunks = [payload.split_with_sizes(self._parts(values.numel())) for payload, values in pairs]
        whole = torch.empty(sum(map(len, payloads)), dtype=torch.uint8, device="cpu", pin_memory=out.is_cuda)
        torch.cat([piece for part in zip(*chunks, strict=True) for piece in part], out=whole)
        self.decode(whole.to(out.device), out)

    def _parts(self, numel: int) -> list[int]:
        """The lengths of a payload's parts, such as scales and codes, each of which runs block by block."""
        return [self.max_bytes(numel)]


def check_length(payload: torch.Tensor, expected: int) -> None:
    if payload.numel() != expected:
        raise PayloadError(f"{payload.numel()} bytes where {expected} were expected")


def require_between(setting: str, value: object, low: int, high: int) -> None:
    """Settings arrive in names that other peers send, so each has bounds."""
    if type(value) is not int or not low <= value <= high:
        raise ConfigError(f"{setting} is {value!r}. Give a whole number from {low} to {high}.")
