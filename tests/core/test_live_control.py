"""A running controller compiles nothing, creates no garbage, and can be copied."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from fixtures.systems import CONTROLLERS, make_controller

import mbrl
from mbrl.control import executor
from mbrl.planners import CEM, ICEM, RandomShooting


class SetpointReward:
    def __init__(self):
        self.setpoint = 0.5

    def __call__(self, state, action, next_state):
        return -(next_state[:, 0] - self.setpoint).square()


@pytest.fixture
def graph_calls(monkeypatch):
    """Replace Inductor by a backend that lists the number of calls of each graph."""
    counts, compile_function = [], torch.compile

    def build_counter(graph, inputs):
        index = len(counts)
        counts.append(0)

        def call_graph(*arguments):
            counts[index] += 1
            return graph(*arguments)

        return call_graph

    def compile_with_counter(fn, options, **settings):
        return compile_function(fn, backend=build_counter, **settings)

    monkeypatch.setattr(torch, "compile", compile_with_counter)
    return counts


def test_changes_after_the_first_call_run_eagerly_with_the_new_values(graph_calls):
    reward = SetpointReward()
    mpc = make_controller(RandomShooting(horizon=1), reward=reward, compile=True)
    assert mpc.act([0.0]) == pytest.approx(0.5, abs=0.03)
    graph_count, call_count = len(graph_calls), sum(graph_calls)
    mpc.act([0.0])
    mpc.reset([True])
    mpc.act([0.0], previous_action=[0.1])
    assert sum(graph_calls) == call_count + 2

    reward.setpoint = -0.25
    assert mpc.act([0.0]) == pytest.approx(-0.25, abs=0.03)
    mpc.reset()
    assert mpc.act([[0.0], [0.5]])[:, 0] == pytest.approx([-0.25, -0.75], abs=0.03)
    assert (len(graph_calls), sum(graph_calls)) == (graph_count, call_count + 2)

    mpc.warmup([0.0])
    call_count = sum(graph_calls)
    assert mpc.act([0.0]) == pytest.approx(-0.25, abs=0.03)
    assert sum(graph_calls) == call_count + 1


def test_copies_of_a_compiled_controller_run_compiled(graph_calls):
    mpc = make_controller(CEM(horizon=1, iterations=1), deadline=60)
    mpc.act([0.0])
    assert not graph_calls
    mpc.warmup([0.0])
    mpc.act([0.2])
    graph_count, call_count = len(graph_calls), sum(graph_calls)
    clone, unpickled = copy.deepcopy(mpc), pickle.loads(pickle.dumps(mpc))
    expected = mpc.act([0.4])
    assert clone.act([0.4]) == expected
    assert (len(graph_calls), sum(graph_calls)) == (graph_count, call_count + 2)
    assert unpickled.act([0.4]) == expected
    assert len(graph_calls) > graph_count
    mpc.schedule_warmup()
    assert mpc.act([0.7]) == clone.act([0.7]) == unpickled.act([0.7])


@pytest.mark.parametrize("name", CONTROLLERS)
def test_copy_continues_the_episode(name):
    mpc = CONTROLLERS[name]("cpu")
    goal = mbrl.Waypoints([0, 0], [1, 1]) if "goal" in mpc.objective.needs else None
    for _ in range(2):
        mpc.act(np.zeros((2, 2)), goal)
    mpc.reset([True, False])
    with torch.inference_mode():
        clones = [copy.deepcopy(mpc)]
    if hasattr(mpc.model, "fit"):  # The other controllers have lambdas, which pickle rejects.
        clones.append(pickle.loads(pickle.dumps(mpc)))
    for observation in np.random.default_rng(0).normal(size=(2, 2, 2)):
        expected = mpc.act(observation, goal)
        for clone in clones:
            np.testing.assert_array_equal(clone.act(observation, goal), expected)


def test_act_after_a_seeded_reset_samples_no_noise_bank(monkeypatch):
    mpc = make_controller(ICEM(horizon=2))
    expected = make_controller(ICEM(horizon=2), seed=3).act([0.5])
    mpc.act([0.5])
    mpc.reset(seed=3)
    monkeypatch.delattr(executor, "NoiseBank")
    assert mpc.act([0.5]) == expected


@pytest.mark.parametrize("name", ["ensemble", "value"])
def test_act_creates_no_cycles_and_retains_no_objects(name):
    mpc = CONTROLLERS[name]("cpu")
    goal = [0, 0] if "goal" in mpc.objective.needs else None
    counts = []
    gc.disable()  # New objects then stay in the youngest generation.
    try:
        gc.collect(0)
        for _ in range(15):
            mpc.act([0.1, 0.2], goal)
            counts.append(len(gc.get_objects(0)))
    finally:
        gc.enable()
    assert counts[-1] - counts[-11] < 10
