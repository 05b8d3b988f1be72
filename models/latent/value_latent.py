"""A value-equivalent model, as in MuZero and TD-MPC (Grimm et al. 2020, Hansen et al. 2022)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from mbrl.episodes import Episodes
from mbrl.model import State, Step
from mbrl.models.actor_critic.returns import compute_discounted_returns
from mbrl.models.common.filtering import filter_episodes
from mbrl.models.common.losses import compute_beta_nll, compute_group_sparsity_penalty, compute_std
from mbrl.models.common.mlp import build_mlp
from mbrl.models.common.normalizer import Standardizer
from mbrl.models.common.replay_buffer import SequenceBatch
from mbrl.models.latent.base import LatentModel, LossFunction, ValueFunction
from mbrl.models.latent.settings import LatentSettings
from mbrl.spaces import Observation
from mbrl.spec import Spec
from mbrl.validation import require_between, require_count


@dataclass(frozen=True, kw_only=True)
class ValueLatentSettings(LatentSettings):
    """The keyword arguments of `ValueLatent`, beside those of `LatentSettings`.

    Attributes:
        code: the length L of a latent.
        history: the number of earlier observations that a latent encodes. By default it is 1 with
            images or hidden features, and otherwise 0.
        consistency: the weight of the latents' prediction error, beside the errors of rewards and
            values.
        inverse: the weight of the inverse dynamics loss, which preserves the controllable features.
        whiteness: the weight of the difference between the latents' covariance and the identity.
            At 0, the latents collapse to two or three dimensions.
        sparsity: the weight of a group sparsity penalty on the features of a vector observation.
            At 0, the encoder overfits features that are noise. It is not applied with images.
    """

    width: int = 128
    batch_size: int = 96
    length: int = 3
    learning_rate: float = 1.5e-3
    code: int = 32
    history: int | None = None
    consistency: float = 5.0
    inverse: float = 3.0
    whiteness: float = 0.4
    sparsity: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(2, code=self.code)
        require_count(0, history=self.history or 0)
        require_between(
            0, 1000, consistency=self.consistency, inverse=self.inverse, whiteness=self.whiteness
        )
        require_between(0, 1000, sparsity=self.sparsity)


class ValueLatent(LatentModel):
    """A model without a decoder, which predicts its own latents, rewards and values.

    It can therefore ignore features that affect none of them. Its state is the latent, followed by
    the encodings of the last `history` observations. Its keyword arguments are the fields of
    `ValueLatentSettings`.
    """

    Settings = ValueLatentSettings
    config: ValueLatentSettings
    needs_rewards = True

    def build_networks(self) -> None:
        width, latent_dim, seed = self.config.width, self.config.code, self.config.seed
        action_dim = self.spec.action_dim
        self.latent_dim = self.noise_dim = latent_dim
        self.encoder = self.preprocessor.build_encoder(width)
        self.history_encoder = nn.Sequential(
            nn.Linear(width * (self.history + 1), width), nn.SiLU(), nn.Linear(width, latent_dim)
        )
        dynamics_sizes = (latent_dim + action_dim, width, width, width, 2 * latent_dim)
        self.dynamics = build_mlp(dynamics_sizes, seed + 2)
        self.inverse_dynamics = build_mlp((2 * latent_dim, width, action_dim), seed + 4)
        self.value_head, self.values = build_mlp((latent_dim, width, 1), seed + 3), Standardizer(1)

    def get_history_length(self, spec: Spec) -> int:
        is_partially_observed = bool(spec.image_shapes or spec.hidden)
        return int(is_partially_observed) if self.config.history is None else self.config.history

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "history": self.history}

    @property
    def memory_length(self) -> int:
        return self.history

    def start(self, observation: Observation) -> State:
        encoding = self.encoder(self.preprocessor(observation))
        return self._encode_history([encoding] * (self.history + 1))

    def observe(self, state: State, action: Tensor, observation: Observation) -> State:
        # The first fit changes `history` if its data has hidden features.
        if len(state) != self.history + 1:
            return self.start(observation)
        return self._encode_history([*state[1:], self.encoder(self.preprocessor(observation))])

    def observation(self, state: State) -> Tensor:
        return state[0]

    def step(self, state: State, action: Tensor, noise: Tensor | None) -> Step:
        latent, raw_std = self._predict_latent(state[0], self.actions(action))
        if noise is not None:
            latent = torch.addcmul(latent, compute_std(raw_std.detach()), noise)
        return Step((latent, *state[1:]), latent)

    def draw(self, horizon: int, generator: torch.Generator) -> None:
        """Return None: plans follow the mean, because the value was trained with the noise."""

    def predict_value(self, latents: Tensor) -> Tensor:
        """Predict the value targets [...] of the last fit from `latents` [..., L]."""
        return self.values.denormalize(self.value_head(latents)[..., 0])

    def compare_latents(
        self, predicted: Tensor, filtered: Tensor, observation: Observation
    ) -> dict[str, tuple[Tensor, Tensor]]:
        if "rewards" not in self.provides:
            return {}
        return {"value": (self.predict_value(filtered), self.predict_value(predicted))}

    def make_loss(
        self, episodes: Episodes, value: ValueFunction | None, use_bfloat16: bool
    ) -> LossFunction:
        device, config = self.device, self.config
        if value is None:
            returns = compute_discounted_returns(episodes)
            value_targets = torch.from_numpy(returns).to(device, torch.float32)
        else:
            value_targets = value(filter_episodes(self, episodes, device)[0])
        self.values.fit_statistics(value_targets[:, None])
        value_targets = self.values(value_targets)
        has_missing_observations = not all(x.has_final_observation for x in episodes)
        identity = torch.eye(self.latent_dim, device=device, dtype=torch.float32)

        def compute_loss(batch: SequenceBatch, generator: torch.Generator) -> tuple[Tensor, Tensor]:
            encoded, actions = self._encode_batch(batch), self.actions(batch.actions)
            steps = [self._predict_latent(encoded[0], actions[0])]
            for action in actions[1:]:
                steps.append(self._predict_latent(steps[-1][0], action))
            predicted = torch.stack([encoded[0], *(latent for latent, _ in steps)])
            residuals = predicted[1:] - encoded[1:].detach()
            transitions = torch.cat([encoded[:-1], encoded.diff(dim=0)], dim=-1)
            inferred_actions = self.inverse_dynamics(transitions)
            errors = (
                config.consistency * residuals.square().mean(-1) * batch.is_valid
                + (self.value_head(predicted[:-1])[..., 0] - value_targets[batch.indices]).square()
                + config.inverse * (inferred_actions - actions).square().mean(-1) * batch.is_valid
            )
            rows = encoded.flatten(0, 1)
            centered = rows - rows.mean(0)  # `torch.cov` would synchronize with a GPU.
            covariance_loss = (centered.T @ centered / len(rows) - identity).square().sum(1).mean()
            std = compute_std(steps[0][1])
            if has_missing_observations:
                std = std.where(batch.is_valid[0, :, None], std.detach())
            noise_loss = compute_beta_nll(std, residuals[0].detach())
            loss = batch.average_recorded(errors) + config.whiteness * covariance_loss + noise_loss
            if not self.spec.image_shapes:
                loss = loss + config.sparsity * compute_group_sparsity_penalty(self.encoder[0])
            return loss, predicted[1:]

        return compute_loss

    def compute_error(self, batch: SequenceBatch) -> Tensor:
        encoded = self._encode_batch(batch)
        predicted, _ = self._predict_latent(encoded[:-1], self.actions(batch.actions))
        variance = encoded.flatten(0, 1).var(0).mean().clamp(min=1e-12)
        return (predicted - encoded[1:]).square().mean(-1) / variance

    def _encode_history(self, encodings: list[Tensor]) -> State:
        latent = _normalize_latents(self.history_encoder(torch.cat(encodings, dim=-1)))
        return latent, *encodings[1:]

    def _predict_latent(self, latent: Tensor, standardized_action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean of the next latent, and the input of `compute_std` for its noise."""
        outputs = self.dynamics(torch.cat([latent, standardized_action], dim=-1))
        change, raw_std = outputs.chunk(2, dim=-1)
        return _normalize_latents(latent + change), raw_std

    def _encode_batch(self, batch: SequenceBatch) -> Tensor:
        """Return the latents [T + 1, B, L] of the observations in `batch`."""
        encodings = self.encoder(self.preprocessor.normalize_features(batch.observations))
        count = len(batch.actions) + 1
        lagged = [encodings.narrow(0, offset, count) for offset in range(self.history + 1)]
        return self._encode_history(lagged)[0]


def _normalize_latents(latents: Tensor) -> Tensor:
    """Fix the norm of `latents`, so that they neither shrink to lower the loss nor diverge."""
    return layer_norm(latents, latents.shape[-1:])
