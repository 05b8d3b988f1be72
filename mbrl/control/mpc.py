"""The model-predictive control loop: observe, plan, act."""

import contextlib
import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from mbrl.control.action_space import build_action_mapping
from mbrl.control.compatibility import require_compatible_parts, require_decision_size
from mbrl.control.context_values import read_context_values, reject_missing_key
from mbrl.control.deadline import Deadline
from mbrl.control.decision_inputs import Decision, GoalResolver, build_inputs
from mbrl.control.executor import Executor
from mbrl.control.goal_tracker import GoalState, Subgoals
from mbrl.control.model_tracker import ModelTracker
from mbrl.control.planning_step import (
    Plan,
    Policy,
    evaluate_plan,
)
from mbrl.errors import InputError
from mbrl.inputs import count_rows, read_batch, read_device, read_mask, read_spread
from mbrl.model import PRECISIONS, InferenceOptions, Model, Precision
from mbrl.objectives.base import Objective
from mbrl.objectives.terms import Reward
from mbrl.planner import INFEASIBLE, Planner
from mbrl.runtime.pytree import map_tensors
from mbrl.runtime.user_function import UserFunction
from mbrl.runtime.user_modules import find_stateful_modules, freeze_buffers
from mbrl.spaces import Array, Categories
from mbrl.validation import require_choice, require_count


@contextlib.contextmanager
def _disable_inference_and_gradients() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


class MPC:
    """Controls one environment or a batch by model-predictive control.

    Only `warmup` and the first `act` compile or capture. A later decision that their results do not
    match, as after a change to a Python value that a function reads, runs eagerly.

    A controller can be deep-copied or pickled at any time, if its functions can. Compiled code is
    not pickled, and CUDA graphs are not copied: the copy's first `act` builds them again.

    Args:
        model: predicts the effect of actions.
        planner: optimizes the action sequences.
        objective: scores predicted trajectories; by default the model's own rewards.
        action_bounds: `(low, high)` of continuous actions, unless the model's spec has them.
        action_categories: the number of discrete actions, or a list with one number for each
            variable of a multi-discrete action, unless the model's spec has them. The model and
            the objective receive such actions as concatenated one-hot vectors.
        policy: `policy(features [B, F], noise [B, A]) -> action [B, A]`, whose plans initialize
            the search. For discrete actions it returns one-hot vectors or logits.
        subgoals: selects intermediate goals on the path to a distant one, as in
            `GoalGuide.arguments()`.
        spread: [S], the scale of each observation feature in a goal; by default the model's.
        seed: the seed of all of the controller's random numbers.
        device: where planning runs.
        compile: whether to use `torch.compile`. `"auto"` compiles in `warmup` where that speeds
            decisions up, and `True` also in the first `act`. `False` also disables `capture`.
        capture: whether a GPU replays decisions as a CUDA graph. `"auto"` captures built-in parts,
            and users' functions whose Python values torch's guards cover. `True` captures any
            function, and freezes the Python values that it reads.
        precision: of a learned model's matrix products. `"auto"` is bfloat16 where the processor
            supports it natively and the fitted model is as accurate with it.
        deadline: seconds. `act` starts no iteration that would end later, and returns the best
            plan so far. Call `warmup` first.

    Attributes:
        infeasible_decisions: the number of decisions in which an environment had no plan that
            satisfied the constraints.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        model: Model,
        planner: Planner,
        objective: Objective | None = None,
        *,
        action_bounds: Any = None,
        action_categories: Any = None,
        policy: Policy | None = None,
        subgoals: Subgoals | None = None,
        spread: Any = None,
        seed: int = 0,
        device: str | torch.device = "cpu",
        compile: bool | Literal["auto"] = "auto",
        capture: bool | Literal["auto"] = "auto",
        precision: Precision = "auto",
        deadline: float | None = None,
    ) -> None:
        objective = Reward() if objective is None else objective
        require_compatible_parts(model, planner, objective, has_policy=policy is not None)
        require_choice("compile setting", compile, ("auto", True, False))
        require_choice("capture setting", capture, ("auto", True, False))
        require_choice("precision", precision, PRECISIONS)
        if capture is True and compile is False:
            raise InputError("capture=True needs compile='auto' or True, not compile=False.")
        if spread is not None and not model.decodes:
            raise InputError(f"spread scales observation features, and {model.name} predicts none.")

        self.model, self.planner, self.objective = model, planner, objective
        self.policy, self.subgoals = policy, subgoals
        self.device = device = read_device(device)
        self.infeasible_decisions = 0
        self._action_mapping = build_action_mapping(model, action_bounds, action_categories, device)
        self._require_size(1)
        options = InferenceOptions(device, precision, objective.needs, planner.gradients)
        self._model_tracker = ModelTracker(model, options)
        self._stateful_modules = find_stateful_modules(model, objective, policy, subgoals)
        self._executor = Executor(
            self._model_tracker.tune_model(),
            planner,
            objective.bound(model.spec if model.decodes else None, device),
            self._action_mapping,
            None if policy is None else UserFunction("policy", policy, input_count=2),
            device,
            capture=False if compile is False else capture,
        )
        if compile is True:
            self._executor.compile(warn=True)
        observation_std = None if spread is None else read_spread(spread, model.spec).to(device)
        self._goal_resolver = GoalResolver(self._executor, subgoals, observation_std)
        self._deadline = None if deadline is None else Deadline(deadline, device)
        self._is_compilation_undecided = compile == "auto"
        self._has_decided, self._environment_count = False, 0
        self._last_decision: Decision | None = None
        self._reset_mask: Tensor | None = None
        self._seed = seed
        self.reset(seed=seed)

    @torch.inference_mode(False)  # Gradients cannot pass through inference tensors.
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    @property
    def action_repeat(self) -> int:
        """The number of environment steps for which each action must be applied."""
        return self.model.spec.action_repeat if self.model.spec else 1

    @property
    def action_categories(self) -> Categories | None:
        """The categories of discrete actions, or None for continuous ones."""
        return self._action_mapping.categories

    @property
    def precision(self) -> str:
        """The precision of the model's large matrix products, with `"auto"` resolved."""
        return self._refresh_model().precision

    @property
    def compiled(self) -> bool:
        """Whether iterations run through `torch.compile` where its guards hold."""
        return self._executor.run_iteration.compiled

    @property
    def captured(self) -> bool:
        """Whether decisions are replayed as one CUDA graph."""
        return bool(self._executor.graph_runner and self._executor.graph_runner.captured)

    @property
    def missed_deadlines(self) -> int:
        """The number of decisions that took longer than `deadline`."""
        return self._deadline.missed_count if self._deadline else 0

    @property
    def last_plan(self) -> Plan | None:
        """The plan of the last action. Each access costs one rollout."""
        if (decision := self._last_decision) is None:
            return None
        problem = self._executor.rebuild_problem(decision.state, decision.context)
        with freeze_buffers(self._stateful_modules):
            return evaluate_plan(problem, decision.state.plan, decision.is_batched)

    @property
    def last_aim(self) -> GoalState | None:
        """The waypoint and the subgoal of the last action, each with an E axis."""
        return self._last_decision.goal_state if self._last_decision else None

    def act(
        self,
        observation: Any,
        goal: Any = None,
        previous_action: Any = None,
        context: Mapping[str, Any] | None = None,
    ) -> Any:
        """Plan from `observation`, and return the plan's first action.

        Args:
            observation: a vector [S], a uint8 image [height, width, channels] or a nested dict of
                these; for a batch of environments, each with a leading E axis.
            goal: the values of a `Goal`'s features in their order, an observation, a dict of
                features by name, or `Waypoints` of these.
            previous_action: the action that was applied since the last call, if it is not the one
                that the call returned.
            context: a nested dict of numbers and arrays for this decision, which the objective,
                the model and the policy may read. For a batch, a number is shared, and an array
                needs a leading axis of length E or 1. With other keys, shapes or dtypes than
                in `warmup`, the decision runs eagerly.

        Returns:
            The action [A], or [E, A] for a batch: a tensor if `observation` is one, and otherwise
            an array. Discrete actions are integers [] or [E], and multi-discrete ones are integers
            [variables] or [E, variables].

        Raises:
            PlanningError: if no plan has a finite score.
        """
        executor, mapping = self._executor, self._action_mapping
        if executor.needs_preparation:
            self._prepare_execution(observation, goal, context)
        if deadline := self._deadline:
            deadline.start()
        self._refresh_model()
        # Inference mode speeds up small operations. The first decision runs without it, to detect
        # a function that changes its inputs. Gradients, compiled code and graphs cannot use it.
        use_inference_mode = self._has_decided and not (
            self.planner.gradients or executor.run_iteration.compiled or executor.graph_runner
        )
        mode = torch.inference_mode() if use_inference_mode else _disable_inference_and_gradients()
        try:
            with mode, freeze_buffers(self._stateful_modules):
                actions, is_batched = self._run_decision(
                    observation, goal, previous_action, context
                )
        except KeyError as error:
            reject_missing_key(error, context)
            raise
        action: Any = actions if is_batched else actions[0]
        if isinstance(observation, Tensor):
            action = mapping.to_tensor(action, observation)
        else:
            action = mapping.to_array(action)
        if deadline:
            deadline.stop_timing()
        return action

    def reset(self, mask: Any = None, *, seed: int | None = None) -> None:
        """Begin a new episode.

        Args:
            mask: [E], bool: the environments to reset. Without it, all are reset and the random
                generators restart, so that later actions depend only on the seed and the inputs.
            seed: replaces the controller's seed. It cannot be combined with `mask`.
        """
        if mask is None:
            if seed is not None:
                require_count(0, seed=seed)
                if seed != self._seed and self._environment_count:  # Too slow for the next `act`.
                    self._executor.allocate_buffers(self._environment_count, int(seed))
                self._seed = int(seed)
            self._rng = np.random.default_rng([self._seed, 1])
            self._executor.generator.manual_seed(self._seed)
            self._last_decision = self._reset_mask = None
        elif seed is not None:
            raise InputError("The environments share one seed: pass either a mask or a seed.")
        elif self._last_decision is not None:
            flags = read_mask(mask, len(self._last_decision.action)).cpu()
            self._reset_mask = flags if self._reset_mask is None else flags | self._reset_mask

    def warmup(
        self, observation: Any, goal: Any = None, context: Mapping[str, Any] | None = None
    ) -> None:
        """Compile, capture and allocate now, so that no later `act` stalls. It ends with a reset.

        Args:
            observation, goal, context: examples with the keys, shapes and dtypes of later calls.
        """
        if self._is_compilation_undecided:
            environment_count = count_rows(read_batch(observation, self.model.spec)[0])
            self._refresh_model()
            if self._executor.gains_from_compiling(environment_count):
                self._executor.compile(warn=False)
            self._is_compilation_undecided = False
        self.reset()
        self._prepare_execution(observation, goal, context)

    def schedule_warmup(self) -> None:
        """Let the next `act` update the compiled code and the graph, with no reset.

        That call may take seconds. Use it after a fit, in a loop with no real-time requirement.
        """
        self._executor.needs_preparation = self._executor.is_accelerated

    def _run_decision(
        self, observation: Any, goal: Any, applied_action: Any, context: Mapping[str, Any] | None
    ) -> tuple[Array, bool]:
        """Plan and record a decision. Return its actions [E, A], and whether the call has E."""
        executor, mapping, previous = self._executor, self._action_mapping, self._last_decision
        if previous is None or self._reset_mask is not None:
            self._model_tracker.select_state_dtype(
                executor.model, observation, context, mapping, is_partial_reset=previous is not None
            )
        dtype = self._model_tracker.state_dtype
        observations, is_batched = read_batch(observation, self.model.spec, dtype)
        count = count_rows(observations)
        values = (
            {} if context is None else read_context_values(context, count, is_batched, dtype=dtype)
        )
        if count != self._environment_count:
            self._allocate_buffers(count)
        if applied_action is not None:
            applied_action = mapping.read_actions("previous_action", applied_action, count)
        shape, goal_state = (count, mapping.action_dim), None
        inputs = build_inputs(
            observations, applied_action, values, previous, self._reset_mask, shape
        )
        if goal is not None or self._goal_resolver.needs_goal:
            inputs, goal_state = self._goal_resolver.add_goal(inputs, previous, goal, dtype)
        previous_state = previous.state if previous else None
        state, result = executor.run_decision(inputs, previous_state, self._rng, self._deadline)
        result_array = result.numpy()
        best_scores = result_array[:, -1]
        if not (min_score := best_scores.min()) > -math.inf:
            executor.raise_planning_error(
                state, inputs.context, int(best_scores.argmin()), self.model.name
            )
        if self.objective.constrained and min_score < INFEASIBLE:
            self.infeasible_decisions += 1
            message = "No plan meets the constraints, so the one that violates them least is used."
            warnings.warn(message, stacklevel=3)
        actions = result_array[:, :-1].astype(np.float32)
        self._last_decision = Decision(
            state, inputs.context, torch.from_numpy(actions), goal_state, is_batched
        )
        self._reset_mask, self._has_decided = None, True
        return actions, is_batched

    def _prepare_execution(
        self, observation: Any, goal: Any, context: Mapping[str, Any] | None
    ) -> None:
        """Run decisions that may compile and capture, and then restore the episode's state."""
        executor, decision = self._executor, self._last_decision
        if decision is not None:
            self._require_environment_count(count_rows(read_batch(observation, self.model.spec)[0]))
            if executor.graph_runner:  # The next replay overwrites the state's tensors.
                decision = decision._replace(state=map_tensors(Tensor.clone, decision.state))
        saved = self._reset_mask, self._rng, self._deadline, self.infeasible_decisions
        generator_state, self._deadline = executor.generator.get_state(), None
        self.reset()
        try:
            with executor.enable_preparation() as decision_count:
                for _ in range(decision_count):
                    self.act(observation, goal, context=context)
        finally:
            self._reset_mask, self._rng, self._deadline, self.infeasible_decisions = saved
            self._last_decision = decision
            executor.generator.set_state(generator_state)

    def _require_environment_count(self, environment_count: int) -> None:
        if self._last_decision is not None and environment_count != self._environment_count:
            raise InputError(
                f"Got {environment_count} observations after {self._environment_count}. "
                "Call reset() before changing the number of environments."
            )

    def _allocate_buffers(self, environment_count: int) -> None:
        self._require_environment_count(environment_count)
        self._require_size(environment_count)
        self._executor.allocate_buffers(environment_count, self._seed)
        self._environment_count = environment_count

    def _require_size(self, environment_count: int) -> None:
        """Check the sizes that are known without a state. The first decision checks the state's."""
        model, action_dim = self.model, self._action_mapping.action_dim
        feature_count = model.spec.observation_dim if model.spec else 1
        require_decision_size(
            self.planner, environment_count, model.particles, feature_count, action_dim
        )

    def _refresh_model(self) -> Model:
        """Return the tuned model, after tuning it again if the weights have changed."""
        if self._model_tracker.is_stale():
            require_compatible_parts(
                self.model, self.planner, self.objective, has_policy=self.policy is not None
            )
            self._executor.update_model(self._model_tracker.tune_model())
            self._goal_resolver.clear_cache()
        return self._executor.model
