"""The commands with built-in and user-defined latent models."""

from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import mbrl
from mbrl.experiments import Schedule, check, evaluate, explore, fit, study, train
from mbrl.experiments.cli.main import main
from mbrl.models import RSSM, ValueSettings

SHORT = {"schedule": Schedule(random_decisions=8, fit_every=20, updates=5, value_updates=5)}
SMALL_VALUE = ValueSettings(width=16, batch_size=8, horizon=2)


class SpotEnv(gymnasium.Env):
    """A bright spot with velocity control on a line. It renders with NumPy, without OpenGL."""

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    observation_space = gymnasium.spaces.Box(-1, 1, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        return np.array([self.x, 0]), {}

    def step(self, action):
        self.x = np.clip(self.x + 0.2 * action[0], -1, 1)
        return np.array([self.x, action[0]]), -(self.x**2), False, False, {}

    def render(self):
        row = 255 * np.exp(-((np.linspace(-1.2, 1.2, 128) - self.x) ** 2) / 0.02)
        return np.broadcast_to(row[:, None], (96, 128, 3)).astype(np.uint8)


class CameraSpotEnv(SpotEnv):
    """The same spot with three discrete actions, observed as a dict of an image and a vector."""

    action_space = gymnasium.spaces.Discrete(3, start=-1)
    observation_space = gymnasium.spaces.Dict(
        camera=gymnasium.spaces.Box(0, 255, (6, 16, 3), np.uint8), state=SpotEnv.observation_space
    )

    def reset(self, *, seed=None, options=None):
        return self.add_image(super().reset(seed=seed)[0]), {}

    def step(self, action):
        state, *results = super().step([action])
        return self.add_image(state), *results

    def add_image(self, state):
        return {"camera": self.render()[::16, ::8], "state": state}


class UserLatentModel(mbrl.Model, nn.Module):
    def __init__(self, action_dim):
        super().__init__()
        self.encoder, self.dynamics = nn.LazyLinear(3), nn.Linear(3 + action_dim, 3)

    def embed(self, observation):
        if not isinstance(observation, dict):
            return self.encoder(observation[:, 0].flatten(1) / 255)
        row = observation["camera"][:, 0].flatten(1) / 255
        return self.encoder(torch.cat([row, observation["vector"]], dim=1))

    def step(self, state, action, noise):
        latent = state + self.dynamics(torch.cat([state, action], dim=1))
        return mbrl.Step(latent, latent)


def test_hiding_features_preserves_the_others():
    full_task, partial_task = (
        mbrl.make_task("reacher-easy", hide=names) for names in (None, ["to_target", "velocity[0]"])
    )
    for task in (full_task, partial_task):
        task.reset(seed=0)
    full, partial = (task.step(np.ones(2))[0] for task in (full_task, partial_task))
    assert partial_task.observation_names == ("position[0]", "position[1]", "velocity[1]")
    assert partial.tolist() == full[[0, 1, 5]].tolist() and partial_task.system.angles == (0,)
    observation_dict = partial_task.env.task.get_observation(partial_task.env.physics)
    assert partial_task.system.flatten(observation_dict).tolist() == partial.tolist()


@pytest.mark.parametrize("model", ["rssm", "value-latent"])
@pytest.mark.parametrize("view", [{"hide": ["observation[1]"]}, {"pixels": True}], ids=str)
def test_latent_run_resumes_loads_and_passes_check(model, view, tmp_path):
    options = {"episode_steps": 12, "horizon": 2, "value": SMALL_VALUE, **view, **SHORT}
    out = tmp_path / "run"
    uninterrupted = train(SpotEnv(), model, steps=24, **options)
    train(SpotEnv(), model, steps=12, out=out, **options)
    resumed = train(SpotEnv(), model, steps=24, out=out, **options)
    assert (resumed.episodes[1].actions == uninterrupted.episodes[1].actions).all()

    observation = uninterrupted.episodes[0].observations[3]
    full_observation = observation if "pixels" in view else {"observation": [observation[0], 99]}
    expected_action = uninterrupted.controller.act(observation)
    assert mbrl.load(out).act(full_observation) == pytest.approx(expected_action, abs=1e-6)
    assert mbrl.Episodes.load(out)[0].observations.dtype == observation.dtype
    assert len(evaluate(SpotEnv(), out, planner="policy", episodes=1, episode_steps=3).returns) == 1

    result = check(out, SpotEnv(), episodes=1, episode_steps=12, horizon=3)
    names = ("reward", "pixels") if "pixels" in view else ("observation[0]",)
    expected_names = names if model == "rssm" else ("reward", "value")
    assert result.trust.spec.observation_names == expected_names
    assert any(axes.has_data() for axes in result.plot(result.trust.figures[1]).axes)
    if frame_grid := result.trust.film:
        frames = frame_grid.predicted["pixels"]
        assert len(np.unique(frames.swapaxes(0, 1), axis=0)) == frames.shape[1]


@pytest.mark.parametrize(
    ("env_class", "model", "view"),
    [
        (SpotEnv, UserLatentModel, {"pixels": 20}),
        (CameraSpotEnv, UserLatentModel, {}),
        (CameraSpotEnv, "rssm:width=16,deterministic=8,length=3,resolution=8", {}),
    ],
    ids=["user-image", "user-dict-discrete", "rssm-dict-discrete"],
)
def test_run_on_any_observation_resumes_loads_and_passes_check(env_class, model, view, tmp_path):
    options = {"episode_steps": 12, "horizon": 2, "value": SMALL_VALUE, **view, **SHORT}
    uninterrupted = train(env_class(), model, steps=24, **options)
    train(env_class(), model, steps=12, out=tmp_path, **options)
    resumed = train(env_class(), model, steps=24, out=tmp_path, **options)
    assert (resumed.episodes[1].actions == uninterrupted.episodes[1].actions).all()

    is_built_in = isinstance(model, str)
    overrides = {} if is_built_in else {"model": model(resumed.episodes.spec.action_dim)}
    loaded = mbrl.load(tmp_path, **overrides)
    observation, _ = mbrl.make_task(env_class(), **view).reset(seed=5)
    assert loaded.policy is not None
    assert loaded.act(observation) == pytest.approx(resumed.controller.act(observation), abs=1e-6)
    result = check(loaded.model, env_class(), episodes=1, episode_steps=12, horizon=3)
    expected_names = {"reward", "camera", "vector"} if is_built_in else {"reward", "embedding"}
    assert not result.problems and {*result.trust.spec.observation_names} == expected_names


def test_user_latent_model_is_studied_beside_the_simulator():
    result = train("point_mass-easy", UserLatentModel, steps=40, pixels=16, value=False, **SHORT)
    models = {"simulator": "simulator", "user": result.controller.model}
    options = {"goal": "visited", "budget": 8, "episode_steps": 10, "workers": 0}
    action_repeat = result.episodes.spec.action_repeat
    trials = study(
        "point_mass-easy", models, horizons=[1], seeds=1, action_repeat=action_repeat, **options
    )
    assert not trials.failures and {row["model"] for row in trials.rows} == {*models}


def test_rssm_fitted_to_logged_frames_reaches_goal_images(tmp_path):
    exploration = explore(SpotEnv(), "rssm", steps=1, bonus="random", pixels=True, **SHORT)
    assert exploration.episodes[0].observations.shape == (2, 64, 64, 3)
    assert any(axes.has_data() for axes in exploration.plot().axes)
    task, rng = mbrl.make_task(SpotEnv(), pixels=True), np.random.default_rng(0)
    actions = rng.uniform(-1, 1, (16, 30, 1)).repeat(2, axis=1)
    frames = [
        [task.reset(seed=seed)[0], *(task.step(action)[0] for action in plan)]
        for seed, plan in enumerate(actions)
    ]
    log_file, out = tmp_path / "log.npz", tmp_path / "run"
    np.savez(log_file, observations=frames, actions=actions)
    sizes = {"width": 32, "deterministic": 16, "stochastic": 4, "resolution": 8}
    model = RSSM((64, 64, 3), 1, **sizes, batch_size=24, length=3, learning_rate=1e-2)
    episodes = fit(log_file, model, updates=400, horizon=4, out=out).episodes
    assert (episodes[7].observations == frames[7]).all()

    options = {"goal": "visited:observation[0]", "tolerance": 0.15, "episode_steps": 12}
    result = evaluate(SpotEnv(), out, episodes=14, plot=tmp_path / "paths.png", **options)
    assert result.attempts.success_at_end.share > 0.7
    assert result.random_attempts.success_at_end.share < 0.4
    report = check(out, data=log_file, horizon=4, out=tmp_path / "report")
    assert report.trust.steps >= 1 and (tmp_path / "report" / "film.png").exists()


@pytest.mark.parametrize("pixels", [False, True])
def test_disagreement_bonus_of_rssm_takes_over_after_the_random_decisions(pixels):
    sizes = {"width": 16, "deterministic": 8, "batch_size": 4, "length": 2}
    spec = mbrl.make_task(SpotEnv(), pixels=pixels).system
    planned, random = (
        explore(
            SpotEnv(), RSSM.for_system(spec, **sizes), steps=12, bonus=x, pixels=pixels, **SHORT
        )
        for x in ("disagreement", "random")
    )
    is_equal = planned.episodes[0].actions == random.episodes[0].actions
    assert is_equal[:8].all() and not is_equal[8:].any()


def test_logs_of_frames_keep_their_last_transitions(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(2, 4, 64, 64, 3), dtype=np.uint8)
    terminations = np.tile([0, 0, 1], 2)
    np.savez(
        tmp_path / "log.npz",
        observations=np.concatenate(frames[:, :-1]),
        next_observations=np.concatenate(frames[:, 1:]),
        actions=np.ones((6, 1)),
        rewards=terminations,
        terminals=terminations,
    )
    for episode, expected in zip(mbrl.Episodes.load(tmp_path / "log.npz"), frames, strict=True):
        assert (episode.observations == expected).all() and episode.terminated
        assert episode.rewards.tolist() == [0, 0, 1]


def test_study_compares_models_with_different_observations(tmp_path):
    models = {"simulator": "simulator"}
    for model, hide in (("ensemble", ["velocity"]), ("rssm", ["velocity"]), ("value-latent", [])):
        out = models[model] = tmp_path / model
        train("cartpole-swingup", model, steps=100, hide=hide, out=out, **SHORT)
    options = {"horizons": [2], "seeds": 1, "budget": 8, "episode_steps": 50, "workers": 0}
    result = study("cartpole-swingup", models, **options)
    assert not result.failures and all(row["predicted"] is not None for row in result.rows)
    del models["ensemble"], models["rssm"]
    assert not study("cartpole-swingup", models, explain=True, reference=9, **options).failures


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --pixels", "Add --model rssm"),
        ("train --model rssm --pixels --hide velocity", "either --pixels or --hide"),
        ("train --hide speed", "Unknown observation feature 'speed'"),
        ("train --hide position velocity", "would remove every feature"),
        ("train --model dreamer", "Choose from: ensemble, rssm"),
        ("train --model value-latent --bonus disagreement", "ValueLatent"),
        ("explore --model value-latent", "exploring has none"),
    ],
)
def test_invalid_arguments_exit_with_2_and_create_no_directory(
    arguments, message, tmp_path, capsys
):
    command, *flags = arguments.split()
    assert main([command, "cartpole-swingup", "--out", str(tmp_path / "run"), *flags]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()
