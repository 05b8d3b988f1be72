"""A run is neither resumed nor used for another environment, constant or data file."""

import functools
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from fixtures.small_runs import LOGS, SMALL_RUN, TASK, copy_format_1_run

import mbrl
from mbrl.experiments import Schedule, evaluate, fit, train
from mbrl.experiments.training.checkpointing import Checkpointer
from mbrl.experiments.user_code.importing import import_reference
from mbrl.models import Ensemble, Trainable
from mbrl.planners import CEM
from mbrl.storage.run_directory import RunDirectory

OPTIONS = SMALL_RUN | {"steps": 12, "value": False, "model": "ensemble:hidden=4"}


@pytest.fixture(autouse=True)
def skip_saved_figures(monkeypatch):
    monkeypatch.setattr(Checkpointer, "save_figure", lambda *_: None)


class ScaledLinear(torch.nn.Linear):
    def __init__(self, parameters):
        super().__init__(1, 1)
        self.constants = parameters

    def forward(self, state, action):
        return super().forward(state) + self.constants["gain"] * action


def test_changed_environment_is_rejected(tmp_path):
    for _ in range(2):
        train(gymnasium.make("Pendulum-v1", g=9.0), out=tmp_path, **OPTIONS)
    with pytest.raises(mbrl.InputError, match=r"g=9\.0, not 3\.0"):
        train(gymnasium.make("Pendulum-v1", g=3.0), out=tmp_path, **OPTIONS)


def test_changed_attribute_of_trainable_model_is_rejected(tmp_path):
    model = Trainable(module := ScaledLinear({"gain": 1.0}), LOGS.spec, reward=False)
    fit(LOGS, model, updates=1, out=tmp_path)
    fit(LOGS, model, out=tmp_path)
    module.constants["gain"] = 2.0
    with pytest.raises(mbrl.InputError, match="other predictions with the stored weights"):
        fit(LOGS, model, out=tmp_path)


def test_changed_data_file_of_factory_is_rejected(tmp_path):
    np.save(path := tmp_path / "bias.npy", [1.0])

    def build_model():
        model = ScaledLinear({"gain": 1.0})
        model.bias.data[:] = torch.tensor(np.load(path))
        return model

    for _ in range(2):
        fit(LOGS, build_model, updates=1, out=tmp_path / "run")
    np.save(path, [2.0])
    with pytest.raises(mbrl.InputError, match=r"bias\.npy has changed"):
        fit(LOGS, build_model, out=tmp_path / "run")


def test_file_runs_again_after_its_data_has_changed(tmp_path):
    (path := tmp_path / "gain.py").write_text(
        "import pathlib\nGAIN = pathlib.Path(__file__).with_suffix('.txt').read_text()"
    )
    for expected in ("1", "2"):
        path.with_suffix(".txt").write_text(expected)
        assert import_reference(f"{path}:GAIN") == expected


def test_change_back_to_a_class_default_is_rejected(tmp_path):
    options = OPTIONS | {"planner": CEM(spread=0.3), "out": tmp_path}
    train(TASK, **options)
    for changes, message in (
        ({"planner": CEM()}, r"spread is 0\.3, not"),
        ({"schedule": replace(OPTIONS["schedule"], updates=Schedule().updates)}, "5, not 150"),
    ):
        with pytest.raises(mbrl.InputError, match=message):
            train(TASK, **options | changes)


def test_logs_keep_float64_and_a_missing_final_observation(tmp_path):
    def make_logs(offset):
        episode = replace(LOGS[0], has_final_observation=False)
        observations = episode.observations.astype(np.float64) + 5e6 + offset
        return mbrl.Episodes([replace(episode, observations=observations)])

    fit(logs := make_logs(0), Ensemble(1, 1, hidden=(4,)), updates=1, out=tmp_path)
    (stored,) = RunDirectory(tmp_path).read_episodes()
    assert np.array_equal(stored.observations, logs[0].observations)
    assert not stored.has_final_observation
    with pytest.raises(mbrl.InputError, match=r"offline\.data is"):
        fit(make_logs(1e-6), out=tmp_path)


def test_learned_reward_is_not_used_on_another_task(tmp_path):
    run = copy_format_1_run("ensemble", tmp_path)
    env = gymnasium.make("Pendulum-v1").unwrapped
    env.spec = replace(env.spec, id="OtherPendulum-v0")
    options = {"episodes": 1, "episode_steps": 1, "value": False}
    with pytest.raises(mbrl.InputError, match="learned the reward of gym:Pendulum-v1"):
        evaluate(env, run, **options)
    assert len(evaluate(env, run, reward=mbrl.Reward(), **options).returns) == 1


def test_missing_user_code_is_named(tmp_path):
    class UserPlanner(CEM):
        pass

    arguments = {"planner": UserPlanner(), "reward": lambda s, a, n: n[:, 0]}
    train(TASK, out=tmp_path, **OPTIONS, **arguments)
    for name in arguments:
        with pytest.raises(mbrl.InputError, match=f"pass that {name} again"):
            train(TASK, out=tmp_path, **arguments | {name: None})
    with pytest.raises(mbrl.InputError, match="instance, not the class ScaledLinear"):
        mbrl.load(tmp_path, model=ScaledLinear)


def test_arguments_override_the_configuration():
    options = {key: value for key, value in OPTIONS.items() if key != "horizon"}
    reward = functools.partial(lambda s, a, n, index: n[:, index], index=0)
    result = train(TASK, planner=CEM(horizon=2), reward=reward, config={"horizon": 7}, **options)
    assert result.controller.planner.horizon == 2
    assert fit(LOGS, "ensemble:delay=1", config={"delay": 2}, updates=1).model.delay == 1
    assert fit(LOGS, Ensemble, updates=1).model.settings == Ensemble(1, 1).settings


def test_fit_applies_bounds_and_angles_to_loaded_episodes():
    spec = fit(LOGS, delay=0, updates=1, angles=[0], action_bounds=(-2, 3)).model.spec
    assert (spec.angles, spec.action_low, spec.action_high) == ((0,), (-2,), (3,))
    with pytest.raises(mbrl.InputError, match=r"action_categories would have no effect"):
        fit(LOGS, action_categories=2)
