"""Tasks, `read_batch` and Gymnasium convert random nested spaces to the same observations."""

from collections import OrderedDict

import gymnasium
import numpy as np
import optree
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

import mbrl
from mbrl.inputs import read_batch

KEYS = ["observation", "vector", "pixels", "position", "arm", "Z", "a/b"]
IMAGE_SHAPE = (5, 4, 3)


class SampledEnv(gymnasium.Env):
    """Observes a random sample of its space at each reset."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, observation_space):
        self.observation_space = observation_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}


def sample_space(rng, has_images, depth=0):
    def sample_shape(min_axis_count):
        return tuple(rng.integers(1, 4, rng.integers(min_axis_count, 3)).tolist())

    if depth < 2 and rng.random() < 0.75 - 0.5 * depth:
        children = [sample_space(rng, has_images, depth + 1) for _ in range(rng.integers(1, 4))]
        if rng.random() < 0.3:
            return spaces.Tuple(children)
        keys = [key for key in rng.permutation(KEYS).tolist() if not has_images or key != "vector"]
        mapping_type = OrderedDict if rng.random() < 0.5 else dict
        return spaces.Dict(mapping_type(zip(keys, children, strict=False)))
    match rng.integers(6 if has_images else 4):
        case 0:
            return spaces.Box(-9, 9, sample_shape(0))
        case 1:
            return spaces.Discrete(rng.integers(2, 4), start=rng.integers(-1, 2))
        case 2:
            shape = sample_shape(1)
            return spaces.MultiDiscrete(rng.integers(2, 4, shape), start=rng.integers(-1, 2, shape))
        case 3:
            return spaces.MultiBinary(sample_shape(1))
    return spaces.Box(0, 255, IMAGE_SHAPE, np.uint8)


def is_batch_ambiguous(space):
    """Return whether a sample, or a batch of one, has the shape of the other once it is flat."""
    is_array = isinstance(space, spaces.Box | spaces.MultiBinary)
    if isinstance(space, spaces.Dict) and [*space] == ["observation"]:
        return is_batch_ambiguous(space["observation"])
    return is_array and (space.shape == () or space.shape[:-1] == (1,))


def list_leaves(space, value):
    if isinstance(space, spaces.Dict):
        return [leaf for key, child in space.items() for leaf in list_leaves(child, value[key])]
    if isinstance(space, spaces.Tuple):
        return [leaf for pair in zip(space, value, strict=True) for leaf in list_leaves(*pair)]
    return [(space, value)]


def compute_expected_parts(space, value):
    """Return the images in Gymnasium's order, and then what `flatten` gives of all else."""
    leaves = list_leaves(space, value)
    images = [x for leaf, x in leaves if leaf.shape == IMAGE_SHAPE]
    if not images:
        return [spaces.flatten(space, value)]
    vectors = [spaces.flatten(leaf, x) for leaf, x in leaves if leaf.shape != IMAGE_SHAPE]
    return [*images, np.concatenate(vectors)] if vectors else images


def assert_parts_equal(observation, expected_parts, space):
    parts = observation.values() if isinstance(observation, dict) else [observation]
    for actual, expected in zip(parts, expected_parts, strict=True):
        assert actual.shape == expected.shape, space
        assert np.array_equal(actual, expected), space


@pytest.mark.parametrize("has_images", [False, True])
def test_tasks_and_read_batch_agree_with_gymnasium(has_images):
    rng = np.random.default_rng(0)
    for _ in range(150):
        space = sample_space(rng, has_images)
        if is_batch_ambiguous(space):
            continue
        env = SampledEnv(space)
        task = mbrl.make_task(env)
        samples, converted, expected = [], [], []
        for seed in rng.integers(1000, size=3).tolist():
            converted.append(task.reset(seed=seed)[0])
            samples.append(env.observation)
            expected.append(compute_expected_parts(space, env.observation))
            assert converted[-1] in task.observation_space
            assert_parts_equal(converted[-1], expected[-1], space)

        for observation in (samples[0], converted[0]):
            rows, is_batched = read_batch(observation, task.system)
            assert not is_batched, space
            assert_parts_equal(rows, [part[None] for part in expected[0]], space)

        for count in (1, 2, 3):
            expected_rows = [np.stack(parts) for parts in zip(*expected[:count], strict=True)]
            for batch in (
                concatenate(space, samples[:count], create_empty_array(space, count)),
                optree.tree_map(lambda *parts: np.stack(parts), *converted[:count]),
            ):
                rows, is_batched = read_batch(batch, task.system)
                assert is_batched, space
                rows = {key: rows[key] for key in converted[0]} if isinstance(rows, dict) else rows
                assert_parts_equal(rows, expected_rows, space)
