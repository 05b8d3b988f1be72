"""The names and default action repeats of the dm_control suite."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

from mbrl.tasks.dm_control_task import DmControlTask
from mbrl.tasks.rendering import require_dm_control
from mbrl.validation import require_choice

# Decisions of 40 to 80 ms suit most domains.
_DEFAULT_ACTION_REPEAT = 2
_ACTION_REPEATS = {
    "acrobot": 8,
    "ball_in_cup": 4,
    "cartpole": 10,
    "cheetah": 5,
    "finger": 1,  # Its spinner turns half a radian in 20 ms.
    "pendulum": 4,
    "point_mass": 4,
    "reacher": 4,
}
_MAX_PIXEL_ACTION_REPEAT = 5
"""A model cannot learn motion from a few frames that are far apart in time."""


def _import_suite() -> Any:
    require_dm_control()
    from dm_control import suite

    return suite


def list_suite_names() -> list[str]:
    """List every task of the suite as `domain-task`."""
    return [f"{domain}-{task}" for domain, task in _import_suite().ALL_TASKS]


def parse_name(name: str) -> tuple[str, str]:
    """Split `name` into domain and task. It may differ in case, and in `-` against `_`."""
    names = list_suite_names()
    spellings = {suite_name.replace("_", "-").lower(): suite_name for suite_name in names}
    spellings["cup-catch"] = "ball_in_cup-catch"
    name = spellings.get(name.replace("_", "-").lower(), name)
    require_choice("task", name, names)
    domain, task = name.split("-")
    return domain, task


def load_suite_task(
    name: str, seed: int | None, action_repeat: int | None, episode_steps: int | None, pixels: bool
) -> DmControlTask:
    """Load a task of the suite. `pixels` affects only the default action repeat."""
    domain, task = parse_name(name)
    logger = logging.getLogger("absl")
    logger.addFilter(_is_actionable)
    try:
        # Task enforces the time limit, because dm_control silently resets after its own.
        # lqr samples its model from `random`, and must be the same system under every seed.
        env = _import_suite().load(domain, task, {"time_limit": math.inf, "random": 0})
    finally:
        logger.removeFilter(_is_actionable)
    env.task.random.seed(seed)
    if task == "escape":
        _skip_terrain_upload(env.physics)
    if action_repeat is None:
        action_repeat = _ACTION_REPEATS.get(domain, _DEFAULT_ACTION_REPEAT)
        if pixels:
            action_repeat = min(action_repeat, _MAX_PIXEL_ACTION_REPEAT)
    return DmControlTask(f"{domain}-{task}", env, action_repeat, seed, episode_steps)


def _is_actionable(record: logging.LogRecord) -> bool:
    """Reject deprecation warnings about dm_control's own files, which users cannot change."""
    return "deprecated" not in record.getMessage()


def _skip_terrain_upload(physics: Any) -> None:
    """Prevent quadruped-escape's reset from opening a GL context only to upload its terrain."""
    base_class: Any = type(physics)

    class Physics(base_class):  # type: ignore[misc]
        is_resetting = False

        @property
        def contexts(self) -> Any:
            return self._contexts if self.is_resetting else super().contexts

        @contextlib.contextmanager
        def reset_context(self) -> Iterator[Any]:
            with super().reset_context():
                self.is_resetting = True
                yield self
                self.is_resetting = False

    physics.__class__ = Physics
