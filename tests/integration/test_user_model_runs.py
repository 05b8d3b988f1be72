"""`train`, `fit` and `load` with a user's model of observation vectors."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from fixtures.systems import compute_distance_reward, make_random_episodes, roll_out
from torch import nn

import mbrl
from mbrl.experiments import Schedule, fit, train
from mbrl.experiments.cli.main import main
from mbrl.models import Ensemble, Trainable

EPISODES = make_random_episodes(lambda x, a, rng: x / 2 + a * [1, -1], np.ones((2, 2)), 30)
EXAMPLES = Path(__file__).parents[2] / "examples"
FORMAT_1 = Path(__file__).parents[1] / "format_1"
LOAD_OPTIONS = {"objective": mbrl.Reward(compute_distance_reward), "action_bounds": (-1, 1)}


class LeastSquaresModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("matrix", torch.zeros(3, 2))

    def forward(self, state, action):
        return torch.cat([state, action], dim=1) @ self.matrix

    def fit(self, episodes):
        inputs = np.vstack([np.hstack([x.observations[:-1], x.actions]) for x in episodes])
        targets = np.vstack([episode.observations[1:] for episode in episodes])
        self.matrix.copy_(torch.from_numpy(np.linalg.lstsq(inputs, targets)[0]))


class LinearNetwork(nn.Module):
    def __init__(self, observation_dim):
        super().__init__()
        self.layer = nn.Linear(observation_dim + 1, observation_dim)

    def forward(self, state, action):
        return state + 0.3 * self.layer(torch.cat([state, action], dim=1))


def test_user_network_is_trained_saved_and_loaded(tmp_path):
    source, task = f"{EXAMPLES}/own_network.py:Network", "gym:Pendulum-v1"
    options = {"episode_steps": 30, "horizon": 3, "schedule": Schedule(20, 20, 20)}
    trained = train(task, source, steps=60, out=tmp_path, **options).controller
    with pytest.raises(mbrl.InputError, match="--weights"):
        mbrl.load(tmp_path)
    untrained = type(trained.model.inner.owner)(3, 1)
    assert mbrl.load(tmp_path, model=untrained).act([1, 0, 0]) == trained.act([1, 0, 0])
    command = f"run {task} --model {source} --weights {tmp_path} --episodes 1 --episode-steps 5"
    assert main(command.split()) == 0


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_format_1_run_keeps_the_features_that_its_value_was_trained_on(is_wrapped, tmp_path):
    directory = shutil.copytree(FORMAT_1 / "user-fit-method", tmp_path / "run")
    stored_class = runpy.run_path(FORMAT_1 / "user_code.py")["LeastSquaresModel"]

    class FeatureModel(stored_class):
        def features(self, state):
            return state[:, :1]

    expected = mbrl.load(directory, model=stored_class(2, 2))
    model = Trainable(FeatureModel(2, 2), expected.model.spec) if is_wrapped else FeatureModel(2, 2)
    actual = mbrl.load(directory, model=model)
    assert actual.model.features(torch.tensor([[1.0, 2.0]])).tolist() == [[1, 2]]
    assert actual.act([0.1, -0.2]).tolist() == expected.act([0.1, -0.2]).tolist()


def test_reward_head_is_fitted_beside_a_fixed_function():
    episodes = make_random_episodes(
        lambda x, a, rng: x / 2 + a, np.zeros((5, 1)), 100, reward=lambda x: -(x[:, 0] ** 2)
    )
    result = fit(episodes, lambda s, a: s / 2 + a, updates=300, horizon=1)
    assert result.controller(action_bounds=(-1, 1)).act([1.0]) == pytest.approx(-0.5, abs=0.1)


def test_fit_method_of_the_model_is_used(tmp_path):
    assert fit(EPISODES, LeastSquaresModel, out=tmp_path).metrics["error"] < 1e-9
    loaded = LeastSquaresModel()
    mbrl.load(tmp_path, model=loaded, **LOAD_OPTIONS)
    assert loaded.matrix.numpy() == pytest.approx(np.array([[0.5, 0], [0, 0.5], [1, -1]]), abs=1e-4)


def test_fit_method_is_rejected_if_its_result_cannot_be_saved(tmp_path):
    class NonModuleModel:
        def __call__(self, state, action):
            return state

        def fit(self, episodes):
            self.episode_count = len(episodes)

    with pytest.raises(mbrl.InputError, match=r"nn\.Module"):
        fit(EPISODES, NonModuleModel, out=tmp_path)


def test_user_network_learns_constant_features_and_wrapping_angles():
    def rotate_state(x, a, rng):
        return np.array([(x[0] + 0.1 + 0.1 * a[0] + np.pi) % (2 * np.pi) - np.pi, x[1]])

    spec = mbrl.Spec(("angle", "goal"), ("push",), angles=(0,))
    episodes = make_random_episodes(rotate_state, [[0, -1], [0, 0.2], [0, 1]], 150, spec=spec)
    model = fit(episodes, LinearNetwork, updates=2500).model
    final_state = roll_out(model, [1.0, 0.5], torch.ones(5, 1, 1)).observations[-1].flatten()
    assert final_state.tolist() == pytest.approx([2, 0.5], abs=0.05)


def test_rewards_of_the_model_are_fitted():
    class RewardModel(mbrl.Model, nn.Module):
        provides = frozenset({"rewards"})

        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.zeros(()))

        def step(self, state, action, noise):
            return mbrl.Step(action, action, self.gain * action[:, 0])

    episodes = make_random_episodes(lambda x, a, rng: a, [[0]], 50, reward=lambda x: 0.1 * x[:, 0])
    gain = fit(episodes, RewardModel, updates=300).model.inner.gain
    assert gain.item() == pytest.approx(0.1, abs=0.01)


def test_weights_outside_a_module_are_rejected():
    layer = nn.Linear(2, 2)
    with pytest.raises(mbrl.InputError, match="could not be saved"):
        fit(EPISODES, lambda s, a: layer(s))


def test_ensemble_subclass_is_loaded_as_a_user_model(tmp_path):
    class CustomEnsemble(Ensemble):
        pass

    fitted = fit(EPISODES, CustomEnsemble(2, 1), updates=5, out=tmp_path).model
    loaded = mbrl.load(tmp_path, model=CustomEnsemble(2, 1), **LOAD_OPTIONS).model
    assert torch.equal(loaded.network.weights[0], fitted.network.weights[0])
