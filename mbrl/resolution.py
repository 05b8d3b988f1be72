"""Tests of whether float32 resolves the changes of features that have a large offset."""

import numpy as np

from mbrl.errors import InputError
from mbrl.spaces import Array

MIN_OFFSET = 16.0
"""Features below this magnitude stay float32, which rounds them by less than 1e-6."""
LARGE_OFFSET = 2.0**18
"""From this magnitude on, float32 values lie at least 0.03 apart."""

_EPSILON = float(np.finfo(np.float32).eps)
_MIN_VALUES_PER_STEP = 1000
_MIN_VALUES_PER_RANGE = 32


def needs_float64(magnitudes: Array, step_sizes: Array) -> bool:
    """Return whether float32 would round the step of a feature by more than about 0.1%.

    Args:
        magnitudes: the largest absolute value [S] of each feature.
        step_sizes: the mean absolute change [S] of each feature in one step.
    """
    is_unresolved = step_sizes < _MIN_VALUES_PER_STEP * _EPSILON * magnitudes
    min_offsets = np.where(step_sizes > 0, MIN_OFFSET, LARGE_OFFSET)
    return bool((is_unresolved & (magnitudes >= min_offsets)).any())


def find_lost_changes(magnitudes: Array, ranges: Array) -> Array:
    """Return whether float32 has only a few values in the range [S] of each offset feature."""
    return (magnitudes >= MIN_OFFSET) & (ranges < _MIN_VALUES_PER_RANGE * _EPSILON * magnitudes)


def require_float32_resolution(name: str, states: Array, *, ignore_constants: bool) -> None:
    """Raise `InputError` if float32 loses the changes of a feature with a large offset.

    Args:
        name: the code that computes only in float32.
        states: vectors [..., S] along some trajectories.
        ignore_constants: whether a feature that does not change passes. It must not if `states`
            were computed in float32, which may have rounded every change to 0.
    """
    rows = states.reshape(-1, states.shape[-1])
    magnitudes, ranges = np.abs(rows).max(0), np.ptp(rows, axis=0)
    is_lost = (magnitudes >= LARGE_OFFSET) & find_lost_changes(magnitudes, ranges)
    if (indices := np.flatnonzero(is_lost & ((ranges > 0) | (not ignore_constants)))).size:
        magnitude = magnitudes[indices[0]]
        raise InputError(
            f"Feature {indices[0]} is about {magnitude:.3g}, where float32 values lie "
            f"{np.spacing(np.float32(magnitude)):.2g} apart and lose its steps, but {name} "
            "computes in float32. Convert its weights with .double(), or subtract the offset."
        )
