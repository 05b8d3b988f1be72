"""Regenerates OGBench's pointmaze data sets (Park et al. 2025). Only this file reads the map."""

import functools
from pathlib import Path

import gymnasium
import numpy as np

NOISE = 0.5
STITCH_CELLS = 4
SIZES = {"navigate": (1000, 1001), "stitch": (5000, 201)}
"""The number of episodes, and of rows in each."""


def make_data(name: str, file: Path) -> None:
    """Write the set `name`, such as `large-stitch`, in OGBench's layout."""
    maze, kind = name.split("-")
    env = gymnasium.make(f"ogbench:pointmaze-{maze}-v0", terminate_at_goal=False).unwrapped
    cells = [tuple(cell) for cell in np.argwhere(env.maze_map == 0).tolist()]
    rng = np.random.default_rng(0)
    np.random.seed(0)  # noqa: NPY002 - OGBench draws from the global generator.

    @functools.cache
    def get_oracle_subgoal(
        cell: tuple[int, int], goal: tuple[int, int]
    ) -> tuple[np.ndarray, np.ndarray]:
        return env.get_oracle_subgoal(env.ij_to_xy(cell), env.ij_to_xy(goal))

    def sample_cell(candidates: list[tuple[int, int]]) -> tuple[int, int]:
        return candidates[rng.integers(len(candidates))]

    episodes, length = SIZES[kind]
    observations, actions = np.empty((2, episodes, length, 2), np.float32)
    for episode in range(episodes):
        start = sample_cell(cells)
        distant_cells = [
            cell for cell in cells if get_oracle_subgoal(start, start)[1][cell] == STITCH_CELLS
        ]
        goal = sample_cell((distant_cells or [start]) if kind == "stitch" else cells)
        position, _ = env.reset(options={"task_info": {"init_ij": start, "goal_ij": goal}})
        for row, noise in enumerate(rng.normal(0, NOISE, (length, 2))):
            direction = get_oracle_subgoal(env.xy_to_ij(position), goal)[0] - position
            action = (direction / (np.hypot(*direction) + 1e-6) + noise).clip(-1, 1)
            observations[episode, row], actions[episode, row] = position, action
            position, *_, info = env.step(action)
            if info["success"] and kind == "navigate":
                env.set_goal(goal := sample_cell(cells))
    np.savez(
        file,
        observations=observations.reshape(-1, 2),
        actions=actions.reshape(-1, 2),
        terminals=np.arange(1, episodes * length + 1) % length == 0,
    )
