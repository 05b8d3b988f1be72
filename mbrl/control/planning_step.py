"""The stages of one decision as pure functions of tensors, which run eagerly or compiled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mbrl.angles import compute_circular_mean
from mbrl.control.problem import Problem, match_state_dtype
from mbrl.control.scorer import ProblemScorer
from mbrl.errors import PlanningError
from mbrl.model import Model, State
from mbrl.objectives.base import Context
from mbrl.planner import Planner, PlannerState
from mbrl.runtime.pytree import select_rows
from mbrl.spaces import Observation

Policy = Callable[..., Tensor]
"""Maps features [B, F] and standard normal noise [B, A] to actions [B, A] in the task's units.
Discrete actions are one-hot vectors or logits. It may also have a `context` parameter."""


class DecisionInputs(NamedTuple):
    """The inputs of one decision from the host.

    Attributes:
        observation: [E, ...].
        action: [E, A], the action that led to the observation, if there was one.
        reset_mask: [E], bool: the environments that begin a new episode, if any may.
        context: the time, the goal and the user's values.
    """

    observation: Observation
    action: Tensor | None
    reset_mask: Tensor | None
    context: Context


class ControllerState(NamedTuple):
    """The results of one decision that the next one and `MPC.last_plan` need.

    Attributes:
        model_state: [E, ...], after the decision's observation.
        model_noise: the result of `Model.draw`.
        action_noise: the result of `ActionMapping.sample_noise`.
        planner_state: the state after the last iteration.
        plan: [E, H, A] in [-1, 1], the plan whose first action is executed.
    """

    model_state: State
    model_noise: Any
    action_noise: Tensor | None
    planner_state: PlannerState
    plan: Tensor


@dataclass(frozen=True)
class Plan:
    """The plan of a decision and its prediction. For a batch, each field has a leading E axis.

    Attributes:
        actions: [H, A], in the task's units. Discrete actions are one-hot vectors, as the model
            receives them; `mpc.action_categories.decode` converts them to integers.
        states: [H + 1, S], beginning with the present: the mean over particles of `Model.decode`.
        score: [], the objective's value.
        violation: [], 0 if the plan satisfies every constraint.
    """

    actions: Tensor
    states: Tensor
    score: Tensor
    violation: Tensor

    @property
    def feasible(self) -> Tensor:
        """Whether the plan satisfies every constraint."""
        return self.violation == 0


def filter_state(model: Model, inputs: DecisionInputs, previous: ControllerState | None) -> State:
    """Return the model's state [E, ...] after the observation and the context in `inputs`."""
    observation, action, reset_mask, context = inputs
    values = context.values_with_goal

    def apply_context(state: State) -> State:
        return model.apply_context(state, values) if values else state

    state = apply_context(model.start(observation)) if previous is None else previous.model_state
    if action is not None:
        parts = observation.values() if isinstance(observation, dict) else (observation,)
        if torch.float64 in [part.dtype for part in parts]:
            action = action.double()
        state = apply_context(model.observe(state, action, observation))
    if reset_mask is not None:
        state = select_rows(reset_mask, apply_context(model.start(observation)), state)
    return state


def propose_plans(problem: Problem, noise: Tensor) -> Tensor:
    """Roll out the policy under `noise` [H, E, K, A], and return its plans [E, K, H, A]."""
    model, mapping, policy = problem.model, problem.action_mapping, problem.policy
    assert policy is not None
    horizon, environment_count, plan_count, _ = noise.shape
    state = model.branch_state(problem.state, 1, plan_count)
    context = problem.repeat_policy_context(plan_count)
    row_count = environment_count * plan_count
    zero_noise = noise.new_zeros(row_count, model.noise_dim) if model.noise_dim else None
    actions = []
    for step_noise in noise.flatten(1, 2):
        action = policy(
            step_noise.shape, model.features(state), step_noise, context=context
        ).float()
        actions.append(mapping.project_actions(action))
        if len(actions) < horizon:
            state = model.step(
                state, *match_state_dtype(model, state, actions[-1], zero_noise)
            ).state
    parameters = mapping.to_parameters(torch.stack(actions, dim=1))
    return parameters.unflatten(0, (environment_count, plan_count))


def run_iteration(
    problem: Problem, planner: Planner, state: PlannerState, noise: Tensor, iteration: int
) -> PlannerState:
    """Run one iteration: the unit that is compiled, and after which a deadline can stop."""
    state = planner.improve(state, ProblemScorer(problem, planner.horizon), noise, iteration)
    # Compiled by torch 2.11, the result of `_replace` comes back empty unless it is rebuilt.
    return type(state)(*state) if hasattr(state, "_fields") else state


def evaluate_plan(problem: Problem, plan: Tensor, is_batched: bool) -> Plan:
    """Roll out and score `plan` [E, H, A]. Unless `is_batched`, the result has no E axis."""
    model = problem.model
    with torch.inference_mode():
        trajectory = problem.predict(plan[:, None])
        value, violation = problem.objective(*problem.cast_inputs(trajectory, problem.context))
        states = trajectory.observations[:, :, :, 0]
        if not problem.objective.reads:
            states = model.decode(states)
    angles = model.spec.angles if model.spec and model.decodes else ()
    fields = (
        trajectory.actions[:, 0, :, 0].transpose(0, 1),
        compute_circular_mean(states, 1, angles).transpose(0, 1),
        value[:, 0],
        torch.zeros_like(value[:, 0]) if violation is None else violation[:, 0],
    )
    return Plan(*((field if is_batched else field[0]).clone() for field in fields))


def build_planning_error(
    problem: Problem, plan: Tensor, environment_index: int, model_name: str
) -> PlanningError:
    """Roll out `plan` [E, H, A] to find out why an environment had no finite score."""
    observations = problem.predict(plan[:, None]).observations[:, :, environment_index]
    source = model_name
    if observations.isfinite().all():
        source = "the objective, though the predicted states are finite"
    return PlanningError(
        f"No plan has a finite score in environment {environment_index}: "
        f"NaN or infinity came from {source}."
    )
