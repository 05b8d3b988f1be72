"""Times one MPPI decision on an analytic pendulum, alternately with pytorch-mppi 0.9.1.

Both get the same dynamics, cost, bounds, noise level, population and horizon.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import tyro
from timing import PEER_DIRECTORY
from torch import Tensor

WORKLOADS = ((256, 15), (1000, 30), (8192, 30))  # population, horizon


def predict_state(state: Tensor, action: Tensor) -> Tensor:
    angle, speed = state[:, 0], state[:, 1]
    speed = (speed + 0.05 * (15 * angle.sin() + 3 * action[:, 0])).clamp(-8, 8)
    return torch.stack([angle + 0.05 * speed, speed], dim=1)


def compute_cost(state: Tensor, action: Tensor) -> Tensor:
    angle = (state[:, 0] + math.pi) % (2 * math.pi) - math.pi
    return angle**2 + 0.1 * state[:, 1] ** 2 + 0.001 * action[:, 0] ** 2


def build_mbrl_controller(
    population: int, horizon: int, compiled: bool, device: str = "cpu"
) -> Callable[[Tensor], Any]:
    import mbrl
    from mbrl.models import FunctionModel
    from mbrl.planners import MPPI

    return mbrl.MPC(
        FunctionModel(predict_state),
        MPPI(population=population, horizon=horizon, spread=0.5),
        mbrl.Reward(lambda state, action, next_state: -compute_cost(next_state, action)),
        action_bounds=(-2, 2),
        compile=compiled,
        device=device,
    ).act


def build_peer_controller(
    population: int, horizon: int, compiled: bool, device: str = "cpu"
) -> Callable[[Tensor], Any]:
    sys.path.append(str(PEER_DIRECTORY))
    import pytorch_mppi

    sys.path.remove(str(PEER_DIRECTORY))  # mbrl-lib is there too, and would shadow `mbrl`.
    bound, noise = torch.tensor([2.0], device=device), torch.eye(1, device=device)
    controller = pytorch_mppi.MPPI(
        predict_state,
        compute_cost,
        2,
        noise,
        population,
        horizon,
        device,
        u_min=-bound,
        u_max=bound,
    )
    if compiled:
        controller.compile(dynamic=False)
    return controller.command


def main(turns: int = 20, modes: tuple[str, ...] = ("eager", "compiled")) -> None:
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(
        f"{'mode':10}{'population':>11}{'horizon':>8}{'peer ms':>9}{'mbrl ms':>8}{'speed-up':>10}"
    )
    state = torch.tensor([math.pi, 1.0])
    for mode in modes:
        ratios = []
        for workload in WORKLOADS:
            contenders = [
                build_controller(*workload, mode == "compiled")
                for build_controller in (build_peer_controller, build_mbrl_controller)
            ]
            seconds: list[list[float]] = [[], []]
            for turn in range(-1, turns):  # The first turn compiles and warms up.
                for act, times in zip(contenders, seconds, strict=True):
                    for _ in range(20):
                        started = time.perf_counter()
                        act(state)
                        times += [time.perf_counter() - started] * (turn >= 0)
            peer_ms, mbrl_ms = (1000 * statistics.median(times) for times in seconds)
            ratios.append(peer_ms / mbrl_ms)
            row = "{:10}{:11}{:8}{:9.2f}{:8.2f}{:9.2f}x"
            print(row.format(mode, *workload, peer_ms, mbrl_ms, ratios[-1]), flush=True)
        print(f"{mode}: geometric mean {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    tyro.cli(main)
