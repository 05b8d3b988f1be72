"""Episodes as tensors on a device, with transition and sequence sampling."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mbrl.episodes import Episode, Episodes, select_vector_dtype
from mbrl.inputs import read_device
from mbrl.runtime.pytree import map_tensors
from mbrl.spaces import VECTOR_KEY, Array, Observation, assemble_observation
from mbrl.spec import Spec


class Transitions(NamedTuple):
    """All N transitions of a buffer, in order. See also `ReplayBuffer.has_next_observation`."""

    vectors: Tensor  # [N, S]
    actions: Tensor  # [N, A]
    next_vectors: Tensor  # [N, S]
    rewards: Tensor  # [N], 0 where none were recorded
    terminations: Tensor  # [N], bool


class SequenceBatch(NamedTuple):
    """B sequences of T transitions. One that reaches the end of its episode repeats the last."""

    observations: Observation  # [history_length + T + 1, B, ...]
    actions: Tensor  # [T, B, A]
    rewards: Tensor  # [T, B]
    terminations: Tensor  # [T, B], bool
    is_valid: Tensor  # [T, B], bool: False if it is repeated or lacks its next observation
    indices: Tensor  # [T, B], the index of each transition in the buffer
    is_recorded: Tensor  # [T, B], bool: False only for a repeated transition

    def average_valid(self, values: Tensor) -> Tensor:
        """Average `values` [T, B] over the valid transitions, as for errors of the dynamics."""
        return (values * self.is_valid).sum() / self.is_valid.sum().clamp(min=1)

    def average_recorded(self, values: Tensor) -> Tensor:
        """Average `values` [T, B] over the recorded transitions, as for errors of the rewards."""
        return (values * self.is_recorded).sum() / self.is_recorded.sum()


class _Column:
    """The rows of one field of all episodes, in a tensor whose capacity doubles."""

    def __init__(self) -> None:
        self.storage = torch.empty(0)
        self.ends = [0]  # The row count after each stored episode.

    def append(self, parts: list[Any], device: torch.device) -> None:
        start = self.ends[-1]
        self.ends += (start + np.cumsum([len(part) for part in parts])).tolist()
        if isinstance(parts[0], Tensor):
            rows = torch.cat(parts).to(device)
        else:
            rows = torch.from_numpy(np.concatenate(parts)).to(device)
        if not start:
            self.storage = rows
            return
        if self.ends[-1] > len(self.storage):
            previous, self.storage = (
                self.storage,
                rows.new_empty(2 * self.ends[-1], *rows.shape[1:]),
            )
            self.storage[:start] = previous[:start]
        self.storage[start : self.ends[-1]] = rows


class ReplayBuffer(Episodes):
    """Append-only episodes that are copied to `device` once, and sampled in constant time.

    It is an `Episodes`, so it can be passed to any `fit`. The tensors that it returns are views,
    which must not be changed.

    Args:
        episodes, spec: as for `Episodes`.
        device: the device of the tensors.
        vector_dtype: the dtype of the observation vectors. By default it is float32, unless the
            offset of a feature dwarfs its steps.
    """

    def __init__(
        self,
        episodes: Iterable[Episode] = (),
        spec: Spec | None = None,
        device: torch.device | str = "cpu",
        vector_dtype: torch.dtype | None = None,
    ) -> None:
        self.device = read_device(device)
        self._requested_dtype = self._vector_dtype = vector_dtype
        self._has_missing_observations = False
        self._columns: dict[Hashable, _Column] = {}
        self._boundaries: Array | None = None
        super().__init__(episodes, spec)

    @classmethod
    def from_episodes(
        cls, episodes: Episodes, device: torch.device, vector_dtype: torch.dtype | None = None
    ) -> ReplayBuffer:
        """Return `episodes` if it is already such a buffer, and otherwise a new buffer."""
        if (
            isinstance(episodes, ReplayBuffer)
            and episodes.device == read_device(device)
            and (vector_dtype is None or vector_dtype == episodes.vector_dtype)
        ):
            return episodes
        return cls(episodes, episodes.spec, device, vector_dtype)

    def append(self, episode: Episode) -> None:
        super().append(episode)
        self._boundaries, self._vector_dtype = None, self._requested_dtype
        self._has_missing_observations |= not episode.has_final_observation

    def extend_last(self, episode: Episode) -> None:
        """Replace the last episode, which is still running, with its continuation `episode`."""
        self.append(episode)
        del self._episodes[-2]
        for column in self._columns.values():
            del column.ends[len(self) :]

    @property
    def vector_dtype(self) -> torch.dtype:
        """The dtype of the observation vectors. Actions and rewards are always float32."""
        if self._vector_dtype is None:
            is_float64 = select_vector_dtype(self._episodes) is np.float64
            self._vector_dtype = torch.float64 if is_float64 else torch.float32
        return self._vector_dtype

    @property
    def has_missing_observations(self) -> bool:
        """Whether an episode lacks its final observation."""
        return self._has_missing_observations

    @property
    def boundaries(self) -> Array:
        """The index [K + 1] of the first transition of each of the K episodes, and then N."""
        if self._boundaries is None:
            self._boundaries = np.cumsum([0, *map(len, self)])
        return self._boundaries

    @property
    def lengths(self) -> Array:
        """The number of transitions [K] in each episode."""
        return np.diff(self.boundaries)

    @property
    def observed_lengths(self) -> Array:
        """The number of transitions [K] in each episode whose next observation was recorded."""
        return np.array([episode.observed_length for episode in self], int)

    @property
    def vectors(self) -> Tensor:
        """The vector part [N + K, S] of `observations`."""
        return self._get_vector_column("all", slice(None))

    @property
    def observations(self) -> Observation:
        """All observations [N + K, ...]. Transition i of episode k starts from row i + k."""
        parts = {
            name: self.vectors
            if name == VECTOR_KEY
            else self.get_column(("observations", name), lambda x: x.observation_parts[name])  # noqa: B023
            for name in self.spec.observation_shapes
        }
        return assemble_observation(parts, None)

    @property
    def actions(self) -> Tensor:
        """All actions [N, A]."""
        return self.get_column("actions", lambda episode: episode.actions)

    @property
    def rewards(self) -> Tensor:
        """All rewards [N], with 0 where none were recorded."""
        return self.get_column(
            "rewards", lambda x: np.zeros(len(x), np.float32) if x.rewards is None else x.rewards
        )

    @property
    def terminations(self) -> Tensor:
        """Whether each transition [N] terminates its episode."""
        return self.get_column(
            "terminations", lambda x: np.arange(1, len(x) + 1) == len(x) * x.terminated
        )

    @property
    def has_next_observation(self) -> Tensor:
        """Whether the observation after each transition [N] was recorded, and is not a copy."""
        return self.get_column("is_observed", lambda x: np.arange(len(x)) < x.observed_length)

    def get_column(self, key: Hashable, extract_rows: Callable[[Episode], Any]) -> Tensor:
        """Return the concatenated `extract_rows(episode)`, which is cached under `key`."""
        column = self._columns.setdefault(key, _Column())
        if new_episodes := self._episodes[len(column.ends) - 1 :]:
            with torch.inference_mode(False), torch.no_grad():
                column.append([extract_rows(episode) for episode in new_episodes], self.device)
        return column.storage[: column.ends[-1]]

    def get_transitions(self) -> Transitions:
        """Return all transitions, with the vector part of their observations."""
        return Transitions(
            self._get_vector_column("current", slice(-1)),
            self.actions,
            self._get_vector_column("next", slice(1, None)),
            self.rewards,
            self.terminations,
        )

    def sample_sequence_indices(
        self, count: int, length: int, rng: np.random.Generator, history_length: int = 0
    ) -> tuple[Array, Array, Array]:
        """Sample `count` sequences, as the arguments of `gather_sequences`.

        Each contains a uniformly sampled transition, so that the first and last transitions of an
        episode are not underrepresented.
        """
        transition_indices = rng.integers(self.boundaries[-1], size=count)
        episode_indices = self.boundaries.searchsorted(transition_indices, side="right") - 1
        first_indices = self.boundaries[episode_indices]
        lengths = self.boundaries[episode_indices + 1] - first_indices
        start_times = transition_indices - first_indices - rng.integers(length, size=count)
        start_times = start_times.clip(max=lengths - length).clip(min=0)
        return self.get_sequence_indices(episode_indices, start_times, length, history_length)

    def get_sequence_indices(
        self, episode_indices: Array, start_times: Array, length: int, history_length: int = 0
    ) -> tuple[Array, Array, Array]:
        """Return the arguments of `gather_sequences` for sequences [B] that begin at given times.

        Each is preceded by `history_length` observations. Those before the start of an episode
        repeat its first observation.
        """
        first_indices = self.boundaries[episode_indices]
        lengths = self.boundaries[episode_indices + 1] - first_indices
        times = start_times + np.arange(length)[:, None]
        observation_times = start_times + np.arange(-history_length, length + 1)[:, None]
        return (
            first_indices + episode_indices + observation_times.clip(0, lengths),
            first_indices + np.minimum(times, lengths - 1),
            times < lengths,
        )

    def gather_sequences(
        self,
        observation_indices: Tensor | Array,
        transition_indices: Tensor | Array,
        is_recorded: Tensor | Array,
        observations: Observation | None = None,
    ) -> SequenceBatch:
        """Gather a batch. `observations` [N + K, ...] may replace the buffer's own."""
        rows, indices, mask = (
            torch.as_tensor(part, device=self.device)
            for part in (observation_indices, transition_indices, is_recorded)
        )
        gathered = map_tensors(
            lambda part: part.index_select(0, rows.flatten()).unflatten(0, rows.shape),
            self.observations if observations is None else observations,
        )
        fields = (self.actions, self.rewards, self.terminations)
        actions, rewards, terminations = (field[indices] for field in fields)
        is_valid = mask
        if self._has_missing_observations:
            is_valid = mask & self.has_next_observation[indices]
        return SequenceBatch(gathered, actions, rewards, terminations, is_valid, indices, mask)

    def _get_vector_column(self, name: str, rows: slice) -> Tensor:
        dtype = self.vector_dtype
        numpy_dtype = np.float64 if dtype == torch.float64 else np.float32
        return self.get_column(
            (VECTOR_KEY, name, dtype), lambda x: x.vectors[rows].astype(numpy_dtype, copy=False)
        )
