"""`Goal` and `Waypoints`."""

import math

import numpy as np
import pytest
import torch
from fixtures.systems import integrate_action, make_controller
from hypothesis import given
from hypothesis import strategies as st

import mbrl
from mbrl.models import Ensemble, FunctionModel, Simulator, Trainable
from mbrl.planners import ICEM

SPEC = mbrl.Spec(("angle", "height", "velocity[0]", "velocity[1]"), ("push",), angles=(0,))
PLANNER = ICEM(horizon=2, population=64, iterations=4, beta=0.0)


def compute_rewards(term, states, goal, spec=SPEC, spread=None, terminations=None):
    """Compute the reward of `term` for each of `states`, as the steps of one plan."""
    positions = torch.tensor([states[0], *states], dtype=torch.float32)[:, None, None, None]
    term = term.bound(spec, torch.device("cpu"))
    context = mbrl.Context(None, None, term.read_goal(goal, positions[0, 0, 0]), spread)
    terminations = None if terminations is None else torch.tensor(terminations).view(-1, 1, 1, 1)
    trajectory = mbrl.Trajectory(
        positions, torch.zeros(len(states), 1, 1, 1, 1), terminations=terminations
    )
    return term.rewards(trajectory, context).flatten().tolist()


def run_to_goal(mpc, state, goal, steps):
    positions = [np.asarray(state, float)]
    for _ in range(steps):
        positions.append(positions[-1] + mpc.act(positions[-1], goal=goal))
    return np.array(positions)


@pytest.mark.parametrize(
    ("reward", "expected"), [("dense", [-25, -0.25]), ("indicator", [0, 1]), ("steps", [-1, 0])]
)
def test_goal_reward_kinds_have_the_documented_values(reward, expected):
    term = mbrl.Goal(reward=reward, tolerance=0.6)
    assert compute_rewards(term, [[4, 5], [1.3, 1.4]], [1, 1], None) == pytest.approx(expected)


def test_all_goal_formats_give_the_same_reward():
    state = [[0.5, 3, 7, 7]]
    for features, goal in [
        (["height"], [9, 1, 9, 9]),
        ("height", 1),
        ([1], [1]),
        (None, {"height": 1}),
        (["height"], {"height": torch.tensor(1.0), "velocity": [5, 5]}),
        (lambda s: s[:, 1:2], [1]),
        (lambda s: s[:, 1:2], [9, 1, 9, 9]),
    ]:
        assert compute_rewards(mbrl.Goal(features), state, goal) == [-4]
    assert compute_rewards(mbrl.Goal(lambda s: s[:, 1:2], numpy=True), state, [1]) == [-4]


def test_angle_differences_wrap():
    assert compute_rewards(mbrl.Goal(), [[3, 0, 0, 0]], {"angle": -3}) == pytest.approx(
        [-((2 * math.pi - 6) ** 2)], abs=1e-5
    )


def test_velocities_have_less_weight_only_with_a_pose():
    state, spread = [[0, 2, 20, 0]], torch.tensor([1.0, 4, 10, 10])
    assert compute_rewards(mbrl.Goal(), state, [0, 0, 0, 0]) == pytest.approx([-4 - 1])
    assert compute_rewards(mbrl.Goal(), state, [0, 0, 0, 0], spread=spread) == [-0.25 - 0.25]
    assert compute_rewards(mbrl.Goal(), state, {"velocity": 0}) == [-400]
    assert compute_rewards(mbrl.Goal(scale=[1, 2, 20, 1]), state, [0, 0, 0, 0], spread=spread) == [
        -2
    ]
    # An explicit tolerance keeps its units, whatever the scale.
    for tolerance, expected in ((2.01, 1), (1.99, 0)):
        term = mbrl.Goal(["height"], "indicator", tolerance)
        assert compute_rewards(term, state, [0], spread=spread) == [expected]


@given(st.floats(0.01, 100), st.floats(0.01, 100))
def test_fitted_model_makes_goal_rewards_independent_of_units(first, second):
    walk = np.random.default_rng(0).normal(size=(21, 2))
    scores = []
    for units in (np.ones(2), np.array([first, second])):
        model = Ensemble(2, 1, members=1, hidden=(2,))
        model.fit([mbrl.Episode(walk * units, np.zeros((20, 1)))], steps=1)
        scores += compute_rewards(mbrl.Goal(), [[*units]], [0, 0], None, model.spread)
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)


def test_terminal_state_keeps_its_cost_for_the_remaining_steps():
    assert (
        compute_rewards(mbrl.Goal(), [[2], [2], [2]], [0], None, terminations=[True, False, False])[
            0
        ]
        == -12
    )


def test_each_environment_follows_its_own_changing_goal():
    mpc = make_controller(PLANNER, reward=mbrl.Goal(), bounds=([-1, -1], [1, 1]))
    goals = np.array([[2, -1], [-2, 0.5], [0, 3]])
    final_states = run_to_goal(mpc, np.zeros((3, 2)), goals, 8)[-1]
    assert final_states == pytest.approx(goals, abs=0.15)
    assert run_to_goal(mpc, final_states, {1: [1, 2, 0]}, 8)[-1, :, 1] == pytest.approx(
        [1, 2, 0], abs=0.15
    )


def test_waypoints_are_reached_in_order_and_restart_on_reset():
    mpc = make_controller(PLANNER, reward=mbrl.Goal(tolerance=0.3))
    waypoints = mbrl.Waypoints([3], [-2], [1])
    positions = run_to_goal(mpc, np.zeros((2, 1)), waypoints, 16)[:, 0, 0]
    assert positions.argmax() < positions.argmin()
    assert (positions.max(), positions.min(), positions[-1]) == pytest.approx((3, -2, 1), abs=0.3)
    mpc.reset([True, False])
    mpc.act(np.zeros((2, 1)), goal=waypoints)
    assert mpc.last_aim.waypoint.tolist() == [0, 2]
    mpc.act(np.zeros((2, 1)), goal=mbrl.Waypoints([3], [-2], [5]))
    assert mpc.last_aim.waypoint.tolist() == [0, 0]


def test_new_goal_causes_no_recompilation():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    model = FunctionModel(integrate_action)
    model.adopt(mbrl.Spec(("x", "x_velocity"), ("a", "b"), (-1, -1), (1, 1)))
    mpc = mbrl.MPC(model, ICEM(horizon=1, population=8, iterations=1), mbrl.Goal(), compile=False)
    mpc._executor.run_iteration = torch.compile(
        mpc._executor.run_iteration, backend=record_graph, fullgraph=True
    )
    for _ in range(3):
        mpc.act([0, 0], goal=[1, 1])
    graph_count = len(graphs)
    for goal in ([2, 0], {"x": 3}, {"x_velocity": -1}, mbrl.Waypoints([0, 0], [1, 1])):
        mpc.act([0, 0], goal=goal)
    assert len(graphs) == graph_count > 0


@pytest.mark.parametrize(
    ("term", "goal", "message"),
    [
        (mbrl.Goal(), [1, 2], "has 2 values. Give all 4"),
        (mbrl.Goal(), {"heigth": 1}, "Unknown observation feature 'heigth'"),
        (mbrl.Goal(), {"velocity": [1, 2, 3]}, r"has shape \[3\], not \[2\]"),
        (mbrl.Goal(), {"height": math.nan}, "not finite"),
        (mbrl.Goal(), {"height": "tall"}, "must be numbers"),
        (mbrl.Goal(), {}, "needs any of"),
        (mbrl.Goal("angle"), {"height": 1}, "needs any of angle"),
        (mbrl.Goal(lambda s: s), {"height": 1}, "needs all of"),
        (mbrl.Goal(scale=[1, 2]), [0, 0, 0, 0], "scale has 2 values for 4"),
    ],
)
def test_invalid_goal_raises_a_descriptive_error(term, goal, message):
    with pytest.raises(mbrl.InputError, match=message):
        compute_rewards(term, [[0, 0, 0, 0]], goal)


def test_pose_specifies_only_features_that_its_joints_determine():
    task = mbrl.make_task("walker-walk")
    task.reset(seed=0)
    initial_state = task.env.physics.get_state()
    pose = task.pose(rooty=0.5, right_hip=0.2)
    # A body's direction is the cosine and the sine of its pitch. The hip turns the other way.
    expected = [math.cos(0.5), math.sin(0.5), math.cos(0.3), math.sin(0.3)]
    assert pose == pytest.approx({f"orientations[{i}]": x for i, x in enumerate(expected)})
    assert task.pose(rootz=-0.3) == pytest.approx({"height": 1.0})
    assert (task.env.physics.get_state() == initial_state).all()
    with pytest.raises(mbrl.InputError, match="No observation depends on right_knee alone"):
        task.pose(right_knee=-1)
    with pytest.raises(mbrl.InputError, match="Unknown joint 'hip'"):
        task.pose(hip=1)


def test_simulator_controller_reaches_a_pose():
    task = mbrl.make_task("reacher-easy")
    observation, _ = task.reset(seed=0)
    mpc = mbrl.MPC(Simulator(task), ICEM(horizon=5, population=32), mbrl.Goal())
    goal = task.pose(shoulder=1.0, wrist=-0.5)
    for _ in range(25):
        observation, *_ = task.step(mpc.act(observation, goal=goal))
    assert np.cos(observation[:2] - [1.0, -0.5]).min() > 0.99


@pytest.mark.parametrize("is_custom", [False, True])
def test_fitted_model_measures_angle_scales_on_the_circle(is_custom):
    states = np.random.default_rng(0).normal([math.pi, 5, 0, 0], [0.1, 2, 0, 3], (2001, 4))
    states[:, 0] = (states[:, 0] + math.pi) % (2 * math.pi) - math.pi
    model = (
        Trainable(lambda s, a: s, SPEC, reward=False) if is_custom else Ensemble.for_system(SPEC)
    )
    model.fit(mbrl.Episodes([mbrl.Episode(states, np.zeros((2000, 1)))], SPEC), steps=1)
    assert model.spread.tolist() == pytest.approx([0.1, 2, 1, 3], rel=0.05)


@pytest.mark.parametrize(
    ("name", "weight"), [("angVel", 0.05), ("velx", 0.05), ("x_dot", 0.05), ("level", 1)]
)
def test_velocities_are_recognized_by_name(name, weight):
    spec = mbrl.Spec(("x", name), ("push",))
    assert compute_rewards(mbrl.Goal(), [[0, 1]], [0, 0], spec) == pytest.approx([-(weight**2)])


def test_declared_velocities_override_names():
    spec = mbrl.Spec(("speed", "rate"), ("push",), velocities=("rate",))
    assert compute_rewards(mbrl.Goal(), [[2, 1]], [0, 0], spec) == pytest.approx([-4 - 0.05**2])


QUATERNION_SPEC = mbrl.Spec(("height", *"wxyz", *"abcd"), ("push",), quaternions=("w", "a"))


@given(st.floats(0, 2 * math.pi), st.tuples(*[st.sampled_from([-1, 1])] * 2))
def test_quaternion_distance_depends_only_on_the_rotation(angle, signs):
    state = [-3, math.cos(angle / 2), math.sin(angle / 2), 0, 0, 0, 0, 1, 0]
    goal = [1, signs[0], 0, 0, 0, 0, 0, signs[1], 0]
    # The squared chord between unit quaternions is 2 - 2 |cos(angle / 2)|.
    expected = -(2 - 2 * abs(math.cos(angle / 2)))
    for features, height_reward in ((None, -16), ([*"zyxw"], 0)):
        actual = compute_rewards(mbrl.Goal(features), [state], goal, QUATERNION_SPEC)
        assert actual == pytest.approx([expected + height_reward], abs=1e-5)


def test_negated_quaternion_reaches_the_goal():
    states = [[0, -1, 0, 0, 0, 1, 0, 0, 0], [0, 0, 1, 0, 0, 1, 0, 0, 0]]
    goal = dict(zip("wxyz", [1, 0, 0, 0], strict=True))
    assert compute_rewards(mbrl.Goal(reward="indicator"), states, goal, QUATERNION_SPEC) == [1, 0]
