"""Goal-conditioned objectives: a target state in place of a reward function."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mbrl.errors import InputError
from mbrl.indexing import select_features
from mbrl.inputs import read_batch, read_rows
from mbrl.model import Trajectory
from mbrl.objectives.base import Context, StepReward
from mbrl.objectives.differences import Orientations
from mbrl.objectives.terms import require_feature_indices
from mbrl.observations import is_full_observation
from mbrl.runtime.user_function import UserFunction
from mbrl.spaces import list_nested_values
from mbrl.spec import Spec
from mbrl.validation import require_choice

VELOCITY_SECONDS = 0.05
"""In a goal that also has a pose, a velocity counts as the distance it covers in this time."""
STANDARDIZED_VELOCITY_WEIGHT = 0.25
"""The weight of such a velocity where features are divided by their standard deviation."""
DEFAULT_TOLERANCE = 0.1
"""The root mean square of the scaled differences within which a goal is reached."""


class Waypoints:
    """Goals that are reached one after the other. The last one stays active.

    Args:
        goals: each in any form that `MPC.act` accepts as a goal.
    """

    def __init__(self, *goals: Any) -> None:
        if not goals:
            raise InputError("Waypoints need at least one goal.")
        self.goals = goals


@dataclass(frozen=True)
class ObservationGoal:
    """A goal vector in the order of the observation, even if a `Goal` lists every feature.

    Args:
        values: [S] or [E, S].
    """

    values: Any


class Goal(StepReward):
    """Rewards closeness to the `goal` of `MPC.act`.

    Features are compared by their kind in `Spec.features`: angles wrap, the quaternions q and -q
    are equal, and velocities have less weight in a goal that also has a pose.

    Args:
        features: the observation features that count, by name or index, or an embedding
            `fn(state [B, S]) -> [B, F]`. By default all that the goal specifies. A goal with one
            value for each listed feature is read in the order of the list.
        reward: `"dense"` is the negative squared scaled distance. `"indicator"` is 1 at the goal
            and 0 elsewhere, and `"steps"` is 0 at the goal and -1 elsewhere.
        tolerance: the distance within which the goal is reached, in the features' units. By
            default it is a tenth of each feature's scale.
        scale: the difference that counts as 1, for all features or for each. By default it is
            each feature's standard deviation in the model's data, or 1 without data.
        numpy: whether the embedding takes and returns NumPy arrays.
    """

    needs = frozenset({"goal"})

    def __init__(
        self,
        features: Sequence[str | int] | Callable[..., Any] | None = None,
        reward: Literal["dense", "indicator", "steps"] = "dense",
        tolerance: float | None = None,
        *,
        scale: Any = None,
        numpy: bool = False,
    ) -> None:
        require_choice("goal reward", reward, ("dense", "indicator", "steps"))
        if tolerance is not None and not (isinstance(tolerance, Real) and 0 < tolerance < math.inf):
            raise InputError(f"tolerance must be one number above 0, not {tolerance!r}.")
        self.reward, self.tolerance = reward, tolerance
        self.embedding = UserFunction("embedding", features, numpy) if callable(features) else None
        if self.embedding and self.embedding.requires_context:
            raise InputError(
                f"A Goal passes no context to {self.embedding.name}, since it also embeds goals "
                "outside of decisions. Use Reward(fn), whose context has the key 'goal'."
            )
        self.features: Any = None if self.embedding else features
        if isinstance(features, str | int):
            self.features = [features]
        if self.features is not None and not (np.ndim(self.features) and np.size(self.features)):
            raise InputError(f"A Goal needs a list of at least one feature, not {features!r}.")
        self.scale = None if scale is None else read_rows("scale", np.ravel(scale), 1)[0]
        if self.scale is not None and not (self.scale > 0).all():
            raise InputError(f"scale must be above 0, not {scale!r}.")
        self.reads = frozenset({"embedding" if features is None else "observations"})
        self.spec: Spec | None = None
        self._orientations = Orientations()
        self._is_velocity: Any = None  # [F], bool

    def bound(self, spec: Spec | None, device: torch.device) -> Goal:
        clone = copy.copy(self)
        clone.spec, clone.scale = spec, None if self.scale is None else self.scale.to(device)
        clone._is_velocity = torch.tensor(False, device=device)
        if spec is None or self.embedding is not None:
            return clone
        all_indices = range(spec.observation_dim)
        indices = spec.indices(all_indices if self.features is None else self.features)
        clone.features = None if self.features is None else indices
        clone._orientations = Orientations.from_spec(spec, indices, device)
        velocities = {x.indices[0] for x in spec.features if x.kind == "velocity"}
        clone._is_velocity = torch.tensor([x in velocities for x in indices], device=device)
        return clone

    def read_goal(self, goal: Any, observation: Tensor) -> Tensor:
        """Convert a user's goal to a tensor on the device of `observation`.

        Args:
            goal: the values of `features` in their order, a dict by name, or an observation; one
                or E of them. A vector that fits both `features` and an observation is the former.
            observation: the current observations [E, S].

        Returns:
            Observations [E, S] with NaN in the unconstrained features or, where `goal` holds the
            values of an embedding, those values [E, F].
        """
        environment_count, observation_dim = observation.shape
        dtype = torch.promote_types(observation.dtype, torch.float32)
        if self.spec is None:
            require_feature_indices(self.features)
        spec = self.spec or Spec.from_dimensions(observation_dim, 1)
        indices = (
            [*range(observation_dim)] if self.features is None else spec.indices(self.features)
        )
        is_observation_order = isinstance(goal, Mapping | ObservationGoal)
        if isinstance(goal, ObservationGoal):
            goal = goal.values
        if isinstance(goal, Mapping) and is_full_observation(_flatten_keys(goal), spec):
            goal = spec.flatten(goal)
        if isinstance(goal, Mapping) and not (spec.is_named or _has_default_names(goal)):
            goal = read_batch(goal, None, dtype)[0].squeeze(0)
        if isinstance(goal, Mapping):
            rows = _read_named_goal(_flatten_keys(goal), spec, environment_count, dtype)
            is_specified = rows[:, indices].isfinite()
            if not (is_specified.all() if self.embedding else is_specified.any()):
                names = ", ".join(spec.observation_names[index] for index in indices)
                raise InputError(f"The goal needs {'all' if self.embedding else 'any'} of {names}.")
        else:
            rows = read_rows(
                "goal", [goal] if np.isscalar(goal) else goal, environment_count, dtype=dtype
            )
        feature_count = self.embed_states(observation).shape[1]
        if rows.shape[1] not in (observation_dim, feature_count):
            expected = f"all {observation_dim} of an observation"
            if feature_count != observation_dim:
                expected += f", the {feature_count} of its features"
            raise InputError(
                f"The goal has {rows.shape[1]} values. Give {expected}, or a dict by name."
            )
        if self.scale is not None and len(self.scale) not in (1, feature_count):
            raise InputError(f"scale has {len(self.scale)} values for {feature_count} features.")
        is_observation = is_observation_order and rows.shape[1] == observation_dim
        if self.features is not None and rows.shape[1] == feature_count and not is_observation:
            unconstrained = rows.new_full((environment_count, observation_dim), math.nan)
            rows = unconstrained.index_copy(1, torch.tensor(indices), rows)
        return rows.to(observation.device)

    def embed_states(self, states: Tensor) -> Tensor:
        """Return the features [..., F] that are compared, of the observations `states` [..., S]."""
        if self.embedding is None:
            return select_features(states, self.features)
        rows = states.flatten(0, -2)
        result = self.embedding.call_unchecked(rows)
        feature_count = result.shape[-1] if getattr(result, "ndim", 0) > 1 else 1
        result = self.embedding.validate_result(result, (len(rows), feature_count), rows)
        return result.unflatten(0, states.shape[:-1])

    def rewards(self, trajectory: Trajectory, context: Context) -> Tensor:
        assert context.goal is not None
        states, goal = trajectory.observations[1:], context.goal[:, None]
        if self.reward == "dense":
            differences, is_specified = self._compute_differences(states, goal)
            weights = self._compute_weights(is_specified, context.spread)
            rewards = -(differences * weights).square().sum(-1)
        else:
            is_reached = self.is_reached(states, goal, context.spread)
            rewards = is_reached.to(states.dtype) - float(self.reward == "steps")
        if trajectory.terminations is None:
            return rewards
        # A terminal state is absorbing. Otherwise terminating would avoid all further costs.
        remaining_steps = torch.arange(len(states), 0, -1, device=states.device).view(-1, 1, 1, 1)
        return rewards * remaining_steps.where(trajectory.terminations, 1)

    def compute_distance(self, states: Tensor, goal: Tensor) -> Tensor:
        """Compute the distance to a goal, in the features' units.

        Args:
            states: observations [..., S].
            goal: a result of `read_goal` that broadcasts with them.

        Returns:
            Distances [...].
        """
        differences, is_specified = self._compute_differences(states, goal)
        return (differences * self._weight_velocities(is_specified, VELOCITY_SECONDS)).norm(dim=-1)

    def is_reached(self, states: Tensor, goal: Tensor, observation_std: Tensor | None) -> Tensor:
        """Test whether states are within the tolerance of a goal.

        Args:
            states: observations [..., S].
            goal: a result of `read_goal` that broadcasts with them.
            observation_std: [S], `Model.spread`.

        Returns:
            Booleans [...].
        """
        if self.tolerance is not None:
            return self.compute_distance(states, goal) <= self.tolerance
        differences, is_specified = self._compute_differences(states, goal)
        weights = self._compute_weights(is_specified, observation_std)
        feature_count = self._weight_velocities(is_specified, 0).sum(-1)
        return (differences * weights).square().sum(-1) <= DEFAULT_TOLERANCE**2 * feature_count

    def compute_margins(
        self, state: Tensor, goal: Tensor, observation_std: Tensor | None
    ) -> Tensor:
        """Compute each feature's default tolerance [F], which is infinite if it is unconstrained.

        The arguments are those of `is_reached`.
        """
        _, is_specified = self._compute_differences(state, goal)
        return DEFAULT_TOLERANCE / self._compute_weights(is_specified, observation_std)

    def _compute_differences(self, states: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features' differences from the goal, and which of them the goal specifies."""
        target = self.embed_states(goal) if goal.shape[-1] == states.shape[-1] else goal
        is_specified, target = ~target.isnan(), target.nan_to_num()
        return self._orientations.subtract_target(self.embed_states(states), target), is_specified

    def _weight_velocities(self, is_specified: Tensor, velocity_weight: float) -> Tensor:
        """Return 1 for each specified feature, but `velocity_weight` for velocities with a pose."""
        has_pose = (is_specified & ~self._is_velocity).any(-1, keepdim=True)
        return (
            is_specified * torch.where(self._is_velocity & has_pose, velocity_weight, 1.0).float()
        )

    def _compute_weights(self, is_specified: Tensor, observation_std: Tensor | None) -> Tensor:
        """Compute the factor [..., F] that scales each feature's difference."""
        if self.scale is not None:
            return is_specified / self.scale
        if observation_std is None or self.embedding is not None:
            return self._weight_velocities(is_specified, VELOCITY_SECONDS)
        weights = self._weight_velocities(is_specified, STANDARDIZED_VELOCITY_WEIGHT)
        return weights / self.embed_states(observation_std)


def _flatten_keys(goal: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Return the values of a nested `goal` by path, such as `tool/position`."""
    return list_nested_values(goal) if any(isinstance(x, Mapping) for x in goal.values()) else goal


def _has_default_names(goal: Mapping[Any, Any]) -> bool:
    """Return whether the keys are indices or default names, and not an environment's own keys."""
    return all(not isinstance(key, str) or key.startswith("observation") for key in goal)


def _read_named_goal(
    goal: Mapping[Any, Any], spec: Spec, environment_count: int, dtype: torch.dtype
) -> Tensor:
    """Convert a dict by feature or group name to [E, S], with NaN in the other features.

    Each value is one number, one number for each feature of the group, or E such rows.
    """
    rows = torch.full((environment_count, spec.observation_dim), math.nan, dtype=dtype)
    for key, value in goal.items():
        indices, name = spec.indices([key]), f"goal's {key}"
        try:
            array = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value, float)
        except TypeError, ValueError:
            raise InputError(f"The {name} must be numbers, not {value!r}.") from None
        if array.size in (1, len(indices)):
            array = array.ravel()
        elif array.size == environment_count * len(indices) and len(array) == environment_count:
            array = array.reshape(environment_count, -1)
        else:
            raise InputError(f"The {name} has shape {list(array.shape)}, not [{len(indices)}].")
        rows[:, indices] = read_rows(name, array, environment_count, dtype=dtype)
    return rows
