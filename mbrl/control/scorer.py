"""The `Scorer` that planners receive: scores of whole plans, and one-step expansions of nodes."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mbrl.control.problem import Problem, match_state_dtype, repeat_rows
from mbrl.control.ranking import compute_rank_scores
from mbrl.errors import InputError
from mbrl.model import Model, State, Step, Trajectory
from mbrl.objectives.base import Context, Objective, Scores, StepReward
from mbrl.objectives.goal import Goal
from mbrl.objectives.terms import Constraint, Terminal, Value
from mbrl.planner import Expansion, Nodes
from mbrl.runtime.pytree import map_tensors
from mbrl.spaces import Categories


class _NodeState(NamedTuple):
    """The content of `Nodes.state`.

    Attributes:
        model_state: [E, N, P, ...], with None in place of the tensors that all rows share.
        previous_action: [E, N, A], the action that led to the node.
        term_weights: [E, N, P, terms], the product of the discounts and continuation masks that
            each term of the objective has accumulated since the root.
        path_totals: [E, N, 2], the sums of the rewards and of the violations since the root, if
            the objective has constraints.
    """

    model_state: State
    previous_action: Tensor
    term_weights: Tensor
    path_totals: Tensor | None


class ProblemScorer:
    """Implements `Scorer` for one `problem`, whose plans have `horizon` steps.

    The objective evaluates an expansion as E x N environments with one plan of one step each, so
    every node has its own time and previous action.
    """

    def __init__(self, problem: Problem, horizon: int) -> None:
        self._problem, self._horizon = problem, horizon
        self._root: tuple[State, Any] | None = None

    @property
    def action_categories(self) -> Categories | None:
        return self._problem.action_mapping.categories

    def __call__(self, plans: Tensor, /) -> Tensor:
        return self._problem.score(plans)

    def get_root(self) -> Nodes:
        problem, time = self._problem, self._problem.context.time
        term_count = len(list(problem.objective.iterate_terms()))
        state = _NodeState(
            self._to_node_layout(self._get_root_rows()[0], 1),
            problem.context.previous_action[:, None],
            torch.ones(
                len(time),
                1,
                problem.model.particles,
                term_count,
                dtype=torch.float32,
                device=time.device,
            ),
            time.new_zeros(len(time), 1, 2, dtype=torch.float64)
            if problem.objective.constrained
            else None,
        )
        return Nodes(torch.zeros_like(time)[:, None], state)

    def expand_nodes(self, nodes: Nodes, actions: Tensor) -> Expansion:
        problem, model, node_shape = self._problem, self._problem.model, nodes.depth.shape
        self._require_node_shape("actions", actions, nodes)
        step_index = nodes.depth.clamp(max=self._horizon - 1)
        actions = problem.action_mapping.to_actions(actions, self._get_action_noise(step_index))
        state = self._to_row_layout(nodes.state.model_state)
        action_rows = actions.expand(model.particles, -1, -1, -1).flatten(0, 2)
        noise = self._get_model_noise(step_index)
        step = model.step(state, *match_state_dtype(model, state, action_rows, noise))
        trajectory, context = problem.cast_inputs(
            self._build_trajectory(state, actions, step), self._get_context(nodes)
        )

        weights = nodes.state.term_weights.flatten(0, 1).permute(2, 1, 0)[..., None]
        remaining_steps = (self._horizon - step_index).reshape(-1, 1)
        terms = list(zip(problem.objective.iterate_terms(), weights.unbind(), strict=True))
        reward_terms = [_RewardTerm(term, weight, remaining_steps) for term, weight in terms]
        value_terms = [_ValueTerm(term, weight) for term, weight in terms]
        reward = _replace_terms(problem.objective, iter(reward_terms))(trajectory, context)
        value = _replace_terms(problem.objective, iter(value_terms))(trajectory, context)

        next_weights = torch.cat([term.next_weight for term in value_terms], dim=-1)
        next_weights = next_weights.transpose(0, 1).unflatten(0, node_shape)
        next_state = self._to_node_layout(step.state, node_shape[1])
        step_score, value_score, totals = _rank_step(nodes, reward, value.value)
        return Expansion(
            nodes=Nodes(nodes.depth + 1, _NodeState(next_state, actions, next_weights, totals)),
            reward=problem.cast_scores(step_score),
            terminated=(next_weights == 0).flatten(2).all(2),
            value=problem.cast_scores(value_score),
        )

    def sample_policy(self, nodes: Nodes, noise: Tensor) -> Tensor | None:
        problem, mapping = self._problem, self._problem.action_mapping
        if problem.policy is None:
            return None
        self._require_node_shape("noise", noise, nodes)
        features = problem.model.features(self._to_row_layout(nodes.state.model_state))
        features = features.unflatten(0, (problem.model.particles, -1)).mean(0)
        noise_rows = noise.flatten(0, 1)
        context = problem.repeat_policy_context(noise.shape[1])
        actions = problem.policy(noise_rows.shape, features, noise_rows, context=context).float()
        return mapping.to_parameters(mapping.project_actions(actions)).view(noise.shape)

    def _require_node_shape(self, name: str, tensor: Tensor, nodes: Nodes) -> None:
        expected_shape = [*nodes.depth.shape, self._problem.action_mapping.action_dim]
        if list(tensor.shape) != expected_shape:
            raise InputError(
                f"{name} must have shape {expected_shape}, one row for each node, "
                f"not {list(tensor.shape)}."
            )

    def _get_root_rows(self) -> tuple[State, Any]:
        """Return the root's rows [P x E, ...], and for each tensor whether all rows share it."""
        if self._root is None:
            model, state = self._problem.model, self._problem.state
            if type(model).step is Model.step:
                raise InputError(
                    f"Tree search needs a model that implements `step`, and {model.name} "
                    "implements only `rollout`. Use a sampling planner."
                )
            # A tensor is shared if its shape does not depend on the number of branches.
            rows, doubled_rows = (model.branch_state(state, model.particles, n) for n in (1, 2))
            self._root = rows, map_tensors(lambda x, y: x.shape == y.shape, rows, doubled_rows)
        return self._root

    def _to_node_layout(self, state: State, node_count: int) -> State:
        """Convert rows [P x E x N, ...] to [E, N, P, ...], and drop the shared tensors."""
        shape = (self._problem.model.particles, -1, node_count)

        def split_rows(rows: Tensor, is_shared: bool) -> Tensor | None:
            return None if is_shared else rows.unflatten(0, shape).movedim(0, 2)

        return map_tensors(split_rows, state, self._get_root_rows()[1])

    def _to_row_layout(self, state: State) -> State:
        """Invert `_to_node_layout`, with the root's shared tensors."""

        def merge_rows(root_rows: Tensor, tensor: Tensor | None) -> Tensor:
            return root_rows if tensor is None else tensor.movedim(2, 0).flatten(0, 2)

        return map_tensors(merge_rows, self._get_root_rows()[0], state)

    def _get_action_noise(self, step_index: Tensor) -> Tensor | None:
        if (noise := self._problem.action_noise) is None:
            return None
        environments = torch.arange(len(step_index), device=step_index.device)[:, None]
        return noise[step_index, environments, 0]

    def _get_model_noise(self, step_index: Tensor) -> Tensor | None:
        """Return the noise [P x E x N, noise_dim] that rollouts use at `step_index` [E, N].

        It is 0 if the model's `draw` has a layout of its own, which only its `rollout` can read.
        """
        model, noise = self._problem.model, self._problem.model_noise
        if not model.noise_dim:
            return None
        shape = (self._horizon, model.particles, model.noise_dim)
        if not isinstance(noise, Tensor) or noise.shape != shape:
            noise = torch.zeros(shape, dtype=torch.float32, device=step_index.device)
        return noise[step_index].movedim(2, 0).flatten(0, 2)

    def _get_context(self, nodes: Nodes) -> Context:
        context = self._problem.context
        goal, values = repeat_rows((context.goal, context.values), nodes.depth.shape[1])
        time = (context.time[:, None] + nodes.depth).flatten()
        previous_action = nodes.state.previous_action.flatten(0, 1)
        return Context(time, previous_action, goal, context.spread, values)

    def _build_trajectory(self, state: State, actions: Tensor, step: Step) -> Trajectory:
        """Return the `step` from `state` under `actions` [E, N, A] as [1, P, E x N, 1, ...]."""
        model = self._problem.model

        def split_rows(rows: Tensor | None) -> Any:
            return None if rows is None else rows.unflatten(0, (1, model.particles, -1, 1))

        has_features = model.is_latent or not isinstance(state, Tensor)
        observations = [split_rows(model.observation(state)), split_rows(step.observation)]
        trajectory = Trajectory(
            observations=torch.cat(observations),
            actions=actions.flatten(0, 1)[None, None, :, None],
            rewards=split_rows(step.reward),
            terminations=split_rows(step.terminated),
            disagreement=split_rows(step.disagreement),
            features=split_rows(model.features(step.state))[0] if has_features else None,
        )
        return self._problem.decode(model.add_outcomes(trajectory))


def _rank_step(
    parents: Nodes, reward: Scores, value: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return `Expansion.reward` and `Expansion.value` [E, N], and the children's `path_totals`.

    Rank scores under constraints are not additive, so each is the change in the path's rank score.
    """
    shape, parent_totals = parents.depth.shape, parents.state.path_totals
    if parent_totals is None or reward.violation is None:
        step_score, value_score = (compute_rank_scores(Scores(x)) for x in (reward.value, value))
        return step_score.view(shape), value_score.view(shape), parent_totals
    totals = parent_totals + torch.stack([reward.value, reward.violation], -1).view(*shape, 2)
    returns, violation = totals.unbind(-1)
    parent_rank = compute_rank_scores(Scores(parent_totals[..., 0], parent_totals[..., 1]))
    child_rank = compute_rank_scores(Scores(returns, violation))
    final_rank = compute_rank_scores(Scores(returns + value.view(shape), violation))
    return (
        (child_rank - parent_rank).nan_to_num(-math.inf, -math.inf, -math.inf),
        (final_rank - child_rank).nan_to_num(-math.inf, -math.inf, -math.inf),
        totals,
    )


class _ValueTerm(Objective):
    """Evaluates what `term` adds after a one-step trajectory, with the parent node's `weight`.

    Attributes:
        next_weight: [P, E x N, 1], the child node's weight, which `totals` records.
    """

    def __init__(self, term: Objective, weight: Tensor) -> None:
        self.term, self.weight, self.next_weight = term, weight, weight

    def totals(self, trajectory: Trajectory, context: Context, weights: Tensor | None) -> Scores:
        self.next_weight = self.weight if weights is None else self.weight * weights[1]
        zeros = torch.zeros_like(self.weight)
        if isinstance(self.term, StepReward | Constraint):
            return Scores(zeros)
        return self.term.totals(trajectory, context, torch.stack([zeros, self.next_weight]))


class _RewardTerm(Objective):
    """Evaluates what `term` adds in a one-step trajectory, with the parent node's `weight`."""

    def __init__(self, term: Objective, weight: Tensor, remaining_steps: Tensor) -> None:
        self.term, self.weight, self.remaining_steps = term, weight, remaining_steps

    def totals(self, trajectory: Trajectory, context: Context, weights: Tensor | None) -> Scores:
        if isinstance(self.term, Terminal | Value):
            return Scores(torch.zeros_like(self.weight))
        step_weight = next_weight = self.weight
        if weights is not None:
            step_weight, next_weight = self.weight * weights[0], self.weight * weights[1]
        if isinstance(self.term, Goal) and trajectory.terminations is not None:
            # A `Goal` counts a terminal state once for each remaining step of the horizon.
            step_weight = step_weight * self.remaining_steps.where(trajectory.terminations[0], 1)
        # A `StepReward` adds nothing after the step, and uses `next_weight` only to detect NaN.
        if not isinstance(self.term, StepReward):
            next_weight = torch.zeros_like(next_weight)
        return self.term.totals(trajectory, context, torch.stack([step_weight, next_weight]))


def _replace_terms(objective: Objective, terms: Iterator[Objective]) -> Objective:
    """Copy `objective` with the next of `terms` in place of each result of `iterate_terms`."""
    if not objective.parts:
        return next(terms)
    clone = copy.copy(objective)
    clone.parts = tuple(_replace_terms(part, terms) for part in objective.parts)
    return clone
