"""Eager, compiled and CUDA-graph execution of a decision."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, Literal, NoReturn

import numpy as np
import optree
import torch
from torch import Tensor

from mbrl.control.action_space import ActionMapping
from mbrl.control.compatibility import require_planner_state, validate_model_state
from mbrl.control.deadline import Deadline
from mbrl.control.noise_bank import NoiseBank
from mbrl.control.planning_step import (
    ControllerState,
    DecisionInputs,
    build_planning_error,
    filter_state,
    propose_plans,
    run_iteration,
)
from mbrl.control.problem import Float32Casts, Problem
from mbrl.model import Model, State
from mbrl.objectives.base import Context, Objective
from mbrl.planner import Planner, PlannerState
from mbrl.resolution import require_float32_resolution
from mbrl.runtime.compilation import MAX_COMPILED_MODEL_STEPS, CompilableFunction
from mbrl.runtime.cuda_graph import CudaGraphRunner, copy_matching_tensors, supports_cuda_graphs
from mbrl.runtime.pytree import list_leaves, map_tensors, select_rows
from mbrl.runtime.user_function import DTYPE_ERROR_PATTERN, UserFunction


class Executor:
    """Runs decisions on `device`, with a tuned `model` and a bound `objective`.

    It compiles, traces and captures only within `enable_preparation`. Any other decision that the
    compiled code or the graph does not match runs eagerly.

    Attributes:
        generator: the source of all noise that is sampled on the device.
        graph_runner: captures and replays decisions, if they may run as a CUDA graph.
        needs_preparation: whether the next decision should follow `enable_preparation`.
    """

    def __init__(
        self,
        model: Model,
        planner: Planner,
        objective: Objective,
        action_mapping: ActionMapping,
        policy: UserFunction | None,
        device: torch.device,
        *,
        capture: bool | Literal["auto"],
    ) -> None:
        self.model, self.planner, self.objective = model, planner, objective
        self.action_mapping, self.policy, self.device = action_mapping, policy, device
        self._is_on_cpu = device.type == "cpu"
        self.generator = torch.Generator(device)
        self.run_iteration = CompilableFunction(run_iteration)
        self.propose_plans = CompilableFunction(propose_plans)
        self.graph_runner: CudaGraphRunner | None = None
        self._capture = capture if supports_cuda_graphs(device) else False
        self.needs_preparation, self._is_preparing = bool(self._capture), False
        self._populations = planner.populations
        self._casts = Float32Casts()
        self._noise_bank: NoiseBank | None = None
        self._initial_planner_state: PlannerState = None
        self._state_size = 0
        self._state_buffers: tuple[ControllerState, ...] = ()
        """The graph's static buffers for the states before and after its last decision."""
        self._context_structure: object = None
        """The structure of the context for which those buffers were allocated."""
        self._min_replay_seconds = math.inf

    def __getstate__(self) -> dict[str, Any]:
        """Omit the graph and its buffers, which are bound to the addresses of these tensors."""
        return vars(self) | {"graph_runner": None, "_state_buffers": (), "_context_structure": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.needs_preparation |= bool(self._capture) or self.run_iteration.lacks_code

    @property
    def is_accelerated(self) -> bool:
        """Whether decisions may run compiled or captured."""
        return self.run_iteration.compiled or bool(self._capture)

    @contextlib.contextmanager
    def enable_preparation(self) -> Iterator[int]:
        """Let decisions compile and capture, and yield the number of them that this takes."""
        if self.graph_runner is None or not self.graph_runner.captured:
            self._reset_graph()
        self._set_preparing(True)
        was_needed, self.needs_preparation = self.needs_preparation, False
        try:
            # An episode's first decision and a later one, and those that capture and time a graph.
            yield 6 if self._capture else 2
        except BaseException:
            self.needs_preparation = was_needed
            raise
        finally:
            self._set_preparing(False)

    def gains_from_compiling(self, environment_count: int) -> bool:
        """Return whether compiling speeds up decisions for `environment_count` environments."""
        planner, plan_count = self.planner, environment_count * self._populations[0]
        return (
            plan_count * self.model.particles * planner.horizon <= MAX_COMPILED_MODEL_STEPS
            and not planner.gradients
            and self.model.gains_from_compiling(plan_count)
        )

    def allocate_buffers(self, environment_count: int, seed: int) -> None:
        """Sample the noise bank and create the planner's initial state."""
        # Once a block this large is freed, glibc retains later ones, which avoids page faults.
        torch.empty(31 << 20, dtype=torch.uint8)
        planner, action_dim = self.planner, self.action_mapping.action_dim
        with torch.inference_mode(False):
            noise_bank = NoiseBank(planner, environment_count, action_dim, seed, self.device)
            if self.graph_runner and copy_matching_tensors(self._noise_bank, noise_bank):
                return
            planner_state = planner.start(environment_count, action_dim, self.device)
        require_planner_state(planner, planner_state, environment_count)
        self._noise_bank, self._initial_planner_state = noise_bank, planner_state
        self._reset_graph()

    def update_model(self, model: Model) -> None:
        """Switch to a newly tuned `model`. If possible, its weights are copied into the graph."""
        if not (
            self.graph_runner and model.overwritable and copy_matching_tensors(self.model, model)
        ):
            self.model = model
            self._reset_graph()

    def compile(self, *, warn: bool) -> None:
        """Compile in the next preparation. With `warn`, a failure to compile issues a warning."""
        for function in (self.run_iteration, self.propose_plans):
            function.compile(self.device, warn=warn)
        self.needs_preparation = True
        self._reset_graph()

    def run_decision(
        self,
        inputs: DecisionInputs,
        previous: ControllerState | None,
        rng: np.random.Generator,
        deadline: Deadline | None,
    ) -> tuple[ControllerState, Tensor]:
        """Plan once.

        Returns:
            The new state and, on the CPU, [E, A + 1]: each action followed by the best score.
        """
        assert self._noise_bank is not None
        offsets = self._noise_bank.sample_offsets(rng)
        if self.graph_runner and (
            output := self._run_graph(inputs, torch.tensor(offsets), previous, deadline)
        ):
            return output
        inputs = self.to_device(inputs)
        try:
            state, result = self._compute_decision(inputs, offsets, previous, deadline)
        except RuntimeError as error:
            state, result = self._retry_with_casts(inputs, offsets, previous, error)
        if previous is None and self._casts.objective_inputs:
            states = self.rebuild_problem(state, inputs.context).predict(state.plan[:, None])
            require_float32_resolution(
                "the objective", states.observations.numpy(force=True), ignore_constants=True
            )
        if self._is_preparing and self.graph_runner and not self._state_buffers:
            self._state_buffers = map_tensors(Tensor.clone, (state, state))
            self._context_structure = _get_structure(inputs.context)
        return state, result if result.is_cpu else result.cpu()

    def raise_planning_error(
        self,
        failed_state: ControllerState,
        context: Context,
        environment_index: int,
        model_name: str,
    ) -> NoReturn:
        """Report a decision with no finite score, and restore the state that a replay overwrote."""
        problem = self.rebuild_problem(failed_state, context)
        error = build_planning_error(problem, failed_state.plan, environment_index, model_name)
        if self._state_buffers and failed_state is self._state_buffers[1]:
            copy_matching_tensors(failed_state, self._state_buffers[0])
        raise error

    def rebuild_problem(self, state: ControllerState, context: Context) -> Problem:
        """Return the problem of the decision that had `context` and produced `state`."""
        return self._build_problem(
            state.model_state, state.model_noise, state.action_noise, self.to_device(context)
        )

    def to_device(self, tree: Any) -> Any:
        """Move a nest of tensors from the CPU to the device."""
        if self._is_on_cpu:
            return tree
        return map_tensors(lambda tensor: tensor.to(self.device), tree)

    def _retry_with_casts(
        self,
        inputs: DecisionInputs,
        offsets: list[int],
        previous: ControllerState | None,
        error: RuntimeError,
    ) -> tuple[ControllerState, Tensor]:
        """Keep the fewest casts with which a decision avoids the dtype `error`, or raise it."""
        is_float64 = any(x.dtype == torch.float64 for x in list_leaves(inputs.observation))
        if is_float64 and DTYPE_ERROR_PATTERN.search(str(error)):
            original_casts = self._casts
            for self._casts in (Float32Casts(True, False), Float32Casts(True, True)):
                with contextlib.suppress(RuntimeError):
                    return self._compute_decision(inputs, offsets, previous)
            self._casts = original_casts
        raise error

    def _compute_decision(
        self,
        inputs: DecisionInputs,
        offsets: list[int] | Tensor,
        previous: ControllerState | None,
        deadline: Deadline | None = None,
    ) -> tuple[ControllerState, Tensor]:
        model, planner, mapping = self.model, self.planner, self.action_mapping
        assert self._noise_bank is not None
        plan_shape = (planner.horizon, self._noise_bank.environment_count)

        model_state, search = filter_state(model, inputs, previous), self._initial_planner_state
        if previous is None:
            self._state_size = validate_model_state(model, planner, model_state, mapping.action_dim)
        else:
            search = mapping.scale_warm_start(planner.carry(previous.planner_state, search))
        if inputs.reset_mask is not None:
            search = select_rows(inputs.reset_mask, self._initial_planner_state, search)

        model_noise = model.draw(planner.horizon, self.generator)
        previous_noise = None if previous is None else previous.action_noise
        action_noise = mapping.sample_noise(
            plan_shape, self.generator, previous_noise, inputs.reset_mask
        )
        problem = self._build_problem(model_state, model_noise, action_noise, inputs.context)
        if self.policy is not None and planner.proposals:
            shape = (*plan_shape, planner.proposals, mapping.action_dim)
            policy_noise = torch.randn(
                shape, generator=self.generator, dtype=torch.float32, device=self.device
            )
            policy_noise[:, :, 0] = 0
            search = planner.guided(search, self.propose_plans(None, problem, policy_noise))
        for iteration, population in enumerate(self._populations):
            if iteration and deadline and not deadline.can_iterate_again():
                break
            noise = self._noise_bank.get_noise(population, offsets[iteration])
            search = self.run_iteration(population, problem, planner, search, noise, iteration)

        plan, best_score = planner.get_best(search)
        # Only a scored plan is known to satisfy constraints: the mean of two paths around an
        # obstacle hits it.
        if not self.objective.constrained:
            plan = planner.plan(search).clamp(-1, 1)
        action = mapping.to_first_action(plan, action_noise)
        state = ControllerState(model_state, model_noise, action_noise, search, plan)
        return state, torch.cat([action, best_score.unsqueeze(1)], dim=1)

    def _run_graph(
        self,
        inputs: DecisionInputs,
        offsets: Tensor,
        previous: ControllerState | None,
        deadline: Deadline | None,
    ) -> tuple[ControllerState, Tensor] | None:
        """Run the decision through `graph_runner`, or return None if that is not possible."""
        runner, (observation, action, reset_mask, context) = self.graph_runner, inputs
        if not (runner and self._state_buffers) or (previous is None and action is not None):
            return None
        if _get_structure(context) != self._context_structure:
            if (
                self._is_preparing
            ):  # The model's state may hold the context, and need other buffers.
                self._reset_graph()
            return None
        # Every decision gets an action and a mask, so that one graph serves all of them.
        if reset_mask is None:
            reset_mask = torch.full(context.time.shape, previous is None)
        if action is None:
            action = torch.zeros_like(context.previous_action)
        inputs = DecisionInputs(observation, action, reset_mask, context)
        if deadline and not deadline.has_time_for(self._min_replay_seconds):
            return None
        if not (runner.captured and runner.is_prepared_for(inputs, offsets)):
            if not self._is_preparing:
                return None
            if runner.captured:  # A new runner captures at once, where this one may back off.
                self._reset_graph()
                return None
        previous_buffer, latest_buffer = self._state_buffers
        if previous is not None and previous is not latest_buffer:
            # `previous` may share tensors with `latest_buffer`, so it is copied in two stages.
            is_copied = copy_matching_tensors(previous_buffer, previous)
            if not (is_copied and copy_matching_tensors(latest_buffer, previous_buffer)):
                return None
        start_time = time.perf_counter()
        if runner.captured:
            state, result = runner.replay_graph(inputs, offsets)
        else:
            state, result = runner(self._compute_into_buffers, inputs, offsets)
        result, seconds = result.cpu(), time.perf_counter() - start_time
        self._min_replay_seconds = (
            min(self._min_replay_seconds, seconds) if runner.captured else math.inf
        )
        if state is not latest_buffer:  # The state changes its shapes, which no graph allows.
            self.graph_runner = None
        return state, result

    def _compute_into_buffers(
        self, inputs: DecisionInputs, offsets: Tensor
    ) -> tuple[ControllerState, Tensor]:
        """Compute a decision from and into the static buffers. This function is captured."""
        previous_buffer, latest_buffer = self._state_buffers
        copy_matching_tensors(previous_buffer, latest_buffer)
        state, result = self._compute_decision(inputs, offsets, previous_buffer)
        return latest_buffer if copy_matching_tensors(latest_buffer, state) else state, result

    def _set_preparing(self, is_preparing: bool) -> None:
        self._is_preparing = is_preparing
        self.run_iteration.may_compile = self.propose_plans.may_compile = is_preparing

    def _reset_graph(self) -> None:
        """Discard any graph, and prepare a runner for a new one if capturing is worthwhile."""
        self._state_buffers, self._min_replay_seconds, self.graph_runner = (), math.inf, None
        environment_count = self._noise_bank.environment_count if self._noise_bank else 0
        plan_count = environment_count * self._populations[0]
        if self._capture and self.model.gains_from_compiling(plan_count):
            parts = (self.model, self.planner, self.objective, self.policy)
            self.graph_runner = CudaGraphRunner(
                self.device, self.generator, parts, force=self._capture is True
            )

    def _build_problem(
        self, state: State, model_noise: Any, action_noise: Tensor | None, context: Context
    ) -> Problem:
        return Problem(
            self.model,
            self.objective,
            self.action_mapping,
            self.policy,
            state,
            self._state_size,
            model_noise,
            action_noise,
            context,
            self._casts,
        )


def _get_structure(tree: Any) -> optree.PyTreeSpec:
    """Return the keys and nesting of `tree`, without its tensors."""
    return optree.tree_structure(tree)
