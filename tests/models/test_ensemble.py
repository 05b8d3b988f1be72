"""`Ensemble`: fitting, prediction and uncertainty, on systems with known answers."""

import math

import numpy as np
import pytest
import torch
from fixtures.systems import make_random_episodes, roll_out

import mbrl
from mbrl.models import Ensemble
from mbrl.models.common.precision import has_native_bfloat16
from mbrl.models.common.replay_buffer import ReplayBuffer
from mbrl.planners import CEM

SMALL = {"hidden": (32, 32)}


def compute_noise_std(action):
    return 0.05 + 0.1 * (action + 1)


def make_linear_episodes(count, length, reward=None):
    """Return episodes of x' = x / 2 + a."""
    starts = np.zeros((count, 1))
    return make_random_episodes(lambda x, a, rng: x / 2 + a, starts, length, reward=reward)


@pytest.fixture(scope="module")
def noisy_model():
    """Fit x' = x / 2 + a + compute_noise_std(a) * normal, with a reward of -x'^2 / 2."""
    episodes = make_random_episodes(
        lambda x, a, rng: x / 2 + a + compute_noise_std(a) * rng.standard_normal(1),
        np.zeros((40, 1)),
        200,
        reward=lambda x: -(x[:, 0] ** 2) / 2,
    )
    model = Ensemble(1, 1, particles=4000, **SMALL)
    assert model.fit(episodes, steps=1000).held_out_error < 0.2
    return model


def test_predict_recovers_mean_reward_and_heteroscedastic_noise(noisy_model):
    action = torch.linspace(-0.8, 0.8, 9)[:, None]
    prediction = noisy_model.predict(torch.full((9, 1), 0.4), action)
    assert prediction.mean == pytest.approx(0.2 + action, abs=0.03)
    assert prediction.aleatoric.sqrt() == pytest.approx(compute_noise_std(action), rel=0.12)
    reward = -((0.2 + action) ** 2 + compute_noise_std(action) ** 2)[:, 0] / 2
    assert prediction.reward == pytest.approx(reward, abs=0.03)
    assert (prediction.epistemic < prediction.aleatoric / 20).all()


def test_particle_std_matches_accumulated_noise(noisy_model):
    states = roll_out(noisy_model, [0.0], torch.zeros(6, 1, 1)).observations[-1]
    expected = compute_noise_std(0) * math.sqrt(sum(0.25**k for k in range(6)))
    assert states.std() == pytest.approx(expected, rel=0.1)


def test_disagreement_rises_outside_training_data(noisy_model):
    inside, outside = noisy_model.predict([[0.0], [12.0]], [[0.0], [0.0]]).epistemic[:, 0]
    assert outside > 100 * inside
    needs = frozenset({"disagreement"})
    disagreement = roll_out(noisy_model, [12.0], torch.zeros(1, 1, 1), needs=needs).disagreement
    target_variance = noisy_model.feature_transform.target_scale[0].item() ** 2
    assert disagreement.mean() == pytest.approx(outside.item() / target_variance, 1e-3)


@pytest.mark.parametrize("kind", ["total", "aleatoric", "epistemic"])
@pytest.mark.parametrize("propagation", ["ts-1", "mean"])
def test_select_uncertainty_samples_the_variance_of_predict(kind, propagation):
    model = Ensemble(1, 1, members=3, hidden=(8,), propagation=propagation, noise=False)
    settings, prediction = model.settings, model.predict([[9.0]], [[0.0]])
    variances = {"aleatoric": prediction.aleatoric.item(), "epistemic": prediction.epistemic.item()}
    variant, group_count, factor = model.select_uncertainty(kind, 2000)
    samples = [
        roll_out(variant, [9.0], torch.zeros(1, 1, 1), seed).observations[1].view(group_count, -1)
        for seed in range(60 if kind == "aleatoric" else 1)
    ]
    actual = factor * torch.cat(samples).var(1).mean()
    assert actual == pytest.approx(variances.get(kind, sum(variances.values())), rel=0.2)
    assert variant.particles == {"total": 2001, "aleatoric": 12, "epistemic": 3}[kind]
    assert model.settings == settings


def test_single_member_has_no_epistemic_uncertainty():
    assert Ensemble(1, 1, members=1).select_uncertainty("epistemic", 40) is None


def test_auto_fit_continues_in_float32_when_bfloat16_is_inaccurate(monkeypatch):
    monkeypatch.setattr("mbrl.models.common.precision.has_native_bfloat16", lambda device: True)
    monkeypatch.setattr("mbrl.models.ensemble.training._MIN_BFLOAT16_OPERATIONS", 0)
    episodes = make_linear_episodes(10, 50)
    auto, bfloat16 = (
        Ensemble(1, 1, hidden=()).fit(episodes, steps=600, learning_rate=0.03, precision=precision)
        for precision in ("auto", "bfloat16")
    )
    assert auto.error < bfloat16.error / 3
    assert (auto.steps, bfloat16.steps) == (1200, 600)


def test_fit_ignores_enclosing_autocast():
    episodes = make_linear_episodes(2, 20)
    expected, actual = Ensemble(1, 1, **SMALL), Ensemble(1, 1, **SMALL)
    expected.fit(episodes, steps=3)
    with torch.autocast("cpu"):
        actual.fit(episodes, steps=3)
    assert torch.equal(expected.network.weights[1], actual.network.weights[1])


def test_auto_precision_avoids_bfloat16_when_it_is_inaccurate(noisy_model, monkeypatch):
    exact_model = Ensemble(1, 1, hidden=())
    exact_model.fit(make_linear_episodes(10, 50), steps=600, learning_rate=0.03)

    def get_precision(model):
        reward = mbrl.Reward(lambda s, a, n: n[:, 0])
        return mbrl.MPC(model, CEM(), reward, action_bounds=(-1, 1)).precision

    assert (get_precision(noisy_model) == "bfloat16") == has_native_bfloat16(torch.device("cpu"))
    monkeypatch.setattr("mbrl.models.common.precision.has_native_bfloat16", lambda device: True)
    assert (get_precision(noisy_model), get_precision(exact_model)) == ("bfloat16", "float32")


@pytest.mark.parametrize("low", [-math.pi, 0, None])
def test_predicted_angles_wrap_like_the_data(low):
    def advance_angle(x, a, rng):
        angle = x + 0.5 + 0.1 * a
        return angle if low is None else (angle - low) % (2 * math.pi) + low

    model = Ensemble(1, 1, angles=[0], noise=False, **SMALL)
    model.fit(make_random_episodes(advance_angle, np.ones((4, 1)), 100), steps=200)
    start = np.array([1000.0 if low is None else low + 6.1])
    actual = roll_out(model, start, torch.zeros(1, 1, 1)).observations[1].mean()
    assert actual == pytest.approx(advance_angle(start, 0, None)[0], abs=0.02)


def test_constant_training_feature_may_change_at_inference():
    episodes = make_random_episodes(lambda x, a, rng: x * [0.5, 1] + [a[0], 0], [[0, 0.7]] * 4, 100)
    model = Ensemble(2, 1, **SMALL)
    model.fit(episodes, steps=300)
    mean = model.predict([[0.0, 50.0]], [[0.5]]).mean[0]
    assert mean.tolist() == pytest.approx([0.5, 50], abs=0.03)


def test_controllers_sharing_a_model_use_its_new_weights():
    model = Ensemble(1, 1, particles=7, **SMALL)
    first, second = (mbrl.MPC(model, CEM(horizon=1), action_bounds=(-1, 1)) for _ in range(2))
    first.act([0.0])
    rng_state = torch.get_rng_state()
    model.fit(make_linear_episodes(5, 100, reward=lambda x: -(x[:, 0] ** 2)), steps=500)
    assert first.act([1.0]) == pytest.approx(-0.5, abs=0.1)
    assert second.act([-1.0]) == pytest.approx(0.5, abs=0.1)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_failed_fit_leaves_model_unchanged():
    model = Ensemble(1, 1, **SMALL)
    expected = model.predict([[1.0]], [[0.0]]).mean
    episodes = make_random_episodes(lambda x, a, rng: x + a, np.zeros((2, 1)), 20)
    with pytest.raises(mbrl.InputError, match="diverged"):
        model.fit(episodes, steps=30, learning_rate=1e20)
    with pytest.raises(mbrl.InputError, match="2 observation"):
        Ensemble(2, 1).fit(episodes)
    assert model.predict([[1.0]], [[0.0]]).mean == expected


def test_fit_reads_only_the_cached_tensors_of_a_replay_buffer():
    episodes = make_linear_episodes(5, 20, reward=lambda x: x[:, 0] > 0.5)
    expected, actual = (Ensemble(1, 1, history=1, reward_head=True, **SMALL) for _ in range(2))
    expected.fit(episodes, steps=3, hold_out=0.4)
    buffer = ReplayBuffer(episodes)
    buffer.get_transitions()
    for episode in buffer:
        episode.observations[:] = episode.actions[:] = episode.rewards[:] = np.nan
    actual.fit(buffer, steps=3, hold_out=0.4)
    assert actual.sparse
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("names", [(), ("x",)])
def test_ensemble_rejects_images(names):
    spec = mbrl.Spec(names, ("u",)).with_images({"camera": (8, 8, 3)})
    with pytest.raises(mbrl.InputError, match=r"needs vector observations.*\[8, 8, 3\]"):
        Ensemble.for_system(spec)
    with pytest.raises(mbrl.InputError, match="needs vector observations"):
        Ensemble(1, 1).fit(mbrl.Episodes(spec=spec))


def test_ensemble_learns_and_plans_delayed_discrete_actions():
    # x' = x + effect of the previous action, which is 0 before an episode.
    effects, rng = np.array([0.0, 1.0, -1.0]), np.random.default_rng(0)
    episodes = mbrl.Episodes(spec=mbrl.Spec.from_dimensions(1, 1).with_discrete_actions(3))
    for actions in rng.integers(3, size=(30, 12)):
        states = np.cumsum([rng.normal(), 0, *effects[actions[:-1]]])
        episodes.append(mbrl.Episode(states[:, None], actions))
    model = Ensemble.for_system(episodes.spec, history=1, delay=1, noise=False, **SMALL)
    model.fit(episodes, steps=300)
    actions = torch.eye(3)[[1, 1, 2, 0], None]
    states = roll_out(model, [0.0], actions).observations.mean(1).flatten()
    assert states.tolist() == pytest.approx([0, 0, 1, 2, 1], abs=0.15)

    reward = mbrl.Reward(lambda s, a, n: -(n[:, 0] - 1).abs())
    mpc = mbrl.MPC(model, CEM(horizon=3), reward)
    # The state has not moved after the first action, but that pending action suffices.
    assert [int(mpc.act([0.0])) for _ in range(2)] == [1, 0]


def test_reward_head_predicts_rare_terminations_of_discrete_task():
    # Each episode moves from 0 to 1 in 100 steps with a constant reward, and then terminates.
    spec, rng = mbrl.Spec.from_dimensions(1, 1).with_discrete_actions(2), np.random.default_rng(0)
    episodes = mbrl.Episodes(spec=spec)
    for actions in rng.integers(2, size=(4, 100)):
        episodes.append(mbrl.Episode(np.c_[0:101] / 100, actions, np.ones(100), terminated=True))
    model = Ensemble.for_system(spec, hidden=(8,), noise=False, reward_head=True)
    model.fit(episodes, steps=600)
    terminations = roll_out(model, [0.5], torch.eye(2)[[0] * 70, None]).terminations
    step_counts = (~terminations).sum(0).flatten() + 1
    assert step_counts.tolist() == pytest.approx([50] * model.particles, abs=10)


def test_discrete_noop_action_is_zero_if_seen_and_otherwise_the_mode():
    categories = mbrl.spaces.Categories.from_counts([3, 3], offsets=[-1, 0])
    spec = mbrl.Spec.from_dimensions(1, 1).with_discrete_actions(categories)
    model = Ensemble.for_system(spec, delay=1, hidden=())
    assert categories.decode(model.feature_transform.idle_action).tolist() == [0, 0]
    actions = np.array([[1, 2], [0, 1], [1, 2], [1, 2], [-1, 1]])
    model.fit(mbrl.Episodes([mbrl.Episode(np.zeros((6, 1)), actions)], spec), steps=1)
    assert model.feature_transform.idle_action.tolist() == [0, 1, 0, 0, 0, 1]
