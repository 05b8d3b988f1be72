"""Detection of rows without a measurement: unwritten zeros and sentinel values."""

import numpy as np

from mbrl.readers.feature_statistics import FeatureStatistics
from mbrl.readers.trajectory import Trajectory
from mbrl.spaces import Array
from mbrl.spec import Spec

_MIN_STEP_RATIO = 5.0
_MIN_COINCIDENCE_COUNT = 3
_MIN_SENTINEL_SPAN_RATIO = 25.0
_MIN_MOVING_ROW_COUNT = 20


def find_unwritten_rows(trajectory: Trajectory, spec: Spec) -> Array:
    """Return the transitions that touch rows of zeros, unless the system is at rest there."""
    observations, is_transition = trajectory.observations, trajectory.is_transition
    is_zero = observations[:, 0] == 0
    rows = np.flatnonzero(is_zero)
    is_zero[rows] = ~(observations[rows].any(axis=1) | trajectory.actions[rows].any(axis=1))
    if is_zero.all() or not is_zero.any() or not is_transition.any():
        return rows[:0]
    is_linked = is_transition & is_zero & np.roll(is_zero, -1)
    firsts = np.flatnonzero(is_zero & ~np.roll(is_linked, 1))
    lasts = np.flatnonzero(is_zero & ~is_linked)
    has_entry, has_exit = trajectory.has_transition(firsts - 1), is_transition[lasts]

    statistics = FeatureStatistics.from_trajectory(trajectory, spec)
    is_abrupt_entry = has_entry & _detect_gaps(trajectory, statistics, firsts - 1, -1)
    is_abrupt_exit = has_exit & _detect_gaps(trajectory, statistics, lasts + 1, 1)
    # Several real numbers do not become exactly 0 in the same step.
    previous = np.hstack([observations[firsts - 1], trajectory.actions[firsts - 1]])
    real_counts = (np.abs(previous - previous.round(3)) > 1e-6).sum(axis=1)
    is_abrupt_entry |= has_entry & (real_counts >= _MIN_COINCIDENCE_COUNT)
    # A single row that the next one continues is an initial state.
    is_unwritten = is_abrupt_exit | (is_abrupt_entry & ((lasts > firsts) | ~has_exit))
    # An episode of zeros is at rest if the other episodes show that 0 is a state of the system.
    is_entire_episode = ~has_entry & ~has_exit
    starts = trajectory.starts[:-1]
    has_zero_start = (~observations[starts].any(axis=1) & ~is_zero[starts]).any()
    if not has_zero_start and (is_unwritten | is_entire_episode).all():
        is_unwritten |= is_entire_episode
    is_zero[np.flatnonzero(is_zero)] = np.repeat(is_unwritten, lasts - firsts + 1)
    return np.flatnonzero(is_transition & (is_zero | np.roll(is_zero, -1)))


def find_sentinel_rows(trajectory: Trajectory) -> Array:
    """Return the transitions that touch a constant far outside the range of a smooth feature.

    A sensor without a reading repeats such a value: -9999, or 0 for a GPS coordinate.
    """
    rows = trajectory.sample_rows(before=1)
    steps = np.abs(trajectory.compute_steps(rows))
    is_moving = (steps > 0) & (trajectory.compute_steps(rows - 1) != 0)
    is_transition = trajectory.is_transition
    is_sentinel = np.zeros(len(is_transition), bool)
    min_count = max(_MIN_MOVING_ROW_COUNT, len(rows) // 4)
    for index in np.flatnonzero(is_moving.sum(axis=0) >= min_count):
        values, is_selected = trajectory.observations[:, index], is_moving[:, index]
        low, high = np.quantile(values[rows[is_selected]], [0.02, 0.98])
        distances = np.abs(values - (low + high) / 2)
        is_far = distances > _MIN_SENTINEL_SPAN_RATIO * (high - low)
        if not is_far.any() or np.median(steps[is_selected, index]) > 0.15 * (high - low):
            continue
        is_repeated = is_transition & is_far & (values == np.roll(values, -1))
        is_held = is_repeated | np.roll(is_repeated, 1)
        # A system at rest arrives gradually, so it has no step between that value and the range.
        is_near = distances < 2 * (high - low)
        is_abrupt = np.roll(is_transition & is_near, 1) | (is_transition & np.roll(is_near, -1))
        # A body that is hit may keep its new velocity too, but that is no round number.
        held = values[is_held & is_abrupt]
        is_sentinel |= np.isin(values, held[np.isclose(held, np.float64(held).round(2), 1e-7, 0)])
    return np.flatnonzero(is_transition & (is_sentinel | np.roll(is_sentinel, -1)))


def _detect_gaps(
    trajectory: Trajectory, statistics: FeatureStatistics, rows: Array, direction: int
) -> Array:
    """Return whether [N] a position in `rows` is many steps from 0, by the steps in `direction`."""
    step_rows = rows + direction * np.arange(4)[:, None] - (direction < 0)
    is_valid = np.logical_and.accumulate(trajectory.has_transition(step_rows))[..., None]
    steps = (np.abs(trajectory.compute_steps(step_rows)) * is_valid).max(axis=0)
    values = np.abs(trajectory.observations.take(rows, axis=0, mode="clip"))
    is_far = values > _MIN_STEP_RATIO * np.maximum(steps, statistics.large_step)
    return (is_far & is_valid[0] & ~statistics.is_velocity).any(axis=1)
