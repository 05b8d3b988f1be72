"""`LatentModel`, `RSSM` and `ValueLatent`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Normal, kl_divergence

import mbrl
from mbrl.model import InferenceOptions
from mbrl.models import RSSM, LatentModel, ReplayBuffer, ValueLatent
from mbrl.models.actor_critic.returns import compute_discounted_returns
from mbrl.models.latent.rssm import Gaussian
from mbrl.planners import CEM, ICEM, MPPI, Gradient, RandomShooting

CPU = torch.device("cpu")
SPEC = mbrl.Spec(("x",), ("push",), (-1,), (1,))
CART = mbrl.Spec(("q[0]", "q[1]", "speed"), ("push",), (-1,), (1,))
SMALL = {"width": 32, "batch_size": 32, "learning_rate": 1e-2}


def make_mass_episodes():
    """Simulate a mass whose velocity is not observed. The reward is -position^2."""
    rng = np.random.default_rng(0)
    forces, positions = rng.uniform(-1, 1, (12, 150, 1)), [rng.uniform(-1, 1, (150, 1))]
    velocity = 0
    for force in forces:
        velocity = 0.8 * velocity + 0.15 * force
        positions.append(positions[-1] + velocity)
    observations = np.stack(positions, axis=1)
    rewards = -(observations[:, 1:, 0] ** 2)
    episodes = map(mbrl.Episode, observations, forces.swapaxes(0, 1), rewards, strict=True)
    return mbrl.Episodes(episodes, SPEC)


def make_distractor_episodes(episode_count, noise_count):
    """Simulate an integrator, observed beside features of noise. The reward is -position^2."""
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, (episode_count, 8, 1))
    starts = rng.uniform(-1, 1, (episode_count, 1, 1))
    positions = np.concatenate([starts, 0.3 * actions], axis=1).cumsum(1)
    noise = rng.normal(size=(episode_count, 9, noise_count))
    observations, rewards = np.concatenate([positions, noise], axis=2), -(positions[:, 1:, 0] ** 2)
    return mbrl.Episodes(map(mbrl.Episode, observations, actions, rewards, strict=True))


def make_noise_episodes(spec, *, has_rewards=True):
    rng = np.random.default_rng(0)
    observations, actions = rng.normal(size=(21, spec.observation_dim)), rng.uniform(-1, 1, (20, 1))
    rewards = actions[:, 0] if has_rewards else None
    return mbrl.Episodes([mbrl.Episode(observations, actions, rewards)], spec)


@pytest.fixture(scope="module")
def rssm():
    model = RSSM(1, 1, deterministic=16, stochastic=4, length=5, **SMALL)
    model.fit(make_mass_episodes(), steps=300)
    return model


@pytest.fixture
def native_bfloat16(monkeypatch):
    for module in ("common.precision", "latent.base"):
        monkeypatch.setattr(f"mbrl.models.{module}.has_native_bfloat16", lambda device: True)


def test_kl_divergence_matches_torch():
    first, second = map(Gaussian.from_outputs, torch.randn(2, 5, 6, generator=torch.Generator()))
    expected = kl_divergence(Normal(*first), Normal(*second)).sum(-1)
    assert torch.allclose(first.compute_kl_divergence(second), expected, atol=1e-5)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(1, 12))
def test_training_sequences_stay_in_one_episode_and_cover_all_steps(lengths, length):
    clocks = [100 * index + np.arange(size + 1.0)[:, None] for index, size in enumerate(lengths)]
    buffer = ReplayBuffer(mbrl.Episode(x, x[:-1], x[:-1, 0], terminated=True) for x in clocks)
    indices = buffer.sample_sequence_indices(2000, length, np.random.default_rng(0))
    batch = buffer.gather_sequences(*indices)
    times = batch.observations[..., 0]
    assert times.diff(dim=0).equal(batch.is_valid.float())
    assert times[:-1][batch.is_valid].equal(batch.actions[batch.is_valid][:, 0])
    assert len(batch.rewards.unique()) == sum(lengths)
    assert set(times[1:][batch.terminations].tolist()) == {clock[-1, 0] for clock in clocks}


def test_value_targets_stop_at_termination_and_bootstrap_at_time_limit():
    episodes = mbrl.Episodes(
        mbrl.Episode(np.zeros((3, 1)), np.zeros((2, 1)), [1, 3], terminated)
        for terminated in (True, False)
    )
    tail = 2 / 0.03
    expected = [1 + 0.97 * 3, 3, 1 + 0.97 * (3 + 0.97 * tail), 3 + 0.97 * tail]
    assert compute_discounted_returns(episodes) == pytest.approx(expected)


def test_rssm_infers_hidden_velocity(rssm):
    for force in (-1.0, 1.0):
        state, action = rssm.start(torch.tensor([[-0.42 * force]])), torch.tensor([[force]])
        for position in (-0.27, 0.0):
            state = rssm.observe(state, action, torch.tensor([[position * force]]))
        predicted = rssm.decode(rssm.step(state, torch.zeros(1, 1), None).observation)
        assert predicted.item() == pytest.approx(0.8 * 0.27 * force, abs=0.06)


def test_rssm_disagreement_rises_outside_the_data(rssm):
    tuned = rssm.tuned(InferenceOptions(CPU, needs=frozenset({"disagreement"})))
    state = tuned.start(torch.tensor([[0.0], [30.0]]))
    inside, outside = tuned.step(state, torch.tensor([[0.0], [20.0]]), None).disagreement
    assert outside > 3 * inside


def test_rssm_samples_total_uncertainty_in_a_copy(rssm):
    variant = rssm.select_uncertainty("total", 40).model
    assert variant.draw(3, torch.Generator()).shape == (3, 40, 4)
    assert rssm.draw(3, torch.Generator()) is None
    assert rssm.select_uncertainty("epistemic", 40) is None


def test_rssm_compares_pixels_in_levels_relative_to_the_mean_image():
    frames = np.full((4, 6, 10, 1), 100, np.uint8)
    frames[::2] = 140
    model = RSSM((6, 10, 1), 1, resolution=8, length=2, **SMALL)
    model.fit([mbrl.Episode(frames, np.zeros((3, 1)))], steps=1)
    images = torch.from_numpy(frames[:2])
    latents = model.observation(model.start(images))
    actual, predicted = model.compare_latents(latents, latents, images)["pixels"]
    torch.testing.assert_close(actual, torch.tensor([[20.0], [-20.0]]).expand(2, 64))
    assert predicted.shape == actual.shape


@pytest.mark.parametrize("planner", [RandomShooting, CEM, ICEM, MPPI, Gradient])
def test_every_planner_plans_on_latents_without_decoding(planner, rssm, monkeypatch):
    monkeypatch.setattr(RSSM, "decode", None)
    left_action, right_action = mbrl.MPC(rssm, planner(horizon=3)).act([[-1.0], [1.0]])
    assert left_action > 0.2 and right_action < -0.2


def test_rssm_decodes_for_objectives_that_read_observations(rssm):
    position_reward = mbrl.Reward(lambda state, action, next_state: next_state[:, 0])
    mpc = mbrl.MPC(rssm, ICEM(horizon=2), position_reward)
    assert mpc.act([0.5]) > 0.8 and mpc.last_plan.states[1, 0] == pytest.approx(0.65, abs=0.06)
    assert mbrl.MPC(rssm, ICEM(horizon=2), mbrl.Goal()).act([0.0], goal={"x": -1}) < -0.8


def test_masked_reset_clears_only_the_selected_belief(rssm):
    def filter_positions(first_position):
        mpc = mbrl.MPC(rssm, ICEM(horizon=1))
        mpc.act([[first_position]] * 2)
        mpc.reset([True, False])
        mpc.act([[0.0], [0.0]], previous_action=[[1.0], [1.0]])
        return mpc.last_plan.states[:, 0, 0]

    zero = torch.zeros(1, 1)
    for position in (-0.3, 0.3):
        beliefs = rssm.start(zero), rssm.observe(rssm.start(zero + position), zero + 1, zero)
        expected = [rssm.decode(rssm.observation(belief)).item() for belief in beliefs]
        assert filter_positions(position).tolist() == pytest.approx(expected, abs=1e-5)


def test_only_large_rollouts_use_bfloat16_and_stay_near_float32(rssm, monkeypatch):
    actions = torch.rand(6, 1, 40, 1, generator=torch.Generator().manual_seed(0)) * 2 - 1
    state = rssm.start(torch.tensor([[0.5]]))

    def predict_rewards(precision):
        return rssm.tuned(InferenceOptions(CPU, precision)).rollout(state, actions, None).rewards

    expected = predict_rewards("float32")
    assert torch.equal(predict_rewards("bfloat16"), expected)
    monkeypatch.setattr("mbrl.models.latent.base._LARGE_LAYER_OPERATION_COUNT", 0)
    actual = predict_rewards("bfloat16")
    assert actual.dtype == torch.float32
    assert 0 < (actual - expected).abs().max() < 0.1 * expected.std()


@pytest.mark.usefixtures("native_bfloat16")
@pytest.mark.parametrize(("tolerance", "expected"), [(2, "bfloat16"), (0.5, "float32")])
def test_auto_precision_is_bfloat16_only_within_tolerance(tolerance, expected, monkeypatch):
    monkeypatch.setattr("mbrl.models.latent.base.BFLOAT16_TOLERANCE", tolerance)
    for model_class in (RSSM, ValueLatent):
        model = model_class(1, 1, length=3, **SMALL)
        model.fit(make_mass_episodes(), steps=2)
        assert model.tuned(InferenceOptions(CPU, "auto")).precision == expected


@pytest.mark.usefixtures("native_bfloat16")
def test_auto_precision_is_float32_if_bfloat16_degrades_rewards():
    model = RSSM(1, 1, length=3, **SMALL | {"learning_rate": 0})
    model.fit(make_mass_episodes(), steps=1)
    assert model.tuned(InferenceOptions(CPU, "auto")).precision == "bfloat16"
    with torch.no_grad():  # Two large terms that cancel only in float32.
        hidden, last = model.head[2], model.head[4]
        hidden.weight[:2], hidden.bias[:2] = 0, torch.tensor([1000.0, 1001.0])
        last.weight[0, :2], last.bias[0] = torch.tensor([8.0, -8.0]), 8
    model.fit(make_mass_episodes(), steps=1)
    assert model.tuned(InferenceOptions(CPU, "auto")).precision == "float32"


def test_rssm_learns_full_resolution_images_equally_in_bfloat16():
    frames = np.zeros((9, 64, 64, 3), np.uint8)
    for step, frame in enumerate(frames):
        frame[:] = 25 * step
    episodes = [mbrl.Episode(frames, np.zeros((8, 1)))]
    sizes = {"resolution": 64, "blur": 0, "channels": (8,), "batch_size": 1, "length": 8}
    float32_error, bfloat16_error = (
        RSSM((64, 64, 3), 1, width=32, **sizes).fit(episodes, steps=30, precision=precision).error
        for precision in ("float32", "bfloat16")
    )
    assert float32_error < 0.9 and 0 < abs(bfloat16_error - float32_error) < 0.05


def test_value_latent_ignores_noise_that_affects_no_reward():
    model = ValueLatent(6, 1, code=8, **SMALL)
    model.fit(make_distractor_episodes(400, 5), steps=400)
    displacements = model.start(0.5 * torch.eye(6))[0] - model.start(torch.zeros(1, 6))[0]
    sensitivities = displacements.norm(dim=1)
    assert sensitivities[0] > 8 * sensitivities[1:].max()
    mpc = mbrl.MPC(model, ICEM(horizon=2), action_bounds=(-1, 1))
    assert mpc.act([0.8, *np.random.default_rng(1).normal(size=5)]) < -0.5


def test_value_latent_sparsity_prevents_overfitting_of_noise():
    episodes = make_distractor_episodes(40, 50)
    sparse_error, dense_error = (
        ValueLatent(51, 1, code=8, sparsity=weight, **SMALL).fit(episodes, steps=300).held_out_error
        for weight in (0.1, 0)
    )
    assert sparse_error < dense_error / 2


def test_value_latent_infers_velocity_from_two_observations():
    velocities = np.random.default_rng(0).uniform(-1, 1, (200, 1, 1))
    positions = 0.3 * velocities * np.arange(-3, 4)[:, None]
    rewards = velocities[:, 0].repeat(6, axis=1)
    model = ValueLatent(1, 1, code=8, history=1, **SMALL)
    episodes = map(mbrl.Episode, positions, 0 * positions[:, 1:], rewards, strict=True)
    model.fit(list(episodes), steps=200)
    action = torch.zeros(2, 1)
    state = model.observe(model.start(torch.tensor([[-0.2], [0.2]])), action, torch.zeros(2, 1))
    predicted = model.rollout(state, action[None, :, None], None).rewards
    assert predicted.flatten().tolist() == pytest.approx([0.67, -0.67], abs=0.2)
    assert model.memory_length == 1


def test_value_latent_compares_the_values_that_it_was_fitted_to():
    model = ValueLatent.for_system(CART, **SMALL)
    model.fit(make_noise_episodes(CART), steps=1, value=lambda x: torch.full((len(x),), 7.0))
    latents = model.start(torch.eye(3))[0]
    actual, predicted = model.compare_latents(latents, -latents, torch.eye(3))["value"]
    assert actual.tolist() == predicted.tolist() == [7, 7, 7]
    model.fit(make_noise_episodes(CART, has_rewards=False), steps=1)
    assert model.compare_latents(latents, latents, torch.eye(3)) == {}


@pytest.mark.parametrize("model_class", [RSSM, ValueLatent])
def test_terminations_are_learned(model_class):
    ramps = np.random.default_rng(0).uniform(0, 1, (200, 1, 1)) + 0.25 * np.arange(5)[:, None]
    ramps = [ramp[: (ramp[:, 0] > 1).argmax() + 1] for ramp in ramps]
    model = model_class.for_system(SPEC, length=2, **SMALL)
    model.fit([mbrl.Episode(x, 0 * x[1:], 0 * x[1:, 0], True) for x in ramps], steps=120)
    tuned = model.tuned(InferenceOptions(CPU))
    trajectory = tuned.rollout(tuned.start(torch.tensor([[0.62]])), torch.zeros(2, 1, 1, 1), None)
    assert trajectory.terminations.flatten().tolist() == [False, True]


@pytest.mark.parametrize("model_class", [RSSM, ValueLatent])
def test_images_a_vector_and_discrete_actions_are_learned_together(model_class):
    """The rewarded action is the sum of three constant bits, one in each part."""
    rng = np.random.default_rng(0)
    shapes = {"wrist/rgb": (5, 9, 3), "depth": (12, 4, 1)}
    spec = mbrl.Spec(("bit",), ()).with_images(shapes).with_discrete_actions(4)

    def make_observations(bits):
        images = {
            name: np.multiply.outer(bits[:, index], np.full(shape, 200)).astype(np.uint8)
            for index, (name, shape) in enumerate(shapes.items())
        }
        return images | {"vector": bits[:, 2:].astype(np.float32)}

    all_bits, episodes = np.array([*np.ndindex(2, 2, 2)]), mbrl.Episodes(spec=spec)
    for bits in all_bits:
        actions = rng.permutation(16) % 4
        observations = make_observations(np.tile(bits, (17, 1)))
        episodes.append(mbrl.Episode(observations, actions, -abs(actions - bits.sum())))
    model = model_class.for_system(spec, resolution=8, channels=(8,), length=1, **SMALL)
    model.fit(episodes, steps=150)
    mpc = mbrl.MPC(model, RandomShooting(horizon=1, population=32))
    assert mpc.act(make_observations(all_bits)).tolist() == all_bits.sum(1).tolist()

    observations = {name: torch.from_numpy(x) for name, x in make_observations(all_bits).items()}
    assert model.embed(observations).shape == (8, 8) and not model.decodes
    if model_class is RSSM:
        for name, part in model.reconstruct(model.observation(model.start(observations))).items():
            actual, expected = part.float(), observations[name].float()
            assert (actual - expected).abs().mean() < 0.2 * expected.max()


def test_subclass_learns_through_the_public_hooks():
    class LinearLatent(LatentModel):
        def build_networks(self):
            self.latent_dim = self.preprocessor.size
            self.gain = nn.Linear(self.spec.action_dim, self.latent_dim)

        def start(self, observation):
            return self.preprocessor(observation)

        def step(self, state, action, noise):
            latent = state + self.gain(action)
            return mbrl.Step(latent, latent)

        def compute_error(self, batch):
            latents = self.preprocessor.normalize_features(batch.observations)
            return (self.gain(batch.actions) - latents.diff(dim=0)).square().mean(-1)

        def make_loss(self, episodes, value, use_bfloat16):
            def compute_loss(batch, generator):
                latents = self.preprocessor.normalize_features(batch.observations)
                return batch.average_valid(self.compute_error(batch)), latents[1:]

            return compute_loss

    model = LinearLatent(1, 1, length=2, **SMALL | {"learning_rate": 0.03})
    assert model.fit(make_distractor_episodes(50, 0), steps=120).held_out_error < 1e-3
    options = {"planner": CEM(horizon=1), "action_bounds": (-1, 1)}
    assert mbrl.MPC(model, **options).act([0.9]) < -0.8
    action = mbrl.MPC(model, objective=mbrl.Goal(), **options).act([0.0], goal=[0.15])
    assert action == pytest.approx(0.5, abs=0.05)


def test_failed_fit_restores_the_weights():
    model, episodes = ValueLatent(1, 1, **SMALL), make_mass_episodes()
    expected = {name: weight.clone() for name, weight in model.state_dict().items()}
    with pytest.raises(mbrl.InputError, match="diverged"):
        model.fit(episodes, steps=3, value=lambda latents: latents[:, 0] * torch.nan)
    assert all(weight.equal(expected[name]) for name, weight in model.state_dict().items())


@pytest.mark.parametrize(
    "objective",
    [
        mbrl.Reward(lambda state, action, next_state: state[:, 0]),
        mbrl.Reward().until(lambda state: state[:, 0] > 1),
        mbrl.Reward() + mbrl.Goal("x"),
    ],
)
def test_objective_that_reads_observations_is_rejected_without_a_decoder(objective):
    with pytest.raises(mbrl.InputError, match="ValueLatent does not predict"):
        mbrl.MPC(ValueLatent.for_system(SPEC), ICEM(), objective)


def test_spread_is_rejected_without_a_decoder():
    with pytest.raises(mbrl.InputError, match="spread"):
        mbrl.MPC(ValueLatent.for_system(CART), CEM(), mbrl.Goal(), spread=[1, 1, 1])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((64, 64, 3)), "not float64"),
        (np.zeros((3, 64, 64), np.uint8), r"of shape \[3, 64, 64\]"),
        (np.zeros(5), r"must be uint8 of shape \[64, 64, 3\]"),
        (np.zeros((0, 64, 64, 3), np.uint8), "must be uint8"),
        (torch.zeros(64, 64, 3, requires_grad=True), "must be uint8"),
        (torch.zeros(64, 64, 3, dtype=torch.bfloat16), "must be uint8"),
        ([np.zeros((64, 64, 3), np.uint8), np.zeros((32, 32, 3), np.uint8)], "must be uint8"),
    ],
    ids=["float", "channels-first", "vector", "empty", "gradients", "bfloat16", "ragged"],
)
def test_invalid_image_is_rejected(image, message):
    mpc = mbrl.MPC(RSSM((64, 64, 3), 1, **SMALL), ICEM(horizon=1), action_bounds=(-1, 1))
    with pytest.raises(mbrl.InputError, match=message):
        mpc.act(image)


def test_value_latent_encodes_one_earlier_observation_if_features_are_hidden():
    partial_spec, unnamed_model = CART.hide_features(["speed"]), ValueLatent(2, 1)
    mpc = mbrl.MPC(unnamed_model, CEM(horizon=2), action_bounds=(-1, 1))
    mpc.act([0, 0])
    unnamed_model.fit(make_noise_episodes(partial_spec), steps=1)
    assert mpc.act([0, 0]).shape == (1,)
    for model in (unnamed_model, ValueLatent.for_system(partial_spec)):
        state = model.start(torch.tensor([[1.0, 0], [-1, 0]]))
        state = model.observe(state, torch.zeros(2, 1), torch.zeros(2, 2))
        assert (state[0][0] - state[0][1]).abs().max() > 0.01
        state = model.observe(state, torch.zeros(2, 1), torch.zeros(2, 2))
        torch.testing.assert_close(state[0][0], state[0][1])


def test_restored_value_latent_keeps_its_fitted_history():
    partial_spec, model = CART.hide_features(["speed"]), ValueLatent(2, 1)
    model.fit(make_noise_episodes(mbrl.Spec.from_dimensions(2, 1)), steps=1)
    model.adopt(partial_spec)
    restored = ValueLatent.restore(partial_spec, model.settings, None)
    assert restored.history == 0 and not any(restored.load_state_dict(model.state_dict()))


def test_data_with_other_features_at_the_same_indices_is_rejected():
    model = RSSM.for_system(CART.hide_features(["speed"]))
    for spec in (CART.hide_features(["q[1]"]), mbrl.Spec(("q[1]", "q[0]"), ("push",))):
        with pytest.raises(mbrl.InputError, match=r"observes q\[.\] at index"):
            model.fit(make_noise_episodes(spec), steps=1)
    assert model.fit(make_noise_episodes(mbrl.Spec(("x", "y"), ("push",))), steps=1).steps == 1
    unnamed_spec = mbrl.Spec.from_dimensions(3, 1).hide_features([0])
    assert RSSM.for_system(unnamed_spec).spec.hidden == ("observation[0]",)


def test_controller_raises_after_a_fit_without_rewards():
    model = RSSM.for_system(CART)
    mpc = mbrl.MPC(model, CEM(horizon=2))
    model.fit(make_noise_episodes(CART, has_rewards=False), steps=1)
    with pytest.raises(mbrl.InputError, match="predicts no rewards"):
        mpc.act([0, 0, 0])


@pytest.mark.parametrize(("hidden", "expected_goal"), [("speed", [1, 2]), ("0", [2, 3])])
def test_full_observation_dict_is_a_valid_goal_if_features_are_hidden(hidden, expected_goal):
    mpc = mbrl.MPC(RSSM.for_system(CART.hide_features([hidden])), CEM(horizon=2), mbrl.Goal())
    mpc.act([0, 0], goal={"q": [1, 2], "speed": 3})
    assert mpc.last_aim.subgoal.tolist() == [expected_goal]
    with pytest.raises(mbrl.InputError, match="is hidden"):
        mpc.act([0, 0], goal={mpc.model.spec.hidden[0]: 1})
