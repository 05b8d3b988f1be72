"""Studies whose metric is the success at a goal."""

import csv

import torch
from fixtures.systems import Hairpin

import mbrl
from mbrl.experiments import study
from mbrl.models import FunctionModel


def test_study_plans_and_scores_with_the_same_feature_scales():
    class NarrowModel(FunctionModel):
        spread = torch.full((2,), 0.15)

    models = {"narrow": NarrowModel(Hairpin.move_point), "unscaled": Hairpin.move_point}
    route = mbrl.Waypoints([0.1, 0.5], [0.3, 0.5])
    result = study(Hairpin(), models, "icem", [1], 2, goal=route, episode_steps=25, workers=0)
    assert [row["success"] for row in result.rows] == [1] * 4
    assert result.settings["goals"]["reached"].startswith("within 0.015 in observation[0], 0.015")


def test_goal_study_compares_success_and_resumes(tmp_path):
    def run_study(goal):
        options = {"tolerance": 0.05, "episode_steps": 20, "budget": 60, "workers": 0}
        return study(
            Hairpin(), Hairpin.move_point, "icem", [2], 2, goal=goal, out=tmp_path, **options
        )

    result = run_study([0.2, 0.9])
    assert result.metric == "success" and result.curves[0].mean(2) == 1
    assert set(result.random.values()) == {0}
    with (tmp_path / "results.csv").open() as file:
        assert all(10 <= int(row["steps_to_success"]) <= 20 for row in csv.DictReader(file))
    assert "Reaching the goal" in (tmp_path / "report.html").read_text()
    resumed = run_study([0.2, 0.9])
    assert resumed.played == 0 and resumed.cells == result.cells
    assert run_study([0.1, 0.9]).played == 4
    assert "[0.1, 0.9]" in (tmp_path / "report.html").read_text()
