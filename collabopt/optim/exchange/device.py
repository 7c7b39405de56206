"""Reading tensors off a GPU without making training wait."""

from contextlib import AbstractContextManager, nullcontext

import torch


def mark(tensor: torch.Tensor) -> torch.cuda.Event | None:
    """The point in the current stream by which all work queued on the tensor is done."""
    return torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None


class SideLane:
    """A CUDA stream for a round's encoding and copying. On other devices it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def entered(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def after(self, written: torch.cuda.Event | None) -> None:
        if self._stream is not None and written is not None:
            self._stream.wait_event(written)

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """Call it inside `entered`. All the lane's earlier work is done when it returns."""
        if self._stream is None:
            return tensor.cpu()
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        host.copy_(tensor, non_blocking=True)
        self._stream.synchronize()
        return host
