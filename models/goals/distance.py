"""The interface of a learned distance, and the hindsight relabelling that trains it."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mbrl.angles import encode_angles, subtract_wrapped
from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.indexing import get_index_tensor
from mbrl.models.common.mlp import build_mlp
from mbrl.models.common.normalizer import Standardizer
from mbrl.models.common.optimization import create_adamw, minimize_loss
from mbrl.models.common.replay_buffer import ReplayBuffer
from mbrl.spaces import Array
from mbrl.spec import Spec
from mbrl.validation import require_between, require_count

EMBEDDING_SIZE = 64
DISTANCE_UPDATE_COUNT = 4000
_BATCH_SIZE, _LEARNING_RATE = 256, 3e-3


class HindsightBatch(NamedTuple):
    """B recorded transitions, each with a later state of its episode as its goal.

    Attributes:
        state: [B, S].
        action: [B, A].
        next_state: [B, S].
        next_action: [B, A]. At the end of an episode it repeats `action`.
        future_state: [B, S], the goal.
        lag: [B], the number of steps from `state` to `future_state`.
    """

    state: Tensor
    action: Tensor
    next_state: Tensor
    next_action: Tensor
    future_state: Tensor
    lag: Tensor


def _find_discontinuities(states: Tensor, next_states: Tensor, spec: Spec) -> Array:
    """Return a mask [N] of the transitions that no plan can repeat, such as unmarked resets.

    In such a transition, a feature changes by over half its standard deviation and by over ten
    times its 99th percentile. A feature that rarely changes, such as a switch, causes none.
    """
    changes = subtract_wrapped(next_states, states, spec.angles).abs().cpu().numpy()
    percentiles = np.quantile(changes, 0.99, axis=0)
    thresholds = np.maximum(10 * percentiles, states.std(0, correction=0).cpu().numpy() / 2)
    return ((changes > thresholds) & (percentiles > 0)).any(1)


class HindsightSampler:
    """Samples a `HindsightBatch`. No goal lies in another episode or beyond a discontinuity.

    Attributes:
        states, actions, next_states: the N continuous transitions whose next state was recorded.
        remaining_counts: [N], the transitions from each one to the end of its continuous segment.
    """

    def __init__(self, episodes: Episodes, device: torch.device) -> None:
        buffer = ReplayBuffer.from_episodes(episodes, device)
        transitions = buffer.get_transitions()
        is_discontinuous = _find_discontinuities(
            transitions.vectors, transitions.next_vectors, buffer.spec
        )
        is_discontinuous |= ~buffer.has_next_observation.numpy(force=True)
        self.states, self.actions, self.next_states = (
            field[~is_discontinuous] for field in transitions[:3]
        )
        episode_indices = np.repeat(np.arange(len(buffer)), buffer.lengths)
        segment_indices = (episode_indices + is_discontinuous.cumsum())[~is_discontinuous]
        segment_ends = np.searchsorted(segment_indices, segment_indices, side="right")
        self.remaining_counts = segment_ends - np.arange(len(segment_indices))

    def sample_batch(self, lags: Array, rng: np.random.Generator) -> HindsightBatch:
        """Sample one transition for each of `lags` [B]."""
        indices = self.sample_indices(lags, rng)
        return self.gather_batch(*(torch.from_numpy(x).to(self.states.device) for x in indices))

    def sample_indices(self, lags: Array, rng: np.random.Generator) -> tuple[Array, ...]:
        """Sample the arguments of `gather_batch` for `lags` [B].

        A lag beyond the end of its segment wraps around, which preserves a geometric distribution.
        """
        indices = rng.integers(len(self.remaining_counts), size=len(lags))
        remaining_counts = self.remaining_counts[indices]
        return indices, indices + (remaining_counts > 1), (lags - 1) % remaining_counts

    def gather_batch(
        self, indices: Tensor, next_indices: Tensor, offsets: Tensor
    ) -> HindsightBatch:
        """Gather transitions `indices` [B], whose goals end the transitions `offsets` later."""
        return HindsightBatch(
            self.states[indices],
            self.actions[indices],
            self.next_states[indices],
            self.actions[next_indices],
            self.next_states[indices + offsets],
            (offsets + 1).float(),
        )


class Distance(nn.Module):
    """The number of steps from a state to a goal, learned without rewards.

    It compares embeddings, so the distances between all pairs of many states are cheap. A feature
    that never changes within an episode is not controllable, and is ignored. A subclass implements
    `embed_states`, `compare_embeddings` and `compute_loss`.

    Args:
        spec: the system.
        discount: hindsight goals lie 1 / (1 - discount) steps ahead on average.
        width: the number of units in each hidden layer.
        seed: the seed of the initial weights and the batches.

    Attributes:
        is_controllable: [S], bool: whether each feature changes within an episode.
    """

    is_controllable: Tensor

    def __init__(
        self, spec: Spec, *, discount: float = 0.9, width: int = 128, seed: int = 0
    ) -> None:
        super().__init__()
        require_between(0.01, 0.999, discount=discount)
        require_count(width=width)
        self.spec, self.discount, self.width, self.seed = spec, discount, width, seed
        self._quaternions = [x.indices for x in spec.features if x.kind == "quaternion"]
        self.inputs = Standardizer(self.encode_features(torch.zeros(spec.observation_dim)).numel())
        self.register_buffer("is_controllable", torch.ones(spec.observation_dim, dtype=torch.bool))

    def embed_states(self, states: Tensor) -> Tensor:
        """Return the embeddings [..., D] of `states` [..., S] as the start of a trajectory."""
        raise NotImplementedError

    def embed_goals(self, goals: Tensor) -> Tensor:
        """Return the embeddings of `goals` [..., S] as its end; by default `embed_states`."""
        return self.embed_states(goals)

    def compare_embeddings(self, state_embeddings: Tensor, goal_embeddings: Tensor) -> Tensor:
        """Return the number of steps [...] between embeddings whose leading axes broadcast."""
        raise NotImplementedError

    def compute_loss(self, batch: HindsightBatch) -> Tensor:
        """Return the scalar training loss on `batch`."""
        raise NotImplementedError

    def forward(self, states: Tensor, goals: Tensor) -> Tensor:
        """Return the number of steps [...] from `states` to `goals`, both [..., S]."""
        return self.compare_embeddings(self.embed_states(states), self.embed_goals(goals))

    @torch.inference_mode(False)
    def fit(self, episodes: Episodes, *, steps: int = DISTANCE_UPDATE_COUNT) -> None:
        """Continue training.

        Args:
            episodes: the data, which needs no rewards.
            steps: the number of updates.
        """
        require_count(steps=steps)
        sampler = HindsightSampler(episodes, self.is_controllable.device)
        rng = np.random.default_rng(self.seed)
        self._fit_statistics(sampler)
        is_finite = minimize_loss(
            lambda *indices: self.compute_loss(sampler.gather_batch(*indices)),
            lambda: sampler.sample_indices(rng.geometric(1 - self.discount, _BATCH_SIZE), rng),
            create_adamw(self.parameters(), _LEARNING_RATE),
            steps,
            reads=self,
        )
        if not is_finite:
            raise InputError(f"Fitting {type(self).__name__} diverged. Try another distance.")

    def normalize_states(self, states: Tensor) -> Tensor:
        """Convert `states` [..., S] to standardized network inputs, with encoded rotations."""
        return self.inputs(self.encode_features(states.where(self.is_controllable, 0.0)))

    def encode_features(self, states: Tensor) -> Tensor:
        """Encode the angles and quaternions of `states` [..., S], so equal rotations are equal.

        A quaternion becomes the ten products of its components, which q and -q share.
        """
        encoded = encode_angles(states, self.spec.angles)
        if not self._quaternions:
            return encoded
        pairs = [pair for x in self._quaternions for pair in itertools.combinations(x, 2)]
        components, left, right = (
            get_index_tensor([*indices], states)
            for indices in (itertools.chain(*self._quaternions), *zip(*pairs, strict=True))
        )
        encoded = encoded.index_copy(-1, components, states[..., components].square())
        return torch.cat([encoded, states[..., left] * states[..., right]], dim=-1)

    def build_encoder(self, extra_input_count: int, output_count: int, seed: int) -> nn.Module:
        """Build an MLP that reads the result of `normalize_states` and further inputs."""
        sizes = (len(self.inputs.mean) + extra_input_count, *[self.width] * 3, output_count)
        return build_mlp(sizes, seed, normalized=True)

    def _fit_statistics(self, sampler: HindsightSampler) -> None:
        self.is_controllable.copy_((sampler.states != sampler.next_states).any(0))
        controllable_states = sampler.states * self.is_controllable
        self.inputs.fit_statistics(self.encode_features(controllable_states))
