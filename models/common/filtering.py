"""The states of a model along recorded episodes."""

from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from mbrl.angles import compute_circular_mean
from mbrl.episodes import Episodes
from mbrl.model import Model, State
from mbrl.models.common.replay_buffer import ReplayBuffer, Transitions
from mbrl.resolution import require_float32_resolution
from mbrl.runtime.pytree import cast_floats, map_tensors
from mbrl.spaces import VECTOR_KEY, Array, Observation, assemble_observation
from mbrl.spec import Spec
from mbrl.state_dtype import select_state_dtype

_IMAGE_BATCH_SIZE = 256
_MAX_HISTORY_LENGTH = 50
_PROBE_ACTION_COUNT = 4
_MIN_RESOLVED_STEP_COUNT = 8


def build_model_buffer(model: Model, episodes: Episodes, device: torch.device) -> ReplayBuffer:
    """Return `episodes` as a buffer whose vectors have the dtype that the tuned `model` takes.

    Raises:
        InputError: if `model` computes only in float32, which loses the recorded steps.
    """
    buffer = ReplayBuffer.from_episodes(episodes, device, model.state_dtype)
    if model.state_dtype is not None:
        return buffer
    is_needed = buffer.vector_dtype == torch.float64
    observation = cast_floats(_take_rows(buffer.observations, np.arange(1)), torch.float64)
    actions = buffer.actions[:_PROBE_ACTION_COUNT]
    dtype = select_state_dtype(model, observation, actions, is_needed=is_needed)
    if is_needed and dtype == torch.float32 and not model.follows_environment:
        vectors, _, next_vectors, *_ = buffer.get_transitions()
        distance = _MIN_RESOLVED_STEP_COUNT * (next_vectors - vectors).abs().mean(0)
        path = torch.stack([vectors[0], vectors[0] + distance]).numpy(force=True)
        require_float32_resolution(model.name, path, ignore_constants=True)
    return ReplayBuffer.from_episodes(buffer, device, dtype)


@torch.no_grad()
def predict_missing_vectors(
    model: Model, buffer: ReplayBuffer, transitions: Transitions
) -> Transitions:
    """Replace the next vectors or latents that `buffer` lacks by the mean prediction of `model`.

    With the copies that stand in for them, a network would learn that a terminal reward is given
    where the state does not change.
    """
    if not buffer.has_missing_observations:
        return transitions
    next_vectors, lengths = transitions.next_vectors.clone(), buffer.lengths
    history_length = _MAX_HISTORY_LENGTH if model.memory_length is None else model.memory_length
    generator = torch.Generator(buffer.device).manual_seed(0)
    incomplete_episodes = np.flatnonzero(buffer.observed_lengths < lengths)
    for first in range(0, len(incomplete_episodes), _IMAGE_BATCH_SIZE):
        episodes = incomplete_episodes[first : first + _IMAGE_BATCH_SIZE]
        state = filter_histories(model, buffer, episodes, lengths[episodes] - 1, history_length)
        indices = torch.from_numpy(buffer.boundaries[episodes + 1] - 1)
        actions = buffer.actions[indices][None, :, None]
        particles = model.rollout(state, actions, model.draw(1, generator)).observations[1, :, :, 0]
        angles = () if model.is_latent else buffer.spec.angles
        next_vectors[indices] = compute_circular_mean(particles, 0, angles).to(next_vectors)
    return transitions._replace(next_vectors=next_vectors)


def filter_episodes(model: Model, episodes: Episodes, device: torch.device) -> State:
    """Return the state [N, ...] of `model` before each transition of `episodes`, in order."""
    buffer = ReplayBuffer.from_episodes(episodes, device)
    lengths = buffer.lengths
    episode_indices = np.repeat(np.arange(len(buffer)), lengths)
    times = np.arange(len(episode_indices)) - buffer.boundaries[episode_indices]
    # Replaying each short history would encode every image several times.
    if model.memory_length == 0 or (model.memory_length and not episodes.spec.image_shapes):
        size = _IMAGE_BATCH_SIZE if episodes.spec.image_shapes else len(times)
        chunks = (slice(first, first + size) for first in range(0, len(times), size))
        states = [
            filter_histories(model, buffer, episode_indices[x], times[x], model.memory_length)
            for x in chunks
        ]
        return map_tensors(_concatenate_rows, *states)
    # All episodes advance together, longest first, so those that are still running are a prefix.
    order = np.argsort(-lengths, kind="stable")
    states, transition_indices = [], []
    for time in range(lengths.max()):
        running = order[: (lengths > time).sum()]
        transition_indices.append(indices := buffer.boundaries[running] + time)
        observation = _take_rows(buffer.observations, indices + running)
        if time == 0:
            states.append(model.start(observation))
        else:
            state = map_tensors(itemgetter(slice(len(running))), states[-1])
            states.append(
                model.observe(state, _take_rows(buffer.actions, indices - 1), observation)
            )
    all_states = map_tensors(_concatenate_rows, *states)
    return _take_rows(all_states, np.concatenate(transition_indices).argsort())


def filter_histories(
    model: Model, buffer: ReplayBuffer, episode_indices: Array, times: Array, history_length: int
) -> State:
    """Return the states [B, ...] at `times` [B], after at most `history_length` earlier steps."""
    lags = np.minimum(times, history_length)
    order = np.argsort(-lags, kind="stable")
    transition_indices = buffer.boundaries[episode_indices] + times
    observation_indices = transition_indices + episode_indices
    # All rows reach their time together, so a row with a shorter history joins later.
    state = None
    for lag in range(lags.max(), -1, -1):
        if state is not None:
            rows = order[lags[order] > lag]
            action = _take_rows(buffer.actions, transition_indices[rows] - lag - 1)
            observation = _take_rows(buffer.observations, observation_indices[rows] - lag)
            state = model.observe(state, action, observation)
        if len(rows := order[lags[order] == lag]):
            first = model.start(_take_rows(buffer.observations, observation_indices[rows] - lag))
            state = first if state is None else map_tensors(_concatenate_rows, state, first)
    return _take_rows(state, order.argsort())


def make_dummy_observation(
    spec: Spec, count: int, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> Observation:
    """Return `count` observations of zeros, with which a model can be probed.

    Args:
        dtype: the model's `state_dtype`; by default float32.
    """
    dtype = dtype or torch.float32
    parts = {
        name: torch.zeros(
            count, *shape, dtype=dtype if name == VECTOR_KEY else torch.uint8, device=device
        )
        for name, shape in spec.observation_shapes.items()
    }
    return assemble_observation(parts, None)


def _take_rows(tree: State, indices: Array) -> State:
    return map_tensors(itemgetter(torch.from_numpy(indices)), tree)


def _concatenate_rows(*parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
