"""Checks for the faults that make a model plan wrongly without raising an error."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mbrl.episodes import Episodes
from mbrl.experiments.diagnostics.open_loop import (
    ContextFilter,
    OpenLoopPredictor,
    Sequences,
    seed_model_call,
)
from mbrl.experiments.diagnostics.prediction_metrics import can_predict_vectors
from mbrl.model import Model, State
from mbrl.runtime.pytree import list_leaves, map_tensors
from mbrl.runtime.user_function import UserFunction
from mbrl.spaces import VECTOR_KEY, Observation
from mbrl.spec import Spec

_BATCH_SIZE, _HORIZON = 23, 10
_COMPARED_STEP_COUNT = 3
"""Rollouts are compared in their first steps only: an unstable system amplifies rounding later."""

Outputs = dict[str, Tensor]
"""The results of a model by name, each of shape [steps, P, B, 1, ...]."""


def find_faults(
    predictor: OpenLoopPredictor, reward: UserFunction | None, episodes: Episodes
) -> Iterator[str]:
    """Call a model and `reward` on observations and actions sampled from `episodes`.

    Yields:
        A message for each fault: mutated inputs, wrong shapes or types, NaN, undeclared
        randomness, or rows of a batch that depend on each other.
    """
    rng = np.random.default_rng(predictor.seed)
    buffer = predictor.build_buffer(episodes)
    transitions = Sequences.sample_uniformly(buffer, _HORIZON * _BATCH_SIZE, 1, rng)
    rows = rng.choice(len(transitions), _BATCH_SIZE)
    if restore := predictor.restore_environment:  # Such a model has one state at a time.
        rows[:] = rows[0]
        restore(int(transitions.episode_indices[rows[0]]), int(transitions.start_times[rows[0]]))
    observations = transitions.get_observations(0, rows)
    action_indices = torch.from_numpy(rng.choice(len(transitions), (_HORIZON, _BATCH_SIZE)))
    actions = transitions.batch.actions[0][action_indices]
    probe = _ModelProbe(predictor, episodes.spec, observations, actions)
    if fault := probe.find_mutation() or probe.find_embedding_fault():
        yield fault
        return
    outputs = probe.compute_outputs(observations, actions)
    if fault := probe.find_output_fault(outputs):
        yield fault
        return
    if reward and probe.predicts_vectors:
        vectors = outputs["observations"]
        rewards = reward.apply_to_rows(
            vectors[:-1],
            actions[:, None, :, None],
            vectors[1:],
            context=probe.context_filter.expand_context(_BATCH_SIZE),
        )
        if not rewards.isfinite().all():
            yield f"NaN or infinity comes from {reward.name}. Guard its divisions and logarithms."
    yield from probe.find_dependencies(outputs)


def describe_inputs(spec: Spec) -> str:
    """Describe the types and shapes of the batches that a model of `spec` receives."""
    parts = {
        name: f"{'float32' if name == VECTOR_KEY else 'uint8'} [B, {', '.join(map(str, shape))}]"
        for name, shape in spec.observation_shapes.items()
    }
    observations = ", ".join(parts.values())
    if len(parts) > 1:
        observations = "{" + ", ".join(f"{name!r}: {part}" for name, part in parts.items()) + "}"
    actions = "one-hot actions" if spec.action_categories else "actions"
    return f"observations {observations} and {actions} float32 [B, {spec.action_dim}]"


class _ModelProbe:
    """Calls a model on `observations` [B, ...] and `actions` [H, B, A], and on variants of them."""

    def __init__(
        self, predictor: OpenLoopPredictor, spec: Spec, observations: Observation, actions: Tensor
    ) -> None:
        self.model, self.inference_model = predictor.model, predictor.inference_model
        self.spec, self.observations, self.actions = spec, observations, actions
        self.name, self.predicts_vectors = self.model.name, can_predict_vectors(self.model, spec)
        self.context_filter = ContextFilter(self.inference_model, predictor.context)
        generator = torch.Generator(actions.device).manual_seed(0)
        self.noise = self.inference_model.draw(len(actions), generator)

    def compute_outputs(self, observations: Observation, actions: Tensor, seed: int = 0) -> Outputs:
        """Roll out one plan from each observation, with the global generators at `seed`."""
        model, start = self.inference_model, self.context_filter.start
        with seed_model_call(seed, actions.device):
            if self.model.follows_environment:  # It has one state, which all plans share.
                state = start(map_tensors(itemgetter(slice(1)), observations))
                trajectory = model.rollout(state, actions[:, None].clone(), self.noise)
                trajectory = map_tensors(lambda field: field.transpose(2, 3), trajectory)
            else:
                state = start(_clone_tensors(observations))
                trajectory = model.rollout(state, actions[:, :, None].clone(), self.noise)
            outputs = {
                "observations": model.decode(trajectory.observations),
                "rewards": trajectory.rewards,
                "terminations": trajectory.terminations,
            }
            if not self.predicts_vectors and not self.model.follows_environment:
                state = self.context_filter.observe(
                    state, _match_state_dtype(actions[0], model, state), observations
                )
                outputs["filtered latents"] = model.observation(state)[None, None, :, None]
                if (embeddings := self._embed_observations(observations)) is not None:
                    outputs["embeddings"] = embeddings[None, None, :, None]
        return {name: output for name, output in outputs.items() if output is not None}

    def find_mutation(self) -> str | None:
        """Return a message if one of the model's functions writes to its inputs."""
        for function, inputs in self._list_calls():
            leaves: list[Any] = [
                leaf for leaf in list_leaves(inputs) if isinstance(leaf, Tensor | np.ndarray)
            ]
            originals = [leaf + 0 for leaf in leaves]
            function(*inputs)
            # NaN is reported by a later check, and is unequal to itself.
            if any(((x != y) & (y == y)).any() for x, y in zip(leaves, originals, strict=True)):
                return (
                    f"An input was changed in place by {self.name}. Write `x = x + y` for `x += y`."
                )
        return None

    def find_embedding_fault(self) -> str | None:
        """Return a message if the model lacks a required `embed`, or its result is malformed."""
        if self.model.decodes and not self.spec.has_vector and not self.spec.image:
            return f"{self.name} must implement embed, since the observation is a dict of images."
        embeddings = self._embed_observations(self.observations)
        if embeddings is None or (
            isinstance(embeddings, Tensor)
            and embeddings.dtype in (torch.float32, torch.float64)
            and embeddings.shape[:-1] == (_BATCH_SIZE,)
        ):
            return None
        return (
            f"The embed method of {self.name} must return torch.float32 [{_BATCH_SIZE}, G] for "
            f"{_BATCH_SIZE} observations, but returns {_describe_value(embeddings)}."
        )

    def find_output_fault(self, outputs: Outputs) -> str | None:
        """Return a message if one of `outputs` has the wrong shape or type, or is not finite."""
        batch_shape = (self.model.particles, _BATCH_SIZE, 1)
        if self.model.decodes:
            value_shape = self.spec.image or (self.spec.observation_dim,)
        else:  # The result of `decode` must be comparable with that of `embed`.
            value_shape = outputs.get("embeddings", outputs["observations"]).shape[4:]
        shapes = {"observations": (_HORIZON + 1, *batch_shape, *value_shape)}
        for name in sorted(self.model.provides & {"rewards", "terminations"}):
            shapes[name] = (_HORIZON, *batch_shape)
        for name in shapes | outputs:
            label = "decoded latents" if name == "observations" and not self.model.decodes else name
            output, dtype = (
                outputs.get(name),
                torch.bool if name == "terminations" else torch.float32,
            )
            if name != "terminations" and output is not None and output.dtype == torch.float64:
                dtype = torch.float64
            if output is None or (
                name in shapes and (output.shape, output.dtype) != (shapes[name], dtype)
            ):
                return (
                    f"The {label} of {self.name} must stack to {dtype} {list(shapes[name])}, "
                    f"but are {_describe_value(output)}."
                )
            if not output.isfinite().all():
                step, _, row, *_ = (~output.isfinite()).nonzero()[0].tolist()
                return (
                    f"NaN or infinity is among the {label} of {self.name}, at step {step} from "
                    f"{self._describe_observation(row)}. Guard its divisions, roots and "
                    "logarithms, or shorten its time step."
                )
        return None

    def find_dependencies(self, outputs: Outputs) -> Iterator[str]:
        """Yield a message if `outputs` depend on earlier calls, global generators or other rows."""
        observations, actions = self.observations, self.actions
        if not _is_close(outputs, self.compute_outputs(observations, actions)):
            yield (
                f"The same inputs and seed give different results from {self.name}. Keep no state "
                "between calls, and take noise from the third argument (noise_dim=)."
            )
            return
        if self.model.particles == 1 and not _is_close(
            outputs, self.compute_outputs(observations, actions, seed=1)
        ):
            yield (
                f"The same inputs give different results from {self.name}. Call .eval() on a "
                "module with dropout; for a stochastic system, set noise_dim or particles."
            )
        for row in (0, _BATCH_SIZE - 1):
            rows = [row] * _BATCH_SIZE
            repeated = observations
            if not self.model.follows_environment:
                repeated = map_tensors(itemgetter(rows), observations)
            if not _is_close(outputs, self.compute_outputs(repeated, actions[:, rows]), row):
                yield (
                    f"Rows of a batch leak into each other in {self.name}. Never reduce or index "
                    "along the batch axis, and call .eval() on a module with batch normalization."
                )
                return
        # A squeeze() without an axis fails only for a batch of one.
        self.compute_outputs(map_tensors(itemgetter(slice(1)), observations), actions[:, :1])

    def _list_calls(self) -> Iterator[tuple[Callable[..., Any], list[Any]]]:
        """Yield the functions that must not mutate their inputs, each with a copy of the inputs."""
        model, observations, action = self.inference_model, self.observations, self.actions[0]
        if self.model.follows_environment:
            return
        state = self.context_filter.start(_clone_tensors(observations))
        action = _match_state_dtype(action, model, state)
        noise = action.new_zeros(len(action), model.noise_dim) if model.noise_dim else None
        if not self.predicts_vectors:
            yield model.start, _clone_tensors([observations])
            yield self._embed_observations, _clone_tensors([observations])
            yield model.observe, _clone_tensors([state, action, observations])
        function = getattr(model, "fn", None)
        if isinstance(function, UserFunction) and function.numpy and not function.requires_context:
            # `step` passes copies to a NumPy function, so the function is called directly.
            tensors = list_leaves([observations, action, noise])
            yield function.fn, [tensor.double().cpu().numpy() for tensor in tensors]
        elif type(model).step is not Model.step:
            yield model.step, _clone_tensors([state, action, noise])

    def _embed_observations(self, observations: Observation) -> Any:
        """Return the result of `embed`, or None for a model that has no goal embedding."""
        try:
            return None if self.model.decodes else self.inference_model.embed(observations)
        except NotImplementedError:
            return None

    def _describe_observation(self, row: int) -> str:
        if self.spec.image_shapes:
            return "a recorded observation"
        return f"the state {np.array2string(self.observations[row].cpu().numpy(), precision=3)}"


def _is_close(expected: Outputs, actual: Outputs, row: int | slice = slice(None)) -> bool:
    """Return whether the first steps of two results agree, in one `row` or in all."""
    for name in expected.keys() - {"terminations"}:
        step_count = _COMPARED_STEP_COUNT + (name == "observations")  # These include the start.
        first, second = (outputs[name][:step_count, :, row] for outputs in (expected, actual))
        if not torch.allclose(first, second, rtol=1e-4, atol=1e-5):
            return False
    return True


def _match_state_dtype(action: Tensor, model: Model, state: State) -> Tensor:
    return action.double() if model.observation(state).dtype == torch.float64 else action


def _clone_tensors(tree: Any) -> Any:
    return map_tensors(torch.clone, tree)


def _describe_value(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)}"
    return "None" if value is None else f"of type {type(value).__name__}"
