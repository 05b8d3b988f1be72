"""Directories of format version 1 load, give the recorded outputs and resume.

These tests use only the documented API, and work on copies of the stored directories.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import stored_calls as calls
import torch

import mbrl
from mbrl.planners import ICEM, RandomShooting, SamplingPlanner

STORED_DIRECTORY = Path(__file__).parent
OUTPUTS = json.loads((STORED_DIRECTORY / "outputs.json").read_text("utf-8"))
PREDICTIONS = json.loads((STORED_DIRECTORY / "predictions.json").read_text("utf-8"))
RUN_NAMES = (*calls.PREDICTION_RUNS, *calls.RUN_CALLS)
RETURN_TOLERANCE = 0.02


@pytest.fixture(autouse=True)
def copy_stored_directory(name, tmp_path, monkeypatch):
    """Copy directory `name` and its dependencies to `tmp_path`, the working directory."""
    call = (calls.RUN_CALLS | calls.STUDY_CALLS).get(name)
    for entry in (name, *(call.dependencies if call else ())):
        source = STORED_DIRECTORY / entry
        (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / entry)
    monkeypatch.chdir(tmp_path)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_config(name):
    return json.loads((STORED_DIRECTORY / name / "config.json").read_text("utf-8"))


def assert_metrics_equal(metrics, stored_row):
    row = {key: "" if metrics[key] is None else str(metrics[key]) for key in stored_row}
    assert row == stored_row


class LinearRampPlanner(SamplingPlanner):
    """Every candidate rises linearly from the lower action bound to the upper one."""

    def propose(self, search, noise, iteration):
        return torch.linspace(-1, 1, self.horizon).view(-1, 1).expand_as(noise).clone()


def predict_trajectory(name, observation):
    """The rollout of a four-step `LinearRampPlanner` plan, as an objective receives it."""
    trajectories = []

    class RecordingReward(mbrl.Reward):
        def rewards(self, trajectory, context):
            trajectories.append(trajectory)
            return super().rewards(trajectory, context)

    planner = LinearRampPlanner(horizon=4, population=1, iterations=1)
    overrides = {"planner": planner, "objective": RecordingReward(), "policy": None}
    calls.load_controller(name, compile=False, **overrides).act(observation)
    return trajectories[0]


class ConstantFeatureModel(mbrl.Model):
    """Predicts zero rewards and constant features, so a plan scores only its discounted value."""

    provides = frozenset({"rewards"})

    def step(self, state, action, noise):
        return mbrl.Step(state, state, reward=torch.zeros(len(state)))


def compute_value(name, objective, features):
    """The stored value function at `features` [1, F], from the score of a one-step plan."""
    planner = RandomShooting(horizon=1, population=2)
    controller = mbrl.MPC(ConstantFeatureModel(), planner, objective, action_bounds=(-1, 1))
    controller.act(features[0])
    return controller.last_plan.score / read_config(name)["value"]["settings"]["discount"]


@pytest.mark.parametrize("name", calls.PREDICTION_RUNS)
def test_model_value_and_policy_give_recorded_predictions(name):
    controller = calls.load_controller(name, compile=False)
    model, observation = controller.model, torch.tensor([0.6, 0.8, -0.5])
    trajectory = predict_trajectory(name, observation)
    with torch.no_grad():
        features = model.features(model.start(observation[None]))
        predictions = {
            "states": model.decode(trajectory.observations[-1]),
            "rewards": trajectory.rewards,
            "value": compute_value(name, controller.objective, features),
            "policy": controller.policy(features, torch.zeros(1, 1)),
        }
    for key, expected in PREDICTIONS[name].items():
        # This embedding is near 0 by cancellation, so its rounding differs between machines.
        tolerance = 1e-4 if (name, key) == ("value-latent", "states") else 1e-5
        actual = predictions[key].flatten().tolist()
        assert actual == pytest.approx(expected, rel=1e-4, abs=tolerance), key
    assert mbrl.Episodes.load(name).transitions == 24


@pytest.mark.parametrize("name", RUN_NAMES)
def test_controller_gives_recorded_decisions_and_modifies_no_file(name):
    stored_files = read_files(name)
    decisions = calls.compute_decisions(name)
    assert len(decisions) == calls.DECISION_COUNT
    for index, expected_outputs in enumerate(OUTPUTS[name]["decisions"]):
        for key, expected in expected_outputs.items():
            # The rounding error of an element scales with the largest element of its array.
            tolerance = 1e-4 * max(np.abs(expected).max(), 0.1)
            np.testing.assert_allclose(
                decisions[index][key], expected, 0, tolerance, err_msg=f"{key} of decision {index}"
            )
    assert read_files(name) == stored_files


@pytest.mark.parametrize("name", [f"fit-goals-{distance}" for distance in calls.DISTANCES])
def test_recorded_score_depends_on_learned_distance(name):
    """The recorded subgoal is a landmark, and its score differs without the distance."""
    recorded, observation = OUTPUTS[name]["decisions"][0], calls.load_observations(name)[0]
    assert recorded["subgoal"][0] != pytest.approx(calls.DECISION_INPUTS[name].goal, abs=0.05)
    # With `policy=None`, `mbrl.load` omits the learned distance and the subgoals.
    planner = ICEM(**read_config(name)["planner"]["settings"])
    controller = calls.load_controller(name, policy=None, planner=planner)
    controller.act(observation, goal=recorded["subgoal"][0])
    assert controller.last_plan.score.item() != pytest.approx(recorded["score"], rel=0.05)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_episodes_load_with_recorded_contents_and_no_file_is_modified(name):
    stored_files = read_files(name)
    summary = calls.summarize_episodes(mbrl.Episodes.load(name))
    assert summary == pytest.approx(OUTPUTS[name]["episodes"], rel=1e-9)
    assert read_files(name) == stored_files


@pytest.mark.parametrize("name", calls.TRAINING_CALLS)
def test_same_call_with_more_steps_continues_run(name):
    stored_rows = calls.read_rows(Path(name, "metrics.csv"))
    stored_episodes = mbrl.Episodes.load(name)

    result = calls.TRAINING_CALLS[name].run(name, additional_episodes=1)

    assert len(result.metrics) == len(stored_rows) + 1
    for metrics, stored_row in zip(result.metrics[:-1], stored_rows, strict=True):
        assert_metrics_equal(metrics, stored_row)
    expected_return = OUTPUTS[name]["next_return"]
    assert result.metrics[-1]["return"] == pytest.approx(expected_return, rel=RETURN_TOLERANCE)
    assert len(calls.read_rows(Path(name, "metrics.csv"))) == len(stored_rows) + 1
    *earlier_episodes, _ = mbrl.Episodes.load(name)
    for episode, stored_episode in zip(earlier_episodes, stored_episodes, strict=True):
        for field in ("observations", "actions", "rewards", "terminated"):
            np.testing.assert_equal(getattr(episode, field), getattr(stored_episode, field))
    observation, goal = calls.load_observations(name)[0], calls.DECISION_INPUTS[name].goal
    action = calls.load_controller(name).act(observation, goal=goal)
    assert action.shape == stored_episodes[0].actions[0].shape and np.isfinite(action).all()


@pytest.mark.parametrize("name", calls.FIT_CALLS)
def test_same_fit_call_returns_stored_metrics_without_fitting(name):
    (stored_row,) = calls.read_rows(Path(name, "metrics.csv"))
    stored_checkpoint = Path(name, "model.safetensors").read_bytes()
    result = calls.FIT_CALLS[name].run(name)
    assert_metrics_equal(result.metrics, stored_row)
    assert Path(name, "model.safetensors").read_bytes() == stored_checkpoint


@pytest.mark.parametrize("name", calls.FIT_CALLS)
def test_fit_continues_from_stored_model(name):
    stored_files = read_files(name)
    result = calls.fit_stored_model(name)
    assert result.metrics["error"] == pytest.approx(OUTPUTS[name]["refit_error"], rel=0.02)
    assert read_files(name) == stored_files


@pytest.mark.parametrize("name", calls.STUDY_CALLS)
def test_same_study_call_gives_recorded_returns_and_preserves_cells(name):
    stored_cells = read_files(Path(name, "cells"))
    # The tables are derived from the cells. Without them, the returns must come from this call.
    for table in ("results.csv", "baselines.csv"):
        Path(name, table).unlink()
    calls.STUDY_CALLS[name].run(name)
    returns = calls.read_study_returns(name)
    assert returns == pytest.approx(OUTPUTS[name]["returns"], rel=RETURN_TOLERANCE)
    assert stored_cells and stored_cells.items() <= read_files(Path(name, "cells")).items()
