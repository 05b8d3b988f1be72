"""`MPC.act` with images, nested dicts, and images together with vectors."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from fixtures.systems import make_controller

import mbrl
from mbrl.planners import CEM

PLANNER = CEM(horizon=1, iterations=6)


class BrightnessModel(mbrl.Model):
    """The latent is the image's brightness in [0, 1], plus any vector. The action adds to it."""

    def embed(self, observation):
        if isinstance(observation, dict):
            return self.embed(observation["camera/left"]) + observation["vector"]
        return observation.flatten(1).float().mean(1, keepdim=True) / 250

    def step(self, state, action, noise):
        return mbrl.Step(state + action, state + action)


class DecodingBrightnessModel(BrightnessModel):
    """Predicts the brightness as an observation feature."""

    decodes = True
    start = BrightnessModel.embed


def make_image(brightness, batch_shape=()):
    return np.full((*batch_shape, 20, 36, 3), round(250 * brightness), np.uint8)


def make_nested_observation(brightness, batch_shape=()):
    offset = np.full((*batch_shape, 1), brightness / 2)
    return {"camera": {"left": make_image(brightness / 2, batch_shape)}, "offset": offset}


def make_goal_controller(model_class=BrightnessModel):
    return mbrl.MPC(model_class(), PLANNER, mbrl.Goal(), action_bounds=(-1, 1), compile=False)


@pytest.mark.parametrize("model_class", [BrightnessModel, DecodingBrightnessModel])
@pytest.mark.parametrize("batch_shape", [(), (1,), (2,)])
@pytest.mark.parametrize(
    "make_observation",
    [
        make_image,
        make_nested_observation,
        lambda *arguments: {"pixels": make_image(*arguments)},
        lambda *arguments: torch.from_numpy(make_image(*arguments)),
    ],
)
def test_model_without_spec_plans_to_goal_observation(model_class, batch_shape, make_observation):
    mpc, observation = make_goal_controller(model_class), make_observation(0.2, batch_shape)
    mpc.warmup(observation, goal=make_observation(0.0))
    for goal, expected in ((make_observation(0.8), 0.6), (make_observation(0, batch_shape), -0.2)):
        mpc.reset()
        action = np.asarray(mpc.act(observation, goal=goal))
        assert action == pytest.approx(np.full((*batch_shape, 1), expected), abs=0.02)


def test_decoding_image_model_accepts_goal_features():
    action = make_goal_controller(DecodingBrightnessModel).act(make_image(0.2), goal=[0.5])
    assert action == pytest.approx([0.3], abs=0.02)


def test_image_waypoints_advance_when_reached():
    mpc = make_goal_controller()
    goal = mbrl.Waypoints(make_nested_observation(0.4), make_nested_observation(0.8))
    indices = []
    for brightness in (0.0, 0.4, 0.0):
        mpc.act(make_nested_observation(brightness), goal=goal)
        indices.append(mpc.last_aim.waypoint.item())
    assert indices == [0, 1, 1]


@pytest.mark.parametrize(("dict_class", "expected"), [(dict, [5, 1]), (OrderedDict, [1, 5])])
def test_dict_keys_follow_gymnasium_order(dict_class, expected):
    mpc = make_controller(PLANNER)
    mpc.act(dict_class(velocity=1.0, position={"x": 5.0}))
    assert mpc.last_plan.states[0].tolist() == expected


@pytest.mark.parametrize("make_observation", [make_image, make_nested_observation])
def test_vector_model_rejects_images(make_observation):
    with pytest.raises(mbrl.InputError, match="implement `embed`"):
        make_controller(PLANNER).act(make_observation(0.5))
