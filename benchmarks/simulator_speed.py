"""Measures the steps a second of `mpc.act` on the simulator, alternately with `mujoco.rollout`.

The bare rollout runs the same plans that the planner scored, from the same state, on as many
threads, and computes no rewards.
"""

import statistics
import time
from typing import Any

import mujoco
import numpy as np
import torch
import tyro
from mujoco.rollout import Rollout

import mbrl
from mbrl.experiments.config.presets import make_simulator_planner
from mbrl.models import Simulator

TASKS = (
    "acrobot-swingup",
    "ball_in_cup-catch",
    "cartpole-swingup",
    "cheetah-run",
    "finger-spin",
    "hopper-hop",
    "humanoid-walk",
    "pendulum-swingup",
    "point_mass-easy",
    "quadruped-walk",
    "reacher-easy",
    "walker-walk",
)


class RecordingSimulator(Simulator):
    plans: list[Any]

    def rollout(self, state: Any, actions: torch.Tensor, noise: Any) -> mbrl.Trajectory:
        self.plans.append(actions)
        return super().rollout(state, actions, noise)


def measure_throughput(name: str, seconds: float) -> tuple[float, float, float]:
    """Return the steps a second of planning and of the bare rollout, and their median ratio."""
    task, threads = mbrl.make_task(name, seed=0), torch.get_num_threads()
    simulator, planner = RecordingSimulator(task), make_simulator_planner(task)
    simulator.plans = []
    mpc, observation = mbrl.MPC(simulator, planner), task.reset()[0]
    physics, state_signature = task.env.physics, mujoco.mjtState.mjSTATE_FULLPHYSICS
    model, substep_count = (
        physics.model.ptr,
        round(task.system.decision_seconds / physics.timestep()),
    )
    pool, datas = Rollout(nthread=threads), [mujoco.MjData(model) for _ in range(threads)]
    state = np.empty(mujoco.mj_stateSize(model, state_signature))
    timings: list[tuple[float, float]] = []
    while len(timings) < 3 or np.sum(timings[1:]) < seconds:
        simulator.plans.clear()
        started = time.perf_counter()
        action = mpc.act(observation)
        planning_seconds = time.perf_counter() - started
        mujoco.mj_getState(model, physics.data.ptr, state, state_signature)
        controls = [
            x[:, 0].transpose(0, 1).double().numpy().repeat(substep_count, 1)
            for x in simulator.plans
        ]
        started = time.perf_counter()
        for control in controls:
            pool.rollout(model, datas, state, control)
        timings.append((planning_seconds, time.perf_counter() - started))
        observation = task.step(action)[0]
    planning_seconds, rollout_seconds = np.array(timings[1:]).T
    steps = planner.budget * planner.horizon * task.action_repeat
    return (
        steps / planning_seconds.mean(),
        steps / rollout_seconds.mean(),
        statistics.median(rollout_seconds / planning_seconds),
    )


def main(tasks: tuple[str, ...] = TASKS, seconds: float = 3.0) -> None:
    print(f"{'task':20}{'planning':>10}{'bare':>10}{'ratio':>7}")
    for name in tasks:
        print(
            "{:20}{:10,.0f}{:10,.0f}{:7.0%}".format(name, *measure_throughput(name, seconds)),
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
