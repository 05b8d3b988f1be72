"""Estimation of an actuator's delay, and of the history that reveals hidden velocities.

Past actions lower the prediction error under a delay, but also if velocities are hidden. The two
differ in the most recent actions, which have no effect only under a delay.
"""

from typing import Any, NamedTuple

import numpy as np

from mbrl.episodes import Episode, Episodes
from mbrl.models.ensemble.model import Ensemble

MAX_DELAY = 5
_MIN_SEGMENT_COUNT = 5
_MAX_ERROR_RATIO = 0.6
"""More inputs must lower the validation error to this fraction."""
_NEGLIGIBLE_ERROR = 0.005
"""Differences below this error are due to the short fits, not to a hidden state."""
_MIN_RELATIVE_EFFECT = 0.05
_MAX_REGRESSION_ROW_COUNT = 20_000


class MemoryEstimate(NamedTuple):
    """The settings `history` and `delay` of an `Ensemble` for a log."""

    history: int
    delay: int


def estimate_memory(
    episodes: Episodes, seed: int, history: int | None = None, **settings: Any
) -> MemoryEstimate:
    """Select the history and the delay by the validation errors of small, briefly fitted ensembles.

    Args:
        episodes: the logged episodes.
        seed: the seed of the weights, the split and the batches.
        history: a fixed history, or None to estimate it.
        settings: further arguments of `Ensemble`, such as `prior`.

    Returns:
        The shortest settings that no longer ones improve on substantially. With too little data,
        they are 0.
    """
    trial_history = 1 if history is None else history
    max_length = trial_history + MAX_DELAY
    segments = _split_episodes(episodes, max_length)
    if len(segments) < _MIN_SEGMENT_COUNT:
        return MemoryEstimate(history or 0, 0)

    def measure_error(history: int, delay: int) -> float:
        model = Ensemble.for_system(
            episodes.spec,
            members=2,
            hidden=(64, 64),
            history=history,
            delay=delay,
            seed=seed,
            **settings,
        )
        # Shorter memories skip the first steps, so that all are evaluated on the same transitions.
        start = max_length - history - delay
        trimmed = (Episode(x.observations[start:], x.actions[start:]) for x in segments)
        report = model.fit(Episodes(trimmed, episodes.spec), steps=700, hold_out=0.2)
        return report.held_out_error or 0.0

    errors = [measure_error(trial_history, delay) for delay in range(MAX_DELAY + 1)]
    trial_delay = select_delay(errors)
    action_count = trial_history + trial_delay
    if history is not None:
        delay = max(trial_delay, _measure_dead_time(segments, action_count, history) or 0)
        return MemoryEstimate(history, min(delay, MAX_DELAY))

    min_history = 1
    for count in (trial_delay, action_count):
        if _MAX_ERROR_RATIO * measure_error(0, count) < errors[trial_delay] + _NEGLIGIBLE_ERROR:
            min_history, action_count = 0, count
            break
    dead_time = _measure_dead_time(segments, action_count, min_history)
    delay = action_count - min_history if dead_time is None else dead_time
    return MemoryEstimate(max(min_history, action_count - delay), delay)


def select_delay(errors: list[float]) -> int:
    """Return the shortest delay whose error in `errors` no longer delay lowers substantially."""
    best_delay = 0
    for delay, error in enumerate(errors):
        if error < _MAX_ERROR_RATIO * errors[best_delay]:
            best_delay = delay
    return best_delay


def _split_episodes(episodes: Episodes, memory_length: int) -> list[Episode]:
    """Cut `episodes` into segments, so that some can be held out even if there is only one."""
    segment_length = max(4 * memory_length, episodes.transitions // 10)
    segments = []
    for episode in episodes:
        step_count = len(episode) - (not episode.has_final_observation)
        for start in range(0, step_count - memory_length, segment_length):
            stop = min(start + segment_length, step_count)
            segments.append(Episode(episode.vectors[start : stop + 1], episode.actions[start:stop]))
    return segments


def _measure_dead_time(segments: list[Episode], max_lag: int, history: int) -> int | None:
    """Return the lag of the most recent action that affects a step, by linear regression.

    Args:
        segments: episodes of more than `max_lag` and `history` steps.
        max_lag: the lag of the oldest action that is considered.
        history: the number of past observations among the regressors.

    Returns:
        None if no action has a significant linear effect.
    """
    if not max_lag:
        return 0
    windows: list[list[np.ndarray]] = [[], []]
    for segment in segments:
        rows = np.arange(max_lag, len(segment))[:_MAX_REGRESSION_ROW_COUNT, None]
        windows[0].append(segment.vectors[rows + np.arange(-history, 2)].astype(np.float64))
        windows[1].append(segment.actions[rows - np.arange(max_lag + 1)])
        if sum(map(len, windows[0])) >= _MAX_REGRESSION_ROW_COUNT:
            break
    states, actions = (np.concatenate(parts) for parts in windows)
    steps = np.diff(states, axis=1)
    # The rare large steps of impacts and wrapping angles would dominate the squared errors.
    is_usual = np.abs(steps) <= 5 * np.quantile(np.abs(steps), 0.9, axis=0) + 1e-300
    is_used = is_usual[:, :, is_usual.mean(axis=(0, 1)) > 0.98].all(axis=(1, 2))
    states, steps, actions = states[is_used], steps[is_used], actions[is_used]
    targets = steps[:, -1, steps[:, -1].any(axis=0)]
    if not targets.size:
        return None

    def measure_log_error(first_lag: int) -> float:
        parts = (states[:, -2], steps[:, :-1], actions[:, first_lag:])
        inputs = np.hstack([part.reshape(len(targets), -1) for part in parts])
        inputs, outputs = (x - x.mean(axis=0) for x in (inputs, targets))
        inputs /= np.maximum(inputs.std(axis=0), 1e-300)
        errors = (outputs - inputs @ np.linalg.lstsq(inputs, outputs)[0]).var(axis=0)
        return float(np.log(errors / np.square(targets).mean(axis=0) + _NEGLIGIBLE_ERROR).mean())

    effects = np.diff([measure_log_error(lag) for lag in range(max_lag + 2)])
    # Each irrelevant regressor lowers the log error by about 1 / rows.
    chance_effect = (2 * actions.shape[2] + 10) / len(targets)
    is_effective = effects > max(chance_effect, _MIN_RELATIVE_EFFECT * effects.max())
    return int(is_effective.argmax()) if is_effective.any() else None
