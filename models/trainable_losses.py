"""The losses on which `Trainable` fits a user's model, and the errors that it reports."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mbrl.angles import subtract_wrapped
from mbrl.model import Model, State, Trajectory
from mbrl.models.common.mlp import build_mlp
from mbrl.models.common.normalizer import Standardizer
from mbrl.models.common.replay_buffer import ReplayBuffer, SequenceBatch
from mbrl.runtime.pytree import map_tensors
from mbrl.spaces import VECTOR_KEY, Array, Observation
from mbrl.spec import Spec

_RECURRENT_SEQUENCE_LENGTH, _LATENT_SEQUENCE_LENGTH = 12, 3
_ERROR_SEQUENCE_COUNT, _LATENT_ERROR_STEP_COUNT = 1024, 512
_STATISTICS_IMAGE_COUNT = 256
_HEAD_WIDTH = 64
_MIN_LATENT_STD, _MAX_LATENT_STD = 0.5, 2.0
_CONSISTENCY_WEIGHT = 5.0
_CORRELATION_WEIGHT = 0.1
"""It is small, because fully decorrelated latents have local minima of the goal distance."""


class TrainingLoss:
    """A loss on random batches of a replay buffer.

    Args:
        model: the user's model.
        buffer: the episodes.
        rng: the generator of the batches, which also seeds `generator`.

    Attributes:
        generator: the generator of the model's noise.
        max_gradient_norm: the norm to which gradients are clipped, or None.
    """

    max_gradient_norm: float | None = None

    def __init__(self, model: Model, buffer: ReplayBuffer, rng: np.random.Generator) -> None:
        self.model, self.buffer, self.rng = model, buffer, rng
        self.generator = torch.Generator(buffer.device).manual_seed(int(rng.integers(2**63)))

    def sample_indices(self, count: int) -> Sequence[Array]:
        """Sample the arguments of `compute_loss` for `count` sequences."""
        raise NotImplementedError

    def compute_loss(self, *indices: Tensor) -> Tensor:
        """Return the scalar loss on the batch at `indices`."""
        raise NotImplementedError

    def measure_error(self) -> float:
        """Return the one-step mean squared error, where predicting the mean gives about 1."""
        raise NotImplementedError

    def sample_loss(self, count: int) -> Tensor:
        """Return the loss on `count` random sequences."""
        return self.compute_loss(*map(torch.from_numpy, self.sample_indices(count)))

    def _update_state(self, state: State, action: Tensor, observation: Observation) -> State:
        """Call `observe` with `action` in the dtype of the state, as rollouts call `step`."""
        if self.buffer.vector_dtype == torch.float64:
            action = action.to(self.model.observation(state).dtype)
        return self.model.observe(state, action, observation)

    def _roll_out(self, state: State, actions: Tensor) -> Trajectory:
        """Predict one plan of `actions` [H, B, A] from each row of `state` [B, ...]."""
        noise = self.model.draw(len(actions), self.generator)
        return self.model.rollout(state, actions[:, :, None], noise)


class OneStepLoss(TrainingLoss):
    """The one-step mean squared error of a model of observation vectors.

    Each feature is scaled by the standard deviation of its change. Rewards that the model predicts
    count as one more feature. The model observes each real step of a sequence.
    """

    def __init__(
        self, model: Model, buffer: ReplayBuffer, rng: np.random.Generator, length: int | None
    ) -> None:
        super().__init__(model, buffer, rng)
        self.transitions, angles = buffer.get_transitions(), buffer.spec.angles
        states, _, next_states, rewards, _ = self.transitions
        if length is None:
            has_memory = not isinstance(model.start(states[:1]), Tensor)
            length = _RECURRENT_SEQUENCE_LENGTH if has_memory else 1
        self.length = min(length, int(buffer.lengths.max()))
        remaining_counts = np.repeat(buffer.boundaries[1:], buffer.lengths) - np.arange(len(states))
        self.start_indices = np.flatnonzero(remaining_counts >= self.length)
        changes = subtract_wrapped(next_states, states, angles)
        self.is_observed = buffer.has_next_observation if buffer.has_missing_observations else None
        if self.is_observed is not None:
            changes = changes[self.is_observed]
        std = changes.std(0, correction=0)
        # The model must also learn that a constant feature, such as a goal, does not change.
        self.scale = std.where(std > 0, 0.1 * buffer.observations.abs().amax(0).clamp(min=1))
        self.reward_scale = None
        if buffer.has_rewards and "rewards" in model.provides:
            # A zero for each episode gives constant rewards a usable scale.
            self.reward_scale = pad(rewards, (0, len(buffer))).std() + 1e-6

    def sample_indices(self, count: int) -> Sequence[Array]:
        return [self.rng.choice(self.start_indices, count)]

    def compute_loss(self, *indices: Tensor) -> Tensor:
        states, actions, next_states, rewards, _ = self.transitions
        state, errors = self.model.start(states[indices[0]]), []
        for time in range(self.length):
            rows = indices[0] + time
            action, actual = actions[rows], next_states[rows]
            trajectory = self._roll_out(state, action[None])
            predicted = trajectory.observations[1, :, :, 0].mean(0)
            errors.append(subtract_wrapped(predicted, actual, self.buffer.spec.angles) / self.scale)
            if self.is_observed is not None:
                errors[-1] = errors[-1] * self.is_observed[rows, None]
            if self.reward_scale is not None and trajectory.rewards is not None:
                residuals = trajectory.rewards[0].mean(0) - rewards[rows, None]
                errors.append(residuals / self.reward_scale)
            state = self._update_state(state, action, actual)
        return torch.cat(errors, dim=1).square().mean()

    def measure_error(self) -> float:
        return self.sample_loss(_ERROR_SEQUENCE_COUNT).item()


class SequenceLoss(TrainingLoss):
    """A `function` of a `SequenceBatch` of `length` transitions, such as the user's loss."""

    def __init__(
        self,
        model: Model,
        buffer: ReplayBuffer,
        rng: np.random.Generator,
        length: int | None,
        function: Callable[[SequenceBatch], Tensor],
    ) -> None:
        super().__init__(model, buffer, rng)
        if length is None:
            has_memory = model.memory_length != 0
            length = _RECURRENT_SEQUENCE_LENGTH if has_memory else _LATENT_SEQUENCE_LENGTH
        self.length, self.function = min(length, int(buffer.lengths.max())), function

    def sample_indices(self, count: int) -> Sequence[Array]:
        return self.buffer.sample_sequence_indices(count, self.length, self.rng)

    def compute_loss(self, *indices: Tensor) -> Tensor:
        return self.function(self.buffer.gather_sequences(*indices))


class AuxiliaryHeads(nn.Module):
    """Networks that only training uses, to keep actions and rewards predictable from latents."""

    def __init__(self, latent_dim: int, action_dim: int, seed: int) -> None:
        super().__init__()
        self.inverse_dynamics = build_mlp((2 * latent_dim, _HEAD_WIDTH, action_dim), seed + 1)
        self.reward = build_mlp((latent_dim + action_dim, _HEAD_WIDTH, 1), seed + 2)


class LatentLoss(SequenceLoss):
    """The default loss of a latent model. Each error is relative to that of predicting the mean.

    - Consistency: the one-step and the open-loop predictions match the detached latents of the
      observed steps.
    - Rewards, if the model predicts them and the data has them.
    - Reconstruction, from observed and from predicted latents, if `reconstruct` is not None.
    - Goal alignment, if `aligns_goals`: `decode` of a latent matches `embed` of its observation.
    - If the encoder is trainable, terms that a collapsed encoder cannot minimize: bounds on
      each latent's standard deviation, a small penalty on their correlations (Bardes et al. 2022),
      and the prediction of actions and of rewards by `heads`.

    Args:
        reconstruct: a differentiable function from latents [B, L] to observations [B, ...].
    """

    max_gradient_norm = 1.0

    def __init__(
        self,
        model: Model,
        buffer: ReplayBuffer,
        rng: np.random.Generator,
        length: int | None,
        *,
        heads: AuxiliaryHeads,
        reconstruct: Callable[[Tensor], Observation] | None,
        aligns_goals: bool,
    ) -> None:
        super().__init__(model, buffer, rng, length, self._compute_batch_loss)
        self.heads, self.reconstruct, self.aligns_goals = heads, reconstruct, aligns_goals
        self.has_rewards = buffer.has_rewards
        self.actions = Standardizer(buffer.spec.action_dim).to(buffer.device)
        self.actions.fit_statistics(buffer.actions)
        self.reward_mean = buffer.rewards.mean()
        self.reward_scale = _replace_zeros(buffer.rewards.std(correction=0))
        parts = get_observation_parts(buffer.observations, buffer.spec) if reconstruct else {}
        self.observation_scales = {name: _measure_scale(name, part) for name, part in parts.items()}

    def measure_error(self) -> float:
        sequence_count = math.ceil(_LATENT_ERROR_STEP_COUNT / self.length)
        batch = self.buffer.gather_sequences(*self.sample_indices(sequence_count))
        states = self._filter_states(batch)
        latents = torch.stack([self.model.observation(state) for state in states])
        predicted, _ = self._predict_one_step(states, batch)
        error = batch.average_valid((predicted - latents[1:]).square().mean(-1))
        # Constant latents give 1, not 0.
        return ((error + 1e-12) / (latents.flatten(0, 1).var(0).mean() + 1e-12)).item()

    def _compute_batch_loss(self, batch: SequenceBatch) -> Tensor:
        states = self._filter_states(batch)
        latents = torch.stack([self.model.observation(state) for state in states])
        # A model with memory observes some steps before its open-loop prediction begins.
        burn_in = self.length // 2
        if self.model.memory_length is not None:
            burn_in = min(burn_in, self.model.memory_length)
        one_step, one_step_rewards = self._predict_one_step(states, batch)
        trajectory = self._roll_out(states[burn_in], batch.actions[burn_in:])
        open_loop = trajectory.observations[1:, :, :, 0].mean(1)
        predicted = torch.cat([one_step[:burn_in], open_loop])

        targets = latents[1:].detach()
        min_variance = _MIN_LATENT_STD**2 if latents.requires_grad else 1e-12
        variance = latents.detach().flatten(0, 1).var(0).mean().clamp(min=min_variance)
        squared_errors = (one_step - targets).square() + (predicted - targets).square()
        step_losses = _CONSISTENCY_WEIGHT * squared_errors.mean(-1) / (2 * variance)
        step_losses = step_losses * batch.is_valid
        if self.has_rewards and one_step_rewards is not None:
            step_losses += ((one_step_rewards - batch.rewards) / self.reward_scale).square()
        if latents.requires_grad:
            step_losses += (
                self._compute_head_losses(latents.float(), predicted.float(), batch)
                * batch.is_valid
            )
        loss = batch.average_recorded(step_losses)
        if latents.requires_grad:
            loss = loss + _compute_collapse_penalty(latents.flatten(0, 1))
        next_observations = map_tensors(lambda part: part[1:].flatten(0, 1), batch.observations)
        if self.reconstruct:
            # Past the end of an episode, a prediction does not match the repeated observation.
            valid_predictions = predicted.where(batch.is_valid[..., None], latents[1:])
            for decoder_inputs in (latents[1:], valid_predictions):
                decoded = self.reconstruct(decoder_inputs.flatten(0, 1))
                loss = loss + self._compute_reconstruction_loss(decoded, next_observations) / 2
        if self.aligns_goals:
            loss = loss + self._compute_alignment_loss(latents[1:].flatten(0, 1), next_observations)
        return loss

    def _filter_states(self, batch: SequenceBatch) -> list[State]:
        """Return the model's state [B, ...] after each of the T + 1 observations of `batch`."""
        model, observations = self.model, batch.observations
        states = [model.start(map_tensors(itemgetter(0), observations))]
        for time, action in enumerate(batch.actions, 1):
            observation = map_tensors(itemgetter(time), observations)
            states.append(self._update_state(states[-1], action, observation))
        return states

    def _predict_one_step(
        self, states: list[State], batch: SequenceBatch
    ) -> tuple[Tensor, Tensor | None]:
        """Return the latents [T, B, L] and any rewards [T, B] one step after each of `states`."""
        all_states = map_tensors(lambda *parts: torch.cat(parts), *states[:-1])
        trajectory = self._roll_out(all_states, batch.actions.flatten(0, 1)[None])
        latents = trajectory.observations[1, :, :, 0].mean(0).unflatten(0, batch.rewards.shape)
        if trajectory.rewards is None:
            return latents, None
        return latents, trajectory.rewards[0].mean(0).view_as(batch.rewards)

    def _compute_head_losses(
        self, latents: Tensor, predicted: Tensor, batch: SequenceBatch
    ) -> Tensor:
        """Return the errors [T, B] of the inverse dynamics and of the auxiliary rewards."""
        actions = self.actions(batch.actions)
        transitions = torch.cat([latents[:-1], latents.diff(dim=0)], dim=-1)
        losses = (self.heads.inverse_dynamics(transitions) - actions).square().mean(-1)
        if not self.has_rewards:
            return losses
        next_latents = torch.stack([latents[1:], predicted])
        rewards = self.heads.reward(torch.cat([next_latents, actions.expand(2, -1, -1, -1)], -1))
        targets = (batch.rewards - self.reward_mean) / self.reward_scale
        return losses + (rewards[..., 0] - targets).square().mean(0)

    def _compute_reconstruction_loss(self, decoded: Observation, actual: Observation) -> Tensor:
        """Return the scaled mean squared error, averaged over the parts that are decoded."""
        spec, losses = self.buffer.spec, []
        actual_parts = get_observation_parts(actual, spec)
        for name, part in get_observation_parts(decoded, spec).items():
            angles = spec.angles if name == VECTOR_KEY else ()
            residuals = subtract_wrapped(part, actual_parts[name], angles)
            losses.append((residuals / self.observation_scales[name]).square().mean())
        return torch.stack(losses).mean()

    def _compute_alignment_loss(self, latents: Tensor, observations: Observation) -> Tensor:
        """Return the error between the two embeddings that a `Goal` compares."""
        embeddings = self.model.embed(observations)
        error = (self.model.decode(latents) - embeddings).square().mean()
        if not embeddings.requires_grad:
            return error / embeddings.var(0).mean().clamp(min=1e-12)
        return error / _MIN_LATENT_STD**2 + _compute_collapse_penalty(embeddings)


def get_observation_parts(observation: Observation, spec: Spec) -> dict[str, Tensor]:
    """Return `observation` [B, ...] as a dict, under the keys of `spec.observation_shapes`."""
    if isinstance(observation, dict):
        return observation
    is_vector = spec.has_vector and observation.ndim == 2
    return {VECTOR_KEY if is_vector else next(iter(spec.observation_shapes)): observation}


def _compute_collapse_penalty(rows: Tensor) -> Tensor:
    """Penalize the columns of `rows` [B, L] that are correlated or have an extreme scale."""
    centered = rows - rows.mean(0)
    std = (centered.square().mean(0) + 1e-8).sqrt()
    standardized = centered / (std + 1e-2)
    correlations = (standardized.T @ standardized / len(rows)).triu(1)
    std_penalty = (1 - std / _MIN_LATENT_STD).relu() + (std / _MAX_LATENT_STD - 1).relu()
    pair_count = max(math.comb(rows.shape[1], 2), 1)
    return std_penalty.mean() + _CORRELATION_WEIGHT * correlations.square().sum() / pair_count


def _measure_scale(name: str, observations: Tensor) -> Tensor:
    """Return the standard deviation of each feature of vectors, or that of all pixels of images."""
    if name == VECTOR_KEY:
        return _replace_zeros(observations.std(0, correction=0))
    images = observations[:: -(-len(observations) // _STATISTICS_IMAGE_COUNT)].float()
    return images.var(0, correction=0).mean().sqrt().clamp(min=0.5)


def _replace_zeros(std: Tensor) -> Tensor:
    return std.where(std > 1e-8, 1.0)
