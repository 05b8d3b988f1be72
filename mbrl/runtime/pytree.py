"""Map, select and stack over nests of tensors: tuples, named tuples, lists and dicts."""

from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor


def map_tensors(function: Callable[..., Any], tree: Any, *other_trees: Any) -> Any:
    """Apply `function` to each tensor of `tree` and the matching leaves of `other_trees`.

    Leaves of `tree` that are not tensors, such as None, are returned unchanged.
    """

    def map_leaf(leaf: Any, *other_leaves: Any) -> Any:
        return function(leaf, *other_leaves) if isinstance(leaf, Tensor) else leaf

    return optree.tree_map(map_leaf, tree, *other_trees, none_is_leaf=True)


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    """Convert the floating-point tensors of `tree` to `dtype`."""
    return map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def select_rows(mask: Tensor, if_true: Any, if_false: Any) -> Any:
    """Select rows of two nests of tensors [B, ...] with the same structure by `mask` [B]."""

    def select_leaf(first: Tensor, second: Tensor) -> Tensor:
        if first is second:
            return first
        return first.where(mask.view(-1, *[1] * (first.ndim - 1)), second)

    return map_tensors(select_leaf, if_true, if_false)


def stack_optional(tensors: Sequence[Any]) -> Any:
    """Stack the steps of an optional field along a new first axis, or return None."""
    return None if tensors[0] is None else torch.stack(list(tensors))


def list_leaves(tree: Any) -> list[Any]:
    """List the leaves of `tree` that are not None. The keys of a plain dict are sorted."""
    return optree.tree_leaves(tree)
