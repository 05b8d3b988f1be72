"""The error, bias and calibration of a model's open-loop predictions."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mbrl.angles import compute_circular_mean, subtract_wrapped
from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.experiments.diagnostics.open_loop import (
    ContextFilter,
    OpenLoopPredictor,
    ParticleStatistics,
    Sequences,
    seed_model_call,
)
from mbrl.experiments.diagnostics.prediction_examples import (
    MAX_COMPONENT_COUNT,
    FrameGrid,
    PredictionIntervals,
)
from mbrl.model import Model, State, Trajectory
from mbrl.spaces import PIXELS_KEY, Array, Observation
from mbrl.spec import Spec

INTERVAL_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
"""The nominal levels of the central prediction intervals whose coverage is measured."""

CALIBRATED_COVERAGE = (0.8, 0.97)
"""The range of coverage within which a 90% prediction interval counts as calibrated."""

MAX_BASELINE_RATIO = 0.9
"""A model beats the no-change baseline if the ratio of their errors is below this."""

MIN_START_COUNT = 50
"""The number of predictions below which calibration is not classified."""

_MAX_START_COUNT, _MAX_ELEMENT_COUNT = 400, 2**22
_MAX_LATENT_START_COUNT, _MAX_IMAGE_ELEMENT_COUNT = 100, 2**24
_RECURRENT_WARMUP_LENGTH, _LATENT_WARMUP_LENGTH = 10, 5

Calibration = Literal["overconfident", "calibrated", "underconfident"]


@dataclass(frozen=True)
class PredictionMetrics:
    """The accuracy of open-loop predictions of S features, up to H decisions ahead.

    Arrays [H, S] are in each feature's units, and row k - 1 is for k decisions ahead. For a model
    that predicts no observation vector, the features are the quantities that it does predict,
    such as its reward and its embedding.

    Attributes:
        spec: the system, with the names of the S features.
        episodes: the number of episodes in which predictions start.
        starts: the number of predictions [H] behind each row.
        error: the root mean square error [H, S] of the mean prediction; infinite if it diverged.
        bias: the mean [H, S] of the predicted minus the actual value.
        baseline: the root mean square error [H, S] of predicting no change.
        scale: the standard deviation [S] of the actual values; 0 for a constant feature.
        tolerance: the largest trusted error, as a multiple of `scale`.
        spreads: the predicted standard deviations [H, S] by kind: `total` and, if the model
            separates them, `aleatoric` and `epistemic`. Empty for a deterministic model.
        coverage: the fraction [9, H, S] of the actual values inside the central prediction
            intervals of 10% to 90%. None for a deterministic model.
        planned_coverage: if the planner's rollouts omit the model's noise, the fraction of the
            actual next values that lie within the range of their particles.
        fans: example predictions, for the figure of that name.
        film: example images, which replace `fans` for a model that reconstructs images.
        is_latent: whether the features are other quantities than the observation vector's.
    """

    spec: Spec
    episodes: int
    starts: Array
    error: Array
    bias: Array
    baseline: Array
    scale: Array
    tolerance: float
    spreads: dict[str, Array] = field(default_factory=dict)
    coverage: Array | None = None
    planned_coverage: float | None = None
    fans: PredictionIntervals | None = None
    film: FrameGrid | None = None
    is_latent: bool = False

    @property
    def horizon(self) -> int:
        """The number of decisions H that were predicted."""
        return len(self.error)

    @property
    def figures(self) -> list[str]:
        """The names that `Check.plot` accepts."""
        names = ["error", "film" if self.film else "fans"]
        return names if self.coverage is None else [*names, "calibration", "uncertainty"]

    @cached_property
    def steps_by_state(self) -> dict[int, int]:
        """The number of trusted decisions by feature index, without the constant features."""
        is_accurate = np.logical_and.accumulate(self.error <= self.tolerance * self.scale)
        # No model beats the baseline on a feature that is constant within episodes, such as a goal.
        beats_baseline = (self.error < MAX_BASELINE_RATIO * self.baseline) | ~self.baseline.any(0)
        steps = (np.arange(1, self.horizon + 1)[:, None] * (is_accurate & beats_baseline)).max(0)
        return {index: int(steps[index]) for index in np.flatnonzero(self.scale).tolist()}

    @property
    def steps(self) -> int | None:
        """The number of decisions for which all features are trusted; None if all are constant."""
        return min(self.steps_by_state.values(), default=None)

    def rank_features(self) -> list[int]:
        """Return all feature indices, with the least trusted first and the constant ones last."""
        steps = self.steps_by_state
        ranked = sorted(
            steps, key=lambda i: (steps[i], -self.error[steps[i] - 1, i] / self.scale[i])
        )
        return ranked + [index for index in range(len(self.scale)) if index not in steps]

    def average_coverage(self, step: int) -> Array:
        """Average the coverage [9] of each interval over the features, `step` decisions ahead."""
        assert self.coverage is not None
        return torch.from_numpy(self.coverage[:, step - 1]).nanmean(1).numpy()

    def classify_calibration(self, step: int = 1) -> Calibration | None:
        """Classify the 90% intervals `step` decisions ahead; return None without enough of them."""
        if self.coverage is None or self.starts[step - 1] < MIN_START_COUNT:
            return None
        if math.isnan(coverage := self.average_coverage(step)[-1]):
            return None
        if coverage < CALIBRATED_COVERAGE[0]:
            return "overconfident"
        return "underconfident" if coverage > CALIBRATED_COVERAGE[1] else "calibrated"

    def numbers(self) -> dict[str, Any]:
        """Return the metrics as JSON values, with None in place of NaN and infinity."""
        curves = {"error": self.error, "baseline": self.baseline, "bias": self.bias}
        curves |= {f"{kind}_std": std for kind, std in self.spreads.items()}
        calibration = None
        if self.coverage is not None:
            curves["coverage_90"] = self.coverage[-1]
            steps = range(1, self.horizon + 1)
            calibration = {
                "verdict": self.classify_calibration(),
                "levels": INTERVAL_LEVELS,
                "coverage": [_to_json_list(self.average_coverage(step)) for step in steps],
                "planned_coverage": self.planned_coverage,
            }
        return {
            "trusted_steps": self.steps,
            "horizon": self.horizon,
            "decision_seconds": self.spec.decision_seconds,
            "tolerance": self.tolerance,
            "episodes": self.episodes,
            "starts": self.starts.tolist(),
            "calibration": calibration,
            "states": [
                {
                    "name": name,
                    "trusted_steps": self.steps_by_state.get(index),
                    "std": float(self.scale[index]),
                    **{key: _to_json_list(curve[:, index]) for key, curve in curves.items()},
                }
                for index, name in enumerate(self.spec.observation_names)
            ],
        }


class _Comparison(NamedTuple):
    """The residuals of S features. One with several components has their mean."""

    residuals: Tensor  # [H, B, S], predicted minus actual
    squared_residuals: Tensor  # [H, B, S]
    squared_changes: Tensor  # [H, B, S], of the actual values since the start
    std: Tensor  # [S], of the actual values
    magnitude: Tensor  # [S], their largest absolute value
    other_fields: dict[str, Any]  # The remaining fields of `PredictionMetrics`.


def can_predict_vectors(model: Model, spec: Spec) -> bool:
    """Return whether `model` predicts the observation vector of the system `spec`."""
    return model.decodes and spec.has_vector


def measure_predictions(
    predictor: OpenLoopPredictor, episodes: Episodes, horizon: int, tolerance: float
) -> PredictionMetrics:
    """Compare the open-loop predictions of any model with `episodes`.

    Args:
        horizon: the number of decisions to predict. It is shortened for short episodes.
        tolerance: the largest trusted error, in standard deviations of each feature.
    """
    spec, model = episodes.spec, predictor.model
    if model.spec:  # The model may know of angles that a log or a task does not declare.
        spec = replace(spec, angles=tuple(sorted({*spec.angles, *model.spec.angles})))
    horizon = min(horizon, max(map(len, episodes)))
    if can_predict_vectors(model, spec):
        compare, warmup_length = _compare_vectors, _RECURRENT_WARMUP_LENGTH
        count = max(_MAX_ELEMENT_COUNT // (horizon * spec.observation_dim), MIN_START_COUNT)
        count = min(count, _MAX_START_COUNT)
    else:
        compare, warmup_length = _compare_quantities, _LATENT_WARMUP_LENGTH
        observation_size = sum(map(math.prod, spec.observation_shapes.values()))
        count = min(max(_MAX_IMAGE_ELEMENT_COUNT // observation_size, 1), _MAX_LATENT_START_COUNT)
    # A log may start in mid-motion, where a model with memory cannot know what came before.
    if model.memory_length is not None:
        warmup_length = model.memory_length
    buffer = predictor.build_buffer(Episodes(episodes, spec))
    rng = np.random.default_rng(predictor.seed)
    sequences = Sequences.sample_uniformly(buffer, count, horizon, rng, warmup_length)
    comparison = compare(predictor, sequences)
    rounding_error = sequences.relative_rounding_error * comparison.magnitude + 1e-12
    return PredictionMetrics(
        episodes=len(np.unique(sequences.episode_indices)),
        starts=sequences.is_observed[1:].sum(1).numpy(),
        error=_compute_root_mean(comparison.squared_residuals, sequences),
        bias=_average_sequences(comparison.residuals, sequences),
        baseline=_compute_root_mean(comparison.squared_changes, sequences),
        scale=comparison.std.where(comparison.std > rounding_error, 0.0).numpy(),
        tolerance=tolerance,
        **comparison.other_fields,
    )


def _compare_vectors(predictor: OpenLoopPredictor, sequences: Sequences) -> _Comparison:
    """Compare each feature of the observation vector, and measure the predicted uncertainty."""
    spec, vectors = sequences.buffer.spec, sequences.vectors.double()
    total = predictor.select_uncertainty("total") or predictor
    planned = statistics = total.compute_statistics(sequences)
    stds = {"total": _compute_root_mean(statistics.variance, sequences)}
    for kind in ("aleatoric", "epistemic"):
        if variant := predictor.select_uncertainty(kind):
            variance = variant.compute_statistics(sequences).variance
            stds[kind] = _compute_root_mean(variance, sequences)
    fields: dict[str, Any] = {"spec": spec}
    if "aleatoric" in stds and predictor.count_noise_sources() < total.count_noise_sources():
        # The planner's rollouts omit the model's noise, and the error is theirs.
        planned = predictor.compute_statistics(sequences)
        range_level = 1 - 2 / (predictor.model.particles + 1)
        coverage = _compute_coverage(planned.rank[0].flatten(), range_level, 0)
        fields["planned_coverage"] = coverage.nan_to_num(1.0).item()
    if (statistics.variance.nan_to_num(0, 0) > 0).any():
        fields |= {"spreads": stds, "coverage": _measure_calibration(statistics, sequences)}
    fields["fans"] = PredictionIntervals.from_longest_episode(
        predictor, sequences.buffer, sequences.horizon, count=2
    )
    values = vectors[sequences.is_observed]
    mean = compute_circular_mean(values, 0, spec.angles)
    residuals = subtract_wrapped(planned.mean, vectors[1:], spec.angles)
    return _Comparison(
        residuals=residuals,
        squared_residuals=residuals.square(),
        squared_changes=subtract_wrapped(vectors[:1], vectors[1:], spec.angles).square(),
        std=subtract_wrapped(values, mean, spec.angles).square().mean(0).sqrt(),
        magnitude=values.abs().amax(0),
        other_fields=fields,
    )


def _compare_quantities(predictor: OpenLoopPredictor, sequences: Sequences) -> _Comparison:
    """Compare the rewards and the results of `Model.compare_latents`, as one feature each.

    The steps are reduced one at a time, so the images of all steps are never in memory together.
    """
    model, spec = predictor.inference_model, sequences.buffer.spec
    example_row = int(np.flatnonzero(sequences.is_observed[-1])[0])
    accumulators: defaultdict[str, _QuantityAccumulator] = defaultdict(
        lambda: _QuantityAccumulator(example_row)
    )
    with seed_model_call(predictor.seed, predictor.device):
        state = predictor.filter_start_states(sequences)
        generator = torch.Generator(predictor.device).manual_seed(predictor.seed)
        noise = model.draw(sequences.horizon, generator)
        trajectory = model.rollout(state, sequences.batch.actions[:, :, None], noise)
        steps = _iterate_quantities(predictor, sequences, state, trajectory)
        for quantities, is_observed in zip(steps, sequences.is_observed, strict=True):
            for name, (actual, predicted) in quantities.items():
                accumulators[name].add_step(actual, predicted, is_observed)
        film = FrameGrid.from_latents(model, sequences, trajectory.observations[:, 0, :, 0])
    if not accumulators:
        raise InputError(
            f"{model.name} predicts only rewards and values, but the episodes have no rewards."
        )
    fans = None
    if film is None:
        examples = {name: torch.stack(x.examples) for name, x in accumulators.items()}
        start_time = int(sequences.start_times[example_row])
        fans = PredictionIntervals.from_quantities(examples, start_time, spec.decision_seconds)
    quantity_spec = Spec(
        tuple(accumulators),
        spec.action_names,
        action_repeat=spec.action_repeat,
        decision_seconds=spec.decision_seconds,
    )
    summaries = zip(*(x.summarize_steps() for x in accumulators.values()), strict=True)
    residuals, squares, changes, std, magnitude = (torch.stack(x, dim=-1) for x in summaries)
    fields = {"spec": quantity_spec, "fans": fans, "film": film, "is_latent": True}
    return _Comparison(residuals, squares, changes, std, magnitude, fields)


def _iterate_quantities(
    predictor: OpenLoopPredictor, sequences: Sequences, state: State, trajectory: Trajectory
) -> Iterator[dict[str, tuple[Tensor, Tensor]]]:
    """Yield by name the actual and the mean predicted values [B, ...] of the steps 0 to H."""
    model, batch = predictor.inference_model, sequences.batch
    context_filter = ContextFilter(model, predictor.context)
    rewards = None
    if trajectory.rewards is not None and sequences.buffer.has_rewards:
        # The no-change baseline repeats the reward before the start, or an episode's first.
        has_past = torch.from_numpy(sequences.start_times > 0).to(batch.indices)
        previous = sequences.buffer.rewards[batch.indices[:1] - has_past]
        predicted = trajectory.rewards[..., 0].mean(1)
        rewards = torch.cat([previous, batch.rewards]), torch.cat([previous, predicted])
    for step, particles in enumerate(trajectory.observations[:, :, :, 0]):
        observation = sequences.get_observations(step)
        if step:
            state = context_filter.observe(state, batch.actions[step - 1], observation)
        quantities = {"reward": (rewards[0][step], rewards[1][step])} if rewards else {}
        yield quantities | _compare_particles(model, particles, state, observation)


def _compare_particles(
    model: Model, particles: Tensor, state: State, observation: Observation
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return by name the actual values and the mean prediction of the `particles` [P, B, L]."""
    if model.decodes:
        return {PIXELS_KEY: (observation, model.decode(particles).float().mean(0))}
    filtered = model.observation(state)
    quantities = model.compare_latents(particles[0], filtered, observation)
    for latents in particles[1:]:
        pairs = model.compare_latents(latents, filtered, observation)
        for name, (actual, predicted) in pairs.items():
            quantities[name] = actual, quantities[name][1] + predicted
    return {name: (actual, total / len(particles)) for name, (actual, total) in quantities.items()}


class _QuantityAccumulator:
    """The residuals and the variance of one quantity with n components, over successive steps."""

    def __init__(self, example_row: int) -> None:
        self.example_row = example_row
        self.examples: list[Tensor] = []  # The first actual and predicted components [2, n].
        self._errors: list[Tensor] = []
        self._count = 0

    def add_step(self, actual: Tensor, predicted: Tensor, is_observed: Tensor) -> None:
        """Add the values [B, ...] of one step, of which the rows `is_observed` [B] are valid."""
        actual, predicted = (x.reshape(len(x), -1).cpu().double() for x in (actual, predicted))
        if not self._errors:
            self._initial, self._magnitude = actual, actual.abs().max()
            self._sums = actual.new_zeros(2, actual.shape[1])
        residuals, changes = predicted - actual, actual - self._initial
        errors = (residuals, residuals.square(), changes.square())
        self._errors.append(torch.stack([error.mean(1) for error in errors]))
        # Centring on one value keeps the variance of a constant quantity at exactly 0.
        centered = actual[is_observed] - self._initial[0]
        self._sums += torch.stack([centered.sum(0), centered.square().sum(0)])
        self._count += len(centered)
        example = (x[self.example_row, :MAX_COMPONENT_COUNT] for x in (actual, predicted))
        self.examples.append(torch.stack([*example]))

    def summarize_steps(self) -> tuple[Tensor, ...]:
        """Return the first five fields of `_Comparison`, without the feature axis."""
        mean, mean_square = self._sums / self._count
        std = (mean_square - mean.square()).mean().clamp(min=0).sqrt()
        return *torch.stack(self._errors[1:], dim=1), std, self._magnitude


def _measure_calibration(statistics: ParticleStatistics, sequences: Sequences) -> Array:
    """Return the coverage [9, H, S] of the prediction intervals of `INTERVAL_LEVELS`."""
    ranks = statistics.rank.where(sequences.is_observed[1:, :, None], math.nan)
    return torch.stack([_compute_coverage(ranks, level, 1) for level in INTERVAL_LEVELS]).numpy()


def _compute_coverage(ranks: Tensor, level: float, axis: int) -> Tensor:
    """Return the fraction of `ranks` in the central interval of `level`, ignoring NaN."""
    return ((ranks - 0.5).abs() < level / 2).sum(axis).double() / (~ranks.isnan()).sum(axis)


def _average_sequences(values: Tensor, sequences: Sequences) -> Array:
    """Average `values` [H, B, S] to [H, S], over the sequences that reach each step."""
    is_observed = sequences.is_observed[1:, :, None]
    return (values.where(is_observed, 0.0).sum(1) / is_observed.sum(1)).numpy()


def _compute_root_mean(squares: Tensor, sequences: Sequences) -> Array:
    """Return the root of the mean of `squares` [H, B, S], where NaN counts as infinite."""
    return np.sqrt(_average_sequences(squares.nan_to_num(math.inf, math.inf), sequences))


def _to_json_list(values: Array) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]
