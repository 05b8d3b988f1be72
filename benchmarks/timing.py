"""Timing beside mbrl-lib 0.2.0.

Each contender runs in its own process, because both packages are called `mbrl`. They are timed
alternately, so that background load affects all of them equally.
"""

import contextlib
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

PEER_DIRECTORY = Path(__file__).parents[1] / "build" / "peers"
CallFactory = Callable[[], Callable[[], Any]]


def import_peer() -> None:
    """Make later imports of `mbrl` resolve to mbrl-lib."""
    sys.path.insert(0, str(PEER_DIRECTORY))
    # An editable install would resolve `mbrl.models` before the peer's directory is searched.
    sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]


def build_peer_planner(
    env: Any, population: int, horizon: int, iterations: int, particles: int
) -> Any:
    """Build mbrl-lib's CEM agent on its `ModelEnv`."""
    import omegaconf

    from mbrl import planning

    optimizer = {
        "_target_": "mbrl.planning.CEMOptimizer",
        "num_iterations": iterations,
        "population_size": population,
        "elite_ratio": 0.1,
        "alpha": 0.1,
        "device": str(env.device),
        "return_mean_elites": True,
    }
    low, high = env.action_space.low.tolist(), env.action_space.high.tolist()
    agent = planning.TrajectoryOptimizerAgent(
        omegaconf.OmegaConf.create(optimizer), low, high, horizon
    )
    agent.set_trajectory_eval_fn(
        lambda state, plans: env.evaluate_action_sequences(plans, state, particles)
    )
    return agent


class Worker:
    """A process that builds calls and times them. It exits when this object is deleted."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        context.Process(target=_serve_requests, args=(child_pipe,), daemon=True).start()
        child_pipe.close()

    def run_request(self, name: str, factory: CallFactory | None = None) -> Any:
        """Build the call `name` or, with no `factory`, time it. Return seconds and the peak MB."""
        self.send_request(name, factory)
        return self.receive_result()

    def send_request(self, name: str, factory: CallFactory | None) -> None:
        self._pipe.send((name, factory))

    def receive_result(self) -> Any:
        return self._pipe.recv()


def time_alternately(
    factories: dict[str, CallFactory], turns: int, workers: dict[str, Worker] | None = None
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the median seconds and the peak memory in MB of the call that each factory builds.

    By default each gets a new process, so that the peak memory is its own.
    """
    workers = workers or {name: Worker() for name in factories}
    for name, factory in factories.items():
        workers[name].run_request(name, factory)
    seconds: dict[str, list[float]] = {name: [] for name in factories}
    memory = {}
    for _ in range(turns):
        for name in factories:
            times, memory[name] = workers[name].run_request(name)
            seconds[name] += times
    return {name: statistics.median(times) for name, times in seconds.items()}, memory


def _serve_requests(pipe: Connection) -> None:
    calls = {}
    with contextlib.suppress(EOFError):
        while True:
            name, factory = pipe.recv()
            seconds: list[float] = []
            if factory:
                calls[name] = factory()
            while not factory and sum(seconds) < 0.3:
                started = time.perf_counter()
                calls[name]()
                seconds.append(time.perf_counter() - started)
            unit = 2**20 if sys.platform == "darwin" else 2**10
            pipe.send((seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit))
