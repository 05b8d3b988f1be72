"""Times the README's first run as a whole command, and evaluates each saved controller."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tyro


def run_command(*arguments: object) -> dict[str, Any]:
    command_line = [
        str(argument) for argument in (Path(sys.executable).with_name("mbrl"), *arguments, "--json")
    ]
    return json.loads(subprocess.run(command_line, check=True, capture_output=True).stdout)


def main(
    task: str = "cartpole-swingup",
    steps: int = 5000,
    seeds: tuple[int, ...] = (11, 12, 13, 14, 15),
    episodes: int = 5,
    keep: Path | None = None,
) -> None:
    """The tuning seeds were up to 10 and from 100 up. `keep` is a directory for the runs."""
    means = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for seed in seeds:
            out = (keep or Path(temporary_directory)) / f"{task}-{seed}"
            started = time.perf_counter()
            run_command("train", task, "--steps", steps, "--seed", seed, "--out", out)
            seconds = time.perf_counter() - started
            run = run_command("run", task, "--model", out, "--episodes", episodes, "--seed", seed)
            means.append(run["mean"])
            print(
                f"seed {seed}: trained in {seconds:.1f} s; mean return {run['mean']:.1f} "
                f"({min(run['returns']):.0f} to {max(run['returns']):.0f})",
                flush=True,
            )
    print(f"{task} after {steps} steps: {statistics.fmean(means):.1f}")


if __name__ == "__main__":
    tyro.cli(main)
