"""The record of the transitions that a model's weights were trained on.

It follows the weights through fits, copies and checkpoints, and decides what counts as held out.
"""

import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from mbrl.episodes import Episode, Episodes
from mbrl.errors import InputError
from mbrl.spaces import Array
from mbrl.storage.run_directory import RunDirectory

_MAX_HELD_OUT_OVERLAP = 0.1
"""The fraction of an episode's distinct transitions that may occur in the training data while it
counts as held out. It is not 0, because the transitions of a system at rest can match by chance."""

_ATTRIBUTE_NAME = "_training_history"

_episode_hashes: weakref.WeakKeyDictionary[Episode, Array] = weakref.WeakKeyDictionary()
# A user's module outlives the wrapper that fitted it, and must not be given new attributes.
_module_histories: weakref.WeakKeyDictionary[nn.Module, TrainingHistory] = (
    weakref.WeakKeyDictionary()
)


class TrainingHistory:
    """A set of transitions, as 64-bit hashes that do not depend on episode boundaries.

    Args:
        hashes: the first hashes [N], distinct and sorted.
        is_complete: False if the weights were also trained on transitions that are unknown.
        run_paths: runs without a stored history, whose episodes are read when they are needed.
    """

    def __init__(
        self, hashes: Any = (), is_complete: bool = True, run_paths: Iterable[Path] = ()
    ) -> None:
        self._hashes = np.asarray(hashes, np.uint64)
        self._is_complete, self._run_paths = is_complete, set(run_paths)
        self._new_hashes: list[Array] = []
        self._added_episodes: weakref.WeakSet[Episode] = weakref.WeakSet()

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], run: RunDirectory) -> Self:
        """Restore the result of `to_tensors`, which a `run` of format version 1 lacks."""
        if not tensors:
            return cls(run_paths=[run.path.resolve()])
        return cls(tensors["hashes"].numpy().view(np.uint64), bool(tensors["is_complete"]))

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint stores."""
        is_complete = torch.tensor(self.is_complete)
        return {
            "hashes": torch.tensor(self._sort_hashes().view(np.int64)),
            "is_complete": is_complete,
        }

    @property
    def is_complete(self) -> bool:
        """Whether all training transitions are known."""
        self._read_runs()
        return self._is_complete

    def add_episodes(self, episodes: Iterable[Episode]) -> None:
        """Add the transitions of `episodes`."""
        for episode in episodes:
            if episode not in self._added_episodes:
                self._added_episodes.add(episode)
                self._new_hashes.append(_hash_transitions(episode))

    def add_history(self, other: TrainingHistory) -> None:
        """Add the transitions of `other`."""
        self._new_hashes.append(other._sort_hashes())
        self._is_complete &= other._is_complete
        self._run_paths |= other._run_paths

    def measure_overlaps(self, episodes: Sequence[Episode]) -> Array:
        """Return the fraction [K] of the distinct transitions of each episode that are recorded."""
        self._read_runs()
        if not len(known := self._sort_hashes()) or not episodes:
            return np.zeros(len(episodes))
        parts = [*map(_hash_transitions, episodes)]
        hashes, counts = np.concatenate(parts), np.array([*map(len, parts)])
        is_known = known[known.searchsorted(hashes).clip(max=len(known) - 1)] == hashes
        return np.add.reduceat(is_known, counts.cumsum() - counts) / counts

    def find_held_out(self, episodes: Sequence[Episode]) -> Array:
        """Return whether each of `episodes` [K] is known to be absent from the training data."""
        return (self.measure_overlaps(episodes) <= _MAX_HELD_OUT_OVERLAP) & self.is_complete

    def split_episodes(
        self, episodes: Episodes, hold_out: float, rng: np.random.Generator
    ) -> tuple[Episodes, Episodes]:
        """Split as `Episodes.split` does, but hold out no recorded or duplicated episode.

        Returns:
            The training episodes and the validation episodes, of which there may be none.
        """
        order = rng.permutation(len(episodes))
        if not (count := int(hold_out * len(episodes))):
            return episodes, episodes[:0]
        is_validation = np.zeros(len(episodes), bool)
        is_validation[order[self.find_held_out(episodes)[order]][:count]] = True
        history = TrainingHistory()
        history.add_history(self)
        while True:
            training = select_episodes(episodes, ~is_validation)
            validation = select_episodes(episodes, is_validation)
            history.add_episodes(training)
            if (is_held_out := history.find_held_out(validation)).all():
                return training, validation
            is_validation[is_validation.copy()] = is_held_out

    def _sort_hashes(self) -> Array:
        if self._new_hashes:
            hashes = np.sort(np.concatenate([self._hashes, *self._new_hashes]))
            self._hashes, self._new_hashes = _drop_repeats(hashes), []
        return self._hashes

    def _read_runs(self) -> None:
        while self._run_paths:
            run = RunDirectory(self._run_paths.pop())
            try:
                config, episodes = run.read_config(), Episodes(run.read_episodes())
            except InputError:  # A run remains usable after its episodes are deleted.
                self._is_complete = False
                continue
            hold_out = config.offline.hold_out if config.offline else 0
            self.add_episodes(episodes.split(hold_out, np.random.default_rng(config.seed))[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._sort_hashes(), self._is_complete, sorted(self._run_paths))


def find_training_history(model: object) -> TrainingHistory | None:
    """Return the history of `model` and its submodules, or None if no fit of them is known."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    candidates = [getattr(model, _ATTRIBUTE_NAME, None)]
    for module in modules:
        candidates += [vars(module).get(_ATTRIBUTE_NAME), _module_histories.get(module)]
    histories = [*dict.fromkeys(filter(None, candidates))]
    if len(histories) < 2:
        return next(iter(histories), None)
    merged = TrainingHistory()
    for history in histories:
        merged.add_history(history)
    return merged


def set_training_history(model: object, history: TrainingHistory) -> None:
    """Make `history` that of `model`, and of its submodules that have weights."""
    vars(model)[_ATTRIBUTE_NAME] = history
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if _ATTRIBUTE_NAME in vars(module):
            vars(module)[_ATTRIBUTE_NAME] = history
        elif [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            _module_histories[module] = history


def inherit_training_history(model: object) -> None:
    """Give `model`, if it has no history, that of the fitted modules whose weights it copied."""
    if not isinstance(model, nn.Module) or find_training_history(model):
        return
    if sources := _find_source_histories([*model.modules()]):
        history = TrainingHistory()
        for source in sources:
            history.add_history(source)
        set_training_history(model, history)


def record_training_split(
    model: object, episodes: Episodes, hold_out: float, rng: np.random.Generator
) -> tuple[Episodes, Episodes]:
    """Split `episodes` for a fit of `model`, and add the training episodes to its history.

    Returns:
        The training and the validation episodes, as from `TrainingHistory.split_episodes`.
    """
    history = find_training_history(model) or TrainingHistory()
    training, validation = history.split_episodes(episodes, hold_out, rng)
    history.add_episodes(training)
    set_training_history(model, history)
    return training, validation


def select_episodes(episodes: Episodes, mask: Array) -> Episodes:
    """Return the `episodes` for which `mask` [K] is true."""
    return Episodes((episodes[index] for index in np.flatnonzero(mask).tolist()), episodes.spec)


def _find_source_histories(modules: Sequence[nn.Module]) -> list[TrainingHistory]:
    """Return the histories of the fitted modules of which `modules` are copies.

    Most of the weights must be equal, since an unused layer also matches a new one of its seed.
    """
    sources = [
        (_get_trainable_weights(source), history)
        for source, history in [*_module_histories.items()]
    ]
    histories: list[TrainingHistory] = []
    weight_count = copied_count = 0
    for module in modules:
        weights = _get_trainable_weights(module)
        matches = [
            history
            for source_weights, history in sources
            if weights and _has_equal_weights(weights, source_weights)
        ]
        count = sum(weight.numel() for weight in weights)
        weight_count += count
        copied_count += count if matches else 0
        histories += matches
    return [*dict.fromkeys(histories)] if 2 * copied_count > weight_count else []


def _get_trainable_weights(module: nn.Module) -> list[Tensor]:
    return [
        weight
        for weight in module.parameters(recurse=False)
        if weight.requires_grad and not nn.parameter.is_lazy(weight)
    ]


def _has_equal_weights(weights: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return [weight.shape for weight in weights] == [other.shape for other in others] and all(
        torch.equal(weight.to(other), other) for weight, other in zip(weights, others, strict=True)
    )


def _hash_transitions(episode: Episode) -> Array:
    """Return the distinct hashes of the transitions. Checkpoints store them, so they are fixed."""
    if (hashes := _episode_hashes.get(episode)) is None:
        observations = sum(map(_hash_rows, episode.observation_parts.values()))
        assert isinstance(observations, np.ndarray)
        parts = np.stack([observations[:-1], _hash_rows(episode.actions), observations[1:]], 1)
        hashes = parts @ (_generate_multipliers(3) | 1)
        hashes = _episode_hashes[episode] = _drop_repeats(np.sort(hashes))
    return hashes


def _drop_repeats(hashes: Array) -> Array:
    is_first = np.ones(len(hashes), bool)
    is_first[1:] = hashes[1:] != hashes[:-1]
    return hashes[is_first]


def _hash_rows(array: Array) -> Array:
    # A log must be recognized in either precision.
    dtype = np.float32 if array.dtype == np.float64 else None
    rows = np.ascontiguousarray(array, dtype).reshape(len(array), -1)
    words: Array = rows.view(np.uint8 if rows[0].nbytes % 4 else np.uint32)
    return np.einsum("ti,i->t", words, _generate_multipliers(words.shape[1]))


@functools.cache
def _generate_multipliers(count: int) -> Array:
    return np.random.SeedSequence(count).generate_state(count, np.uint64)
