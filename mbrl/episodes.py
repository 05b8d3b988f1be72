"""Recorded episodes."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, overload

import numpy as np

from mbrl.errors import InputError
from mbrl.resolution import needs_float64
from mbrl.spaces import (
    PIXELS_KEY,
    VECTOR_KEY,
    Array,
    Observation,
    Shape,
    assemble_observation,
    require_images,
)
from mbrl.spec import Spec, make_feature_names


@dataclass(frozen=True, eq=False)
class Episode:
    """T consecutive decisions: `actions[t]` led from `observations[t]` to `observations[t + 1]`.

    Args:
        observations: vectors [T + 1, S], uint8 images [T + 1, height, width, channels], or a dict
            with such images by name and the vectors under `"vector"`. Vectors are stored as
            float32 if that holds every value of their type, and otherwise as float64.
        actions: [T, A], stored as float32. Discrete actions may be integers [T] or [T, choices],
            which `Episodes` converts to one-hot vectors.
        rewards: [T], stored as float32, if they were recorded.
        terminated: whether the task itself ended. A time limit is not a termination.
        has_final_observation: False if the observation after the last action was not recorded.
            `observations[T]` is then a copy of `observations[T - 1]`. The last reward and the
            termination count, but no model learns or is scored on that transition's dynamics.
    """

    observations: Observation
    actions: Array
    rewards: Array | None = None
    terminated: bool = False
    has_final_observation: bool = True

    def __post_init__(self) -> None:
        parts = {
            name: _read_vectors(part) if name == VECTOR_KEY else require_images(part)
            for name, part in self.observation_parts.items()
        }
        actions = np.asarray(self.actions)
        if actions.ndim == 1 and actions.dtype.kind in "biu":
            actions = actions[:, None]
        vars(self).update(
            observations=assemble_observation(parts, None),
            actions=_read_array("actions", actions, 2),
            rewards=None if self.rewards is None else _read_array("rewards", self.rewards, 1),
        )
        for part in parts.values():
            if not len(self) or len(part) != len(self) + 1:
                raise InputError(
                    "An episode needs at least one action and one more observation than actions, "
                    f"not {len(part)} observations and {len(self)} actions."
                )
        if self.rewards is not None and len(self.rewards) != len(self):
            raise InputError(f"An episode has {len(self.rewards)} rewards for {len(self)} actions.")

    @classmethod
    def from_checked(
        cls,
        observations: Observation,
        actions: Array,
        rewards: Array | None,
        terminated: bool,
        has_final_observation: bool,
    ) -> Self:
        """Wrap arrays that are known to be finite and of the stored shapes and dtypes."""
        episode = object.__new__(cls)
        vars(episode).update(
            observations=observations,
            actions=actions,
            rewards=rewards,
            terminated=terminated,
            has_final_observation=has_final_observation,
        )
        return episode

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def observation_parts(self) -> dict[str, Array]:
        """The arrays [T + 1, ...] of the observations, under the keys of a dict observation."""
        if isinstance(self.observations, Mapping):
            return dict(self.observations)
        return {PIXELS_KEY if np.ndim(self.observations) == 4 else VECTOR_KEY: self.observations}

    @property
    def vectors(self) -> Array:
        """The observation vectors [T + 1, S]. An episode that has only images gives zeros."""
        if isinstance(self.observations, np.ndarray) and self.observations.ndim == 2:
            return self.observations
        vectors = self.observation_parts.get(VECTOR_KEY)
        return np.zeros((len(self) + 1, 1), np.float32) if vectors is None else vectors

    @property
    def observation_shapes(self) -> dict[str, Shape]:
        return {name: part.shape[1:] for name, part in self.observation_parts.items()}

    @property
    def observed_length(self) -> int:
        """The number of transitions whose next observation was recorded."""
        return len(self) - (not self.has_final_observation)

    def cast_vectors(self, dtype: Any) -> Episode:
        """Return this episode with its observation vectors in `dtype`, float32 or float64."""
        parts = self.observation_parts
        if VECTOR_KEY not in parts or parts[VECTOR_KEY].dtype == dtype:
            return self
        vectors = parts.pop(VECTOR_KEY).astype(dtype)
        return replace(self, observations=assemble_observation(parts, vectors))

    @cached_property
    def _feature_statistics(self) -> Array:
        """The largest absolute value and the sum of the absolute changes [2, S] of each feature."""
        vectors = self.vectors
        return np.stack([np.abs(vectors).max(0), np.abs(np.diff(vectors, axis=0)).sum(0)])


def select_vector_dtype(episodes: Sequence[Episode]) -> type[np.floating[Any]]:
    """Return float64 if a feature's offset dwarfs its steps in `episodes`, and else float32."""
    if not episodes:
        return np.float32
    magnitudes, distances = np.stack([episode._feature_statistics for episode in episodes], axis=1)
    step_sizes = distances.sum(0) / sum(map(len, episodes))
    return np.float64 if needs_float64(magnitudes.max(0), step_sizes) else np.float32


def _read_vectors(values: Any) -> Array:
    array = np.asarray(values)
    dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
    return _read_array("observations", array, 2, dtype)


def _read_array(name: str, values: Any, axis_count: int, dtype: Any = np.float32) -> Array:
    array = np.asarray(values, dtype)
    if array.ndim != axis_count:
        raise InputError(f"An episode's {name} need {axis_count} axes, not shape {array.shape}.")
    if not np.isfinite(array).all():
        step = np.argwhere(~np.isfinite(array))[0, 0]
        raise InputError(f"An episode's {name} are NaN or infinite at step {step}.")
    return array


def _infer_spec(episode: Episode) -> Spec:
    image_shapes = episode.observation_shapes
    (size,) = image_shapes.pop(VECTOR_KEY, (0,))
    action_names = make_feature_names("action", episode.actions.shape[1])
    return Spec(make_feature_names("observation", size), action_names).with_images(image_shapes)


class Episodes(Sequence[Episode]):
    """A sequence of episodes of one system.

    Args:
        episodes: the first episodes.
        spec: the system. By default it has the first episode's shapes and default names.
    """

    def __init__(self, episodes: Iterable[Episode] = (), spec: Spec | None = None) -> None:
        episodes = list(episodes)
        if spec is None and not episodes:
            raise InputError("There are no episodes. An empty Episodes needs spec=.")
        self.spec = spec or _infer_spec(episodes[0])
        self._episodes: list[Episode] = []
        for episode in episodes:
            self.append(episode)

    @classmethod
    def from_checked(cls, episodes: list[Episode], spec: Spec) -> Self:
        """Wrap `episodes` that are known to have the shapes of `spec`."""
        result = cls(spec=spec)
        result._episodes = episodes
        return result

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        observations: Sequence[str | int] | None = None,
        actions: Sequence[str | int] | None = None,
        episode: str | int | None = None,
        time: str | int | None = None,
        reward: str | int | None = None,
        terminated: str | int | None = None,
        angles: Sequence[str | int] = (),
        action_bounds: Any = None,
        action_repeat: int = 1,
        action_categories: int | Sequence[int] | None = None,
        validate: bool = True,
    ) -> Episodes:
        """Read episodes from tables, array files, data sets or run directories.

        Row t holds observation t, the action applied then, and that action's reward, unless the
        log has a known layout. Episodes are split at gaps, missing values and resets. One warning
        lists what was skipped, dropped or repaired.

        Args:
            path: a file, a directory or a local Minari id, or several. Files that each hold only
                some of the columns are joined by time.
            observations, actions: the names of their columns or arrays, which the spec keeps, or
                their indices. Arrays of uint8 [rows, height, width, channels] are images.
            episode, time, reward, terminated: the name or index of one column each. By default a
                column with such a name is used; `""` uses none.
            angles: the observation features that are angles. They are in radians, and a column
                whose name or unit declares degrees is converted.
            action_bounds: `(low, high)`, numbers or vectors [A]. By default they are the bounds
                that a run or Minari declares, or else the range of the logged actions.
            action_repeat: the number of environment steps that one row spans.
            action_categories: declares the action columns as discrete, with integers from 0: their
                number of values, or one number for each column. Runs and Minari declare their own.
            validate: whether to check the transitions against the data, for example for resets
                that no column marks.
        """
        from mbrl.readers.load import read_logs

        episodes, summary = read_logs(
            path,
            observations=observations,
            actions=actions,
            episode=episode,
            time=time,
            reward=reward,
            terminated=terminated,
            angles=angles,
            action_bounds=action_bounds,
            action_repeat=action_repeat,
            action_categories=action_categories,
            validate=validate,
        )
        if summary.findings:
            warnings.warn(summary.format_warning(), stacklevel=2)
        return episodes

    def append(self, episode: Episode) -> None:
        """Add `episode`, which must have the shapes of `spec`."""
        spec, categories = self.spec, self.spec.action_categories
        if categories and episode.actions.shape[1] == len(categories.counts) != categories.size:
            actions = categories.encode(episode.actions.reshape(-1, *categories.shape))
            episode = replace(episode, actions=actions)
        actual = episode.observation_shapes | {"actions": episode.actions.shape[1:]}
        expected = spec.observation_shapes | {"actions": (spec.action_dim,)}
        if actual != expected:
            raise InputError(f"Episode {len(self)} has the shapes {actual}, not {expected}.")
        self._episodes.append(episode)

    @property
    def transitions(self) -> int:
        """The number of transitions in all episodes."""
        return sum(map(len, self))

    @property
    def has_rewards(self) -> bool:
        """Whether every episode has rewards."""
        return all(episode.rewards is not None for episode in self)

    def split(self, share: float, rng: np.random.Generator) -> tuple[Episodes, Episodes]:
        """Split into training and validation episodes.

        Whole episodes are held out, because neighbouring transitions are strongly correlated.

        Args:
            share: the fraction of the episodes to hold out, rounded down.
            rng: the generator that selects them.
        """
        held_out = set(rng.permutation(len(self))[: int(share * len(self))].tolist())
        return (
            Episodes((episode for i, episode in enumerate(self) if i not in held_out), self.spec),
            Episodes((episode for i, episode in enumerate(self) if i in held_out), self.spec),
        )

    def __len__(self) -> int:
        return len(self._episodes)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> Episodes: ...
    def __getitem__(self, index: Any) -> Any:
        selected = self._episodes[index]
        return Episodes(selected, self.spec) if isinstance(index, slice) else selected

    def __repr__(self) -> str:
        return f"Episodes({len(self)} episodes, {self.transitions} transitions)"
