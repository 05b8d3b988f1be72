"""The terms that objectives are built from.

Each user's function in a term may have a parameter named `context`. It then receives the values
of `MPC.act(..., context=)`, and any goal under `"goal"`, as a dict of tensors [B, ...].
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mbrl.angles import encode_angles
from mbrl.errors import InputError
from mbrl.indexing import select_features
from mbrl.inputs import read_vectors
from mbrl.model import Trajectory
from mbrl.objectives.base import Context, Objective, Scores, StepReward, apply_weights
from mbrl.objectives.differences import Orientations
from mbrl.runtime.user_function import UserFunction
from mbrl.spec import Spec
from mbrl.validation import require_between


class Reward(StepReward):
    """Sums a reward function over the steps.

    Args:
        fn: `fn(state [B, S], action [B, A], next_state [B, S]) -> [B]`, optionally with a
            `context` parameter. By default the model's predicted rewards are summed.
        numpy: whether `fn` takes and returns NumPy arrays.
    """

    def __init__(self, fn: Callable[..., Any] | None = None, *, numpy: bool = False) -> None:
        self.fn = None if fn is None else UserFunction("reward function", fn, numpy)
        self.needs = frozenset({"rewards"} if fn is None else ())
        self.reads = frozenset() if fn in (None, _compute_zero_reward) else Objective.reads

    def rewards(self, trajectory: Trajectory, context: Context) -> Tensor:
        if self.fn is None:
            assert trajectory.rewards is not None
            return trajectory.rewards
        return _apply_to_transitions(self.fn, trajectory, context)


def _apply_to_transitions(fn: UserFunction, trajectory: Trajectory, context: Context) -> Tensor:
    """Evaluate `fn(state, action, next_state)` at every step, giving [H, P, E, N]."""
    states = trajectory.observations
    return fn.apply_to_rows(
        states[:-1], trajectory.actions, states[1:], context=context.values_with_goal
    )


def _compute_zero_reward(state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
    return torch.zeros_like(state[:, 0])


NO_REWARD = Reward(_compute_zero_reward)


class Terminal(Objective):
    """Adds a terminal value: the return that is expected after the horizon.

    Args:
        fn: `fn(state [B, S]) -> [B]` of the last predicted observation, optionally with a
            `context` parameter.
        numpy: whether `fn` takes and returns NumPy arrays.
    """

    def __init__(self, fn: Callable[..., Any], *, numpy: bool = False) -> None:
        self.fn = UserFunction("terminal function", fn, numpy)

    def totals(self, trajectory: Trajectory, context: Context, weights: Tensor | None) -> Scores:
        value = self.fn.apply_to_rows(trajectory.observations[-1], context=context.values_with_goal)
        return Scores(value if weights is None else apply_weights(value, weights[-1]))


class Value(Objective):
    """Adds a terminal value that is computed from the model's state, without decoding it.

    Args:
        fn: `fn(features [B, F]) -> [B]` of `Model.features` of the last predicted state,
            optionally with a `context` parameter.
    """

    reads = frozenset()

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = UserFunction("value function", fn)
        self.angles: tuple[int, ...] = ()

    def bound(self, spec: Spec | None, device: torch.device) -> Value:
        clone = copy.copy(self)
        clone.angles = spec.angles if spec else ()
        return clone

    def totals(self, trajectory: Trajectory, context: Context, weights: Tensor | None) -> Scores:
        features = trajectory.features
        if features is None:
            features = encode_angles(trajectory.observations[-1], self.angles)
        value = self.fn.apply_to_rows(features, context=context.values_with_goal)
        return Scores(value if weights is None else apply_weights(value, weights[-1]))


class ActionChange(StepReward):
    """Sums the squared changes of the action, starting from the one that was last applied.

    Subtract it for smooth actions.
    """

    reads = frozenset()

    def rewards(self, trajectory: Trajectory, context: Context) -> Tensor:
        actions, previous_action = trajectory.actions, context.previous_action[:, None]
        initial_action = actions[:1].where(previous_action.isnan(), previous_action)
        return actions.diff(dim=0, prepend=initial_action).square().sum(-1)


class Disagreement(StepReward):
    """Sums the variance between an ensemble's members. Subtract it for caution; add to explore."""

    needs, reads = frozenset({"disagreement"}), frozenset()

    def rewards(self, trajectory: Trajectory, context: Context) -> Tensor:
        assert trajectory.disagreement is not None
        return trajectory.disagreement


class Track(StepReward):
    """Sums the negative squared distance from a reference trajectory.

    Angles wrap, and the quaternions q and -q are equal.

    Args:
        reference: [T, F]. Row t is the target t decisions after the reset, and the last row is
            the target from then on.
        features: the F observation features, by name or index; by default all.
    """

    def __init__(self, reference: Any, features: Sequence[str | int] | None = None) -> None:
        rows = read_vectors("reference", reference, dtype=torch.float64)
        self.reference = rows.view(len(rows), -1)
        self.features: Any = [features] if isinstance(features, str) else features
        self._orientations = Orientations()

    def bound(self, spec: Spec | None, device: torch.device) -> Track:
        clone = copy.copy(self)
        clone.reference = self.reference.to(device)
        if spec is None:
            require_feature_indices(self.features)
        else:
            clone.features = spec.indices(self.features or range(spec.observation_dim))
            clone._orientations = Orientations.from_spec(spec, clone.features, device)
        return clone

    def rewards(self, trajectory: Trajectory, context: Context) -> Tensor:
        features = select_features(trajectory.observations[1:], self.features)
        if features.shape[-1] != self.reference.shape[1]:
            raise InputError(
                f"The reference has {self.reference.shape[1]} columns for {features.shape[-1]} "
                "features. Pass one row for each time, as in [[x, y]], and select the features "
                "with features=."
            )
        times = context.time + 1 + torch.arange(len(features), device=features.device)[:, None]
        targets = self.reference[times.clamp(max=len(self.reference) - 1)][:, None, :, None]
        return (
            -self._orientations.subtract_target(features, targets.to(features.dtype))
            .square()
            .sum(-1)
        )


def require_feature_indices(features: Sequence[str | int] | None) -> None:
    """Raise `InputError` if `features` has a name, which only a model with a `Spec` resolves."""
    if any(isinstance(feature, str) for feature in features or ()):
        raise InputError(
            f"This model's observations have no names, so features must be indices, not {features}."
        )


class Constraint(Objective):
    """Requires a function to stay at or below 0 at every step, whatever the reward.

    Args:
        fn: `fn(state [B, S], action [B, A], next_state [B, S]) -> [B]`, the amount of the
            violation, optionally with a `context` parameter.
        risk: the fraction of a plan's particles that may violate the constraint.
        numpy: whether `fn` takes and returns NumPy arrays.
    """

    constrained = True

    def __init__(self, fn: Callable[..., Any], *, risk: float = 0.0, numpy: bool = False) -> None:
        require_between(0, 0.99, risk=risk)
        self.fn, self.risk = UserFunction("constraint", fn, numpy, require_floats=True), risk

    def totals(self, trajectory: Trajectory, context: Context, weights: Tensor | None) -> Scores:
        step_violations = _apply_to_transitions(self.fn, trajectory, context).clamp(min=0)
        if weights is not None:
            step_violations = step_violations.where(weights[:-1] > 0, 0.0)
        violations = step_violations.sum(0)
        if ignored_count := int(self.risk * len(violations) + 1e-9):
            remaining_count = len(violations) - ignored_count
            violations = violations.topk(remaining_count, dim=0, largest=False).values
        mean_violation = violations.mean(0, keepdim=True)
        return Scores(torch.zeros_like(mean_violation), mean_violation)
