"""The public methods of `MPC`."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fixtures.systems import integrate_action, make_controller
from hypothesis import given
from hypothesis import strategies as st

import mbrl
from mbrl.models import Ensemble, FunctionModel
from mbrl.planners import CEM, ICEM

PLANNER = ICEM(horizon=3, population=30)


def test_action_type_follows_observation_type():
    actions = [
        make_controller(PLANNER).act(observation)
        for observation in (
            np.zeros(1, np.float16),
            [0],
            {"position": 0.0},
            torch.zeros(1, dtype=torch.float64, requires_grad=True),
            torch.zeros(1, dtype=torch.bfloat16),
        )
    ]
    assert [type(action) for action in actions] == [np.ndarray] * 3 + [torch.Tensor] * 2
    assert len({action.item() for action in actions}) == 1


def test_batch_plans_each_environment_separately():
    mpc = make_controller(CEM(horizon=1, iterations=6))
    assert mpc.act([[0.5], [1.5], [1.0]])[:, 0] == pytest.approx([0.5, -0.5, 0], abs=0.02)
    assert mpc.last_plan.states.shape == (3, 2, 1)
    with pytest.raises(mbrl.InputError, match="reset"):
        mpc.act([0.0])


def test_act_copies_observation_and_action():
    mpc, observation = make_controller(PLANNER), torch.zeros(1)
    action = mpc.act(observation)
    expected_plan = mpc.last_plan
    observation += 5
    action += 5
    assert torch.equal(mpc.last_plan.states, expected_plan.states)


@given(
    low=st.floats(-1e3, 1e3),
    width=st.sampled_from([0, 1e-9, 0.1, 7.3, 1e4]),
    sign=st.sampled_from([-1, 1]),
)
def test_actions_stay_inside_any_bounds(low, width, sign):
    planner = ICEM(horizon=1, population=20, spread=3)
    mpc = make_controller(planner, reward=lambda s, a, n: sign * a[:, 0], bounds=(low, low + width))
    action = float(mpc.act([0.0])[0])
    assert low <= action <= low + width
    assert action == pytest.approx(low + width * (sign > 0), rel=1e-6, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": ([0, 2], [1, 1])}, "low is above high in dimension 1"),
        ({"bounds": (0, math.inf)}, "finite"),
        ({"bounds": ([0, 0], [1, 1, 1])}, "one length"),
        ({"bounds": None}, "Pass action_bounds"),
        ({"reward": None}, "predicts no rewards"),
        ({"capture": "always"}, "capture setting"),
        ({"capture": True, "compile": False}, "not compile=False"),
        ({"precision": "half"}, "bfloat16"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"dynamics": lambda s, a: (s + a)[:, 0]}, r"shape \[30, 1\] from the dynamics"),
        ({"dynamics": lambda s, a: (s + a).numpy()}, "numpy=True"),
        ({"dynamics": lambda s, a: s.add_(a)}, "in place"),
        ({"reward": lambda s, a, n: n}, r"shape \[90\] from the reward"),
    ],
)
def test_invalid_argument_raises(options, message):
    with pytest.raises(mbrl.InputError, match=message):
        make_controller(PLANNER, **options).act([0.0])


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ([0, math.nan], r"observation\[1\] is NaN"),
        ([[0, 0], [math.inf, 0]], "environment 1 is infinite"),
        ([0, 0, 0], r"shape \[2\] .* not \[3\]"),
        ("upright", "numbers"),
        ({"position": 0, "speed": [0, 0]}, r"shape \[2\] .* not \[3\]"),
    ],
)
def test_invalid_observation_raises_and_preserves_state(observation, message):
    first, second = (mbrl.MPC(Ensemble(2, 1), PLANNER, action_bounds=(-1, 1)) for _ in range(2))
    with pytest.raises(mbrl.InputError, match=message):
        first.act(observation)
    assert first.act([0, 0]) == second.act([0, 0])


def test_planning_error_names_the_source_of_nan():
    def predict_nan(state, action):
        return state * math.nan

    with pytest.raises(mbrl.PlanningError, match="predict_nan"):
        make_controller(PLANNER, predict_nan, lambda s, a, n: (n[:, 0] > 0).float()).act([0.0])
    with pytest.raises(mbrl.PlanningError, match="objective"):
        make_controller(PLANNER, reward=lambda s, a, n: a[:, 0] * math.nan).act([0.0])


def test_numpy_functions_match_torch_functions():
    model = FunctionModel(integrate_action, numpy=True)
    reward = mbrl.Reward(lambda s, a, n: -np.square(n - 1).sum(-1), numpy=True)
    action = mbrl.MPC(model, PLANNER, reward, action_bounds=(-1, 1)).act([0.5])
    assert action == pytest.approx(make_controller(PLANNER).act([0.5]), abs=1e-5)


def test_model_rewards_stop_at_termination():
    class TerminatingModel(mbrl.Model):
        provides = frozenset({"rewards", "terminations"})

        def step(self, state, action, noise):
            terminated = state[:, 0] >= 1
            return mbrl.Step(state + 1, state + 1, torch.ones(len(state)), terminated)

    mpc = mbrl.MPC(TerminatingModel(), CEM(horizon=5), action_bounds=(-1, 1))
    mpc.act([0.0])
    assert mpc.last_plan.score == 2


@pytest.mark.parametrize("is_learned", [False, True])
def test_compiled_actions_match_eager_without_recompiling(is_learned):
    model = (
        Ensemble(1, 1, hidden=(8,), particles=10) if is_learned else FunctionModel(integrate_action)
    )
    planner = (
        CEM(horizon=2, population=16, elites=4) if is_learned else ICEM(horizon=2, iterations=2)
    )
    options = {"action_bounds": (-1, 2), "precision": "float32"}
    objective = mbrl.Reward(lambda x, u, y, context: -(y[:, 0] - context["target"]).square())
    compiled, eager = (
        mbrl.MPC(model, planner, objective, compile=flag, **options) for flag in (True, False)
    )
    compiled.warmup(np.zeros((2, 1)), context={"target": 0.0})
    function = compiled._executor.run_iteration
    run_compiled, results = function._run_compiled, []

    def record_result(*arguments):
        results.append(run_compiled(*arguments))
        return results[-1]

    function._run_compiled = record_result
    for step in range(4):
        if is_learned:
            model.load_state_dict(Ensemble(1, 1, hidden=(8,), seed=step).state_dict())
        for mpc in (compiled, eager):
            mpc.reset([step == 2, False])
        observation = np.array([[0.3], [step / 3]])
        context = {"target": step / 2 if step % 2 else np.array([1.0, -step])}
        expected = eager.act(observation, context=context)
        assert compiled.act(observation, context=context) == pytest.approx(expected, abs=1e-4)
    assert results and all(result is not None for result in results)  # None would run eagerly.
    assert compiled.compiled
    assert not eager.compiled


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )


def test_act_needs_no_compiler_mujoco_or_matplotlib(tmp_path):
    code = """
import sys
from fixtures.systems import make_controller
from mbrl.planners import CEM
mpc = make_controller(CEM(horizon=1, iterations=6), compile=True)
print(round(mpc.act([0.5]).item(), 1), mpc.compiled, {"mujoco", "matplotlib"} & set(sys.modules))
"""
    result = run_python(code, CXX=str(tmp_path / "none"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    assert result.stdout.strip() == "0.5 False set()"
    assert "uncompiled" in result.stderr
