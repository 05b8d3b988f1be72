"""Use approximate physics as a prior. Only its residual is learned, which needs little data."""

import functools

import gymnasium
import numpy as np
from own_function import dynamics, reward

import mbrl
from mbrl.experiments import evaluate, fit

heavy_prior = functools.partial(dynamics, mass=1.3)


def collect_random_episodes(count, seed=0):
    """Return `count` episodes of 200 uniformly random actions."""
    env, rng, episodes = gymnasium.make("Pendulum-v1"), np.random.default_rng(seed), []
    for _ in range(count):
        actions = rng.uniform(-2, 2, (200, 1))
        first_observation, _ = env.reset(seed=int(rng.integers(2**31)))
        episodes.append(
            mbrl.Episode([first_observation] + [env.step(a)[0] for a in actions], actions)
        )
    return mbrl.Episodes(episodes)


if __name__ == "__main__":
    fit_result = fit(collect_random_episodes(5), prior=heavy_prior, delay=0, updates=500)
    result = evaluate("gym:Pendulum-v1", fit_result.model, reward=reward, episodes=2)
    print(f"Mean return, where random actions get -1200: {result.mean:.0f}")
