"""`Trainable`: its losses, and the hooks that it forwards to a user's model."""

import copy

import numpy as np
import pytest
import torch
from fixtures.systems import roll_out
from torch import nn

import mbrl
from mbrl.model import UncertaintySampler
from mbrl.models import RecurrentModel, Trainable
from mbrl.models.wrapper import ModelWrapper
from mbrl.planners import CEM, ICEM

SPEC = mbrl.Spec(("angle", "x"), ("push",), (-1,), (1,), angles=(0,))
IMAGE_SHAPE = (12, 16, 1)
FAST = {"learning_rate": 1e-2, "batch_size": 32}


def render_positions(positions):
    """Render a Gaussian spot at each of `positions` [..., 2]."""
    rows, columns = (
        np.exp(-((np.linspace(-1.3, 1.3, size) - positions[..., axis, None]) ** 2) / 0.15)
        for axis, size in enumerate(IMAGE_SHAPE[:2])
    )
    return (255 * rows[..., :, None, None] * columns[..., None, :, None]).astype(np.uint8)


def move_positions(positions, actions):
    return (positions + 0.2 * actions).clip(-1, 1)


def make_spot_episodes(observe=render_positions):
    """Simulate random actions. The reward is the first coordinate of the next position."""
    rng = np.random.default_rng(0)
    actions, steps = rng.uniform(-1, 1, (10, 100, 2)), [rng.uniform(-1, 1, (100, 2))]
    for action in actions:
        steps.append(move_positions(steps[-1], action))
    return mbrl.Episodes(
        mbrl.Episode(observe(positions), episode_actions, positions[1:, 0])
        for positions, episode_actions in zip(
            np.stack(steps, 1), actions.swapaxes(0, 1), strict=True
        )
    )


def measure_goal_errors(model, observe=render_positions):
    """Return the distances from 20 random goals after 14 decisions."""
    positions, goals = np.random.default_rng(1).uniform(-0.9, 0.9, (2, 20, 2))
    mpc = mbrl.MPC(model, ICEM(horizon=3, population=32), mbrl.Goal(), action_bounds=(-1, 1))
    for _ in range(14):
        positions = move_positions(positions, mpc.act(observe(positions), goal=observe(goals)))
    return np.linalg.norm(positions - goals, axis=1)


def build_network(input_count, output_count):
    return nn.Sequential(nn.Linear(input_count, 32), nn.SiLU(), nn.Linear(32, output_count))


class LatentDynamics(mbrl.Model, nn.Module):
    def __init__(self, input_count=12 * 16):
        super().__init__()
        self.encoder, self.dynamics = build_network(input_count, 4), build_network(4 + 2, 4)

    def step(self, state, action, noise):
        latent = state + self.dynamics(torch.cat([state, action], dim=1))
        return mbrl.Step(latent, latent)


class ImageModel(LatentDynamics):
    def embed(self, observation):
        return self.encoder(observation.flatten(1) / 255)


@pytest.fixture(autouse=True)
def seed_initial_weights():
    torch.manual_seed(0)


def test_default_latent_loss_learns_dynamics_rewards_and_goal_distances():
    episodes = make_spot_episodes()
    model = Trainable(ImageModel(), episodes.spec, learning_rate=4e-3, batch_size=32)
    assert model.fit(episodes, steps=350).held_out_error < 0.05
    assert model.is_latent and not model.decodes and model.spread is None

    positions, actions = np.random.default_rng(1).uniform(-1, 1, (2, 200, 2))
    next_positions = move_positions(positions, actions)
    with torch.no_grad():
        latents, next_latents = (
            model.embed(torch.from_numpy(render_positions(x))) for x in (positions, next_positions)
        )
        trajectory = model.rollout(latents, torch.tensor(actions).float()[None, :, None], None)
    error = (trajectory.observations[1, 0, :, 0] - next_latents).square().mean()
    assert error < 0.3 * (latents - next_latents).square().mean()
    assert latents.std(0).min() > 0.3
    assert np.abs(trajectory.rewards.flatten().numpy() - next_positions[:, 0]).mean() < 0.07
    assert np.quantile(measure_goal_errors(model), 0.9) < 0.15


def test_frozen_encoder_of_a_dict_stays_unchanged_while_dynamics_are_learned():
    class FrozenEncoderModel(mbrl.Model, nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.gain = nn.BatchNorm1d(2).requires_grad_(False), nn.LazyLinear(2)

        def embed(self, observation):
            return self.encoder(observation["vector"] + 0 * observation["camera"][:, 0, 0])

        def step(self, state, action, noise):
            latent = state + self.gain(action)
            return mbrl.Step(latent, latent)

    episodes = make_spot_episodes(lambda x: {"camera": render_positions(x), "vector": x})
    model = Trainable(FrozenEncoderModel(), episodes.spec, reward=False, learning_rate=0.05)
    model.fit(episodes, steps=80)
    assert model.inner.encoder.running_mean.tolist() == [0, 0]
    torch.testing.assert_close(model.inner.gain.weight, 0.19 * torch.eye(2), atol=0.02, rtol=0)


@pytest.mark.parametrize("method", ["decode", "reconstruct"])
def test_image_decoder_is_fitted_to_the_images(method):
    class DecoderModel(ImageModel):
        def __init__(self):
            super().__init__()
            self.decoder = build_network(4, 12 * 16)

    def decode_images(self, latents):
        return 50 * self.decoder(latents).unflatten(1, IMAGE_SHAPE)

    setattr(DecoderModel, method, decode_images)
    episodes = make_spot_episodes()
    model = Trainable(DecoderModel(), episodes.spec, reward=False, sequence_length=1, **FAST)
    model.fit(episodes, steps=200)
    images = torch.from_numpy(render_positions(np.random.default_rng(1).uniform(-1, 1, (50, 2))))
    latents = model.embed(images)
    assert model.decode(latents).equal(latents)
    reconstruction = model.reconstruct(latents[None])[0]
    assert reconstruction.dtype == torch.uint8
    assert (reconstruction.float() - images).square().mean() < 0.4 * images.float().var(0).mean()
    actual, _ = model.compare_latents(latents, latents, images)["pixels"]
    assert actual.equal(images.flatten(1).float())


def test_latent_model_that_decodes_vectors_predicts_observations():
    class Autoencoder(LatentDynamics):
        def __init__(self):
            super().__init__(input_count=2)
            self.decoder = nn.Linear(4, 2)

        def start(self, observation):
            return self.encoder(observation)

        def decode(self, predicted):
            return self.decoder(predicted)

    episodes = make_spot_episodes(observe=np.array)
    model = Trainable(Autoencoder(), episodes.spec, reward=False, **FAST)
    model.fit(episodes, steps=200)
    latent = roll_out(model, [0.0, 0.3], torch.tensor([[[1.0, -0.5]]] * 2)).observations[-1]
    assert model.decode(latent).flatten().tolist() == pytest.approx([0.4, 0.1], abs=0.07)
    assert model.decodes and model.spread.tolist() == pytest.approx([0.57, 0.57], abs=0.07)


def test_recurrent_latent_model_aligns_its_separate_goal_embedding():
    class FilterModel(LatentDynamics):
        def __init__(self):
            super().__init__(input_count=2)
            self.projection = nn.Linear(4, 2)

        def start(self, observation):
            return self.encoder(observation)

        def observe(self, state, action, observation):
            return (self.step(state, action, None).state + self.encoder(observation)) / 2

        def embed(self, observation):
            return observation

        def decode(self, predicted):
            return self.projection(predicted)

    episodes = make_spot_episodes(observe=np.array)
    model = Trainable(FilterModel(), episodes.spec, reward=False, sequence_length=3, **FAST)
    model.fit(episodes, steps=150)
    assert measure_goal_errors(model, observe=np.array).max() < 0.15


def test_terminations_are_learned_from_the_last_latent_of_each_episode():
    class DoublingModel(mbrl.Model):
        def embed(self, observation):
            return 2 * observation

        def step(self, state, action, noise):
            return mbrl.Step(state + 0.5, state + 0.5)

    ramps = np.random.default_rng(0).uniform(0, 1, (100, 1, 1)) + 0.25 * np.arange(5)[:, None]
    ramps = [ramp[: (ramp[:, 0] > 1).argmax() + 1] for ramp in ramps]
    episodes = mbrl.Episodes(mbrl.Episode(x, 0 * x[1:], terminated=True) for x in ramps)
    model = Trainable(DoublingModel(), episodes.spec, reward=False)
    assert model.fit(episodes, steps=100).error < 1e-6
    terminations = roll_out(model, [0.62], torch.zeros(2, 1, 1)).terminations
    assert terminations.flatten().tolist() == [False, True]


class CustomLossModel(ImageModel):
    def __init__(self):
        super().__init__()
        self.offset, self.batch_shapes = nn.Parameter(torch.zeros(())), []

    def compute_loss(self, batch):
        self.batch_shapes.append(batch.observations.shape)
        return (self.offset - 0.5).square()


def test_compute_loss_replaces_the_default_loss_and_follows_the_settings():
    episodes, inner = make_spot_episodes(), CustomLossModel()
    initial_weight = inner.encoder[0].weight.clone()
    settings = {"reward": False, "learning_rate": 0.05, "batch_size": 5, "sequence_length": 2}
    model = Trainable(inner, episodes.spec, **settings)
    model.fit(episodes, steps=100)
    assert inner.offset.item() == pytest.approx(0.5, abs=0.02)
    assert inner.encoder[0].weight.equal(initial_weight)
    assert inner.batch_shapes[-1] == (3, 5, *IMAGE_SHAPE)
    assert model.settings == settings | {"is_version_1": False}


def test_fit_method_takes_precedence_over_compute_loss():
    class CustomFitModel(CustomLossModel):
        def fit(self, episodes):
            self.episode_count = len(episodes)

    episodes, inner = make_spot_episodes(), CustomFitModel()
    Trainable(inner, episodes.spec, reward=False).fit(episodes, steps=1)
    assert inner.episode_count == 90 and not inner.batch_shapes


def test_invalid_compute_loss_is_reported():
    episodes, inner = make_spot_episodes()[:2], ImageModel()
    model = Trainable(inner, episodes.spec, reward=False)
    inner.compute_loss = lambda batch: batch.rewards
    with pytest.raises(mbrl.InputError, match=r"scalar tensor with a gradient, not shape \[3, 2\]"):
        model.fit(episodes, steps=1)
    inner.compute_loss = lambda predicted, actual: predicted - actual
    with pytest.warns(UserWarning, match="must take one argument"):
        model.fit(episodes, steps=1)


def test_invalid_image_models_are_rejected():
    spec, inner = mbrl.Spec.from_dimensions(IMAGE_SHAPE, 2), ImageModel()
    with pytest.raises(mbrl.InputError, match="implement embed"):
        Trainable(lambda state, action: state, spec)
    inner.reconstruct = lambda latents: torch.zeros(len(latents), 1, 12, 16)
    with pytest.raises(mbrl.InputError, match=r"reconstruct of ImageModel .* \[2, 12, 16, 1\]"):
        Trainable(inner, spec)
    inner.embed = lambda observation: observation
    with pytest.raises(
        mbrl.InputError, match=r"embed of ImageModel .* \[2, L\] .* not torch.uint8"
    ):
        Trainable(inner, spec)


def test_recurrent_network_learns_a_delayed_effect():
    class DelayCell(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.zeros(1))

        def forward(self, observation, action, hidden):
            return observation + self.gain * hidden, action

    actions = np.random.default_rng(0).uniform(-1, 1, (200, 1))
    states = np.vstack([[0], [0], 0.2 * actions.cumsum(0)[:-1]])
    episodes, cell = mbrl.Episodes([mbrl.Episode(states, actions)]), DelayCell()
    model = Trainable(RecurrentModel(cell, torch.zeros(1)), episodes.spec, reward=False)
    model.fit(episodes, steps=600)
    assert cell.gain.item() == pytest.approx(0.2, abs=0.01)


def test_every_member_of_model_is_forwarded():
    wrapper_members = {*vars(Trainable), *vars(ModelWrapper), *vars(Trainable(max, SPEC))}
    assert {name for name in vars(mbrl.Model) if not name.startswith("_")} <= wrapper_members


class OverridingModel(mbrl.Model):
    gain, version, spread = 1.0, 0, torch.tensor([3.0, 4.0])

    def step(self, state, action, noise):
        return mbrl.Step(state + self.gain * action, state + self.gain * action)

    def features(self, state):
        return 10 * state[:, 1:]

    def outcomes(self, path, actions):
        return None, path[1:, ..., 1] > 1

    def apply_context(self, state, context):
        return state + context["offset"]

    def tuned(self, tuning):
        clone = copy.copy(self)
        clone.gain = 2.0
        return clone

    def revision(self):
        return self.version

    def select_uncertainty(self, kind, particle_count):
        clone = copy.copy(self)
        clone.particles = particle_count
        return UncertaintySampler(clone, group_count=2)


def test_overrides_of_the_user_take_effect():
    inner = OverridingModel()
    model, state = Trainable(inner, SPEC), torch.tensor([[0.0, 0.5]])
    trajectory = roll_out(model, state[0], torch.ones(1, 1, 1))
    assert trajectory.observations[-1].flatten().tolist() == [2, 2.5]
    assert trajectory.features.item() == 25 and model.features(state).item() == 5
    rewards, terminations = model.outcomes(trajectory.observations, trajectory.actions)
    assert terminations.item() and rewards.equal(trajectory.rewards)
    assert model.apply_context(state, {"offset": torch.ones(1, 1)}).tolist() == [[1, 1.5]]
    assert model.spread.tolist() == [3, 4] and not model.overwritable
    sampler = model.select_uncertainty("epistemic", 6)
    assert (sampler.model.particles, sampler.group_count, model.particles) == (6, 2, 1)
    assert "rewards" in sampler.model.provides and model.inner is inner and inner.spec is None
    revision, inner.version = model.revision(), 1
    assert model.revision() != revision


def test_overrides_are_not_used_in_runs_of_version_1():
    model = Trainable(OverridingModel(), SPEC, reward=False, is_version_1=True)
    observations = np.tile([[0.0, 5.0], [0.0, -5.0]], (3, 1))[:5]
    model.fit(mbrl.Episodes([mbrl.Episode(observations, np.zeros((4, 1)))], SPEC), steps=1)
    trajectory = roll_out(model, [0.0, 0.5], torch.ones(1, 1, 1))
    assert trajectory.observations[-1].flatten().tolist() == [1, 1.5]
    assert trajectory.features is None and model.spread.tolist() == [1, 5]
    assert model.features(torch.tensor([[0.0, 5.0]])).tolist() == [[1, 5, 0]]


def test_function_with_context_has_the_features_of_its_observation():
    def apply_gain(state, action, context):
        return state + context["gain"][:, None] * action

    model = Trainable(apply_gain, SPEC, reward=False)
    state = model.apply_context(torch.tensor([[0.0, 5.0]]), {"gain": torch.ones(1)})
    assert model.features(state).tolist() == [[1, 5, 0]]  # The angle's cosine, x and the sine.
    mpc = mbrl.MPC(model, CEM(horizon=1), mbrl.Value(lambda features: features[:, 2]))
    assert mpc.act([0, 5], context={"gain": -1.0}) < -0.9


def test_embed_with_other_parameters_does_not_make_a_model_latent():
    class JointInputModel(mbrl.Model):
        def embed(self, state, action):
            return torch.cat([state, action], dim=1)

    assert JointInputModel.decodes and not JointInputModel().is_latent


def test_error_in_compute_loss_names_the_method_and_its_argument():
    class TupleLossModel(mbrl.Model):
        def step(self, state, action, noise):
            return mbrl.Step(state, state)

        def compute_loss(self, batch):
            state, _, next_state = batch
            return (state - next_state).square().mean()

    episodes = mbrl.Episodes([mbrl.Episode(np.zeros((3, 2)), np.zeros((2, 1)))], SPEC)
    with pytest.raises(mbrl.InputError, match=r"compute_loss of TupleLossModel.*SequenceBatch"):
        Trainable(TupleLossModel(), SPEC, reward=False).fit(episodes, steps=1)
