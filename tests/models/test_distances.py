"""Hindsight relabelling, `Quasimetric` and `CLearning`."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mbrl
from mbrl.models import CLearning, Quasimetric
from mbrl.models.goals.distance import HindsightSampler

CPU = torch.device("cpu")
DENSITIES = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "densities.py")
make_grid_world, measure_densities = DENSITIES["make_grid_world"], DENSITIES["measure_densities"]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 30))
def test_hindsight_goals_are_later_states_of_the_same_episode(lengths, lag):
    clocks = [100 * index + np.arange(size + 1.0)[:, None] for index, size in enumerate(lengths)]
    episodes = mbrl.Episodes(mbrl.Episode(clock, clock[:-1]) for clock in clocks)
    batch = HindsightSampler(episodes, CPU).sample_batch(np.full(32, lag), np.random.default_rng(0))
    assert torch.equal(batch.future_state - batch.state, batch.lag[:, None])
    assert ((batch.lag >= 1) & (batch.lag <= min(lag, 9))).all()
    is_last = torch.isin(batch.next_state, torch.tensor([x.observations[-1, 0] for x in episodes]))
    assert torch.equal(batch.next_action - batch.action, (~is_last).float())


def test_hindsight_segments_end_at_a_discontinuity_but_not_at_a_switch():
    clock = np.arange(401.0)
    states = np.stack([clock + 1000 * (clock > 100), clock > 300], axis=1)
    sampler = HindsightSampler(mbrl.Episodes([mbrl.Episode(states, states[1:])]), CPU)
    assert sampler.remaining_counts.tolist() == [*range(100, 0, -1), *range(299, 0, -1)]


def test_quasimetric_joins_episodes_and_is_asymmetric():
    """The data has short segments of a line, with a velocity of either 2 or -1."""
    rng = np.random.default_rng(0)
    starts = rng.uniform(0, 24, 200)
    segments = [start + np.arange(4) * velocity for start in starts for velocity in (2, -1)]
    episodes = mbrl.Episodes(
        mbrl.Episode(np.stack([segment, np.full(4, rng.random())], 1), np.zeros((3, 1)))
        for segment in segments
    )
    distance = Quasimetric(episodes.spec, width=32)
    distance.fit(episodes, steps=400)
    # The second feature differs between episodes, but is not controllable.
    left, right = torch.tensor([2.0, 0]), torch.tensor([22.0, 1])
    assert distance(left, right).item() == pytest.approx(10, rel=0.3)
    assert distance(right, left).item() == pytest.approx(20, rel=0.3)


@pytest.mark.parametrize("method", ["monte-carlo", "td"])
def test_c_learning_matches_the_analytic_future_density(method):
    episodes, marginal, futures = make_grid_world(np.random.default_rng(0))
    assert futures.sum(-1) == pytest.approx(1)
    learner = CLearning(episodes.spec, method, width=32)
    learner.fit(episodes, steps=700)
    density_sum, divergence = measure_densities(learner, episodes, marginal, futures)
    assert density_sum == pytest.approx(1, abs=0.1)
    assert divergence < 0.25


def test_goal_conditioned_c_learning_exceeds_the_recorded_policy():
    episodes, marginal, futures = make_grid_world(np.random.default_rng(0))
    learner = CLearning(episodes.spec, "goal-conditioned", discount=0.7, width=32)
    learner.fit(episodes, steps=300)
    # Each goal has its own best policy, so the densities sum to more than 1.
    assert measure_densities(learner, episodes, marginal, futures)[0] > 1.3
    near, far = learner(torch.tensor([[1.0, 2], [4, 4]]), torch.tensor([1.0, 1]))
    assert near < far
