"""The interface of objectives, with their combinators and risk measures."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mbrl.errors import InputError
from mbrl.model import Trajectory
from mbrl.runtime.user_function import UserFunction
from mbrl.spec import Spec
from mbrl.validation import require_between


class Context(NamedTuple):
    """The inputs of an objective other than the predicted trajectories.

    Attributes:
        time: [E], the number of decisions since the reset.
        previous_action: [E, A], NaN at the start of an episode.
        goal: [E, G]. With a `Goal`, it holds observations with NaN in the unconstrained features.
        spread: [S], `Model.spread`, if there is a goal.
        values: the `context` argument of `MPC.act`, as a dict of tensors [E, ...].
    """

    time: Tensor
    previous_action: Tensor
    goal: Tensor | None = None
    spread: Tensor | None = None
    values: dict[str, Any] = {}  # noqa: RUF012 (it is never mutated)

    @property
    def values_with_goal(self) -> dict[str, Any]:
        """`values`, and any goal under `"goal"`: what models and users' functions receive."""
        return self.values if self.goal is None else {**self.values, "goal": self.goal}


class Scores(NamedTuple):
    """The scores of plans. One that violates a constraint ranks below all that do not.

    Attributes:
        value: the objective's value; higher is better.
        violation: the amount by which constraints are violated; 0 where all of them hold.
    """

    value: Tensor
    violation: Tensor | None = None


class Objective:
    """Scores trajectories: first a sum over time, then a reduction over particles.

    Objectives can be added and scaled, as in `Reward(f) - 0.1 * ActionChange()`. A subclass
    implements `totals`.

    Attributes:
        needs: the optional fields of `Trajectory` that it reads, and "goal" if it requires one.
        reads: what it reads of the predicted states: "observations", "embedding" if any goal
            embedding will do, or nothing, in which case a latent model does not decode.
        constrained: whether its scores have violations.
        parts: the objectives that it combines.
    """

    needs: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset({"observations"})
    constrained: bool = False
    parts: tuple[Objective, ...] = ()

    @property
    def reads_context(self) -> bool:
        """Whether a user's function in this objective has a parameter named `context`."""
        functions = (value for value in vars(self).values() if isinstance(value, UserFunction))
        return any(fn.reads_context for fn in functions) or any(
            part.reads_context for part in self.parts
        )

    def totals(self, trajectory: Trajectory, context: Context, weights: Tensor | None) -> Scores:
        """Sum the objective over time for each particle.

        Args:
            trajectory: the predicted trajectories.
            context: the time, the previous action, the goal and the user's values.
            weights: the weight of each step and, last, of what follows the horizon. They
                broadcast to [H + 1, P, E, N]. None means all ones.

        Returns:
            `Scores(value)` or `Scores(value, violation)`, each [P, E, N]; a tensor alone is the
            value. The particle axis may have length 1.
        """
        raise NotImplementedError

    def bound(self, spec: Spec | None, device: torch.device) -> Objective:
        """Return the objective for one controller.

        Args:
            spec: the system in which feature names are resolved, if it is known.
            device: where the tensors of the result are.
        """
        return self

    def iterate_terms(self) -> Iterator[Objective]:
        """Yield the objectives in this one that do not combine others."""
        if not self.parts:
            yield self
        for part in self.parts:
            yield from part.iterate_terms()

    def __call__(self, trajectory: Trajectory, context: Context) -> Scores:
        """Return the scores [E, N] of the plans, as the mean over particles."""
        terminations = trajectory.terminations
        weights = None if terminations is None else compute_continuation_mask(terminations)
        value, violation = _convert_to_scores(self.totals(trajectory, context, weights))
        return Scores(
            value.squeeze(0) if value.shape[0] == 1 else value.mean(0),
            None if violation is None else violation.mean(0),
        )

    def __add__(self, other: Objective) -> Objective:
        return _Sum(self, other) if isinstance(other, Objective) else NotImplemented

    def __mul__(self, factor: float) -> Objective:
        return _Transformed(self, _scale_returns, float(factor))

    __rmul__ = __mul__

    def __neg__(self) -> Objective:
        return self * -1

    def __sub__(self, other: Objective) -> Objective:
        return self + -other

    def discounted(self, discount: float) -> Objective:
        """Return this objective with step t weighted by `discount ** t`.

        Args:
            discount: the discount factor, from 0 to 1.
        """
        require_between(0, 1, discount=discount)
        return _Discounted(self, discount)

    def until(self, terminated: Callable[..., Any], *, numpy: bool = False) -> Objective:
        """Return this objective without the steps that follow a termination.

        Args:
            terminated: `fn(next_state [B, S]) -> [B]`, true where the episode ends.
            numpy: whether `terminated` takes and returns NumPy arrays.
        """
        return _Terminated(self, UserFunction("termination function", terminated, numpy))

    def cvar(self, tail: float) -> Objective:
        """Return the conditional value at risk: the mean over a plan's worst particles.

        Args:
            tail: the fraction of the particles that count, above 0 and at most 1.
        """
        if not 0 < tail <= 1:
            raise InputError(f"tail must be above 0 and at most 1, not {tail!r}.")
        return _Transformed(self, _compute_cvar, tail)

    def optimistic(self, deviations: float = 1.0) -> Objective:
        """Return an upper confidence bound over a plan's particles.

        Args:
            deviations: the number of standard deviations that are added to the mean.
        """
        return _Transformed(self, _compute_upper_bound, deviations)

    def worst_case(self) -> Objective:
        """Return the minimum over a plan's particles."""
        return _Transformed(self, _compute_minimum)


class StepReward(Objective):
    """An objective that sums one reward for each step. A subclass implements `rewards`."""

    def rewards(self, trajectory: Trajectory, context: Context) -> Tensor:
        """Compute the reward of each step.

        Args:
            trajectory: the predicted trajectories.
            context: the time, the previous action, the goal and the user's values.

        Returns:
            Rewards [H, P, E, N]. The particle axis may have length 1.
        """
        raise NotImplementedError

    def totals(self, trajectory: Trajectory, context: Context, weights: Tensor | None) -> Scores:
        rewards = self.rewards(trajectory, context)
        # A comparison turns NaN into 0, so finite rewards do not prove a finite prediction.
        is_finite = trajectory.observations.select(0, -1).sum(-1).abs() < math.inf
        if weights is not None:
            rewards = apply_weights(rewards, weights[:-1])
            is_finite = is_finite | (weights[-1] == 0)
        return Scores(rewards.sum(0).where(is_finite, math.nan))


def _convert_to_scores(totals: Scores | Tensor) -> Scores:
    return Scores(totals) if isinstance(totals, Tensor) else totals


def compute_continuation_mask(terminations: Tensor) -> Tensor:
    """Convert `terminations` [H, ...] to weights [H + 1, ...]: 0 after the first, else 1."""
    continues = (~terminations).float().cumprod(0)
    return torch.cat([torch.ones_like(continues[:1]), continues])


def apply_weights(values: Tensor, weights: Tensor) -> Tensor:
    """Multiply `values` by `weights`. A weight of 0 gives 0 even where the value is NaN."""
    return values.where(weights > 0, 0.0) * weights


def _scale_returns(returns: Tensor, factor: float) -> Tensor:
    return factor * returns


def _compute_cvar(returns: Tensor, tail: float) -> Tensor:
    tail_count = max(1, math.ceil(tail * len(returns) - 1e-9))
    tail_mean = returns.topk(tail_count, dim=0, largest=False).values.mean(0, keepdim=True)
    # topk sorts NaN as the largest value, which would hide a particle that diverged.
    return tail_mean.where(returns.isfinite().all(0), math.nan)


def _compute_upper_bound(returns: Tensor, std_count: float) -> Tensor:
    # The variance of returns above 1e19 overflows in float32.
    std = returns.double().std(0, correction=0, keepdim=True).to(returns.dtype)
    return returns.mean(0, keepdim=True) + std_count * std


def _compute_minimum(returns: Tensor) -> Tensor:
    return returns.amin(0, keepdim=True)


class _Combined(Objective):
    def __init__(self, *parts: Objective) -> None:
        self.parts = parts
        self.needs = frozenset().union(*(part.needs for part in parts))
        self.reads = frozenset().union(*(part.reads for part in parts))
        self.constrained = any(part.constrained for part in parts)

    def bound(self, spec: Spec | None, device: torch.device) -> Objective:
        clone = copy.copy(self)
        clone.parts = tuple(part.bound(spec, device) for part in self.parts)
        return clone


class _Sum(_Combined):
    def totals(self, trajectory: Trajectory, context: Context, weights: Tensor | None) -> Scores:
        left, right = (
            _convert_to_scores(part.totals(trajectory, context, weights)) for part in self.parts
        )
        violation = left.violation
        if right.violation is not None:
            violation = right.violation if violation is None else violation + right.violation
        return Scores(left.value + right.value, violation)


class _Transformed(_Combined):
    """Applies `transform(returns [P, E, N], *arguments)` to the value of `objective`."""

    def __init__(
        self, objective: Objective, transform: Callable[..., Tensor], *arguments: float
    ) -> None:
        super().__init__(objective)
        self.transform, self.arguments = transform, arguments

    def totals(self, trajectory: Trajectory, context: Context, weights: Tensor | None) -> Scores:
        returns, violation = _convert_to_scores(self.parts[0].totals(trajectory, context, weights))
        return Scores(self.transform(returns, *self.arguments), violation)


class _Reweighted(_Combined):
    """Multiplies the step weights of one objective by further factors."""

    def compute_factors(self, trajectory: Trajectory, context: Context) -> Tensor:
        """Compute factors that broadcast to [H + 1, P, E, N]."""
        raise NotImplementedError

    def totals(self, trajectory: Trajectory, context: Context, weights: Tensor | None) -> Scores:
        factors = self.compute_factors(trajectory, context)
        combined_weights = factors if weights is None else factors * weights
        return self.parts[0].totals(trajectory, context, combined_weights)


class _Discounted(_Reweighted):
    def __init__(self, objective: Objective, discount: float) -> None:
        super().__init__(objective)
        self.discount = discount

    def compute_factors(self, trajectory: Trajectory, context: Context) -> Tensor:
        steps = torch.arange(len(trajectory.observations), device=trajectory.actions.device)
        return (self.discount**steps).float()[:, None, None, None]


class _Terminated(_Reweighted):
    def __init__(self, objective: Objective, fn: UserFunction) -> None:
        super().__init__(objective)
        self.fn = fn
        self.reads |= Objective.reads

    def compute_factors(self, trajectory: Trajectory, context: Context) -> Tensor:
        next_states = trajectory.observations[1:].detach()
        terminations = self.fn.apply_to_rows(next_states, context=context.values_with_goal)
        return compute_continuation_mask(terminations != 0)
