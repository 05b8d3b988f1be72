"""`Trainable`, through which `mbrl train` and `mbrl fit` train a user's model."""

import inspect
import math
import warnings
from annotationlib import Format
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from mbrl.angles import compute_feature_scales, encode_angles
from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.model import InferenceOptions, Model, Precision, State, Trajectory
from mbrl.models.common.filtering import (
    build_model_buffer,
    filter_episodes,
    predict_missing_vectors,
)
from mbrl.models.common.learned_model import FitReport, TrainingSplit
from mbrl.models.common.normalizer import Standardizer
from mbrl.models.common.optimization import create_adamw, minimize_loss
from mbrl.models.common.replay_buffer import ReplayBuffer, SequenceBatch, Transitions
from mbrl.models.common.reward_head import RewardTerminationHead
from mbrl.models.function import UserCodeModel
from mbrl.models.trainable_losses import (
    AuxiliaryHeads,
    LatentLoss,
    OneStepLoss,
    SequenceLoss,
    TrainingLoss,
)
from mbrl.models.wrapper import ModelWrapper
from mbrl.runtime.pytree import cast_floats, map_tensors
from mbrl.runtime.seeding import fork_global_rng
from mbrl.runtime.torch_internals import get_write_count
from mbrl.runtime.user_function import find_gradient_leaves
from mbrl.spec import Spec
from mbrl.storage.training_history import inherit_training_history
from mbrl.validation import require_between, require_count


class Trainable(ModelWrapper):
    """Fits a user's model, and learns the rewards and terminations that it does not predict.

    The first of these that applies trains the model:

    1. its method `fit(episodes)`;
    2. AdamW on its method `compute_loss(batch)`, which maps a `SequenceBatch` to a scalar;
    3. for a latent model, AdamW on the multi-step consistency of its latents, with terms that
       prevent a trainable encoder from collapsing and, if it decodes observations, their error;
    4. AdamW on its one-step squared error, including that of its own rewards.

    Args:
        model: a `Model`, or a function or module of `(state, action)`.
        spec: the system.
        reward: whether to learn rewards if `model` predicts none.
        learning_rate: the peak learning rate of AdamW.
        batch_size: the number of sequences in a batch.
        sequence_length: the number of transitions in a sequence. By default it is 12 for a model
            with memory, 3 for a latent model or a `compute_loss`, and otherwise 1.
        is_version_1: set by `mbrl.load` and on resuming, for a run of format version 1. Such a run
            treats no model as latent, and ignores `compute_loss`, `adopt`, `tuned` and `spread`.
        seed: the seed of the reward head and, by default, of the batches.

    Attributes:
        inner: the user's model.
        learns_reward: whether the reward head supplies the rewards.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        model: Model | Callable[..., Any],
        spec: Spec,
        *,
        reward: bool = True,
        learning_rate: float = 2e-3,
        batch_size: int = 64,
        sequence_length: int | None = None,
        is_version_1: bool = False,
        seed: int = 0,
    ) -> None:
        require_between(0, 1, learning_rate=learning_rate)
        require_count(batch_size=batch_size)
        require_count(sequence_length=1 if sequence_length is None else sequence_length)
        super().__init__(model, spec, is_version_1, seed)
        inherit_training_history(self.inner)
        self.learning_rate, self.batch_size = learning_rate, batch_size
        self.sequence_length, self.seed = sequence_length, seed
        self.learns_reward = reward and "rewards" not in self.inner.provides
        if self.latent_interface is None:
            feature_count, angles = spec.observation_dim, spec.angles
        else:
            feature_count, angles = self.latent_interface.latent_dim, ()
            self.auxiliary_heads = AuxiliaryHeads(feature_count, spec.action_dim, seed)
            if self.decodes:
                self.standardizer = Standardizer(spec.observation_dim + len(spec.angles))
        self.head = RewardTerminationHead(feature_count, spec.action_dim, angles=angles, seed=seed)
        self._head_fields = self.provides - self.inner.provides
        self.eval()

    @classmethod
    def restore(cls, spec: Spec, settings: dict[str, Any], user_model: Any) -> Model:
        if not isinstance(user_model, Trainable):
            return cls(user_model, spec, **settings)
        if settings["is_version_1"] and not user_model.is_version_1:
            # The stored head, value and policy read the features that this setting selects.
            arguments: Any = user_model.settings | {"is_version_1": True, "seed": user_model.seed}
            Trainable.__init__(user_model, user_model.inner, spec, **arguments)
        return user_model

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "reward": self.learns_reward,
            "learning_rate": self.learning_rate,
            "batch_size": self.batch_size,
            "sequence_length": self.sequence_length,
            "is_version_1": self.is_version_1,
        }

    @property
    def provides(self) -> frozenset[str]:
        is_learned = {
            "rewards": self.learns_reward,
            "terminations": bool(self.head.predicts_terminations),
        }
        return self.inner.provides | {field for field in is_learned if is_learned[field]}

    @property
    def state_dtype(self) -> torch.dtype | None:  # type: ignore[override]
        """That of the user's model or, if the last fit needed it, float64."""
        standardizer = self.standardizer if self.is_latent and self.decodes else self.head.inputs
        is_float64 = standardizer.mean.dtype == torch.float64
        return self._declared_dtype or (torch.float64 if is_float64 else None)

    @property
    def spread(self) -> Tensor | None:
        user_std = self.inner.spread
        if not self.decodes or (user_std is not None and not self.is_version_1):
            return user_std
        standardizer = self.standardizer if self.is_latent else self.head.inputs
        std = standardizer.std[: self.spec.observation_dim + len(self.spec.angles)]
        is_unfitted = bool((std == 1).all())
        return user_std if is_unfitted else compute_feature_scales(std, self.spec.angles)

    @property
    def user_fit(self) -> Callable[[Episodes], Any] | None:
        """The user's method `fit(episodes)`, if there is one."""
        return self._find_user_method("fit")

    @property
    def has_weights(self) -> bool:
        """Whether the user's model has parameters or buffers that a run can store."""
        return isinstance(self.inner, nn.Module) and bool(self.inner.state_dict())

    def prepare_for_weights(self, weights: Mapping[str, Tensor]) -> None:
        if self.user_fit:  # Such a model may store its training data, whose size varies.
            for name, buffer in self.named_buffers():
                buffer.resize_(weights.get(name, buffer).shape)

    def outcomes(self, path: Tensor, actions: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rewards, terminations = self.inner.outcomes(path, actions)
        trajectory = Trajectory(path, actions, rewards, terminations)
        trajectory = self._add_head_outcomes(trajectory)
        return trajectory.rewards, trajectory.terminations

    def add_outcomes(self, trajectory: Trajectory) -> Trajectory:
        return self._add_head_outcomes(self.inner.add_outcomes(trajectory))

    def rollout(self, state: State, actions: Tensor, noise: Any) -> Trajectory:
        return self._add_head_outcomes(super().rollout(state, actions, noise))

    def tuned(self, tuning: InferenceOptions) -> Self:
        clone = super().tuned(tuning)
        clone._head_fields = self.provides - self.inner.provides
        return clone

    def revision(self) -> int:
        # Both fitting and loading write to this buffer.
        return hash((get_write_count(self.head.predicts_terminations), self.inner.revision()))

    @torch.inference_mode(False)
    def fit(
        self,
        episodes: Episodes,
        *,
        steps: int | None = None,
        hold_out: float = 0.1,
        seed: int | None = None,
        precision: Precision = "auto",
    ) -> FitReport:
        """Continue training on `episodes`. Modules are left in `eval()` mode.

        Args:
            episodes: the data.
            steps: the number of updates, or None for about 100 epochs.
            hold_out: the fraction of the episodes, rounded down, that is used only for validation.
            seed: the seed of the split and the batches; by default the model's.
            precision: ignored, because a user's model keeps its own dtype.

        Returns:
            The number of updates and the one-step errors. For a latent model, these are the errors
            of its latents, relative to their variance.
        """
        seed = self.seed if seed is None else seed
        training, validation, steps, rng = TrainingSplit.from_episodes(
            episodes, steps, hold_out, seed, self
        )
        if self.learns_reward and not training.has_rewards:
            raise InputError("The episodes have no rewards to learn. Pass reward=False.")
        device = self.head.predicts_terminations.device
        buffer = ReplayBuffer.from_episodes(training, device, self._declared_dtype)
        if self._declared_dtype is None:
            buffer = build_model_buffer(self.inner, buffer, device)
        default_loss = self._make_default_loss(buffer, rng)
        # A user's module may sample from the global generator, as dropout does.
        with fork_global_rng(int(rng.integers(2**63)), buffer.device), torch.enable_grad():
            self._enable_training_mode()
            try:
                if self.user_fit:
                    self.user_fit(_cast_episodes(training, buffer.vector_dtype))
                else:
                    self._update_parameters(
                        self._make_user_loss(buffer, rng) or default_loss, steps
                    )
            finally:
                self.eval()
            self._fit_head(buffer, steps, rng)
            with torch.no_grad():
                error, validation_error = default_loss.measure_error(), None
                if validation:
                    buffer = ReplayBuffer.from_episodes(validation, device, buffer.vector_dtype)
                    validation_error = self._make_default_loss(buffer, rng).measure_error()
        if not math.isfinite(error):
            raise InputError(
                f"After fitting, {self.name} predicts NaN or infinity. Check its outputs, or try a "
                f"learning_rate below {self.learning_rate:g}."
            )
        return FitReport(steps, error, validation_error)

    def _add_head_outcomes(self, trajectory: Trajectory) -> Trajectory:
        if not (fields := self._head_fields):
            return trajectory
        states = trajectory.observations
        rewards, terminations = self.head(states[:-1], trajectory.actions, states[1:])
        return trajectory._replace(
            rewards=rewards if "rewards" in fields else trajectory.rewards,
            terminations=terminations if "terminations" in fields else trajectory.terminations,
        )

    def _find_user_method(self, name: str) -> Any:
        """Return the method `name` of the user's model or of the module that it wraps, or None."""
        owner = self.inner.owner if isinstance(self.inner, UserCodeModel) else None
        return getattr(self.inner, name, None) or getattr(owner, name, None)

    def _enable_training_mode(self) -> None:
        self.train()
        if not self.is_latent:
            return
        # The batch normalization of a frozen, pretrained encoder must not change its statistics.
        for module in self.modules():
            parameters = [*module.parameters()]
            if parameters and not any(parameter.requires_grad for parameter in parameters):
                module.eval()

    def _make_default_loss(self, buffer: ReplayBuffer, rng: np.random.Generator) -> TrainingLoss:
        if self.latent_interface is None:
            return OneStepLoss(self.inner, buffer, rng, self.sequence_length)
        return LatentLoss(
            self.inner,
            buffer,
            rng,
            self.sequence_length,
            heads=self.auxiliary_heads,
            reconstruct=self.get_decoder(),
            aligns_goals=self.latent_interface.has_separate_embedding,
        )

    def _make_user_loss(
        self, buffer: ReplayBuffer, rng: np.random.Generator
    ) -> TrainingLoss | None:
        if self.is_version_1 or (user_function := self._find_user_method("compute_loss")) is None:
            return None
        try:
            inspect.signature(user_function, annotation_format=Format.FORWARDREF).bind(None)
        except TypeError:
            warnings.warn(
                f"compute_loss of {self.name} is not used: it must take one argument, the batch.",
                stacklevel=3,
            )
            return None

        def compute_loss(batch: SequenceBatch) -> Tensor:
            batch = cast_floats(batch, torch.float64) if self._has_float64_weights else batch
            try:
                loss = user_function(batch)
            except Exception as error:
                raise InputError(
                    f"compute_loss of {self.name} raised {type(error).__name__}: {error}. Its "
                    f"argument is a SequenceBatch of {', '.join(batch._fields)}, with the axes "
                    "[time, sequence, ...]. If the method has another purpose, rename it."
                ) from error
            if isinstance(loss, Tensor) and not loss.ndim and loss.requires_grad:
                return loss
            actual = type(loss).__name__
            if isinstance(loss, Tensor):
                actual = f"shape {list(loss.shape)}" if loss.ndim else "one without a gradient"
            raise InputError(
                f"compute_loss of {self.name} must return a scalar tensor with a gradient, "
                f"not {actual}."
            )

        return SequenceLoss(self.inner, buffer, rng, self.sequence_length, compute_loss)

    def _update_parameters(self, loss: TrainingLoss, steps: int) -> None:
        """Run AdamW on the parameters that `loss` depends on, if there are any."""
        leaf_ids = {id(leaf) for leaf in find_gradient_leaves(loss.sample_loss(2))}
        if leaf_ids - {id(parameter) for parameter in self.parameters()}:
            raise InputError(
                f"{self.name} uses weights that could not be saved. Make it an nn.Module that "
                "holds them, or freeze them with .requires_grad_(False)."
            )
        if not leaf_ids:
            return
        # AdamW skips a parameter in each update that gives it no gradient.
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        minimize_loss(
            loss.compute_loss,
            lambda: loss.sample_indices(self.batch_size),
            create_adamw(parameters, self.learning_rate),
            steps,
            clip=loss.max_gradient_norm,
            generator=loss.generator,
            reads=self.inner,
        )

    def _fit_head(self, buffer: ReplayBuffer, steps: int, rng: np.random.Generator) -> None:
        transitions = buffer.get_transitions()
        has_targets = self.learns_reward or bool(transitions.terminations.any())
        if self.is_latent and self.decodes:
            self.standardizer.fit_statistics(encode_angles(transitions.vectors, self.spec.angles))
        if self.is_latent:
            transitions = self._encode_transitions(buffer)
        transitions = predict_missing_vectors(self, buffer, transitions)
        # Without updates it still sets its input statistics, from which `spread` is computed.
        self.head.fit(transitions, steps if has_targets else 0, rng)

    @torch.no_grad()
    def _encode_transitions(self, buffer: ReplayBuffer) -> Transitions:
        """Return all transitions of `buffer`, with latents in place of the vectors."""
        states = filter_episodes(self, buffer, buffer.device)
        latents = self.observation(states)
        next_latents = latents.roll(-1, dims=0)
        # No transition starts from the last observation of an episode, so it is filtered here.
        last_indices = torch.from_numpy(buffer.boundaries[1:] - 1)
        last_rows = last_indices + torch.arange(1, len(buffer) + 1)
        for indices, rows in zip(last_indices.split(256), last_rows.split(256), strict=True):
            state = map_tensors(itemgetter(indices), states)
            observation = map_tensors(itemgetter(rows), buffer.observations)
            last_state = self.observe(state, buffer.actions[indices], observation)
            next_latents[indices] = self.observation(last_state)
        return buffer.get_transitions()._replace(vectors=latents, next_vectors=next_latents)


def _cast_episodes(episodes: Episodes, dtype: torch.dtype) -> Episodes:
    """Return `episodes` with observation vectors of `dtype`, as the user's model takes them."""
    numpy_dtype = np.float64 if dtype == torch.float64 else np.float32
    if all(episode.vectors.dtype == numpy_dtype for episode in episodes):
        return episodes
    return Episodes((episode.cast_vectors(numpy_dtype) for episode in episodes), episodes.spec)
