"""`check`: the selection of validation episodes, the report's files, and invalid arguments."""

import json
import shutil

import numpy as np
import pytest
import torch
from fixtures.systems import compute_distance_reward, integrate_action, make_random_episodes
from torch import nn

import mbrl
from mbrl.experiments import check, fit, train
from mbrl.experiments.cli.main import main
from mbrl.models import Ensemble
from mbrl.tasks import Task

EPISODES = make_random_episodes(lambda x, a, rng: x + a, np.zeros((1, 2)), 100)


class DiscreteLine(Task):
    """A position that moves by -1, 0 or 1."""

    def __init__(self):
        super().__init__("line", mbrl.Spec(("x",), ()).with_discrete_actions(3), 0, 20)

    def _begin(self, seed, options):
        return self.np_random.uniform(size=1)

    def _advance(self, action):
        return self.state + action - 1, 0.0, False, False


def predict_discrete_move(state, action):
    return state + action[:, 2:] - action[:, :1]


def test_simulator_is_exact_although_each_reset_moves_the_target():
    metrics = check("simulator", "reacher-easy", episodes=2, episode_steps=30, horizon=4).trust
    assert metrics.episodes == 2
    assert metrics.error.max() < 1e-5 < metrics.baseline.min()


@pytest.mark.parametrize("reward", [None, compute_distance_reward])
def test_discrete_actions_reach_the_model_as_one_hot_vectors(reward):
    planner = reward and "random-shooting:population=8,horizon=2"
    options = {"reward": reward, "planner": planner, "episodes": 1, "horizon": 3}
    assert check(predict_discrete_move, DiscreteLine(), **options).trust.error.max() < 1e-5


def test_environment_is_restored_for_a_model_that_follows_it():
    task = DiscreteLine()

    class LiveModel(mbrl.Model):
        follows_environment = True

        def start(self, observation):
            return torch.tensor(task.state[None]).float()

        def step(self, state, action, noise):
            return mbrl.Step(*[predict_discrete_move(state, action)] * 2)

    metrics = check(LiveModel(), task, episodes=2, horizon=3).trust
    assert metrics.error.max() < 1e-5 < metrics.baseline.min()


def test_run_is_measured_on_the_episodes_of_its_controller(tmp_path):
    def predict_state(state, action):
        return state + 0.1 * action

    class Line(Task):
        def _begin(self, seed, options):
            return np.zeros(1)

        def _advance(self, action):
            return self.state + 0.1 * action + 0.2 * (self.state > 0.9), 0.0, False, False

    task = Line("line", mbrl.Spec(("x",), ("push",), (-1.0,), (1.0,)), 0, 20)
    train(task, predict_state, steps=1, reward=compute_distance_reward, horizon=2, out=tmp_path)
    random, controlled = (
        check(predict_state, task, weights=tmp_path, episodes=1, reward=reward)
        for reward in (None, compute_distance_reward)
    )
    assert random.trust.error.max() < 1e-5 < 0.05 < controlled.trust.error.min()
    assert "random actions" in str(random)
    assert "own controller" in str(controlled)


def test_check_excludes_training_episodes(tmp_path):
    class LookupModel(nn.Module):
        """Exact on its training transitions, and off by 1 on all others."""

        def __init__(self):
            super().__init__()
            self.register_buffer("training_actions", torch.zeros(9 * 60))

        def fit(self, episodes):
            actions = np.concatenate([episode.actions[:, 0] for episode in episodes])
            self.training_actions.copy_(torch.tensor(actions))

        def forward(self, state, action):
            return state + action + ~torch.isin(action, self.training_actions)

    def check_run(data):
        return check(LookupModel, data=data, weights=tmp_path, horizon=1)

    logs = make_random_episodes(lambda x, a, rng: x + a, np.zeros((10, 1)), 60)
    fit(logs, LookupModel, out=tmp_path, seed=3)
    result = check_run(logs)
    assert (result.unseen, result.trust.episodes) == (True, 1)
    assert result.trust.error[0] == pytest.approx(1)

    result = check_run(
        mbrl.Episodes(mbrl.Episode(x.observations[30:], x.actions[30:]) for x in logs)
    )
    assert result.unseen is False
    assert "trained on 90% of their transitions" in str(result)
    shutil.rmtree(tmp_path / "episodes")
    assert check_run(logs).trust.episodes == 1  # The checkpoint records the training data.


def test_report_escapes_names_and_replaces_only_its_own_files(tmp_path, capsys):
    name, output_directory = r"_<b>$\x$", tmp_path / "report"
    rows = np.hstack([EPISODES[0].observations[:-1, :1], EPISODES[0].actions])
    np.savetxt(log := tmp_path / "log.csv", rows, "%.9g", ",", header=f"{name},u", comments="")
    (tmp_path / "custom.py").write_text(
        "from mbrl.models import Ensemble\nnoisy = Ensemble(1, 1, hidden=(4,))\n"
        "def leaking(s, a):\n    return s - s.mean(0)"
    )

    def run_check(model):
        data = ["--data", str(log), "--observations", name, "--actions", "u", "--horizon", "2"]
        output = ["--out", str(output_directory), "--json"]
        return main(["check", f"{tmp_path}/custom.py:{model}", *data, *output])

    assert run_check("noisy") == 0
    assert json.loads(capsys.readouterr().out)["states"][0]["name"] == name
    page = (output_directory / "report.html").read_text()
    assert "<b>" not in page
    assert r"_&lt;b&gt;$\x$" in page
    assert page.count('src="data:image/png') == page.count("src=") == 4
    assert b"/FontFile2" in (output_directory / "fans.pdf").read_bytes()  # A TrueType font.

    (output_directory / "notes.txt").touch()
    assert run_check("leaking") == 2
    assert sorted(file.name for file in output_directory.iterdir()) == ["notes.txt", "report.html"]
    for file in (output_directory / "error.png", output_directory / "report.html"):
        file.write_text("user data")
        assert run_check("noisy") == 2
        assert f"{file} is not part of an earlier report" in capsys.readouterr().err
        assert file.read_text() == "user data"


def test_report_of_version_0_1_is_replaced(tmp_path):
    (tmp_path / "report.html").write_text(
        '<meta name="generator" content="mbrl">\n<title>Trust report: Ensemble</title>\n'
        "<figcaption>Also beside this page as error.png and error.pdf.</figcaption>\n"
    )
    (tmp_path / "error.png").touch()
    page = check(lambda s, a: s - s.mean(0), data=EPISODES, out=tmp_path).report
    assert list(tmp_path.iterdir()) == [page]
    assert "leak" in page.read_text()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (integrate_action, {"horizon": 0}, "horizon"),
        (integrate_action, {"tolerance": float("nan")}, "tolerance"),
        (integrate_action, {"columns": {"angles": [0]}}, "no effect"),
        (integrate_action, {"pixels": True}, "apply to a task"),
        (integrate_action, {"task": "cartpole-swingup"}, "not both"),
        ("simulator", {}, "on a task"),
        (
            Ensemble.for_system(mbrl.Spec(EPISODES.spec.observation_names[::-1], ("a",))),
            {},
            "order",
        ),
    ],
)
def test_invalid_arguments_raise_input_error(model, options, message):
    with pytest.raises(mbrl.InputError, match=message):
        check(model, data=EPISODES, **options)
