"""A log's time step, and the distinction between jitter and gaps."""

from dataclasses import dataclass, replace

import numpy as np

from mbrl.errors import InputError
from mbrl.readers.rows import Rows
from mbrl.spaces import Array

MIN_TOLERANCE, MAX_TOLERANCE = 0.2, 0.501
"""The relative deviation of a step that is always accepted, in an exact and in a jittered log.

The maximum includes steps that alternate between 2 and 3 units of the clock's resolution.
"""
MIN_REGULAR_FRACTION = 2 / 3
"""Well above a half, because two interleaved recordings keep every second step."""
BURST_FRACTION = 0.05
"""Samples arrive in bursts if more than this fraction of the steps is very short."""
_WINDOW = 9


@dataclass(frozen=True)
class StepStatistics:
    """The statistics of N time steps.

    Args:
        period: the typical step.
        jitter: the median absolute deviation of the steps, as a fraction of the period.
        is_fault: [N], the steps that lose or gain time which their neighbours do not make up.
        is_periodic: whether enough steps are near the period, or arrive in bursts that keep it.
        has_bursts: whether several samples often arrive at once.
    """

    period: float
    jitter: float
    is_fault: Array
    is_periodic: bool
    has_bursts: bool = False

    def find_long_gaps(self, steps: Array) -> Array:
        """Return the faults among `steps` [N] that are too long to interpolate across."""
        limit = 1.5 if self.has_bursts else max(1.5, 1 + 8 * self.jitter)
        return self.is_fault & (steps > self.period * limit)


def measure_steps(steps: Array) -> StepStatistics:
    """Measure the `steps` [N] between consecutive samples."""
    period = float(np.quantile(steps, 0.5, method="lower")) if len(steps) else 0.0
    window_spread = np.inf
    if len(steps) > 2 * _WINDOW:
        # Samples that arrive in bursts keep their period only on average over several steps.
        means = np.convolve(steps, np.full(_WINDOW, 1 / _WINDOW), "valid")
        typical = np.quantile(means, 0.5, method="lower")
        if typical > 0 and (period < typical / 4 or (steps < period / 2).mean() > BURST_FRACTION):
            period = float(means[np.abs(means - typical) <= 0.3 * typical].mean())
            window_spread = _WINDOW * np.median(np.abs(means / period - 1))
        elif period > 0:
            # The steps between rounded timestamps take two values, and the median is one of them.
            period = float(steps[np.abs(steps / period - 1) <= MAX_TOLERANCE].mean())
    if period <= 0:
        return StepStatistics(0.0, 0.0, np.ones(len(steps), bool), is_periodic=not len(steps))
    jitter = float(np.quantile(np.abs(steps / period - 1), 0.5, method="lower"))
    # Late arrivals cancel over a window, whereas the deviations of random events add up.
    has_bursts = bool(window_spread < 2.5 * jitter and (steps < period / 4).mean() > BURST_FRACTION)
    excess = steps / period - 1
    tolerance = np.clip(10 * jitter, MIN_TOLERANCE, MAX_TOLERANCE)
    is_fault = np.abs(excess) > tolerance
    is_periodic = has_bursts or (np.abs(excess) <= MAX_TOLERANCE).mean() >= MIN_REGULAR_FRACTION
    if len(outliers := np.flatnonzero(is_fault)):
        # After a late stamp the samples return to their schedule. After a gap they do not.
        delays = np.pad(np.append(0, np.cumsum(excess)), _WINDOW - 1, "edge")
        windows = np.lib.stride_tricks.sliding_window_view(delays, _WINDOW)
        before, after = windows[outliers], windows[outliers + _WINDOW]
        shifts = np.array([level(after, 1) - level(before, 1) for level in (np.median, np.min)])
        threshold = max(tolerance, 3 * jitter, 1.5 if has_bursts else 0)
        is_lasting = shifts * np.sign(excess[outliers]) > threshold
        is_fault[outliers] = is_lasting.all(axis=0)
    is_periodic &= (~is_fault).mean() >= MIN_REGULAR_FRACTION
    if is_periodic:
        period = float(steps[~is_fault].mean())
    return StepStatistics(period, jitter, is_fault, bool(is_periodic), has_bursts)


def sort_rows(rows: Rows) -> Rows:
    """Group `rows` by episode in order of first appearance, and sort them by time if certain."""
    ids = np.zeros(len(rows), int)
    if rows.episode is not None:
        _, first, inverse = np.unique(rows.episode, return_index=True, return_inverse=True)
        rows = replace(rows, episode=(ids := first[inverse]))
        if (np.diff(ids) < 0).any():
            rows, ids = rows.select_rows(np.argsort(ids, kind="stable")), np.sort(ids)
    if rows.time is None or not (rows.clock.is_dated or rows.episode is not None):
        return rows
    is_same, steps = ids[1:] == ids[:-1], np.diff(rows.time)
    if not (is_same & (steps < 0)).any():
        return rows
    # Sorting a clock that was set back would interleave two recordings, which shows as uneven
    # steps. `check_steps` then reports the decrease.
    order = np.lexsort((rows.time, ids))
    is_reversed = not (is_same & (steps >= 0)).any()
    sorted_steps = np.diff(rows.time[order])[is_same]
    median = np.median(sorted_steps)
    is_even = median > 0 and (np.abs(sorted_steps - median) <= MIN_TOLERANCE * median).all()
    return rows.select_rows(order) if is_reversed or is_even else rows


def check_steps(rows: Rows, is_linked: Array) -> tuple[float | None, dict[str, Array]]:
    """Return the time step, and by cause the rows [R] whose step to the next row is invalid.

    Args:
        rows: sorted rows.
        is_linked: [R], whether the next row belongs to the same episode.
    """
    if (time := rows.time) is None:
        return None, {}
    steps, column = np.diff(time, append=np.nan), repr(rows.clock.name)
    is_forward = is_linked & (steps >= 0)
    if (is_linked & (steps < 0)).any() and is_forward.any():
        # Jitter may swap two stamps that are close together.
        is_forward = is_linked & (steps >= -np.median(steps[is_forward]) / 2)
    is_backward = is_linked & (steps < 0) & ~is_forward
    statistics = measure_steps(steps[is_forward])
    is_fault = np.zeros(len(rows), bool)
    is_fault[is_forward] = statistics.is_fault

    # A clock that returns to its first value marks a new recording. Other decreases are ambiguous.
    starts = np.maximum.accumulate(np.where(np.roll(is_linked, 1), 0, np.arange(len(rows))))
    is_restart = np.abs(np.roll(time, -1) - time[starts]) < statistics.period / 2
    if (is_ambiguous := is_backward & ~is_restart).any():
        row = np.argmax(is_ambiguous)
        raise make_backward_error(rows, row + 1, -steps[row])
    is_burst = is_forward & (steps < statistics.period / 4)
    if not statistics.is_periodic or (
        statistics.has_bursts and not _has_steps_within_bursts(rows, is_forward, is_burst)
    ):
        row = np.nanargmax(np.where(is_forward, np.abs(steps - statistics.period), np.nan))
        shortest, longest = map(rows.clock.format_duration, np.sort(steps[is_forward])[[0, -1]])
        raise InputError(
            f"{rows.locations.format_row(row + 1)}: {column} has no regular step. Its steps run "
            f"from {shortest} to {longest}. Name the column "
            'that identifies the episodes, or pass time="" if each row is one step.'
        )
    return statistics.period or None, {
        f"a missing value in {column}": is_linked & np.isnan(steps),
        f"a restart of {column}": is_backward,
        f"a gap or an uneven step in {column}": is_fault,
    }


def _has_steps_within_bursts(rows: Rows, is_forward: Array, is_burst: Array) -> bool:
    """Return whether rows that are stamped together are consecutive steps of one system.

    They are not if they repeat one observation, or alternate between several systems.
    """

    def compute_mean_change(is_selected: Array, lag: int) -> Array:
        indices = np.flatnonzero(is_selected[:-lag])[:10_000]
        changes = np.abs(rows.observations[indices + lag] - rows.observations[indices])
        return np.nan_to_num(changes, posinf=0).sum(axis=0) / max(len(indices), 1)

    change = compute_mean_change(is_forward, 1)
    is_repeating = change.any() and (compute_mean_change(is_burst, 1) <= change / 4).all()
    is_alternating = any((compute_mean_change(is_forward, x) < change / 2).any() for x in (2, 3, 4))
    return not (is_repeating or is_alternating)


def make_backward_error(rows: Rows, row: int | np.integer, decrease: float) -> InputError:
    """Return the error for a time that is `decrease` earlier at `row` than before it."""
    return InputError(
        f"{rows.locations.format_row(row)}: {rows.clock.name!r} runs backwards, by "
        f"{rows.clock.format_duration(decrease)}. "
        "Sort the rows by time, or name the column that identifies the episodes: episode=..., or "
        "--episode."
    )
