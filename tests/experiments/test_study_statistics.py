"""Tests of confidence intervals, significance tests and the decomposition of regret."""

import numpy as np
import pytest

from mbrl.experiments.studies.regret_decomposition import decompose_regret
from mbrl.experiments.studies.statistics import Curve, estimate_mean


def build_curve(returns, name="model", budget=1):
    """Build a curve from `returns` [seeds, horizons], whose horizons count from 1."""
    rows = [
        {"seed": seed, "horizon": 1 + column, "return": value, "cell": (name, budget, seed, column)}
        for (seed, column), value in np.ndenumerate(returns)
    ]
    return Curve(name, "planner", budget, rows, "return")


def test_horizon_test_has_its_nominal_error_rate_and_finds_real_differences():
    rng = np.random.default_rng(0)
    # The second term is the effect of each seed's initial state.
    noise = rng.normal(size=(400, 3, 5)) + 50 * rng.normal(size=(400, 3, 1))
    assert np.mean([bool(build_curve(table).worse_horizons) for table in noise]) <= 0.05
    curves = [build_curve(table + np.array([0, 0, 8, 7.9, 0])) for table in noise[:50]]
    is_correct = [x.best_horizon in (3, 4) and x.worse_horizons == [1, 2, 5] for x in curves]
    assert np.mean(is_correct) >= 0.95


def test_bootstrap_interval_matches_the_standard_error():
    sample = np.random.default_rng(0).normal(5, 2, 400)
    mean, low, high = estimate_mean(sample)
    assert (mean - low, high - mean) == pytest.approx([1.96 * sample.std() / 20] * 2, rel=0.1)
    assert str(estimate_mean([3.0])) == "3"


def test_regret_is_split_into_the_differences_between_controllers():
    references = [build_curve([[4, 7]], "simulator", 1), build_curve([[6, 10]], "simulator", 4)]
    breakdowns = decompose_regret(
        build_curve([[3, 0]]), references, build_curve([[4, 5]], "reward")
    )
    assert [breakdown.means for breakdown in breakdowns] == [
        {"short sight": 4, "search": 2, "reward error": 0, "model error": 1},
        {"short sight": 0, "search": 3, "reward error": 2, "model error": 5},
    ]
