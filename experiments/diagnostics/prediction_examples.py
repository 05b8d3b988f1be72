"""Single open-loop predictions, which figures show beside the recorded values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mbrl.angles import compute_circular_mean, subtract_wrapped
from mbrl.episodes import Episodes
from mbrl.experiments.diagnostics.open_loop import OpenLoopPredictor, Sequences
from mbrl.model import Model
from mbrl.spaces import PIXELS_KEY, Array, Observation
from mbrl.spec import Spec, make_feature_names

FRAME_COLUMN_COUNT = 10
MAX_COMPONENT_COUNT = 6
"""The number of components of a vector quantity, such as an embedding, that are plotted."""

_FRAME_SEQUENCE_COUNT = 3
_MAX_FIRST_START_TIME = 20


@dataclass(frozen=True)
class PredictionIntervals:
    """B consecutive predictions along one episode. Angles are unwrapped, to keep lines continuous.

    Attributes:
        names: the S features or components.
        decision_seconds: the duration of one decision, if it is known.
        times: the decisions [H + 1, B] since the start of the episode.
        actual: the recorded values [H + 1, B, S].
        mean: the mean prediction [H + 1, B, S].
        bounds: the lower and upper ends [2, H + 1, B, S] of the 90% prediction interval.
    """

    names: tuple[str, ...]
    decision_seconds: float | None
    times: Array
    actual: Array
    mean: Array
    bounds: Array

    @classmethod
    def from_longest_episode(
        cls, predictor: OpenLoopPredictor, episodes: Episodes, horizon: int, count: int
    ) -> Self:
        """Make at most `count` predictions early in the longest episode, whatever their errors."""
        index = max(reversed(range(len(episodes))), key=lambda i: episodes[i].observed_length)
        episode, spec = episodes[index], episodes.spec
        if restore := predictor.restore_environment:  # The buffer below has only this episode.
            predictor = replace(predictor, restore_environment=lambda _, time: restore(index, time))
        length = episode.observed_length
        horizon = min(horizon, length)
        first_time = min((length - horizon) // 2, _MAX_FIRST_START_TIME)
        start_times = np.arange(first_time, length - horizon + 1, horizon)[:count]
        buffer = predictor.build_buffer(Episodes([episode], spec))
        predictor = predictor.select_uncertainty("total") or predictor
        particles = predictor.predict_particles(
            Sequences.from_start_times(buffer, start_times, horizon)
        )
        particle_mean = compute_circular_mean(particles, 1, spec.angles)
        offsets = subtract_wrapped(particles, particle_mean[:, None], spec.angles).numpy()
        times = np.arange(horizon + 1)[:, None] + start_times
        vectors = unwrap_angles(episode.vectors[first_time : times.max() + 1], spec)
        actual = vectors[times - first_time]
        mean = unwrap_angles(np.concatenate([actual[:1], particle_mean.numpy()]), spec)
        with np.errstate(invalid="ignore"):  # The model may diverge.
            quantiles = np.quantile(offsets, (0.05, 0.95), axis=1)
            bounds = mean + np.insert(quantiles, 0, 0, axis=1)
        return cls(spec.observation_names, spec.decision_seconds, times, actual, mean, bounds)

    @classmethod
    def from_quantities(
        cls, quantities: Mapping[str, Tensor], start_time: int, decision_seconds: float | None
    ) -> Self:
        """Describe one prediction without an interval.

        Args:
            quantities: by name, the actual and the predicted components [H + 1, 2, n].
            start_time: the decision of the episode at which the prediction starts.
        """
        names = tuple(
            name
            for quantity, values in quantities.items()
            for name in make_feature_names(quantity, values.shape[2])
        )
        values = torch.cat([*quantities.values()], dim=2).numpy()
        actual, mean = values[:, :1], np.concatenate([values[:1, :1], values[1:, 1:]])
        times = start_time + np.arange(len(values))[:, None]
        return cls(names, decision_seconds, times, actual, mean, np.stack([mean, mean]))


@dataclass(frozen=True)
class FrameGrid:
    """Predicted beside recorded images, at K steps of B sequences.

    Attributes:
        steps: the decisions [K] since the last image that the model observed.
        actual, predicted: by name, images [K, B, height, width, channels] with values 0 to 255.
    """

    steps: Array
    actual: dict[str, Array]
    predicted: dict[str, Array]

    @classmethod
    def from_latents(cls, model: Model, sequences: Sequences, latents: Tensor) -> Self | None:
        """Reconstruct a few of the predicted `latents` [H + 1, B, L], if the model gives images.

        Steps are spaced geometrically, so the first ones are shown most densely.
        """
        spec = sequences.buffer.spec
        if not spec.image_shapes:
            return None
        spaced_steps = np.geomspace(1, len(latents), FRAME_COLUMN_COUNT + 1)
        steps = np.unique(spaced_steps.round().astype(int) - 1)
        full_rows = np.flatnonzero(sequences.is_observed[-1])
        rows = full_rows[select_spaced_indices(len(full_rows), _FRAME_SEQUENCE_COUNT)]
        selected = latents[steps.tolist()][:, rows.tolist()].flatten(0, 1)
        reconstruction = model.decode(selected) if model.decodes else model.reconstruct(selected)
        if not (images := _select_images(reconstruction, spec)):
            return None
        predicted = {name: x.reshape(len(steps), -1, *x.shape[1:]) for name, x in images.items()}
        return cls(steps, _select_images(sequences.get_observations(steps, rows), spec), predicted)


def select_spaced_indices(length: int, count: int) -> Array:
    """Return at most `count` evenly spaced indices below `length`, with the first and the last."""
    return np.unique(np.linspace(0, length - 1, count).round().astype(int))


def unwrap_angles(vectors: Array, spec: Spec) -> Array:
    """Return `vectors` [T, ..., S] in float64, without jumps of 2 pi in the angles of `spec`."""
    vectors = vectors.astype(np.float64)
    with np.errstate(invalid="ignore"):
        vectors[..., list(spec.angles)] = np.unwrap(vectors[..., list(spec.angles)], axis=0)
    return vectors


def _select_images(observation: Observation | None, spec: Spec) -> dict[str, Array]:
    """Return the batches of images in `observation` by name, as NumPy arrays."""
    if observation is None:
        return {}
    parts = observation if isinstance(observation, dict) else {PIXELS_KEY: observation}
    return {
        name: part.numpy(force=True)
        for name, part in parts.items()
        if name in spec.image_shapes and part.ndim >= 4
    }
