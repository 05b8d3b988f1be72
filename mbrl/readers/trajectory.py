"""All episodes of a log as flat arrays, which the checks of `validation` read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mbrl.episodes import Episode
from mbrl.spaces import Array

_CHUNK_ELEMENT_COUNT = 2**17
_SAMPLE_ELEMENT_COUNT = 2**18
_MIN_SAMPLE_COUNT = 2000


@dataclass(frozen=True)
class Trajectory:
    """Concatenated episodes, with one row for each observation.

    Args:
        observations: [R, S].
        actions: [R, A], with zeros in each episode's last row.
        is_transition: [R], whether the next row is the recorded result of this row's action.
        starts: [E + 1], the first row of each episode, and then R.
    """

    observations: Array
    actions: Array
    is_transition: Array
    starts: Array

    @classmethod
    def from_episodes(cls, episodes: Sequence[Episode]) -> Self:
        """Concatenate the observation vectors and the actions of `episodes`."""
        starts = np.cumsum([0, *(len(episode.actions) + 1 for episode in episodes)])
        is_transition = np.ones(starts[-1], bool)
        is_transition[starts[1:] - 1] = False
        actions = np.zeros((starts[-1], episodes[0].actions.shape[1]), np.float32)
        actions[is_transition] = np.concatenate([episode.actions for episode in episodes])
        is_transition[starts[1:] - 2] = [episode.has_final_observation for episode in episodes]
        vectors = [episode.vectors for episode in episodes]
        observations = np.concatenate(vectors) if vectors[1:] else vectors[0]
        return cls(observations, actions, is_transition, starts)

    def locate_rows(self, rows: Array) -> list[tuple[int, int]]:
        """Return the episode index and the step of each of `rows`."""
        indices = np.searchsorted(self.starts, rows, side="right") - 1
        return list(zip(indices.tolist(), (rows - self.starts[indices]).tolist(), strict=True))

    def has_transition(self, rows: Array) -> Array:
        """Return `is_transition[rows]`, which is False for rows out of range."""
        return self.is_transition.take(rows, mode="clip") & (rows >= 0)

    def sample_rows(self, before: int = 0, after: int = 0) -> Array:
        """Return a bounded, reproducible sample of the rows that start a transition.

        Args:
            before, after: the number of adjacent transitions that each one must have.
        """
        rows = np.flatnonzero(self.is_transition)
        count = max(_MIN_SAMPLE_COUNT, _SAMPLE_ELEMENT_COUNT // (self.observations.shape[1] + 8))
        if len(rows) > count:
            rows = np.sort(np.random.default_rng(0).choice(rows, count, replace=False))
        return rows[self.has_transition(rows[:, None] + np.arange(-before, after + 1)).all(axis=1)]

    def compute_steps(self, rows: Array) -> Array:
        """Return the changes [*rows.shape, S] from `rows` to the next rows, in float64."""
        following = self.observations.take(rows + 1, axis=0, mode="clip")
        return following - self.observations.take(rows, axis=0, mode="clip").astype(np.float64)

    def split_rows(self, rows: Array, window_length: int = 1) -> Iterator[Array]:
        """Yield `rows` in chunks whose windows of `window_length` rows fit in the CPU cache."""
        size = max(1, _CHUNK_ELEMENT_COUNT // (window_length * self.observations.shape[1]))
        for start in range(0, len(rows), size):
            yield rows[start : start + size]


def compute_residuals(inputs: Array, targets: Array) -> Array:
    """Return the leave-one-out residuals [N, K] of an affine fit of `targets` to `inputs`."""
    inputs = inputs - inputs.mean(axis=0)
    inputs = inputs / np.maximum(np.linalg.norm(inputs, axis=0), np.finfo(float).tiny)
    targets = targets - targets.mean(axis=0)
    projection = inputs @ np.linalg.inv(inputs.T @ inputs + 1e-9 * np.eye(inputs.shape[1]))
    leverages = np.einsum("nm,nm->n", projection, inputs) + 1 / len(inputs)
    residuals = targets - inputs @ (projection.T @ targets)
    # A row that determines its own fit has no prediction.
    is_predicted = (leverages < 0.999)[:, None]
    return np.where(is_predicted, residuals / np.maximum(1 - leverages, 1e-3)[:, None], targets)
