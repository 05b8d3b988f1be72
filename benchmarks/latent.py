"""Measures the latent models' returns with hidden velocities, from pixels and with distractors."""

import functools
import json
import statistics
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
import tyro

import mbrl
from mbrl.experiments import evaluate, explore, train

DISTRACTOR_COUNT = 100


class DistractorEnv(gymnasium.Env[Any, Any]):
    """A suite task whose observation has additional features of standard normal noise."""

    def __init__(self, name: str) -> None:
        self.task = mbrl.make_task(name, action_repeat=1)
        self.action_space, size = self.task.action_space, self.task.system.observation_dim
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size + DISTRACTOR_COUNT,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        return self._append_noise(self.task.reset(seed=seed)[0]), {}

    def step(self, action: Any) -> Any:
        observation, *rest, _ = self.task.step(action)
        return self._append_noise(observation), *rest, {}

    def _append_noise(self, observation: Any) -> Any:
        return np.append(observation, self.np_random.standard_normal(DISTRACTOR_COUNT))


def measure_return(task: Any, steps: int, model: str, out: Path, seed: int, **options: Any) -> Any:
    started = time.process_time()
    train(task, model, steps=steps, seed=seed, out=out, **options)
    return time.process_time() - started, evaluate(task, out, seed=seed).mean


def measure_distracted_return(name: str, model: str, out: Path, seed: int) -> Any:
    task = mbrl.make_task(DistractorEnv(name), action_repeat=mbrl.make_task(name).action_repeat)
    return measure_return(task, 50_000, model, out, seed)


def measure_goal_image_success(model: str, out: Path, seed: int) -> Any:
    """Return the success in percent: the fingertip within a tenth of its 0.48 m range."""
    started = time.process_time()
    explore("reacher-hard", model, steps=20_000, bonus="random", pixels=True, seed=seed, out=out)
    seconds = time.process_time() - started
    goal = {"goal": "visited:to_target", "tolerance": 0.048, "episode_steps": 200}
    evaluation = evaluate("reacher-hard", out, episodes=20, seed=seed, **goal)
    results = (evaluation.attempts, evaluation.random_attempts)
    rates = [rate for result in results for rate in (result.success_at_end, result.success)]
    return seconds, *(100 * rate.share for rate in rates if rate)


FIGURES = {
    "hidden": (
        "rssm",
        functools.partial(measure_return, "cartpole-swingup", 25_000, hide=["velocity"]),
    ),
    "pixels": ("rssm", functools.partial(measure_return, "cartpole-swingup", 50_000, pixels=True)),
    "pixels-cup": ("rssm", functools.partial(measure_return, "cup-catch", 50_000, pixels=True)),
    "walker": ("value-latent", functools.partial(measure_return, "walker-walk", 50_000)),
    "cheetah": ("value-latent", functools.partial(measure_return, "cheetah-run", 50_000)),
    "distracted": ("value-latent", functools.partial(measure_distracted_return, "cheetah-run")),
    "goal-image": ("rssm", measure_goal_image_success),
}


def main(
    figures: tuple[str, ...] = tuple(FIGURES),
    models: tuple[str, ...] = (),
    seeds: tuple[int, ...] = (15, 16, 17),
    out: Path = Path("runs/latent"),
) -> None:
    """Run on one thread, by default with each figure's own model, and reuse the results in `out`.

    For goal-image, each seed lists the success at the end and at any time, and then the same two
    rates for random actions.
    """
    torch.set_num_threads(1)
    print("| Figure | Model | By seed | Mean | Longest, CPU s |\n|---|---|---|--:|--:|")
    for figure in figures:
        default_model, measure = FIGURES[figure]
        for model in models or (default_model,):
            results = []
            for seed in seeds:
                run_directory = out / f"{figure}-{model}-{seed}"
                if not (file := run_directory.with_suffix(".json")).exists():
                    file.write_text(json.dumps(measure(model, run_directory, seed)))
                results.append(json.loads(file.read_text()))
            by_seed = ", ".join("/".join(f"{x:.0f}" for x in result[1:]) for result in results)
            mean, seconds = statistics.fmean(x[1] for x in results), max(x[0] for x in results)
            print(f"| {figure} | {model} | {by_seed} | {mean:.0f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
