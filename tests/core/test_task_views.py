"""What a task observes under `hide`, `pixels` and `observe`, and for a stored spec."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from fixtures.environments import ConstantEnv, LedgeEnv, make_camera_env, make_image_space
from gymnasium import spaces

import mbrl
from mbrl.spec import make_feature_names


def make_vector_env():
    space = spaces.Dict(position=spaces.Box(-9, 9, (2,)), velocity=spaces.Box(-9, 9, (2,)))
    return ConstantEnv(space, {"position": np.float32([1, 2]), "velocity": np.float32([3, 4])})


def make_image_env(channel_count=3):
    """Make an environment whose 4 x 4 image has the values 0, 8, ..., 120 in every channel."""
    image = np.arange(0, 128, 8, dtype=np.uint8).reshape(4, 4, 1).repeat(channel_count, axis=2)
    return ConstantEnv(make_image_space(*image.shape), image)


@pytest.mark.parametrize("pixels", [False, True])
def test_observed_images_are_passed_on_and_not_rendered(pixels):
    env = make_image_env()
    task = mbrl.make_task(env, pixels=pixels)
    assert task.system.image == (4, 4, 3)
    assert np.array_equal(task.reset()[0], env.observation)

    env = make_camera_env()
    task = mbrl.make_task(env, pixels=pixels)
    observation, _ = task.reset()
    assert task.observation_names[1:4] == ("arm/position[1]", "arm/speed", "gear[0]")
    assert observation["vector"].tolist() == [1, 2, 3, 0, 0, 1]
    assert np.array_equal(observation["camera"], env.observation["camera"])
    assert not np.shares_memory(observation["camera"], env.observation["camera"])


@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_pixels_resizes_an_observed_image_by_averaging(channel_count):
    image, _ = mbrl.make_task(make_image_env(channel_count), pixels=2).reset()
    assert np.moveaxis(image, 2, 0).tolist() == [[[20, 36], [84, 100]]] * channel_count


@pytest.mark.parametrize(("pixels", "size"), [(True, 64), (96, 96), (np.int64(8), 8)])
def test_pixels_sets_the_size_of_a_rendered_image(pixels, size):
    image, _ = mbrl.make_task(make_vector_env(), pixels=pixels).reset()
    assert np.array_equal(image, np.full((size, size, 3), 50))


def test_observe_keeps_features_in_the_order_of_the_state():
    task = mbrl.make_task(make_vector_env(), pixels=8, observe=["velocity", "position[1]"])
    observation, _ = task.reset()
    assert task.observation_names == ("position[1]", "velocity[0]", "velocity[1]")
    assert (observation["pixels"].shape, observation["vector"].tolist()) == ((8, 8, 3), [2, 3, 4])
    assert (task.state.tolist(), task.feature_indices) == ([1, 2, 3, 4], [1, 2, 3])
    observation, _ = mbrl.make_task(make_camera_env(), observe=["arm"]).reset()
    assert observation["vector"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("make_env", "options", "message"),
    [
        *(
            (make_vector_env, {"pixels": size}, "integer from 2 to 2048")
            for size in (0, 1, -64, 64.0, "64", 10**6)
        ),
        (make_vector_env, {"observe": ["position"]}, "Add pixels=True"),
        (make_vector_env, {"pixels": True, "observe": ["height"]}, "Unknown.*'height'"),
        (make_vector_env, {"pixels": True, "hide": ["position"]}, "either --pixels or --hide"),
        (make_vector_env, {"hide": ["position", "velocity"]}, "every feature"),
        (make_camera_env, {"hide": ["gear"], "observe": ["arm"]}, "either hide or observe"),
        (make_image_env, {"observe": ["position"]}, "only images"),
    ],
)
def test_invalid_views_are_refused(make_env, options, message):
    with pytest.raises(mbrl.InputError, match=message):
        mbrl.make_task(make_env(), **options)


@pytest.mark.parametrize(
    ("make_env", "options"),
    [
        (make_vector_env, {}),
        (make_vector_env, {"hide": ["velocity[0]"]}),
        (make_vector_env, {"pixels": 96}),
        (make_vector_env, {"pixels": 8, "observe": ["velocity"]}),
        (make_vector_env, {"pixels": 8, "observe": ["velocity", "position"]}),
        (make_image_env, {}),
        (make_image_env, {"pixels": 8}),
        (make_camera_env, {}),
        (make_camera_env, {"pixels": 2, "observe": ["gear"]}),
        (make_camera_env, {"hide": ["arm/speed"]}),
        (make_camera_env, {"hide": ["arm", "gear"]}),
    ],
)
def test_with_observation_of_restores_each_view(make_env, options):
    expected = mbrl.make_task(make_env(), **options)
    stored_spec = mbrl.Spec(**json.loads(json.dumps(asdict(expected.system))))
    actual = mbrl.make_task(make_env(), pixels=16).with_observation_of(stored_spec)
    assert actual.system == expected.system
    observation, _ = actual.reset()
    assert observation in actual.observation_space
    np.testing.assert_equal(observation, expected.reset()[0])


def test_with_observation_of_renders_for_a_model_of_rendered_images():
    spec = mbrl.make_task(make_vector_env(), pixels=4).system
    task = mbrl.make_task(make_image_env())
    assert (spec.is_rendered, task.system.is_rendered) == (True, False)
    assert np.array_equal(task.with_observation_of(spec).reset()[0], np.full((4, 4, 3), 50))


def make_flat_spec(**group_sizes):
    names = (make_feature_names(name, size) for name, size in group_sizes.items())
    return mbrl.Spec(sum(names, ()), ("action",), (-1.0,), (1.0,))


@pytest.mark.parametrize(
    ("make_env", "spec", "hidden_indices"),
    [
        (make_image_env, make_flat_spec(observation=48), []),
        (make_camera_env, make_flat_spec(arm=3, camera=48, gear=3), []),
        (make_camera_env, make_flat_spec(arm=3, camera=48, gear=3), [1, 5]),
    ],
)
def test_with_observation_of_restores_the_flat_vector_of_format_1(make_env, spec, hidden_indices):
    env, spec = make_env(), spec.hide_features(hidden_indices)
    task = mbrl.make_task(env).with_observation_of(spec)
    flat = spaces.flatten(env.observation_space, env.observation)
    assert task.system == spec
    assert task.reset()[0].tolist() == np.delete(flat, hidden_indices).tolist()


def test_with_observation_of_restores_nested_names_of_format_1():
    camera_env = make_camera_env()
    space = spaces.Dict(arm=camera_env.observation_space["arm"])
    env = ConstantEnv(space, {"arm": camera_env.observation["arm"]})
    task = mbrl.make_task(env).with_observation_of(make_flat_spec(arm=3).hide_features(["arm[1]"]))
    assert (task.observation_names, task.reset()[0].tolist()) == (("arm[0]", "arm[2]"), [1, 3])


def test_with_observation_of_ignores_a_spec_of_another_system():
    task = mbrl.make_task(LedgeEnv())
    for spec in (None, make_flat_spec(wind=2), make_flat_spec(x=1).with_pixels((8, 8, 1))):
        assert task.with_observation_of(spec) is task
