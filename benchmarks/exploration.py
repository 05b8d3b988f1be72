"""Measures exploration: reward-free goal reaching, a sparse reward, and coverage of a maze."""

import functools
import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from mbrl.experiments import evaluate, explore, train

MAZE, CELL_WIDTH = "gym:ogbench:pointmaze-large-v0", 4.0


def measure_goal_return(
    task: str, steps: int, goal: str, out: Path, seed: int, bonus: Any
) -> float:
    explore(task, steps=steps, bonus=bonus, seed=seed, out=out)
    return evaluate(task, out, goal=goal, seed=seed).mean


def measure_sparse_return(out: Path, seed: int, bonus: Any) -> float:
    task = "cartpole-swingup-sparse"
    train(task, steps=25_000, bonus=None if bonus == "none" else bonus, seed=seed, out=out)
    return evaluate(task, out, seed=seed).mean


def count_visited_cells(out: Path, seed: int, bonus: Any) -> float:
    episodes = explore(MAZE, steps=20_000, bonus=bonus, seed=seed, out=out).episodes
    positions = np.concatenate([episode.observations for episode in episodes])
    return len(np.unique((positions / CELL_WIDTH).round(), axis=0))


FIGURES = {
    "reacher": functools.partial(measure_goal_return, "reacher-hard", 10_000, "to_target=0,0"),
    "cartpole": functools.partial(
        measure_goal_return, "cartpole-swingup", 20_000, "position=0,1,0"
    ),
    "sparse": measure_sparse_return,
    "maze": count_visited_cells,
}


def main(
    figures: tuple[str, ...] = tuple(FIGURES),
    bonuses: tuple[str, ...] = ("disagreement",),
    seeds: tuple[int, ...] = (11, 12, 13),
    out: Path = Path("runs/exploration"),
) -> None:
    """Run on one thread, and reuse the results in `out`. The defaults were tuned on other seeds."""
    torch.set_num_threads(1)
    print("| Figure | Bonus | By seed | Mean |\n|---|---|---|--:|")
    for figure in figures:
        for bonus in bonuses:
            results = []
            for seed in seeds:
                run_directory = out / f"{figure}-{bonus}-{seed}"
                if not (file := run_directory.with_suffix(".json")).exists():
                    file.write_text(json.dumps(FIGURES[figure](run_directory, seed, bonus)))
                results.append(json.loads(file.read_text()))
            by_seed = ", ".join(f"{result:.0f}" for result in results)
            print(
                f"| {figure} | {bonus} | {by_seed} | {statistics.fmean(results):.0f} |", flush=True
            )


if __name__ == "__main__":
    tyro.cli(main)
