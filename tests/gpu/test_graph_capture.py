"""CUDA graphs against uncaptured execution, with the same noise.

Without a GPU, a `FakeGraph` that records the CPU's operations takes the place of the graph.
"""

import copy
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from fixtures.systems import (
    CONTROLLERS,
    SWING,
    Hairpin,
    compute_distance_reward,
    make_controller,
    make_swing_episodes,
    run_decisions,
)
from torch.utils._python_dispatch import TorchDispatchMode

import mbrl
from mbrl import experiments
from mbrl.models import (
    RSSM,
    ActorCritic,
    Ensemble,
    GoalGuide,
    Novelty,
    RecurrentModel,
    Trainable,
    ValueLatent,
)
from mbrl.planners import CEM, ICEM
from mbrl.runtime import cuda_graph
from mbrl.runtime.cuda_graph import CudaGraphRunner
from mbrl.runtime.pytree import list_leaves
from mbrl.runtime.user_function import UserFunction

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GPU = torch.empty(0, device=DEVICE).device
PLANNER = CEM(horizon=1, iterations=6)
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


class FakeGraph(TorchDispatchMode):
    """Replays the same operations on the same memory, and allows no transfer to or from a host."""

    def __init__(self):
        super().__init__()
        self.operations, self.is_first_replay = [], True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.__name__.startswith(("_local_scalar_dense", "item", "is_nonzero", "nonzero")):
            raise RuntimeError("A graph cannot synchronize to read a value.")
        if operation.__name__.startswith("lift_fresh") and args[0].ndim:
            raise RuntimeError("A graph cannot copy from the host.")
        result = operation(*args, **(kwargs or {}))
        if operation.namespace == "aten":
            self.operations.append((operation, args, kwargs or {}, result))
        return result

    @torch.inference_mode()
    def replay(self):
        for operation, args, kwargs, result in () if self.is_first_replay else self.operations:
            new_result = operation(*args, **kwargs)
            for old, new in zip(list_leaves(result), list_leaves(new_result), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        self.is_first_replay = False


@pytest.fixture(autouse=True)
def install_fake_graph(monkeypatch):
    def capture_graph(runner, call):
        with FakeGraph() as graph:
            return graph, call()

    if DEVICE == "cpu":
        for module in ("runtime.cuda_graph", "control.executor"):
            monkeypatch.setattr(f"mbrl.{module}.supports_cuda_graphs", lambda device: True)
        monkeypatch.setattr(CudaGraphRunner, "_capture_graph", capture_graph)


@pytest.fixture
def capture_errors(install_fake_graph, monkeypatch):
    """Collect the error, or None, of each attempt to capture a graph."""
    attempts, capture = [], CudaGraphRunner._capture_graph

    def record_attempt(*arguments):
        attempts.append(None)
        try:
            return capture(*arguments)
        except Exception as error:
            attempts[-1] = error
            raise

    monkeypatch.setattr(CudaGraphRunner, "_capture_graph", record_attempt)
    return attempts


@pytest.mark.parametrize("name", CONTROLLERS)
def test_graph_stays_valid_across_weights_goals_and_resets(name, capture_errors):
    uncaptured, captured = CONTROLLERS[name](DEVICE, compile=False), CONTROLLERS[name](DEVICE)
    graphs = []
    actual = run_decisions(
        captured, lambda step: graphs.append(captured._executor.graph_runner._graph)
    )
    assert not any(capture_errors)
    assert graphs[4] is not None and all(graph is graphs[4] for graph in graphs[4:])
    assert np.array(actual) == pytest.approx(
        np.array(run_decisions(uncaptured)), rel=1e-4, abs=1e-4
    )
    assert not uncaptured.captured


@needs_gpu
@pytest.mark.parametrize("name", ["ensemble", "recurrent"])
def test_compiled_iterations_are_captured(name, capture_errors):
    uncaptured, captured = CONTROLLERS[name](DEVICE, compile=False), CONTROLLERS[name](DEVICE)
    captured.warmup(np.zeros((3, 2)), [0, 0] if name == "ensemble" else None)
    assert not any(capture_errors) and captured.captured
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = run_decisions(captured)
    assert captured.compiled
    assert np.array(actual) == pytest.approx(
        np.array(run_decisions(uncaptured)), rel=1e-3, abs=1e-3
    )


def test_new_python_value_runs_uncaptured_until_the_next_warmup(capture_errors, monkeypatch):
    build_guard = Mock(wraps=cuda_graph.CaptureGuard)
    monkeypatch.setattr(cuda_graph, "CaptureGuard", build_guard)
    mpc = make_controller(
        PLANNER, reward=lambda x, u, y: -(y[:, 0] - target).square(), device=DEVICE
    )
    for target in (0.5, -0.5, 0.5, -0.25):
        assert [mpc.act([0.0]).item() for _ in range(3)] == pytest.approx([target] * 3, abs=0.03)
        assert (capture_errors, build_guard.call_count) == ([None], 1)
    mpc.schedule_warmup()
    assert mpc.act([0.0]).item() == pytest.approx(target, abs=0.03)
    assert (capture_errors, build_guard.call_count) == ([None, None], 2)
    mpc.reset()
    for _ in range(4):
        assert mpc.act([[0.0], [0.5]])[:, 0] == pytest.approx([-0.25, -0.75], abs=0.03)
    assert (capture_errors, build_guard.call_count) == ([None, None], 2)


def test_copy_of_a_captured_controller_continues_the_episode():
    mpc = CONTROLLERS["recurrent"](DEVICE)
    mpc.act([0.1, 0.2])
    clone = copy.deepcopy(mpc)
    for x in (0.3, -0.2, 0.5):
        assert clone.act([x, x]) == pytest.approx(mpc.act([x, x]), abs=1e-5)
    assert clone.captured and mpc.captured


def test_value_that_changes_at_every_call_is_traced_rarely(monkeypatch):
    build_guard = Mock(wraps=cuda_graph.CaptureGuard)
    monkeypatch.setattr(cuda_graph, "CaptureGuard", build_guard)
    runner = CudaGraphRunner(GPU)
    add_offset = UserFunction("function", lambda x: x + offset)
    for offset in range(32):
        assert runner(lambda x: add_offset((1,), x), torch.ones(1)).item() == 1 + offset
    assert build_guard.call_count == 6  # The first call, and then after waits of 0, 1, 3, 7, 15.


@pytest.mark.parametrize("compile", [pytest.param(True, marks=needs_gpu), "auto"])
def test_graph_follows_context_values_and_closure_variables(compile, capture_errors):
    mpc = make_controller(
        PLANNER,
        lambda x, u, context: x + u + context["drift"][:, None],
        lambda x, u, y, context: -(y[:, 0] - sign * context["target"]).square(),
        device=DEVICE,
        compile=compile,
    )
    for sign in (1, -1):
        for target in np.linspace(-0.5, 0.5, 6):
            action = mpc.act([0.0], context={"target": target, "drift": 0.25})
            assert action.item() == pytest.approx(sign * target - 0.25, abs=0.03)
        assert mpc.captured
    assert capture_errors == [None]


@needs_gpu
def test_reward_that_reads_a_host_array_runs_uncaptured():
    target = np.zeros(1)
    mpc = make_controller(
        PLANNER, reward=lambda x, u, y: -((y[:, 0] - target[0]) ** 2), device=DEVICE
    )
    for target[0] in (0.5, -0.5):
        assert [mpc.act([0.0]).item() for _ in range(5)] == pytest.approx([target[0]] * 5, abs=0.03)
        assert not mpc.captured


@pytest.mark.parametrize("capture", ["auto", True, False])
def test_custom_objective_is_captured_only_on_request(capture):
    class Distance(mbrl.StepReward):
        def rewards(self, trajectory, context):
            return -(trajectory.observations[1:, ..., 0] - 1).square()

    mpc = make_controller(PLANNER, reward=Distance(), device=DEVICE, capture=capture)
    assert [mpc.act([0.5]).item() for _ in range(5)] == pytest.approx([0.5] * 5, abs=0.03)
    assert mpc.captured == (capture is True)


def test_runner_recaptures_when_the_keys_of_an_input_change():
    def compute_difference(values):
        return values.get("a", 0) - values.get("b", 0)

    runner = CudaGraphRunner(GPU)
    for key, sign in (("a", 1), ("b", -1)):
        for value in (1.0, 2.0, 3.0):
            assert runner(compute_difference, {key: value}).item() == sign * value
        assert runner.captured


@pytest.mark.parametrize(
    "dynamics",
    [
        lambda x, u: x + u if x.abs().max() < 100 else x,
        lambda x, u: x + u * torch.tensor([1.0], device=x.device),
        lambda x, u: x + u + 1e-6 * torch.randn(()),
        pytest.param(lambda x, u: x + torch.linalg.solve(u[:, None] * 0 + 1, u), marks=needs_gpu),
        pytest.param(lambda x, u: torch.cuda.current_stream().query() * 0 + x + u, marks=needs_gpu),
    ],
    ids=[
        "synchronizes",
        "copies from the host",
        "samples on the CPU",
        "solves",
        "queries a stream",
    ],
)
def test_uncapturable_function_runs_uncaptured(dynamics):
    mpc = make_controller(PLANNER, dynamics, device=DEVICE)
    assert [mpc.act([0.5]).item() for _ in range(6)] == pytest.approx([0.5] * 6, abs=0.03)
    assert not mpc.captured
    assert torch.randn(1, device=GPU).isfinite()
    other = make_controller(PLANNER, device=DEVICE)
    assert all(other.act(torch.zeros(1, device=GPU)).device == GPU for _ in range(5))
    assert other.captured


@pytest.mark.parametrize(("deadline", "iterations"), [(1.0, 0), (1e-6, 2)])
def test_deadline_uses_the_graph_only_if_a_replay_fits(deadline, iterations):
    mpc = make_controller(PLANNER, device=DEVICE, deadline=deadline)
    mpc._executor.compile = lambda warn: None
    mpc.warmup([0.5])
    mpc._executor.run_iteration.fn = python_iteration = Mock(wraps=mpc._executor.run_iteration.fn)
    for _ in range(2):
        mpc.act([0.5])
    assert python_iteration.call_count == iterations


def test_failed_replay_restores_the_controller_state():
    model = RecurrentModel(lambda x, u, count: (x.sqrt() + u + count, count + 1), torch.zeros(1))
    mpc = mbrl.MPC(
        model,
        CEM(horizon=1),
        mbrl.Reward(compute_distance_reward),
        action_bounds=(0, 1),
        device=DEVICE,
    )
    for _ in range(4):
        mpc.act([1.0])
    with pytest.raises(mbrl.PlanningError):
        mpc.act([-1.0])
    mpc.act([0.0])
    assert mpc.captured
    assert (mpc.last_plan.states[1] - mpc.last_plan.actions[0]).item() == pytest.approx(4)


def fit_actor_critic():
    (model := Ensemble.for_system(SWING, propagation="ts-1").to(GPU)).fit(
        make_swing_episodes(), steps=8
    )
    (value := ActorCritic(model)).to(GPU).fit(model, make_swing_episodes(), steps=8)
    return value


def fit_on_device(part, episodes, *arguments, **options):
    part.to(GPU).fit(episodes, *arguments, **options)
    return part


class Linear(torch.nn.Linear):
    def forward(self, state, action):
        return state + super().forward(torch.cat([state, action], dim=1))


def make_image_episodes():
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(2, 31, 64, 64, 3), dtype=np.uint8)
    return mbrl.Episodes(
        map(mbrl.Episode, frames, rng.random((2, 30, 1)), rng.random((2, 30)), strict=True)
    )


FITS = {
    "ensemble": lambda: fit_on_device(Ensemble.for_system(SWING), make_swing_episodes(), steps=30),
    "rssm": lambda: fit_on_device(RSSM.for_system(SWING), make_swing_episodes(), steps=8),
    "pixels": lambda: fit_on_device(
        RSSM((64, 64, 3), 1, resolution=64, blur=0), make_image_episodes(), steps=8
    ),
    "value-latent": lambda: fit_on_device(
        ValueLatent.for_system(SWING), make_swing_episodes(), steps=8
    ),
    "value": fit_actor_critic,
    "custom": lambda: fit_on_device(Trainable(Linear(3, 2), SWING), make_swing_episodes(), steps=8),
    "novelty": lambda: fit_on_device(
        Novelty(SWING, 1.0), make_swing_episodes(), torch.rand(360, device=GPU), 0
    ),
    "guide": lambda: fit_on_device(GoalGuide(SWING, landmarks=8), make_swing_episodes(), steps=8),
}


@pytest.mark.parametrize("name", FITS)
def test_captured_updates_match_uncaptured_updates(name, capture_errors, monkeypatch):
    def fit_weights():
        torch.manual_seed(0)
        return torch.nn.utils.parameters_to_vector(FITS[name]().parameters())

    captured = fit_weights()
    assert capture_errors and not any(capture_errors)
    monkeypatch.setattr(CudaGraphRunner, "_capture_graph", lambda *_: 1 / 0)
    assert (captured - fit_weights()).abs().mean() < 1e-6


def test_graph_follows_subgoals():
    guide = fit_on_device(
        GoalGuide(Hairpin.make_log().spec, landmarks=64), Hairpin.make_log(), steps=20
    )
    arguments = {"action_bounds": ([-1, -1], [1, 1]), "device": DEVICE, **guide.arguments()}
    model = mbrl.models.FunctionModel(Hairpin.move_point)
    uncaptured, captured = (
        mbrl.MPC(model, ICEM(), **arguments, compile=x) for x in (False, "auto")
    )
    for x in np.linspace(0.1, 0.9, 6):
        assert captured.act([x, 0.8], [0.8, x]) == pytest.approx(uncaptured.act([x, 0.8], [0.8, x]))
    assert captured.captured


@needs_gpu
@pytest.mark.parametrize("model", ["ensemble", "rssm", "value-latent"])
@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_run_from_either_device_loads_on_both(model, device, tmp_path, capture_errors):
    experiments.train("cartpole-swingup", model, steps=600, device=device, out=tmp_path)
    loaded = [mbrl.load(tmp_path, device=name, precision="float32") for name in ("cpu", DEVICE)]
    observation = torch.tensor([[0.1, -0.9, 0.4, 0.2, 1.0]])
    rewards = []
    for mpc in loaded:
        tuned, actions = mpc._refresh_model(), torch.linspace(-1, 1, 8).view(1, 1, 8, 1)
        noise = tuned.draw(1, torch.Generator(mpc.device))
        trajectory = tuned.rollout(
            tuned.start(observation.to(mpc.device)), actions.to(mpc.device), noise
        )
        rewards.append(trajectory.rewards.mean(1).cpu())
        assert all(abs(mpc.act(observation)) <= 1 for _ in range(5))
    torch.testing.assert_close(*rewards, rtol=1e-3, atol=1e-3)
    assert loaded[1].captured and not any(capture_errors)


@needs_gpu
def test_fit_check_and_study_run_on_a_gpu(tmp_path):
    task, run, options = "cartpole-swingup", tmp_path / "run", {"device": DEVICE}
    logs = experiments.train(task, steps=600, bonus="disagreement", **options).episodes
    experiments.fit(logs, updates=50, out=run, **options)
    assert experiments.check(run, task=task, **options).ok
    sizes = {"horizons": [2], "seeds": 1, "episode_steps": 40, "workers": 0}
    study = experiments.study(task, models=[run], out=tmp_path / "study", **sizes, **options)
    assert study.played and not study.failures


@needs_gpu
def test_simulator_and_numpy_functions_plan_on_a_gpu():
    reward = mbrl.Reward(lambda x, u, y: -np.square(y[:, 0] - 1), numpy=True)
    mpc = make_controller(PLANNER, reward=reward, device=DEVICE)
    assert [mpc.act([0.5]).item() for _ in range(5)] == pytest.approx([0.5] * 5, abs=0.03)
    evaluation = experiments.evaluate(
        "cartpole-balance", "simulator", episodes=1, episode_steps=40, device=DEVICE
    )
    assert evaluation.mean > 38


class BrightnessModel(mbrl.Model):
    def embed(self, observation):
        return observation["camera"].float().mean((1, 2)) / 255 + observation["vector"]

    def step(self, state, action, noise):
        return mbrl.Step(state + 0.2 * action, state + 0.2 * action)


def test_graph_replays_dict_observations_and_discrete_actions(capture_errors):
    def collect_actions(**options):
        planner = ICEM(horizon=3, population=8, spread=5)  # Most parameters tie at the bounds.
        mpc = mbrl.MPC(
            BrightnessModel(), planner, mbrl.Goal(), action_categories=3, device=DEVICE, **options
        )
        rng, actions = np.random.default_rng(0), []
        for step in range(12):
            observation, goal = (
                {"camera": rng.integers(256, size=(4, 5, 7, 3), dtype=np.uint8), "x": x}
                for x in rng.normal(0, 0.2, (2, 4, 1))
            )
            if step in (6, 9):
                mpc.reset([True, False, False, True] if step == 6 else None)
            actions.append(mpc.act(observation, goal).tolist())
        return actions, mpc.captured

    actual, is_captured = collect_actions(capture=True)
    assert is_captured and not any(capture_errors)
    assert (actual, False) == collect_actions(capture=False)
