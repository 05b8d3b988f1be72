import json

import numpy as np
import pytest
import torch
from fixtures.systems import compute_distance_reward, make_random_episodes, roll_out

import mbrl
from mbrl.experiments import evaluate, fit
from mbrl.experiments.cli.main import main
from mbrl.models import Ensemble
from mbrl.models.ensemble.delay_estimation import estimate_memory


def make_delayed_episode(delay, steps=600):
    """Simulate x' = 0.8 x + u + noise, where u is the action of `delay` steps before."""
    rng = np.random.default_rng(delay)
    actions, states = rng.uniform(-1, 1, (steps, 1)), [np.zeros(1)]
    for applied_action in np.vstack([np.zeros((delay, 1)), actions])[:steps]:
        states.append(0.8 * states[-1] + applied_action + 0.02 * rng.standard_normal(1))
    return mbrl.Episode(np.array(states), actions)


@pytest.mark.parametrize("delay", [0, 3])
def test_estimate_memory_finds_delay_of_single_episode(delay):
    assert estimate_memory(mbrl.Episodes([make_delayed_episode(delay)]), seed=0) == (0, delay)


@pytest.mark.parametrize("delay", [0, 2])
def test_estimate_memory_separates_hidden_velocity_from_delay(delay):
    actions, positions, velocity = np.random.default_rng(0).uniform(-1, 1, 800), [0.0], 0.0
    for force in np.r_[np.zeros(delay), actions][:800]:
        positions.append(positions[-1] + velocity + 0.5 * force)
        velocity += force - 0.3 * velocity - 0.05 * positions[-1]
    episodes = mbrl.Episodes([mbrl.Episode(np.c_[positions], np.c_[actions])])
    assert estimate_memory(episodes, seed=0) == (1, delay)


def test_fit_with_history_recovers_hidden_velocity():
    def step(x, a, rng):
        speed = 0.9 * x[1] + 0.1 * a[0]
        return np.array([x[0] + speed, speed])

    full = make_random_episodes(step, np.zeros((10, 2)), 60)
    observed = mbrl.Episodes(
        mbrl.Episode(episode.observations[:, :1], episode.actions) for episode in full
    )
    model = fit(observed, history=1, delay=0, updates=400).model
    assert model.predict([[[0.0], [0.2]]], [[[0.0], [0.5]]]).mean == pytest.approx(0.43, abs=0.02)


def test_fit_with_prior_extrapolates_with_delayed_action(tmp_path):
    def predict_prior(state, action):
        return 0.8 * state + action

    episodes = mbrl.Episodes([make_delayed_episode(1)])
    model = fit(episodes, prior=predict_prior, delay=1, updates=100, out=tmp_path).model
    states = roll_out(model, [8.0], torch.ones(2, 1, 1)).observations.mean(1).flatten()
    assert states.tolist() == pytest.approx([8, 6.4, 6.12], abs=0.15)
    options = {"objective": mbrl.Reward(compute_distance_reward), "action_bounds": (-1, 1)}
    with pytest.raises(mbrl.InputError, match="model="):
        mbrl.load(tmp_path, **options)
    assert mbrl.load(tmp_path, model=predict_prior, **options).model.delay == 1


def test_fit_command_builds_controller_from_csv(tmp_path, capsys):
    episode, log, out = make_delayed_episode(1), tmp_path / "log.csv", tmp_path / "run"
    table = np.hstack([episode.observations[:-1], episode.actions])
    np.savetxt(log, table, delimiter=",", header="level $x,valve", comments="")
    command = [
        "fit",
        str(log),
        "--observations",
        "level $x",
        "--actions",
        "valve",
        "--out",
        str(out),
    ]
    command += ["--action-bounds", "-1", "0.5", "--delay", "1", "--horizon", "4", "--json"]
    assert main([*command, "--updates", "300"]) == 0
    assert json.loads(capsys.readouterr().out)["transitions"] == 599
    assert main([*command, "--updates", "301"]) == 2
    assert "another run: its offline.updates is 300, not 301" in capsys.readouterr().err
    # The columns, the bounds, the delay and the updates all come from the run.
    assert main(["fit", str(log), "--out", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["updates"] == 300

    stored = mbrl.Episodes.load(out)
    assert np.array_equal(stored[0].observations, episode.observations[:-1])
    log.unlink()
    mpc = mbrl.load(out, objective=mbrl.Track([1.0], ["level $x"]))
    state, pending = 0.0, 0.0
    for _ in range(12):
        action = mpc.act({"level $x": state}).item()
        assert action <= 0.5
        state, pending = 0.8 * state + pending, action
    assert state == pytest.approx(1, abs=0.1)
    assert (out / "prediction.png").is_file()


def test_delayed_model_starts_from_mean_or_previous_action():
    log = make_delayed_episode(1)
    shifted = mbrl.Episodes([mbrl.Episode(log.observations, 1500 + 100 * log.actions)])
    fitted = fit(shifted, delay=1, updates=200, horizon=2)
    mpc = fitted.controller(compute_distance_reward, action_bounds=(1400, 1600))
    for previous, expected in ((None, 0), ([1550], 0.5)):
        mpc.reset()
        mpc.act([0.0], previous_action=previous)
        assert mpc.last_plan.states[1].item() == pytest.approx(expected, abs=0.1)


def test_evaluate_keeps_model_bounds_and_checks_time_step():
    def make_model(seconds):
        spec = mbrl.Spec(("c", "s", "v"), ("u",), (-0.5,), (0.5,), decision_seconds=seconds)
        return Ensemble.for_system(spec, hidden=(8,))

    options = {"episodes": 1, "episode_steps": 3, "reward": lambda s, a, n: a[:, 0], "horizon": 1}
    assert (
        0.4
        < evaluate("gym:Pendulum-v1", make_model(0.05), **options).episodes[0].actions.max()
        <= 0.5
    )
    with pytest.raises(mbrl.InputError, match=r"0\.2 s ahead"):
        evaluate("gym:Pendulum-v1", make_model(0.2), **options)
