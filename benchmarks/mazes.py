"""Goal reaching from logs on OGBench's pointmazes: its five tasks, 20 episodes each.

Fitting sees the log, and the controller its observations and goals. Neither sees the map.
"""

import json
import statistics
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
import tyro
from maze_data import make_data

import mbrl
from mbrl.experiments import fit

TASKS, STEPS = 5, 1000


def count_steps_to_goals(mpc: mbrl.MPC, maze: str, episodes: int, seed: int) -> list[int]:
    """Return the steps that each episode took to its goal, or 0. The episodes run as one batch."""
    np.random.seed(seed)  # noqa: NPY002 - OGBench draws from the global generator.
    envs = [gymnasium.make(f"ogbench:pointmaze-{maze}-v0") for _ in range(episodes)]
    step_counts = []
    for task in range(1, TASKS + 1):
        starts = [env.reset(options={"task_id": task}) for env in envs]
        positions, goals = map(
            np.array, zip(*((x, info["goal"]) for x, info in starts), strict=True)
        )
        steps = np.zeros(episodes, int)
        mpc.reset()
        for step in range(1, STEPS + 1):
            actions = mpc.act(positions, goal=goals)
            for row in np.flatnonzero(steps == 0):
                positions[row], *_, info = envs[row].step(actions[row])
                steps[row] = step * info["success"]
            if steps.all():
                break
        step_counts += steps.tolist()
    return step_counts


def main(
    sets: tuple[str, ...] = ("medium-navigate", "large-navigate", "large-stitch"),
    seeds: tuple[int, ...] = (11, 12, 13),
    distances: tuple[str, ...] = ("quasimetric",),
    episodes: int = 20,
    subgoals: bool = True,
    out: Path = Path("runs/mazes"),
) -> None:
    """Run on one thread, and reuse the results in `out`. The tuning seeds were 100 and up."""
    torch.set_num_threads(1)
    out.mkdir(parents=True, exist_ok=True)

    def run_seed(name: str, distance: str, seed: int) -> dict[str, Any]:
        run_directory = out / f"{name}-{distance}-{seed}"
        file = out / f"{run_directory.name}-{episodes}-{subgoals}.json"
        if not file.exists():
            if not (data := out / f"{name}.npz").exists():
                make_data(name, data)
            started = time.perf_counter()
            fit(data, goals=True, distance=distance, seed=seed, out=run_directory)
            seconds = time.perf_counter() - started
            mpc = mbrl.load(run_directory, **{} if subgoals else {"subgoals": None})
            steps = count_steps_to_goals(mpc, name.split("-")[0], episodes, seed)
            file.write_text(json.dumps({"seconds": seconds, "steps": steps}))
        return json.loads(file.read_text())

    print(
        "| Data | Distance | Success by seed | Median steps | Fitting, s |\n|---|---|---|--:|--:|"
    )
    for name in sets:
        for distance in distances:
            runs = [run_seed(name, distance, seed) for seed in seeds]
            success_rates = ", ".join(
                f"{np.mean(np.array(result['steps']) > 0):.0%}" for result in runs
            )
            steps = statistics.median(
                [x for result in runs for x in result["steps"] if x] or [np.nan]
            )
            seconds = max(result["seconds"] for result in runs)
            print(
                f"| {name} | {distance} | {success_rates} | {steps:.0f} | {seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
