"""Detection of stale CUDA graphs. The CPU and the meta device stand in for a GPU."""

import datetime
import random
import time

import numpy as np
import pytest
import torch
from fixtures.systems import SWING, compute_distance_reward, integrate_action

import mbrl
from mbrl.models import RSSM, ActorCritic, Ensemble, FunctionModel
from mbrl.planners import CEM
from mbrl.runtime.capture_guard import CaptureGuard
from mbrl.runtime.user_function import UserFunction, record_calls

CPU = torch.device("cpu")
SCRIPT = """
import functools, math, types
import torch

target, step_count = 1.0, 0
gains, tensor, options = [1.0], torch.ones(3), types.SimpleNamespace(value=1)
settings = types.ModuleType("settings")
settings.weight = 1.0

def scale_input(x):
    return x * target * math.pi

class Cost(torch.nn.Linear):
    offset = 1.0
    def forward(self, x):
        y = super().forward(scale_input(x)) * gains[0] * tensor[0] * settings.weight
        return y + options.value + self.offset + self.training

def build_reward(scale):
    def set_scale(value):
        nonlocal scale
        scale = value
    return lambda x, cost, power=2: scale * cost(x) ** power, set_scale

cost = Cost(1, 1)
compute_scaled_cost, set_scale = build_reward(1.0)
reward = functools.partial(compute_scaled_cost, cost=cost.forward)
"""


def build_guard(fn, device=CPU, numpy=False, **options):
    function = UserFunction("reward function", fn, numpy)
    with record_calls() as calls:
        function.call_unchecked(torch.ones(2, 1, device=device))
    return CaptureGuard(function, calls, device, **options)


@pytest.mark.parametrize(
    ("change", "is_stale"),
    [
        ("step_count += 1; reward(torch.ones(1)); cost.weight.grad = torch.ones(1, 1)", False),
        ("tensor.mul_(2); cost.weight.data.mul_(2)", False),
        ("target = 2.0", True),
        ("gains[0] = 2.0", True),
        ("old_tensor, tensor = tensor, torch.ones(3)", True),
        ("cost.weight.data = torch.ones(1, 1)", True),
        ("options.value = 2", True),
        ("settings.weight = 2.0", True),
        ("Cost.offset = 2.0", True),
        ("cost.offset = 2.0", True),
        ("cost.eval()", True),
        ("cost.double()", True),
        ("set_scale(2.0)", True),
        ("def scale_input(x): return x", True),
        ("scale_input.__code__ = (lambda x: x).__code__", True),
    ],
)
def test_guard_detects_changes_to_what_a_function_reads(change, is_stale):
    exec(SCRIPT, script := {"__name__": "user_script"})
    guard = build_guard(script["reward"])
    assert guard.allows_capture and guard.is_current()
    exec(change, script)
    assert guard.is_current() != is_stale


HOST_ARRAY, HOST_TENSOR, RNG = np.ones(3), torch.ones(()), np.random.default_rng(0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * time.time(),
        lambda x: x * datetime.datetime.now().second,
        lambda x: x * random.random(),
        lambda x: x * np.random.normal(),  # noqa: NPY002
        lambda x: x * RNG.normal(),
        lambda x: x * torch.randn(()),
        lambda x: x * HOST_ARRAY[0],
        lambda x: x * float(HOST_ARRAY[0]),
        lambda x: x * HOST_TENSOR,
        lambda x: x * HOST_TENSOR.item(),
    ],
)
def test_guard_rejects_clocks_host_generators_and_host_arrays(fn):
    assert not build_guard(fn, torch.device("meta")).allows_capture


def test_guard_accepts_device_functions_and_rejects_numpy_unless_forced():
    assert build_guard(lambda x: x * np.pi, torch.device("meta")).allows_capture
    assert build_guard(lambda x: x).allows_capture
    assert not build_guard(lambda x: x, numpy=True).allows_capture
    assert build_guard(lambda x: x * RNG.normal(), force=True).allows_capture


def test_guard_applies_no_side_effects_and_detects_those_of_real_calls():
    log = []

    def log_input(x):
        log.append(x + 1)
        return x

    guard = build_guard(log_input)
    guard.is_current()
    assert len(log) == 1
    log_input(torch.ones(1))
    assert not (guard.allows_capture and guard.is_current())


def test_guard_detects_changed_attributes_of_built_in_parts():
    model, objective = Ensemble.for_system(SWING), mbrl.Goal(tolerance=1.0)
    parts = (model, RSSM.for_system(SWING), CEM(), 2 * objective, None)
    guard = CaptureGuard((*parts, ActorCritic(model).arguments()), {}, CPU)
    next(model.parameters()).data.add_(1)
    assert guard.allows_capture and guard.is_current()
    objective.tolerance = 2.0
    assert not guard.is_current()
    guard = CaptureGuard(parts, {}, CPU)
    model.double()
    assert not guard.is_current()


def test_guard_rejects_user_subclasses_unless_declared_or_forced():
    class CustomObjective(mbrl.Objective):
        def compute_value(self, state):
            return state[:, 0]

    class CustomPlanner(CEM):
        pass

    class CustomLayer(torch.nn.Module):
        pass

    reward = mbrl.Reward(compute_distance_reward)
    assert CaptureGuard((FunctionModel(integrate_action), reward), {}, CPU).allows_capture
    assert CaptureGuard(FunctionModel(CustomLayer().forward), {}, CPU).allows_capture
    for part in (reward + CustomObjective(), CustomPlanner(), torch.nn.Sequential(CustomLayer())):
        assert not CaptureGuard((reward, part), {}, CPU).allows_capture
        assert CaptureGuard((reward, part), {}, CPU, force=True).allows_capture
    custom = CustomObjective()
    assert not CaptureGuard(custom + mbrl.Terminal(custom.compute_value), {}, CPU).allows_capture
    CustomObjective.capturable = True
    assert CaptureGuard(reward + CustomObjective(), {}, CPU).allows_capture
