"""The interface between the MPC loop and an optimizer of action sequences.

A planner searches over parameters in [-1, 1], which the loop maps to the task's actions. A
continuous action has one parameter, scaled to its bounds. A discrete action has one for each
category, and the largest selects the category.
"""

import bisect
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from mbrl.errors import InputError
from mbrl.runtime.pytree import map_tensors
from mbrl.spaces import Array, Categories
from mbrl.validation import require_count

INFEASIBLE = -(2.0**114)
"""Under constraints, plans that violate one score below this, and all others above it."""

PlannerState = Any
"""A `Search`, or any nest of tuples, named tuples and dicts of tensors with a leading E axis."""


class Search(NamedTuple):
    """The default state of a planner: a diagonal Gaussian over plans, and the best candidates.

    Attributes:
        mean: [E, H, A], in [-1, 1].
        spread: [E, H, A], the standard deviation.
        best: [E, H, A], the best candidate of this decision.
        best_score: [E], its score.
        elites: [E, K, H, A], NaN where there is none.
        elite_scores: [E, K].
        extra: any other tensors [E, ...] of the planner.
        proposals: [E, K, H, A], a policy's plans for this decision, if there is a policy.
    """

    mean: Tensor
    spread: Tensor
    best: Tensor
    best_score: Tensor
    elites: Tensor
    elite_scores: Tensor
    extra: tuple[Tensor, ...] = ()
    proposals: Tensor | None = None

    def remember(self, candidates: Tensor, scores: Tensor) -> Search:
        """Return this state with `best` and `best_score` updated where a candidate is better.

        Args:
            candidates: [E, N, H, A].
            scores: [E, N].
        """
        top_score, top_index = scores.max(dim=1)
        indices = top_index.view(-1, 1, 1, 1).expand(-1, 1, *candidates.shape[2:])
        top_candidate = candidates.gather(1, indices).squeeze(1)
        is_better = (top_score > self.best_score).view(-1, 1, 1)
        return self._replace(
            best=top_candidate.where(is_better, self.best),
            best_score=top_score.maximum(self.best_score),
        )


class Nodes(NamedTuple):
    """N nodes of a search tree for each environment. Every tensor has the leading axes [E, N].

    Attributes:
        depth: [E, N], the number of actions between the root and the node.
        state: the predicted states and other inputs of `Scorer.expand_nodes`; opaque to planners.
    """

    depth: Tensor
    state: Any

    def select_nodes(self, indices: Tensor) -> Nodes:
        """Return the nodes [E, K] at `indices` [E, K], which may repeat."""
        environments = torch.arange(len(indices), device=indices.device)[:, None]
        return map_tensors(lambda tensor: tensor[environments, indices], self)


class Expansion(NamedTuple):
    """The result of taking one action from each node.

    `reward` and `value` are already discounted to the root, and are 0 after a termination. The
    rewards along a path and the value of its last node therefore add up to the path's score.

    Attributes:
        nodes: the child nodes [E, N].
        reward: [E, N], the objective's reward for this step; -inf if the prediction failed. A
            path's first violation of a constraint takes its sum below `INFEASIBLE`.
        terminated: [E, N], bool: whether the episode has ended in every particle.
        value: [E, N], the objective's terminal value at the child node, or 0 if it has none.
    """

    nodes: Nodes
    reward: Tensor
    terminated: Tensor
    value: Tensor


class Scorer(Protocol):
    """Evaluates plans for one decision: the `score` argument of `Planner.improve`.

    Call it to score whole plans, or use `get_root` and `expand_nodes` for tree search.
    """

    @property
    def action_categories(self) -> Categories | None:
        """The categories of discrete actions, or None for continuous ones."""

    def __call__(self, plans: Tensor, /) -> Tensor:
        """Score `plans` [E, N, H, A] in [-1, 1].

        Returns:
            Scores [E, N]. Higher is better, and a plan whose prediction failed has -inf. Under
            constraints they are float64: a feasible plan has its value, and any other is below
            `INFEASIBLE`, in the order of the violations.
        """

    def get_root(self) -> Nodes:
        """Return the node [E, 1] of the present state."""

    def expand_nodes(self, nodes: Nodes, actions: Tensor) -> Expansion:
        """Predict one step from each of `nodes` [E, N], with the model's `step`.

        Args:
            nodes: the parent nodes.
            actions: [E, N, A] in [-1, 1], one for each node.
        """

    def sample_policy(self, nodes: Nodes, noise: Tensor) -> Tensor | None:
        """Sample the controller's policy at `nodes` [E, N], as a prior over their actions.

        Args:
            nodes: where the policy is evaluated, on the mean features of the particles.
            noise: [E, N, A], standard normal; 0 gives the policy's mode.

        Returns:
            Actions [E, N, A] in [-1, 1], or None if the controller has no policy.
        """


@dataclass(frozen=True, kw_only=True)
class Planner:
    """Optimizes action sequences. It holds only settings, and never sees the model.

    The loop creates a state with `start`, passes it through `improve` once for each iteration, and
    executes the first action of `plan`. It reads the state only through this class's methods, so a
    planner that overrides `start` may use any nest of tensors with a leading E axis. No method may
    change its arguments in place.

    Args:
        horizon: the number of decisions H in a plan.
        population: the number of candidates that the first iteration scores.
        iterations: the number of calls of `improve` in one decision.
        spread: the initial standard deviation of each decision, where the bounds are -1 and 1.

    Attributes:
        gradients: whether `improve` differentiates the score.
        searches: whether `improve` scores plans at all.
    """

    horizon: int = 15
    population: int = 100
    iterations: int = 3
    spread: float = 0.5

    gradients: ClassVar[bool] = False
    searches: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_count(horizon=self.horizon, population=self.population, iterations=self.iterations)
        if not 0 < self.spread < math.inf:
            raise InputError(f"spread must be above 0, not {self.spread!r}.")

    @property
    def populations(self) -> tuple[int, ...]:
        """The number of candidates N in each iteration."""
        return (self.population,) * self.iterations

    @property
    def budget(self) -> int:
        """The number of rollouts in one decision."""
        return sum(self.populations)

    @property
    def proposals(self) -> int:
        """The number of plans K that `guided` receives from a policy. With 0 it is not called."""
        return max(1, self.population // 4)

    def with_budget(self, budget: int) -> Self:
        """Return this planner with the largest population that needs at most `budget` rollouts."""
        require_count(budget=budget)
        population = bisect.bisect_right(
            range(1, budget + 1), budget, key=lambda size: replace(self, population=size).budget
        )
        if not population:
            raise InputError(
                f"budget={budget} is too small for {self.iterations} iterations, "
                f"which need at least {replace(self, population=1).budget} rollouts."
            )
        return replace(self, population=population)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Sample `count` noise sequences [count, H], from which `improve` gets its `noise`."""
        return rng.standard_normal((count, self.horizon), dtype=np.float32)

    def start(self, envs: int, action_dim: int, device: torch.device) -> PlannerState:
        """Return the state of an episode's first decision, by default a `Search`.

        Args:
            envs: the number of environments E.
            action_dim: the number of parameters A of one action.
            device: where its tensors must be.
        """
        zeros = torch.zeros(envs, self.horizon, action_dim, dtype=torch.float32, device=device)
        return Search(
            mean=zeros,
            spread=zeros + self.spread,
            best=zeros.clone(),
            best_score=zeros.new_full((envs,), -math.inf),
            elites=zeros.new_empty(envs, 0, self.horizon, action_dim),
            elite_scores=zeros.new_empty(envs, 0),
        )

    def guided(self, search: PlannerState, proposals: Tensor) -> PlannerState:
        """Return the state `search` with a policy's plans, before the first iteration.

        By default a `Search` is centred on the first plan, and any other state is unchanged.

        Args:
            search: the planner's state.
            proposals: [E, K, H, A] in [-1, 1]. The first plan follows the policy's mode.
        """
        if not isinstance(search, Search):
            return search
        return search._replace(mean=proposals[:, 0], proposals=proposals)

    def improve(
        self, search: PlannerState, score: Scorer, noise: Tensor, iteration: int
    ) -> PlannerState:
        """Run one iteration, and return the updated state.

        Args:
            search: the planner's state.
            score: scores plans and expands nodes. It does not clip parameters to [-1, 1].
            noise: [E, N, H, A] from `draw`, which must be the only source of randomness.
            iteration: the index of this iteration in the decision.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement improve.")

    def get_best(self, search: PlannerState) -> tuple[Tensor, Tensor]:
        """Return the best plan [E, H, A] that this decision has scored, and its score [E].

        The loop raises `PlanningError` if that score is -inf. Under constraints it executes this
        plan in place of `plan`. By default they are the state's fields `best` and `best_score`.
        """
        try:
            return search.best, search.best_score
        except AttributeError:
            raise InputError(
                f"{type(self).__name__} must implement get_best, since its state, a "
                f"{type(search).__name__}, has no attributes `best` and `best_score`."
            ) from None

    def plan(self, search: PlannerState) -> Tensor:
        """Return the plan [E, H, A] to execute, by default that of `get_best`."""
        return self.get_best(search)[0]

    def carry(self, search: PlannerState, fresh: PlannerState) -> PlannerState:
        """Return the initial state of the next decision, which is its warm start.

        By default a `Search` keeps its mean, shifted by one step, and any other state is dropped.

        Args:
            search: the final state of the previous decision.
            fresh: the result of `start`. The returned state must have its structure and shapes.
        """
        if not isinstance(search, Search):
            return fresh
        return fresh._replace(mean=shift_plan(search.mean))


def gather_candidates(candidates: Tensor, indices: Tensor) -> Tensor:
    """Select the plans [E, K, H, A] at `indices` [E, K] from `candidates` [E, N, H, A]."""
    indices = indices.view(*indices.shape, 1, 1)
    return candidates.gather(1, indices.expand(-1, -1, *candidates.shape[2:]))


def shift_plan(plans: Tensor) -> Tensor:
    """Drop the first action of `plans` [..., H, A], and repeat the last one."""
    return torch.cat([plans.narrow(-2, 1, plans.shape[-2] - 1), plans.narrow(-2, -1, 1)], dim=-2)
