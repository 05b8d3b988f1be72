"""The built-in planners, with continuous actions."""

from dataclasses import fields, replace

import numpy as np
import pytest
import scipy.linalg
import torch
from fixtures.systems import SEARCHES, compute_distance_reward, make_controller
from hypothesis import given
from hypothesis import strategies as st

import mbrl
from mbrl.planners import CEM, ICEM, MPPI, Gradient, RandomShooting


@pytest.mark.parametrize(
    ("planner", "tolerance"),
    [
        (RandomShooting(horizon=2, population=20_000), 0.05),
        (CEM(horizon=6, population=400, iterations=20, elites=40), 0.01),
        (ICEM(horizon=6, population=400, iterations=20, elites=40, beta=0.5, decay=1), 0.01),
        (MPPI(horizon=6, population=4000, iterations=20, spread=0.1), 0.03),
        (Gradient(horizon=6, population=2, iterations=150), 0.005),
    ],
)
def test_plans_match_the_riccati_solution(planner, tolerance):
    a, b = np.array([[1, 0.3], [0, 1]]), np.array([[0.045], [0.3]])
    q, r = np.diag([1.0, 0.5]), np.array([[0.4]])
    p = scipy.linalg.solve_discrete_are(a, b, q, r)
    gain = np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a)
    ta, tb, tq, tp = (torch.tensor(m, dtype=torch.float32) for m in (a, b, q, p))

    def compute_reward(x, u, y):
        # The P terms telescope to the terminal cost, so any horizon has the infinite one's optimum.
        return -((x @ (tq - tp)) * x + (y @ tp) * y).sum(-1) - 0.4 * u[:, 0] ** 2

    mpc = make_controller(planner, lambda x, u: x @ ta.T + u @ tb.T, compute_reward, (-2, 2))
    state = np.array([1.0, -0.2])
    mpc.act(state)
    for action in mpc.last_plan.actions.numpy():
        assert action == pytest.approx(-gain @ state, abs=tolerance)
        state = (a - b @ gain) @ state


def test_icem_population_decays_to_twice_the_elites():
    assert ICEM(population=40, iterations=5).populations == (40, 32, 25, 20, 20)


ALTERNATIVE_VALUES = {
    "horizon": 4,
    "population": 41,
    "iterations": 2,
    "spread": 0.3,
    "elites": 5,
    "momentum": 0.0,
    "beta": 0.0,
    "decay": 1.0,
    "reuse": 0.8,
    "temperature": 0.03,
    "learning_rate": 0.01,
}


@pytest.mark.parametrize(
    ("planner_class", "name"),
    [
        (planner_class, field.name)
        for planner_class in SEARCHES
        for field in fields(planner_class)
        if field.init
    ],
)
def test_every_setting_changes_the_actions(planner_class, name):
    planner = planner_class(horizon=6, population=30)
    value = getattr(planner, name)
    alternative = {"mean": "best", "best": "mean"}.get(
        value, ALTERNATIVE_VALUES.get(name, not value)
    )

    def collect_actions(planner):
        mpc = make_controller(planner)
        return [mpc.act([0.5 + step / 20]) for step in range(10)]

    assert not np.array_equal(
        collect_actions(planner), collect_actions(replace(planner, **{name: alternative}))
    )


def test_warm_start_shifts_mean_and_elites():
    planner = ICEM(horizon=3, population=8)
    fresh = planner.start(1, 1, torch.device("cpu"))
    plan = torch.tensor([[[0.1], [0.2], [0.3]]])
    previous = fresh._replace(mean=plan, spread=plan, elites=-plan[:, None].expand(1, 2, 3, 1))
    search = planner.carry(previous, fresh)
    assert search.mean.flatten().tolist() == pytest.approx([0.2, 0.3, 0.3])
    assert (search.spread == 0.5).all()
    candidate = planner.propose(search, torch.ones(1, 8, 3, 1), 0)[0, 0]
    assert candidate.flatten().tolist() == pytest.approx([-0.2, -0.3, 0.8])


def test_mppi_refit_is_the_softmax_weighted_mean():
    planner = MPPI(horizon=1, population=3, temperature=2, relative=False)
    candidates = torch.tensor([1.0, -1.0, 0.5]).view(1, 3, 1, 1)
    scores = torch.tensor([[2 * np.log(3), 0, -np.inf]])
    search = planner.refit(planner.start(1, 1, torch.device("cpu")), candidates, scores)
    assert search.mean.item() == pytest.approx(0.75 - 0.25)


def test_cem_refit_has_the_elites_moments():
    planner = CEM(horizon=1, population=4, elites=2, momentum=0.25)
    candidates = torch.tensor([0.9, 0.2, -1.0, 0.6]).view(1, 4, 1, 1)
    scores = torch.tensor([[0.0, 5.0, 1.0, 4.0]])
    search = planner.refit(planner.start(1, 1, torch.device("cpu")), candidates, scores)
    assert search.mean.item() == pytest.approx(0.75 * 0.4)
    assert search.spread.item() == pytest.approx(0.25 * 0.5 + 0.75 * 0.2)


@pytest.mark.parametrize("planner_class", SEARCHES)
@given(budget=st.integers(15, 3000))
def test_with_budget_selects_the_largest_population(planner_class, budget):
    planner = planner_class().with_budget(budget)
    assert planner.budget <= budget < replace(planner, population=planner.population + 1).budget


@pytest.mark.parametrize(
    "settings", [{"horizon": 0}, {"population": 2.5}, {"momentum": 2}, {"execute": "worst"}]
)
def test_invalid_setting_raises(settings):
    with pytest.raises(mbrl.InputError, match=next(iter(settings))):
        ICEM(**settings)


@given(
    planner_class=st.sampled_from(SEARCHES),
    horizon=st.integers(1, 6),
    population=st.integers(1, 23),
    action_dim=st.integers(1, 3),
    masks=st.lists(st.lists(st.booleans(), min_size=2, max_size=2), min_size=1, max_size=3),
    seed=st.integers(0, 2**32),
)
def test_plans_are_bounded_reproducible_and_consistent(
    planner_class, horizon, population, action_dim, masks, seed
):
    low, high = np.sort(np.random.default_rng(seed).normal(size=(2, action_dim)), axis=0)
    planner = planner_class(horizon=horizon, population=population)
    mpc, duplicate = (make_controller(planner, bounds=(low, high), seed=seed) for _ in range(2))
    state = torch.zeros(2, action_dim)
    for mask in masks:
        action, plan = mpc.act(state), mpc.last_plan
        assert torch.equal(action, duplicate.act(state))
        assert ((low <= plan.actions.numpy()) & (plan.actions.numpy() <= high)).all()
        expected_states = state[:, None] + plan.actions.cumsum(1)
        assert torch.allclose(plan.states[:, 1:], expected_states, atol=1e-5)
        expected_score = compute_distance_reward(None, None, expected_states).sum(1)
        assert torch.allclose(plan.score, expected_score, rtol=1e-4)
        state = state + action
        mpc.reset(mask)
        duplicate.reset(mask)
