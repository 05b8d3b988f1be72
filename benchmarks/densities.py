"""C-learning beside hindsight Q-learning, on a grid world whose future state densities are known.

A point moves over 5 x 5 cells under a fixed random policy, and is observed with uniform noise of
one cell's width (after Eysenbach et al. 2021). So a cell's probability is also its density.
"""

import itertools
from typing import Any

import numpy as np
import torch
import tyro
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

import mbrl
from mbrl.models import CLearning, HindsightBatch

SIDE, DISCOUNT = 5, 0.9
MOVES = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])
CELLS = np.array([*itertools.product(range(SIDE), repeat=2)])
NEXT = (CELLS[:, None] + MOVES).clip(0, SIDE - 1) @ (SIDE, 1)  # [cell, move]


class HindsightQ(CLearning):
    """The same network as a Q-function of the reward 1[next state = goal]."""

    def __init__(self, spec: mbrl.Spec, random_goals: float, **settings: Any) -> None:
        super().__init__(spec, **settings)
        self.random_goals = random_goals

    def compute_loss(self, batch: HindsightBatch) -> torch.Tensor:
        steps = self._encode_steps(batch.state, batch.action)
        positives = self._encode_goals(batch.next_state)
        negatives = torch.stack([positives.roll(shift, dims=0) for shift in (1, 2, 3)])
        with torch.no_grad():
            next_steps = self._encode_steps(batch.next_state, batch.next_action)
            targets = DISCOUNT * self._compute_logits(next_steps, negatives).sigmoid()
        td_loss = binary_cross_entropy_with_logits(self._compute_logits(steps, negatives), targets)
        relabelled_loss = softplus(-self._compute_logits(steps, positives)).mean()
        return (1 - self.random_goals) * relabelled_loss + self.random_goals * td_loss


def make_grid_world(rng: np.random.Generator) -> tuple[mbrl.Episodes, np.ndarray, np.ndarray]:
    """Return 100 episodes, their marginal [cell] and the future densities [cell, move, cell]."""
    policy = rng.dirichlet(np.ones(len(MOVES)), len(CELLS))
    one_step = np.eye(len(CELLS))[NEXT]
    chain = np.einsum("sa,sat->st", policy, one_step)
    futures = (1 - DISCOUNT) * one_step @ np.linalg.inv(np.eye(len(CELLS)) - DISCOUNT * chain)
    cells, moves = [rng.integers(len(CELLS), size=100)], []
    for _ in range(100):
        moves.append(rng.multinomial(1, policy[cells[-1]]).argmax(1))
        cells.append(NEXT[cells[-1], moves[-1]])
    observations = CELLS[np.transpose(cells)] + rng.uniform(-0.5, 0.5, (100, 101, 2))
    episodes = mbrl.Episodes(
        map(mbrl.Episode, observations, MOVES[np.transpose(moves)], strict=True)
    )
    return episodes, np.bincount(np.ravel(cells[1:]), minlength=len(CELLS)) / 1e4, futures


@torch.no_grad()
def measure_densities(
    learner: CLearning, episodes: mbrl.Episodes, marginal: np.ndarray, futures: np.ndarray
) -> tuple[float, float]:
    """Return the sum of the densities, and their KL divergence from the truth once normalized.

    Both are means over logged steps. Each cell's density is the mean over 16 points in it.
    """
    states, actions = (
        np.concatenate([getattr(episode, field)[:100:10] for episode in episodes])
        for field in ("observations", "actions")
    )
    offsets = np.array([*itertools.product(np.arange(-0.375, 0.5, 0.25), repeat=2)])
    inputs = (states[:, None, None], actions[:, None, None], CELLS[:, None] + offsets)
    logits = learner.log_ratio(*(torch.tensor(part, dtype=torch.float32) for part in inputs))
    ratios = logits.sigmoid() if isinstance(learner, HindsightQ) else logits.exp()
    densities = ratios.mean(-1).numpy() * (marginal + 1e-6)
    sums = densities.sum(1, keepdims=True)
    cells = states.round().clip(0, SIDE - 1).astype(int) @ (SIDE, 1)
    true = futures[cells, (actions @ MOVES.T).argmax(1)].clip(1e-12)
    return float(sums.mean()), float((true * np.log(true * sums / densities)).sum(1).mean())


def main(
    seeds: tuple[int, ...] = (11, 12, 13),
    random_goals: tuple[float, ...] = (0.1, 0.3, 0.5, 0.7, 0.9, 0.95, 0.99),
    updates: int = 2000,
) -> None:
    """Each seed has its own policy, data set and initial weights."""
    torch.set_num_threads(1)
    methods = {f"C-learning, {x}": (CLearning, x) for x in ("monte-carlo", "td")}
    methods |= {f"Q-learning, {x:g} random goals": (HindsightQ, x) for x in random_goals}
    worlds = [make_grid_world(np.random.default_rng(seed)) for seed in seeds]
    print("| Method | Sum of the densities, by seed | KL divergence, by seed | Mean |")
    print("|---|---|---|--:|")
    for name, (kind, setting) in methods.items():
        results = []
        for seed, (episodes, *ground_truth) in zip(seeds, worlds, strict=True):
            learner = kind(episodes.spec, setting, discount=DISCOUNT, width=64, seed=seed)
            learner.fit(episodes, steps=updates)
            results.append(measure_densities(learner, episodes, *ground_truth))
        sums, errors = (", ".join(f"{x:.3f}" for x in column) for column in np.transpose(results))
        print(f"| {name} | {sums} | {errors} | {np.mean(results, 0)[1]:.3f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
