"""Indexing that a CUDA graph can capture."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor


def get_index_tensor(indices: Sequence[int], like: Tensor) -> Tensor:
    """Return `indices` as a cached tensor on the device of `like`.

    Indexing with a list copies it to the device at each call, which a graph cannot capture.
    """
    if torch.compiler.is_compiling():
        return torch.tensor(indices, device=like.device)
    return _create_index_tensor(tuple(indices), like.device)


def select_features(values: Tensor, indices: Sequence[int] | None) -> Tensor:
    """Return the features [..., F] of `values` [..., S] at `indices`, or all if that is None."""
    return values if indices is None else values[..., get_index_tensor(indices, values)]


@functools.cache
def _create_index_tensor(indices: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(indices, device=device)
