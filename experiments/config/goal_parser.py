"""Parsing of goals from the command line and from files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mbrl.errors import InputError, translate_read_errors
from mbrl.objectives.goal import Waypoints

MAX_FILE_BYTES = 10_000_000


def read_goals(source: Any) -> tuple[Any, ...]:
    """Read the goals of `source`, each in a form that `MPC.act` takes.

    Args:
        source: the text `"NAME=V,V NAME=V"`, a JSON or NPY file, one goal or a list of goals.
            `{"waypoints": [...]}` is one goal.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        is_file = path.suffix.lower() in (".json", ".npy")
        source = _read_goal_file(path) if is_file else _parse_goal_text(str(source))
    return _list_goals(source)


def _read_goal_file(path: Path) -> Any:
    with translate_read_errors(path):
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise InputError(
                f"The goal file {path} is too large: it has {size:,} bytes, and the limit is "
                f"{MAX_FILE_BYTES:,}."
            )
        return np.load(path) if path.suffix.lower() == ".npy" else json.loads(path.read_bytes())


def _parse_goal_text(text: str) -> dict[str, list[float]]:
    assignments = [word.rpartition("=") for word in text.split()]
    try:
        goal = {name: list(map(float, values.split(","))) for name, _, values in assignments}
    except ValueError:
        goal = {}
    if not goal or "" in goal or len(goal) < len(assignments):
        raise InputError(
            f"Cannot read the goal {text!r}. Pass NAME=V,V... with each name once, a .json or "
            ".npy file, visited or env."
        )
    return goal


def _list_goals(value: Any) -> tuple[Any, ...]:
    """Split `value` into goals. A sequence of numbers is a single goal."""
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 1
    has_several_goals = is_sequence and any(
        isinstance(first, Mapping | Waypoints | list | tuple) or np.ndim(first)
        for first in value[:1]
    )
    return tuple(map(_convert_waypoints, value if has_several_goals else [value]))


def _convert_waypoints(goal: Any) -> Any:
    if not isinstance(goal, Mapping) or "waypoints" not in goal:
        return goal
    if len(goal) > 1:
        raise InputError(f"Waypoints stand alone, but this goal has {', '.join(map(str, goal))}.")
    return Waypoints(*_list_goals(goal["waypoints"]))
