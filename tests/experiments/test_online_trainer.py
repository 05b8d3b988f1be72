"""The update schedule, the callbacks and the exploration noise of online training."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from fixtures.small_runs import SMALL_RUN, TASK, make_small_ensemble, skip_figures

import mbrl
from mbrl.experiments import Callback, Schedule, train
from mbrl.storage.run_directory import RunDirectory


class RecordingCallback(Callback):
    def __init__(self):
        self.steps, self.updates, self.episodes = [], [], []

    def on_step(self, env_steps):
        self.steps.append(env_steps)

    def on_update(self, metrics):
        self.updates.append((metrics["episode"], metrics["env_steps"], metrics["model_updates"]))

    def on_episode(self, metrics):
        self.episodes.append(metrics)


def test_callbacks_receive_every_step_update_and_episode():
    schedule = Schedule(random_decisions=8, fit_every=6, updates=24)
    options = SMALL_RUN | {"steps": 24, "value": False, "schedule": schedule}
    result = train(
        TASK, make_small_ensemble(), callbacks=[callback := RecordingCallback()], **options
    )
    assert callback.steps == [*range(1, 25)]
    # An episode's end adds the updates of its two intervals to those of the elapsed 4 or 6 steps.
    assert callback.updates == [(1, 8, 24), (1, 12, 16 + 48), (2, 18, 24), (2, 24, 24 + 48)]
    assert callback.episodes == result.metrics
    assert [len(episode) for episode in result.episodes] == [12, 12]


def test_exception_in_callback_keeps_saved_episode(tmp_path):
    class Stop(Callback):
        def on_episode(self, metrics):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(TASK, make_small_ensemble(), callbacks=[Stop()], out=tmp_path, **SMALL_RUN)
    assert len(RunDirectory(tmp_path).read_episodes()) == 1
    with pytest.raises(mbrl.InputError, match="list of Callback instances"):
        train(TASK, callbacks=[Stop])


class Bandit(gymnasium.Env):
    """Rewards the action 2 among -1, 0, 1 and 2."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(4, start=-1)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(1, np.float32), float(action == 2), False, False, {}


@pytest.mark.parametrize(("epsilon", "expected"), [(0.0, 1.0), (0.5, 0.5 + 0.5 / 4)])
def test_discrete_action_noise_is_epsilon_greedy(epsilon, expected, tmp_path, monkeypatch):
    skip_figures(monkeypatch)
    schedule = replace(SMALL_RUN["schedule"], random_decisions=100, fit_every=100)
    result = train(
        Bandit(),
        lambda state, action: state,
        reward=lambda state, action, next_state: action[:, 3],
        steps=200,
        episode_steps=100,
        planner="random-shooting:horizon=1,population=64",
        value=False,
        schedule=replace(schedule, action_noise=epsilon),
        out=tmp_path,
    )
    assert result.metrics[1]["return"] / 100 == pytest.approx(expected, abs=0.25 * epsilon)
    assert mbrl.Episodes.load(tmp_path)[1].actions[:, 3].sum() == result.metrics[1]["return"]
