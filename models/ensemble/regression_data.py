"""An ensemble's inputs and targets, gathered from a replay buffer."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.models.common.normalizer import compute_moments, round_moments
from mbrl.models.common.replay_buffer import ReplayBuffer, Transitions
from mbrl.models.ensemble.features import FeatureTransform, TransitionStatistics, apply_prior
from mbrl.runtime.user_function import UserFunction

_MAX_STORED_ELEMENT_COUNT = 2**25
"""Beyond this number of values, inputs with a history are built for each batch, and not stored."""
_CHUNKS_PER_STORED_SIZE = 4


@dataclass(frozen=True)
class InputWindows:
    """The inputs [N, I] of N transitions, which are built when they are indexed.

    Consecutive inputs overlap, so storing them would take `history + 1` times the data's memory.

    Attributes:
        transitions: all transitions of the buffer.
        indices: [N], the selected ones.
    """

    transform: FeatureTransform
    transitions: Transitions
    indices: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        """Return the normalized inputs [B, I] of `rows`."""
        return self.transform.normalize_features(self.build_features(rows))[0, :, 0].T

    @property
    def shape(self) -> tuple[int, int]:
        """(N, I)."""
        return len(self), self.transform.input_dim

    def gather_columns(
        self, field: Tensor, lag: int = 0, rows: slice | Tensor = slice(None)
    ) -> Tensor:
        """Return the values [1, X, 1, B] of `field`, `lag` steps before each of `rows`."""
        indices = self.indices[rows]
        return field.index_select(0, indices - lag).view(len(indices), -1).T[None, :, None]

    def build_features(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Return the inputs [1, I, 1, B] of `rows`, before normalization."""
        transform, (vectors, actions, *_) = self.transform, self.transitions
        states = [self.gather_columns(vectors, x, rows) for x in range(transform.history, -1, -1)]
        lags = range(transform.memory_length, -1, -1)
        recent_actions = torch.cat([self.gather_columns(actions, x, rows) for x in lags], dim=1)
        return transform.build_features(states, recent_actions)

    def compute_moments(self) -> tuple[Tensor, Tensor]:
        """Return the result of `compute_moments` for all features, from chunks of rows."""
        size = max(1, _MAX_STORED_ELEMENT_COUNT // _CHUNKS_PER_STORED_SIZE // self.shape[1])
        origin = self.build_features(slice(1)).double()
        sums, squared_sums = torch.zeros_like(origin), torch.zeros_like(origin)
        for first in range(0, len(self), size):
            offsets = self.build_features(slice(first, first + size)) - origin
            sums += offsets.sum(3, keepdim=True)
            squared_sums += offsets.square_().sum(3, keepdim=True)
        mean = sums / len(self)
        std = (squared_sums / len(self) - mean.square()).clamp(min=0).sqrt()
        return round_moments((origin + mean)[0], std[0], self.transitions.vectors.dtype)


@dataclass(frozen=True)
class RegressionData:
    """The inputs and targets of N transitions, before normalization.

    Attributes:
        targets: [1, S + 1, 1, N], the state changes and the reward. The changes are NaN where the
            next observation was not recorded.
        states, next_states: [1, S, 1, N].
    """

    windows: InputWindows
    targets: Tensor
    states: Tensor
    next_states: Tensor

    @cached_property
    def features(self) -> Tensor:
        """All inputs [1, I, 1, N]."""
        return self.windows.build_features()

    @property
    def terminations(self) -> Tensor:
        """[1, 1, 1, N], 0 or 1."""
        return self.windows.gather_columns(self.windows.transitions.terminations).float()

    @property
    def _stores_features(self) -> bool:
        is_small = math.prod(self.windows.shape) <= _MAX_STORED_ELEMENT_COUNT
        return is_small or not self.windows.transform.memory_length

    def compute_statistics(self) -> TransitionStatistics:
        """Compute the argument of `FeatureTransform.fit_statistics`."""
        windows = self.windows
        mean, std = compute_moments(self.targets)
        if (is_missing := self.targets[0, 0, 0].isnan()).any():
            mean[:-1], std[:-1] = compute_moments(self.targets[:, :-1, :, ~is_missing])
        if self.states.dtype == torch.float64:
            # The constant step of a clock varies by the rounding error of its offset.
            rounding_errors = torch.finfo(torch.float64).eps * self.states[0].abs().amax(2, True)
            std[:-1].masked_fill_(std[:-1] <= rounding_errors, 0.0)
        return TransitionStatistics(
            compute_moments(self.features) if self._stores_features else windows.compute_moments(),
            (mean, std),
            self.states,
            windows.gather_columns(windows.transitions.actions, windows.transform.memory_length),
            self.next_states,
        )

    def normalize_rows(self) -> tuple[Tensor | InputWindows, Tensor]:
        """Return the network's inputs [N, I] and targets [N, S + 2], with the termination last."""
        transform = self.windows.transform
        scale = transform.target_scale
        targets = ((self.targets - transform.target_mean) / scale).where(scale > 0, 0.0)
        targets = torch.cat([targets, self.terminations], dim=1)[0, :, 0].T.contiguous()
        if not self._stores_features:
            return self.windows, targets
        return transform.normalize_features(self.features)[0, :, 0].T.contiguous(), targets


def find_transition_indices(buffer: ReplayBuffer, subset: Episodes, min_time: int = 0) -> Tensor:
    """Return the indices [N] in `buffer` of the transitions of `subset`, from `min_time` on."""
    first_indices = dict(zip(buffer, buffer.boundaries.tolist(), strict=False))
    ranges = [first_indices[episode] + np.arange(min_time, len(episode)) for episode in subset]
    return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *ranges])).to(buffer.device)


@torch.no_grad()
def build_regression_data(
    buffer: ReplayBuffer, subset: Episodes, transform: FeatureTransform, prior: UserFunction | None
) -> RegressionData:
    """Gather the transitions of `subset` whose entire history lies inside their episode.

    Args:
        buffer: all episodes, on the device of `transform`.
        subset: some or all episodes of `buffer`.
        transform: defines the features and the length of the history.
        prior: the function whose residual is the target, if there is one.
    """
    memory_length, transitions = transform.memory_length, buffer.get_transitions()
    if (max_length := max((x.observed_length for x in subset), default=0)) <= memory_length:
        raise InputError(
            f"With history + delay = {memory_length}, fit needs an episode of at least "
            f"{memory_length + 1} steps, but the longest has {max_length}."
        )
    indices = find_transition_indices(buffer, subset, memory_length)
    windows = InputWindows(transform, transitions, indices)
    states = windows.gather_columns(transitions.vectors)
    next_states = windows.gather_columns(transitions.next_vectors)
    baseline = states
    if prior is not None:
        actions = windows.gather_columns(transitions.actions, memory_length - transform.history)
        baseline = apply_prior(prior, states, actions)
    changes = transform.subtract_states(next_states, baseline).float()
    if prior is not None and not changes.isfinite().all():
        raise InputError(f"NaN or infinity came from {prior.name}, on the episodes passed to fit.")
    if buffer.has_missing_observations:
        changes = changes.where(windows.gather_columns(buffer.has_next_observation), math.nan)
    rewards = windows.gather_columns(transitions.rewards)
    if not subset.has_rewards:
        rewards = torch.zeros_like(rewards)
    return RegressionData(windows, torch.cat([changes, rewards], dim=1), states, next_states)
