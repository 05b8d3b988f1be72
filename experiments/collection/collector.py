"""The episode loop, over one or many environments."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from mbrl.control.mpc import MPC
from mbrl.episodes import Episode, select_vector_dtype
from mbrl.errors import InputError
from mbrl.runtime.compilation import BREAK_EVEN_DECISIONS
from mbrl.spaces import Array, Observation
from mbrl.tasks import Task

Policy = Callable[[Observation], Any]
"""A function from an observation to the action that `Task.step` takes, or from a batch to one."""


@dataclass
class EpisodeBuffer:
    """An episode while it is being collected.

    Attributes:
        observations: the T + 1 observations, as the task returned them.
        states: the T + 1 vectors of all features, observed or not, as in `Task.state_spec`.
        actions: the T action vectors [A]. Discrete actions are one-hot encoded.
        rewards: the T rewards.
        terminated: whether the task itself ended the episode.
        total: the return, including a last decision that the time limit cut short.
        steps: the number of environment steps.
        planning_seconds: the duration of each call of the policy.
    """

    observations: list[Observation]
    states: list[Array]
    actions: list[Array] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False
    total: float = 0.0
    steps: int = 0
    planning_seconds: list[float] = field(default_factory=list)

    def with_full_observations(self) -> EpisodeBuffer:
        """Return the same episode with `states` as its observations."""
        return replace(self, observations=self.states)

    def to_episodes(self) -> list[Episode]:
        """Return a list with the episode so far, which is empty before the first transition."""
        if not self.actions:
            return []
        observations = stack_observations(self.observations)
        actions, rewards = np.array(self.actions), np.array(self.rewards)
        episode = Episode(observations, actions, rewards, self.terminated)
        return [episode.cast_vectors(select_vector_dtype([episode]))]


EpisodeCallback = Callable[[EpisodeBuffer], None]


def stack_observations(observations: Sequence[Observation]) -> Observation:
    """Stack arrays, or dicts of arrays, along a new leading axis."""
    if isinstance(observations[0], dict):
        return {key: np.array([x[key] for x in observations]) for key in observations[0]}
    return np.array(observations)


def derive_episode_seed(seed: int, purpose: Literal["train", "evaluate"], index: int) -> int:
    """Derive the seed of episode `index`, so that no evaluation repeats a start from training."""
    return int(np.random.SeedSequence([seed, purpose == "train", index]).generate_state(1)[0])


def compile_if_amortized(
    mpc: MPC, task: Task, steps: int, context: Mapping[str, Any] | None = None
) -> None:
    """Warm `mpc` up with `context` now, if `steps` environment steps amortize its compilation.

    Without this call, `compile="auto"` does not compile.
    """
    if steps // task.action_repeat >= BREAK_EVEN_DECISIONS:
        observation, _ = task.reset(seed=0)
        mpc.warmup(observation, observation if "goal" in mpc.objective.needs else None, context)


def make_random_policy(task: Task | Sequence[Task]) -> Policy:
    """Make the policy that samples uniformly from `action_space`, which each episode seeds.

    Args:
        task: the task of `collect_episode`, or the tasks of `collect_episodes`.
    """
    if isinstance(task, Sequence):
        return lambda _: np.array([member.action_space.sample() for member in task])
    return lambda _: task.action_space.sample()


def collect_episode(
    task: Task,
    act: Policy,
    seed: int,
    on_step: EpisodeCallback | None = None,
    max_steps: int | None = None,
) -> EpisodeBuffer:
    """Run one episode in one environment.

    Args:
        task: the environment.
        act: the policy, from one observation to one action.
        seed: the seed of the reset and of `task.action_space`.
        on_step: called with the episode after each decision but the last.
        max_steps: a limit on the environment steps, in addition to the task's own.

    Returns:
        The episode.
    """
    return _run_episodes([task], lambda batch: (act(batch[0]),), [seed], on_step, max_steps)[0]


def collect_episodes(
    tasks: Sequence[Task],
    act: Policy,
    seeds: Sequence[int],
    on_step: EpisodeCallback | None = None,
    max_steps: int | None = None,
    *,
    on_episode_end: EpisodeCallback | None = None,
    on_reset: Callable[[Array], None] | None = None,
) -> list[EpisodeBuffer]:
    """Run one episode for each seed in E environments, with one call of `act` for all of them.

    An environment whose episode ends starts the next seed's. When no seed remains, its row of the
    batch repeats its last observation, and its action is ignored.

    Args:
        tasks: E separate environments of one system.
        act: the policy, from observations [E, ...] to actions [E, ...].
        seeds: one seed for each episode, and at least E.
        on_step: called with each episode after each of its decisions but the last.
        max_steps: a limit on the environment steps of each episode.
        on_episode_end: called with each episode after its last decision.
        on_reset: called with a bool mask [E] of the environments that have just started another
            episode. Pass `MPC.reset`.

    Returns:
        The episodes, in the order of `seeds`.
    """
    if not 0 < len(tasks) <= len(seeds):
        raise InputError(
            "tasks needs at least one environment, and seeds at least one seed for each, "
            f"not {len(tasks)} environments and {len(seeds)} seeds."
        )
    if len({id(getattr(task, "env", task)) for task in tasks}) < len(tasks):
        raise InputError("tasks holds one environment twice. Call make_task for each of them.")
    for task in tasks[1:]:
        tasks[0].system.require_match(task.system, task.name)

    def act_on_batch(observations: list[Observation]) -> Any:
        actions = act(stack_observations(observations))
        if np.shape(actions)[:1] != (len(tasks),):
            raise InputError(
                f"act must return one action for each of {len(tasks)} environments, "
                f"not shape {list(np.shape(actions))}."
            )
        return actions

    return _run_episodes(tasks, act_on_batch, seeds, on_step, max_steps, on_episode_end, on_reset)


def _run_episodes(
    tasks: Sequence[Task],
    act: Callable[[list[Observation]], Any],
    seeds: Sequence[int],
    on_step: EpisodeCallback | None,
    max_steps: int | None,
    on_episode_end: EpisodeCallback | None = None,
    on_reset: Callable[[Array], None] | None = None,
) -> list[EpisodeBuffer]:
    """Run the loop of `collect_episodes`, with a policy that takes a list of observations."""
    buffers = [_start_episode(task, seeds[i], max_steps) for i, task in enumerate(tasks)]
    running = dict(enumerate(buffers))
    observations = [buffer.observations[0] for buffer in buffers]
    while running:
        start_time = time.perf_counter()
        actions = act(observations)
        seconds = time.perf_counter() - start_time
        reset_indices = []
        for index, buffer in [*running.items()]:
            buffer.planning_seconds.append(seconds)
            observations[index], is_done = _step_episode(tasks[index], buffer, actions[index])
            if not is_done:
                if on_step:
                    on_step(buffer)
                continue
            if on_episode_end:
                on_episode_end(buffer)
            if len(buffers) == len(seeds):
                del running[index]
                continue
            running[index] = _start_episode(tasks[index], seeds[len(buffers)], max_steps)
            buffers.append(running[index])
            observations[index] = running[index].observations[0]
            reset_indices.append(index)
        if reset_indices and on_reset:
            on_reset(np.isin(np.arange(len(tasks)), reset_indices))
    return buffers


def _start_episode(task: Task, seed: int, max_steps: int | None) -> EpisodeBuffer:
    task.action_space.seed(seed)
    observation, _ = task.reset(seed=seed)
    if max_steps is not None:
        task.limit_steps(max_steps)
    return EpisodeBuffer([observation], [task.state])


def _step_episode(task: Task, buffer: EpisodeBuffer, action: Any) -> tuple[Observation, bool]:
    """Apply and record `action`; return the next observation and whether the episode has ended."""
    observation, reward, terminated, truncated, info = task.step(action)
    buffer.total += reward
    buffer.steps += info["steps"]
    buffer.terminated = terminated
    # A decision that the time limit cut short would teach a model the wrong time step.
    if terminated or info["steps"] == task.action_repeat:
        if categories := task.system.action_categories:
            action = categories.encode(np.reshape(action, categories.shape))
        buffer.observations.append(observation)
        buffer.states.append(task.state)
        buffer.actions.append(action)
        buffer.rewards.append(reward)
    return observation, terminated or truncated
