"""An ensemble's input features and targets: normalization, angles, history and the prior.

Unless stated otherwise, tensors are [members, features, particles, rows], and axes of length 1
broadcast.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mbrl.angles import compute_feature_scales, wrap_angles
from mbrl.runtime.user_function import UserFunction
from mbrl.spaces import Categories
from mbrl.spec import Spec
from mbrl.state_dtype import AdaptiveDtypeModule


class TransitionStatistics(NamedTuple):
    """What `FeatureTransform.fit_statistics` reads of N transitions."""

    feature_moments: tuple[Tensor, Tensor]  # The mean and the standard deviation [I, 1, 1]
    target_moments: tuple[Tensor, Tensor]  # The same [S + 1, 1, 1]
    states: Tensor  # [1, S, 1, N]
    actions: Tensor  # [1, A, 1, N], the oldest among the inputs
    next_states: Tensor  # [1, S, 1, N]


def apply_prior(prior: UserFunction, state: Tensor, action: Tensor) -> Tensor:
    """Return the next state that `prior` predicts from `state` and `action`."""
    state = state.movedim(1, -1)
    batch_shape, state_rows = state.shape[:3], state.flatten(0, 2)
    action_rows = action.movedim(1, -1).expand(*batch_shape, -1).flatten(0, 2)
    next_rows = prior(state_rows.shape, state_rows, action_rows)
    return next_rows.unflatten(0, batch_shape).movedim(-1, 1)


class FeatureTransform(AdaptiveDtypeModule):
    """Converts recent states and actions to network inputs, and holds the targets' statistics.

    The targets are the S changes of the state, relative to the prior if there is one, and the
    reward.

    Args:
        spec: the system.
        history: the number of past observations among the inputs.
        delay: the number of decisions before an action takes effect.

    Attributes:
        memory_length: the number of past actions among the inputs.
        input_dim: the number of inputs I.
        angles: the indices of the features that are angles.
        is_angle: the same as a mask [S, 1, 1].
        input_scale, input_offset: the affine map [I, 1, 1] that standardizes the inputs. The
            offset has the dtype of the states, so float64 states are centred before rounding.
        target_mean, target_scale: the mean and standard deviation [S + 1, 1, 1] of the targets.
        wraps: a mask [S, 1, 1] of the angles that wrap around in the data.
        wrap_centre: the centre [S, 1, 1] of the interval that each of them wraps into.
        idle_action: the action [A] that is assumed for the steps before an episode.
    """

    adaptive_buffers = ("input_offset",)
    angles: Tensor
    is_angle: Tensor
    input_scale: Tensor
    input_offset: Tensor
    target_mean: Tensor
    target_scale: Tensor
    wraps: Tensor
    wrap_centre: Tensor
    idle_action: Tensor

    def __init__(self, spec: Spec, history: int, delay: int) -> None:
        super().__init__()
        observation_dim, action_dim = spec.observation_dim, spec.action_dim
        self.observation_dim, self.action_dim = observation_dim, action_dim
        self.history, self.memory_length = history, history + delay
        self.has_angles = bool(spec.angles)
        self.input_dim = (
            observation_dim * (history + 1)
            + action_dim * (self.memory_length + 1)
            + 2 * len(spec.angles)
        )
        angles = torch.tensor(spec.angles, dtype=torch.long)
        is_angle = torch.zeros(observation_dim, 1, 1, dtype=torch.bool).index_fill(0, angles, True)
        self.register_buffer("angles", angles, persistent=False)
        self.register_buffer("is_angle", is_angle, persistent=False)
        self.register_buffer("input_scale", torch.ones(self.input_dim, 1, 1))
        self.register_buffer("input_offset", torch.zeros(self.input_dim, 1, 1))
        self.register_buffer("target_mean", torch.zeros(observation_dim + 1, 1, 1))
        # An unfitted network must predict small changes, or long rollouts would overflow.
        self.register_buffer("target_scale", torch.full((observation_dim + 1, 1, 1), 0.05))
        self.register_buffer("wraps", torch.zeros_like(is_angle))
        self.register_buffer("wrap_centre", torch.zeros(observation_dim, 1, 1))
        self.register_buffer("idle_action", torch.zeros(action_dim))
        self.float()  # Torch's default dtype may be float64.

    @property
    def observation_std(self) -> Tensor:
        """The scale [S] of each observation feature in the data."""
        input_scale, angle_count = self.input_scale.flatten(), len(self.angles)
        input_std = input_scale.reciprocal().where(input_scale > 0, 0.0)
        angle_offset = self.observation_dim + self.action_dim * (self.memory_length + 1)
        angle_std = input_std.narrow(0, angle_offset, 2 * angle_count)
        sine_std, cosine_std = angle_std.view(2, angle_count)
        state_std = input_std[: self.observation_dim].index_copy(0, self.angles, cosine_std)
        return compute_feature_scales(torch.cat([state_std, sine_std]), self.angles.tolist())

    def subtract_states(self, next_state: Tensor, state: Tensor) -> Tensor:
        """Return `next_state - state`, with the differences of angles wrapped into [-pi, pi]."""
        change = next_state - state
        return wrap_angles(change).where(self.is_angle, change) if self.has_angles else change

    def build_features(self, states: Sequence[Tensor], actions: Tensor) -> Tensor:
        """Build the I inputs before normalization.

        Args:
            states: the last `history + 1` observations, oldest first.
            actions: the last `memory_length + 1` actions, concatenated on axis 1, oldest first.
        """
        state = states[-1]
        parts = [state, actions]
        if self.has_angles:
            angles = state.index_select(1, self.angles)
            parts += [angles.sin(), angles.cos()]
        # Past states enter as differences, because one step is tiny relative to the positions.
        parts += [self.subtract_states(states[i + 1], states[i]) for i in range(self.history)]
        member_count, _, particle_count, row_count = state.shape
        shape = (member_count, -1, particle_count, row_count)
        return torch.cat([part.expand(shape) for part in parts], dim=1)

    def normalize_features(self, features: Tensor) -> Tensor:
        """Standardize the result of `build_features`, to float32."""
        return torch.addcmul(self.input_offset, features, self.input_scale).float()

    def predict_baseline(
        self, prior: UserFunction | None, state: Tensor, actions: Tensor
    ) -> Tensor:
        """Return the next state that the network corrects: the prior's, or else `state`.

        Args:
            actions: as for `build_features`. The prior receives the one that takes effect now.
        """
        if prior is None:
            return state
        delayed_action = actions.narrow(1, self.history * self.action_dim, self.action_dim)
        return apply_prior(prior, state, delayed_action)

    def wrap_to_data_range(self, states: Tensor) -> Tensor:
        """Wrap those angles of `states` [..., S] that wrap around in the data."""
        if not self.has_angles:
            return states
        centre = self.wrap_centre.flatten()
        return (wrap_angles(states - centre) + centre).where(self.wraps.flatten(), states)

    def fit_statistics(
        self, statistics: TransitionStatistics, categories: Categories | None
    ) -> None:
        """Set all statistics from N transitions.

        Args:
            categories: the values of the actions, if they are discrete.
        """
        mean, std = statistics.feature_moments
        # Raw angles are ignored, and so are constant inputs, whose effect is unknown.
        std[self.angles] = 0
        self.input_scale.copy_(std.reciprocal().where(std > 0, 0.0))
        self.assign_buffer("input_offset", -mean * self.input_scale)
        mean, std = statistics.target_moments
        self.target_mean.copy_(mean)
        self.target_scale.copy_(std)

        actions = statistics.actions[0, :, 0]
        if categories:
            self.select_noop_categories(categories, actions.sum(1))
        else:
            # The idle action is 0, unless that lies outside the range of the data.
            low, high = actions.aminmax(dim=1)
            self.idle_action.copy_(actions.mean(1).where((low > 0) | (high < 0), 0.0))

        states = statistics.states[0]
        has_jumps = ((statistics.next_states[0] - states).abs() > math.pi).any(-1, keepdim=True)
        self.wraps.copy_(has_jumps & self.is_angle)
        # Logs wrap either into [-pi, pi] or into [0, 2 pi].
        low, high = states.aminmax(dim=-1, keepdim=True)
        self.wrap_centre.copy_(math.pi * ((low + high) / (2 * math.pi)).round())

    def select_noop_categories(self, categories: Categories, frequencies: Tensor) -> None:
        """Set `idle_action` to a valid one-hot action.

        Each variable takes the value 0, by convention the no-op, if that occurs in the data. It
        otherwise takes its most frequent value.

        Args:
            frequencies: the number of occurrences [A] of each category.
        """
        one_hots = self.idle_action.zero_().split(categories.counts)
        variables = zip(
            one_hots, frequencies.split(categories.counts), categories.offsets, strict=True
        )
        for one_hot, variable_frequencies, offset in variables:
            has_zero = 0 <= -offset < len(one_hot) and variable_frequencies[-offset] > 0
            one_hot[-offset if has_zero else variable_frequencies.argmax()] = 1
