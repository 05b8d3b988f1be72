"""Tests of `study` in this process: trials, the cache, conclusions and the report."""

import csv
import html
import json
import re
import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import mbrl
from mbrl import experiments
from mbrl.errors import InputError
from mbrl.experiments import evaluate
from mbrl.experiments.cli.main import main
from mbrl.experiments.studies import run as run_module
from mbrl.experiments.studies.study_directory import StudyDirectory
from mbrl.models import Ensemble, FunctionModel
from mbrl.planners import CEM

EXAMPLES = Path(__file__).parents[2] / "examples"
PLANTED_FAULTS = runpy.run_path(str(EXAMPLES / "planted_faults.py"))
CART, predict_exactly, predict_with_drift, compute_parking_reward = (
    PLANTED_FAULTS[name]
    for name in ("CART", "predict_exactly", "predict_with_drift", "compute_parking_reward")
)


def run_study(models=None, planners="cem", horizons=(2,), seeds=1, task=CART, **settings):
    defaults = {"reward": compute_parking_reward, "episode_steps": 6, "workers": 0}
    models = models or {"exact": predict_exactly}
    return experiments.study(task, models, planners, horizons, seeds, **defaults | settings)


@pytest.fixture
def out(tmp_path, monkeypatch):
    """A study directory in which no report is rendered."""
    monkeypatch.setattr(run_module, "write_report", lambda *_: None)
    return tmp_path / "study"


def read_table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_trial_equals_the_episode_of_evaluate():
    task, settings = "cartpole-swingup", {"episode_steps": 12, "budget": 12, "reward": None}
    model = Ensemble.for_system(mbrl.make_task(task, action_repeat=3).system, hidden=(8,))
    study = run_study({"true": "simulator", "net": model}, CEM(), [3], 2, task, seed=4, **settings)
    assert study.settings["action_repeat"] == 3
    assert len({row["return"] for row in study.rows}) == 4
    for row in study.rows:
        source = model if row["model"] == "net" else "simulator"
        controller = {"planner": CEM(horizon=3), "action_repeat": 3, "seed": row["seed"]}
        evaluation = evaluate(task, source, episodes=1, **controller, **settings)
        assert evaluation.returns == [row["return"]]


def test_budgets_are_equal_and_can_be_swept():
    batch_sizes = []

    def predict_and_count(state, action):
        batch_sizes.append(len(state))
        return predict_exactly(state, action)

    study = run_study(predict_and_count, ["random-shooting", "icem:beta=0/2"], [1], budget=[9, 30])
    assert {(row["planner"], row["budget"]) for row in study.rows} == {
        (planner, budget)
        for planner in ("random-shooting", "icem:beta=0", "icem:beta=2")
        for budget in (9, 30)
    }
    assert all(row["budget"] - 3 < row["rollouts"] <= row["budget"] for row in study.rows)
    # Each of the six decisions but the last is also rolled out for its prediction.
    assert sum(batch_sizes) == sum(6 * row["rollouts"] + 5 for row in study.rows)
    study = run_study(planners="random-shooting", horizons=[2, 6], model_steps=60)
    assert [row["rollouts"] for row in study.rows] == [30, 10]
    assert len(study.curves) == 1
    study = run_study(planners={"object": CEM(population=7), "a": "cem:population=5", "b": "mppi"})
    assert [row["rollouts"] for row in study.rows] == [21, 15, 100]


def test_only_uncached_trials_run(out):
    def count_trials(**settings):
        study = run_study(out=out, **settings)
        assert len(read_table(out / "results.csv")) == len(study.rows)
        return study.played, study.reused

    assert count_trials() == (2, 0)  # One is the random baseline.
    assert count_trials() == (0, 2)
    assert count_trials(horizons=[2, 3], seeds=2) == (4, 2)
    assert count_trials(models={"renamed": predict_exactly}, success=-3.0) == (0, 2)
    next((out / "cells").iterdir()).write_text("{")
    assert count_trials(horizons=[2, 3], seeds=2) == (1, 5)
    for change in (
        {"models": predict_with_drift},
        {"planners": "cem:elites=3"},
        {"budget": 50},
        {"precision": "float32"},
        {"reward": mbrl.Reward(compute_parking_reward) - 0.1 * mbrl.ActionChange()},
        {"reward": mbrl.Reward(compute_parking_reward) - 0.2 * mbrl.ActionChange()},
    ):
        assert count_trials(**change) == (1, 1), change
    for change in ({"episode_steps": 7}, {"action_repeat": 2}, {"seed": 9}):
        assert count_trials(**change) == (2, 0), change


def test_changed_weights_code_and_physics_invalidate_trials(out, tmp_path):
    def count_new_trials(model, task=CART):
        return run_study(model, task=task, out=out).played

    ensemble = Ensemble(2, 1, hidden=(4,))
    ensemble.adopt(mbrl.make_task(CART, reward=compute_parking_reward).system)
    assert (count_new_trials(ensemble), count_new_trials(ensemble)) == (2, 0)
    ensemble.network.weights[0].data[0, 0, 0] += 1e-3
    assert count_new_trials(ensemble) == 1

    file = tmp_path / "model.py"
    source = (
        "import torch\nGAIN = 0.1\ndef scale(action): return GAIN * action\n"
        "class Linear(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(2, 2)\n"
        "    def forward(self, state, action): return super().forward(state) + scale(action)\n"
    )
    for text, expected_count in (
        (source, 1),
        (f"# A comment.\n{source}", 0),
        (source.replace("0.1", "0.2"), 1),
        (source.replace("GAIN * action", "GAIN + action"), 1),
    ):
        file.write_text(text)
        assert count_new_trials(f"{file}:Linear") == expected_count

    (cart := tmp_path / CART.name).write_text(CART.read_text().replace('mass="1"', 'mass="2"'))
    assert count_new_trials(ensemble, cart) == 2


def test_edited_data_files_invalidate_the_trials_that_read_them(out, tmp_path):
    environment_file, model_file = tmp_path / "environment.txt", tmp_path / "model.txt"

    class Integrator(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

        def reset(self, *, seed=None, options=None):
            self.state = np.zeros(1, np.float32)
            return self.state, {}

        def step(self, action):
            self.state = self.state + float(environment_file.read_text()) * action
            return self.state, float(self.state[0]), False, False, {}

    def predict_state(state, action):
        return state + float(model_file.read_text()) * action

    outcomes = []
    for environment_gain, model_gain in ((0.1, 0.1), (0.1, 0.1), (0.1, -0.1), (-0.1, -0.1)):
        environment_file.write_text(str(environment_gain))
        model_file.write_text(str(model_gain))
        study = run_study(predict_state, task=Integrator(), out=out)
        outcomes.append((study.played, study.rows[0]["return"] > 0))
    assert outcomes == [(2, True), (0, True), (1, False), (2, True)]


def test_failed_trial_is_reported_and_retried(out):
    def raise_error(state, action):
        raise ValueError("no such state")

    for expected_count in (2, 0):
        study = run_study([raise_error, predict_exactly], out=out, progress=True)
        assert study.played == expected_count
        assert [row["model"] for row in study.rows] == ["predict_exactly"]
        ((trial, message),) = study.failures.items()
        assert trial.startswith("raise_error, cem, horizon 2")
        assert re.search(r"test_study.py, line \d+, in raise_error: ValueError: no such", message)


def test_unrelated_or_locked_directory_is_refused(out):
    out.mkdir()
    (out / "results.csv").write_text("other")
    with pytest.raises(InputError, match="not a study"):
        run_study(out=out)
    assert [(file.name, file.read_text()) for file in out.iterdir()] == [("results.csv", "other")]

    study = run_study(out=(out := out / "new"))
    with pytest.raises(InputError, match="holds a study of"):
        run_study("simulator", task="pendulum-swingup", reward=None, out=out)
    with (
        StudyDirectory(out).lock_for_writing(study.settings),
        pytest.raises(InputError, match="Another"),
    ):
        run_study(out=out)
    (out / "study.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        run_study(out=out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--horizons 0", "at least 1"),
        ("--horizons", "at least one horizon"),
        ("--horizons 100000", "10,000"),
        ("--device abacus", "abacus"),
        ("--seeds 0", "at least 1"),
        ("--seeds 50000", "at most 100,000"),
        ("--budget 1000000000", "409836066"),
        ("--budget 2", "too small"),
        ("--budget 9 --model-steps 90", "either"),
        ("--model-steps 30 --planners random-shooting", "no plan of horizon 40"),
        ("--planners cme", "Unknown planner"),
        ("--planners icem:beta=1/x", "float"),
        ("--planners icem:horizon=3", "sets the horizon"),
        ("--planners cem:population=5 --budget 9", "sets the population"),
        ("--models nowhere", "nowhere"),
        ("--models {model}", "predicts no rewards"),
        ("--explain --reference 50", "above 100"),
        ("--reference 500", "--explain"),
        ("--workers 100000", "workers=100000 exceeds the limit"),
        ("--workers 1 --cluster tcp://127.0.0.1:8786", "either"),
    ],
)
def test_invalid_arguments_are_refused_before_anything_is_written(flags, message, out, capsys):
    flags = flags.format(model=f"{EXAMPLES}/planted_faults.py:predict_exactly")
    assert main(["study", "pendulum-swingup", "--out", str(out), *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not out.exists()


def test_predicted_reward_exceeds_realized_reward_for_an_optimistic_model():
    models = {"exact": predict_exactly, "optimistic": lambda state, action: torch.ones_like(state)}
    study = run_study(models, horizons=[1, 3, 7])
    rows = {(row["model"], row["horizon"]): row for row in study.rows}
    assert rows["exact", 1]["predicted"] == pytest.approx(rows["exact", 1]["realized"], abs=1e-5)
    assert rows["optimistic", 3]["predicted"] == 0 > -0.5 > rows["optimistic", 3]["realized"]
    assert rows["exact", 7]["predicted"] is None  # No plan fits into the episode.


def test_explain_separates_reward_error_from_model_error():
    class RewardingModel(FunctionModel):
        provides = frozenset({"rewards"})

        def __init__(self, target):
            super().__init__(predict_exactly)
            self.target = target

        def step(self, state, action, noise):
            step = super().step(state, action, noise)
            return step._replace(reward=-(step.state[:, 0] - self.target).abs())

    task = mbrl.make_task(CART, reward=compute_parking_reward, episode_steps=15)
    settings = {"task": task, "reward": None, "episode_steps": None, "explain": True}
    models = {"correct": RewardingModel(1), "wrong": RewardingModel(-1)}
    study = run_study(models, "random-shooting", [5], 3, **settings)
    correct, wrong = study.losses
    assert correct.means["reward error"] == pytest.approx(0, abs=0.01)
    assert correct.means["model error"] == pytest.approx(0, abs=0.01)
    assert (wrong.cause, wrong.means["model error"]) == ("reward error", pytest.approx(0, abs=0.01))
    assert "the largest regret is due to reward error" in study.conclusions[1]
    difference = study.curves[0].mean(5) - study.curves[1].mean(5)
    assert sum(wrong.means.values()) - sum(correct.means.values()) == pytest.approx(difference)


def test_conclusions_claim_only_significant_differences():
    settings = {"horizons": [1, 6], "seeds": 3, "episode_steps": 25, "budget": 60}
    study = run_study(**settings)
    assert "The recommended horizon is 6 (0.6 s)" in str(study)
    assert "the longest that was tried" in str(study)
    assert study.best_horizon("exact", "cem") == 6
    assert "The horizons do not differ significantly" in str(run_study(horizons=[1, 6]))
    success_study = run_study(**settings, success=-7.5)
    expected = [row["return"] >= -7.5 for row in study.rows]
    assert [row["success"] for row in success_study.rows] == expected
    assert "success rate of 1" in str(success_study)


def test_report_escapes_names(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = "=<script>$\\x$.py"
    Path(name).write_text("print('hello')\ndef model(state, action): return state + action")
    Path("$^^$<b>.xml").write_text(CART.read_text())
    command = ["study", "$^^$<b>.xml", "--models", "simulator", f"{name}:model", "--out", "out"]
    flags = "--horizons 1 2 --seeds 2 --budget 6 --episode-steps 4 --explain --workers 0 --json"
    reward = f"--reward={EXAMPLES}/planted_faults.py:compute_parking_reward"
    assert main([*command, *flags.split(), reward]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["played"] == 14
    assert output.err.index("This will take about") < output.err.index("1/14")

    rows = read_table(Path("out/results.csv"))
    assert list(rows[0])[:6] == ["task", "model", "planner", "horizon", "seed", "return"]
    assert (len(rows), {row["model"] for row in rows}) == (8, {"simulator", f"'{name}:model"})
    planners = json.loads(Path("out/study.json").read_text())["planners"]
    assert planners["icem"].keys() == {"class", "own", "settings"}
    page = Path("out/report.html").read_text()
    assert html.escape(name) in page
    assert "Myopia" in page and "short sight" not in page.lower()
    assert not re.search("<script|<b>|href=", page)
    assert page.count('src="data:image/png') == page.count("src=") == 5
    assert len(list(Path("out").glob("*.png"))) == len(list(Path("out").glob("*.pdf"))) == 5


def test_plot_shows_the_mean_and_the_name_of_every_model():
    study = run_study({"_first": predict_exactly, "$second$": predict_with_drift})
    figure = study.plot()
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["_first", "$second$", "random actions"]
    expected = [*(row["return"] for row in study.rows), study.random[0]]
    assert [line.get_ydata()[0] for line in figure.axes[0].lines] == expected


def test_gru_example_and_notebook_run_at_a_small_size(monkeypatch):
    train, study = experiments.train, experiments.study
    short = {"schedule": experiments.Schedule(updates=2), "steps": 100}
    small = {"seeds": 1, "budget": 6, "episode_steps": 20, "workers": 0}
    monkeypatch.setattr(experiments, "train", lambda *args, **kw: train(*args, **kw | short))
    monkeypatch.setattr(experiments, "study", lambda *args, **kw: study(*args, **kw | small))
    models = ["simulator", f"{EXAMPLES}/own_gru.py:trained"]
    assert len(experiments.study("cartpole-swingup", models, horizons=[2]).rows) == 2

    cells = json.loads((EXAMPLES / "horizons.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(code, scope := {"__name__": "__main__"})
    assert len(code.splitlines()) <= 10
    assert len(scope["result"].rows) == 5
