"""The active waypoint and subgoal of each environment, from the goal that a user passes."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mbrl.errors import InputError
from mbrl.inputs import read_batch, read_rows
from mbrl.model import Model
from mbrl.objectives.base import Objective
from mbrl.objectives.goal import Goal, ObservationGoal, Waypoints
from mbrl.runtime.pytree import list_leaves, map_tensors
from mbrl.spaces import Observation, is_image

Subgoals = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps observations and goals [E, S] to subgoals [E, S], and to whether no path is known [E]."""


class GoalState(NamedTuple):
    """The goal of one decision, as `MPC.last_aim` returns it.

    Attributes:
        waypoints: [E, K, G]. A single goal is the only waypoint.
        waypoint: [E], the index of the first waypoint that has not been reached.
        subgoal: [E, G], the goal against which plans are scored.
        outside_data: [E], bool: whether the training data contain no path to that waypoint.
    """

    waypoints: Tensor
    waypoint: Tensor
    subgoal: Tensor
    outside_data: Tensor


class GoalEmbedder:
    """Converts goal observations to the space of `Model.decode`, for one version of the weights.

    That can take several steps of the model, so the last result for each waypoint is cached if
    the model is `overwritable`, which means that its weights are a snapshot.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._cache: dict[int, tuple[Observation, Tensor]] = {}

    def embed_goal(
        self,
        goal: Any,
        model: Model,
        waypoint_index: int = 0,
        *,
        dtype: torch.dtype = torch.float32,
    ) -> Any:
        """Return `goal` as an embedding [G] or [E, G], or as `Waypoints` of embeddings.

        For a model that decodes, an embedding is an `ObservationGoal`, and a goal without images
        is returned unchanged.
        """
        if isinstance(goal, Waypoints):
            return Waypoints(
                *(self.embed_goal(x, model, i, dtype=dtype) for i, x in enumerate(goal.goals))
            )
        if model.decodes and not _has_images(goal):
            return goal
        try:
            observation, is_batched = read_batch(goal, model.spec, dtype)
        except InputError as error:
            message = f"{model.name} takes a whole observation as its goal. {error}"
            raise InputError(message) from None
        if not (model.overwritable and self._is_cached(observation, waypoint_index)):
            on_device = map_tensors(lambda tensor: tensor.to(self.device), observation)
            if model.decodes:
                embedding = model.decode(model.observation(model.start(on_device)))
            else:
                embedding = model.embed(on_device)
            self._cache[waypoint_index] = observation, embedding.cpu()
        embedding = self._cache[waypoint_index][1]
        embedding = embedding if is_batched else embedding[0]
        return ObservationGoal(embedding) if model.decodes else embedding

    def _is_cached(self, observation: Observation, waypoint_index: int) -> bool:
        if waypoint_index not in self._cache:
            return False
        cached_leaves, leaves = map(list_leaves, (self._cache[waypoint_index][0], observation))
        return len(cached_leaves) == len(leaves) and all(
            map(torch.equal, cached_leaves, leaves, strict=True)
        )


def _has_images(goal: Any) -> bool:
    return any(
        leaf.dtype == torch.uint8 and leaf.ndim >= 3 if isinstance(leaf, Tensor) else is_image(leaf)
        for leaf in list_leaves(goal)
    )


class GoalTracker:
    """Reads goals for a bound `objective`. Like a model, it stores nothing about an episode.

    Attributes:
        goals: the `Goal` terms of the objective.
    """

    def __init__(self, objective: Objective, subgoals: Subgoals | None) -> None:
        self.goals = [term for term in objective.iterate_terms() if isinstance(term, Goal)]
        self.subgoals = subgoals
        if subgoals is not None and not self.goals:
            raise InputError("subgoals need an objective that contains a mbrl.Goal.")

    def track_goal(
        self,
        goal: Any,
        observation: Tensor,
        observation_std: Tensor | None,
        previous: GoalState | None,
        reset_mask: Tensor | None,
    ) -> GoalState:
        """Advance to the next waypoint where the active one is reached, and select a subgoal.

        Args:
            goal: the argument of `MPC.act`.
            observation: [E, S], or the embeddings of a model that does not decode.
            observation_std: [S], the scale of each feature.
            previous: the result for the previous decision.
            reset_mask: [E], the environments that return to their first waypoint.
        """
        waypoints = self.read_waypoints(goal, observation)
        environment_count, waypoint_count, goal_dim = waypoints.shape
        environments = torch.arange(environment_count, device=observation.device)
        index = torch.zeros_like(environments)
        is_unchanged = is_outside = torch.zeros_like(index, dtype=torch.bool)
        if previous is not None and previous.waypoints.shape == waypoints.shape:
            # A partial reset or a fit may have changed the dtype of the states.
            current = waypoints.to(previous.waypoints.dtype)
            is_equal = current.isclose(previous.waypoints, 0, 0, equal_nan=True).flatten(1).all(1)
            is_unchanged = is_equal if reset_mask is None else is_equal & ~reset_mask
            index = previous.waypoint * is_unchanged
        if waypoint_count > 1:
            active_waypoint = waypoints[environments, index]
            is_reached = self.goals[0].is_reached(observation, active_waypoint, observation_std)
            index = (index + is_reached).clamp(max=waypoint_count - 1)
        subgoal = waypoints[environments, index]
        if self.subgoals is not None and goal_dim != observation.shape[1]:
            warnings.warn(
                "The learned distance and the subgoals need the goal as an observation or by "
                "name. With the values of an embedding, the controller heads straight for it.",
                stacklevel=4,
            )
        elif self.subgoals is not None:
            subgoal, is_outside = self.subgoals(observation, subgoal)
            needs_warning = is_outside
            if previous is not None:
                needs_warning = is_outside & ~(is_unchanged & previous.outside_data)
            if needs_warning.any():
                warnings.warn(
                    "The goal lies outside the data, or the data contain no path to it. The "
                    "controller follows the data as close as it can, or heads straight for it.",
                    stacklevel=4,
                )
        return GoalState(waypoints, index, subgoal, is_outside)

    def read_waypoints(self, goal: Any, observation: Tensor) -> Tensor:
        """Convert `goal` to waypoints [E, K, G], with NaN in the features that no `Goal` uses."""
        if not self.goals:
            dtype = torch.promote_types(observation.dtype, torch.float32)
            goal = goal.values if isinstance(goal, ObservationGoal) else goal
            values = read_rows("goal", goal, len(observation), dtype=dtype)
            return values.to(observation.device)[:, None]
        goals = goal.goals if isinstance(goal, Waypoints) else (goal,)
        rows = [self._read_goal(waypoint, observation) for waypoint in goals]
        if len({waypoint.shape for waypoint in rows}) > 1:
            raise InputError("Pass all waypoints as observations, or all as their embeddings.")
        waypoints = torch.stack(rows, dim=1)
        if any(term.features is None for term in self.goals):
            return waypoints
        feature_indices = [index for term in self.goals for index in term.features]
        masked_waypoints = torch.full_like(waypoints, math.nan)
        masked_waypoints[..., feature_indices] = waypoints[..., feature_indices]
        return masked_waypoints

    def _read_goal(self, goal: Any, observation: Tensor) -> Tensor:
        first, *others = (term.read_goal(goal, observation) for term in self.goals)
        if not all(first.shape == x.shape and first.allclose(x, 0, 0, True) for x in others):
            raise InputError(
                "Several Goals share one goal, but their features assign its values differently. "
                "Pass a dict by name."
            )
        return first
