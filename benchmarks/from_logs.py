"""Control from logs, through `mbrl fit`: a pendulum, the same with a prior, and a lagging arm."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import tyro
from first_minute import run_command

import mbrl

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))


def time_fit(*arguments: object) -> tuple[dict[str, Any], float]:
    started = time.perf_counter()
    return run_command("fit", *arguments), time.perf_counter() - started


def evaluate_pendulum(directory: Path, seed: int, episodes: int, with_prior: bool) -> str:
    from own_function import reward
    from physics_plus_residual import collect_random_episodes, heavy_prior

    rows = [
        [index, *observation, *action]
        for index, episode in enumerate(collect_random_episodes(episodes, seed))
        for observation, action in zip(episode.observations, episode.actions, strict=False)
    ]
    header = "episode,cos,sin,speed,torque"
    np.savetxt(directory / "log.csv", rows, delimiter=",", header=header, comments="")
    arguments = [
        directory / "log.csv",
        "--observations",
        "cos",
        "sin",
        "speed",
        "--actions",
        "torque",
    ]
    arguments += ["--prior", f"{EXAMPLES}/physics_plus_residual.py:heavy_prior"] * with_prior
    metrics, seconds = time_fit(*arguments, "--seed", seed, "--out", directory / "run")

    model = heavy_prior if with_prior else None
    mpc = mbrl.load(directory / "run", model=model, objective=mbrl.Reward(reward))
    envs, returns = gymnasium.make_vec("Pendulum-v1", 50, "sync"), np.zeros(50)
    observations, _ = envs.reset(seed=50 * seed)
    for _ in range(200):
        observations, rewards, *_ = envs.step(mpc.act(observations))
        returns += rewards
    return (
        f"{len(rows)} steps, delay {metrics['delay']}, fitted in {seconds:.1f} s; "
        f"mean return of 50 episodes {returns.mean():.1f}, standard deviation {returns.std():.0f}"
    )


def evaluate_arm(directory: Path, seed: int) -> str:
    from logs_to_controller import arm, measure_final_error, reward, write_logs

    write_logs(directory, 40, seed)
    names = ["--observations", *arm.observation_names, "--actions", *arm.system.action_names]
    metrics, seconds = time_fit(
        *directory.glob("*.csv"), *names, "--seed", seed, "--out", directory / "run"
    )
    mpc = mbrl.load(directory / "run", objective=mbrl.Reward(reward))
    errors = ", ".join(f"{measure_final_error(mpc, 5 * seed + trial):.4f}" for trial in range(5))
    return f"delay {metrics['delay']}, fitted in {seconds:.1f} s; final errors {errors} rad"


def main(
    cases: tuple[str, ...] = ("pendulum", "prior", "arm"), seeds: tuple[int, ...] = (0,)
) -> None:
    runs = {
        "pendulum": lambda directory, seed: evaluate_pendulum(
            directory, seed, 25, with_prior=False
        ),
        "prior": lambda directory, seed: evaluate_pendulum(directory, seed, 5, with_prior=True),
        "arm": evaluate_arm,
    }
    for case in cases:
        for seed in seeds:
            with tempfile.TemporaryDirectory() as directory:
                print(f"{case}, seed {seed}: {runs[case](Path(directory), seed)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
