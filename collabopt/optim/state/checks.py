"""Checks on a state from elsewhere. They read no tensor's values, so they can run before a download."""

from collections import Counter
from collections.abc import Collection, Mapping

import torch

from collabopt.errors import StateError
from collabopt.optim.state.tree import Tree, dtype_name
from collabopt.protocol.spec import TensorSpec, tensor_difference


def spec_of(name: str, tensor: torch.Tensor, role: str = "") -> TensorSpec:
    return TensorSpec(name=name, shape=tuple(tensor.shape), dtype=dtype_name(tensor.dtype), role=role)


def check_keys(tree: Tree, keys: Collection[str], what: str) -> None:
    if not isinstance(tree, dict) or tree.keys() != set(keys):
        raise StateError(f"{what} should consist of {', '.join(keys)}")


def check_tensors(tree: Tree, ours: Mapping[str, torch.Tensor], what: str) -> None:
    """The same names, shapes and dtypes as ours."""
    if not isinstance(tree, dict) or not all(
        isinstance(name, str) and len(name) <= 1024 and isinstance(value, torch.Tensor) and value.ndim <= 32
        for name, value in tree.items()
    ):
        raise StateError(f"its {what} are not tensors by name")
    mine, its = ([spec_of(*item) for item in sorted(side.items())] for side in (ours, tree))
    if difference := tensor_difference(mine, its, f"among its {what}"):
        raise StateError(difference)


def is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, int | float) and not isinstance(value, bool)


def conforms(theirs: Tree, ours: Tree) -> bool:
    """Whether code that works with our value could work with theirs."""
    # LambdaLR saves None for a function, and an empty dict for a partial of the same function.
    if ours is None or (theirs is None and type(ours) is dict and not ours):
        return True
    if is_number(ours):
        return is_number(theirs)
    if isinstance(ours, torch.Tensor):
        return isinstance(theirs, torch.Tensor) and theirs.shape == ours.shape
    if isinstance(ours, Counter):
        return isinstance(theirs, Counter) and all(map(is_number, [*theirs, *theirs.values()]))
    if isinstance(ours, dict):
        same_keys = isinstance(theirs, dict) and theirs.keys() == ours.keys()
        return same_keys and all(conforms(theirs[key], ours[key]) for key in ours)
    if isinstance(ours, list | tuple):
        same_length = isinstance(theirs, list | tuple) and len(theirs) == len(ours)
        return same_length and all(map(conforms, theirs, ours))
    return type(theirs) is type(ours)
