"""Trains with the defaults on tasks of dm_control, and evaluates each saved controller.

Each run has one thread, and runs execute in parallel on all cores or on a cluster. Finished runs in
`out` are not repeated.
"""

import csv
import functools
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import tyro

from mbrl.experiments import evaluate, train
from mbrl.experiments.parallel.executors import Failure, open_executor
from mbrl.experiments.reporting.plot_style import COLORS, create_figure, set_axis_labels

TASKS = (
    "cartpole-swingup",
    "reacher-hard",
    "cup-catch",
    "finger-spin",
    "cheetah-run",
    "walker-walk",
)


def train_and_evaluate(
    job: tuple[str, int], steps: int, episodes: int, keep: Path | None
) -> dict[str, Any]:
    task, seed = job
    with tempfile.TemporaryDirectory() as temporary_directory:
        out, started = (keep or Path(temporary_directory)) / f"{task}-{seed}", time.perf_counter()
        training = train(task, steps=steps, seed=seed, out=out)
        seconds = time.perf_counter() - started
        return {
            "seconds": seconds,
            "action_repeat": training.controller.action_repeat,
            "curve": [(row["env_steps"], row["return"]) for row in training.metrics],
            "returns": evaluate(task, out, episodes=episodes, seed=seed).returns,
        }


def plot_curves(results: dict[str, list[dict[str, Any]]], steps: int, file: Path) -> None:
    with Path(__file__).with_name("published.csv").open() as text:
        published = list(csv.DictReader(text))
    columns = min(3, len(results))
    rows = -(-len(results) // columns)
    figure, handles = create_figure(max(3.4 * columns, 8), 2.6 * rows + 0.6), {}
    methods = list(dict.fromkeys(row["method"] for row in published))
    for index, (task, runs) in enumerate(results.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for method in methods:
            points = sorted(
                (float(row["env_steps"]) / 1000, float(row["mean_return"]))
                for row in published
                if (row["task"], row["method"]) == (task, method)
            )
            if points:
                axes.plot(*zip(*points, strict=True), ".-", color="0.6", lw=0.7, label="published")
        for run in runs:
            x, y = zip(*run["curve"], strict=True)
            axes.plot(
                [value / 1000 for value in x], y, color=COLORS[0], lw=1, label="mbrl, exploring"
            )
            final = statistics.fmean(run["returns"])
            axes.plot(steps / 1000, final, "o", color=COLORS[1], label="mbrl, evaluated")
        axes.set(xlim=(0, 102), ylim=(0, 1030))
        set_axis_labels(
            axes, task, "Environment steps, thousands", "Return" * (index % columns == 0)
        )
        handles.update(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(file)


def main(
    tasks: tuple[str, ...] = TASKS,
    steps: int = 25_000,
    seeds: tuple[int, ...] = (13, 14, 15),
    episodes: int = 10,
    out: Path = Path("runs/learning"),
    keep_runs: bool = False,
    workers: int | None = None,
    cluster: str | None = None,
) -> None:
    """The defaults were tuned on seeds up to 12 and from 100 up."""

    def get_result_path(task: str, seed: int) -> Path:
        return out / f"{task}-{seed}-{steps}-{episodes}.json"

    out.mkdir(parents=True, exist_ok=True)
    missing = [
        (task, seed) for seed in seeds for task in tasks if not get_result_path(task, seed).exists()
    ]
    run_job = functools.partial(
        train_and_evaluate, steps=steps, episodes=episodes, keep=out if keep_runs else None
    )
    with open_executor(workers, cluster) as executor:
        for job, result in executor.run(run_job, missing):
            if isinstance(result, Failure):
                raise SystemExit(f"{job} failed: {result.message}")
            get_result_path(*job).write_text(json.dumps(result))
            print(*job, f"{statistics.fmean(result['returns']):.0f}", flush=True)

    results = {
        task: [json.loads(get_result_path(task, seed).read_text()) for seed in seeds]
        for task in tasks
    }
    print("| Task | Action repeat | Seeds | Mean | Seconds |\n|---|--:|---|--:|--:|")
    means = []
    for task, runs in results.items():
        seed_means = [statistics.fmean(run["returns"]) for run in runs]
        by_seed = ", ".join(f"{value:.0f}" for value in seed_means)
        means.append(statistics.fmean(seed_means))
        print(
            f"| {task} | {runs[0]['action_repeat']} | {by_seed} "
            f"| {means[-1]:.0f} | {max(run['seconds'] for run in runs):.0f} |"
        )
    print(f"Mean of the tasks: {statistics.fmean(means):.0f}. Curves: {out / 'curves.png'}")
    plot_curves(results, steps, out / "curves.png")


if __name__ == "__main__":
    tyro.cli(main)
