"""Conformance checks that every planner must pass, whether built in or user-defined.

    from mbrl import battery

    battery.check_planner(MyPlanner())

Each check raises an AssertionError that describes the failure. `CHECKS` lists them, for pytest.
"""

import contextlib
import math
import random
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mbrl.control.mpc import MPC
from mbrl.errors import PlanningError
from mbrl.model import Model, Step
from mbrl.objectives.base import Objective
from mbrl.objectives.terms import Reward
from mbrl.planner import Planner

CHECKS: list[Callable[[Planner], None]] = []


def check_planner(planner: Planner) -> None:
    """Run all of `CHECKS` on `planner`, with continuous actions.

    Args:
        planner: the checks replace its horizon, and some its population.

    Raises:
        AssertionError: if it fails one of them.
    """
    for check in CHECKS:
        check(planner)


def _register_check(check: Callable[[Planner], None]) -> Callable[[Planner], None]:
    CHECKS.append(check)
    return check


def _assert_true(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


class _Integrator(Model):
    """Adds the action to the state, and records the actions that it receives."""

    def __init__(self) -> None:
        self.actions: list[Tensor] = []

    def step(self, state: Tensor, action: Tensor, noise: Tensor | None) -> Step:
        self.actions.append(action.detach())
        return Step(state + action, state + action)


def _compute_target_reward(state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
    return -(next_state - 2).square().sum(-1) - 1


def _build_controller(
    planner: Planner,
    reward: Callable[..., Tensor] | Objective = _compute_target_reward,
    bounds: Any = (-1, 1),
    horizon: int = 4,
    seed: int = 0,
) -> Any:
    objective = reward if isinstance(reward, Objective) else Reward(reward)
    planner = replace(planner, horizon=horizon)
    return MPC(_Integrator(), planner, objective, action_bounds=bounds, seed=seed)


def _run_episode(mpc: MPC, start: Any, step_count: int) -> Any:
    """Control the integrator from `start`, and return the actions [step_count, ...]."""
    state, actions = np.array(start, float), []
    for _ in range(step_count):
        actions.append(mpc.act(state))
        state = state + actions[-1]
    return np.array(actions)


@_register_check
def check_target_is_reached(planner: Planner) -> None:
    for horizon in (1, 2, 3):
        position = _run_episode(_build_controller(planner, horizon=horizon), [0], 8).sum()
        _assert_true(
            abs(position - 2) < 0.5,
            f"With horizon {horizon} it ended at {position:.2f}, not near 2.",
        )


@_register_check
def check_non_finite_scores_rank_last(planner: Planner) -> None:
    for score in (math.nan, math.inf, -math.inf):

        def compute_reward(
            state: Tensor, action: Tensor, _: Tensor, score: float = score
        ) -> Tensor:
            return (action[:, 0] - 5).where(action[:, 0] < 0.2, score)

        mpc = _build_controller(planner, compute_reward, horizon=1)
        for _ in range(3):
            action = mpc.act([0])[0]
            _assert_true(action < 0.2, f"It chose the action {action}, which scores {score}.")


@_register_check
def check_all_nan_scores_raise(planner: Planner) -> None:
    with contextlib.suppress(PlanningError):
        action = _build_controller(planner, lambda state, action, _: action[:, 0] * math.nan).act(
            [0]
        )
        _assert_true(False, f"It returned {action} though every score was NaN.")


@_register_check
def check_actions_are_in_bounds(planner: Planner) -> None:
    low, high = np.array([-3, 0.1, 0.25]), np.array([0.5, 0.3, 0.25])
    mpc = _build_controller(planner, bounds=(low, high))
    executed = _run_episode(mpc, [0, 0, 9], 3)
    for actions in (executed, torch.cat(mpc.model.actions).numpy()):
        _assert_true(((low <= actions) & (actions <= high)).all(), "An action left the bounds.")


@_register_check
def check_both_bounds_are_reached(planner: Planner) -> None:
    for sign, bound in ((-1, 2), (1, 5)):
        mpc = _build_controller(planner, lambda s, a, _, sign=sign: 100 * sign * a[:, 0], (2, 5), 1)
        action = _run_episode(mpc, [0], 8)[-1, 0]
        _assert_true(
            abs(action - bound) < 0.1, f"The best action is {bound}, but it chose {action}."
        )


@_register_check
def check_reset_clears_state(planner: Planner) -> None:
    mpc = _build_controller(planner)
    _run_episode(mpc, [9], 3)
    mpc.reset()
    is_equal = np.array_equal(
        _run_episode(mpc, [0], 3), _run_episode(_build_controller(planner), [0], 3)
    )
    _assert_true(is_equal, "After a reset, its actions differ from those of a new controller.")


@_register_check
def check_masked_reset(planner: Planner) -> None:
    def collect_actions(first_start: float, should_reset: bool) -> Any:
        mpc = _build_controller(planner)
        _run_episode(mpc, [[first_start], [-3]], 2)
        mpc.reset([should_reset, False])
        return _run_episode(mpc, [[1.5], [1.5]], 2)

    after_reset, without_reset = collect_actions(9, True), collect_actions(9, False)
    is_independent = np.array_equal(after_reset, collect_actions(-9, True))
    _assert_true(is_independent, "A reset environment's actions depend on its previous episode.")
    is_unchanged = np.array_equal(after_reset[:, 1], without_reset[:, 1])
    _assert_true(is_unchanged, "A masked reset changed the actions of another environment.")


@_register_check
def check_small_populations(planner: Planner) -> None:
    variants = [replace(planner, population=population) for population in (1, 2, 7, 31)]
    if "elites" in {field.name for field in fields(planner)}:
        variants.append(replace(planner, elites=1))  # type: ignore[call-arg]
    for variant in variants:
        for reward in (_compute_target_reward, lambda state, action, _: 0 * action[:, 0]):
            actions = _run_episode(_build_controller(variant, reward, (-np.ones(2), 1)), [0, 0], 3)
            _assert_true(np.isfinite(actions).all(), f"{variant} returned {actions}.")


@_register_check
def check_budget(planner: Planner) -> None:
    for budget in (planner.budget, 47 + planner.iterations):
        mpc = _build_controller(planner.with_budget(budget), horizon=1)
        mpc.act([0])
        mpc.model.actions.clear()
        mpc.act([0])
        row_count = sum(map(len, mpc.model.actions))
        _assert_true(
            row_count == mpc.planner.budget <= budget,
            f"With horizon 1 it predicted {row_count} steps, but its `budget` is "
            f"{mpc.planner.budget} and the limit is {budget}.",
        )


@_register_check
def check_reported_plan(planner: Planner) -> None:
    mpc = _build_controller(planner, bounds=(-0.5, 2))
    action, plan = mpc.act(torch.ones(1)), mpc.last_plan
    states = 1 + plan.actions.cumsum(0)
    _assert_true(torch.equal(action, plan.actions[0]), "The action is not the plan's first.")
    _assert_true(torch.allclose(plan.states[1:], states, atol=1e-5), "The plan's states are wrong.")
    score = _compute_target_reward(states, plan.actions, states).sum()
    _assert_true(torch.allclose(plan.score, score), "The plan's score is wrong.")


@_register_check
def check_rewards_stop_at_termination(planner: Planner) -> None:
    # The reward is highest at -0.5, except for a large one after the termination at 0.3.
    def compute_reward(state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
        return 1 - (next_state[:, 0] + 0.5).square() + 100 * (state[:, 0] > 0.3)

    objective = Reward(compute_reward).until(lambda state: state[:, 0] > 0.3)
    action = _build_controller(planner, objective, horizon=2).act([0])[0]
    _assert_true(action < 0.3, f"It chose {action}, for rewards that come after the termination.")


@_register_check
def check_seeding(planner: Planner) -> None:
    def get_global_rng_states() -> Any:
        numpy_state: Any = np.random.get_state()  # noqa: NPY002
        return (
            torch.get_rng_state().tolist(),
            numpy_state[1].tolist(),
            numpy_state[2],
            random.getstate(),
        )

    states = get_global_rng_states()
    actions, repeated, reseeded = (
        _run_episode(_build_controller(planner, seed=s), [1.5], 3) for s in (1, 1, 2)
    )
    _assert_true(np.array_equal(actions, repeated), "The same seed gave different actions.")
    _assert_true(not np.array_equal(actions, reseeded), "A different seed gave the same actions.")
    _assert_true(get_global_rng_states() == states, "It sampled from a global random generator.")
