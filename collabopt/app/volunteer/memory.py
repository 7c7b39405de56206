"""What a run's rounds need of this machine's memory, and whether that is there."""

import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import torch
from rich.filesize import decimal
from torch import nn

from collabopt.app.runs import RunFile
from collabopt.app.runs.schema import Muon
from collabopt.app.runs.training import hidden_matrices, steps_locally
from collabopt.errors import ConfigError
from collabopt.protocol.spec import MAX_CHUNK
from collabopt.swarm.allreduce.grouped import WINDOW_CHUNKS
from collabopt.swarm.coordinator.groups import LARGEST_GROUP
from collabopt.swarm.history import most_logged_bytes
from collabopt.swarm.sync.carrier import MAX_KEPT_BYTES
from collabopt.swarm.sync.donor import MAX_SNAPSHOTS

MEMORY_SHARE = 0.6
"""Of the free host memory, which the machine's user needs too."""
ROOMY_SHARE = 0.75
_ADVICE = "Close other programs, or choose another --device."


class Need(NamedTuple):
    """In bytes, beyond the model and a batch's activations."""

    device: int
    host: int

    @classmethod
    def of(cls, run: RunFile, model: nn.Module, *, trains: bool = True, frugal: bool = False) -> Self:
        """Counted in fp32 copies of the trained weights.

        A `frugal` optimizer steps one tensor at a time, and on the host if the method allows.
        """
        sizes = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
        copy = 4 * sum(sizes)
        moments = run.optimizer.moments * copy
        if isinstance(run.optimizer, Muon):
            moments -= 4 * sum(matrix.numel() for matrix in hidden_matrices(model))
        scratch = 8 * max(sizes, default=0) if frugal else copy
        local = steps_locally(run)
        exact = run.codec == "none" or (run.codec is None and not local)
        residuals = 0 if exact or not trains else 2 * copy
        if local:
            # On the host: global weights, momentum, a change and a mean.
            return cls(trains * (moments + copy + scratch), 4 * copy + residuals)
        sums = (1 + run.method.options().get("overlap", 0)) * copy
        # On the host: the round's result, and if frugal the weights and gradients that are stepped.
        if frugal:
            return cls(trains * copy + sums + residuals, 3 * copy + moments)
        return cls(moments + trains * (copy + scratch) + sums + residuals, copy)

    def crowds(self, device: torch.device, model: nn.Module) -> bool:
        """Whether it would leave a card too little for batches, once the model is there."""
        if device.type != "cuda":
            return False
        elsewhere = sum(parameter.nbytes for parameter in model.parameters() if not parameter.is_cuda)
        return self.device > ROOMY_SHARE * (torch.cuda.mem_get_info(device)[0] - elsewhere)

    def check(self, device: torch.device) -> None:
        """Refuse now what would otherwise fail in the first round."""
        if device.type == "cuda":
            _require(self.device, torch.cuda.mem_get_info(device)[0], f"the memory of {device}")
        host = self.host + (0 if device.type == "cuda" else self.device)
        _require(host, _free_host_bytes(sparing=False), "this machine's memory")


def describe_memory(model: nn.Module, device: torch.device, need: Need) -> str:
    held = need.device + sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    apart = f"{decimal(held)} on {device} and {decimal(need.host)} on the host"
    return (
        f"Memory: {apart if device.type == 'cuda' else decimal(held + need.host)}, beside torch and a batch"
    )


def describe_helping(run: RunFile, model: nn.Module) -> list[str]:
    """What a reachable volunteer holds for others at most: snapshots, the log, and a lane's inputs."""
    if run.duty == "none":
        return []
    values = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    state = 4 * values * (1 + run.optimizer.moments + steps_locally(run))
    most = MAX_SNAPSHOTS * min(state, MAX_KEPT_BYTES) + most_logged_bytes(values)
    if run.duty == "reduce":
        most += 4 * LARGEST_GROUP * min(values, WINDOW_CHUNKS * MAX_CHUNK)
    return [
        f"A volunteer that accepts connections holds up to {decimal(most)} more, mostly while others join"
    ]


def _require(needed: int, free: float, what: str) -> None:
    if needed > free:
        raise ConfigError(
            f"Beside the model, this run's rounds need {decimal(needed)} of {what}, "
            f"and {decimal(max(int(free), 0))} is free. {_ADVICE}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory")  # MPS and the CPU have no class for it
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


@contextmanager
def explained(doing: str = "worked on a round") -> Iterator[None]:
    """Another program may take the memory that was free at the start."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise ConfigError(f"The memory ran out while this peer {doing}. {_ADVICE}") from None
        raise


def spare_host_bytes() -> float:
    """What training may take."""
    return MEMORY_SHARE * _free_host_bytes(sparing=True)


def _free_host_bytes(*, sparing: bool) -> float:
    """A container's limit counts, and `ulimit -v`. Unless `sparing`, so does swap."""
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 + sparing)  # all that macOS tells
    with suppress(OSError, KeyError):
        text = Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text()
        sizes = {name: int(count) * 1024 for name, count in re.findall(r"(\w+):\s+(\d+) kB", text)}
        free = sizes["MemAvailable"] + (0 if sparing else sizes["SwapFree"])
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            free = min(free, limit - sizes["VmSize"])
    with suppress(OSError, ValueError):
        group = Path("/sys/fs/cgroup")
        if used := re.search(r"^anon (\d+)", (group / "memory.stat").read_text(), re.MULTILINE):
            free = min(free, int((group / "memory.max").read_text()) - int(used[1]))
    return free
