"""Two backends that simulate many plans on MuJoCo's own threads."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import mujoco
import numpy as np
from dm_control.rl import control
from mujoco.batch import Batch, SimulationError

from mbrl.models.simulator.batched_data import BatchedData
from mbrl.models.simulator.compatibility import has_overrides
from mbrl.models.simulator.suite_functions import TaskFunctions, find_task_functions
from mbrl.spaces import Array
from mbrl.tasks.dm_control_task import compute_observation
from mbrl.tasks.layers import get_own_attributes
from mbrl.tasks.mjcf_task import JointState
from mbrl.tasks.physics_state import get_physics_state

_STATE_FIELDS = {"qpos", "qvel", "act", "ctrl"}
_MAX_RECORD_BYTES = 2**26
_CHECK_HORIZON = 3
_PLANS_PER_THREAD = 8
"""The chunk size of the per-step backend is small because each plan holds a complete MjData."""


class RolloutResult(NamedTuple):
    """The results of N plans of H decisions, in float64. A plan whose physics failed has NaN."""

    observations: Array  # [N, H, S]
    rewards: Array  # [N, H], summed over each decision's repeats
    terminations: Array  # [N, H], bool
    final_states: Array  # [N, X]; X is 0 in the batched backend, which simulates past the horizon


class Backend:
    """Simulates plans on the model of dm_control's `env`, which it reads and never writes.

    Attributes:
        is_batched: whether observations and rewards are computed for all plans at once.
        can_terminate: whether the task overrides `get_termination`.
    """

    is_batched: bool

    def __init__(self, env: Any, action_repeat: int, thread_count: int) -> None:
        self.env, self.action_repeat, self.thread_count = env, action_repeat, thread_count
        self.model = env.physics.model.ptr
        self.substep_count = round(env.control_timestep() / env.physics.timestep())
        get_termination = getattr(env.task.get_termination, "__func__", None)
        self.can_terminate = get_termination is not control.Task.get_termination
        self._batch: Any = None

    def simulate_plans(self, state: Array, plans: Array) -> RolloutResult:
        """Simulate `plans` [N, H, A] from MuJoCo's integration `state`, [X] or [N, X]."""
        chunk_count = math.ceil(len(plans) / self._get_chunk_size(plans.shape[1]))
        chunks = np.array_split(plans, chunk_count)
        if self._batch is None or self._batch.nsim < len(chunks[0]):
            is_persistent = not self.is_batched
            self._batch = Batch(self.model, len(chunks[0]), self.thread_count, is_persistent)
        # Resets rewrite the model as well as the state, so the batch runs on the live model.
        self._batch.set_models(self.model)
        results = []
        states = np.array_split(np.broadcast_to(state, (len(plans), state.shape[-1])), chunk_count)
        for chunk, chunk_states in zip(chunks, states, strict=True):
            ids = np.arange(len(chunk))
            self._batch.state[ids] = chunk_states
            self._batch.warning[...] = 0
            self._has_error = np.zeros(len(chunk), bool)
            with np.errstate(all="ignore"):
                result = self._simulate_chunk(self._batch, ids, chunk)
            # After divergence MuJoCo only warns, and resets to a state that looks plausible.
            has_failed = self._has_error | self._batch.warning[ids].reshape(len(ids), -1).any(1)
            result.observations[has_failed] = result.rewards[has_failed] = np.nan
            results.append(result)
        return RolloutResult(*map(np.concatenate, zip(*results, strict=True)))

    @contextlib.contextmanager
    def _record_errors(self) -> Iterator[None]:
        """Mark the plans for which MuJoCo raises an error in the block, and continue the others."""
        try:
            yield
        except SimulationError as error:
            self._has_error[error.ids] = True

    def _get_chunk_size(self, horizon: int) -> int:
        """Return the maximum number of plans to simulate at once."""
        raise NotImplementedError

    def _simulate_chunk(self, batch: Any, ids: Array, plans: Array) -> RolloutResult:
        """Simulate `plans` [N, H, A] in the simulations `ids` [N] of `batch`."""
        raise NotImplementedError


class BatchedBackend(Backend):
    """Records the full horizon in one MuJoCo call, and applies vectorized functions to it."""

    is_batched = True

    def __init__(
        self, env: Any, action_repeat: int, thread_count: int, functions: TaskFunctions
    ) -> None:
        super().__init__(env, action_repeat, thread_count)
        self.functions = functions
        self.field_samples: dict[str, Array] = {}
        """One value of each field that the functions read, found by calling them once."""

        def sample_field(field: str) -> Array:
            value = np.array(getattr(env.physics.data, field))[None]
            return self.field_samples.setdefault(field, value)

        for function in functions:
            function(BatchedData(self.model, sample_field), env.task)
        self.reads_derived_fields = not self.field_samples.keys() <= _STATE_FIELDS
        is_force_sensor = self.model.sensor_needstage == int(mujoco.mjtStage.mjSTAGE_ACC)
        self.force_sensor_indices = np.flatnonzero(
            np.repeat(is_force_sensor, self.model.sensor_dim)
        )

    def _get_chunk_size(self, horizon: int) -> int:
        substep_bytes = sum(sample.nbytes for sample in self.field_samples.values())
        plan_bytes = horizon * self.action_repeat * self.substep_count * substep_bytes
        return max(self.thread_count, _MAX_RECORD_BYTES // plan_bytes)

    def _simulate_chunk(self, batch: Any, ids: Array, plans: Array) -> RolloutResult:
        plan_count, horizon, _ = plans.shape
        decision_substeps = self.action_repeat * self.substep_count
        # The derived fields of the last state are only in the record of one more substep.
        record_length = horizon * decision_substeps + int(self.reads_derived_fields)
        decision_indices = np.minimum(np.arange(record_length) // decision_substeps, horizon - 1)
        records = {
            field: np.empty((plan_count, record_length, *sample.shape[1:]))
            for field, sample in self.field_samples.items()
        }
        with self._record_errors():
            batch.rollout(
                record_length,
                plans[:, decision_indices],
                record=list(records),
                ids=ids,
                out=records,
            )

        def select_records(stride: int) -> BatchedData:
            """Select the fields as dm_control shows them after every `stride` substeps."""

            def read_field(field: str) -> Array:
                # A substep's record holds the new state, but the positions and velocities derived
                # from the old one; the next record has the new ones. Forces are not delayed.
                current = records[field][:, stride - 1 : horizon * decision_substeps : stride]
                following = records[field][:, stride::stride]
                if field == "sensordata" and (indices := self.force_sensor_indices).size:
                    following = following.copy()
                    following[..., indices] = current[..., indices]
                return current if field in _STATE_FIELDS else following

            return BatchedData(self.model, functools.cache(read_field))

        parts = self.functions.observation(select_records(decision_substeps), self.env.task)
        rewards = self.functions.reward(select_records(self.substep_count), self.env.task)
        return RolloutResult(
            np.concatenate([x.reshape(plan_count, horizon, -1) for x in parts if x.size], -1),
            rewards.reshape(plan_count, horizon, self.action_repeat).sum(-1, dtype=np.float64),
            np.zeros((plan_count, horizon), bool),
            np.empty((plan_count, 0)),
        )


class PerStepBackend(Backend):
    """Calls MuJoCo and the task's own code once for each step, which is exact for any task."""

    is_batched = False

    def __init__(self, env: Any, action_repeat: int, thread_count: int) -> None:
        super().__init__(env, action_repeat, thread_count)
        self.scratch_physics = env.physics.copy(share_model=True)

    def _get_chunk_size(self, horizon: int) -> int:
        return _PLANS_PER_THREAD * self.thread_count

    def _simulate_chunk(self, batch: Any, ids: Array, plans: Array) -> RolloutResult:
        plan_count, horizon, _ = plans.shape
        task, physics = self.env.task, self.scratch_physics
        vars(physics).update(get_own_attributes(self.env.physics))
        observations: list[list[Array]] = [[] for _ in range(plan_count)]
        rewards = np.zeros((plan_count, horizon))
        terminations = np.zeros((plan_count, horizon), bool)
        for t, repeat_index in np.ndindex(horizon, self.action_repeat):
            batch.ctrl[ids] = plans[:, t]
            with self._record_errors():
                batch.step(ids, self.substep_count, mujoco.mjtStage.mjSTAGE_VEL)
            for index in range(plan_count):
                if terminations[index, t]:
                    continue
                batch.get_data(index, physics.data.ptr)
                rewards[index, t] += task.get_reward(physics)
                # A final discount other than 0 is a truncation and not a termination.
                if self.can_terminate and task.get_termination(physics) == 0:
                    terminations[index, t:] = True
                    observations[index] += [compute_observation(self.env, physics)] * (horizon - t)
                elif repeat_index == self.action_repeat - 1:
                    observations[index].append(compute_observation(self.env, physics))
        return RolloutResult(np.array(observations), rewards, terminations, batch.state[ids])


def build_backend(env: Any, action_repeat: int, thread_count: int) -> Backend:
    """Build the fastest backend that is exact for dm_control's `env`."""
    model = env.physics.model.ptr
    per_step_backend = functools.partial(PerStepBackend, env, action_repeat, thread_count)
    # Sleep and IPC contact depend on more than the state, so each plan needs its own MjData.
    has_sleep = model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_SLEEP)
    functions, is_file = find_task_functions(env.task), type(env.task) is JointState
    if has_sleep or model.flex_ipc.any() or functions is None:
        return per_step_backend()
    if not is_file and (has_overrides(env.task) or has_overrides(env.physics)):
        return per_step_backend()
    backend = BatchedBackend(env, action_repeat, thread_count, functions)
    # Under Runge-Kutta, the derived fields of a record belong to no state of the trajectory.
    is_runge_kutta = model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4
    if is_runge_kutta and backend.reads_derived_fields:
        return per_step_backend()
    if is_file or _has_same_results(backend, reference := per_step_backend()):
        return backend
    return reference


def _has_same_results(backend: Backend, reference: Backend) -> bool:
    """Compare short rollouts, which an edited XML file or constant of the suite makes differ."""
    model = backend.model
    state = get_physics_state(model, backend.env.physics.data.ptr)
    plans = np.random.default_rng(0).uniform(-1, 1, (2, 1, model.nu)).repeat(_CHECK_HORIZON, 1)
    actual, expected = (x.simulate_plans(state, plans)[:2] for x in (backend, reference))
    return all(
        x.shape == y.shape and np.allclose(x, y, rtol=0, atol=1e-6, equal_nan=True)
        for x, y in zip(actual, expected, strict=True)
    )
