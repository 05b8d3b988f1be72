"""The interface between the MPC loop and a dynamics model."""

import inspect
from annotationlib import Format
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from mbrl.angles import encode_angles
from mbrl.errors import InputError
from mbrl.runtime.pytree import list_leaves, map_tensors, stack_optional
from mbrl.spaces import Observation
from mbrl.spec import Spec

Precision = Literal["auto", "float32", "bfloat16"]
PRECISIONS = get_args(Precision)

UncertaintyKind = Literal["total", "aleatoric", "epistemic"]

State = Any
"""A tensor or a tuple of tensors with fixed shapes and a leading batch axis. Only its model
reads it."""


class Step(NamedTuple):
    """One predicted transition.

    Args:
        state: the model's next state [B, ...].
        observation: the next observation [B, S] or, for a latent model, its latent [B, L].
        reward: [B], if the model predicts rewards.
        terminated: [B], bool, if the model predicts terminations.
        disagreement: [B], the epistemic variance, if the model estimates it.
    """

    state: State
    observation: Tensor
    reward: Tensor | None = None
    terminated: Tensor | None = None
    disagreement: Tensor | None = None


class Trajectory(NamedTuple):
    """Predicted trajectories. Time is the first axis, so all steps flatten into one batch.

    Args:
        observations: [H + 1, P, E, N, S], beginning with the present. A latent model returns its
            latents, and the loop decodes them for an objective that reads observations.
        actions: [H, 1, E, N, A], in the task's units; discrete actions are one-hot.
        rewards: [H, P, E, N].
        terminations: [H, P, E, N], bool: whether the episode ends with this step.
        disagreement: [H, P, E, N], the epistemic variance.
        features: [P, E, N, F], `Model.features` of the last state where it is not the observation.
    """

    observations: Tensor
    actions: Tensor
    rewards: Tensor | None = None
    terminations: Tensor | None = None
    disagreement: Tensor | None = None
    features: Tensor | None = None


@dataclass(frozen=True)
class InferenceOptions:
    """How one controller runs its model; the argument of `Model.tuned`.

    Args:
        device: where the model runs.
        precision: the requested precision of matrix products.
        needs: the optional fields of `Trajectory` that the objective reads.
        gradients: whether the caller differentiates through rollouts.
    """

    device: torch.device
    precision: Precision = "float32"
    needs: frozenset[str] = frozenset()
    gradients: bool = False


class UncertaintySampler(NamedTuple):
    """A variant of a model whose particles sample one kind of uncertainty.

    Args:
        model: the variant.
        group_count: the variance is taken within this many equal, consecutive groups of particles.
        variance_factor: the factor that turns that sample variance into the predicted variance.
    """

    model: Model
    group_count: int = 1
    variance_factor: float = 1.0


def _is_encoder(method: Any) -> bool:
    """Return whether `method` requires one argument, as `Model.embed` does."""
    if not inspect.isfunction(method):
        return method is not None
    try:
        inspect.signature(method, annotation_format=Format.FORWARDREF).bind(None, None)
    except TypeError:
        return False
    return True


class Model:
    """Predicts the effect of actions. Most models implement only `step`.

    A model stores nothing about an episode: its state is passed in and returned, so controllers
    can share it. A model with memory also implements `start` and `observe`. A latent model that
    predicts no observations also implements `embed`, and `step` then returns latents.

    Attributes:
        spec: the system, if the model knows it.
        particles: the number of trajectories P that are predicted for each plan.
        noise_dim: the number of standard normal values that `step` takes for each particle.
        precision: the precision of its matrix products, after `tuned`.
        state_dtype: the dtype of the observation vectors that it receives, float32 or float64.
            With None it is float32, unless the model has float64 weights or float32 would lose
            the steps of a feature with a large offset. `step` receives its action and noise in
            the dtype of `observation(state)`.
        decodes: whether `decode` returns observations. It is False in a subclass that implements
            `embed(observation)`, and `decode` then returns the embedding that goals are in.
        overwritable: whether a later result of `tuned` may be copied into this one's tensors,
            which keeps a CUDA graph valid.
        follows_environment: whether it reads the state of one live environment, and not the
            observation that it is given.
    """

    spec: Spec | None = None
    particles: int = 1
    noise_dim: int = 0
    precision: str = "float32"
    state_dtype: torch.dtype | None = None
    decodes: bool = True
    overwritable: bool = False
    follows_environment: bool = False
    _declares_decodes: ClassVar[bool] = False

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        cls._declares_decodes |= "decodes" in vars(cls)
        if "decodes" not in vars(cls) and _is_encoder(vars(cls).get("embed")):
            cls.decodes = False

    @property
    def name(self) -> str:
        """The name of this model in error messages."""
        return type(self).__name__

    @property
    def provides(self) -> frozenset[str]:
        """The optional fields of `Trajectory` that `rollout` can fill."""
        return frozenset()

    @property
    def spread(self) -> Tensor | None:
        """The standard deviation [S] of each feature in the training data, which scales goals."""
        return None

    @property
    def is_latent(self) -> bool:
        """Whether `step` and `rollout` return latents in place of observations."""
        return not self.decodes or type(self).decode is not Model.decode

    @property
    def reads_context(self) -> bool:
        """Whether `apply_context` uses the context."""
        return type(self).apply_context is not Model.apply_context

    @property
    def memory_length(self) -> int | None:
        """The number of past steps that can affect a prediction, or None if there is no limit."""
        return 0 if type(self).observe is Model.observe else None

    def start(self, observation: Observation) -> State:
        """Return the state [E, ...] at the first `observation` [E, ...] of an episode."""
        if self.decodes:
            return observation
        # With its own `decode` of vectors, `embed` gives a goal embedding and not a state.
        is_vector = isinstance(observation, Tensor) and observation.is_floating_point()
        if is_vector and type(self).decode is not Model.decode and self._declares_decodes:
            return observation
        return self.embed(observation)

    def observe(self, state: State, action: Tensor, observation: Observation) -> State:
        """Return the state after the real system took `action` [E, A] and gave `observation`."""
        return self.start(observation)

    def apply_context(self, state: State, context: Mapping[str, Tensor]) -> State:
        """Return `state` [E, ...] with the values [E, ...] of `context` that `step` reads.

        The loop calls it on each result of `start` and `observe`. By default it is ignored.
        """
        return state

    def step(self, state: State, action: Tensor, noise: Tensor | None) -> Step:
        """Advance `state` [B, ...] by `action` [B, A], with `noise` [B, noise_dim] or None."""
        raise NotImplementedError(f"{self.name} must implement step or rollout.")

    def outcomes(self, path: Tensor, actions: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Predict the rewards and terminations [H, ...] that `step` leaves out, for all steps.

        Args:
            path: the predicted observations or latents [H + 1, ..., S].
            actions: [H, ..., A], broadcastable with `path`.
        """
        return None, None

    def observation(self, state: State) -> Tensor:
        """Return the observation or latent [B, S] of `state`: by default its first tensor."""
        return state if isinstance(state, Tensor) else state[0]

    def features(self, state: State) -> Tensor:
        """Return the input [B, F] of values and policies: by default all of `state`, flattened."""
        angles = self.spec.angles if self.spec and not self.is_latent else ()
        encoded = encode_angles(self.observation(state), angles)
        if isinstance(state, Tensor):
            return encoded
        others = [leaf.reshape(len(leaf), -1) for leaf in list_leaves(state)[1:]]
        return torch.cat([encoded, *others], dim=1) if others else encoded

    def embed(self, observation: Observation) -> Tensor:
        """Encode `observation` [E, ...] into the goal embedding [E, G] that `decode` returns."""
        raise NotImplementedError(f"{self.name} must implement embed, since it does not decode.")

    def decode(self, predicted: Tensor) -> Tensor:
        """Convert `predicted` latents [..., L] to observations [..., S] or embeddings [..., G]."""
        return predicted

    def branch_state(self, state: State, particle_count: int, candidate_count: int) -> State:
        """Expand `state` [E, ...] to the P x E x N rows of a rollout, in that order.

        By default every tensor is copied. Override it to share a large part, such as a KV cache.
        """

        def tile_rows(tensor: Tensor) -> Tensor:
            shape = tensor.shape[1:]
            expanded = tensor[None, :, None].expand(particle_count, -1, candidate_count, *shape)
            return expanded.contiguous().view(-1, *shape)

        return tile_rows(state) if isinstance(state, Tensor) else map_tensors(tile_rows, state)

    def draw(self, horizon: int, generator: torch.Generator) -> Any:
        """Sample the noise of one decision's rollouts: by default [H, P, noise_dim], or None.

        All plans share it, so that no plan ranks first through a favourable sample.
        """
        if not self.noise_dim:
            return None
        shape = (horizon, self.particles, self.noise_dim)
        return torch.randn(shape, generator=generator, device=generator.device, dtype=torch.float32)

    def rollout(self, state: State, actions: Tensor, noise: Any) -> Trajectory:
        """Predict the trajectories of `actions` [H, E, N, A] from `state` [E, ...].

        Args:
            noise: the result of `draw`.
        """
        horizon, environment_count, candidate_count, _ = actions.shape
        batch_shape = (self.particles, environment_count, candidate_count)

        def split_steps(tensor: Tensor) -> tuple[Tensor, ...]:
            if first_observation.dtype == torch.float64:
                tensor = tensor.double()
            return tensor.expand(horizon, *batch_shape, -1).flatten(1, 3).unbind()

        def stack_steps(tensors: list[Any]) -> Any:
            stacked = stack_optional(tensors)
            return None if stacked is None else stacked.unflatten(1, batch_shape)

        state = self.branch_state(state, self.particles, candidate_count)
        first_observation, steps = self.observation(state), []
        step_noises = (None,) * horizon if noise is None else split_steps(noise[:, :, None, None])
        for action, step_noise in zip(split_steps(actions[:, None]), step_noises, strict=True):
            steps.append(self.step(state, action, step_noise))
            state = steps[-1].state
        expected_shape = first_observation.shape[:1]
        for field in ("reward", "terminated"):
            if (value := getattr(steps[0], field)) is not None and value.shape != expected_shape:
                raise InputError(
                    f"The {field} of {self.name} needs shape {list(expected_shape)}, "
                    f"one for each row, not {list(value.shape)}."
                )
        has_features = self._has_own_features(state)
        trajectory = Trajectory(
            observations=stack_steps([first_observation] + [step.observation for step in steps]),
            actions=actions[:, None],
            rewards=stack_steps([step.reward for step in steps]),
            terminations=stack_steps([step.terminated for step in steps]),
            disagreement=stack_steps([step.disagreement for step in steps]),
            features=self.features(state).unflatten(0, batch_shape) if has_features else None,
        )
        return self.add_outcomes(trajectory)

    def _has_own_features(self, state: State) -> bool:
        """Return whether `features(state)` may differ from the observation with encoded angles."""
        return (
            not isinstance(state, Tensor)
            or self.is_latent
            or type(self).features is not Model.features
        )

    def add_outcomes(self, trajectory: Trajectory) -> Trajectory:
        """Return `trajectory` with the rewards and terminations that `outcomes` predicts."""
        rewards, terminations = self.outcomes(trajectory.observations, trajectory.actions)
        return trajectory._replace(
            rewards=trajectory.rewards if rewards is None else rewards,
            terminations=trajectory.terminations if terminations is None else terminations,
        )

    def adopt(self, spec: Spec) -> None:
        """Set the names, bounds and timing of the system that this model predicts."""
        self.spec = spec

    def tuned(self, tuning: InferenceOptions) -> Model:
        """Return the model that one controller runs, such as a copy with packed weights."""
        return self

    def revision(self) -> int:
        """Return a number that changes whenever a result of `tuned` becomes stale."""
        return 0

    def gains_from_compiling(self, plans: int) -> bool:
        """Return whether compiling speeds up rollouts of this number of `plans`."""
        return True

    def select_uncertainty(
        self, kind: UncertaintyKind, particle_count: int
    ) -> UncertaintySampler | None:
        """Return a variant that samples one `kind` of uncertainty, for `mbrl check`.

        By default a model samples its total uncertainty as it is, and returns None for the others.

        Args:
            particle_count: the number of particles that the caller would like.
        """
        return UncertaintySampler(self) if kind == "total" else None

    def compare_latents(
        self, predicted: Tensor, filtered: Tensor, observation: Observation
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """Return by name the actual and predicted quantities [B, ...] that `mbrl check` compares.

        It is called for a model that does not decode, and by default compares embeddings.

        Args:
            predicted: latents [B, L] from an open-loop rollout.
            filtered: the latents [B, L] of the same steps after the model has observed them.
            observation: the real observations [B, ...] of those steps.
        """
        return {"embedding": (self.decode(filtered), self.decode(predicted))}

    def reconstruct(self, codes: Tensor) -> Observation | None:
        """Decode latents `codes` [..., L] to observations for display, or return None."""
        return None
