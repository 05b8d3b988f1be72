"""Open-loop prediction: rollouts from recorded states under the recorded actions."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mbrl.angles import compute_circular_mean, subtract_wrapped
from mbrl.control.context_values import read_context_values
from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.inputs import count_rows
from mbrl.model import InferenceOptions, Model, State, UncertaintyKind
from mbrl.models.common.filtering import build_model_buffer, filter_histories
from mbrl.models.common.replay_buffer import ReplayBuffer, SequenceBatch
from mbrl.runtime.pytree import list_leaves, map_tensors
from mbrl.runtime.seeding import fork_global_rng
from mbrl.spaces import Array, Observation

PARTICLE_COUNT = 40
"""The minimum number of particles from which a 90% prediction interval is estimated."""

MAX_HISTORY_LENGTH, MAX_IMAGE_HISTORY_LENGTH = 1000, 50
"""The number of past steps that a model with unlimited memory observes before it predicts."""

_MAX_BATCH_SIZE = 16
"""The sequences of a batch share their noise, so one large batch would give them the same bias."""

_MAX_BATCH_ELEMENT_COUNT = 2**22
_MIN_FULL_SEQUENCE_COUNT = 20


@dataclass(frozen=True)
class Sequences:
    """B recorded sequences of H decisions. One that reaches the end of its episode stops there.

    Attributes:
        buffer: the episodes.
        episode_indices: the episode [B] of each sequence, in ascending order.
        start_times: the decision [B] of that episode at which it starts.
        horizon: H.
    """

    buffer: ReplayBuffer
    episode_indices: Array
    start_times: Array
    horizon: int

    @classmethod
    def sample_uniformly(
        cls,
        buffer: ReplayBuffer,
        count: int,
        horizon: int,
        rng: np.random.Generator,
        warmup_length: int = 0,
    ) -> Self:
        """Sample at most `count` sequences, without replacement.

        Args:
            horizon: the requested horizon. It is shortened to one that enough sequences reach.
            warmup_length: the number of decisions at the start of each episode that are skipped.
        """
        lengths = buffer.observed_lengths
        boundaries = (lengths - np.minimum(warmup_length, lengths - 1).clip(min=0)).cumsum()
        if not (total_count := int(boundaries[-1])):
            raise InputError("The episodes have no transition whose next observation is recorded.")
        indices = np.sort(rng.choice(total_count, min(count, total_count), replace=False))
        episode_indices = boundaries.searchsorted(indices, side="right")
        remaining_lengths = boundaries[episode_indices] - indices
        full_count = min(_MIN_FULL_SEQUENCE_COUNT, math.ceil(len(indices) / 2))
        horizon = min(horizon, int(np.sort(remaining_lengths)[-full_count]))
        return cls(buffer, episode_indices, lengths[episode_indices] - remaining_lengths, horizon)

    @classmethod
    def from_start_times(cls, buffer: ReplayBuffer, start_times: Array, horizon: int) -> Self:
        """Select the sequences that start at `start_times` [B] in the first episode of `buffer`."""
        return cls(buffer, np.zeros_like(start_times), start_times, horizon)

    def __len__(self) -> int:
        return len(self.start_times)

    @cached_property
    def _indices(self) -> tuple[Array, Array, Array]:
        return self.buffer.get_sequence_indices(
            self.episode_indices, self.start_times, self.horizon
        )

    @cached_property
    def batch(self) -> SequenceBatch:
        """The sequences on the buffer's device, with only the vector part of the observations."""
        return self.buffer.gather_sequences(*self._indices, observations=self.buffer.vectors)

    @cached_property
    def is_observed(self) -> Tensor:
        """Whether each observation [H + 1, B] was recorded, on the CPU."""
        return torch.from_numpy(np.insert(self.batch.is_valid.numpy(force=True), 0, True, axis=0))

    @cached_property
    def vectors(self) -> Tensor:
        """The observation vectors [H + 1, B, S] on the CPU, with NaN after an episode's end."""
        return self.batch.observations.cpu().where(self.is_observed[..., None], math.nan)

    @property
    def relative_rounding_error(self) -> float:
        """A bound on the rounding error of a predicted feature, relative to its magnitude."""
        return 1e-14 if self.buffer.vector_dtype == torch.float64 else 1e-6

    def get_observations(
        self, steps: int | Array, rows: slice | Array = slice(None)
    ) -> Observation:
        """Return the observations, images included, `steps` after the start of some sequences."""
        indices = torch.tensor(self._indices[0][steps][..., rows])
        return map_tensors(itemgetter(indices), self.buffer.observations)


class ParticleStatistics(NamedTuple):
    """Statistics [H, B, S] of the particles of each sequence, from one step ahead on."""

    mean: Tensor
    variance: Tensor
    rank: Tensor
    """The normalized rank in (0, 1) of the recorded value. NaN where every particle equals it."""


class ContextFilter(Model):
    """The `start` and `observe` of `model`, each followed by `apply_context` as in the MPC loop.

    Args:
        context: constant values [1, ...], which all rows share.
    """

    def __init__(self, model: Model, context: Mapping[str, Tensor]) -> None:
        self.model, self.context = model, context

    def start(self, observation: Observation) -> State:
        return self._apply_context(self.model.start(observation), count_rows(observation))

    def observe(self, state: State, action: Tensor, observation: Observation) -> State:
        return self._apply_context(self.model.observe(state, action, observation), len(action))

    def expand_context(self, row_count: int) -> dict[str, Tensor]:
        """Return the context with values [row_count, ...]."""
        return map_tensors(lambda x: x.expand(row_count, *x.shape[1:]), dict(self.context))

    def _apply_context(self, state: State, row_count: int) -> State:
        return self.model.apply_context(state, self.expand_context(row_count))


@dataclass(frozen=True)
class OpenLoopPredictor:
    """Runs any model over recorded sequences, through the interface that a controller uses.

    Attributes:
        context: constant values [1, ...] for `Model.apply_context`, on `device`.
        restore_environment: for a model that follows an environment, a function that brings the
            environment to an episode index and a time.
        min_particle_count: a stochastic model's rollouts are repeated until they give this many.
        group_count, variance_factor: as in `UncertaintySampler`.
    """

    model: Model
    seed: int = 0
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    context: Mapping[str, Tensor] = field(default_factory=dict)
    restore_environment: Callable[[int, int], None] | None = None
    min_particle_count: int = 1
    group_count: int = 1
    variance_factor: float = 1.0

    @cached_property
    def inference_model(self) -> Model:
        """The model as a controller would run it, in float32."""
        return self.model.tuned(InferenceOptions(self.device))

    def build_buffer(self, episodes: Episodes) -> ReplayBuffer:
        """Return `episodes` on `device`, with vectors of the dtype that the model takes."""
        return build_model_buffer(self.inference_model, episodes, self.device)

    def select_uncertainty(self, kind: UncertaintyKind) -> Self | None:
        """Return a predictor whose particles sample one `kind` of uncertainty, if there is one."""
        if (sampler := self.model.select_uncertainty(kind, PARTICLE_COUNT)) is None:
            return None
        return replace(
            self,
            model=sampler.model,
            min_particle_count=PARTICLE_COUNT if kind == "total" else 1,
            group_count=sampler.group_count,
            variance_factor=sampler.variance_factor,
        )

    def count_noise_sources(self) -> int:
        """Count the tensors of noise that the model samples for a rollout."""
        return len(list_leaves(self.inference_model.draw(1, torch.Generator(self.device))))

    def compute_statistics(self, sequences: Sequences) -> ParticleStatistics:
        """Predict the observation vectors of `sequences`, and summarize the particles."""
        angles, actual = sequences.buffer.spec.angles, sequences.vectors[1:]
        magnitude = actual.nan_to_num().abs().amax((0, 1))
        rounding_error = 2 * sequences.relative_rounding_error * magnitude
        batches = []
        with seed_model_call(self.seed, self.device):
            for rows, particles in self._iterate_batches(sequences):
                mean = compute_circular_mean(particles, 1, angles)
                offsets = subtract_wrapped(particles, mean[:, None], angles)
                groups = offsets.unflatten(1, (self.group_count, -1))
                variance = groups.var(2, correction=int(groups.shape[2] > 1)).mean(1)
                residuals = offsets - subtract_wrapped(actual[:, rows], mean, angles)[:, None]
                lower_count = (residuals < 0).sum(1) + (residuals == 0).sum(1) / 2
                rank = (lower_count + 0.5) / (particles.shape[1] + 1)
                is_exact = (residuals.abs() <= rounding_error).all(1)
                batches.append(
                    (mean, variance * self.variance_factor, rank.masked_fill(is_exact, math.nan))
                )
        return ParticleStatistics(*(torch.cat(x, dim=1) for x in zip(*batches, strict=True)))

    def predict_particles(self, sequences: Sequences) -> Tensor:
        """Predict all particles [H, P, B, S] of the observation vectors of a few `sequences`."""
        with seed_model_call(self.seed, self.device):
            return torch.cat([particles for _, particles in self._iterate_batches(sequences)], 2)

    def filter_start_states(self, sequences: Sequences) -> State:
        """Return the state [B, ...] at each start, after the model has observed the past."""
        has_images = bool(sequences.buffer.spec.image_shapes)
        history_length = self.model.memory_length
        if history_length is None:
            history_length = MAX_IMAGE_HISTORY_LENGTH if has_images else MAX_HISTORY_LENGTH
        return filter_histories(
            ContextFilter(self.inference_model, self.context),
            sequences.buffer,
            sequences.episode_indices,
            sequences.start_times,
            history_length,
        )

    def _iterate_batches(self, sequences: Sequences) -> Iterator[tuple[slice, Tensor]]:
        """Yield the rows of each batch and its predicted observations [H, P, rows, S]."""
        model, horizon = self.inference_model, sequences.horizon
        generator = torch.Generator(self.device).manual_seed(self.seed)
        is_stochastic = bool(list_leaves(model.draw(1, generator))) or model.particles > 1
        repeat_count = math.ceil(self.min_particle_count / model.particles) if is_stochastic else 1
        particle_count = repeat_count * model.particles
        element_count = horizon * particle_count * sequences.buffer.spec.observation_dim
        batch_size, states = 1, None
        if not self.restore_environment:
            batch_size = min(max(_MAX_BATCH_ELEMENT_COUNT // element_count, 1), _MAX_BATCH_SIZE)
            states = self.filter_start_states(sequences)
        for first in range(0, len(sequences), batch_size):
            rows = slice(first, first + batch_size)
            if self.restore_environment:
                self.restore_environment(
                    int(sequences.episode_indices[first]), int(sequences.start_times[first])
                )
                observation = sequences.get_observations(0, rows)
                state = ContextFilter(model, self.context).start(observation)
            else:
                state = map_tensors(itemgetter(rows), states)
            actions = sequences.batch.actions[:, rows, None].contiguous()
            predictions = []
            for _ in range(repeat_count):
                trajectory = model.rollout(state, actions, model.draw(horizon, generator))
                predictions.append(model.decode(trajectory.observations))
            yield rows, torch.cat(predictions, dim=1)[1:, :, :, 0].cpu().double()


def read_constant_context(context: Any, device: torch.device) -> dict[str, Tensor]:
    """Convert `Options.context`, which may be None, to tensors [1, ...] on `device`."""
    values = read_context_values(context or {}, 1, is_batched=False)
    return map_tensors(lambda value: value.to(device), values)


@contextlib.contextmanager
def seed_model_call(seed: int, device: torch.device) -> Iterator[None]:
    """Disable gradients, and seed and later restore the global generators that users' code uses."""
    numpy_state = np.random.get_state()  # noqa: NPY002
    with torch.no_grad(), fork_global_rng(seed, device):
        np.random.seed(seed % 2**32)  # noqa: NPY002
        try:
            yield
        finally:
            np.random.set_state(numpy_state)  # noqa: NPY002
