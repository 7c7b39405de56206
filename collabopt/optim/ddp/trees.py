"""Passing a tree between ranks, when only one of them knows its form."""

import torch

from collabopt.node.buckets import broadcast
from collabopt.node.ranks import Ranks
from collabopt.optim.state.tree import Tree, header_of, map_tensors, outline, tensors_in


def share_outline(ranks: Ranks, tree: Tree, source: int) -> Tree:
    """The source's tree, with tensors that take no memory."""
    return outline(ranks.share(header_of(tree) if ranks.rank == source else b"", source))


def share_tree(ranks: Ranks, tree: Tree, source: int) -> Tree:
    """The source's tree. The other ranks get its tensors in host memory."""
    blank = share_outline(ranks, tree, source)
    if ranks.rank != source:
        tree = host_blanks(blank)
    broadcast(ranks, tensors_in(tree), source)
    return tree


def host_blanks(tree: Tree) -> Tree:
    """Whole, unwritten tensors of the same shapes and dtypes."""
    with torch.inference_mode(False):
        return map_tensors(tree, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
