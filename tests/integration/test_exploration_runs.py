"""`explore`, and exploration bonuses in `train`."""

import numpy as np
import pytest
from fixtures.systems import Hairpin

import mbrl
from mbrl.experiments import Callback, Schedule, explore, fit, train


@pytest.mark.parametrize("bonus", ["disagreement", "novelty"])
def test_explore_resumes_exactly_and_stores_no_rewards(bonus, tmp_path):
    schedule = Schedule(random_decisions=8, fit_every=10, updates=20, value_updates=10)
    settings = {
        "bonus": bonus,
        "episode_steps": 100,
        "action_repeat": 10,
        "horizon": 2,
        "schedule": schedule,
    }
    uninterrupted = explore(Hairpin(), steps=300, **settings)

    class Interruption(Callback):
        def on_step(self, env_steps):
            if env_steps > 250:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        explore(Hairpin(), steps=300, out=tmp_path, callbacks=[Interruption()], **settings)
    resumed = explore(Hairpin(), steps=300, out=tmp_path, **settings)
    assert (resumed.episodes[2].actions == uninterrupted.episodes[2].actions).all()
    assert not mbrl.Episodes.load(tmp_path).has_rewards
    with pytest.raises(mbrl.InputError, match="another run"):
        explore(Hairpin(), steps=300, out=tmp_path, **settings | {"bonus": "random"})


def test_exploration_run_plans_for_goals_and_rewards(tmp_path):
    explore(Hairpin(), steps=200, bonus="random", out=tmp_path, episode_steps=40, action_repeat=2)
    assert mbrl.load(tmp_path).act([0.2, 0.3], goal=[0.2, 0.0])[1] < -0.3
    height_reward = mbrl.Reward(lambda state, action, next_state: next_state[:, 1])
    assert mbrl.load(tmp_path, objective=height_reward).act([0.2, 0.1])[1] > 0.3
    assert (tmp_path / "coverage.png").exists()
    guided = fit(tmp_path, tmp_path, goals=True, updates=1).controller()
    assert guided.planner == mbrl.load(tmp_path).planner and guided.subgoals
    assert guided.model.predict([[0.2, 0.3]], [[0, 1]]).mean[0, 1] == pytest.approx(0.4, abs=0.01)


def test_bonus_changes_planned_actions_but_not_the_saved_objective():
    options = {"steps": 100, "episode_steps": 100, "action_repeat": 2, "horizon": 2, "value": False}
    schedule = Schedule(random_decisions=40, updates=20)
    baseline, with_bonus = (
        train(Hairpin(), bonus=bonus, schedule=schedule, **options) for bonus in (None, "novelty")
    )
    is_equal = baseline.episodes[0].actions == with_bonus.episodes[0].actions
    assert np.flatnonzero(~is_equal.all(1))[0] == schedule.random_decisions
    assert type(with_bonus.controller.objective) is mbrl.Reward
