"""Checks of the order of a log's rows: actions that are one row late, and interleaved episodes."""

from typing import Literal

import numpy as np

from mbrl.readers.trajectory import Trajectory, compute_residuals
from mbrl.spaces import Array

_MIN_ROW_COUNT = 30
_ROWS_PER_INPUT = 4
_MAX_FEATURE_COUNT = 24
_MAX_STRIDE = 256
_EXACT_ERROR = 1e-4


def _measure_errors(inputs: list[Array], targets: Array) -> Array:
    """Return the leave-one-out error [K] of `targets` [N, K], as a fraction of their variance."""
    residuals = compute_residuals(np.hstack(inputs, dtype=np.float64), targets)
    return np.minimum(np.square(residuals).mean(axis=0) / targets.var(axis=0), 1)


def _standardize_columns(values: Array) -> Array:
    return (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-300)


def detect_action_offset(trajectory: Trajectory) -> Literal["certain", "possible"] | None:
    """Test whether each row's action is the one that led to the row's observation.

    The action is regressed on the steps around its row. A cause explains the step after it, or
    a later one if the actuator lags. An action that explains the step before it is either logged
    one row late, or computed from that step by a controller with a derivative term.

    Returns:
        `"certain"` if no controller explains the actions, `"possible"` if one might, and None if
        the actions precede their effects or the log does not show it.
    """
    rows = trajectory.sample_rows(before=2)
    if len(rows) < _MIN_ROW_COUNT:
        return None
    is_varying = np.ptp(trajectory.actions[rows], axis=0) > 0
    if not is_varying.any():
        return None
    actions, *past_actions = (
        trajectory.actions[rows - lag][:, is_varying].astype(np.float64) for lag in range(3)
    )
    max_count = (len(rows) // _ROWS_PER_INPUT - 2 * actions.shape[1]) // 3
    if max_count < 1:
        return None
    following, preceding, earlier = (trajectory.compute_steps(rows - lag) for lag in range(3))
    observations = trajectory.observations[rows].astype(np.float64)
    relevance = sum(
        np.abs(_standardize_columns(x).T @ _standardize_columns(actions)).max(axis=1)
        for x in (following, preceding)
    )
    features = np.argsort(-np.asarray(relevance))[: min(max_count, _MAX_FEATURE_COUNT)]
    current = observations[:, features]
    following, preceding, earlier = (x[:, features] for x in (following, preceding, earlier))

    def measure_error(*inputs: Array) -> float:
        return float(_measure_errors(list(inputs), actions).mean()) + _EXACT_ERROR

    # A policy computes the action from the observation, and an observation may copy the action.
    # The past actions stand for a controller's integral term or filter.
    policy_error = measure_error(current, *past_actions)
    if observations.shape[1] * 2 < len(rows):
        policy_error = min(policy_error, measure_error(observations, *past_actions))
    past = (current - preceding, earlier, *past_actions)
    past_error, backward_error = measure_error(*past), measure_error(*past, preceding)
    max_ratio = 0.85 - 2 / np.sqrt(len(rows))
    if backward_error > max_ratio * min(past_error, policy_error):
        return None
    # Whatever part of a controller's output depends on the past is predictable from the past.
    if past_error > 0.85 and policy_error > max(0.15, 3 * (1 - past_error)):
        return "certain"
    # An action with an effect of its own on the following step is in the right row.
    forward_ratio = measure_error(*past, preceding, following) / backward_error
    if backward_error > 0.5 * past_error or forward_ratio < 0.5:
        return None
    # An action that is held while the state moves is no linear function of that state.
    if (actions == past_actions[0]).mean() > 0.5 and backward_error < 0.2 * past_error:
        return "certain"
    # A controller with an integral term needs its own past output to be explained.
    is_memoryless = measure_error(current, preceding, earlier) < 2 * backward_error
    is_backward = measure_error(current, preceding) < 0.5 * measure_error(current, following)
    return "possible" if is_memoryless and is_backward else None


def find_interleaving_stride(trajectory: Trajectory) -> int | None:
    """Return N if the rows cycle through N environments, so that row r + N follows row r."""
    longest = int(np.diff(trajectory.starts).argmax())
    start, stop = trajectory.starts[longest : longest + 2]
    stop = min(stop - 1, start + 4 * _MAX_STRIDE)
    values = trajectory.observations[start:stop, :_MAX_FEATURE_COUNT].astype(np.float64)
    if len(values) < _MIN_ROW_COUNT:
        return None
    values = _standardize_columns(values[:, (np.diff(values, axis=0) != 0).mean(axis=0) > 0.5])
    # Adjacent rows of different environments are about as distant as any two rows.
    if not values.size or (adjacent := np.abs(np.diff(values, axis=0)).mean()) < 0.5:
        return None
    strides = np.arange(2, min(_MAX_STRIDE, len(values) // 4) + 1)
    distances = np.array([np.abs(values[x:] - values[:-x]).mean() for x in strides])
    stride = int(strides[distances.argmin()])
    # An exact repetition is a periodic signal.
    if not 1e-6 < distances.min() < 0.4 * adjacent:
        return None
    # So is a fast oscillation, but its next row is predictable too.
    actions = trajectory.actions[start:stop]
    count = len(values) - stride
    errors = [
        _measure_errors([values[:count], actions[:count]], values[lag : lag + count]).mean()
        for lag in (1, stride)
    ]
    history_error = _measure_errors([values[:-2], values[1:-1], actions[1:-1]], values[2:]).mean()
    is_oscillation = stride > 2 and history_error < 3 * errors[1]
    return stride if errors[1] < 0.25 * errors[0] and not is_oscillation else None
