"""Tests of studies with discrete actions, context, images and models that observe differently."""

import json

import gymnasium
import numpy as np
import pytest
import torch

import mbrl
from mbrl.experiments import fit, study
from mbrl.experiments.cli.main import main
from mbrl.experiments.studies import run as run_module
from mbrl.models import FunctionModel

STEP_SIZE = 0.1
GOAL_OPTIONS = {"goal": "visited:position", "tolerance": 0.03, "episode_steps": 12}
SWEEP = {"planners": "cem", "horizons": [1], "seeds": 4, "budget": 60, "workers": 0}


class Dimmer(gymnasium.Env):
    """A point in the unit square, rendered as the red and green of a uniform image."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"
    action_space = gymnasium.spaces.Box(-1, 1, (2,))
    observation_space = gymnasium.spaces.Dict(
        {"position": gymnasium.spaces.Box(0, 1, (2,)), "time": gymnasium.spaces.Box(0, 99, (1,))}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time = self.np_random.uniform(0.3, 0.7, 2), 0
        return self.get_observation(), {}

    def step(self, action):
        self.position = np.clip(self.position + STEP_SIZE * self.get_direction(action), 0, 1)
        self.time += 1
        return self.get_observation(), float(self.position[0]), False, False, {}

    def render(self):
        return np.full((8, 8, 3), np.round(255 * np.append(self.position, 0)), np.uint8)

    def get_direction(self, action):
        return action

    def get_observation(self):
        return {"position": self.position.astype(np.float32), "time": np.float32([self.time])}


class DiscreteDimmer(Dimmer):
    action_space = gymnasium.spaces.MultiDiscrete([3, 3], start=[-1, -1])


class CameraDimmer(Dimmer):
    """It observes its image beside its state."""

    observation_space = gymnasium.spaces.Dict(
        {**Dimmer.observation_space, "camera": gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)}
    )

    def get_observation(self):
        return super().get_observation() | {"camera": self.render()}


def compute_direction(action):
    """Convert continuous actions [B, 2] or one-hot ones [B, 6] to a direction [B, 2]."""
    return action if action.shape[1] == 2 else action[:, 2::3] - action[:, ::3]


def predict_state(state, action):
    position = (state[:, :2] + STEP_SIZE * compute_direction(action)).clamp(0, 1)
    return torch.cat([position, state[:, 2:] + 1], dim=1)


class ColorModel(mbrl.Model):
    """The exact latent model of the images or, with `sign=-1`, one that moves the wrong way."""

    def __init__(self, sign=1):
        self.sign = sign

    def embed(self, observation):
        image = observation["camera"] if isinstance(observation, dict) else observation
        return image.float().mean((1, 2))[:, :2] / 255

    def step(self, state, action, noise):
        latent = predict_state(state, self.sign * action)
        return mbrl.Step(latent, latent)


@pytest.fixture(autouse=True)
def skip_reports(monkeypatch):
    monkeypatch.setattr(run_module, "write_report", lambda *_: None)


def build_state_model(task, hide=None):
    model = FunctionModel(predict_state)
    model.adopt(mbrl.make_task(task, hide=hide).system)
    return model


def collect_success_rates(result):
    assert not result.failures
    return {curve.model: curve.mean(1, "success_at_end") for curve in result.curves}


# Discrete actions move on a lattice, which passes within STEP_SIZE / sqrt(2) of any goal.
@pytest.mark.parametrize(
    ("task_class", "planner", "tolerance"),
    [(Dimmer, "cem", 0.03), (DiscreteDimmer, "random-shooting", 0.075)],
)
def test_latent_and_state_models_reach_the_same_goals(task_class, planner, tolerance):
    models = {
        "latent": ColorModel,
        "reversed": ColorModel(sign=-1),
        "state": build_state_model(task_class()),
        "partial": build_state_model(task_class(), hide=["time"]),
    }
    options = GOAL_OPTIONS | SWEEP | {"planners": planner, "tolerance": tolerance}
    result = study(task_class(), models, pixels=12, **options)
    assert collect_success_rates(result) == {"latent": 1, "reversed": 0, "state": 1, "partial": 1}
    goals = {(row["seed"], *row["attempt"].goal, row["goal_distance"]) for row in result.cells}
    assert len(goals) == len({goal[1:] for goal in goals}) == SWEEP["seeds"]


def test_latent_model_receives_a_dict_as_its_goal():
    models = {"latent": ColorModel(), "reversed": ColorModel(sign=-1)}
    result = study(CameraDimmer(), models, **GOAL_OPTIONS, **SWEEP)
    assert collect_success_rates(result) == {"latent": 1, "reversed": 0}


def test_command_compares_a_latent_model_from_a_file_with_the_simulator(tmp_path, capsys):
    (file := tmp_path / "world.py").write_text(
        "import mbrl\n"
        "class World(mbrl.Model):\n"
        "    def embed(self, image):\n"
        "        assert image.shape[1:] == (24, 24, 3)\n"
        "        return image.float().mean((1, 2))\n"
        "    def step(self, state, action, noise):\n"
        "        return mbrl.Step(state, state)\n"
    )
    images = np.random.default_rng(0).integers(256, size=(5, 24, 24, 3), dtype=np.uint8)
    spec = mbrl.make_task("point_mass-easy", pixels=24).system
    logs = mbrl.Episodes([mbrl.Episode(images, np.zeros((4, 2)), np.zeros(4))], spec)
    weights = fit(logs, f"{file}:World", updates=1, out=tmp_path / "run").out
    flags = "--image-size 24 --goal visited:position --tolerance 0.002 --horizons 2 --seeds 1"
    flags += f" --episode-steps 16 --budget 9 --workers 0 --json --out {tmp_path / 'out'}"
    command = ["study", "point_mass-easy", "--models", "simulator", f"{file}:World"]
    assert main([*command, *flags.split(), "--weights", str(weights)]) == 0
    output = json.loads(capsys.readouterr().out)
    assert (output["played"], output["failures"]) == (3, {})


def test_explicit_goal_is_converted_for_each_model():
    class IdentityModel(ColorModel):
        def embed(self, observation):
            return observation

    latent = IdentityModel()
    latent.adopt(mbrl.make_task(Dimmer(), hide=["time"]).system)
    models = {
        "latent": latent,
        "partial": build_state_model(Dimmer(), ["time"]),
        "x": predict_state,
    }
    options = GOAL_OPTIONS | SWEEP | {"seeds": 1}
    route = mbrl.Waypoints({"position": [0.8, 0.5]}, {"position": [0.8, 0.8]})
    result = study(Dimmer(), {**models, "latent": predict_state}, **options | {"goal": route})
    assert collect_success_rates(result) == {"latent": 1, "partial": 1, "x": 1}
    result = study(Dimmer(), models, **options | {"goal": {"position": [0.9, 0.1]}})
    assert collect_success_rates(result) == {"latent": 1, "partial": 1, "x": 1}

    with pytest.raises(mbrl.InputError, match="IdentityModel takes a whole observation"):
        study(Dimmer(), models, **options | {"goal": {"position[0]": 0.9}})
    del models["latent"]
    with pytest.raises(mbrl.InputError, match="observes none of the features"):
        study(Dimmer(), models, **options | {"goal": {"time": 3}})


def test_context_reaches_the_objective_and_is_part_of_the_key(tmp_path):
    def compute_reward(state, action, next_state, context):
        return context["sign"] * next_state[:, 0]

    def run_study(sign):
        options = SWEEP | {"seeds": 1, "episode_steps": 3, "out": tmp_path}
        context = {"sign": sign}
        result = study(
            DiscreteDimmer(), predict_state, reward=compute_reward, context=context, **options
        )
        assert result.settings["context"] == context
        return result.played, result.rows[0]

    (first_count, right), (second_count, left) = run_study(1.0), run_study(-1.0)
    assert (first_count, second_count, run_study(np.float32(1))[0]) == (2, 1, 0)
    # The two controllers move apart by 2, 4 and 6 steps.
    assert right["return"] - left["return"] == pytest.approx(12 * STEP_SIZE)
    for row, sign in ((right, 1), (left, -1)):
        assert row["realized"] == pytest.approx(row["predicted"], abs=1e-6)
        assert np.sign(row["realized"]) == sign
