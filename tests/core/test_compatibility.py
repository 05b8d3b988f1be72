"""Requests that exceed a size limit are refused, and large ones within the limits run."""

import numpy as np
import pytest
import torch
from fixtures.systems import compute_distance_reward, make_controller

import mbrl
from mbrl.models import RSSM, Ensemble
from mbrl.planners import CEM, ICEM


@pytest.mark.parametrize(
    ("make_request", "message"),
    [
        (lambda: make_controller(CEM(population=10**9)).act([0.0]), "1000000000 plans"),
        (
            lambda: make_controller(CEM(horizon=9000)).act(np.zeros((10**5, 1))),
            "100000 environments",
        ),
        (lambda: CEM(horizon=10**9), "horizon is 1,000,000,000, and the limit is 10,000"),
        (lambda: ICEM(iterations=10**9), "iterations is 1,000,000,000"),
        (lambda: CEM().with_budget(10**30), "budget is"),
        (lambda: Ensemble(2, 1, hidden=(10**6, 10**6)), "5 members x 1000010000000 weights"),
        (lambda: Ensemble(2, 1, particles=10**9), "particles is"),
        (
            lambda: Ensemble(10**9, 1),
            "1000000000 (entries|features)|observation_dim is 1,000,000,000",
        ),
        (lambda: RSSM(2, 1, deterministic=10**6), "deterministic is"),
    ],
)
def test_size_above_limit_raises(make_request, message):
    with pytest.raises(mbrl.InputError, match=message):
        make_request()


@pytest.mark.parametrize(
    ("latent_dim", "cache_size", "message"),
    [(10**9, 1, "1000000001 features"), (1, 10**10, "10000000001 state values")],
)
def test_size_limits_use_the_model_state(latent_dim, cache_size, message):
    class LargeModel(mbrl.Model):
        provides = frozenset({"rewards"})

        def start(self, observation):
            return observation.expand(-1, latent_dim), observation.expand(-1, cache_size)

    with pytest.raises(mbrl.InputError, match=message):
        mbrl.MPC(LargeModel(), CEM(horizon=3), action_bounds=(-1, 1)).act(torch.zeros(1))


def test_untrained_ensemble_plans_at_a_long_horizon():
    model = Ensemble(3, 1, hidden=(32,) * 4, particles=5)
    objective = mbrl.Reward(compute_distance_reward)
    mpc = mbrl.MPC(model, CEM(horizon=300, population=4), objective, action_bounds=(-1, 1))
    assert np.isfinite(mpc.act(np.zeros(3)))
