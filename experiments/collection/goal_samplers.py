"""The goal of each episode: given, visited, rendered or the environment's.

A sampler defines its goals on the task's state and measures success there. Each controller receives
the goal in the form that its model takes, so models that observe differently can be compared.
"""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mbrl.angles import compute_feature_scales, encode_angles
from mbrl.control.goal_tracker import GoalTracker
from mbrl.control.mpc import MPC
from mbrl.errors import InputError
from mbrl.experiments.collection.collector import (
    EpisodeBuffer,
    collect_episode,
    derive_episode_seed,
    make_random_policy,
)
from mbrl.experiments.collection.episode_constants import (
    find_dependent_features,
    has_conserved_quantity,
)
from mbrl.experiments.collection.goal_result import GoalResult
from mbrl.experiments.config.goal_parser import read_goals
from mbrl.model import Model
from mbrl.objectives.base import Objective
from mbrl.objectives.goal import ObservationGoal, Waypoints
from mbrl.resolution import LARGE_OFFSET
from mbrl.spaces import Array, Observation
from mbrl.spec import Spec, make_feature_names
from mbrl.storage.run_directory import RunDirectory
from mbrl.tasks import Task
from mbrl.tasks.joint_goals import list_joint_names
from mbrl.validation import require_choice

_RANDOM_EPISODE_COUNT = 5
_MAX_VISITED_STATES = 4096
_MAX_SAMPLING_ATTEMPTS = 20
_MAX_LISTED_MARGINS = 8
_RANDOM_WALK_SEGMENT_COUNT = 20


@dataclass(frozen=True)
class GoalSampler:
    """Selects the goal of each episode, and measures the success of any controller in one way.

    Attributes:
        spec: the features [S] in which goals are defined.
        state_indices: the indices [S] of those features in `Task.state`.
        tracker: the reader of goals, which holds the bound `Goal` terms.
        spread: the standard deviations [S] that scale the objective and the success criterion.
        goals: the candidates. If there are none, the environment provides each goal.
        is_random: whether episodes sample from `goals`, or else cycle through them.
        is_episodic: whether `goals` only name the features, and each goal is the end of a random
            walk from the episode's own initial state. Whatever a reset randomizes, such as a
            target's position, is then the same in the goal and in the episode.
        settings: the JSON values that a result records.
        goal_observation: the goal as a whole observation, for a model that predicts no features.
    """

    spec: Spec
    state_indices: list[int]
    tracker: GoalTracker
    spread: Tensor
    goals: tuple[Any, ...]
    is_random: bool = False
    is_episodic: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    goal_observation: Observation | None = None

    @classmethod
    def from_source(
        cls, source: Any, task: Task, objective: Objective, model: Model | None, run_directory: Any
    ) -> Self:
        """Build the sampler of `source` on the features that `task` observes.

        Args:
            source: a goal, or a list of goals, as `MPC.act` takes them; a dict may name joints.
                Or `"NAME=V,V NAME=V"`, a JSON or NPY file, `"env"`, or `"visited[:NAME,NAME]"`.
            model: the model whose feature names and scales are used, if any.
            run_directory: the run whose states are the visited ones. Without one, they are the
                states of random episodes.
        """
        if not task.system.has_vector:
            raise InputError(
                f"Success at a goal is measured on the state, but {task.name} has only images. "
                "Add the state to its observation dict."
            )
        spec = task.system if model is None or model.spec is None else model.spec
        tracker = GoalTracker(objective.bound(spec, torch.device("cpu")), None)
        if not tracker.goals:
            raise InputError("A goal needs an objective with a mbrl.Goal in it, or no --reward.")
        list_visited = functools.cache(functools.partial(_list_visited_states, task))
        if model is None or (spread := model.spread) is None:
            states = torch.from_numpy(np.concatenate(list_visited(None)))
            encoded_std = encode_angles(states, spec.angles).double().std(0).float()
            spread = compute_feature_scales(encoded_std, spec.angles)
        keyword, feature_names = _split_keyword(source)
        indices, is_episodic = task.feature_indices, False
        if keyword == "visited":
            trajectories = list_visited(run_directory)
            goals = _select_visited_goals(trajectories, spec, feature_names)
            is_episodic = _is_specific_to_episode(task, trajectories, [*goals[0]])
        else:
            goals = () if keyword == "env" else read_goals(source)
        sampler = cls(
            spec, indices, tracker, spread.cpu(), goals, keyword == "visited", is_episodic
        )
        task.reset(seed=0)
        # Reading each goal now reports an invalid one before any episode runs.
        for index in range(1 if sampler.is_random else len(goals) or 1):
            waypoints = sampler._sample_goal(task, 0, index)[1]
        term = tracker.goals[0]
        settings = {
            "source": str(source),
            "reward": term.reward,
            "tolerance": term.tolerance,
            "spread": spread.tolist(),
            "reached": sampler._describe_criterion(task, waypoints[-1]),
        }
        return replace(sampler, settings=settings)

    def select_spread(self, task: Task, model: Model) -> Tensor | None:
        """Return the scales of the features that `model` predicts in `task`, if any."""
        if not _can_predict_features(task, model):
            return None
        return self.spread[self._list_observed_columns(task)]

    def require_compatible(self, task: Task, model: Model) -> None:
        """Raise `InputError` unless each goal can be given to `model`, which observes `task`."""
        if self.is_episodic and not _can_predict_features(task, model):
            return  # It receives the observation at the end of the random walk.
        task.reset(seed=0)
        for index in range(1 if self.is_random else len(self.goals) or 1):
            self._convert_goal(task, model, *self._sample_goal(task, 0, index))

    def run_episode(
        self,
        task: Task,
        mpc: MPC | None,
        seed: int,
        index: int,
        on_step: Callable[[EpisodeBuffer], None] | None = None,
        max_steps: int | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> tuple[EpisodeBuffer, GoalResult]:
        """Run one episode with a goal.

        Args:
            task: the task as the model of `mpc` observes it.
            mpc: the controller, or None for random actions.
            seed: the seed of the episode, and of a sampled goal.
            index: the number of the episode, which selects among given goals.
            on_step, max_steps: as for `collect_episode`.
            context: constant values for `MPC.act`.

        Returns:
            The episode, and whether and when it reached the goal.
        """
        if self.is_episodic:
            state, observation = _run_random_walk(task, seed)
            goals = ({feature: state[self.state_indices[feature]] for feature in self.goals[0]},)
            sampler = replace(
                self, goals=goals, is_random=False, is_episodic=False, goal_observation=observation
            )
            return sampler.run_episode(task, mpc, seed, index, on_step, max_steps, context)
        waypoints, model_goal, is_outside_data = torch.empty(0), None, False

        def select_action(observation: Observation) -> Any:
            nonlocal waypoints, model_goal, is_outside_data
            if not len(waypoints) or not self.goals:  # An environment may move its goal.
                goal, waypoints = self._sample_goal(task, seed, index)
                model_goal = self._convert_goal(task, mpc.model, goal, waypoints) if mpc else None
            if mpc is None:
                return task.action_space.sample()
            action = mpc.act(observation, model_goal, context=context)
            is_outside_data |= bool(mpc.last_aim and mpc.last_aim.outside_data.any())
            return action

        buffer = collect_episode(task, select_action, seed, on_step, max_steps)
        states = torch.from_numpy(
            _select_features(self.state_indices, buffer.states, buffer.observations)
        )
        is_at_waypoint = [self._is_reached(states, waypoint) for waypoint in waypoints]
        has_passed = np.ones_like(is_at_waypoint[0])
        for is_reached in is_at_waypoint:
            has_passed = np.logical_or.accumulate(has_passed & is_reached)
        steps = int(has_passed.argmax()) * task.action_repeat if has_passed[-1] else None
        at_end = bool(has_passed[-1] and is_at_waypoint[-1][-1])
        if not self.goals and task.success is not None:
            # An environment reports success only after a step, so step 1 counts as the start.
            steps, at_end = 0 if task.first_success == 1 else task.first_success, task.success
        return buffer, GoalResult(
            goal=[None if math.isnan(value) else value for value in waypoints[-1].tolist()],
            distance=self.tracker.goals[0].compute_distance(states[:1], waypoints[-1:]).item(),
            steps=steps,
            at_end=at_end,
            outside_data=is_outside_data,
        )

    def _read_state(self, task: Task) -> Tensor:
        """Return the present values [1, S] of the features in which goals are defined."""
        observation = None if task.system.image_shapes else task.get_observation()
        return torch.from_numpy(_select_features(self.state_indices, task.state, observation))[None]

    def _list_observed_columns(self, task: Task) -> list[int]:
        """List the index in `spec` of each feature that `task` observes."""
        columns = {index: column for column, index in enumerate(self.state_indices)}
        return [columns[index] for index in task.feature_indices]

    def _sample_goal(self, task: Task, seed: int, index: int) -> tuple[Any, Tensor]:
        """Return the goal of the episode that is running in `task`, and its waypoints [K, G]."""
        state, rng = self._read_state(task), np.random.default_rng([seed, 3])
        if not self.goals and task.goal is None:
            raise InputError(
                f"{task.name} brings no goal of its own. Pass one, as in --goal "
                f"{self.spec.observation_names[0]}=0 or --goal visited, or pass a --reward."
            )
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            index = int(rng.integers(len(self.goals))) if self.is_random else index
            goal = (
                self.goals[index % len(self.goals)] if self.goals else _get_environment_goal(task)
            )
            goal = self._resolve_joints(task, goal)
            waypoints = self.tracker.read_waypoints(goal, state)[0]
            if not (self.is_random and self._is_reached(state, waypoints[-1])[0]):
                break
        return goal, waypoints

    def _convert_goal(self, task: Task, model: Model, goal: Any, waypoints: Tensor) -> Any:
        """Convert `goal`, whose `waypoints` are [K, G], to the form that `model` takes."""
        predicts_features = _can_predict_features(task, model)
        if not predicts_features and self.goal_observation is not None:
            return self.goal_observation
        columns = self._list_observed_columns(task)
        if predicts_features and columns == list(range(len(self.state_indices))):
            return goal
        is_state = waypoints.shape[1] == len(self.state_indices)
        rows = waypoints[:, columns].numpy() if is_state else np.full((1, 1), math.nan)
        goals: list[Any]
        if predicts_features:
            if np.isnan(rows).all(1).any():
                raise InputError(
                    f"{model.name} observes none of the features that the goal sets. It observes "
                    f"{', '.join(task.system.observation_names)}."
                )
            goals = [{i: x for i, x in enumerate(row) if not math.isnan(x)} for row in rows]
        elif task.system.image_shapes or np.isnan(rows).any():
            raise InputError(
                f"{model.name} takes a whole observation as its goal. Pass --goal "
                "visited[:NAME,NAME] or, for vectors, a goal that sets every feature. Pass any "
                "other image as the goal of MPC.act."
            )
        else:
            goals = list(rows)
        return goals[0] if len(goals) == 1 else Waypoints(*goals)

    def _describe_criterion(self, task: Task, goal: Tensor) -> str:
        """Describe when `goal` [G] counts as reached. It may step `task`, which was just reset."""
        term, state = self.tracker.goals[0], self._read_state(task)[0]
        if not self.goals and "success" in task.step(_get_neutral_action(task))[4]:
            if term.tolerance is not None and term.reward == "dense":
                warnings.warn(
                    f"{task.name} judges its own goals, so tolerance={term.tolerance:g} does not "
                    "affect success.",
                    stacklevel=4,
                )
            return "when the environment says so"
        if term.tolerance is not None:
            return f"within {term.tolerance:g}"
        margins = term.compute_margins(state, goal, self.spread).tolist()
        names = [self.spec.observation_names[i] for i in term.features or range(len(state))]
        if term.embedding is not None:
            names = list(make_feature_names("feature", len(margins)))
        phrases = [
            f"{margin:.2g} in {name}"
            for name, margin in zip(names, margins, strict=True)
            if margin < math.inf
        ]
        suffix = " and so on" if len(phrases) > _MAX_LISTED_MARGINS else ""
        return f"within {', '.join(phrases[:_MAX_LISTED_MARGINS])}{suffix}, as a root mean square"

    def _is_reached(self, states: Tensor, goal: Tensor) -> Array:
        return self.tracker.goals[0].is_reached(states, goal[None], self.spread).numpy()

    def _resolve_joints(self, task: Task, goal: Any) -> Any:
        """Replace the joints that `goal` names by the observation features that they determine."""
        if isinstance(goal, Waypoints):
            return Waypoints(*(self._resolve_joints(task, waypoint) for waypoint in goal.goals))
        physics = getattr(getattr(task, "env", None), "physics", None)
        if physics is None or not isinstance(goal, Mapping):
            return goal
        feature_names = {*self.spec.groups, *self.spec.observation_names}
        joint_names = [name for name in goal if isinstance(name, str) and name not in feature_names]
        for name in joint_names:
            choices = [*self.spec.groups, *list_joint_names(physics), *self.spec.observation_names]
            require_choice("observation feature or joint", name, dict.fromkeys(choices))
        if not joint_names:
            return goal
        pose = task.pose(**{name: goal[name] for name in joint_names})
        system = task.with_observation_of(self.spec).system
        features = dict(zip(system.indices(pose), pose.values(), strict=True))
        return features | {name: value for name, value in goal.items() if name not in joint_names}


def build_goal_sampler(
    source: Any, task: Task, objective: Objective, model: Model, run_directory: Any
) -> GoalSampler:
    """Build the sampler for one `model`. The arguments are those of `GoalSampler.from_source`."""
    return build_shared_goal_sampler(source, objective, [(task, model, run_directory)])


def build_shared_goal_sampler(
    source: Any, objective: Objective, participants: list[tuple[Task, Model, Any]]
) -> GoalSampler:
    """Build one sampler that gives the same goals to several models.

    Args:
        source: as for `GoalSampler.from_source`.
        participants: for each model, the task as it observes it, the model, and its run directory
            or None. The first model that predicts all the features in which the goals are defined
            supplies their names, scales and visited states. Without one, random episodes do.
    """
    full_task = participants[0][0].with_observation()
    views = [
        task.feature_indices if _can_predict_features(task, model) else None
        for task, model, _ in participants
    ]
    is_uniform = all(view == views[0] for view in views) and views[0] is not None
    view = views[0] if is_uniform else full_task.feature_indices
    task, model, run_directory = (
        participants[views.index(view)] if view in views else (full_task, None, None)
    )
    sampler = GoalSampler.from_source(source, task, objective, model, run_directory)
    if None in views and sampler.is_random:  # A model takes its goal as a whole observation.
        sampler = replace(sampler, is_episodic=True)
    for task, model, _ in () if is_uniform else participants:
        sampler.require_compatible(task, model)
    return sampler


def _get_environment_goal(task: Task) -> Any:
    """Return the goal of `task`, whose vectors are in the order of the observation."""
    return task.goal if isinstance(task.goal, Mapping) else ObservationGoal(task.goal)


def _can_predict_features(task: Task, model: Model) -> bool:
    """Return whether `model` takes its goal as features, and not as a whole observation."""
    return model.decodes and task.system.has_vector


def _select_features(indices: list[int], states: Any, observations: Any) -> Array:
    """Select the features at `indices` from `states` [..., S], as float32 unless they are large.

    A view of format version 1 may have flattened pixels, which only `observations` hold.
    """
    if max(indices) >= np.shape(states)[-1]:
        return np.array(observations, np.float32)
    features = np.array(states)[..., indices]
    return features.astype(np.float32 if np.abs(features).max() < LARGE_OFFSET else np.float64)


def _split_keyword(source: Any) -> tuple[str, str]:
    """Split `visited:NAME,NAME` at the colon. Return empty strings unless `source` is text."""
    keyword, _, names = source.partition(":") if isinstance(source, str) else ("", "", "")
    return keyword, names


def _get_neutral_action(task: Task) -> Any:
    """Return the centre of the action bounds or, for discrete actions, the first category."""
    return _decode_action(task, np.mean(task.system.action_bounds or 0, 0))


def _decode_action(task: Task, vector: Array) -> Any:
    """Convert an action `vector` [A] to the form that `Task.step` takes."""
    categories = task.system.action_categories
    return categories.decode(vector) if categories else vector


def _list_visited_states(task: Task, run_directory: Any) -> list[Array]:
    """List the observation vectors [T, S] of each episode of a run, or of random episodes."""
    if run_directory is not None:
        return [episode.vectors for episode in RunDirectory(run_directory).read_episodes()]
    seeds = (derive_episode_seed(0, "train", index) for index in range(_RANDOM_EPISODE_COUNT))
    buffers = (collect_episode(task, make_random_policy(task), seed) for seed in seeds)
    return [_select_features(task.feature_indices, x.states, x.observations) for x in buffers]


def _select_visited_goals(trajectories: list[Array], spec: Spec, names: str) -> tuple[Any, ...]:
    """Select evenly spaced states as goals, in the features of the comma-separated `names`.

    By default a feature that is constant within every episode, such as a target, is unconstrained.
    """
    is_varying = np.any([np.ptp(trajectory, axis=0) for trajectory in trajectories], axis=0)
    indices = spec.indices(names.split(",") if names else np.flatnonzero(is_varying).tolist())
    states = np.concatenate(trajectories)
    rows = states[:: 1 + len(states) // _MAX_VISITED_STATES, indices].tolist()
    return tuple(dict(zip(indices, row, strict=True)) for row in rows)


def _is_specific_to_episode(task: Task, trajectories: list[Array], features: list[int]) -> bool:
    """Return whether values of `features` that one episode visited may be impossible in another."""
    indices = [task.feature_indices[feature] for feature in features]
    if not indices or max(indices) >= len(task.state_spec.observation_names):
        return False
    if has_conserved_quantity([trajectory[:, features] for trajectory in trajectories]):
        return True
    return bool(find_dependent_features(task)[indices].any())


def _run_random_walk(task: Task, seed: int) -> tuple[Array, Observation]:
    """Return the last state and observation of an episode of piecewise constant random actions."""
    state_task, rng = task.with_observation(), np.random.default_rng([seed, 4])  # No rendering.
    state_task.reset(seed=seed)
    assert task.system.action_bounds is not None
    is_done, segment_steps = False, 0.0
    while not is_done:
        if segment_steps <= 0:
            action = _decode_action(task, rng.uniform(*task.system.action_bounds))
            segment_steps = task.episode_steps / _RANDOM_WALK_SEGMENT_COUNT
        *_, terminated, truncated, info = state_task.step(action)
        is_done, segment_steps = terminated or truncated, segment_steps - info["steps"]
    return state_task.state, state_task.with_observation_of(task.system).get_observation()
