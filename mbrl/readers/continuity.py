"""Detection of transitions that are no step of the system: resets and glitches.

An impact changes velocities, so a position's step lies between its steps before and after. A reset
moves positions outside that interval. Each feature is therefore scored by its *excess*, the
distance of its step from that interval, relative to the variation of the adjacent steps.
"""

from typing import NamedTuple

import numpy as np

from mbrl.readers.feature_statistics import FeatureStatistics, wrap_steps
from mbrl.readers.trajectory import Trajectory, compute_residuals
from mbrl.spaces import Array
from mbrl.spec import Spec

_RADIUS = 5
"""The number of steps on each side of a transition that set its local scale."""
_MAX_ACTION_LAG = 5
_MAX_START_COUNT = 8
_MIN_TRANSITION_COUNT = 8

_SCREENING_SCORE = 3.0
_JUMP_SCORE = 4.0
_GLITCH_SCORE = 25.0
_EXTREME_SPAN_RATIO = 15.0
_MIN_JUMP_EVIDENCE = 2.3
"""The sum over the positions of log(score / 2), less the evidence for continuity."""
_MIN_RESTART_EVIDENCE = 1.0
"""The same for a jump that ends near an initial state."""
_MAX_FEATURE_EVIDENCE = 3.0
_CONTINUITY_WEIGHT = 1.0
_TRANSIENT_WEIGHT = 1.5
_CHANCE_EVIDENCE = 0.2


class Discontinuities(NamedTuple):
    """The first rows of the transitions that are no step of the system, by cause."""

    jumps: Array
    glitches: Array


def find_discontinuities(trajectory: Trajectory, spec: Spec) -> Discontinuities:
    """Find jumps of the whole state, and single rows with values far from both neighbours."""
    jumps, glitches = [np.zeros(0, int)], [np.zeros(0, int)]
    if trajectory.is_transition.sum() < _MIN_TRANSITION_COUNT:
        return Discontinuities(jumps[0], glitches[0])
    statistics = FeatureStatistics.from_trajectory(trajectory, spec)
    for rows in trajectory.split_rows(
        _find_candidate_rows(trajectory, statistics), 2 * _RADIUS + 1
    ):
        window = _Window(trajectory, statistics, rows)
        jumps.append(rows[window.detect_jumps()])
        glitch_rows = rows[window.detect_glitches()]
        glitches += [glitch_rows, glitch_rows + 1]
    glitch_rows = np.unique(np.concatenate(glitches))
    glitch_rows = glitch_rows[trajectory.is_transition[glitch_rows]]
    jump_rows = np.setdiff1d(np.concatenate(jumps), glitch_rows)
    return Discontinuities(
        *(_select_unexplained_rows(trajectory, statistics, x) for x in (jump_rows, glitch_rows))
    )


def _find_candidate_rows(trajectory: Trajectory, statistics: FeatureStatistics) -> Array:
    """Return the transitions in which some feature has an excess that could be a jump."""
    threshold = (_SCREENING_SCORE * statistics.min_scale).astype(np.float32)
    is_candidate = np.zeros(len(trajectory.observations), bool)
    for rows in trajectory.split_rows(np.arange(len(is_candidate) - 1)):
        start, stop = max(rows[0] - 1, 0), min(rows[-1] + 2, len(is_candidate) - 1)
        steps = np.zeros((stop - start + 2, len(threshold)), np.float32)
        steps[1:-1] = np.diff(trajectory.observations[start : stop + 1], axis=0)
        steps[1:-1][~trajectory.is_transition[start:stop]] = 0
        excess = _compute_excess(steps[:-2], steps[1:-1], steps[2:])
        indices = np.flatnonzero((np.abs(excess) > threshold)[rows[0] - start :][: len(rows)])
        is_candidate[rows[0] + indices // len(threshold)] = True
    return np.flatnonzero(is_candidate)


def _compute_excess(before: Array, step: Array, after: Array) -> Array:
    """Return the signed distance of `step` from the interval that spans `before`, `after` and 0."""
    low, high = np.minimum(before, after), np.maximum(before, after)
    return step - np.minimum(np.maximum(step, np.minimum(low, 0)), np.maximum(high, 0))


class _Window:
    """The steps around each of N candidate transitions."""

    def __init__(self, trajectory: Trajectory, statistics: FeatureStatistics, rows: Array) -> None:
        self.statistics = statistics
        window_rows = rows + np.arange(-_RADIUS, _RADIUS + 1)[:, None]
        is_valid = trajectory.has_transition(window_rows)
        is_valid[_RADIUS::-1] = np.logical_and.accumulate(is_valid[_RADIUS::-1])
        is_valid[_RADIUS:] = np.logical_and.accumulate(is_valid[_RADIUS:])
        self.is_valid = is_valid[..., None]
        """[2 * _RADIUS + 1, N, 1]: whether each step is in the transition's episode."""
        steps = wrap_steps(trajectory.compute_steps(window_rows), statistics.period)
        self.steps = steps * self.is_valid
        starts = trajectory.starts[:-1][:_MAX_START_COUNT]
        # An episode that continues the one before does not begin with a reset.
        is_reset = trajectory.compute_steps(starts - 1).any(axis=1) | (starts == 0)
        self.initial_states = trajectory.observations[starts[is_reset]]
        self.start_values = trajectory.observations[rows]
        self.end_values = trajectory.observations[rows + 1]

        changes = np.abs(np.diff(self.steps, axis=0))
        has_change = self.is_valid[1:] & self.is_valid[:-1]
        has_change[_RADIUS - 1 : _RADIUS + 1] = False
        # A quantile, so that a second fault in the window does not hide the first.
        ranked = np.sort(changes * has_change, axis=0)[::-1]
        ranks = has_change.sum(axis=0, keepdims=True) // 3
        self.scale = np.maximum(np.take_along_axis(ranked, ranks, axis=0)[0], statistics.min_scale)
        before, step, after = self.steps[_RADIUS - 1 : _RADIUS + 2]
        # At either end of an episode, the missing step may have had any direction.
        is_interior = self.is_valid[_RADIUS - 1] & self.is_valid[_RADIUS + 1]
        self.scale = np.maximum(self.scale, np.abs(before + after) * ~is_interior)
        self.scale *= np.where(is_interior, 1, 2)
        # An episode's first step is an acceleration from rest, which the second may continue.
        self.scale = np.maximum(self.scale, 0.5 * np.abs(before) * ~self.is_valid[_RADIUS - 2])
        # Where a motion starts from rest, the steps at rest understate the scale.
        self.scale = np.maximum(self.scale, 0.1 * np.abs(after) * ~self.is_valid[_RADIUS + 2])
        self.scores = np.abs(_compute_excess(before, step, after)) / self.scale
        self.is_extreme = np.abs(step) > _EXTREME_SPAN_RATIO * statistics.span
        self.is_moving = (self.steps != 0).sum(axis=0) > 2

    def detect_jumps(self) -> Array:
        """Return whether [N] the evidence for a jump outweighs that for a step of the system."""
        is_velocity = self.statistics.is_velocity
        jump_evidence, continuity_evidence = self._score_jumps(), self._score_continuity()
        is_continuing = continuity_evidence > 0.3
        continuing_counts = is_continuing.sum(axis=1)
        is_transient = self._detect_transients(continuing_counts)
        jump_evidence *= ~is_transient
        jump_counts = (jump_evidence > 0).sum(axis=1)
        position_evidence = (jump_evidence * ~is_velocity).sum(axis=1)
        evidence = position_evidence - _TRANSIENT_WEIGHT * is_transient.sum(axis=1)
        evidence -= _CONTINUITY_WEIGHT * continuity_evidence.sum(axis=1)
        # Among many features, some have an excess by chance.
        is_ordinary = self.is_moving & (self.scores < 2) & np.isfinite(self.scale) & ~is_velocity
        evidence -= _CHANCE_EVIDENCE * is_ordinary.sum(axis=1)
        # If one object is moved, the features of the others continue. Its own velocity may too.
        own_velocity_counts = np.minimum(
            ((jump_evidence > 0) & self.statistics.has_velocity).sum(axis=1),
            (is_continuing & is_velocity).sum(axis=1),
        )
        evidence *= jump_counts > continuing_counts - own_velocity_counts
        is_jump = evidence > _MIN_JUMP_EVIDENCE

        # A jump to an initial state needs less evidence, and the less the nearer it ends.
        rows = np.flatnonzero(~is_jump & (position_evidence > _MIN_RESTART_EVIDENCE))
        before, after = (
            self._measure_start_distances(x[rows]) for x in (self.start_values, self.end_values)
        )
        is_supported = (evidence[rows] > _MIN_RESTART_EVIDENCE) & (jump_counts[rows] > 1)
        is_precise = (after < 0.1 * before) & (np.isfinite(self.scale[rows]).sum(axis=1) > 2)
        is_jump[rows] = (is_supported & (after < 0.3 * before)) | (is_precise & (before > 1))
        return is_jump & ((jump_evidence > 0) & ~self._detect_rebounds()).any(axis=1)

    def _score_jumps(self) -> Array:
        """Return each feature's evidence [N, S] for a jump."""
        statistics, step = self.statistics, np.abs(self.steps[_RADIUS])
        evidence = np.log(np.maximum(self.scores / 2, 1)).clip(max=_MAX_FEATURE_EVIDENCE)
        # A quaternion may change its sign, as may a velocity in an elastic impact.
        adjacent = np.abs(self.steps[[_RADIUS - 1, _RADIUS + 1]]).min(axis=0)
        tolerance = np.minimum(2 * adjacent + self.scale, 0.1 * step)
        evidence *= np.abs(self.start_values + self.end_values) >= tolerance
        # A reset does not move noise out of its range, but an impact moves a force sensor.
        evidence *= statistics.is_smooth | ~self.is_extreme
        return evidence * (self.is_moving & ~statistics.is_contact)

    def _detect_rebounds(self) -> Array:
        """Return whether [N, S] a feature reverses as the velocity of a bouncing body does.

        Its magnitude grows until the impact and is no larger after it. Its slope is unchanged.
        """
        before, after = self.steps[[_RADIUS - 1, _RADIUS + 1]]
        # At either end of an episode, only one slope is known.
        before = np.where(self.is_valid[_RADIUS - 1], before, after)
        after = np.where(self.is_valid[_RADIUS + 1], after, before)
        start, end = self.start_values, self.end_values
        is_reversed = (start * before > 0) & (start * end < 0) & (abs(end) < abs(start + before))
        has_same_slope = np.abs(after - before) < 0.3 * np.abs(before)
        return is_reversed & has_same_slope & ~self.statistics.has_velocity

    def _score_continuity(self) -> Array:
        """Return each feature's evidence [N, S] that a reset would have moved it further."""
        ratios = self.statistics.spread / (2 * self.scale * np.maximum(self.scores, 1))
        evidence = np.log(np.maximum(ratios, 1)).clip(max=_MAX_FEATURE_EVIDENCE)
        # Episodes often begin and end near rest, so a velocity may well be the same after a reset.
        evidence *= np.where(self.statistics.is_velocity, 0.2, 1)
        return evidence * (self.is_moving & (self.scores < 2))

    def _detect_transients(self, continuing_counts: Array) -> Array:
        """Return whether [N, S] a large step is one of several, as in the response to an impact."""
        earlier, before, step, after, later = self.steps[_RADIUS - 2 : _RADIUS + 3]
        is_valid = self.is_valid[[_RADIUS - 2, _RADIUS + 2]]
        changes = np.maximum(
            np.abs(before - earlier) * is_valid[0], np.abs(after - later) * is_valid[1]
        )
        is_transient = changes > np.maximum(0.3 * np.abs(step), _JUMP_SCORE * self.scale)
        is_transient &= np.abs(step) > _JUMP_SCORE * self.scale
        # In one corrupt row, however, nearly all features return to where they were.
        is_undone = np.minimum(np.abs(step + before), np.abs(step + after)) < 0.25 * np.abs(step)
        other_counts = (is_transient & ~is_undone).sum(axis=1) + continuing_counts
        is_corrupt = (is_transient & is_undone).sum(axis=1) > 3 * other_counts
        return is_transient & ~is_corrupt[:, None]

    def _measure_start_distances(self, values: Array) -> Array:
        """Return the standardized distance [N] of `values` [N, S] to the nearest initial state."""
        weights = np.isfinite(self.statistics.min_scale) / np.maximum(
            self.statistics.spread, 1e-300
        )
        differences = (values[:, None] - self.initial_states) * weights
        return np.linalg.norm(differences, axis=2).min(axis=1)

    def detect_glitches(self) -> Array:
        """Return whether [N] the row after the transition has a value that no other row follows."""
        before, outward, inward, after = self.steps[_RADIUS - 1 : _RADIUS + 3]
        others = np.abs(np.delete(self.steps, [_RADIUS, _RADIUS + 1], axis=0))
        is_last = ~self.is_valid[_RADIUS + 1]
        # Without a later row that returns, only a far larger step is conclusive.
        scale = self.statistics.large_step * np.where(is_last, 2, 0.3)
        scale = np.maximum(
            np.maximum(scale, self.statistics.min_scale), np.sort(others, axis=0)[-3]
        )
        is_outlier = np.abs(outward) > _GLITCH_SCORE * scale
        is_outlier &= np.where(
            is_last, ~self.statistics.is_velocity, np.abs(outward + inward) < 0.1 * np.abs(outward)
        )
        is_outlier &= np.abs(before) < 0.5 * np.abs(outward)
        is_outlier &= (self.start_values != 0) & ~self.statistics.is_contact
        is_impossible = is_outlier & self.is_extreme & self.statistics.is_smooth
        # A force or an acceleration also peaks for one row, but other features then respond.
        response = np.maximum(self.scores, np.abs(after - before) * ~is_last / self.scale)
        is_large = (is_outlier & (np.abs(outward) > 3 * self.statistics.span)).any(axis=1)
        prior_scale = np.maximum(others[:_RADIUS].max(axis=0), self.statistics.min_scale)
        response = np.maximum(
            response, np.abs(outward) / (2 * prior_scale) * self.is_valid[_RADIUS - 2]
        )
        max_response = (response * ~is_outlier).max(axis=1)
        limit = _JUMP_SCORE * np.select([is_impossible.any(axis=1), is_large], [4, 1], 0.5)
        is_touching = self.statistics.is_contact & (self.start_values == 0) & (self.end_values != 0)
        return is_outlier.any(axis=1) & (max_response < limit) & ~is_touching.any(axis=1)


def _select_unexplained_rows(
    trajectory: Trajectory, statistics: FeatureStatistics, rows: Array
) -> Array:
    """Return those of `rows` whose jump is not the system's usual response to its actions."""
    if not len(rows):
        return rows
    sample = np.union1d(trajectory.sample_rows(), rows)
    lagged_rows = sample[:, None] + np.arange(-_MAX_ACTION_LAG - 1, 2)
    actions = trajectory.actions.take(lagged_rows, axis=0, mode="clip").reshape(len(sample), -1)
    if len(sample) < 3 * actions.shape[1]:
        return rows
    scores = wrap_steps(trajectory.compute_steps(sample), statistics.period) / statistics.min_scale
    actions = actions.astype(np.float64)
    # A sensor may show the action of its own row. A position cannot, so that action is feedback.
    residuals = np.where(
        statistics.has_velocity,
        compute_residuals(actions[:, : -trajectory.actions.shape[1]], scores),
        compute_residuals(actions, scores),
    )
    indices = np.searchsorted(sample, rows)
    norms = [np.linalg.norm(x[indices], axis=1) for x in (residuals, scores)]
    return rows[norms[0] > 0.3 * norms[1]]
