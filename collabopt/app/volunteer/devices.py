"""Which devices a peer trains on, and how large a batch each takes."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from collabopt.app.volunteer.memory import is_out_of_memory
from collabopt.errors import ConfigError

log = logging.getLogger(__name__)

BATCH_SECONDS = 1.0
"""A longer batch gains little speed, and holds up or misses rounds."""
OTHER_TORCH = "Install a build of torch that supports the card: https://pytorch.org/get-started/locally/"


def missing_kernels(index: int) -> str | None:
    """Why this build of torch cannot run on a card, if so. Asking makes no context on it."""
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code runs on later cards of its own generation, and PTX on all later cards.
    fits = ((int(a), int(b)) <= (major, minor) and (kind != "sm" or int(a) == major) for kind, a, b in built)
    if not built or any(fits):  # AMD's builds name their cards otherwise
        return None
    known = ", ".join(f"{a}.{b}" for kind, a, b in built if kind == "sm")
    card = f"cuda:{index} ({torch.cuda.get_device_name(index)})"
    return f"{card} has compute capability {major}.{minor}, and this torch has kernels for {known}"


def choose_devices(wanted: str | None, nproc: int | None) -> list[torch.device]:
    """One for each rank. By default every CUDA device that torch can use, or else MPS, or else the CPU."""
    name = (wanted or "auto").strip().lower()
    mps = torch.backends.mps.is_available()
    gpus = [] if name == "cpu" else _usable_gpus(name)
    if name == "auto":
        name = "cuda" if gpus else "mps" if mps and (nproc or 1) == 1 else "cpu"
    if name == "cpu":
        return [torch.device("cpu")] * (nproc or 1)
    if name == "mps" and mps:
        found = [torch.device("mps")]
    elif not (found := [gpu for gpu in gpus if name in ("cuda", str(gpu))]):
        here = ["cpu", *["mps"] * mps, *["cuda"] * bool(gpus), *map(str, gpus)]
        raise ConfigError(
            f"--device {wanted} cannot work: the choices here are auto, {', '.join(here)}. "
            "`collabopt doctor` says why a GPU is missing."
        )
    if nproc is not None and nproc > len(found):
        raise ConfigError(
            f"--nproc {nproc} needs a device for each rank, and {name} gives {len(found)}. "
            "Ask for fewer ranks, or add --device cpu."
        )
    return found[:nproc]


def _usable_gpus(wanted: str) -> list[torch.device]:
    usable = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if (reason := missing_kernels(index)) is None:
            usable.append(torch.device("cuda", index))
        elif wanted in ("auto", "cuda", f"cuda:{index}"):
            log.warning("%s, so it is left out. %s", reason, OTHER_TORCH)
    return usable


def describe_devices(devices: list[torch.device]) -> str:
    first = devices[0]
    name = torch.cuda.get_device_name(first) if first.type == "cuda" else f"the {first.type.upper()}"
    return name if len(devices) == 1 else f"{name}, as one node of {len(devices)} ranks"


def computing_dtype(precision: str, device: torch.device) -> torch.dtype:
    """What a run file's `precision` comes to on a device. Cards from before 2020 have no bf16."""
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    if precision == "fp16":
        return torch.float16
    asked = precision == "bf16" and device.type != "cuda"
    return torch.bfloat16 if asked or (has_bf16 and precision != "fp32") else torch.float32


def recompute_layers(model: nn.Module) -> bool:
    """Gradient checkpointing: each layer of a list keeps only its input. False if the model has none."""
    found = False
    for child in model.children():
        if not isinstance(child, nn.ModuleList):
            found |= recompute_layers(child)
            continue
        for layer in child:
            # A second pass would move running statistics twice.
            if not any(getattr(module, "track_running_stats", False) for module in layer.modules()):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
                found = True
    return found


def fit_batch(
    model: nn.Module,
    loss_of: Callable[[int], torch.Tensor],
    largest: int,
    *,
    host_bytes: float,
    reserve: int = 0,
    seconds: float = BATCH_SECONDS,
    strictly: bool = False,
) -> int:
    """Double the batch up to `largest`, while it fits the memory and the time. The model is left as it was.

    A GPU says when it is full. The system would kill the process instead, so on the CPU the next size is
    judged by what the last one kept for its backward pass, against `host_bytes`. Rounds will take `reserve`.
    One sample may go past `host_bytes`, unless it is held to them `strictly`.
    """
    device = next(model.parameters()).device
    buffers = [buffer.clone() for buffer in model.buffers()]
    # The trials make the gradients themselves.
    besides = max(reserve - sum(p.nbytes for p in model.parameters() if p.requires_grad), 0)
    fits, size = 0, 1
    try:
        ballast = torch.empty(0 if device.type == "cpu" else besides, dtype=torch.uint8, device=device)
        _try_batch(model, loss_of, 1)  # The first pass is slow, and says nothing of the others.
        while fits < largest:
            took, kept = _try_batch(model, loss_of, size)
            if strictly and not fits and device.type != "cuda" and reserve + 2 * kept > host_bytes:
                break
            fits, size = size, min(2 * size, largest)
            # The backward pass needs about as much again as the forward pass has kept.
            crowded = device.type != "cuda" and reserve + 2 * kept * size / fits > host_bytes
            if crowded or took * size / fits > seconds:
                break
        del ballast
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    model.zero_grad()
    for buffer, before in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(before)
    if not fits:
        raise too_large(device)
    return fits


def too_large(device: torch.device) -> ConfigError:
    return ConfigError(
        f"This model cannot train on even one sample within the memory of {device}. "
        "Close other programs, or choose another --device."
    )


def _try_batch(model: nn.Module, loss_of: Callable[[int], torch.Tensor], size: int) -> tuple[float, int]:
    """Its seconds, and the bytes that its forward pass keeps."""
    model.zero_grad()
    began = time.perf_counter()
    with _kept_storages() as kept:
        loss = loss_of(size)
    torch.autograd.backward(loss)
    loss.item()  # waits for the device
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return time.perf_counter() - began, sum(n for pointer, n in kept.items() if pointer not in weights)


@contextmanager
def _kept_storages() -> Iterator[dict[int, int]]:
    sizes: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes
