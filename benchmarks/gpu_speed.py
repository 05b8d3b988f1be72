"""Times decisions on a GPU, beside mbrl-lib 0.2.0 and the compiled pytorch-mppi 0.9.1.

A decision runs from an observation on the host to its action on the host.
"""

import math
import statistics
from dataclasses import replace
from functools import partial
from typing import Any

import mppi_speed
import numpy as np
import torch
import tyro
from ensemble_speed import WORKLOADS, make_decision_call, make_fit_call
from timing import CallFactory, Worker

ENVIRONMENTS = (64, 1024)


def make_pendulum_call(build_controller: Any, population: int, horizon: int) -> Any:
    act, state = build_controller(population, horizon, True, "cuda"), torch.tensor([math.pi, 1.0])
    for _ in range(10):
        act(state)
    return lambda: act(state).cpu()


def list_contenders() -> list[dict[tuple[str, str], CallFactory]]:
    """List the calls of each worker process, by workload and contender."""
    groups: list[dict[tuple[str, str], CallFactory]] = [{}, {}]
    for name, workload in WORKLOADS.items():
        decide, fit = (
            partial(make_decision_call, device="cuda"),
            partial(make_fit_call, device="cuda"),
        )
        groups[0][name, "peer"] = partial(decide, "mbrl-lib", workload)
        groups.append({(name, "mbrl"): partial(decide, "auto", workload)})
        others = {
            (name, "float32"): partial(decide, "float32", workload),
            (name, "no warmup"): partial(decide, "auto", workload, warm=False),
        }
        batches = {
            (name, str(n)): partial(decide, "auto", replace(workload, envs=n)) for n in ENVIRONMENTS
        }
        groups += [others, batches]
    workload = WORKLOADS["cheetah"]
    groups[0]["fit", "peer"] = partial(fit, "mbrl-lib", workload, 256, 500)
    groups[1]["fit", "mbrl"] = partial(fit, "auto", workload, 256, 500)
    for sizes in mppi_speed.WORKLOADS:
        groups[1][str(sizes), "peer"] = partial(
            make_pendulum_call, mppi_speed.build_peer_controller, *sizes
        )
        groups.append(
            {
                (str(sizes), "mbrl"): partial(
                    make_pendulum_call, mppi_speed.build_mbrl_controller, *sizes
                )
            }
        )
    return groups


def main(turns: int = 3) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    groups = list_contenders()
    workers = {key: worker for group in groups for worker in [Worker()] for key in group}
    for key, factory in (item for group in groups for item in group.items()):
        workers[key].send_request(
            str(key), factory
        )  # They all compile at once, and are timed alone.
    for worker in workers.values():
        worker.receive_result()
    seconds: dict[tuple[str, str], list[float]] = {key: [] for key in workers}
    for _ in range(turns):
        for key in sorted(workers):
            seconds[key] += workers[key].run_request(str(key))[0]
    ms = {key: 1000 * statistics.median(times) for key, times in seconds.items()}

    def format_comparison(name: str) -> str:
        mbrl_ms, p99_ms = ms[name, "mbrl"], 1000 * np.quantile(seconds[name, "mbrl"], 0.99)
        peer_ms = ms[name, "peer"]
        speed_up = peer_ms / mbrl_ms
        return f"| {name} | {peer_ms:.2f} | {mbrl_ms:.3f} | {p99_ms:.3f} | {speed_up:.1f}x |"

    header = "| Peer, ms | mbrl, ms | 99th percentile | Speed-up |"
    print(f"| Workload {header} No warmup, ms | float32, ms | Decisions a second: 1 | 64 | 1,024 |")
    for name in WORKLOADS:
        rates = [1 / ms[name, "mbrl"], *(n / ms[name, str(n)] for n in ENVIRONMENTS)]
        others = f"{ms[name, 'no warmup']:.2f} | {ms[name, 'float32']:.2f} |"
        print(format_comparison(name), others, *(f"{1000 * rate:,.0f} |" for rate in rates))
    print(f"| Pendulum: population, horizon {header}")
    print(*(format_comparison(str(sizes)) for sizes in mppi_speed.WORKLOADS), sep="\n")
    print(
        f"| 500 updates of cheetah's ensemble, batch size 256 {header}\n{format_comparison('fit')}"
    )


if __name__ == "__main__":
    tyro.cli(main)
