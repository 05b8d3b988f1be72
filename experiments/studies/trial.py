"""One trial of a study: its definition, its execution and its result."""

import math
import statistics
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from mbrl.control.mpc import MPC
from mbrl.errors import InputError
from mbrl.experiments.collection.collector import (
    EpisodeBuffer,
    collect_episode,
    derive_episode_seed,
)
from mbrl.experiments.collection.goal_result import GoalResult
from mbrl.experiments.config.factories import build_controller, build_simulator
from mbrl.experiments.studies.regret_decomposition import LearnedReward
from mbrl.experiments.studies.study_context import StudyContext
from mbrl.experiments.user_code.hashing import hash_toolkit_source
from mbrl.model import Trajectory
from mbrl.objectives.base import Context
from mbrl.planner import Planner
from mbrl.runtime.pytree import map_tensors
from mbrl.runtime.seeding import fork_global_rng
from mbrl.spaces import Observation

Role = Literal["asked", "random", "reference", "learned reward"]
"""The purpose of a trial: requested by the caller, the random baseline, the simulator as the
reference for regret, or the simulator's dynamics with a model's rewards."""

_SCORED_PLAN_COUNT = 20
_TIMED_DECISION_COUNT = 3


@dataclass(frozen=True)
class Trial:
    """One episode of a study. For random actions, only `role` and `seed` are set.

    Attributes:
        role: its purpose.
        seed: as `mbrl run --seed` takes it.
        model_name: the model's name in the study. Reference trials have none.
        planner_name: the planner's name in the study.
        budget: the rollouts per decision or, if those are held equal, the model steps.
        planner: the planner, with this trial's horizon and population.
    """

    role: Role
    seed: int
    model_name: str | None = None
    planner_name: str | None = None
    budget: int | None = None
    planner: Planner | None = None

    @property
    def model_steps(self) -> int:
        """The number of model steps in one decision."""
        return self.planner.budget * self.planner.horizon if self.planner else 0

    def __str__(self) -> str:
        if self.planner is None:
            return f"random actions, seed {self.seed}"
        prefix = "the reward of " if self.role == "learned reward" else ""
        return (
            f"{prefix}{self.model_name or 'simulator'}, {self.planner_name}, "
            f"horizon {self.planner.horizon}, {self.planner.budget} rollouts, seed {self.seed}"
        )


@dataclass(frozen=True)
class TrialResult:
    """The measurements of one trial.

    Attributes:
        episode_return: the task's own return, whatever the planner maximized.
        steps: the number of environment steps.
        seconds_per_decision: the median planning time, on one thread.
        predicted: the mean score of the selected plans, divided by the horizon.
        realized: the same for the real steps that followed. Both are None for a controller with a
            value or a goal, and if no plan fits into the episode.
        goal_result: the outcome, in a goal study.
    """

    episode_return: float
    steps: int
    seconds_per_decision: float
    predicted: float | None = None
    realized: float | None = None
    goal_result: GoalResult | None = None

    def __str__(self) -> str:
        suffix = f", {self.goal_result}" if self.goal_result else ""
        return f"return {self.episode_return:.1f}{suffix}"


def build_trial_controller(study: StudyContext, trial: Trial) -> MPC:
    """Build the controller of `trial`, which must have a planner."""
    assert trial.planner is not None
    model = study.models[trial.model_name] if trial.model_name else None
    if model is None:
        model = build_simulator(study.task)
    elif trial.role == "learned reward":
        if isinstance(model, torch.nn.Module):
            model.to(study.options.torch_device)
        model = LearnedReward(build_simulator(study.task), model)
    critic = study.critics.get(trial.model_name) if trial.model_name else None
    task = study.task.with_observation_of(model.spec)
    spread = study.goal_sampler.select_spread(task, model) if study.goal_sampler else None
    return build_controller(study.options, task, model, trial.planner, critic, spread=spread)


def run_trial(study: StudyContext, trial: Trial, max_steps: int | None = None) -> TrialResult:
    """Run the episode that `mbrl run --seed` runs first with the same controller."""
    if study.toolkit_hash != hash_toolkit_source():
        raise InputError(
            f"This worker has another version of mbrl: its source hash is {hash_toolkit_source()}, "
            f"not {study.toolkit_hash}. Install the same version."
        )
    seed = derive_episode_seed(trial.seed, "evaluate", 0)
    sampler, context = study.goal_sampler, study.options.context
    mpc = None if trial.planner is None else build_trial_controller(study, trial)
    if mpc:
        mpc.reset(seed=seed)
        task = study.task.with_observation_of(mpc.model.spec)
    elif sampler:
        task = study.task.with_observation_of(sampler.spec)
    else:
        task = study.task.with_observation()  # Random actions need no rendering.
    plan_scores: dict[int, float] = {}
    stride = math.ceil(study.decision_count / _SCORED_PLAN_COUNT)

    def record_plan_score(buffer: EpisodeBuffer) -> None:
        decision = len(buffer.actions) - 1
        if mpc and decision % stride == 0 and (plan := mpc.last_plan):
            plan_scores[decision] = plan.score.item()

    def select_action(observation: Observation) -> Any:
        if mpc is None:
            return task.action_space.sample()
        return mpc.act(observation, context=context)

    goal_result = None
    # A user's model may sample from the global generators.
    with fork_global_rng(seed, study.options.torch_device):
        if sampler:
            buffer, goal_result = sampler.run_episode(
                task, mpc, seed, trial.seed, record_plan_score, max_steps, context
            )
        else:
            buffer = collect_episode(task, select_action, seed, record_plan_score, max_steps)
    if not math.isfinite(buffer.total):
        raise InputError(f"The return of {task.name} must be finite, not {buffer.total}.")
    seconds = statistics.median(buffer.planning_seconds)
    predicted, realized = None, None
    if mpc and not mpc.policy:
        predicted, realized = _compare_plan_scores(mpc, buffer, plan_scores, study.context_values)
    return TrialResult(buffer.total, buffer.steps, seconds, predicted, realized, goal_result)


def estimate_trial_seconds(study: StudyContext, trial: Trial) -> float:
    """Estimate the duration of `trial` from its first decisions."""
    result = run_trial(study, trial, _TIMED_DECISION_COUNT * study.task.action_repeat)
    return result.seconds_per_decision * study.decision_count


def _compare_plan_scores(
    mpc: MPC, buffer: EpisodeBuffer, plan_scores: dict[int, float], context_values: dict[str, Any]
) -> tuple[float, float] | tuple[None, None]:
    """Return the mean per-step score of some plans, and that of the real steps that followed.

    Args:
        plan_scores: the predicted score of the selected plan, by the index of its decision.
        context_values: the constant context, as tensors [1, ...].
    """
    horizon, length = mpc.planner.horizon, len(buffer.actions)
    starts = [start for start in plan_scores if buffer.terminated or start + horizon <= length]
    if not starts or not mpc.objective.needs <= {"rewards"}:
        return None, None
    (episode,) = buffer.to_episodes()
    times = torch.tensor(starts) + torch.arange(horizon + 1)[:, None]

    def gather_steps(values: object, indices: Tensor) -> Tensor:
        rows = torch.tensor(values)  # Vectors keep their dtype.
        return rows[indices.clamp(0, len(rows) - 1)].to(mpc.device)

    # Each start is an environment, with one particle and one plan.
    steps = times[:-1, None, :, None]
    trajectory = Trajectory(
        observations=gather_steps(episode.vectors, times[:, None, :, None]),
        actions=gather_steps(episode.actions, steps),
        rewards=gather_steps(episode.rewards, steps),
        terminations=(steps >= length - 1).to(mpc.device) if episode.terminated else None,
    )
    time = times[0].to(mpc.device)
    previous_action = gather_steps(episode.actions, times[0] - 1).where(time[:, None] > 0, math.nan)
    values = map_tensors(
        lambda row: row.to(mpc.device).expand(len(starts), *row.shape[1:]), context_values
    )
    with torch.no_grad():
        objective = mpc.objective.bound(mpc.model.spec, mpc.device)
        scores = objective(trajectory, Context(time, previous_action, values=values))
    predicted = statistics.fmean(plan_scores[start] for start in starts) / horizon
    realized = scores.value.mean().item() / horizon
    return (predicted, realized) if math.isfinite(predicted + realized) else (None, None)
