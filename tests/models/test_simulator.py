import copy
import pickle
import re

import numpy as np
import pytest
import torch
from dm_control import suite
from dm_control.rl import control
from dm_control.suite import pendulum
from dm_control.suite.wrappers import action_noise, action_scale
from gymnasium import wrappers

import mbrl
from mbrl.experiments.config.presets import make_simulator_planner
from mbrl.models import Simulator
from mbrl.planners import CEM, ICEM
from mbrl.tasks import list_suite_names
from mbrl.tasks.dm_control_task import compute_observation

BATCHED_TASKS = re.compile(
    "cartpole|pendulum|acrobot|point_mass|reacher|ball_in_cup|finger|cheetah|walker|hopper"
    "|humanoid-|quadruped-walk|quadruped-run"
)


def step_task(task, plan):
    observations, rewards, *_ = zip(*(task.step(action) for action in plan), strict=True)
    return np.array(observations), np.array(rewards)


def sample_plans(task, count, horizon):
    shape = (count, horizon, task.system.action_dim)
    return np.random.default_rng(0).uniform(*task.system.action_bounds, shape)


@pytest.mark.parametrize("name", list_suite_names())
def test_simulator_matches_the_environment_without_changing_it(name):
    task = mbrl.make_task(name, seed=1, action_repeat=1)
    simulator, plans = Simulator(task), sample_plans(task, 2, 50)
    assert simulator.batched == bool(BATCHED_TASKS.match(name))
    data = task.env.physics.data.ptr
    for initial_step_count in (0, 0, 7):  # A first reset, a second, and a start in mid-episode.
        task.reset()
        for action in plans[0, :initial_step_count]:
            task.step(action)
        before = pickle.dumps((data.qpos, data.qvel, data.qacc_warmstart, data.ctrl, data.xpos))
        observations, rewards = simulator.simulate(plans)
        assert before == pickle.dumps(
            (data.qpos, data.qvel, data.qacc_warmstart, data.ctrl, data.xpos)
        )
        expected = step_task(task, plans[1])
        np.testing.assert_allclose(observations[1], expected[0], rtol=0, atol=1e-6)
        np.testing.assert_allclose(rewards[1], expected[1], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["hopper-hop", "cartpole-two_poles", "fish-swim"])
def test_simulator_sums_repeats_and_splits_plans_into_chunks(name, monkeypatch):
    monkeypatch.setattr("mbrl.models.simulator.backends._MAX_RECORD_BYTES", 10_000)
    task = mbrl.make_task(name, seed=0, action_repeat=3)
    task.reset()
    plans = sample_plans(task, 19, 8)
    observations, rewards = Simulator(task).simulate(plans)
    expected = step_task(task, plans[-1])
    np.testing.assert_allclose(observations[-1], expected[0], rtol=0, atol=1e-6)
    np.testing.assert_allclose(rewards[-1], expected[1], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "name",
    ["reacher-easy", "ball_in_cup-catch", "finger-spin", "finger-turn_easy", "pendulum-swingup"],
)
def test_simulator_matches_nonzero_sparse_rewards(name):
    task = mbrl.make_task(name, seed=2, action_repeat=4)
    simulator = Simulator(task)
    mpc = mbrl.MPC(simulator, ICEM(horizon=12, population=40, iterations=2, spread=1.5))
    observation, total_reward = task.reset()[0], 0
    while total_reward < 4:  # The end of the episode raises.
        action = mpc.act(observation)
        predicted = simulator.simulate(action[None, None])[1].item()
        observation, reward, *_ = task.step(action)
        assert predicted == reward
        total_reward += reward


def test_simulator_matches_a_dm_control_environment_under_runge_kutta():
    env = suite.load("cheetah", "run", {"random": 0})
    env.physics.model.opt.integrator = 1  # Runge-Kutta
    mpc = mbrl.MPC(Simulator(env, action_repeat=2), CEM(horizon=2, population=6))
    action = mpc.act(env.reset().observation)
    steps = [env.step(action) for _ in range(2)]
    expected = mpc.model.spec.flatten(steps[-1].observation)
    assert mpc.last_plan.states[1].numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("domain", ["lqr", "cartpole"])
def test_diverging_plan_does_not_affect_other_plans(domain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = mbrl.make_task({"lqr": "lqr-lqr_2_1", "cartpole": "cartpole-balance"}[domain], seed=0)
    task.reset()
    simulator, plans = Simulator(task), np.zeros((3, 4, 1))
    finite_rewards = simulator.simulate(plans)[1]
    plans[1, 1] = np.nan
    rewards = simulator.simulate(plans)[1]
    assert np.isnan(rewards[1]).all()
    assert np.array_equal(rewards[[0, 2]], finite_rewards[[0, 2]])
    assert np.array_equal(simulator.simulate(np.zeros((3, 4, 1)))[1], finite_rewards)


class ThreeStepTask(pendulum.SwingUp):
    """Terminates at step 3, and observes a plain dict that is not in alphabetical order."""

    def get_observation(self, physics):
        return {"velocity": physics.velocity(), "position": physics.position()}

    def get_reward(self, physics):
        return 1.0

    def get_termination(self, physics):
        return 0.0 if physics.time() > 0.05 else None


@pytest.mark.parametrize("flat", [False, True])
def test_simulator_matches_terminations_and_feature_order(flat):
    physics = pendulum.Physics.from_xml_string(*pendulum.get_model_and_assets())
    env = control.Environment(physics, ThreeStepTask(), flat_observation=flat)
    task = mbrl.make_task(env, seed=0, action_repeat=2)
    start, simulator = torch.tensor(task.reset()[0][None]), Simulator(task)
    trajectory = simulator.rollout(simulator.start(start), torch.ones(3, 1, 1, 1), None)
    assert trajectory.terminations.flatten().tolist() == [False, True, True]
    assert trajectory.rewards.flatten().tolist() == [2, 1, 0]
    expected = step_task(task, np.ones((2, 1)))[0]
    assert trajectory.observations[1:3, 0, 0, 0].numpy() == pytest.approx(expected, abs=1e-6)


def test_simulator_refuses_unsupported_environments_and_batches():
    with pytest.raises(mbrl.InputError, match="legacy_step"):
        Simulator(suite.load("pendulum", "swingup", environment_kwargs={"legacy_step": False}))
    with pytest.raises(mbrl.InputError, match="cannot plan on gym:Pendulum"):
        Simulator(mbrl.make_task("gym:Pendulum-v1"))
    env = suite.load("pendulum", "swingup")
    env.task.get_observation = lambda physics: {"camera": np.zeros((2, 2, 3), np.uint8)}
    with pytest.raises(mbrl.InputError, match="predicts only vectors"):
        Simulator(env)
    task = mbrl.make_task("pendulum-swingup")
    with pytest.raises(mbrl.InputError, match="action repeat of 4"):
        Simulator(task, action_repeat=3)
    with pytest.raises(mbrl.InputError, match="one observation"):
        mbrl.MPC(Simulator(task), CEM()).act(np.zeros((2, 3)))


def test_default_horizon_has_the_same_duration_at_any_action_repeat():
    tasks = (mbrl.make_task("finger-spin", action_repeat=repeat) for repeat in (1, 2, 5, 20))
    assert [make_simulator_planner(task).horizon for task in tasks] == [12, 6, 3, 1]


def assert_simulator_matches(task):
    task.reset(seed=0)
    plans = np.repeat(sample_plans(task, 1, 3), 3, axis=1)
    simulator = Simulator(task)
    predicted = simulator.simulate(plans)
    for actual, expected in zip(predicted, step_task(task, plans[0]), strict=True):
        np.testing.assert_allclose(actual[0], expected, rtol=0, atol=1e-6)
    return simulator


class WeightedPhysics(pendulum.Physics):
    def pole_vertical(self):
        return self.weight


def test_simulator_follows_overrides_constants_and_scaled_actions(monkeypatch):
    physics = WeightedPhysics.from_xml_string(*pendulum.get_model_and_assets())
    physics.weight = 1.0
    task = mbrl.make_task(control.Environment(physics, pendulum.SwingUp()))
    assert not assert_simulator_matches(pickle.loads(pickle.dumps(task))).batched
    env = suite.load("pendulum", "swingup")
    env.task.get_reward = lambda physics: physics.data.qvel[0]
    assert not assert_simulator_matches(mbrl.make_task(env)).batched
    env = action_scale.Wrapper(suite.load("cartpole", "swingup"), 0.0, 10.0)
    assert assert_simulator_matches(mbrl.make_task(env, action_repeat=2)).batched
    monkeypatch.setattr(pendulum, "_COSINE_BOUND", -1.0)
    assert not assert_simulator_matches(mbrl.make_task("pendulum-swingup")).batched


def test_simulator_names_the_wrapper_or_override_that_it_refuses():
    env = suite.load("pendulum", "swingup")
    with pytest.raises(mbrl.InputError, match=r"action_noise\.Wrapper"):
        Simulator(mbrl.make_task(action_noise.Wrapper(env)))
    with pytest.raises(mbrl.InputError, match="TransformReward"):
        Simulator(wrappers.TransformReward(mbrl.make_task(env), abs))
    assert Simulator(wrappers.RecordEpisodeStatistics(mbrl.make_task(env))).batched
    for part, method in ((env, "step"), (env.physics, "set_control"), (env.task, "before_step")):
        setattr(part, method, lambda *_: None)
        with pytest.raises(mbrl.InputError, match=f"cannot run the {method} of"):
            Simulator(env)
        delattr(part, method)

    def get_reward(physics):
        env.task.previous_time = physics.time()

    env.task.get_reward = get_reward
    with pytest.raises(mbrl.InputError, match="assigns previous_time"):
        Simulator(env)


@pytest.mark.parametrize(
    "name",
    ["pendulum-swingup", "cartpole-swingup", "acrobot-swingup", "ball_in_cup-catch", "lqr-lqr_2_1"],
)
def test_simulator_plans_from_an_observation_that_determines_the_state(name):
    live, other = (mbrl.make_task(name, seed=seed) for seed in (0, 1))
    live_observation, _ = live.reset()
    other.reset()
    plan, simulator = sample_plans(other, 1, 8)[0], Simulator(live)
    observation = torch.tensor(step_task(other, plan)[0][-1:], dtype=torch.float32)
    actions = torch.tensor(plan[:2, None, None], dtype=torch.float32)
    predicted = simulator.rollout(simulator.start(observation), actions, None).observations
    np.testing.assert_allclose(predicted[1:, 0, 0, 0], step_task(other, plan[:2])[0], atol=1e-4)
    assert np.array_equal(compute_observation(live.env, live.env.physics), live_observation)


def test_simulator_refuses_an_observation_without_a_unique_state():
    task = mbrl.make_task("hopper-hop", seed=0)
    mpc = mbrl.MPC(Simulator(task), CEM(horizon=2, population=6))
    first, _ = task.reset()
    observation = task.step(mpc.act(first.astype(np.float32)))[0]
    with pytest.raises(mbrl.InputError, match="does not determine a state"):
        mpc.act(first)
    clones = copy.deepcopy(mpc), pickle.loads(pickle.dumps(mpc))
    expected = mpc.act(observation)
    assert all(np.array_equal(clone.act(observation), expected) for clone in clones)
    task = mbrl.make_task("pendulum-swingup")
    with pytest.raises(mbrl.InputError, match="does not determine a state"):
        Simulator(task).start(torch.tensor([[2.0, 0.0, 0.0]]))  # No angle has the cosine 2.


def test_policy_is_rolled_out_on_the_simulated_observations():
    task, inputs = mbrl.make_task("walker-walk", seed=0), []

    def compute_action(features, noise):
        inputs.append(features[0].clone())
        return torch.full_like(noise, 0.5)

    mpc = mbrl.MPC(Simulator(task), ICEM(horizon=3, population=12), policy=compute_action)
    mpc.act(task.reset()[0])
    expected = step_task(task, np.full((2, 6), 0.5))[0]
    np.testing.assert_allclose(torch.stack(inputs[-2:]), expected, atol=1e-5)
