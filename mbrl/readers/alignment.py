"""Alignment by time of sources that have different rates or jitter.

Files with one topic each are first merged into one sparse table. In such a table each column has
its own sample times. Observations are interpolated at common times, and actions are held.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from mbrl.errors import InputError
from mbrl.readers.rows import Locations, Rows
from mbrl.readers.timing import StepStatistics, make_backward_error, measure_steps
from mbrl.spaces import Array
from mbrl.spec import Spec

MAX_SPARSE_FRACTION = 0.6
"""A column that has a value in at most this fraction of the rows has its own sample times."""
MIN_ROW_COUNT = 8
MIN_RESAMPLED_JITTER = 0.1


def merge_topics(parts: Sequence[Rows], spec: Spec) -> Rows:
    """Merge files of one recording into a sparse table with the features of `spec`.

    Args:
        parts: the rows of each file, which hold different features and have a time column.
        spec: the names of all features, in order.
    """
    clock = next((part.clock for part in parts if part.clock.declared_words), parts[0].clock)
    times = []
    for part in parts:
        assert part.time is not None
        scale = Fraction(1)
        if part.clock.declared_words:
            own_unit, unit = (
                Fraction(str(x.convert_to_seconds(1) or 1)) for x in (part.clock, clock)
            )
            scale = own_unit / unit
        times.append(part.time * float(scale) + float(part.clock.origin * scale - clock.origin))
    ranges = [
        (np.fmin.reduce(x, initial=np.inf), np.fmax.reduce(x, initial=-np.inf)) for x in times
    ]
    if max(start for start, _ in ranges) > min(stop for _, stop in ranges):
        spans = [f"{x.path} from {a:g} to {b:g}" for x, (a, b) in zip(parts, ranges, strict=True)]
        raise InputError(
            f"Files with different columns are joined by {clock.name!r}, but their times do not "
            f"overlap: {', '.join(spans)}."
        )

    def merge_features(kind: str) -> Array:
        names, blocks = getattr(spec, f"{kind}_names"), []
        for part in parts:
            blocks.append(block := np.full((len(part), len(names)), np.nan))
            indices = [names.index(name) for name in getattr(part.spec, f"{kind}_names")]
            block[:, indices] = getattr(part, f"{kind}s")
        return np.concatenate(blocks)

    def merge_scalars(name: str, default: Any) -> Array:
        values = [getattr(part, name) for part in parts]
        pairs = zip(parts, values, strict=True)
        return np.concatenate(
            [np.full(len(part), default) if x is None else x for part, x in pairs]
        )

    locations = Locations(
        tuple(part.locations.paths[0] for part in parts),
        parts[0].locations.unit,
        np.concatenate([part.locations.numbers for part in parts]),
        np.repeat(np.arange(len(parts)), [len(part) for part in parts]),
    )
    merged = Rows(
        parts[0].path,
        spec,
        locations,
        merge_features("observation"),
        merge_features("action"),
        merge_scalars("terminated", False),
        merge_scalars("ended", False),
        rewards=merge_scalars("rewards", np.nan)
        if any(x.rewards is not None for x in parts)
        else None,
        episode=merge_scalars("episode", 0) if all(x.episode is not None for x in parts) else None,
        time=np.concatenate(times),
        clock=clock,
        images={name: frames for part in parts for name, frames in part.images.items()},
        degree_names=sum((part.degree_names for part in parts), ()),
        notes=[f"Joined by time with {', '.join(str(part.path) for part in parts[1:])}."],
    )
    for part, time in zip(parts, times, strict=True):
        replace(part, time=None, findings=merged.findings).report_defects()
        if merged.episode is None and (is_backward := np.diff(time) < 0).any():
            raise make_backward_error(part, np.argmax(is_backward) + 1, -np.nanmin(np.diff(time)))
    return merged.select_rows(np.argsort(np.concatenate(times), kind="stable"))


def has_sparse_columns(rows: Rows, is_linked: Array) -> bool:
    """Return whether some observation or action is logged in only a part of the rows."""
    if rows.time is None or rows.next_observations is not None:
        return False
    if len(rows.locations.paths) > 1:
        return True
    is_known = ~np.hstack([np.isnan(rows.observations), np.isnan(rows.actions)])[is_linked]
    if len(is_known) < MIN_ROW_COUNT or is_known.all():
        return False
    fractions, observation_count = is_known.mean(axis=0), rows.observations.shape[1]
    if not 0 < fractions.min() <= MAX_SPARSE_FRACTION:
        return False
    sparsest = fractions[:observation_count].argmin()
    if fractions[sparsest] > MAX_SPARSE_FRACTION:
        # If the time jumps after the rows without an action, those rows end episodes.
        steps = np.diff(rows.time, append=np.nan)[is_linked]
        return not (steps < 0).any() and measure_steps(steps[steps >= 0]).is_periodic
    # Beside a complete column, values that are missing at random intervals were lost.
    intervals = np.diff(np.flatnonzero(is_known[:, sparsest]), prepend=0)
    low, high = np.quantile(intervals, [0.1, 0.9])
    return bool(fractions.max() < 1 or low > 1 or high <= 2)


def align_sparse_columns(rows: Rows, is_linked: Array) -> Rows:
    """Return one row for each sample of the observation that has the longest period."""
    rows.report_defects()
    sampler = _Sampler(rows, is_linked, spread_bursts=True)
    candidates = [sampler.find_samples(column) for column in rows.observations.T]
    periods = [x.statistics.period * x.statistics.is_periodic for x in candidates]
    slowest = next(i for i, period in enumerate(periods) if period >= 0.9 * max(periods))
    samples, name = candidates[slowest], rows.spec.observation_names[slowest]
    rows.notes.append(f"The columns are aligned to the sample times of {name!r}.")
    period, stamps = samples.statistics.period, samples.time
    if samples.statistics.has_bursts:  # Their stamps show only the gaps.
        stamps = period * (np.arange(len(stamps)) + np.roll(samples.is_break, 1).cumsum())
    return sampler.resample_rows(samples.indices, samples.time, period, stamps)


def has_uneven_sampling(rows: Rows, is_linked: Array) -> bool:
    """Return whether the steps vary, and the observations show that their stamps are accurate.

    The alternative is a system that steps evenly and is stamped late, whose rows are exact as
    they are. The test is whether a sample is nearer to its interpolation by time or by index.
    """
    if rows.time is None or rows.next_observations is not None or rows.images:
        return False
    steps = np.diff(rows.time, append=np.nan)
    is_forward = is_linked & (steps > 0)
    centers = np.flatnonzero(is_forward & np.roll(is_forward, 1))[:10_000]
    if len(centers) < MIN_ROW_COUNT or (is_linked & (steps < 0)).any():
        return False
    if measure_steps(steps[centers]).jitter <= MIN_RESAMPLED_JITTER:
        return False
    before, after = (rows.observations[centers + i] - rows.observations[centers] for i in (-1, 1))
    weights = (steps[centers - 1] / (steps[centers - 1] + steps[centers]))[:, None]
    by_time, by_index = (
        np.median(np.nan_to_num(np.abs(before * (1 - x) + after * x)), 0) for x in (weights, 0.5)
    )
    return bool((2 * by_time < by_index).sum() > (2 * by_index < by_time).sum())


def resample_evenly(rows: Rows, is_linked: Array) -> Rows:
    """Return rows at multiples of the mean step. Each run between two gaps has its own grid."""
    rows.report_defects()
    sampler = _Sampler(rows, is_linked, spread_bursts=False)
    samples = sampler.find_samples(sampler.time)
    indices, time, is_break = samples.indices, samples.time, samples.is_break
    period = float(np.diff(time)[~is_break[:-1]].mean())
    starts = time[np.roll(is_break, 1)]
    counts = ((time[is_break] - starts) / period + 1e-6).astype(int) + 1
    offsets = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    grid = np.minimum(
        np.repeat(starts, counts) + period * offsets, np.repeat(time[is_break], counts)
    )
    rows.notes.append("The sampling is uneven, so the rows are resampled at the mean step.")
    previous = indices[np.searchsorted(time, grid, "right") - 1]
    return sampler.resample_rows(previous, grid, period, grid)


@dataclass(frozen=True)
class _Samples:
    """The N rows in which a column has a value."""

    indices: Array  # [N]
    time: Array  # [N], strictly increasing
    is_break: Array  # [N], whether a gap or the end of an episode follows
    statistics: StepStatistics


class _Sampler:
    """Evaluates columns at arbitrary times, on one time axis for all episodes."""

    def __init__(self, rows: Rows, is_linked: Array, *, spread_bursts: bool) -> None:
        assert rows.time is not None
        self.rows, self.spread_bursts = rows, spread_bursts
        starts = np.flatnonzero(~np.roll(is_linked, 1))
        self.segments = np.cumsum(~np.roll(is_linked, 1)) - 1
        lows, highs = (np.nan_to_num(x.reduceat(rows.time, starts)) for x in (np.fmin, np.fmax))
        spans = 2 * (highs - lows) + 1
        self.time = rows.time + (spans.cumsum() - spans - lows)[self.segments]

    def find_samples(self, values: Array) -> _Samples:
        """Return the samples of the column `values` [R]. Of those at one time, the last counts."""
        indices = np.flatnonzero(~np.isnan(values) & np.isfinite(self.time))
        time = self.time[indices]
        steps = np.diff(time, append=np.inf)
        if (steps < 0).any():
            first = np.argmax(steps < 0)
            raise make_backward_error(self.rows, indices[first + 1], -steps[first])
        is_break = np.diff(self.segments[indices], append=-1) != 0
        statistics = measure_steps(steps[~is_break])
        is_break[~is_break] = statistics.find_long_gaps(steps[~is_break])
        if self.spread_bursts and statistics.has_bursts:
            # The samples of a burst were measured about one period apart, before they arrived.
            schedule = 0.9 * statistics.period * np.arange(len(time))
            time = np.minimum.accumulate((time - schedule)[::-1])[::-1] + schedule
        is_distinct = np.diff(time, append=np.inf) > 0
        return _Samples(indices[is_distinct], time[is_distinct], is_break[is_distinct], statistics)

    def resample_rows(self, indices: Array, grid: Array, period: float, stamps: Array) -> Rows:
        """Return G rows with the values of all columns at the times `grid` [G].

        Args:
            indices: [G], the logged row at or before each time.
            grid, period: the times and their typical step.
            stamps: [G], the time column of the result.
        """
        rows, segments = self.rows, self.segments[indices]
        if not len(indices):
            return rows
        observations = np.column_stack(
            [
                self._interpolate_feature(i, grid, segments)
                for i in range(rows.observations.shape[1])
            ]
        )
        actions = np.column_stack(
            [self._sample_command(x, grid, segments, period) for x in rows.actions.T]
        )
        rewards = (
            None
            if rows.rewards is None
            else self._sample_command(rows.rewards, grid, segments, period)
        )

        # Sources start and stop at slightly different times, which is no fault of the log.
        is_observed = ~np.isnan(observations).any(axis=1)
        is_complete = is_observed & ~np.isnan(actions).any(axis=1)
        has_started = np.maximum.accumulate(np.where(is_complete, segments, -1)) == segments
        is_needed = is_complete | (is_observed & np.roll(is_complete, 1))
        remaining = np.where(is_needed, segments, len(rows))[::-1]
        is_included = has_started & (np.minimum.accumulate(remaining)[::-1] == segments)
        # One step at each end is within the resolution of the alignment.
        is_adjacent = np.roll(is_included, 1) | np.roll(is_included, -1)
        selected = rows.select_rows(indices)
        cause = "outside the time that all columns cover"
        selected.report_dropped(~is_included & ~is_adjacent, "row", cause)

        is_last = np.zeros(len(grid), bool)
        is_last[is_included] = np.diff(segments[is_included], append=-1) != 0
        actions[is_last] = np.nan
        return replace(
            selected,
            observations=observations,
            actions=actions,
            rewards=rewards,
            terminated=is_last & np.isin(segments, self.segments[rows.terminated]),
            ended=is_last,
            first=None,
            episode=segments,
            time=stamps,
            defects=None,
            defect_causes=(),
        ).select_rows(np.flatnonzero(is_included))

    def _interpolate_feature(self, feature: int, grid: Array, segments: Array) -> Array:
        rows = self.rows
        samples = self.find_samples(rows.observations[:, feature])
        if not len(indices := samples.indices):
            return np.full(len(grid), np.nan)
        time, values = samples.time, rows.observations[indices, feature].astype(np.float64)
        previous = np.maximum(np.searchsorted(time, grid, "right") - 1, 0)
        following = np.minimum(previous + 1, len(time) - 1)
        elapsed = grid - time[previous]
        is_break = samples.is_break[previous]
        changes = values[following] - values[previous]
        if feature in rows.spec.angles:
            changes = (changes + np.pi) % (2 * np.pi) - np.pi
        weights = elapsed / np.where(is_break, np.inf, time[following] - time[previous])
        if rows.spec.observation_names[feature] in rows.images:
            weights = weights.round()
        result = values[previous] + np.where(weights > 0, weights * changes, 0)
        if feature in rows.spec.angles:
            low = -np.pi if values.min() < 0 else 0.0
            if values.max() <= low + 2 * np.pi and values.min() >= low:
                result = np.where(weights > 0, (result - low) % (2 * np.pi) + low, result)
        is_valid = (self.segments[indices[previous]] == segments) & (elapsed >= 0)
        return np.where(is_valid & (~is_break | (elapsed == 0)), result, np.nan)

    def _sample_command(self, column: Array, grid: Array, segments: Array, period: float) -> Array:
        """Return the value in effect at the middle of each step, or the mean of a faster source."""
        samples = self.find_samples(column)
        if not len(indices := samples.indices):
            return np.full(len(grid), np.nan)
        time, values = samples.time, column[indices].astype(np.float64)
        statistics = samples.statistics
        steps = np.diff(grid, append=np.inf)
        steps = np.where(steps < 2 * period, steps, period)
        previous = np.maximum(np.searchsorted(time, grid + steps / 2, "right") - 1, 0)
        age = grid + steps / 2 - time[previous]
        is_valid = (self.segments[indices[previous]] == segments) & (age >= 0)
        result = values[previous]
        # A command that is sent only when it changes has no period, and holds indefinitely.
        if statistics.is_periodic and statistics.period:
            is_valid &= ~samples.is_break[previous] | (age < statistics.period)
            if 1.5 * statistics.period < period and not self.rows.spec.action_categories:
                earliest = grid - statistics.period / 2
                starts, stops = np.searchsorted(time, [earliest, earliest + steps])
                sums = np.append(0, np.cumsum(np.nan_to_num(values, posinf=0, neginf=0)))
                means = (sums[stops] - sums[starts]) / np.maximum(stops - starts, 1)
                result = np.where((stops > starts) & np.isfinite(result), means, result)
        return np.where(is_valid, result, np.nan)
