"""Assembly of one decision's inputs from the arguments of `MPC.act` and the last decision."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mbrl.control.executor import Executor
from mbrl.control.goal_tracker import GoalEmbedder, GoalState, GoalTracker, Subgoals
from mbrl.control.planning_step import ControllerState, DecisionInputs, filter_state
from mbrl.errors import InputError
from mbrl.inputs import read_rows
from mbrl.objectives.base import Context
from mbrl.objectives.goal import Waypoints
from mbrl.spaces import Observation


class Decision(NamedTuple):
    """The record of a completed decision.

    Attributes:
        state: the results that the next decision needs.
        context: the time, the goal and the user's values.
        action: [E, A] on the CPU, as the model receives it.
        goal_state: the waypoints and the subgoal, if there was a goal.
        is_batched: whether the caller passed an E axis.
    """

    state: ControllerState
    context: Context
    action: Tensor
    goal_state: GoalState | None
    is_batched: bool


def build_inputs(
    observation: Observation,
    applied_action: Tensor | None,
    values: dict[str, Any],
    previous: Decision | None,
    reset_mask: Tensor | None,
    action_shape: tuple[int, int],
) -> DecisionInputs:
    """Return the inputs of a decision, without its goal.

    Args:
        observation: [E, ...].
        applied_action: [E, A], if it is not the action of `previous`.
        values: the user's context.
        previous: the last decision since a full reset.
        reset_mask: [E], the environments that have been reset since then.
        action_shape: (E, A).
    """
    action = applied_action
    if previous is None:
        time = torch.zeros(action_shape[0], dtype=torch.long)
    else:
        time, action = previous.context.time + 1, previous.action if action is None else action
    previous_action = action
    if previous_action is None:
        previous_action = torch.full(action_shape, math.nan, dtype=torch.float32)
    if reset_mask is not None:
        time = time * ~reset_mask
        previous_action = previous_action.masked_fill(reset_mask[:, None], math.nan)
    context = Context(time, previous_action, None, None, values)
    return DecisionInputs(observation, action, reset_mask, context)


class GoalResolver:
    """Converts the `goal` of `MPC.act` to the subgoal in a decision's context.

    Args:
        executor: holds the tuned model, the bound objective and the policy.
        subgoals: as for `MPC`.
        observation_std: [S], the scale of each feature; by default the model's.

    Attributes:
        needs_goal: whether every decision requires a goal.
    """

    def __init__(
        self, executor: Executor, subgoals: Subgoals | None, observation_std: Tensor | None
    ) -> None:
        self._executor, self._observation_std = executor, observation_std
        self._tracker = GoalTracker(executor.objective, subgoals)
        self._embedder = GoalEmbedder(executor.device)
        self.needs_goal = "goal" in executor.objective.needs
        parts = (executor.objective, executor.model, executor.policy)
        self._accepts_goal = self.needs_goal or any(
            part.reads_context for part in parts if part is not None
        )

    def clear_cache(self) -> None:
        """Discard the embeddings of goals, after the model's weights have changed."""
        self._embedder = GoalEmbedder(self._executor.device)

    def add_goal(
        self, inputs: DecisionInputs, previous: Decision | None, goal: Any, dtype: torch.dtype
    ) -> tuple[DecisionInputs, GoalState]:
        """Return `inputs` with the subgoal in their context, and the goal state, in `dtype`."""
        if not self._accepts_goal:
            raise InputError(
                "This objective takes no goal. Use objective=mbrl.Goal(), or read context['goal'] "
                "in a function that has a `context` parameter."
            )
        if goal is None:
            raise InputError("This objective needs a goal: act(observation, goal=...).")
        if "goal" in inputs.context.values:
            raise InputError("context has the key 'goal', which is reserved when goal= is passed.")
        observation, model, device = inputs.observation, self._executor.model, self._executor.device
        if model.decodes and isinstance(observation, Tensor) and observation.ndim == 2:
            position = observation.to(device)
        else:
            goal = self._embedder.embed_goal(goal, model, dtype=dtype)
            position = self._embed_state(inputs, previous.state if previous else None, goal)
        observation_std = None
        if model.decodes:
            observation_std = self._observation_std
            observation_std = model.spread if observation_std is None else observation_std
        reset_mask = None if inputs.reset_mask is None else inputs.reset_mask.to(device)
        goal_state = self._tracker.track_goal(
            goal, position, observation_std, previous.goal_state if previous else None, reset_mask
        )
        context = inputs.context._replace(goal=goal_state.subgoal, spread=observation_std)
        return inputs._replace(context=context), goal_state

    def _embed_state(
        self, inputs: DecisionInputs, previous: ControllerState | None, goal: Any
    ) -> Tensor:
        """Return the present state [E, G] in the space of the embedded `goal`."""
        model, device = self._executor.model, self._executor.device
        environment_count = len(inputs.context.time)
        if model.decodes:  # The goal may name features, so this is only a placeholder.
            provisional_goal = model.decode(
                model.observation(model.start(self._executor.to_device(inputs.observation)))
            )
        elif isinstance(goal, Waypoints) or self._tracker.subgoals:
            first_goal = goal.goals[0] if isinstance(goal, Waypoints) else goal
            provisional_goal = read_rows(
                "goal", first_goal, environment_count, dtype=first_goal.dtype
            )
        else:  # With one goal and no subgoals, the tracker reads only the shape.
            return goal.new_zeros(environment_count, goal.shape[-1], device=device)
        # `apply_context` may read the goal, but the subgoal depends on this state.
        inputs = inputs._replace(context=inputs.context._replace(goal=provisional_goal))
        state = filter_state(model, self._executor.to_device(inputs), previous)
        return model.decode(model.observation(state))
