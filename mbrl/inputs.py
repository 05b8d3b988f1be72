"""Conversion of the arguments of `MPC` to validated tensors with a batch axis."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from mbrl.errors import InputError
from mbrl.observations import convert_observation
from mbrl.spaces import VECTOR_KEY, Observation, is_image
from mbrl.spec import Spec

_NUMPY_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}
_DEVICE_TYPES = ("cpu", "cuda")


def read_batch(
    observation: Any, spec: Spec | None, dtype: torch.dtype = torch.float32
) -> tuple[Observation, bool]:
    """Convert one observation or E of them to tensors [E, ...] on the CPU, with vectors of `dtype`.

    Returns:
        The observations, and whether the caller passed the E axis.
    """
    is_float_tensor = isinstance(observation, Tensor) and observation.is_floating_point()
    if not is_float_tensor or (spec and (spec.image_shapes or spec.shapes)):
        observation = convert_observation(_convert_tensors(observation), spec)
    if not isinstance(observation, dict):
        return _read_part(observation, spec, dtype)
    parts = {key: _read_part(value, spec, dtype, key) for key, value in observation.items()}
    if len({(len(rows), is_batched) for rows, is_batched in parts.values()}) > 1:
        shapes = {key: list(np.shape(value)) for key, value in observation.items()}
        raise InputError(f"The parts of the observation differ in their batch axis: {shapes}.")
    return {key: rows for key, (rows, _) in parts.items()}, next(iter(parts.values()))[1]


def count_rows(observation: Observation) -> int:
    """Return the length of the leading axis of an observation."""
    return len(next(iter(observation.values())) if isinstance(observation, dict) else observation)


def _convert_tensors(observation: Any) -> Any:
    if isinstance(observation, np.ndarray):
        return observation
    return optree.tree_map(
        _convert_tensor, observation, is_leaf=lambda node: not isinstance(node, Mapping | tuple)
    )


def _convert_tensor(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _read_part(
    value: Any, spec: Spec | None, dtype: torch.dtype, key: str | None = None
) -> tuple[Tensor, bool]:
    if key != VECTOR_KEY and is_image(value) and (spec is None or spec.image_shapes):
        tensor, is_batched = torch.from_numpy(value.copy()), value.ndim == 4
    else:
        tensor = read_vectors("observation", value, spec.observation_names if spec else None, dtype)
        is_batched = tensor.ndim == 2
    return tensor if is_batched else tensor[None], is_batched


def read_vectors(
    name: str,
    value: Any,
    feature_names: tuple[str, ...] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Copy a finite vector [X] or a batch [E, X], the argument called `name`, to `dtype`."""
    if isinstance(value, Tensor):
        tensor = value.detach().to("cpu", dtype, copy=True)
        array = tensor.numpy()
    else:
        try:
            array = np.array(value, _NUMPY_DTYPES[dtype])
        except TypeError, ValueError:
            raise InputError(f"The {name} must be numbers, not {type(value).__name__}.") from None
        tensor = torch.from_numpy(array)
    size = len(feature_names) if feature_names else None
    if array.ndim not in (1, 2) or not array.size or size not in (None, array.shape[-1]):
        expected = size or "features"
        raise InputError(
            f"The {name} must have shape [{expected}] or [environments, {expected}], "
            f"not {list(array.shape)}.{' An image must be uint8.' if array.ndim in (3, 4) else ''}"
        )
    if not np.isfinite(array).all():
        *environment, index = position = np.argwhere(~np.isfinite(array))[0]
        raise InputError(
            f"The {name} is not finite: feature {feature_names[index] if feature_names else index}"
            f"{f' of environment {environment[0]}' if environment else ''} "
            f"is {'NaN' if np.isnan(array[tuple(position)]) else 'infinite'}."
        )
    return tensor


def read_rows(
    name: str,
    value: Any,
    environment_count: int,
    feature_names: tuple[str, ...] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Convert one vector for each environment, or one for all of them, to [E, X]."""
    rows = read_vectors(name, value, feature_names, dtype)
    if rows.ndim == 2 and len(rows) != environment_count:
        raise InputError(
            f"The {name} has {len(rows)} rows, but there are {environment_count} environments."
        )
    return rows.expand(environment_count, -1).contiguous()


def read_spread(spread: Any, spec: Spec | None) -> Tensor:
    """Convert `spread` to a positive standard deviation [S] for each observation feature."""
    observation_std = read_rows("spread", spread, 1, spec.observation_names if spec else None)[0]
    if not (observation_std > 0).all():
        raise InputError(f"spread must be above 0, not {spread!r}.")
    return observation_std


def read_mask(mask: Any, environment_count: int) -> Tensor:
    """Copy `mask` to a bool tensor [E]."""
    flags = torch.atleast_1d(torch.as_tensor(mask))
    if flags.dtype != torch.bool or flags.shape != (environment_count,):
        raise InputError(
            f"mask must be {environment_count} booleans, one for each environment, not {mask!r}."
        )
    return flags.clone()


def read_device(device: str | torch.device) -> torch.device:
    """Resolve `device`, and raise `InputError` if it is unsupported or this machine lacks it."""
    try:
        if torch.device(device).type in _DEVICE_TYPES:
            return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The device {device!r} is not available: {cause}") from None
    raise InputError(
        f"device must be 'cpu' or a CUDA device such as 'cuda:0', not {str(device)!r}. "
        "Fitting and planning need float64, which Apple's MPS lacks, and support no other backend."
    )
