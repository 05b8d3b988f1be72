"""Settings from `NAME:key=value`, configuration files and presets."""

import functools
import json
from collections.abc import Sequence
from typing import Literal

import pytest
import torch
from fixtures.small_runs import LOGS, SMALL_RUN, TASK, skip_figures

import mbrl
from mbrl.experiments import ModelPreset, Schedule, evaluate, fit, register_model, train
from mbrl.experiments.cli.main import main
from mbrl.experiments.config import presets
from mbrl.experiments.config.online_setup import read_online_request, resolve_online_setup
from mbrl.experiments.config.settings import convert_settings, list_settings, split_settings
from mbrl.models import Ensemble
from mbrl.planners import CEM
from mbrl.storage.run_directory import RunDirectory

CONFIG = """
steps = 12
episode-steps = 12
seed = 4
budget = 12
[model]
name = "ensemble"
members = 2
hidden = [8]
learning_rate = 1e-3
[planner]
name = "cem"
horizon = 2
[value]
width = 8
batch_size = 10
[schedule]
random_decisions = 12
updates = 5
value_updates = 5
[bonus]
name = "disagreement"
strength = 0.5
"""


@pytest.fixture(autouse=True)
def isolate_presets(monkeypatch):
    skip_figures(monkeypatch)
    registered = dict(presets.MODEL_PRESETS)
    yield
    presets.MODEL_PRESETS.clear()
    presets.MODEL_PRESETS.update(registered)


def make_example(
    count: int = 1,
    rate: float | None = None,
    sizes: Sequence[int] = (),
    mode: Literal["max", "ts-1"] = "max",
    flag=False,
    function: torch.nn.Module | None = None,
):
    """Declare a parameter of each kind."""


def parse_example(text):
    return convert_settings(split_settings(f"example:{text}")[1], list_settings(make_example), "x")


def resolve_config(config=None, **arguments):
    return resolve_online_setup("train", TASK, read_online_request(arguments, config), None).config


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("count=7,rate=1e-3", {"count": 7, "rate": 0.001}),
        ("rate=.5,flag=True", {"rate": 0.5, "flag": True}),
        ("rate=none,mode=max", {"rate": None, "mode": "max"}),
        ("sizes=64x32", {"sizes": (64, 32)}),
        ("sizes=64", {"sizes": (64,)}),
        ("sizes=", {"sizes": ()}),
    ],
)
def test_convert_settings_follows_annotations(text, expected):
    assert parse_example(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("count=1.5", "count of x takes an integer, not '1.5'"),
        ("flag=1", "flag of x takes true or false, not '1'"),
        ("mode=min", "takes one of max, ts-1, not 'min'"),
        ("sizes=64xa", "takes a list such as 64x64, each item an integer, not '64xa'"),
        ("sizes=64,64", "form key=value, not '64'"),
        ("function=f", r"'function' of x. Choose from: count, rate, sizes, mode, flag\."),
    ],
)
def test_convert_settings_names_key_expected_and_actual(text, message):
    with pytest.raises(mbrl.InputError, match=message):
        parse_example(text)


def test_flags_override_config_file_and_reach_fit(tmp_path, monkeypatch):
    calls, original_fit = [], Ensemble.fit

    @functools.wraps(original_fit)
    def record_fit(self, episodes, **options):
        calls.append((self.members, self.hidden, options["learning_rate"]))
        return original_fit(self, episodes, **options)

    monkeypatch.setattr(Ensemble, "fit", record_fit)
    (file := tmp_path / "run.toml").write_text(CONFIG)
    arguments = f"--config {file} --model ensemble:members=3 --seed 0 --out {tmp_path}/run"
    assert main(["train", TASK, *arguments.split()]) == 0
    assert set(calls) == {(3, (8,), 1e-3)}
    config = RunDirectory(tmp_path / "run").read_config()
    assert (config.seed, config.online.steps, config.online.episode_steps) == (0, 12, 12)
    assert (config.planner.class_name, config.planner.settings["horizon"]) == ("CEM", 2)
    assert config.components["value"].settings["width"] == 8
    assert config.components["bonus"].settings["strength"] == 0.5
    # Keys that the table leaves out keep the preset's values.
    assert (config.online.schedule["updates"], config.online.schedule["optimism"]) == (5, 1.0)


def test_model_argument_drops_table_of_another_model():
    config = resolve_config({"model": {"name": "ensemble", "members": 2}}, model="rssm:width=8")
    assert (config.model.class_name, config.model.settings["width"]) == ("RSSM", 8)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"step": 5}, "Unknown setting 'step' of config. Choose from: steps, "),
        ({"steps": 1.5}, "steps of config takes an integer, not 1.5"),
        ({"schedule": 5}, "schedule of config takes a table, not 5"),
        ({"value": {"widht": 8}}, "'widht' of value. Choose from: discount, width"),
        ({"bonus": {"strength": 2}}, "no bonus for the settings"),
        ({"planner": {"beta": "high"}}, "beta of ICEM takes a float, not 'high'"),
    ],
)
def test_invalid_config_names_key(config, message):
    with pytest.raises(mbrl.InputError, match=message):
        resolve_config(config)


def test_fit_takes_config_and_model_settings():
    config = {"updates": 5, "delay": 0, "hold_out": 0, "planner": {"horizon": 4}}
    result = fit(LOGS, "ensemble:members=2,hidden=8x4", config=config)
    assert (result.model.members, result.model.hidden, result.planner.horizon) == (2, (8, 4), 4)
    assert (result.metrics["updates"], result.metrics["held_out_error"]) == (5, None)


class ResidualNetwork(torch.nn.Module):
    def __init__(self, spec, width: int = 4):
        super().__init__()
        self.hidden = torch.nn.Linear(spec.observation_dim + spec.action_dim, width)
        self.output = torch.nn.Linear(width, spec.observation_dim)

    def forward(self, state, action):
        return state + self.output(self.hidden(torch.cat([state, action], 1)).tanh())


def test_registered_model_trains_resumes_and_evaluates_with_its_settings(tmp_path):
    schedule = Schedule(random_decisions=12, updates=5)
    planner = CEM(horizon=2, population=12)
    register_model("residual", ModelPreset(ResidualNetwork, {"width": 6}, {}, planner, schedule))
    assert resolve_config(model=ResidualNetwork).constructor_settings == {"width": 6}

    options = {"episode_steps": 12, "out": tmp_path}
    train(TASK, "residual:width=5,learning_rate=0.01", steps=12, value=False, **options)
    result = train(TASK, steps=24, **options)

    assert result.controller.planner == planner
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["constructor_settings"] == {"width": 5}
    assert config["model"]["settings"]["learning_rate"] == 0.01
    assert config["online"]["schedule"]["random_decisions"] == 12
    short = {"episodes": 1, "episode_steps": 2}
    by_class = evaluate(TASK, ResidualNetwork, weights=tmp_path, **short)
    assert evaluate(TASK, tmp_path, **short).returns == by_class.returns


def test_model_object_uses_fit_arguments_of_its_base_class():
    class CustomEnsemble(Ensemble):
        pass

    config = resolve_config(model=CustomEnsemble(3, 1, hidden=(8,)), value=SMALL_RUN["value"])
    assert config.fit_arguments == {"batch_size": 128, "learning_rate": 1e-2, "weight_decay": 0.1}
    assert config.model.settings["hidden"] == (8,)


def test_subclass_may_fix_arguments_that_it_forwards(tmp_path):
    class FixedEnsemble(Ensemble):
        def __init__(self, observation_dim, action_dim, **settings):
            super().__init__(observation_dim, action_dim, members=2, **settings)

        def fit(self, episodes, **arguments):
            return super().fit(episodes, batch_size=4, **arguments)

    fit(LOGS, FixedEnsemble, updates=2, config={"model": {"hidden": [4]}}, out=tmp_path)
    model = fit(LOGS, FixedEnsemble, out=tmp_path).model
    assert (model.members, model.hidden) == (2, (4,))
