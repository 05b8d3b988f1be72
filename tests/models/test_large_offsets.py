"""States whose offset dwarfs their steps, and code that computes in float64."""

import numpy as np
import pytest
import torch
from torch import nn

import mbrl
from mbrl.episodes import select_vector_dtype
from mbrl.experiments import check, fit
from mbrl.inputs import read_device
from mbrl.models import RSSM, ActorCritic, Ensemble, FunctionModel, GoalGuide, Trainable
from mbrl.planners import ICEM

NORTHING = 4_000_000.03
SPEC = mbrl.Spec(("northing",), ("speed",), (-1,), (1,))


def make_episodes(origin=NORTHING):
    """Return episodes of x' = x + 0.1 u within a few metres of `origin`."""
    rng, episodes = np.random.default_rng(0), []
    for actions in rng.uniform(-1, 1, (10, 30, 1)):
        states = origin + rng.uniform(-2, 2) + np.cumsum([[0], *(0.1 * actions)], axis=0)
        episodes.append(mbrl.Episode(states, actions, -np.abs(states[1:, 0] - origin)))
    return mbrl.Episodes(episodes, SPEC)


def move_point(state, action):
    return state + 0.1 * action


def make_controller(model, objective, **arguments):
    return mbrl.MPC(model, ICEM(horizon=3), objective, action_bounds=(-1, 1), **arguments)


def run_controller(mpc, step_count=5, **arguments):
    """Return the distance that `mpc` moves the point from `NORTHING`."""
    state = np.array([NORTHING])
    for _ in range(step_count):
        state = move_point(state, mpc.act(state, **arguments))
    return state[0] - NORTHING


class PointModel(mbrl.Model):
    def step(self, state, action, noise):
        return mbrl.Step(next_state := move_point(state, action), next_state)


class LinearPoint(nn.Linear):
    def __init__(self, dtype):
        super().__init__(1, 1, bias=False, dtype=dtype)
        nn.init.constant_(self.weight, 0.1)

    def forward(self, state, action):
        return state + super().forward(action)


class MatrixModel(mbrl.Model):
    def __init__(self):
        self.matrix = torch.tensor([[0.1]], dtype=torch.float64)

    def step(self, state, action, noise):
        return mbrl.Step(next_state := state + action @ self.matrix, next_state)


@pytest.mark.parametrize(
    ("offset", "step", "expected"),
    [
        (0, 1e-9, np.float32),
        (1, 1e-9, np.float32),
        (100, 1, np.float32),
        (47.4, 1e-6, np.float64),
        (4e6, 0.1, np.float64),
        (1.7e9, 0.01, np.float64),
    ],
)
def test_float64_is_selected_only_where_the_offset_dwarfs_the_steps(offset, step, expected):
    states = offset + step * np.arange(4.0)[:, None]
    episode = mbrl.Episode(states, np.zeros((3, 1)))
    assert np.array_equal(episode.observations, states)
    assert select_vector_dtype([episode]) is expected


@pytest.mark.parametrize(
    "model",
    [
        FunctionModel(move_point, numpy=True),
        FunctionModel(move_point),
        FunctionModel(LinearPoint(torch.float64)),
        PointModel(),
        MatrixModel(),
    ],
)
def test_goal_is_reached_at_a_large_offset(model):
    mpc = make_controller(model, mbrl.Goal())
    assert run_controller(mpc, goal=[NORTHING + 0.17]) == pytest.approx(0.17, abs=0.02)
    assert mpc.last_plan.states[-1].item() - NORTHING == pytest.approx(0.17, abs=0.03)


def test_objectives_and_context_keep_float64():
    model, target = FunctionModel(move_point, numpy=True), NORTHING + 0.17
    track = mbrl.Track([[target]])
    assert run_controller(make_controller(model, track)) == pytest.approx(0.17, abs=0.02)
    reward = mbrl.Reward(lambda s, a, n, context: -(n[:, 0] - context["target"]).abs())
    distance = run_controller(make_controller(model, reward), context={"target": target})
    assert distance == pytest.approx(0.17, abs=0.02)
    limit = mbrl.Constraint(lambda s, a, n: n[:, 0] - NORTHING - 0.08)
    assert 0.06 < run_controller(make_controller(model, track + limit)) <= 0.08


def test_float32_code_that_would_lose_steps_is_refused():
    layer = nn.Linear(1, 1)
    model = FunctionModel(lambda state, action: state + 0.1 * action + 0 * layer(state))
    with pytest.raises(mbrl.InputError, match=r"Feature 0 is about 4e\+06.*float32"):
        make_controller(model, mbrl.Goal()).act([NORTHING], goal=[NORTHING + 1])
    with pytest.raises(mbrl.InputError, match="float32"):
        Trainable(model, SPEC).fit(make_episodes(), steps=1)
    reward = mbrl.Reward(lambda s, a, n: layer(n)[:, 0])
    with pytest.raises(mbrl.InputError, match=r"reward function.*float32"):
        make_controller(FunctionModel(move_point, numpy=True), reward).act([NORTHING])


def test_functions_of_either_dtype_combine_at_ordinary_magnitudes():
    float32_matrix, float64_matrix = torch.eye(1), torch.eye(1, dtype=torch.float64)
    for model, matrix in (
        (FunctionModel(move_point, numpy=True), float32_matrix),
        (FunctionModel(lambda s, a: s @ float64_matrix + 0.1 * a), float32_matrix),
        (FunctionModel(move_point), float64_matrix),
        (MatrixModel(), float32_matrix),
    ):
        reward = mbrl.Reward(lambda s, a, n, matrix=matrix: -(n @ matrix)[:, 0].square())
        mpc = make_controller(model, reward, policy=lambda x, noise: -x @ float32_matrix)
        assert all(mpc.act([1.0])[0] < -0.7 for _ in range(2))


def test_ordinary_states_stay_float32():
    dtypes = set()

    def record_dtype(state, action):
        dtypes.add(state.dtype)
        return state + action

    make_controller(FunctionModel(record_dtype), mbrl.Goal()).act(np.ones(1), goal=[0.0])
    assert dtypes == {torch.float32}
    model = Ensemble(1, 1, hidden=(4,))
    model.fit(make_episodes(0), steps=1)
    assert torch.float64 not in {tensor.dtype for tensor in model.state_dict().values()}


def test_fitted_run_resolves_steps_at_a_large_offset(tmp_path):
    config = {"model": {"hidden": [16], "members": 2}}
    fit(make_episodes(), delay=0, updates=200, config=config, out=tmp_path / "run")
    mpc = mbrl.load(tmp_path / "run", objective=mbrl.Goal(), planner=ICEM(horizon=3))
    change = mpc.model.predict([[NORTHING]], [[0.5]]).mean.item() - NORTHING
    assert change == pytest.approx(0.05, abs=0.01)
    assert run_controller(mpc, goal=[NORTHING + 0.17]) == pytest.approx(0.17, abs=0.03)
    assert not check(mpc.model, data=make_episodes(), horizon=2).problems


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: Ensemble(1, 1, hidden=(8,), history=1),
        lambda: RSSM(1, 1, width=8, deterministic=8, length=3),
        lambda: Trainable(LinearPoint(torch.float64), SPEC),
    ],
)
def test_fit_and_value_do_not_depend_on_the_offset(make_model):
    results = []
    for origin in (0, NORTHING):
        model, episodes = make_model(), make_episodes(origin)
        error = model.fit(episodes, steps=3).error
        value = ActorCritic(model, width=8, horizon=2, batch_size=8)
        value.fit(model, episodes, steps=2)
        restored = make_model()
        restored.adopt(SPEC)
        restored.load_state_dict(model.state_dict())
        mpc = mbrl.MPC(restored, ICEM(horizon=2, iterations=1), **value.arguments())
        mpc.act([origin + 0.1])
        plan = mpc.last_plan
        results.append([error, plan.score.item(), *(plan.states[:, 0] - origin).tolist()])
    assert results[1] == pytest.approx(results[0], rel=0.01, abs=1e-3)


def test_learned_distance_does_not_depend_on_the_offset():
    distances = []
    for origin in (0, NORTHING):
        guide, restored = (GoalGuide(SPEC, landmarks=4) for _ in range(2))
        guide.fit(make_episodes(origin), steps=2)
        restored.load_state_dict(guide.state_dict())
        start = torch.tensor([origin + 0.1], dtype=restored.landmarks.dtype)
        distances.append(restored.distance(start, restored.landmarks).tolist())
    assert distances[1] == pytest.approx(distances[0], abs=0.01)


@pytest.mark.parametrize("device", ["mps", torch.device("mps:0"), "xpu", "meta"])
def test_unsupported_device_is_refused_even_if_it_is_available(device, monkeypatch):
    tensor = torch.empty(0)
    monkeypatch.setattr(torch, "empty", lambda *arguments, **keywords: tensor)
    with pytest.raises(mbrl.InputError, match=r"device must be 'cpu' or a CUDA device.*float64"):
        read_device(device)
