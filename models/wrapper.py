"""A learned model that forwards every member of `Model` to a user's model."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from mbrl.errors import InputError
from mbrl.model import (
    InferenceOptions,
    Model,
    State,
    Step,
    Trajectory,
    UncertaintyKind,
    UncertaintySampler,
)
from mbrl.models.common.filtering import make_dummy_observation
from mbrl.models.common.learned_model import LearnedModel
from mbrl.models.function import FunctionModel, RecurrentModel
from mbrl.models.trainable_losses import get_observation_parts
from mbrl.runtime.pytree import cast_floats, list_leaves, map_tensors
from mbrl.runtime.seeding import fork_global_rng
from mbrl.spaces import VECTOR_KEY, Observation
from mbrl.spec import Spec
from mbrl.validation import require_choice


def _is_overridden(model: Model, name: str) -> bool:
    """Return whether the user has defined the method `name` of `model`."""
    built_in_methods = [getattr(base, name) for base in (Model, FunctionModel, RecurrentModel)]
    return name in vars(model) or getattr(type(model), name) not in built_in_methods


class LatentInterface(NamedTuple):
    """What a user's latent model returns, as one call of each method shows.

    Attributes:
        latent_dim: the length L of a latent.
        decodes_images: whether `decode` returns images, in place of vectors or embeddings.
        has_float_reconstruction: whether `reconstruct` returns floats, which can have gradients.
        has_separate_embedding: whether `embed` differs from `decode` of the latent of `start`.
    """

    latent_dim: int
    decodes_images: bool
    has_float_reconstruction: bool
    has_separate_embedding: bool


@torch.no_grad()
def _probe_latent_model(model: Model, spec: Spec, dtype: torch.dtype | None) -> LatentInterface:
    """Call the methods of `model` on random observations, and validate the shapes of the results.

    This also initializes its lazy modules.
    """
    row_count, tensors = 2, model.state_dict().values() if isinstance(model, nn.Module) else ()
    device = next((tensor.device for tensor in tensors), torch.device("cpu"))
    observation = map_tensors(
        lambda part: part.normal_() if part.is_floating_point() else part.random_(),
        make_dummy_observation(spec, row_count, dtype=dtype),
    )
    observation = map_tensors(lambda part: part.to(device), observation)

    def require_shape(method: str, result: Any, shape: tuple[int, ...] | None = None) -> None:
        is_float = isinstance(result, Tensor) and result.is_floating_point()
        if is_float and result.shape == (row_count, *(shape or result.shape[-1:])):
            return
        actual = type(result).__name__
        if isinstance(result, Tensor):
            actual = f"{result.dtype} of shape {list(result.shape)}"
        expected = ", ".join(map(str, (row_count, *(shape or "L"))))
        raise InputError(
            f"{method} of {model.name} must return floats of shape [{expected}] for a batch of "
            f"{row_count}, not {actual}."
        )

    def require_observation(method: str, result: Observation) -> None:
        for name, part in get_observation_parts(result, spec).items():
            require_choice(f"key in the result of {method}", name, spec.observation_shapes)
            require_shape(method, part, spec.observation_shapes[name])

    state = model.start(observation)
    latent = model.observation(state)
    require_shape("start" if _is_overridden(model, "start") else "embed", latent)
    action = latent.new_zeros(row_count, spec.action_dim)
    model.observe(state, action, observation)
    noise = model.draw(1, torch.Generator(device))
    trajectory = model.rollout(state, action[None, :, None], noise)
    require_shape("step", trajectory.observations[1, 0, :, 0], latent.shape[1:])
    decoded = model.decode(latent)
    decodes_images = bool(spec.image_shapes) and (isinstance(decoded, dict) or decoded.ndim > 2)
    has_separate_embedding = False
    if model.decodes or decodes_images:
        require_observation("decode", decoded)
    else:
        embedding = model.embed(observation)
        require_shape("embed", embedding, decoded.shape[1:])
        has_separate_embedding = not torch.allclose(embedding, decoded)
    reconstruction = model.reconstruct(latent)
    parts = list_leaves(reconstruction)
    has_floats = bool(parts) and all(part.is_floating_point() for part in parts)
    if has_floats:
        require_observation("reconstruct", reconstruction)
    return LatentInterface(latent.shape[1], decodes_images, has_floats, has_separate_embedding)


class ModelWrapper(LearnedModel):
    """Forwards to the user's model `inner`, and holds the spec so that `inner` stays unchanged.

    If the `decode` of `inner` returns images, it serves as `reconstruct`, and goals are compared
    as latents.

    Attributes:
        inner: the user's model.
        is_version_1: as for `Trainable`.
        latent_interface: the description of a latent model, or None for any other.
    """

    def __init__(
        self, model: Model | Callable[..., Any], spec: Spec, is_version_1: bool, seed: int
    ) -> None:
        super().__init__()
        self.is_version_1 = is_version_1
        self.inner: Any = model if isinstance(model, Model) else FunctionModel(model)
        if is_version_1 and not self.inner.decodes:  # Its state began as the observation itself.
            self.inner = copy.copy(self.inner)
            self.inner.decodes = True
        weights = self.inner.parameters() if isinstance(self.inner, nn.Module) else ()
        self._has_float64_weights = {weight.dtype for weight in weights} == {torch.float64}
        self.adopt(spec)
        self.eval()
        self.latent_interface: LatentInterface | None = None
        if self.inner.is_latent and not is_version_1:
            with fork_global_rng(seed):
                self.latent_interface = _probe_latent_model(self.inner, spec, self._declared_dtype)
        elif spec.image_shapes:
            raise InputError(
                f"The observations have images, but {self.name} is not a latent model. "
                "Subclass mbrl.Model and implement embed(observation), or use --model rssm."
            )
        self._decodes_images = bool(self.latent_interface and self.latent_interface.decodes_images)
        self._has_user_features = _is_overridden(self.inner, "features")
        self._is_function = isinstance(self.inner, FunctionModel)
        self.decodes = self.inner.decodes and not self._decodes_images
        self.overwritable = not _is_overridden(self.inner, "tuned")
        self._copy_attributes()

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def is_latent(self) -> bool:
        return self.latent_interface is not None

    @property
    def reads_context(self) -> bool:
        return self.inner.reads_context

    @property
    def memory_length(self) -> int | None:
        return self.inner.memory_length

    @property
    def _declared_dtype(self) -> torch.dtype | None:
        """The state dtype that the user's model requires, whatever the data."""
        return self.inner.state_dtype or (torch.float64 if self._has_float64_weights else None)

    def adopt(self, spec: Spec) -> None:
        if self.inner.spec is not None:
            self.inner.spec.require_match(spec, "the system")
        if not self.is_version_1 and _is_overridden(self.inner, "adopt"):
            self.inner.adopt(spec)
        self.spec = spec

    def start(self, observation: Observation) -> State:
        return self.inner.start(observation)

    def observe(self, state: State, action: Tensor, observation: Observation) -> State:
        action = action.double() if self._has_float64_weights else action
        return self.inner.observe(state, action, observation)

    def apply_context(self, state: State, context: Mapping[str, Tensor]) -> State:
        return self.inner.apply_context(state, context)

    def step(self, state: State, action: Tensor, noise: Tensor | None) -> Step:
        if self._has_float64_weights:
            action, noise = cast_floats((action, noise), torch.float64)
        return self.inner.step(state, action, noise)

    def observation(self, state: State) -> Tensor:
        return self.inner.observation(state)

    def features(self, state: State) -> Tensor:
        if self._has_observation_features(state):
            return super().features(self.inner.observation(state))  # Only this spec has the angles.
        return self.inner.features(state)

    def embed(self, observation: Observation) -> Tensor:
        if self._decodes_images:
            return self.inner.observation(self.inner.start(observation))
        return self.inner.embed(observation)

    def decode(self, predicted: Tensor) -> Tensor:
        is_forwarded = not (self._decodes_images or self.is_version_1)
        return self.inner.decode(predicted) if is_forwarded else predicted

    def branch_state(self, state: State, particle_count: int, candidate_count: int) -> State:
        return self.inner.branch_state(state, particle_count, candidate_count)

    def draw(self, horizon: int, generator: torch.Generator) -> Any:
        return self.inner.draw(horizon, generator)

    def rollout(self, state: State, actions: Tensor, noise: Any) -> Trajectory:
        # The features of the trajectory must be those that `features` returns.
        trajectory = self.inner.rollout(state, actions, noise)
        if self._has_observation_features(state):
            return trajectory._replace(features=None)
        if trajectory.features is None and isinstance(state, Tensor):  # `rollout` is overridden.
            last_states = trajectory.observations[-1]
            features = self.inner.features(last_states.flatten(0, -2))
            return trajectory._replace(features=features.unflatten(0, last_states.shape[:-1]))
        return trajectory

    def tuned(self, tuning: InferenceOptions) -> Self:
        is_forwarded = not (self.is_version_1 and _is_overridden(self.inner, "tuned"))
        return self._replace_inner(self.inner.tuned(tuning) if is_forwarded else self.inner)

    def gains_from_compiling(self, plans: int) -> bool:
        return self.inner.gains_from_compiling(plans)

    def select_uncertainty(
        self, kind: UncertaintyKind, particle_count: int
    ) -> UncertaintySampler | None:
        sampler = self.inner.select_uncertainty(kind, particle_count)
        return sampler and sampler._replace(model=self._replace_inner(sampler.model))

    def compare_latents(
        self, predicted: Tensor, filtered: Tensor, observation: Observation
    ) -> dict[str, tuple[Tensor, Tensor]]:
        if _is_overridden(self.inner, "compare_latents"):
            return self.inner.compare_latents(predicted, filtered, observation)
        pairs = super().compare_latents(predicted, filtered, observation)
        if decoder := self.get_decoder():
            actual_parts = get_observation_parts(observation, self.spec)
            for name, part in get_observation_parts(decoder(predicted), self.spec).items():
                pairs[name] = actual_parts[name].flatten(1).to(part.dtype), part.flatten(1)
        return pairs

    def reconstruct(self, codes: Tensor) -> Observation | None:
        decoder = self.get_decoder() or self.inner.reconstruct
        if (decoded := decoder(codes.reshape(-1, codes.shape[-1]))) is None:
            return None
        parts = {
            name: part if name == VECTOR_KEY else part.float().round().clamp(0, 255).byte()
            for name, part in get_observation_parts(decoded, self.spec).items()
        }
        result = parts if isinstance(decoded, dict) else next(iter(parts.values()))
        return map_tensors(lambda part: part.reshape(*codes.shape[:-1], *part.shape[1:]), result)

    def get_decoder(self) -> Callable[[Tensor], Observation] | None:
        """Return the user's function from latents [B, L] to observations of floats, if any."""
        if self.latent_interface is None:
            return None
        if self.decodes:
            return self.inner.decode
        if self.latent_interface.has_float_reconstruction:
            return self.inner.reconstruct
        return self.inner.decode if self._decodes_images else None

    def _has_observation_features(self, state: State) -> bool:
        """Return whether the features of `state` are just its observation, with encoded angles."""
        if self.latent_interface or (self._has_user_features and not self.is_version_1):
            return False
        return self._is_function or isinstance(state, Tensor)

    def _replace_inner(self, inner: Model) -> Self:
        """Return a shallow copy that forwards to `inner`."""
        clone = copy.copy(self)
        vars(clone)["inner"] = inner  # Assignment would change the submodules that both share.
        clone._copy_attributes()
        return clone

    def _copy_attributes(self) -> None:
        for name in ("particles", "noise_dim", "precision", "follows_environment"):
            setattr(self, name, getattr(self.inner, name))
