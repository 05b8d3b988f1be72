"""Adapters that turn environments into tasks, and `make_task`.

- `base`: `Task`, with the action repeat and the time limit.
- `views`: the features and images that a task lets a model observe.
- `gymnasium_task`: the adapter for Gymnasium.
- `gymnasium_wrappers`: the effect of its wrappers on timing, action bounds, goals and seeding.
- `legacy_gym`: the API of Gym before 0.26.
- `dm_control_task`: the adapter for dm_control.
- `dm_control_suite`: the names and default action repeats of the dm_control suite.
- `mjcf_task`: a MuJoCo XML file as a task.
- `periodic_joints`: detection of the hinges of such a file that are angles.
- `joint_goals`: conversion of joint positions to goal observations.
- `layers`: inspection of the wrappers around an environment.
- `copying`: copying and pickling of environments.
- `physics_state`: MuJoCo's integration state as a vector.
- `rendering`: selection of the OpenGL backend, and rendering.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from mbrl.errors import InputError
from mbrl.objectives.base import Objective
from mbrl.objectives.terms import NO_REWARD, Reward
from mbrl.tasks.base import Task
from mbrl.tasks.dm_control_suite import list_suite_names, load_suite_task
from mbrl.tasks.dm_control_task import DmControlTask
from mbrl.tasks.gymnasium_task import GymnasiumTask, make_env
from mbrl.tasks.layers import is_environment, list_layers
from mbrl.tasks.legacy_gym import GymAdapter
from mbrl.tasks.rendering import load_triton, require_dm_control

__all__ = ["Task", "is_mjcf_file", "list_suite_names", "make_task"]


def is_mjcf_file(source: object) -> bool:
    """Return whether `source` is the path of a MuJoCo XML file."""
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(".xml")


def make_task(
    source: Any,
    *,
    seed: int | None = None,
    action_repeat: int | None = None,
    episode_steps: int | None = None,
    reward: Callable[..., Any] | Objective | None = None,
    hide: Sequence[str | int] | None = None,
    pixels: bool | int = False,
    observe: Sequence[str | int] | None = None,
) -> Task:
    """Build a Gymnasium environment with named observations, whose step is one decision.

    Args:
        source: a task of the dm_control suite such as `cartpole-swingup`, `gym:[MODULE:]ID`, a
            MuJoCo XML file, or a Gymnasium, Gym or dm_control environment with any wrappers.
        seed: the seed of the first episode and of `action_space`.
        action_repeat: the number of environment steps in one decision; by default the task's.
        episode_steps: the number of environment steps after which an episode is truncated.
        reward: for a MuJoCo file, `fn(state, action, next_state)`, or an objective whose first
            `Reward` is used.
        hide: the features or groups to remove from the observation, such as `velocity`.
        pixels: True to observe a rendered 64 x 64 image in place of the features, or the side
            length of that image. An environment that observes images passes them on with its
            features and is never rendered; a side length resizes them.
        observe: the features or groups to keep beside the images, in the state's order.

    Returns:
        The task. It observes a float64 vector [S], a uint8 image [height, width, channels], or a
        dict with each image under its name (`"pixels"` if rendered) and the vector as `"vector"`.
    """
    load_triton()
    if is_mjcf_file(source):
        task = _load_mjcf_task(source, reward, seed, action_repeat, episode_steps)
    elif reward is not None:
        raise InputError(
            "reward= is only for MuJoCo files; this task has a reward of its own. "
            "Pass yours to the MPC, as Reward(fn)."
        )
    elif not isinstance(source, str):
        task = _wrap_environment(source, seed, action_repeat, episode_steps)
    elif source.startswith("gym:"):
        env = make_env(source.removeprefix("gym:"), episode_steps)
        task = _wrap_environment(env, seed, action_repeat, episode_steps)
    else:
        task = load_suite_task(source, seed, action_repeat, episode_steps, bool(pixels))
    return task.with_observation(hide, pixels, observe)


def _load_mjcf_task(
    path: Any, reward: Any, seed: int | None, action_repeat: int | None, episode_steps: int | None
) -> Task:
    objective = reward if isinstance(reward, Objective) else Reward(reward)
    functions = (
        term.fn for term in objective.iterate_terms() if isinstance(term, Reward) and term.fn
    )
    function = next(functions, NO_REWARD.fn if "goal" in objective.needs else None)
    if function is None:
        raise InputError(
            f"{path} needs a goal or a reward function: --reward FILE.py:NAME, or reward=fn."
        )
    require_dm_control()
    from mbrl.tasks.mjcf_task import MjcfTask

    return MjcfTask(Path(path).expanduser(), function, seed, action_repeat, episode_steps)


def _wrap_environment(
    env: Any, seed: int | None, action_repeat: int | None, episode_steps: int | None
) -> Task:
    action_repeat = 1 if action_repeat is None else action_repeat
    if isinstance(env, gymnasium.Env):
        if isinstance(env.unwrapped, Task):
            raise InputError(
                "source is a task already. Use it without make_task and without wrappers; "
                "task.with_observation(hide, pixels, observe) changes what it observes."
            )
        return GymnasiumTask(env, seed, action_repeat, episode_steps)
    if hasattr(env, "num_envs"):
        raise InputError(
            f"source is the vector environment {type(env).__name__}, which resets its environments "
            "by itself. Pass one environment; to run several with one controller, call make_task "
            "for each and pass the tasks to collect_episodes."
        )
    if not is_environment(env):
        raise InputError(f"source must be a task's name, a file or an environment, not {env!r}.")
    if hasattr(env, "observation_space") and hasattr(env, "action_space"):
        return GymnasiumTask(GymAdapter(env), seed, action_repeat, episode_steps)
    if not hasattr(unwrapped := list_layers(env)[-1], "physics"):
        raise InputError(
            f"source is the dm_env environment {type(unwrapped).__name__}, which has no physics. "
            "Only those of dm_control are supported; wrap another as a Gymnasium environment."
        )
    return DmControlTask(type(unwrapped.task).__name__, env, action_repeat, seed, episode_steps)
