"""Built-in models under torch's global modes, their copies, and users' modules in planning."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import mbrl
from mbrl.models import (
    RSSM,
    ActorCritic,
    Ensemble,
    FunctionModel,
    GoalGuide,
    RecurrentModel,
    Trainable,
    ValueLatent,
)
from mbrl.planners import ICEM, Gradient

SPEC = mbrl.Spec(("x",), ("u",), (-1,), (1,))
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (20, 1))
STATES = np.cumsum([[0], *(0.1 * ACTIONS)], axis=0)
EPISODES = mbrl.Episodes([mbrl.Episode(STATES, ACTIONS, -np.abs(STATES[1:, 0]))], SPEC)


class NormalizedDynamics(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))

    def forward(self, state, action):
        return state + self.layers(torch.cat([state, action], dim=1))


MODEL_FACTORIES = [
    lambda: Ensemble(1, 1, members=2, reward_head=True),
    lambda: RSSM(1, 1, width=8, deterministic=8, length=3),
    lambda: ValueLatent(1, 1, width=8, length=3),
    lambda: Trainable(NormalizedDynamics(), SPEC),
]


def fit_controller(model):
    model.fit(EPISODES, steps=2)
    value = ActorCritic(model, width=8, horizon=2, batch_size=4)
    value.fit(model, EPISODES, steps=1)
    return mbrl.MPC(model, ICEM(horizon=2, iterations=1), **value.arguments())


@pytest.fixture
def float64_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("make_model", MODEL_FACTORIES[:3])
def test_default_dtype_does_not_change_stored_dtypes(make_model, float64_default):
    mpc = fit_controller(make_model())
    actions = [mpc.act([0.1]) for _ in range(2)]
    assert torch.float64 not in {tensor.dtype for tensor in mpc.model.state_dict().values()}
    assert np.abs(actions).max() <= 1


def test_float64_default_works_with_a_module_and_a_guide(float64_default):
    assert abs(fit_controller(Trainable(NormalizedDynamics(), SPEC)).act([0.1])) <= 1
    guide = GoalGuide(SPEC, landmarks=4)
    guide.fit(EPISODES, steps=1)
    model = FunctionModel(lambda state, action: state + 0.1 * action @ torch.eye(1))
    mpc = mbrl.MPC(model, ICEM(horizon=2), action_bounds=(-1, 1), **guide.arguments())
    assert abs(mpc.act(STATES[0], goal=STATES[3])) <= 1


@pytest.mark.parametrize("make_model", MODEL_FACTORIES[:3])
def test_inference_mode_gives_the_same_actions(make_model):
    expected = fit_controller(make_model()).act([0.1])
    with torch.inference_mode():
        assert fit_controller(make_model()).act([0.1]) == expected


@pytest.mark.parametrize("make_model", MODEL_FACTORIES)
def test_copies_of_a_controller_act_the_same(make_model):
    mpc = fit_controller(make_model())
    for _ in range(3):
        copies = [copy.deepcopy(mpc), pickle.loads(pickle.dumps(mpc))]
        expected = mpc.act([0.1])
        assert [duplicate.act([0.1]) for duplicate in copies] == [expected] * 2


@pytest.mark.parametrize("planner", [ICEM(horizon=2), Gradient(horizon=2, iterations=2)])
@pytest.mark.parametrize("role", ["model", "recurrent", "prior", "reward", "value", "policy"])
def test_planning_leaves_a_module_unchanged(role, planner):
    module = NormalizedDynamics()
    expected = copy.deepcopy(module.state_dict())
    model, objective = FunctionModel(torch.add), mbrl.Reward(lambda s, a, n: n[:, 0])
    match role:
        case "model":
            model = FunctionModel(module)
        case "recurrent":
            model = RecurrentModel(lambda s, a, hidden: (module(s, a), hidden), torch.zeros(1))
        case "prior":
            model = Ensemble(1, 1, hidden=(4,), prior=module.forward)
            model.fit(EPISODES, steps=1)
        case "reward":
            objective = mbrl.Reward(lambda s, a, n: module(n, a)[:, 0])
        case "value":
            objective = mbrl.Value(lambda features: module(features, features)[:, 0])
    policy = module if role == "policy" else None
    mpc = mbrl.MPC(model, planner, objective, action_bounds=(-1, 1), policy=policy)
    mpc.act([50.0])
    assert mpc.last_plan.states[0].item() == 50
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)
    assert all(submodule.training for submodule in module.modules())
    assert all(parameter.grad is None for parameter in module.parameters())


def test_learned_distance_is_invariant_to_the_sign_of_a_quaternion():
    spec = mbrl.Spec(("x", "qw", "qx", "qy", "qz"), ("u",), quaternions=("qw",))
    distance = GoalGuide(spec).distance
    state, goal = torch.randn(2, 5, generator=torch.Generator().manual_seed(0))
    signs = torch.tensor([1, -1, -1, -1, -1])
    assert distance(state * signs, goal) == distance(state, goal * signs) == distance(state, goal)
    assert distance(state, state * signs) == 0 < distance(state, goal)
