"""The dm_control suite and other dm_control environments as tasks."""

import re
import sys

import numpy as np
import pytest
from dm_control import composer, mjcf, suite
from dm_control.composer.observation import observable
from dm_control.suite.wrappers import pixels
from gymnasium.utils.env_checker import check_env

import mbrl
from mbrl.spec import make_feature_names
from mbrl.tasks import list_suite_names


@pytest.mark.parametrize("name", list_suite_names())
def test_suite_task_steps_and_declares_its_velocities(name):
    task = mbrl.make_task(name, seed=0, episode_steps=3, action_repeat=2)
    assert task.reset()[0].shape == (len(task.observation_names),)
    assert np.abs(task.system.action_bounds).max() < 10
    first, second = (task.step(task.action_space.sample()) for _ in range(2))
    assert second[0] in task.observation_space
    assert first[2:] == (False, False, {"steps": 2})
    assert second[2:] == (False, True, {"steps": 1})
    with pytest.raises(mbrl.InputError, match="reset"):
        task.step(task.action_space.sample())
    velocities = [feature.name for feature in task.system.features if feature.kind == "velocity"]
    assert velocities == [x for x in task.observation_names if re.search("vel|speed", x)]


def test_decision_repeats_the_action_and_sums_the_rewards():
    task = mbrl.make_task("walker-walk", seed=3, action_repeat=3)
    env = suite.load("walker", "walk", {"random": 3})
    task.reset(), env.reset()
    observation, reward, *_ = task.step(action := np.full(6, 0.5))
    steps = [env.step(action) for _ in range(3)]
    assert np.array_equal(observation, task.system.flatten(steps[-1].observation))
    assert reward == sum(step.reward for step in steps)
    assert task.observation_names[13:16] == ("orientations[13]", "height", "velocity[0]")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_task_passes_the_gymnasium_checker():
    check_env(mbrl.make_task("cup-catch"), skip_render_check=True)


@pytest.mark.parametrize(
    ("name", "joint"),
    [("cheetah-run", "rooty"), ("hopper-hop", "rooty"), ("reacher-easy", "shoulder")],
)
def test_angles_are_the_unlimited_hinges(name, joint):
    task = mbrl.make_task(name, seed=0)
    observation, _ = task.reset()
    assert observation[list(task.system.angles)] == task.env.physics.named.data.qpos[joint]


def test_unknown_task_gets_suggestions():
    with pytest.raises(mbrl.InputError, match=r"'cartpole-swingupp'.*cartpole-swingup"):
        mbrl.make_task("cartpole-swingupp")


@pytest.mark.parametrize(("seconds", "steps"), [(1, 50), (40, 2000)])
def test_task_adopts_the_time_limit(seconds, steps):
    env = suite.load("pendulum", "swingup", {"time_limit": seconds})
    assert mbrl.make_task(env).episode_steps == steps


def make_composer_env(**values):
    """Make a Composer environment that observes its random position, and constant `values`."""

    class Slider(composer.ModelWrapperEntity):
        def initialize_episode(self, physics, random_state):
            physics.data.qpos[:] = random_state.rand()

    class ObservedTask(composer.NullTask):
        @property
        def task_observables(self):
            observables = {"position": observable.Generic(lambda physics: physics.data.qpos)}
            observables |= {key: observable.Generic(lambda _, x=x: x) for key, x in values.items()}
            for member in observables.values():
                member.enabled = True
            return observables

    model = mjcf.from_xml_string("""
        <mujoco><worldbody><body><joint name="j"/><geom size="1"/></body></worldbody>
        <actuator><motor joint="j"/></actuator></mujoco>""")
    return composer.Environment(ObservedTask(Slider(model)), time_limit=1)


def test_composer_environment_follows_the_seed():
    task = mbrl.make_task(make_composer_env())
    assert task.reset(seed=1)[0] == task.reset(seed=1)[0] == np.random.RandomState(1).rand()
    assert task.reset(seed=2)[0] == np.random.RandomState(2).rand()
    with pytest.raises(mbrl.InputError, match="Composer"):
        task.pose(j=0)


def test_composer_image_loses_its_buffer_axis():
    image = np.full((2, 4, 3), 7, np.uint8)
    observation, _ = mbrl.make_task(make_composer_env(camera=image)).reset(seed=1)
    assert np.array_equal(observation["camera"], image)
    assert observation["vector"].tolist() == [np.random.RandomState(1).rand()]


def test_nested_dicts_and_python_numbers_keep_their_order():
    env = suite.load("pendulum", "swingup")
    nest = {"z": 1.0, "arm": {"y": np.array([2.0, 3.0]), "x": 4}}
    env.task.get_observation = lambda physics: nest
    task = mbrl.make_task(env)
    assert task.observation_names == ("z", "arm/y[0]", "arm/y[1]", "arm/x")
    assert task.reset()[0].tolist() == task.system.flatten(nest).tolist() == [1, 2, 3, 4]
    nest["z"] = "text"
    with pytest.raises(mbrl.InputError, match="SwingUp must observe a dict of numbers"):
        mbrl.make_task(env)


@pytest.mark.parametrize("pixels_only", [False, True])
def test_pixels_wrapper_passes_its_image_on(pixels_only):
    size = {"height": 6, "width": 8, "camera_id": 0}
    env = pixels.Wrapper(suite.load("pendulum", "swingup"), pixels_only, size)
    task = mbrl.make_task(env, seed=0)
    task.reset()
    observation = task.step([1.0])[0]
    image = env.physics.render(**size)
    assert observation in task.observation_space
    assert np.array_equal(observation if pixels_only else observation["pixels"], image)

    # Format version 1 flattened the image into the vector.
    names = (*(() if pixels_only else task.observation_names), *make_feature_names("pixels", 144))
    flat_task = task.with_observation_of(mbrl.Spec(names, ("action",)))
    assert flat_task.get_observation()[-144:].tolist() == image.ravel().tolist()


def test_pixels_and_observe_give_the_camera_image_beside_features():
    task = mbrl.make_task("point_mass-easy", pixels=96, observe=["velocity"], seed=0)
    task.reset()
    observation, physics = task.step([1.0, 0.0])[0], task.env.physics
    flags = {"shadow": False, "reflection": False}
    assert np.array_equal(
        observation["pixels"], physics.render(96, 96, 0, render_flag_overrides=flags)
    )
    assert observation["vector"].tolist() == physics.velocity().tolist()


def test_missing_dm_control_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "dm_control", None)
    with pytest.raises(mbrl.InputError, match=r"pip install --no-deps dm-control$"):
        mbrl.make_task("cartpole-swingup")
