"""Times `Episodes.load` and measures its peak memory: python benchmarks/log_loading.py

Each log is loaded by a new process, so that its peak is its own.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import mbrl

OBSERVATIONS, ACTIONS = [f"q{i}" for i in range(8)], ["u0", "u1"]
SIZES = [(100_000, 1_000), (1_000_000, 1_000), (100_000, 5), (1_000_000, 5)]
SUFFIXES = (".csv", ".parquet")


def write_log(stem: Path, rows: int, episode_rows: int) -> None:
    rng = np.random.default_rng(0)
    episode, step = np.divmod(np.arange(rows), episode_rows)
    values = {name: rng.standard_normal(rows) for name in (*OBSERVATIONS, *ACTIONS, "reward")}
    frame = pl.DataFrame({"episode": episode, "time": step * 0.02, **values})
    frame.write_csv(stem.with_suffix(".csv"), float_precision=6)
    frame.write_parquet(stem.with_suffix(".parquet"))


def measure_loading(path: Path) -> tuple[int, float, float]:
    """Return the transition count, the seconds, and the process's peak memory in MB."""
    start = time.perf_counter()
    episodes = mbrl.Episodes.load(path, observations=OBSERVATIONS, actions=ACTIONS)
    seconds = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    return episodes.transitions, seconds, peak


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    print("| Format | Rows | Episodes | File, MB | Seconds | Peak memory, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        stem = Path(directory) / "log"
        for rows, episode_rows in SIZES:
            # A child starts with its parent's peak, so the parent holds no log.
            run_in_subprocess(write_log, stem, rows, episode_rows)
            for path in map(stem.with_suffix, SUFFIXES):
                transitions, seconds, peak = run_in_subprocess(measure_loading, path)
                assert transitions == rows - rows // episode_rows
                print(
                    f"| {path.suffix[1:]} | {rows:,} | {rows // episode_rows:,} "
                    f"| {path.stat().st_size / 1e6:.0f} | {seconds:.2f} | {peak:.0f} |"
                )


if __name__ == "__main__":
    main()
