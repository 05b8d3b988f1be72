"""Explores walker without rewards, and then gives it ten poses as goals."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

import mbrl
from mbrl.experiments import evaluate, explore, fit

TASK = "walker-walk"
TOLERANCE = 0.8
"""Over the height and the seven bodies' directions: about 0.3 rad for each body."""

# The torso's pitch, then hip, knee and ankle of the right leg and, where it differs, the left.
POSES = {
    "standing": (0, (0, 0, 0)),
    "crouching": (0.3, (1.2, -1.5, 0.6)),
    "kneeling": (0, (0, -1.85, -0.78)),
    "on one knee": (0, (1.6, -1.6, 0), (0, -1.85, -0.78)),
    "sitting": (0, (1.57, 0, 0)),
    "on its back": (-1.57, (0, 0, 0)),
    "on its back, legs up": (-1.57, (1.57, 0, 0)),
    "on its back, knees bent": (-1.57, (1.0, -1.9, -0.67)),
    "on its front": (1.57, (0, -0.25, -0.78)),
    "on its front, shins up": (1.57, (0, -1.57, 0)),
}


def compute_resting_pose(
    pitch: float, right: tuple[float, ...], left: Any = None
) -> dict[str, Any]:
    """Return the goal of a pose after it rests on the floor for two seconds with held joints."""
    task: Any = mbrl.make_task(TASK)
    physics, joints = task.env.physics, np.array([*right, *(left or right)], float)
    physics.reset()
    physics.data.qpos[2:] = (pitch, *joints)
    while not physics.data.ncon:
        physics.named.data.qpos["rootz"] -= 0.002
        physics.forward()
    for _ in range(round(2 / physics.timestep())):
        physics.set_control(20 * (joints - physics.data.qpos[3:]) - 0.05 * physics.data.qvel[3:])
        physics.step()
    if np.abs(physics.data.qpos[2:] - (pitch, *joints)).max() > 0.25:
        raise SystemExit(f"The pose {pitch, right} is not stable: {physics.data.qpos[2:]}.")
    observation = task.env.task.get_observation(physics)
    return {name: observation[name] for name in ("orientations", "height")}


def main(
    seed: int = 12,
    steps: int = 50_000,
    episodes: int = 3,
    episode_steps: int = 300,
    models: tuple[str, ...] = ("guided", "simulator"),
    simulator_budget: int = 80,
    out: Path = Path("runs/poses"),
) -> None:
    """Print the number of episodes that reached each pose, and that ended in it.

    `explored` is the run of `explore`, and `guided` that of `fit --goals` on its episodes.
    """
    torch.set_num_threads(1)
    goals = {name: compute_resting_pose(*pose) for name, pose in POSES.items()}
    options = {"tolerance": TOLERANCE, "episodes": episodes, "episode_steps": episode_steps}
    runs = {name: out / f"{name}-{seed}" for name in ("explored", "guided")}
    if runs.keys() & set(models):
        explore(TASK, steps=steps, seed=seed, out=runs["explored"])
    if "guided" in models:
        fit(runs["explored"], runs["explored"], goals=True, seed=seed, out=runs["guided"])
    print(f"| Pose | {' | '.join(models)} | random |\n|---|{'--:|' * (len(models) + 1)}")
    success_rates = []
    for index, (name, goal) in enumerate(goals.items()):
        results = []
        for model in models:
            source = {"model": runs.get(model)}
            if model == "simulator":
                source = {"model": model, "budget": simulator_budget}
            evaluation = evaluate(TASK, **source, goal=goal, seed=100 * seed + index, **options)
            results.append(evaluation.attempts)
        results.append(evaluation.random_attempts)
        counts = [
            (sum(x.reached for x in result), sum(x.at_end for x in result)) for result in results
        ]
        success_rates.append([reached / episodes for reached, _ in counts])
        print(f"| {name} | {' | '.join('{}, {}'.format(*x) for x in counts)} |", flush=True)
    pose_counts = (
        sum(rate > 0.5 for rate in column) for column in zip(*success_rates, strict=True)
    )
    print(f"| Poses reached in most episodes | {' | '.join(map(str, pose_counts))} |")


if __name__ == "__main__":
    tyro.cli(main)
