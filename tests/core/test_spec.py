import json
from dataclasses import asdict

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, strategies

import mbrl
from mbrl.inputs import read_batch
from mbrl.spec import is_velocity_name

IMAGE_SPACE = spaces.Box(0, 255, (12, 20, 3), np.uint8)
NESTED_SPACE = spaces.Dict(
    arm=spaces.Dict(position=spaces.Box(-1, 1, (2,)), speed=spaces.Box(-1, 1, (2,))),
    camera=IMAGE_SPACE,
    gear=spaces.Discrete(3, start=-1),
)
NESTED_SPEC = mbrl.Spec.from_spaces(NESTED_SPACE, spaces.MultiDiscrete([3, 2]))


def test_features_have_names_kinds_and_indices():
    assert [feature[:3] for feature in NESTED_SPEC.features] == [
        ("camera", "image", ()),
        ("arm/position[0]", "scalar", (0,)),
        ("arm/position[1]", "scalar", (1,)),
        ("arm/speed[0]", "velocity", (2,)),
        ("arm/speed[1]", "velocity", (3,)),
        ("gear", "categorical", (4, 5, 6)),
    ]
    assert NESTED_SPEC.indices(["arm"]) == [0, 1, 2, 3]
    assert NESTED_SPEC.action_dim == 5


def test_declared_kinds_replace_inferred_ones_and_survive_hiding():
    names = ("speed", "rate", "q[0]", "q[1]", "q[2]", "q[3]", "yaw")
    spec = mbrl.Spec(names, ("u",), angles=(6,), velocities=("rate",), quaternions=("q[0]",))
    assert [x.kind for x in spec.features] == ["scalar", "velocity", "quaternion", "angle"]
    assert spec.hide_features(["speed"]).features[1][1:3] == ("quaternion", (1, 2, 3, 4))
    assert "quaternion" not in [x.kind for x in spec.hide_features(["q[2]"]).features]


@pytest.mark.parametrize("name", ["qvel[2]", "hip_velocity", "xDot", "theta_dot", "wheelSpeed"])
def test_velocity_word_is_recognized(name):
    assert is_velocity_name(name)


@pytest.mark.parametrize("name", ["level", "travel", "pelvis", "novelty", "bevel", "envelope"])
def test_substring_of_another_word_is_not_a_velocity(name):
    assert not is_velocity_name(name)


def test_spec_equals_its_json_round_trip():
    assert mbrl.Spec(**json.loads(json.dumps(asdict(NESTED_SPEC)))) == NESTED_SPEC


def test_nested_observation_becomes_images_and_one_vector():
    image = np.full(IMAGE_SPACE.shape, 7, np.uint8)
    observation = {"gear": 1, "camera": image, "arm": {"speed": [3, 4], "position": [1, 2]}}
    rows, is_batched = read_batch(observation, NESTED_SPEC)
    assert not is_batched
    assert rows["vector"].tolist() == [[1, 2, 3, 4, 0, 0, 1]]
    assert np.array_equal(rows["camera"], image[None])
    converted_again, _ = read_batch(rows, NESTED_SPEC)
    assert converted_again["vector"].equal(rows["vector"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gear": 2}, "'gear' must be an integer from -1 to 1, not 2"),
        ({"gear": 0.5}, "'gear' must be an integer from -1 to 1, not 0.5"),
        ({"camera": np.zeros((12, 20, 3))}, r"uint8 of shape \[12, 20, 3\], not float64"),
        ({"camera": np.zeros((2, 12, 20, 3), np.uint8)}, "differ in their batch axis"),
        ({"arm": {"position": [1, 2]}}, "has no 'arm/speed'"),
    ],
)
def test_invalid_observation_is_named(change, message):
    with pytest.raises(mbrl.InputError, match=message):
        read_batch(NESTED_SPACE.sample() | change, NESTED_SPEC)


@given(strategies.lists(strategies.integers(1, 6), min_size=1, max_size=4), strategies.integers(0))
def test_categories_encode_as_gymnasium_and_decode_back(counts, seed):
    space = spaces.MultiDiscrete(counts, start=np.arange(len(counts)) - 1, seed=seed)
    categories, sample = mbrl.Categories.from_space(space), space.sample()
    assert categories.encode(sample).tolist() == spaces.flatten(space, sample).tolist()
    assert categories.decode(categories.encode(sample)).tolist() == sample.tolist()


def test_episodes_encode_integer_actions():
    spec = mbrl.Spec(("x",), ()).with_discrete_actions(3)
    episodes = mbrl.Episodes([mbrl.Episode(np.zeros((3, 1)), [2, 0])], spec)
    assert episodes[0].actions.tolist() == [[0, 0, 1], [1, 0, 0]]


def test_model_of_discrete_actions_refuses_continuous_system():
    continuous = mbrl.Spec(("x",), ("u", "v"), (0, 0), (1, 1))
    with pytest.raises(mbrl.InputError, match="discrete actions action=0, action=1, but the task"):
        continuous.with_discrete_actions(2).require_match(continuous, "the task")


def test_unit_in_brackets_is_part_of_the_key_and_an_index_is_not():
    names = ("level [m]", "flow[l/s]", "angle[0]", "pos[x]", "pos[y]")
    spec = mbrl.Spec(names, ("valve",))
    observation = {"level [m]": 1, "flow[l/s]": 2, "angle": [3], "pos": [4, 5]}
    assert spec.flatten(observation).tolist() == [1, 2, 3, 4, 5]
