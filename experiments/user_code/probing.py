"""The outputs of functions, models, objectives and planners on seeded inputs."""

import contextlib
import inspect
import random
import warnings
import zlib
from annotationlib import Format
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mbrl.control.context_values import read_context_values
from mbrl.control.mpc import MPC
from mbrl.experiments.user_code.importing import instantiate, list_required_arguments
from mbrl.experiments.user_code.serialization import copy_by_value
from mbrl.model import InferenceOptions, Model, State, Step, Trajectory
from mbrl.objectives.base import Context, Objective
from mbrl.objectives.terms import Reward
from mbrl.planner import Planner
from mbrl.runtime.pytree import list_leaves, map_tensors
from mbrl.runtime.seeding import fork_global_rng
from mbrl.spaces import Observation, assemble_observation
from mbrl.spec import Spec

ProbeOutputs = list[list[float]]
"""Groups of summary statistics. The numbers within a group have comparable magnitudes."""

# The states' standard deviations: a spec has no ranges, so the probes span four magnitudes.
_STATE_SCALES = (0.1, 1.0, 10.0, 100.0)
_ROW_COUNT = 32
_IMAGE_ROW_COUNT = 2
_HORIZON = 3
_PARTICLE_COUNT = 10
_MAX_COLUMN_COUNT = 8
_RELATIVE_TOLERANCE = 1e-4


def probe_behaviour(
    code: Any, spec: Spec, context: Mapping[str, Any] | None = None
) -> ProbeOutputs | None:
    """Run a copy of `code` on seeded inputs, without changing it or the global generators.

    Args:
        code: a function or module of `(state)`, `(state, action)` or `(state, action, next_state)`,
            a `Model`, an `Objective` or a `Planner`.
        spec: the system from which the inputs are made.
        context: constant values for code that reads `context`.

    Returns:
        The summarized outputs, or None if `code` cannot be pickled, if it raises on all inputs, or
        if its outputs do not repeat, as with a private random generator.
    """
    devices = [torch.device("cpu")]
    if torch.cuda.is_initialized():  # The code may hold tensors on the GPU.
        devices.append(torch.device("cuda", torch.cuda.current_device()))
    clone = _copy_code(code)
    for device in devices:
        first, second = (_run_probes(clone, spec, context or {}, device) for _ in range(2))
        if any(first):
            return first if is_same_behaviour(first, second) else None
    return None


def is_same_behaviour(expected: ProbeOutputs | None, actual: ProbeOutputs | None) -> bool:
    """Return whether two results of `probe_behaviour` differ by rounding errors at most."""
    if expected is None or actual is None:
        return expected is actual
    return list(map(len, expected)) == list(map(len, actual)) and all(
        np.allclose(first, second, rtol=0, atol=_RELATIVE_TOLERANCE * np.abs(first).max(initial=0))
        for first, second in zip(expected, actual, strict=True)
    )


def instantiate_for_probing(code: Any) -> Any:
    """Instantiate `code` with a fixed seed if it is a class. Return None if that fails.

    A factory function is not called, because it may train a model.
    """
    if not inspect.isclass(code):
        return code
    with open_probe_scope(torch.device("cpu")):
        return instantiate(code)
    return None


def count_positional_inputs(code: Any) -> int:
    """Count the required arguments of a function or a module, other than `context`."""
    try:
        return len({*list_required_arguments(getattr(code, "forward", code))} - {"context"})
    except TypeError, ValueError:  # It is not callable, or it is native code with no signature.
        return 0


@contextlib.contextmanager
def open_probe_scope(device: torch.device) -> Iterator[None]:
    """Seed and later restore the global generators, and suppress warnings and exceptions."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with (
            fork_global_rng(0, device),
            warnings.catch_warnings(action="ignore"),
            contextlib.suppress(Exception, SystemExit),  # The real call reports the error.
        ):
            random.seed(0)
            np.random.seed(0)  # noqa: NPY002
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def _copy_code(code: Any) -> Any:
    """Return a copy of `code` in evaluation mode, or None if it cannot be copied."""
    with contextlib.suppress(Exception):
        clone = copy_by_value(code)
        return clone.eval() if isinstance(clone, nn.Module) else clone
    return None


def _run_probes(
    code: Any, spec: Spec, context: Mapping[str, Any], device: torch.device
) -> ProbeOutputs:
    """Return two groups for each scale. They are empty where `code` raises."""
    outputs: ProbeOutputs = []
    for index, scale in enumerate((1.0,) if isinstance(code, Planner) else _STATE_SCALES):
        groups: ProbeOutputs = [[], []]
        with open_probe_scope(device), torch.no_grad():
            inputs = _ProbeInputs(spec, context, scale, device, seed=index)
            if isinstance(code, Model):
                result = _probe_model(code, inputs)
            elif isinstance(code, Objective):
                result = _probe_objective(code, inputs)
            elif isinstance(code, Planner):
                result = _probe_planner(code)
            else:
                result = _probe_function(code, inputs)
            groups = _summarize_outputs(result)
        outputs += groups
    return outputs


class _ProbeContext(dict[str, Tensor]):
    """A context that supplies a value [B] for any name that the caller did not pass."""

    def __init__(self, row_count: int, device: torch.device) -> None:
        self.row_count, self.device = row_count, device

    def __missing__(self, name: str) -> Tensor:
        values = np.random.RandomState(zlib.crc32(name.encode())).uniform(0.5, 1.5, self.row_count)
        return torch.tensor(values, dtype=torch.float32, device=self.device)


class _ProbeInputs:
    """A seeded sampler of the observations, actions and context of one system."""

    def __init__(
        self, spec: Spec, context: Mapping[str, Any], scale: float, device: torch.device, seed: int
    ) -> None:
        self.spec, self.scale, self.device = spec, scale, device
        self.row_count = _IMAGE_ROW_COUNT if spec.image_shapes else _ROW_COUNT
        # Unlike `Generator`, `RandomState` gives the same numbers in every NumPy release.
        self.rng = np.random.RandomState(seed)
        self.context = _ProbeContext(self.row_count, device)
        values = read_context_values(context, self.row_count, is_batched=False)
        self.context.update(map_tensors(lambda tensor: tensor.to(device), values))
        self.context["goal"] = self.sample_vectors(self.row_count)

    def sample_vectors(self, *batch_shape: int) -> Tensor:
        values = self.scale * self.rng.standard_normal((*batch_shape, self.spec.observation_dim))
        for name, categories in self.spec.categoricals:
            if len(indices := self.spec.groups.get(name, [])) == categories.size:
                values[..., indices] = categories.encode(categories.decode(values[..., indices]))
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def sample_observations(self) -> Observation:
        images = {}
        for name, shape in self.spec.image_shapes.items():
            pixels = self.rng.randint(256, size=(self.row_count, *shape), dtype=np.uint8)
            images[name] = torch.tensor(pixels, device=self.device)
        vector = self.sample_vectors(self.row_count) if self.spec.has_vector else None
        return assemble_observation(images, vector)

    def sample_actions(self, *batch_shape: int) -> Tensor:
        low, high = self.spec.action_bounds or (-1.0, 1.0)
        values = self.rng.uniform(low, high, (*batch_shape, self.spec.action_dim))
        if categories := self.spec.action_categories:
            values = categories.encode(categories.decode(values))
        return torch.tensor(values, dtype=torch.float32, device=self.device)


def _probe_function(function: Any, inputs: _ProbeInputs) -> Any:
    if not (input_count := count_positional_inputs(function)):
        return None
    state, next_state = inputs.sample_observations(), inputs.sample_observations()
    arguments = (state, inputs.sample_actions(inputs.row_count), next_state)[:input_count]
    called = getattr(function, "forward", function)
    if "context" in inspect.signature(called, annotation_format=Format.FORWARDREF).parameters:
        return function(*arguments, context=inputs.context)
    return function(*arguments)


def _probe_model(model: Model, inputs: _ProbeInputs) -> Any:
    if model.spec is None:
        model.adopt(inputs.spec)
    model = model.tuned(InferenceOptions(inputs.device, needs=model.provides))
    state = model.apply_context(model.start(inputs.sample_observations()), inputs.context)
    action = inputs.sample_actions(inputs.row_count)
    state = model.observe(state, action, inputs.sample_observations())
    state = model.apply_context(state, inputs.context)
    noise = model.draw(_HORIZON, torch.Generator(inputs.device).manual_seed(0))
    trajectory = model.rollout(state, inputs.sample_actions(_HORIZON, inputs.row_count, 1), noise)
    return model.decode(trajectory.observations[1:]), trajectory.rewards, trajectory.terminations


def _probe_objective(objective: Objective, inputs: _ProbeInputs) -> Any:
    batch_shape = (_PARTICLE_COUNT, inputs.row_count, 1)
    trajectory = Trajectory(
        observations=inputs.sample_vectors(_HORIZON + 1, *batch_shape),
        actions=inputs.sample_actions(_HORIZON, 1, inputs.row_count, 1),
        rewards=inputs.sample_vectors(_HORIZON, *batch_shape)[..., 0],
        disagreement=inputs.sample_vectors(_HORIZON, *batch_shape)[..., 0].abs(),
    )
    context = Context(
        time=torch.arange(inputs.row_count, device=inputs.device) ** 2,
        previous_action=inputs.sample_actions(inputs.row_count),
        goal=inputs.context["goal"],
        values=inputs.context,
    )
    return objective.bound(inputs.spec, inputs.device)(trajectory, context)


class _Integrator(Model):
    """The system on which planners are probed."""

    def step(self, state: State, action: Tensor, noise: Tensor | None) -> Step:
        return Step(state + action, state + action)


def _probe_planner(planner: Planner) -> Any:
    objective = Reward(lambda state, action, next_state: -next_state.square().sum(-1))
    bounds = (-np.ones(2), np.ones(2))
    mpc = MPC(_Integrator(), planner, objective, action_bounds=bounds, seed=0, compile=False)
    return [mpc.act(np.array(state)) for state in ([0.7, -0.4], [0.3, 0.2])]


def _summarize_outputs(result: Any) -> ProbeOutputs:
    """Reduce each array in `result` to weighted means of a few columns.

    Returns:
        Two groups: the means of the finite values and of their magnitudes, and the fractions of
        NaN and of infinite values.
    """
    means: list[float] = []
    fractions: list[float] = []
    for leaf in list_leaves(result):
        values = np.atleast_1d(torch.as_tensor(leaf).double().numpy(force=True))
        weights = np.random.RandomState(0).uniform(0.5, 1.5, values.shape)
        fractions += [float((weights * test(values)).mean()) for test in (np.isnan, np.isinf)]
        # asinh keeps one large output from hiding a change in the others.
        weighted = weights * np.arcsinh(np.nan_to_num(values, nan=0, posinf=0, neginf=0))
        rows = weighted.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
        for columns in np.array_split(rows, min(rows.shape[1], _MAX_COLUMN_COUNT), axis=1):
            means += [float(columns.mean()), float(np.abs(columns).mean())]
    return [means, fractions]
