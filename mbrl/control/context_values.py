"""Conversion of the `context` argument of `MPC.act` to tensors with an environment axis."""

import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mbrl.errors import InputError
from mbrl.objectives.base import Context
from mbrl.resolution import LARGE_OFFSET


def read_context_values(
    context: Any,
    environment_count: int,
    is_batched: bool,
    name: str = "context",
    *,
    dtype: torch.dtype = torch.float32,
) -> dict[str, Any]:
    """Copy a nested dict of numbers and arrays to a nested dict of tensors [E, ...] on the CPU.

    Keys are sorted and strides are canonical, so that compiled code sees only the values change.

    Args:
        context: the dict.
        environment_count: E.
        is_batched: whether the observation has an E axis. Arrays then need one too, of length E
            or 1, and numbers are shared.
        name: the expression for `context` in error messages.
        dtype: the dtype of the floats. Float64 values of `LARGE_OFFSET` or more, such as a Unix
            time, stay float64.
    """
    if not isinstance(context, Mapping) or not all(isinstance(key, str) for key in context):
        raise InputError(
            f"{name} must be a dict from strings to numbers or arrays, not {context!r}."
        )
    values: dict[str, Any] = {}
    for key in sorted(context):
        read = read_context_values if isinstance(context[key], Mapping) else _read_value
        values[key] = read(
            context[key], environment_count, is_batched, f"{name}[{key!r}]", dtype=dtype
        )
    return values


def reject_missing_key(error: KeyError, context: Mapping[str, Any] | None) -> None:
    """Raise `InputError` if `error` comes from a user's method that reads the context.

    Args:
        error: an error of a decision. Users' functions report their own missing keys.
        context: the argument of `MPC.act`.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    has_context = frame.f_code.co_name == "apply_context" or any(
        isinstance(value, Context) for value in frame.f_locals.values()
    )
    if has_context and error.args and isinstance(key := error.args[0], str):
        raise InputError(
            f"{frame.f_code.co_qualname} reads the missing key {key!r}. If it reads that from "
            f"the context, whose available keys are {sorted(context or ())}, "
            f"pass it with act(..., context={{{key!r}: ...}})."
        ) from error


def _read_value(
    value: Any, environment_count: int, is_batched: bool, name: str, *, dtype: torch.dtype
) -> Tensor:
    try:
        tensor = (
            value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(np.array(value))
        )
    except RuntimeError, TypeError, ValueError:
        raise InputError(
            f"{name} must be a number or an array of numbers, not {value!r}."
        ) from None
    if not is_batched or not tensor.ndim:
        tensor = tensor[None]
    elif len(tensor) not in (1, environment_count):
        raise InputError(
            f"{name} has shape {list(tensor.shape)}, but with {environment_count} environments an "
            f"array needs a leading axis of length {environment_count}, or of length 1 to share it."
        )
    if not tensor.is_floating_point() or _has_large_offset(tensor):
        dtype = tensor.dtype
    return torch.empty(environment_count, *tensor.shape[1:], dtype=dtype).copy_(tensor)


def _has_large_offset(tensor: Tensor) -> bool:
    if tensor.dtype != torch.float64:
        return False
    values = tensor.numpy()
    return bool(np.abs(values).max(initial=0, where=np.isfinite(values)) >= LARGE_OFFSET)
