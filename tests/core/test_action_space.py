"""Planning with discrete and multi-discrete actions."""

import itertools
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from fixtures.systems import SEARCHES, make_controller
from gymnasium import spaces

import mbrl
from mbrl.models import FunctionModel, RecurrentModel
from mbrl.planners import CEM, ICEM, MPPI, Gradient, PolicyOnly, RandomShooting

SAMPLING_PLANNERS = [RandomShooting, CEM, ICEM, MPPI]


def make_discrete_controller(planner, counts, reward, dynamics=lambda x, u: x, **options):
    return make_controller(planner, dynamics, reward, None, action_categories=counts, **options)


def compute_zero_reward(state, action, next_state):
    return 0 * action[:, 0]


@pytest.mark.parametrize("counts", [3, [3, 2]])
@pytest.mark.parametrize(
    "planner",
    [
        RandomShooting(population=3000),
        CEM(population=300, iterations=6),
        ICEM(population=300, iterations=4, beta=0),
        MPPI(population=1000, iterations=4, temperature=0.02),
        Gradient(population=128),
    ],
    ids=lambda planner: type(planner).__name__,
)
def test_plan_matches_enumerated_optimum(planner, counts):
    categories = mbrl.Categories.from_counts(counts)
    effects = torch.tensor([-1.0, 0.3, 1.7, 0.0, 0.45])[: categories.size, None]
    reference, starts = torch.tensor([[0.0], [1.5], [0.9], [2.6]]), [[-0.2], [1.4], [2.3]]
    objective = mbrl.Track(reference)
    mpc = make_discrete_controller(
        replace(planner, horizon=3), counts, objective, lambda x, u: x + u @ effects
    )
    actions = mpc.act(starts)

    choices = list(itertools.product(*map(range, categories.counts)))
    plans = np.reshape(list(itertools.product(choices, repeat=3)), (-1, 3, *categories.shape))
    displacements = (categories.encode(plans) @ effects.numpy()).cumsum(1)
    costs = np.square(np.array(starts)[:, None, None] + displacements - reference[1:].numpy())
    costs = costs.sum((2, 3))
    assert mpc.last_plan.score.numpy() == pytest.approx(-costs.min(1), abs=1e-4)
    assert np.array_equal(
        mpc.action_categories.decode(mpc.last_plan.actions), plans[costs.argmin(1)]
    )
    assert np.array_equal(actions, plans[costs.argmin(1), 0])


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Discrete(3), 2),
        (spaces.Discrete(3, start=-1), 1),
        (spaces.MultiDiscrete([3, 2], start=[1, 0]), [3, 1]),
        (spaces.MultiDiscrete([[2, 3]]), [[1, 2]]),
    ],
)
def test_act_returns_members_of_the_action_space(space, expected):
    model = FunctionModel(lambda x, u: x)
    model.adopt(mbrl.Spec.from_spaces(spaces.Box(-1, 1, (1,)), space))
    objective = mbrl.Reward(lambda x, u, y: u @ torch.arange(float(u.shape[1])))
    mpc = mbrl.MPC(model, CEM(horizon=1), objective)
    action, tensor = mpc.act([0.0]), mpc.act(torch.zeros(1))
    assert space.contains(action)
    assert isinstance(action, np.ndarray if space.shape else np.int64)
    assert action.tolist() == tensor.tolist() == expected
    assert tensor.dtype == torch.int64
    for environment_count in (1, 2):
        mpc.reset()
        actions = mpc.act(np.zeros((environment_count, 1)))
        assert gymnasium.vector.utils.batch_space(space, environment_count).contains(actions)


@pytest.mark.parametrize(
    ("previous_action", "expected"),
    [(0, [10, 10]), ([2, 1], [30, 20]), (torch.tensor(1), [20, 20])],
)
def test_previous_action_takes_integers(previous_action, expected):
    effects = torch.tensor([[10.0], [20.0], [30.0]])
    model = RecurrentModel(lambda x, u, delayed: (x + delayed, u @ effects), torch.zeros(1))
    mpc = mbrl.MPC(model, CEM(horizon=1), mbrl.Reward(compute_zero_reward), action_categories=3)
    mpc.act(np.zeros((2, 1)), previous_action=previous_action)
    assert mpc.last_plan.states[:, 1, 0].tolist() == expected


@pytest.mark.parametrize(
    ("previous_action", "message"),
    [(3, "from 0 to 2, not 3"), (0.5, "not 0.5"), ([[0], [1]], r"shape \[\] or \[2\]")],
)
def test_invalid_previous_action_raises(previous_action, message):
    mpc = make_discrete_controller(CEM(horizon=1), 3, compute_zero_reward)
    with pytest.raises(mbrl.InputError, match=f"previous_action .*{message}"):
        mpc.act(np.zeros((2, 1)), previous_action=previous_action)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (None, {"action_categories": 0}, "action_categories must be"),
        (None, {"action_categories": 2, "action_bounds": (-1, 1)}, "take no action_bounds"),
        (mbrl.Spec.from_dimensions(1, 2), {"action_categories": 3}, "length 3, but .* length 2"),
        (
            mbrl.Spec.from_dimensions(1, 1).with_discrete_actions([2, 2]),
            {"action_categories": 4},
            r"is \[4\], but .* has \[2, 2\]",
        ),
    ],
)
def test_invalid_action_categories_raise(spec, options, message):
    model = FunctionModel(lambda x, u: x)
    model.spec = spec
    with pytest.raises(mbrl.InputError, match=message):
        mbrl.MPC(model, CEM(), mbrl.Reward(compute_zero_reward), **options)


@pytest.mark.parametrize("planner_class", SEARCHES)
def test_ties_favour_no_category(planner_class):
    # With this spread, most parameters are clipped to -1 or 1.
    planner = planner_class(horizon=2, population=1, spread=10).with_budget(15)
    mpc = make_discrete_controller(planner, 3, compute_zero_reward, lambda x, u: x + 0 * u[:, :1])
    frequencies = np.bincount(mpc.act(np.zeros((2000, 1)))) / 2000
    assert frequencies == pytest.approx([1 / 3] * 3, abs=0.04)


def test_warm_start_preserves_tied_actions():
    planner = CEM(horizon=4, population=1, iterations=1, spread=1e-9)
    mpc = make_discrete_controller(planner, 5, compute_zero_reward)
    mpc.act(np.zeros((8, 1)))
    previous_plan = mpc.last_plan.actions
    mpc.act(np.zeros((8, 1)))
    assert torch.equal(mpc.last_plan.actions[:, :-1], previous_plan[:, 1:])


@pytest.mark.parametrize("planner", [ICEM(execute="mean", beta=1), CEM(), MPPI()])
def test_warm_start_keeps_every_category_reachable(planner):
    objective = mbrl.Reward(lambda x, u, y, context: -(y[:, 0] - context["target"]).square())
    mpc = make_discrete_controller(planner, 2, objective, lambda x, u: x + 0.1 * u.diff())
    for target in (-2, -2, -2, 2):
        actions = mpc.act(np.zeros((8, 1)), context={"target": target})
    assert actions.tolist() == [1] * 8


def test_policy_only_executes_the_argmax_of_each_variable():
    def compute_logits(features, noise):
        return features * torch.tensor([1.0, 0.0, -1.0, -2.0, 2.0])

    mpc = make_discrete_controller(PolicyOnly(), [3, 2], compute_zero_reward, policy=compute_logits)
    assert mpc.act([[5.0], [-5.0]]).tolist() == [[0, 1], [2, 0]]


def test_nan_policy_raises():
    mpc = make_discrete_controller(PolicyOnly(), 2, compute_zero_reward, policy=lambda x, w: w / 0)
    with pytest.raises(mbrl.PlanningError):
        mpc.act([0.0])


@pytest.mark.parametrize("planner_class", SAMPLING_PLANNERS)
def test_policy_proposals_find_a_sparse_optimum(planner_class):
    # Only one of the 4 ** 12 plans is rewarded: the one that cycles through the actions.
    def select_action(state, noise=None):
        return (state % 4 == torch.arange(4)).float()

    def count_correct_actions(state, action):
        return state + (select_action(state) * action).sum(1, keepdim=True)

    objective = mbrl.Terminal(lambda state: (state[:, 0] == 13).float())
    planner = planner_class(horizon=12, population=40)
    mpc = make_discrete_controller(
        planner, 4, objective, count_correct_actions, policy=select_action
    )
    assert mpc.act([1.0]) == 1
    assert mpc.last_plan.score == 1


def test_gradient_rejects_a_model_that_takes_the_argmax():
    mpc = make_discrete_controller(
        Gradient(), 2, lambda x, u, y: y[:, 0], lambda x, u: x + u.argmax(1, keepdim=True)
    )
    with pytest.raises(mbrl.InputError, match="no gradients"):
        mpc.act([0.0])


def predict_cartpole(state, action):
    _, velocity, angle, angular_velocity = state.unbind(1)
    force = (10 * (action[:, 1] - action[:, 0]) + 0.05 * angular_velocity**2 * angle.sin()) / 1.1
    inertia = 0.5 * (4 / 3 - 0.1 * angle.cos() ** 2 / 1.1)
    angular_acceleration = (9.8 * angle.sin() - angle.cos() * force) / inertia
    acceleration = force - 0.05 * angular_acceleration * angle.cos() / 1.1
    rates = [velocity, acceleration, angular_velocity, angular_acceleration]
    return state + 0.02 * torch.stack(rates, dim=1)


@pytest.mark.parametrize("planner_class", SAMPLING_PLANNERS)
def test_default_executed_plan_balances_cartpole(planner_class):
    objective = mbrl.Reward(lambda x, u, y: -y[:, 2].square() - 0.01 * y[:, 0].square())
    mpc = make_discrete_controller(planner_class(horizon=10), 2, objective, predict_cartpole)
    env = gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    for _ in range(80):
        observation, _, terminated, _, _ = env.step(mpc.act(observation))
        assert not terminated
    assert abs(observation[2]) < 0.05
