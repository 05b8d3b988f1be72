"""Times every part of the toolkit at irregular sizes, alternately with a peer or a baseline."""

import time
from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import partial
from typing import NamedTuple

import baselines
import ensemble_speed
import numpy as np
import tyro
from ensemble_speed import Workload
from timing import CallFactory, Worker, time_alternately

PEER = "mbrl-lib"


class Comparison(NamedTuple):
    workload: str
    mbrl_call: CallFactory
    baseline: str
    baseline_call: CallFactory


def list_ensembles() -> Iterator[Comparison]:
    """List decisions on ensembles, labelled with the fields of `Workload`."""
    for workload in (
        Workload(2, 1, 96, 31, 1, 5, 2),
        Workload(3, 1, 32, 53, 200, 5, 2),
        Workload(9, 2, 96, 211, 23, 10, 3),
        Workload(24, 6, 300, 101, 11, 5, 3),
        Workload(200, 21, 300, 509, 7, 5, 2),
        Workload(67, 21, 512, 127, 5, 15, 2),
        Workload(11, 3, 96, 61, 13, 5, 2, envs=7),
        Workload(4, 2, 48, 37, 9, 5, 2, envs=256),
    ):
        mbrl_call, baseline_call = (
            partial(ensemble_speed.make_decision_call, x, workload, False) for x in ("auto", PEER)
        )
        yield Comparison(", ".join(map(str, astuple(workload))), mbrl_call, PEER, baseline_call)


def list_fits() -> Iterator[Comparison]:
    for width, batch_size in ((48, 32), (96, 100), (200, 32), (200, 256), (300, 128)):
        workload = replace(ensemble_speed.WORKLOADS["cheetah"], width=width)
        calls = [
            partial(ensemble_speed.make_fit_call, x, workload, batch_size, 150)
            for x in ("mbrl", PEER)
        ]
        yield Comparison(
            f"150 updates, width {width}, batch {batch_size}", calls[0], PEER, calls[1]
        )


def list_decisions() -> Iterator[Comparison]:
    planners = ("RandomShooting", "CEM", "ICEM", "MPPI", "Gradient")
    objectives = ("goal", "tracking", "constraint", "terminal, discount", "smoothness, risk")
    for change in (
        *({"planner": name} for name in planners),
        *({"objective": name} for name in objectives),
        {"model": "recurrent"},
        {"population": 7, "horizon": 1},
        {"population": 10_007, "horizon": 200},
        {"envs": 256},
    ):
        workload, mbrl_call = (
            ", ".join(f"{key} {x}" for key, x in change.items()),
            baselines.make_decision_call,
        )
        yield Comparison(
            workload,
            partial(mbrl_call, **change),
            "bare steps",
            partial(mbrl_call, **change, bare=True),
        )
    for model in ("rssm", "value-latent"):
        mbrl_call, baseline_call = (
            partial(baselines.make_decision_call, model),
            partial(baselines.make_product_call, model),
        )
        yield Comparison(f"model {model}", mbrl_call, "its products", baseline_call)


def list_growth() -> Iterator[Comparison]:
    """List workloads of ten times the size beside the original size."""
    reference = partial(baselines.make_decision_call, "ensemble", "ICEM")
    for name, size in (
        ("population", baselines.PLANS),
        ("horizon", baselines.HORIZON),
        ("envs", 1),
    ):
        yield Comparison(f"10 x {name}", partial(reference, **{name: 10 * size}), "1 x", reference)
    fit = partial(ensemble_speed.make_fit_call, "mbrl", Workload(17, 6, 96, 1, 1, 5, 1), 128)
    yield Comparison("10 x data and updates", partial(fit, 1000), "1 x", partial(fit, 100))
    load = partial(baselines.make_loading_call, suffix=".csv")
    yield Comparison("10 x rows of a log", partial(load, 1_000_030), "1 x", partial(load, 100_003))


def list_files() -> Iterator[Comparison]:
    for suffix in (".csv", ".parquet"):
        load = partial(baselines.make_loading_call, 300_007, suffix)
        yield Comparison(f"300,007 rows of {suffix[1:]}", load, "polars", partial(load, bare=True))


def list_commands() -> Iterator[Comparison]:
    python = partial(baselines.make_command_call, "python", "-c")
    yield Comparison(
        "mbrl --help",
        partial(baselines.make_command_call, "mbrl", "--help"),
        "python",
        partial(python, ""),
    )
    imports = partial(python, "import torch, dm_control.suite")
    run = "mbrl run cartpole-swingup --model simulator --episodes 1 --episode-steps 10"
    yield Comparison(
        "mbrl run, one decision",
        partial(baselines.make_command_call, *run.split()),
        "imports",
        imports,
    )
    yield Comparison(
        "a study",
        baselines.make_study_call,
        "its episodes",
        partial(baselines.make_study_call, bare=True),
    )


def print_latency() -> None:
    """Print the latency of the default cartpole-swingup controller in closed loop."""
    import mbrl
    from mbrl.experiments import train

    task = mbrl.make_task("cartpole-swingup")
    mpc = train(task, steps=2000).controller
    print("| Default cartpole controller | Median, ms | 99th percentile |\n|---|--:|--:|")
    for name in ("as loaded", "after warmup"):
        if name == "after warmup":
            mpc.warmup(task.reset(seed=0)[0])
        seconds = []
        for decision in range(1000):
            if decision % 100 == 0:
                observation = task.reset(seed=decision)[0]
                mpc.reset()
            started = time.perf_counter()
            action = mpc.act(observation)
            seconds.append(time.perf_counter() - started)
            observation = task.step(action)[0]
        print("| {} | {:.1f} | {:.1f} |".format(name, *1000 * np.percentile(seconds, [50, 99])))


PARTS = {
    part.__name__.removeprefix("list_"): part
    for part in (list_ensembles, list_fits, list_decisions, list_growth, list_files, list_commands)
}


def main(parts: tuple[str, ...] = (*PARTS, "latency"), turns: int = 3) -> None:
    """The last column is the baseline's time divided by mbrl's."""
    mbrl_worker, peer_worker = Worker(), Worker()
    for part in (name for name in parts if name != "latency"):
        print(f"| {part} | mbrl, ms | Baseline | ms | Ratio |\n|---|--:|---|--:|--:|")
        for comparison in PARTS[part]():
            factories = {"mbrl": comparison.mbrl_call, "baseline": comparison.baseline_call}
            workers = {
                "mbrl": mbrl_worker,
                "baseline": peer_worker if comparison.baseline == PEER else mbrl_worker,
            }
            mbrl_ms, baseline_ms = (
                1000 * x for x in time_alternately(factories, turns, workers)[0].values()
            )
            line = (
                f"| {comparison.workload} | {mbrl_ms:.1f} | {comparison.baseline} "
                f"| {baseline_ms:.1f} | {baseline_ms / mbrl_ms:.2f} |"
            )
            print(line, flush=True)
        print()
    if "latency" in parts:
        print_latency()


if __name__ == "__main__":
    tyro.cli(main)
