"""The animation of `evaluate(foresight=...)`."""

import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from fixtures.systems import compute_distance_reward

import mbrl
from mbrl.experiments import evaluate
from mbrl.experiments.cli.main import main
from mbrl.experiments.evaluation.plan_animation import PlanAnimation
from mbrl.models import FunctionModel
from mbrl.tasks import Task

SPEC = mbrl.Spec(("_x",), ("push",), (-1.0,), (1.0,), decision_seconds=0.1)


class Line(Task):
    """An integrator that renders a red image, whose brightness is 50 times the time."""

    def __init__(self, spec=SPEC):
        super().__init__("$\\line$", spec, 0, 4)

    def _begin(self, seed, options):
        self.time = 0
        return np.full(1, -5.0)

    def _advance(self, action):
        self.time += 1
        state = self.state + action
        return state, float(state[0]), False, False

    def render(self):
        return np.full((8, 8, 3), [50 * self.time, 0, 0], np.uint8)


def predict_continuous_move(state, action, context):
    return state + action + context["bias"][:, None]


def predict_discrete_move(state, action, context):
    return predict_continuous_move(state, action.argmax(1, keepdim=True), context)


@pytest.mark.parametrize(
    ("spec", "model"),
    [(SPEC, predict_continuous_move), (SPEC.with_discrete_actions(3), predict_discrete_move)],
)
def test_each_frame_shows_its_own_scene_and_plan(spec, model, tmp_path, monkeypatch):
    curves, compute_curves = {}, PlanAnimation.compute_curves

    def record_curves(animation, buffer):
        curves.update(compute_curves(animation, buffer))
        return curves

    monkeypatch.setattr(PlanAnimation, "compute_curves", record_curves)
    options = {"reward": lambda s, a, next_state: next_state[:, 0], "horizon": 2, "episodes": 1}
    file = tmp_path / "a.gif"
    evaluation = evaluate(Line(spec), model, foresight=file, context={"bias": 0.5}, **options)
    assert imageio.imread(file)[:, 140, 150, 0].tolist() == [0, 50, 100, 150]

    actual, planned, open_loop = (curve[..., 0] for curve in curves.values())
    assert actual[2] == pytest.approx(evaluation.episodes[0].observations[:, 0])
    assert planned[:, 2] == pytest.approx(actual[:, 2])
    assert planned[:, 3] - actual[:, 3] == pytest.approx(0.5, abs=1e-5)
    assert open_loop[:3, 4] - actual[:3, 4] == pytest.approx(1, abs=1e-5)
    assert np.isnan(actual[3, 4])


def test_animation_needs_no_renderer_and_changes_no_return(tmp_path, monkeypatch):
    def compute_returns(**options):
        torch.manual_seed(0)
        model = FunctionModel(lambda s, a: s + a + torch.randn_like(s), particles=2)
        return evaluate(
            Line(), model, reward=compute_distance_reward, horizon=2, episodes=2, **options
        ).returns

    monkeypatch.delattr(Line, "render")
    with pytest.warns(UserWarning, match="no rendered scene"):
        assert compute_returns(foresight=tmp_path / "a.mp4") == compute_returns()
    assert len(imageio.imread(tmp_path / "a.mp4")) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--foresight a.avi", "video format"),
        ("--foresight a.gif --video a.gif", "both"),
        ("--foresight a.gif --foresight-states speed", "observation feature 'speed'"),
        ("--foresight-states velocity", "--foresight FILE"),
    ],
)
def test_invalid_arguments_write_no_file(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(f"run pendulum-swingup --model simulator {arguments}".split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
