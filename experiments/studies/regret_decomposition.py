"""The regret of each horizon, split into myopia, search, reward error and model error."""

import copy
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mbrl.experiments.studies.statistics import (
    Curve,
    ValuesBySeed,
    compute_paired_differences,
    is_significantly_positive,
)
from mbrl.model import InferenceOptions, Model, State, Trajectory
from mbrl.runtime.pytree import map_tensors

CAUSE_LABELS = {
    "short sight": "myopia",
    "search": "search",
    "reward error": "reward error",
    "model error": "model error",
}
"""Each value of `RegretBreakdown.cause`, with the term that reports and figures use for it."""


@dataclass(frozen=True)
class RegretBreakdown:
    """The regret of one curve at one horizon, relative to the best result on the simulator.

    Attributes:
        model, planner, budget: those of the curve.
        horizon: the horizon, in decisions.
        by_seed: the regret in each seed, for each cause that applies: `"short sight"` (myopia),
            `"search"`, `"reward error"` and `"model error"`.
    """

    model: str
    planner: str
    budget: int
    horizon: int
    by_seed: dict[str, list[float]]

    @property
    def means(self) -> dict[str, float]:
        """The mean regret of each cause."""
        return {cause: sum(regrets) / len(regrets) for cause, regrets in self.by_seed.items()}

    @property
    def cause(self) -> str | None:
        """The cause with the largest regret, or None if that is not significantly above 0."""
        largest = max(self.means, key=self.means.__getitem__)
        return largest if is_significantly_positive(self.by_seed[largest]) else None


def decompose_regret(
    curve: Curve, references: list[Curve], learned_reward_curve: Curve | None
) -> list[RegretBreakdown]:
    """Split the regret of `curve` at each horizon where some seed has all the required trials.

    Each cause is the difference between two controllers in a sequence that adds one limitation at
    a time, so the causes sum to the total regret.

    Args:
        references: the simulator with the same planner, at this budget and at larger ones.
        learned_reward_curve: the simulator's dynamics with the model's rewards, if it was run.
    """
    simulator = next((other for other in references if other.budget == curve.budget), None)
    candidates = [(other, horizon) for other in references for horizon in other.horizons]

    def find_best_values(max_horizon: float) -> ValuesBySeed:
        allowed = [(other, horizon) for other, horizon in candidates if horizon <= max_horizon]
        best_curve, best_horizon = max(allowed, key=lambda pair: pair[0].mean(pair[1]))
        return best_curve.get_values(best_horizon)

    breakdowns = []
    for horizon in curve.horizons:
        if simulator is None or horizon not in simulator.horizons:
            continue
        stages = {"short sight": find_best_values(horizon), "search": simulator.get_values(horizon)}
        if learned_reward_curve:
            stages["reward error"] = learned_reward_curve.get_values(horizon)
        if {row["cell"] for row in curve.rows}.isdisjoint(row["cell"] for row in simulator.rows):
            stages["model error"] = curve.get_values(horizon)
        results = [find_best_values(math.inf), *stages.values()]
        if seeds := sorted(set.intersection(*map(set, results))):
            pairs = itertools.pairwise({seed: result[seed] for seed in seeds} for result in results)
            by_seed = {
                cause: compute_paired_differences(*pair)
                for cause, pair in zip(stages, pairs, strict=True)
            }
            breakdowns.append(
                RegretBreakdown(curve.model, curve.planner, curve.budget, horizon, by_seed)
            )
    return breakdowns


class _LearnedRewardState(NamedTuple):
    observation: Tensor
    simulator: State
    model: State
    context: dict[str, Tensor]


class LearnedReward(Model):
    """The simulator's dynamics with a model's rewards, which isolates the reward error.

    Args:
        simulator: predicts the true trajectory of each plan.
        model: predicts the per-step reward along that trajectory.
    """

    provides = frozenset({"rewards"})

    def __init__(self, simulator: Model, model: Model) -> None:
        self.simulator, self.model, self.spec = simulator, model, model.spec
        self.follows_environment = simulator.follows_environment

    @property
    def memory_length(self) -> int | None:
        return self.model.memory_length

    def start(self, observation: Tensor) -> State:
        return _LearnedRewardState(
            observation, self.simulator.start(observation), self.model.start(observation), {}
        )

    def observe(self, state: State, action: Tensor, observation: Tensor) -> State:
        model_state = self.model.observe(state.model, action, observation)
        return _LearnedRewardState(observation, self.simulator.start(observation), model_state, {})

    def apply_context(self, state: State, context: Mapping[str, Tensor]) -> State:
        model_state = self.model.apply_context(state.model, context)
        return state._replace(model=model_state, context=dict(context))

    def draw(self, horizon: int, generator: torch.Generator) -> Any:
        return [self.model.draw(1, generator) for _ in range(horizon)]

    def rollout(self, state: State, actions: Tensor, noise: Any) -> Trajectory:
        trajectory = self.simulator.rollout(state.simulator, actions, None)
        if not self.model.is_latent:
            rewards, _ = self.model.outcomes(trajectory.observations, trajectory.actions)
            if rewards is not None:
                return trajectory._replace(rewards=rewards)
        # The model treats each plan as an environment, and predicts one step at a time.
        model_state, context = map_tensors(
            lambda tensor: tensor.repeat_interleave(actions.shape[2], dim=0),
            (state.model, state.context),
        )
        step_rewards = []
        steps = zip(actions[:, 0], trajectory.observations[1:, 0, 0], noise, strict=True)
        for action, observation, step_noise in steps:
            rewards = self.model.rollout(model_state, action[None, :, None], step_noise).rewards
            assert rewards is not None
            step_rewards.append(rewards[0, :, :, 0].mean(0))
            model_state = self.model.observe(model_state, action, observation)
            if context:
                model_state = self.model.apply_context(model_state, context)
        return trajectory._replace(rewards=torch.stack(step_rewards)[:, None, None])

    def tuned(self, tuning: InferenceOptions) -> LearnedReward:
        clone = copy.copy(self)
        clone.simulator, clone.model = self.simulator.tuned(tuning), self.model.tuned(tuning)
        return clone

    def gains_from_compiling(self, plans: int) -> bool:
        return False
