"""Learned values and policies in `train`, `load`, `evaluate` and `study`."""

import gymnasium
import pytest
import torch
from fixtures.systems import compute_distance_reward, integrate_action

import mbrl
from mbrl.experiments import Schedule, evaluate, study, train
from mbrl.models import FunctionModel

QUICK = {"episode_steps": 100, "schedule": Schedule(8, 8, 20, 10, optimism=1, action_noise=0.1)}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return train("cartpole-swingup", steps=200, out=tmp_path_factory.mktemp("run"), **QUICK).out


@pytest.mark.filterwarnings("ignore:The value and the policy")
def test_stored_value_is_used_only_with_its_training_reward(run_directory):
    default_mpc = mbrl.load(run_directory)
    with pytest.warns(match="another reward"):
        custom_mpc = mbrl.load(run_directory, objective=mbrl.Reward(compute_distance_reward))
    assert default_mpc.policy is not None
    assert custom_mpc.policy is None
    assert default_mpc.planner.horizon < custom_mpc.planner.horizon

    def get_settings(**options):
        options |= {"episodes": 1, "episode_steps": 20}
        return evaluate("cartpole-swingup", run_directory, **options).settings

    assert get_settings()["value"] is True
    assert get_settings(value=False)["value"] is False
    assert get_settings(reward=compute_distance_reward)["value"] is False
    assert get_settings(planner="policy")["budget"] == 0


def test_study_uses_value_only_with_suffix(run_directory):
    options = {"horizons": 2, "seeds": 1, "budget": 12, "episode_steps": 50, "workers": 0}
    models = [str(run_directory), f"{run_directory}+value"]
    without_value, with_value = study("cartpole-swingup", models=models, **options).rows
    assert (without_value["model"] + "+value") == with_value["model"]
    assert without_value["return"] != with_value["return"]
    with pytest.raises(mbrl.InputError, match="has no value"):
        study("cartpole-swingup", models="simulator+value", **options)


@pytest.mark.parametrize(
    ("options", "has_value"),
    [
        ({"value": False}, False),
        ({"model": FunctionModel(integrate_action)}, True),
        ({"model": FunctionModel(integrate_action, numpy=True)}, False),
        ({"reward": mbrl.Reward(lambda s, a, n: n[:, 0], numpy=True)}, False),
        ({"reward": lambda s, a, n: torch.from_numpy(n.numpy()[:, 0])}, False),
        ({"reward": mbrl.Reward(compute_distance_reward) - mbrl.ActionChange()}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:No value")
def test_train_learns_value_only_with_gradients_and_single_reward(options, has_value):
    training = train("cartpole-swingup", steps=100, horizon=2, **QUICK, **options)
    assert (training.controller.policy is not None) is has_value


def test_reward_function_is_identified_by_its_results(tmp_path):
    def make_reward(sign):
        return lambda state, action, next_state: sign * next_state[:, 0]

    train("cartpole-swingup", steps=100, out=tmp_path, reward=make_reward(1), **QUICK)
    assert mbrl.load(tmp_path, objective=mbrl.Reward(lambda s, a, n: n[:, 0])).policy is not None
    with pytest.warns(match="another reward"):
        assert mbrl.load(tmp_path, objective=mbrl.Reward(make_reward(-1))).policy is None
    with pytest.raises(mbrl.InputError, match="its reward code is not the current"):
        train("cartpole-swingup", steps=200, out=tmp_path, reward=make_reward(-1), **QUICK)


def test_study_uses_edited_physics_of_gymnasium_task():
    env = gymnasium.make("InvertedPendulum-v5")
    options = {"reward": compute_distance_reward, "budget": 4, "episode_steps": 40}
    rows = []
    for gravity in (-9.81, -60):
        env.unwrapped.model.opt.gravity[2] = gravity
        rows.append(study(env, lambda x, u: x, "cem", 1, 1, workers=0, **options).rows[0])
    assert rows[0]["cell"] != rows[1]["cell"]
    assert rows[0]["return"] > rows[1]["return"]
