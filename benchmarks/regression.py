"""Times the speed benchmarks' workloads alternately with another checkout of this project.

git worktree add ../baseline COMMIT && python benchmarks/regression.py --baseline ../baseline
"""

import math
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ensemble_speed
import mppi_speed
import planet_speed
import sweep
import torch
import tyro
from timing import CallFactory, Worker, time_alternately

Workloads = Iterator[tuple[str, CallFactory]]


def build_call(checkout: Path, factory: CallFactory) -> Callable[[], Any]:
    """Call `factory` with `mbrl` imported from `checkout`."""
    sys.path.insert(0, str(checkout))
    import mbrl

    if not Path(mbrl.__file__).is_relative_to(checkout):
        raise SystemExit(f"Expected mbrl from {checkout}, but imported {mbrl.__file__}.")
    return factory()


def make_mppi_call(population: int, horizon: int, compiled: bool, device: str) -> Callable[[], Any]:
    act = mppi_speed.build_mbrl_controller(population, horizon, compiled, device)
    state = torch.tensor([math.pi, 1.0])
    for _ in range(10):
        act(state)
    return lambda: act(state).cpu()


def make_simulator_call(task_name: str) -> Callable[[], Any]:
    import mbrl
    from mbrl.models import Simulator
    from mbrl.planners import ICEM

    task = mbrl.make_task(task_name, seed=0)
    mpc, observation = mbrl.MPC(Simulator(task), ICEM(horizon=12)), task.reset()[0]
    return lambda: mpc.act(observation)


def list_ensemble_workloads(device: str) -> Workloads:
    for name, workload in ensemble_speed.WORKLOADS.items():
        yield name, partial(ensemble_speed.make_decision_call, "auto", workload, device=device)
    cheetah = ensemble_speed.WORKLOADS["cheetah"]
    yield "150 updates", partial(ensemble_speed.make_fit_call, "mbrl", cheetah, 256, 150, device)


def list_mppi_workloads(device: str) -> Workloads:
    for compiled in (False, True):
        for sizes in mppi_speed.WORKLOADS:
            yield f"{sizes}, {compiled=}", partial(make_mppi_call, *sizes, compiled, device)


def list_planet_workloads(device: str) -> Workloads:
    for name, workload in planet_speed.WORKLOADS.items():
        for job in ("decision", "update"):
            yield f"{name} {job}", partial(planet_speed.make_mbrl_call, workload, job, device)


def list_simulator_workloads(device: str) -> Workloads:
    for name in ("cartpole-swingup", "cheetah-run", "reacher-easy"):
        yield name, partial(make_simulator_call, name)


def list_sweep_workloads(device: str) -> Workloads:
    for part in ("ensembles", "fits", "decisions", "growth", "files"):
        for comparison in sweep.PARTS[part]():
            yield comparison.workload, comparison.mbrl_call


PARTS = {
    "ensemble": list_ensemble_workloads,
    "mppi": list_mppi_workloads,
    "planet": list_planet_workloads,
    "simulator": list_simulator_workloads,
    "sweep": list_sweep_workloads,
}


def main(
    baseline: Path,
    parts: tuple[str, ...] = tuple(PARTS),
    match: str = "",
    turns: int = 7,
    device: str = "cpu",
) -> None:
    """The ratio is this checkout's time divided by the baseline's.

    Args:
        baseline: the directory of the other checkout.
        match: time only the workloads whose name contains this text.
    """
    checkouts = {"baseline": baseline.resolve(), "current": Path(__file__).resolve().parents[1]}
    workers, ratios = {name: Worker() for name in checkouts}, []
    print("| Workload | Baseline, ms | This checkout, ms | Ratio |\n|---|--:|--:|--:|")
    for part in parts:
        for name, factory in PARTS[part](device):
            if match not in name:
                continue
            factories = {key: partial(build_call, path, factory) for key, path in checkouts.items()}
            before, after = time_alternately(factories, turns, workers)[0].values()
            ratios.append(after / before)
            row = (
                f"| {part}: {name} | {1000 * before:.2f} | {1000 * after:.2f} | {ratios[-1]:.3f} |"
            )
            print(row, flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    tyro.cli(main)
