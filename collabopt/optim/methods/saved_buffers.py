"""A peer's own copies of the buffers, as a checkpoint holds them: by name, and only those that have moved."""

from collabopt.errors import StateError
from collabopt.optim.state.buffers import Buffers, Values
from collabopt.optim.state.checks import check_tensors
from collabopt.optim.state.tree import Tree


def export_buffers(buffers: Buffers, *copies: Values) -> Tree:
    committed = buffers.export().items()
    return [
        {name: own for (name, shared), own in zip(committed, values, strict=True) if own is not shared}
        for values in copies
    ]


def check_buffers(buffers: Buffers, tree: Tree, count: int) -> None:
    if not isinstance(tree, list) or len(tree) != count or not all(isinstance(part, dict) for part in tree):
        raise StateError("its own buffers are damaged")
    committed = buffers.export()
    for part in tree:
        check_tensors(part, {name: committed[name] for name in committed if name in part}, "own buffers")


def import_buffers(buffers: Buffers, tree: Tree) -> list[Values]:
    committed = buffers.export().items()
    return [
        [part[name].to(shared.device, copy=True) if name in part else shared for name, shared in committed]
        for part in tree
    ]
