"""The recurrent state-space model of PlaNet and Dreamer (Hafner et al. 2019, 2021)."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from mbrl.episodes import Episodes
from mbrl.model import Step, UncertaintyKind, UncertaintySampler
from mbrl.models.common.mlp import EnsembleMLP
from mbrl.models.common.precision import enable_bfloat16
from mbrl.models.common.replay_buffer import SequenceBatch
from mbrl.models.latent.base import LatentModel, LossFunction, ValueFunction
from mbrl.models.latent.settings import LatentSettings
from mbrl.spaces import Observation
from mbrl.validation import MAX_ELEMENT_COUNT, require_between, require_count, require_size

_MIN_STD = 0.01
_MEMBER_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class RSSMSettings(LatentSettings):
    """The keyword arguments of `RSSM`, beside those of `LatentSettings`.

    Attributes:
        deterministic: the size D of the GRU's hidden state.
        stochastic: the size Z of the Gaussian state.
        particles: the number of trajectories for each plan. With 1, rollouts follow the mean of the
            stochastic state; with more, they sample it.
        kl_weight: the weight of the KL divergence, beside a reconstruction error that is 1 for
            predicting the mean. By default it is 0.003 for vectors and 0.03 with images, whose
            latents need more regularization to become predictable.
        balance: the fraction of the KL divergence's gradient that trains the prior. The rest
            trains the posterior.
        free_nats: the KL divergence of a step below which there is no gradient.
    """

    deterministic: int = 96
    stochastic: int = 12
    particles: int = 1
    kl_weight: float | None = None
    balance: float = 0.9
    free_nats: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(
            deterministic=self.deterministic, stochastic=self.stochastic, particles=self.particles
        )
        input_size = self.width + self.deterministic
        require_size(
            "The GRU", MAX_ELEMENT_COUNT, gates=3, units=self.deterministic, inputs=input_size
        )
        require_between(0, 100, kl_weight=self.kl_weight or 0, free_nats=self.free_nats)
        require_between(0, 1, balance=self.balance)


class Belief(NamedTuple):
    """The state of an `RSSM`."""

    deterministic: Tensor  # [B, D], a summary of all earlier steps
    stochastic: Tensor  # [B, Z], the information of the current step


class Gaussian(NamedTuple):
    """A normal distribution with a diagonal covariance."""

    mean: Tensor
    std: Tensor

    @classmethod
    def from_outputs(cls, outputs: Tensor) -> Gaussian:
        """Convert a network's `outputs` [..., 2 Z] to a distribution over [..., Z]."""
        mean, raw_std = outputs.chunk(2, dim=-1)
        return cls(mean, softplus(raw_std) + _MIN_STD)

    def detach_parameters(self) -> Gaussian:
        """Return the same distribution without gradients."""
        return Gaussian(self.mean.detach(), self.std.detach())

    def compute_kl_divergence(self, other: Gaussian) -> Tensor:
        """Return KL(self || other), summed over the last axis."""
        ratio, offset = self.std / other.std, (self.mean - other.mean) / other.std
        return ((ratio.square() + offset.square() - 1) / 2 - ratio.log()).sum(-1)


def _sample_gaussian(outputs: Tensor, noise: Tensor | None) -> Tensor:
    """Sample `Gaussian.from_outputs(outputs)`, or return its mean if `noise` is None."""
    if noise is None:
        return outputs[..., : outputs.shape[-1] // 2]
    return torch.addcmul(*Gaussian.from_outputs(outputs), noise)


class RSSM(LatentModel):
    """A recurrent state-space model, which filters a belief and reconstructs observations from it.

    On vectors it decodes, so any objective can read its predictions. With images, goals are
    compared in an embedding. Its keyword arguments are the fields of `RSSMSettings`.
    """

    Settings = RSSMSettings
    config: RSSMSettings
    decodes = True

    def build_networks(self) -> None:
        config = self.config
        width, hidden_size, stochastic_size = config.width, config.deterministic, config.stochastic
        self.latent_dim = hidden_size + stochastic_size
        self.noise_dim, self.particles = stochastic_size, config.particles
        self.decodes = type(self).decodes and not self.spec.image_shapes
        self.encoder = self.preprocessor.build_encoder(width).append(nn.Linear(width, width))
        self.input_layer = nn.Linear(stochastic_size + self.spec.action_dim, width)
        self.cell = nn.GRUCell(width, hidden_size)
        self.prior = nn.Sequential(
            nn.Linear(hidden_size, width), nn.SiLU(), nn.Linear(width, 2 * stochastic_size)
        )
        self.memory_projection = nn.Linear(hidden_size, width)
        self.posterior = nn.Linear(width, 2 * stochastic_size)
        self.decoder = nn.Sequential(
            nn.Linear(self.latent_dim, width), nn.SiLU(), *self.preprocessor.build_decoder(width)
        )
        # Each member predicts the next posterior mean, as in Plan2Explore (Sekar et al. 2020).
        member_sizes = (hidden_size, 32, 32, stochastic_size)
        self.members = EnsembleMLP(_MEMBER_COUNT, member_sizes, torch.default_generator)

    @property
    def provides(self) -> frozenset[str]:
        return super().provides | {"disagreement"}

    def start(self, observation: Observation) -> Belief:
        inputs = self.preprocessor(observation)
        hidden_state = self.cell.bias_hh.new_zeros(len(inputs), self.config.deterministic)
        return self._filter_state(hidden_state, inputs)

    def observe(self, state: Belief, action: Tensor, observation: Observation) -> Belief:
        hidden_state = self._step_recurrent(state, self.actions(action))
        return self._filter_state(hidden_state, self.preprocessor(observation))

    def observation(self, state: Belief) -> Tensor:
        return torch.cat(state, dim=-1)

    def step(self, state: Belief, action: Tensor, noise: Tensor | None) -> Step:
        hidden_state, variance = self._step_recurrent(state, self.actions(action)), None
        next_state = Belief(hidden_state, _sample_gaussian(self.prior(hidden_state), noise))
        if "disagreement" in self.predicted_fields:
            variance = self._predict_ensemble(hidden_state).var(0, correction=0).sum(0)
        return Step(next_state, self.observation(next_state), disagreement=variance)

    def draw(self, horizon: int, generator: torch.Generator) -> Any:
        return super().draw(horizon, generator) if self.particles > 1 else None

    def decode(self, predicted: Tensor) -> Tensor:
        return self.reconstruct(predicted) if self.decodes else super().decode(predicted)

    def reconstruct(self, codes: Tensor) -> Observation:
        """Decode latents `codes` [..., L] to vectors, uint8 images or a dict of both."""
        return self.preprocessor.denormalize_inputs(self.decoder(codes))

    def compare_latents(
        self, predicted: Tensor, filtered: Tensor, observation: Observation
    ) -> dict[str, tuple[Tensor, Tensor]]:
        # Images are compared at the model's resolution: detail that it never sees is no error.
        actual = self.preprocessor.split_inputs(self.preprocessor(observation))
        decoded = self.preprocessor.split_inputs(self.decoder(predicted))
        return {name: (actual[name], decoded[name]) for name in actual}

    def select_uncertainty(
        self, kind: UncertaintyKind, particle_count: int
    ) -> UncertaintySampler | None:
        if kind != "total":
            return None
        variant = copy.copy(self)
        variant.particles = particle_count
        return UncertaintySampler(variant)

    def make_loss(
        self, episodes: Episodes, value: ValueFunction | None, use_bfloat16: bool
    ) -> LossFunction:
        config = self.config
        default_kl_weight = 0.03 if self.spec.image_shapes else 0.003
        kl_weight = default_kl_weight if config.kl_weight is None else config.kl_weight
        has_missing_observations = not all(x.has_final_observation for x in episodes)

        def compute_loss(batch: SequenceBatch, generator: torch.Generator) -> tuple[Tensor, Tensor]:
            with enable_bfloat16(use_bfloat16):
                inputs = self.preprocessor.normalize_features(batch.observations)
                encodings = self.encoder(inputs)
            noise_shape = (*inputs.shape[:2], config.stochastic)
            noise = torch.randn(
                noise_shape, generator=generator, device=generator.device, dtype=torch.float32
            )
            beliefs, posteriors = self._filter_sequences(encodings, batch.actions, noise)
            latents, hidden_states = self.observation(beliefs), beliefs.deterministic[1:]
            prior = Gaussian.from_outputs(self.prior(hidden_states))
            posterior = Gaussian(posteriors.mean[1:], posteriors.std[1:])
            divergence = torch.lerp(
                posterior.compute_kl_divergence(prior.detach_parameters()),
                posterior.detach_parameters().compute_kl_divergence(prior),
                config.balance,
            ).clamp(min=config.free_nats)
            member_means = self._predict_ensemble(hidden_states.detach().flatten(0, 1))
            member_residuals = member_means - posterior.mean.detach().flatten(0, 1).T
            member_errors = member_residuals.square().mean((0, 1))
            step_losses = kl_weight * divergence + member_errors.view_as(divergence)
            with enable_bfloat16(use_bfloat16):
                # A repeated last observation is still a real one, so it needs no mask.
                reconstruction_loss = self.preprocessor.compute_loss(self.decoder, latents, inputs)
            next_latents = latents[1:]
            if has_missing_observations:
                # With priors in only those steps, the head would learn to tell them apart.
                next_latents = self.observation(Belief(hidden_states, prior.mean.detach()))
            return reconstruction_loss + batch.average_valid(step_losses), next_latents

        return compute_loss

    def compute_error(self, batch: SequenceBatch) -> Tensor:
        inputs = self.preprocessor.normalize_features(batch.observations)
        no_noise = [None] * len(inputs)
        beliefs, _ = self._filter_sequences(self.encoder(inputs), batch.actions, no_noise)
        hidden_states = beliefs.deterministic[1:]
        priors = Belief(hidden_states, _sample_gaussian(self.prior(hidden_states), None))
        return self.preprocessor.compute_error(self.decoder(self.observation(priors)), inputs[1:])

    def _step_recurrent(self, state: Belief, standardized_action: Tensor) -> Tensor:
        inputs = silu(self.input_layer(torch.cat([state.stochastic, standardized_action], dim=1)))
        return self.cell(inputs, state.deterministic)

    def _compute_posterior(self, hidden_state: Tensor, encoding: Tensor) -> Tensor:
        return self.posterior(silu(self.memory_projection(hidden_state) + encoding))

    def _filter_state(self, hidden_state: Tensor, inputs: Tensor) -> Belief:
        posterior = self._compute_posterior(hidden_state, self.encoder(inputs))
        return Belief(hidden_state, _sample_gaussian(posterior, None))

    def _predict_ensemble(self, hidden_state: Tensor) -> Tensor:
        """Return each member's stochastic state [M, Z, B] for `hidden_state` [B, D]."""
        return self.members(hidden_state.T.expand(_MEMBER_COUNT, -1, -1))

    def _filter_sequences(
        self, encodings: Tensor, actions: Tensor, noise: Any
    ) -> tuple[Belief, Gaussian]:
        """Return the beliefs and posteriors [T + 1, B, ...], from a hidden state of zeros."""
        hidden_state = actions.new_zeros(encodings.shape[1], self.config.deterministic)
        beliefs: list[Belief] = []
        posteriors, actions = [], self.actions(actions)
        for time, (encoding, step_noise) in enumerate(zip(encodings.float(), noise, strict=True)):
            if time:
                hidden_state = self._step_recurrent(beliefs[-1], actions[time - 1])
            posteriors.append(self._compute_posterior(hidden_state, encoding))
            beliefs.append(Belief(hidden_state, _sample_gaussian(posteriors[-1], step_noise)))
        stacked_beliefs = Belief(*map(torch.stack, zip(*beliefs, strict=True)))
        return stacked_beliefs, Gaussian.from_outputs(torch.stack(posteriors))
