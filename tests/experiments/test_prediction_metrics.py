"""Prediction metrics of vector models, on systems whose errors and noise have closed forms."""

import json

import numpy as np
import pytest
import torch
from fixtures.systems import integrate_action, make_random_episodes
from hypothesis import given
from hypothesis import strategies as st

import mbrl
from mbrl.experiments import check
from mbrl.experiments.diagnostics.open_loop import Sequences
from mbrl.models import Ensemble, FunctionModel, RecurrentModel
from mbrl.models.common.replay_buffer import ReplayBuffer

STEPS = np.arange(1, 11)
RANDOM_WALKS = make_random_episodes(lambda x, a, rng: x + a, [[-50], [50], [0], [20]], 100)
NOISY_EPISODES = make_random_episodes(
    lambda x, a, rng: x / 2 + a + 0.1 * rng.normal(size=2), np.zeros((10, 2)), 200
)
NOISE_STDS = 0.1 * np.sqrt((1 - 0.25**STEPS) / 0.75)


def make_noisy_model(std):
    return FunctionModel(lambda s, a, noise: s / 2 + a + std * noise, noise_dim=2)


@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    horizon=st.integers(1, 8),
    warmup_length=st.integers(0, 4),
)
def test_sequences_are_distinct_and_stay_within_their_episode(lengths, horizon, warmup_length):
    buffer = ReplayBuffer(
        mbrl.Episode(100 * index + np.arange(length + 1)[:, None], np.zeros((length, 1)))
        for index, length in enumerate(lengths)
    )
    rng = np.random.default_rng(0)
    sequences = Sequences.sample_uniformly(buffer, 10, horizon, rng, warmup_length)
    episode_lengths = np.array(lengths)[sequences.episode_indices]
    times = sequences.start_times + np.arange(sequences.horizon + 1)[:, None]
    expected = np.where(times <= episode_lengths, 100 * sequences.episode_indices + times, np.nan)
    np.testing.assert_array_equal(sequences.vectors[..., 0], expected)
    assert len(set(expected[0])) == len(sequences)
    assert (times[0] >= np.minimum(warmup_length, episode_lengths - 1)).all()
    assert sequences.is_observed[-1].any()


def test_constant_bias_grows_linearly_and_sets_trusted_steps():
    tolerance = 0.045 / np.concatenate([episode.observations for episode in RANDOM_WALKS]).std()
    result = check(lambda s, a: s + a + 0.01, data=RANDOM_WALKS, horizon=10, tolerance=tolerance)
    metrics = result.trust
    assert metrics.error[:, 0] == pytest.approx(0.01 * STEPS, rel=0.01)
    assert metrics.bias[:, 0] == pytest.approx(0.01 * STEPS, rel=0.01)
    # A sum of k uniform actions has variance k / 3. A sequence across episodes would jump by 20.
    assert metrics.baseline[:, 0] == pytest.approx(np.sqrt(STEPS / 3), rel=0.15)
    assert metrics.starts.tolist() == (404 - 4 * STEPS).tolist()
    assert metrics.steps == 4
    assert "trusted for 4 decisions" in str(result)
    assert "deterministic" in str(result)
    with pytest.raises(mbrl.InputError, match="deterministic"):
        result.plot("calibration")


def test_no_change_model_is_not_trusted_despite_small_error():
    result = check(lambda s, a: s + 0 * a, data=RANDOM_WALKS)
    assert (result.trust.error < 0.2 * result.trust.scale).all()
    assert result.trust.steps == 0
    assert "does not beat the no-change baseline" in str(result)


@pytest.mark.parametrize(
    ("std", "calibration", "coverage"),
    # The mass of a normal distribution within 1.645 * std / 0.1 standard deviations.
    [(0.1, "calibrated", 0.9), (0.03, "overconfident", 0.38), (0.3, "underconfident", 1)],
)
def test_coverage_matches_known_noise(std, calibration, coverage):
    result = check(make_noisy_model(std), data=NOISY_EPISODES, horizon=10)
    metrics = result.trust
    assert metrics.classify_calibration(1) == metrics.classify_calibration(10) == calibration
    assert f"({calibration})" in str(result)
    assert metrics.coverage[-1].mean() == pytest.approx(coverage, abs=0.03)
    assert metrics.spreads["total"].mean(1) == pytest.approx(NOISE_STDS * std / 0.1, rel=0.06)
    if calibration == "calibrated":
        assert metrics.coverage.mean((1, 2)) == pytest.approx(np.arange(1, 10) / 10, abs=0.04)
        assert metrics.error.mean(1) == pytest.approx(NOISE_STDS, rel=0.08)


def test_noiseless_feature_is_not_overconfident():
    episodes = make_random_episodes(
        lambda x, a, rng: x / 2 + a + [0.1 * rng.normal(), 0], np.zeros((2, 2)), 200
    )
    metrics = check(make_noisy_model(torch.tensor([0.1, 0])), data=episodes, horizon=3).trust
    assert metrics.classify_calibration() == "calibrated"


def test_ensemble_separates_aleatoric_from_epistemic_uncertainty():
    model = Ensemble(2, 1, hidden=(16,), particles=5, noise=False)
    model.fit(NOISY_EPISODES, steps=400, learning_rate=0.03)
    metrics = check(model, data=NOISY_EPISODES, horizon=3).trust
    assert metrics.spreads["aleatoric"].mean(1) == pytest.approx(NOISE_STDS[:3], rel=0.15)
    assert metrics.spreads["epistemic"].max() < 0.03
    assert metrics.classify_calibration() == "calibrated"
    assert metrics.planned_coverage < 0.3
    assert (model.noise, model.particles) == (False, 5)

    distant = make_random_episodes(lambda x, a, rng: x / 2 + a, np.full((60, 2), [20, -20]), 1)
    states = np.array([episode.observations[0] for episode in distant])
    actions = np.array([episode.actions[0] for episode in distant])
    expected = model.predict(states, actions).epistemic.mean(0).sqrt()
    assert expected.min() > 0.3
    actual = check(model, data=distant).trust.spreads["epistemic"][0]
    assert actual == pytest.approx(expected, rel=0.01)


def test_ensemble_observes_its_history_and_delayed_actions():
    actions = np.random.default_rng(0).uniform(-1, 1, (100, 1))
    states = np.vstack([[0], [0], actions.cumsum(0)[:-1]])
    # The log starts in mid-motion, so the action behind its first step is unknown.
    episodes = mbrl.Episodes([mbrl.Episode(states[5:], actions[5:])])
    model = Ensemble(1, 1, hidden=(4,), history=1, delay=1, prior=integrate_action, noise=False)
    model.fit(episodes, steps=1)
    assert check(model, data=episodes, horizon=5).trust.error.max() < 1e-4


def test_recurrent_model_observes_each_episode_from_its_start():
    """The state is the sum of all past actions, which this model stores only in its memory."""
    episodes = make_random_episodes(lambda x, a, rng: x + a, np.zeros((3, 1)), 40)
    episodes.append(make_random_episodes(lambda x, a, rng: x + a, [[0]], 4)[0])
    model = RecurrentModel(lambda o, a, total: (total + a, total + a), torch.zeros(1))
    assert check(model, data=episodes).trust.error.max() < 1e-5


def test_context_reaches_model_while_filtering_and_predicting():
    def predict_with_drift(observation, action, hidden, context):
        return observation + action + context["drift"][:, None], hidden

    model = RecurrentModel(predict_with_drift, torch.zeros(1))
    metrics = check(model, data=RANDOM_WALKS, horizon=3, context={"drift": 0.25}).trust
    assert metrics.bias[:, 0] == pytest.approx([0.25, 0.5, 0.75], abs=1e-4)


def test_angles_wrap_and_constant_features_are_excluded():
    def rotate_angle(x, a, rng):
        return np.array([(x[0] + 0.5 + 0.1 * rng.normal() + np.pi) % (2 * np.pi) - np.pi, x[1]])

    def predict_rotation(state, action, noise):
        angle = (state[:, :1] + 0.5 + 0.1 * noise + np.pi) % (2 * np.pi) - np.pi
        return torch.cat([angle, state[:, 1:] + 0.25], dim=1)

    model = FunctionModel(predict_rotation, noise_dim=1)
    model.adopt(mbrl.Spec(("angle", "goal"), ("push",), angles=(0,)))
    result = check(model, data=make_random_episodes(rotate_angle, [[0, 3]], 1000), horizon=4)
    assert result.trust.error[:, 0] == pytest.approx(0.1 * np.sqrt(STEPS[:4]), rel=0.12)
    assert result.trust.baseline[:, 0] == pytest.approx(0.5 * STEPS[:4], rel=0.05)
    assert np.abs(result.trust.fans.mean - result.trust.fans.actual)[..., 0].max() < 1
    assert result.trust.steps_by_state == {0: 4}
    assert "predicts goal to change by 1." in str(result)


def test_late_divergence_gives_valid_json_and_bounded_axes():
    result = check(lambda s, a: 100 * s + a, data=RANDOM_WALKS)
    numbers = json.loads(json.dumps(result.trust.numbers(), allow_nan=False))
    assert numbers["states"][0]["error"][-1] is None
    assert numbers["trusted_steps"] == 0
    assert "infinite" in str(result)
    for kind in ("error", "fans"):
        assert np.abs(result.plot(kind).axes[0].get_ylim()).max() < 200


def test_seed_determines_metrics_and_global_generator_is_restored():
    model = FunctionModel(lambda s, a: s + a + torch.randn_like(s), particles=20)
    rng_state = torch.get_rng_state()
    first, repeated, other = (
        check(model, data=RANDOM_WALKS, horizon=2, seed=seed).trust for seed in (0, 0, 1)
    )
    assert first.numbers() == repeated.numbers() != other.numbers()
    assert other.spreads["total"][:, 0] == pytest.approx(np.sqrt([1, 2]), rel=0.05)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_figures_plot_the_measured_values():
    result = check(make_noisy_model(0.1), data=NOISY_EPISODES, horizon=3)
    metrics = result.trust

    def get_curve(kind, label, panel_index=1):
        lines = result.plot(kind).axes[panel_index].lines
        return next(line.get_ydata() for line in lines if line.get_label() == label)

    assert get_curve("error", "model").tolist() == [0, *metrics.error[:, 1]]
    assert get_curve("fans", "actual") == pytest.approx(NOISY_EPISODES[-1].observations[20:24, 1])
    assert get_curve("calibration", "all features") == pytest.approx(90, abs=4)
    total_std = get_curve("uncertainty", "total standard deviation")
    assert total_std == pytest.approx(NOISE_STDS[:3], rel=0.06)
