"""A run continues with its stored settings, and rejects settings that the user changes."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from fixtures.small_runs import LOGS, SMALL_RUN, TASK, copy_format_1_run, skip_figures

import mbrl
from mbrl.experiments import Schedule, explore, fit, train
from mbrl.experiments.config import offline_setup, online_setup, presets
from mbrl.models import Ensemble, FunctionModel, ValueSettings
from mbrl.planners import CEM
from mbrl.storage.run_directory import RunDirectory


@pytest.fixture(autouse=True)
def use_empty_figures(monkeypatch):
    skip_figures(monkeypatch)


def add_action(state, action):
    return state + action


def subtract_action(state, action):
    return state - action


def replace_defaults(monkeypatch):
    """Change every default, as a later release might."""
    preset = replace(
        presets.MODEL_PRESETS["ensemble"],
        settings={"members": 3, "hidden": (4, 4), "particles": 3},
        fit_arguments={"learning_rate": 0.1, "batch_size": 3},
        planner=CEM(horizon=7),
        schedule=Schedule(fit_every=3),
    )
    monkeypatch.setitem(presets.MODEL_PRESETS, "ensemble", preset)
    monkeypatch.setattr(presets, "GOAL_PLANNER", CEM())
    monkeypatch.setattr(presets, "get_bonus_settings", lambda _: {"strength": 9, "floor": 1})
    monkeypatch.setitem(ValueSettings.__init__.__kwdefaults__, "discount", 0.5)
    monkeypatch.setattr(online_setup, "DEFAULT_STEP_COUNT", 7)
    monkeypatch.setattr(offline_setup, "DEFAULT_HOLD_OUT", 0.5)


@pytest.mark.parametrize("command", [train, explore])
def test_run_continues_with_stored_settings_after_defaults_change(command, tmp_path, monkeypatch):
    settings = SMALL_RUN | {"model": "ensemble:hidden=8", "bonus": "disagreement", "seed": 3}
    settings["schedule"] = replace(settings["schedule"], final_updates=0)
    expected = command(TASK, **settings | {"steps": 24}, out=tmp_path / "expected")
    command(TASK, **settings | {"steps": 12}, out=tmp_path / "run")
    replace_defaults(monkeypatch)

    assert len(command(TASK, out=tmp_path / "run").metrics) == 1
    actual = command(TASK, steps=24, out=tmp_path / "run")

    np.testing.assert_equal(actual.episodes[1].actions, expected.episodes[1].actions)
    assert actual.metrics[1]["model_error"] == expected.metrics[1]["model_error"]
    assert RunDirectory(actual.out).read_config() == RunDirectory(expected.out).read_config()


def test_default_fit_returns_stored_result_after_defaults_change(tmp_path, monkeypatch):
    expected = fit(LOGS, delay=0, updates=5, out=tmp_path)
    replace_defaults(monkeypatch)
    for model in (None, "ensemble"):
        actual = fit(LOGS, model, out=tmp_path)
        assert (actual.metrics, actual.planner) == (expected.metrics, expected.planner)
        assert actual.model.settings == expected.model.settings


@pytest.mark.parametrize("name", ["ensemble", "rssm", "value-latent"])
def test_oldest_runs_continue_by_model_name(name, tmp_path):
    out = copy_format_1_run(name, tmp_path)
    before = RunDirectory(out).read_config()
    result = train(TASK, name, steps=36, out=out)
    assert [row["env_steps"] for row in result.metrics] == [12, 24, 36]
    config = json.loads((out / "config.json").read_text())
    assert config["format_version"] == 2
    assert config["model"]["settings"].items() >= before.model.settings.items()
    assert config["components"]["value"]["settings"]["curiosity"] == 0.7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "rssm"}, "model.class is 'Ensemble', not 'RSSM'"),
        ({"model": "ensemble:learning_rate=0.1"}, "fit_arguments.learning_rate is 0.01, not 0.1"),
        ({"value": False}, "components.value is 'ActorCritic', not None"),
        ({"value": ValueSettings(width=9)}, "width is 8, not 9"),
        ({"bonus": "novelty"}, "components.bonus is None, not 'Novelty'"),
        ({"horizon": 3}, "planner.settings.horizon is 2, not 3"),
        ({"episode_steps": 13}, "episode_steps is 12, not 13"),
        ({"action_repeat": 2}, "spec.action_repeat is 1, not 2"),
        ({"config": {"schedule": {"updates": 6}}}, "schedule.updates is 5, not 6"),
    ],
)
def test_train_rejects_changed_setting(changes, message, tmp_path):
    with pytest.raises(mbrl.InputError, match=f"holds another run: .*{message}"):
        train(TASK, out=copy_format_1_run("ensemble", tmp_path), **changes)


def test_fit_rejects_another_model_but_accepts_rounded_or_fitted_weights(tmp_path):
    def make_model(**changes):
        return Ensemble(1, 1, **{"hidden": (8,), "prior": add_action} | changes)

    fit(LOGS, fitted := make_model(), updates=5, out=tmp_path)
    fit(LOGS, fitted, updates=5, out=tmp_path)
    for parameter in (rounded := make_model()).parameters():
        parameter.data = torch.nextafter(parameter.data, 2 * parameter.data)
    fit(LOGS, rounded, updates=5, out=tmp_path)
    (trained := make_model()).fit(LOGS, steps=1)
    for other, cause in (
        (make_model(hidden=(9,)), "hidden"),
        (make_model(prior=subtract_action), "code"),
        (trained, "first_weights"),
    ):
        with pytest.raises(mbrl.InputError, match=f"{cause} is"):
            fit(LOGS, other, updates=5, out=tmp_path)


@pytest.mark.parametrize(
    ("argument", "original", "changed"),
    [
        ("model", add_action, subtract_action),
        ("model", FunctionModel(lambda s, a: s + a), FunctionModel(lambda s, a: s - a)),
        ("reward", mbrl.Track([1.0], [0]), mbrl.Track([-1.0], [0])),
        ("reward", mbrl.Reward().discounted(0.9), mbrl.Reward().discounted(0.8)),
    ],
)
def test_train_rejects_changed_code(argument, original, changed, tmp_path):
    options = SMALL_RUN | {"model": add_action, "value": False, "out": tmp_path}
    for steps in (12, 24):
        train(TASK, **options | {argument: original, "steps": steps})
    with pytest.raises(mbrl.InputError, match=f"holds another run: its {argument} code"):
        train(TASK, **options | {argument: changed})


def test_fit_overwrites_run_without_checkpoint(tmp_path):
    with pytest.raises(mbrl.InputError, match="31"):
        fit(LOGS, history=30, delay=0, updates=5, out=tmp_path)
    assert fit(LOGS, history=1, delay=0, updates=5, out=tmp_path).metrics["updates"] == 5


def test_model_with_growing_buffer_resumes_and_loads(tmp_path):
    class NearestNeighbour(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("states", torch.zeros(1, 3))

        def forward(self, state, action):
            return self.states[torch.cdist(state, self.states).argmin(1)]

        def fit(self, episodes):
            self.states = torch.tensor(np.vstack([episode.observations for episode in episodes]))

    for steps in (12, 24):
        train(TASK, NearestNeighbour, out=tmp_path, **SMALL_RUN | {"steps": steps, "value": False})
    mbrl.load(tmp_path, model=(loaded := NearestNeighbour()))
    assert len(loaded.states) == 2 * 13
