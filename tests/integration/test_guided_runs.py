"""`fit(goals=True)`, whose `GoalGuide` leads a controller around a wall."""

import warnings

import numpy as np
import pytest
import torch
from fixtures.systems import Hairpin

import mbrl
from mbrl.experiments import evaluate, fit, study
from mbrl.experiments.config.presets import GUIDED_PLANNER
from mbrl.models import FunctionModel


@pytest.fixture(scope="module")
def guided_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("goals") / "run"
    return fit(Hairpin.make_log(), Hairpin.move_point, goals=True, updates=500, out=out)


def simulate_final_state(mpc, goal, step_count=60):
    state = torch.tensor([[0.2, 0.1]])
    for _ in range(step_count):
        state = Hairpin.move_point(state, mpc.act(state, goal=goal))
    return state[0].tolist()


def test_goal_behind_a_wall_is_reached_only_with_the_guide(guided_run):
    model = FunctionModel(Hairpin.move_point)
    unguided = mbrl.MPC(model, GUIDED_PLANNER, mbrl.Goal(), action_bounds=([-1] * 2, 1))
    assert simulate_final_state(unguided, Hairpin.goal)[0] < 0.5
    loaded = mbrl.load(guided_run.out, model=Hairpin.move_point)
    with warnings.catch_warnings(action="error"):
        assert simulate_final_state(loaded, Hairpin.goal) == pytest.approx(Hairpin.goal, abs=0.04)
        final_state = simulate_final_state(guided_run.controller(), {"x": 0.9})
        assert final_state[0] == pytest.approx(0.9, abs=0.04)
    assert (guided_run.out / "distance.png").exists()


def test_goal_outside_the_data_warns_once(guided_run):
    mpc, states = guided_run.controller(), np.full((3, 2), 0.2)
    goals = [[0.8, 0.1], [0.5, 0.2], [3, 3]]
    with pytest.warns(UserWarning, match="outside the data") as caught:
        mpc.act(states, goal=goals)
        mpc.act(states, goal=goals)
    assert len(caught) == 1
    assert mpc.last_aim.outside_data.tolist() == [False, True, True]
    assert mpc.last_aim.subgoal[0, 0] < 0.6 and mpc.last_aim.subgoal[0, 1] > 0.3


def test_evaluate_uses_the_goal_of_the_environment(guided_run):
    options = {"weights": guided_run.out, "episode_steps": 60}
    result = evaluate(Hairpin(), Hairpin.move_point, episodes=2, **options)
    assert (result.attempts.success.share, result.random_attempts.success.share) == (1, 0)
    assert result.attempts.steps_to_success > 20  # Each side of the wall takes 12 steps.


def test_study_compares_a_run_with_and_without_its_guide(tmp_path):
    run = str(tmp_path / "run")
    fit(Hairpin.make_log()[:100], goals=True, delay=0, updates=5, out=run)
    options = {"goal": "visited", "episode_steps": 3, "budget": 8, "workers": 0}
    result = study(Hairpin(), [run, f"{run}+value"], horizons=[2], seeds=2, **options)
    assert not result.failures and len({row["cell"] for row in result.rows}) == 4
    assert len({(row["seed"], row["goal_distance"]) for row in result.cells}) == 2
