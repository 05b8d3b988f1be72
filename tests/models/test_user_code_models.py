"""`FunctionModel` and `RecurrentModel`, and the faults that `check` finds in users' models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from fixtures.systems import compute_distance_reward, make_random_episodes, roll_out
from torch import nn

import mbrl
from mbrl.experiments import check
from mbrl.experiments.cli.main import main
from mbrl.models import Ensemble, FunctionModel, RecurrentModel
from mbrl.planners import CEM

EPISODES = make_random_episodes(lambda x, a, rng: x / 2 + a * [1, -1], np.ones((2, 2)), 30)
EXAMPLES = Path(__file__).parents[2] / "examples"


def integrate_with_delay(observation, action, hidden):
    return observation + hidden[0], (action,)


def mutate_state(state, action):
    state += action
    return state


class LayerDynamics(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, state, action):
        return self.layer(state + action)


class MutatingModel(mbrl.Model):
    def step(self, state, action, noise):
        state += action
        return mbrl.Step(state, state)


class MatrixRewardModel(mbrl.Model):
    provides = frozenset({"rewards"})

    def step(self, state, action, noise):
        return mbrl.Step(state + action, state + action, action)


@pytest.mark.parametrize(
    "initial_state",
    [(torch.zeros(1),), (torch.zeros(1, 1),), lambda batch_size: (torch.zeros(batch_size, 1),)],
)
def test_recurrent_model_observes_real_steps_and_is_reset(initial_state):
    model = RecurrentModel(integrate_with_delay, initial_state)
    objective = mbrl.Reward(compute_distance_reward)
    mpc = mbrl.MPC(model, CEM(horizon=2, iterations=8), objective, action_bounds=(-1, 1))
    observations = np.full((2, 1), 0.4)
    assert mpc.act(observations) == pytest.approx(0.6, abs=0.02)
    mpc.reset([False, True])
    actions = mpc.act(observations, previous_action=[0.5])
    assert actions[:, 0] == pytest.approx([0.1, 0.6], abs=0.02)


def test_function_model_gives_all_plans_the_same_standard_normal_noise():
    model = FunctionModel(lambda s, a, noise: s + a + noise, noise_dim=1, particles=4000)
    final_states = roll_out(model, [0.0], torch.zeros(4, 2, 1)).observations[-1, :, 0, :, 0]
    assert final_states.std() == pytest.approx(2, rel=0.05)
    assert torch.equal(final_states[:, 0], final_states[:, 1])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda s, a: (s + a)[:, :1], r"shape [23, 2]"),
        (lambda s, a: (s + a).squeeze(), r"shape [1, 2]"),
        (lambda s, a: (s + a).long(), "floats"),
        (lambda s, a: s.numpy(), "numpy=True"),
        (lambda s, a: s + a.mean(), "leak"),
        (lambda s, a: s + a[0], "leak"),
        (lambda s, a: s.cumsum(0), "leak"),
        (lambda s, a: s.add_(a), "in place"),
        (lambda s, a: (s + a).log(), "NaN"),
        (FunctionModel(lambda s, a: s + np.random.default_rng().random(s.shape), True), "seed"),
        (FunctionModel(mutate_state, numpy=True), "in place"),
        (LayerDynamics(nn.Dropout()), "eval()"),
        (LayerDynamics(nn.BatchNorm1d(2)), "leak"),
        (MutatingModel(), "in place"),
        (nn.Sequential(nn.Tanh()), "2 arguments are passed"),
        (RecurrentModel(lambda o, a, h: (o + h, h + o.mean(0)), torch.zeros(2)), "leak"),
        (MatrixRewardModel(), "reward of MatrixRewardModel needs shape [23]"),
        (RecurrentModel(lambda o, a, h: (o, h[None]), torch.zeros(3)), "batch axis first"),
    ],
)
def test_check_names_the_model_and_its_fault(model, message):
    result = check(model, data=EPISODES)
    assert any(message in problem and result.model in problem for problem in result.problems)


@pytest.mark.parametrize(
    "model",
    [
        LayerDynamics(nn.BatchNorm1d(2)).eval(),
        FunctionModel(lambda s, a: s + a, numpy=True),
        FunctionModel(lambda s, a: s + a + torch.randn_like(s), particles=3),
        RecurrentModel(integrate_with_delay, (torch.zeros(1),)),
        FunctionModel(lambda s, a: np.random.normal(s), True, particles=3),  # noqa: NPY002
        Ensemble(2, 1, propagation="ts-1", history=1, delay=1),
    ],
)
def test_check_accepts_valid_models(model):
    assert check(model, data=EPISODES).problems == []


def test_check_command_exits_with_2_only_for_a_fault(tmp_path, capsys):
    assert main(["check", "simulator", "--task", "pendulum-swingup"]) == 0
    assert main(["check", f"{EXAMPLES}/own_function.py:dynamics", "--task", "gym:Pendulum-v1"]) == 0
    capsys.readouterr()
    source_file = tmp_path / "user_model.py"
    source_file.write_text("def center_rows(s, a):\n    print(1)\n    return s - s.mean(0)")
    assert main(["check", f"{source_file}:center_rows", "--task", "gym:Pendulum-v1", "--json"]) == 2
    assert "`center_rows`" in json.loads(capsys.readouterr().out)["problems"][0]
