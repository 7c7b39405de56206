"""A run's state into a model, and a model into files."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from collabopt._util.files import atomic_path
from collabopt._util.torch_modules import unwrapped
from collabopt.app.runs.schema import RunFile
from collabopt.errors import ConfigError, StateError
from collabopt.optim.state.checkpoint_file import why_unwritten
from collabopt.optim.state.local_buffers import LocalBuffers
from collabopt.optim.state.model import Inventory

FORMAT = 1
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_weights(model: nn.Module, state: Mapping[str, Any], run_name: str, *, keeps_base: bool) -> None:
    """All or nothing. A tied tensor is in a state once, under its first name.

    Frozen weights that the state lacks stay. If the model `keeps_base`, those that it has must be the same.
    Buffers that each peer keeps to itself come from its part "local", or else stay.
    """
    model = unwrapped(model)
    local = LocalBuffers(Inventory.of(model, torch.optim.SGD(model.parameters())))
    local.check(state.get("local", {}))
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    ours = {name: t for name, t in (*model.named_parameters(), *model.named_buffers()) if id(t) in saved}
    theirs = {name: t for part in ("frozen", "weights", "buffers") for name, t in state.get(part, {}).items()}
    ours = {name: t for name, t in ours.items() if name not in local.homes or name in theirs}
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    if not state.get("frozen"):
        frozen |= {name for name, _ in model.named_buffers()} if keeps_base else set()
        ours = {name: t for name, t in ours.items() if name not in frozen or name in theirs}
    for name in (*ours, *theirs):
        here, there = _shape(ours.get(name)), _shape(theirs.get(name))
        if here != there:
            raise StateError(
                f"This state is not of run {run_name!r}: {name} is {there} in the state and {here} in the "
                "run's model. Use the run file that the state was trained with."
            )
        if keeps_base and name in state["frozen"] and not ours[name].equal(theirs[name].to(ours[name])):
            raise StateError(f"This state was trained on another base than run {run_name!r}: {name} differs.")
    for name, tensor in ours.items():
        tensor.detach().copy_(theirs[name])
    local.import_(state.get("local", {}))


def cast(model: nn.Module, dtype: str, *, trained_only: bool) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and (parameter.requires_grad or not trained_only):
            narrow = parameter.data.to(DTYPES[dtype])
            if (narrow.isinf() & parameter.isfinite()).any():
                raise ConfigError(f"{name} has values too large for {dtype}. Use --dtype bf16.")
            parameter.data = narrow


def _shape(tensor: object) -> str:
    if not isinstance(tensor, torch.Tensor):
        return "absent"
    return " x ".join(map(str, tensor.shape)) or "a scalar"


def save_weights(model: nn.Module, path: Path, run: RunFile) -> None:
    """A tied tensor is written once, which `safetensors.torch.load_model` and `from_pretrained` expect."""
    first_names: dict[int, str] = {}
    state = model.state_dict(keep_vars=True)
    tensors = {
        name: tensor.detach().contiguous()
        for name, tensor in state.items()
        if first_names.setdefault(id(tensor), name) == name
    }
    about = {"format": "pt", "collabopt_export": str(FORMAT), "run": run.name, "task": run.task}
    save_file(tensors, path, about)


@contextmanager
def new_path(path: Path) -> Iterator[Path]:
    """A draft that takes the name `path` only once it is whole. It replaces nothing but an empty folder."""
    try:
        if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
            raise ConfigError(f"{path} exists already. Choose another name, or move it away.")
        path = path.absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as draft:
            yield draft
            # safetensors makes its files private, whatever the umask says. The folder's mode shows that.
            for file in draft.glob("*.safetensors"):
                file.chmod(draft.stat().st_mode & 0o666)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"Cannot write {path}: {why_unwritten(error)}.") from None
