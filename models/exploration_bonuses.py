"""Intrinsic rewards for visiting states about which little is known."""

from operator import itemgetter

import numpy as np
import torch
from torch import Tensor, nn

from mbrl.angles import encode_angles
from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.model import InferenceOptions, Model, Trajectory
from mbrl.models.common.filtering import build_model_buffer, make_dummy_observation
from mbrl.models.common.mlp import build_mlp
from mbrl.models.common.normalizer import Standardizer
from mbrl.models.common.optimization import create_adamw, minimize_loss
from mbrl.models.common.replay_buffer import ReplayBuffer
from mbrl.objectives.base import Context, StepReward
from mbrl.runtime.pytree import map_tensors
from mbrl.spaces import Array
from mbrl.spec import Spec
from mbrl.validation import require_between

_RECENT_STEP_COUNT = 2000
"""The number of latest environment steps over which the sparsity of rewards is measured."""
_EMBEDDING_BATCH_SIZE = 256
_LATENT_DIM, _MEMORY_SIZE, _NEIGHBOUR_COUNT = 8, 512, 4
_UPDATE_COUNT, _BATCH_SIZE, _SEARCH_BATCH_SIZE = 50, 128, 16384


class Bonus(StepReward, nn.Module):
    """An exploration reward whose weight decays as rewards are found, so it needs no tuning.

    Args:
        spec: the system.
        strength: the weight while all rewards are at their minimum, in units of their range.
        floor: the fraction of `strength` below which the weight never decays.
        calm: a step that changes the state by `1 / calm` standard deviations gets half the bonus.
            With 0, a bonus leads to ever higher speeds, where there is always more to learn.

    Attributes:
        weight: the current factor on `worth`, a scalar.
    """

    weight: Tensor

    def __init__(self, spec: Spec, strength: float, floor: float = 0.0, calm: float = 0.0) -> None:
        nn.Module.__init__(self)
        require_between(0, 100, strength=strength, floor=floor, calm=calm)
        self.angles, self.strength, self.floor, self.calm = spec.angles, strength, floor, calm
        if calm:
            self.reads = self.reads | StepReward.reads
        self.inputs = Standardizer(spec.observation_dim + len(spec.angles))
        self.register_buffer("weight", torch.tensor(strength, dtype=torch.float32))
        self._embedding_model: Model | None = None

    def bind_model(self, model: Model) -> None:
        """Prepare this bonus for the trajectories of `model`, before its first fit.

        If the bonus reads states and `model` does not decode, it reads the model's embeddings.

        Raises:
            InputError: if `model` does not predict a field that the bonus needs.
        """
        if missing_fields := self.needs - model.provides:
            raise InputError(
                f"The bonus {type(self).__name__} needs {', '.join(sorted(missing_fields))}, which "
                f"{model.name} does not predict. Use an ensemble or an RSSM, or the novelty bonus."
            )
        if model.decodes or not self.reads or model is self._embedding_model:
            return
        assert model.spec is not None
        device = self.weight.device
        with torch.no_grad():
            observation = make_dummy_observation(model.spec, 1, device, model.state_dtype)
            embedding = model.tuned(InferenceOptions(device)).embed(observation)
        # As a submodule, the model would become part of this bonus's `state_dict`.
        vars(self)["_embedding_model"] = model
        self.reads, self.angles = frozenset({"embedding"}), ()
        self._resize_inputs(embedding.shape[1])
        self.to(device)

    def worth(self, trajectory: Trajectory) -> Tensor:
        """Return the unweighted bonus [H, ...] of each step of `trajectory`, from 0 to about 1."""
        raise NotImplementedError(f"{type(self).__name__} must implement worth.")

    def rewards(self, trajectory: Trajectory, context: Context | None = None) -> Tensor:
        rewards = self.weight * self.worth(trajectory)
        if not self.calm:
            return rewards
        changes = self._standardize_states(trajectory.observations).diff(dim=0)
        return rewards / (1 + self.calm**2 * changes.square().mean(-1))

    def fit(self, episodes: Episodes, rewards: Tensor, seed: int) -> None:
        """Update the weight and the statistics of the states.

        Args:
            episodes: all episodes so far.
            rewards: the reward [N] of each of their transitions.
            seed: the seed of any training that a subclass does.
        """
        action_repeat, (min_reward, max_reward) = episodes.spec.action_repeat, rewards.aminmax()
        recent_rewards = rewards[-max(1, _RECENT_STEP_COUNT // action_repeat) :]
        sparsity = (recent_rewards == min_reward).float().mean().item() ** 3
        reward_range = max_reward - min_reward or action_repeat
        self.weight.fill_(self.strength * max(sparsity, self.floor) * reward_range)
        buffer = ReplayBuffer.from_episodes(episodes, self.weight.device)
        states = self._compute_states(buffer)
        self.inputs.fit_statistics(encode_angles(states, self.angles))
        self._fit_states(buffer, states, seed)

    def _fit_states(self, buffer: ReplayBuffer, states: Tensor, seed: int) -> None:
        """Train a subclass on the `states` [N + K, S] at all observations of `buffer`."""

    def _resize_inputs(self, feature_count: int) -> None:
        self.inputs = Standardizer(feature_count)

    @torch.no_grad()
    def _compute_states(self, buffer: ReplayBuffer) -> Tensor:
        """Return the vectors or embeddings [N + K, S] of all observations of `buffer`."""
        if self._embedding_model is None:
            return buffer.vectors
        model = self._embedding_model.tuned(InferenceOptions(buffer.device))
        observations = build_model_buffer(model, buffer, buffer.device).observations
        size = _EMBEDDING_BATCH_SIZE
        batches = (
            map_tensors(itemgetter(slice(start, start + size)), observations)
            for start in range(0, buffer.transitions + len(buffer), size)
        )
        return torch.cat([model.embed(batch) for batch in batches])

    def _standardize_states(self, states: Tensor) -> Tensor:
        return self.inputs(encode_angles(states, self.angles))


class Curiosity(Bonus):
    """The standard deviation of an ensemble's predicted means (Sekar et al. 2020).

    Args:
        spec, strength, floor, calm: as for `Bonus`.
    """

    needs, reads = frozenset({"disagreement"}), frozenset()

    def worth(self, trajectory: Trajectory) -> Tensor:
        assert trajectory.disagreement is not None
        return (trajectory.disagreement + 1e-6).sqrt().clamp(max=2)


class Novelty(Bonus):
    """The distance to the nearest visited states, in a learned latent space (Tao et al. 2020).

    The latents are trained for predictable transitions, and a Gaussian potential separates them.

    Args:
        spec, strength, floor, calm: as for `Bonus`.
        seed: the seed of the initial weights.

    Attributes:
        memory: the latents [512, 8] of visited states, evenly spaced in time.
        mean_distance: the mean distance of a visited state from its neighbours in `memory`.
    """

    memory: Tensor
    mean_distance: Tensor

    def __init__(
        self, spec: Spec, strength: float, floor: float = 0.0, calm: float = 0.0, *, seed: int = 0
    ) -> None:
        super().__init__(spec, strength, floor, calm)
        self.seed, self.actions = seed, Standardizer(spec.action_dim)
        self._resize_inputs(len(self.inputs.mean))
        self.transition = build_mlp((_LATENT_DIM + spec.action_dim, 64, _LATENT_DIM), 2 * seed + 1)
        self.register_buffer("memory", torch.zeros(_MEMORY_SIZE, _LATENT_DIM, dtype=torch.float32))
        self.register_buffer("mean_distance", torch.tensor(1.0, dtype=torch.float32))

    def worth(self, trajectory: Trajectory) -> Tensor:
        distances = self._compute_neighbour_distances(trajectory.observations[1:])
        return (distances / self.mean_distance).log1p() / 4

    def _resize_inputs(self, feature_count: int) -> None:
        super()._resize_inputs(feature_count)
        self.encoder = build_mlp((feature_count, 64, 64, _LATENT_DIM), 2 * self.seed)

    def _fit_states(self, buffer: ReplayBuffer, states: Tensor, seed: int) -> None:
        is_observed, rng = buffer.has_next_observation, np.random.default_rng(seed)
        actions = buffer.actions[is_observed]
        count, episode_indices = len(actions), np.repeat(np.arange(len(buffer)), buffer.lengths)
        state_indices = torch.from_numpy(np.arange(buffer.transitions) + episode_indices)
        state_indices = state_indices[is_observed.cpu()]
        states, next_states = states[state_indices], states[state_indices + 1]
        self.actions.fit_statistics(actions)

        def sample_indices() -> list[Array]:
            return [rng.integers(count, size=_BATCH_SIZE)]

        def compute_loss(indices: Tensor) -> Tensor:
            pairs = torch.stack([states[indices], next_states[indices]])
            latents, next_latents = self._encode_states(pairs)
            changes = self.transition(torch.cat([latents, self.actions(actions[indices])], dim=1))
            squared_errors = (latents + changes - next_latents).square().sum(1)
            potentials = (latents - latents.roll(1, dims=0)).square().sum(1).mul(-5).exp()
            return (squared_errors + potentials).mean()

        optimizer = create_adamw(self.parameters(), 3e-3)
        minimize_loss(compute_loss, sample_indices, optimizer, _UPDATE_COUNT)
        with torch.no_grad():
            memory_indices = torch.linspace(0, count - 1, _MEMORY_SIZE).long()
            self.memory.copy_(self._encode_states(next_states[memory_indices]))
            samples = next_states[rng.integers(count, size=256).tolist()]
            self.mean_distance.copy_(self._compute_neighbour_distances(samples).mean() + 1e-6)

    def _encode_states(self, states: Tensor) -> Tensor:
        return self.encoder(self._standardize_states(states))

    def _compute_neighbour_distances(self, states: Tensor) -> Tensor:
        """Compute the mean distance [...] of `states` [..., S] to their neighbours in `memory`."""
        latents = self._encode_states(states)
        squared_norms, indices = self.memory.square().sum(1), []
        for rows in latents.detach().flatten(0, -2).split(_SEARCH_BATCH_SIZE):
            # These squared distances omit the norm of each row, which does not affect the order.
            scores = torch.addmm(squared_norms, rows, -2 * self.memory.T)
            indices.append(scores.topk(_NEIGHBOUR_COUNT, largest=False, sorted=False).indices)
        neighbours = self.memory[torch.cat(indices)].unflatten(0, latents.shape[:-1])
        return (latents[..., None, :] - neighbours).norm(dim=-1).mean(-1)
