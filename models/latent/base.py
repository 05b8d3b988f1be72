"""The base of latent world models: preprocessing, rewards, goal embedding and training."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from mbrl.angles import compute_feature_scales
from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.model import PRECISIONS, InferenceOptions, Precision, State, Trajectory
from mbrl.models.common.filtering import filter_episodes
from mbrl.models.common.learned_model import FitReport, LearnedModel, TrainingSplit
from mbrl.models.common.mlp import build_mlp
from mbrl.models.common.normalizer import Standardizer
from mbrl.models.common.optimization import CheckpointedAdamW, minimize_loss
from mbrl.models.common.precision import (
    BFLOAT16_TOLERANCE,
    enable_bfloat16,
    has_native_bfloat16,
    resolve_precision,
)
from mbrl.models.common.replay_buffer import ReplayBuffer, SequenceBatch
from mbrl.models.latent.encoders import Preprocessor, VectorPreprocessor, build_preprocessor
from mbrl.models.latent.settings import LatentSettings
from mbrl.models.latent.slow_features import SlowFeatures
from mbrl.runtime.seeding import fork_global_rng
from mbrl.runtime.torch_internals import get_write_count
from mbrl.spaces import VECTOR_KEY, Observation, Shape
from mbrl.spec import Spec, make_feature_names
from mbrl.storage.training_history import find_training_history
from mbrl.validation import require_choice

_GOAL_REPEAT_COUNT = 4
"""A goal is observed this many more times, so that a model with memory infers zero velocity."""
_VALIDATION_STEP_COUNT = 512
_LARGE_LAYER_OPERATION_COUNT = 10_000_000
"""From this number of multiply-adds in one layer, matrix products dominate the time on a CPU."""

LossFunction = Callable[[SequenceBatch, torch.Generator], tuple[Tensor, Tensor]]
"""Maps a batch and a generator to a scalar loss and the latents [T, B, L] after each step."""
ValueFunction = Callable[[Tensor], Tensor]
"""Maps features [B, F] to values [B]."""


class _Flags(NamedTuple):
    """What the last fit found in the data. It is stored with the weights."""

    fitted: bool = False
    rewards: bool = True
    terminations: bool = False


class LatentModel(LearnedModel):
    """The base of models whose rollouts hold learned latents in place of observations.

    It preprocesses observations, learns rewards, terminations and a goal embedding from the
    latents, and runs the training loop. A subclass implements `build_networks`, `make_loss`,
    `compute_error`, `start` and `step` and, if it has memory, `observe`. In the batches of its
    hooks, `preprocessor.normalize_features(batch.observations)` gives the network inputs
    [history + T + 1, B, preprocessor.size].

    Args:
        observation_dim: the length of a vector, or the (height, width, channels) of an image.
            Use `for_system` for several images, or for images with a vector.
        action_dim: the length of an action vector.
        settings: the fields of the class's `Settings`.

    Attributes:
        Settings: the dataclass of its keyword arguments, `LatentSettings` or a subclass.
        config: the instance of `Settings`.
        preprocessor: converts observations to network inputs, and builds encoders and decoders.
        actions: standardizes actions [..., A] when it is called.
        latent_dim: the length L of a latent, which `build_networks` sets.
        history: the result of `get_history_length` for which the networks were built.
        predicted_fields: the optional fields of `Trajectory` that this instance computes.
            `"disagreement"` is among them only after `tuned`, for an objective that reads it.
    """

    Settings: ClassVar[type[LatentSettings]] = LatentSettings
    holds_code, learns_value, overwritable = False, True, True
    config: Any
    preprocessor: Preprocessor
    latent_dim: int
    history: int
    flags: Tensor
    bfloat16_validated: Tensor  # Only a fit on a CPU with native bfloat16 leaves it True.

    @torch.inference_mode(False)
    def __init__(
        self,
        observation_dim: int | Sequence[int] | Mapping[str, Shape],
        action_dim: int,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.config = self.Settings(**settings)
        self.register_buffer("flags", torch.tensor(_Flags()))
        self.register_buffer("bfloat16_validated", torch.tensor(True))
        self.predicted_fields = self.provides - {"disagreement"}
        self._rebuild_networks(_build_spec(observation_dim, action_dim))

    def build_networks(self) -> None:
        """Create the networks for `spec`, `config` and `preprocessor`, and set `latent_dim`.

        Torch's global generator is seeded with `config.seed` during the call.
        """
        raise NotImplementedError(f"{self.name} must implement build_networks.")

    def get_history_length(self, spec: Spec) -> int:
        """Return how many earlier observations precede each training sequence; by default 0."""
        return 0

    def make_loss(
        self, episodes: Episodes, value: ValueFunction | None, use_bfloat16: bool
    ) -> LossFunction:
        """Return the loss of one fit, to which the errors of rewards and terminations are added.

        It is called before the normalization is updated, so the model is as the last fit left it.

        Args:
            episodes: the training episodes, in the order of `SequenceBatch.indices`.
            value: the argument of `fit`.
            use_bfloat16: whether a CPU may run the image encoder and decoder in bfloat16.

        Returns:
            A function of a `SequenceBatch` and a `torch.Generator`. It returns a scalar loss and
            the latents [T, B, L] after each transition, from which rewards are learned. Where
            `is_valid` is False, they must be predictions that do not read the next observation.
        """
        raise NotImplementedError(f"{self.name} must implement make_loss.")

    def compute_error(self, batch: SequenceBatch) -> Tensor:
        """Return the one-step squared error [T, B], scaled so that predicting the mean gives 1."""
        raise NotImplementedError(f"{self.name} must implement compute_error.")

    @classmethod
    def for_system(cls, spec: Spec, **settings: Any) -> Self:
        """Build a model for any observations and actions that `spec` describes."""
        if not spec.images:
            return super().for_system(spec, **settings)
        model = cls(spec.observation_shapes, spec.action_dim, **settings)
        model.adopt(spec)
        return model

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self.config)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.flags.device

    @property
    def provides(self) -> frozenset[str]:
        flags = self._get_flags()
        return frozenset(field for field in ("rewards", "terminations") if getattr(flags, field))

    @property
    def state_dtype(self) -> torch.dtype:  # type: ignore[override]
        """Float64 if the offset of a feature dwarfed its steps in the last fit, else float32."""
        is_float64 = any(x.dtype == torch.float64 for x in self.preprocessor.buffers())
        return torch.float64 if is_float64 else torch.float32

    @property
    def spread(self) -> Tensor | None:
        if not self.decodes or not isinstance(self.preprocessor, VectorPreprocessor):
            return None
        return compute_feature_scales(self.preprocessor.standardizer.std, self.spec.angles)

    @torch.inference_mode(False)
    def adopt(self, spec: Spec) -> None:
        """Merge `spec` into the model's. New angles change the inputs and reset all weights."""
        is_fitted = self._get_flags().fitted
        spec = self.spec.merge_with(spec, fitted=is_fitted)
        has_new_history = not is_fitted and self.get_history_length(spec) != self.history
        if spec.angles != self.spec.angles or has_new_history:
            self._rebuild_networks(spec)
        self.spec = spec

    def decode(self, predicted: Tensor) -> Tensor:
        return self.embedding(predicted)

    def embed(self, observation: Observation) -> Tensor:
        state = self.start(observation)
        mean_action = self.actions.mean.expand(len(self.observation(state)), -1)
        for _ in range(_GOAL_REPEAT_COUNT):
            state = self.observe(state, mean_action, observation)
        return self.decode(self.observation(state))

    def features(self, state: State) -> Tensor:
        return self.observation(state)

    def outcomes(self, path: Tensor, actions: Tensor) -> tuple[Tensor | None, Tensor | None]:
        fields = self.predicted_fields
        if not fields & {"rewards", "terminations"}:
            return None, None
        rewards, termination_logits = self._apply_head(path[1:], actions)
        return (
            self.rewards.denormalize(rewards) if "rewards" in fields else None,
            termination_logits > 0 if "terminations" in fields else None,
        )

    def rollout(self, state: State, actions: Tensor, noise: Any) -> Trajectory:
        with enable_bfloat16(
            self.precision == "bfloat16" and self._is_large(actions[0, ..., 0].numel())
        ):
            return super().rollout(state, actions, noise)

    def tuned(self, tuning: InferenceOptions) -> Self:
        omitted = {id(self.adam): None, id(find_training_history(self)): None}
        clone = copy.deepcopy(self, omitted).to(tuning.device).requires_grad_(False)
        clone.predicted_fields = self.provides - ({"disagreement"} - tuning.needs)
        if clone.flags.is_cpu:  # On a GPU, autocast would also round the recurrent state.
            clone.precision = resolve_precision(
                tuning.precision, tuning.device, bool(self.bfloat16_validated)
            )
        return clone

    def revision(self) -> int:
        return get_write_count(self.flags)  # Both fitting and loading write to it.

    def gains_from_compiling(self, plans: int) -> bool:
        return not (self.flags.is_cpu and self.precision == "float32" and self._is_large(plans))

    @torch.inference_mode(False)
    def fit(
        self,
        episodes: Episodes,
        *,
        steps: int | None = None,
        hold_out: float = 0.1,
        value: ValueFunction | None = None,
        seed: int | None = None,
        precision: Precision = "auto",
    ) -> FitReport:
        """Continue training on `episodes`. If that fails, the previous weights are restored.

        Args:
            episodes: the data. Rewards and terminations are learned where it has them.
            steps: the number of updates, or None for about 100 epochs.
            hold_out: the fraction of the episodes, rounded down, that is used only for validation.
            value: a function from features [B, F] to values [B], for a model that predicts values.
            seed: the seed of the split and the batches; by default the model's.
            precision: the precision of an `RSSM`'s image layers, if its `resolution` is 64.

        Returns:
            The number of updates, and the mean of `compute_error` on each split.
        """
        require_choice("precision", precision, PRECISIONS)
        seed = self.config.seed if seed is None else seed
        split = TrainingSplit.from_episodes(episodes, steps, hold_out, seed, self)
        self.adopt(split.training.spec)
        previous_weights = copy.deepcopy(self.state_dict())
        try:
            return self._fit_split(split, value, precision)
        except BaseException:
            self.load_state_dict(previous_weights)
            raise

    @torch.no_grad()
    def _fit_split(
        self, split: TrainingSplit, value: ValueFunction | None, precision: Precision
    ) -> FitReport:
        training, validation, steps, rng = split
        buffer = ReplayBuffer.from_episodes(training, self.device)
        has_large_images = bool(self.spec.image_shapes) and self.config.resolution == 64
        precision = resolve_precision(precision, self.device, bool(self.bfloat16_validated))
        use_bfloat16 = self.flags.is_cpu and has_large_images and precision == "bfloat16"
        compute_loss = self.make_loss(buffer, value, use_bfloat16)
        self.preprocessor.fit_statistics(buffer.observations)
        self.actions.fit_statistics(buffer.actions)
        self.rewards.fit_statistics(buffer.rewards[:, None])
        flags = _Flags(True, buffer.has_rewards, bool(buffer.terminations.any()))
        self.flags.copy_(torch.tensor(flags))
        self._update_networks(compute_loss, buffer, steps, rng)
        if not self.decodes:
            latents = self.observation(filter_episodes(self, buffer, self.device))
            self.embedding.fit(latents, buffer.lengths)
        batch = self._sample_validation_batch(validation or buffer, rng)
        error = self._measure_error(batch)
        self.bfloat16_validated.fill_(self._is_accurate_in_bfloat16(batch, error, compute_loss))
        if not validation:
            return FitReport(steps, error, None)
        training_error = self._measure_error(self._sample_validation_batch(buffer, rng))
        return FitReport(steps, training_error, error)

    def _update_networks(
        self, compute_loss: LossFunction, buffer: ReplayBuffer, steps: int, rng: np.random.Generator
    ) -> None:
        config, flags = self.config, self._get_flags()
        generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**63)))
        features = self.preprocessor.load_features(buffer)

        def compute_total_loss(rows: Tensor, indices: Tensor, is_recorded: Tensor) -> Tensor:
            batch = buffer.gather_sequences(rows, indices, is_recorded, features)
            loss, latents = compute_loss(batch, generator)
            rewards, termination_logits = self._apply_head(latents, batch.actions)
            if flags.rewards:
                loss = loss + batch.average_recorded(
                    (rewards - self.rewards(batch.rewards)).square()
                )
            if flags.terminations:
                errors = binary_cross_entropy_with_logits(
                    termination_logits, batch.terminations.float(), reduction="none"
                )
                loss = loss + batch.average_recorded(errors)
            return loss

        is_finite = minimize_loss(
            compute_total_loss,
            lambda: buffer.sample_sequence_indices(
                config.batch_size, config.length, rng, self.history
            ),
            self.adam.build_optimizer([*self.parameters()], config.learning_rate),
            steps,
            clip=1.0,
            generator=generator,
            reads=self,
        )
        if not is_finite:
            raise InputError(
                f"Fitting {self.name} diverged. Try a learning_rate below {config.learning_rate:g}."
            )

    def _sample_validation_batch(
        self, episodes: Episodes, rng: np.random.Generator
    ) -> SequenceBatch:
        buffer = ReplayBuffer.from_episodes(episodes, self.device, self.state_dtype)
        length = self.config.length
        count = -(-_VALIDATION_STEP_COUNT // length)
        indices = buffer.sample_sequence_indices(count, length, rng, self.history)
        return buffer.gather_sequences(*indices, self.preprocessor.load_features(buffer))

    def _measure_error(self, batch: SequenceBatch) -> float:
        return batch.average_valid(self.compute_error(batch)).item()

    def _is_accurate_in_bfloat16(
        self, batch: SequenceBatch, float32_error: float, compute_loss: LossFunction
    ) -> bool:
        """Return whether the errors of latents and rewards stay within `BFLOAT16_TOLERANCE`."""
        if not (self.flags.is_cpu and has_native_bfloat16(self.device)):
            return False
        _, latents = compute_loss(batch, torch.Generator().manual_seed(0))

        def measure_reward_error() -> float:
            if not self._get_flags().rewards:
                return 0.0
            residuals = self._apply_head(latents, batch.actions)[0] - self.rewards(batch.rewards)
            return batch.average_recorded(residuals.square()).item()

        max_errors = BFLOAT16_TOLERANCE * np.array([float32_error, measure_reward_error()])
        with enable_bfloat16(True):
            return bool(all(max_errors >= [self._measure_error(batch), measure_reward_error()]))

    def _apply_head(self, latents: Tensor, actions: Tensor) -> tuple[Tensor, ...]:
        """Return the standardized rewards and termination logits of the steps to `latents`."""
        actions = self.actions(actions).expand(*latents.shape[:-1], -1)
        return self.head(torch.cat([latents, actions], dim=-1)).unbind(-1)

    def _is_large(self, plan_count: int) -> bool:
        return plan_count * self.particles * self.config.width**2 >= _LARGE_LAYER_OPERATION_COUNT

    def _get_flags(self) -> _Flags:
        return _Flags(*self.flags.tolist())

    def _rebuild_networks(self, spec: Spec) -> None:
        config, device = self.config, self.device
        self.spec, self.history = spec, self.get_history_length(spec)
        self.preprocessor = build_preprocessor(spec, config)
        self.actions, self.rewards = Standardizer(spec.action_dim), Standardizer(1)
        with fork_global_rng(config.seed):
            self.build_networks()
        head_sizes = (self.latent_dim + spec.action_dim, config.width, config.width, 2)
        self.head = build_mlp(head_sizes, config.seed + 1)
        self.embedding = SlowFeatures(self.latent_dim)
        self.adam = CheckpointedAdamW([*self.parameters()])
        self.to(device, torch.float32).flags.copy_(torch.tensor(_Flags()))
        self.bfloat16_validated.fill_(True)


def _build_spec(shapes: int | Sequence[int] | Mapping[str, Shape], action_dim: int) -> Spec:
    """Build a spec with default names. `shapes` may be a `Spec.observation_shapes`."""
    if not isinstance(shapes, Mapping):
        return Spec.from_dimensions(shapes, action_dim)
    image_shapes = dict(shapes)
    (vector_size,) = image_shapes.pop(VECTOR_KEY, (0,))
    action_names = make_feature_names("action", action_dim)
    spec = Spec(make_feature_names("observation", vector_size), action_names)
    return spec.with_images(image_shapes)
