"""The probabilistic ensemble of PETS (Chua et al. 2018)."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.model import (
    PRECISIONS,
    InferenceOptions,
    Model,
    Precision,
    UncertaintyKind,
    UncertaintySampler,
)
from mbrl.models.common.filtering import predict_missing_vectors
from mbrl.models.common.learned_model import FitReport, LearnedModel, TrainingSplit
from mbrl.models.common.losses import compute_std
from mbrl.models.common.mlp import EnsembleMLP
from mbrl.models.common.optimization import BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY
from mbrl.models.common.precision import resolve_precision
from mbrl.models.common.replay_buffer import ReplayBuffer, Transitions
from mbrl.models.common.reward_head import RewardTerminationHead
from mbrl.models.ensemble.features import FeatureTransform
from mbrl.models.ensemble.propagation import EnsembleRolloutModel, Propagation
from mbrl.models.ensemble.regression_data import build_regression_data, find_transition_indices
from mbrl.models.ensemble.training import (
    UpdateSettings,
    is_faster_in_bfloat16,
    measure_errors,
    train_members,
    validate_network,
)
from mbrl.models.function import FunctionModel
from mbrl.runtime.torch_internals import get_write_count
from mbrl.runtime.user_function import UserFunction
from mbrl.runtime.user_modules import find_stateful_modules, freeze_buffers
from mbrl.spec import Spec
from mbrl.validation import (
    MAX_ELEMENT_COUNT,
    require_between,
    require_choice,
    require_count,
    require_size,
)

_SPARSE_REWARD_FRACTION = 0.25
"""Rewards are sparse if more than this fraction of the transitions have the minimum reward."""
_ALEATORIC_PARTICLES_PER_MEMBER = 4
_Components = tuple[FeatureTransform, EnsembleMLP, RewardTerminationHead | None]


class Prediction(NamedTuple):
    """A one-step prediction, in the task's units.

    Attributes:
        mean: the next observation [B, S].
        epistemic: the variance [B, S] of the members' means, which more data would lower.
        aleatoric: the mean [B, S] of the members' variances, which is the system's noise.
        reward: the reward [B].
    """

    mean: Tensor
    epistemic: Tensor
    aleatoric: Tensor
    reward: Tensor


class _Flags(NamedTuple):
    """The results of the last fit that are stored with the weights."""

    fitted: bool = False
    rewards: bool = True
    terminations: bool = False
    bfloat16: bool = True


class Ensemble(LearnedModel):
    """Bootstrapped Gaussian networks that predict the state change, the reward and the termination.

    Args:
        observation_dim: the length S of the observation vector. Images are not supported.
        action_dim: the length A of the action vector; for discrete actions, of the one-hot vector.
        members: the number of networks M.
        hidden: the width of each hidden layer.
        particles: the trajectories for each plan, rounded up to a multiple of `members` so that
            all members have the same weight.
        propagation: `"ts-inf"` keeps each particle with one member, `"ts-1"` reassigns it in every
            step, and `"mean"` follows the members' average with one particle.
        noise: whether particles sample their member's Gaussian, or follow its mean.
        angles: the indices of features that are angles, in addition to those of the episodes' spec.
        history: the number of past observations among the inputs, for hidden velocities.
        delay: the number of decisions before an action takes effect.
        prior: known physics in torch, `fn(state [B, S], action [B, A]) -> next_state [B, S]`. The
            networks then learn only its residual.
        reward_head: whether a separate network, which also receives the next state, learns the
            rewards if they are sparse. It generalizes sparse rewards better than the members do,
            and dense ones worse. With discrete actions it then also predicts the terminations.
        seed: the seed of the initial weights, and the default seed of `fit`.
    """

    flags: Tensor
    sparse: Tensor

    @torch.inference_mode(False)
    def __init__(
        self,
        observation_dim: int,
        action_dim: int,
        *,
        members: int = 5,
        hidden: Sequence[int] = (128, 128, 128),
        particles: int = 20,
        propagation: Propagation = "ts-inf",
        noise: bool = True,
        angles: Sequence[int] = (),
        history: int = 0,
        delay: int = 0,
        prior: Callable[[Tensor, Tensor], Tensor] | None = None,
        reward_head: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_count(members=members, particles=particles)
        require_count(**{f"hidden[{i}]": width for i, width in enumerate(hidden)}, minimum=1)
        require_count(0, history=history, delay=delay, seed=seed)
        require_choice("propagation", propagation, get_args(Propagation))
        self.spec = replace(Spec.from_dimensions(observation_dim, action_dim), angles=tuple(angles))
        _require_no_images(self.spec)
        require_size("An input", 2**20, features=observation_dim, observations=history + 1)
        self.members, self.hidden, self.seed = members, tuple(hidden), seed
        self.propagation, self.noise = propagation, noise
        self.history, self.delay, self.reward_head = history, delay, reward_head
        self.particles = 1 if propagation == "mean" else math.ceil(particles / members) * members
        self.prior = None if prior is None else UserFunction("prior", prior)
        self.holds_code = prior is not None
        self.register_buffer("flags", torch.tensor(_Flags()))
        self.register_buffer("sparse", torch.tensor(False), persistent=reward_head)
        self.feature_transform, self.network, self.head = self._build_components(self.spec)

    @classmethod
    def restore(cls, spec: Spec, settings: dict[str, Any], user_model: Any) -> Model:
        """Build the ensemble of a run directory. `user_model` is an `Ensemble` or its prior."""
        prior = user_model.fn.fn if isinstance(user_model, FunctionModel) else user_model
        return super().restore(spec, settings | {"prior": prior}, user_model)

    @property
    def settings(self) -> dict[str, Any]:
        names = ("members", "hidden", "particles", "propagation", "noise", "history", "delay")
        settings = {name: getattr(self, name) for name in (*names, "reward_head", "seed")}
        return settings | {"angles": self.spec.angles}

    @property
    def memory_length(self) -> int:
        return self.history + self.delay

    @property
    def provides(self) -> frozenset[str]:
        flags = self._flags
        fields = {
            "disagreement": True,
            "rewards": flags.rewards,
            "terminations": flags.terminations,
        }
        return frozenset(field for field, is_provided in fields.items() if is_provided)

    @property
    def state_dtype(self) -> torch.dtype:  # type: ignore[override]
        """Float64 if the offset of a feature dwarfed its steps in the last fit, else float32."""
        return self.feature_transform.input_offset.dtype

    @property
    def spread(self) -> Tensor:
        return self.feature_transform.observation_std

    @torch.inference_mode(False)
    def adopt(self, spec: Spec) -> None:
        """Merge `spec` into the model's. New angles change the inputs, which resets the weights."""
        spec = self._merge_spec(spec)
        has_new_angles = spec.angles != self.spec.angles
        if has_new_angles:
            self.feature_transform, self.network, self.head = self._build_components(spec)
            self._flags = _Flags()
        categories = spec.action_categories
        if categories and (has_new_angles or not self.spec.action_categories):
            self.feature_transform.select_noop_categories(categories, torch.ones(categories.size))
        self.spec = spec

    @torch.inference_mode(False)
    def fit(
        self,
        episodes: Episodes,
        *,
        steps: int | None = None,
        batch_size: int = BATCH_SIZE,
        learning_rate: float = LEARNING_RATE,
        weight_decay: float = WEIGHT_DECAY,
        hold_out: float = 0.1,
        seed: int | None = None,
        precision: Precision = "auto",
    ) -> FitReport:
        """Continue training on `episodes`. A fit that fails leaves the model unchanged.

        Args:
            steps: the number of updates; by default 100 epochs, limited to 2,000 to 8,000 updates.
            batch_size: the number of transitions for each member in one update.
            learning_rate: the peak of AdamW's learning rate, which decays to 0.
            weight_decay: AdamW's weight decay.
            hold_out: the fraction of the episodes, rounded down, that is used only for validation.
            seed: the seed of the split and the batches; by default the model's.
            precision: the precision of matrix products. `"auto"` is bfloat16 for large networks on
                a CPU that supports it, followed by a fit in float32 if rounding raises the error.

        Returns:
            The number of updates, and the training and validation errors.
        """
        require_choice("precision", precision, PRECISIONS)
        require_count(batch_size=batch_size)
        require_between(0, math.inf, learning_rate=learning_rate, weight_decay=weight_decay)
        sizes = {"rows": batch_size, "members": self.members, "units": sum(self.hidden)}
        require_size("A batch", MAX_ELEMENT_COUNT, **sizes)
        episodes = episodes if isinstance(episodes, Episodes) else Episodes(episodes)
        buffer = ReplayBuffer.from_episodes(episodes, self.flags.device)
        seed = self.seed if seed is None else seed
        training, validation, steps, rng = TrainingSplit.from_episodes(
            buffer, steps, hold_out, seed, self
        )
        spec = self._merge_spec(buffer.spec)
        components: _Components = (self.feature_transform, self.network, self.head)
        has_new_angles = spec.angles != self.spec.angles
        components = self._build_components(spec) if has_new_angles else copy.deepcopy(components)
        transform, network, head = components

        prior_modules = find_stateful_modules(self.prior)
        with freeze_buffers(prior_modules):
            data = build_regression_data(buffer, training, transform, self.prior)
        transform.fit_statistics(data.compute_statistics(), spec.action_categories)
        # Training rows have a lower error, so without validation rows float32 is chosen more often.
        training_rows = validation_rows = data.normalize_rows()
        if has_validation := any(x.observed_length > self.memory_length for x in validation):
            with freeze_buffers(prior_modules):
                validation_data = build_regression_data(buffer, validation, transform, self.prior)
            validation_rows = validation_data.normalize_rows()
        is_varying = transform.target_scale.flatten() > 0

        def train_network(dtype: torch.dtype) -> tuple[Tensor, bool]:
            settings = UpdateSettings(steps, batch_size, learning_rate, weight_decay, dtype)
            train_members(network, *training_rows, settings, rng)
            return validate_network(network, *validation_rows, is_varying)

        def average_errors(errors: Tensor) -> float:
            return errors[is_varying].sum().item() / max(1, int(is_varying.sum()))

        allow_bfloat16 = self._flags.bfloat16 and is_faster_in_bfloat16(network, batch_size)
        dtype = getattr(torch, resolve_precision(precision, buffer.device, allow_bfloat16))
        errors, bfloat16_validated = train_network(dtype)
        update_count = steps
        if precision == "auto" and dtype == torch.bfloat16 and not bfloat16_validated:
            errors, bfloat16_validated = train_network(torch.float32)
            update_count += steps
        training_errors = measure_errors(network, *training_rows) if has_validation else errors
        if not math.isfinite(error := average_errors(training_errors)):
            raise InputError(f"Fitting diverged. Try a learning_rate below {learning_rate:g}.")

        rewards = data.targets[0, -1]
        minimum_fraction = (rewards == rewards.min()).float().mean()
        is_sparse = training.has_rewards and bool(minimum_fraction > _SPARSE_REWARD_FRACTION)
        if head is not None and is_sparse:
            indices = find_transition_indices(buffer, training)
            with freeze_buffers(prior_modules):
                transitions = self._fill_transitions(buffer, spec, transform, network)
            transitions = Transitions(*(field[indices] for field in transitions))
            is_discrete = bool(spec.action_categories)
            head.fit(transitions, 1 + steps // 3, rng, oversample_terminations=is_discrete)
        self.sparse.fill_(is_sparse)
        self.spec, (self.feature_transform, self.network, self.head) = spec, components
        has_terminations = bool(data.terminations.any())
        self._flags = _Flags(True, training.has_rewards, has_terminations, bfloat16_validated)
        return FitReport(update_count, error, average_errors(errors) if has_validation else None)

    @torch.no_grad()
    def predict(self, observation: Any, action: Any) -> Prediction:
        """Predict one step.

        Args:
            observation: [B, S] or, with history, [B, history + 1, S], oldest first.
            action: [B, A] or, with history or delay, [B, history + delay + 1, A], oldest first.
                Discrete actions are one-hot.

        Returns:
            The mean next observation, both kinds of variance, and the reward.
        """
        transform, size = self.feature_transform, self.spec.observation_dim

        def read_columns(name: str, value: Any, step_count: int, feature_count: int) -> Tensor:
            rows = torch.as_tensor(value, dtype=self.state_dtype, device=self.flags.device)
            shape = [step_count, feature_count] if step_count > 1 else [feature_count]
            if list(rows.shape[1:]) != shape:
                expected = ", ".join(map(str, ["B", *shape]))
                raise InputError(f"{name} must have shape [{expected}], not {list(rows.shape)}.")
            return rows.flatten(1).T[None, :, None]

        states = read_columns("observation", observation, self.history + 1, size).split(size, dim=1)
        actions = read_columns("action", action, self.memory_length + 1, transform.action_dim)
        inputs = transform.normalize_features(transform.build_features(states, actions))
        outputs = self.network(inputs.flatten(2).expand(self.members, -1, -1))[:, :, None]
        means = transform.target_mean + outputs[:, : size + 1] * transform.target_scale
        stds = compute_std(outputs[:, size + 1 : 2 * size + 1]) * transform.target_scale[:size]
        baseline = transform.predict_baseline(self.prior, states[-1], actions)
        next_state = (baseline[0] + means[:, :size].mean(0))[:, 0].T
        reward = means[:, size, 0].mean(0)
        if self.head is not None and self.sparse:
            last_action = actions[0, -transform.action_dim :, 0].T
            reward = self.head(states[-1][0, :, 0].T, last_action, next_state)[0]
        return Prediction(
            mean=transform.wrap_to_data_range(next_state),
            epistemic=means[:, :size, 0].var(0, correction=0).T,
            aleatoric=stds[:, :, 0].square().mean(0).T,
            reward=reward,
        )

    def tuned(self, tuning: InferenceOptions) -> EnsembleRolloutModel:
        flags = self._flags
        precision = resolve_precision(tuning.precision, tuning.device, flags.bfloat16)
        return EnsembleRolloutModel(
            self.spec,
            self.feature_transform,
            self.network,
            self.head if self.sparse else None,
            replace(tuning, precision=precision),
            particles=self.particles,
            propagation=self.propagation,
            noise=self.noise,
            prior=self.prior,
            predicts_terminations=flags.terminations,
        )

    def select_uncertainty(
        self, kind: UncertaintyKind, particle_count: int
    ) -> UncertaintySampler | None:
        """Return a variant that shares the weights and samples one `kind` of uncertainty.

        The total uses at least `particle_count` particles, whatever the planning settings omit.
        The aleatoric variance is that within each member's four particles. The epistemic variance
        is that of the members' mean trajectories, and is None for a single member.
        """
        members, variant = self.members, copy.copy(self)
        variant.noise, variant.propagation = kind != "epistemic", "ts-inf"
        if kind == "total":
            variant.propagation = "ts-1" if self.propagation == "ts-1" else "ts-inf"
            variant.particles = math.ceil(particle_count / members) * members
            return UncertaintySampler(variant)
        if kind == "aleatoric":
            variant.particles = _ALEATORIC_PARTICLES_PER_MEMBER * members
            return UncertaintySampler(variant, group_count=members)
        if members == 1:
            return None
        variant.particles = members
        return UncertaintySampler(variant, variance_factor=(members - 1) / members)

    def revision(self) -> int:
        # `fit` replaces the network, whose write counts then restart, but it also writes the flags.
        return hash(tuple(map(get_write_count, (self.flags, *self.network.weights))))

    @property
    def _flags(self) -> _Flags:
        return _Flags(*self.flags.tolist())

    @_flags.setter
    def _flags(self, flags: _Flags) -> None:
        self.flags.copy_(torch.tensor(flags))

    def _fill_transitions(
        self, buffer: ReplayBuffer, spec: Spec, transform: FeatureTransform, network: EnsembleMLP
    ) -> Transitions:
        """Return the transitions of `buffer`, with the missing next observations predicted."""
        if not buffer.has_missing_observations:
            return buffer.get_transitions()
        model = EnsembleRolloutModel(
            *(spec, transform, network, None, InferenceOptions(buffer.device)),
            particles=1,
            propagation="mean",
            noise=False,
            prior=self.prior,
            predicts_terminations=False,
        )
        return predict_missing_vectors(model, buffer, buffer.get_transitions())

    def _merge_spec(self, spec: Spec) -> Spec:
        _require_no_images(spec)
        return self.spec.merge_with(spec, fitted=self._flags.fitted)

    def _build_components(self, spec: Spec) -> _Components:
        transform, device = FeatureTransform(spec, self.history, self.delay), self.flags.device
        # The outputs are a mean and a std for each feature and the reward, and a termination logit.
        sizes = (transform.input_dim, *self.hidden, 2 * (spec.observation_dim + 1) + 1)
        network = EnsembleMLP(self.members, sizes, torch.Generator().manual_seed(self.seed))
        head = None
        if self.reward_head:
            head = RewardTerminationHead(
                spec.observation_dim, spec.action_dim, angles=spec.angles, seed=self.seed
            ).to(device)
        return transform.to(device), network.to(device), head


def _require_no_images(spec: Spec) -> None:
    if spec.image_shapes:
        images = ", ".join(f"{name} {list(shape)}" for name, shape in spec.image_shapes.items())
        raise InputError(
            f"Ensemble needs vector observations, but the system has images ({images}). "
            "Use a latent model, such as rssm or value-latent."
        )
