"""The list of built-in tasks, which `mbrl tasks` prints."""

from typing import Any

from mbrl.experiments.config.factories import build_simulator
from mbrl.tasks import Task, list_suite_names, make_task


def tasks() -> list[dict[str, Any]]:
    """List the tasks of the dm_control suite.

    Returns:
        One dict for each task, with its name (`task`), its dimensions (`observations`, `actions`),
        its default `action_repeat`, and `simulator`: `"batched"` if the simulator computes rewards
        for all plans at once, and `"dm_control"` if it calls dm_control's code for each step.
    """
    return [_describe_task(make_task(name)) for name in list_suite_names()]


def _describe_task(task: Task) -> dict[str, Any]:
    is_batched = getattr(build_simulator(task), "batched", False)
    return {
        "task": task.name,
        "observations": task.system.observation_dim,
        "actions": task.system.action_dim,
        "action_repeat": task.action_repeat,
        "simulator": "batched" if is_batched else "dm_control",
    }
