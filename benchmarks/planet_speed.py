"""Times an RSSM's decision and training step on 64 x 64 images, beside mbrl-lib's PlaNet.

Both have the same states, widths, batches and search, and convolutions whose stride is their size.
"""

import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import tyro
from timing import build_peer_planner, import_peer, time_alternately

ACTIONS, CHANNELS, EPISODES, STEPS = 6, (32, 64), 5, 100


@dataclass(frozen=True)
class Workload:
    deterministic: int
    stochastic: int
    width: int
    batch_size: int
    length: int
    population: int
    horizon: int
    iterations: int
    updates: int
    """The number of updates in one timed call."""


WORKLOADS = {
    "small": Workload(96, 12, 96, 24, 10, 64, 10, 2, 50),
    "paper": Workload(200, 30, 200, 50, 50, 1000, 12, 10, 3),
}


def make_data() -> tuple[np.ndarray, ...]:
    """Return random frames, actions and rewards."""
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(EPISODES, STEPS + 1, 64, 64, 3), dtype=np.uint8)
    actions = rng.uniform(-1, 1, (EPISODES, STEPS, ACTIONS)).astype(np.float32)
    return frames, actions, rng.random((EPISODES, STEPS), np.float32)


def make_mbrl_call(workload: Workload, job: str, device: str) -> Callable[[], Any]:
    import mbrl
    from mbrl.models import RSSM
    from mbrl.planners import CEM

    names = ("deterministic", "stochastic", "width", "batch_size", "length")
    sizes = {name: getattr(workload, name) for name in names}
    model = RSSM((64, 64, 3), ACTIONS, **sizes, channels=CHANNELS, resolution=64, blur=0).to(device)
    episodes = mbrl.Episodes(map(mbrl.Episode, *make_data(), strict=True))
    if job == "update":
        return lambda: model.fit(episodes, steps=workload.updates)
    planner_settings = {
        name: getattr(workload, name) for name in ("horizon", "population", "iterations")
    }
    planner = CEM(**planner_settings, elites=workload.population // 10)
    mpc = mbrl.MPC(model, planner, action_bounds=(-1, 1), device=device)
    mpc.warmup(image := episodes[0].observations[0])
    return lambda: mpc.act(image)


def make_peer_call(workload: Workload, job: str, device: str) -> Callable[[], Any]:
    import_peer()
    import gymnasium

    from mbrl import models
    from mbrl.types import TransitionBatch

    first, second = CHANNELS
    model = models.PlaNetModel(
        obs_shape=(3, 64, 64),
        obs_encoding_size=workload.width,
        encoder_config=((3, first, 8, 8), (first, second, 2, 2)),
        decoder_config=((second, 4, 4), ((second, first, 2, 2), (first, 3, 8, 8))),
        latent_state_size=workload.stochastic,
        action_size=ACTIONS,
        belief_size=workload.deterministic,
        hidden_size_fcs=workload.width,
        device=device,
    )
    frames, actions, rewards = make_data()
    frames = np.ascontiguousarray(frames.transpose(0, 1, 4, 2, 3))
    optimizer, rng = torch.optim.Adam(model.parameters()), np.random.default_rng(0)

    def update() -> None:
        for _ in range(workload.updates):
            rows = rng.integers(EPISODES, size=(workload.batch_size, 1))
            times = rng.integers(STEPS - workload.length, size=rows.shape) + np.arange(
                workload.length + 1
            )
            observations, batch_actions, batch_rewards = (
                part[rows, times] for part in (frames, actions, rewards)
            )
            terminations = np.zeros_like(batch_rewards, bool)
            # Its loss reads no next observations, so the actions stand in for them.
            model.update(
                TransitionBatch(
                    observations,
                    batch_actions,
                    batch_actions,
                    batch_rewards,
                    terminations,
                    terminations,
                ),
                optimizer,
            )

    spaces = types.SimpleNamespace(
        observation_space=gymnasium.spaces.Box(0, 255, (3, 64, 64)),
        action_space=gymnasium.spaces.Box(-1, 1, (ACTIONS,)),
    )
    env = models.ModelEnv(spaces, model, lambda a, s: s.new_zeros(len(s), 1, dtype=torch.bool))
    agent = build_peer_planner(env, workload.population, workload.horizon, workload.iterations, 1)
    model.update_posterior(frames[0, 0])

    def run_decision() -> None:
        model.update_posterior(frames[0, 1], actions[0, 0])
        agent.act(frames[0, 1])

    return update if job == "update" else run_decision


def main(
    workloads: tuple[str, ...] = tuple(WORKLOADS), turns: int = 5, device: str = "cpu"
) -> None:
    print("| Workload | Call | mbrl-lib, ms | mbrl, ms | Speed-up |\n|---|---|--:|--:|--:|")
    for name in workloads:
        workload = WORKLOADS[name]
        for job, count in (("decision", 1), ("update", workload.updates)):
            factories = {
                make_call.__name__: partial(make_call, workload, job, device)
                for make_call in (make_peer_call, make_mbrl_call)
            }
            peer_ms, mbrl_ms = (
                1000 * x / count for x in time_alternately(factories, turns)[0].values()
            )
            print(
                f"| {name} | {job} | {peer_ms:.2f} | {mbrl_ms:.2f} | {peer_ms / mbrl_ms:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
