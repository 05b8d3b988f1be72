"""Measures the CPU time of every `act` after the first, in long closed loops with default settings.

The controllers are the README's pendulum and the result of `mbrl train cartpole-swingup`.
"""

import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

import mbrl
from mbrl.experiments import train
from mbrl.models import FunctionModel
from mbrl.planners import ICEM

TASK = "cartpole-swingup"
MAX_MILLISECONDS = 50


def predict_state(state: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
    speed = state[:, 1] + 0.05 * (15 * state[:, 0].sin() + 3 * action[:, 0])
    return torch.stack([state[:, 0] + 0.05 * speed, speed], dim=1)


def compute_reward(state: torch.Tensor, action: torch.Tensor, next_state: torch.Tensor) -> Any:
    return next_state[:, 0].cos() - 0.01 * next_state[:, 1] ** 2


def measure_calls(
    name: str, mpc: mbrl.MPC, observation: Any, step: Callable[[Any, Any], Any], call_count: int
) -> float:
    """Print the statistics of a loop, and return its maximum CPU time in milliseconds.

    Args:
        step: `step(observation, action)` returns the next observation.
    """
    milliseconds = np.empty(call_count)
    observation = step(observation, mpc.act(observation))
    initial_collections = gc.get_stats()[-1]["collections"]
    for index in range(call_count):
        start_time = time.process_time()
        action = mpc.act(observation)
        milliseconds[index] = 1000 * (time.process_time() - start_time)
        observation = step(observation, action)
    median, percentile, maximum = np.percentile(milliseconds, [50, 99, 100])
    print(
        f"{name}: {call_count:,} calls, median {median:.2f} ms, 99th percentile "
        f"{percentile:.2f} ms, maximum {maximum:.2f} ms, "
        f"{gc.get_stats()[-1]['collections'] - initial_collections} full garbage collections",
        flush=True,
    )
    return float(maximum)


def measure_pendulum(call_count: int) -> float:
    model, reward = FunctionModel(predict_state), mbrl.Reward(compute_reward)
    mpc = mbrl.MPC(model, ICEM(horizon=25), reward, action_bounds=(-2, 2))
    return measure_calls("pendulum", mpc, torch.tensor([[3.14, 0.0]]), predict_state, call_count)


def measure_cartpole(run_directory: Path, call_count: int) -> float:
    mpc = mbrl.load(run_directory)
    task = mbrl.make_task(TASK, action_repeat=mpc.action_repeat)

    def step_task(_: Any, action: Any) -> Any:
        observation, _, terminated, truncated, _ = task.step(action)
        if terminated or truncated:
            mpc.reset()
            return task.reset()[0]
        return observation

    return measure_calls(TASK, mpc, task.reset(seed=0)[0], step_task, call_count)


def main(calls: int = 100_000, run_directory: Path | None = None, threads: int = 1) -> None:
    """Exit with status 1 if a call takes over 50 ms of CPU time.

    Args:
        calls: the number of timed calls for each controller.
        run_directory: a run of `mbrl train cartpole-swingup`. By default one is trained first.
        threads: torch's threads, whose CPU times add up.
    """
    torch.set_num_threads(threads)
    maxima = [measure_pendulum(calls)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        if run_directory is None:
            run_directory = Path(temporary_directory, "run")
            train(TASK, steps=5000, out=run_directory)  # As in `make demo`.
        maxima.append(measure_cartpole(run_directory, calls))
    if max(maxima) > MAX_MILLISECONDS:
        raise SystemExit(f"The slowest call took {max(maxima):.1f} ms, over {MAX_MILLISECONDS} ms.")


if __name__ == "__main__":
    tyro.cli(main)
