"""The usual behaviour of each observation feature, against which single steps are scored."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mbrl.readers.trajectory import Trajectory
from mbrl.spaces import Array
from mbrl.spec import Spec

_PERIODS = (2 * np.pi, 360.0)
_MIN_DERIVATIVE_CORRELATION = 0.8


@dataclass(frozen=True)
class FeatureStatistics:
    """Statistics [S] of each feature over a sample of the log.

    Args:
        period: the range after which it may wrap, or 0.
        min_scale: the lower limit of its local scale. It is infinite for switches, one-hot
            features and piecewise constant targets, whose jumps are no evidence.
        spread: its standard deviation.
        large_step: the magnitude that all but a few of its nonzero steps stay below.
        span: its range without the most extreme values.
        is_smooth: whether its steps are small against that range, unlike those of noise.
        is_velocity: whether it is the rate of another feature, so that an impact makes it jump.
        has_velocity: whether another feature is its rate, so that it is a position.
        is_contact: whether it often rests at exactly 0, as a contact force is.
    """

    period: Array
    min_scale: Array
    spread: Array
    large_step: Array
    span: Array
    is_smooth: Array
    is_velocity: Array
    has_velocity: Array
    is_contact: Array

    @classmethod
    def from_trajectory(cls, trajectory: Trajectory, spec: Spec) -> Self:
        """Measure the features of `trajectory`, which must have a transition."""
        rows = trajectory.sample_rows()
        values = trajectory.observations[rows].astype(np.float64)
        low, lower, upper, high = np.quantile(values, [0, 0.02, 0.98, 1], axis=0, method="nearest")
        span = high - low
        period = np.select([(x / 2 < span) & (span < 1.001 * x) for x in _PERIODS], _PERIODS)
        period[list(spec.angles)] = 2 * np.pi
        steps = trajectory.compute_steps(rows)
        midpoints = values + steps / 2
        steps = wrap_steps(steps, period)
        changes = np.abs(wrap_steps(trajectory.compute_steps(rows + 1), period) - steps)
        changes = changes[trajectory.has_transition(rows + 1)]

        ranked = np.sort(np.abs(steps), axis=0)
        rest_count = (ranked == 0).sum(axis=0)

        def get_step_quantile(fraction: float) -> Array:
            ranks = rest_count + fraction * (len(rows) - rest_count - 1)
            return ranked[ranks.astype(int).clip(max=len(rows) - 1), np.arange(len(span))]

        # Only in a feature that rests at times is the smallest step due to quantization.
        resolution = get_step_quantile(0) * (rest_count > 0)
        typical_change = np.median(changes if len(changes) else ranked, axis=0)
        limits = [typical_change, resolution, 0.05 * ranked[len(rows) // 2], 1e-5 * (upper - lower)]
        min_scale = np.max(limits, axis=0)
        large_step = get_step_quantile(0.95 if len(rows) > 60 else 0.75)
        # A quantized sensor may rest most of the time, but it then moves by single levels.
        is_quantized = (large_step < 1.5 * resolution) & (span > 8 * resolution)
        is_continuous = ((rest_count < 0.75 * len(rows)) | is_quantized) & (min_scale > 0)
        is_smooth = large_step < 0.25 * (upper - lower)

        roughness = typical_change / np.maximum(ranked[len(rows) // 2], 1e-300)
        # Resets are clipped, or they would dominate the correlations.
        is_rate = _detect_derivatives(
            midpoints.clip(lower, upper), steps.clip(-large_step, large_step), roughness
        )
        is_rate[_detect_circular_features(values)] = False
        is_velocity = is_rate.any(axis=1)
        for feature in spec.features:
            is_velocity[list(feature.indices)] |= feature.kind == "velocity"
        if is_velocity[is_continuous].all():
            is_velocity[:] = False
        return cls(
            period=period,
            min_scale=np.where(is_continuous, min_scale, np.inf),
            spread=values.std(axis=0),
            large_step=large_step,
            span=upper - lower,
            is_smooth=is_smooth,
            is_velocity=is_velocity,
            has_velocity=is_rate.any(axis=0) & ~is_velocity,
            is_contact=((values == 0) & (steps == 0)).mean(axis=0) > 0.05,
        )


def wrap_steps(steps: Array, period: Array) -> Array:
    """Reduce `steps` [..., S] in place to at most half of each nonzero `period` [S]."""
    for index in np.flatnonzero(period):
        steps[..., index] -= period[index] * np.rint(steps[..., index] / period[index])
    return steps


def _detect_derivatives(midpoints: Array, steps: Array, roughness: Array) -> Array:
    """Return whether [S, S] the row's `midpoints` [N, S] follow the column's `steps` [N, S]."""
    parts = [x - x.mean(axis=0) for x in (midpoints, steps)]
    rates, changes = (x / np.maximum(np.linalg.norm(x, axis=0), 1e-300) for x in parts)
    correlations = rates.T @ changes
    np.fill_diagonal(correlations, 0)
    # A position may follow the steps of its velocity too, but less closely, and it is smoother.
    strengths = np.abs(correlations)
    margins = strengths - strengths.T - 0.05 * (correlations < 0)
    is_rate = (strengths > _MIN_DERIVATIVE_CORRELATION) & (margins > 0)
    return is_rate & (roughness[:, None] > roughness)


def _detect_circular_features(values: Array) -> Array:
    """Return whether [S] a feature of `values` [N, S] is the sine or cosine beside its partner."""
    is_pair = np.abs(np.hypot(values[:64, :-1], values[:64, 1:]) - 1).max(axis=0) < 0.02
    return np.r_[is_pair, False] | np.r_[False, is_pair]
