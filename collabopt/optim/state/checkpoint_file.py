"""A `state_dict()` as one safetensors file, written atomically and checked in full when read.

Tensors are named by their path in the state. The file's metadata holds the format's version, the rest of
the state as JSON, and a checksum of both.
"""

import json
import os
import re
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from collabopt._util.files import atomic_path
from collabopt._util.tensors import as_real
from collabopt.errors import ConfigError, StateError
from collabopt.optim.state.tree import MAX_DEPTH, Tree, digest_tree, map_tensors, tagged, untagged

FORMAT = 1
_VERSION, _STATE, _CHECKSUM = "collabopt.format", "collabopt.state", "collabopt.checksum"
_COMPLEX = "complex"
_RESTORE = "Restore it from another copy, or load an earlier one."
_LOOKALIKES = {
    b"PK\x03\x04": "a zip archive. If torch.save made it, pass torch.load(path) to load_state_dict().",
    b"\x1f\x8b\x08": "a gzip file. Unpack it first.",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`.",
}


class _Missing(StateError, FileNotFoundError):
    """Either name catches it, since a script that may be on its first run will try the second."""


def write(state: Tree, path: object) -> None:
    target = Path(os.path.realpath(_as_path(path)))
    tensors: dict[str, torch.Tensor] = {}
    try:
        outline = json.dumps(_outline(state, tensors), separators=(",", ":"))
        metadata = {_VERSION: str(FORMAT), _STATE: outline, _CHECKSUM: _checksum(outline, tensors)}
        if target.exists() and not target.is_file():
            raise StateError("it exists and is not a file. Name one, such as 'run.safetensors'")
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(target) as draft:
            save_file(tensors, draft, metadata)
    except (OSError, SafetensorError, StateError) as error:
        raise StateError(
            f"The checkpoint {target} could not be written: {why_unwritten(error)}. "
            "Whatever was there is unchanged."
        ) from error


def why_unwritten(error: Exception) -> str:
    """In the system's words, which safetensors wraps in its own."""
    if isinstance(error, SafetensorError) and (number := re.search(r"\(os error (\d+)\)", str(error))):
        return os.strerror(int(number[1]))
    return getattr(error, "strerror", None) or str(error)


def read(path: object, *, tensors: bool = True) -> Any:
    """Without `tensors` it is quick: they come empty, and a file is checked only for its length."""
    source = _as_path(path)
    try:
        if not stat.S_ISREG(source.stat().st_mode):
            raise StateError(f"{source} is not a file. Give the path that save_checkpoint() was given.")
        with source.open("rb") as file:
            start = file.read(32)
        return _read(source, tensors)
    except FileNotFoundError:
        raise _Missing(f"There is no checkpoint at {source.absolute()}.") from None
    except OSError as error:
        raise StateError(f"The checkpoint {source} cannot be read: {error.strerror or error}.") from None
    except SafetensorError as error:
        for magic, kind in _LOOKALIKES.items():
            if start.startswith(magic):
                raise StateError(f"{source} is no checkpoint, but {kind}") from None
        cause = str(error) if start else "it is empty"
        raise StateError(
            f"{source} is damaged or cut short, or is no checkpoint ({cause}).\n{_RESTORE}"
        ) from None


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise ConfigError(f"path={path!r} cannot work: give a file's name, such as 'run.safetensors'.")
    return Path(os.path.expanduser(os.fsdecode(path)))


def _read(source: Path, whole: bool) -> Tree:
    with safe_open(source, framework="pt") as file:
        metadata = file.metadata() or {}
        if not metadata.keys() & {_VERSION, _STATE, _CHECKSUM}:
            raise StateError(
                f"{source} is a safetensors file, but not from save_checkpoint(). "
                "If it holds a model's weights, load them into the model before you build the optimizer."
            )
        version = metadata.get(_VERSION, "")
        if version.isdecimal() and version.lstrip("0") not in ("", str(FORMAT)):
            raise StateError(
                f"{source} has the newer format {version}, and this release reads {FORMAT}. "
                "Upgrade collabopt."
            )
        outline = metadata.get(_STATE, "")
        names = file.keys()
        with suppress(ValueError, TypeError, KeyError, RuntimeError):
            if not whole and version == str(FORMAT):
                return untagged(json.loads(outline), lambda *_: torch.empty(0), MAX_DEPTH + 1)
            tensors = {name: file.get_tensor(name) for name in names}
            if version == str(FORMAT) and metadata.get(_CHECKSUM) == _checksum(outline, tensors):
                return untagged(json.loads(outline), partial(_stored, tensors), MAX_DEPTH + 1)
    raise StateError(f"{source} is damaged: its content does not match its checksum.\n{_RESTORE}")


def _stored(tensors: dict[str, torch.Tensor], name: str, form: str = "") -> torch.Tensor:
    return torch.complex(*tensors[name].unbind(-1)) if form == _COMPLEX else tensors[name]


def _checksum(outline: str, tensors: dict[str, torch.Tensor]) -> str:
    return digest_tree([outline, dict(sorted(tensors.items()))]).hex()


def _outline(state: Tree, tensors: dict[str, torch.Tensor]) -> Any:
    """The tensors go to `tensors`. safetensors refuses views and shared memory, as a hook may add."""
    seen: set[int] = set()

    def store(tensor: torch.Tensor, path: str) -> list[str]:
        name = path.removeprefix("/")
        while name in tensors:
            name += "'"
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = as_real(tensor.clone() if storage in seen else tensor)
        seen.add(storage)
        return [name, _COMPLEX] if tensor.is_complex() else [name]

    return tagged(map_tensors(state, lambda tensor: tensor.detach().cpu().contiguous()), store)
